/* The caller's memory that a gather reads, for those who gather before the step. */
#ifndef RUMOR_WORKER_OPTIM_SOURCES_H
#define RUMOR_WORKER_OPTIM_SOURCES_H

#include "worker/optim/engine.h"

/* It reads accumulators in place of the bound gradients. */
bool rumor_engine_accumulates(const rumor_optimizer *optimizer);

/* For each tensor, its bound gradient or NULL: an argument for rumor_optimizer_bind. */
void rumor_engine_list_gradients(const rumor_optimizer *optimizer, void **gradients);

/* See rumor_optimizer_set_scaler. */
typedef struct {
    const float *grad_scale;
    const float *found_inf;
} rumor_scaler;

rumor_scaler rumor_engine_scaler(const rumor_optimizer *optimizer);

/* Whether the optimizer has such a tensor, and could bind this gradient to it. */
rumor_status rumor_engine_check_gradient(const rumor_optimizer *optimizer, uint32_t tensor,
                                         const void *gradient, rumor_error *err);

#endif
