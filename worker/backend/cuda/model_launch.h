/* Launchers of the model kernels in model_launch.cu. Each does nothing when given nothing to do. */
#ifndef RUMOR_WORKER_BACKEND_CUDA_MODEL_LAUNCH_H
#define RUMOR_WORKER_BACKEND_CUDA_MODEL_LAUNCH_H

#include "worker/backend/cuda/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "worker/backend/model_kernels.h"

enum { RUMOR_CUDA_LOSS_PARTS = 1024 };

cudaError_t rumor_cuda_launch_activation(rumor_activation kind, size_t count, const float *x,
                                         float *y, cudaStream_t stream);
cudaError_t rumor_cuda_launch_activation_gradient(rumor_activation kind, size_t count,
                                                  const float *x, const float *dy,
                                                  rumor_gradient_out dx, cudaStream_t stream);
cudaError_t rumor_cuda_launch_sum(size_t count, const float *a, const float *b, float *y,
                                  cudaStream_t stream);
cudaError_t rumor_cuda_launch_move(const rumor_block_move *block, bool accumulate,
                                   cudaStream_t stream);
cudaError_t rumor_cuda_launch_sum_rows(size_t rows, size_t columns, const float *matrix,
                                       rumor_gradient_out out, cudaStream_t stream);

cudaError_t rumor_cuda_launch_layernorm(const rumor_layernorm *op, float *y, cudaStream_t stream);
cudaError_t rumor_cuda_launch_layernorm_gradients(const rumor_layernorm *op, const float *dy,
                                                  rumor_gradient_out dx, rumor_gradient_out dweight,
                                                  cudaStream_t stream);

/* `parts` is scratch on the device, RUMOR_CUDA_LOSS_PARTS long. */
cudaError_t rumor_cuda_launch_loss(const rumor_loss *op, rumor_loss_sums *parts,
                                   rumor_loss_sums *sums, cudaStream_t stream);
cudaError_t rumor_cuda_launch_loss_gradient(const rumor_loss *op, float scale,
                                            const float *device_scale, rumor_gradient_out dx,
                                            cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
