/* The public calls of the training loop. */
#include "common/clock.h"
#include "worker/optim/sources.h"
#include "worker/session/internal.h"

/* A clock that stands still while the worker waits for a peer. */
static double own_seconds(const rumor_worker *worker)
{
    return rumor_now_seconds() - rumor_meter_wait_seconds(rumor_control_meter(worker->control));
}

static rumor_status time_step(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_pace *pace = &worker->pace;
    if (rumor_pace_needs_idle_device(pace)) {
        RUMOR_TRY(worker->device.ops->synchronize(&worker->device, stream, err));
    }
    worker->steps_that_could_overlap +=
        rumor_gradients_overlap(rumor_stepper_gradients(worker->stepper));
    if (rumor_pace_count_step(pace, own_seconds(worker))) {
        bool hides_nothing = (worker->steps_that_could_overlap > 1 && !worker->has_announced) ||
                             rumor_engine_accumulates(worker->kit.optimizer);
        rumor_control_set_pace(worker->control, pace->step_seconds, pace->is_steady, hides_nothing);
    }
    return RUMOR_OK;
}

static rumor_status get_ready(rumor_worker *worker, bool is_visitor, void *stream, rumor_error *err)
{
    RUMOR_TRY(is_visitor ? RUMOR_OK : rumor_stepper_align(worker->stepper, stream, err));
    return rumor_recovery_before_step(worker->recovery, stream, err);
}

static void hand_out_step(rumor_worker *worker, bool is_visitor)
{
    rumor_channel *channel = worker->channel;
    if (is_visitor || !worker->sync.needs_peers || rumor_channel_assignment(channel)->live == 1) {
        rumor_channel_agree(channel, rumor_channel_heard(channel));
    }
    worker->has_stopped = rumor_channel_agreed(channel).stops_training != 0;
    rumor_control_begin_turns(worker->control, rumor_channel_progress(channel).step);
    rumor_session_move(worker, is_visitor ? RUMOR_WARMING_UP : RUMOR_STEPPING);
}

static rumor_status begin_step(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_control_end_turns(worker->control);
    rumor_session_tell_world(worker, RUMOR_WORLD_ASKS_FOR_STEP);
    rumor_session_move(worker, RUMOR_CATCHING_UP);
    for (;;) {
        rumor_pace_pause(&worker->pace, own_seconds(worker));
        RUMOR_TRY(rumor_session_follow(worker, stream, err));
        rumor_pace_resume(&worker->pace, own_seconds(worker));
        bool is_visitor = rumor_control_look(worker->control).is_visitor;
        rumor_status status = get_ready(worker, is_visitor, stream, err);
        if (status == RUMOR_OK) {
            hand_out_step(worker, is_visitor);
        }
        if (status != RUMOR_INTERRUPTED) {
            return status;
        }
    }
}

rumor_status rumor_worker_next(rumor_worker *worker, void *stream, uint32_t *step, rumor_error *err)
{
    RUMOR_TRY(rumor_call_begin_on(worker, RUMOR_OUTSIDE_HOOKS, stream, err));
    if (rumor_phase_is_in_step(worker->phase)) {
        rumor_engine_discard(worker->kit.optimizer);
        rumor_pace_forget(&worker->pace);
    }
    rumor_error problem = {0};
    rumor_status status = begin_step(worker, stream, &problem);
    if (step) {
        *step = worker->has_stopped ? RUMOR_NO_MORE_STEPS
                                    : rumor_channel_progress(worker->channel).step;
    }
    return rumor_call_end(worker, status, &problem, err);
}

static rumor_status take_step(rumor_worker *worker, void *stream, rumor_error *err)
{
    uint32_t heals = rumor_recovery_look(worker->recovery).heals;
    bool had_stopped = worker->has_stopped;
    if (!rumor_phase_is_in_step(worker->phase)) {
        RUMOR_TRY(begin_step(worker, stream, err));
    }
    rumor_session_tell_world(worker, RUMOR_WORLD_UPDATES);
    /* A heal outdates the gradients, and after a stop the others take no more. A step that is not
     * taken is simply started again. */
    bool applies = worker->phase == RUMOR_STEPPING &&
                   rumor_recovery_look(worker->recovery).heals == heals &&
                   worker->has_stopped == had_stopped;
    rumor_step_report report = {0};
    uint32_t round = rumor_channel_progress(worker->channel).round;
    rumor_status status =
        applies ? rumor_stepper_step(worker->stepper, stream, &report, err) : RUMOR_OK;
    worker->averaging.has_sent_early &= !applies;
    worker->averaging.ended_round = rumor_channel_progress(worker->channel).round != round;
    if (report.is_taken) {
        rumor_meter_add_step(rumor_control_meter(worker->control), report.rate,
                             report.disagreement);
    }
    if (report.is_half_applied) {
        rumor_recovery_note_half_step(worker->recovery);
    }
    rumor_engine_discard(worker->kit.optimizer);
    rumor_control_set_warm(worker->control);
    RUMOR_TRY(status == RUMOR_INTERRUPTED ? RUMOR_OK : status);
    rumor_session_move(worker, RUMOR_READY);
    if (report.is_taken) {
        RUMOR_TRY(time_step(worker, stream, err));
    } else {
        rumor_pace_forget(&worker->pace);
    }
    return rumor_recovery_heed_guard(worker->recovery, err);
}

rumor_status rumor_worker_step(rumor_worker *worker, void *stream, rumor_error *err)
{
    RUMOR_TRY(rumor_call_begin_on(worker, RUMOR_OUTSIDE_HOOKS, stream, err));
    rumor_error problem = {0};
    return rumor_call_end(worker, take_step(worker, stream, &problem), &problem, err);
}

/* A hook, such as an evaluation that is also used during training, keeps nobody waiting by this. */
static bool is_in_hook(const rumor_worker *worker)
{
    return worker->call_depth > 1;
}

rumor_status rumor_worker_away(rumor_worker *worker, rumor_error *err)
{
    RUMOR_TRY(rumor_call_begin(worker, RUMOR_ONCE_JOINED, err));
    if (!is_in_hook(worker)) {
        /* Steps from the model that it left with would be thrown away. */
        rumor_stepper_stop_stepping_alone(worker->stepper, false);
        rumor_pace_forget(&worker->pace);
        rumor_session_move(worker, RUMOR_AWAY);
    }
    return rumor_call_end(worker, RUMOR_OK, NULL, err);
}

static rumor_status come_back(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_session_move(worker, RUMOR_CATCHING_UP);
    RUMOR_TRY(rumor_session_follow(worker, stream, err));
    rumor_session_move(worker, RUMOR_READY);
    return RUMOR_OK;
}

rumor_status rumor_worker_back(rumor_worker *worker, void *stream, rumor_error *err)
{
    RUMOR_TRY(rumor_call_begin_on(worker, RUMOR_ONCE_JOINED, stream, err));
    rumor_error problem = {0};
    bool stays = is_in_hook(worker) || worker->averaging.is_on;
    rumor_status status = stays ? RUMOR_OK : come_back(worker, stream, &problem);
    return rumor_call_end(worker, status, &problem, err);
}
