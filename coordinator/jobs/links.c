/* What each rank's link can do. A rank's figures outlast its worker, so that a replacement
 * needs no probe. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/jobs/links.h"

/* Links this much faster than any across make an island. */
static const double ISLAND_RATIO = 8;

bool rumor_links_reserve(rumor_cluster *cluster, uint32_t ranks)
{
    struct link *links = reallocarray(cluster->links, ranks, sizeof *links);
    if (links) {
        memset(links + cluster->capacity, 0, (ranks - cluster->capacity) * sizeof *links);
        cluster->links = links;
    }
    return links != NULL;
}

static void place(struct link *link, const struct member *member, const char *address)
{
    size_t best_bytes = strcspn(address, " ");
    const char *port = memrchr(address, ':', best_bytes);
    int length = (int)(port ? (size_t)(port - address) : best_bytes);
    char text[REASON_BYTES];
    rumor_wording_format(text, "%s %.*s", member->host, length, address);
    uint64_t site = rumor_table_hash(text) | 1;
    if (site != link->site) {
        link->is_fed_slowly = false;
        link->far_bytes_per_second = 0;
        link->rated_epoch = 0;
        link->site = site;
        snprintf(link->address, sizeof link->address, "%.*s", length, address);
    }
}

static bool has_one_site(const rumor_cluster *cluster)
{
    uint64_t first = 0;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        uint64_t site = cluster->links[rank].site;
        if (first && site && site != first) {
            return false;
        }
        first = first ? first : site;
    }
    return true;
}

static void fill_gaps(rumor_cluster *cluster)
{
    struct link best = {0};
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        const struct link *link = &cluster->links[rank];
        best = link->far_bytes_per_second > best.far_bytes_per_second ? *link : best;
    }
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        struct link *link = &cluster->links[rank];
        if (!is_rated(link)) {
            link->far_bytes_per_second = best.far_bytes_per_second;
            link->round_trip_seconds = best.round_trip_seconds;
        }
    }
}

void rumor_links_refresh(rumor_cluster *cluster)
{
    const Rumor__V1__EpochRecord *record = cluster->epoch.record;
    for (size_t i = 0; record && i < record->n_seats; i++) {
        const Rumor__V1__Seat *seat = record->seats[i];
        const struct member *member =
            seat->rank < cluster->spec->workers ? cluster->members[seat->rank] : NULL;
        if (!is_present(member) || member->record.epoch != record->number || !*seat->address) {
            continue;
        }
        struct link *link = &cluster->links[seat->rank];
        place(link, member, seat->address);
        const Rumor__V1__Figures *figures = &member->figures;
        if (tame(figures->far_bytes_per_second) > 0 && figures->probed_epoch > link->rated_epoch) {
            link->rated_epoch = figures->probed_epoch;
            link->near_bytes_per_second = tame(figures->near_bytes_per_second);
            link->far_bytes_per_second = tame(figures->far_bytes_per_second);
            link->round_trip_seconds = tame(figures->round_trip_seconds);
        }
    }
    fill_gaps(cluster);
    cluster->has_several_sites = !has_one_site(cluster);
}

bool rumor_links_are_known(const rumor_cluster *cluster)
{
    return is_rated(&cluster->links[0]);
}

static const struct link *link_of(const rumor_cluster *cluster, uint32_t replica, uint32_t shard)
{
    return &cluster->links[rumor_rank_at(cluster->spec->grid, replica, shard)];
}

static bool shares_site_with(const rumor_cluster *cluster, uint32_t replica, uint32_t other,
                             uint32_t shard)
{
    uint64_t site = link_of(cluster, replica, shard)->site;
    return cluster->has_several_sites && site && site == link_of(cluster, other, shard)->site;
}

static bool forms_islands(const rumor_cluster *cluster, uint32_t size, double fastest_across)
{
    for (uint32_t replica = 1; replica < cluster->replica_count; replica++) {
        uint32_t place = replica % size;
        /* The probe of an island's last replica also sends to the next island. */
        bool is_excused = place == 0 || (place + 1 == size && size > 2 &&
                                         !shares_site_with(cluster, replica - 1, replica - 2, 0));
        if (!is_excused && !shares_site_with(cluster, replica, replica - 1, 0) &&
            link_of(cluster, replica, 0)->near_bytes_per_second < ISLAND_RATIO * fastest_across) {
            return false;
        }
    }
    return true;
}

uint32_t rumor_links_island_size(const rumor_cluster *cluster)
{
    uint32_t replicas = cluster->replica_count;
    double fastest_across = 0;
    for (uint32_t replica = 0; replica < replicas; replica++) {
        const struct link *link = link_of(cluster, replica, 0);
        if (!is_rated(link)) {
            return 1;
        }
        fastest_across = fmax(fastest_across, link->far_bytes_per_second);
    }
    for (uint32_t size = replicas / 2; size > 1; size--) {
        if (replicas % size == 0 && forms_islands(cluster, size, fastest_across)) {
            return size;
        }
    }
    return 1;
}

/* A probe is as slow as its slower end, so the better of the two tells of this one. */
double rumor_links_rank_rate(const rumor_cluster *cluster, uint32_t replica, uint32_t shard,
                             bool has_islands)
{
    const struct link *link = link_of(cluster, replica, shard);
    uint32_t before = (replica + cluster->replica_count - 1) % cluster->replica_count;
    if (cluster->replica_count == 2 && link->near_bytes_per_second > 0) {
        /* Both have timed one route, and the one that began late has seen only the end. */
        const struct link *other = link_of(cluster, before, shard);
        return fmax(fmin(link->near_bytes_per_second, other->near_bytes_per_second),
                    fmin(link->far_bytes_per_second, other->far_bytes_per_second));
    }
    return has_islands || shares_site_with(cluster, replica, before, shard)
               ? link->far_bytes_per_second
               : fmax(link->near_bytes_per_second, link->far_bytes_per_second);
}

double rumor_links_rate(const rumor_cluster *cluster, uint32_t replica, bool has_islands)
{
    double slowest = INFINITY;
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        slowest = fmin(slowest, rumor_links_rank_rate(cluster, replica, shard, has_islands));
    }
    return slowest;
}

void rumor_links_name(const rumor_cluster *cluster, uint32_t rank, char text[REASON_BYTES])
{
    const char *host = cluster->members[rank]->host;
    bool is_shared = false;
    for (uint32_t other = 0; !is_shared && other < cluster->spec->workers; other++) {
        is_shared = is_present(cluster->members[other]) && cluster->links[other].site &&
                    cluster->links[other].site != cluster->links[rank].site &&
                    strcmp(cluster->members[other]->host, host) == 0;
    }
    rumor_wording_format(text, "%s%s%s", host, is_shared ? " at " : "",
                         is_shared ? cluster->links[rank].address : "");
}
