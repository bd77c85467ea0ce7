/* Each shard's files are shown to model_file.c as the image of one rank that holds their mean. */
#include "worker/state/export.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/dtype.h"
#include "common/macros.h"
#include "common/placement.h"
#include "worker/state/model_file.h"
#include "worker/state/model_list.h"
#include "worker/state/stored_mean.h"

enum { PATIENCE_SECONDS = 600 };

typedef struct {
    const rumor_checkpoint_file **files; /* by rising replica */
    size_t file_count;
    rumor_model_item *items;
    size_t item_count;
} shard_files;

typedef struct {
    const rumor_export_options *options;
    rumor_export_source source;
    rumor_arena arena;
    shard_files *shards;
    rumor_safetensors *headers;
    const rumor_checkpoint_file **chosen; /* room for all the files */
    rumor_stored_mean *mean;
} exporting;

static int by_replica(const void *left, const void *right)
{
    uint32_t first = (*(const rumor_checkpoint_file *const *)left)->origin.replica;
    uint32_t second = (*(const rumor_checkpoint_file *const *)right)->origin.replica;
    return (first > second) - (first < second);
}

static rumor_status list_shard(exporting *self, uint32_t shard, rumor_error *err)
{
    const rumor_checkpoint *checkpoint = &self->source.checkpoint;
    shard_files *own = &self->shards[shard];
    own->files = RUMOR_NEW(&self->arena, const rumor_checkpoint_file *, checkpoint->file_count);
    if (!own->files) {
        return rumor_fail_memory(err, "a list of checkpoint files");
    }
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        const rumor_checkpoint_file *file = &checkpoint->files[i];
        if (file->condition == RUMOR_FILE_VERIFIED && file->origin.shard == shard) {
            own->files[own->file_count++] = file;
        }
    }
    qsort((void *)own->files, own->file_count, sizeof(void *), by_replica);
    const rumor_checkpoint_file *first = own->files[0];
    rumor_status status = rumor_model_list_read(&first->header, &first->frozen, &self->arena,
                                                &own->items, &own->item_count, err);
    return status == RUMOR_OK ? status : rumor_fail_within(err, status, "%s", first->path);
}

static const rumor_model_item *find_item(const shard_files *shard, const char *name)
{
    for (size_t i = 0; i < shard->item_count; i++) {
        if (strcmp(shard->items[i].name, name) == 0) {
            return &shard->items[i];
        }
    }
    return NULL;
}

static rumor_status add_tie(exporting *self, const char *name, const char *other, rumor_error *err)
{
    bool is_found = false;
    for (uint32_t i = 0; i < self->source.checkpoint.shards; i++) {
        shard_files *shard = &self->shards[i];
        const rumor_model_item *item = find_item(shard, other);
        if (find_item(shard, name)) {
            return rumor_fail(err, RUMOR_INVALID, "--tie: the model has a '%s' already", name);
        }
        if (!item) {
            continue;
        }
        rumor_model_item *items = RUMOR_NEW(&self->arena, rumor_model_item, shard->item_count + 1);
        if (!items) {
            return rumor_fail_memory(err, "a list of the model");
        }
        memcpy(items, shard->items, shard->item_count * sizeof *items);
        items[shard->item_count] = *item;
        items[shard->item_count++].name = name;
        shard->items = items;
        is_found = true;
    }
    return is_found ? RUMOR_OK
                    : rumor_fail(err, RUMOR_INVALID, "--tie: the model has no '%s'", other);
}

static rumor_status add_ties(exporting *self, rumor_error *err)
{
    char *rest = self->options->ties ? rumor_arena_strdup(&self->arena, self->options->ties) : NULL;
    if (self->options->ties && !rest) {
        return rumor_fail_memory(err, "a list of the model");
    }
    for (char *other; (other = strsep(&rest, ","));) {
        const char *name = strsep(&other, "=");
        if (!other || !*name) {
            return rumor_fail(err, RUMOR_INVALID, "--tie: write NAME=OTHER, and not '%s'", name);
        }
        RUMOR_TRY(add_tie(self, name, other, err));
    }
    return RUMOR_OK;
}

