/* Graphs in which every node takes the same hops, so that node 0's edges describe them all. */
#include <complex.h>
#include <math.h>
#include <stdlib.h>

#include "common/macros.h"
#include "coordinator/plan/peers/family.h"

/* A worker is sent its edges for a whole period. Only the linear graphs come near this many. */
enum { MOST_OWN_EDGES = 1 << 22 };

/* How many powers of `base` are below `nodes`. A floating-point logarithm would miscount. */
static uint32_t levels(uint32_t nodes, uint64_t base)
{
    uint32_t count = 0;
    for (uint64_t power = 1; power < nodes; power *= base) {
        count++;
    }
    return count;
}

static uint32_t exponential_length(uint32_t nodes, uint32_t peers)
{
    return levels(nodes, peers + 1) * peers;
}

static int64_t exponential_hop(uint32_t entry, uint32_t peers)
{
    int64_t hop = entry % peers + 1;
    for (uint32_t level = 0; level < entry / peers; level++) {
        hop *= peers + 1;
    }
    return hop;
}

static uint32_t all_others(uint32_t nodes)
{
    return nodes - 1;
}

/* The other lists take each distance forward and then backward. */
static int64_t either_way(uint32_t entry, int64_t distance)
{
    return entry % 2 == 0 ? distance : -distance;
}

static uint32_t two_way_length(uint32_t nodes, uint32_t peers)
{
    (void)peers;
    return 2 * levels(nodes, 2);
}

static int64_t two_way_hop(uint32_t entry, uint32_t peers)
{
    (void)peers;
    return either_way(entry, INT64_C(1) << entry / 2);
}

static int64_t bipartite_hop(uint32_t entry, uint32_t peers)
{
    (void)peers;
    return either_way(entry, entry < 2 ? 1 : 1 + (INT64_C(1) << entry / 2));
}

static uint32_t two_way_most_peers(uint32_t nodes)
{
    return RUMOR_MIN(two_way_length(nodes, 1), nodes - 1);
}

static uint32_t linear_length(uint32_t nodes, uint32_t peers)
{
    (void)peers;
    return nodes / 2 * 2;
}

static int64_t linear_hop(uint32_t entry, uint32_t peers)
{
    (void)peers;
    return either_way(entry, entry / 2 * 2 + 1);
}

static uint32_t linear_most_peers(uint32_t nodes)
{
    return RUMOR_MIN(nodes - 1, MOST_OWN_EDGES / linear_length(nodes, 1));
}

static uint32_t ring_length(uint32_t nodes, uint32_t peers)
{
    (void)nodes;
    (void)peers;
    return 2;
}

static uint32_t ring_most_peers(uint32_t nodes)
{
    return RUMOR_MIN(2, nodes - 1);
}

const rumor_hop_list rumor_hops_exponential = {exponential_length, exponential_hop, all_others};
const rumor_hop_list rumor_hops_two_way_exponential = {two_way_length, two_way_hop,
                                                       two_way_most_peers};
const rumor_hop_list rumor_hops_bipartite_exponential = {two_way_length, bipartite_hop,
                                                         two_way_most_peers};
const rumor_hop_list rumor_hops_linear = {linear_length, linear_hop, linear_most_peers};
const rumor_hop_list rumor_hops_ring = {ring_length, linear_hop, ring_most_peers};

/* Node 0's sends in one round. A schedule's layout is an array of these. */
struct hop_round {
    rumor_peer *hops;
    uint32_t count;
};

static int by_node(const void *left, const void *right)
{
    const rumor_peer *a = left;
    const rumor_peer *b = right;
    return (a->node > b->node) - (a->node < b->node);
}

static void sort_peers(rumor_peer *peers, uint32_t count)
{
    if (count > 1) {
        qsort(peers, count, sizeof *peers, by_node);
    }
}

