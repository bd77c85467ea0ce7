/* Writing state from images, which may have been split over another grid. */
#include <stdlib.h>
#include <string.h>

#include "common/dtype.h"
#include "common/macros.h"
#include "common/placement.h"
#include "worker/state/extras.h"
#include "worker/state/outline.h"

typedef struct {
    const rumor_state *state;
    rumor_scope scope;
    const rumor_safetensors *const *images;
    size_t image_count;
    void *stream;
    rumor_arena arena;
    char *chunk;
} loader;

/* An entry being put together from the images' rows. */
typedef struct {
    const rumor_state_entry *entry;
    const rumor_tensor *tensor; /* NULL for a scalar */
    const char *name;
    rumor_rows rows;
    uint64_t rows_found;
    bool writes; /* else the images are only checked */
    char *values;
} assembly;

static uint32_t dims_of(const assembly *target)
{
    return target->tensor ? target->tensor->dims : 0;
}

static bool has_form(const assembly *target, const rumor_stored_tensor *stored,
                     const rumor_rows *rows)
{
    if (stored->dims != dims_of(target) || rows->total != target->rows.total) {
        return false;
    }
    return !target->tensor || stored->dims < 2 ||
           memcmp(stored->shape + 1, target->tensor->shape + 1,
                  (stored->dims - 1) * sizeof(uint64_t)) == 0;
}

static rumor_status refuse_form(loader *load, const assembly *target,
                                const rumor_stored_tensor *stored, rumor_error *err)
{
    const char *found = rumor_shape_text(&load->arena, stored->shape, stored->dims);
    const char *wanted = rumor_shape_text(
        &load->arena, target->tensor ? target->tensor->shape : NULL, dims_of(target));
    if (!found || !wanted) {
        return rumor_fail_memory(err, "a message");
    }
    return rumor_fail(err, RUMOR_INVALID,
                      "tensor '%s' is stored as %s %s, but the model has %s %s%s", target->name,
                      rumor_dtype_name(stored->dtype), found,
                      rumor_dtype_name(target->entry->dtype), wanted,
                      target->rows.count < target->rows.total ? " on this rank" : "");
}

/* A model file stores a tensor that differs between replica groups with a leading dimension. */
static void pick_own_group(const loader *load, const assembly *target, rumor_stored_tensor *stored)
{
    const rumor_engine_layout *layout = load->state->layout;
    if (load->scope.kind != RUMOR_SCOPE_MODEL || stored->dims != dims_of(target) + 1 ||
        stored->shape[0] == 0) {
        return;
    }
    int32_t own_group = layout->tensors[target->entry->tensor].own_group;
    if (own_group != RUMOR_COMMON_GROUP) {
        uint32_t group = rumor_group_of(layout->own_groups[own_group], load->state->replica);
        stored->size /= stored->shape[0];
        stored->data = (char *)stored->data + group % stored->shape[0] * stored->size;
        stored->shape++;
        stored->dims--;
    }
}

static bool is_strided(const assembly *target)
{
    return target->tensor && target->tensor->strides;
}

static void scatter(const assembly *target, size_t first, size_t count, const char *from)
{
    const rumor_tensor *tensor = target->tensor;
    size_t width = rumor_dtype_size(target->entry->dtype);
    for (size_t i = 0; i < count; i++) {
        size_t offset = 0;
        size_t rest = first + i;
        for (uint32_t dim = tensor->dims; dim-- > 0;) {
            offset += rest % tensor->shape[dim] * tensor->strides[dim];
            rest /= tensor->shape[dim];
        }
        memcpy(target->values + offset * width, from + i * width, width);
    }
}

