/* One checkpoint file: what its header says, and whether it is whole. */
#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/dtype.h"
#include "common/macros.h"
#include "worker/state/checkpoint.h"
#include "worker/state/seal.h"

enum { FORMAT_WITH_CHECKSUMS = 2, VALUES_AT_ONCE = 1024 };

/* It counts only where no other file does. */
static const double LISTENERS_WEIGHT = 1e-20;

static bool says_yes(const rumor_safetensors *header, const char *key)
{
    const char *value = rumor_safetensors_metadata(header, key);
    return value && strcmp(value, "1") == 0;
}

static rumor_status read_origin(rumor_checkpoint_file *file, rumor_error *err)
{
    const rumor_safetensors *header = &file->header;
    RUMOR_TRY(rumor_image_count(header, "rumor_checkpoint", &file->format, err));
    if (file->format > RUMOR_CHECKPOINT_FORMAT) {
        return rumor_fail(err, RUMOR_UNIMPLEMENTED,
                          "it has checkpoint format %u and this Rumor reads up to %d; upgrade it",
                          file->format, RUMOR_CHECKPOINT_FORMAT);
    }
    rumor_origin *origin = &file->origin;
    uint32_t parting = 0;
    RUMOR_TRY(rumor_image_count(header, "replica", &origin->replica, err));
    RUMOR_TRY(rumor_image_count(header, "replicas", &origin->replicas, err));
    RUMOR_TRY(rumor_image_count(header, "shard", &origin->shard, err));
    RUMOR_TRY(rumor_image_count(header, "shards", &origin->shards, err));
    RUMOR_TRY(rumor_image_count(header, "live", &origin->live, err));
    RUMOR_TRY(rumor_image_count(header, "parting", &parting, err));
    RUMOR_TRY(rumor_image_number(header, "saved_ms", 0x1p53, &file->saved_ms, err));
    origin->parting = parting != 0;
    origin->is_in_lock_step = says_yes(header, "lock_step");
    origin->listens = says_yes(header, "listens");
    origin->sharding = rumor_safetensors_metadata(header, "sharding");
    if (!origin->sharding || origin->shard >= origin->shards || origin->replicas == 0) {
        return rumor_fail(err, RUMOR_INVALID, "its metadata names no place in a grid");
    }
    const char *job_id = rumor_safetensors_metadata(header, "job_id");
    file->job_id = job_id ? job_id : "";
    const char *outer = rumor_safetensors_metadata(header, "outer");
    origin->outer = outer && *outer ? outer : NULL;
    RUMOR_TRY(rumor_frozen_list_read(header, &file->frozen, err));
    return rumor_image_progress(header, &file->progress, err);
}

static rumor_status read_header(rumor_checkpoint_file *file, rumor_error *err)
{
    RUMOR_TRY(rumor_safetensors_open_header(file->path, &file->header, err));
    /* First, since one flipped bit makes a later format of this one. */
    bool is_sealed = rumor_safetensors_find(&file->header, RUMOR_SEAL_TENSOR) != NULL;
    if (is_sealed) {
        RUMOR_TRY(rumor_seal_check_header(file->path, &file->header, err));
    }
    rumor_status status = read_origin(file, err);
    if (status == RUMOR_OK && is_sealed != (file->format >= FORMAT_WITH_CHECKSUMS)) {
        status = rumor_fail(err, RUMOR_INVALID, "its checksums do not fit its format");
    }
    return status == RUMOR_OK ? status : rumor_fail_within(err, status, "%s", file->path);
}

typedef struct {
    char path[PATH_MAX];
    rumor_checkpoint_file file;
    const json_t *weights;
} examination;

static rumor_status open_file(rumor_destination *destination, void *argument, rumor_error *err)
{
    examination *task = argument;
    task->file.path = task->path;
    rumor_status status = read_header(&task->file, err);
    if (status != RUMOR_OK) {
        rumor_checkpoint_file_close(&task->file);
    }
    atomic_fetch_add(destination->draft.pulse, 1);
    return status;
}

