/* The inside of an optimizer, shared by the files of this folder. */
#ifndef RUMOR_WORKER_OPTIM_INTERNAL_H
#define RUMOR_WORKER_OPTIM_INTERNAL_H

#include "common/optimizer/program.h"
#include "worker/optim/engine.h"

enum { RUMOR_MAX_DEVICE_BLOCKS = 24 };

struct rumor_optimizer {
    rumor_arena arena; /* owns all host memory below */
    Rumor__V1__OptimizerSpec *spec;
    rumor_program program;
    rumor_engine_layout layout;
    rumor_engine_tensor *tensors;
    uint32_t total_steps;
    uint32_t micro_batches;
    uint32_t split_tensors;

    const rumor_optim_kernels *kernels;
    rumor_kernel_context context;
    rumor_tables tables;
    void *blocks[RUMOR_MAX_DEVICE_BLOCKS]; /* owned device memory */
    size_t block_count;
    float *accumulators; /* flat; NULL with one micro-batch */
    float *anchor;
    float *outer_momentum;

    /* One for each part. */
    rumor_part *parts;
    uint32_t *part_tensors;
    uint32_t *part_sections;
    rumor_binding *bindings;
    bool *accumulated; /* a micro-batch of this step had a gradient for it */
    bool bindings_changed;

    /* The distinct sets of hyperparameters, and the caller's group of each. */
    rumor_hypers *hypers;
    uint32_t *hyper_groups;
    uint32_t hyper_count;
    bool hypers_changed;

    rumor_state_entry *entries;
    size_t entry_count;
    /* Tensor i's entries run from [i + 1] up to [i + 2]; those of no tensor come first. */
    size_t *entry_starts;

    const float *grad_scale;
    const float *found_inf;
    uint32_t micro_batches_done;
    uint32_t next_step;
    size_t master_count;
    bool masters_unsettled; /* the weights may have been replaced since masters were last checked */
};

static inline size_t rumor_padded_count(size_t count)
{
    return (count + RUMOR_FLAT_ALIGNMENT - 1) / RUMOR_FLAT_ALIGNMENT * RUMOR_FLAT_ALIGNMENT;
}

static inline uint32_t rumor_chunk_count(size_t count)
{
    return (uint32_t)((count + RUMOR_CHUNK - 1) / RUMOR_CHUNK);
}

/* Segments come in this order: one for each sharing, this one of all chunks, one for each part. */
static inline uint32_t rumor_whole_segment(const rumor_optimizer *optimizer)
{
    return optimizer->tables.sharing_count;
}

static inline bool rumor_optimizer_updates(const rumor_optimizer *optimizer)
{
    return optimizer->tables.rule != RUMOR_RULE_NONE;
}

/* Check and copy the caller's tensors. */
rumor_status rumor_tensors_adopt(rumor_optimizer *optimizer, const rumor_optimizer_options *options,
                                 rumor_error *err);
rumor_status rumor_tensor_check_address(const rumor_engine_tensor *tensor, const char *what,
                                        const void *address, rumor_error *err);

/* Place the trainable ones in the flat space, and fill in the host's side of the tables. */
rumor_status rumor_layout_build(rumor_optimizer *optimizer, rumor_error *err);
uint32_t rumor_layout_part_of(const rumor_optimizer *optimizer, uint32_t chunk);

/* Zeroed device memory that the optimizer owns. `out` points to the caller's pointer. */
rumor_status rumor_memory_allocate(rumor_optimizer *optimizer, size_t count, size_t size, void *out,
                                   rumor_error *err);
void rumor_memory_release(rumor_optimizer *optimizer, void *block);
/* Allocate the device's tables and the state, and give them their first values. */
rumor_status rumor_memory_create(rumor_optimizer *optimizer, rumor_error *err);
rumor_status rumor_slots_list(rumor_optimizer *optimizer, rumor_error *err);

/* Turn a kernel's result into a status. */
rumor_status rumor_kernel_check(const rumor_optimizer *optimizer, const char *failure,
                                rumor_error *err);
rumor_pass rumor_pass_new(const rumor_optimizer *optimizer, rumor_pass_kind kind);
rumor_pass rumor_pass_over(const rumor_optimizer *optimizer, const rumor_range *range,
                           rumor_pass_kind kind);
/* Make it work in blocks of this wire. */
void rumor_pass_use_blocks(rumor_pass *pass, rumor_block_work work, const rumor_wire *wire);
/* Give it the outer state, and the step unless that is NULL. */
rumor_status rumor_pass_use_outer(const rumor_optimizer *optimizer, const rumor_outer *outer,
                                  rumor_pass *pass, rumor_error *err);
/* Bring the device's tables and the masters up to date. */
rumor_status rumor_pass_ready(rumor_optimizer *optimizer, void *stream, rumor_error *err);
/* rumor_pass_ready, then the sweep. */
rumor_status rumor_pass_run(rumor_optimizer *optimizer, const rumor_pass *pass, void *stream,
                            rumor_error *err);

#endif
