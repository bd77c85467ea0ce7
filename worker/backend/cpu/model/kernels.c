/* The CPU's table of model kernels. They keep no state and, once open, cannot fail. */
#include <string.h>

#include "worker/backend/cpu/model/blas.h"
#include "worker/backend/cpu/model/rows.h"
#include "worker/backend/model_linear.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static rumor_status open_kernels(const rumor_device *device, uint32_t threads, void *stream,
                                 rumor_model_kernels **out, rumor_error *err)
{
    static rumor_model_kernels kernels = {&rumor_cpu_model_ops};
    RUMOR_TRY(rumor_blas_open(threads, err));
    *out = &kernels;
    return RUMOR_OK;
}

static void close_kernels(rumor_model_kernels *self)
{
}

/* Make it ready to be added to. */
static void start_sum(rumor_gradient_out out, size_t count)
{
    if (out.data && !out.accumulate) {
        memset(out.data, 0, count * sizeof *out.data);
    }
}

static rumor_status multiply(rumor_model_kernels *self, const rumor_product *product,
                             rumor_gradient_out out, rumor_error *err)
{
    size_t count = product->rows * product->columns;
    if (product->inner == 0) {
        start_sum(out, count);
    } else if (out.data && count > 0) {
        rumor_blas_multiply(product, out);
    }
    return RUMOR_OK;
}

static rumor_status sum_rows(rumor_model_kernels *self, size_t rows, size_t columns,
                             const float *matrix, rumor_gradient_out out, rumor_error *err)
{
    start_sum(out, columns);
    for (size_t row = 0; out.data && row < rows; row++) {
        rumor_row_add(columns, out.data, matrix + row * columns, out.data);
    }
    return RUMOR_OK;
}

static rumor_status activation_forward(rumor_model_kernels *self, rumor_activation kind,
                                       size_t count, const float *x, float *y, rumor_error *err)
{
    rumor_row_activate(kind, count, x, y);
    return RUMOR_OK;
}

static rumor_status activation_backward(rumor_model_kernels *self, rumor_activation kind,
                                        size_t count, const float *x, const float *dy,
                                        rumor_gradient_out dx, rumor_error *err)
{
    if (dx.data) {
        rumor_row_activation_gradient(kind, count, x, dy, dx);
    }
    return RUMOR_OK;
}

static rumor_status add(rumor_model_kernels *self, size_t count, const float *a, const float *b,
                        float *y, rumor_error *err)
{
    rumor_row_add(count, a, b, y);
    return RUMOR_OK;
}

static rumor_status layernorm_forward(rumor_model_kernels *self, const rumor_layernorm *op,
                                      float *y, rumor_error *err)
{
    for (size_t row = 0; row < op->rows; row++) {
        rumor_row_layernorm(op, row, y);
    }
    return RUMOR_OK;
}

static rumor_status layernorm_backward(rumor_model_kernels *self, const rumor_layernorm *op,
                                       const float *dy, rumor_gradient_out dx,
                                       rumor_gradient_out dweight, rumor_gradient_out dbias,
                                       rumor_error *err)
{
    start_sum(dweight, op->features);
    for (size_t row = 0; row < op->rows; row++) {
        if (dweight.data) {
            rumor_row_layernorm_weight_gradient(op, row, dy, dweight.data);
        }
        if (dx.data) {
            rumor_row_layernorm_gradient(op, row, dy, dx);
        }
    }
    return sum_rows(self, op->rows, op->features, dy, dbias, err);
}

static rumor_status loss_forward(rumor_model_kernels *self, const rumor_loss *op,
                                 rumor_loss_sums *sums, rumor_error *err)
{
    double loss = sums->loss;
    double correct = sums->correct;
    for (size_t row = 0; row < op->rows; row++) {
        rumor_loss_sums one = rumor_row_loss(op, row);
        loss += one.loss;
        correct += one.correct;
    }
    *sums = (rumor_loss_sums){(float)loss, (float)correct};
    return RUMOR_OK;
}

static rumor_status loss_backward(rumor_model_kernels *self, const rumor_loss *op, float scale,
                                  const float *device_scale, rumor_gradient_out dx,
                                  rumor_error *err)
{
    for (size_t row = 0; dx.data && row < op->rows; row++) {
        rumor_row_loss_gradient(op, row, device_scale ? scale * *device_scale : scale, dx);
    }
    return RUMOR_OK;
}

static rumor_status move(rumor_model_kernels *self, const rumor_block_move *block, bool accumulate,
                         rumor_error *err)
{
    for (size_t row = 0; block->columns > 0 && row < block->rows; row++) {
        float *to = block->to + row * block->to_stride;
        const float *from = block->from + row * block->from_stride;
        if (accumulate) {
            rumor_row_add(block->columns, to, from, to);
        } else {
            memmove(to, from, block->columns * sizeof *to);
        }
    }
    return RUMOR_OK;
}

const struct rumor_model_ops rumor_cpu_model_ops = {
    .open = open_kernels,
    .close = close_kernels,
    .linear_forward = rumor_linear_forward,
    .linear_backward = rumor_linear_backward,
    .activation_forward = activation_forward,
    .activation_backward = activation_backward,
    .add = add,
    .layernorm_forward = layernorm_forward,
    .layernorm_backward = layernorm_backward,
    .loss_forward = loss_forward,
    .loss_backward = loss_backward,
    .move = move,
    .multiply = multiply,
    .sum_rows = sum_rows,
};
