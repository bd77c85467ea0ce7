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
    size_t capacity;
    size_t used;
    alignas(max_align_t) unsigned char bytes[];
};

void rumor_arena_free(rumor_arena *arena)
{
    while (arena->newest) {
        struct rumor_arena_block *block = arena->newest;
        arena->newest = block->older;
        free(block);
    }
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
        size_t capacity = RUMOR_MAX(grown, bytes);
        block = calloc(1, sizeof *block + capacity);
        if (!block) {
            return NULL;
        }
        block->older = arena->newest;
        block->capacity = capacity;
        arena->newest = block;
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
