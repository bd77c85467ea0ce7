/* The table of optimizer kinds and the table of their hyperparameters. */
#include "common/optimizer/kinds.h"

#include <math.h>
#include <string.h>

#include "common/suggest.h"

/* clang-format off */
#define COMMON(lr, weight_decay) \
    {RUMOR_LR, lr}, {RUMOR_WEIGHT_DECAY, weight_decay}, {RUMOR_CLIP_NORM, 0}
#define BETAS {RUMOR_BETA1, 0.9}, {RUMOR_BETA2, 0.999}, {RUMOR_EPS, 1e-8}
#define ADAM_MOMENTS \
    {{"exp_avg", "average", "gradient", RUMOR_BETA1, RUMOR_UNLESS_ZERO}, \
     {"exp_avg_sq", "average-square", "gradient", RUMOR_BETA2, RUMOR_UNLESS_ZERO}, \
     {"max_exp_avg_sq", "maximum", "exp_avg_sq", RUMOR_NO_HYPER, RUMOR_IF_AMSGRAD}}
enum { ADAM_OPTIONS = RUMOR_HAS_AMSGRAD | RUMOR_HAS_BIAS_CORRECTION };

static const rumor_kind kinds[] = {
    {"sgd", RUMOR_RULE_SGD, RUMOR_HAS_NESTEROV,
     .defaults = {COMMON(1e-3, 0), {RUMOR_MOMENTUM, 0}, {RUMOR_DAMPENING, 0}},
     .moments = {{"momentum_buffer", "dampened-add", "gradient", RUMOR_MOMENTUM,
                  RUMOR_UNLESS_ZERO}}},
    {"adam", RUMOR_RULE_ADAM, ADAM_OPTIONS,
     .defaults = {COMMON(1e-3, 0), BETAS}, .moments = ADAM_MOMENTS},
    {"adamw", RUMOR_RULE_ADAM, ADAM_OPTIONS, .decoupled = true,
     .defaults = {COMMON(1e-3, 1e-2), BETAS}, .moments = ADAM_MOMENTS},
    {"lamb", RUMOR_RULE_ADAM, ADAM_OPTIONS, .decoupled = true, .trust_ratio = true,
     .defaults = {COMMON(1e-3, 1e-2), BETAS, {RUMOR_NORM_CAP, 10}}, .moments = ADAM_MOMENTS},
    {"adamax", RUMOR_RULE_ADAMAX, RUMOR_HAS_BIAS_CORRECTION,
     .defaults = {COMMON(2e-3, 0), BETAS},
     .moments = {{"exp_avg", "average", "gradient", RUMOR_BETA1, RUMOR_UNLESS_ZERO},
                 {"exp_inf", "decay-maximum", "gradient", RUMOR_BETA2, RUMOR_UNLESS_ZERO}}},
    {"adagrad", RUMOR_RULE_ADAGRAD, RUMOR_HAS_INITIAL_VALUE,
     .defaults = {COMMON(1e-2, 0), {RUMOR_LR_DECAY, 0}, {RUMOR_EPS, 1e-10}},
     .moments = {[RUMOR_SECOND] = {"sum", "add-square", "gradient", RUMOR_NO_HYPER,
                                   RUMOR_ALWAYS}}},
    {"rmsprop", RUMOR_RULE_RMSPROP, RUMOR_HAS_CENTERED,
     .defaults = {COMMON(1e-2, 0), {RUMOR_ALPHA, 0.99}, {RUMOR_EPS, 1e-8}, {RUMOR_MOMENTUM, 0}},
     .moments = {{"momentum_buffer", "decay-add", "direction", RUMOR_MOMENTUM, RUMOR_UNLESS_ZERO},
                 {"square_avg", "average-square", "gradient", RUMOR_ALPHA, RUMOR_UNLESS_ZERO},
                 {"grad_avg", "average", "gradient", RUMOR_ALPHA, RUMOR_IF_CENTERED}}},
    {"adadelta", RUMOR_RULE_ADADELTA, 0,
     .defaults = {COMMON(1, 0), {RUMOR_RHO, 0.9}, {RUMOR_EPS, 1e-6}},
     .moments = {{"acc_delta", "average-square", "direction", RUMOR_RHO, RUMOR_ALWAYS},
                 {"square_avg", "average-square", "gradient", RUMOR_RHO, RUMOR_UNLESS_ZERO}}},
    /* Its rate updates nothing. It tells SlowMo the rate of the caller's own optimizer. */
    {"none", RUMOR_RULE_NONE, 0, .defaults = {{RUMOR_LR, 1}}},
};
/* clang-format on */

typedef enum { NOT_NEGATIVE, POSITIVE, BELOW_ONE, UP_TO_ONE } range;

