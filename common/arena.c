#include "common/arena.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"

#ifdef __SANITIZE_ADDRESS__
/* A block for each allocation, so that an overrun is seen. */
enum { FIRST_BLOCK_BYTES = 0, LARGEST_BLOCK_BYTES = 1 };
#else
enum { FIRST_BLOCK_BYTES = 1024, LARGEST_BLOCK_BYTES = 1 << 20 };
#endif

struct rumor_arena_block {
    struct rumor_arena_block *older;
    rumor_budget *budget; /* that was charged for it, or NULL */
    size_t capacity;
    size_t used;
    alignas(max_align_t) unsigned char bytes[];
};

static void refund(rumor_budget *budget, size_t bytes)
{
    if (budget) {
        atomic_fetch_sub(&budget->used_bytes, bytes);
    }
}

void rumor_arena_free(rumor_arena *arena)
{
    while (arena->newest) {
        struct rumor_arena_block *block = arena->newest;
        arena->newest = block->older;
        refund(block->budget, block->capacity);
        free(block);
    }
    arena->held_bytes = 0;
}

/* *charged is the budget that has paid, if one had to. */
static bool may_take(rumor_arena *arena, size_t bytes, rumor_budget **charged)
{
    *charged = bytes > arena->free_bytes ? arena->budget : NULL;
    if (arena->limit_bytes && arena->held_bytes + bytes > arena->limit_bytes) {
        arena->refusal = RUMOR_ARENA_OVER_LIMIT;
        return false;
    }
    if (!*charged) {
        arena->free_bytes -= RUMOR_MIN(bytes, arena->free_bytes);
    } else if (atomic_fetch_add(&(*charged)->used_bytes, bytes) + bytes > (*charged)->limit_bytes &&
               !arena->overdraws) {
        refund(*charged, bytes);
        arena->refusal = RUMOR_ARENA_OVER_BUDGET;
        return false;
    }
    return true;
}

static struct rumor_arena_block *add_block(rumor_arena *arena, size_t capacity)
{
    rumor_budget *charged;
    if (!may_take(arena, capacity, &charged)) {
        return NULL;
    }
    struct rumor_arena_block *block = calloc(1, sizeof *block + capacity);
    if (!block) {
        refund(charged, capacity);
        return NULL;
    }
    block->older = arena->newest;
    block->budget = charged;
    block->capacity = capacity;
    arena->newest = block;
    arena->held_bytes += capacity;
    return block;
}

void *rumor_arena_alloc(rumor_arena *arena, size_t count, size_t size)
{
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 4) {
        return NULL;
    }
    bytes = (bytes + alignof(max_align_t) - 1) / alignof(max_align_t) * alignof(max_align_t);
    struct rumor_arena_block *block = arena->newest;
    if (!block || block->capacity - block->used < bytes) {
        size_t grown =
            block ? RUMOR_MIN(2 * block->capacity, (size_t)LARGEST_BLOCK_BYTES) : FIRST_BLOCK_BYTES;
        /* What is free comes first, so that a spent budget does not refuse a small need. */
        if (arena->free_bytes > 0 && arena->free_bytes >= bytes) {
            grown = RUMOR_MIN(grown, arena->free_bytes);
        }
        block = add_block(arena, RUMOR_MAX(grown, bytes));
        if (!block) {
            return NULL;
        }
    }
    block->used += bytes;
    return block->bytes + block->used - bytes;
}

char *rumor_arena_strdup(rumor_arena *arena, const char *text)
{
    size_t size = strlen(text) + 1;
    char *copy = rumor_arena_alloc(arena, size, 1);
    return copy ? memcpy(copy, text, size) : NULL;
}

char *rumor_arena_printf(rumor_arena *arena, const char *format, ...)
{
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0) {
        return NULL;
    }
    char *copy = rumor_arena_strdup(arena, text);
    free(text);
    return copy;
}

void *rumor_message_new(rumor_arena *arena, const ProtobufCMessageDescriptor *type)
{
    void *message = rumor_arena_alloc(arena, 1, type->sizeof_message);
    if (message) {
        protobuf_c_message_init(type, message);
    }
    return message;
}

void *rumor_message_array(rumor_arena *arena, const ProtobufCMessageDescriptor *type, size_t count)
{
    void **messages = RUMOR_NEW(arena, void *, count);
    for (size_t i = 0; messages && i < count; i++) {
        messages[i] = rumor_message_new(arena, type);
        if (!messages[i]) {
            return NULL;
        }
    }
    return messages;
}

static void *allocate(void *arena, size_t size)
{
    return rumor_arena_alloc(arena, size, 1);
}

static void keep(void *arena, void *memory)
{
    (void)arena;
    (void)memory;
}

void *rumor_message_unpack(rumor_arena *arena, const ProtobufCMessageDescriptor *type,
                           const void *bytes, size_t size)
{
    ProtobufCAllocator allocator = {.alloc = allocate, .free = keep, .allocator_data = arena};
    return protobuf_c_message_unpack(type, &allocator, size, bytes);
}

void *rumor_message_pack(rumor_arena *arena, const void *message, size_t *size)
{
    *size = protobuf_c_message_get_packed_size(message);
    uint8_t *bytes = rumor_arena_alloc(arena, *size, 1);
    if (bytes) {
        protobuf_c_message_pack(message, bytes);
    }
    return bytes;
}

void *rumor_message_copy(rumor_arena *arena, const void *message)
{
    rumor_arena scratch = {0};
    size_t size;
    const void *bytes = rumor_message_pack(&scratch, message, &size);
    const ProtobufCMessage *header = message;
    void *copy = bytes ? rumor_message_unpack(arena, header->descriptor, bytes, size) : NULL;
    rumor_arena_free(&scratch);
    return copy;
}
