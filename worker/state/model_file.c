#include "worker/state/model_file.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/dtype.h"
#include "common/files.h"
#include "common/macros.h"
#include "worker/state/claim.h"

rumor_model_names rumor_model_names_make(const char *job_id, uint32_t epoch)
{
    rumor_model_names names = {0};
    (void)snprintf(names.job_id, sizeof names.job_id, "%s", job_id);
    (void)snprintf(names.unscored, sizeof names.unscored, "unscored-%.127s-%u.safetensors", job_id,
                   epoch);
    return names;
}

uint64_t rumor_model_least_bytes(const rumor_state *state)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < state->layout->tensor_count; i++) {
        const rumor_tensor *tensor = &state->layout->tensors[i].tensor;
        uint64_t count = state->layout->tensors[i].count;
        if (tensor->split_id && count > 0) {
            count = count / tensor->shape[0] * tensor->total_rows;
        }
        bytes +=
            tensor->flags & RUMOR_TENSOR_TRANSIENT ? 0 : count * rumor_dtype_size(tensor->dtype);
    }
    return bytes;
}

typedef struct {
    const rumor_model_shards *shards;
    rumor_safetensors header;
    rumor_arena arena;
} joining;

static bool is_first_with(const rumor_safetensors *headers, size_t index, const char *name)
{
    for (size_t earlier = 0; earlier < index; earlier++) {
        if (rumor_safetensors_find(&headers[earlier], name)) {
            return false;
        }
    }
    return true;
}

static rumor_status widen(const rumor_safetensors *header, const rumor_stored_tensor *portion,
                          rumor_arena *arena, rumor_stored_tensor *whole, rumor_error *err)
{
    rumor_rows rows;
    RUMOR_TRY(rumor_image_rows(header, portion, &rows, err));
    uint64_t *shape = RUMOR_NEW(arena, uint64_t, portion->dims + 2);
    if (!shape) {
        return rumor_fail_memory(err, "the model's outline");
    }
    for (uint32_t dim = 0; dim < portion->dims; dim++) {
        shape[dim] = portion->shape[dim];
    }
    shape[rows.groups > 0] = rows.total;
    *whole = *portion;
    whole->shape = shape;
    return RUMOR_OK;
}

static rumor_status join_headers(joining *join, rumor_error *err)
{
    const rumor_safetensors *headers = join->shards->headers;
    size_t most = 0;
    for (size_t i = 0; i < join->shards->count; i++) {
        most += headers[i].count;
    }
    rumor_stored_tensor *wholes = RUMOR_NEW(&join->arena, rumor_stored_tensor, most);
    if (!wholes) {
        return rumor_fail_memory(err, "the model's outline");
    }
    size_t count = 0;
    for (size_t i = 0; i < join->shards->count; i++) {
        for (size_t t = 0; t < headers[i].count; t++) {
            const rumor_stored_tensor *portion = &headers[i].tensors[t];
            if (is_first_with(headers, i, portion->name)) {
                RUMOR_TRY(widen(&headers[i], portion, &join->arena, &wholes[count++], err));
            }
        }
    }
    const rumor_metadata for_pytorch = {"format", "pt"};
    return rumor_safetensors_create_header(wholes, count, &for_pytorch, 1, &join->header, err);
}

/* Read from the first rank that holds the byte at `offset`, and lower *bytes to what it has. */
static rumor_status read_portion(const rumor_model_shards *shards, const rumor_stored_tensor *whole,
                                 size_t offset, size_t *bytes, void *to, rumor_error *err)
{
    for (size_t shard = 0; shard < shards->count; shard++) {
        const rumor_safetensors *header = &shards->headers[shard];
        const rumor_stored_tensor *portion = rumor_safetensors_find(header, whole->name);
        if (!portion || portion->size == 0) {
            continue;
        }
        rumor_rows rows;
        RUMOR_TRY(rumor_image_rows(header, portion, &rows, err));
        size_t groups = RUMOR_MAX(rows.groups, 1);
        size_t row_bytes = portion->size / groups / rows.count;
        if (portion->dtype != whole->dtype || groups * rows.total * row_bytes != whole->size) {
            break;
        }
        size_t group = offset / (rows.total * row_bytes);
        size_t within = offset % (rows.total * row_bytes);
        size_t begin = rows.first * row_bytes;
        size_t length = rows.count * row_bytes;
        if (within >= begin && within - begin < length) {
            *bytes = RUMOR_MIN(*bytes, begin + length - within);
            return shards->read(shards->context, shard, (size_t)(portion - header->tensors),
                                group * length + within - begin, *bytes, to, err);
        }
    }
    return rumor_fail(err, RUMOR_INVALID, "the ranks of a replica disagree on the form of '%s'",
                      whole->name);
}

static rumor_status read_whole(void *context, size_t tensor, size_t offset, size_t bytes, void *to,
                               rumor_error *err)
{
    const joining *join = context;
    for (size_t done = 0, some = 0; done < bytes; done += some) {
        some = bytes - done;
        RUMOR_TRY(read_portion(join->shards, &join->header.tensors[tensor], offset + done, &some,
                               (char *)to + done, err));
    }
    return RUMOR_OK;
}

