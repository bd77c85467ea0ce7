/* Copying state into an image. */
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "common/dtype.h"
#include "worker/state/state.h"

enum { PROGRESS_KEYS = 5, NUMBER_BYTES = 32 };

typedef struct {
    const rumor_state *state;
    const rumor_capture *capture;
    rumor_arena arena;
    rumor_state_entry *entries; /* those in the scope, in the image's order */
    rumor_stored_tensor *tensors;
    size_t count;
    rumor_metadata *metadata;
    size_t metadata_count;
    bool out_of_memory;
} image_outline;

static void add_metadata(image_outline *outline, const char *key, const char *value)
{
    outline->out_of_memory |= !key || !value;
    outline->metadata[outline->metadata_count++] = (rumor_metadata){key, value};
}

static void add_progress(image_outline *outline)
{
    const rumor_state *state = outline->state;
    rumor_arena *arena = &outline->arena;
    add_metadata(outline, "outer_steps",
                 rumor_arena_printf(arena, "%u", state->progress.outer_steps));
    add_metadata(outline, "step", rumor_arena_printf(arena, "%u", state->progress.step));
    add_metadata(outline, "round", rumor_arena_printf(arena, "%u", state->progress.round));
    add_metadata(outline, "round_pending", state->round_pending ? "1" : "0");
    char *text = RUMOR_NEW(arena, char, NUMBER_BYTES);
    json_t *weight = json_real(state->weight);
    bool printed = text && json_dumpb(weight, text, NUMBER_BYTES - 1, JSON_ENCODE_ANY) > 0;
    json_decref(weight);
    add_metadata(outline, "weight", printed ? text : NULL);
}

static const rumor_group_values *groups_of(const image_outline *outline,
                                           const rumor_state_entry *entry)
{
    const rumor_group_values *grouped = outline->capture->grouped;
    return grouped && grouped[entry->tensor].groups > 0 ? &grouped[entry->tensor] : NULL;
}

static void add_entry(image_outline *outline, const rumor_state_entry *entry)
{
    rumor_arena *arena = &outline->arena;
    rumor_stored_tensor *stored = &outline->tensors[outline->count];
    outline->entries[outline->count++] = *entry;
    stored->name = rumor_entry_name(outline->state, entry, arena);
    stored->dtype = entry->dtype;
    const rumor_tensor *tensor = rumor_entry_tensor(outline->state, entry);
    uint64_t *shape = RUMOR_NEW(arena, uint64_t, tensor ? tensor->dims + 1 : 1);
    outline->out_of_memory |= !stored->name || !shape;
    if (!tensor || outline->out_of_memory) {
        return;
    }
    const rumor_group_values *grouped = groups_of(outline, entry);
    if (grouped) {
        shape[stored->dims++] = grouped->groups;
    }
    for (uint32_t dim = 0; dim < tensor->dims; dim++) {
        shape[stored->dims++] = tensor->shape[dim];
    }
    stored->shape = shape;
    if (tensor->split_id || grouped) {
        unsigned long long first = tensor->split_id ? tensor->first_row : 0;
        unsigned long long own_rows = tensor->dims ? tensor->shape[0] : 1;
        add_metadata(outline, rumor_arena_printf(arena, "rows/%s", stored->name),
                     rumor_arena_printf(arena, "[%llu,%llu,%u]", first,
                                        tensor->split_id ? tensor->total_rows : own_rows,
                                        grouped ? grouped->groups : 0));
    }
}

static rumor_status draw_outline(image_outline *outline, rumor_error *err)
{
    const rumor_capture *capture = outline->capture;
    size_t most = rumor_engine_state_count(outline->state->optimizer);
    outline->entries = RUMOR_NEW(&outline->arena, rumor_state_entry, most);
    outline->tensors = RUMOR_NEW(&outline->arena, rumor_stored_tensor, most + 1);
    outline->metadata =
        RUMOR_NEW(&outline->arena, rumor_metadata, most + PROGRESS_KEYS + capture->metadata_count);
    if (!outline->entries || !outline->tensors || !outline->metadata) {
        return rumor_fail_memory(err, "a copy of the state");
    }
    add_progress(outline);
    for (size_t i = 0; i < capture->metadata_count; i++) {
        add_metadata(outline, capture->metadata[i].key, capture->metadata[i].value);
    }
    for (size_t i = 0; i < most; i++) {
        rumor_state_entry entry = rumor_engine_state(outline->state->optimizer, i);
        if (rumor_scope_has(capture->scope, outline->state, &entry)) {
            add_entry(outline, &entry);
        }
    }
    return outline->out_of_memory ? rumor_fail_memory(err, "a copy of the state") : RUMOR_OK;
}

