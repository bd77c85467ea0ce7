/* The graphs by name: which requests are valid, and what a job gets once its graph stops fitting.
 */
#include "common/defaults.h"
#include "common/macros.h"
#include "common/suggest.h"
#include "coordinator/plan/peers/family.h"

enum family { HOPS, EXACT, COMPLETE, CUSTOM };

/* The first is the default, and stands in for a graph that no longer fits. */
static const struct graph {
    const char *name;
    const rumor_hop_list *hops;
    enum family family;
    bool bipartite;
    bool dynamic;
} graphs[] = {
    {"exponential", &rumor_hops_exponential, HOPS, false, true},
    {"two-way-exponential", &rumor_hops_two_way_exponential, HOPS, false, true},
    {"bipartite-exponential", &rumor_hops_bipartite_exponential, HOPS, true, true},
    {"linear", &rumor_hops_linear, HOPS, false, true},
    {"bipartite-linear", &rumor_hops_linear, HOPS, true, true},
    {"ring", &rumor_hops_ring, HOPS, false, false},
    {"exact", NULL, EXACT, false, true},
    {"complete", NULL, COMPLETE, false, false},
    {"custom", NULL, CUSTOM, false, false},
};

static rumor_status find_graph(const char *name, const struct graph **out, rumor_error *err)
{
    size_t index = 0;
    RUMOR_TRY(RUMOR_CHOOSE("topology.graph", "graph", name, graphs, &index, err));
    *out = &graphs[index];
    return RUMOR_OK;
}

rumor_status rumor_topology_normalize(rumor_arena *arena, Rumor__V1__TopologySpec *spec,
                                      rumor_error *err)
{
    if (!spec->graph[0]) {
        spec->graph = rumor_arena_strdup(arena, spec->n_rounds > 0 ? "custom" : graphs[0].name);
        if (!spec->graph) {
            return rumor_fail_memory(err, "a topology");
        }
    }
    RUMOR_DEFAULT_FIELD(spec, peers, 1);
    const struct graph *graph;
    RUMOR_TRY(find_graph(spec->graph, &graph, err));
    if (spec->peers == 0) {
        return rumor_fail(err, RUMOR_INVALID, "topology.peers: must be at least 1");
    }
    if (graph->family == CUSTOM) {
        return rumor_custom_check_edges(spec, err);
    }
    if (spec->n_rounds > 0) {
        return rumor_fail(err, RUMOR_INVALID,
                          "topology.rounds: the graph '%s' makes its own rounds; leave them out, "
                          "or use the graph 'custom'",
                          graph->name);
    }
    return RUMOR_OK;
}

rumor_status rumor_topology_check(const Rumor__V1__TopologySpec *spec, uint32_t nodes,
                                  rumor_error *err)
{
    const struct graph *graph;
    RUMOR_TRY(find_graph(spec->graph, &graph, err));
    if (nodes == 0 || nodes > RUMOR_MAX_NODES) {
        return rumor_fail(err, RUMOR_INVALID, "topology: a graph has 1 to %d nodes, not %u",
                          RUMOR_MAX_NODES, nodes);
    }
    if (graph->family == CUSTOM) {
        return rumor_custom_check_nodes(spec, nodes, err);
    }
    if (graph->family != HOPS || nodes == 1) {
        return RUMOR_OK;
    }
    if (graph->bipartite && nodes % 2 != 0) {
        return rumor_fail(err, RUMOR_INVALID,
                          "topology.graph: '%s' needs an even number of nodes, not %u; "
                          "'exponential' and 'exact' take any number",
                          graph->name, nodes);
    }
    uint32_t most = graph->hops->most_peers(nodes);
    if (spec->peers > most) {
        return rumor_fail(err, RUMOR_INVALID,
                          "topology.peers: '%s' on %u nodes allows at most %u, not %u", graph->name,
                          nodes, most, spec->peers);
    }
    return RUMOR_OK;
}

static rumor_schedule outline(const struct graph *graph, uint32_t nodes, uint32_t peers)
{
    return (rumor_schedule){.graph = graph->name,
                            .nodes = nodes,
                            .peers = peers,
                            .period = 1,
                            .regular = true,
                            .bipartite = graph->bipartite,
                            .dynamic = graph->dynamic};
}

static rumor_status build_hops(rumor_arena *arena, const struct graph *graph,
                               rumor_schedule *schedule, rumor_error *err)
{
    uint32_t asked = schedule->peers;
    schedule->peers = RUMOR_MIN(asked, graph->hops->most_peers(schedule->nodes));
    if (schedule->peers < asked) {
        schedule->adaptation =
            rumor_arena_printf(arena, "'%s' on %u nodes cannot have %u peers a round; using %u",
                               graph->name, schedule->nodes, asked, schedule->peers);
        if (!schedule->adaptation) {
            return rumor_fail_memory(err, "a schedule");
        }
    }
    return rumor_hops_build(arena, graph->hops, schedule, err);
}

static rumor_status build_stand_in(rumor_arena *arena, const char *why, rumor_schedule *schedule,
                                   rumor_error *err)
{
    const char *adaptation =
        rumor_arena_printf(arena, "'%s' does not fit the %u nodes that are there (%s); using '%s'",
                           schedule->graph, schedule->nodes, why, graphs[0].name);
    if (!adaptation) {
        return rumor_fail_memory(err, "a schedule");
    }
    *schedule = outline(&graphs[0], schedule->nodes, schedule->peers);
    RUMOR_TRY(build_hops(arena, &graphs[0], schedule, err));
    schedule->adaptation = adaptation;
    return RUMOR_OK;
}

static rumor_status build_custom(rumor_arena *arena, const Rumor__V1__TopologySpec *spec,
                                 const uint32_t *live, rumor_schedule *schedule, rumor_error *err)
{
    rumor_error why;
    rumor_status status = rumor_custom_build(arena, spec, live, schedule, &why);
    if (status == RUMOR_INVALID) {
        return build_stand_in(arena, why.message, schedule, err);
    }
    return status == RUMOR_OK ? RUMOR_OK : rumor_fail(err, status, "%s", why.message);
}

rumor_status rumor_schedule_create(rumor_arena *arena, const Rumor__V1__TopologySpec *spec,
                                   const uint32_t *live, uint32_t nodes, rumor_schedule **out,
                                   rumor_error *err)
{
    const struct graph *graph;
    RUMOR_TRY(find_graph(spec->graph, &graph, err));
    rumor_schedule *schedule = *out = RUMOR_NEW(arena, rumor_schedule, 1);
    if (!schedule) {
        return rumor_fail_memory(err, "a schedule");
    }
    *schedule = outline(graph, nodes, graph->family == COMPLETE ? nodes - 1 : spec->peers);
    if (nodes == 1) {
        return RUMOR_OK;
    }
    switch (graph->family) {
    case HOPS:
        if (graph->bipartite && nodes % 2 != 0) {
            return build_stand_in(arena, "it needs an even number", schedule, err);
        }
        return build_hops(arena, graph, schedule, err);
    case CUSTOM:
        return build_custom(arena, spec, live, schedule, err);
    default:
        /* With every other node as a peer, `exact` is the complete graph. */
        return rumor_exact_build(arena, schedule, err);
    }
}
