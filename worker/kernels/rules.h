/* The per-element math of every kind, for the C and the CUDA compiler alike.
 *
 * The includer defines RUMOR_INLINE and `lane`: a few floats on which + - * / work, also with a
 * float on either side. It also defines these:
 *     lane_of(float), lane_sqrt(x), lane_abs(x), lane_min(x, y), lane_max(x, y)
 *     lane_if_finite(x, then, otherwise), lane_if_equal(x, y, then, otherwise) */
#ifndef RUMOR_WORKER_KERNELS_RULES_H
#define RUMOR_WORKER_KERNELS_RULES_H

#include "worker/kernels/pass.h"

/* A moment that is not kept is 0 on entry. */
typedef struct {
    lane first;
    lane second;
    lane extra;
} rumor_moments;

typedef struct {
    rumor_rule rule;
    bool nesterov;
    bool has_extra; /* AMSGrad's maximum, or centered RMSProp's mean */
} rumor_variant;

RUMOR_INLINE lane rumor_average(const rumor_factors *f, int which, lane moment, lane x)
{
    return f->keep[which] * moment + f->gain[which] * x;
}

RUMOR_INLINE lane rumor_sgd(const rumor_factors *f, bool nesterov, rumor_moments *m, lane g)
{
    m->first = rumor_average(f, RUMOR_FIRST, m->first, g);
    return nesterov ? g + f->keep[RUMOR_FIRST] * m->first : m->first;
}

RUMOR_INLINE lane rumor_adam(const rumor_factors *f, bool amsgrad, rumor_moments *m, lane g)
{
    m->first = rumor_average(f, RUMOR_FIRST, m->first, g);
    m->second = rumor_average(f, RUMOR_SECOND, m->second, g * g);
    m->extra = amsgrad ? lane_max(m->extra, m->second) : m->second;
    return m->first * f->correction[RUMOR_FIRST] /
           (lane_sqrt(m->extra) * f->correction[RUMOR_SECOND] + f->eps);
}

RUMOR_INLINE lane rumor_adamax(const rumor_factors *f, rumor_moments *m, lane g)
{
    m->first = rumor_average(f, RUMOR_FIRST, m->first, g);
    m->second = lane_max(f->keep[RUMOR_SECOND] * m->second, lane_abs(g) + f->eps);
    return m->first * f->correction[RUMOR_FIRST] / m->second;
}

RUMOR_INLINE lane rumor_adagrad(const rumor_factors *f, rumor_moments *m, lane g)
{
    m->second = m->second + g * g;
    return g * f->correction[RUMOR_FIRST] / (lane_sqrt(m->second) + f->eps);
}

RUMOR_INLINE lane rumor_rmsprop(const rumor_factors *f, bool centered, rumor_moments *m, lane g)
{
    m->second = rumor_average(f, RUMOR_SECOND, m->second, g * g);
    lane variance = m->second;
    if (centered) {
        m->extra = rumor_average(f, RUMOR_SECOND, m->extra, g);
        variance = lane_max(variance - m->extra * m->extra, lane_of(0));
    }
    m->first = f->keep[RUMOR_FIRST] * m->first + g / (lane_sqrt(variance) + f->eps);
    return m->first;
}

RUMOR_INLINE lane rumor_adadelta(const rumor_factors *f, rumor_moments *m, lane g)
{
    m->second = rumor_average(f, RUMOR_SECOND, m->second, g * g);
    lane delta = lane_sqrt(m->first + f->eps) / lane_sqrt(m->second + f->eps) * g;
    m->first = rumor_average(f, RUMOR_FIRST, m->first, delta * delta);
    return delta;
}

RUMOR_INLINE lane rumor_apply_rule(rumor_variant variant, const rumor_factors *f, rumor_moments *m,
                                   lane g)
{
    switch (variant.rule) {
    case RUMOR_RULE_SGD:
        return rumor_sgd(f, variant.nesterov, m, g);
    case RUMOR_RULE_ADAM:
        return rumor_adam(f, variant.has_extra, m, g);
    case RUMOR_RULE_ADAMAX:
        return rumor_adamax(f, m, g);
    case RUMOR_RULE_ADAGRAD:
        return rumor_adagrad(f, m, g);
    case RUMOR_RULE_RMSPROP:
        return rumor_rmsprop(f, variant.has_extra, m, g);
    case RUMOR_RULE_ADADELTA:
        return rumor_adadelta(f, m, g);
    case RUMOR_RULE_NONE:
        break;
    }
    return lane_of(0);
}

/* Advance the moments, and return what the weight loses for each unit of the rate. */
RUMOR_INLINE lane rumor_direction(rumor_variant variant, const rumor_factors *f, rumor_moments *m,
                                  lane weight, lane gradient)
{
    lane g = gradient * f->gradient_scale + f->l2 * weight;
    return rumor_apply_rule(variant, f, m, g) + f->decay * weight;
}

/* Keep a finite value finite in a narrower type. */
RUMOR_INLINE lane rumor_saturate(lane x, rumor_dtype type)
{
    if (type == RUMOR_FP32) {
        return x;
    }
    float largest = type == RUMOR_FP16 ? 0x1.FFCp15F : 0x1.FEp127F;
    return lane_if_finite(x, lane_min(lane_max(x, lane_of(-largest)), lane_of(largest)), x);
}

#endif
