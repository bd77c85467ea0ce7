/* What each pass does with one lane of a chunk, for the C and the CUDA compiler alike.
 *
 * Beyond what rules.h asks for, the includer defines:
 *     lane_load(array, type, place), lane_store(array, type, place, x), lane_round(x, type)
 *     lane_send(array, type, place, x): a store to memory that the pass does not read */
#ifndef RUMOR_WORKER_KERNELS_VISIT_H
#define RUMOR_WORKER_KERNELS_VISIT_H

#include "worker/kernels/factors.h"
#include "worker/kernels/place.h"
#include "worker/kernels/rules.h"

/* What a lane's work branches on. A backend makes it constant for the commonest case. */
typedef struct {
    rumor_variant variant;
    rumor_dtype weight_type;
    rumor_dtype gradient_type;
    rumor_dtype moment_types[RUMOR_MOMENT_COUNT];
    bool has_moment[RUMOR_MOMENT_COUNT];
    bool has_master;
    bool updates;
} rumor_form;

/* One chunk. Its pointers are to its first element. */
typedef struct {
    rumor_form form;
    rumor_factors factors;
    void *weight;
    float *master;
    const void *gradient; /* or NULL */
    void *bound_gradient;
    size_t flat_begin;
    int count;
    float scale; /* for the gradients, in passes that have no factors */
} rumor_span;

typedef struct {
    lane of[RUMOR_SUM_COUNT];
} rumor_lane_sums;

RUMOR_INLINE void *rumor_advance(void *array, rumor_dtype type, size_t count)
{
    return array ? (char *)array + count * rumor_element_bytes(type) : NULL;
}

/* Adam with fp32 moments and without AMSGrad, on weights and gradients of one type. */
RUMOR_INLINE rumor_form rumor_plain_form(rumor_dtype type)
{
    rumor_form form = {{RUMOR_RULE_ADAM, false, false},
                       type,
                       type,
                       {RUMOR_FP32, RUMOR_FP32, RUMOR_FP32},
                       {true, true, false},
                       type != RUMOR_FP32,
                       true};
    return form;
}

RUMOR_INLINE bool rumor_form_is_plain(const rumor_form *form, rumor_dtype type)
{
    return form->updates && form->variant.rule == RUMOR_RULE_ADAM && !form->variant.has_extra &&
           form->weight_type == type && form->gradient_type == type &&
           form->has_moment[RUMOR_FIRST] && form->moment_types[RUMOR_FIRST] == RUMOR_FP32 &&
           form->has_moment[RUMOR_SECOND] && form->moment_types[RUMOR_SECOND] == RUMOR_FP32;
}

RUMOR_INLINE rumor_form rumor_form_of(const rumor_pass *pass, const rumor_part *part)
{
    const rumor_tables *tables = &pass->tables;
    rumor_form form;
    form.variant.rule = tables->rule;
    form.variant.nesterov = tables->nesterov;
    form.variant.has_extra = tables->moments[RUMOR_EXTRA] != NULL;
    form.weight_type = part->dtype;
    form.gradient_type = pass->gradients ? RUMOR_FP32 : part->dtype;
    for (int i = 0; i < RUMOR_MOMENT_COUNT; i++) {
        form.moment_types[i] = tables->moment_types[i];
        form.has_moment[i] = tables->moments[i] != NULL;
    }
    form.has_master = part->master != NULL;
    form.updates = false;
    return form;
}