static const struct hyper_row {
    const char *name;
    const char *path;
    const char *field;
    range range;
} hypers[] = {
    [RUMOR_NO_HYPER] = {"", "", "", NOT_NEGATIVE},
    [RUMOR_LR] = {"lr", "lr", "lr", NOT_NEGATIVE},
    [RUMOR_BETA1] = {"beta1", "betas[0]", "betas", BELOW_ONE},
    [RUMOR_BETA2] = {"beta2", "betas[1]", "betas", BELOW_ONE},
    [RUMOR_EPS] = {"eps", "eps", "eps", POSITIVE},
    [RUMOR_WEIGHT_DECAY] = {"weightDecay", "weightDecay", "weight_decay", NOT_NEGATIVE},
    [RUMOR_MOMENTUM] = {"momentum", "momentum", "momentum", NOT_NEGATIVE},
    [RUMOR_DAMPENING] = {"dampening", "dampening", "dampening", UP_TO_ONE},
    [RUMOR_ALPHA] = {"alpha", "alpha", "alpha", UP_TO_ONE},
    [RUMOR_RHO] = {"rho", "rho", "rho", UP_TO_ONE},
    [RUMOR_LR_DECAY] = {"lrDecay", "lrDecay", "lr_decay", NOT_NEGATIVE},
    [RUMOR_NORM_CAP] = {"normCap", "normCap", "norm_cap", POSITIVE},
    [RUMOR_CLIP_NORM] = {"clipNorm", "clipNorm", "clip_norm", NOT_NEGATIVE},
};

rumor_status rumor_kind_find(const char *name, const rumor_kind **out, rumor_error *err)
{
    size_t index = 0;
    RUMOR_TRY(RUMOR_CHOOSE("optimizer.kind", "optimizer", name, kinds, &index, err));
    *out = &kinds[index];
    return RUMOR_OK;
}

bool rumor_kind_has(const rumor_kind *kind, rumor_hyper hyper, double *fallback)
{
    for (size_t i = 0; i < RUMOR_MAX_DEFAULTS; i++) {
        if (kind->defaults[i].hyper == hyper) {
            if (fallback) {
                *fallback = kind->defaults[i].value;
            }
            return true;
        }
    }
    return false;
}

const char *rumor_hyper_name(rumor_hyper hyper)
{
    return hypers[hyper].name;
}

const char *rumor_hyper_path(rumor_hyper hyper)
{
    return hypers[hyper].path;
}

rumor_status rumor_hyper_find(const char *path, const rumor_kind *kind, const char *name,
                              rumor_hyper *out, rumor_error *err)
{
    size_t index = 0;
    RUMOR_TRY(rumor_choose(path, "hyperparameter", name, &hypers[RUMOR_LR],
                           RUMOR_HYPER_COUNT - RUMOR_LR, sizeof *hypers, &index, err));
    *out = (rumor_hyper)(RUMOR_LR + index);
    if (!rumor_kind_has(kind, *out, NULL)) {
        return rumor_fail(err, RUMOR_INVALID, "%s: %s has no %s", path, kind->name, name);
    }
    return RUMOR_OK;
}

rumor_status rumor_hyper_check(const char *path, rumor_hyper hyper, double value, rumor_error *err)
{
    const struct {
        bool holds;
        const char *words;
    } ranges[] = {
        [NOT_NEGATIVE] = {value >= 0, "finite and at least 0"},
        [POSITIVE] = {value > 0, "finite and above 0"},
        [BELOW_ONE] = {value >= 0 && value < 1, "at least 0 and below 1"},
        [UP_TO_ONE] = {value >= 0 && value <= 1, "from 0 to 1"},
    };
    range allowed = hypers[hyper].range;
    if (!ranges[allowed].holds || !isfinite((float)value)) {
        return rumor_fail(err, RUMOR_INVALID, "%s: must be %s, not %g", path, ranges[allowed].words,
                          value);
    }
    return RUMOR_OK;
}

static const ProtobufCFieldDescriptor *field_of(const ProtobufCMessage *message, rumor_hyper hyper)
{
    return protobuf_c_message_descriptor_get_field_by_name(message->descriptor,
                                                           hypers[hyper].field);
}

bool rumor_hyper_read(const ProtobufCMessage *message, rumor_hyper hyper, double *value)
{
    const ProtobufCFieldDescriptor *field = field_of(message, hyper);
    const void *quantifier = (const char *)message + field->quantifier_offset;
    const void *member = (const char *)message + field->offset;
    if (field->label == PROTOBUF_C_LABEL_REPEATED) {
        size_t index = hyper - RUMOR_BETA1;
        if (*(const size_t *)quantifier <= index) {
            return false;
        }
        member = *(double *const *)member + index;
    } else if (*(const uint32_t *)quantifier != field->id) {
        return false;
    }
    *value = *(const double *)member;
    return true;
}

bool rumor_hyper_write(rumor_arena *arena, ProtobufCMessage *message, rumor_hyper hyper,
                       double value)
{
    const ProtobufCFieldDescriptor *field = field_of(message, hyper);
    void *quantifier = (char *)message + field->quantifier_offset;
    void *member = (char *)message + field->offset;
    if (field->label != PROTOBUF_C_LABEL_REPEATED) {
        *(uint32_t *)quantifier = field->id;
        *(double *)member = value;
        return true;
    }
    double **betas = member;
    if (*(size_t *)quantifier == 0) {
        *betas = RUMOR_NEW(arena, double, 2);
        if (!*betas) {
            return false;
        }
    }
    size_t index = hyper - RUMOR_BETA1;
    (*betas)[index] = value;
    *(size_t *)quantifier = index + 1;
    return true;
}
