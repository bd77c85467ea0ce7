/* Gradients that several ranks share: those of a group, of `allreduce` and of replicated tensors.
 */
#include <string.h>

#include "common/macros.h"
#include "worker/sync/worker.h"

/* The place of `model` among the grid's axes, if this rank has gradients to sum along it. */
static int replicating_axis(const rumor_worker *worker)
{
    const rumor_engine_layout *layout = worker->state.layout;
    const Rumor__V1__GridSpec *grid = worker->seat->spec->grid;
    bool replicates = false;
    for (size_t i = 0; i < layout->range_count; i++) {
        replicates |= layout->ranges[i].replicated;
    }
    for (size_t axis = 0; replicates && axis < grid->n_axes; axis++) {
        if (grid->dims[axis] > 1 && strcmp(grid->axes[axis], "model") == 0) {
            return (int)axis;
        }
    }
    return -1;
}

rumor_status rumor_gradients_prepare(rumor_worker *worker, rumor_error *err)
{
    if (!worker->method.shares_gradients && replicating_axis(worker) < 0) {
        return RUMOR_OK;
    }
    const rumor_engine_layout *layout = worker->state.layout;
    rumor_tallies *tallies = &worker->tallies;
    size_t length = layout->tensor_count + 1;
    tallies->present = RUMOR_NEW(&worker->arena, double, length);
    tallies->own_tally = RUMOR_NEW(&worker->arena, double, length);
    tallies->team_tally = RUMOR_NEW(&worker->arena, double, length);
    tallies->replicas = RUMOR_NEW(&worker->arena, double, layout->range_count);
    if (!tallies->present || !tallies->own_tally || !tallies->team_tally || !tallies->replicas) {
        return rumor_fail_memory(err, "room to reduce gradients");
    }
    return RUMOR_OK;
}

const Rumor__V1__Team *rumor_gradients_replicators(const rumor_worker *worker)
{
    int axis = replicating_axis(worker);
    return axis < 0 ? NULL : worker->epoch.assignment->axes[axis];
}

/* A new rate reaches each rank at a moment of its own, but they must all take it in one step. */
static rumor_reduce_part rate_part(rumor_update *update)
{
    return (rumor_reduce_part){RUMOR_MAX_HOST_DOUBLES, &update->lr_scale, 1};
}

static rumor_reduce_part part_of(const rumor_worker *worker, const rumor_flat_range *range)
{
    return (rumor_reduce_part){RUMOR_SUM_FLOATS, worker->flat + range->begin, range->count};
}

static const Rumor__V1__Team *sharers_of(const rumor_worker *worker)
{
    const Rumor__V1__Assignment *assignment = worker->epoch.assignment;
    return worker->method.algorithm == RUMOR_ALLREDUCE ? assignment->replicas : assignment->group;
}

static rumor_status average_external(rumor_worker *worker, const rumor_flat_range *range,
                                     void *stream, rumor_error *err)
{
    rumor_optimizer *optimizer = worker->state.optimizer;
    const Rumor__V1__Team *sharers = sharers_of(worker);
    RUMOR_TRY(rumor_guard_measure(worker, stream, err));
    RUMOR_TRY(rumor_engine_export_external(optimizer, worker->flat, stream, err));
    rumor_guard_bid bid;
    rumor_reduce_part parts[] = {rumor_guard_place_bid(worker->magnitude, &bid),
                                 part_of(worker, range)};
    RUMOR_TRY(rumor_sync_reduce(worker, sharers, parts, RUMOR_COUNT(parts), stream, err));
    RUMOR_TRY(rumor_guard_judge(worker, worker->magnitude, &bid, err));
    return rumor_engine_average_external(optimizer, worker->flat, sharers->size, stream, err);
}

/* It needs no commit: whoever misses it does it again with the others in the next epoch. */
rumor_status rumor_gradients_align(rumor_worker *worker, void *stream, rumor_error *err)
{
    const rumor_engine_layout *layout = worker->state.layout;
    uint32_t step = worker->state.progress.step;
    if (!worker->method.shares_gradients || rumor_epoch_is_visiting(worker) ||
        worker->epoch.aligned_step == step || sharers_of(worker)->size < 2) {
        return RUMOR_OK;
    }
    for (size_t i = 0; i < layout->range_count; i++) {
        if (layout->ranges[i].external) {
            RUMOR_TRY(average_external(worker, &layout->ranges[i], stream, err));
        }
    }
    RUMOR_TRY(rumor_buffers_agree(worker, sharers_of(worker), step, stream, err));
    worker->epoch.aligned_step = step;
    return RUMOR_OK;
}

