/* As much of CUDA C++ as the backend's kernels use, for g++. It comes before every .cu file, as
 * with nvcc. Whatever is missing here fails to compile, and so is never wrongly imitated. */
#ifndef RUMOR_TESTS_STANDIN_CUDA_RUNTIME_H
#define RUMOR_TESTS_STANDIN_CUDA_RUNTIME_H

#include <cuda_runtime_api.h>
#include <math.h>
#include <string.h>
#include <type_traits>

#include "tests/standin/kernels/kernel.h"

/* The sanitizers' flags make the compiler report every access. The reports go to kernels/access.c,
 * under names that leave a real sanitizer in the same process alone. */
#define STANDIN_HOOK(name) ".set __tsan_" #name ", standin_" #name "\n"
#define STANDIN_HOOKS(size) STANDIN_HOOK(read##size) STANDIN_HOOK(write##size)
asm(STANDIN_HOOKS(1) STANDIN_HOOKS(2) STANDIN_HOOKS(4) STANDIN_HOOKS(8) STANDIN_HOOKS(16));
asm(STANDIN_HOOKS(_range) STANDIN_HOOK(init));
asm(".set __ubsan_handle_type_mismatch_v1_abort, standin_misaligned");
asm(".set __ubsan_handle_out_of_bounds_abort, standin_out_of_bounds");

/* As nvcc does, so that small arrays stay in registers, where no check slows them. */
#define __global__ __attribute__((flatten))
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
/* One block runs at a time. */
#define __shared__ static

/* Constant as far as any one thread can tell. */
extern "C" __attribute__((visibility("hidden"))) const uint3 threadIdx, blockIdx, blockDim, gridDim;

struct dim3 : uint3 {
    dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1) : uint3{width, height, depth}
    {
    }
};

struct alignas(16) float4 {
    float x, y, z, w;
};

struct alignas(8) ushort4 {
    unsigned short x, y, z, w;
};

inline float4 make_float4(float x, float y, float z, float w)
{
    return {x, y, z, w};
}

template <typename T> T __ldcg(const T *from)
{
    return *from;
}

template <typename T> void __stwb(T *to, T value)
{
    *to = value;
}

inline int min(int a, int b)
{
    return a < b ? a : b;
}

#define STANDIN_ROUNDED(name, symbol)                                                              \
    inline float name(float a, float b)                                                            \
    {                                                                                              \
        return a symbol b;                                                                         \
    }
STANDIN_ROUNDED(__fadd_rn, +)
STANDIN_ROUNDED(__fsub_rn, -)
STANDIN_ROUNDED(__fmul_rn, *)
STANDIN_ROUNDED(__fdiv_rn, /)

inline int __float2int_rn(float x)
{
    return static_cast<int>(lrintf(x));
}

/* A type of its own, so that a shuffle's width is not taken for it. */
struct standin_line {
    int number;
    explicit standin_line(int line = __builtin_LINE()) : number(line)
    {
    }
};

inline void __syncthreads(standin_line line = standin_line())
{
    standin_barrier(line.number);
}

template <typename T> T standin_shuffled(unsigned mask, T value, unsigned lane, standin_line line)
{
    static_assert(std::is_arithmetic_v<T> && sizeof(T) <= sizeof(uint64_t));
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = standin_shuffle(mask, bits, lane, line.number);
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance, standin_line line = standin_line())
{
    unsigned lane = standin_lane();
    /* A distance of a whole warp or more is a mistake, which standin_shuffle reports. */
    bool keeps_own = distance < STANDIN_WARP && lane + distance >= STANDIN_WARP;
    return standin_shuffled(mask, value, keeps_own ? lane : lane + distance, line);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, unsigned flipped, standin_line line = standin_line())
{
    return standin_shuffled(mask, value, standin_lane() ^ flipped, line);
}

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    cudaStream_t stream;
};

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                               Arguments &&...arguments)
{
    static_assert((sizeof(Parameters) + ... + 0) <= 32764, "a kernel's arguments fit in 32 KB");
    auto call = [kernel](Parameters... copies) {
        return [kernel, copies...] { kernel(copies...); };
    }(arguments...);
    using Call = decltype(call);
    static_assert(std::is_trivially_copyable_v<Call>, "a kernel's arguments are copied as bytes");
    auto thread = [](const void *copy) { (*static_cast<const Call *>(copy))(); };
    const standin_kernel launch = {config->gridDim, config->blockDim, thread, &call, sizeof call};
    return standin_launch(&launch, config->stream);
}

struct cudaFuncAttributes {
};

template <typename Kernel> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *, Kernel *)
{
    return cudaSuccess;
}

enum { cudaHostAllocMapped = 2 };

template <typename T> cudaError_t cudaHostAlloc(T **memory, size_t bytes, unsigned)
{
    void *pinned = nullptr;
    cudaError_t result = cudaMallocHost(&pinned, bytes);
    *memory = static_cast<T *>(pinned);
    return result;
}

#endif
