/* The vectorised loops of the CPU's model kernels, each over one run of elements. */
#ifndef RUMOR_WORKER_BACKEND_CPU_MODEL_ROWS_H
#define RUMOR_WORKER_BACKEND_CPU_MODEL_ROWS_H

#include "worker/backend/model_kernels.h"

void rumor_row_add(size_t count, const float *a, const float *b, float *sum);
void rumor_row_activate(rumor_activation kind, size_t count, const float *x, float *y);
void rumor_row_activation_gradient(rumor_activation kind, size_t count, const float *x,
                                   const float *dy, rumor_gradient_out dx);

/* These take whole tensors, and work on one `row` of them. */
void rumor_row_layernorm(const rumor_layernorm *op, size_t row, float *y);
void rumor_row_layernorm_gradient(const rumor_layernorm *op, size_t row, const float *dy,
                                  rumor_gradient_out dx);
/* Always adds. */
void rumor_row_layernorm_weight_gradient(const rumor_layernorm *op, size_t row, const float *dy,
                                         float *dweight);
rumor_loss_sums rumor_row_loss(const rumor_loss *op, size_t row);
void rumor_row_loss_gradient(const rumor_loss *op, size_t row, float scale, rumor_gradient_out dx);

#endif