/* Write row-major elements from `first` on. */
static rumor_status put(loader *load, const assembly *target, size_t first, size_t count,
                        const char *from, rumor_dtype from_type, rumor_error *err)
{
    rumor_dtype dtype = target->entry->dtype;
    size_t width = rumor_dtype_size(dtype);
    if (from_type != dtype && !load->chunk && !(load->chunk = malloc(RUMOR_CHUNK_BYTES))) {
        return rumor_fail_memory(err, "room to load a tensor");
    }
    size_t most = from_type == dtype ? count : RUMOR_CHUNK_BYTES / width;
    for (size_t done = 0; done < count; done += most) {
        size_t some = RUMOR_MIN(count - done, most);
        const char *values = from + done * rumor_dtype_size(from_type);
        if (from_type != dtype) {
            rumor_dtype_convert(load->chunk, dtype, values, from_type, some);
            values = load->chunk;
        }
        if (is_strided(target)) {
            scatter(target, first + done, some, values);
        } else {
            RUMOR_TRY(rumor_device_copy_now(load->state->device,
                                            target->values + (first + done) * width, values,
                                            some * width, load->stream, err));
        }
    }
    return RUMOR_OK;
}

static rumor_status take_rows(loader *load, const rumor_safetensors *image, assembly *target,
                              rumor_error *err)
{
    const rumor_stored_tensor *found = rumor_safetensors_find(image, target->name);
    if (!found) {
        return RUMOR_OK;
    }
    rumor_stored_tensor stored = *found;
    pick_own_group(load, target, &stored);
    rumor_rows rows;
    RUMOR_TRY(rumor_image_rows(image, &stored, &rows, err));
    rumor_dtype dtype = target->entry->dtype;
    bool converts = load->scope.kind == RUMOR_SCOPE_MODEL && rumor_dtype_is_float(dtype) &&
                    rumor_dtype_is_float(stored.dtype);
    if (rows.groups > 0 || !has_form(target, &stored, &rows) ||
        (stored.dtype != dtype && !converts)) {
        return refuse_form(load, target, &stored, err);
    }
    uint64_t begin = RUMOR_MAX(rows.first, target->rows.first);
    uint64_t end = RUMOR_MIN(rows.first + rows.count, target->rows.first + target->rows.count);
    if (begin >= end) {
        return RUMOR_OK;
    }
    target->rows_found += end - begin;
    if (!target->writes) {
        return RUMOR_OK;
    }
    size_t row = target->entry->count / target->rows.count;
    const char *from =
        (char *)stored.data + (begin - rows.first) * row * rumor_dtype_size(stored.dtype);
    return put(load, target, (begin - target->rows.first) * row, (end - begin) * row, from,
               stored.dtype, err);
}

static rumor_status assemble(loader *load, assembly *target, rumor_error *err)
{
    target->rows_found = 0;
    for (size_t i = 0; i < load->image_count && target->rows_found < target->rows.count; i++) {
        RUMOR_TRY(take_rows(load, load->images[i], target, err));
    }
    bool may_lack = target->rows_found == 0 && target->entry->kind != RUMOR_STATE_TENSOR;
    if (target->rows_found != target->rows.count && !may_lack) {
        return rumor_fail(err, RUMOR_INVALID, "tensor '%s' is %s", target->name,
                          target->rows_found ? "incomplete" : "missing");
    }
    return RUMOR_OK;
}

/* Check what the images hold of an entry. `rows_found` is 0 if it is to keep its value. */
static rumor_status find_entry(loader *load, const rumor_state_entry *entry, assembly *target,
                               rumor_error *err)
{
    const rumor_tensor *tensor = rumor_entry_tensor(load->state, entry);
    *target = (assembly){.entry = entry,
                         .tensor = tensor,
                         .name = rumor_entry_name(load->state, entry, &load->arena),
                         .rows = {.count = 1, .total = 1}};
    if (!target->name) {
        return rumor_fail_memory(err, "a tensor's name");
    }
    if (tensor && tensor->dims > 0) {
        target->rows.first = tensor->split_id ? tensor->first_row : 0;
        target->rows.count = tensor->shape[0];
        target->rows.total = tensor->split_id ? tensor->total_rows : tensor->shape[0];
    }
    rumor_status status = assemble(load, target, err);
    if (status == RUMOR_INVALID && tensor && (tensor->flags & RUMOR_TENSOR_TRANSIENT)) {
        target->rows_found = 0;
        return RUMOR_OK;
    }
    return status;
}

