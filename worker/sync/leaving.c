/* How a worker leaves. */
#include "worker/sync/worker.h"

static rumor_status leave(rumor_worker *worker, const char *reason, void *stream, rumor_error *err)
{
    uint32_t step = 0;
    if (rumor_control_leave(worker->control, reason, rumor_saving_has_state(worker), &step)) {
        rumor_control_say(worker->control, "saving step %u before leaving", step);
        RUMOR_TRY(rumor_saving_parting(worker, step, stream, err));
        rumor_control_leave(worker->control, reason, false, &step);
    }
    return RUMOR_OK;
}

rumor_status rumor_leaving_on_request(rumor_worker *worker, void *stream, rumor_error *err)
{
    RUMOR_TRY(leave(worker, "it was asked to stop", stream, err));
    return rumor_fail(err, RUMOR_CANCELLED, "stopped on request at step %u",
                      worker->state.progress.step);
}

rumor_status rumor_leaving_removed(rumor_worker *worker, void *stream, rumor_error *err)
{
    RUMOR_TRY(leave(worker, "it was removed", stream, err));
    return rumor_control_explain(worker->control, err);
}
