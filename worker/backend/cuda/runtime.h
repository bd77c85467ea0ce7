/* What every file of the CUDA backend needs around the CUDA runtime. */
#ifndef RUMOR_WORKER_BACKEND_CUDA_RUNTIME_H
#define RUMOR_WORKER_BACKEND_CUDA_RUNTIME_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "worker/backend/device.h"

/* Turn a result into a status: "cannot `action` on cuda:N: ...". It also clears the runtime's last
 * error, which the host program shares and would take for its own. */
rumor_status rumor_cuda_check(const rumor_device *device, cudaError_t result, const char *action,
                              rumor_error *err);

/* Make the device current on this thread. */
rumor_status rumor_cuda_select(const rumor_device *device, rumor_error *err);

cudaError_t rumor_cuda_launch_add(float *to, const float *from, size_t count, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
