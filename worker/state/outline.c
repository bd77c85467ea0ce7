#include "worker/state/outline.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "common/dtype.h"
#include "common/sized.h"
#include "worker/state/extras.h"
#include "worker/state/pages.h"

enum { PROGRESS_KEYS = 9, KEYS_PER_TENSOR = 2, HOOK_TENSORS = 2, NUMBER_BYTES = 32 };
enum { LEAST_MAPPED_BYTES = 256 << 10 };

static rumor_status make_room(rumor_outline *outline, const rumor_capture *capture, size_t tensors,
                              rumor_error *err)
{
    size_t most = tensors + HOOK_TENSORS + capture->tensor_count + capture->blob_count;
    outline->tensors = RUMOR_NEW(&outline->arena, rumor_stored_tensor, most);
    outline->sources = RUMOR_NEW(&outline->arena, rumor_source, most);
    outline->metadata =
        RUMOR_NEW(&outline->arena, rumor_metadata,
                  tensors * KEYS_PER_TENSOR + PROGRESS_KEYS + capture->metadata_count);
    return outline->tensors && outline->sources && outline->metadata
               ? RUMOR_OK
               : rumor_fail_memory(err, "a list of the state");
}

static void add_metadata(rumor_outline *outline, const char *key, const char *value)
{
    outline->out_of_memory |= !key || !value;
    outline->metadata[outline->metadata_count++] = (rumor_metadata){key, value};
}

static void add_number(rumor_outline *outline, const char *key, unsigned long long number)
{
    add_metadata(outline, key, rumor_arena_printf(&outline->arena, "%llu", number));
}

static void add_progress(rumor_outline *outline, const rumor_state *state)
{
    add_number(outline, "outer_steps", state->progress.outer_steps);
    add_number(outline, "step", state->progress.step);
    add_number(outline, "round", state->progress.round);
    add_number(outline, "round_pending", state->round_pending);
    add_number(outline, "resizes", state->stretch.resizes);
    add_number(outline, "stretch_replicas", state->stretch.replicas);
    add_number(outline, "stretch_step", state->stretch.first_step);
    add_number(outline, "stretch_batches", state->stretch.batches);
    char *text = RUMOR_NEW(&outline->arena, char, NUMBER_BYTES);
    json_t *weight = json_real(state->weight);
    bool printed = text && json_dumpb(weight, text, NUMBER_BYTES - 1, JSON_ENCODE_ANY) > 0;
    json_decref(weight);
    add_metadata(outline, "weight", printed ? text : NULL);
}

static void add_stored(rumor_outline *outline, rumor_stored_tensor stored, rumor_source source)
{
    outline->out_of_memory |= !stored.name;
    outline->tensors[outline->count] = stored;
    outline->sources[outline->count++] = source;
}

static size_t if_mapped(const void *bytes, size_t size)
{
    return size >= LEAST_MAPPED_BYTES && rumor_pages_come_back(bytes, size) ? size : 0;
}

static void add_blob(rumor_outline *outline, rumor_blob blob)
{
    uint64_t *shape = RUMOR_NEW(&outline->arena, uint64_t, 1);
    if (!shape) {
        outline->out_of_memory = true;
        return;
    }
    *shape = blob.size;
    add_stored(
        outline,
        (rumor_stored_tensor){.name = blob.name, .dtype = RUMOR_UINT8, .dims = 1, .shape = shape},
        (rumor_source){.data = blob.bytes,
                       .dtype = RUMOR_UINT8,
                       .mapped_bytes = if_mapped(blob.bytes, blob.size)});
}

