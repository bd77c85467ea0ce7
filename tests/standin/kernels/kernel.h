/* What a .cu file, compiled as host C++, calls to have its kernels run. */
#ifndef RUMOR_TESTS_STANDIN_KERNELS_KERNEL_H
#define RUMOR_TESTS_STANDIN_KERNELS_KERNEL_H

#include <cuda_runtime_api.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { STANDIN_WARP = 32, STANDIN_MAX_THREADS = 1024 };

typedef struct {
    unsigned x, y, z;
} uint3;

typedef struct {
    uint3 grid, block;
    void (*thread)(const void *arguments); /* what each thread does */
    const void *arguments;
    size_t argument_bytes;
} standin_kernel;

/* It copies the arguments. */
cudaError_t standin_launch(const standin_kernel *kernel, cudaStream_t stream);

/* For a kernel's threads. `line` of the source tells one barrier or shuffle from another. */
void standin_barrier(int line);
uint64_t standin_shuffle(uint32_t mask, uint64_t value, unsigned from_lane, int line);
unsigned standin_lane(void);

#ifdef __cplusplus
}
#endif

#endif
