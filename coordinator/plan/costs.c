#include "coordinator/plan/costs.h"

#include <math.h>

#include "common/optimizer/optimizer.h"
#include "common/placement.h"
#include "common/team.h"
#include "common/wires.h"
#include "coordinator/plan/choice/choice.h"
#include "coordinator/plan/peers/peers.h"
#include "coordinator/plan/spec.h"
#include "coordinator/plan/traits.h"

/* The final mean goes in slices of this share of the model, or at least of so many bytes. */
static const double SLICE_SHARE = 1.0 / 16, LEAST_SLICE_BYTES = 4 << 20;
/* Fragments' worth of boxes on the host and on a GPU. */
enum { STREAM_BOXES = 9 };

/* How replicas are kept together. */
struct sync_shape {
    const Rumor__V1__SyncSpec *spec;
    const rumor_traits *traits;
    uint32_t replicas;
    uint32_t nodes;
    bool reduces_gradients; /* over replicas */
    bool averages;          /* whole models, by all-reduce */
    const rumor_wire *wire;
    double sends; /* gossip's edges out of a node in a round */
    uint32_t inboxes;
};

/* What one member sends for each fp32 value, in a reduce-scatter and an all-gather. */
static double allreduce_bytes(uint32_t members)
{
    return 2.0 * sizeof(float) * (members - 1) / members;
}

static rumor_status find_sync_shape(rumor_arena *scratch, const Rumor__V1__JobSpec *job,
                                    struct sync_shape *out, rumor_error *err)
{
    const Rumor__V1__SyncSpec *spec = job->sync;
    const rumor_traits *traits = rumor_traits_of(spec->algorithm);
    uint32_t replicas = rumor_axis_size(job->grid, "data");
    *out = (struct sync_shape){
        .spec = spec,
        .traits = traits,
        .replicas = replicas,
        .nodes = replicas / spec->group->size,
        .reduces_gradients = spec->group->size > 1 || (replicas > 1 && traits->lock_step),
        .averages = rumor_sync_shares_anchor(spec) ||
                    rumor_traits_can(traits, RUMOR_ABILITY_MEAN_OF_MODELS),
    };
    RUMOR_TRY(rumor_wire_find(spec->wire, &out->wire, err));
    if (traits->uses_graph) {
        rumor_schedule *schedule;
        RUMOR_TRY(rumor_schedule_create(scratch, job->topology, NULL, out->nodes, &schedule, err));
        out->sends = rumor_schedule_mean_sends(schedule);
        out->inboxes = rumor_schedule_most_receives(schedule);
    }
    return RUMOR_OK;
}

static void count_sync_bytes(const struct sync_shape *sync, Rumor__V1__SyncTraffic *bytes)
{
    const Rumor__V1__SyncSpec *spec = sync->spec;
    uint32_t members = spec->group->size;
    bytes->allreduce = allreduce_bytes(sync->replicas);
    double wire_share = rumor_wire_value_bytes(sync->wire) / sizeof(float);
    if (sync->traits->lock_step) {
        wire_share = sync->replicas > RUMOR_MOST_MESHED ? 1 : wire_share;
        bytes->between_nodes = bytes->allreduce * members * wire_share;
        return;
    }
    if (rumor_traits_can(sync->traits, RUMOR_ABILITY_STREAM)) {
        bytes->between_nodes = allreduce_bytes(sync->nodes) * wire_share / spec->every;
        bytes->within_group = allreduce_bytes(members) * (1 + wire_share / spec->every);
        return;
    }
    double exact_rounds = rumor_sync_shares_anchor(spec) ? 1.0 / spec->outer->every : 0;
    if (!sync->traits->uses_graph) {
        exact_rounds = 1;
    }
    double gossiped = sync->sends * rumor_wire_value_bytes(sync->wire);
    bytes->between_nodes =
        ((1 - exact_rounds) * gossiped + exact_rounds * allreduce_bytes(sync->nodes)) / spec->every;
    /* Each member carries its part of an edge, and passes what it gets on to the others. */
    double gathered =
        (1 - exact_rounds) * gossiped + exact_rounds * (sync->nodes > 1) * sizeof(float);
    bytes->within_group =
        allreduce_bytes(members) + gathered * (members - 1) / members / spec->every;
}

