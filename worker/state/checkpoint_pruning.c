/* Removing checkpoints. */
#include <errno.h>
#include <jansson.h>
#include <math.h>
#include <unistd.h>

#include "common/macros.h"
#include "worker/state/checkpoint.h"

typedef struct {
    uint32_t first;
    uint32_t last;
} step_range;

/* A header that is damaged is of no use to anyone, but one that others may read is. */
static rumor_status add_wanted(rumor_destination *destination, const char *path, json_t *wanted,
                               rumor_error *err)
{
    rumor_checkpoint_file file;
    rumor_status status = rumor_checkpoint_file_open(destination, path, &file, err);
    for (size_t i = 0; status == RUMOR_OK && i < file.frozen.count; i++) {
        if (json_object_set_new(wanted, file.frozen.references[i].hash.text, json_true()) != 0) {
            status = rumor_fail_memory(err, "a list of frozen tensors");
        }
    }
    rumor_checkpoint_file_close(&file);
    return status == RUMOR_INVALID || status == RUMOR_NOT_FOUND ? RUMOR_OK : status;
}

static rumor_status list_wanted(rumor_destination *destination, rumor_arena *arena, json_t *wanted,
                                rumor_error *err)
{
    rumor_listing folders;
    RUMOR_TRY(rumor_shelf_list(destination, arena, &folders, err));
    for (size_t i = 0; i < folders.count; i++) {
        rumor_listing files;
        RUMOR_TRY(rumor_folder_list(folders.paths[i], RUMOR_RANK_FILES, arena, &files, err));
        for (size_t j = 0; j < files.count; j++) {
            RUMOR_TRY(add_wanted(destination, files.paths[j], wanted, err));
        }
    }
    return RUMOR_OK;
}

/* `obsolete_seconds` is when the newest of the files just removed was written, and infinite once
 * nobody saves any more. */
static rumor_status sweep_frozen(rumor_destination *destination, double obsolete_seconds,
                                 rumor_error *err)
{
    if (!rumor_frozen_has_any(destination)) {
        return RUMOR_OK;
    }
    json_auto_t *wanted = json_object();
    rumor_arena arena = {0};
    rumor_status status = list_wanted(destination, &arena, wanted, err);
    rumor_arena_free(&arena);
    RUMOR_TRY(status);
    RUMOR_TRY(rumor_frozen_sweep(destination, wanted, obsolete_seconds, err));
    if (isinf(obsolete_seconds)) {
        rumor_frozen_remove_folder(destination);
    }
    return RUMOR_OK;
}

static rumor_status remove_if_ours(rumor_shelf *shelf, const char *folder, bool only_parting,
                                   double *obsolete_seconds, rumor_error *err)
{
    rumor_checkpoint checkpoint;
    rumor_status status =
        rumor_checkpoint_open(shelf, folder, RUMOR_LOOK_AT_HEADERS, &checkpoint, err);
    bool goes = status == RUMOR_OK && (checkpoint.own_count > 0 || !only_parting);
    for (size_t i = 0; i < checkpoint.own_count; i++) {
        const rumor_checkpoint_file *file = &checkpoint.files[i];
        goes &=
            json_object_get(shelf->jobs, file->job_id) && (file->origin.parting || !only_parting);
    }
    for (size_t i = 0; goes && i < checkpoint.own_count; i++) {
        *obsolete_seconds =
            fmax(*obsolete_seconds, rumor_file_written_seconds(checkpoint.files[i].path));
    }
    rumor_checkpoint_close(&checkpoint);
    /* A link goes without what it leads to. A script may keep files of its own in a folder. */
    if (goes && unlink(folder) != 0) {
        rumor_files_remove(folder, "@(" RUMOR_RANK_FILES "|" RUMOR_DRAFT_FILES ")");
        if (rmdir(folder) != 0 && errno != ENOTEMPTY && errno != ENOENT) {
            return rumor_file_fail("remove", folder, err);
        }
    }
    return status;
}

/* The folders of the checkpoint to resume from and of the one before it; zero for none. */
static rumor_status find_kept(rumor_shelf *shelf, rumor_look look, step_range kept[2],
                              rumor_error *damage, rumor_error *err)
{
    uint32_t last_step = UINT32_MAX;
    for (int i = 0; i < 2; i++) {
        rumor_checkpoint found;
        RUMOR_TRY(rumor_checkpoint_find(shelf, last_step, look, &found, err));
        *damage = found.damage.code != RUMOR_OK ? found.damage : *damage;
        kept[i] = (step_range){found.first_step, found.last_step};
        last_step = RUMOR_MAX(found.first_step, 1) - 1;
        rumor_checkpoint_close(&found);
    }
    return RUMOR_OK;
}

