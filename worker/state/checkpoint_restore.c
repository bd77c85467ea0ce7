/* One rank's state out of a checkpoint that was found by verifying. */
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "worker/state/checkpoint.h"

bool rumor_checkpoint_is_alike(const rumor_checkpoint *checkpoint, const rumor_origin *reader)
{
    return checkpoint->shards == reader->shards &&
           strcmp(checkpoint->sharding, reader->sharding) == 0;
}

/* Ranks of different shards may use one name for different tensors, so its own comes first. */
uint32_t rumor_checkpoint_first_shard(const rumor_checkpoint *checkpoint,
                                      const rumor_origin *reader)
{
    return rumor_checkpoint_is_alike(checkpoint, reader) ? reader->shard : 0;
}

static rumor_checkpoint_file *first_file(const rumor_checkpoint *checkpoint,
                                         const rumor_origin *reader)
{
    return rumor_checkpoint_pick(checkpoint, reader->replica,
                                 rumor_checkpoint_first_shard(checkpoint, reader));
}

rumor_status rumor_checkpoint_progress(rumor_checkpoint *checkpoint, const rumor_origin *reader,
                                       rumor_progress *progress, rumor_error *err)
{
    RUMOR_TRY(rumor_checkpoint_choose(checkpoint, reader->replica, err));
    *progress = first_file(checkpoint, reader)->progress;
    /* Going on from an earlier step would repeat samples that some shard has seen. */
    for (uint32_t shard = 0; shard < checkpoint->shards; shard++) {
        const rumor_checkpoint_file *file =
            rumor_checkpoint_pick(checkpoint, reader->replica, shard);
        progress->step = RUMOR_MAX(progress->step, file->progress.step);
    }
    return RUMOR_OK;
}

static rumor_status open_source(const rumor_checkpoint *checkpoint, rumor_checkpoint_file *file,
                                const rumor_origin *reader, rumor_load_source *source,
                                rumor_error *err)
{
    const char *outer = file->origin.outer;
    *source = (rumor_load_source){&file->header, &file->frozen, &file->reading,
                                  outer && reader->outer && strcmp(outer, reader->outer) != 0,
                                  !rumor_checkpoint_is_alike(checkpoint, reader)};
    if (!file->reading.destination) {
        RUMOR_TRY(
            rumor_reading_open(checkpoint->shelf->destination, file->path, &file->reading, err));
    }
    bool is_same = false;
    RUMOR_TRY(rumor_reading_compare(&file->reading, file->header.bytes, file->header.header_size,
                                    &is_same, err));
    return is_same ? RUMOR_OK
                   : rumor_fail(err, RUMOR_IO, "%s changed while it was read", file->path);
}

rumor_status rumor_checkpoint_restore_own(rumor_checkpoint *checkpoint, const rumor_origin *reader,
                                          rumor_state *state, rumor_error *err)
{
    rumor_checkpoint_file *own = NULL;
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        rumor_checkpoint_file *file = &checkpoint->files[i];
        if (file->origin.replica == reader->replica && file->origin.shard == reader->shard &&
            rumor_checkpoint_is_alike(checkpoint, reader)) {
            RUMOR_TRY(rumor_checkpoint_verify(checkpoint, file, err));
            bool is_newer = !own || file->saved_ms > own->saved_ms;
            own = file->condition == RUMOR_FILE_VERIFIED && is_newer ? file : own;
        }
    }
    if (!state->hooks.restore_own) {
        return RUMOR_OK;
    }
    RUMOR_TRY(own ? RUMOR_OK : rumor_checkpoint_choose(checkpoint, reader->replica, err));
    rumor_checkpoint_file *file = own ? own : first_file(checkpoint, reader);
    rumor_load_source source;
    RUMOR_TRY(open_source(checkpoint, file, reader, &source, err));
    return rumor_load_own(state, &source, own != NULL, err);
}

static rumor_status restore_round(const rumor_checkpoint *checkpoint, const rumor_origin *reader,
                                  rumor_state *state, rumor_error *err)
{
    const rumor_checkpoint_file *file = first_file(checkpoint, reader);
    uint32_t round_pending = 0;
    RUMOR_TRY(rumor_image_count(&file->header, "round_pending", &round_pending, err));
    state->round_pending = round_pending != 0;
    /* The weights sum to the number of nodes only if everyone takes up its own again. */
    if (checkpoint->used_count == reader->live && file->origin.replicas == reader->replicas &&
        file->origin.replica == reader->replica) {
        double weight = 0;
        RUMOR_TRY(rumor_image_number(&file->header, "weight", UINT32_MAX, &weight, err));
        state->weight = weight > 0 ? weight : 1;
    }
    return RUMOR_OK;
}

