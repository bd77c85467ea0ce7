/* One rank's state into a checkpoint, and out of one. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/clock.h"
#include "common/files.h"
#include "common/macros.h"
#include "common/thread.h"
#include "worker/state/checkpoint.h"

rumor_status rumor_checkpoint_offer(rumor_control *control, rumor_error *err)
{
    const char *output = rumor_control_seat(control)->spec->output;
    if (!*output) {
        return RUMOR_OK;
    }
    rumor_checkpoint found;
    RUMOR_TRY(rumor_checkpoint_find(output, UINT32_MAX, &found, err));
    if (found.damage.code != RUMOR_OK) {
        rumor_error_prefix(&found.damage, "skipped a checkpoint file");
        rumor_control_warn(control, found.damage.message);
    }
    if (found.usable) {
        rumor_control_set_checkpoint(control, found.step, found.round);
    }
    rumor_checkpoint_close(&found);
    return RUMOR_OK;
}

static void *write_file(void *argument)
{
    rumor_checkpoint_writer *writer = argument;
    rumor_error problem;
    rumor_status status =
        rumor_file_replace(writer->path, writer->image.bytes, writer->image.size, &problem);
    rumor_safetensors_free(&writer->image);
    free(writer->path);
    if (status != RUMOR_OK) {
        rumor_error_prefix(&problem, "checkpoint %u was not saved", writer->step);
    } else if (writer->prunes) {
        status = rumor_checkpoint_prune(writer->output, &problem);
    }
    if (status == RUMOR_OK) {
        status = rumor_checkpoint_offer(writer->control, &problem);
    }
    if (status != RUMOR_OK) {
        rumor_control_warn(writer->control, problem.message);
    }
    return NULL;
}

rumor_status rumor_checkpoint_flush(rumor_checkpoint_writer *writer, rumor_error *err)
{
    if (!writer->is_busy) {
        return RUMOR_OK;
    }
    double patience_seconds = rumor_control_seat(writer->control)->spec->timeouts->stall_seconds;
    struct timespec deadline = {.tv_sec = (time_t)(rumor_unix_seconds() + patience_seconds) + 1};
    if (pthread_timedjoin_np(writer->thread, NULL, &deadline) != 0) {
        return rumor_fail(err, RUMOR_TIMEOUT,
                          "waited %.0f s for the disk under %s to take checkpoint %u",
                          patience_seconds, writer->output, writer->step);
    }
    writer->is_busy = false;
    return RUMOR_OK;
}

static rumor_status capture(const rumor_state *state, const rumor_origin *origin, void *stream,
                            rumor_safetensors *image, rumor_error *err)
{
    const struct {
        const char *key;
        unsigned long long value;
    } numbers[] = {
        {"rumor_checkpoint", RUMOR_CHECKPOINT_FORMAT},
        {"replica", origin->replica},
        {"replicas", origin->replicas},
        {"shard", origin->shard},
        {"shards", origin->shards},
        {"live", origin->live},
        {"parting", origin->parting},
        {"saved_ms", (unsigned long long)(rumor_unix_seconds() * 1000)},
    };
    char texts[RUMOR_COUNT(numbers)][24];
    rumor_metadata metadata[RUMOR_COUNT(numbers) + 1] = {{"sharding", origin->sharding}};
    for (size_t i = 0; i < RUMOR_COUNT(numbers); i++) {
        (void)snprintf(texts[i], sizeof texts[i], "%llu", numbers[i].value);
        metadata[i + 1] = (rumor_metadata){numbers[i].key, texts[i]};
    }
    rumor_capture all = {.metadata = metadata, .metadata_count = RUMOR_COUNT(metadata)};
    return rumor_state_capture(state, &all, stream, image, err);
}

rumor_status rumor_checkpoint_save(rumor_checkpoint_writer *writer, const rumor_state *state,
                                   const rumor_origin *origin, uint32_t step, bool prunes,
                                   void *stream, rumor_error *err)
{
    rumor_error problem;
    if (rumor_checkpoint_flush(writer, &problem) != RUMOR_OK) {
        rumor_error_prefix(&problem, "checkpoint %u was skipped", step);
        rumor_control_warn(writer->control, problem.message);
        return RUMOR_OK;
    }
    RUMOR_TRY(capture(state, origin, stream, &writer->image, err));
    writer->step = step;
    writer->prunes = prunes;
    if (asprintf(&writer->path, "%s/checkpoints/step-%u/rank-%u.safetensors", writer->output, step,
                 origin->rank) < 0) {
        rumor_safetensors_free(&writer->image);
        return rumor_fail_memory(err, "a checkpoint's path");
    }
    rumor_status status =
        rumor_thread_start(&writer->thread, "rumor-save", write_file, writer, err);
    writer->is_busy = status == RUMOR_OK;
    if (!writer->is_busy) {
        rumor_safetensors_free(&writer->image);
        free(writer->path);
    }
    return status;
}

/* Ranks of different shards may use one name for different tensors, so its own comes first. */
static const rumor_checkpoint_file *first_file(const rumor_checkpoint *checkpoint,
                                               const rumor_origin *reader)
{
    const rumor_origin *saved = &checkpoint->files[0].origin;
    bool is_alike =
        saved->shards == reader->shards && strcmp(saved->sharding, reader->sharding) == 0;
    return rumor_checkpoint_pick(checkpoint, reader->replica, is_alike ? reader->shard : 0);
}

