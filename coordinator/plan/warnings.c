#include "coordinator/plan/warnings.h"

#include <stdarg.h>

#include "common/optimizer/optimizer.h"

rumor_status rumor_plan_warn(rumor_arena *arena, Rumor__V1__Plan *plan, rumor_error *err,
                             const char *format, ...)
{
    char text[sizeof err->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    char *copy = rumor_arena_strdup(arena, text);
    char **warning = rumor_append(arena, &plan->warnings, &plan->n_warnings, sizeof *warning);
    if (!copy || !warning) {
        return rumor_fail_memory(err, "a warning");
    }
    *warning = copy;
    return RUMOR_OK;
}

static bool matches_a_weight(const Rumor__V1__OptimizerOverride *override,
                             const Rumor__V1__Plan *plan)
{
    for (size_t i = 0; i < plan->n_ranks; i++) {
        const Rumor__V1__RankPlan *rank = plan->ranks[i];
        for (size_t j = 0; rank->index == 0 && j < rank->n_weights; j++) {
            if (rumor_override_matches(override, rank->weights[j]->name)) {
                return true;
            }
        }
    }
    return false;
}

static rumor_status warn_about_grid(rumor_arena *arena, const rumor_model *model,
                                    Rumor__V1__Plan *plan, rumor_error *err)
{
    uint32_t micro_batches = model->spec->train->micro_batches;
    if (micro_batches < model->stages) {
        RUMOR_TRY(rumor_plan_warn(
            arena, plan, err,
            "train.microBatches is %u, so each of the %u stages idles %u%% of a step",
            micro_batches, model->stages,
            100 * (model->stages - 1) / (micro_batches + model->stages - 1)));
    }
    if (model->rows < model->width) {
        RUMOR_TRY(rumor_plan_warn(arena, plan, err,
                                  "a micro-batch of %u leaves some of the %u model ranks without a "
                                  "sample wherever the batch is split",
                                  model->rows, model->width));
    }
    return RUMOR_OK;
}

rumor_status rumor_plan_add_warnings(rumor_arena *arena, const rumor_model *model,
                                     Rumor__V1__Plan *plan, rumor_error *err)
{
    const Rumor__V1__JobSpec *spec = model->spec;
    if (spec->data->features == 0) {
        RUMOR_TRY(rumor_plan_warn(arena, plan, err,
                                  "data.features is not known yet, so the shapes, memory and "
                                  "traffic that depend on x are left out"));
    }
    RUMOR_TRY(warn_about_grid(arena, model, plan, err));
    for (size_t i = 0; i < spec->optimizer->n_overrides; i++) {
        if (!matches_a_weight(spec->optimizer->overrides[i], plan)) {
            RUMOR_TRY(
                rumor_plan_warn(arena, plan, err, "optimizer.overrides[%zu] matches no weight", i));
        }
    }
    return RUMOR_OK;
}