rumor_status rumor_checkpoint_restore(rumor_checkpoint *checkpoint, const rumor_origin *reader,
                                      rumor_scope scope, rumor_state *state, void *stream,
                                      rumor_error *err)
{
    RUMOR_TRY(rumor_checkpoint_choose(checkpoint, reader->replica, err));
    uint32_t shards = checkpoint->shards;
    rumor_load_source *sources = calloc(shards, sizeof *sources);
    if (!sources) {
        return rumor_fail_memory(err, "a list of checkpoint files");
    }
    rumor_status status = RUMOR_OK;
    for (uint32_t i = 0; status == RUMOR_OK && i < shards; i++) {
        uint32_t shard = (rumor_checkpoint_first_shard(checkpoint, reader) + i) % shards;
        rumor_checkpoint_file *file = rumor_checkpoint_pick(checkpoint, reader->replica, shard);
        status = open_source(checkpoint, file, reader, &sources[i], err);
    }
    if (status == RUMOR_OK) {
        status = rumor_load(state, scope, sources, shards, stream, err);
    }
    free(sources);
    return status == RUMOR_OK && rumor_scope_is_whole(scope)
               ? restore_round(checkpoint, reader, state, err)
               : status;
}

typedef struct {
    const rumor_origin *reader;
    rumor_scope scope;
    rumor_state *state;
    void *stream;
    bool is_loaded;
    uint32_t step;
} group_search;

static rumor_status load_if_kin(rumor_checkpoint *checkpoint, group_search *search,
                                rumor_error *err)
{
    const rumor_origin *reader = search->reader;
    checkpoint->kin = search->state->layout->own_groups[search->scope.own_group];
    rumor_status status = rumor_checkpoint_choose(checkpoint, reader->replica, err);
    const rumor_checkpoint_file *file = first_file(checkpoint, reader);
    if (status == RUMOR_OK && rumor_checkpoint_is_kin(checkpoint, file, reader->replica)) {
        search->is_loaded = true;
        search->step = file->progress.step;
        status = rumor_checkpoint_restore(checkpoint, reader, search->scope, search->state,
                                          search->stream, err);
    }
    checkpoint->kin = NULL;
    return status;
}

static rumor_status search_folder(rumor_checkpoint *checkpoint, const char *folder,
                                  group_search *search, rumor_error *err)
{
    rumor_checkpoint other;
    rumor_status status =
        rumor_checkpoint_open(checkpoint->shelf, folder, checkpoint->look, &other, err);
    if (status == RUMOR_OK && other.usable) {
        status = load_if_kin(&other, search, err);
    }
    if (status == RUMOR_OK && other.is_in_doubt) {
        status = rumor_fail(err, RUMOR_IO, "%s", other.damage.message);
    }
    rumor_checkpoint_close(&other);
    return status;
}

rumor_status rumor_checkpoint_restore_group(rumor_checkpoint *checkpoint,
                                            const rumor_origin *reader, rumor_scope scope,
                                            rumor_state *state, void *stream, uint32_t *step,
                                            rumor_error *err)
{
    group_search search = {.reader = reader, .scope = scope, .state = state, .stream = stream};
    RUMOR_TRY(load_if_kin(checkpoint, &search, err));
    rumor_listing folders = {0};
    RUMOR_TRY(search.is_loaded ? RUMOR_OK
                               : rumor_shelf_list(checkpoint->shelf->destination,
                                                  &checkpoint->arena, &folders, err));
    for (size_t i = 0; !search.is_loaded && i < folders.count; i++) {
        /* Ranks that part on their own can be a step apart. */
        uint32_t other = rumor_folder_step(folders.paths[i]);
        if (other != checkpoint->step && other <= (uint64_t)checkpoint->step + 1) {
            RUMOR_TRY(search_folder(checkpoint, folders.paths[i], &search, err));
        }
    }
    *step = search.is_loaded ? search.step : 0;
    return RUMOR_OK;
}
