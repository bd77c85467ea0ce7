/* Checking an optimizer's description and lowering it to stages and passes. No I/O. */
#ifndef RUMOR_COMMON_OPTIMIZER_OPTIMIZER_H
#define RUMOR_COMMON_OPTIMIZER_OPTIMIZER_H

#include <rumor/dtype.h>
#include <rumor/v1/optimizer.pb-c.h>
#include <stdbool.h>

#include "common/arena.h"
#include "common/error.h"

/* Fill in every default, in place, and refuse what cannot work: RUMOR_INVALID starts with the
 * field's path, as in "optimizer.betas[1]: ...". Idempotent. Whether an override's group fits the
 * job is left to the caller. The functions below take only normalised descriptions. */
rumor_status rumor_optimizer_normalize(rumor_arena *arena, Rumor__V1__OptimizerSpec *spec,
                                       rumor_error *err);

/* What the lowering needs to know about the job. */
typedef struct {
    uint32_t micro_batches; /* 0: one */
    rumor_dtype weights;
    bool weights_untouched; /* only the optimizer writes them */
    bool reduces;           /* gradients are all-reduced with other ranks */
    uint32_t inboxes;       /* in-edges of a round; 0 without gossip */
    rumor_dtype wire;
} rumor_optimizer_setting;

rumor_status rumor_optimizer_lower(rumor_arena *arena, const Rumor__V1__OptimizerSpec *spec,
                                   const rumor_optimizer_setting *setting,
                                   Rumor__V1__OptimizerPlan **out, rumor_error *err);

bool rumor_override_matches(const Rumor__V1__OptimizerOverride *override, const char *tensor);

/* The replica group that the overrides give a tensor, or NULL. */
Rumor__V1__GroupSpec *rumor_optimizer_own_group(const Rumor__V1__OptimizerSpec *spec,
                                                const char *tensor);

/* What the schedule multiplies the rate by at `step` (from 0) of `total_steps`. */
double rumor_rate_factor(const Rumor__V1__ScheduleSpec *schedule, uint32_t step,
                         uint32_t total_steps);

#endif