rumor_progress rumor_checkpoint_progress(const rumor_checkpoint *checkpoint,
                                         const rumor_origin *reader)
{
    rumor_progress progress = first_file(checkpoint, reader)->progress;
    /* Going on from an earlier step would repeat samples that some shard has seen. */
    for (uint32_t shard = 0; shard < checkpoint->files[0].origin.shards; shard++) {
        const rumor_checkpoint_file *file =
            rumor_checkpoint_pick(checkpoint, reader->replica, shard);
        progress.step = RUMOR_MAX(progress.step, file->progress.step);
    }
    return progress;
}

rumor_status rumor_checkpoint_restore_own(const rumor_checkpoint *checkpoint,
                                          const rumor_origin *reader, rumor_state *state,
                                          rumor_error *err)
{
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        const rumor_origin *saved = &checkpoint->files[i].origin;
        if (saved->replica == reader->replica && saved->shard == reader->shard &&
            strcmp(saved->sharding, reader->sharding) == 0) {
            return rumor_state_load_own(state, &checkpoint->files[i].image, true, err);
        }
    }
    return rumor_state_load_own(state, &first_file(checkpoint, reader)->image, false, err);
}

static rumor_status restore_round(const rumor_checkpoint *checkpoint, const rumor_origin *reader,
                                  rumor_state *state, rumor_error *err)
{
    const rumor_checkpoint_file *file = first_file(checkpoint, reader);
    uint32_t round_pending = 0;
    RUMOR_TRY(rumor_image_count(&file->image, "round_pending", &round_pending, err));
    state->round_pending = round_pending != 0;
    /* The weights sum to the number of nodes only if everyone takes up its own again. */
    if (checkpoint->file_count == reader->live && file->origin.replicas == reader->replicas &&
        file->origin.replica == reader->replica) {
        double weight = 0;
        RUMOR_TRY(rumor_image_number(&file->image, "weight", UINT32_MAX, &weight, err));
        state->weight = weight > 0 ? weight : 1;
    }
    return RUMOR_OK;
}

rumor_status rumor_checkpoint_restore(const rumor_checkpoint *checkpoint,
                                      const rumor_origin *reader, rumor_scope scope,
                                      rumor_state *state, void *stream, rumor_error *err)
{
    const rumor_checkpoint_file *first = first_file(checkpoint, reader);
    uint32_t shards = first->origin.shards;
    const rumor_safetensors **images = calloc(shards, sizeof(const rumor_safetensors *));
    if (!images) {
        return rumor_fail_memory(err, "a list of checkpoint files");
    }
    for (uint32_t i = 0; i < shards; i++) {
        uint32_t shard = (first->origin.shard + i) % shards;
        images[i] = &rumor_checkpoint_pick(checkpoint, reader->replica, shard)->image;
    }
    rumor_status status = rumor_state_load(state, scope, images, shards, stream, err);
    free((void *)images);
    if (status == RUMOR_OK && rumor_scope_is_whole(scope)) {
        status = restore_round(checkpoint, reader, state, err);
    }
    if (status != RUMOR_OK) {
        rumor_error_prefix(err,
                           "cannot resume from %s (to start afresh, remove it or choose "
                           "another output)",
                           checkpoint->folder);
    }
    return status;
}
