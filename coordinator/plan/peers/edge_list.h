/* A schedule written out edge by edge, and what only that form needs to be searched for. */
#ifndef RUMOR_COORDINATOR_PLAN_PEERS_EDGE_LIST_H
#define RUMOR_COORDINATOR_PLAN_PEERS_EDGE_LIST_H

#include "coordinator/plan/peers/family.h"

typedef struct {
    uint32_t round;
    uint32_t ends[2]; /* ends[RUMOR_SENDS] sends, and ends[RUMOR_RECEIVES] receives */
    double weight;
} rumor_listed_edge;

typedef struct {
    rumor_listed_edge *edges; /* ascending by round */
    size_t count;
    uint32_t nodes;
} rumor_edge_list;

/* RUMOR_INVALID unless every node can reach every other. The message calls node i names[i], or i
 * when `names` is NULL. */
rumor_status rumor_edges_check_connected(const rumor_edge_list *list, const uint32_t *names,
                                         rumor_error *err);

/* For a connected list. The work is bounded, so on thousands of slowly mixing nodes the result is
 * an estimate. */
rumor_status rumor_edges_contraction(const rumor_edge_list *list, double *contraction,
                                     rumor_error *err);

#endif
