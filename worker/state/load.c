/* Writing state from images or files, which may have been split over another grid. */
#include "worker/state/load.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "common/dtype.h"
#include "common/macros.h"
#include "common/placement.h"
#include "worker/state/extras.h"

typedef struct {
    const rumor_state *state;
    rumor_scope scope;
    const rumor_load_source *sources;
    size_t source_count;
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
    const rumor_frozen_reference *frozen; /* if that has all its rows */
    bool converts;                        /* between types of floats */
    bool writes;                          /* else the images are only checked */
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
    if (load->scope.kind != RUMOR_SCOPE_MODEL || !stored->data ||
        stored->dims != dims_of(target) + 1 || stored->shape[0] == 0) {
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

/* Write row-major elements from `first` on, which fill a chunk at the most. */
static rumor_status put(loader *load, const assembly *target, size_t first, size_t count,
                        const char *from, rumor_dtype from_type, rumor_error *err)
{
    rumor_dtype dtype = target->entry->dtype;
    size_t width = rumor_dtype_size(dtype);
    if (from_type != dtype) {
        if (!load->chunk && !(load->chunk = malloc(RUMOR_CHUNK_BYTES))) {
            return rumor_fail_memory(err, "room to load a tensor");
        }
        rumor_dtype_convert(load->chunk, dtype, from, from_type, count);
        from = load->chunk;
    }
    if (is_strided(target)) {
        scatter(target, first, count, from);
        return RUMOR_OK;
    }
    return rumor_device_copy_now(load->state->device, target->values + first * width, from,
                                 count * width, load->stream, err);
}

/* Elements that a stored tensor and its target have in common. */
typedef struct {
    size_t stored_first;
    size_t first;
    size_t count;
} overlap;

static rumor_status transfer(loader *load, const assembly *target, const rumor_reading *reading,
                             const rumor_stored_tensor *stored, overlap common, rumor_error *err)
{
    size_t width = rumor_dtype_size(stored->dtype);
    size_t most = RUMOR_CHUNK_BYTES / RUMOR_MAX(width, rumor_dtype_size(target->entry->dtype));
    for (size_t done = 0; done < common.count; done += most) {
        size_t some = RUMOR_MIN(common.count - done, most);
        size_t offset = (common.stored_first + done) * width;
        const void *from = reading ? NULL : (const char *)stored->data + offset;
        if (reading) {
            RUMOR_TRY(
                rumor_reading_fetch(reading, stored->offset + offset, some * width, &from, err));
        }
        RUMOR_TRY(put(load, target, common.first + done, some, from, stored->dtype, err));
    }
    return RUMOR_OK;
}

static rumor_status transfer_frozen(loader *load, const assembly *target,
                                    rumor_destination *destination,
                                    const rumor_frozen_reference *reference, overlap common,
                                    rumor_error *err)
{
    rumor_frozen_file file;
    rumor_status status = rumor_frozen_find(destination, &reference->hash, &file, err);
    if (status == RUMOR_OK && file.size < reference->stored.size) {
        status = rumor_fail(err, RUMOR_INVALID, "%s holds another tensor", file.path);
    }
    if (status != RUMOR_OK) {
        return rumor_fail_within(
            err, status, "this worker's frozen tensor '%s' is not the saved one", target->name);
    }
    rumor_stored_tensor stored = reference->stored;
    stored.offset = file.size - stored.size;
    rumor_reading reading;
    RUMOR_TRY(rumor_reading_open(destination, file.path, &reading, err));
    status = transfer(load, target, &reading, &stored, common, err);
    rumor_reading_close(&reading);
    return status;
}

static const rumor_frozen_reference *find_frozen(const rumor_load_source *source, const char *name)
{
    return source->frozen ? rumor_frozen_list_find(source->frozen, name) : NULL;
}

static rumor_status take_rows(loader *load, const rumor_load_source *source, assembly *target,
                              rumor_error *err)
{
    const rumor_frozen_reference *frozen = find_frozen(source, target->name);
    const rumor_stored_tensor *found =
        frozen ? &frozen->stored : rumor_safetensors_find(source->header, target->name);
    if (!found) {
        return RUMOR_OK;
    }
    rumor_stored_tensor stored = *found;
    pick_own_group(load, target, &stored);
    rumor_rows rows;
    RUMOR_TRY(rumor_image_rows(source->header, &stored, &rows, err));
    rumor_dtype dtype = target->entry->dtype;
    bool converts =
        target->converts && rumor_dtype_is_float(dtype) && rumor_dtype_is_float(stored.dtype);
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
        target->frozen = end - begin == target->rows.count ? frozen : NULL;
        return RUMOR_OK;
    }
    size_t row = target->entry->count / target->rows.count;
    overlap common = {(begin - rows.first) * row, (begin - target->rows.first) * row,
                      (end - begin) * row};
    return frozen ? transfer_frozen(load, target, source->reading->destination, frozen, common, err)
                  : transfer(load, target, source->reading, &stored, common, err);
}

static rumor_status assemble(loader *load, assembly *target, rumor_error *err)
{
    target->rows_found = 0;
    for (size_t i = 0; i < load->source_count && target->rows_found < target->rows.count; i++) {
        RUMOR_TRY(take_rows(load, &load->sources[i], target, err));
    }
    bool may_lack = target->rows_found == 0 && target->entry->kind != RUMOR_STATE_TENSOR;
    if (target->rows_found != target->rows.count && !may_lack) {
        return rumor_fail(err, RUMOR_INVALID, "tensor '%s' is %s", target->name,
                          target->rows_found ? "incomplete" : "missing");
    }
    return RUMOR_OK;
}

/* Check what the sources hold for an entry, under the name of `stored_as`. `rows_found` is 0 if
 * they have nothing. */
static rumor_status find_entry(loader *load, const rumor_state_entry *entry,
                               const rumor_state_entry *stored_as, assembly *target,
                               rumor_error *err)
{
    const rumor_tensor *tensor = rumor_entry_tensor(load->state, entry);
    *target = (assembly){.entry = entry,
                         .tensor = tensor,
                         .name = rumor_entry_name(load->state, stored_as, &load->arena),
                         .converts = load->scope.kind == RUMOR_SCOPE_MODEL || stored_as != entry,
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

static rumor_status has_saved_hash(const loader *load, const assembly *target, bool *has_it,
                                   rumor_error *err)
{
    const rumor_tensor *tensor = target->tensor;
    rumor_frozen_tensor own = {
        .stored = {.dtype = tensor->dtype, .dims = tensor->dims, .shape = tensor->shape},
        .source = {.data = target->entry->data, .dtype = tensor->dtype, .strides = tensor->strides},
        .device = load->state->device,
        .stream = load->stream};
    rumor_status status = rumor_frozen_tensor_hash(&own, err);
    *has_it = strcmp(own.hash.text, target->frozen->hash.text) == 0;
    rumor_frozen_tensor_free(&own);
    return status;
}

static rumor_status write_entry(loader *load, assembly *target, rumor_error *err)
{
    const rumor_state_entry *entry = target->entry;
    rumor_device *device = load->state->device;
    bool is_in_place = false;
    if (target->frozen && entry->kind == RUMOR_STATE_TENSOR) {
        RUMOR_TRY(has_saved_hash(load, target, &is_in_place, err));
    }
    if (is_in_place) {
        return RUMOR_OK;
    }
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

/* From the sources and not from this rank's weights, since ranks may have to share it. */
static rumor_status start_outer(loader *load, const rumor_state_entry *entry, rumor_error *err)
{
    rumor_device *device = load->state->device;
    const float *anchor = rumor_engine_anchor(load->state->optimizer);
    if (entry->data != anchor + load->state->layout->tensors[entry->tensor].flat_begin) {
        return device->ops->zero(device, entry->data, entry->count * sizeof(float), load->stream,
                                 err);
    }
    rumor_state_entry master = {
        .kind = RUMOR_STATE_MASTER, .tensor = entry->tensor, .slot = "master"};
    rumor_state_entry weights = {.kind = RUMOR_STATE_TENSOR, .tensor = entry->tensor};
    assembly target;
    RUMOR_TRY(find_entry(load, entry, &master, &target, err));
    RUMOR_TRY(target.rows_found > 0 ? RUMOR_OK : find_entry(load, entry, &weights, &target, err));
    return write_entry(load, &target, err);
}

static rumor_status load_entries(loader *load, rumor_error *err)
{
    rumor_optimizer *optimizer = load->state->optimizer;
    bool lacks_masters = load->scope.kind == RUMOR_SCOPE_MODEL;
    for (size_t i = 0; i < rumor_engine_state_count(optimizer); i++) {
        rumor_state_entry entry = rumor_engine_state(optimizer, i);
        if (entry.count == 0 || !rumor_scope_has(load->scope, load->state, &entry)) {
            continue;
        }
        bool is_outer = entry.kind == RUMOR_STATE_OUTER;
        assembly target = {0};
        if (!is_outer || !load->sources[0].has_foreign_outer) {
            RUMOR_TRY(find_entry(load, &entry, &entry, &target, err));
        }
        if (target.rows_found > 0) {
            RUMOR_TRY(write_entry(load, &target, err));
        } else if (is_outer) {
            RUMOR_TRY(start_outer(load, &entry, err));
        } else {
            lacks_masters |= entry.kind == RUMOR_STATE_MASTER;
        }
    }
    return rumor_engine_restored(optimizer, lacks_masters, load->stream, err);
}

static rumor_status hand_over_slot(loader *load, const rumor_stored_tensor *stored, int32_t tensor,
                                   const char *name, rumor_error *err)
{
    const rumor_hooks *hooks = &load->state->hooks;
    bool is_scalar = strcmp(name, "step") == 0;
    size_t count = is_scalar ? 1 : load->state->layout->tensors[tensor].count;
    rumor_slot slot = {.size = sizeof slot, .name = name, .dtype = stored->dtype, .count = count};
    rumor_state_entry entry = {.kind = is_scalar ? RUMOR_STATE_SCALAR : RUMOR_STATE_MOMENT,
                               .tensor = tensor,
                               .slot = name,
                               .count = count};
    RUMOR_TRY(hooks->place_slot(hooks->context, (uint32_t)tensor, &slot, &entry.data, err));
    if (!entry.data || count == 0) {
        return RUMOR_OK;
    }
    entry.dtype = slot.dtype;
    const rumor_state_entry in_any_float = entry;
    assembly target;
    RUMOR_TRY(find_entry(load, &entry, &in_any_float, &target, err));
    return target.rows_found > 0
               ? write_entry(load, &target, err)
               : rumor_fail(err, RUMOR_INVALID, "tensor '%s' does not fit", stored->name);
}

/* If it is "state/SLOT/NAME" of a trainable tensor, and no outer state. */
static rumor_status offer_slot(loader *load, const rumor_stored_tensor *stored,
                               const json_t *numbers, rumor_error *err)
{
    static const char prefix[] = "state/";
    if (strncmp(stored->name, prefix, sizeof prefix - 1) != 0) {
        return RUMOR_OK;
    }
    const char *slot = stored->name + sizeof prefix - 1;
    const char *end = strchr(slot, '/');
    const json_t *number = end ? json_object_get(numbers, end + 1) : NULL;
    int32_t tensor = (int32_t)json_integer_value(number);
    if (!number || load->state->layout->tensors[tensor].tensor.role != RUMOR_TRAINABLE) {
        return RUMOR_OK;
    }
    const char *name = rumor_arena_printf(&load->arena, "%.*s", (int)(end - slot), slot);
    if (!name) {
        return rumor_fail_memory(err, "a slot's name");
    }
    bool is_optimizers = strcmp(name, "model") != 0 && strcmp(name, "outer_anchor") != 0 &&
                         strcmp(name, "outer_momentum") != 0;
    return is_optimizers ? hand_over_slot(load, stored, tensor, name, err) : RUMOR_OK;
}

/* The state of a fused optimizer, for a caller that now makes the updates itself. */
static rumor_status offer_slots(loader *load, rumor_error *err)
{
    json_auto_t *numbers = rumor_state_numbers(load->state);
    if (!numbers) {
        return rumor_fail_memory(err, "a list of the tensors");
    }
    const rumor_safetensors *header = load->sources[0].header;
    for (size_t i = 0; i < header->count; i++) {
        RUMOR_TRY(offer_slot(load, &header->tensors[i], numbers, err));
    }
    return RUMOR_OK;
}

/* Close the mapping even after a failure. */
static rumor_status open_blob(const rumor_load_source *source, const char *name, rumor_blob *blob,
                              rumor_mapping *mapping, rumor_error *err)
{
    const rumor_stored_tensor *stored = rumor_safetensors_find(source->header, name);
    *blob = stored ? (rumor_blob){name, stored->data, stored->size} : (rumor_blob){0};
    if (stored && source->reading) {
        RUMOR_TRY(rumor_reading_map(source->reading, stored->offset, stored->size, mapping, err));
        blob->bytes = mapping->bytes;
    }
    return RUMOR_OK;
}

rumor_status rumor_load_own(rumor_state *state, const rumor_load_source *source, bool is_own,
                            rumor_error *err)
{
    const rumor_hooks *hooks = &state->hooks;
    rumor_blob own;
    rumor_mapping mapping = {0};
    rumor_status status = open_blob(source, RUMOR_OWN_STATE, &own, &mapping, err);
    if (status == RUMOR_OK && own.name && hooks->restore_own) {
        status = hooks->restore_own(hooks->context, own.bytes, own.size, is_own, err);
    }
    rumor_mapping_close(&mapping);
    return status;
}

static rumor_status give_shards(const rumor_hooks *hooks, const rumor_load_source *sources,
                                size_t count, rumor_error *err)
{
    rumor_arena arena = {0};
    rumor_mapping *mappings = RUMOR_NEW(&arena, rumor_mapping, count);
    const void **bytes = RUMOR_NEW(&arena, const void *, count);
    size_t *sizes = RUMOR_NEW(&arena, size_t, count);
    rumor_status status =
        mappings && bytes && sizes ? RUMOR_OK : rumor_fail_memory(err, "a list of the shards");
    for (size_t i = 0; status == RUMOR_OK && i < count; i++) {
        rumor_blob extra;
        status = open_blob(&sources[i], RUMOR_EXTRA_STATE, &extra, &mappings[i], err);
        bytes[i] = extra.bytes;
        sizes[i] = extra.size;
    }
    if (status == RUMOR_OK) {
        status = hooks->restore_shards(hooks->context, bytes, sizes, (uint32_t)count, err);
    }
    for (size_t i = 0; mappings && i < count; i++) {
        rumor_mapping_close(&mappings[i]);
    }
    rumor_arena_free(&arena);
    return status;
}

static rumor_status load_rest(rumor_state *state, const rumor_load_source *sources, size_t count,
                              rumor_error *err)
{
    const rumor_load_source *source = &sources[0];
    rumor_progress progress;
    RUMOR_TRY(rumor_image_progress(source->header, &progress, err));
    RUMOR_TRY(rumor_image_stretch(source->header, &state->stretch, err));
    rumor_extras extras;
    rumor_mapping own = {0};
    rumor_mapping extra = {0};
    rumor_status status = open_blob(source, RUMOR_OWN_STATE, &extras.own, &own, err);
    if (status == RUMOR_OK) {
        status = open_blob(source, RUMOR_EXTRA_STATE, &extras.extra, &extra, err);
    }
    if (status == RUMOR_OK && extras.extra.name && source->is_split_otherwise &&
        state->hooks.restore_shards) {
        extras.extra = (rumor_blob){0};
        status = give_shards(&state->hooks, sources, count, err);
    }
    status = status == RUMOR_OK ? rumor_extras_give(state, &extras, progress.step, err) : status;
    rumor_mapping_close(&own);
    rumor_mapping_close(&extra);
    return status;
}

rumor_status rumor_load(rumor_state *state, rumor_scope scope, const rumor_load_source *sources,
                        size_t count, void *stream, rumor_error *err)
{
    loader load = {.state = state,
                   .scope = scope,
                   .sources = sources,
                   .source_count = count,
                   .stream = stream};
    rumor_status status = load_entries(&load, err);
    if (status == RUMOR_OK && scope.kind == RUMOR_SCOPE_ALL && state->hooks.place_slot) {
        status = offer_slots(&load, err);
    }
    rumor_arena_free(&load.arena);
    free(load.chunk);
    RUMOR_TRY(status);
    return rumor_scope_is_whole(scope) ? load_rest(state, sources, count, err) : RUMOR_OK;
}

rumor_status rumor_state_load(rumor_state *state, rumor_scope scope,
                              const rumor_safetensors *const *images, size_t count, void *stream,
                              rumor_error *err)
{
    rumor_load_source *sources = calloc(count, sizeof *sources);
    if (!sources) {
        return rumor_fail_memory(err, "a list of images");
    }
    for (size_t i = 0; i < count; i++) {
        sources[i].header = images[i];
    }
    rumor_status status = rumor_load(state, scope, sources, count, stream, err);
    free(sources);
    return status;
}

rumor_status rumor_load_check(const rumor_state *state, const rumor_load_source *sources,
                              size_t count, rumor_error *err)
{
    loader load = {.state = state, .sources = sources, .source_count = count};
    rumor_status status = RUMOR_OK;
    for (size_t i = 0; status == RUMOR_OK && i < rumor_engine_state_count(state->optimizer); i++) {
        rumor_state_entry entry = rumor_engine_state(state->optimizer, i);
        assembly target;
        if (entry.kind == RUMOR_STATE_TENSOR && entry.count > 0) {
            status = find_entry(&load, &entry, &entry, &target, err);
        }
    }
    rumor_arena_free(&load.arena);
    return status;
}
