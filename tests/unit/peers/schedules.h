/* Making schedules and their dense matrices, for the tests of this folder. */
#ifndef RUMOR_TESTS_UNIT_PEERS_SCHEDULES_H
#define RUMOR_TESTS_UNIT_PEERS_SCHEDULES_H

#include <stdbool.h>

#include "common/macros.h"
#include "coordinator/plan/peers/peers.h"
#include "tests/unit/check.h"

/* A topology as a job would write it, not yet normalised. */
Rumor__V1__TopologySpec *topology_from(rumor_arena *arena, const char *json);
/* Normalised. */
Rumor__V1__TopologySpec *topology_named(rumor_arena *arena, const char *graph, uint32_t peers);
/* A normalised, connected and irregular custom graph with at most `peers` sends a round. */
Rumor__V1__TopologySpec *topology_at_random(rumor_arena *arena, uint32_t nodes, uint32_t peers,
                                            uint64_t seed);

rumor_schedule *schedule_of(rumor_arena *arena, const Rumor__V1__TopologySpec *spec,
                            const uint32_t *live, uint32_t nodes);
Rumor__V1__Topology *description_of(rumor_arena *arena, const rumor_schedule *schedule);

/* Row-major: entry (i, j) is the share of node j's value that node i holds after a period. */
double *period_matrix(rumor_arena *arena, const Rumor__V1__Topology *topology);

#endif
