/* Memory that is released all at once: messages, plans and whatever else is a tree. */
#ifndef RUMOR_COMMON_ARENA_H
#define RUMOR_COMMON_ARENA_H

#include <protobuf-c/protobuf-c.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

/* A bound on what several arenas hold together, on any threads. It must outlive their memory. */
typedef struct {
    size_t limit_bytes;
    _Atomic size_t used_bytes;
} rumor_budget;

/* Zero is an empty arena without bounds, and it may be moved by assignment. One thread at a time.
 * Its owner may change the bounds at any time; they apply to what is allocated from then on. */
typedef struct {
    struct rumor_arena_block *newest;
    size_t held_bytes;
    size_t limit_bytes;   /* on `held_bytes`; 0 for none */
    rumor_budget *budget; /* or NULL */
    size_t free_bytes;    /* what it may still take without asking the budget */
    bool overdraws;       /* the budget counts its memory, but never refuses it */
    /* Why an allocation failed, if it was for a bound. */
    enum { RUMOR_ARENA_FITS, RUMOR_ARENA_OVER_LIMIT, RUMOR_ARENA_OVER_BUDGET } refusal;
} rumor_arena;

/* Leaves the arena empty and usable, with its bounds. */
void rumor_arena_free(rumor_arena *arena);

/* These return zeroed memory, or NULL only when there is none left within the bounds. */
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
