/* Encoding floats that lie in memory, as every step does with its gradients.
 *
 * That has too little to do for each byte to wait for one block's scale after another. So it goes a
 * tile of blocks at a time, and finds all their scales at once. */
#ifndef RUMOR_WORKER_BACKEND_CPU_CODEC_PACKING_H
#define RUMOR_WORKER_BACKEND_CPU_CODEC_PACKING_H

#include "worker/kernels/blocks.h"

enum { TILE_BLOCKS = 16, TILE = TILE_BLOCKS * RUMOR_BLOCK, LINE_FLOATS = 16 };

/* box <- factor * from */
typedef struct {
    const float *from;
    float factor;
    size_t count; /* of values, in whole blocks */
    size_t flat_begin;
    void *box;
    size_t box_begin;
    rumor_rounding rounding;
    bool sends;
} packing;

RUMOR_INLINE rumor_block load_floats(const float *from, size_t index)
{
    rumor_block block;
    EACH_LANE (i) {
        block.of[i] = lane_load_whole(from, RUMOR_FP32, index + (size_t)lane_in_block(i));
    }
    return block;
}

/* It also fetches the floats that lie two tiles ahead. */
RUMOR_INLINE rumor_block load_products(const packing *job, size_t index)
{
    for (size_t line = 0; line < RUMOR_BLOCK; line += LINE_FLOATS) {
        uintptr_t ahead = (uintptr_t)job->from + (index + line + (size_t)2 * TILE) * sizeof(float);
        __builtin_prefetch((const void *)ahead);
    }
    rumor_block block = load_floats(job->from, index);
    EACH_LANE (i) {
        block.of[i] = block.of[i] * job->factor;
    }
    return block;
}

RUMOR_INLINE void pack_tile(const packing *job, int code_bits, size_t first, size_t blocks)
{
    uint32_t largest[TILE_BLOCKS] = {0};
    for (size_t i = 0; i < blocks; i++) {
        rumor_block block = load_floats(job->from, first + i * RUMOR_BLOCK);
        largest[i] = rumor_largest_magnitude(&block);
    }
    int32_t bits[TILE_BLOCKS];
    float parts[TILE_BLOCKS];
    rumor_dither dithers[TILE_BLOCKS];
    int32_t clips = 0;
    uint32_t number = (uint32_t)((job->flat_begin + first) / RUMOR_BLOCK);
#pragma omp simd reduction(| : clips)
    for (uint32_t i = 0; i < TILE_BLOCKS; i++) {
        uint32_t product = rumor_float_bits(rumor_bits_float(largest[i]) * job->factor);
        rumor_scale scale = rumor_scale_for(product & 0x7FFFFFFFU, code_bits);
        bits[i] = scale.bits;
        parts[i] = scale.parts;
        clips |= scale.clips;
        dithers[i] = rumor_dither_of(job->rounding, number + i);
    }
    uint16_t *box = (uint16_t *)job->box + rumor_coded_offset(code_bits, job->box_begin + first);
    for (size_t i = 0; i < blocks; i++) {
        rumor_block block = load_products(job, first + i * RUMOR_BLOCK);
        rumor_block_encode_codes(box, code_bits, (rumor_place){0, RUMOR_BLOCK, true}, &block,
                                 (rumor_scale){bits[i], parts[i], clips}, dithers[i]);
        box += rumor_coded_offset(code_bits, RUMOR_BLOCK);
    }
}

/* A copy of the job, which no store can change, stays in registers. */
RUMOR_INLINE void pack_tiles(packing job, int code_bits)
{
    for (size_t first = 0; first < job.count; first += TILE) {
        size_t left = job.count - first;
        pack_tile(&job, code_bits, first, (left < TILE ? left : TILE) / RUMOR_BLOCK);
    }
}

RUMOR_INLINE void pack_codes(packing job, int code_bits)
{
    if (job.factor == 1) {
        job.factor = 1; /* as a constant, which saves the products */
        pack_tiles(job, code_bits);
    } else {
        pack_tiles(job, code_bits);
    }
}

RUMOR_INLINE void pack_floats(packing job, rumor_dtype type)
{
    for (size_t index = 0; index < job.count; index += RUMOR_BLOCK) {
        rumor_block block = load_products(&job, index);
        rumor_block_encode(job.box, (rumor_format){type, 0},
                           (rumor_place){job.box_begin + index, RUMOR_BLOCK, true}, &block,
                           job.rounding, job.flat_begin + index, job.sends);
    }
}

__attribute__((noinline)) TARGET static void pack(const packing *job, rumor_format format)
{
    if (format.code_bits == 8) {
        pack_codes(*job, 8);
    } else if (format.code_bits == 4) {
        pack_codes(*job, 4);
    } else if (format.dtype == RUMOR_BF16) {
        pack_floats(*job, RUMOR_BF16);
    } else if (format.dtype == RUMOR_FP16) {
        pack_floats(*job, RUMOR_FP16);
    } else {
        pack_floats(*job, RUMOR_FP32);
    }
}

#endif