static rumor_status sum_replicated(rumor_worker *worker, rumor_update *update, void *stream,
                                   rumor_error *err)
{
    const rumor_engine_layout *layout = worker->state.layout;
    int axis = replicating_axis(worker);
    for (size_t i = 0; axis >= 0 && i < layout->range_count; i++) {
        if (layout->ranges[i].replicated) {
            rumor_reduce_part parts[] = {part_of(worker, &layout->ranges[i]), rate_part(update)};
            RUMOR_TRY(rumor_sync_reduce(worker, worker->epoch.assignment->axes[axis], parts, 2,
                                        stream, err));
        }
    }
    return RUMOR_OK;
}

/* The tally and the guard's bid travel with the team's first range. The tally is left in
 * `team_tally`. */
static rumor_status sum_over_team(rumor_worker *worker, const Rumor__V1__Team *team,
                                  int32_t own_group, rumor_update *update, void *stream,
                                  rumor_error *err)
{
    const rumor_engine_layout *layout = worker->state.layout;
    rumor_tallies *tallies = &worker->tallies;
    size_t length = layout->tensor_count + 1;
    memcpy(tallies->team_tally, tallies->own_tally, length * sizeof(double));
    rumor_guard_bid bid;
    rumor_reduce_part parts[4] = {{RUMOR_SUM_HOST_DOUBLES, tallies->team_tally, length},
                                  rumor_guard_place_bid(worker->magnitude, &bid),
                                  rate_part(update)};
    size_t count = 3;
    for (size_t i = 0; i < layout->range_count; i++) {
        if (layout->ranges[i].own_group == own_group && !layout->ranges[i].external) {
            parts[count++] = part_of(worker, &layout->ranges[i]);
            RUMOR_TRY(rumor_sync_reduce(worker, team, parts, count, stream, err));
            tallies->replicas[i] = RUMOR_MAX(tallies->team_tally[layout->tensor_count], 1);
            count = 0;
        }
    }
    if (count > 0) {
        RUMOR_TRY(rumor_sync_reduce(worker, team, parts, count, stream, err));
    }
    for (size_t i = 0; i < layout->tensor_count; i++) {
        if (layout->tensors[i].own_group == own_group) {
            tallies->present[i] = tallies->team_tally[i];
        }
    }
    return rumor_guard_judge(worker, worker->magnitude, &bid, err);
}

/* The caller's own optimizer needs somewhere to find a gradient that only its peers had. */
static rumor_status ask_for_gradients(const rumor_worker *worker, rumor_error *err)
{
    const rumor_hooks *hooks = &worker->state.hooks;
    const rumor_tallies *tallies = &worker->tallies;
    for (uint32_t i = 0; hooks->add_gradient && i < worker->state.layout->tensor_count; i++) {
        if (tallies->present[i] > 0 && tallies->own_tally[i] == 0) {
            RUMOR_TRY(hooks->add_gradient(hooks->context, i, err));
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_gradients_reduce(rumor_worker *worker, void *stream, rumor_update *update,
                                    uint32_t *training, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = worker->epoch.assignment;
    rumor_tallies *tallies = &worker->tallies;
    *training = !worker->finish.has_finished;
    if (!tallies->present) {
        return RUMOR_OK;
    }
    /* Gradients of weights that have gone bad are bad too. */
    const Rumor__V1__Team *sharers = sharers_of(worker);
    if (sharers->size > 1) {
        RUMOR_TRY(rumor_guard_measure(worker, stream, err));
    }
    size_t last = worker->state.layout->tensor_count;
    RUMOR_TRY(rumor_engine_gather(worker->state.optimizer, worker->finish.has_finished,
                                  worker->flat, tallies->own_tally, stream, err));
    tallies->own_tally[last] = *training;
    RUMOR_TRY(sum_replicated(worker, update, stream, err));
    for (size_t i = 0; i < assignment->n_own_groups; i++) {
        RUMOR_TRY(
            sum_over_team(worker, assignment->own_groups[i], (int32_t)i, update, stream, err));
    }
    RUMOR_TRY(sum_over_team(worker, sharers, RUMOR_COMMON_GROUP, update, stream, err));
    worker->lr_scale = update->lr_scale;
    *training = (uint32_t)tallies->team_tally[last];
    if (sharers->size > 1) {
        rumor_magnitude_settle(&worker->magnitude);
    }

    update->reduced = worker->flat;
    update->replicas = tallies->replicas;
    update->present = tallies->present;
    /* One replica's NaN must not reach the others' models. */
    update->force_check = sharers->size > 1;
    return ask_for_gradients(worker, err);
}
