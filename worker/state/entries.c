/* How the optimizer's entries are chosen, named and ordered in an image. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "worker/state/state.h"

bool rumor_scope_has(rumor_scope scope, const rumor_state *state, const rumor_state_entry *entry)
{
    const rumor_engine_tensor *owner =
        entry->tensor == RUMOR_NO_TENSOR ? NULL : &state->layout->tensors[entry->tensor];
    if (scope.only_outer && entry->kind != RUMOR_STATE_OUTER) {
        return false;
    }
    if (scope.only_replicated && !(owner && (owner->tensor.flags & RUMOR_TENSOR_REPLICATED))) {
        return false;
    }
    if (scope.with_outer && entry->kind == RUMOR_STATE_OUTER) {
        return true;
    }
    switch (scope.kind) {
    case RUMOR_SCOPE_UNFROZEN:
        return !owner || owner->tensor.role != RUMOR_FROZEN;
    case RUMOR_SCOPE_TOP_UP:
        return !owner || owner->tensor.role == RUMOR_BUFFER ||
               (scope.with_replicated && owner->tensor.role == RUMOR_TRAINABLE &&
                (owner->tensor.flags & RUMOR_TENSOR_REPLICATED));
    case RUMOR_SCOPE_ALL:
        return true;
    case RUMOR_SCOPE_COMMON:
        return !owner || owner->own_group == RUMOR_COMMON_GROUP;
    case RUMOR_SCOPE_OWN_GROUP:
        return owner && owner->own_group == scope.own_group;
    case RUMOR_SCOPE_OUTER:
        return entry->kind == RUMOR_STATE_OUTER;
    case RUMOR_SCOPE_REPLICATED:
        return !owner || (owner->tensor.flags & RUMOR_TENSOR_REPLICATED);
    case RUMOR_SCOPE_LOSS_SCALE:
        return !owner;
    case RUMOR_SCOPE_WEIGHTS:
        return owner && owner->tensor.role == RUMOR_TRAINABLE &&
               owner->own_group == RUMOR_COMMON_GROUP &&
               (entry->kind == RUMOR_STATE_TENSOR || entry->kind == RUMOR_STATE_MASTER);
    case RUMOR_SCOPE_MODEL:
        return entry->kind == RUMOR_STATE_TENSOR;
    }
    return false;
}

const char *rumor_entry_name(const rumor_state *state, const rumor_state_entry *entry,
                             rumor_arena *arena)
{
    if (entry->tensor == RUMOR_NO_TENSOR) {
        return rumor_arena_printf(arena, "state/%s", entry->slot);
    }
    const char *name = state->layout->tensors[entry->tensor].tensor.name;
    return entry->kind == RUMOR_STATE_TENSOR
               ? name
               : rumor_arena_printf(arena, "state/%s/%s", entry->slot, name);
}

const rumor_tensor *rumor_entry_tensor(const rumor_state *state, const rumor_state_entry *entry)
{
    return entry->kind == RUMOR_STATE_SCALAR ? NULL : &state->layout->tensors[entry->tensor].tensor;
}

json_t *rumor_state_numbers(const rumor_state *state)
{
    json_t *numbers = json_object();
    for (size_t i = 0; numbers && i < state->layout->tensor_count; i++) {
        if (json_object_set_new_nocheck(numbers, state->layout->tensors[i].tensor.name,
                                        json_integer((json_int_t)i)) != 0) {
            json_decref(numbers);
            return NULL;
        }
    }
    return numbers;
}

rumor_status rumor_image_number(const rumor_safetensors *image, const char *key, double limit,
                                double *number, rumor_error *err)
{
    /* Jansson, unlike strtod, ignores the host program's locale. */
    const char *text = rumor_safetensors_metadata(image, key);
    json_t *parsed =
        text ? json_loads(text, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL, NULL) : NULL;
    *number = json_is_number(parsed) ? json_number_value(parsed) : -1;
    json_decref(parsed);
    if (*number < 0 || *number > limit) {
        return rumor_fail(err, RUMOR_INVALID, "its metadata '%s' is missing or out of range", key);
    }
    return RUMOR_OK;
}

rumor_status rumor_image_count(const rumor_safetensors *image, const char *key, uint32_t *count,
                               rumor_error *err)
{
    double number = 0;
    RUMOR_TRY(rumor_image_number(image, key, UINT32_MAX, &number, err));
    *count = (uint32_t)number;
    return RUMOR_OK;
}

rumor_status rumor_image_progress(const rumor_safetensors *image, rumor_progress *progress,
                                  rumor_error *err)
{
    RUMOR_TRY(rumor_image_count(image, "outer_steps", &progress->outer_steps, err));
    RUMOR_TRY(rumor_image_count(image, "step", &progress->step, err));
    return rumor_image_count(image, "round", &progress->round, err);
}

rumor_status rumor_image_stretch(const rumor_safetensors *image, rumor_stretch *stretch,
                                 rumor_error *err)
{
    *stretch = (rumor_stretch){0};
    /* Checkpoints of format 1 drew their samples as if the job had always had its size. */
    if (!rumor_safetensors_metadata(image, "resizes")) {
        return rumor_image_count(image, "replicas", &stretch->replicas, err);
    }
    double batches = 0;
    RUMOR_TRY(rumor_image_number(image, "stretch_batches", 0x1p53, &batches, err));
    stretch->batches = (uint64_t)batches;
    RUMOR_TRY(rumor_image_count(image, "resizes", &stretch->resizes, err));
    RUMOR_TRY(rumor_image_count(image, "stretch_replicas", &stretch->replicas, err));
    return rumor_image_count(image, "stretch_step", &stretch->first_step, err);
}

/* The metadata is the JSON list [first row, total rows, groups]. */
static bool parse_rows(const char *text, rumor_rows *rows)
{
    json_int_t first = -1;
    json_int_t total = -1;
    int groups = -1;
    json_t *list = json_loads(text, 0, NULL);
    bool parsed = json_unpack(list, "[IIi!]", &first, &total, &groups) == 0;
    json_decref(list);
    *rows = (rumor_rows){.first = (uint64_t)first, .total = (uint64_t)total, .groups = groups};
    return parsed && first >= 0 && total >= first && groups >= 0;
}

rumor_status rumor_image_rows(const rumor_safetensors *image, const rumor_stored_tensor *stored,
                              rumor_rows *rows, rumor_error *err)
{
    char *key = NULL;
    if (asprintf(&key, "rows/%s", stored->name) < 0) {
        return rumor_fail_memory(err, "a tensor's name");
    }
    const char *text = rumor_safetensors_metadata(image, key);
    free(key);
    *rows = (rumor_rows){0};
    bool parsed = !text || parse_rows(text, rows);
    uint32_t row_dim = rows->groups > 0;
    rows->count = stored->dims > row_dim ? stored->shape[row_dim] : 1;
    if (!text) {
        rows->total = rows->count;
    }
    if (!parsed || rows->count > rows->total - rows->first ||
        (rows->groups > 0 && (stored->dims == 0 || stored->shape[0] != rows->groups))) {
        return rumor_fail(err, RUMOR_INVALID, "the metadata 'rows/%s' does not fit that tensor",
                          stored->name);
    }
    return RUMOR_OK;
}
