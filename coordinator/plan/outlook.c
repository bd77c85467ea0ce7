/* A plan's forecast: what `auto` would choose on a network that is only described. */
#include <math.h>
#include <string.h>

#include "common/placement.h"
#include "coordinator/plan/choice/choice.h"
#include "coordinator/plan/costs.h"
#include "coordinator/plan/plan.h"
#include "coordinator/plan/spec.h"

static double parameters_of_a_rank(const Rumor__V1__JobSpec *spec, const rumor_network *network,
                                   const Rumor__V1__Plan *plan)
{
    double most = plan->n_ranks == 0 ? network->parameters / rumor_shard_count(spec->grid) : 0;
    for (size_t i = 0; i < plan->n_ranks; i++) {
        most = fmax(most, plan->ranks[i]->memory->weights / sizeof(float));
    }
    return most;
}

static rumor_conditions conditions_of(const Rumor__V1__JobSpec *spec, const rumor_network *network,
                                      const Rumor__V1__Plan *plan)
{
    uint32_t gpus = spec->launch ? spec->launch->kubernetes->gpus : 0;
    uint32_t host_workers = network->host_workers ? network->host_workers : gpus ? gpus : 1;
    const Rumor__V1__GroupSpec *group = spec->sync->group;
    rumor_conditions conditions = {
        .parameters = parameters_of_a_rank(spec, network, plan),
        .replicas = rumor_axis_size(spec->grid, "data"),
        .on_gpu = strcmp(spec->device, "cpu") != 0,
        .has_tls_routes = spec->network && strcmp(spec->network->routes, "tls") == 0,
        .is_sharded = rumor_shard_count(spec->grid) > 1,
        .hides_nothing = spec->train && spec->train->micro_batches > 1,
        .island_size =
            group->size > 1 ? group->size : rumor_spec_replicas_together(spec, host_workers),
        .island_stride = group->size > 1 ? group->stride : 1,
        .step_seconds = network->step_seconds,
        .slowest_step_seconds = network->step_seconds,
        .mean_step_seconds = network->step_seconds,
        .slowest_bytes_per_second = network->bytes_per_second / host_workers,
        .mean_bytes_per_second = network->bytes_per_second / host_workers,
        .round_trip_seconds = network->round_trip_seconds,
    };
    for (size_t i = 0; spec->optimizer && i < spec->optimizer->n_overrides; i++) {
        if (spec->optimizer->overrides[i]->group) {
            conditions.needs_lock_step = RUMOR_OWN_GROUPS_NEED;
        }
    }
    return conditions;
}

typedef struct {
    rumor_arena *arena;
    const Rumor__V1__JobSpec *spec;
    rumor_conditions conditions;
} outlook;

/* `sync` may be NULL, to spell the setting out. */
static rumor_status predict(const outlook *self, const rumor_setting *setting,
                            Rumor__V1__SyncSpec *sync, Rumor__V1__SyncForecast **out,
                            rumor_error *err)
{
    *out = rumor_message_new(self->arena, &rumor__v1__sync_forecast__descriptor);
    sync = sync ? sync : rumor_choice_spell_out(self->arena, &self->conditions, setting);
    if (!*out || !sync) {
        return rumor_fail_memory(err, "a forecast");
    }
    rumor_forecast forecast = rumor_forecast_of(&self->conditions, setting);
    (*out)->sync = sync;
    (*out)->step_seconds = forecast.step_seconds;
    (*out)->steps_needed = forecast.steps_needed;
    return rumor_plan_price(self->arena, self->spec, self->conditions.parameters, *out, err);
}

static rumor_status list_rivals(const outlook *self, Rumor__V1__Forecast *forecast,
                                rumor_error *err)
{
    forecast->rivals = RUMOR_NEW(self->arena, Rumor__V1__SyncForecast *, 1 + rumor_method_count);
    if (!forecast->rivals) {
        return rumor_fail_memory(err, "a forecast");
    }
    rumor_setting exact = rumor_choice_first();
    RUMOR_TRY(predict(self, &exact, NULL, &forecast->rivals[forecast->n_rivals++], err));
    for (size_t i = 0; i < rumor_method_count; i++) {
        rumor_setting best;
        if (rumor_choice_within(&self->conditions, &rumor_methods[i], &best) &&
            !rumor_setting_is_same(&best, &exact)) {
            RUMOR_TRY(predict(self, &best, NULL, &forecast->rivals[forecast->n_rivals++], err));
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_plan_add_forecast(rumor_arena *arena, const Rumor__V1__JobSpec *spec,
                                     const rumor_network *network, Rumor__V1__Plan *plan,
                                     rumor_error *err)
{
    const outlook self = {arena, spec, conditions_of(spec, network, plan)};
    if (self.conditions.parameters == 0) {
        return rumor_fail(err, RUMOR_INVALID, "model: it has no weights to average");
    }
    rumor_setting chosen = rumor_choice_make(&self.conditions, NULL);
    char reason[RUMOR_CHOICE_TEXT_BYTES];
    rumor_choice_explain(&self.conditions, &chosen, reason);
    Rumor__V1__Forecast *forecast = rumor_message_new(arena, &rumor__v1__forecast__descriptor);
    char *words = rumor_arena_strdup(arena, reason);
    if (!forecast || !words) {
        return rumor_fail_memory(err, "a forecast");
    }
    forecast->reason = words;
    plan->forecast = forecast;
    RUMOR_TRY(predict(&self, &chosen, NULL, &forecast->choice, err));
    RUMOR_TRY(list_rivals(&self, forecast, err));
    if (!plan->automatic) {
        rumor_setting own = rumor_setting_of(spec->sync, spec->topology->peers);
        return predict(&self, &own, spec->sync, &forecast->own, err);
    }
    plan->sync = forecast->choice->sync;
    return rumor_plan_add_costs(arena, arena, spec, plan, err);
}
