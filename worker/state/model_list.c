#include "worker/state/model_list.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/dtype.h"
#include "common/macros.h"

enum { BLOCK_BYTES = 256 << 10, ADDRESS_BYTES = 32, MOST_GROUP = 1 << 15 };

typedef struct {
    const rumor_state *state;
    rumor_outline outline; /* of the model's file */
    rumor_safetensors header;
    json_t *by_name, *by_address; /* the numbers of the state's tensors */
    json_t *items;
    size_t *lacking; /* places in the outline */
    char *block;
} drawing;

static bool are_same(const uint64_t *first, const uint64_t *second, uint32_t dims)
{
    return dims == 0 || first == second ||
           (first && second && memcmp(first, second, dims * sizeof *first) == 0);
}

static const rumor_engine_tensor *numbered(const drawing *self, const json_t *number)
{
    return number ? &self->state->layout->tensors[json_integer_value(number)] : NULL;
}

static bool has_values_of(const drawing *self, size_t index, const rumor_engine_tensor *owner)
{
    const rumor_stored_tensor *listed = &self->outline.tensors[index];
    const rumor_source *source = &self->outline.sources[index];
    return owner && (owner->count == 0 || owner->tensor.data == source->data) &&
           owner->tensor.dtype == listed->dtype && owner->tensor.dims == listed->dims &&
           are_same(owner->tensor.shape, listed->shape, listed->dims) &&
           are_same(owner->tensor.strides, source->strides, listed->dims);
}

static bool index_addresses(drawing *self)
{
    const rumor_engine_layout *layout = self->state->layout;
    bool is_done = self->by_address != NULL;
    for (size_t i = 0; is_done && i < layout->tensor_count; i++) {
        char key[ADDRESS_BYTES];
        (void)snprintf(key, sizeof key, "%p", layout->tensors[i].tensor.data);
        is_done = layout->tensors[i].count == 0 ||
                  json_object_set_new(self->by_address, key, json_integer((json_int_t)i)) == 0;
    }
    return is_done;
}

/* The outline's shapes and names last only until the next hook. */
static const char *add_lacking(drawing *self, size_t index, rumor_model_list *list)
{
    const rumor_stored_tensor *listed = &self->header.tensors[index];
    rumor_arena *arena = &list->arena;
    char *name = rumor_arena_printf(arena, "state/" RUMOR_MODEL_KEY "/%s", listed->name);
    char *listed_key = rumor_arena_printf(arena, "rows/%s", listed->name);
    uint64_t *shape = RUMOR_NEW(arena, uint64_t, listed->dims + 1);
    if (!name || !listed_key || !shape) {
        return NULL;
    }
    for (uint32_t dim = 0; dim < listed->dims; dim++) {
        shape[dim] = listed->shape[dim];
    }
    bool is_complex = listed->dtype == RUMOR_COMPLEX64;
    shape[listed->dims] = 2;
    const char *rows = rumor_safetensors_metadata(&self->header, listed_key);
    if (rows) {
        list->rows[list->row_count++] = (rumor_metadata){rumor_arena_printf(arena, "rows/%s", name),
                                                         rumor_arena_strdup(arena, rows)};
    }
    self->lacking[list->count] = index;
    list->tensors[list->count++] =
        (rumor_stored_tensor){.name = name,
                              .dtype = is_complex ? RUMOR_FP32 : listed->dtype,
                              .dims = listed->dims + is_complex,
                              .shape = shape,
                              .size = listed->size};
    return name;
}

static bool add_item(drawing *self, size_t index, rumor_model_list *list)
{
    const rumor_stored_tensor *listed = &self->outline.tensors[index];
    char key[ADDRESS_BYTES];
    (void)snprintf(key, sizeof key, "%p", self->outline.sources[index].data);
    const rumor_engine_tensor *owner = numbered(self, json_object_get(self->by_name, listed->name));
    const rumor_engine_tensor *twin = numbered(self, json_object_get(self->by_address, key));
    owner = !has_values_of(self, index, owner) && has_values_of(self, index, twin) ? twin : owner;
    const char *source =
        has_values_of(self, index, owner) ? owner->tensor.name : add_lacking(self, index, list);
    /* What the state knows nothing of may be a part of a weight. */
    bool is_averaged =
        owner ? owner->tensor.role == RUMOR_TRAINABLE : rumor_dtype_is_float(listed->dtype);
    const Rumor__V1__GroupSpec *group = owner && owner->own_group != RUMOR_COMMON_GROUP
                                            ? self->state->layout->own_groups[owner->own_group]
                                            : NULL;
    json_t *item = json_pack("[sbbii]", source, is_averaged, listed->dtype == RUMOR_COMPLEX64,
                             group ? (int)group->size : 0, group ? (int)group->stride : 0);
    return json_object_set_new(self->items, listed->name, item) == 0;
}

static rumor_status copy_lacking(drawing *self, void *stream, rumor_model_list *list,
                                 rumor_error *err)
{
    size_t bytes = 0;
    for (size_t i = 0; i < list->count; i++) {
        bytes += list->tensors[i].size;
    }
    RUMOR_TRY(rumor_spool_open(&list->values, bytes, err));
    for (size_t i = 0; i < list->count; i++) {
        for (size_t done = 0; done < list->tensors[i].size; done += BLOCK_BYTES) {
            size_t some = RUMOR_MIN(list->tensors[i].size - done, (size_t)BLOCK_BYTES);
            RUMOR_TRY(rumor_outline_read(&self->outline, self->lacking[i], done, some, self->block,
                                         stream, err));
            RUMOR_TRY(rumor_spool_append(&list->values, self->block, some, err));
        }
    }
    const char *values = rumor_spool_view(&list->values);
    for (size_t i = 0; i < list->count; values += list->tensors[i++].size) {
        list->tensors[i].data = (void *)values;
    }
    return RUMOR_OK;
}

