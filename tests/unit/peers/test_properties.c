/* What must hold for every graph, on 1 to 130 nodes with 1 to 4 peers. */
#include <math.h>
#include <string.h>

#include "common/dtype.h"
#include "common/random.h"
#include "tests/unit/peers/schedules.h"

enum { MOST_NODES = 130, MOST_PEERS = 4, MIXED_ROUNDS = 12 };

struct graph_case {
    rumor_arena *arena;
    const char *graph;
    uint32_t nodes;
    uint32_t peers;
    const rumor_schedule *schedule;
};

#define EXPECT(c, condition)                                                                       \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fail_msg("%s, %u nodes, %u peers: %s", (c)->graph, (c)->nodes, (c)->peers,             \
                     #condition);                                                                  \
        }                                                                                          \
    } while (0)

/* Sizes that a new job would be refused are included: a running one can shrink into them. */
static void for_each_size(const char *graph, void (*check)(const struct graph_case *))
{
    const uint32_t most_peers = strcmp(graph, "complete") == 0 ? 1 : MOST_PEERS;
    for (uint32_t nodes = 1; nodes <= MOST_NODES; nodes++) {
        for (uint32_t peers = 1; peers <= most_peers; peers++) {
            rumor_arena arena = {0};
            const Rumor__V1__TopologySpec *spec =
                strcmp(graph, "custom") == 0
                    ? topology_at_random(&arena, nodes, peers, nodes * MOST_PEERS + peers)
                    : topology_named(&arena, graph, peers);
            const struct graph_case c = {&arena, graph, nodes, peers,
                                         schedule_of(&arena, spec, NULL, nodes)};
            const bool fits = rumor_topology_check(spec, nodes, NULL) == RUMOR_OK;
            EXPECT(&c, fits == (rumor_schedule_adaptation(c.schedule) == NULL));
            check(&c);
            rumor_arena_free(&arena);
        }
    }
}

static void for_each_graph(void (*check)(const struct graph_case *))
{
    static const char *const graphs[] = {
        "exponential",
        "two-way-exponential",
        "bipartite-exponential",
        "linear",
        "bipartite-linear",
        "ring",
        "exact",
        "complete",
        "custom",
    };
    for (size_t i = 0; i < RUMOR_COUNT(graphs); i++) {
        for_each_size(graphs[i], check);
    }
}

struct tally {
    uint64_t edges;
    uint32_t most_sends;
    uint32_t most_receives;
    bool regular;
};

/* `posted` has a zero for each pair of nodes, and has again afterwards. */
static void match_round(const struct graph_case *c, uint32_t round, double *posted,
                        struct tally *tally)
{
    rumor_peer peers[MOST_NODES];
    double surplus[MOST_NODES] = {0};
    uint32_t unmatched = 0;
    for (uint32_t node = 0; node < c->nodes; node++) {
        const uint32_t count = rumor_schedule_sends(c->schedule, round, node, peers);
        for (uint32_t i = 0; i < count; i++) {
            EXPECT(c, peers[i].node < c->nodes && peers[i].node != node && peers[i].weight > 0);
            EXPECT(c, i == 0 || peers[i].node > peers[i - 1].node);
            posted[node * c->nodes + peers[i].node] = peers[i].weight;
            surplus[node] -= peers[i].weight;
        }
        EXPECT(c, surplus[node] > -0.999);
        unmatched += count;
        tally->most_sends = RUMOR_MAX(tally->most_sends, count);
    }
    tally->edges += unmatched;
    for (uint32_t node = 0; node < c->nodes; node++) {
        const uint32_t count = rumor_schedule_receives(c->schedule, round, node, peers);
        for (uint32_t i = 0; i < count; i++) {
            EXPECT(c, peers[i].node < c->nodes && peers[i].weight > 0);
            EXPECT(c, posted[peers[i].node * c->nodes + node] == peers[i].weight);
            posted[peers[i].node * c->nodes + node] = 0;
            surplus[node] += peers[i].weight;
        }
        unmatched -= count;
        tally->most_receives = RUMOR_MAX(tally->most_receives, count);
        tally->regular = tally->regular && fabs(surplus[node]) < 1e-12;
    }
    EXPECT(c, unmatched == 0);
}

