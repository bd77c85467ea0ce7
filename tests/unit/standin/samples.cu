#include "tests/unit/standin/samples.h"

namespace
{

constexpr unsigned ALL = 0xFFFFFFFFU;
constexpr unsigned LOW_HALF = 0x0000FFFFU;

__global__ void rotate(float *out, sample_fault fault)
{
    __shared__ float slots[SAMPLE_THREADS];
    unsigned own = threadIdx.x;
    /* What the block before left there does not count. */
    if (fault != SLOT_LEFT_UNWRITTEN || own > 0 || blockIdx.x == 1) {
        slots[own] = static_cast<float>(own);
    }
    if (fault == TWO_WRITERS) {
        slots[0] = 0;
    }
    if (fault == THREAD_SKIPS_BARRIER && own == 5) {
        return;
    }
    if (fault == TWO_BARRIERS && own == 5) {
        __syncthreads();
    }
    __syncthreads();
    for (int round = 0; round < SAMPLE_ROUNDS; round++) {
        float next = slots[fault == SLOT_PAST_THE_END ? own + 1 : (own + 1) % SAMPLE_THREADS];
        if (fault != NO_BARRIER_AFTER_READ) {
            __syncthreads();
        }
        slots[own] = next;
        if (fault != NO_BARRIER_AFTER_WRITE) {
            __syncthreads();
        }
    }
    out[blockIdx.x * SAMPLE_THREADS + own] = slots[own];
}

__global__ void shuffle(float *out, sample_fault fault)
{
    unsigned lane = threadIdx.x % 32;
    if (fault == LANE_HAS_ENDED && lane == 5) {
        return;
    }
    unsigned half = lane < 16 || fault == MASK_LACKS_CALLER ? LOW_HALF : ~LOW_HALF;
    unsigned sum = threadIdx.x;
    for (unsigned distance = fault == MASK_LACKS_SOURCE ? 16 : 8; distance > 0; distance /= 2) {
        sum += __shfl_xor_sync(fault == MASKS_DIFFER && lane == 5 ? ALL : half, sum, distance);
    }
    if (fault != LANE_SKIPS_SHUFFLE || lane != 5) {
        sum += __shfl_down_sync(ALL, threadIdx.x, fault == SOURCE_BEYOND_WARP ? 32 : 1);
    }
    __syncthreads();
    out[threadIdx.x] = static_cast<float>(sum);
}

__global__ void copy(float4 *to, const float4 *from, bool by_intrinsic)
{
    if (by_intrinsic) {
        __stwb(to, __ldcg(from));
    } else {
        *to = *from;
    }
}

__global__ void overwrite(float *out)
{
    *out = static_cast<float>(blockIdx.x * blockDim.x + threadIdx.x);
}

} // namespace

cudaError_t sample_rotate(float *out, sample_fault fault)
{
    const cudaLaunchConfig_t config = {2, SAMPLE_THREADS, nullptr};
    return cudaLaunchKernelEx(&config, rotate, out, fault);
}

cudaError_t sample_shuffle(float *out, sample_fault fault)
{
    const cudaLaunchConfig_t config = {1, SAMPLE_THREADS, nullptr};
    return cudaLaunchKernelEx(&config, shuffle, out, fault);
}

cudaError_t sample_copy(float *to, const float *from, int by_intrinsic, cudaStream_t stream)
{
    const cudaLaunchConfig_t config = {1, 1, stream};
    return cudaLaunchKernelEx(&config, copy, reinterpret_cast<float4 *>(to),
                              reinterpret_cast<const float4 *>(from), by_intrinsic != 0);
}

cudaError_t sample_overwrite(float *out, unsigned blocks, unsigned threads)
{
    const cudaLaunchConfig_t config = {blocks, threads, nullptr};
    return cudaLaunchKernelEx(&config, overwrite, out);
}