rumor_status rumor_checkpoint_file_open(rumor_destination *destination, const char *path,
                                        rumor_checkpoint_file *file, rumor_error *err)
{
    examination task = {0};
    rumor_status status = rumor_path_print(task.path, err, "%s", path);
    if (status == RUMOR_OK) {
        status = rumor_destination_run(destination, open_file, &task, sizeof task, err);
    }
    *file = task.file;
    file->path = path;
    return status;
}

double rumor_checkpoint_file_weight(const rumor_checkpoint_file *file)
{
    if (file->origin.listens) {
        return LISTENERS_WEIGHT;
    }
    double weight = 0;
    bool is_read =
        rumor_image_number(&file->header, "weight", UINT32_MAX, &weight, NULL) == RUMOR_OK;
    return is_read && weight > 0 ? weight : 1;
}

void rumor_checkpoint_file_close(rumor_checkpoint_file *file)
{
    rumor_safetensors_free(&file->header);
    rumor_frozen_list_free(&file->frozen);
    rumor_reading_close(&file->reading);
}

typedef struct {
    const char *path;
    const rumor_stored_tensor *stored;
    atomic_uint *pulse;
} scanning;

static rumor_status require_finite(void *context, const void *bytes, size_t size, rumor_error *err)
{
    const scanning *scan = context;
    size_t width = rumor_dtype_size(scan->stored->dtype);
    double values[VALUES_AT_ONCE];
    for (size_t done = 0; done < size / width; done += VALUES_AT_ONCE) {
        size_t count = RUMOR_MIN(size / width - done, VALUES_AT_ONCE);
        rumor_dtype_convert(values, RUMOR_FP64, (const char *)bytes + done * width,
                            scan->stored->dtype, count);
        for (size_t i = 0; i < count; i++) {
            if (!isfinite(values[i])) {
                return rumor_fail(err, RUMOR_INVALID, "%s is damaged: tensor '%s' is not finite",
                                  scan->path, scan->stored->name);
            }
        }
    }
    atomic_fetch_add(scan->pulse, 1);
    return RUMOR_OK;
}

/* A buffer may well be infinite, as a mask is. Every reader must judge a file alike, so its own
 * names count only where it has them all. */
static bool is_weight(const rumor_checkpoint_file *file, const json_t *weights, const char *name)
{
    static const char master[] = "state/master/";
    char steps[PATH_MAX];
    (void)snprintf(steps, sizeof steps, "state/step/%s", name);
    return rumor_safetensors_find(&file->header, steps) ||
           strncmp(name, master, sizeof master - 1) == 0 ||
           (file->origin.shards == 1 && json_object_get(weights, name));
}

static rumor_status check_bytes(const rumor_checkpoint_file *file, const json_t *weights,
                                atomic_uint *pulse, rumor_error *err)
{
    if (file->format >= FORMAT_WITH_CHECKSUMS) {
        return rumor_seal_check_file(file->path, file->header.size, pulse, err);
    }
    for (size_t i = 0; i < file->header.count; i++) {
        scanning scan = {file->path, file->header.by_offset[i], pulse};
        if (is_weight(file, weights, scan.stored->name)) {
            RUMOR_TRY(rumor_file_scan(file->path, scan.stored->offset, scan.stored->size,
                                      require_finite, &scan, err));
        }
    }
    return RUMOR_OK;
}

/* It reads a header of its own, since a chore may outlive its caller's. */
static rumor_status verify(rumor_destination *destination, void *argument, rumor_error *err)
{
    examination *task = argument;
    RUMOR_TRY(open_file(destination, task, err));
    rumor_status status = check_bytes(&task->file, task->weights, destination->draft.pulse, err);
    rumor_checkpoint_file_close(&task->file);
    return status;
}

rumor_status rumor_checkpoint_file_verify(rumor_destination *destination,
                                          const rumor_checkpoint_file *file, const json_t *weights,
                                          rumor_error *err)
{
    examination task = {.weights = weights};
    RUMOR_TRY(rumor_path_print(task.path, err, "%s", file->path));
    return rumor_destination_run(destination, verify, &task, sizeof task, err);
}
