#include "coordinator/plan/lists.h"

#include <string.h>

void *rumor_append(rumor_arena *arena, void *array, size_t *count, size_t size)
{
    char *elements;
    memcpy(&elements, array, sizeof elements);
    /* The capacity is the count, rounded up to a power of two. */
    if ((*count & (*count - 1)) == 0) {
        char *grown = rumor_arena_alloc(arena, *count ? 2 * *count : 1, size);
        if (!grown) {
            return NULL;
        }
        if (*count) {
            memcpy(grown, elements, *count * size);
        }
        elements = grown;
        memcpy(array, &elements, sizeof elements);
    }
    return elements + (*count)++ * size;
}

void *rumor_append_message(rumor_arena *arena, void *array, size_t *count,
                           const ProtobufCMessageDescriptor *type)
{
    void *message = rumor_message_new(arena, type);
    void *place = message ? rumor_append(arena, array, count, sizeof message) : NULL;
    if (!place) {
        return NULL;
    }
    memcpy(place, &message, sizeof message);
    return message;
}

bool rumor_lists_group(rumor_arena *arena, const rumor_pair *pairs, size_t count, uint32_t keys,
                       rumor_lists *out)
{
    out->begin = RUMOR_NEW(arena, uint32_t, (size_t)keys + 1);
    out->items = RUMOR_NEW(arena, uint32_t, count);
    if (!out->begin || !out->items) {
        return false;
    }
    for (size_t i = 0; i < count; i++) {
        out->begin[pairs[i].key]++;
    }
    for (uint32_t key = 0; key < keys; key++) {
        out->begin[key + 1] += out->begin[key];
    }
    for (size_t i = count; i-- > 0;) {
        out->items[--out->begin[pairs[i].key]] = pairs[i].item;
    }
    return true;
}

bool rumor_lists_transpose(rumor_arena *arena, const rumor_lists *lists, uint32_t keys,
                           rumor_lists *out)
{
    rumor_pair *pairs = RUMOR_NEW(arena, rumor_pair, lists->begin[keys]);
    if (!pairs) {
        return false;
    }
    for (uint32_t key = 0; key < keys; key++) {
        for (uint32_t i = lists->begin[key]; i < lists->begin[key + 1]; i++) {
            pairs[i] = (rumor_pair){lists->items[i], key};
        }
    }
    return rumor_lists_group(arena, pairs, lists->begin[keys], keys, out);
}