static void check_matching(const struct graph_case *c)
{
    double *posted = RUMOR_NEW(c->arena, double, c->nodes * c->nodes);
    const uint32_t period = rumor_schedule_period(c->schedule);
    struct tally tally = {.regular = true};
    for (uint32_t round = 0; round < period; round++) {
        match_round(c, round, posted, &tally);
    }
    EXPECT(c, tally.most_sends == rumor_schedule_most_sends(c->schedule));
    EXPECT(c, tally.most_receives == rumor_schedule_most_receives(c->schedule));
    EXPECT(c, (double)tally.edges / c->nodes / period == rumor_schedule_mean_sends(c->schedule));
    EXPECT(c, tally.most_sends <= c->peers || strcmp(c->graph, "complete") == 0);
    EXPECT(c, tally.regular || strcmp(c->graph, "custom") == 0);
}

static void each_send_has_its_receive(void **state)
{
    (void)state;
    for_each_graph(check_matching);
}

struct node {
    double z, w;
    double sent_z, sent_w;
};

static double through_wire(double value, rumor_dtype wire)
{
    float narrow = (float)value;
    float packed;
    rumor_dtype_convert(&packed, wire, &narrow, RUMOR_FP32, 1);
    rumor_dtype_convert(&narrow, RUMOR_FP32, &packed, wire, 1);
    return narrow;
}

/* A node knows only its own edges, as a worker does. */
static void mix(const struct graph_case *c, uint32_t round, uint32_t own, struct node *nodes)
{
    rumor_peer peers[MOST_NODES];
    struct node *node = &nodes[own];
    double mass = node->w * node->z;
    for (uint32_t i = rumor_schedule_sends(c->schedule, round, own, peers); i-- > 0;) {
        node->w -= peers[i].weight * node->sent_w;
        mass -= peers[i].weight * node->sent_w * node->sent_z;
    }
    for (uint32_t i = rumor_schedule_receives(c->schedule, round, own, peers); i-- > 0;) {
        const struct node *other = &nodes[peers[i].node];
        node->w += peers[i].weight * other->sent_w;
        mass += peers[i].weight * other->sent_w * other->sent_z;
    }
    node->z = mass / node->w;
}

static void check_conservation_on(const struct graph_case *c, rumor_dtype wire)
{
    uint64_t seed = c->nodes * MOST_PEERS + c->peers;
    struct node nodes[MOST_NODES];
    double expected = 0;
    for (uint32_t i = 0; i < c->nodes; i++) {
        nodes[i] = (struct node){.z = 4 * rumor_random_unit(&seed) - 2, .w = 1};
        expected += nodes[i].z;
    }
    const uint32_t first = rumor_random_below(&seed, rumor_schedule_period(c->schedule));
    for (uint32_t round = first; round < first + MIXED_ROUNDS; round++) {
        for (struct node *node = nodes; node < nodes + c->nodes; node++) {
            node->sent_z = through_wire(node->z, wire);
            node->sent_w = node->w;
            for (uint32_t steps = rumor_random_below(&seed, 5); steps > 0; steps--) {
                const double move = (rumor_random_unit(&seed) - 0.5) / fmax(node->w, 0.5);
                node->z += move;
                expected += node->w * move;
            }
        }
        double mass = 0;
        double weight = 0;
        for (uint32_t i = 0; i < c->nodes; i++) {
            mix(c, round, i, nodes);
            EXPECT(c, nodes[i].w > 0);
            mass += nodes[i].w * nodes[i].z;
            weight += nodes[i].w;
        }
        EXPECT(c, fabs(mass - expected) < 1e-11 && fabs(weight - c->nodes) < 1e-11);
    }
}

static void check_conservation(const struct graph_case *c)
{
    check_conservation_on(c, RUMOR_FP32);
    check_conservation_on(c, RUMOR_BF16);
}

static void the_weighted_sum_survives_uneven_steps_and_a_coarse_wire(void **state)
{
    (void)state;
    for_each_graph(check_conservation);
}

static void check_exact(const struct graph_case *c)
{
    const Rumor__V1__Topology *topology = description_of(c->arena, c->schedule);
    const double *matrix = period_matrix(c->arena, topology);
    for (uint32_t i = 0; i < c->nodes * c->nodes; i++) {
        EXPECT(c, fabs(matrix[i] - 1.0 / c->nodes) < 1e-14);
    }
    EXPECT(c, topology->contraction == 0);
    EXPECT(c, topology->period <= 2 * log(c->nodes) / log(c->peers + 1) + 2);
}

static void one_period_of_exact_or_complete_gives_the_mean(void **state)
{
    (void)state;
    for_each_size("exact", check_exact);
    for_each_size("complete", check_exact);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_send_has_its_receive),
        cmocka_unit_test(the_weighted_sum_survives_uneven_steps_and_a_coarse_wire),
        cmocka_unit_test(one_period_of_exact_or_complete_gives_the_mean),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
