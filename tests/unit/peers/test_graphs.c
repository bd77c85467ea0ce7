/* Particular schedules, refusals, and what a job gets after it shrinks. */
#include <math.h>
#include <string.h>

#include "tests/unit/peers/schedules.h"

#define EDGE(src, dst, weight) "{\"src\":" #src ",\"dst\":" #dst ",\"weight\":" #weight "}"
#define ROUND(edges) "{\"edges\":[" edges "]}"
#define CUSTOM(rounds) "{\"graph\":\"custom\",\"rounds\":[" rounds "]}"
#define AND ","

static rumor_arena arena;

static int free_arena(void **state)
{
    (void)state;
    rumor_arena_free(&arena);
    return 0;
}

/* A node's sends as "dst:weight", with "|" between rounds. */
static const char *sends_of(const rumor_schedule *schedule, uint32_t node)
{
    rumor_peer *peers = RUMOR_NEW(&arena, rumor_peer, rumor_schedule_most_sends(schedule));
    const char *text = "";
    for (uint32_t round = 0; round < rumor_schedule_period(schedule); round++) {
        text = rumor_arena_printf(&arena, "%s%s", text, round > 0 ? "|" : "");
        const uint32_t count = rumor_schedule_sends(schedule, round, node, peers);
        for (uint32_t i = 0; i < count; i++) {
            text = rumor_arena_printf(&arena, "%s%s%u:%.2f", text, i > 0 ? " " : "", peers[i].node,
                                      peers[i].weight);
        }
    }
    return text;
}

static rumor_schedule *named(const char *graph, uint32_t nodes, uint32_t peers)
{
    return schedule_of(&arena, topology_named(&arena, graph, peers), NULL, nodes);
}

