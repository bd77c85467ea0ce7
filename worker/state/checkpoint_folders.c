/* Finding, judging and removing checkpoint folders. */
#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "common/files.h"
#include "common/macros.h"
#include "worker/state/checkpoint.h"

typedef struct {
    const char **paths; /* highest number first */
    size_t count;
} listing;

static int by_falling_number(const struct dirent **left, const struct dirent **right)
{
    return versionsort(right, left);
}

static rumor_status list(const char *folder, const char *pattern, rumor_arena *arena, listing *out,
                         rumor_error *err)
{
    *out = (listing){0};
    struct dirent **entries = NULL;
    int count = folder ? scandir(folder, &entries, NULL, by_falling_number) : 0;
    if (count < 0) {
        return errno == ENOENT || errno == ENOTDIR ? RUMOR_OK
                                                   : rumor_file_fail("list", folder, err);
    }
    out->paths = RUMOR_NEW(arena, const char *, (size_t)count);
    bool allocated = folder && out->paths;
    for (int i = 0; i < count; i++) {
        if (allocated && fnmatch(pattern, entries[i]->d_name, FNM_EXTMATCH) == 0) {
            out->paths[out->count] = rumor_arena_printf(arena, "%s/%s", folder, entries[i]->d_name);
            allocated = out->paths[out->count++] != NULL;
        }
        free(entries[i]);
    }
    free(entries);
    return allocated ? RUMOR_OK : rumor_fail_memory(err, "a list of checkpoints");
}

static rumor_status list_folders(const char *output, rumor_arena *arena, listing *out,
                                 rumor_error *err)
{
    return list(rumor_arena_printf(arena, "%s/checkpoints", output), "step-+([0-9])", arena, out,
                err);
}

static uint32_t step_of(const char *folder)
{
    return (uint32_t)strtoul(strrchr(folder, '-') + 1, NULL, 10);
}

static rumor_status read_origin(rumor_checkpoint_file *file, rumor_error *err)
{
    const rumor_safetensors *image = &file->image;
    uint32_t format = 0;
    RUMOR_TRY(rumor_image_count(image, "rumor_checkpoint", &format, err));
    if (format > RUMOR_CHECKPOINT_FORMAT) {
        return rumor_fail(err, RUMOR_UNIMPLEMENTED,
                          "it has checkpoint format %u and this Rumor reads up to %d; upgrade it",
                          format, RUMOR_CHECKPOINT_FORMAT);
    }
    rumor_origin *origin = &file->origin;
    uint32_t parting = 0;
    RUMOR_TRY(rumor_image_count(image, "replica", &origin->replica, err));
    RUMOR_TRY(rumor_image_count(image, "replicas", &origin->replicas, err));
    RUMOR_TRY(rumor_image_count(image, "shard", &origin->shard, err));
    RUMOR_TRY(rumor_image_count(image, "shards", &origin->shards, err));
    RUMOR_TRY(rumor_image_count(image, "live", &origin->live, err));
    RUMOR_TRY(rumor_image_count(image, "parting", &parting, err));
    RUMOR_TRY(rumor_image_number(image, "saved_ms", 0x1p53, &file->saved_ms, err));
    origin->parting = parting != 0;
    origin->sharding = rumor_safetensors_metadata(image, "sharding");
    if (!origin->sharding || origin->shard >= origin->shards || origin->replicas == 0) {
        return rumor_fail(err, RUMOR_INVALID, "its metadata names no place in a grid");
    }
    return rumor_image_progress(image, &file->progress, err);
}

static rumor_status open_file(rumor_checkpoint *checkpoint, const char *path, rumor_error *err)
{
    rumor_checkpoint_file *file = &checkpoint->files[checkpoint->file_count];
    rumor_error problem;
    rumor_status status = rumor_safetensors_open(path, &file->image, &problem);
    if (status == RUMOR_OK && (status = read_origin(file, &problem)) != RUMOR_OK) {
        rumor_error_prefix(&problem, "%s", path);
    }
    if (status == RUMOR_OK) {
        checkpoint->file_count++;
        return RUMOR_OK;
    }
    rumor_safetensors_free(&file->image);
    if (status == RUMOR_UNIMPLEMENTED || status == RUMOR_NO_MEMORY) {
        return rumor_fail(err, status, "%s", problem.message);
    }
    checkpoint->damage = problem;
    return RUMOR_OK;
}

/* A run under another grid may have left files behind. The last one written says which counts. */
static void drop_other_shardings(rumor_checkpoint *checkpoint)
{
    rumor_checkpoint_file *files = checkpoint->files;
    size_t newest = 0;
    for (size_t i = 1; i < checkpoint->file_count; i++) {
        newest = files[i].saved_ms > files[newest].saved_ms ? i : newest;
    }
    rumor_origin wanted = files[newest].origin;
    size_t kept = 0;
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        if (files[i].origin.shards == wanted.shards &&
            strcmp(files[i].origin.sharding, wanted.sharding) == 0) {
            files[kept++] = files[i];
        } else {
            rumor_safetensors_free(&files[i].image);
        }
    }
    checkpoint->file_count = kept;
}

