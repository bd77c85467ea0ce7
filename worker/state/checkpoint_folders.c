/* Finding and judging checkpoint folders. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "common/placement.h"
#include "worker/state/checkpoint.h"

rumor_status rumor_shelf_open(rumor_shelf *shelf, rumor_destination *destination,
                              const char *job_id, const rumor_state *state, rumor_error *err)
{
    *shelf = (rumor_shelf){.destination = destination,
                           .jobs = json_pack("{s:b}", job_id, true),
                           .weights = json_object(),
                           .damaged = json_object()};
    pthread_mutex_init(&shelf->mutex, NULL);
    bool allocated = shelf->jobs && shelf->weights && shelf->damaged;
    for (size_t i = 0; allocated && i < state->layout->tensor_count; i++) {
        const rumor_tensor *tensor = &state->layout->tensors[i].tensor;
        allocated = tensor->role != RUMOR_TRAINABLE ||
                    json_object_set_new_nocheck(shelf->weights, tensor->name, json_true()) == 0;
    }
    return allocated ? RUMOR_OK : rumor_fail_memory(err, "a list of checkpoints");
}

void rumor_shelf_close(rumor_shelf *shelf)
{
    if (shelf->destination) {
        json_decref(shelf->jobs);
        json_decref(shelf->weights);
        json_decref(shelf->damaged);
        pthread_mutex_destroy(&shelf->mutex);
    }
    *shelf = (rumor_shelf){0};
}

rumor_status rumor_shelf_list(rumor_destination *destination, rumor_arena *arena,
                              rumor_listing *folders, rumor_error *err)
{
    char path[PATH_MAX];
    *folders = (rumor_listing){0};
    RUMOR_TRY(rumor_path_print(path, err, "%s/checkpoints", destination->path));
    return rumor_reading_list(destination, path, RUMOR_STEP_FOLDERS, arena, folders, err);
}

uint32_t rumor_folder_step(const char *folder)
{
    const char *dash = strrchr(folder, '-');
    return dash && !strchr(dash, '/') ? (uint32_t)strtoul(dash + 1, NULL, 10) : 0;
}

/* Whether a file has failed verification. One that is written again gets another key. */
static bool recall_damage(rumor_shelf *shelf, const rumor_checkpoint_file *file, bool has_failed)
{
    char key[PATH_MAX + 32];
    (void)snprintf(key, sizeof key, "%.0f %s", file->saved_ms, file->path);
    pthread_mutex_lock(&shelf->mutex);
    if (has_failed) {
        json_object_set_new_nocheck(shelf->damaged, key, json_true());
    }
    bool is_damaged = json_object_get(shelf->damaged, key) != NULL;
    pthread_mutex_unlock(&shelf->mutex);
    return is_damaged;
}

static void add_damage(rumor_error *damage, const rumor_error *more)
{
    /* Many files may lack the same frozen tensor. */
    if (more->code != RUMOR_OK && !strstr(damage->message, more->message)) {
        rumor_error_set(damage, more->code, "%s%s%s", damage->message,
                        damage->code == RUMOR_OK ? "" : "; ", more->message);
    }
}

/* Only what says nothing about the file is an error. One that is gone has just been pruned. */
static rumor_status note_fault(rumor_checkpoint *checkpoint, const rumor_error *fault,
                               rumor_error *err)
{
    if (fault->code == RUMOR_UNIMPLEMENTED || fault->code == RUMOR_NO_MEMORY ||
        fault->code == RUMOR_TIMEOUT) {
        return rumor_fail(err, fault->code, "%s", fault->message);
    }
    if (fault->code != RUMOR_NOT_FOUND) {
        checkpoint->has_damage = true;
        add_damage(&checkpoint->damage, fault);
    }
    return RUMOR_OK;
}

static bool is_used(const rumor_checkpoint_file *file)
{
    return file->condition == RUMOR_FILE_UNVERIFIED || file->condition == RUMOR_FILE_VERIFIED;
}

