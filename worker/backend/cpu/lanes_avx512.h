/* Lanes in AVX-512. */
#ifndef RUMOR_WORKER_BACKEND_CPU_LANES_AVX512_H
#define RUMOR_WORKER_BACKEND_CPU_LANES_AVX512_H

#include <immintrin.h>

#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512dq")))
#include "worker/backend/cpu/optim_lanes.h"

RUMOR_INLINE lane lane_sqrt(lane x)
{
    return _mm512_sqrt_ps(x);
}

RUMOR_INLINE lane lane_min(lane x, lane y)
{
    return _mm512_min_ps(x, y);
}

RUMOR_INLINE lane lane_max(lane x, lane y)
{
    return _mm512_max_ps(x, y);
}

RUMOR_INLINE lane_bits lane_widen(lane_halves x)
{
    return (lane_bits)_mm512_cvtepu16_epi32((__m256i)x);
}

RUMOR_INLINE lane_halves lane_narrow(lane_bits x)
{
    return (lane_halves)_mm512_cvtepi32_epi16((__m512i)x);
}

RUMOR_INLINE lane lane_from_fp16(lane_halves x)
{
    return _mm512_cvtph_ps((__m256i)x);
}

RUMOR_INLINE lane_halves lane_to_fp16(lane x)
{
    return (lane_halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

RUMOR_INLINE void lane_stream(void *to, lane x)
{
    _mm512_stream_ps(to, x);
}

RUMOR_INLINE void lane_stream_halves(void *to, lane_halves x)
{
    _mm256_stream_si256(to, (__m256i)x);
}

#endif
