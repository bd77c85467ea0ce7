/* Which checkpoint an export is made from. What is damaged is never passed over unasked. */
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/macros.h"
#include "worker/state/export.h"

enum { PATIENCE_SECONDS = 600 };

static bool holds(const char *folder, const char *pattern)
{
    rumor_arena arena = {0};
    rumor_listing found = {0};
    (void)rumor_folder_list(folder, pattern, &arena, &found, NULL);
    rumor_arena_free(&arena);
    return found.count > 0;
}

/* A run with more ranks may have left files of the same step behind. */
static void keep_last_job(rumor_checkpoint *checkpoint, size_t *count, size_t *due)
{
    const rumor_checkpoint_file *newest = NULL;
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        const rumor_checkpoint_file *file = &checkpoint->files[i];
        bool is_newer = !newest || file->saved_ms > newest->saved_ms;
        newest = file->condition != RUMOR_FILE_UNUSED && is_newer ? file : newest;
    }
    *count = 0;
    *due = SIZE_MAX;
    for (size_t i = 0; newest && i < checkpoint->file_count; i++) {
        rumor_checkpoint_file *file = &checkpoint->files[i];
        if (strcmp(file->job_id, newest->job_id) != 0) {
            file->condition = RUMOR_FILE_UNUSED;
        } else if (file->condition != RUMOR_FILE_UNUSED) {
            ++*count;
            *due = RUMOR_MIN(*due, file->origin.parting ? 0 : file->origin.live);
        }
    }
}

static uint32_t first_missing_shard(const rumor_checkpoint *checkpoint)
{
    uint32_t shard = 0;
    while (rumor_checkpoint_pick(checkpoint, 0, shard)) {
        shard++;
    }
    return shard;
}

/* RUMOR_NOT_FOUND if files are missing, as while they are being written. */
static rumor_status count_files(rumor_checkpoint *checkpoint, bool does_without,
                                rumor_error *left_out, rumor_error *err)
{
    size_t count = 0;
    size_t due = 0;
    keep_last_job(checkpoint, &count, &due);
    uint32_t shard = first_missing_shard(checkpoint);
    if (count == 0 || shard < checkpoint->shards) {
        return rumor_fail(err, RUMOR_NOT_FOUND, "%s is incomplete: it has no file of shard %u",
                          checkpoint->folder, shard);
    }
    if (count < due) {
        rumor_error_set(does_without ? left_out : err, RUMOR_NOT_FOUND,
                        "%s is incomplete: it has the files of %zu of %zu ranks%s",
                        checkpoint->folder, count, due,
                        does_without ? "" : " (--partial takes the mean of those)");
    }
    return count >= due || does_without ? RUMOR_OK : RUMOR_NOT_FOUND;
}

static rumor_status judge(rumor_checkpoint *checkpoint, bool does_without, rumor_error *left_out,
                          rumor_error *err)
{
    rumor_status counted = count_files(checkpoint, does_without, left_out, err);
    for (size_t i = 0; counted == RUMOR_OK && i < checkpoint->file_count; i++) {
        RUMOR_TRY(rumor_checkpoint_verify(checkpoint, &checkpoint->files[i], err));
    }
    bool is_usable =
        checkpoint->shards > 0 && first_missing_shard(checkpoint) == checkpoint->shards;
    if (!checkpoint->has_damage) {
        return counted != RUMOR_OK || is_usable
                   ? counted
                   : rumor_fail(err, RUMOR_NOT_FOUND, "%s was removed while it was read",
                                checkpoint->folder);
    }
    if (is_usable && does_without) {
        *left_out = checkpoint->damage;
        return RUMOR_OK;
    }
    const char *remedy = is_usable ? "name an older step's folder, or add --partial to do without "
                                     "the damaged files"
                                   : "name an older step's folder";
    return rumor_fail(err, RUMOR_IO, "cannot export %s (%s): %s", checkpoint->folder,
                      checkpoint->lacks_frozen ? "frozen tensors are in checkpoints/frozen, so "
                                                 "copy `checkpoints` whole"
                                               : remedy,
                      checkpoint->damage.message);
}

static rumor_status open_folder(rumor_export_source *source, const char *folder, bool does_without,
                                rumor_error *left_out, rumor_error *err)
{
    rumor_checkpoint_close(&source->checkpoint);
    RUMOR_TRY(rumor_checkpoint_open(&source->shelf, folder, RUMOR_LOOK_AT_ANY_JOB,
                                    &source->checkpoint, err));
    return judge(&source->checkpoint, does_without, left_out, err);
}

static rumor_status open_newest(rumor_export_source *source, const char *checkpoints,
                                bool does_without, rumor_arena *arena, rumor_error *left_out,
                                rumor_error *err)
{
    rumor_listing folders;
    RUMOR_TRY(rumor_folder_list(checkpoints, RUMOR_STEP_FOLDERS, arena, &folders, err));
    for (size_t i = 0; i < folders.count; i++) {
        rumor_error problem = {0};
        rumor_status status =
            open_folder(source, folders.paths[i], does_without, left_out, &problem);
        if (status != RUMOR_NOT_FOUND) {
            return status == RUMOR_OK ? status : rumor_fail(err, status, "%s", problem.message);
        }
        *left_out = i == 0 ? problem : *left_out;
    }
    if (folders.count > 0) {
        return rumor_fail(err, RUMOR_NOT_FOUND, "%s", left_out->message);
    }
    return rumor_fail(err, RUMOR_NOT_FOUND, "%s holds no checkpoint; %s", source->output->path,
                      holds(source->output->path, "model.safetensors")
                          ? "its model.safetensors is the final model"
                          : "name a job's output, or a folder step-N under its `checkpoints`");
}

rumor_status rumor_export_source_open(const rumor_export_options *options,
                                      rumor_export_source *source, rumor_error *left_out,
                                      rumor_error *err)
{
    *source = (rumor_export_source){0};
    char given[PATH_MAX];
    if (!realpath(options->checkpoint, given)) {
        return rumor_file_fail("find", options->checkpoint, err);
    }
    char output[PATH_MAX];
    RUMOR_TRY(rumor_path_print(output, err, "%s/.", given));
    if (access(output, F_OK) != 0) {
        return rumor_fail(err, RUMOR_INVALID, "%s is no folder; name the one that it is in", given);
    }
    bool is_step = holds(given, RUMOR_RANK_FILES);
    bool is_shelf = !is_step && holds(given, RUMOR_STEP_FOLDERS);
    memcpy(output, given, sizeof output);
    const char *above = is_step ? dirname(dirname(output)) : is_shelf ? dirname(output) : output;
    RUMOR_TRY(rumor_destination_open(above, &source->output, err));
    source->output->patience_seconds = PATIENCE_SECONDS;
    static const rumor_engine_layout no_tensors;
    const rumor_state nothing = {.layout = &no_tensors};
    RUMOR_TRY(rumor_shelf_open(&source->shelf, source->output, "", &nothing, err));
    if (is_step) {
        return open_folder(source, given, options->does_without, left_out, err);
    }
    char checkpoints[PATH_MAX];
    RUMOR_TRY(rumor_path_print(checkpoints, err, "%s%s", given, is_shelf ? "" : "/checkpoints"));
    rumor_arena arena = {0};
    rumor_status status =
        open_newest(source, checkpoints, options->does_without, &arena, left_out, err);
    rumor_arena_free(&arena);
    return status;
}

void rumor_export_source_close(rumor_export_source *source)
{
    rumor_checkpoint_close(&source->checkpoint);
    rumor_shelf_close(&source->shelf);
    rumor_destination_close(source->output);
}