static rumor_status add_folder(rumor_checkpoint *checkpoint, const char *folder, rumor_look look,
                               rumor_error *err)
{
    rumor_shelf *shelf = checkpoint->shelf;
    rumor_listing paths;
    RUMOR_TRY(rumor_reading_list(shelf->destination, folder, RUMOR_RANK_FILES, &checkpoint->arena,
                                 &paths, err));
    rumor_checkpoint_file *files =
        RUMOR_NEW(&checkpoint->arena, rumor_checkpoint_file, checkpoint->file_count + paths.count);
    if (!files) {
        return rumor_fail_memory(err, "a list of checkpoints");
    }
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        files[i] = checkpoint->files[i];
    }
    checkpoint->files = files;
    for (size_t i = paths.count; i-- > 0;) {
        rumor_checkpoint_file *file = &files[checkpoint->file_count];
        rumor_error fault;
        if (rumor_checkpoint_file_open(shelf->destination, paths.paths[i], file, &fault) !=
            RUMOR_OK) {
            RUMOR_TRY(note_fault(checkpoint, &fault, err));
            continue;
        }
        checkpoint->file_count++;
        if (look != RUMOR_LOOK_AT_ANY_JOB && !json_object_get(shelf->jobs, file->job_id)) {
            file->condition = RUMOR_FILE_UNUSED;
        } else if (recall_damage(shelf, file, false)) {
            file->condition = RUMOR_FILE_DAMAGED;
            checkpoint->has_damage = true;
        }
    }
    return RUMOR_OK;
}

/* A run under another grid may have left files behind. The last one written says which counts. */
static const rumor_checkpoint_file *settle_sharding(rumor_checkpoint *checkpoint)
{
    const rumor_checkpoint_file *newest = NULL;
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        const rumor_checkpoint_file *file = &checkpoint->files[i];
        if (file->condition != RUMOR_FILE_UNUSED &&
            (!newest || file->saved_ms > newest->saved_ms)) {
            newest = file;
        }
    }
    if (!newest) {
        return NULL;
    }
    checkpoint->shards = newest->origin.shards;
    checkpoint->sharding = newest->origin.sharding;
    uint32_t live = UINT32_MAX;
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        rumor_checkpoint_file *file = &checkpoint->files[i];
        if (!rumor_checkpoint_is_alike(checkpoint, &file->origin)) {
            file->condition = RUMOR_FILE_UNUSED;
        } else if (file->condition != RUMOR_FILE_UNUSED) {
            checkpoint->used_count++;
            live = RUMOR_MIN(live, file->origin.parting ? 0 : file->origin.live);
        }
    }
    checkpoint->complete = checkpoint->used_count >= live;
    return newest;
}

bool rumor_checkpoint_is_kin(const rumor_checkpoint *checkpoint, const rumor_checkpoint_file *file,
                             uint32_t replica)
{
    const Rumor__V1__GroupSpec *kin = checkpoint->kin;
    return !kin || rumor_group_of(kin, file->origin.replica) ==
                       rumor_group_of(kin, replica % file->origin.replicas);
}

/* Kin counts most, then the step, then being the replica's own. */
static uint64_t merit(const rumor_checkpoint *checkpoint, const rumor_checkpoint_file *file,
                      uint32_t replica)
{
    bool is_own = file->origin.replica == replica % file->origin.replicas;
    return (uint64_t)rumor_checkpoint_is_kin(checkpoint, file, replica) << 33 |
           (uint64_t)file->progress.step << 1 | is_own;
}

rumor_checkpoint_file *rumor_checkpoint_pick(const rumor_checkpoint *checkpoint, uint32_t replica,
                                             uint32_t shard)
{
    rumor_checkpoint_file *best = NULL;
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        rumor_checkpoint_file *file = &checkpoint->files[i];
        if (is_used(file) && file->origin.shard == shard &&
            (!best || merit(checkpoint, file, replica) > merit(checkpoint, best, replica))) {
            best = file;
        }
    }
    return best;
}

