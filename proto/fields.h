/* Reaching a message's fields through its descriptor. */
#ifndef RUMOR_PROTO_FIELDS_H
#define RUMOR_PROTO_FIELDS_H

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>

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

#endif