/* False when the pass has nothing to do in this chunk. */
RUMOR_INLINE bool rumor_span_open(const rumor_pass *pass, rumor_pass_kind kind, uint32_t chunk,
                                  rumor_span *span)
{
    const rumor_tables *tables = &pass->tables;
    uint32_t index = tables->chunk_parts[chunk];
    const rumor_part *part = &tables->parts[index];
    const rumor_binding *binding = &tables->bindings[index];
    size_t offset = (size_t)(chunk - part->first_chunk) * RUMOR_CHUNK;
    size_t left = part->count - offset;
    span->form = rumor_form_of(pass, part);
    span->factors = tables->factors[index];
    span->form.updates = pass->updates && span->factors.updates;
    span->count = left < RUMOR_CHUNK ? (int)left : (int)RUMOR_CHUNK;
    span->flat_begin = part->flat_begin + offset;
    span->weight = rumor_advance(binding->weight, part->dtype, offset);
    span->master = (float *)rumor_advance(part->master, RUMOR_FP32, offset);
    span->bound_gradient = rumor_advance(binding->gradient, part->dtype, offset);
    span->gradient = span->bound_gradient;
    if (pass->gradients) {
        span->gradient = pass->gradients + (span->flat_begin - pass->from_begin);
    }
    span->scale = pass->scale;
    switch (kind) {
    case RUMOR_PASS_WRITE:
        return span->form.updates || pass->mixes || pass->snapshots || pass->probes;
    case RUMOR_PASS_TRUST:
        return span->form.updates;
    case RUMOR_PASS_NORM:
        span->scale = (float)rumor_unscale(pass, binding);
        return binding->share != 0 && (pass->counts_replicated || !part->replicated);
    case RUMOR_PASS_GATHER:
        span->scale = (float)rumor_caller_unscale(pass);
        return true;
    case RUMOR_PASS_SCATTER:
        span->scale = (float)(binding->share * (pass->grad_scale ? *pass->grad_scale : 1));
        return span->bound_gradient != NULL;
    case RUMOR_PASS_MASTERS:
        return span->form.has_master;
    default:
        return true;
    }
}

RUMOR_INLINE rumor_place rumor_flat_place(const rumor_span *span, rumor_place at)
{
    at.index += span->flat_begin;
    return at;
}

RUMOR_INLINE rumor_place rumor_box_place(const rumor_pass *pass, const rumor_span *span,
                                         rumor_place at)
{
    at.index += span->flat_begin - pass->range.begin;
    return at;
}

RUMOR_INLINE lane rumor_load_from(const rumor_pass *pass, rumor_place flat)
{
    flat.index -= pass->from_begin;
    return lane_load(pass->from, RUMOR_FP32, flat);
}

RUMOR_INLINE void rumor_store_to(const rumor_pass *pass, rumor_place flat, lane x)
{
    flat.index -= pass->to_begin;
    lane_store(pass->to, RUMOR_FP32, flat, x);
}

RUMOR_INLINE lane rumor_load_weight(const rumor_pass *pass, const rumor_span *span, rumor_place at)
{
    rumor_dtype type = span->form.weight_type;
    if (!span->form.has_master) {
        return lane_load(span->weight, type, at);
    }
    lane master = lane_load(span->master, RUMOR_FP32, at);
    if (!pass->follows_edits) {
        return master;
    }
    lane weight = lane_load(span->weight, type, at);
    return lane_if_equal(lane_round(master, type), weight, master, weight);
}

RUMOR_INLINE void rumor_store_weight(const rumor_span *span, rumor_place at, lane weight)
{
    if (span->form.has_master) {
        lane_store(span->master, RUMOR_FP32, at, weight);
    }
    lane_store(span->weight, span->form.weight_type, at, weight);
}

RUMOR_INLINE lane rumor_load_gradient(const rumor_span *span, rumor_place at)
{
    return span->gradient ? lane_load(span->gradient, span->form.gradient_type, at) : lane_of(0);
}

RUMOR_INLINE lane rumor_load_moment(const rumor_pass *pass, const rumor_form *form, int which,
                                    rumor_place flat)
{
    return form->has_moment[which]
               ? lane_load(pass->tables.moments[which], form->moment_types[which], flat)
               : lane_of(0);
}

RUMOR_INLINE void rumor_store_moment(const rumor_pass *pass, const rumor_form *form, int which,
                                     rumor_place flat, lane moment)
{
    if (form->has_moment[which]) {
        rumor_dtype type = form->moment_types[which];
        lane_store(pass->tables.moments[which], type, flat, rumor_saturate(moment, type));
    }
}

typedef struct {
    lane gradient;
    rumor_moments moments;
} rumor_update_inputs;

RUMOR_INLINE rumor_update_inputs rumor_load_inputs(const rumor_pass *pass, const rumor_span *span,
                                                   rumor_place at)
{
    rumor_update_inputs in = {lane_of(0), {lane_of(0), lane_of(0), lane_of(0)}};
    if (span->form.updates) {
        rumor_place flat = rumor_flat_place(span, at);
        in.moments.first = rumor_load_moment(pass, &span->form, RUMOR_FIRST, flat);
        in.moments.second = rumor_load_moment(pass, &span->form, RUMOR_SECOND, flat);
        in.moments.extra = rumor_load_moment(pass, &span->form, RUMOR_EXTRA, flat);
        in.gradient = lane_load(span->gradient, span->form.gradient_type, at);
    }
    return in;
}