static rumor_status find_frozen(const rumor_checkpoint *checkpoint,
                                const rumor_checkpoint_file *file, rumor_error *err)
{
    for (size_t i = 0; checkpoint->look != RUMOR_LOOK_PAST_FROZEN && i < file->frozen.count; i++) {
        rumor_frozen_file found;
        RUMOR_TRY(rumor_frozen_find(checkpoint->shelf->destination,
                                    &file->frozen.references[i].hash, &found, err));
    }
    return RUMOR_OK;
}

rumor_status rumor_checkpoint_verify(rumor_checkpoint *checkpoint, rumor_checkpoint_file *file,
                                     rumor_error *err)
{
    rumor_shelf *shelf = checkpoint->shelf;
    rumor_error fault;
    if (file->condition != RUMOR_FILE_UNVERIFIED) {
        return RUMOR_OK;
    }
    bool is_whole =
        rumor_checkpoint_file_verify(shelf->destination, file, shelf->weights, &fault) == RUMOR_OK;
    if (is_whole && find_frozen(checkpoint, file, &fault) == RUMOR_OK) {
        file->condition = RUMOR_FILE_VERIFIED;
        return RUMOR_OK;
    }
    RUMOR_TRY(note_fault(checkpoint, &fault, err));
    file->condition = RUMOR_FILE_DAMAGED;
    checkpoint->is_in_doubt |= fault.code != RUMOR_INVALID;
    checkpoint->lacks_frozen |= is_whole;
    /* The next save mends a frozen tensor. */
    recall_damage(shelf, file, !is_whole);
    return RUMOR_OK;
}

rumor_status rumor_checkpoint_choose(rumor_checkpoint *checkpoint, uint32_t replica,
                                     rumor_error *err)
{
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        uint32_t shard = checkpoint->files[i].origin.shard;
        for (rumor_checkpoint_file *file;
             (file = rumor_checkpoint_pick(checkpoint, replica, shard)) &&
             file->condition == RUMOR_FILE_UNVERIFIED;) {
            RUMOR_TRY(rumor_checkpoint_verify(checkpoint, file, err));
        }
    }
    return RUMOR_OK;
}

static rumor_status judge(rumor_checkpoint *checkpoint, rumor_look look, rumor_error *err)
{
    if (look == RUMOR_LOOK_VERIFYING || look == RUMOR_LOOK_PAST_FROZEN) {
        RUMOR_TRY(rumor_checkpoint_choose(checkpoint, 0, err));
    }
    uint32_t shard = 0;
    while (rumor_checkpoint_pick(checkpoint, 0, shard)) {
        shard++;
    }
    checkpoint->usable = shard == checkpoint->shards;
    return RUMOR_OK;
}

/* Take the shards that it lacks from the same job's parting files under `step`. */
static rumor_status borrow(rumor_checkpoint *checkpoint, const char *job_id, uint32_t step,
                           rumor_look look, rumor_error *err)
{
    char folder[PATH_MAX];
    RUMOR_TRY(rumor_path_print(folder, err, "%s/checkpoints/step-%u",
                               checkpoint->shelf->destination->path, step));
    rumor_checkpoint before = {.file_count = checkpoint->file_count};
    RUMOR_TRY(add_folder(checkpoint, folder, look, err));
    before.files = checkpoint->files;
    for (size_t i = before.file_count; i < checkpoint->file_count; i++) {
        rumor_checkpoint_file *file = &checkpoint->files[i];
        if (!file->origin.parting || strcmp(file->job_id, job_id) != 0 ||
            !rumor_checkpoint_is_alike(checkpoint, &file->origin) ||
            rumor_checkpoint_pick(&before, 0, file->origin.shard)) {
            file->condition = RUMOR_FILE_UNUSED;
        } else {
            checkpoint->first_step = RUMOR_MIN(checkpoint->first_step, step);
            checkpoint->last_step = RUMOR_MAX(checkpoint->last_step, step);
        }
    }
    return judge(checkpoint, look, err);
}