static void nodes_send_where_the_graph_says(void **state)
{
    (void)state;
    static const struct {
        const char *graph;
        uint32_t nodes, peers, node;
        const char *want;
    } cases[] = {
        {"exponential", 1, 3, 0, ""},
        {"exponential", 9, 1, 6, "7:0.50|8:0.50|1:0.50|5:0.50"},
        {"exponential", 6, 2, 0, "1:0.33 2:0.33|3:0.33"},         /* hop 6 is no edge */
        {"two-way-exponential", 4, 2, 1, "0:0.33 2:0.33|3:0.67"}, /* +2 and -2 merge */
        {"bipartite-exponential", 10, 2, 0, "1:0.33 9:0.33|3:0.33 7:0.33|5:0.67|1:0.33 9:0.33"},
        {"linear", 5, 1, 0, "1:0.50|4:0.50|3:0.50|2:0.50"},
        {"bipartite-linear", 4, 3, 2, "1:0.50 3:0.25|1:0.25 3:0.50|1:0.25 3:0.50|1:0.50 3:0.25"},
        {"ring", 16, 1, 15, "0:0.50"},
        {"ring", 16, 2, 0, "1:0.33 15:0.33"},
        {"complete", 4, 1, 2, "0:0.25 1:0.25 3:0.25"},
        {"exact", 3, 1, 0, "1:0.50|2:0.67|1:0.50"},
        {"exact", 3, 1, 2, "|0:0.67|"},
        {"exact", 6, 2, 0, "1:0.50|2:0.33 4:0.33"},
        {"exact", 3, UINT32_MAX, 0, "1:0.33 2:0.33"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        const char *got =
            sends_of(named(cases[i].graph, cases[i].nodes, cases[i].peers), cases[i].node);
        if (strcmp(got, cases[i].want) != 0) {
            fail_msg("%s on %u: %s", cases[i].graph, cases[i].nodes, got);
        }
    }
}

static void periods_have_their_lengths(void **state)
{
    (void)state;
    static const struct {
        const char *graph;
        uint32_t nodes, peers, want;
    } cases[] = {
        {"exponential", 243, 2, 5},
        {"exponential", 244, 2, 6},
        {"exponential", 65536, 1, 16},
        {"exact", 5, 1, 5},
        {"exact", 6, 1, 4},
        {"exact", 7, 1, 5},
        {"exact", 25, 1, 9},
        {"exact", 65535, 1, 31},
        {"linear", 65536, 1, 65536},
        {"complete", 65536, 1, 1},
        {"exponential", 65536, 65535, 1},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        uint32_t got = rumor_schedule_period(named(cases[i].graph, cases[i].nodes, cases[i].peers));
        if (got != cases[i].want) {
            fail_msg("%s on %u: %u rounds", cases[i].graph, cases[i].nodes, got);
        }
    }
}

static void the_description_names_passive_nodes_and_spares_a_long_list(void **state)
{
    (void)state;
    const rumor_schedule *schedule = named("bipartite-linear", 6, 1);
    Rumor__V1__Topology *topology;
    assert_int_equal(rumor_schedule_describe(&arena, schedule, 36, &topology, NULL), RUMOR_OK);
    assert_true(topology->bipartite && topology->regular && topology->dynamic);
    assert_int_equal(topology->n_passive, 3);
    assert_memory_equal(topology->passive, ((uint32_t[]){0, 2, 4}), 3 * sizeof(uint32_t));
    assert_int_equal(topology->n_rounds, 6);
    assert_int_equal(rumor_schedule_describe(&arena, schedule, 35, &topology, NULL), RUMOR_OK);
    assert_int_equal(topology->n_rounds, 0);
    assert_true(topology->period == 6 && topology->edges == 36);
}

static void a_topology_that_cannot_work_is_refused_with_its_path(void **state)
{
    (void)state;
    static const struct {
        const char *json;
        uint32_t nodes;
        const char *want; /* NULL: accepted */
    } cases[] = {
        {"{}", 65536, NULL},
        {"{}", 65537, "topology: a graph has 1 to 65536 nodes"},
        {"{\"graph\":\"rnig\"}", 4, "topology.graph: unknown graph 'rnig'; did you mean 'ring'"},
        {"{\"peers\":0}", 4, "topology.peers: must be at least 1"},
        {"{\"peers\":3}", 4, NULL},
        {"{\"peers\":4}", 4, "topology.peers: 'exponential' on 4 nodes allows at most 3, not 4"},
        {"{\"peers\":4}", 1, NULL},
        {"{\"graph\":\"ring\",\"peers\":3}", 9,
         "topology.peers: 'ring' on 9 nodes allows at most 2"},
        {"{\"graph\":\"two-way-exponential\",\"peers\":8}", 16, NULL},
        {"{\"graph\":\"two-way-exponential\",\"peers\":9}", 16, "topology.peers"},
        {"{\"graph\":\"linear\",\"peers\":65}", 65536, "topology.peers"},
        {"{\"graph\":\"bipartite-linear\"}", 5, "topology.graph: 'bipartite-linear' needs an even"},
        {"{\"graph\":\"bipartite-linear\"}", 1, NULL},
        {"{\"graph\":\"ring\",\"rounds\":[{}]}", 2, "topology.rounds: the graph 'ring' makes"},
        {CUSTOM(""), 2, "topology.rounds: the graph 'custom' needs"},
        {CUSTOM(ROUND("")), 1, NULL},
        {CUSTOM(ROUND(EDGE(0, 1, 0.5)) AND ROUND(EDGE(1, 0, 0.999))), 2, NULL},
        {CUSTOM(ROUND(EDGE(0, 1, 0.5) AND EDGE(1, 2, 0.5))), 2,
         "topology.rounds[0].edges[1].dst: node 2 is out of range"},
        {CUSTOM(ROUND("") AND ROUND(EDGE(4000000000, 1, 0.5))), 2,
         "topology.rounds[1].edges[0].src: node 4000000000"},
        {CUSTOM(ROUND(EDGE(1, 1, 0.5))), 2, "topology.rounds[0].edges[0].dst: node 1 sends to it"},
        {CUSTOM(ROUND(EDGE(0, 1, 0))), 2, "topology.rounds[0].edges[0].weight: must be positive"},
        {CUSTOM(ROUND(EDGE(0, 1, "NaN"))), 2, "topology.rounds[0].edges[0].weight"},
        {CUSTOM(ROUND(EDGE(2, 0, 0.7) AND EDGE(2, 1, 0.2) AND EDGE(2, 3, 0.1))), 4,
         "topology.rounds[0]: node 2 gives away 1 of"},
        {CUSTOM(ROUND(EDGE(0, 2, 0.5) AND EDGE(2, 0, 0.5))), 4,
         "topology.rounds: the rounds together are not strongly connected: no path leads from "
         "node 0 to nodes 1, 3"},
        {CUSTOM(ROUND(EDGE(0, 1, 0.5))), 2,
         "topology.rounds: the rounds together are not strongly connected: no path leads from "
         "node 1 to node 0"},
        {CUSTOM(ROUND("")), 65536,
         "topology.rounds: the rounds together are not strongly connected: no path leads from "
         "node 0 to nodes 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12 and 65523 more"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        Rumor__V1__TopologySpec *spec = topology_from(&arena, cases[i].json);
        rumor_error err = {0};
        if (rumor_topology_normalize(&arena, spec, &err) == RUMOR_OK) {
            rumor_topology_check(spec, cases[i].nodes, &err);
        }
        const char *want = cases[i].want ? cases[i].want : "";
        if (err.code != (cases[i].want ? RUMOR_INVALID : RUMOR_OK) ||
            strncmp(err.message, want, strlen(want)) != 0) {
            fail_msg("%s on %u: '%s'", cases[i].json, cases[i].nodes, err.message);
        }
    }
}

static void a_shrunken_job_gets_a_graph_that_fits(void **state)
{
    (void)state;
    const rumor_schedule *capped = named("exponential", 3, 3);
    assert_string_equal(sends_of(capped, 0), "1:0.33 2:0.33");
    assert_string_equal(rumor_schedule_adaptation(capped),
                        "'exponential' on 3 nodes cannot have 3 peers a round; using 2");

    const rumor_schedule *odd = named("bipartite-exponential", 5, 1);
    assert_string_equal(sends_of(odd, 0), "1:0.50|2:0.50|4:0.50");
    assert_non_null(strstr(rumor_schedule_adaptation(odd), "even number"));
    assert_string_equal(description_of(&arena, odd)->graph, "exponential");
    assert_false(description_of(&arena, odd)->bipartite);
}

static void a_custom_graph_drops_absent_nodes_while_it_stays_connected(void **state)
{
    (void)state;
    /* A star around node 1, whose edge to node 3 is listed in two halves. */
    Rumor__V1__TopologySpec *star = topology_from(
        &arena,
        CUSTOM(ROUND(EDGE(1, 3, 0.1) AND EDGE(1, 0, 0.1) AND EDGE(1, 2, 0.3) AND EDGE(1, 3, 0.1))
                   AND ROUND(EDGE(0, 1, 0.5) AND EDGE(2, 1, 0.6) AND EDGE(3, 1, 0.7))));
    assert_int_equal(rumor_topology_normalize(&arena, star, NULL), RUMOR_OK);

    const rumor_schedule *whole = schedule_of(&arena, star, NULL, 4);
    assert_string_equal(sends_of(whole, 1), "0:0.10 2:0.30 3:0.20|");
    assert_int_equal(rumor_schedule_most_receives(whole), 3);
    assert_false(description_of(&arena, whole)->regular);

    const rumor_schedule *without_leaf = schedule_of(&arena, star, (uint32_t[]){1, 2, 3}, 3);
    assert_null(rumor_schedule_adaptation(without_leaf));
    assert_string_equal(sends_of(without_leaf, 0), "1:0.30 2:0.20|");
    assert_string_equal(sends_of(without_leaf, 2), "|0:0.70");

    const rumor_schedule *without_hub = schedule_of(&arena, star, (uint32_t[]){0, 2, 3}, 3);
    assert_non_null(strstr(rumor_schedule_adaptation(without_hub), "node 0 to nodes 2, 3"));
    assert_string_equal(sends_of(without_hub, 0), "1:0.50|2:0.50");

    assert_non_null(
        strstr(rumor_schedule_adaptation(schedule_of(&arena, star, NULL, 5)), "node 4"));
    assert_string_equal(sends_of(schedule_of(&arena, star, (uint32_t[]){2}, 1), 0), "");
}

static void contraction_has_its_known_values(void **state)
{
    (void)state;
    const struct {
        const char *graph;
        uint32_t nodes, peers;
        double want;
    } cases[] = {
        {"exponential", 1, 1, 0},        {"exponential", 8, 1, 0},
        {"exponential", 7, 1, 0.125},    {"exponential", 81, 2, 0},
        {"exponential", 65536, 1, 0},    {"exact", 65535, 1, 0},
        {"ring", 16, 1, cos(M_PI / 16)}, {"ring", 65536, 2, (1 + 2 * cos(M_PI / 32768)) / 3},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        double got;
        const rumor_schedule *schedule = named(cases[i].graph, cases[i].nodes, cases[i].peers);
        assert_int_equal(rumor_schedule_contraction(schedule, &got, NULL), RUMOR_OK);
        if (fabs(got - cases[i].want) > 1e-13 * cases[i].want) {
            fail_msg("%s on %u: %.17g", cases[i].graph, cases[i].nodes, got);
        }
    }
}

/* a * b, or its first factor transposed. */
static double *product(const double *a, const double *b, size_t n, bool transposed)
{
    double *out = RUMOR_NEW(&arena, double, n *n);
    for (size_t i = 0; i < n * n; i++) {
        for (size_t k = 0; k < n; k++) {
            out[i] += a[transposed ? k * n + i / n : i / n * n + k] * b[k * n + i % n];
        }
    }
    return out;
}

/* By squaring dense matrices: the limit first, then the trace of a high power of the square. */
static double dense_contraction(const Rumor__V1__Topology *topology)
{
    const size_t n = topology->nodes;
    double *period = period_matrix(&arena, topology);
    double *limit = period;
    for (int i = 0; i < 14; i++) {
        limit = product(limit, limit, n, false);
    }
    for (size_t i = 0; i < n * n; i++) {
        period[i] -= limit[i];
    }
    double *power = product(period, period, n, true);
    double norm = 1;
    for (int i = 1; i <= 30; i++) {
        double trace = 1e-300;
        for (size_t j = 0; j < n; j++) {
            trace += power[j * n + j];
        }
        for (size_t j = 0; j < n * n; j++) {
            power[j] /= trace;
        }
        norm *= pow(trace, ldexp(1, -i));
        power = product(power, power, n, false);
    }
    return norm;
}

static void check_against_dense(const Rumor__V1__TopologySpec *spec, uint32_t nodes)
{
    const Rumor__V1__Topology *topology =
        description_of(&arena, schedule_of(&arena, spec, NULL, nodes));
    const double want = dense_contraction(topology);
    if (!(fabs(topology->contraction - want) < 1e-7)) {
        fail_msg("%s on %u: %.12g, not %.12g", spec->graph, nodes, topology->contraction, want);
    }
}

static void contraction_equals_that_of_the_dense_matrix(void **state)
{
    (void)state;
    static const char *const graphs[] = {"exponential", "bipartite-exponential", "linear", "exact"};
    for (uint32_t nodes = 2; nodes <= 14; nodes++) {
        const uint32_t peers = nodes % 3 + 1;
        check_against_dense(topology_at_random(&arena, nodes, peers, nodes), nodes);
        for (size_t i = 0; i < RUMOR_COUNT(graphs); i++) {
            Rumor__V1__TopologySpec *spec = topology_named(&arena, graphs[i], peers);
            check_against_dense(spec, nodes);

            const Rumor__V1__Topology *listed =
                description_of(&arena, schedule_of(&arena, spec, NULL, nodes));
            spec->graph = "custom";
            spec->n_rounds = listed->n_rounds;
            spec->rounds = listed->rounds;
            check_against_dense(spec, nodes);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nodes_send_where_the_graph_says),
        cmocka_unit_test(periods_have_their_lengths),
        cmocka_unit_test(the_description_names_passive_nodes_and_spares_a_long_list),
        cmocka_unit_test(a_topology_that_cannot_work_is_refused_with_its_path),
        cmocka_unit_test(a_shrunken_job_gets_a_graph_that_fits),
        cmocka_unit_test(a_custom_graph_drops_absent_nodes_while_it_stays_connected),
        cmocka_unit_test(contraction_has_its_known_values),
        cmocka_unit_test(contraction_equals_that_of_the_dense_matrix),
    };
    return cmocka_run_group_tests(tests, NULL, free_arena);
}
