/* Checks of every load and store that a kernel makes. include/cuda_runtime.h has them called. */
#ifndef RUMOR_TESTS_STANDIN_KERNELS_ACCESS_H
#define RUMOR_TESTS_STANDIN_KERNELS_ACCESS_H

#include "tests/standin/kernels/kernel.h"

void standin_access_begin_kernel(const standin_kernel *kernel);

#endif
