/* The loops over blocks, compiled once for each instruction set after its lanes are defined. */
#ifndef RUMOR_WORKER_BACKEND_CPU_CODEC_SWEEP_H
#define RUMOR_WORKER_BACKEND_CPU_CODEC_SWEEP_H

#include "worker/backend/cpu/codec_packing.h"
#include "worker/backend/cpu/optim_sums.h"
#include "worker/kernels/visit_blocks.h"

_Static_assert((int)BANKS == (int)RUMOR_BLOCK_BANKS, "blocks add to the same columns as lanes");

/* Does `call` with the wire as a constant, `known`. */
#define WITH_FORMAT(format, call)                                                                  \
    do {                                                                                           \
        if ((format).code_bits == 8) {                                                             \
            const rumor_format known = {RUMOR_FP32, 8};                                            \
            call;                                                                                  \
        } else if ((format).code_bits == 4) {                                                      \
            const rumor_format known = {RUMOR_FP32, 4};                                            \
            call;                                                                                  \
        } else {                                                                                   \
            const rumor_format known = {(format).dtype, 0};                                        \
            call;                                                                                  \
        }                                                                                          \
    } while (0)

RUMOR_INLINE rumor_place last_block(size_t count)
{
    return (rumor_place){count - count % RUMOR_BLOCK, (int)(count % RUMOR_BLOCK), false};
}

RUMOR_INLINE void recode_as(const rumor_recoding *recoding, rumor_format format, size_t count)
{
    rumor_recoding_form form = recoding->form;
    form.format = format;
    for (size_t i = 0; i < count; i += RUMOR_BLOCK) {
        rumor_visit_recoding(recoding, form, (rumor_place){i, RUMOR_BLOCK, true});
    }
}

RUMOR_INLINE void sum_tile(const rumor_recoding *recoding, rumor_format format, const packing *job,
                           float *tile)
{
    rumor_recoding_form form = recoding->form;
    form.format = format;
    for (size_t i = 0; i < job->count; i += RUMOR_BLOCK) {
        rumor_block sum =
            rumor_sum_terms(recoding, form, (rumor_place){job->box_begin + i, RUMOR_BLOCK, true});
        rumor_block_store(tile, RUMOR_FP32, (rumor_place){i, RUMOR_BLOCK, true}, &sum, false);
    }
}

/* A sum is packed from the stack, a tile at a time. */
RUMOR_INLINE void pack_terms(const rumor_recoding *recoding, size_t count)
{
    const rumor_recoding_form *form = &recoding->form;
    packing job = {.from = recoding->start,
                   .factor = 1,
                   .count = count,
                   .flat_begin = recoding->begin,
                   .box = recoding->to,
                   .rounding = form->rounding,
                   .sends = form->sends};
    if (form->has_start && form->box_count == 0) {
        pack(&job, form->format);
        return;
    }
    _Alignas(lane) float tile[TILE];
    job.from = tile;
    for (; job.box_begin < count; job.box_begin += TILE, job.flat_begin += TILE) {
        job.count = count - job.box_begin < TILE ? count - job.box_begin : TILE;
        WITH_FORMAT(form->format, sum_tile(recoding, known, &job, tile));
        pack(&job, form->format);
    }
}

TARGET static void recode(const rumor_recoding *recoding)
{
    rumor_recoding_form form = recoding->form;
    rumor_place last = last_block(recoding->count);
    if (form.encodes && !form.has_residual) {
        pack_terms(recoding, last.index);
    } else {
        WITH_FORMAT(form.format, recode_as(recoding, known, last.index));
    }
    if (last.count > 0) {
        /* Nothing else ends inside a block. */
        form.format.code_bits = 0;
        form.rounding.random = false;
        rumor_visit_recoding(recoding, form, last);
    }
}

/* Encodes `count` floats for the span's values from `first`. */
RUMOR_INLINE void pack_outbox(const rumor_pass *pass, const rumor_span *span, const float *from,
                              float factor, size_t first, size_t count)
{
    packing job = {.from = from,
                   .factor = factor,
                   .count = count,
                   .flat_begin = span->flat_begin + first,
                   .box = pass->outbox,
                   .box_begin = span->flat_begin + first - pass->range.begin,
                   .rounding = pass->blocks.rounding,
                   .sends = pass->blocks.sends};
    pack(&job, pass->blocks.format);
}

RUMOR_INLINE void visit_tiles(const rumor_pass *pass, rumor_block_work work, rumor_format format,
                              rumor_span span, rumor_lane_sums *banks)
{
    size_t end = last_block((size_t)span.count).index;
    bool encodes = rumor_fills_outbox(pass, work);
    _Alignas(lane) float tile[TILE];
    for (size_t first = 0; first < end; first += TILE) {
        size_t count = end - first < TILE ? end - first : TILE;
        for (size_t i = 0; i < count; i += RUMOR_BLOCK) {
            rumor_place at = {first + i, RUMOR_BLOCK, true};
            rumor_block values = rumor_work_on_block(pass, work, format, &span, at, banks);
            if (encodes) {
                at.index = i;
                rumor_block_store(tile, RUMOR_FP32, at, &values, false);
            }
        }
        if (encodes) {
            pack_outbox(pass, &span, tile, 1, first, count);
        }
    }
}

/* It reads enough to hide each scale's wait, and tiles would leave the memory idle in turns. */
RUMOR_INLINE void encode_change(const rumor_pass *pass, rumor_format format, rumor_span span)
{
    size_t end = last_block((size_t)span.count).index;
    for (size_t i = 0; i < end; i += RUMOR_BLOCK) {
        rumor_visit_block(pass, RUMOR_BLOCKS_ENCODE_CHANGE, format, &span,
                          (rumor_place){i, RUMOR_BLOCK, true}, NULL);
    }
}

/* Only fp32 tensors get loops of their own. */
RUMOR_INLINE void visit_whole_blocks(const rumor_pass *pass, const rumor_span *span,
                                     rumor_lane_sums *banks)
{
    rumor_block_work work = pass->blocks.work;
    rumor_format format = pass->blocks.format;
    bool is_fp32 = span->form.weight_type == RUMOR_FP32;
    rumor_span floats = *span;
    floats.form = rumor_plain_form(RUMOR_FP32);
    if (work == RUMOR_BLOCKS_ENCODE_GRADIENTS && span->gradient &&
        span->form.gradient_type == RUMOR_FP32) {
        pack_outbox(pass, span, span->gradient, span->scale, 0,
                    last_block((size_t)span->count).index);
    } else if (work == RUMOR_BLOCKS_ENCODE_CHANGE && is_fp32) {
        WITH_FORMAT(format, encode_change(pass, known, floats));
    } else if (work == RUMOR_BLOCKS_MIX && is_fp32 && format.code_bits == 8) {
        visit_tiles(pass, RUMOR_BLOCKS_MIX, (rumor_format){RUMOR_FP32, 8}, floats, banks);
    } else {
        WITH_FORMAT(format, visit_tiles(pass, work, known, *span, banks));
    }
}

TARGET static void sweep_blocks(const rumor_pass *pass, uint32_t chunk)
{
    rumor_lane_sums banks[BANKS] = {0};
    rumor_span span;
    rumor_span_open(pass, pass->kind, chunk, &span);
    visit_whole_blocks(pass, &span, banks);
    if (span.count % RUMOR_BLOCK > 0) {
        rumor_visit_block(pass, pass->blocks.work, pass->blocks.format, &span,
                          last_block((size_t)span.count), banks);
    }
    store_partials(pass, chunk, banks);
}

#endif
