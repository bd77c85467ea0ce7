/* Matrix products through OpenBLAS, which is loaded at first use and never unloaded. */
#ifndef RUMOR_WORKER_BACKEND_CPU_MODEL_BLAS_H
#define RUMOR_WORKER_BACKEND_CPU_MODEL_BLAS_H

#include "worker/backend/model_kernels.h"

/* The number of threads holds for the whole process. */
rumor_status rumor_blas_open(uint32_t threads, rumor_error *err);

/* After rumor_blas_open, with no size zero. */
void rumor_blas_multiply(const rumor_product *product, rumor_gradient_out out);

#endif
