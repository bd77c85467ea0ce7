/* A frozen tensor in memory, and what a rank's file says of it. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "common/dtype.h"
#include "common/macros.h"
#include "worker/state/frozen.h"

rumor_status rumor_frozen_tensor_read(const rumor_frozen_tensor *tensor, size_t offset,
                                      size_t bytes, void *to, rumor_error *err)
{
    const char *copied = tensor->header.tensors[0].data;
    if (copied) {
        memcpy(to, copied + offset, bytes);
        return RUMOR_OK;
    }
    rumor_stored_tensor stored = tensor->stored;
    rumor_source source = tensor->source;
    rumor_outline outline = {
        .tensors = &stored, .sources = &source, .count = 1, .device = tensor->device};
    rumor_status status = rumor_outline_read(&outline, 0, offset, bytes, to, tensor->stream, err);
    rumor_outline_free(&outline);
    return status;
}

static rumor_status hash_values(const rumor_frozen_tensor *tensor, XXH3_state_t *hash,
                                rumor_error *err)
{
    size_t size = tensor->header.tensors[0].size;
    if (tensor->device->is_host && !tensor->source.strides) {
        XXH3_128bits_update(hash, tensor->source.data, size);
        return RUMOR_OK;
    }
    char *chunk = malloc(RUMOR_MIN(size, RUMOR_CHUNK_BYTES));
    rumor_status status = chunk ? RUMOR_OK : rumor_fail_memory(err, "room to hash a tensor");
    for (size_t done = 0; status == RUMOR_OK && done < size; done += RUMOR_CHUNK_BYTES) {
        size_t some = RUMOR_MIN(size - done, RUMOR_CHUNK_BYTES);
        status = rumor_frozen_tensor_read(tensor, done, some, chunk, err);
        XXH3_128bits_update(hash, chunk, status == RUMOR_OK ? some : 0);
    }
    free(chunk);
    return status;
}

rumor_frozen_hash rumor_frozen_hash_of(const XXH3_state_t *state)
{
    XXH128_hash_t found = XXH3_128bits_digest(state);
    rumor_frozen_hash hash;
    (void)snprintf(hash.text, sizeof hash.text, "%016llx%016llx", (unsigned long long)found.high64,
                   (unsigned long long)found.low64);
    return hash;
}

rumor_status rumor_frozen_tensor_hash(rumor_frozen_tensor *tensor, rumor_error *err)
{
    rumor_stored_tensor nameless = tensor->stored;
    nameless.name = "frozen";
    RUMOR_TRY(rumor_safetensors_create_header(&nameless, 1, NULL, 0, &tensor->header, err));
    XXH3_state_t *hash = XXH3_createState();
    if (!hash) {
        return rumor_fail_memory(err, "a checksum");
    }
    XXH3_128bits_reset(hash);
    XXH3_128bits_update(hash, tensor->header.bytes, tensor->header.header_size);
    rumor_status status = hash_values(tensor, hash, err);
    tensor->hash = rumor_frozen_hash_of(hash);
    XXH3_freeState(hash);
    return status;
}

void rumor_frozen_tensor_free(rumor_frozen_tensor *tensor)
{
    rumor_safetensors_free(&tensor->header);
}

/* [hash, type, shape]. NULL when memory runs out. */
static json_t *describe(const rumor_frozen_tensor *tensor)
{
    json_t *shape = json_array();
    for (uint32_t i = 0; i < tensor->stored.dims; i++) {
        if (json_array_append_new(shape, json_integer((json_int_t)tensor->stored.shape[i])) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return json_pack("[sso]", tensor->hash.text, rumor_dtype_name(tensor->stored.dtype), shape);
}

const char *rumor_frozen_describe(const rumor_frozen_tensor *tensors, size_t count,
                                  rumor_arena *arena)
{
    json_auto_t *all = json_object();
    for (size_t i = 0; i < count; i++) {
        if (json_object_set_new_nocheck(all, tensors[i].stored.name, describe(&tensors[i])) != 0) {
            return NULL;
        }
    }
    char *text = json_dumps(all, JSON_COMPACT);
    const char *copy = text ? rumor_arena_strdup(arena, text) : NULL;
    free(text);
    return copy;
}

static bool read_type(const char *name, rumor_dtype *dtype)
{
    for (*dtype = 0; rumor_dtype_size(*dtype) > 0; ++*dtype) {
        if (strcmp(name, rumor_dtype_name(*dtype)) == 0) {
            return true;
        }
    }
    return false;
}

static rumor_status read_reference(json_t *entry, rumor_arena *arena,
                                   rumor_frozen_reference *reference, rumor_error *err)
{
    rumor_stored_tensor *stored = &reference->stored;
    const char *hash = NULL;
    const char *type = NULL;
    json_t *extents = NULL;
    bool is_valid = json_unpack(entry, "[sso!]", &hash, &type, &extents) == 0 &&
                    strspn(hash, "0123456789abcdef") == RUMOR_FROZEN_HASH_DIGITS &&
                    !hash[RUMOR_FROZEN_HASH_DIGITS] && read_type(type, &stored->dtype) &&
                    json_is_array(extents);
    stored->dims = is_valid ? (uint32_t)json_array_size(extents) : 0;
    uint64_t *shape = RUMOR_NEW(arena, uint64_t, stored->dims);
    if (!shape) {
        return rumor_fail_memory(err, "a shape");
    }
    stored->shape = shape;
    stored->size = rumor_dtype_size(stored->dtype);
    for (uint32_t i = 0; is_valid && i < stored->dims; i++) {
        json_int_t extent = json_integer_value(json_array_get(extents, i));
        shape[i] = (uint64_t)extent;
        is_valid = extent > 0 && !__builtin_mul_overflow(stored->size, shape[i], &stored->size);
    }
    if (!is_valid) {
        return rumor_fail(err, RUMOR_INVALID, "frozen tensor '%s' needs a hash, a type and a shape",
                          stored->name);
    }
    memcpy(reference->hash.text, hash, sizeof reference->hash.text);
    return RUMOR_OK;
}

rumor_status rumor_frozen_list_read(const rumor_safetensors *header, rumor_frozen_list *list,
                                    rumor_error *err)
{
    *list = (rumor_frozen_list){0};
    const char *text = rumor_safetensors_metadata(header, RUMOR_FROZEN_KEY);
    if (!text) {
        return RUMOR_OK;
    }
    json_error_t problem = {0};
    list->index = json_loads(text, 0, &problem);
    if (!list->index && (!*problem.text || json_error_code(&problem) == json_error_out_of_memory)) {
        return rumor_fail_memory(err, "a list of frozen tensors");
    }
    if (!json_is_object(list->index)) {
        return rumor_fail(err, RUMOR_INVALID, "its metadata '%s' is no JSON object",
                          RUMOR_FROZEN_KEY);
    }
    list->references =
        RUMOR_NEW(&list->arena, rumor_frozen_reference, json_object_size(list->index));
    if (!list->references) {
        return rumor_fail_memory(err, "a list of frozen tensors");
    }
    for (void *at = json_object_iter(list->index); at;
         at = json_object_iter_next(list->index, at)) {
        rumor_frozen_reference *reference = &list->references[list->count];
        reference->stored.name = json_object_iter_key(at);
        RUMOR_TRY(read_reference(json_object_iter_value(at), &list->arena, reference, err));
        if (json_object_iter_set_new(list->index, at, json_integer((json_int_t)list->count++))) {
            return rumor_fail_memory(err, "a list of frozen tensors");
        }
    }
    return RUMOR_OK;
}

void rumor_frozen_list_free(rumor_frozen_list *list)
{
    json_decref(list->index);
    rumor_arena_free(&list->arena);
    *list = (rumor_frozen_list){0};
}

const rumor_frozen_reference *rumor_frozen_list_find(const rumor_frozen_list *list,
                                                     const char *name)
{
    const json_t *number = json_object_get(list->index, name);
    return number ? &list->references[json_integer_value(number)] : NULL;
}