/* Put a dimension for the groups before a tensor's own, whose values lie group after group. */
static void spread_over_groups(rumor_outline *outline, const rumor_engine_tensor *owner,
                               const rumor_group_values *grouped, rumor_stored_tensor *stored,
                               rumor_source *source)
{
    const rumor_tensor *tensor = &owner->tensor;
    uint64_t *shape = RUMOR_NEW(&outline->arena, uint64_t, 2 * (tensor->dims + 1));
    if (!shape) {
        outline->out_of_memory = true;
        return;
    }
    uint64_t *strides = shape + tensor->dims + 1;
    shape[0] = grouped->groups;
    strides[0] = owner->count;
    for (uint32_t dim = 0; dim < tensor->dims; dim++) {
        shape[dim + 1] = tensor->shape[dim];
        strides[dim + 1] = tensor->strides ? tensor->strides[dim] : 0;
    }
    stored->shape = shape;
    stored->dims = tensor->dims + 1;
    *source =
        (rumor_source){grouped->values, RUMOR_FP32, tensor->strides ? strides : NULL,
                       if_mapped(grouped->values, grouped->groups * owner->count * sizeof(float))};
}

static void add_rows(rumor_outline *outline, const char *name, const rumor_tensor *tensor,
                     uint32_t groups)
{
    if (name && (tensor->split_id || groups > 0)) {
        unsigned long long first = tensor->split_id ? tensor->first_row : 0;
        unsigned long long own_rows = tensor->dims ? tensor->shape[0] : 1;
        add_metadata(outline, rumor_arena_printf(&outline->arena, "rows/%s", name),
                     rumor_arena_printf(&outline->arena, "[%llu,%llu,%u]", first,
                                        tensor->split_id ? tensor->total_rows : own_rows, groups));
    }
}

/* `owner` is the number of the registered tensor that says how it is split and shared. */
static void add_placed(rumor_outline *outline, const rumor_state *state,
                       const rumor_capture *capture, size_t owner, rumor_stored_tensor stored,
                       rumor_source source)
{
    const rumor_tensor *tensor = &state->layout->tensors[owner].tensor;
    uint32_t groups = capture->grouped ? capture->grouped[owner].groups : 0;
    if (groups > 0) {
        spread_over_groups(outline, &state->layout->tensors[owner], &capture->grouped[owner],
                           &stored, &source);
    }
    add_rows(outline, stored.name, tensor, groups);
    add_stored(outline, stored, source);
}

static void add_entry(rumor_outline *outline, const rumor_state *state,
                      const rumor_capture *capture, const rumor_state_entry *entry)
{
    rumor_stored_tensor stored = {.name = rumor_entry_name(state, entry, &outline->arena),
                                  .dtype = entry->dtype};
    rumor_source source = {.data = entry->data, .dtype = entry->dtype};
    const rumor_tensor *tensor = rumor_entry_tensor(state, entry);
    if (!tensor) {
        add_stored(outline, stored, source);
        return;
    }
    if (entry->kind == RUMOR_STATE_TENSOR && (tensor->flags & RUMOR_TENSOR_TRANSIENT)) {
        if (capture->scope.kind == RUMOR_SCOPE_MODEL) {
            return;
        }
        add_metadata(outline, rumor_arena_printf(&outline->arena, "transient/%s", tensor->name),
                     "1");
    }
    stored.dims = tensor->dims;
    stored.shape = tensor->shape;
    source.strides = tensor->strides;
    add_placed(outline, state, capture, (size_t)entry->tensor, stored, source);
}

static rumor_status add_state(rumor_outline *outline, const rumor_state *state,
                              const rumor_capture *capture, rumor_error *err)
{
    rumor_extras extras = {0};
    /* First, since a hook may bind tensors anew. */
    if (rumor_scope_is_whole(capture->scope)) {
        RUMOR_TRY(rumor_extras_fetch(state, &outline->own_state, &extras, err));
    }
    size_t count = rumor_engine_state_count(state->optimizer);
    RUMOR_TRY(make_room(outline, capture, count, err));
    for (size_t i = 0; i < count; i++) {
        rumor_state_entry entry = rumor_engine_state(state->optimizer, i);
        if (rumor_scope_has(capture->scope, state, &entry)) {
            add_entry(outline, state, capture, &entry);
        }
    }
    if (extras.own.name) {
        add_blob(outline, extras.own);
    }
    if (extras.extra.name) {
        add_blob(outline, extras.extra);
    }
    return RUMOR_OK;
}

static bool has_shape_of(const rumor_tensor *listed, const rumor_tensor *registered)
{
    return listed->dims == registered->dims &&
           (listed->dims == 0 ||
            memcmp(listed->shape, registered->shape, listed->dims * sizeof(uint64_t)) == 0);
}

