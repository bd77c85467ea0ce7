/* What a plan costs in memory and traffic. */
#ifndef RUMOR_COORDINATOR_PLAN_COSTS_H
#define RUMOR_COORDINATOR_PLAN_COSTS_H

#include <rumor/v1/job.pb-c.h>
#include <rumor/v1/plan.pb-c.h>

#include "common/arena.h"
#include "common/error.h"

/* Add the traffic between replicas, the optimizer's passes, and the figures of each rank that the
 * plan has. They are counted for `plan->sync`, if that is set. */
rumor_status rumor_plan_add_costs(rumor_arena *arena, rumor_arena *scratch,
                                  const Rumor__V1__JobSpec *spec, Rumor__V1__Plan *plan,
                                  rumor_error *err);
/* Fill in the bytes and the memory of a forecast's sync, for a rank with so many parameters. */
rumor_status rumor_plan_price(rumor_arena *scratch, const Rumor__V1__JobSpec *spec,
                              double parameters, Rumor__V1__SyncForecast *forecast,
                              rumor_error *err);

#endif
