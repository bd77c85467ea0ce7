/* What is allowed in a job but is probably not what its author wants. */
#ifndef RUMOR_COORDINATOR_PLAN_WARNINGS_H
#define RUMOR_COORDINATOR_PLAN_WARNINGS_H

#include "coordinator/plan/model.h"

rumor_status rumor_plan_warn(rumor_arena *arena, Rumor__V1__Plan *plan, rumor_error *err,
                             const char *format, ...) __attribute__((format(printf, 4, 5)));

/* For a plan whose ranks have their weights. */
rumor_status rumor_plan_add_warnings(rumor_arena *arena, const rumor_model *model,
                                     Rumor__V1__Plan *plan, rumor_error *err);

#endif
