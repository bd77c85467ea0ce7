/* Writing state from images, which may have been split over another grid. */
#include <stdlib.h>
#include <string.h>

#include "common/dtype.h"
#include "common/macros.h"
#include "common/placement.h"
#include "worker/state/state.h"

typedef struct {
    rumor_state *state;
    rumor_scope scope;
    const rumor_safetensors *const *images;
    size_t image_count;
    void *stream;
    rumor_arena arena;
} loader;

/* An entry being put together on the host, row-major. */
typedef struct {
    const rumor_state_entry *entry;
    const char *name;
    const uint64_t *shape;
    uint32_t dims;
    rumor_rows rows;
    uint64_t rows_found;
    char *values;
} assembly;

static bool has_form(const assembly *target, const rumor_stored_tensor *stored,
                     const rumor_rows *rows)
{
    if (stored->dims != target->dims || rows->total != target->rows.total) {
        return false;
    }
    return target->dims < 2 ||
           memcmp(stored->shape + 1, target->shape + 1, (target->dims - 1) * sizeof(uint64_t)) == 0;
}

static rumor_status refuse_form(loader *load, const assembly *target,
                                const rumor_stored_tensor *stored, rumor_error *err)
{
    const char *found = rumor_shape_text(&load->arena, stored->shape, stored->dims);
    const char *wanted = rumor_shape_text(&load->arena, target->shape, target->dims);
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
    if (load->scope.kind != RUMOR_SCOPE_MODEL || stored->dims != target->dims + 1 ||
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
    if (begin < end) {
        size_t width = target->entry->count / target->rows.count;
        rumor_dtype_convert(
            target->values + (begin - target->rows.first) * width * rumor_dtype_size(dtype), dtype,
            (char *)stored.data + (begin - rows.first) * width * rumor_dtype_size(stored.dtype),
            stored.dtype, (end - begin) * width);
        target->rows_found += end - begin;
    }
    return RUMOR_OK;
}

static rumor_status assemble(loader *load, assembly *target, rumor_error *err)
{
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

static rumor_status load_entry(loader *load, const rumor_state_entry *entry, bool *found,
                               rumor_error *err)
{
    const rumor_tensor *tensor = rumor_entry_tensor(load->state, entry);
    assembly target = {.entry = entry,
                       .name = rumor_entry_name(load->state, entry, &load->arena),
                       .rows = {.count = 1, .total = 1}};
    if (tensor && tensor->dims > 0) {
        target.shape = tensor->shape;
        target.dims = tensor->dims;
        target.rows.first = tensor->split_id ? tensor->first_row : 0;
        target.rows.count = tensor->shape[0];
        target.rows.total = tensor->split_id ? tensor->total_rows : tensor->shape[0];
    }
    size_t element_bytes = rumor_dtype_size(entry->dtype);
    size_t bytes = entry->count * element_bytes;
    bool reorders = tensor && tensor->strides;
    target.values = malloc(reorders ? 2 * bytes : bytes);
    rumor_status status = target.name && target.values
                              ? assemble(load, &target, err)
                              : rumor_fail_memory(err, "room to load a tensor");
    *found = target.rows_found > 0;
    if (status == RUMOR_OK && *found) {
        char *ordered = reorders ? target.values + bytes : target.values;
        if (reorders) {
            rumor_reorder(tensor, entry->count, element_bytes, ordered, target.values, false);
        }
        status = rumor_device_copy_now(load->state->device, entry->data, ordered, bytes,
                                       load->stream, err);
    }
    free(target.values);
    return status;
}

static rumor_status load_extra(const loader *load, rumor_error *err)
{
    const rumor_hooks *hooks = &load->state->hooks;
    const rumor_stored_tensor *extra = rumor_safetensors_find(load->images[0], RUMOR_EXTRA_STATE);
    return extra && hooks->restore && rumor_scope_is_whole(load->scope)
               ? hooks->restore(hooks->context, extra->data, extra->size, err)
               : RUMOR_OK;
}

static rumor_status load_entries(loader *load, rumor_error *err)
{
    rumor_optimizer *optimizer = load->state->optimizer;
    bool lacks_masters = load->scope.kind == RUMOR_SCOPE_MODEL;
    bool lacks_anchor = false;
    for (size_t i = 0; i < rumor_engine_state_count(optimizer); i++) {
        rumor_state_entry entry = rumor_engine_state(optimizer, i);
        bool found = true;
        if (entry.count > 0 && rumor_scope_has(load->scope, load->state, &entry)) {
            RUMOR_TRY(load_entry(load, &entry, &found, err));
        }
        lacks_masters |= !found && entry.kind == RUMOR_STATE_MASTER;
        lacks_anchor |= !found && entry.kind == RUMOR_STATE_OUTER;
    }
    RUMOR_TRY(rumor_engine_restored(optimizer, lacks_masters, load->stream, err));
    if (lacks_anchor) {
        RUMOR_TRY(
            rumor_engine_export(optimizer, rumor_engine_anchor(optimizer), 1, load->stream, err));
    }
    return load_extra(load, err);
}

rumor_status rumor_state_load(rumor_state *state, rumor_scope scope,
                              const rumor_safetensors *const *images, size_t count, void *stream,
                              rumor_error *err)
{
    loader load = {
        .state = state, .scope = scope, .images = images, .image_count = count, .stream = stream};
    rumor_status status = load_entries(&load, err);
    rumor_arena_free(&load.arena);
    return status;
}
