/* The linear operator, written once over a backend's matrix product and column sums. */
#ifndef RUMOR_WORKER_BACKEND_MODEL_LINEAR_H
#define RUMOR_WORKER_BACKEND_MODEL_LINEAR_H

#include "worker/backend/model_kernels.h"

static inline rumor_status rumor_linear_forward(rumor_model_kernels *self, const rumor_linear *op,
                                                float *y, rumor_error *err)
{
    rumor_block_move bias = {op->rows, op->out, y, op->out, op->bias, 0};
    rumor_product product = {op->rows, op->out, op->in, op->x, op->weight, false, true};
    rumor_gradient_out onto_bias = {y, true};
    RUMOR_TRY(self->ops->move(self, &bias, false, err));
    return self->ops->multiply(self, &product, onto_bias, err);
}

static inline rumor_status rumor_linear_backward(rumor_model_kernels *self, const rumor_linear *op,
                                                 const float *dy, rumor_gradient_out dx,
                                                 rumor_gradient_out dweight,
                                                 rumor_gradient_out dbias, rumor_error *err)
{
    rumor_product for_x = {op->rows, op->in, op->out, dy, op->weight, false, false};
    rumor_product for_weight = {op->out, op->in, op->rows, dy, op->x, true, false};
    RUMOR_TRY(self->ops->multiply(self, &for_x, dx, err));
    RUMOR_TRY(self->ops->multiply(self, &for_weight, dweight, err));
    return self->ops->sum_rows(self, op->rows, op->out, dy, dbias, err);
}

#endif
