/* The one way out of a job, and the saves that are made in case it comes to that. */
#include "worker/sync/worker.h"

static const char *reason_to_leave(const rumor_worker *worker)
{
    rumor_view view = rumor_control_look(worker->control);
    if (view.was_removed) {
        return "it was removed";
    }
    if (view.stop_requested) {
        return "it was asked to stop";
    }
    return worker->end.code != RUMOR_OK ? worker->end.message
                                        : "its program ended before it had finished";
}

static void add_to_end(rumor_worker *worker, const char *what, const char *detail)
{
    rumor_error end = worker->end;
    if (end.code != RUMOR_OK && *detail) {
        rumor_error_set(&worker->end, end.code, "%s; %s%s", end.message, what, detail);
    }
}

void rumor_leaving_depart(rumor_worker *worker)
{
    if (worker->has_left) {
        return;
    }
    worker->has_left = true;
    const char *reason = reason_to_leave(worker);
    uint32_t step = 0;
    if (!rumor_control_leave(worker->control, reason, rumor_saving_has_state(worker), &step)) {
        return;
    }
    rumor_control_say(worker->control, "saving step %u before leaving", step);
    rumor_error problem = {0};
    rumor_status status = rumor_saving_parting(worker, step, worker->stream, &problem);
    rumor_control_leave(worker->control, reason, false, &step);
    if (status == RUMOR_OK) {
        const char *whereabouts = rumor_saving_whereabouts(worker);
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

void rumor_leaving_take_precaution(rumor_worker *worker, uint32_t step, void *stream)
{
    rumor_error problem = {0};
    if (worker->unsaved_step != step &&
        rumor_saving_parting(worker, step, stream, &problem) != RUMOR_OK) {
        worker->unsaved_step = step;
        rumor_error_prefix(&problem, "step %u was not saved", step);
        rumor_control_warn(worker->control, problem.message);
    }
}

void rumor_leaving_heed_refusal(rumor_worker *worker, void *stream)
{
    uint32_t refusals = rumor_control_look(worker->control).refusals;
    bool is_due = worker->pools_alarms ? worker->is_alarmed : refusals != worker->heeded_refusals;
    if (is_due) {
        worker->is_alarmed = false;
        worker->heeded_refusals = refusals;
        rumor_leaving_take_precaution(worker, worker->state.progress.step, stream);
    }
}
