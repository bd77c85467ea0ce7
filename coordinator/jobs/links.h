/* What links.c, traffic.c, link_list.c and conditions.c share. */
#ifndef RUMOR_COORDINATOR_JOBS_LINKS_H
#define RUMOR_COORDINATOR_JOBS_LINKS_H

#include <math.h>

#include "coordinator/jobs/syncing.h"

enum { ADDRESS_BYTES = 48 };

/* Of one rank. */
struct link {
    uint64_t site; /* a hash of the host's name and address; 0 while unknown */
    char address[ADDRESS_BYTES];
    uint32_t rated_epoch; /* in which a probe or a heal gave these */
    double near_bytes_per_second;
    double far_bytes_per_second;
    double round_trip_seconds;

    /* Of its busy routes to other sites. */
    uint32_t traffic_epoch;
    uint32_t routes;
    double slowest_route;
    double fastest_route;
    double shortest_trip;
    bool has_tls_route; /* to any peer that mixes, as last heard */

    /* While it is fed. */
    uint32_t fed_epoch;
    bool is_fed_slowly;
    double feed_routes[MOST_DONORS]; /* as in its `donors`; infinite if no slower than others */
    double received_bytes;
    double received_seconds; /* at its first heartbeat, on its own clock */
    double intake;           /* bytes a second since then */
};

/* A worker's figure, so that products and ratios of such stay finite. 0 if it is none. */
static inline double tame(double figure)
{
    return figure > 0 ? fmin(fmax(figure, 1e-9), 1e15) : 0;
}

static inline bool is_rated(const struct link *link)
{
    return link->far_bytes_per_second > 0;
}

double rumor_links_rank_rate(const rumor_cluster *cluster, uint32_t replica, uint32_t shard,
                             bool has_islands);

#endif
