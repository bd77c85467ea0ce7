/* Lanes in AVX2. */
#ifndef RUMOR_WORKER_BACKEND_CPU_LANES_AVX2_H
#define RUMOR_WORKER_BACKEND_CPU_LANES_AVX2_H

#include <immintrin.h>

#define LANES 8
#define TARGET __attribute__((target("avx2,f16c")))
#include "worker/backend/cpu/optim_lanes.h"

RUMOR_INLINE lane lane_sqrt(lane x)
{
    return _mm256_sqrt_ps(x);
}

RUMOR_INLINE lane lane_min(lane x, lane y)
{
    return _mm256_min_ps(x, y);
}

RUMOR_INLINE lane lane_max(lane x, lane y)
{
    return _mm256_max_ps(x, y);
}

RUMOR_INLINE lane_bits lane_widen(lane_halves x)
{
    return (lane_bits)_mm256_cvtepu16_epi32((__m128i)x);
}

RUMOR_INLINE lane_halves lane_narrow(lane_bits x)
{
    return (lane_halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                         _mm256_extracti128_si256((__m256i)x, 1));
}

RUMOR_INLINE lane lane_from_fp16(lane_halves x)
{
    return _mm256_cvtph_ps((__m128i)x);
}

RUMOR_INLINE lane_halves lane_to_fp16(lane x)
{
    return (lane_halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

RUMOR_INLINE void lane_stream(void *to, lane x)
{
    _mm256_stream_ps(to, x);
}

RUMOR_INLINE void lane_stream_halves(void *to, lane_halves x)
{
    _mm_stream_si128(to, (__m128i)x);
}

#endif