static uint32_t edges_of(const rumor_schedule *schedule, enum rumor_edge_direction direction,
                         uint32_t round, uint32_t node, rumor_peer *peers)
{
    const struct hop_round *own = (const struct hop_round *)schedule->layout + round;
    for (uint32_t i = 0; i < own->count; i++) {
        uint32_t hop = own->hops[i].node;
        uint32_t other = direction == RUMOR_SENDS ? node + hop : node + schedule->nodes - hop;
        peers[i] = (rumor_peer){other % schedule->nodes, own->hops[i].weight};
    }
    sort_peers(peers, own->count);
    return own->count;
}

/* What a period leaves of one wave around the nodes. No round amplifies, so the product is given up
 * once it is down to `floor`. */
static double wave_gain(const rumor_schedule *schedule, const double complex *roots, uint64_t wave,
                        double floor)
{
    const struct hop_round *rounds = schedule->layout;
    double gain = 1;
    for (uint32_t round = 0; round < schedule->period && gain > floor; round++) {
        double complex factor = 1;
        for (uint32_t i = 0; i < rounds[round].count; i++) {
            const rumor_peer *hop = &rounds[round].hops[i];
            factor += hop->weight * (roots[hop->node * wave % schedule->nodes] - 1);
        }
        gain *= cabs(factor);
    }
    return gain;
}

/* The rounds are circulant matrices: waves are their orthogonal eigenvectors, and wave 0 is the
 * limit. So the spectral norm is the largest gain of any other wave. */
static rumor_status contraction(const rumor_schedule *schedule, double *out, rumor_error *err)
{
    double complex *roots = calloc(schedule->nodes, sizeof *roots);
    if (!roots) {
        return rumor_fail_memory(err, "the spectrum of a schedule");
    }
    for (uint32_t i = 0; i < schedule->nodes; i++) {
        roots[i] = cexp(2 * M_PI * I * i / schedule->nodes);
    }
    double worst = RUMOR_NEGLIGIBLE / 2;
    for (uint32_t wave = 1; wave <= schedule->nodes / 2; wave++) {
        worst = fmax(worst, wave_gain(schedule, roots, wave, worst));
    }
    free(roots);
    *out = worst;
    return RUMOR_OK;
}

static uint32_t greatest_common_divisor(uint32_t a, uint32_t b)
{
    while (b != 0) {
        uint32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* Repeated hops become one edge, and a hop of 0 none. */
static uint32_t merge_hops(rumor_peer *hops, uint32_t count)
{
    sort_peers(hops, count);
    uint32_t kept = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (kept > 0 && hops[kept - 1].node == hops[i].node) {
            hops[kept - 1].weight += hops[i].weight;
        } else if (hops[i].node != 0) {
            hops[kept++] = hops[i];
        }
    }
    return kept;
}

rumor_status rumor_hops_build(rumor_arena *arena, const rumor_hop_list *list,
                              rumor_schedule *schedule, rumor_error *err)
{
    const int64_t nodes = schedule->nodes;
    const uint32_t peers = schedule->peers;
    const uint32_t length = list->length(schedule->nodes, peers);
    schedule->period = schedule->dynamic ? length / greatest_common_divisor(length, peers) : 1;
    struct hop_round *rounds = RUMOR_NEW(arena, struct hop_round, schedule->period);
    rumor_peer *hops = RUMOR_NEW(arena, rumor_peer, (size_t)schedule->period * peers);
    if (!rounds || !hops) {
        return rumor_fail_memory(err, "a schedule");
    }
    uint32_t most = 0;
    for (uint32_t round = 0; round < schedule->period; round++, hops += peers) {
        for (uint32_t j = 0; j < peers; j++) {
            int64_t hop = list->hop((round * peers + j) % length, peers);
            hops[j] = (rumor_peer){(uint32_t)((hop % nodes + nodes) % nodes), 1.0 / (peers + 1)};
        }
        rounds[round] = (struct hop_round){hops, merge_hops(hops, peers)};
        most = RUMOR_MAX(most, rounds[round].count);
        schedule->edges += (uint64_t)rounds[round].count * schedule->nodes;
    }
    schedule->most[RUMOR_SENDS] = schedule->most[RUMOR_RECEIVES] = most;
    schedule->layout = rounds;
    schedule->edges_of = edges_of;
    schedule->contraction = contraction;
    return RUMOR_OK;
}
