/* A description with its constants folded: what the worker runs, and what a plan shows. */
#ifndef RUMOR_COMMON_OPTIMIZER_PROGRAM_H
#define RUMOR_COMMON_OPTIMIZER_PROGRAM_H

#include "common/optimizer/kinds.h"

typedef enum { RUMOR_REDUCE_MEAN, RUMOR_REDUCE_SUM, RUMOR_REDUCE_RUNNING_MEAN } rumor_reduction;

typedef struct {
    const rumor_kind *kind;
    rumor_reduction reduction;
    bool decoupled;
    bool checks; /* a pass reads all gradients before the update */
    /* Constant 0 for every tensor, so that its stage and state are gone. */
    bool folded[RUMOR_HYPER_COUNT];
    bool has_moment[RUMOR_MOMENT_COUNT];
    rumor_dtype moment_types[RUMOR_MOMENT_COUNT];
} rumor_program;

/* Refuses unknown words in a description whose defaults are filled in. */
rumor_status rumor_program_compile(const Rumor__V1__OptimizerSpec *spec, rumor_program *out,
                                   rumor_error *err);

/* A tensor's hyperparameters, overrides applied. Those that the kind lacks are 0. */
rumor_hypers rumor_program_hypers(const Rumor__V1__OptimizerSpec *spec, const char *tensor);

#endif
