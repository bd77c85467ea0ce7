/* What every public call that trains begins and ends with, and the one way out of a job. */
#include <assert.h>
#include <unistd.h>

#include "worker/session/internal.h"

void rumor_session_tell_world(rumor_worker *worker, rumor_world_event event)
{
    /* Loops that are stopped end at different steps, and what follows them must still pair up. */
    const rumor_channel *channel = worker->channel;
    bool has_stopped = rumor_channel_agreed(channel).stops_training != 0;
    rumor_world_step step = {.number = has_stopped ? RUMOR_NO_MORE_STEPS
                                                   : rumor_channel_progress(channel).step,
                             .epoch = rumor_channel_epoch(channel),
                             .in_lock_step = worker->sync.traits->lock_step,
                             .needs_peers = worker->sync.needs_peers};
    rumor_world_follow(worker->world, event, step);
}

static rumor_world_event event_of(const rumor_worker *worker)
{
    switch (worker->phase) {
    case RUMOR_CATCHING_UP:
        return RUMOR_WORLD_CATCHES_UP;
    case RUMOR_STEPPING:
        return RUMOR_WORLD_BEGINS_STEP;
    case RUMOR_WARMING_UP:
        return RUMOR_WORLD_WARMS_UP;
    case RUMOR_AWAY:
        return RUMOR_WORLD_GOES_AWAY;
    case RUMOR_DRAINING:
    case RUMOR_SERVING:
        return RUMOR_WORLD_FINISHES;
    case RUMOR_DEPARTED:
        return worker->end.code == RUMOR_OK && worker->recovery &&
                       rumor_recovery_holds_final(worker->recovery) &&
                       rumor_control_look(worker->control).verdict == RUMOR_ENDED
                   ? RUMOR_WORLD_HAS_FINISHED
                   : RUMOR_WORLD_HAS_LEFT;
    default:
        return RUMOR_WORLD_IS_READY;
    }
}

void rumor_session_move(rumor_worker *worker, rumor_phase phase)
{
    assert(rumor_phase_may_follow(worker->phase, phase));
    Rumor__V1__Activity before = rumor_phase_activity(worker->phase);
    worker->phase = phase;
    worker->averaging.has_lost_seat = false;
    rumor_session_tell_world(worker, event_of(worker));
    if (phase != RUMOR_DEPARTED && rumor_phase_activity(phase) != before) {
        rumor_control_set_activity(worker->control, rumor_phase_activity(phase));
    }
}

static const char *reason_to_leave(const rumor_worker *worker)
{
    rumor_view view = rumor_control_look(worker->control);
    if (view.was_removed) {
        return "it was removed";
    }
    if (view.stop_requested) {
        return "it was asked to stop";
    }
    if (worker->end.code != RUMOR_OK) {
        return worker->end.message;
    }
    return worker->crash.code != RUMOR_OK ? worker->crash.message
                                          : "its program ended before it had finished";
}

static void add_to_end(rumor_worker *worker, const char *what, const char *detail)
{
    rumor_error end = worker->end;
    if (end.code != RUMOR_OK && *detail) {
        rumor_error_set(&worker->end, end.code, "%s; %s%s", end.message, what, detail);
    }
}

void rumor_session_depart(rumor_worker *worker)
{
    if (worker->phase == RUMOR_DEPARTED) {
        return;
    }
    rumor_session_move(worker, RUMOR_DEPARTED);
    const char *reason = reason_to_leave(worker);
    /* A device that has failed or hangs would not give the state up. */
    bool is_sound = worker->end.code != RUMOR_DEVICE &&
                    rumor_session_put_weights_back(worker, worker->stream, NULL) == RUMOR_OK;
    worker->averaging.is_on = false;
    rumor_worth worth =
        is_sound ? rumor_recovery_appraise(worker->recovery, worker->stream) : RUMOR_WORTHLESS;
    /* Suspect weights are not to be chosen over a peer's, but may be all there is. */
    uint32_t step = 0;
    if (!rumor_control_leave(worker->control, reason, worth == RUMOR_SOUND, &step) &&
        (worth != RUMOR_SUSPECT || rumor_control_look(worker->control).verdict == RUMOR_ENDED)) {
        return;
    }
    rumor_control_say(worker->control, "saving step %u before leaving", step);
    rumor_error problem = {0};
    const char *whereabouts = "";
    rumor_status status =
        rumor_recovery_save_last(worker->recovery, step, worker->stream, &whereabouts, &problem);
    rumor_control_leave(worker->control, reason, false, &step);
    if (status == RUMOR_OK) {
        if (worker->end.code == RUMOR_OK && *whereabouts) {
            rumor_control_say(worker->control, "%s", whereabouts);
        }
        add_to_end(worker, "", whereabouts);
        return;
    }
    rumor_control_say(worker->control, "the state was not saved: %s", problem.message);
    /* The job goes on without it, but this is no success. */
    worker->end.code = worker->end.code == RUMOR_ENDED ? status : worker->end.code;
    add_to_end(worker, "the state was not saved: ", problem.message);
}

rumor_status rumor_call_begin(rumor_worker *worker, rumor_moment when, rumor_error *err)
{
    if (worker->pid != getpid()) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "a forked process cannot use its parent's worker");
    }
    if (worker->end.code != RUMOR_OK) {
        return rumor_fail(err, worker->end.code, "%s", worker->end.message);
    }
    if (worker->phase == RUMOR_DEPARTED) {
        bool has_finished = worker->recovery && rumor_recovery_holds_final(worker->recovery);
        return rumor_fail(err, RUMOR_ENDED, "this worker has %s",
                          has_finished ? "finished" : "left");
    }
    bool has_joined = worker->kit.optimizer != NULL;
    if (has_joined == (when == RUMOR_BEFORE_JOINING)) {
        return rumor_fail(err, RUMOR_PRECONDITION, "this worker has %s joined",
                          has_joined ? "already" : "not yet");
    }
    if (when == RUMOR_OUTSIDE_HOOKS && worker->call_depth > 0) {
        return rumor_fail(err, RUMOR_PRECONDITION, "a hook cannot take a step or finish");
    }
    if (when == RUMOR_OUTSIDE_HOOKS && worker->averaging.is_on) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "a worker cannot take a step or finish while it holds the mean model; "
                          "end the averaged block first");
    }
    worker->call_depth++;
    rumor_control_set_in_library(worker->control, true);
    return RUMOR_OK;
}

rumor_status rumor_call_begin_on(rumor_worker *worker, rumor_moment when, void *stream,
                                 rumor_error *err)
{
    RUMOR_TRY(rumor_call_begin(worker, when, err));
    worker->stream = stream;
    return RUMOR_OK;
}

/* A failure leaves the state in doubt, so the worker goes no further. */
rumor_status rumor_call_end(rumor_worker *worker, rumor_status status, const rumor_error *problem,
                            rumor_error *err)
{
    bool ends = status != RUMOR_OK && status != RUMOR_INTERRUPTED;
    if (ends) {
        rumor_error_set(&worker->end, status, "%s", problem->message);
    }
    if (worker->call_depth == 1 && worker->end.code != RUMOR_OK) {
        rumor_session_depart(worker);
    }
    if (--worker->call_depth == 0) {
        rumor_control_set_in_library(worker->control, false);
    }
    if (ends) {
        return rumor_fail(err, worker->end.code, "%s", worker->end.message);
    }
    return status == RUMOR_OK ? RUMOR_OK : rumor_fail(err, status, "%s", problem->message);
}
