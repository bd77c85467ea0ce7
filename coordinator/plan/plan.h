/* From a job to what each of its ranks does. Pure functions, safe on any thread. */
#ifndef RUMOR_COORDINATOR_PLAN_PLAN_H
#define RUMOR_COORDINATOR_PLAN_PLAN_H

#include <rumor/v1/job.pb-c.h>
#include <rumor/v1/plan.pb-c.h>
#include <stdbool.h>
#include <stdio.h>

#include "common/arena.h"
#include "common/error.h"

/* Check and plan a normalised job, with or without a model. While `data.features` is 0 the plan
 * leaves out what depends on it and must not be run. RUMOR_INVALID starts with the field's path and
 * names the operator. The plan may point into `spec`. Its scratch memory is on the budget of
 * `arena`. */
rumor_status rumor_plan_create(rumor_arena *arena, const Rumor__V1__JobSpec *spec,
                               Rumor__V1__Plan **out, rumor_error *err);

typedef struct {
    double bytes_per_second; /* of each host's link */
    double round_trip_seconds;
    double step_seconds;
    double parameters;     /* of a job without a model */
    uint32_t host_workers; /* 0: those of a pod, or else 1 */
} rumor_network;

/* Add what `auto` would choose there. If the job leaves it the choice, count its costs for that. */
rumor_status rumor_plan_add_forecast(rumor_arena *arena, const Rumor__V1__JobSpec *spec,
                                     const rumor_network *network, Rumor__V1__Plan *plan,
                                     rumor_error *err);

/* The share of any rank of the job, owned by the plan; NULL for a job without a model. */
Rumor__V1__RankPlan *rumor_plan_of_rank(const Rumor__V1__Plan *plan,
                                        const Rumor__V1__GridSpec *grid, uint32_t rank);

/* For people and for Graphviz. Use open_memstream to get a string. */
void rumor_plan_write_text(const Rumor__V1__Plan *plan, FILE *out);
void rumor_plan_write_dot(const Rumor__V1__Plan *plan, FILE *out);

/* Use this instead of rumor_json_stream: it abridges a very large plan, with a warning. */
bool rumor_plan_write_json(const Rumor__V1__Plan *plan, bool indented, FILE *out);

#endif
