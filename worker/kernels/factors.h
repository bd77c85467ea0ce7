/* The arithmetic that a step does once for each tensor, or once in all. The C and the CUDA compiler
 * both compile it; the includer defines RUMOR_INLINE. */
#ifndef RUMOR_WORKER_KERNELS_FACTORS_H
#define RUMOR_WORKER_KERNELS_FACTORS_H

#include <float.h>
#include <math.h>

#include "worker/kernels/pass.h"

RUMOR_INLINE bool rumor_caller_overflowed(const rumor_pass *pass)
{
    return pass->found_inf && *pass->found_inf != 0;
}

/* NaN after an overflow that the caller found, so that whoever shares the gradient sees it too. */
RUMOR_INLINE double rumor_caller_unscale(const rumor_pass *pass)
{
    if (rumor_caller_overflowed(pass)) {
        return NAN;
    }
    return pass->grad_scale ? 1.0 / *pass->grad_scale : 1.0;
}

RUMOR_INLINE double rumor_unscale(const rumor_pass *pass, const rumor_binding *binding)
{
    return binding->share * rumor_caller_unscale(pass) / pass->tables.scalars->loss_scale;
}

/* Tensors that all replicas share leave the others out of their norm, or they would drift apart. */
RUMOR_INLINE double rumor_gradient_norm(const rumor_pass *pass, uint32_t sharing)
{
    const rumor_sums *totals = pass->tables.totals;
    double own = sharing > 0 ? totals[sharing].of[RUMOR_SUM_SQUARES] : 0;
    return sqrt(totals[0].of[RUMOR_SUM_SQUARES] + own);
}

RUMOR_INLINE bool rumor_step_is_skipped(const rumor_pass *pass, uint32_t sharing)
{
    return rumor_caller_overflowed(pass) ||
           (pass->checks && !(rumor_gradient_norm(pass, sharing) <= DBL_MAX));
}

RUMOR_INLINE double rumor_clip_factor(const rumor_pass *pass, uint32_t sharing, double limit)
{
    return limit > 0 ? limit / fmax(limit, rumor_gradient_norm(pass, sharing)) : 1;
}

RUMOR_INLINE double rumor_trust_ratio(const rumor_sums *norms, double cap)
{
    double weight = sqrt((double)norms->of[RUMOR_SUM_WEIGHTS]);
    double direction = sqrt((double)norms->of[RUMOR_SUM_SQUARES]);
    return weight == 0 || direction == 0 ? 1 : fmin(weight, cap) / direction;
}

/* Unlike pow, this gives the same bits everywhere. */
RUMOR_INLINE double rumor_power(double base, int64_t exponent)
{
    double result = 1;
    for (; exponent > 0; exponent /= 2) {
        result *= exponent % 2 ? base : 1;
        base *= base;
    }
    return result;
}

RUMOR_INLINE void rumor_prepare_moments(const rumor_tables *tables, const double *hyper,
                                        int64_t step, rumor_factors *factors)
{
    double first = hyper[tables->keep[RUMOR_FIRST]];
    double second = hyper[tables->keep[RUMOR_SECOND]];
    double gain = 1 - first;
    if (tables->rule == RUMOR_RULE_SGD) {
        gain = step == 1 || first == 0 ? 1 : 1 - hyper[RUMOR_DAMPENING];
    }
    double first_bias = 1 + (double)(step - 1) * hyper[RUMOR_LR_DECAY];
    double second_bias = 1;
    if (tables->bias_correction) {
        first_bias = 1 - rumor_power(first, step);
        second_bias = sqrt(1 - rumor_power(second, step));
    }
    factors->keep[RUMOR_FIRST] = (float)first;
    factors->gain[RUMOR_FIRST] = (float)gain;
    factors->correction[RUMOR_FIRST] = (float)(1 / first_bias);
    factors->keep[RUMOR_SECOND] = (float)second;
    factors->gain[RUMOR_SECOND] = (float)(1 - second);
    factors->correction[RUMOR_SECOND] = (float)(1 / second_bias);
    factors->eps = (float)fmax(hyper[RUMOR_EPS], (double)FLT_MIN);
}