RUMOR_INLINE lane rumor_mix_lane(const rumor_pass *pass, rumor_place box, lane weight,
                                 lane snapshot, lane first_inbox, rumor_lane_sums *sums)
{
    lane change = (pass->keep - 1) * (weight - snapshot);
    for (uint32_t i = 0; i < pass->inbox_count; i++) {
        lane theirs = i == 0 ? first_inbox : lane_load(pass->inboxes[i], pass->wire, box);
        lane gap = lane_if_finite(theirs, theirs - snapshot, lane_of(0));
        change = change + pass->shares[i] * gap;
        sums->of[RUMOR_SUM_SQUARES] = sums->of[RUMOR_SUM_SQUARES] + gap * gap;
    }
    sums->of[RUMOR_SUM_WEIGHTS] = sums->of[RUMOR_SUM_WEIGHTS] + snapshot * snapshot;
    return weight + change;
}

RUMOR_INLINE void rumor_store_snapshot(const rumor_pass *pass, rumor_place box, lane weight)
{
    lane snapshot = rumor_saturate(weight, pass->wire);
    if (pass->mixes && !pass->snapshot_is_current) {
        lane_store(pass->outbox, pass->wire, box, snapshot);
    } else {
        lane_send(pass->outbox, pass->wire, box, snapshot);
    }
}

/* Returns the weight as the next pass will load it. */
RUMOR_INLINE lane rumor_probe_weight(const rumor_span *span, lane weight, rumor_lane_sums *sums)
{
    lane visible = lane_round(weight, span->form.weight_type);
    /* Times 0, an infinite weight gives NaN, where a large one only overflows. */
    lane square = visible * visible;
    sums->of[RUMOR_SUM_PROBE] = sums->of[RUMOR_SUM_PROBE] + (square * square + visible * 0.0F);
    return span->form.has_master ? weight : visible;
}

/* Loads come before any arithmetic, so that a GPU has them all in flight at once. */
RUMOR_INLINE void rumor_visit_write(const rumor_pass *pass, const rumor_span *span, rumor_place at,
                                    rumor_lane_sums *sums)
{
    const rumor_form *form = &span->form;
    rumor_place flat = rumor_flat_place(span, at);
    rumor_place box = rumor_box_place(pass, span, at);
    rumor_update_inputs in = rumor_load_inputs(pass, span, at);
    lane weight = rumor_load_weight(pass, span, at);
    lane inbox = lane_of(0);
    lane snapshot = lane_of(0);
    if (pass->mixes && pass->inbox_count > 0) {
        inbox = lane_load(pass->inboxes[0], pass->wire, box);
    }
    if (pass->mixes) {
        snapshot = pass->snapshot_is_current
                       ? lane_round(rumor_saturate(weight, pass->wire), pass->wire)
                       : lane_load(pass->outbox, pass->wire, box);
    }

    if (form->updates) {
        lane direction =
            rumor_direction(form->variant, &span->factors, &in.moments, weight, in.gradient);
        weight = weight - span->factors.rate * direction;
        rumor_store_moment(pass, form, RUMOR_FIRST, flat, in.moments.first);
        rumor_store_moment(pass, form, RUMOR_SECOND, flat, in.moments.second);
        rumor_store_moment(pass, form, RUMOR_EXTRA, flat, in.moments.extra);
    }
    if (pass->mixes) {
        weight = rumor_mix_lane(pass, box, weight, snapshot, inbox, sums);
    }
    if (form->updates || pass->mixes) {
        rumor_store_weight(span, at, weight);
    }
    weight = rumor_probe_weight(span, weight, sums);
    if (pass->snapshots) {
        rumor_store_snapshot(pass, box, weight);
    }
}

RUMOR_INLINE void rumor_visit_trust(const rumor_pass *pass, const rumor_span *span, rumor_place at,
                                    rumor_lane_sums *sums)
{
    rumor_update_inputs in = rumor_load_inputs(pass, span, at);
    lane weight = rumor_load_weight(pass, span, at);
    lane direction =
        rumor_direction(span->form.variant, &span->factors, &in.moments, weight, in.gradient);
    sums->of[RUMOR_SUM_SQUARES] = sums->of[RUMOR_SUM_SQUARES] + direction * direction;
    sums->of[RUMOR_SUM_WEIGHTS] = sums->of[RUMOR_SUM_WEIGHTS] + weight * weight;
}

