/* Any message to and from JSON, driven by its descriptor. */
#ifndef RUMOR_PROTO_JSON_H
#define RUMOR_PROTO_JSON_H

#include <jansson.h>
#include <stdbool.h>

#include "common/arena.h"
#include "common/error.h"

/* Field names may be lowerCamelCase or snake_case. RUMOR_INVALID starts with the field's path, as
 * in "sync.group.size: ...". `out` points to the caller's message pointer. */
rumor_status rumor_json_read(rumor_arena *arena, const ProtobufCMessageDescriptor *type,
                             const json_t *json, void *out, rumor_error *err);
rumor_status rumor_json_parse(rumor_arena *arena, const ProtobufCMessageDescriptor *type,
                              const char *text, size_t size, void *out, rumor_error *err);

/* lowerCamelCase, zero values and empty lists included. NULL when memory runs out. */
json_t *rumor_json_write(const void *message);
/* False when memory runs out or the stream fails. */
bool rumor_json_stream(const void *message, bool indented, FILE *stream);
/* The caller frees the text. */
char *rumor_json_print(const void *message, bool indented);
/* The same for any JSON value. Each number has the fewest digits that read back the same. */
char *rumor_json_dump(const json_t *json, bool indented);

/* Refuse what protobuf-c lets through in binary input: text that is not UTF-8 or holds a NUL. */
rumor_status rumor_proto_parse(rumor_arena *arena, const ProtobufCMessageDescriptor *type,
                               const void *bytes, size_t size, void *out, rumor_error *err);

#endif
