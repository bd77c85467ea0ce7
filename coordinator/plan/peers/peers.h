/* Peer graphs: who hands what share of its model to whom in each round. A node is a group of
 * replicas, which without groups is one replica. */
#ifndef RUMOR_COORDINATOR_PLAN_PEERS_PEERS_H
#define RUMOR_COORDINATOR_PLAN_PEERS_PEERS_H

#include <rumor/v1/topology.pb-c.h>

#include "common/arena.h"
#include "common/error.h"

enum { RUMOR_MAX_NODES = 1 << 16 };

/* Fill in `graph` and `peers`, in place, and refuse what is wrong for any number of nodes.
 * RUMOR_INVALID starts with the field's path, as in "topology.graph: ...". Idempotent. */
rumor_status rumor_topology_normalize(rumor_arena *arena, Rumor__V1__TopologySpec *spec,
                                      rumor_error *err);

/* Refuse a normalised topology that does not fit this many nodes. For a new job or a new topology;
 * a job that only changes size is not checked again, since rumor_schedule_create adapts. */
rumor_status rumor_topology_check(const Rumor__V1__TopologySpec *spec, uint32_t nodes,
                                  rumor_error *err);

/* A repeating list of rounds. It never changes, so any thread may query it. */
typedef struct rumor_schedule rumor_schedule;

/* The schedule of a normalised topology over `nodes` (at least 1) live nodes, which it numbers from
 * 0. `live` holds their distinct configured numbers, or is NULL for 0 to nodes - 1. A topology that
 * no longer fits is adapted, so this fails only for memory. It lives in the arena and keeps no
 * pointer into its arguments. */
rumor_status rumor_schedule_create(rumor_arena *arena, const Rumor__V1__TopologySpec *spec,
                                   const uint32_t *live, uint32_t nodes, rumor_schedule **out,
                                   rumor_error *err);

/* NULL when the schedule is what the job asked for; otherwise a sentence for an event. */
const char *rumor_schedule_adaptation(const rumor_schedule *schedule);

/* Rounds before it repeats: at least 1, and for the linear graphs up to `nodes`. */
uint32_t rumor_schedule_period(const rumor_schedule *schedule);
/* The most edges into, and out of, any one node in any one round. */
uint32_t rumor_schedule_most_receives(const rumor_schedule *schedule);
uint32_t rumor_schedule_most_sends(const rumor_schedule *schedule);
/* Edges out of a node in a round, averaged over all nodes and rounds. */
double rumor_schedule_mean_sends(const rumor_schedule *schedule);

typedef struct {
    uint32_t node; /* at the other end */
    double weight;
} rumor_peer;

/* One node's edges in a round (taken modulo the period), ascending by the other node, each node at
 * most once. They return the count. `peers` has room for most_sends or most_receives. */
uint32_t rumor_schedule_sends(const rumor_schedule *schedule, uint32_t round, uint32_t node,
                              rumor_peer *peers);
uint32_t rumor_schedule_receives(const rumor_schedule *schedule, uint32_t round, uint32_t node,
                                 rumor_peer *peers);

/* The factor by which one period shrinks disagreement at worst. This can take a second. */
rumor_status rumor_schedule_contraction(const rumor_schedule *schedule, double *contraction,
                                        rumor_error *err);

/* The whole schedule with its contraction. When it has more than `edge_limit` edges, `rounds` is
 * left empty; `period` and `edges` are always set. */
rumor_status rumor_schedule_describe(rumor_arena *arena, const rumor_schedule *schedule,
                                     uint64_t edge_limit, Rumor__V1__Topology **out,
                                     rumor_error *err);

#endif
