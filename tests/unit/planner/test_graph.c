/* The operator graph's functions, on small graphs written as edges and on very long ones. */
#include <ctype.h>

#include "coordinator/plan/graph.h"
#include "tests/unit/planner/jobs.h"

enum { LONG = 100000, TEXT_BYTES = 512 };

/* `nodes` has one letter for each, with the capitals, the operators, first. `edges` has pairs. */
static rumor_graph graph_of(rumor_arena *arena, const char *nodes, const char *edges)
{
    rumor_graph graph = {.nodes = (uint32_t)strlen(nodes)};
    graph.names = RUMOR_NEW(arena, const char *, graph.nodes);
    for (uint32_t node = 0; node < graph.nodes; node++) {
        graph.names[node] = rumor_arena_printf(arena, "%c", nodes[node]);
        graph.operators += isupper((unsigned char)nodes[node]) != 0;
    }
    size_t count = (strlen(edges) + 1) / 3;
    rumor_graph_edge *list = RUMOR_NEW(arena, rumor_graph_edge, count);
    for (size_t i = 0; i < count; i++) {
        list[i].from = (uint32_t)(strchr(nodes, edges[3 * i]) - nodes);
        list[i].to = (uint32_t)(strchr(nodes, edges[3 * i + 1]) - nodes);
    }
    assert_int_equal(rumor_graph_connect(arena, &graph, list, count, NULL), RUMOR_OK);
    return graph;
}

static const char *spell(rumor_arena *arena, const rumor_graph *graph, const uint32_t *nodes,
                         uint32_t count)
{
    char *text = RUMOR_NEW(arena, char, count + 1);
    for (uint32_t i = 0; i < count; i++) {
        text[i] = *graph->names[nodes[i]];
    }
    return text;
}

static const char *order_of(rumor_arena *arena, const rumor_graph *graph, rumor_order_kind kind)
{
    rumor_order order;
    assert_int_equal(rumor_graph_order(arena, graph, kind, &order, NULL), RUMOR_OK);
    return spell(arena, graph, order.operators, order.count);
}

static void adjacency_is_ascending_and_names_each_once(void **state)
{
    rumor_graph graph = graph_of(*state, "ABCDuvw", "Cw Av Au wD vD uD uD vB");
    const rumor_lists *producers = &graph.producers;
    const rumor_lists *consumers = &graph.consumers;
    assert_string_equal(
        spell(*state, &graph, rumor_list(producers, 3), rumor_list_length(producers, 3)), "AC");
    assert_string_equal(
        spell(*state, &graph, rumor_list(consumers, 0), rumor_list_length(consumers, 0)), "BD");
    assert_int_equal(rumor_list_length(producers, 0), 0);
    assert_int_equal(rumor_list_length(consumers, 3), 0);
}

static void cycles_are_spelled_out(void **state)
{
    static const struct {
        const char *nodes, *edges, *cycle;
    } cases[] = {
        {"Aa", "Aa aA", "A -> A"},
        {"ABab", "Aa aB Bb bA", "A -> B -> A"},
        {"SABsab", "Ss sA Aa aB Bb bA", "A -> B -> A"},
        {"TABCabc", "Aa aB Bb bC Cc cA cT", "C -> A -> B -> C"},
    };
    for (size_t i = 0; i < 2 * RUMOR_COUNT(cases); i++) {
        rumor_graph graph = graph_of(*state, cases[i / 2].nodes, cases[i / 2].edges);
        rumor_order order;
        rumor_error err;
        assert_int_equal(rumor_graph_order(*state, &graph, (rumor_order_kind)(i % 2), &order, &err),
                         RUMOR_INVALID);
        assert_string_equal(strstr(err.message, ": ") + 2, cases[i / 2].cycle);
    }
}

