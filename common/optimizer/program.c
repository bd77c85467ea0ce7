/* Folding a description's constants, and resolving its overrides for a tensor. */
#include "common/optimizer/program.h"

#include <fnmatch.h>
#include <stdio.h>

#include "common/dtype.h"
#include "common/suggest.h"

enum { PATH_SIZE = 64 };

static bool is_nonzero(const ProtobufCMessage *message, rumor_hyper hyper)
{
    double value = 0;
    return rumor_hyper_read(message, hyper, &value) && value != 0;
}

static void fold_if_zero(const Rumor__V1__OptimizerSpec *spec, rumor_hyper hyper,
                         rumor_program *program)
{
    bool used = is_nonzero(&spec->base, hyper);
    for (size_t i = 0; i < spec->n_overrides; i++) {
        used = used || is_nonzero(&spec->overrides[i]->base, hyper);
    }
    program->folded[hyper] = !used;
}

static rumor_status fold_constants(const Rumor__V1__OptimizerSpec *spec, rumor_program *program,
                                   rumor_error *err)
{
    fold_if_zero(spec, RUMOR_WEIGHT_DECAY, program);
    fold_if_zero(spec, RUMOR_CLIP_NORM, program);
    for (size_t i = 0; i < RUMOR_MOMENT_COUNT; i++) {
        const rumor_moment_row *row = &program->kind->moments[i];
        if (row->name && row->need == RUMOR_UNLESS_ZERO) {
            fold_if_zero(spec, row->factor, program);
        }
    }
    for (size_t i = 0; i < spec->n_variable; i++) {
        char path[PATH_SIZE];
        snprintf(path, sizeof path, "optimizer.variable[%zu]", i);
        rumor_hyper hyper = RUMOR_NO_HYPER;
        RUMOR_TRY(rumor_hyper_find(path, program->kind, spec->variable[i], &hyper, err));
        program->folded[hyper] = false;
    }
    return RUMOR_OK;
}

static bool is_needed(const Rumor__V1__OptimizerSpec *spec, const rumor_program *program,
                      const rumor_moment_row *row)
{
    const bool needed[] = {
        [RUMOR_UNLESS_ZERO] = !program->folded[row->factor],
        [RUMOR_ALWAYS] = true,
        [RUMOR_IF_AMSGRAD] = spec->amsgrad,
        [RUMOR_IF_CENTERED] = spec->centered,
    };
    return row->name && needed[row->need];
}

static rumor_status choose_moments(const Rumor__V1__OptimizerSpec *spec, rumor_program *program,
                                   rumor_error *err)
{
    rumor_dtype type = RUMOR_FP32;
    RUMOR_TRY(rumor_dtype_parse("optimizer.stateType", spec->state_type, &type, err));
    struct {
        const char *name;
        size_t moment;
    } kept[RUMOR_MOMENT_COUNT];
    size_t count = 0;
    for (size_t i = 0; i < RUMOR_MOMENT_COUNT; i++) {
        program->moment_types[i] = type;
        program->has_moment[i] = is_needed(spec, program, &program->kind->moments[i]);
        if (program->has_moment[i]) {
            kept[count].name = program->kind->moments[i].name;
            kept[count++].moment = i;
        }
    }
    if (spec->n_slots > 0 && count == 0) {
        return rumor_fail(err, RUMOR_INVALID, "optimizer.slots: this optimizer keeps no moments");
    }
    for (size_t i = 0; i < spec->n_slots; i++) {
        char path[PATH_SIZE];
        size_t index = 0;
        snprintf(path, sizeof path, "optimizer.slots[%zu].name", i);
        RUMOR_TRY(rumor_choose(path, "moment", spec->slots[i]->name, kept, count, sizeof *kept,
                               &index, err));
        snprintf(path, sizeof path, "optimizer.slots[%zu].type", i);
        RUMOR_TRY(rumor_dtype_parse(path, spec->slots[i]->type,
                                    &program->moment_types[kept[index].moment], err));
    }
    return RUMOR_OK;
}

rumor_status rumor_program_compile(const Rumor__V1__OptimizerSpec *spec, rumor_program *out,
                                   rumor_error *err)
{
    static const char *const decays[] = {"l2", "decoupled"};
    static const char *const reductions[] = {"mean", "sum", "running-mean"};
    size_t decay = 0;
    size_t reduction = 0;
    *out = (rumor_program){0};
    RUMOR_TRY(rumor_kind_find(spec->kind, &out->kind, err));
    RUMOR_TRY(RUMOR_CHOOSE("optimizer.decay", "decay", spec->decay, decays, &decay, err));
    RUMOR_TRY(RUMOR_CHOOSE("optimizer.reduction", "reduction", spec->reduction, reductions,
                           &reduction, err));
    out->decoupled = decay == 1;
    out->reduction = (rumor_reduction)reduction;
    RUMOR_TRY(fold_constants(spec, out, err));
    out->checks = spec->dynamic_loss_scale || !out->folded[RUMOR_CLIP_NORM];
    return choose_moments(spec, out, err);
}

bool rumor_override_matches(const Rumor__V1__OptimizerOverride *override, const char *tensor)
{
    return fnmatch(override->match, tensor, 0) == 0;
}

static void read_hypers(const ProtobufCMessage *message, rumor_hypers *values)
{
    for (rumor_hyper hyper = RUMOR_LR; hyper < RUMOR_HYPER_COUNT; hyper++) {
        rumor_hyper_read(message, hyper, &values->of[hyper]);
    }
}

rumor_hypers rumor_program_hypers(const Rumor__V1__OptimizerSpec *spec, const char *tensor)
{
    rumor_hypers values = {0};
    read_hypers(&spec->base, &values);
    for (size_t i = 0; i < spec->n_overrides; i++) {
        if (rumor_override_matches(spec->overrides[i], tensor)) {
            read_hypers(&spec->overrides[i]->base, &values);
        }
    }
    return values;
}

Rumor__V1__GroupSpec *rumor_optimizer_own_group(const Rumor__V1__OptimizerSpec *spec,
                                                const char *tensor)
{
    Rumor__V1__GroupSpec *group = NULL;
    for (size_t i = 0; i < spec->n_overrides; i++) {
        if (spec->overrides[i]->group && rumor_override_matches(spec->overrides[i], tensor)) {
            group = spec->overrides[i]->group;
        }
    }
    return group;
}
