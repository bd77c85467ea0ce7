/* What a plan costs in memory and traffic. */
#ifndef RUMOR_COORDINATOR_PLAN_COSTS_H
#define RUMOR_COORDINATOR_PLAN_COSTS_H

#include <rumor/v1/job.pb-c.h>
#include <rumor/v1/plan.pb-c.h>

#include "common/arena.h"
#include "common/error.h"

/* Add the traffic between replicas, the optimizer's passes, and the figures of each rank that the
 * plan has. */
rumor_status rumor_plan_add_costs(rumor_arena *arena, rumor_arena *scratch,
                                  const Rumor__V1__JobSpec *spec, Rumor__V1__Plan *plan,
                                  rumor_error *err);

#endif
