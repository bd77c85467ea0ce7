/* The caller's own transfers within a step: rumor_worker_allreduce, and those of a declared model.
 */
#include <string.h>

#include "common/suggest.h"
#include "worker/session/declared.h"
#include "worker/session/internal.h"

/* In place of an axis: the replicas that share gradients. */
static const size_t SHARERS = SIZE_MAX;

static const Rumor__V1__Team *team_along(const rumor_worker *worker, size_t axis)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(worker->channel);
    if (axis != SHARERS) {
        return assignment->axes[axis];
    }
    return worker->sync.traits->lock_step ? assignment->replicas : assignment->group;
}

static rumor_status reduce_along(rumor_worker *worker, size_t axis, const rumor_reduce_part *part,
                                 void *stream, uint32_t *ranks, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(worker->channel);
    if (axis == SHARERS && !worker->sync.shares_gradients) {
        *ranks = 1;
        return RUMOR_OK;
    }
    rumor_stepper_stop_stepping_alone(worker->stepper, axis != SHARERS);
    if (rumor_control_look(worker->control).is_visitor) {
        *ranks = 1;
        return RUMOR_OK;
    }
    if (!rumor_channel_is_open(worker->channel) || !assignment->mixes) {
        return rumor_channel_interrupt(worker->channel, err);
    }
    const Rumor__V1__Team *team = team_along(worker, axis);
    *ranks = team->size;
    if (*ranks > 1 && worker->phase == RUMOR_STEPPING && worker->call_depth == 1 &&
        !worker->averaging.is_on) {
        worker->averaging.has_sent_early = true;
        RUMOR_TRY(rumor_gradients_make_way(rumor_stepper_gradients(worker->stepper), stream, err));
    }
    return rumor_channel_reduce(worker->channel, team, part, 1, stream, err);
}

rumor_status rumor_worker_allreduce(rumor_worker *worker, const char *axis, float *values,
                                    size_t count, void *stream, uint32_t *ranks, rumor_error *err)
{
    const Rumor__V1__GridSpec *grid = worker->seat->spec->grid;
    size_t position = SHARERS;
    if (axis) {
        RUMOR_TRY(rumor_choose("all-reduce", "axis", axis, (const void *)grid->axes, grid->n_axes,
                               sizeof(char *), &position, err));
    }
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(worker->channel);
    bool is_over_data = axis && strcmp(grid->axes[position], "data") == 0;
    bool skips_steps = is_over_data && worker->sync.staleness > 1;
    if (skips_steps && !(assignment && assignment->sync_is_automatic)) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "at a staleness above 1 replicas skip steps, so they cannot all-reduce");
    }
    if (worker->phase == RUMOR_AWAY && !worker->averaging.has_lost_seat) {
        return rumor_fail(err, RUMOR_PRECONDITION, "a worker that is away cannot all-reduce");
    }
    RUMOR_TRY(rumor_call_begin(worker, RUMOR_ONCE_JOINED, err));
    rumor_error problem = {0};
    rumor_reduce_part part = {.reduction = RUMOR_SUM_FLOATS, .count = count};
    part.data = values;
    uint32_t members = 0;
    if (is_over_data) {
        rumor_worker_keep_lock_step(worker, "the program all-reduces over `data`");
    }
    if (skips_steps) {
        /* `auto` now goes to lock step, where the step begins again. */
        (void)rumor_channel_interrupt(worker->channel, NULL);
    }
    rumor_status status = reduce_along(worker, position, &part, stream, &members, &problem);
    if (ranks) {
        *ranks = members;
    }
    return rumor_call_end(worker, status, &problem, err);
}

rumor_status rumor_worker_post(rumor_worker *worker, const rumor_transfer *transfers, size_t count,
                               void *stream, rumor_ticket *ticket, rumor_error *err)
{
    return rumor_channel_post_unconfirmed(worker->channel, transfers, count, stream, ticket, err);
}

rumor_status rumor_worker_wait(rumor_worker *worker, rumor_ticket ticket, rumor_error *err)
{
    RUMOR_TRY(rumor_call_begin(worker, RUMOR_ONCE_JOINED, err));
    rumor_error problem = {0};
    return rumor_call_end(worker, rumor_channel_wait(worker->channel, ticket, &problem), &problem,
                          err);
}

rumor_status rumor_worker_confirm(rumor_worker *worker, void *stream, rumor_error *err)
{
    if (worker->device.is_host || !worker->sync.is_sharded) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_call_begin(worker, RUMOR_ONCE_JOINED, err));
    rumor_error problem = {0};
    double nothing = 0;
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, &nothing, 1};
    const Rumor__V1__Team *replica = rumor_channel_assignment(worker->channel)->replica;
    rumor_status status =
        rumor_channel_reduce(worker->channel, replica, &part, 1, stream, &problem);
    return rumor_call_end(worker, status, &problem, err);
}

rumor_status rumor_worker_pool_alarms(rumor_worker *worker, void *stream, rumor_error *err)
{
    if (!worker->sync.is_sharded) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_call_begin(worker, RUMOR_ONCE_JOINED, err));
    rumor_error problem = {0};
    return rumor_call_end(worker, rumor_recovery_pool_alarms(worker->recovery, stream, &problem),
                          &problem, err);
}
