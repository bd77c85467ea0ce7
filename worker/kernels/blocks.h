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
 *     lane_dither(dither, i): the i-th lane of a rumor_dither
 *     block_largest(bits): over all threads of the block, which all call it
 *     scalar_times(x, y), scalar_over(x, y): of floats
 *     block_load_codes(codes, bits, i): as floats
 *     block_store_codes(codes, bits, lanes): of 4, 8 or 16 bits, from each word's upper half */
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

RUMOR_INLINE rumor_block rumor_zero_block(void)
{
    rumor_block block;
    EACH_LANE (i) {
        block.of[i] = lane_of(0);
    }
    return block;
}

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
RUMOR_INLINE size_t rumor_coded_offset(int code_bits, size_t index)
{
    return index / RUMOR_BLOCK * (size_t)(1 + RUMOR_BLOCK * code_bits / 16);
}

RUMOR_INLINE rumor_block rumor_block_decode(const void *box, rumor_format format, rumor_place at)
{
    if (format.code_bits == 0) {
        return rumor_block_load(box, format.dtype, at);
    }
    const uint16_t *words = (const uint16_t *)box + rumor_coded_offset(format.code_bits, at.index);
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
           ((const uint16_t *)box)[rumor_coded_offset(format.code_bits, at.index)] ==
               RUMOR_OVERFLOWING_SCALE;
}

/* What is added to a block's values before they are cut off, in 65536ths of a step. With its lower
 * half a and its upper half b, value j gets (a + j * b) mod 2^16. When both are random, the errors
 * of any two values are unrelated. */
typedef uint32_t rumor_dither;

/* Blocks are numbered through the flat space. The mixing is MurmurHash3's. */
RUMOR_INLINE rumor_dither rumor_dither_of(rumor_rounding rounding, uint32_t block_number)
{
    uint32_t x = block_number * 0x9E3779B9U + (uint32_t)rounding.key;
    x = (x ^ (x >> 16)) * 0x85EBCA6BU + (uint32_t)(rounding.key >> 32);
    x = (x ^ (x >> 13)) * 0xC2B2AE35U;
    uint32_t random = 0U - rounding.random;
    return ((x ^ (x >> 16)) & random) | (RUMOR_CODE_PARTS / 2U & ~random);
}

RUMOR_INLINE int rumor_largest_code(int code_bits)
{
    return (1 << (code_bits - 1)) - 1;
}

/* As bits, which order as the magnitudes do, with infinities and NaNs last. */
RUMOR_INLINE uint32_t rumor_largest_magnitude(const rumor_block *block)
{
    lane_bits magnitudes = lane_as_bits(block->of[0]) & 0x7FFFFFFFU;
    EACH_LANE (i) {
        lane_bits next = lane_as_bits(block->of[i]) & 0x7FFFFFFFU;
        magnitudes = i > 0 ? lane_bits_max(magnitudes, next) : next;
    }
    return block_largest(magnitudes);
}

typedef struct {
    int32_t bits;  /* as bf16 */
    float parts;   /* of a code, for each unit of a value */
    int32_t clips; /* a value may lie beyond the largest code */
} rumor_scale;

/* The smallest scale whose codes reach this magnitude. It has no branch, and so vectorises. */
RUMOR_INLINE rumor_scale rumor_scale_for(uint32_t magnitude, int code_bits)
{
    /* Just under the reciprocal, so that a block which was decoded gets its scale again. */
    float factor = code_bits == 8 ? 0x1.020404p-7F : 0x1.24924p-3F;
    int32_t most = code_bits == 8 ? RUMOR_LARGEST_INT8_SCALE : RUMOR_LARGEST_INT4_SCALE;
    int32_t least = RUMOR_SMALLEST_SCALE;
    uint32_t raised = rumor_float_bits(scalar_times(rumor_bits_float(magnitude), factor)) + 0xFFFFU;
    int32_t wanted = (int32_t)(raised >> 16);
    int32_t bits = wanted < least ? least : wanted > most ? most : wanted;
    float parts = scalar_over(RUMOR_CODE_PARTS, rumor_bits_float((uint32_t)bits << 16));
    bool is_finite = (int32_t)magnitude < 0x7F800000;
    /* Values also clip where rounding up has not made good the factor's shortfall. */
    rumor_scale scale = {is_finite ? bits : (int32_t)RUMOR_OVERFLOWING_SCALE, is_finite ? parts : 0,
                         (wanted > most) | ((int32_t)(raised & 0xFFFFU) > 0xFFE0)};
    return scale;
}

