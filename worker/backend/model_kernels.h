/* The kernels of a declared model, on the CPU or one GPU. */
#ifndef RUMOR_WORKER_BACKEND_MODEL_KERNELS_H
#define RUMOR_WORKER_BACKEND_MODEL_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "worker/backend/device.h"

typedef enum { RUMOR_RELU, RUMOR_TANH, RUMOR_GELU } rumor_activation;
typedef enum { RUMOR_CROSS_ENTROPY, RUMOR_MSE } rumor_loss_kind;

/* Where a backward kernel puts a gradient. With `data` NULL it is not computed. */
typedef struct {
    float *data;
    bool accumulate; /* add to what is there; otherwise that is never read */
} rumor_gradient_out;

/* y[rows, out] = x[rows, in] * transpose(weight[out, in]) + bias[out] */
typedef struct {
    size_t rows, in, out;
    const float *x;
    const float *weight;
    const float *bias; /* forward only */
} rumor_linear;

typedef struct {
    size_t rows, features;
    const float *x;
    const float *weight;
    const float *bias; /* forward only */
    float *moments;    /* [rows, 2]: written going forward and read going backward */
} rumor_layernorm;

/* A row's loss is its cross-entropy, or the mean of its squared errors. */
typedef struct {
    rumor_loss_kind kind;
    size_t rows, features;
    const float *x;
    /* Cross-entropy: a class for each row, as a whole number; one that is out of range makes the
     * loss NaN. Mse: [rows, features]; for its own gradient, swap it with `x`. */
    const float *target;
} rumor_loss;

/* Two floats, so that a transport can add them up. */
typedef struct {
    float loss;    /* of the rows' losses */
    float correct; /* cross-entropy: rows whose first largest score is the target's */
} rumor_loss_sums;

/* A rectangle that moves between two matrices. Strides count elements. */
typedef struct {
    size_t rows, columns;
    float *to;
    size_t to_stride;
    const float *from;
    size_t from_stride;
} rumor_block_move;

/* [rows, columns] = a[rows, inner] * b[inner, columns], where either may be stored transposed. Each
 * size is below 2^31. */
typedef struct {
    size_t rows, columns, inner;
    const float *a;
    const float *b;
    bool a_transposed, b_transposed;
} rumor_product;

typedef struct rumor_model_kernels rumor_model_kernels;

/* Tensors are dense row-major fp32 in device memory, at any multiple of 4 bytes. Work is queued on
 * the stream given to `open`, by one thread at a time, and repeats bit for bit. No output may
 * overlap an input, except that the element-wise ones may be the very same tensor. Any size may be
 * zero; with no rows, a weight gradient that does not accumulate is zeroed. */
struct rumor_model_ops {
    /* Called by rumor_model_kernels_open and rumor_model_kernels_close. */
    rumor_status (*open)(const rumor_device *device, uint32_t threads, void *stream,
                         rumor_model_kernels **out, rumor_error *err);
    void (*close)(rumor_model_kernels *self);

    rumor_status (*linear_forward)(rumor_model_kernels *self, const rumor_linear *op, float *y,
                                   rumor_error *err);
    rumor_status (*linear_backward)(rumor_model_kernels *self, const rumor_linear *op,
                                    const float *dy, rumor_gradient_out dx,
                                    rumor_gradient_out dweight, rumor_gradient_out dbias,
                                    rumor_error *err);

    rumor_status (*activation_forward)(rumor_model_kernels *self, rumor_activation kind,
                                       size_t count, const float *x, float *y, rumor_error *err);
    /* `x` is the forward input. */
    rumor_status (*activation_backward)(rumor_model_kernels *self, rumor_activation kind,
                                        size_t count, const float *x, const float *dy,
                                        rumor_gradient_out dx, rumor_error *err);

    /* y = a + b. Going backward, `move` hands the gradient to each input. */
    rumor_status (*add)(rumor_model_kernels *self, size_t count, const float *a, const float *b,
                        float *y, rumor_error *err);

    rumor_status (*layernorm_forward)(rumor_model_kernels *self, const rumor_layernorm *op,
                                      float *y, rumor_error *err);
    rumor_status (*layernorm_backward)(rumor_model_kernels *self, const rumor_layernorm *op,
                                       const float *dy, rumor_gradient_out dx,
                                       rumor_gradient_out dweight, rumor_gradient_out dbias,
                                       rumor_error *err);

    /* Adds to `sums`, which is in device memory. */
    rumor_status (*loss_forward)(rumor_model_kernels *self, const rumor_loss *op,
                                 rumor_loss_sums *sums, rumor_error *err);
    /* The gradient of the sum of the rows' losses, times `scale` (1 / batch for their mean) and,
     * unless it is NULL, times the one float at `device_scale`. Needs no forward call. */
    rumor_status (*loss_backward)(rumor_model_kernels *self, const rumor_loss *op, float scale,
                                  const float *device_scale, rumor_gradient_out dx,
                                  rumor_error *err);

    /* to = from, or with `accumulate` to += from. */
    rumor_status (*move)(rumor_model_kernels *self, const rumor_block_move *block, bool accumulate,
                         rumor_error *err);

    /* What the linear operator is made of; see model_linear.h. */
    rumor_status (*multiply)(rumor_model_kernels *self, const rumor_product *product,
                             rumor_gradient_out out, rumor_error *err);
    rumor_status (*sum_rows)(rumor_model_kernels *self, size_t rows, size_t columns,
                             const float *matrix, rumor_gradient_out out, rumor_error *err);
};

extern const struct rumor_model_ops rumor_cpu_model_ops;
/* In librumor-cuda.so. */
#define RUMOR_CUDA_MODEL_SYMBOL "rumor_cuda_model_ops"
RUMOR_API extern const struct rumor_model_ops rumor_cuda_model_ops;

/* The start of each backend's own state. */
struct rumor_model_kernels {
    const struct rumor_model_ops *ops;
};

/* `threads` is this process's share of the cores (rumor_thread_share), for matrix products on the
 * CPU. `stream` may be NULL. *out is NULL on failure. */
rumor_status rumor_model_kernels_open(const rumor_device *device, uint32_t threads, void *stream,
                                      rumor_model_kernels **out, rumor_error *err);
/* Accepts NULL. */
void rumor_model_kernels_close(rumor_model_kernels *kernels);

#endif