/* In the tensor's own order. */
static rumor_status fetch_entry(const image_outline *outline, const rumor_state_entry *entry,
                                const rumor_stored_tensor *stored, void *stream, rumor_error *err)
{
    const rumor_group_values *grouped =
        entry->kind == RUMOR_STATE_SCALAR ? NULL : groups_of(outline, entry);
    if (grouped) {
        rumor_dtype_convert(stored->data, entry->dtype, grouped->values, RUMOR_FP32,
                            grouped->groups * entry->count);
        return RUMOR_OK;
    }
    rumor_device *device = outline->state->device;
    return device->ops->copy(device, stored->data, entry->data, stored->size, stream, err);
}

static rumor_status make_row_major(const rumor_tensor *tensor, size_t count,
                                   const rumor_stored_tensor *stored, rumor_error *err)
{
    size_t element_bytes = rumor_dtype_size(stored->dtype);
    size_t bytes = count * element_bytes;
    void *strided = malloc(bytes);
    if (!strided) {
        return rumor_fail_memory(err, "room to reorder a tensor");
    }
    for (size_t offset = 0; offset < stored->size; offset += bytes) {
        char *group = (char *)stored->data + offset;
        memcpy(strided, group, bytes);
        rumor_reorder(tensor, count, element_bytes, group, strided, true);
    }
    free(strided);
    return RUMOR_OK;
}

static rumor_status fill(const image_outline *outline, void *stream, rumor_safetensors *image,
                         rumor_error *err)
{
    for (size_t i = 0; i < outline->count; i++) {
        if (outline->entries[i].count > 0) {
            RUMOR_TRY(fetch_entry(outline, &outline->entries[i], &image->tensors[i], stream, err));
        }
    }
    rumor_device *device = outline->state->device;
    RUMOR_TRY(device->ops->synchronize(device, stream, err));
    for (size_t i = 0; i < outline->count; i++) {
        const rumor_state_entry *entry = &outline->entries[i];
        const rumor_tensor *tensor = rumor_entry_tensor(outline->state, entry);
        if (tensor && tensor->strides && entry->count > 0) {
            RUMOR_TRY(make_row_major(tensor, entry->count, &image->tensors[i], err));
        }
    }
    return RUMOR_OK;
}

static rumor_status build(image_outline *outline, void *stream, rumor_safetensors *image,
                          rumor_error *err)
{
    const rumor_hooks *hooks = &outline->state->hooks;
    const void *extra = NULL;
    size_t extra_size = 0;
    bool has_extra = hooks->save && rumor_scope_is_whole(outline->capture->scope);
    /* First, since the hook may bind tensors anew. */
    if (has_extra) {
        RUMOR_TRY(hooks->save(hooks->context, &extra, &extra_size, err));
    }
    RUMOR_TRY(draw_outline(outline, err));
    uint64_t extra_shape = extra_size;
    outline->tensors[outline->count] = (rumor_stored_tensor){
        .name = RUMOR_EXTRA_STATE, .dtype = RUMOR_UINT8, .dims = 1, .shape = &extra_shape};
    RUMOR_TRY(rumor_safetensors_create(outline->tensors, outline->count + has_extra,
                                       outline->metadata, outline->metadata_count, image, err));
    if (extra_size > 0) {
        memcpy(image->tensors[outline->count].data, extra, extra_size);
    }
    return fill(outline, stream, image, err);
}

rumor_status rumor_state_capture(const rumor_state *state, const rumor_capture *capture,
                                 void *stream, rumor_safetensors *image, rumor_error *err)
{
    *image = (rumor_safetensors){0};
    image_outline outline = {.state = state, .capture = capture};
    rumor_status status = build(&outline, stream, image, err);
    rumor_arena_free(&outline.arena);
    if (status != RUMOR_OK) {
        rumor_safetensors_free(image);
    }
    return status;
}