/* As in model.safetensors, a tensor with a replica group of its own has a leading dimension. */
static rumor_status describe_item(exporting *self, const rumor_checkpoint_file *file,
                                  const rumor_model_item *item, rumor_stored_tensor *tensor,
                                  rumor_metadata *place, rumor_error *err)
{
    const rumor_stored_tensor *found = rumor_stored_find(file, item->source);
    if (!found || (item->is_complex && (found->dtype != RUMOR_FP32 || found->dims == 0 ||
                                        found->shape[found->dims - 1] != 2))) {
        return rumor_fail(err, RUMOR_IO, "%s lacks its tensor '%s'", file->path, item->source);
    }
    rumor_stored_tensor form = *found;
    form.dtype = item->is_complex ? RUMOR_COMPLEX64 : form.dtype;
    form.dims -= item->is_complex;
    const rumor_stored_tensor *stored = &form;
    rumor_rows rows;
    RUMOR_TRY(rumor_image_rows(&file->header, stored, &rows, err));
    uint32_t groups = item->group_size ? file->origin.replicas / item->group_size : 0;
    uint64_t *shape = RUMOR_NEW(&self->arena, uint64_t, stored->dims + 1);
    place->key = rumor_arena_printf(&self->arena, "rows/%s", item->name);
    place->value =
        rumor_arena_printf(&self->arena, "[%llu,%llu,%u]", (unsigned long long)rows.first,
                           (unsigned long long)rows.total, groups);
    if (!shape || !place->key || !place->value) {
        return rumor_fail_memory(err, "a list of the model");
    }
    shape[0] = groups;
    for (uint32_t dim = 0; dim < stored->dims; dim++) {
        shape[dim + 1] = stored->shape[dim];
    }
    *tensor = (rumor_stored_tensor){.name = item->name,
                                    .dtype = stored->dtype,
                                    .dims = stored->dims + (groups > 0),
                                    .shape = shape + (groups == 0)};
    return RUMOR_OK;
}

static rumor_status describe_shard(exporting *self, uint32_t shard, rumor_error *err)
{
    const shard_files *own = &self->shards[shard];
    size_t count = own->item_count;
    rumor_stored_tensor *tensors = RUMOR_NEW(&self->arena, rumor_stored_tensor, count);
    rumor_metadata *places = RUMOR_NEW(&self->arena, rumor_metadata, count);
    if (!tensors || !places) {
        return rumor_fail_memory(err, "a list of the model");
    }
    for (size_t i = 0; i < count; i++) {
        RUMOR_TRY(describe_item(self, own->files[0], &own->items[i], &tensors[i], &places[i], err));
    }
    return rumor_safetensors_create_header(tensors, count, places, count, &self->headers[shard],
                                           err);
}

static size_t choose_files(exporting *self, const shard_files *shard, const rumor_model_item *item,
                           uint32_t group)
{
    Rumor__V1__GroupSpec spec = {.size = item->group_size, .stride = item->group_stride};
    size_t count = 0;
    for (size_t i = 0; i < shard->file_count; i++) {
        if (!spec.size || rumor_group_of(&spec, shard->files[i]->origin.replica) == group) {
            self->chosen[count++] = shard->files[i];
        }
    }
    bool is_float = rumor_dtype_is_float(rumor_stored_find(shard->files[0], item->source)->dtype);
    return item->is_averaged && is_float ? count : RUMOR_MIN(count, 1U);
}

/* A file without a list does not name such groups. They are what differs in lock step. */
static bool may_have_own_group(const rumor_checkpoint *checkpoint, const shard_files *shard,
                               const char *name)
{
    const rumor_checkpoint_file *first = shard->files[0];
    char steps[PATH_MAX];
    bool is_updated = rumor_path_print(steps, NULL, "state/step/%s", name) == RUMOR_OK &&
                      rumor_safetensors_find(&first->header, steps);
    return is_updated && checkpoint->round == 0 && !first->origin.outer &&
           !rumor_safetensors_metadata(&first->header, RUMOR_MODEL_KEY);
}

static rumor_status read_item(void *context, size_t shard, size_t tensor, size_t offset,
                              size_t bytes, void *to, rumor_error *err)
{
    exporting *self = context;
    const rumor_checkpoint *checkpoint = &self->source.checkpoint;
    const shard_files *own = &self->shards[shard];
    const rumor_model_item *item = &own->items[tensor];
    size_t size = rumor_stored_find(own->files[0], item->source)->size;
    uint32_t group = (uint32_t)(offset / size);
    rumor_stored_terms terms = {item->source, self->chosen, choose_files(self, own, item, group)};
    if (terms.file_count == 0 || !rumor_stored_find(terms.files[0], item->source)) {
        return rumor_fail(err, RUMOR_NOT_FOUND, "%s is incomplete: no file has group %u's '%s'",
                          checkpoint->folder, group, item->name);
    }
    bool differ = false;
    RUMOR_TRY(rumor_stored_mean_read(self->mean, &terms, offset % size, bytes, to, &differ, err));
    if (differ && may_have_own_group(checkpoint, own, item->source)) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "%s is of an earlier release, and '%s' may have a replica group of its "
                          "own; resume the job, and export its next checkpoint",
                          checkpoint->folder, item->name);
    }
    return RUMOR_OK;
}

