/* The fused optimizer. It works alone or inside a job. Include <rumor.h> instead of this file.
 *
 * One thread at a time may use an optimizer. `stream` is the caller's cudaStream_t, on which the
 * work is queued in order; on the CPU it is ignored and the work is done on return. A call may
 * leave the optimizer's GPU as the calling thread's current device. */
#ifndef RUMOR_OPTIMIZER_H
#define RUMOR_OPTIMIZER_H

#include <rumor/dtype.h>
#include <rumor/status.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rumor_optimizer rumor_optimizer;

typedef enum {
    RUMOR_TRAINABLE = 0, /* updated and mixed */
    RUMOR_BUFFER = 1,    /* not trained; follows the leader's, unless that has gone bad */
    RUMOR_FROZEN = 2,    /* copied to newcomers */
} rumor_role;

enum {
    /* Every `model` rank of the stage holds it whole, and their gradients are summed. */
    RUMOR_TENSOR_REPLICATED = 1,
    /* Another optimizer updates it from this worker's own gradients. Ranks that share gradients
     * average it before each step instead. */
    RUMOR_TENSOR_EXTERNAL = 2,
    /* The model can do without a stored value: it is not in the model file, and a checkpoint may
     * lack it or hold it in another shape. */
    RUMOR_TENSOR_TRANSIENT = 4,
    /* Only for the hook `list_shadows`: this worker has not been updating it. */
    RUMOR_TENSOR_IDLE = 8,
};

typedef struct {
    uint32_t size; /* sizeof(rumor_tensor) */
    rumor_dtype dtype;
    rumor_role role;
    uint32_t flags;
    const char *name; /* unique; the key in model files and for `overrides` */
    void *data;       /* dense, on the optimizer's device, with any alignment of its type */
    const uint64_t *shape;
    /* In elements, for a dense tensor stored in another order; NULL is row-major. Gradients have
     * the same order. */
    const uint64_t *strides;
    uint32_t dims;
    /* A tensor that is split over ranks along its first dimension: its number among the model's
     * split tensors, from 1, the same on every rank. 0 when it is whole. */
    uint32_t split_id;
    uint64_t first_row;
    uint64_t total_rows;
    uint32_t group; /* its parameter group, for rumor_optimizer_tune */
    uint32_t reserved;
} rumor_tensor;

typedef struct {
    uint32_t size; /* sizeof(rumor_optimizer_options) */
    uint32_t tensor_count;
    const rumor_tensor *tensors;
    /* A job's `optimizer` as JSON. The kind "none" keeps no state and only mixes. */
    const char *description;
    const char *device;     /* "cpu", "cuda" or "cuda:N"; NULL: "cpu" */
    uint32_t total_steps;   /* the schedule's length */
    uint32_t micro_batches; /* accumulated for each step; 0: one */
    uint32_t threads;       /* on the CPU; 0: this process's share of the cores */
    uint32_t split_tensors; /* the highest split_id in the whole model */
    /* Nonzero promises that only the optimizer writes the weights, which saves a read. */
    uint32_t weights_untouched;
    uint32_t reserved;
} rumor_optimizer_options;

/* Allocate all state. Keeps no pointer into `options` but the tensors' data. */
RUMOR_API rumor_status rumor_optimizer_create(const rumor_optimizer_options *options,
                                              rumor_optimizer **out, rumor_error *err);
/* Accepts NULL. Close a worker before the optimizer that it joined with. */
RUMOR_API void rumor_optimizer_destroy(rumor_optimizer *optimizer);

/* Say where the tensors are now. Either array may be NULL to keep its addresses; otherwise it has
 * an entry for each tensor. A NULL gradient is no gradient: that tensor is not updated. Gradients
 * have their weight's type. */
RUMOR_API rumor_status rumor_optimizer_bind(rumor_optimizer *optimizer, void *const *weights,
                                            void *const *gradients, rumor_error *err);

