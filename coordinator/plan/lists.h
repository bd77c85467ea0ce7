/* The planner's two containers, both in an arena: arrays that grow, and lists of numbers by key. */
#ifndef RUMOR_COORDINATOR_PLAN_LISTS_H
#define RUMOR_COORDINATOR_PLAN_LISTS_H

#include <stdbool.h>
#include <stdint.h>

#include "common/arena.h"

#define RUMOR_NONE UINT32_MAX

/* Add an element to an array that only these calls have filled. `array` is the address of its
 * pointer. They return the element, or NULL when memory runs out. */
void *rumor_append(rumor_arena *arena, void *array, size_t *count, size_t size);
void *rumor_append_message(rumor_arena *arena, void *array, size_t *count,
                           const ProtobufCMessageDescriptor *type);

/* Add a new message, such as a `task`, to a repeated field. */
#define RUMOR_ADD(arena, owner, field, type)                                                       \
    rumor_append_message(arena, &(owner)->field, &(owner)->n_##field,                              \
                         &rumor__v1__##type##__descriptor)

typedef struct {
    uint32_t key;
    uint32_t item;
} rumor_pair;

/* The list of key k is items[begin[k]] up to items[begin[k + 1]]. */
typedef struct {
    uint32_t *begin;
    uint32_t *items;
} rumor_lists;

static inline uint32_t rumor_list_length(const rumor_lists *lists, uint32_t key)
{
    return lists->begin[key + 1] - lists->begin[key];
}

static inline const uint32_t *rumor_list(const rumor_lists *lists, uint32_t key)
{
    return lists->items + lists->begin[key];
}

/* Each list keeps the order of its pairs. False when memory runs out. */
bool rumor_lists_group(rumor_arena *arena, const rumor_pair *pairs, size_t count, uint32_t keys,
                       rumor_lists *out);

/* Swap keys and items, which are both below `keys`. The lists come out in ascending order. */
bool rumor_lists_transpose(rumor_arena *arena, const rumor_lists *lists, uint32_t keys,
                           rumor_lists *out);

#endif
