/* What is done with one block: by the passes that work in blocks, and by a recoding. */
#ifndef RUMOR_WORKER_KERNELS_VISIT_BLOCKS_H
#define RUMOR_WORKER_KERNELS_VISIT_BLOCKS_H

#include "worker/kernels/blocks.h"
#include "worker/kernels/visit.h"

/* A lane adds to the sums of its place in half a block, whatever its width. */
enum { RUMOR_BLOCK_BANKS = (BLOCK_LANES + 1) / 2 };

RUMOR_INLINE rumor_block rumor_sum_terms(const rumor_recoding *recoding, rumor_recoding_form form,
                                         rumor_place at)
{
    rumor_block sum =
        form.has_start ? rumor_block_load(recoding->start, RUMOR_FP32, at) : rumor_zero_block();
    for (uint32_t box = 0; box < form.box_count; box++) {
        rumor_block term = rumor_block_decode(recoding->boxes[box], form.format, at);
        EACH_LANE (i) {
            sum.of[i] = sum.of[i] + recoding->weights[box] * term.of[i];
        }
    }
    return sum;
}

RUMOR_INLINE void rumor_visit_recoding(const rumor_recoding *recoding, rumor_recoding_form form,
                                       rumor_place at)
{
    rumor_block sum = rumor_sum_terms(recoding, form, at);
    if (!form.encodes) {
        rumor_block_store(recoding->to, RUMOR_FP32, at, &sum, form.sends);
        return;
    }
    if (form.has_residual) {
        EACH_LANE (i) {
            sum.of[i] =
                sum.of[i] + lane_load(recoding->residual, RUMOR_FP32, rumor_lane_place(at, i));
        }
    }
    rumor_block sent = rumor_block_encode(recoding->to, form.format, at, &sum, form.rounding,
                                          recoding->begin + at.index, form.sends);
    if (form.has_residual) {
        EACH_LANE (i) {
            lane left = sum.of[i] - sent.of[i];
            lane_store(recoding->residual, RUMOR_FP32, rumor_lane_place(at, i),
                       lane_if_finite(left, left, lane_of(0)));
        }
    }
}

/* A box has room for the whole of a tensor's last block. */
RUMOR_INLINE rumor_place rumor_box_block(const rumor_pass *pass, const rumor_span *span,
                                         rumor_place at)
{
    rumor_place box = rumor_box_place(pass, span, at);
    box.count = at.count > 0 ? RUMOR_BLOCK : 0;
    box.whole = at.count > 0;
    return box;
}

/* Whatever was computed for the padding, it travels as zeros. */
RUMOR_INLINE void rumor_fill_outbox(const rumor_pass *pass, rumor_format format,
                                    const rumor_span *span, rumor_place at, rumor_block *block)
{
    if (!at.whole) {
        EACH_LANE (i) {
            lane_bits counts = (lane_counting() - (uint32_t)rumor_lane_place(at, i).count) >> 31;
            block->of[i] = lane_of_bits(lane_as_bits(block->of[i]) * counts);
        }
    }
    rumor_block_encode(pass->outbox, format, rumor_box_block(pass, span, at), block,
                       pass->blocks.rounding, span->flat_begin + at.index, pass->blocks.sends);
}

RUMOR_INLINE rumor_block rumor_block_of_gradients(const rumor_span *span, rumor_place at)
{
    rumor_block gradients;
    EACH_LANE (i) {
        gradients.of[i] = rumor_load_gradient(span, rumor_lane_place(at, i)) * span->scale;
    }
    return gradients;
}

RUMOR_INLINE rumor_block rumor_block_of_change(const rumor_pass *pass, const rumor_span *span,
                                               rumor_place at)
{
    rumor_block change =
        rumor_block_load(pass->outer.anchor, RUMOR_FP32, rumor_flat_place(span, at));
    EACH_LANE (i) {
        change.of[i] = rumor_load_weight(pass, span, rumor_lane_place(at, i)) - change.of[i];
    }
    return change;
}

/* The first inbox holds the mean change, and the second, if there is one, this node's own. */
RUMOR_INLINE void rumor_apply_change(const rumor_pass *pass, rumor_format format,
                                     const rumor_span *span, rumor_place at)
{
    const rumor_outer_step *outer = &pass->outer;
    rumor_place box = rumor_box_place(pass, span, at);
    rumor_block mean = rumor_block_decode(pass->inboxes[0], format, box);
    rumor_block moves;
    EACH_LANE (i) {
        rumor_place flat = rumor_flat_place(span, rumor_lane_place(at, i));
        lane anchor = lane_load(outer->anchor, RUMOR_FP32, flat);
        lane move = outer->by_gap * mean.of[i];
        if (outer->keep != 0 || outer->by_momentum != 0) {
            lane momentum = lane_load(outer->momentum, RUMOR_FP32, flat);
            momentum = outer->keep * momentum - outer->gain * mean.of[i];
            move = move - outer->by_momentum * momentum;
            lane_store(outer->momentum, RUMOR_FP32, flat, momentum);
        }
        lane moved = anchor + move;
        lane_store(outer->anchor, RUMOR_FP32, flat, moved);
        moves.of[i] = moved - anchor;
    }
    if (pass->leaves_weights) {
        return;
    }
    if (pass->inbox_count > 1) {
        rumor_block own = rumor_block_decode(pass->inboxes[1], format, box);
        EACH_LANE (i) {
            moves.of[i] = moves.of[i] - own.of[i];
        }
    }
    EACH_LANE (i) {
        rumor_place here = rumor_lane_place(at, i);
        rumor_store_weight(span, here, rumor_load_weight(pass, span, here) + moves.of[i]);
    }
}