static double sent_bytes(const Rumor__V1__RankPlan *rank, Rumor__V1__Transfer *const *transfers,
                         size_t count)
{
    double values = 0;
    for (size_t i = 0; i < count; i++) {
        if (transfers[i]->send) {
            values += (double)transfers[i]->rows * rank->buffers[transfers[i]->buffer]->columns;
        }
    }
    return values * sizeof(float);
}

static double count_values(const Rumor__V1__Weight *weight)
{
    return (double)weight->shape[0] * (weight->n_shape > 1 ? weight->shape[1] : 1);
}

static double count_parameters(const Rumor__V1__RankPlan *rank, bool only_replicated)
{
    double parameters = 0;
    for (size_t i = 0; i < rank->n_weights; i++) {
        const Rumor__V1__Weight *weight = rank->weights[i];
        if (weight->replicated || !only_replicated) {
            parameters += count_values(weight);
        }
    }
    return parameters;
}

/* What one rank, with its likes in its group, sends to other nodes. */
static double bytes_between_nodes(const Rumor__V1__JobSpec *job, const Rumor__V1__SyncTraffic *sync,
                                  const Rumor__V1__RankPlan *rank)
{
    double bytes = 0;
    for (size_t i = 0; i < rank->n_weights; i++) {
        const Rumor__V1__Weight *weight = rank->weights[i];
        const Rumor__V1__GroupSpec *own = rumor_optimizer_own_group(job->optimizer, weight->name);
        bytes += count_values(weight) *
                 (own ? allreduce_bytes(own->size) * job->sync->group->size : sync->between_nodes);
    }
    return bytes;
}

static void count_traffic(const Rumor__V1__JobSpec *job, Rumor__V1__Plan *plan,
                          const Rumor__V1__RankPlan *rank)
{
    Rumor__V1__RankTraffic *traffic = rank->traffic;
    for (size_t i = 0; i < rank->n_tasks; i++) {
        traffic->boxing += sent_bytes(rank, rank->tasks[i]->transfers, rank->tasks[i]->n_transfers);
    }
    for (size_t i = 0; i < rank->n_routes; i++) {
        traffic->boxing +=
            sent_bytes(rank, rank->routes[i]->transfers, rank->routes[i]->n_transfers);
    }
    traffic->boxing *= job->train->micro_batches;
    traffic->replicated =
        count_parameters(rank, true) * allreduce_bytes(rumor_axis_size(job->grid, "model"));
    const Rumor__V1__SyncTraffic *sync = plan->bytes_per_parameter;
    double parameters = count_parameters(rank, false);
    double between_nodes = bytes_between_nodes(job, sync, rank);
    traffic->sync = between_nodes / job->sync->group->size + parameters * sync->within_group;
    traffic->total = traffic->boxing + traffic->replicated + traffic->sync;
    /* Each `model` rank exchanges its own copy of a replicated weight. */
    plan->node_bytes += between_nodes;
    plan->allreduce_bytes += parameters * sync->allreduce;
}

/* For each parameter. */
static double box_bytes(const struct sync_shape *sync)
{
    const Rumor__V1__SyncSpec *spec = sync->spec;
    double value_bytes = rumor_wire_value_bytes(sync->wire);
    if (sync->traits->lock_step) {
        return sync->wire == rumor_wires ? 0 : 2 * value_bytes;
    }
    if (rumor_traits_can(sync->traits, RUMOR_ABILITY_STREAM)) {
        return (double)sizeof(float) / sync->nodes + STREAM_BOXES * value_bytes / spec->every;
    }
    double fragments = fmax(spec->fragments, 1);
    double under_way = 2 * ceil((spec->staleness + 1.0) * fragments / (2.0 * spec->every));
    return sync->inboxes > 0 ? (1 + sync->inboxes) * value_bytes * fmin(under_way / fragments, 1)
                             : 0;
}

/* One fp32 copy is the buffer for reductions, or else holds gossip's boxes. */
static double sync_memory(const struct sync_shape *sync, bool has_replicated, double parameters)
{
    double copy = parameters * sizeof(float);
    double boxes = parameters * box_bytes(sync);
    bool reduces = sync->reduces_gradients || sync->averages || has_replicated;
    double slice = fmin(fmax(SLICE_SHARE * copy, LEAST_SLICE_BYTES), copy);
    return slice + (reduces ? copy + boxes : fmax(copy, boxes)) +
           (sync->spec->outer ? 2 * copy : 0);
}