static void judge(rumor_checkpoint *checkpoint)
{
    uint32_t live = UINT32_MAX;
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        const rumor_checkpoint_file *file = &checkpoint->files[i];
        live = RUMOR_MIN(live, file->origin.parting ? 0 : file->origin.live);
        checkpoint->round = RUMOR_MAX(checkpoint->round, file->progress.round);
    }
    uint32_t shard = 0;
    while (rumor_checkpoint_pick(checkpoint, 0, shard)) {
        shard++;
    }
    checkpoint->usable = shard == checkpoint->files[0].origin.shards;
    checkpoint->complete = checkpoint->usable && checkpoint->file_count >= live;
}

static rumor_status open_folder(const char *folder, rumor_checkpoint *checkpoint, rumor_error *err)
{
    *checkpoint = (rumor_checkpoint){.step = step_of(folder)};
    listing paths;
    checkpoint->folder = rumor_arena_strdup(&checkpoint->arena, folder);
    RUMOR_TRY(
        list(checkpoint->folder, "rank-+([0-9]).safetensors", &checkpoint->arena, &paths, err));
    checkpoint->files = RUMOR_NEW(&checkpoint->arena, rumor_checkpoint_file, paths.count);
    if (!checkpoint->files) {
        return rumor_fail_memory(err, "a list of checkpoints");
    }
    for (size_t i = paths.count; i-- > 0;) {
        RUMOR_TRY(open_file(checkpoint, paths.paths[i], err));
    }
    if (checkpoint->file_count > 0) {
        drop_other_shardings(checkpoint);
        judge(checkpoint);
    }
    return RUMOR_OK;
}

void rumor_checkpoint_close(rumor_checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        rumor_safetensors_free(&checkpoint->files[i].image);
    }
    rumor_arena_free(&checkpoint->arena);
    *checkpoint = (rumor_checkpoint){0};
}

const rumor_checkpoint_file *rumor_checkpoint_pick(const rumor_checkpoint *checkpoint,
                                                   uint32_t replica, uint32_t shard)
{
    const rumor_checkpoint_file *best = NULL;
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        const rumor_checkpoint_file *file = &checkpoint->files[i];
        bool is_own = file->origin.replica == replica % file->origin.replicas;
        if (file->origin.shard == shard &&
            (!best || file->progress.step > best->progress.step ||
             (file->progress.step == best->progress.step && is_own))) {
            best = file;
        }
    }
    return best;
}

rumor_status rumor_checkpoint_find(const char *output, uint32_t last_step, rumor_checkpoint *found,
                                   rumor_error *err)
{
    *found = (rumor_checkpoint){0};
    rumor_error damage = {0};
    rumor_arena arena = {0};
    listing folders;
    rumor_status status = list_folders(output, &arena, &folders, err);
    bool is_settled = false;
    for (size_t i = 0; status == RUMOR_OK && i < folders.count && !is_settled; i++) {
        if (step_of(folders.paths[i]) > last_step) {
            continue;
        }
        rumor_checkpoint candidate;
        status = open_folder(folders.paths[i], &candidate, err);
        damage = candidate.damage.code != RUMOR_OK ? candidate.damage : damage;
        if (status == RUMOR_OK && candidate.usable) {
            /* Whoever has not written an older one by now never will. */
            is_settled = candidate.complete || found->usable || candidate.step == last_step;
            rumor_checkpoint_close(found);
            *found = candidate;
        } else {
            rumor_checkpoint_close(&candidate);
        }
    }
    rumor_arena_free(&arena);
    if (status != RUMOR_OK) {
        rumor_checkpoint_close(found);
    }
    found->damage = damage;
    return status;
}

rumor_status rumor_checkpoint_prune(const char *output, rumor_error *err)
{
    rumor_checkpoint newest;
    RUMOR_TRY(rumor_checkpoint_find(output, UINT32_MAX, &newest, err));
    uint32_t resumed_step = newest.step;
    rumor_checkpoint_close(&newest);
    rumor_checkpoint before;
    RUMOR_TRY(rumor_checkpoint_find(output, RUMOR_MAX(resumed_step, 1) - 1, &before, err));
    uint32_t spare_step = before.step;
    rumor_checkpoint_close(&before);

    rumor_arena arena = {0};
    listing folders;
    rumor_status status = list_folders(output, &arena, &folders, err);
    for (size_t i = 0; status == RUMOR_OK && i < folders.count; i++) {
        uint32_t step = step_of(folders.paths[i]);
        if (step < resumed_step && step != spare_step) {
            status = rumor_folder_remove(folders.paths[i], err);
        }
    }
    rumor_arena_free(&arena);
    return status;
}

rumor_status rumor_checkpoint_remove_parting(const char *output, rumor_error *err)
{
    rumor_arena arena = {0};
    listing folders;
    rumor_status status = list_folders(output, &arena, &folders, err);
    for (size_t i = 0; status == RUMOR_OK && i < folders.count; i++) {
        rumor_checkpoint checkpoint;
        status = open_folder(folders.paths[i], &checkpoint, err);
        bool is_parting = status == RUMOR_OK && checkpoint.file_count > 0;
        for (size_t f = 0; f < checkpoint.file_count; f++) {
            is_parting &= checkpoint.files[f].origin.parting;
        }
        rumor_checkpoint_close(&checkpoint);
        if (is_parting) {
            status = rumor_folder_remove(folders.paths[i], err);
        }
    }
    rumor_arena_free(&arena);
    return status;
}
