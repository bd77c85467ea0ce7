/* What each instruction of a plan does. */
#ifndef RUMOR_WORKER_RUNTIME_INSTRUCTIONS_H
#define RUMOR_WORKER_RUNTIME_INSTRUCTIONS_H

#include "common/operators.h"
#include "worker/backend/model_kernels.h"
#include "worker/runtime/data.h"
#include "worker/runtime/uploads.h"
#include "worker/runtime/weights.h"

/* Sums of all losses but the one that scores, then of that one. */
enum { RUMOR_LOSS_SUMS = 2 };

/* What instructions work on. */
typedef struct {
    const Rumor__V1__RankPlan *plan;
    rumor_device *device;
    void *stream;
    rumor_model_kernels *kernels;
    const rumor_weights *weights;
    char *slots; /* on the device, as are the next two */
    char *scratch;
    rumor_loss_sums *sums;
    rumor_uploads *uploads; /* NULL when the host is the device */

    const rumor_dataset *data;
    bool sums_losses;
    float gradient_scale;
    uint32_t micro_batch;
    /* The micro-batch's samples. The plan's remaining rows repeat the first, and count for nothing.
     */
    const uint64_t *samples;
    uint32_t sample_count;
} rumor_machine;

float *rumor_machine_buffer(const rumor_machine *machine, uint32_t buffer, uint32_t micro_batch);

typedef struct rumor_action rumor_action;
typedef rumor_status rumor_action_function(const rumor_machine *machine, const rumor_action *action,
                                           rumor_error *err);

/* An instruction whose kind has been looked up. */
struct rumor_action {
    rumor_action_function *run;
    const Rumor__V1__Instruction *instruction;
    rumor_operator_id operator_id;
    uint32_t gradient_count; /* of weights, from the instruction's `weight` on, that it writes */
};

rumor_status rumor_action_prepare(const Rumor__V1__Instruction *instruction, rumor_action *out,
                                  rumor_error *err);

#endif
