/* What the two readers of JSON share. Everyone else uses json.h. */
#ifndef RUMOR_PROTO_JSON_READER_H
#define RUMOR_PROTO_JSON_READER_H

#include "proto/fields.h"
#include "proto/json.h"

typedef struct {
    rumor_arena *arena;
    rumor_error *err;
} rumor_json_reader;

/* One value into its slot, and all of `path->field` into its message. */
rumor_status rumor_json_read_value(const rumor_json_reader *r, const rumor_field_path *path,
                                   const ProtobufCFieldDescriptor *field, const json_t *json,
                                   void *slot);
rumor_status rumor_json_read_field(const rumor_json_reader *r, const rumor_field_path *path,
                                   const json_t *json, char *message);

rumor_status rumor_json_refuse_field(const rumor_json_reader *r, const rumor_field_path *parent,
                                     const ProtobufCMessageDescriptor *type, const char *key);
rumor_status rumor_json_refuse_syntax(const char *text, size_t size, json_error_t *problem,
                                      rumor_error *err);

/* As rumor_json_parse, with little memory beyond the message's own. */
rumor_status rumor_json_parse_pieces(rumor_arena *arena, const ProtobufCMessageDescriptor *type,
                                     const char *text, size_t size, void *out, rumor_error *err);

#endif
