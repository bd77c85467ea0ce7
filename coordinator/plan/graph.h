/* A graph in which operators and variables alternate along edges. Every function is iterative and
 * takes linear time, and ties go to the lower number, so that all ranks agree on an order. */
#ifndef RUMOR_COORDINATOR_PLAN_GRAPH_H
#define RUMOR_COORDINATOR_PLAN_GRAPH_H

#include <stdio.h>

#include "common/error.h"
#include "coordinator/plan/lists.h"

typedef struct {
    uint32_t from;
    uint32_t to;
} rumor_graph_edge;

/* Nodes are numbered with the operators first. */
typedef struct {
    uint32_t operators;
    uint32_t nodes;
    const char **names;
    /* For each node, the other ends of its edges. */
    rumor_lists inputs;
    rumor_lists outputs;
    /* For each operator, those that produce its inputs and those that consume its outputs,
     * ascending and each once. */
    rumor_lists producers;
    rumor_lists consumers;
    bool *dropped; /* by rumor_graph_clean; no other function sees such a node */
} rumor_graph;

/* The caller sets `operators`, `nodes` and, for anything that reports, `names`. */
rumor_status rumor_graph_connect(rumor_arena *arena, rumor_graph *graph,
                                 const rumor_graph_edge *edges, size_t count, rumor_error *err);

/* Drop the nodes that have no edges. */
void rumor_graph_clean(rumor_graph *graph);

typedef enum {
    RUMOR_TOPOLOGICAL, /* depth-first post-order over the producers */
    RUMOR_DEPTH_FIRST, /* from the roots along the consumers, which keeps a branch together */
} rumor_order_kind;

typedef struct {
    uint32_t *operators;
    uint32_t count;
} rumor_order;

/* Each operator once, after its producers. RUMOR_INVALID spells out a cycle. */
rumor_status rumor_graph_order(rumor_arena *arena, const rumor_graph *graph, rumor_order_kind kind,
                               rumor_order *out, rumor_error *err);

typedef struct {
    uint32_t count;
    rumor_lists nodes;
} rumor_components;

/* The weakly connected ones. */
rumor_status rumor_graph_components(rumor_arena *arena, const rumor_graph *graph,
                                    rumor_components *out, rumor_error *err);

/* On one line, each component's nodes with their inputs and outputs: at most `limit` of anything.
 */
void rumor_graph_write_components(const rumor_graph *graph, const rumor_components *components,
                                  uint32_t limit, FILE *out);

#endif
