/* What the families of peer graphs share. Only this folder includes it. */
#ifndef RUMOR_COORDINATOR_PLAN_PEERS_FAMILY_H
#define RUMOR_COORDINATOR_PLAN_PEERS_FAMILY_H

#include <stdbool.h>

#include "coordinator/plan/peers/peers.h"

/* A contraction below this is rounding error, and is reported as 0. */
#define RUMOR_NEGLIGIBLE 1e-12

enum rumor_edge_direction { RUMOR_SENDS, RUMOR_RECEIVES };

struct rumor_schedule {
    const char *graph;
    const char *adaptation;
    uint32_t nodes;
    uint32_t peers;
    uint32_t period;
    uint32_t most[2]; /* by direction */
    uint64_t edges;
    bool regular; /* in each round every node gets as much weight as it gives */
    bool bipartite;
    bool dynamic;

    const void *layout; /* the family's own */
    /* One node's edges, ascending; `round` is below the period. */
    uint32_t (*edges_of)(const rumor_schedule *schedule, enum rumor_edge_direction direction,
                         uint32_t round, uint32_t node, rumor_peer *peers);
    /* NULL when a period gives the exact mean by construction. */
    rumor_status (*contraction)(const rumor_schedule *schedule, double *contraction,
                                rumor_error *err);
};

/* A list of hops that all nodes walk alike. Its functions take at least two nodes. */
typedef struct {
    uint32_t (*length)(uint32_t nodes, uint32_t peers);
    /* Forward or backward, and not yet reduced modulo the nodes. */
    int64_t (*hop)(uint32_t entry, uint32_t peers);
    uint32_t (*most_peers)(uint32_t nodes);
} rumor_hop_list;

extern const rumor_hop_list rumor_hops_exponential;
extern const rumor_hop_list rumor_hops_two_way_exponential;
extern const rumor_hop_list rumor_hops_bipartite_exponential;
extern const rumor_hop_list rumor_hops_linear;
extern const rumor_hop_list rumor_hops_ring;

/* Each builder completes a schedule whose graph, nodes, peers and flags are set. */
rumor_status rumor_hops_build(rumor_arena *arena, const rumor_hop_list *list,
                              rumor_schedule *schedule, rumor_error *err);
rumor_status rumor_exact_build(rumor_arena *arena, rumor_schedule *schedule, rumor_error *err);

/* Refuse edges that are wrong for any number of nodes, and those that are wrong for this many. */
rumor_status rumor_custom_check_edges(const Rumor__V1__TopologySpec *spec, rumor_error *err);
rumor_status rumor_custom_check_nodes(const Rumor__V1__TopologySpec *spec, uint32_t nodes,
                                      rumor_error *err);
/* RUMOR_INVALID, naming the nodes, when the edges between live nodes do not connect them. */
rumor_status rumor_custom_build(rumor_arena *arena, const Rumor__V1__TopologySpec *spec,
                                const uint32_t *live, rumor_schedule *schedule, rumor_error *err);

#endif
