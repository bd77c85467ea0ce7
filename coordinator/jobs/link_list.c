/* Each host's link, as people are shown it. */
#include <stdlib.h>

#include "coordinator/jobs/links.h"

enum { MOST_LISTED = 64 };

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
        double rate = is_rated(link)
                          ? rumor_links_rank_rate(cluster, rumor_axis_index(grid, "data", rank),
                                                  rumor_shard_of(grid, rank), has_islands)
                          : link->fastest_route;
        double trip = is_rated(link) ? link->round_trip_seconds : link->shortest_trip;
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
