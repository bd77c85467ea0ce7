/* Request and response bodies. Nothing here touches shared state, so any thread may do it. */
#ifndef RUMOR_COORDINATOR_HTTP_BODY_H
#define RUMOR_COORDINATOR_HTTP_BODY_H

#include <stdbool.h>

#include "common/arena.h"
#include "common/error.h"

enum {
    RUMOR_MAX_BODY_BYTES = 16 << 20,
    /* As messages. The largest jobs take about 45 MiB, and a body of empty values far more. */
    RUMOR_MAX_REQUEST_BYTES = 56 << 20,
    RUMOR_MAX_REPLY_BYTES = 128 << 20,
};

typedef enum {
    RUMOR_FORMAT_JSON,
    RUMOR_FORMAT_PROTO,
    RUMOR_FORMAT_TEXT, /* these two only of a plan */
    RUMOR_FORMAT_DOT,
    RUMOR_FORMAT_CSV,      /* only of metrics */
    RUMOR_FORMAT_MANIFEST, /* the document that a Manifest holds */
} rumor_format;

/* Zero is empty. The owner frees `bytes`. */
typedef struct {
    char *bytes;
    size_t size;
    size_t capacity;
} rumor_body;

/* Refuses a body of this size if it is past the limit. */
rumor_status rumor_body_check_size(size_t size, rumor_error *err);
rumor_status rumor_body_append(rumor_body *body, const void *bytes, size_t size, rumor_error *err);

/* Replace a gzipped body by its content, if that is no larger than this. */
bool rumor_body_inflate_small(rumor_body *body, size_t limit);

/* `out` points to the caller's message pointer. */
rumor_status rumor_body_read(rumor_arena *arena, const rumor_body *body, bool gzipped,
                             rumor_format format, const ProtobufCMessageDescriptor *type, void *out,
                             rumor_error *err);

rumor_status rumor_body_write(const void *message, rumor_format format, rumor_body *out,
                              rumor_error *err);
/* {"code", "message"}. Empty when memory runs out. */
rumor_body rumor_body_of_error(const rumor_error *err);

const char *rumor_format_media_type(rumor_format format);

#endif
