/* The wires' codecs in the compiler's own vectors, for any processor. */
#include "worker/backend/cpu/optim.h"

#include "worker/backend/cpu/lanes_portable.h"

#include "worker/backend/cpu/codec_lanes.h"

/* Floats from 2^23 up are whole, so adding that rounds. */
RUMOR_INLINE lane_bits lane_to_whole(lane x)
{
    lane shift = lane_of_bits((lane_as_bits(x) & 0x80000000U) | lane_as_bits(lane_of(0x1p23F)));
    return (lane_bits) __builtin_convertvector((x + shift) - shift, lane_wholes);
}

RUMOR_INLINE lane_bits lane_bits_max(lane_bits x, lane_bits y)
{
    return (lane_bits)lane_select((lane_bits)((lane_wholes)x > (lane_wholes)y), (lane)x, (lane)y);
}

RUMOR_INLINE uint32_t block_largest(lane_bits x)
{
    x = lane_bits_max(x, (lane_bits){x[2], x[3], x[0], x[1]});
    return x[0] > x[1] ? x[0] : x[1];
}

/* Each word keeps its own code where it lies, with the sign bit flipped so that it counts from the
 * lowest code up. A power of two then moves it down. */
RUMOR_INLINE lane block_load_codes(const uint16_t *codes, int bits, int i)
{
    uint32_t word = codes[i];
    lane_bits words = word + (lane_bits){0};
    lane_bits places = {1, 1 << 4, 1 << 8, 1 << 12};
    if (bits == 8) {
        memcpy(&word, codes + (ptrdiff_t)2 * i, sizeof word);
        words = (lane_bits){word, word, word >> 16, word >> 16};
        places = (lane_bits){1, 1 << 8, 1, 1 << 8};
    }
    uint32_t sign = 1U << (bits - 1);
    lane_bits own = (words ^ places * sign) & places * (2 * sign - 1);
    return __builtin_convertvector((lane_wholes)own, lane) *
               (1 / __builtin_convertvector((lane_wholes)places, lane)) -
           (float)sign;
}

RUMOR_INLINE void block_store_codes(uint16_t *codes, int bits, const lane_bits *lanes)
{
    if (bits == 16) {
        EACH_LANE (i) {
            lane_halves halves = lane_narrow(lanes[i] >> 16);
            memcpy(codes + lane_in_block(i), &halves, sizeof halves);
        }
        return;
    }
    uint32_t words[RUMOR_BLOCK];
    uint8_t bytes[RUMOR_BLOCK];
    memcpy(words, lanes, sizeof words);
#pragma omp simd
    for (int i = 0; i < RUMOR_BLOCK; i++) {
        bytes[i] = (uint8_t)(words[i] >> 16);
    }
    uint16_t pairs[RUMOR_BLOCK / 2];
    memcpy(bits == 8 ? codes : pairs, bytes, sizeof bytes);
    if (bits == 4) {
#pragma omp simd
        for (int i = 0; i < RUMOR_BLOCK / 2; i++) {
            bytes[i] = (uint8_t)((pairs[i] & 0xF) | (pairs[i] >> 4 & 0xF0));
        }
        memcpy(codes, bytes, RUMOR_BLOCK / 2);
    }
}

#include "worker/backend/cpu/codec_sweep.h"

const rumor_cpu_codec rumor_codec_portable = {sweep_blocks, recode};
