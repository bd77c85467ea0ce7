/* Gradients that several ranks share: in lock step, in a group, and for replicated tensors. */
#ifndef RUMOR_WORKER_EXCHANGE_GRADIENTS_H
#define RUMOR_WORKER_EXCHANGE_GRADIENTS_H

#include "worker/exchange/buffers.h"

typedef struct rumor_gradients rumor_gradients;

/* Whether this rank shares any, and so needs `flat` in every step. */
bool rumor_gradients_are_shared(const rumor_kit *kit);

/* The ranks that hold the same replicated tensors as this one; NULL if it has none. */
const Rumor__V1__Team *rumor_gradients_replicators(const rumor_kit *kit);

/* NULL when memory runs out. */
rumor_gradients *rumor_gradients_create(rumor_arena *arena, const rumor_kit *kit,
                                        rumor_buffers *buffers);

/* Before a step: make equal, among those who share gradients, what no gradient does. It does
 * nothing when repeated. */
rumor_status rumor_gradients_align(rumor_gradients *gradients, void *stream, rumor_error *err);

/* Sum the gradients over whoever shares them, and point `update` at the result and their rate. A
 * caller that has finished adds none. `training` gets how many of those replicas have not. */
rumor_status rumor_gradients_reduce(rumor_gradients *gradients, bool has_finished, void *stream,
                                    rumor_update *update, uint32_t *training, rumor_error *err);

#endif
