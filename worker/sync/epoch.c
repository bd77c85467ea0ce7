/* The training thread's way from one epoch into the next. It runs only between steps. */
#include <math.h>

#include "common/grid_message.h"
#include "common/macros.h"
#include "common/placement.h"
#include "worker/sync/worker.h"

/* Enough to cover a change of epoch, and too few for the replicas to drift apart. */
enum { SOLO_STEPS = 16, SLICE_MS = 100 };

rumor_status rumor_epoch_adopt_grid(rumor_worker *worker, const Rumor__V1__GridSpec *spec,
                                    rumor_error *err)
{
    uint32_t replicas = rumor_axis_size(spec, "data");
    if (replicas == worker->origin.replicas) {
        return RUMOR_OK;
    }
    rumor_grid_version *version = RUMOR_NEW(&worker->arena, rumor_grid_version, 1);
    if (!version) {
        return rumor_fail_memory(err, "the grid");
    }
    RUMOR_TRY(rumor_grid_from_spec(spec, &version->grid, err));
    version->older = worker->grids;
    worker->grids = version;
    worker->origin.replicas = replicas;
    return RUMOR_OK;
}

void rumor_epoch_plan_round(rumor_worker *worker)
{
    uint32_t every = worker->method.every;
    worker->epoch.next_round_step = (worker->state.progress.step / every + 1) * every;
}

static bool trains(const Rumor__V1__Assignment *assignment)
{
    return assignment->mixes && assignment->purpose == RUMOR__V1__PURPOSE__PURPOSE_TRAIN;
}

/* Above any number of replicas. */
static const double REPLICAS_RADIX = 1 << 20;

/* What members compare as they enter. Of each, the highest counts. */
typedef struct {
    double step;
    double round;
    double round_pending;
    double planned_step;
    double planned_round;
    double fell_back; /* to an older checkpoint than the one that the coordinator planned with */
    double resizes_and_replicas;
    double stretch_step;
    double stretch_batches;
    double negated_magnitude;
} starting_point;

/* No survivor's model has anything of a step from this one on, so the new size starts here. */
static rumor_stretch stretch_from(const starting_point *start, uint32_t replicas)
{
    rumor_stretch latest = {.resizes = (uint32_t)(start->resizes_and_replicas / REPLICAS_RADIX),
                            .replicas = (uint32_t)fmod(start->resizes_and_replicas, REPLICAS_RADIX),
                            .first_step = (uint32_t)start->stretch_step,
                            .batches = (uint64_t)start->stretch_batches};
    if (latest.replicas == replicas) {
        return latest;
    }
    uint32_t step = (uint32_t)start->step;
    return (rumor_stretch){latest.resizes + 1, replicas, step,
                           rumor_stretch_batches(&latest, step)};
}

/* Steps taken alone and checkpoints are unknown to the coordinator. Going on from the highest step
 * keeps everyone on one schedule, with rounds and checkpoints at the same steps. */
static rumor_status agree_on_start(rumor_worker *worker, void *stream, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = worker->epoch.assignment;
    rumor_state *state = &worker->state;
    const Rumor__V1__Progress *start = assignment->start;
    const rumor_stretch *stretch = &state->stretch;
    /* A new process may have loaded weights that had just run away, so it asks what is usual. */
    rumor_magnitude *magnitude = &worker->magnitude;
    bool is_new = magnitude->usual == 0;
    if (is_new) {
        RUMOR_TRY(rumor_guard_measure(worker, stream, err));
    }
    starting_point highest = {
        .step = state->progress.step,
        .round = state->progress.round,
        .round_pending = state->round_pending,
        .planned_step = start ? start->step : 0,
        .planned_round = start ? start->round : 0,
        .fell_back = worker->saving.fell_back_epoch == worker->epoch.number,
        .resizes_and_replicas = stretch->resizes * REPLICAS_RADIX + stretch->replicas,
        .stretch_step = stretch->first_step,
        .stretch_batches = (double)stretch->batches,
        .negated_magnitude = is_new ? -magnitude->now : -magnitude->usual,
    };
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, &highest, sizeof highest / sizeof(double)};
    RUMOR_TRY(rumor_sync_reduce(worker, assignment->replicas, &part, 1, stream, err));
    if (is_new) {
        magnitude->usual = fmaxf((float)-highest.negated_magnitude, 1);
    }
    RUMOR_TRY(rumor_sync_reduce(worker, assignment->replica, &part, 1, stream, err));
    if (highest.fell_back == 0) {
        highest.step = fmax(highest.step, highest.planned_step);
        highest.round = fmax(highest.round, highest.planned_round);
    }
    rumor_progress progress = {.outer_steps = state->progress.outer_steps,
                               .step = (uint32_t)highest.step,
                               .round = (uint32_t)highest.round};
    RUMOR_TRY(rumor_sync_commit(worker, progress, err));
    state->round_pending = highest.round_pending != 0;
    state->stretch = stretch_from(&highest, worker->origin.replicas);
    rumor_epoch_plan_round(worker);
    return RUMOR_OK;
}