RUMOR_INLINE rumor_block rumor_block_encode_codes(void *box, int code_bits, rumor_place at,
                                                  const rumor_block *block, rumor_scale scale,
                                                  rumor_dither dither)
{
    rumor_block parts;
    EACH_LANE (i) {
        parts.of[i] = block->of[i] * scale.parts;
    }
    if (__builtin_expect(scale.clips, false)) {
        float limit = (float)(rumor_largest_code(code_bits) * RUMOR_CODE_PARTS);
        EACH_LANE (i) {
            /* lane_min takes the limit in place of a NaN. */
            parts.of[i] = lane_max(lane_min(parts.of[i], lane_of(limit)), lane_of(-limit));
        }
    }
    lane_bits codes[BLOCK_LANES];
    EACH_LANE (i) {
        codes[i] = lane_to_whole(parts.of[i]) + lane_dither(dither, i);
    }
    if (at.count > 0) {
        uint16_t *words = (uint16_t *)box + rumor_coded_offset(code_bits, at.index);
        block_store_codes(words + 1, code_bits, codes);
        if (lane_in_block(0) == 0) {
            words[0] = (uint16_t)scale.bits;
        }
    }
    rumor_block sent;
    EACH_LANE (i) {
        sent.of[i] = lane_of_upper_half(codes[i]) * rumor_bf16_to_float((uint16_t)scale.bits);
    }
    return sent;
}

/* Random bits are added below the type's last place, and cut off. Values beyond the largest finite
 * one get none, and so saturate or stay non-finite. The block is whole. */
RUMOR_INLINE rumor_block rumor_block_encode_bf16_randomly(void *box, rumor_place at,
                                                          const rumor_block *block,
                                                          rumor_dither dither)
{
    lane_bits halves[BLOCK_LANES];
    rumor_block sent;
    EACH_LANE (i) {
        lane_bits bits = lane_as_bits(block->of[i]);
        lane_bits is_within = ((bits & 0x7FFFFFFFU) - 0x7F7F0000U) >> 31;
        halves[i] = bits + lane_dither(dither, i) * is_within;
        sent.of[i] = lane_of_bits(halves[i] & 0xFFFF0000U);
    }
    if (at.count > 0) {
        block_store_codes((uint16_t *)box + at.index, 16, halves);
    }
    return sent;
}

/* Likewise. A subnormal is first moved among the normal numbers, which lie as far apart. */
RUMOR_INLINE lane rumor_round_fp16_randomly(lane x, lane_bits dither)
{
    lane_bits bits = lane_as_bits(x);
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
    rumor_dither dither = rumor_dither_of(rounding, (uint32_t)(flat_block / RUMOR_BLOCK));
    if (format.code_bits > 0) {
        rumor_scale scale = rumor_scale_for(rumor_largest_magnitude(block), format.code_bits);
        return rumor_block_encode_codes(box, format.code_bits, at, block, scale, dither);
    }
    if (rounding.random && format.dtype == RUMOR_BF16) {
        return rumor_block_encode_bf16_randomly(box, at, block, dither);
    }
    rumor_block narrow;
    EACH_LANE (i) {
        narrow.of[i] = rumor_saturate(block->of[i], format.dtype);
        if (rounding.random && format.dtype == RUMOR_FP16) {
            narrow.of[i] = rumor_round_fp16_randomly(narrow.of[i], lane_dither(dither, i));
        }
    }
    rumor_block_store(box, format.dtype, at, &narrow, sends);
    EACH_LANE (i) {
        narrow.of[i] = lane_round(narrow.of[i], format.dtype);
    }
    return narrow;
}

#endif