static rumor_status write_entry(loader *load, assembly *target, rumor_error *err)
{
    const rumor_state_entry *entry = target->entry;
    rumor_device *device = load->state->device;
    target->writes = true;
    if (device->is_host || !is_strided(target)) {
        target->values = entry->data;
        return assemble(load, target, err);
    }
    size_t bytes = entry->count * rumor_dtype_size(entry->dtype);
    target->values = malloc(bytes);
    rumor_status status = target->values ? assemble(load, target, err)
                                         : rumor_fail_memory(err, "room to reorder a tensor");
    if (status == RUMOR_OK) {
        status =
            rumor_device_copy_now(device, entry->data, target->values, bytes, load->stream, err);
    }
    free(target->values);
    return status;
}

static rumor_status load_entries(loader *load, rumor_error *err)
{
    rumor_optimizer *optimizer = load->state->optimizer;
    bool lacks_masters = load->scope.kind == RUMOR_SCOPE_MODEL;
    bool lacks_anchor = false;
    for (size_t i = 0; i < rumor_engine_state_count(optimizer); i++) {
        rumor_state_entry entry = rumor_engine_state(optimizer, i);
        if (entry.count == 0 || !rumor_scope_has(load->scope, load->state, &entry)) {
            continue;
        }
        assembly target;
        RUMOR_TRY(find_entry(load, &entry, &target, err));
        if (target.rows_found > 0) {
            RUMOR_TRY(write_entry(load, &target, err));
        } else {
            lacks_masters |= entry.kind == RUMOR_STATE_MASTER;
            lacks_anchor |= entry.kind == RUMOR_STATE_OUTER;
        }
    }
    RUMOR_TRY(rumor_engine_restored(optimizer, lacks_masters, load->stream, err));
    return lacks_anchor ? rumor_engine_export(optimizer, NULL, rumor_engine_anchor(optimizer), 1,
                                              load->stream, err)
                        : RUMOR_OK;
}

rumor_status rumor_state_load_own(rumor_state *state, const rumor_safetensors *image, bool is_own,
                                  rumor_error *err)
{
    const rumor_hooks *hooks = &state->hooks;
    const rumor_stored_tensor *own = rumor_safetensors_find(image, RUMOR_OWN_STATE);
    return own && hooks->restore_own
               ? hooks->restore_own(hooks->context, own->data, own->size, is_own, err)
               : RUMOR_OK;
}

static rumor_blob find_blob(const rumor_safetensors *image, const char *name)
{
    const rumor_stored_tensor *stored = rumor_safetensors_find(image, name);
    return stored ? (rumor_blob){name, stored->data, stored->size} : (rumor_blob){0};
}

static rumor_status load_rest(rumor_state *state, const rumor_safetensors *image, rumor_error *err)
{
    rumor_progress progress;
    RUMOR_TRY(rumor_image_progress(image, &progress, err));
    RUMOR_TRY(rumor_image_stretch(image, &state->stretch, err));
    rumor_extras extras = {find_blob(image, RUMOR_OWN_STATE), find_blob(image, RUMOR_EXTRA_STATE)};
    return rumor_extras_give(state, &extras, progress.step, err);
}

rumor_status rumor_state_load(rumor_state *state, rumor_scope scope,
                              const rumor_safetensors *const *images, size_t count, void *stream,
                              rumor_error *err)
{
    loader load = {
        .state = state, .scope = scope, .images = images, .image_count = count, .stream = stream};
    rumor_status status = load_entries(&load, err);
    rumor_arena_free(&load.arena);
    free(load.chunk);
    RUMOR_TRY(status);
    return rumor_scope_is_whole(scope) ? load_rest(state, images[0], err) : RUMOR_OK;
}

rumor_status rumor_state_check(const rumor_state *state, const rumor_safetensors *const *images,
                               size_t count, rumor_error *err)
{
    loader load = {.state = state, .images = images, .image_count = count};
    rumor_status status = RUMOR_OK;
    for (size_t i = 0; status == RUMOR_OK && i < rumor_engine_state_count(state->optimizer); i++) {
        rumor_state_entry entry = rumor_engine_state(state->optimizer, i);
        assembly target;
        if (entry.kind == RUMOR_STATE_TENSOR && entry.count > 0) {
            status = find_entry(&load, &entry, &target, err);
        }
    }
    rumor_arena_free(&load.arena);
    return status;
}
