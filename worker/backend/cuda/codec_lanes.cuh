/* A wire's block as one lane in each of eight neighbouring threads. */
#ifndef RUMOR_WORKER_BACKEND_CUDA_CODEC_LANES_CUH
#define RUMOR_WORKER_BACKEND_CUDA_CODEC_LANES_CUH

#include "common/half.h"
#include "worker/backend/cuda/optim_lanes.cuh"
#include "worker/kernels/pass.h"

constexpr int BLOCK_LANES = 1;
constexpr int BLOCK_THREADS = RUMOR_BLOCK / LANES;

using lane_bits = four<uint32_t>;

/* NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is declared. */
#define EACH_LANE(i) for (int i = 0; i < BLOCK_LANES; i++)

#define BITS_OPERATOR(symbol)                                                                      \
    [[maybe_unused]] RUMOR_INLINE lane_bits operator symbol(lane_bits x, uint32_t y)               \
    {                                                                                              \
        return EACH_OF(lane_bits, x.of[i] symbol y);                                               \
    }                                                                                              \
    [[maybe_unused]] RUMOR_INLINE lane_bits operator symbol(lane_bits x, lane_bits y)              \
    {                                                                                              \
        return EACH_OF(lane_bits, x.of[i] symbol y.of[i]);                                         \
    }
BITS_OPERATOR(+)
BITS_OPERATOR(-)
BITS_OPERATOR(*)
BITS_OPERATOR(&)
BITS_OPERATOR(^)
BITS_OPERATOR(>>)

RUMOR_INLINE int lane_in_block(int)
{
    return static_cast<int>(threadIdx.x % BLOCK_THREADS) * LANES;
}

RUMOR_INLINE lane_bits lane_as_bits(lane x)
{
    return EACH_OF(lane_bits, rumor_float_bits(x.of[i]));
}

RUMOR_INLINE lane lane_of_bits(lane_bits x)
{
    return EACH(rumor_bits_float(x.of[i]));
}

RUMOR_INLINE lane_bits lane_counting()
{
    return {{0, 1, 2, 3}};
}

RUMOR_INLINE lane_bits lane_dither(uint32_t dither, int)
{
    return ((lane_counting() + static_cast<uint32_t>(lane_in_block(0))) * (dither >> 16) + dither) &
           0xFFFFU;
}

RUMOR_INLINE lane_bits lane_to_whole(lane x)
{
    return EACH_OF(lane_bits, static_cast<uint32_t>(__float2int_rn(x.of[i])));
}

RUMOR_INLINE lane lane_of_upper_half(lane_bits x)
{
    return EACH(static_cast<float>(static_cast<int32_t>(x.of[i]) >> 16));
}

RUMOR_INLINE uint32_t larger(uint32_t x, uint32_t y)
{
    return x > y ? x : y;
}

RUMOR_INLINE lane_bits lane_bits_max(lane_bits x, lane_bits y)
{
    return EACH_OF(lane_bits, larger(x.of[i], y.of[i]));
}

/* The whole warp calls it. */
RUMOR_INLINE uint32_t block_largest(lane_bits x)
{
    uint32_t largest = larger(larger(x.of[0], x.of[1]), larger(x.of[2], x.of[3]));
#pragma unroll
    for (int flipped = 1; flipped < BLOCK_THREADS; flipped *= 2) {
        largest = larger(largest, __shfl_xor_sync(0xFFFFFFFFU, largest, flipped));
    }
    return largest;
}

/* Never fused or approximated, whatever the compiler's options. */
RUMOR_INLINE float scalar_times(float x, float y)
{
    return __fmul_rn(x, y);
}

RUMOR_INLINE float scalar_over(float x, float y)
{
    return __fdiv_rn(x, y);
}

/* Codes are aligned to two bytes only. */
RUMOR_INLINE lane block_load_codes(const uint16_t *codes, int bits, int)
{
    const uint16_t *from = codes + lane_in_block(0) * bits / 16;
    uint32_t word = bits == 8 ? from[0] | uint32_t{from[1]} << 16 : from[0];
    return EACH(
        static_cast<float>(static_cast<int32_t>(word << (32 - bits * (i + 1))) >> (32 - bits)));
}

RUMOR_INLINE void block_store_codes(uint16_t *codes, int bits, const lane_bits *lanes)
{
    uint16_t *to = codes + lane_in_block(0) * bits / 16;
    lane_bits own = (lanes[0] >> 16) & ((1U << bits) - 1);
    if (bits == 16) {
        store_four(to, {0, LANES, true}, EACH_OF(four<uint16_t>, static_cast<uint16_t>(own.of[i])));
        return;
    }
    uint32_t word = own.of[0] | own.of[1] << bits | own.of[2] << 2 * bits | own.of[3] << 3 * bits;
    to[0] = static_cast<uint16_t>(word);
    if (bits == 8) {
        to[1] = static_cast<uint16_t>(word >> 16);
    }
}

#endif