/* What rumor_mix_lane adds to the weights. */
RUMOR_INLINE rumor_block rumor_mix_change(const rumor_pass *pass, rumor_format format,
                                          rumor_place box, const rumor_block *weights,
                                          rumor_lane_sums *banks)
{
    rumor_block own = rumor_block_decode(pass->outbox, format, box);
    rumor_block change;
    EACH_LANE (i) {
        lane *sum = &banks[i % RUMOR_BLOCK_BANKS].of[RUMOR_SUM_WEIGHTS];
        change.of[i] = (pass->keep - 1) * (weights->of[i] - own.of[i]);
        *sum = *sum + own.of[i] * own.of[i];
    }
    for (uint32_t peer = 0; peer < pass->inbox_count; peer++) {
        if (rumor_block_overflowed(pass->inboxes[peer], format, box)) {
            continue;
        }
        rumor_block theirs = rumor_block_decode(pass->inboxes[peer], format, box);
        EACH_LANE (i) {
            lane *sum = &banks[i % RUMOR_BLOCK_BANKS].of[RUMOR_SUM_SQUARES];
            lane gap = theirs.of[i] - own.of[i];
            gap = format.code_bits > 0 ? gap : lane_if_finite(theirs.of[i], gap, lane_of(0));
            change.of[i] = change.of[i] + pass->shares[peer] * gap;
            *sum = *sum + gap * gap;
        }
    }
    return change;
}

/* The writing pass after its update. Returns what a snapshot would hold. */
RUMOR_INLINE rumor_block rumor_mix_block(const rumor_pass *pass, rumor_format format,
                                         const rumor_span *span, rumor_place at,
                                         rumor_lane_sums *banks)
{
    const rumor_block_pass *does = &pass->blocks;
    rumor_place flat = rumor_flat_place(span, at);
    rumor_block weights;
    EACH_LANE (i) {
        weights.of[i] = rumor_load_weight(pass, span, rumor_lane_place(at, i));
    }
    if (does->mixes) {
        rumor_block change =
            rumor_mix_change(pass, format, rumor_box_place(pass, span, at), &weights, banks);
        EACH_LANE (i) {
            weights.of[i] = weights.of[i] + change.of[i];
        }
        if (does->moves_anchor) {
            rumor_block anchor = rumor_block_load(pass->outer.anchor, RUMOR_FP32, flat);
            EACH_LANE (i) {
                anchor.of[i] = anchor.of[i] + change.of[i];
            }
            rumor_block_store(pass->outer.anchor, RUMOR_FP32, flat, &anchor, false);
        }
    }
    if (does->steps_outer) {
        EACH_LANE (i) {
            weights.of[i] = rumor_step_outer(pass, rumor_lane_place(flat, i), weights.of[i]);
        }
    }
    EACH_LANE (i) {
        if (does->mixes || does->steps_outer) {
            rumor_store_weight(span, rumor_lane_place(at, i), weights.of[i]);
        }
        weights.of[i] = rumor_probe_weight(span, weights.of[i], &banks[i % RUMOR_BLOCK_BANKS]);
    }
    return weights;
}

RUMOR_INLINE bool rumor_fills_outbox(const rumor_pass *pass, rumor_block_work work)
{
    return work == RUMOR_BLOCKS_MIX ? pass->blocks.snapshots : work != RUMOR_BLOCKS_APPLY_CHANGE;
}

/* All of a block's work but the encoding. Returns the values for that. */
RUMOR_INLINE rumor_block rumor_work_on_block(const rumor_pass *pass, rumor_block_work work,
                                             rumor_format format, const rumor_span *span,
                                             rumor_place at, rumor_lane_sums *banks)
{
    switch (work) {
    case RUMOR_BLOCKS_MIX:
        return rumor_mix_block(pass, format, span, at, banks);
    case RUMOR_BLOCKS_ENCODE_GRADIENTS:
        return rumor_block_of_gradients(span, at);
    case RUMOR_BLOCKS_ENCODE_CHANGE:
        return rumor_block_of_change(pass, span, at);
    default:
        rumor_apply_change(pass, format, span, at);
        return rumor_zero_block();
    }
}

RUMOR_INLINE void rumor_visit_block(const rumor_pass *pass, rumor_block_work work,
                                    rumor_format format, const rumor_span *span, rumor_place at,
                                    rumor_lane_sums *banks)
{
    rumor_block values = rumor_work_on_block(pass, work, format, span, at, banks);
    if (rumor_fills_outbox(pass, work)) {
        rumor_fill_outbox(pass, format, span, at, &values);
    }
}

#endif
