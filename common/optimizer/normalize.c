/* Filling in an optimizer's defaults and refusing what cannot work; the rate's schedule. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/defaults.h"
#include "common/macros.h"
#include "common/optimizer/program.h"
#include "common/suggest.h"

enum { MAX_OVERRIDES = 256, MAX_PATTERN_BYTES = 1024, PATH_SIZE = 64, GROWTH_INTERVAL = 2000 };
static const double FIRST_DYNAMIC_SCALE = 65536;

typedef Rumor__V1__OptimizerSpec optimizer_spec;

static void default_word(char **word, const char *fallback)
{
    if (!*word || !**word) {
        *word = (char *)fallback;
    }
}

static rumor_status check_hypers(const char *prefix, const rumor_kind *kind,
                                 const ProtobufCMessage *message, size_t betas, rumor_error *err)
{
    for (rumor_hyper hyper = RUMOR_LR; hyper < RUMOR_HYPER_COUNT; hyper++) {
        double value = 0;
        if (!rumor_hyper_read(message, hyper, &value)) {
            continue;
        }
        char path[2 * PATH_SIZE];
        snprintf(path, sizeof path, "%s.%s", prefix, rumor_hyper_path(hyper));
        if (!rumor_kind_has(kind, hyper, NULL)) {
            return rumor_fail(err, RUMOR_INVALID, "%s: %s has no such option", path, kind->name);
        }
        RUMOR_TRY(rumor_hyper_check(path, hyper, value, err));
    }
    if (betas != 0 && betas != 2) {
        return rumor_fail(err, RUMOR_INVALID, "%s.betas: needs two numbers, not %zu", prefix,
                          betas);
    }
    return RUMOR_OK;
}

static rumor_status check_options(const optimizer_spec *spec, const rumor_kind *kind,
                                  rumor_error *err)
{
    bool updates = kind->rule != RUMOR_RULE_NONE;
    const struct {
        const char *name;
        bool given;
        bool allowed;
    } options[] = {
        {"nesterov", spec->nesterov, kind->options & RUMOR_HAS_NESTEROV},
        {"centered", spec->centered, kind->options & RUMOR_HAS_CENTERED},
        {"amsgrad", spec->amsgrad, kind->options & RUMOR_HAS_AMSGRAD},
        {"biasCorrection", spec->has_bias_correction_case,
         kind->options & RUMOR_HAS_BIAS_CORRECTION},
        {"initialAccumulatorValue", spec->has_initial_accumulator_value_case,
         kind->options & RUMOR_HAS_INITIAL_VALUE},
        {"maximize", spec->maximize, updates},
        {"lossScale", spec->has_loss_scale_case && spec->loss_scale != 1, updates},
        {"dynamicLossScale", spec->dynamic_loss_scale, updates},
    };
    for (size_t i = 0; i < RUMOR_COUNT(options); i++) {
        if (options[i].given && !options[i].allowed) {
            return rumor_fail(err, RUMOR_INVALID, "optimizer.%s: %s has no such option",
                              options[i].name, kind->name);
        }
    }
    return RUMOR_OK;
}

static bool fill_defaults(rumor_arena *arena, optimizer_spec *spec, const rumor_kind *kind)
{
    default_word(&spec->decay, kind->decoupled ? "decoupled" : "l2");
    default_word(&spec->reduction, "mean");
    default_word(&spec->state_type, "fp32");
    if (kind->options & RUMOR_HAS_BIAS_CORRECTION) {
        RUMOR_DEFAULT_FIELD(spec, bias_correction, true);
    }
    if (kind->options & RUMOR_HAS_INITIAL_VALUE) {
        RUMOR_DEFAULT_FIELD(spec, initial_accumulator_value, 0);
    }
    for (rumor_hyper hyper = RUMOR_LR; hyper < RUMOR_HYPER_COUNT; hyper++) {
        double value = 0;
        if (rumor_kind_has(kind, hyper, &value) && !rumor_hyper_read(&spec->base, hyper, &value) &&
            !rumor_hyper_write(arena, &spec->base, hyper, value)) {
            return false;
        }
    }
    if (!spec->schedule) {
        spec->schedule = rumor_message_new(arena, &rumor__v1__schedule_spec__descriptor);
    }
    return spec->schedule;
}

static rumor_status normalize_loss_scale(optimizer_spec *spec, rumor_error *err)
{
    RUMOR_DEFAULT_FIELD(spec, loss_scale, spec->dynamic_loss_scale ? FIRST_DYNAMIC_SCALE : 1);
    if (!(spec->loss_scale >= RUMOR_MIN_LOSS_SCALE && spec->loss_scale <= RUMOR_MAX_LOSS_SCALE)) {
        return rumor_fail(err, RUMOR_INVALID,
                          "optimizer.lossScale: must be from 2^-32 to 2^64, not %g",
                          spec->loss_scale);
    }
    if (!spec->dynamic_loss_scale) {
        return spec->has_growth_interval_case
                   ? rumor_fail(err, RUMOR_INVALID,
                                "optimizer.growthInterval: needs dynamicLossScale")
                   : RUMOR_OK;
    }
    RUMOR_DEFAULT_FIELD(spec, growth_interval, GROWTH_INTERVAL);
    if (spec->growth_interval == 0) {
        return rumor_fail(err, RUMOR_INVALID, "optimizer.growthInterval: must be at least 1");
    }
    return RUMOR_OK;
}

static rumor_status normalize_own_group(const char *prefix, const optimizer_spec *spec,
                                        Rumor__V1__GroupSpec *group, rumor_error *err)
{
    RUMOR_DEFAULT_FIELD(group, size, 1);
    RUMOR_DEFAULT_FIELD(group, stride, 1);
    if (group->size == 0 || group->stride == 0) {
        return rumor_fail(err, RUMOR_INVALID, "%s.group.%s: must be at least 1", prefix,
                          group->size == 0 ? "size" : "stride");
    }
    if (spec->dynamic_loss_scale) {
        return rumor_fail(err, RUMOR_INVALID,
                          "%s.group: cannot go with dynamicLossScale, since the groups would "
                          "overflow at different steps; use a fixed lossScale",
                          prefix);
    }
    return RUMOR_OK;
}

static rumor_status normalize_overrides(optimizer_spec *spec, const rumor_kind *kind,
                                        rumor_error *err)
{
    if (spec->n_overrides > MAX_OVERRIDES) {
        return rumor_fail(err, RUMOR_INVALID, "optimizer.overrides: at most %d, not %zu",
                          MAX_OVERRIDES, spec->n_overrides);
    }
    for (size_t i = 0; i < spec->n_overrides; i++) {
        Rumor__V1__OptimizerOverride *override = spec->overrides[i];
        char prefix[PATH_SIZE];
        snprintf(prefix, sizeof prefix, "optimizer.overrides[%zu]", i);
        if (!*override->match || strlen(override->match) > MAX_PATTERN_BYTES) {
            return rumor_fail(err, RUMOR_INVALID,
                              "%s.match: needs a pattern of 1 to %d bytes, such as \"*.bias\"",
                              prefix, MAX_PATTERN_BYTES);
        }
        RUMOR_TRY(check_hypers(prefix, kind, &override->base, override->n_betas, err));
        if (override->group) {
            RUMOR_TRY(normalize_own_group(prefix, spec, override->group, err));
        }
    }
    return RUMOR_OK;
}

static rumor_status check_combinations(const optimizer_spec *spec, rumor_error *err)
{
    rumor_program program;
    RUMOR_TRY(rumor_program_compile(spec, &program, err));
    if (spec->nesterov && (program.folded[RUMOR_MOMENTUM] || spec->dampening != 0)) {
        return rumor_fail(err, RUMOR_INVALID,
                          "optimizer.nesterov: needs a momentum above 0 and no dampening");
    }
    double initial = spec->initial_accumulator_value;
    if (!(initial >= 0 && isfinite((float)initial))) {
        return rumor_fail(
            err, RUMOR_INVALID,
            "optimizer.initialAccumulatorValue: must be finite and at least 0, not %g", initial);
    }
    return RUMOR_OK;
}

rumor_status rumor_optimizer_normalize(rumor_arena *arena, optimizer_spec *spec, rumor_error *err)
{
    static const char *const schedules[] = {"constant", "linear", "cosine"};
    const rumor_kind *kind = NULL;
    default_word(&spec->kind, "adamw");
    RUMOR_TRY(rumor_kind_find(spec->kind, &kind, err));
    RUMOR_TRY(check_hypers("optimizer", kind, &spec->base, spec->n_betas, err));
    RUMOR_TRY(check_options(spec, kind, err));
    if (!fill_defaults(arena, spec, kind)) {
        return rumor_fail_memory(err, "an optimizer's description");
    }
    size_t index = 0;
    default_word(&spec->schedule->kind, "constant");
    RUMOR_TRY(RUMOR_CHOOSE("optimizer.schedule.kind", "schedule", spec->schedule->kind, schedules,
                           &index, err));
    RUMOR_TRY(normalize_loss_scale(spec, err));
    RUMOR_TRY(normalize_overrides(spec, kind, err));
    return check_combinations(spec, err);
}

double rumor_rate_factor(const Rumor__V1__ScheduleSpec *schedule, uint32_t step,
                         uint32_t total_steps)
{
    double progress = step < total_steps ? (double)step / total_steps : 1;
    double factor = 1;
    if (strcmp(schedule->kind, "linear") == 0) {
        factor = 1 - progress;
    } else if (strcmp(schedule->kind, "cosine") == 0) {
        factor = (1 + cos(M_PI * progress)) / 2;
    }
    return schedule->warmup > 0 ? fmin((step + 1.0) / schedule->warmup, factor) : factor;
}
