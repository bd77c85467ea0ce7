/* The wires' blocks, for the C and the CUDA compiler alike. Every step is whole-number arithmetic
 * or one IEEE operation, so all backends give the same bits.
 *
 * A coded block is a bf16 scale and then 32 codes in two's complement, the first in the lowest
 * bits. A value is its code times the scale.
 *
 * Beyond what visit.h asks for, the includer defines `lane_bits`, with a word for each of a lane's
 * floats, on which + - * & ^ >> work. A thread holds BLOCK_LANES lanes of a block. And:
 *     EACH_LANE(i): a loop over those, and lane_in_block(i): where the i-th starts
 *     lane_as_bits(x), lane_of_bits(bits), lane_counting(): the words 0, 1, 2 and so on
 *     lane_to_whole(x): to the nearest int32, lane_of_upper_half(bits): as a signed number
 *     lane_bits_max(x, y): of words below 2^31
 *     block_largest(bits): over all threads of the block, which all call it
 *     scalar_times(x, y), scalar_over(x, y): of floats
 *     block_load_codes(codes, bits, i): as floats
 *     block_store_codes(codes, bits, lanes): from each word's upper half */
#ifndef RUMOR_WORKER_KERNELS_BLOCKS_H
#define RUMOR_WORKER_KERNELS_BLOCKS_H

#include "common/half.h"
#include "worker/kernels/place.h"
#include "worker/kernels/rules.h"

enum {
    /* Scales, as bf16. With the smallest, 2^-108, a denormal is 0 whether or not it is flushed. */
    RUMOR_SMALLEST_SCALE = 0x0980,
    /* The largest code times these is still finite. */
    RUMOR_LARGEST_INT8_SCALE = 0x7C01,
    RUMOR_LARGEST_INT4_SCALE = 0x7E12,
    /* 2^126, of a block with a value that is not finite. That value gets the largest code, which
     * overflows, and the others get 0. A NaN here would also spoil the zeros of the padding. */
    RUMOR_OVERFLOWING_SCALE = 0x7E80,
    /* A value is rounded from this many parts of a code. */
    RUMOR_CODE_PARTS = 1 << 16,
};

typedef struct {
    lane of[BLOCK_LANES];
} rumor_block;

/* A block's place has a count of up to RUMOR_BLOCK, and 0 for threads with nothing to do. */
RUMOR_INLINE rumor_place rumor_lane_place(rumor_place block, int i)
{
    int offset = lane_in_block(i);
    int left = block.count > offset ? block.count - offset : 0;
    rumor_place at = {block.index + (size_t)offset, left < LANES ? left : (int)LANES, block.whole};
    return at;
}

RUMOR_INLINE rumor_block rumor_block_load(const void *array, rumor_dtype type, rumor_place at)
{
    rumor_block block;
    EACH_LANE (i) {
        block.of[i] = lane_load(array, type, rumor_lane_place(at, i));
    }
    return block;
}

/* `sends` is for memory that nobody reads soon. */
RUMOR_INLINE void rumor_block_store(void *array, rumor_dtype type, rumor_place at,
                                    const rumor_block *block, bool sends)
{
    EACH_LANE (i) {
        if (sends) {
            lane_send(array, type, rumor_lane_place(at, i), block->of[i]);
        } else {
            lane_store(array, type, rumor_lane_place(at, i), block->of[i]);
        }
    }
}

/* In 16-bit words. */
RUMOR_INLINE size_t rumor_coded_offset(int code_bits, rumor_place at)
{
    return at.index / RUMOR_BLOCK * (size_t)(1 + RUMOR_BLOCK * code_bits / 16);
}

RUMOR_INLINE rumor_block rumor_block_decode(const void *box, rumor_format format, rumor_place at)
{
    if (format.code_bits == 0) {
        return rumor_block_load(box, format.dtype, at);
    }
    const uint16_t *words = (const uint16_t *)box + rumor_coded_offset(format.code_bits, at);
    rumor_block block;
    EACH_LANE (i) {
        block.of[i] = at.count > 0 ? block_load_codes(words + 1, format.code_bits, i) *
                                         rumor_bf16_to_float(words[0])
                                   : lane_of(0);
    }
    return block;
}

RUMOR_INLINE bool rumor_block_overflowed(const void *box, rumor_format format, rumor_place at)
{
    return format.code_bits > 0 && at.count > 0 &&
           ((const uint16_t *)box)[rumor_coded_offset(format.code_bits, at)] ==
               RUMOR_OVERFLOWING_SCALE;
}

/* 16 random bits for each value of a lane. One word serves two values, half a block apart. */
RUMOR_INLINE lane_bits rumor_dither(uint64_t key, size_t flat_block, int i)
{
    const uint32_t golden = 0x9E3779B9U;
    uint32_t offset = (uint32_t)lane_in_block(i);
    uint32_t pair = (uint32_t)(flat_block / 2) + offset % 16;
    lane_bits x = lane_counting() * golden + (pair * golden + (uint32_t)key);
    x = (x ^ (x >> 16)) * 0x85EBCA6BU + (uint32_t)(key >> 32);
    x = (x ^ (x >> 13)) * 0xC2B2AE35U;
    x = x ^ (x >> 16);
    return (x >> (offset & 16)) & 0xFFFFU;
}

