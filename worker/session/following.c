/* The training thread's way from one epoch into the next. It runs only between steps. */
#include <string.h>

#include "common/grid_message.h"
#include "common/placement.h"
#include "worker/session/internal.h"

enum { SLICE_MS = 100 };

/* The caller may still use a grid that a resize has replaced. */
struct rumor_grid_version {
    rumor_grid *grid;
    struct rumor_grid_version *older;
};

static rumor_status adopt_grid(rumor_worker *worker, const Rumor__V1__GridSpec *spec,
                               rumor_error *err)
{
    uint32_t replicas = rumor_axis_size(spec, "data");
    if (replicas == worker->origin.replicas) {
        return RUMOR_OK;
    }
    struct rumor_grid_version *version = RUMOR_NEW(&worker->arena, struct rumor_grid_version, 1);
    if (!version) {
        return rumor_fail_memory(err, "the grid");
    }
    RUMOR_TRY(rumor_grid_from_spec(spec, &version->grid, err));
    version->older = worker->grids;
    worker->grids = version;
    worker->origin.replicas = replicas;
    return RUMOR_OK;
}

const rumor_grid *rumor_worker_grid(const rumor_worker *worker)
{
    return worker->grids->grid;
}

void rumor_session_free_grids(rumor_worker *worker)
{
    for (struct rumor_grid_version *version = worker->grids; version; version = version->older) {
        rumor_grid_destroy(version->grid);
    }
}

rumor_status rumor_session_take_place(rumor_worker *worker, rumor_error *err)
{
    const Rumor__V1__GridSpec *grid = worker->seat->spec->grid;
    uint32_t rank = worker->seat->rank;
    const char *sharding = "";
    for (size_t i = 0; sharding && i < grid->n_axes; i++) {
        if (grid->dims[i] > 1 && strcmp(grid->axes[i], "data") != 0) {
            sharding = rumor_arena_printf(&worker->arena, "%s%s%s=%u", sharding,
                                          *sharding ? "," : "", grid->axes[i], grid->dims[i]);
        }
    }
    worker->origin = (rumor_origin){.rank = rank,
                                    .replica = rumor_axis_index(grid, "data", rank),
                                    .shard = rumor_shard_of(grid, rank),
                                    .shards = rumor_shard_count(grid),
                                    .sharding = sharding};
    return sharding ? adopt_grid(worker, grid, err) : rumor_fail_memory(err, "the grid");
}

static bool trains(const Rumor__V1__Assignment *assignment)
{
    return assignment->mixes && assignment->purpose == RUMOR__V1__PURPOSE__PURPOSE_TRAIN;
}

static rumor_status enter(rumor_worker *worker, uint32_t epoch, void *stream, rumor_error *err)
{
    RUMOR_TRY(rumor_channel_enter(worker->channel, epoch, err));
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(worker->channel);
    if (assignment->borrowing) {
        /* It has got the mean in an earlier epoch, as the coordinator is about to hear. */
        return rumor_channel_interrupt(worker->channel, err);
    }
    worker->averaging.ended_round = false;
    RUMOR_TRY(rumor_session_open_loans(worker, err));
    worker->origin.live = assignment->live;
    worker->origin.is_leader = assignment->mixes && assignment->leader == worker->seat->rank;
    RUMOR_TRY(adopt_grid(worker, assignment->grid, err));
    RUMOR_TRY(rumor_recovery_approach(worker->recovery, stream, err));
    RUMOR_TRY(rumor_session_adopt_sync(worker, stream, err));
    RUMOR_TRY(rumor_stepper_enter(worker->stepper, stream, err));
    RUMOR_TRY(rumor_recovery_enter(worker->recovery, stream, err));
    if (trains(assignment) && assignment->probes) {
        RUMOR_TRY(rumor_session_probe(worker, stream, err));
    }
    return trains(assignment) ? rumor_stepper_begin(worker->stepper, stream, err) : RUMOR_OK;
}

