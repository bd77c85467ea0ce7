/* to += from, on slices that may start at any element. */
#include "worker/backend/cuda/launch.cuh"
#include "worker/backend/cuda/runtime.h"

namespace
{

constexpr unsigned THREADS = 256;
constexpr unsigned PER_THREAD = 4;

/* Several loads in flight a thread fill the memory bus without needing aligned vectors. */
__global__ void add(float *__restrict__ to, const float *__restrict__ from, size_t count)
{
    size_t first = size_t{blockIdx.x} * THREADS * PER_THREAD + threadIdx.x;
    float sums[PER_THREAD];
#pragma unroll
    for (unsigned k = 0; k < PER_THREAD; k++) {
        size_t i = first + k * THREADS;
        sums[k] = i < count ? to[i] + from[i] : 0.0F;
    }
#pragma unroll
    for (unsigned k = 0; k < PER_THREAD; k++) {
        size_t i = first + k * THREADS;
        if (i < count) {
            to[i] = sums[k];
        }
    }
}

} // namespace

cudaError_t rumor_cuda_launch_add(float *to, const float *from, size_t count, cudaStream_t stream)
{
    size_t blocks = (count + THREADS * PER_THREAD - 1) / (THREADS * PER_THREAD);
    return launch_kernel(add, static_cast<unsigned>(blocks), THREADS, stream, to, from, count);
}