static rumor_status refuse_existing(const char *file, rumor_error *err)
{
    return rumor_fail(err, RUMOR_EXISTS, "%s exists; choose another name, or add --force", file);
}

/* Not every mount can refuse to replace a file, and there the look at the start must do. */
static rumor_status settle(exporting *self, rumor_destination *folder, const char *name,
                           rumor_error *err)
{
    const char *file = self->options->file;
    char written[PATH_MAX];
    RUMOR_TRY(rumor_path_print(written, err, "%s/%s", folder->path, name));
    unsigned flags = self->options->overwrites ? 0 : RENAME_NOREPLACE;
    if (renameat2(AT_FDCWD, written, AT_FDCWD, file, flags) == 0) {
        return RUMOR_OK;
    }
    rumor_status status = errno == EEXIST && flags
                              ? refuse_existing(file, err)
                              : rumor_draft_move(&folder->draft, written, file, err);
    unlink(written);
    return status;
}

static rumor_status write_file(exporting *self, rumor_error *err)
{
    char path[PATH_MAX];
    RUMOR_TRY(rumor_path_print(path, err, "%s", self->options->file));
    rumor_destination *folder = NULL;
    RUMOR_TRY(rumor_destination_open(dirname(path), &folder, err));
    folder->patience_seconds = PATIENCE_SECONDS;
    rumor_model_names names = rumor_model_names_make("export", (uint32_t)getpid());
    rumor_model_shards shards = {self->headers, self->source.checkpoint.shards, read_item, self};
    rumor_status status = rumor_model_write(folder, &names, &shards, err);
    status = status == RUMOR_OK ? settle(self, folder, names.unscored, err) : status;
    rumor_destination_close(folder);
    return status;
}

static rumor_status check_target(const rumor_export_options *options, rumor_error *err)
{
    struct stat about;
    size_t length = strlen(options->file);
    if (length == 0 || options->file[length - 1] == '/' ||
        (stat(options->file, &about) == 0 && !S_ISREG(about.st_mode))) {
        return rumor_fail(err, RUMOR_INVALID, "'%s' is no name for a file", options->file);
    }
    return lstat(options->file, &about) == 0 && !options->overwrites
               ? refuse_existing(options->file, err)
               : RUMOR_OK;
}

static rumor_status export_model(exporting *self, rumor_export_report *report, rumor_error *err)
{
    RUMOR_TRY(check_target(self->options, err));
    RUMOR_TRY(rumor_export_source_open(self->options, &self->source, &report->left_out, err));
    const rumor_checkpoint *checkpoint = &self->source.checkpoint;
    self->shards = RUMOR_NEW(&self->arena, shard_files, checkpoint->shards);
    self->headers = RUMOR_NEW(&self->arena, rumor_safetensors, checkpoint->shards);
    self->chosen = RUMOR_NEW(&self->arena, const rumor_checkpoint_file *, checkpoint->file_count);
    self->mean = rumor_stored_mean_create(&self->arena, self->source.output);
    if (!self->shards || !self->headers || !self->chosen || !self->mean) {
        return rumor_fail_memory(err, "an export");
    }
    report->replicas = UINT32_MAX;
    for (uint32_t shard = 0; shard < checkpoint->shards; shard++) {
        RUMOR_TRY(list_shard(self, shard, err));
        report->replicas = RUMOR_MIN(report->replicas, self->shards[shard].file_count);
    }
    RUMOR_TRY(add_ties(self, err));
    for (uint32_t shard = 0; shard < checkpoint->shards; shard++) {
        RUMOR_TRY(describe_shard(self, shard, err));
    }
    const rumor_safetensors *first = &self->shards[0].files[0]->header;
    /* Only a program with hooks could have had any. */
    report->knows_ties = rumor_safetensors_metadata(first, RUMOR_MODEL_KEY) ||
                         !rumor_safetensors_find(first, RUMOR_EXTRA_STATE);
    RUMOR_TRY(rumor_path_print(report->folder, err, "%s", checkpoint->folder));
    return write_file(self, err);
}

rumor_status rumor_export(const rumor_export_options *options, rumor_export_report *report,
                          rumor_error *err)
{
    *report = (rumor_export_report){0};
    exporting self = {.options = options};
    rumor_status status = export_model(&self, report, err);
    for (uint32_t shard = 0; self.headers && shard < self.source.checkpoint.shards; shard++) {
        rumor_safetensors_free(&self.headers[shard]);
    }
    rumor_export_source_close(&self.source);
    rumor_arena_free(&self.arena);
    return status;
}