static bool has_work(const rumor_worker *worker, const rumor_view *view)
{
    if (!rumor_recovery_look(worker->recovery).holds) {
        return false;
    }
    if (view->is_visitor) {
        return true;
    }
    if (rumor_channel_is_open(worker->channel) &&
        view->up_epoch == rumor_channel_epoch(worker->channel)) {
        return trains(rumor_channel_assignment(worker->channel)) &&
               (worker->phase != RUMOR_SERVING ||
                rumor_stepper_duty(worker->stepper) != RUMOR_DUTY_NONE);
    }
    return rumor_stepper_may_step_alone(worker->stepper) && !view->paused;
}

/* While the coordinator answers, the job's own timeouts bound this wait. */
static rumor_status sleep_on(rumor_worker *worker, const rumor_view *view, void *stream,
                             rumor_error *err)
{
    if ((double)view->silent_ms > worker->seat->spec->timeouts->join_seconds * 1000) {
        return rumor_control_explain(worker->control, err);
    }
    rumor_recovery_bide(worker->recovery, view, stream);
    if (!rumor_control_should_stop(worker->control)) {
        rumor_control_await(worker->control, view, SLICE_MS);
    }
    return RUMOR_OK;
}

rumor_status rumor_session_follow(rumor_worker *worker, void *stream, rumor_error *err)
{
    for (;;) {
        rumor_view view = rumor_control_look(worker->control);
        rumor_stepper_scale_rate(worker->stepper, view.lr_scale);
        RUMOR_TRY(rumor_recovery_follow(worker->recovery, &view, stream, err));
        RUMOR_TRY(rumor_recovery_heed_guard(worker->recovery, err));
        if (view.verdict != RUMOR_OK) {
            worker->origin.is_leader = view.leads;
            return rumor_control_explain(worker->control, err);
        }
        if (view.stop_requested) {
            return rumor_fail(err, RUMOR_CANCELLED, "stopped on request at step %u",
                              rumor_channel_progress(worker->channel).step);
        }
        rumor_status lent = rumor_channel_is_open(worker->channel)
                                ? rumor_session_lend(worker, stream, err)
                                : RUMOR_OK;
        RUMOR_TRY(lent == RUMOR_INTERRUPTED ? RUMOR_OK : lent);
        if (view.up_epoch != 0 && view.up_epoch != rumor_channel_epoch(worker->channel)) {
            rumor_status status = enter(worker, view.up_epoch, stream, err);
            RUMOR_TRY(status == RUMOR_INTERRUPTED ? RUMOR_OK : status);
        } else if (rumor_recovery_is_fed(worker->recovery, &view)) {
            rumor_status status = rumor_recovery_take_feeds(worker->recovery, stream, err);
            RUMOR_TRY(status == RUMOR_INTERRUPTED ? RUMOR_OK : status);
        } else if (view.rest != 0) {
            rumor_control_rest(worker->control);
        } else if (has_work(worker, &view)) {
            rumor_status status = rumor_recovery_feed_others(worker->recovery, stream, err);
            if (status != RUMOR_INTERRUPTED) {
                return status;
            }
        } else {
            RUMOR_TRY(sleep_on(worker, &view, stream, err));
        }
    }
}

static rumor_status enter_and_lend(rumor_worker *worker, rumor_error *err)
{
    uint32_t epoch = rumor_control_look(worker->control).up_epoch;
    if (epoch != 0 && epoch != rumor_channel_epoch(worker->channel)) {
        RUMOR_TRY(enter(worker, epoch, worker->stream, err));
    }
    return rumor_channel_is_open(worker->channel)
               ? rumor_session_lend_now(worker, worker->stream, err)
               : RUMOR_OK;
}

/* The coordinator asks this only of workers that mix their models, whose steps no epoch spoils. */
rumor_status rumor_session_serve_in_meeting(rumor_worker *worker, rumor_error *err)
{
    if (worker->averaging.is_on ||
        (worker->phase != RUMOR_READY && worker->phase != RUMOR_STEPPING)) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_call_begin(worker, RUMOR_OUTSIDE_HOOKS, err));
    rumor_error problem = {0};
    rumor_status status = enter_and_lend(worker, &problem);
    return rumor_call_end(worker, status == RUMOR_INTERRUPTED ? RUMOR_OK : status, &problem, err);
}