static rumor_status do_work(rumor_worker *worker, void *stream, Rumor__V1__Result *result,
                            rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = worker->epoch.assignment;
    RUMOR_TRY(rumor_heal(worker, stream, err));
    if (!assignment->mixes) {
        return RUMOR_OK;
    }
    RUMOR_TRY(agree_on_start(worker, stream, err));
    result->steps = worker->state.progress.step;
    switch (assignment->purpose) {
    case RUMOR__V1__PURPOSE__PURPOSE_MEAN:
        return rumor_final_mean_take(worker, stream, result, err);
    case RUMOR__V1__PURPOSE__PURPOSE_PUBLISH:
        return rumor_publish(worker, stream, result, err);
    default:
        return RUMOR_OK;
    }
}

static rumor_status enter(rumor_worker *worker, uint32_t number, void *stream, rumor_error *err)
{
    rumor_epoch *epoch = &worker->epoch;
    epoch->number = number;
    epoch->is_ready = false;
    const Rumor__V1__Assignment *assignment =
        rumor_control_take_assignment(worker->control, number, &epoch->arena);
    if (!assignment) {
        return rumor_sync_interrupt(worker, err);
    }
    epoch->assignment = assignment;
    epoch->node_is_idle = worker->finish.has_finished && !worker->method.shares_gradients;
    epoch->job_is_idle = false;
    epoch->aligned_step = -1;
    worker->state.weight = 1;
    worker->finish.mean_epoch = 0;
    worker->origin.live = assignment->live;
    worker->is_leader = assignment->mixes && assignment->leader == worker->seat->rank;
    worker->solo_steps_left = 0;
    RUMOR_TRY(rumor_epoch_adopt_grid(worker, assignment->grid, err));
    RUMOR_TRY(rumor_gossip_begin_epoch(worker, err));

    Rumor__V1__Result result = RUMOR__V1__RESULT__INIT;
    RUMOR_TRY(do_work(worker, stream, &result, err));
    if (!rumor_control_commit_done(worker->control, number, assignment->mixes, &result)) {
        return rumor_sync_interrupt(worker, err);
    }
    worker->holding = worker->has_held = true;
    epoch->is_ready = true;
    if (!trains(assignment)) {
        return RUMOR_OK;
    }
    worker->has_mixed = true;
    worker->solo_steps_left = SOLO_STEPS;
    bool owes_round = worker->state.round_pending && worker->method.algorithm != RUMOR_ALLREDUCE;
    return owes_round ? rumor_step_start_round(worker, stream, err) : RUMOR_OK;
}

bool rumor_epoch_is_visiting(const rumor_worker *worker)
{
    return worker->warming_up && !worker->has_mixed;
}

static bool has_work(const rumor_worker *worker, const rumor_view *view)
{
    const rumor_epoch *epoch = &worker->epoch;
    if (!worker->holding) {
        return false;
    }
    if (rumor_epoch_is_visiting(worker)) {
        return true;
    }
    if (epoch->is_ready && view->up_epoch == epoch->number) {
        bool owes_report = worker->finish.has_finished && !worker->finish.is_reported;
        return trains(epoch->assignment) && (!epoch->job_is_idle || owes_report);
    }
    bool steps_alone =
        !worker->method.needs_peers && !worker->calls_collectives && !worker->finish.has_finished;
    return steps_alone && worker->solo_steps_left > 0 && !view->paused;
}

/* While the coordinator answers, the job's own timeouts bound this wait. */
static rumor_status sleep_on(rumor_worker *worker, const rumor_view *view, void *stream,
                             rumor_error *err)
{
    const Rumor__V1__Timeouts *timeouts = worker->seat->spec->timeouts;
    if ((double)view->silent_ms > timeouts->join_seconds * 1000) {
        return rumor_control_explain(worker->control, err);
    }
    /* With nothing else to do, it costs nothing to be ready for the worst. */
    if ((double)view->silent_ms > timeouts->lease_seconds * 1000 ||
        view->refusals != worker->heeded_refusals) {
        worker->heeded_refusals = view->refusals;
        rumor_leaving_take_precaution(worker, worker->state.progress.step, stream);
    }
    /* The job may have lost a shard, and others may have completed a checkpoint since it last
     * looked. */
    if (view->paused) {
        RUMOR_TRY(rumor_saving_offer_again(worker, err));
    }
    if (!rumor_control_should_stop(worker->control)) {
        rumor_control_await(worker->control, view, SLICE_MS);
    }
    return RUMOR_OK;
}

rumor_status rumor_epoch_await(rumor_worker *worker, void *stream, rumor_error *err)
{
    for (;;) {
        rumor_view view = rumor_control_look(worker->control);
        worker->lr_scale = view.lr_scale;
        if (view.mean_epoch != 0 && view.mean_epoch == worker->finish.mean_epoch) {
            RUMOR_TRY(rumor_final_mean_adopt(worker, stream, err));
        }
        if (view.verdict != RUMOR_OK) {
            worker->is_leader = view.leads;
            return rumor_control_explain(worker->control, err);
        }
        if (view.wants_save) {
            rumor_leaving_take_precaution(worker, view.save_step, stream);
        }
        if (view.stop_requested) {
            return rumor_fail(err, RUMOR_CANCELLED, "stopped on request at step %u",
                              worker->state.progress.step);
        }
        if (view.up_epoch != 0 && view.up_epoch != worker->epoch.number) {
            rumor_status status = enter(worker, view.up_epoch, stream, err);
            RUMOR_TRY(status == RUMOR_INTERRUPTED ? RUMOR_OK : status);
        } else if (has_work(worker, &view)) {
            return RUMOR_OK;
        } else {
            RUMOR_TRY(sleep_on(worker, &view, stream, err));
        }
    }
}
