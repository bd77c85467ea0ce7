/* When a worker saves and restores checkpoints, and how it leaves. */
#include "worker/sync/worker.h"

static const char *output_of(const rumor_worker *worker)
{
    const char *output = worker->seat->spec->output;
    return *output ? output : NULL;
}

static uint32_t period_of(const rumor_worker *worker)
{
    const Rumor__V1__CheckpointSpec *saving = worker->seat->spec->checkpoint;
    return saving && saving->every > 0 ? worker->state.progress.step / saving->every : 0;
}

rumor_status rumor_saving_offer(rumor_worker *worker, rumor_error *err)
{
    if (!output_of(worker)) {
        return RUMOR_OK;
    }
    rumor_checkpoint found;
    RUMOR_TRY(rumor_checkpoint_find(output_of(worker), UINT32_MAX, &found, err));
    if (found.damage.code != RUMOR_OK) {
        rumor_error_prefix(&found.damage, "skipped a checkpoint file");
        rumor_control_warn(worker->control, found.damage.message);
    }
    if (found.usable) {
        rumor_control_set_checkpoint(worker->control, found.step, found.round);
    }
    rumor_checkpoint_close(&found);
    return RUMOR_OK;
}

static rumor_status restore(rumor_worker *worker, const rumor_checkpoint *found, void *stream,
                            rumor_error *err)
{
    rumor_progress progress = rumor_checkpoint_progress(found, &worker->origin);
    if (!rumor_control_commit_state(worker->control, worker->epoch.number, progress)) {
        return rumor_sync_interrupt(worker, err);
    }
    rumor_status status =
        rumor_checkpoint_restore(found, &worker->origin, &worker->state, stream, err);
    if (status == RUMOR_INVALID) {
        rumor_control_fail_job(worker->control, err->message);
    }
    RUMOR_TRY(status);
    worker->state.progress = progress;
    worker->holding = worker->has_held = true;
    worker->finish.weight = 0;
    worker->heals++;
    worker->checkpoint_period = period_of(worker);
    rumor_control_say(worker->control, "resumed at step %u from %s", progress.step, found->folder);
    return RUMOR_OK;
}

rumor_status rumor_saving_restore(rumor_worker *worker, uint32_t step, void *stream,
                                  rumor_error *err)
{
    rumor_checkpoint found = {0};
    if (output_of(worker)) {
        RUMOR_TRY(rumor_checkpoint_find(output_of(worker), step, &found, err));
    }
    rumor_status status =
        found.usable && found.step == step
            ? restore(worker, &found, stream, err)
            : rumor_fail(err, RUMOR_NOT_FOUND,
                         "cannot read checkpoint %u under '%s'; all workers must see that folder",
                         step, worker->seat->spec->output);
    rumor_checkpoint_close(&found);
    return status;
}

static rumor_status save(rumor_worker *worker, uint32_t step, bool parting, void *stream,
                         rumor_error *err)
{
    rumor_engine_stats stats;
    RUMOR_TRY(rumor_heal_check(worker, true, stream, &stats, err));
    rumor_origin origin = worker->origin;
    origin.parting = parting;
    return rumor_checkpoint_save(&worker->writer, &worker->state, &origin, step, worker->is_leader,
                                 stream, err);
}

rumor_status rumor_saving_periodic(rumor_worker *worker, void *stream, rumor_error *err)
{
    uint32_t period = period_of(worker);
    if (period <= worker->checkpoint_period || !worker->epoch.assignment->mixes) {
        return RUMOR_OK;
    }
    worker->checkpoint_period = period;
    /* Steps can jump, and then ranks still agree on the folder. */
    return save(worker, period * worker->seat->spec->checkpoint->every, false, stream, err);
}

static bool can_save(const rumor_worker *worker)
{
    return output_of(worker) && worker->holding && worker->state.progress.step > 0;
}

rumor_status rumor_saving_parting(rumor_worker *worker, uint32_t step, void *stream,
                                  rumor_error *err)
{
    if (!can_save(worker) || worker->saved_on_request == step) {
        return RUMOR_OK;
    }
    worker->saved_on_request = step;
    rumor_status status = save(worker, step, true, stream, err);
    RUMOR_TRY(status == RUMOR_INTERRUPTED ? RUMOR_OK : status);
    return rumor_checkpoint_flush(&worker->writer, err);
}

rumor_status rumor_saving_leave(rumor_worker *worker, void *stream, rumor_error *err)
{
    static const char reason[] = "it was asked to stop";
    uint32_t step = 0;
    if (rumor_control_leave(worker->control, reason, can_save(worker), &step)) {
        rumor_control_say(worker->control, "saving step %u before leaving", step);
        RUMOR_TRY(rumor_saving_parting(worker, step, stream, err));
        rumor_control_leave(worker->control, reason, false, &step);
    }
    return rumor_fail(err, RUMOR_CANCELLED, "stopped on request at step %u",
                      worker->state.progress.step);
}