static void orders_and_components(void **state)
{
    static const struct {
        const char *nodes, *edges, *topological, *depth_first;
        uint32_t components;
    } cases[] = {
        {"ABCDEabcd", "Aa aB Bb bC bD Bc cE Cd dE", "ABCDE", "ABCED", 1},
        {"ABCDEabcd", "Aa aB Bb bC bD Cd cE", "ABCDE", "ABCDE", 2},
        {"ABCab", "Aa aB aC Bb bC", "ABC", "ABC", 1},
        {"CBAab", "Aa aB aC Bb bC", "ABC", "ABC", 1},
        {"Ax", "xA", "A", "A", 1},
        {"CABv", "Av Bv vC", "ABC", "ABC", 1},
        {"ABCDEabc", "Aa aB aC Bb Cc bD cE", "ABCDE", "ABDCE", 1},
        {"", "", "", "", 0},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        rumor_graph graph = graph_of(*state, cases[i].nodes, cases[i].edges);
        assert_string_equal(order_of(*state, &graph, RUMOR_TOPOLOGICAL), cases[i].topological);
        assert_string_equal(order_of(*state, &graph, RUMOR_DEPTH_FIRST), cases[i].depth_first);
        rumor_components components;
        assert_int_equal(rumor_graph_components(*state, &graph, &components, NULL), RUMOR_OK);
        assert_int_equal(components.count, cases[i].components);
    }
}

static void cleaning_drops_nodes_without_edges(void **state)
{
    rumor_graph graph = graph_of(*state, "ABCab", "Aa aC");
    rumor_components components;
    assert_int_equal(rumor_graph_components(*state, &graph, &components, NULL), RUMOR_OK);
    assert_int_equal(components.count, 3);
    rumor_graph_clean(&graph);
    assert_int_equal(rumor_graph_components(*state, &graph, &components, NULL), RUMOR_OK);
    assert_int_equal(components.count, 1);
    assert_string_equal(order_of(*state, &graph, RUMOR_TOPOLOGICAL), "AC");
    assert_string_equal(order_of(*state, &graph, RUMOR_DEPTH_FIRST), "AC");
}

static void the_report_gives_each_node_with_its_inputs_and_outputs(void **state)
{
    rumor_graph graph = graph_of(*state, "ABCab", "Aa aB bC");
    rumor_components components;
    assert_int_equal(rumor_graph_components(*state, &graph, &components, NULL), RUMOR_OK);
    char text[TEXT_BYTES];
    FILE *out = fmemopen(text, sizeof text, "w");
    rumor_graph_write_components(&graph, &components, 2, out);
    fclose(out);
    assert_string_equal(text, "part 1: operator A (in: none; out: a), tensor a (in: A; out: B) and "
                              "1 more. part 2: operator C (in: b; out: none), tensor b (in: none; "
                              "out: C)");
}

/* Declared from its end, so that every walk goes the whole way down. */
static rumor_graph long_chain(rumor_arena *arena, bool closed)
{
    rumor_graph graph = {.operators = LONG, .nodes = 2 * LONG};
    graph.names = RUMOR_NEW(arena, const char *, graph.nodes);
    rumor_graph_edge *edges = RUMOR_NEW(arena, rumor_graph_edge, 2 * LONG);
    for (uint32_t op = 0; op < LONG; op++) {
        graph.names[op] = graph.names[LONG + op] = "op";
        edges[2 * op] = (rumor_graph_edge){op, LONG + op};
        edges[2 * op + 1] = (rumor_graph_edge){LONG + (op + 1) % LONG, op};
    }
    assert_int_equal(rumor_graph_connect(arena, &graph, edges, 2 * LONG - !closed, NULL), RUMOR_OK);
    return graph;
}

static void long_chains_need_no_stack(void **state)
{
    rumor_graph graph = long_chain(*state, false);
    rumor_order order;
    for (rumor_order_kind kind = RUMOR_TOPOLOGICAL; kind <= RUMOR_DEPTH_FIRST; kind++) {
        assert_int_equal(rumor_graph_order(*state, &graph, kind, &order, NULL), RUMOR_OK);
        assert_int_equal(order.count, LONG);
        for (uint32_t i = 0; i < LONG; i++) {
            assert_int_equal(order.operators[i], LONG - 1 - i);
        }
    }
    rumor_components components;
    assert_int_equal(rumor_graph_components(*state, &graph, &components, NULL), RUMOR_OK);
    assert_int_equal(components.count, 1);

    graph = long_chain(*state, true);
    rumor_error err;
    assert_int_equal(rumor_graph_order(*state, &graph, RUMOR_TOPOLOGICAL, &order, &err),
                     RUMOR_INVALID);
    assert_non_null(strstr(err.message, "op -> (99976 more) -> op"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(adjacency_is_ascending_and_names_each_once),
        ARENA_TEST(cycles_are_spelled_out),
        ARENA_TEST(orders_and_components),
        ARENA_TEST(cleaning_drops_nodes_without_edges),
        ARENA_TEST(the_report_gives_each_node_with_its_inputs_and_outputs),
        ARENA_TEST(long_chains_need_no_stack),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
