/* A worker's state out of the checkpoint that the coordinator names. */
#include "common/placement.h"
#include "worker/recovery/internal.h"
#include "worker/recovery/origin.h"

/* The reader whose files a whole replica group loads. */
static rumor_origin first_of_group(const rumor_recovery *self, const Rumor__V1__GroupSpec *group)
{
    rumor_origin reader = rumor_recovery_origin(self);
    reader.replica = rumor_group_replica(group, rumor_group_of(group, reader.replica), 0);
    return reader;
}

static rumor_status load_own_group(rumor_recovery *self, rumor_state *state,
                                   rumor_checkpoint *found, int32_t index, void *stream,
                                   rumor_error *err)
{
    rumor_origin sharer = first_of_group(self, state->layout->own_groups[index]);
    rumor_scope own = {.kind = RUMOR_SCOPE_OWN_GROUP, .own_group = index};
    uint32_t step = 0;
    RUMOR_TRY(rumor_checkpoint_restore_group(found, &sharer, own, state, stream, &step, err));
    if (step > 0 && step + 1 >= found->step) {
        return RUMOR_OK;
    }
    rumor_error words;
    rumor_error_set(&words, RUMOR_OK,
                    "%s has no good file of this worker's replica group, so its "
                    "own tensors start from %s",
                    found->folder, step > 0 ? "an older checkpoint" : "another group's");
    rumor_control_warn(self->control, words.message);
    return step > 0 ? RUMOR_OK : rumor_checkpoint_restore(found, &sharer, own, state, stream, err);
}

/* The checkpoint may come from another grid or algorithm, or from ranks a step apart. So whatever
 * must be identical on several ranks is loaded by all of them from one file. */
static rumor_status load_shared(rumor_recovery *self, rumor_state *state, rumor_checkpoint *found,
                                rumor_origin reader, void *stream, rumor_error *err)
{
    bool shares_anchor = reader.outer && self->kit->sync->shares_anchor;
    for (size_t i = 0; i < state->layout->own_group_count; i++) {
        RUMOR_TRY(load_own_group(self, state, found, (int32_t)i, stream, err));
    }
    if (shares_anchor) {
        rumor_origin first = reader;
        first.replica = 0;
        rumor_scope outer = {.kind = RUMOR_SCOPE_OUTER};
        RUMOR_TRY(rumor_checkpoint_restore(found, &first, outer, state, stream, err));
    }
    if (!self->kit->sync->is_sharded) {
        return RUMOR_OK;
    }
    const Rumor__V1__GridSpec *grid = rumor_channel_assignment(self->channel)->grid;
    reader.shard = rumor_shard_of(grid, rumor_axis_move(grid, "model", reader.rank, 0));
    rumor_scope replicated = {.kind = RUMOR_SCOPE_REPLICATED};
    RUMOR_TRY(rumor_checkpoint_restore(found, &reader, replicated, state, stream, err));
    if (shares_anchor) {
        /* That brought their anchor too, which all replicas must share. */
        rumor_origin first = reader;
        first.replica = 0;
        replicated.only_outer = true;
        RUMOR_TRY(rumor_checkpoint_restore(found, &first, replicated, state, stream, err));
    }
    reader.shard = 0;
    rumor_scope loss_scale = {.kind = RUMOR_SCOPE_LOSS_SCALE};
    return rumor_checkpoint_restore(found, &reader, loss_scale, state, stream, err);
}

static rumor_status load(rumor_recovery *self, rumor_state *state, rumor_checkpoint *found,
                         rumor_origin reader, void *stream, rumor_error *err)
{
    rumor_scope all = {.kind = RUMOR_SCOPE_ALL};
    RUMOR_TRY(rumor_checkpoint_restore(found, &reader, all, state, stream, err));
    /* Under another method nothing would bring push-sum's weight back to 1. */
    state->weight = self->kit->sync->traits->uses_graph ? state->weight : 1;
    RUMOR_TRY(load_shared(self, state, found, reader, stream, err));
    RUMOR_TRY(rumor_merge_replicas(self, state, found, &reader, stream, err));
    RUMOR_TRY(rumor_checkpoint_restore_own(found, self->origin, state, err));
    /* Others may have read that file well, and would then hold another state. */
    return found->is_in_doubt ? rumor_fail(err, RUMOR_IO, "%s", found->damage.message) : RUMOR_OK;
}

static rumor_status restore(rumor_recovery *self, rumor_checkpoint *found, void *stream,
                            rumor_error *err)
{
    rumor_origin reader =
        first_of_group(self, rumor_channel_assignment(self->channel)->sync->group);
    reader.replica = self->kit->sync->traits->lock_step ? 0 : reader.replica;
    rumor_origin first = reader;
    first.replica = 0;
    rumor_progress progress;
    rumor_progress of_first;
    RUMOR_TRY(rumor_checkpoint_progress(found, &reader, &progress, err));
    RUMOR_TRY(rumor_checkpoint_progress(found, &first, &of_first, err));
    progress.outer_steps = of_first.outer_steps;
    RUMOR_TRY(rumor_holding_commit(self, progress, err));
    rumor_state *state = rumor_holding_begin_load(self, true);
    rumor_status status =
        rumor_holding_end_load(self, load(self, state, found, reader, stream, err));
    if (status == RUMOR_OK) {
        rumor_saving_note_restored(self);
        rumor_control_say(self->control, "resumed at step %u from %s", progress.step,
                          found->folder);
        return RUMOR_OK;
    }
    rumor_error_prefix(
        err, "cannot resume from %s (to start afresh, remove it or choose another output)",
        found->folder);
    if (status == RUMOR_INVALID) {
        rumor_saving_fail_job(self, err->message);
    }
    return status;
}

/* The coordinator cannot know that the checkpoint has gone bad since it was offered. */
static rumor_status fall_back(rumor_recovery *self, uint32_t step, rumor_checkpoint *found,
                              void *stream, rumor_error *err)
{
    if (found->usable) {
        return restore(self, found, stream, err);
    }
    rumor_error_set(err, RUMOR_PRECONDITION,
                    "checkpoint %u under %s is damaged, and there is no good one before it%s%s",
                    step, self->spec->output, *found->damage.message ? ": " : "",
                    found->damage.message);
    rumor_saving_fail_job(self, err->message);
    return RUMOR_PRECONDITION;
}

rumor_status rumor_restore(rumor_recovery *self, uint32_t step, void *stream, bool *fell_back,
                           rumor_error *err)
{
    rumor_output *output = rumor_saving_output(self);
    rumor_checkpoint found = {0};
    if (output) {
        RUMOR_TRY(rumor_destination_wait(output->destination, err));
        RUMOR_TRY(rumor_checkpoint_find(&output->shelf, step, RUMOR_LOOK_VERIFYING, &found, err));
    }
    rumor_status status = RUMOR_OK;
    if (found.usable && found.step == step) {
        status = restore(self, &found, stream, err);
    } else if (found.has_damage && !found.is_in_doubt) {
        *fell_back = true;
        status = fall_back(self, step, &found, stream, err);
    } else {
        status =
            rumor_fail(err, RUMOR_NOT_FOUND,
                       "cannot read checkpoint %u under '%s'; all workers must see that folder",
                       step, self->spec->output);
    }
    if (output) {
        rumor_output_warn_of_damage(output, &found.damage);
    }
    rumor_checkpoint_close(&found);
    return status;
}
