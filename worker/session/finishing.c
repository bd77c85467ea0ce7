/* After its last step a worker goes on serving its peers, so that uneven step counts hang nobody.
 */
#include "worker/session/internal.h"

static rumor_status follow_step(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_step_report report;
    RUMOR_TRY(rumor_stepper_step(worker->stepper, stream, &report, err));
    if (report.is_taken) {
        rumor_recovery_note_following(worker->recovery);
    }
    if (report.is_taken && worker->phase == RUMOR_DRAINING) {
        rumor_session_move(worker, RUMOR_SERVING);
    }
    return RUMOR_OK;
}

/* One step or one round on behalf of others. */
static rumor_status serve(rumor_worker *worker, void *stream, rumor_error *err)
{
    if (rumor_stepper_duty(worker->stepper) == RUMOR_DUTY_FOLLOW) {
        return follow_step(worker, stream, err);
    }
    RUMOR_TRY(rumor_stepper_drain(worker->stepper, stream, err));
    if (worker->phase == RUMOR_DRAINING) {
        RUMOR_TRY(rumor_recovery_keep_model(worker->recovery, stream, err));
        rumor_session_move(worker, RUMOR_SERVING);
    }
    return rumor_stepper_duty(worker->stepper) == RUMOR_DUTY_MIX
               ? rumor_stepper_start_round(worker->stepper, stream, err)
               : RUMOR_OK;
}

static rumor_status finish(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_control_end_turns(worker->control);
    rumor_session_move(worker, RUMOR_DRAINING);
    rumor_stepper_finish(worker->stepper);
    rumor_engine_discard(worker->kit.optimizer);
    rumor_control_set_warm(worker->control);
    rumor_recovery_finish(worker->recovery);
    rumor_status status = RUMOR_OK;
    while (status == RUMOR_OK || status == RUMOR_INTERRUPTED) {
        status = rumor_session_follow(worker, stream, err);
        if (status == RUMOR_OK) {
            status = serve(worker, stream, err);
        }
    }
    if (status != RUMOR_ENDED || !rumor_recovery_holds_final(worker->recovery)) {
        return status;
    }
    rumor_session_depart(worker);
    return RUMOR_OK;
}

rumor_status rumor_worker_finish(rumor_worker *worker, void *stream, rumor_error *err)
{
    RUMOR_TRY(rumor_call_begin_on(worker, RUMOR_OUTSIDE_HOOKS, stream, err));
    rumor_error problem = {0};
    return rumor_call_end(worker, finish(worker, stream, &problem), &problem, err);
}