rumor_status rumor_model_write(rumor_destination *destination, const rumor_model_names *names,
                               const rumor_model_shards *shards, rumor_error *err)
{
    joining join = {.shards = shards};
    rumor_status status = join_headers(&join, err);
    if (status == RUMOR_OK) {
        rumor_contents contents = {.header = &join.header, .read = read_whole, .context = &join};
        status = rumor_destination_write(destination, names->unscored, &contents, err);
    }
    rumor_safetensors_free(&join.header);
    rumor_arena_free(&join.arena);
    return status;
}

/* The model itself says nothing of its job, so that equal runs give equal files. */
static rumor_status note_path(char path[PATH_MAX], const rumor_destination *destination,
                              const char *job_id, rumor_error *err)
{
    return rumor_path_print(path, err, "%s/" RUMOR_NOTES_FOLDER "/model.%s", destination->path,
                            job_id);
}

/* A second name first, since `model.init` may point at it and workers can still join. */
static rumor_status copy_earlier(rumor_destination *destination, const char *model,
                                 rumor_model_names *names, rumor_error *err)
{
    char name[NAME_MAX];
    char path[PATH_MAX];
    struct stat about;
    uint32_t number = 0;
    do {
        (void)snprintf(name, sizeof name, "model-earlier-%u.safetensors", ++number);
        RUMOR_TRY(rumor_path_print(path, err, "%s/%s", destination->path, name));
    } while (lstat(path, &about) == 0);
    RUMOR_TRY(rumor_draft_copy(&destination->draft, model, path, err));
    memcpy(names->earlier, name, sizeof name);
    return RUMOR_OK;
}

static rumor_status keep_earlier(rumor_destination *destination, const char *model,
                                 rumor_model_names *names, rumor_error *err)
{
    char notes[PATH_MAX];
    char note[PATH_MAX];
    RUMOR_TRY(rumor_path_print(notes, err, "%s/" RUMOR_NOTES_FOLDER, destination->path));
    RUMOR_TRY(note_path(note, destination, names->job_id, err));
    if (access(note, F_OK) == 0) {
        return RUMOR_OK;
    }
    struct stat about;
    if (lstat(model, &about) == 0) {
        RUMOR_TRY(copy_earlier(destination, model, names, err));
    } else if (errno != ENOENT) {
        return rumor_file_fail("look at", model, err);
    }
    rumor_files_remove(notes, "model.*");
    RUMOR_TRY(rumor_draft_open(&destination->draft, note, 0, err));
    return rumor_draft_commit(&destination->draft, err);
}

typedef struct {
    rumor_model_names names;
    bool keeps_earlier;
} settling;

static rumor_status settle(rumor_destination *destination, void *argument, rumor_error *err)
{
    settling *task = argument;
    char from[PATH_MAX];
    char model[PATH_MAX];
    RUMOR_TRY(rumor_path_print(from, err, "%s/%s", destination->path, task->names.unscored));
    RUMOR_TRY(rumor_path_print(model, err, "%s/" RUMOR_MODEL_FILE, destination->path));
    if (access(from, F_OK) != 0) {
        return rumor_file_fail("find", from, err);
    }
    if (destination->may_write) {
        RUMOR_TRY(destination->may_write(destination->context, from, err));
    }
    if (task->keeps_earlier) {
        RUMOR_TRY(keep_earlier(destination, model, &task->names, err));
    }
    RUMOR_TRY(rumor_draft_move(&destination->draft, from, model, err));
    /* Those of leaders that were lost. */
    char pattern[NAME_MAX];
    (void)snprintf(pattern, sizeof pattern, "unscored-%s-*", task->names.job_id);
    rumor_files_remove(destination->path, pattern);
    return RUMOR_OK;
}

rumor_status rumor_model_settle(rumor_destination *destination, rumor_model_names *names,
                                bool keeps_earlier, rumor_error *err)
{
    settling task = {*names, keeps_earlier};
    rumor_status status = rumor_destination_run(destination, settle, &task, sizeof task, err);
    *names = task.names;
    return status;
}

static rumor_status remove_unscored(rumor_destination *destination, void *names, rumor_error *err)
{
    (void)err;
    rumor_files_remove(destination->path, ((rumor_model_names *)names)->unscored);
    return RUMOR_OK;
}

void rumor_model_discard(rumor_destination *destination, const rumor_model_names *names)
{
    rumor_model_names copy = *names;
    (void)rumor_destination_run(destination, remove_unscored, &copy, sizeof copy, NULL);
}

static rumor_status remove_note(rumor_destination *destination, void *names, rumor_error *err)
{
    char note[PATH_MAX];
    RUMOR_TRY(note_path(note, destination, ((rumor_model_names *)names)->job_id, err));
    unlink(note);
    rmdir(dirname(note));
    return RUMOR_OK;
}

void rumor_model_forget(rumor_destination *destination, const char *job_id)
{
    rumor_model_names names = rumor_model_names_make(job_id, 0);
    (void)rumor_destination_run(destination, remove_note, &names, sizeof names, NULL);
}
