/* Running one rank's plan: its tasks, in its schedule, with the other ranks of its replica.
 *
 * Everything is allocated at creation. RUMOR_INTERRUPTED means that the replica's epoch ended, and
 * that the work so far counts for nothing. */
#ifndef RUMOR_WORKER_RUNTIME_EXECUTOR_H
#define RUMOR_WORKER_RUNTIME_EXECUTOR_H

#include <rumor.h>

#include "worker/runtime/data.h"
#include "worker/runtime/weights.h"

typedef struct rumor_executor rumor_executor;

/* All of these outlive the executor. */
typedef struct {
    rumor_worker *worker;
    const Rumor__V1__RankPlan *plan;
    const rumor_weights *weights;
    void *stream;
    uint32_t threads;
} rumor_executor_options;

rumor_status rumor_executor_create(const rumor_executor_options *options, rumor_executor **out,
                                   rumor_error *err);
/* Accepts NULL. */
/* For matrix products on the CPU. */
rumor_status rumor_executor_set_threads(rumor_executor *executor, uint32_t threads,
                                        rumor_error *err);
void rumor_executor_destroy(rumor_executor *executor);

/* Compute a step's gradients from its batch of `samples`, and leave them with the optimizer. All
 * ranks of the replica pass `loss` or all pass NULL; shard 0 gets the batch's mean loss. `data` and
 * `samples` are read only by a rank that loads x or y. */
rumor_status rumor_executor_train(rumor_executor *executor, const rumor_dataset *data,
                                  const uint64_t *samples, double *loss, rumor_error *err);

/* Score the model on the first `count` samples. Shard 0 gets the figures. */
rumor_status rumor_executor_evaluate(rumor_executor *executor, const rumor_dataset *data,
                                     uint64_t count, rumor_evaluation *out, rumor_error *err);

#endif