/* Before the writing pass it also counts the step. */
RUMOR_INLINE void rumor_prepare_part(const rumor_pass *pass, uint32_t index)
{
    const rumor_tables *tables = &pass->tables;
    const rumor_part *part = &tables->parts[index];
    const rumor_binding *binding = &tables->bindings[index];
    const double *hyper = tables->hypers[part->hypers].of;
    rumor_factors *factors = &tables->factors[index];
    factors->updates = binding->share != 0 && !rumor_step_is_skipped(pass, part->sharing);
    if (!factors->updates) {
        return;
    }
    int64_t step = tables->steps[index] + 1;
    rumor_prepare_moments(tables, hyper, step, factors);
    double scale = rumor_unscale(pass, binding) *
                   rumor_clip_factor(pass, part->sharing, hyper[RUMOR_CLIP_NORM]);
    factors->gradient_scale = (float)(tables->maximize ? -scale : scale);
    factors->l2 = tables->decoupled ? 0 : (float)hyper[RUMOR_WEIGHT_DECAY];
    factors->decay = tables->decoupled ? (float)hyper[RUMOR_WEIGHT_DECAY] : 0;
    if (pass->kind == RUMOR_PASS_WRITE) {
        double rate = hyper[RUMOR_LR] * pass->rate_scale;
        if (tables->trust_ratio) {
            rate *= rumor_trust_ratio(&tables->totals[part->norms], hyper[RUMOR_NORM_CAP]);
        }
        factors->rate = (float)rate;
        tables->steps[index] = step;
    }
}

RUMOR_INLINE void rumor_adapt_loss_scale(rumor_scalars *scalars, bool overflowed, uint32_t interval)
{
    scalars->quiet_steps = overflowed ? 0 : scalars->quiet_steps + 1;
    if (overflowed) {
        scalars->loss_scale = fmaxf(scalars->loss_scale / 2, RUMOR_MIN_LOSS_SCALE);
    } else if (scalars->quiet_steps >= interval) {
        scalars->loss_scale = fminf(scalars->loss_scale * 2, RUMOR_MAX_LOSS_SCALE);
        scalars->quiet_steps = 0;
    }
}

RUMOR_INLINE void rumor_finish_update(const rumor_pass *pass)
{
    const rumor_tables *tables = &pass->tables;
    rumor_scalars *scalars = tables->scalars;
    bool skipped = rumor_step_is_skipped(pass, 0);
    if (pass->checks) {
        double squares = 0;
        for (uint32_t i = 0; i < tables->sharing_count; i++) {
            squares += tables->totals[i].of[RUMOR_SUM_SQUARES];
        }
        scalars->gradient_norm = (float)sqrt(squares);
    }
    if (skipped) {
        tables->report->skipped_steps = ++scalars->skipped_steps;
    }
    if (tables->growth_interval > 0) {
        rumor_adapt_loss_scale(scalars, skipped, tables->growth_interval);
    }
}

/* After the writing pass and the sum of its partials. */
RUMOR_INLINE void rumor_finish_pass(const rumor_pass *pass)
{
    const rumor_tables *tables = &pass->tables;
    const float *total = tables->totals[tables->sharing_count].of;
    if (pass->updates) {
        rumor_finish_update(pass);
    }
    float probe = total[RUMOR_SUM_PROBE];
    if (!(probe >= 0)) {
        tables->report->non_finite = 1;
    }
    if (pass->probes) {
        tables->scalars->magnitude = probe >= 0 ? sqrtf(sqrtf(probe)) : INFINITY;
    }
    if (pass->inbox_count > 0) {
        float own = total[RUMOR_SUM_WEIGHTS] * (float)pass->inbox_count;
        tables->report->disagreement = own > 0 ? sqrtf(total[RUMOR_SUM_SQUARES] / own) : 0;
    }
}

#endif