/* Returns the new anchor. */
RUMOR_INLINE lane rumor_step_outer(const rumor_pass *pass, rumor_place flat, lane mean)
{
    const rumor_outer_step *outer = &pass->outer;
    lane anchor = lane_load(outer->anchor, RUMOR_FP32, flat);
    lane momentum = lane_load(outer->momentum, RUMOR_FP32, flat);
    lane gap = anchor - mean;
    momentum = outer->keep * momentum + outer->gain * gap;
    anchor = mean + (1 - outer->by_gap) * gap - outer->by_momentum * momentum;
    lane_store(outer->momentum, RUMOR_FP32, flat, momentum);
    lane_store(outer->anchor, RUMOR_FP32, flat, anchor);
    return anchor;
}

RUMOR_INLINE void rumor_visit_outer(const rumor_pass *pass, const rumor_span *span, rumor_place at)
{
    rumor_place flat = rumor_flat_place(span, at);
    lane anchor = rumor_step_outer(pass, flat, rumor_load_from(pass, flat) * pass->scale);
    if (!pass->leaves_weights) {
        rumor_store_weight(span, at, anchor);
    }
}

/* The passes that move gradients. The first micro-batch overwrites, so an infinity never stays. */
RUMOR_INLINE void rumor_visit_gradient(const rumor_pass *pass, rumor_pass_kind kind,
                                       const rumor_span *span, rumor_place at,
                                       rumor_lane_sums *sums)
{
    rumor_place flat = rumor_flat_place(span, at);
    lane gradient = rumor_load_gradient(span, at) * span->scale;
    if (kind == RUMOR_PASS_NORM) {
        sums->of[RUMOR_SUM_SQUARES] = sums->of[RUMOR_SUM_SQUARES] + gradient * gradient;
    } else if (kind == RUMOR_PASS_SCATTER) {
        lane_store(span->bound_gradient, span->form.weight_type, at, gradient);
    } else if (pass->keep == 0) {
        rumor_store_to(pass, flat, gradient);
    } else {
        lane before = lane_load(pass->to, RUMOR_FP32, flat);
        rumor_store_to(pass, flat, pass->keep * before + gradient);
    }
}

RUMOR_INLINE void rumor_visit(const rumor_pass *pass, rumor_pass_kind kind, const rumor_span *span,
                              rumor_place at, rumor_lane_sums *sums)
{
    rumor_place flat = rumor_flat_place(span, at);
    switch (kind) {
    case RUMOR_PASS_WRITE:
        rumor_visit_write(pass, span, at, sums);
        break;
    case RUMOR_PASS_TRUST:
        rumor_visit_trust(pass, span, at, sums);
        break;
    case RUMOR_PASS_NORM:
    case RUMOR_PASS_ACCUMULATE:
    case RUMOR_PASS_GATHER:
    case RUMOR_PASS_SCATTER:
        rumor_visit_gradient(pass, kind, span, at, sums);
        break;
    case RUMOR_PASS_EXPORT:
        rumor_store_to(pass, flat, rumor_load_weight(pass, span, at) * pass->scale);
        break;
    case RUMOR_PASS_IMPORT:
        rumor_store_weight(span, at, rumor_load_from(pass, flat) * pass->scale);
        break;
    case RUMOR_PASS_AVERAGE:
        /* A rounded reciprocal would move equal weights a little at every step. */
        rumor_store_weight(span, at, rumor_load_from(pass, flat) / lane_of(pass->scale));
        break;
    case RUMOR_PASS_OUTER:
        rumor_visit_outer(pass, span, at);
        break;
    case RUMOR_PASS_MASTERS:
        lane_store(span->master, RUMOR_FP32, at,
                   pass->follows_edits ? rumor_load_weight(pass, span, at)
                                       : lane_load(span->weight, span->form.weight_type, at));
        break;
    case RUMOR_PASS_FILL:
        rumor_store_moment(pass, &span->form, RUMOR_SECOND, flat, lane_of(pass->scale));
        break;
    }
}

#endif
