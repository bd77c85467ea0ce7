/* What each rank's link can do. A rank's figures outlast its worker, so that a replacement at the
 * same address needs no probe. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/jobs/syncing.h"

/* Links this much faster than any across make an island. */
static const double ISLAND_RATIO = 8;
/* A route that has carried this much and still has no rate is too fast to be given one. */
static const double RATED_BYTES = 1 << 20, UNRATED_BYTES_PER_SECOND = 5e7;
/* A route with less than this share of the busiest one's bytes may have an old rate. */
static const double BUSY_SHARE = 0.25;
enum { MOST_LISTED = 64, ADDRESS_BYTES = 48 };

struct link {
    uint64_t site; /* a hash of the host's name and address; 0 while unknown */
    char address[ADDRESS_BYTES];
    bool is_probed;
    double near_bytes_per_second;
    double far_bytes_per_second;
    double round_trip_seconds;

    /* Of its busy routes to other sites. */
    uint32_t traffic_epoch;
    uint32_t routes;
    double slowest_route;
    double fastest_route;
    double shortest_trip;
};

static double tame(double figure)
{
    return figure > 0 ? fmin(figure, 1e15) : 0;
}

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
    const char *port = strrchr(address, ':');
    int length = (int)(port ? (size_t)(port - address) : strlen(address));
    char text[REASON_BYTES];
    rumor_wording_format(text, "%s %.*s", member->host, length, address);
    uint64_t site = rumor_table_hash(text) | 1;
    if (site != link->site) {
        *link = (struct link){.site = site};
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
        if (tame(figures->far_bytes_per_second) > 0) {
            link->is_probed = true;
            link->near_bytes_per_second = tame(figures->near_bytes_per_second);
            link->far_bytes_per_second = tame(figures->far_bytes_per_second);
            link->round_trip_seconds = tame(figures->round_trip_seconds);
        }
    }
    cluster->has_several_sites = !has_one_site(cluster);
}

bool rumor_links_are_known(const rumor_cluster *cluster)
{
    const Rumor__V1__EpochRecord *record = cluster->epoch.record;
    for (size_t i = 0; i < record->n_seats; i++) {
        if (record->seats[i]->mixes && !cluster->links[record->seats[i]->rank].is_probed) {
            return false;
        }
    }
    return true;
}

void rumor_links_watch(rumor_cluster *cluster, uint32_t rank,
                       const Rumor__V1__WorkerMetrics *metrics)
{
    struct link *link = &cluster->links[rank];
    double busiest = 0;
    for (size_t i = 0; i < metrics->n_edges; i++) {
        busiest = fmax(busiest, metrics->edges[i]->sent_bytes);
    }
    link->traffic_epoch = metrics->epoch;
    link->routes = 0;
    link->slowest_route = link->shortest_trip = INFINITY;
    link->fastest_route = 0;
    for (size_t i = 0; i < metrics->n_edges; i++) {
        const Rumor__V1__EdgeTraffic *edge = metrics->edges[i];
        double rate = tame(edge->bytes_per_second);
        if (edge->peer >= cluster->spec->workers || edge->sent_bytes < BUSY_SHARE * busiest ||
            (cluster->has_several_sites && cluster->links[edge->peer].site == link->site)) {
            continue;
        }
        link->routes++;
        link->fastest_route = fmax(link->fastest_route, rate);
        if (rate > 0 || edge->sent_bytes < RATED_BYTES) {
            link->slowest_route = fmin(link->slowest_route, rate);
        }
        if (tame(edge->round_trip_seconds) > 0) {
            link->shortest_trip = fmin(link->shortest_trip, edge->round_trip_seconds);
        }
    }
}