/* Add one micro-batch's gradients to the accumulators. Needed only with micro_batches > 1. */
RUMOR_API rumor_status rumor_optimizer_accumulate(rumor_optimizer *optimizer, void *stream,
                                                  rumor_error *err);

/* One step outside a job. It neither allocates nor waits for the device. */
RUMOR_API rumor_status rumor_optimizer_step(rumor_optimizer *optimizer, void *stream,
                                            rumor_error *err);

/* Set the position in the schedule of the next step outside a job. It starts at 0. */
RUMOR_API void rumor_optimizer_seek(rumor_optimizer *optimizer, uint32_t step);

typedef struct {
    /* "lr", "beta1", "beta2", "eps", "weightDecay", "momentum", "dampening", "alpha", "rho",
     * "lrDecay", "normCap" or "clipNorm". */
    const char *name;
    double value;
} rumor_hyperparameter;

/* Change hyperparameters for every tensor of a group, from the next step on. One that was 0
 * everywhere may have lost its stage: list it under the description's `variable`. A failure changes
 * nothing. A group without tensors is accepted. */
RUMOR_API rumor_status rumor_optimizer_tune(rumor_optimizer *optimizer, uint32_t group,
                                            const rumor_hyperparameter *values, size_t count,
                                            rumor_error *err);

/* Use the caller's own loss scaling: gradients are divided by *grad_scale, and a step is skipped
 * when *found_inf is not 0. Both are on the optimizer's device, are read in stream order by every
 * step until they are replaced, and may be NULL. */
RUMOR_API void rumor_optimizer_set_scaler(rumor_optimizer *optimizer, const float *grad_scale,
                                          const float *found_inf);

/* Two figures on the optimizer's device, updated in stream order, at addresses that never change:
 * what to multiply the next loss by, and the last step's gradient norm before clipping (NaN until a
 * step has clipped or checked). */
RUMOR_API const float *rumor_optimizer_loss_scale(const rumor_optimizer *optimizer);
RUMOR_API const float *rumor_optimizer_gradient_norm(const rumor_optimizer *optimizer);

/* In place of a tensor's index: the state that belongs to no tensor. */
enum { RUMOR_NO_TENSOR = -1 };

/* A piece of state. Moments have torch.optim's names and, like "master", their tensor's shape and
 * order. "step" is one int64. */
typedef struct {
    uint32_t size; /* sizeof(rumor_slot), set by the caller */
    rumor_dtype dtype;
    const char *name; /* lives as long as the library */
    uint64_t count;
} rumor_slot;

/* A tensor's slots, by index from 0. RUMOR_NOT_FOUND follows the last. */
RUMOR_API rumor_status rumor_optimizer_get_slot(const rumor_optimizer *optimizer, int32_t tensor,
                                                uint32_t index, rumor_slot *slot, rumor_error *err);

/* Where a slot is on the optimizer's device, for as long as the optimizer lives. `bytes` must be
 * its size. Read and write it in stream order, between the library's calls. */
RUMOR_API rumor_status rumor_optimizer_find_slot(const rumor_optimizer *optimizer, int32_t tensor,
                                                 const char *name, size_t bytes, void **data,
                                                 rumor_error *err);

/* Copy a whole slot to or from host or device memory, and wait for the copy. `bytes` must be its
 * size. A master counts only where it rounds to its weight, so load the weights too. */
RUMOR_API rumor_status rumor_optimizer_read_slot(rumor_optimizer *optimizer, int32_t tensor,
                                                 const char *name, void *to, size_t bytes,
                                                 void *stream, rumor_error *err);
RUMOR_API rumor_status rumor_optimizer_write_slot(rumor_optimizer *optimizer, int32_t tensor,
                                                  const char *name, const void *from, size_t bytes,
                                                  void *stream, rumor_error *err);

#ifdef __cplusplus
}
#endif

#endif
