/* A lane as four floats of one thread, moved by one instruction where their address allows. */
#ifndef RUMOR_WORKER_BACKEND_CUDA_OPTIM_LANES_CUH
#define RUMOR_WORKER_BACKEND_CUDA_OPTIM_LANES_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

#define RUMOR_INLINE static __device__ __forceinline__
#include "worker/kernels/place.h"

constexpr int LANES = 4;

template <typename T> struct four {
    T of[LANES];
};
using lane = four<float>;

/* The lane whose element i is `value`. */
#define EACH_OF(type, value)                                                                       \
    [&] {                                                                                          \
        type result;                                                                               \
        _Pragma("unroll") for (int i = 0; i < LANES; i++) result.of[i] = (value);                  \
        return result;                                                                             \
    }()
#define EACH(value) EACH_OF(lane, value)

RUMOR_INLINE lane lane_of(float value)
{
    return EACH(value);
}

/* These intrinsics are never fused, so every copy of a loop rounds alike, and replicas whose
 * tensors are aligned differently stay identical. */
#define OPERATOR(symbol, intrinsic)                                                                \
    RUMOR_INLINE lane operator symbol(lane x, lane y)                                              \
    {                                                                                              \
        return EACH(intrinsic(x.of[i], y.of[i]));                                                  \
    }
OPERATOR(+, __fadd_rn)
OPERATOR(-, __fsub_rn)
OPERATOR(*, __fmul_rn)
OPERATOR(/, __fdiv_rn)

RUMOR_INLINE lane operator+(lane x, float y)
{
    return x + lane_of(y);
}

RUMOR_INLINE lane operator*(lane x, float y)
{
    return x * lane_of(y);
}

RUMOR_INLINE lane operator*(float x, lane y)
{
    return lane_of(x) * y;
}

RUMOR_INLINE lane operator/(lane x, float y)
{
    return x / lane_of(y);
}

RUMOR_INLINE lane lane_sqrt(lane x)
{
    return EACH(sqrtf(x.of[i]));
}

RUMOR_INLINE lane lane_abs(lane x)
{
    return EACH(fabsf(x.of[i]));
}

RUMOR_INLINE lane lane_min(lane x, lane y)
{
    return EACH(fminf(x.of[i], y.of[i]));
}

RUMOR_INLINE lane lane_max(lane x, lane y)
{
    return EACH(fmaxf(x.of[i], y.of[i]));
}

RUMOR_INLINE lane lane_if_finite(lane x, lane then, lane otherwise)
{
    return EACH(isfinite(x.of[i]) ? then.of[i] : otherwise.of[i]);
}

RUMOR_INLINE lane lane_if_equal(lane x, lane y, lane then, lane otherwise)
{
    return EACH(x.of[i] == y.of[i] ? then.of[i] : otherwise.of[i]);
}

RUMOR_INLINE lane lane_widen(four<uint16_t> x, rumor_dtype type)
{
    if (type == RUMOR_BF16) {
        return EACH(__bfloat162float(__ushort_as_bfloat16(x.of[i])));
    }
    return EACH(__half2float(__ushort_as_half(x.of[i])));
}

RUMOR_INLINE four<uint16_t> lane_narrow(lane x, rumor_dtype type)
{
    four<uint16_t> result;
#pragma unroll
    for (int i = 0; i < LANES; i++) {
        result.of[i] = type == RUMOR_BF16 ? __bfloat16_as_ushort(__float2bfloat16_rn(x.of[i]))
                                          : __half_as_ushort(__float2half_rn(x.of[i]));
    }
    return result;
}

RUMOR_INLINE lane lane_round(lane x, rumor_dtype type)
{
    return type == RUMOR_FP32 ? x : lane_widen(lane_narrow(x, type), type);
}

/* Loads and stores of these go through intrinsics, since the compiler splits plain ones. */
template <typename T>
using packed = std::conditional_t<sizeof(T) == sizeof(float), float4, ushort4>;

template <typename T> RUMOR_INLINE four<T> load_four(const void *array, rumor_place at)
{
    const T *from = static_cast<const T *>(array) + at.index;
    if (at.whole) {
        packed<T> x = __ldcg(reinterpret_cast<const packed<T> *>(from));
        return {{x.x, x.y, x.z, x.w}};
    }
    four<T> result;
#pragma unroll
    for (int i = 0; i < LANES; i++) {
        result.of[i] = i < at.count ? from[i] : T(0);
    }
    return result;
}

template <typename T> RUMOR_INLINE void store_four(void *array, rumor_place at, four<T> x)
{
    T *to = static_cast<T *>(array) + at.index;
    if (at.whole) {
        __stwb(reinterpret_cast<packed<T> *>(to), packed<T>{x.of[0], x.of[1], x.of[2], x.of[3]});
        return;
    }
#pragma unroll
    for (int i = 0; i < LANES; i++) {
        if (i < at.count) {
            to[i] = x.of[i];
        }
    }
}

RUMOR_INLINE lane lane_load(const void *array, rumor_dtype type, rumor_place at)
{
    return type == RUMOR_FP32 ? load_four<float>(array, at)
                              : lane_widen(load_four<uint16_t>(array, at), type);
}

RUMOR_INLINE void lane_store(void *array, rumor_dtype type, rumor_place at, lane x)
{
    if (type == RUMOR_FP32) {
        store_four(array, at, x);
    } else {
        store_four(array, at, lane_narrow(x, type));
    }
}

RUMOR_INLINE void lane_send(void *array, rumor_dtype type, rumor_place at, lane x)
{
    lane_store(array, type, at, x);
}

#endif