rumor_status rumor_checkpoint_open(rumor_shelf *shelf, const char *folder, rumor_look look,
                                   rumor_checkpoint *checkpoint, rumor_error *err)
{
    uint32_t step = rumor_folder_step(folder);
    *checkpoint = (rumor_checkpoint){
        .shelf = shelf, .look = look, .step = step, .first_step = step, .last_step = step};
    checkpoint->folder = rumor_arena_strdup(&checkpoint->arena, folder);
    RUMOR_TRY(checkpoint->folder ? add_folder(checkpoint, folder, look, err)
                                 : rumor_fail_memory(err, "a list of checkpoints"));
    checkpoint->own_count = checkpoint->file_count;
    const rumor_checkpoint_file *newest = settle_sharding(checkpoint);
    if (!newest) {
        return RUMOR_OK;
    }
    RUMOR_TRY(judge(checkpoint, look, err));
    const char *job_id = newest->job_id;
    bool may_borrow = newest->origin.parting && *job_id && checkpoint->shards > 1;
    if (!checkpoint->usable && may_borrow) {
        RUMOR_TRY(borrow(checkpoint, job_id, step - 1, look, err));
    }
    if (!checkpoint->usable && may_borrow) {
        RUMOR_TRY(borrow(checkpoint, job_id, step + 1, look, err));
    }
    checkpoint->complete &= checkpoint->usable;
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        const rumor_checkpoint_file *file = &checkpoint->files[i];
        checkpoint->round = RUMOR_MAX(checkpoint->round, is_used(file) ? file->progress.round : 0);
    }
    return RUMOR_OK;
}

void rumor_checkpoint_close(rumor_checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        rumor_checkpoint_file_close(&checkpoint->files[i]);
    }
    rumor_arena_free(&checkpoint->arena);
    *checkpoint = (rumor_checkpoint){0};
}

static rumor_status find(rumor_shelf *shelf, uint32_t last_step, rumor_look look,
                         rumor_checkpoint *found, rumor_error *err)
{
    *found = (rumor_checkpoint){0};
    rumor_checkpoint passed = {0};
    rumor_listing folders;
    rumor_status status = rumor_shelf_list(shelf->destination, &passed.arena, &folders, err);
    bool is_settled = false;
    for (size_t i = 0; status == RUMOR_OK && i < folders.count && !is_settled; i++) {
        if (rumor_folder_step(folders.paths[i]) > last_step) {
            continue;
        }
        rumor_checkpoint candidate;
        status = rumor_checkpoint_open(shelf, folders.paths[i], look, &candidate, err);
        add_damage(&passed.damage, &candidate.damage);
        passed.has_damage |= candidate.has_damage;
        passed.is_in_doubt |= candidate.is_in_doubt;
        passed.lacks_frozen |= candidate.lacks_frozen;
        if (status == RUMOR_OK && candidate.usable) {
            /* Whoever has not written an older one by now never will. */
            is_settled = candidate.complete || found->usable || candidate.step == last_step;
            rumor_checkpoint_close(found);
            *found = candidate;
        } else {
            rumor_checkpoint_close(&candidate);
        }
    }
    rumor_arena_free(&passed.arena);
    if (status != RUMOR_OK) {
        rumor_checkpoint_close(found);
    }
    found->damage = passed.damage;
    found->has_damage = passed.has_damage;
    found->is_in_doubt = passed.is_in_doubt;
    found->lacks_frozen = passed.lacks_frozen;
    return status;
}

/* What a reader holds itself plays no part in the choice, so that all make the same one. */
rumor_status rumor_checkpoint_find(rumor_shelf *shelf, uint32_t last_step, rumor_look look,
                                   rumor_checkpoint *found, rumor_error *err)
{
    RUMOR_TRY(find(shelf, last_step, look, found, err));
    return !found->usable && found->lacks_frozen && !found->is_in_doubt
               ? find(shelf, last_step, RUMOR_LOOK_PAST_FROZEN, found, err)
               : RUMOR_OK;
}
