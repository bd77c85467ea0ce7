/* A lane as one SIMD register. The includer defines LANES, TARGET (a function's attributes) and
 * afterwards the functions declared here, for which instruction sets differ. */
#ifndef RUMOR_WORKER_BACKEND_CPU_OPTIM_LANES_H
#define RUMOR_WORKER_BACKEND_CPU_OPTIM_LANES_H

#include <float.h>
#include <string.h>

#include "worker/backend/cpu/optim.h"

#define RUMOR_INLINE static inline __attribute__((always_inline)) TARGET
#include "worker/kernels/place.h"

enum { PREFETCH_ELEMENTS = 256 };

typedef float lane __attribute__((vector_size(LANES * sizeof(float))));
typedef uint32_t lane_bits __attribute__((vector_size(LANES * sizeof(float))));
typedef uint16_t lane_halves __attribute__((vector_size(LANES * sizeof(uint16_t))));

RUMOR_INLINE lane lane_sqrt(lane x);
RUMOR_INLINE lane lane_min(lane x, lane y);
RUMOR_INLINE lane lane_max(lane x, lane y);
RUMOR_INLINE lane_bits lane_widen(lane_halves x);
RUMOR_INLINE lane_halves lane_narrow(lane_bits x);
TARGET static lane lane_from_fp16(lane_halves x);
TARGET static lane_halves lane_to_fp16(lane x);
/* Stores that bypass the cache, to an address that is aligned to their size. */
RUMOR_INLINE void lane_stream(void *to, lane x);
RUMOR_INLINE void lane_stream_halves(void *to, lane_halves x);

RUMOR_INLINE lane lane_of(float value)
{
    return value - (lane){0};
}

RUMOR_INLINE lane lane_select(lane_bits mask, lane then, lane otherwise)
{
    return (lane)((mask & (lane_bits)then) | (~mask & (lane_bits)otherwise));
}

RUMOR_INLINE lane lane_abs(lane x)
{
    return (lane)((lane_bits)x & 0x7FFFFFFFU);
}

RUMOR_INLINE lane lane_if_finite(lane x, lane then, lane otherwise)
{
    return lane_select((lane_bits)(lane_abs(x) <= FLT_MAX), then, otherwise);
}

RUMOR_INLINE lane lane_if_equal(lane x, lane y, lane then, lane otherwise)
{
    return lane_select((lane_bits)(x == y), then, otherwise);
}

/* To nearest even. Rounding a NaN's bits could carry into its sign, so NaN is set apart. */
RUMOR_INLINE lane lane_round_bf16(lane x)
{
    lane_bits bits = (lane_bits)x;
    lane_bits rounded = bits + 0x7FFFU + (bits >> 16 & 1U);
    lane chosen = lane_if_equal(x, x, (lane)rounded, (lane)(bits | 0x400000U));
    return (lane)((lane_bits)chosen & 0xFFFF0000U);
}

RUMOR_INLINE lane lane_round(lane x, rumor_dtype type)
{
    if (type == RUMOR_FP32) {
        return x;
    }
    return type == RUMOR_BF16 ? lane_round_bf16(x) : lane_from_fp16(lane_to_fp16(x));
}

RUMOR_INLINE lane_halves lane_to_halves(lane x, rumor_dtype type)
{
    return type == RUMOR_BF16 ? lane_narrow((lane_bits)lane_round_bf16(x) >> 16) : lane_to_fp16(x);
}

RUMOR_INLINE lane lane_load_whole(const void *array, rumor_dtype type, size_t index)
{
    if (type == RUMOR_FP32) {
        lane x;
        memcpy(&x, (const float *)array + index, sizeof x);
        return x;
    }
    lane_halves halves;
    memcpy(&halves, (const uint16_t *)array + index, sizeof halves);
    return type == RUMOR_BF16 ? (lane)(lane_widen(halves) << 16) : lane_from_fp16(halves);
}

RUMOR_INLINE void lane_store_whole(void *array, rumor_dtype type, size_t index, lane x)
{
    if (type == RUMOR_FP32) {
        memcpy((float *)array + index, &x, sizeof x);
        return;
    }
    lane_halves halves = lane_to_halves(x, type);
    memcpy((uint16_t *)array + index, &halves, sizeof halves);
}

/* A tensor's last few elements go through a whole lane on the stack. */
__attribute__((noinline)) TARGET static lane lane_load_rest(const void *array, rumor_dtype type,
                                                            size_t index, int count)
{
    size_t bytes = rumor_element_bytes(type);
    float padded[LANES] = {0};
    memcpy(padded, (const char *)array + index * bytes, (size_t)count * bytes);
    return lane_load_whole(padded, type, 0);
}

__attribute__((noinline)) TARGET static void lane_store_rest(void *array, rumor_dtype type,
                                                             size_t index, int count, lane x)
{
    size_t bytes = rumor_element_bytes(type);
    float padded[LANES];
    lane_store_whole(padded, type, 0, x);
    memcpy((char *)array + index * bytes, padded, (size_t)count * bytes);
}

RUMOR_INLINE lane lane_load(const void *array, rumor_dtype type, rumor_place at)
{
    if (!at.whole) {
        return lane_load_rest(array, type, at.index, at.count);
    }
    /* The processor's own prefetcher stops at every page, and a pass reads six arrays at once. */
    uintptr_t ahead = (uintptr_t)array + (at.index + PREFETCH_ELEMENTS) * rumor_element_bytes(type);
    __builtin_prefetch((const void *)ahead);
    return lane_load_whole(array, type, at.index);
}

RUMOR_INLINE void lane_store(void *array, rumor_dtype type, rumor_place at, lane x)
{
    if (at.whole) {
        lane_store_whole(array, type, at.index, x);
    } else {
        lane_store_rest(array, type, at.index, at.count, x);
    }
}

/* An ordinary store would first read the line that it replaces. */
RUMOR_INLINE void lane_send(void *array, rumor_dtype type, rumor_place at, lane x)
{
    if (!at.whole || (uintptr_t)array % sizeof x != 0) {
        lane_store(array, type, at, x);
    } else if (type == RUMOR_FP32) {
        lane_stream((float *)array + at.index, x);
    } else {
        lane_stream_halves((uint16_t *)array + at.index, lane_to_halves(x, type));
    }
}

#endif
