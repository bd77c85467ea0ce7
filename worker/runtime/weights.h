/* A rank's shard of a declared model: its weights, their gradients and their optimizer. */
#ifndef RUMOR_WORKER_RUNTIME_WEIGHTS_H
#define RUMOR_WORKER_RUNTIME_WEIGHTS_H

#include <rumor/optimizer.h>
#include <rumor/v1/job.pb-c.h>
#include <rumor/v1/plan.pb-c.h>

#include "common/arena.h"
#include "worker/backend/device.h"

/* Zero is an empty one. */
typedef struct {
    rumor_device *device;
    void *memory;
    /* On the device, in the order of the plan's weights. */
    void **values;
    void **gradients;
    rumor_optimizer *optimizer;
} rumor_weights;

/* An initial value depends only on the seed, the tensor's name and its place in the whole tensor.
 * Free *out even after a failure. */
rumor_status rumor_weights_create(rumor_arena *arena, rumor_device *device,
                                  const Rumor__V1__JobSpec *spec, const Rumor__V1__RankPlan *plan,
                                  uint32_t threads, rumor_weights *out, rumor_error *err);
void rumor_weights_free(rumor_weights *weights);

#endif
