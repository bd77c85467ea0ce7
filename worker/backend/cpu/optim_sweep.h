/* The loops of a pass, compiled once for each instruction set after its lanes are defined. */
#ifndef RUMOR_WORKER_BACKEND_CPU_OPTIM_SWEEP_H
#define RUMOR_WORKER_BACKEND_CPU_OPTIM_SWEEP_H

#include "worker/backend/cpu/optim_sums.h"

RUMOR_INLINE void visit_whole_lanes(const rumor_pass *pass, rumor_pass_kind kind,
                                    const rumor_span *span, rumor_lane_sums *banks)
{
    for (size_t i = 0; i < (size_t)span->count / LANES; i++) {
        rumor_visit(pass, kind, span, (rumor_place){i * LANES, LANES, true}, &banks[i % BANKS]);
    }
}

/* The same for a pass that only reads and adds to one `sum`, and so waits on nothing but that. It
 * stays in registers. */
RUMOR_INLINE void read_whole_lanes(const rumor_pass *pass, rumor_pass_kind kind, int sum,
                                   const rumor_span *span, rumor_lane_sums *banks)
{
    if (span->count != RUMOR_CHUNK) {
        visit_whole_lanes(pass, kind, span, banks);
        return;
    }
    lane held[BANKS] = {0};
    for (size_t i = 0; i < RUMOR_CHUNK / LANES; i += BANKS) {
#pragma GCC unroll 16
        for (size_t bank = 0; bank < BANKS; bank++) {
            rumor_place at = {(i + bank) * LANES, LANES, true};
            rumor_lane_sums sums;
            sums.of[RUMOR_SUM_SQUARES] = sums.of[RUMOR_SUM_WEIGHTS] = lane_of(0);
            sums.of[RUMOR_SUM_PROBE] = lane_of(0);
            rumor_visit(pass, kind, span, at, &sums);
            held[bank] = held[bank] + sums.of[sum];
        }
    }
#pragma GCC unroll 16
    for (size_t bank = 0; bank < BANKS; bank++) {
        banks[bank].of[sum] = held[bank];
    }
}

/* Adam with one peer's mix and the next snapshot. Its divisions take so long that the loop must be
 * short for the processor to overlap them. In a copy of the pass, which no store can change, the
 * compiler folds what is constant and keeps the rest in registers. */
RUMOR_INLINE void visit_gossip_step(const rumor_pass *pass, rumor_dtype wire,
                                    const rumor_span *span, rumor_lane_sums *banks)
{
    rumor_pass known = *pass;
    known.mixes = known.snapshots = true;
    known.inbox_count = 1;
    known.wire = wire;
    visit_whole_lanes(&known, RUMOR_PASS_WRITE, span, banks);
}

/* Where gradients are shared, every step reads the weights once more, to see that they are sound.
 */
RUMOR_INLINE bool only_reads_floats(const rumor_pass *pass, const rumor_form *form)
{
    return pass->kind == RUMOR_PASS_WRITE && !form->updates && !pass->mixes && !pass->snapshots &&
           form->weight_type == RUMOR_FP32 && !form->has_master;
}

RUMOR_INLINE void visit_probe(const rumor_pass *pass, const rumor_span *span,
                              rumor_lane_sums *banks)
{
    rumor_pass known = *pass;
    known.mixes = known.snapshots = false;
    known.inbox_count = 0;
    rumor_span floats = *span;
    floats.form = rumor_plain_form(RUMOR_FP32);
    floats.form.updates = false;
    read_whole_lanes(&known, RUMOR_PASS_WRITE, RUMOR_SUM_PROBE, &floats, banks);
}

/* And their sums are checked, and then applied with nothing to mix. */
RUMOR_INLINE void visit_float_norm(const rumor_pass *pass, const rumor_span *span,
                                   rumor_lane_sums *banks)
{
    rumor_span floats = *span;
    floats.form.gradient_type = RUMOR_FP32;
    read_whole_lanes(pass, RUMOR_PASS_NORM, RUMOR_SUM_SQUARES, &floats, banks);
}

RUMOR_INLINE void visit_lone_step(const rumor_pass *pass, const rumor_span *span,
                                  rumor_lane_sums *banks)
{
    rumor_pass known = *pass;
    known.mixes = known.snapshots = false;
    known.inbox_count = 0;
    visit_whole_lanes(&known, RUMOR_PASS_WRITE, span, banks);
}

/* Only the passes of every step get a loop of their own. */
RUMOR_INLINE void visit_span(const rumor_pass *pass, const rumor_span *span, rumor_lane_sums *banks)
{
    if (pass->kind == RUMOR_PASS_WRITE && rumor_form_is_plain(&span->form, RUMOR_FP32)) {
        rumor_span plain = *span;
        plain.form = rumor_plain_form(RUMOR_FP32);
        bool gossips = pass->mixes && pass->snapshots && pass->inbox_count == 1;
        if (gossips && pass->wire == RUMOR_FP32) {
            visit_gossip_step(pass, RUMOR_FP32, &plain, banks);
        } else if (gossips && pass->wire == RUMOR_BF16) {
            visit_gossip_step(pass, RUMOR_BF16, &plain, banks);
        } else if (!pass->mixes && !pass->snapshots) {
            visit_lone_step(pass, &plain, banks);
        } else {
            visit_whole_lanes(pass, RUMOR_PASS_WRITE, &plain, banks);
        }
    } else if (only_reads_floats(pass, &span->form)) {
        visit_probe(pass, span, banks);
    } else if (pass->kind == RUMOR_PASS_NORM && span->gradient &&
               span->form.gradient_type == RUMOR_FP32) {
        visit_float_norm(pass, span, banks);
    } else if (pass->kind == RUMOR_PASS_NORM) {
        visit_whole_lanes(pass, RUMOR_PASS_NORM, span, banks);
    } else {
        visit_whole_lanes(pass, pass->kind, span, banks);
    }
    size_t done = (size_t)span->count / LANES;
    rumor_place rest = {done * LANES, span->count % LANES, false};
    if (rest.count > 0) {
        rumor_visit(pass, pass->kind, span, rest, &banks[done % BANKS]);
    }
}

RUMOR_INLINE void sweep_chunks(const rumor_pass *pass, uint32_t first, uint32_t end)
{
    for (uint32_t chunk = first; chunk < end; chunk++) {
        rumor_lane_sums banks[BANKS] = {0};
        rumor_span span;
        if (rumor_span_open(pass, pass->kind, chunk, &span)) {
            visit_span(pass, &span, banks);
        }
        store_partials(pass, chunk, banks);
    }
}

#endif