static rumor_status draw(drawing *self, void *stream, rumor_model_list *list, rumor_error *err)
{
    rumor_capture model = {.scope.kind = RUMOR_SCOPE_MODEL};
    RUMOR_TRY(rumor_outline_draw(self->state, &model, &self->outline, err));
    RUMOR_TRY(rumor_outline_header(&self->outline, &self->header, err));
    size_t count = self->outline.count;
    list->tensors = RUMOR_NEW(&list->arena, rumor_stored_tensor, count);
    list->rows = RUMOR_NEW(&list->arena, rumor_metadata, count);
    self->lacking = RUMOR_NEW(&list->arena, size_t, count);
    bool is_listed = list->tensors && list->rows && self->lacking && self->block && self->by_name &&
                     self->items && index_addresses(self);
    for (size_t i = 0; is_listed && i < count; i++) {
        is_listed = add_item(self, i, list);
    }
    list->text = is_listed ? json_dumps(self->items, JSON_COMPACT) : NULL;
    return list->text ? copy_lacking(self, stream, list, err)
                      : rumor_fail_memory(err, "a list of the model");
}

rumor_status rumor_model_list_draw(const rumor_state *state, void *stream, rumor_model_list *list,
                                   rumor_error *err)
{
    *list = (rumor_model_list){0};
    json_auto_t *by_name = rumor_state_numbers(state);
    json_auto_t *by_address = json_object();
    json_auto_t *items = json_object();
    drawing self = {.state = state,
                    .by_name = by_name,
                    .by_address = by_address,
                    .items = items,
                    .block = malloc(BLOCK_BYTES)};
    rumor_status status = draw(&self, stream, list, err);
    free(self.block);
    rumor_safetensors_free(&self.header);
    rumor_outline_free(&self.outline);
    return status;
}

void rumor_model_list_free(rumor_model_list *list)
{
    free(list->text);
    rumor_spool_close(&list->values);
    rumor_arena_free(&list->arena);
    *list = (rumor_model_list){0};
}

static rumor_status list_stored(const rumor_safetensors *header, const rumor_frozen_list *frozen,
                                rumor_arena *arena, rumor_model_item *items, size_t *count,
                                rumor_error *err)
{
    static const char state_prefix[] = "state/";
    for (size_t i = 0; i < header->count + frozen->count; i++) {
        const rumor_stored_tensor *stored =
            i < header->count ? &header->tensors[i] : &frozen->references[i - header->count].stored;
        const char *key = rumor_arena_printf(arena, "transient/%s", stored->name);
        if (!key) {
            return rumor_fail_memory(err, "a list of the model");
        }
        if (strncmp(stored->name, state_prefix, sizeof state_prefix - 1) != 0 &&
            !rumor_safetensors_metadata(header, key)) {
            bool is_averaged = i < header->count && rumor_dtype_is_float(stored->dtype);
            items[(*count)++] =
                (rumor_model_item){stored->name, stored->name, is_averaged, false, 0, 0};
        }
    }
    return RUMOR_OK;
}

static rumor_status read_item(const char *name, json_t *value, rumor_arena *arena,
                              rumor_model_item *item, rumor_error *err)
{
    const char *source = NULL;
    int is_averaged = 0;
    int is_complex = 0;
    json_int_t size = 0;
    json_int_t stride = 0;
    bool is_read =
        json_unpack(value, "[sbbII!]", &source, &is_averaged, &is_complex, &size, &stride) == 0 &&
        size >= 0 && size <= MOST_GROUP && stride >= 0 && stride <= MOST_GROUP &&
        (size > 0) == (stride > 0);
    if (!is_read) {
        return rumor_fail(err, RUMOR_INVALID, "its list of the model is damaged at '%s'", name);
    }
    *item = (rumor_model_item){rumor_arena_strdup(arena, name),
                               rumor_arena_strdup(arena, source),
                               is_averaged != 0,
                               is_complex != 0,
                               (uint32_t)size,
                               (uint32_t)stride};
    return item->name && item->source ? RUMOR_OK : rumor_fail_memory(err, "a list of the model");
}

rumor_status rumor_model_list_read(const rumor_safetensors *header, const rumor_frozen_list *frozen,
                                   rumor_arena *arena, rumor_model_item **items, size_t *count,
                                   rumor_error *err)
{
    const char *text = rumor_safetensors_metadata(header, RUMOR_MODEL_KEY);
    json_auto_t *list = text ? json_loads(text, 0, NULL) : NULL;
    *count = 0;
    *items = RUMOR_NEW(arena, rumor_model_item,
                       text ? json_object_size(list) : header->count + frozen->count);
    if (!*items) {
        return rumor_fail_memory(err, "a list of the model");
    }
    if (!text) {
        return list_stored(header, frozen, arena, *items, count, err);
    }
    if (!json_is_object(list)) {
        return rumor_fail(err, RUMOR_INVALID, "its list of the model is damaged");
    }
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach(list, name, value)
    {
        RUMOR_TRY(read_item(name, value, arena, &(*items)[(*count)++], err));
    }
    return RUMOR_OK;
}
