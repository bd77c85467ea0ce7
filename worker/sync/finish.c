/* After its last step a worker goes on serving its peers, so that uneven step counts hang nobody.
 */
#include "worker/sync/worker.h"

rumor_status rumor_finish_keep_model(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_finish *finish = &worker->finish;
    RUMOR_TRY(rumor_guard_measure(worker, stream, err));
    finish->magnitude = worker->magnitude;
    finish->weight = worker->state.weight;
    return rumor_engine_export(worker->state.optimizer, finish->model, finish->weight, stream, err);
}

static void report_finished(rumor_worker *worker)
{
    if (!worker->finish.is_reported) {
        worker->finish.is_reported = true;
        rumor_control_set_activity(worker->control, RUMOR__V1__ACTIVITY__ACTIVITY_FINISHED);
    }
}

/* One step or one round on behalf of others. */
static rumor_status serve(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_epoch *epoch = &worker->epoch;
    if (!epoch->node_is_idle) {
        RUMOR_TRY(rumor_step_try(worker, stream, err));
        if (!epoch->node_is_idle) {
            worker->finish.has_idled = true;
            report_finished(worker);
        }
        return RUMOR_OK;
    }
    if (worker->gossip.in_flight) {
        return rumor_gossip_complete(worker, false, stream, err);
    }
    if (!worker->finish.is_reported) {
        RUMOR_TRY(rumor_finish_keep_model(worker, stream, err));
        report_finished(worker);
    }
    if (worker->method.algorithm == RUMOR_ALLREDUCE || epoch->job_is_idle) {
        epoch->job_is_idle = true;
        return RUMOR_OK;
    }
    return rumor_step_start_round(worker, stream, err);
}

rumor_status rumor_finish_serve(rumor_worker *worker, void *stream, rumor_error *err)
{
    worker->finish.has_finished = true;
    worker->finish.step = worker->state.progress.step;
    worker->epoch.node_is_idle = !worker->method.shares_gradients;
    rumor_engine_discard(worker->state.optimizer);
    rumor_step_end_warm_up(worker);
    rumor_status status = rumor_saving_flush(worker, err);
    while (status == RUMOR_OK || status == RUMOR_INTERRUPTED) {
        status = rumor_epoch_await(worker, stream, err);
        if (status == RUMOR_OK) {
            status = serve(worker, stream, err);
        }
    }
    uint32_t mean_epoch = rumor_control_look(worker->control).mean_epoch;
    bool holds_final = mean_epoch != 0 && mean_epoch == worker->finish.adopted_epoch;
    return status == RUMOR_ENDED && holds_final ? RUMOR_OK : status;
}
