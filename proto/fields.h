/* Reaching a message's fields through its descriptor. */
#ifndef RUMOR_PROTO_FIELDS_H
#define RUMOR_PROTO_FIELDS_H

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>

#include "common/error.h"

enum { RUMOR_FIELD_NAME_SIZE = 64 };

/* The name in lowerCamelCase. Returns `buffer`. */
const char *rumor_field_json_name(const ProtobufCFieldDescriptor *field,
                                  char buffer[static RUMOR_FIELD_NAME_SIZE]);
/* By either spelling; NULL when there is none. */
const ProtobufCFieldDescriptor *rumor_field_find(const ProtobufCMessageDescriptor *type,
                                                 const char *name);

/* For a map, the description of its values; otherwise NULL. Keys are always strings. */
const ProtobufCFieldDescriptor *rumor_field_map_value(const ProtobufCFieldDescriptor *field);

/* The bytes that one value takes in a message or a list. */
size_t rumor_field_value_size(const ProtobufCFieldDescriptor *field);
/* A list's length; otherwise 0 for an absent message or member of a oneof, and 1 for the rest. */
size_t rumor_field_count(const void *message, const ProtobufCFieldDescriptor *field);
/* Where value `index` of that count lies. */
const void *rumor_field_value(const void *message, const ProtobufCFieldDescriptor *field,
                              size_t index);

/* Where a reader is, kept on its stack: a field, else a key, else an index. NULL is the root. */
typedef struct rumor_field_path {
    const struct rumor_field_path *parent;
    const ProtobufCFieldDescriptor *field;
    const char *key;
    size_t index;
} rumor_field_path;

/* Put the path, as in "model.ops[2].kind: ", before the message that `err` holds. */
void rumor_field_path_prefix(const rumor_field_path *path, rumor_error *err);

#define rumor_refuse_at(path, err, ...)                                                            \
    (rumor_error_set((err), RUMOR_INVALID, __VA_ARGS__), rumor_field_path_prefix((path), (err)),   \
     RUMOR_INVALID)

#endif
