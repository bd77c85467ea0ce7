/* Memory that is released all at once: messages, plans and whatever else is a tree. */
#ifndef RUMOR_COMMON_ARENA_H
#define RUMOR_COMMON_ARENA_H

#include <protobuf-c/protobuf-c.h>
#include <stddef.h>

/* Zero is an empty arena, and it may be moved by assignment. One thread at a time. */
typedef struct {
    struct rumor_arena_block *newest;
} rumor_arena;

/* Leaves the arena empty and usable. */
void rumor_arena_free(rumor_arena *arena);

/* These return zeroed memory, or NULL only when there is none left. */
void *rumor_arena_alloc(rumor_arena *arena, size_t count, size_t size);
#define RUMOR_NEW(arena, type, count) ((type *)rumor_arena_alloc((arena), (count), sizeof(type)))
char *rumor_arena_strdup(rumor_arena *arena, const char *text);
char *rumor_arena_printf(rumor_arena *arena, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* An initialised message, and an array of pointers to `count` of them for a repeated field. */
void *rumor_message_new(rumor_arena *arena, const ProtobufCMessageDescriptor *type);
void *rumor_message_array(rumor_arena *arena, const ProtobufCMessageDescriptor *type, size_t count);

/* NULL when the bytes are not such a message. Text is not checked; see proto/json.h. */
void *rumor_message_unpack(rumor_arena *arena, const ProtobufCMessageDescriptor *type,
                           const void *bytes, size_t size);
void *rumor_message_pack(rumor_arena *arena, const void *message, size_t *size);
void *rumor_message_copy(rumor_arena *arena, const void *message);

#endif
