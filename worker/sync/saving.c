/* When a worker saves and restores checkpoints, and how it leaves. */
#include "common/placement.h"
#include "worker/sync/worker.h"

static const char *output_of(const rumor_worker *worker)
{
    const char *output = worker->seat->spec->output;
    return *output ? output : NULL;
}

uint32_t rumor_saving_period(const rumor_worker *worker, uint32_t step)
{
    const Rumor__V1__CheckpointSpec *saving = worker->seat->spec->checkpoint;
    return saving && saving->every > 0 ? step / saving->every : 0;
}

/* The reader whose files a whole replica group loads. */
static rumor_origin first_of_group(const rumor_worker *worker, const Rumor__V1__GroupSpec *group)
{
    rumor_origin reader = worker->origin;
    reader.replica = rumor_group_replica(group, rumor_group_of(group, reader.replica), 0);
    return reader;
}

/* The checkpoint may come from another grid or algorithm, or from ranks a step apart. So whatever
 * must be identical on several ranks is loaded by all of them from one file. */
static rumor_status load_shared(rumor_worker *worker, const rumor_checkpoint *found,
                                rumor_origin reader, void *stream, rumor_error *err)
{
    rumor_state *state = &worker->state;
    for (size_t i = 0; i < state->layout->own_group_count; i++) {
        rumor_origin sharer = first_of_group(worker, state->layout->own_groups[i]);
        rumor_scope own = {RUMOR_SCOPE_OWN_GROUP, (int32_t)i};
        RUMOR_TRY(rumor_checkpoint_restore(found, &sharer, own, state, stream, err));
    }
    if (worker->method.outer_every > 0) {
        rumor_origin first = reader;
        first.replica = 0;
        rumor_scope outer = {.kind = RUMOR_SCOPE_OUTER};
        RUMOR_TRY(rumor_checkpoint_restore(found, &first, outer, state, stream, err));
    }
    if (!worker->method.is_sharded) {
        return RUMOR_OK;
    }
    const Rumor__V1__GridSpec *grid = worker->epoch.assignment->grid;
    reader.shard = rumor_shard_of(grid, rumor_axis_move(grid, "model", reader.rank, 0));
    rumor_scope replicated = {.kind = RUMOR_SCOPE_REPLICATED};
    RUMOR_TRY(rumor_checkpoint_restore(found, &reader, replicated, state, stream, err));
    reader.shard = 0;
    rumor_scope loss_scale = {.kind = RUMOR_SCOPE_LOSS_SCALE};
    return rumor_checkpoint_restore(found, &reader, loss_scale, state, stream, err);
}

static rumor_status restore(rumor_worker *worker, const rumor_checkpoint *found, void *stream,
                            rumor_error *err)
{
    rumor_origin reader = first_of_group(worker, worker->seat->spec->sync->group);
    reader.replica = worker->method.algorithm == RUMOR_ALLREDUCE ? 0 : reader.replica;
    rumor_origin first = reader;
    first.replica = 0;
    rumor_progress progress = rumor_checkpoint_progress(found, &reader);
    progress.outer_steps = rumor_checkpoint_progress(found, &first).outer_steps;
    RUMOR_TRY(rumor_heal_commit_state(worker, progress, err));
    worker->heals++;
    worker->checkpoint_period = rumor_saving_period(worker, progress.step);

    rumor_scope all = {.kind = RUMOR_SCOPE_ALL};
    rumor_status status =
        rumor_checkpoint_restore(found, &reader, all, &worker->state, stream, err);
    if (status == RUMOR_OK) {
        status = load_shared(worker, found, reader, stream, err);
    }
    if (status == RUMOR_OK) {
        rumor_control_say(worker->control, "resumed at step %u from %s", progress.step,
                          found->folder);
    } else if (status == RUMOR_INVALID) {
        rumor_control_fail_job(worker->control, err->message);
    }
    return status;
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
    RUMOR_TRY(rumor_heal_check(worker, stream, err));
    rumor_origin origin = worker->origin;
    origin.parting = parting;
    return rumor_checkpoint_save(&worker->writer, &worker->state, &origin, step, worker->is_leader,
                                 stream, err);
}

rumor_status rumor_saving_periodic(rumor_worker *worker, void *stream, rumor_error *err)
{
    uint32_t period = rumor_saving_period(worker, worker->state.progress.step);
    if (period <= worker->checkpoint_period || rumor_epoch_is_visiting(worker)) {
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

static rumor_status leave(rumor_worker *worker, const char *reason, void *stream, rumor_error *err)
{
    uint32_t step = 0;
    if (rumor_control_leave(worker->control, reason, can_save(worker), &step)) {
        rumor_control_say(worker->control, "saving step %u before leaving", step);
        RUMOR_TRY(rumor_saving_parting(worker, step, stream, err));
        rumor_control_leave(worker->control, reason, false, &step);
    }
    return RUMOR_OK;
}

rumor_status rumor_saving_leave(rumor_worker *worker, void *stream, rumor_error *err)
{
    RUMOR_TRY(leave(worker, "it was asked to stop", stream, err));
    return rumor_fail(err, RUMOR_CANCELLED, "stopped on request at step %u",
                      worker->state.progress.step);
}

rumor_status rumor_saving_leave_removed(rumor_worker *worker, void *stream, rumor_error *err)
{
    RUMOR_TRY(leave(worker, "it was removed", stream, err));
    return rumor_control_explain(worker->control, err);
}