static rumor_status add_listed_tensor(rumor_outline *outline, const rumor_state *state,
                                      const rumor_capture *capture, const json_t *numbers,
                                      const void *given, rumor_error *err)
{
    rumor_tensor tensor;
    RUMOR_TRY(rumor_sized_read(&tensor, sizeof tensor, given, "rumor_tensor", err));
    bool is_whole = tensor.name && rumor_dtype_size(tensor.dtype) > 0 &&
                    tensor.dims <= RUMOR_MOST_DIMS && (tensor.shape || tensor.dims == 0);
    bool is_empty = false;
    for (uint32_t dim = 0; is_whole && dim < tensor.dims; dim++) {
        is_empty |= tensor.shape[dim] == 0;
    }
    if (!is_whole || (!tensor.data && !is_empty)) {
        return rumor_fail(err, RUMOR_INVALID,
                          "list_model: tensor %zu needs a name, a known type, a shape and data",
                          outline->count);
    }
    rumor_stored_tensor stored = {
        .name = tensor.name, .dtype = tensor.dtype, .dims = tensor.dims, .shape = tensor.shape};
    rumor_source source = {tensor.data, tensor.dtype, tensor.strides, 0};
    const json_t *number = json_object_get(numbers, tensor.name);
    size_t owner = (size_t)json_integer_value(number);
    if (number && has_shape_of(&tensor, &state->layout->tensors[owner].tensor)) {
        add_placed(outline, state, capture, owner, stored, source);
    } else {
        add_rows(outline, stored.name, &tensor, 0);
        add_stored(outline, stored, source);
    }
    return RUMOR_OK;
}

static rumor_status add_listed(rumor_outline *outline, const rumor_state *state,
                               const rumor_capture *capture, rumor_error *err)
{
    const rumor_tensor *listed = NULL;
    uint32_t count = 0;
    RUMOR_TRY(state->hooks.list_model(state->hooks.context, &listed, &count, err));
    RUMOR_TRY(make_room(outline, capture, count, err));
    json_auto_t *numbers = rumor_state_numbers(state);
    if (!numbers) {
        return rumor_fail_memory(err, "a list of the state");
    }
    for (size_t i = 0; i < count; i++) {
        const void *given = (const char *)listed + i * listed->size;
        RUMOR_TRY(add_listed_tensor(outline, state, capture, numbers, given, err));
    }
    return RUMOR_OK;
}

rumor_status rumor_outline_draw(const rumor_state *state, const rumor_capture *capture,
                                rumor_outline *outline, rumor_error *err)
{
    *outline = (rumor_outline){.device = state->device};
    bool is_listed = capture->scope.kind == RUMOR_SCOPE_MODEL && state->hooks.list_model;
    RUMOR_TRY(is_listed ? add_listed(outline, state, capture, err)
                        : add_state(outline, state, capture, err));
    add_progress(outline, state);
    for (size_t i = 0; i < capture->metadata_count; i++) {
        add_metadata(outline, capture->metadata[i].key, capture->metadata[i].value);
    }
    for (size_t i = 0; i < capture->tensor_count; i++) {
        const rumor_stored_tensor *stored = &capture->tensors[i];
        add_stored(outline, *stored,
                   (rumor_source){stored->data, stored->dtype, NULL,
                                  if_mapped(stored->data, stored->size)});
    }
    for (size_t i = 0; i < capture->blob_count; i++) {
        add_blob(outline, capture->blobs[i]);
    }
    return outline->out_of_memory ? rumor_fail_memory(err, "a list of the state") : RUMOR_OK;
}

rumor_status rumor_outline_header(const rumor_outline *outline, rumor_safetensors *header,
                                  rumor_error *err)
{
    return rumor_safetensors_create_header(outline->tensors, outline->count, outline->metadata,
                                           outline->metadata_count, header, err);
}

void rumor_outline_free(rumor_outline *outline)
{
    free(outline->staging);
    rumor_spool_close(&outline->own_state);
    rumor_arena_free(&outline->arena);
    *outline = (rumor_outline){0};
}
