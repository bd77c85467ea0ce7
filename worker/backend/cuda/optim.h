/* The table through which librumor-cuda.so offers the optimizer's kernels. Needs no CUDA header. */
#ifndef RUMOR_WORKER_BACKEND_CUDA_OPTIM_H
#define RUMOR_WORKER_BACKEND_CUDA_OPTIM_H

#include <rumor/status.h>

#include "worker/kernels/pass.h"

#ifdef __cplusplus
extern "C" {
#endif

#define RUMOR_CUDA_OPTIM_SYMBOL "rumor_cuda_optim_kernels"
RUMOR_API extern const rumor_optim_kernels rumor_cuda_optim_kernels;

#ifdef __cplusplus
}
#endif

#endif