/* A route is no faster than either end's link, and a link is shared by all of its routes. */
double rumor_links_slowest_seen(const rumor_cluster *cluster, double probed_bytes_per_second)
{
    double least = INFINITY;
    double most = INFINITY;
    bool is_seen = false;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        const struct link *link = &cluster->links[rank];
        if (link->traffic_epoch == cluster->record.epoch && link->routes > 0) {
            is_seen = true;
            least = fmin(least, link->slowest_route);
            most = link->slowest_route > 0 ? fmin(most, link->slowest_route * link->routes) : most;
        }
    }
    if (isinf(least)) {
        least = is_seen ? UNRATED_BYTES_PER_SECOND : 0;
    }
    return fmin(fmax(probed_bytes_per_second, least), most);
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
        if (!link->is_probed) {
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
static double rate_of(const rumor_cluster *cluster, uint32_t replica, uint32_t shard,
                      bool has_islands)
{
    const struct link *link = link_of(cluster, replica, shard);
    uint32_t before = (replica + cluster->replica_count - 1) % cluster->replica_count;
    if (cluster->replica_count == 2) {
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
        slowest = fmin(slowest, rate_of(cluster, replica, shard, has_islands));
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

/* One rank, and then one site. */
struct listing {
    uint64_t site;
    uint32_t rank;
    uint32_t first, count; /* among the ranks in the order of their sites */
    double bytes_per_second;
    double round_trip_seconds;
};

static int by_site(const void *left, const void *right)
{
    const struct listing *first = left;
    const struct listing *second = right;
    if (first->site != second->site) {
        return first->site < second->site ? -1 : 1;
    }
    return first->rank < second->rank ? -1 : 1;
}

static int slowest_first(const void *left, const void *right)
{
    const struct listing *first = left;
    const struct listing *second = right;
    if (first->bytes_per_second != second->bytes_per_second) {
        return first->bytes_per_second < second->bytes_per_second ? -1 : 1;
    }
    return first->rank < second->rank ? -1 : 1;
}

static uint32_t list_ranks(const rumor_cluster *cluster, struct listing *list)
{
    const Rumor__V1__GridSpec *grid = cluster->spec->grid;
    bool has_islands = rumor_links_island_size(cluster) > 1;
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        const struct link *link = &cluster->links[rank];
        double rate = link->is_probed ? rate_of(cluster, rumor_axis_index(grid, "data", rank),
                                                rumor_shard_of(grid, rank), has_islands)
                                      : link->fastest_route;
        double trip = link->is_probed ? link->round_trip_seconds : link->shortest_trip;
        if (is_present(cluster->members[rank]) && link->site && rate > 0) {
            list[count++] = (struct listing){.site = link->site,
                                             .rank = rank,
                                             .bytes_per_second = rate,
                                             .round_trip_seconds = isinf(trip) ? 0 : trip};
        }
    }
    qsort(list, count, sizeof *list, by_site);
    return count;
}

/* The ranks of a site send at the same time, so their rates add up. */
static uint32_t merge_sites(struct listing *list, uint32_t count, uint32_t *ranks)
{
    uint32_t sites = 0;
    for (uint32_t i = 0; i < count; i++) {
        ranks[i] = list[i].rank;
        if (sites > 0 && list[sites - 1].site == list[i].site) {
            list[sites - 1].bytes_per_second += list[i].bytes_per_second;
        } else {
            list[sites] = list[i];
            list[sites++].first = i;
        }
        list[sites - 1].count++;
    }
    qsort(list, sites, sizeof *list, slowest_first);
    return sites;
}

/* Whether the model takes a noticeable part of a step to pass through that link. */
static bool matters(const rumor_cluster *cluster, const struct listing *site)
{
    const Rumor__V1__Figures *figures = &cluster->members[site->rank]->figures;
    double seconds = figures->parameters * sizeof(float) / site->bytes_per_second;
    return seconds > fmax(figures->step_seconds / 2, 0.02);
}

rumor_status rumor_links_describe(const rumor_cluster *cluster, rumor_arena *arena,
                                  Rumor__V1__SyncStatus *status, rumor_error *err)
{
    struct listing *list = RUMOR_NEW(arena, struct listing, cluster->spec->workers);
    uint32_t *ranks = RUMOR_NEW(arena, uint32_t, cluster->spec->workers);
    uint32_t sites = list && ranks ? merge_sites(list, list_ranks(cluster, list), ranks) : 0;
    status->n_links = RUMOR_MIN(sites, MOST_LISTED);
    status->links = rumor_message_array(arena, &rumor__v1__host_link__descriptor, status->n_links);
    bool is_whole = list && ranks && status->links;
    for (size_t i = 0; is_whole && i < status->n_links; i++) {
        Rumor__V1__HostLink *link = status->links[i];
        char name[REASON_BYTES];
        rumor_links_name(cluster, list[i].rank, name);
        link->host = rumor_arena_strdup(arena, name);
        link->ranks = ranks + list[i].first;
        link->n_ranks = list[i].count;
        link->bytes_per_second = list[i].bytes_per_second;
        link->round_trip_seconds = list[i].round_trip_seconds;
        link->slow = 2 * link->bytes_per_second < list[sites / 2].bytes_per_second &&
                     matters(cluster, &list[i]);
        is_whole = link->host != NULL;
    }
    return is_whole ? RUMOR_OK : rumor_fail_memory(err, "the job's links");
}
