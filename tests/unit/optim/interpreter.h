/* The reference for every fused kernel: a plan's stages, one at a time, in double precision. It
 * shares no arithmetic with the kernels. */
#ifndef RUMOR_TESTS_UNIT_OPTIM_INTERPRETER_H
#define RUMOR_TESTS_UNIT_OPTIM_INTERPRETER_H

#include "common/optimizer/program.h"

enum { REFERENCE_BATCHES = 3, REFERENCE_INBOXES = 3, REFERENCE_SLOTS = RUMOR_MOMENT_COUNT + 1 };

typedef struct {
    size_t count;
    rumor_hypers hypers;
    double step; /* updates so far */
    double *weight;
    double *slots[REFERENCE_SLOTS];           /* in the plan's order */
    const double *batches[REFERENCE_BATCHES]; /* NULL: no gradient in that micro-batch */
    const double *others;                     /* the sum of the other replicas' accumulators */
    const double *inboxes[REFERENCE_INBOXES];
    double *outbox; /* the last snapshot; afterwards the next, not yet rounded */
    /* The interpreter's own. */
    double *gradient;
    double *direction;
} reference_tensor;

typedef struct {
    const Rumor__V1__OptimizerSpec *spec;
    const Rumor__V1__OptimizerPlan *plan;
    reference_tensor *tensors;
    size_t tensor_count;
    uint32_t micro_batches;
    uint32_t replicas;
    double rate_scale;
    double keep;
    const float *shares;
    uint32_t inbox_count;
    /* Results. */
    double norm;
    bool skipped;
} reference_step;

void interpret(rumor_arena *arena, reference_step *step);

#endif
