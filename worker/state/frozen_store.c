/* The files of frozen tensors. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/files.h"
#include "worker/state/frozen.h"

#define FOLDER "checkpoints/frozen"
#define TAG_AND_SUFFIX "?(-+([0-9a-f])).safetensors"

/* Tensors that a script keeps changing get new hashes for ever. */
enum { MOST_REMEMBERED = 1 << 16, STAMP_BYTES = 96 };

typedef struct {
    rumor_frozen_hash hash;
    rumor_frozen_file file;
    bool is_there;
} search;

/* What changes when a file does. */
typedef struct {
    char text[STAMP_BYTES];
    size_t size;
} stamp;

static double seconds_of(struct timespec time)
{
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

double rumor_file_written_seconds(const char *path)
{
    struct stat about;
    return stat(path, &about) == 0 ? seconds_of(about.st_mtim) : 0;
}

static rumor_status take_stamp(const char *path, stamp *out, rumor_error *err)
{
    struct stat about;
    if (stat(path, &about) != 0) {
        return rumor_file_fail("read", path, err);
    }
    out->size = (size_t)about.st_size;
    (void)snprintf(out->text, sizeof out->text, "%zu %.9f %.9f", out->size,
                   seconds_of(about.st_mtim), seconds_of(about.st_ctim));
    return RUMOR_OK;
}

void rumor_frozen_forget(rumor_destination *destination)
{
    json_decref(destination->good_files);
    destination->good_files = NULL;
}

static void remember(rumor_destination *destination, const search *task, const stamp *known)
{
    if (json_object_size(destination->good_files) >= MOST_REMEMBERED) {
        rumor_frozen_forget(destination);
    }
    destination->good_files = destination->good_files ? destination->good_files : json_object();
    json_object_set_new(destination->good_files, task->hash.text,
                        json_pack("[ss]", strrchr(task->file.path, '/') + 1, known->text));
}

static rumor_status recall(rumor_destination *destination, void *argument, rumor_error *err)
{
    search *task = argument;
    const char *name = NULL;
    const char *known = NULL;
    json_t *entry = json_object_get(destination->good_files, task->hash.text);
    if (json_unpack(entry, "[ss]", &name, &known) != 0) {
        return RUMOR_OK;
    }
    stamp now = {0};
    RUMOR_TRY(rumor_path_print(task->file.path, err, "%s/" FOLDER "/%s", destination->path, name));
    task->is_there =
        take_stamp(task->file.path, &now, NULL) == RUMOR_OK && strcmp(now.text, known) == 0;
    task->file.size = now.size;
    return RUMOR_OK;
}

rumor_status rumor_frozen_recall(rumor_destination *destination, const rumor_frozen_hash *hash,
                                 bool *is_there, rumor_error *err)
{
    search task = {.hash = *hash};
    rumor_status status = rumor_destination_run(destination, recall, &task, sizeof task, err);
    *is_there = task.is_there;
    return status;
}

typedef struct {
    XXH3_state_t *hash;
    atomic_uint *pulse;
} hashing;

static rumor_status hash_block(void *context, const void *bytes, size_t size, rumor_error *err)
{
    (void)err;
    hashing *scan = context;
    XXH3_128bits_update(scan->hash, bytes, size);
    atomic_fetch_add(scan->pulse, 1);
    return RUMOR_OK;
}

/* The copy at task->file.path. */
static rumor_status verify(rumor_destination *destination, search *task, rumor_error *err)
{
    const char *path = task->file.path;
    stamp before = {0};
    RUMOR_TRY(take_stamp(path, &before, err));
    hashing scan = {XXH3_createState(), destination->draft.pulse};
    if (!scan.hash) {
        return rumor_fail_memory(err, "a checksum");
    }
    XXH3_128bits_reset(scan.hash);
    rumor_status status = rumor_file_scan(path, 0, before.size, hash_block, &scan, err);
    rumor_frozen_hash found = rumor_frozen_hash_of(scan.hash);
    XXH3_freeState(scan.hash);
    RUMOR_TRY(status);
    if (strcmp(found.text, task->hash.text) != 0) {
        return rumor_fail(err, RUMOR_INVALID, "%s is damaged: its checksum does not match", path);
    }
    task->file.size = before.size;
    remember(destination, task, &before);
    return RUMOR_OK;
}

static rumor_status list(const rumor_destination *destination, const char *pattern,
                         rumor_arena *arena, rumor_listing *files, rumor_error *err)
{
    char folder[PATH_MAX];
    *files = (rumor_listing){0};
    RUMOR_TRY(rumor_path_print(folder, err, "%s/" FOLDER, destination->path));
    return rumor_folder_list(folder, pattern, arena, files, err);
}

static rumor_status list_copies(const rumor_destination *destination, const rumor_frozen_hash *hash,
                                rumor_arena *arena, rumor_listing *copies, rumor_error *err)
{
    const char *pattern = rumor_arena_printf(arena, "%s" TAG_AND_SUFFIX, hash->text);
    return pattern ? list(destination, pattern, arena, copies, err)
                   : rumor_fail_memory(err, "a list of files");
}

static rumor_status verify_any(rumor_destination *destination, search *task, rumor_arena *arena,
                               rumor_error *err)
{
    rumor_listing copies = {0};
    RUMOR_TRY(list_copies(destination, &task->hash, arena, &copies, err));
    rumor_status status = RUMOR_NOT_FOUND;
    for (size_t i = 0; status != RUMOR_OK && i < copies.count; i++) {
        RUMOR_TRY(rumor_path_print(task->file.path, err, "%s", copies.paths[i]));
        status = verify(destination, task, err);
    }
    return status == RUMOR_NOT_FOUND
               ? rumor_fail(err, RUMOR_INVALID, "%s/" FOLDER "/%s.safetensors is missing",
                            destination->path, task->hash.text)
               : status;
}

static rumor_status find(rumor_destination *destination, void *argument, rumor_error *err)
{
    search *task = argument;
    RUMOR_TRY(recall(destination, task, err));
    rumor_arena arena = {0};
    rumor_status status = task->is_there ? RUMOR_OK : verify_any(destination, task, &arena, err);
    rumor_arena_free(&arena);
    return status;
}

rumor_status rumor_frozen_find(rumor_destination *destination, const rumor_frozen_hash *hash,
                               rumor_frozen_file *file, rumor_error *err)
{
    search task = {.hash = *hash};
    rumor_status status = rumor_destination_run(destination, find, &task, sizeof task, err);
    *file = task.file;
    return status;
}

/* Where it fails, a file that is swept after all is written again by the next save. */
static rumor_status touch(rumor_destination *destination, void *hash, rumor_error *err)
{
    (void)err;
    rumor_arena arena = {0};
    rumor_listing copies = {0};
    if (list_copies(destination, hash, &arena, &copies, NULL) == RUMOR_OK) {
        for (size_t i = 0; i < copies.count; i++) {
            (void)utimensat(AT_FDCWD, copies.paths[i], NULL, 0);
        }
    }
    rumor_arena_free(&arena);
    return RUMOR_OK;
}

rumor_status rumor_frozen_renew(rumor_destination *destination, const rumor_frozen_tensor *tensors,
                                size_t count, rumor_error *err)
{
    /* A first save refers to what it resumed from, which is kept. */
    json_auto_t *before = destination->saved_frozen;
    destination->saved_frozen = json_object();
    for (size_t i = 0; i < count; i++) {
        rumor_frozen_hash hash = tensors[i].hash;
        if (before && !json_object_get(before, hash.text)) {
            RUMOR_TRY(rumor_destination_run(destination, touch, &hash, sizeof hash, err));
        }
        json_object_set_new(destination->saved_frozen, hash.text, json_true());
    }
    return RUMOR_OK;
}

static rumor_status read_tensor(void *tensor, size_t index, size_t offset, size_t bytes, void *to,
                                rumor_error *err)
{
    (void)index;
    return rumor_frozen_tensor_read(tensor, offset, bytes, to, err);
}

static rumor_status note_written(rumor_destination *destination, void *argument, rumor_error *err)
{
    (void)err;
    const search *task = argument;
    stamp now = {0};
    if (take_stamp(task->file.path, &now, NULL) == RUMOR_OK) {
        remember(destination, task, &now);
    }
    return RUMOR_OK;
}

rumor_status rumor_frozen_store(rumor_destination *destination, const rumor_frozen_tensor *tensor,
                                rumor_error *err)
{
    search task = {.hash = tensor->hash};
    rumor_status status = rumor_frozen_find(destination, &task.hash, &task.file, err);
    if (status == RUMOR_OK || status == RUMOR_TIMEOUT) {
        return status;
    }
    char name[PATH_MAX];
    char suffix[sizeof "-0123456789abcdef"] = "";
    uint64_t tag = 0;
    if (destination->draft.cannot_rename) {
        if (getrandom(&tag, sizeof tag, 0) != sizeof tag) {
            return rumor_file_fail("name a file in", destination->path, err);
        }
        (void)snprintf(suffix, sizeof suffix, "-%016" PRIx64, tag);
    }
    RUMOR_TRY(rumor_path_print(name, err, FOLDER "/%s%s.safetensors", task.hash.text, suffix));
    RUMOR_TRY(rumor_path_print(task.file.path, err, "%s/%s", destination->path, name));
    rumor_contents contents = {
        .header = &tensor->header, .read = read_tensor, .context = (void *)tensor};
    RUMOR_TRY(rumor_destination_write(destination, name, &contents, err));
    return rumor_destination_run(destination, note_written, &task, sizeof task, err);
}

bool rumor_frozen_has_any(const rumor_destination *destination)
{
    char folder[PATH_MAX];
    return rumor_path_print(folder, NULL, "%s/" FOLDER, destination->path) == RUMOR_OK &&
           access(folder, F_OK) == 0;
}

static rumor_frozen_hash hash_in_name(const char *path)
{
    rumor_frozen_hash hash;
    (void)snprintf(hash.text, sizeof hash.text, "%s", strrchr(path, '/') + 1);
    return hash;
}

typedef struct {
    const json_t *wanted;
    double obsolete_seconds;
    json_t *copies; /* for each hash, how many are yet to be looked at */
    json_t *kept;   /* the hashes that have a good copy among those before */
} sweeping;

static json_int_t count_copies(sweeping *sweep, const char *hash, int more)
{
    json_int_t count = json_integer_value(json_object_get(sweep->copies, hash)) + more;
    json_object_set_new(sweep->copies, hash, json_integer(count));
    return count;
}

/* The first good copy stays, so two workers that sweep at once spare the same one. */
static bool is_surplus(rumor_destination *destination, sweeping *sweep, const char *path)
{
    search task = {.hash = hash_in_name(path)};
    const char *hash = task.hash.text;
    bool is_old = rumor_file_written_seconds(path) < sweep->obsolete_seconds;
    if (!json_object_get(sweep->wanted, hash)) {
        return is_old;
    }
    if (json_object_get(sweep->kept, hash)) {
        return true;
    }
    if (count_copies(sweep, hash, -1) <= 0 ||
        rumor_path_print(task.file.path, NULL, "%s", path) != RUMOR_OK) {
        return false;
    }
    rumor_status status = verify(destination, &task, NULL);
    if (status == RUMOR_OK) {
        json_object_set_new(sweep->kept, hash, json_true());
    }
    return status == RUMOR_INVALID && is_old;
}

rumor_status rumor_frozen_sweep(rumor_destination *destination, const json_t *wanted,
                                double obsolete_seconds, rumor_error *err)
{
    json_auto_t *copies = json_object();
    json_auto_t *kept = json_object();
    sweeping sweep = {wanted, obsolete_seconds, copies, kept};
    rumor_arena arena = {0};
    rumor_listing files;
    rumor_status status = list(
        destination, "@(+([0-9a-f])" TAG_AND_SUFFIX "|" RUMOR_DRAFT_FILES ")", &arena, &files, err);
    for (size_t i = 0; i < files.count; i++) {
        count_copies(&sweep, hash_in_name(files.paths[i]).text, 1);
    }
    for (size_t i = 0; status == RUMOR_OK && i < files.count; i++) {
        const char *path = files.paths[i];
        if (is_surplus(destination, &sweep, path) && unlink(path) != 0 && errno != ENOENT) {
            status = rumor_file_fail("remove", path, err);
        }
        atomic_fetch_add(destination->draft.pulse, 1);
    }
    rumor_arena_free(&arena);
    return status;
}

void rumor_frozen_remove_folder(const rumor_destination *destination)
{
    char folder[PATH_MAX];
    if (rumor_path_print(folder, NULL, "%s/" FOLDER, destination->path) == RUMOR_OK) {
        rmdir(folder);
    }
}