static bool is_surplus(const char *folder, const step_range kept[2])
{
    uint32_t step = rumor_folder_step(folder);
    return step < kept[0].first && (step < kept[1].first || step > kept[1].last);
}

static rumor_status prune_folders(rumor_shelf *shelf, const rumor_listing *folders,
                                  double *obsolete_seconds, rumor_error *damage, rumor_error *err)
{
    step_range kept[2];
    rumor_error unverified = {0};
    RUMOR_TRY(find_kept(shelf, RUMOR_LOOK_AT_HEADERS, kept, &unverified, err));
    bool any = false;
    for (size_t i = 0; i < folders->count; i++) {
        any |= is_surplus(folders->paths[i], kept);
    }
    if (!any) {
        return RUMOR_OK;
    }
    rumor_frozen_forget(shelf->destination);
    RUMOR_TRY(find_kept(shelf, RUMOR_LOOK_VERIFYING, kept, damage, err));
    for (size_t i = 0; i < folders->count; i++) {
        if (is_surplus(folders->paths[i], kept)) {
            RUMOR_TRY(remove_if_ours(shelf, folders->paths[i], false, obsolete_seconds, err));
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_checkpoint_prune(rumor_shelf *shelf, rumor_error *damage, rumor_error *err)
{
    *damage = (rumor_error){0};
    rumor_arena arena = {0};
    rumor_listing folders;
    rumor_status status = rumor_shelf_list(shelf->destination, &arena, &folders, err);
    double obsolete_seconds = 0;
    if (status == RUMOR_OK) {
        status = prune_folders(shelf, &folders, &obsolete_seconds, damage, err);
    }
    rumor_arena_free(&arena);
    return status == RUMOR_OK ? sweep_frozen(shelf->destination, obsolete_seconds, err) : status;
}

rumor_status rumor_checkpoint_remove_parting(rumor_shelf *shelf, rumor_error *err)
{
    rumor_arena arena = {0};
    rumor_listing folders;
    rumor_status status = rumor_shelf_list(shelf->destination, &arena, &folders, err);
    double obsolete_seconds = INFINITY;
    for (size_t i = 0; status == RUMOR_OK && i < folders.count; i++) {
        status = remove_if_ours(shelf, folders.paths[i], true, &obsolete_seconds, err);
    }
    rumor_arena_free(&arena);
    return status == RUMOR_OK ? sweep_frozen(shelf->destination, obsolete_seconds, err) : status;
}

static rumor_status remove_file(const char *folder, uint32_t rank, uint32_t *spared,
                                double *obsolete_seconds, rumor_error *err)
{
    char path[PATH_MAX];
    RUMOR_TRY(rumor_path_print(path, err, "%s/rank-%u.safetensors", folder, rank));
    if (access(path, F_OK) != 0) {
        return RUMOR_OK;
    }
    if (*spared > 0) {
        --*spared;
        return RUMOR_OK;
    }
    *obsolete_seconds = fmax(*obsolete_seconds, rumor_file_written_seconds(path));
    if (unlink(path) != 0 && errno != ENOENT) {
        return rumor_file_fail("remove", path, err);
    }
    rmdir(folder);
    return RUMOR_OK;
}

rumor_status rumor_checkpoint_remove_rank(rumor_destination *destination, uint32_t rank,
                                          uint32_t step, uint32_t spared, rumor_error *err)
{
    rumor_arena arena = {0};
    rumor_listing folders;
    rumor_status status = rumor_shelf_list(destination, &arena, &folders, err);
    double obsolete_seconds = step == UINT32_MAX ? INFINITY : 0;
    for (size_t i = 0; status == RUMOR_OK && i < folders.count; i++) {
        if (rumor_folder_step(folders.paths[i]) < step) {
            status = remove_file(folders.paths[i], rank, &spared, &obsolete_seconds, err);
        }
    }
    rumor_arena_free(&arena);
    return status == RUMOR_OK ? sweep_frozen(destination, obsolete_seconds, err) : status;
}
