/* The loops over blocks, compiled once for each instruction set after its lanes are defined. */
#ifndef RUMOR_WORKER_BACKEND_CPU_CODEC_SWEEP_H
#define RUMOR_WORKER_BACKEND_CPU_CODEC_SWEEP_H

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

RUMOR_INLINE void recode_as(const rumor_recoding *recoding, rumor_format format)
{
    rumor_recoding_form form = recoding->form;
    form.format = format;
    size_t end = last_block(recoding->count).index;
    for (size_t i = 0; i < end; i += RUMOR_BLOCK) {
        rumor_visit_recoding(recoding, form, (rumor_place){i, RUMOR_BLOCK, true});
    }
}

TARGET static void recode(const rumor_recoding *recoding)
{
    WITH_FORMAT(recoding->form.format, recode_as(recoding, known));
    if (recoding->count % RUMOR_BLOCK > 0) {
        rumor_recoding_form floats = recoding->form;
        floats.format.code_bits = 0;
        rumor_visit_recoding(recoding, floats, last_block(recoding->count));
    }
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
    WITH_FORMAT(pass->blocks.format, visit_whole_blocks(pass, known, &span, banks));
    if (span.count % RUMOR_BLOCK > 0) {
        rumor_visit_block(pass, pass->blocks.work, pass->blocks.format, &span,
                          last_block((size_t)span.count), banks);
    }
    store_partials(pass, chunk, banks);
}

#endif
