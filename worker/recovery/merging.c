/* A job in lock step has one model, and a checkpoint of another method one for each replica. So
 * each worker loads their mean. That needs no peer, and no epoch's end can leave it half done. */
#include <string.h>

#include "common/macros.h"
#include "common/placement.h"
#include "worker/recovery/internal.h"
#include "worker/recovery/weights.h"

/* Every worker reads all their files. */
enum { MOST_MERGED = 16 };

typedef struct {
    rumor_recovery *recovery;
    rumor_state *state;
    rumor_checkpoint *found;
    rumor_origin reader;
    void *stream;
    rumor_arena arena;
    rumor_weights weights;
} merger;

/* A replica's file of the reader's shard, if it has one of every shard; else NULL. */
static const rumor_checkpoint_file *file_of(const merger *self, uint32_t replica,
                                            const char *job_id)
{
    for (uint32_t shard = 0; shard < self->found->shards; shard++) {
        const rumor_checkpoint_file *file = rumor_checkpoint_pick(self->found, replica, shard);
        if (file->origin.replica != replica || strcmp(file->job_id, job_id) != 0) {
            return NULL;
        }
    }
    return rumor_checkpoint_pick(self->found, replica,
                                 rumor_checkpoint_first_shard(self->found, &self->reader));
}

/* Tensors that several ranks hold whole come from one file, as in restoring.c. */
static rumor_status load_weights(merger *self, uint32_t replica, rumor_error *err)
{
    rumor_origin reader = self->reader;
    reader.replica = replica;
    rumor_scope scope = {.kind = RUMOR_SCOPE_WEIGHTS};
    RUMOR_TRY(
        rumor_checkpoint_restore(self->found, &reader, scope, self->state, self->stream, err));
    if (!self->recovery->kit->sync->is_sharded) {
        return RUMOR_OK;
    }
    const Rumor__V1__GridSpec *grid = rumor_channel_assignment(self->recovery->channel)->grid;
    reader.shard = rumor_shard_of(grid, rumor_axis_move(grid, "model", reader.rank, 0));
    scope.only_replicated = true;
    return rumor_checkpoint_restore(self->found, &reader, scope, self->state, self->stream, err);
}

static rumor_status merge(merger *self, const rumor_checkpoint_file *last, rumor_error *err)
{
    const rumor_kit *kit = self->recovery->kit;
    uint32_t *replicas = RUMOR_NEW(&self->arena, uint32_t, self->found->file_count);
    if (!replicas) {
        return rumor_fail_memory(err, "a list of checkpoint files");
    }
    uint32_t count = 0;
    for (size_t i = 0; i < self->found->file_count; i++) {
        const rumor_checkpoint_file *file = &self->found->files[i];
        if (file->origin.shard == 0 && file_of(self, file->origin.replica, last->job_id) &&
            rumor_checkpoint_pick(self->found, file->origin.replica, 0) == file) {
            replicas[count++] = file->origin.replica;
        }
    }
    if (count < 2) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_weights_open(&self->weights, kit, &self->arena, err));
    RUMOR_TRY(rumor_engine_export(kit->optimizer, NULL, kit->flat, 1, self->stream, err));
    double total = 0;
    uint32_t taken = RUMOR_MIN(count, (uint32_t)MOST_MERGED);
    for (uint32_t i = 0; i < taken; i++) {
        uint32_t replica = replicas[(uint64_t)i * count / taken];
        RUMOR_TRY(rumor_checkpoint_choose(self->found, replica, err));
        const rumor_checkpoint_file *file = file_of(self, replica, last->job_id);
        if (file) {
            double weight = rumor_checkpoint_file_weight(file);
            total += weight;
            RUMOR_TRY(load_weights(self, replica, err));
            RUMOR_TRY(rumor_weights_blend(&self->weights, weight / total, self->stream, err));
        }
    }
    return rumor_engine_import(kit->optimizer, NULL, kit->flat, 1, self->stream, err);
}

rumor_status rumor_merge_replicas(rumor_recovery *self, rumor_state *state, rumor_checkpoint *found,
                                  const rumor_origin *reader, void *stream, rumor_error *err)
{
    /* A run with more ranks may have left files of the same step behind. */
    const rumor_checkpoint_file *last = rumor_checkpoint_pick(found, 0, 0);
    for (size_t i = 0; i < found->file_count; i++) {
        const rumor_checkpoint_file *file = &found->files[i];
        last =
            file->condition != RUMOR_FILE_UNUSED && file->saved_ms > last->saved_ms ? file : last;
    }
    if (!self->kit->sync->traits->lock_step || last->origin.is_in_lock_step) {
        return RUMOR_OK;
    }
    /* So that a replica's own files are picked, even where another's are a step ahead. */
    static const Rumor__V1__GroupSpec alone = {.size = 1, .stride = 1};
    found->kin = &alone;
    merger work = {
        .recovery = self, .state = state, .found = found, .reader = *reader, .stream = stream};
    rumor_status status = merge(&work, last, err);
    found->kin = NULL;
    rumor_arena_free(&work.arena);
    return status;
}
