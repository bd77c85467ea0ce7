/* A block as a few SIMD registers: what kernels/blocks.h asks for that is the same in every
 * instruction set. It comes after the lanes. */
#ifndef RUMOR_WORKER_BACKEND_CPU_CODEC_LANES_H
#define RUMOR_WORKER_BACKEND_CPU_CODEC_LANES_H

enum { BLOCK_LANES = RUMOR_BLOCK / LANES };

typedef int32_t lane_wholes __attribute__((vector_size(LANES * sizeof(float))));

/* Unrolled, so that a block stays in registers. */
#define EACH_LANE(i) _Pragma("GCC unroll 8") for (int(i) = 0; (i) < BLOCK_LANES; (i)++)

RUMOR_INLINE int lane_in_block(int i)
{
    return i * LANES;
}

RUMOR_INLINE lane_bits lane_as_bits(lane x)
{
    return (lane_bits)x;
}

RUMOR_INLINE lane lane_of_bits(lane_bits x)
{
    return (lane)x;
}

RUMOR_INLINE lane_bits lane_counting(void)
{
    const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    lane_bits x;
    memcpy(&x, numbers, sizeof x);
    return x;
}

/* Arithmetic in 16 bits wraps around by itself, and leaves each word's upper half 0. */
RUMOR_INLINE lane_bits lane_dither(uint32_t dither, int i)
{
    typedef uint16_t shorts __attribute__((vector_size(sizeof(lane))));
    lane_bits both = dither + (lane_bits){0};
    shorts strides = (shorts)(both >> 16);
    shorts ramp = (shorts)lane_counting() * strides + (shorts)(both & 0xFFFFU);
    shorts step = strides * LANES;
#pragma GCC unroll 8
    for (int j = 0; j < i; j++) {
        ramp += step;
    }
    return (lane_bits)ramp;
}

RUMOR_INLINE lane lane_of_upper_half(lane_bits x)
{
    return __builtin_convertvector((lane_wholes)x >> 16, lane);
}

RUMOR_INLINE float scalar_times(float x, float y)
{
    return x * y;
}

RUMOR_INLINE float scalar_over(float x, float y)
{
    return x / y;
}

#endif
