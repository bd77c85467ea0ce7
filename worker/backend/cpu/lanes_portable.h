/* Lanes in the compiler's own vectors, for any processor. */
#ifndef RUMOR_WORKER_BACKEND_CPU_LANES_PORTABLE_H
#define RUMOR_WORKER_BACKEND_CPU_LANES_PORTABLE_H

#include <math.h>

#include "common/half.h"

#define LANES 4
#define TARGET
#include "worker/backend/cpu/optim_lanes.h"

RUMOR_INLINE lane lane_sqrt(lane x)
{
    return (lane){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
}

RUMOR_INLINE lane lane_min(lane x, lane y)
{
    return lane_select((lane_bits)(x < y), x, y);
}

RUMOR_INLINE lane lane_max(lane x, lane y)
{
    return lane_select((lane_bits)(x > y), x, y);
}

RUMOR_INLINE lane_bits lane_widen(lane_halves x)
{
    return __builtin_convertvector(x, lane_bits);
}

RUMOR_INLINE lane_halves lane_narrow(lane_bits x)
{
    return __builtin_convertvector(x, lane_halves);
}

/* Not inlined: many copies of these would only slow the build. */
__attribute__((noinline)) static lane lane_from_fp16(lane_halves x)
{
    return (lane){rumor_fp16_to_float(x[0]), rumor_fp16_to_float(x[1]), rumor_fp16_to_float(x[2]),
                  rumor_fp16_to_float(x[3])};
}

__attribute__((noinline)) static lane_halves lane_to_fp16(lane x)
{
    return (lane_halves){rumor_float_to_fp16(x[0]), rumor_float_to_fp16(x[1]),
                         rumor_float_to_fp16(x[2]), rumor_float_to_fp16(x[3])};
}

RUMOR_INLINE void lane_stream(void *to, lane x)
{
    memcpy(to, &x, sizeof x);
}

RUMOR_INLINE void lane_stream_halves(void *to, lane_halves x)
{
    memcpy(to, &x, sizeof x);
}

#endif
