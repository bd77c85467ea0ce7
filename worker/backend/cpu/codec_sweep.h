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

RUMOR_INLINE void pack_gradients(const rumor_pass *pass, const rumor_span *span, size_t count)
{
    packing job = {.from = span->gradient,
                   .factor = span->scale,
                   .count = count,
                   .flat_begin = span->flat_begin,
                   .box = pass->outbox,
                   .box_begin = span->flat_begin - pass->range.begin,
                   .rounding = pass->blocks.rounding,
                   .sends = pass->blocks.sends};
    pack(&job, pass->blocks.format);
}

RUMOR_INLINE void visit_whole_blocks(const rumor_pass *pass, rumor_format format,
                                     const rumor_span *span, rumor_lane_sums *banks)
{
    size_t end = last_block((size_t)span->count).index;
    for (size_t i = 0; i < end; i += RUMOR_BLOCK) {
        rumor_visit_block(pass, pass->blocks.work, format, span,
                          (rumor_place){i, RUMOR_BLOCK, true}, banks);
    }
}

TARGET static void sweep_blocks(const rumor_pass *pass, uint32_t chunk)
{
    rumor_lane_sums banks[BANKS] = {0};
    rumor_span span;
    rumor_span_open(pass, pass->kind, chunk, &span);
    if (pass->blocks.work == RUMOR_BLOCKS_ENCODE_GRADIENTS && span.gradient &&
        span.form.gradient_type == RUMOR_FP32) {
        pack_gradients(pass, &span, last_block((size_t)span.count).index);
    } else {
        WITH_FORMAT(pass->blocks.format, visit_whole_blocks(pass, known, &span, banks));
    }
    if (span.count % RUMOR_BLOCK > 0) {
        rumor_visit_block(pass, pass->blocks.work, pass->blocks.format, &span,
                          last_block((size_t)span.count), banks);
    }
    store_partials(pass, chunk, banks);
}

#endif
