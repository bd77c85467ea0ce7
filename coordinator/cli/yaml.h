/* YAML as the JSON that a message expects. */
#ifndef RUMOR_COORDINATOR_CLI_YAML_H
#define RUMOR_COORDINATOR_CLI_YAML_H

#include <jansson.h>
#include <protobuf-c/protobuf-c.h>

#include "common/error.h"

/* The field decides what a scalar is, so `lr: 2e-3` is a number and `name: 123` is text. What does
 * not fit its field is left for rumor_json_read to refuse. The caller owns *out. */
rumor_status rumor_yaml_to_json(const ProtobufCMessageDescriptor *type, const char *text,
                                size_t size, json_t **out, rumor_error *err);

/* The line, from 1, of the byte at `offset`. */
size_t rumor_line_at(const char *text, size_t offset);

#endif