RUMOR_INLINE int rumor_largest_code(int code_bits)
{
    return (1 << (code_bits - 1)) - 1;
}

/* The smallest scale whose codes reach the block's largest magnitude. */
RUMOR_INLINE uint32_t rumor_block_scale(const rumor_block *block, int code_bits)
{
    lane_bits magnitudes = lane_as_bits(block->of[0]) & 0x7FFFFFFFU;
    EACH_LANE (i) {
        magnitudes = lane_bits_max(magnitudes, lane_as_bits(block->of[i]) & 0x7FFFFFFFU);
    }
    uint32_t largest = block_largest(magnitudes);
    /* Just under the reciprocal, so that a block which was decoded gets its scale again. */
    float factor = code_bits == 8 ? 0x1.020404p-7F : 0x1.24924p-3F;
    uint32_t most = code_bits == 8 ? RUMOR_LARGEST_INT8_SCALE : RUMOR_LARGEST_INT4_SCALE;
    uint32_t least = RUMOR_SMALLEST_SCALE;
    uint32_t scale =
        (rumor_float_bits(scalar_times(rumor_bits_float(largest), factor)) + 0xFFFFU) >> 16;
    scale = scale < least ? least : scale;
    scale = scale > most ? most : scale;
    return largest >= 0x7F800000U ? (uint32_t)RUMOR_OVERFLOWING_SCALE : scale;
}

RUMOR_INLINE rumor_block rumor_block_encode_codes(void *box, int code_bits, rumor_place at,
                                                  const rumor_block *block, rumor_rounding rounding,
                                                  size_t flat_block)
{
    uint32_t scale = rumor_block_scale(block, code_bits);
    float parts = scale == RUMOR_OVERFLOWING_SCALE
                      ? 0
                      : scalar_over(RUMOR_CODE_PARTS, rumor_bf16_to_float((uint16_t)scale));
    float limit = (float)(rumor_largest_code(code_bits) * RUMOR_CODE_PARTS);
    lane_bits codes[BLOCK_LANES];
    EACH_LANE (i) {
        /* lane_min takes the limit in place of a NaN. */
        lane x = lane_max(lane_min(block->of[i] * parts, lane_of(limit)), lane_of(-limit));
        codes[i] = lane_to_whole(x);
    }
    EACH_LANE (i) {
        codes[i] = rounding.random ? codes[i] + rumor_dither(rounding.key, flat_block, i)
                                   : codes[i] + RUMOR_CODE_PARTS / 2U;
    }
    if (at.count > 0) {
        uint16_t *words = (uint16_t *)box + rumor_coded_offset(code_bits, at);
        block_store_codes(words + 1, code_bits, codes);
        if (lane_in_block(0) == 0) {
            words[0] = (uint16_t)scale;
        }
    }
    rumor_block sent;
    EACH_LANE (i) {
        sent.of[i] = lane_of_upper_half(codes[i]) * rumor_bf16_to_float((uint16_t)scale);
    }
    return sent;
}

/* Random bits are added below the type's last place, and cut off. An fp16 subnormal is first moved
 * among the normal numbers, which lie as far apart. */
RUMOR_INLINE lane rumor_round_randomly(lane x, rumor_dtype type, lane_bits dither)
{
    lane_bits bits = lane_as_bits(x);
    if (type == RUMOR_BF16) {
        return lane_if_finite(x, lane_of_bits((bits + dither) & 0xFFFF0000U), x);
    }
    const uint32_t normal = 0x38800000U;
    lane_bits is_small = ((bits & 0x7FFFFFFFU) - normal) >> 31;
    lane shift = lane_of_bits(((bits & 0x80000000U) + normal) * is_small);
    lane rounded = lane_of_bits((lane_as_bits(x + shift) + (dither >> 3)) & 0xFFFFE000U);
    return lane_if_finite(x, rounded - shift, x);
}

/* `flat_block` is the flat index of the block's first value. Returns what the box now holds. */
RUMOR_INLINE rumor_block rumor_block_encode(void *box, rumor_format format, rumor_place at,
                                            const rumor_block *block, rumor_rounding rounding,
                                            size_t flat_block, bool sends)
{
    if (format.code_bits > 0) {
        return rumor_block_encode_codes(box, format.code_bits, at, block, rounding, flat_block);
    }
    rumor_block narrow;
    EACH_LANE (i) {
        narrow.of[i] = rumor_saturate(block->of[i], format.dtype);
        if (rounding.random && format.dtype != RUMOR_FP32) {
            narrow.of[i] = rumor_round_randomly(narrow.of[i], format.dtype,
                                                rumor_dither(rounding.key, flat_block, i));
        }
    }
    rumor_block_store(box, format.dtype, at, &narrow, sends);
    EACH_LANE (i) {
        narrow.of[i] = lane_round(narrow.of[i], format.dtype);
    }
    return narrow;
}

#endif