static void count_memory(const struct sync_shape *sync, const Rumor__V1__OptimizerPlan *optimizer,
                         const Rumor__V1__RankPlan *rank)
{
    Rumor__V1__RankMemory *memory = rank->memory;
    double parameters = count_parameters(rank, false);
    memory->weights = parameters * sizeof(float);
    memory->gradients = memory->weights;
    memory->optimizer = parameters * optimizer->state_bytes;
    memory->activations =
        (double)rank->slots * (double)rank->slot_bytes + (double)rank->scratch_bytes;
    memory->sync = sync_memory(sync, count_parameters(rank, true) > 0, parameters);
    memory->total = memory->weights + memory->gradients + memory->optimizer + memory->activations +
                    memory->sync;
}

static rumor_status lower_optimizer(rumor_arena *arena, const Rumor__V1__JobSpec *job,
                                    const struct sync_shape *sync, Rumor__V1__Plan *plan,
                                    rumor_error *err)
{
    rumor_optimizer_setting setting = {
        .micro_batches = job->train ? job->train->micro_batches : 1,
        .weights = RUMOR_FP32,
        .weights_untouched = job->model != NULL,
        .reduces = sync->reduces_gradients,
        .inboxes = sync->inboxes,
        .wire = sync->wire->dtype,
    };
    for (size_t i = 0; i < plan->n_ranks; i++) {
        setting.reduces |= count_parameters(plan->ranks[i], true) > 0;
    }
    return rumor_optimizer_lower(arena, job->optimizer, &setting, &plan->optimizer, err);
}

rumor_status rumor_plan_add_costs(rumor_arena *arena, rumor_arena *scratch,
                                  const Rumor__V1__JobSpec *spec, Rumor__V1__Plan *plan,
                                  rumor_error *err)
{
    Rumor__V1__JobSpec concrete = *spec;
    plan->automatic = rumor_sync_is_auto(spec->sync);
    if (!plan->sync) {
        rumor_setting first = rumor_choice_first();
        plan->sync = plan->automatic ? rumor_choice_spell_out(arena, NULL, &first) : spec->sync;
    }
    if (!plan->sync) {
        return rumor_fail_memory(err, "a plan's costs");
    }
    concrete.sync = plan->sync;
    spec = &concrete;
    plan->node_bytes = plan->allreduce_bytes = 0;
    struct sync_shape sync;
    RUMOR_TRY(find_sync_shape(scratch, spec, &sync, err));
    plan->bytes_per_parameter = rumor_message_new(arena, &rumor__v1__sync_traffic__descriptor);
    if (!plan->bytes_per_parameter) {
        return rumor_fail_memory(err, "a plan's costs");
    }
    count_sync_bytes(&sync, plan->bytes_per_parameter);
    if (!spec->optimizer) {
        return RUMOR_OK;
    }
    RUMOR_TRY(lower_optimizer(arena, spec, &sync, plan, err));
    for (size_t i = 0; i < plan->n_ranks; i++) {
        Rumor__V1__RankPlan *rank = plan->ranks[i];
        rank->memory = rumor_message_new(arena, &rumor__v1__rank_memory__descriptor);
        rank->traffic = rumor_message_new(arena, &rumor__v1__rank_traffic__descriptor);
        if (!rank->memory || !rank->traffic) {
            return rumor_fail_memory(err, "a plan's costs");
        }
        count_memory(&sync, plan->optimizer, rank);
        count_traffic(spec, plan, rank);
    }
    return RUMOR_OK;
}

rumor_status rumor_plan_price(rumor_arena *scratch, const Rumor__V1__JobSpec *spec,
                              double parameters, Rumor__V1__SyncForecast *forecast,
                              rumor_error *err)
{
    Rumor__V1__JobSpec job = *spec;
    job.sync = forecast->sync;
    struct sync_shape sync;
    RUMOR_TRY(find_sync_shape(scratch, &job, &sync, err));
    Rumor__V1__SyncTraffic bytes = RUMOR__V1__SYNC_TRAFFIC__INIT;
    count_sync_bytes(&sync, &bytes);
    forecast->sent_bytes = bytes.between_nodes;
    forecast->memory_bytes = sync_memory(&sync, false, parameters) / parameters;
    return RUMOR_OK;
}
