/* When a worker saves and restores checkpoints. */
#include "common/clock.h"
#include "common/placement.h"
#include "worker/sync/worker.h"

enum { OFFER_MS = 1000 };

static const char *output_of(const rumor_worker *worker)
{
    const char *output = worker->seat->spec->output;
    return *output ? output : NULL;
}

static uint32_t period_of(const rumor_worker *worker, uint32_t step)
{
    const Rumor__V1__CheckpointSpec *saving = worker->seat->spec->checkpoint;
    return saving && saving->every > 0 ? step / saving->every : 0;
}

rumor_status rumor_saving_begin(rumor_worker *worker, rumor_error *err)
{
    worker->saving =
        (rumor_saving){.writer = {.control = worker->control, .output = worker->seat->spec->output},
                       .saved_on_request = -1};
    rumor_status status = rumor_saving_offer(worker, err);
    if (status != RUMOR_OK) {
        rumor_control_fail_job(worker->control, err->message);
    }
    return status;
}

rumor_status rumor_saving_flush(rumor_worker *worker, rumor_error *err)
{
    return rumor_checkpoint_flush(&worker->saving.writer, err);
}

void rumor_saving_free(rumor_worker *worker)
{
    worker->saving = (rumor_saving){0};
}

rumor_status rumor_saving_offer(rumor_worker *worker, rumor_error *err)
{
    worker->saving.next_offer_ms = rumor_now_ms() + OFFER_MS;
    return rumor_checkpoint_offer(worker->control, err);
}

rumor_status rumor_saving_offer_again(rumor_worker *worker, rumor_error *err)
{
    return rumor_now_ms() < worker->saving.next_offer_ms ? RUMOR_OK
                                                         : rumor_saving_offer(worker, err);
}

void rumor_saving_skip_before(rumor_worker *worker, uint32_t step)
{
    if (step > 0) {
        worker->saving.period = period_of(worker, step - 1);
    }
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
    worker->saving.period = period_of(worker, progress.step);

    worker->state.has_own_state = true;
    rumor_scope all = {.kind = RUMOR_SCOPE_ALL};
    rumor_status status =
        rumor_checkpoint_restore(found, &reader, all, &worker->state, stream, err);
    if (status == RUMOR_OK) {
        status = load_shared(worker, found, reader, stream, err);
    }
    if (status == RUMOR_OK) {
        status = rumor_checkpoint_restore_own(found, &worker->origin, &worker->state, err);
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
    return rumor_checkpoint_save(&worker->saving.writer, &worker->state, &origin, step,
                                 worker->is_leader, stream, err);
}

rumor_status rumor_saving_periodic(rumor_worker *worker, void *stream, rumor_error *err)
{
    worker->state.has_own_state = true;
    uint32_t period = period_of(worker, worker->state.progress.step);
    if (period <= worker->saving.period || rumor_epoch_is_visiting(worker)) {
        return RUMOR_OK;
    }
    worker->saving.period = period;
    /* Steps can jump, and then ranks still agree on the folder. */
    return save(worker, period * worker->seat->spec->checkpoint->every, false, stream, err);
}

bool rumor_saving_has_state(const rumor_worker *worker)
{
    return output_of(worker) && worker->holding && worker->state.progress.step > 0;
}

rumor_status rumor_saving_parting(rumor_worker *worker, uint32_t step, void *stream,
                                  rumor_error *err)
{
    if (!rumor_saving_has_state(worker) || worker->saving.saved_on_request == step) {
        return RUMOR_OK;
    }
    worker->saving.saved_on_request = step;
    rumor_status status = save(worker, step, true, stream, err);
    RUMOR_TRY(status == RUMOR_INTERRUPTED ? RUMOR_OK : status);
    return rumor_checkpoint_flush(&worker->saving.writer, err);
}

const char *rumor_saving_whereabouts(const rumor_worker *worker)
{
    return worker->saving.saved_on_request < 0 ? "" : "its state is saved under the job's output";
}
