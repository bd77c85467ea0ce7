/* What ordinary traffic shows of the links, as heartbeats report it. */
#include <string.h>

#include "coordinator/jobs/links.h"

/* A route that has carried this much and still has no rate is too fast to be given one. */
static const double RATED_BYTES = 1 << 20, UNRATED_BYTES_PER_SECOND = 5e7;
/* A route with less than this share of the busiest one's bytes may have an old rate. */
static const double BUSY_SHARE = 0.25;
static const double FAR_SLOWER = 0.5, SHORTEST_COUNT_SECONDS = 3;

static const Rumor__V1__Seat *seat_at(const rumor_cluster *cluster, uint32_t rank)
{
    const struct member *member = rank < cluster->spec->workers ? cluster->members[rank] : NULL;
    return is_present(member) ? seat_of(cluster, member) : NULL;
}

static bool mixes(const rumor_cluster *cluster, uint32_t rank)
{
    return seat_at(cluster, rank) && seat_at(cluster, rank)->mixes;
}

static bool is_fed(const rumor_cluster *cluster, uint32_t rank)
{
    return seat_at(cluster, rank) && seat_at(cluster, rank)->feed != FEED(NONE);
}

static void watch_routes(rumor_cluster *cluster, uint32_t rank,
                         const Rumor__V1__WorkerMetrics *metrics)
{
    struct link *link = &cluster->links[rank];
    double busiest = 0;
    link->has_tls_route &= metrics->n_edges == 0;
    for (size_t i = 0; i < metrics->n_edges; i++) {
        const Rumor__V1__EdgeTraffic *edge = metrics->edges[i];
        busiest = fmax(busiest, mixes(cluster, edge->peer) ? edge->sent_bytes : 0);
        link->has_tls_route |=
            mixes(cluster, edge->peer) && edge->route == RUMOR__V1__PEER_ROUTE__PEER_ROUTE_TLS;
    }
    link->traffic_epoch = metrics->epoch;
    link->routes = 0;
    link->slowest_route = link->shortest_trip = INFINITY;
    link->fastest_route = 0;
    for (size_t i = 0; i < metrics->n_edges; i++) {
        const Rumor__V1__EdgeTraffic *edge = metrics->edges[i];
        double rate = tame(edge->bytes_per_second);
        if (!mixes(cluster, edge->peer) || edge->sent_bytes < BUSY_SHARE * busiest ||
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

static struct link *feeds_of(rumor_cluster *cluster, uint32_t rank)
{
    struct link *link = &cluster->links[rank];
    if (link->fed_epoch != cluster->record.epoch) {
        link->fed_epoch = cluster->record.epoch;
        memset(link->feed_routes, 0, sizeof link->feed_routes);
        link->received_bytes = link->received_seconds = link->intake = 0;
    }
    return link;
}

/* A feed gives way to its donor's steps, so a slow one proves little. The link is slow if its
 * routes are far slower than the donors' others, and even together than its part of a donor's
 * link. One that has been rated at this address before is left alone. */
static void rate_by_feeds(rumor_cluster *cluster, uint32_t rank, double donors_rate)
{
    struct link *link = &cluster->links[rank];
    if ((link->rated_epoch > 0 && !link->is_fed_slowly) ||
        cluster->members[rank]->standing.link_is_idle) {
        return;
    }
    const struct epoch *epoch = &cluster->epoch;
    size_t healing = epoch->record->n_seats - (size_t)epoch->replica_count * cluster->shard_count;
    donors_rate /= (double)healing;
    uint32_t count = 0;
    double sum = 0;
    double rate = link->intake;
    for (uint32_t i = 0; i < MOST_DONORS; i++) {
        count += link->feed_routes[i] > 0;
        sum += link->feed_routes[i];
        rate = fmax(rate, link->feed_routes[i]);
    }
    if (count == 0 ||
        sum / count * cluster->members[rank]->donor_count > FAR_SLOWER * donors_rate) {
        return;
    }
    if (!link->is_fed_slowly) {
        cluster->steering.knowledge = UNPROBED;
        rumor_review_soon(cluster, "%s", "");
    }
    rate = link->is_fed_slowly ? fmax(rate, link->far_bytes_per_second) : rate;
    link->near_bytes_per_second = link->far_bytes_per_second = rate;
    link->rated_epoch = cluster->record.epoch;
    link->is_fed_slowly = true;
}

/* One that has all its pieces keeps its seat, but has no donors any more. */
static void watch_feed(rumor_cluster *cluster, uint32_t donor, const Rumor__V1__EdgeTraffic *edge)
{
    const struct link *own = &cluster->links[donor];
    const struct member *target = cluster->members[edge->peer];
    if (target->donor_count == 0) {
        return;
    }
    double rate = tame(edge->bytes_per_second);
    bool is_usual =
        own->routes > 0 && own->slowest_route > 0 && rate > FAR_SLOWER * own->slowest_route;
    for (uint32_t i = 0; i < target->donor_count; i++) {
        if (target->donors[i] == donor) {
            feeds_of(cluster, edge->peer)->feed_routes[i] = is_usual ? INFINITY : rate;
        }
    }
    rate_by_feeds(cluster, edge->peer, own->far_bytes_per_second);
}

static void watch_intake(struct link *link, const Rumor__V1__WorkerMetrics *metrics)
{
    double bytes = 0;
    for (size_t i = 0; i < metrics->n_edges; i++) {
        bytes += tame(metrics->edges[i]->received_bytes);
    }
    double seconds = metrics->seconds - link->received_seconds;
    if (link->received_seconds == 0) {
        link->received_bytes = bytes;
        link->received_seconds = metrics->seconds;
    } else if (seconds > SHORTEST_COUNT_SECONDS) {
        link->intake = tame((bytes - link->received_bytes) / seconds);
    }
}

void rumor_links_watch(rumor_cluster *cluster, uint32_t rank,
                       const Rumor__V1__WorkerMetrics *metrics)
{
    if (metrics->epoch != cluster->record.epoch) {
        return;
    }
    if (is_fed(cluster, rank)) {
        watch_intake(feeds_of(cluster, rank), metrics);
    }
    if (!mixes(cluster, rank)) {
        return;
    }
    cluster->links[rank].is_fed_slowly = false;
    watch_routes(cluster, rank, metrics);
    for (size_t i = 0; i < metrics->n_edges; i++) {
        if (is_fed(cluster, metrics->edges[i]->peer)) {
            watch_feed(cluster, rank, metrics->edges[i]);
        }
    }
}

bool rumor_links_heals_slowly(const rumor_cluster *cluster, uint32_t replica)
{
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        const struct member *member = member_at(cluster, replica, shard);
        if (is_present(member) && member->record.epoch > 0 &&
            cluster->links[member->record.rank].is_fed_slowly) {
            return true;
        }
    }
    return false;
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
