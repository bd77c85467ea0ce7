/* Messages to JSON, and JSON to text. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/utf8.h"
#include "proto/base64.h"
#include "proto/fields.h"
#include "proto/json.h"

/* Text from the system, such as a path, need not be UTF-8. Jansson then gets its ASCII. */
static json_t *write_text(const char *text)
{
    json_t *json = json_string(text ? text : "");
    char *ascii = json || !text ? NULL : strdup(text);
    if (ascii) {
        rumor_utf8_keep_ascii(ascii);
        json = json_string(ascii);
        free(ascii);
    }
    return json;
}

static json_t *write_real(double value)
{
    if (isfinite(value)) {
        return json_real(value);
    }
    if (isnan(value)) {
        return json_string("NaN");
    }
    return json_string(value > 0 ? "Infinity" : "-Infinity");
}

static json_t *write_bytes(const ProtobufCBinaryData *bytes)
{
    char *text = rumor_base64_encode(bytes->data, bytes->len);
    json_t *json = json_string(text);
    free(text);
    return json;
}

static json_t *write_enum(const ProtobufCEnumDescriptor *type, int number)
{
    const ProtobufCEnumValue *value = protobuf_c_enum_descriptor_get_value(type, number);
    return value ? json_string(value->name) : json_integer(number);
}

static json_t *write_value(const ProtobufCFieldDescriptor *field, const void *slot)
{
    switch (field->type) {
    case PROTOBUF_C_TYPE_MESSAGE:
        return *(void *const *)slot ? rumor_json_write(*(void *const *)slot) : json_object();
    case PROTOBUF_C_TYPE_STRING:
        return write_text(*(const char *const *)slot);
    case PROTOBUF_C_TYPE_BYTES:
        return write_bytes(slot);
    case PROTOBUF_C_TYPE_ENUM:
        return write_enum(field->descriptor, *(const int *)slot);
    case PROTOBUF_C_TYPE_BOOL:
        return json_boolean(*(const protobuf_c_boolean *)slot);
    case PROTOBUF_C_TYPE_FLOAT:
        return write_real(*(const float *)slot);
    case PROTOBUF_C_TYPE_DOUBLE:
        return write_real(*(const double *)slot);
    case PROTOBUF_C_TYPE_UINT32:
    case PROTOBUF_C_TYPE_FIXED32:
        return json_integer(*(const uint32_t *)slot);
    case PROTOBUF_C_TYPE_UINT64:
    case PROTOBUF_C_TYPE_FIXED64:
        return json_sprintf("%" PRIu64, *(const uint64_t *)slot);
    case PROTOBUF_C_TYPE_INT64:
    case PROTOBUF_C_TYPE_SINT64:
    case PROTOBUF_C_TYPE_SFIXED64:
        return json_sprintf("%" PRId64, *(const int64_t *)slot);
    default:
        return json_integer(*(const int32_t *)slot);
    }
}

static int add_entry(json_t *map, const ProtobufCFieldDescriptor *value, const void *slot)
{
    const ProtobufCMessage *entry = *(const ProtobufCMessage *const *)slot;
    const char *const *key = rumor_field_value(entry, &entry->descriptor->fields[0], 0);
    return json_object_set_new(map, *key, write_value(value, rumor_field_value(entry, value, 0)));
}

static json_t *write_repeated(const void *message, const ProtobufCFieldDescriptor *field)
{
    const ProtobufCFieldDescriptor *map_value = rumor_field_map_value(field);
    json_t *json = map_value ? json_object() : json_array();
    for (size_t i = 0; i < rumor_field_count(message, field); i++) {
        const void *slot = rumor_field_value(message, field, i);
        int failed = map_value ? add_entry(json, map_value, slot)
                               : json_array_append_new(json, write_value(field, slot));
        if (failed) {
            json_decref(json);
            return NULL;
        }
    }
    return json;
}

json_t *rumor_json_write(const void *message)
{
    const ProtobufCMessageDescriptor *type = ((const ProtobufCMessage *)message)->descriptor;
    json_t *object = json_object();
    for (size_t i = 0; i < type->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &type->fields[i];
        bool repeated = field->label == PROTOBUF_C_LABEL_REPEATED;
        if (!repeated && rumor_field_count(message, field) == 0) {
            continue;
        }
        json_t *value = repeated ? write_repeated(message, field)
                                 : write_value(field, rumor_field_value(message, field, 0));
        char name[RUMOR_FIELD_NAME_SIZE];
        if (json_object_set_new_nocheck(object, rumor_field_json_name(field, name), value) != 0) {
            json_decref(object);
            return NULL;
        }
    }
    return object;
}

/* JSON may hold these as they are, but a terminal that is shown it would obey them. */
static bool has_c1_control(const char *text)
{
    while (*text && !rumor_utf8_starts_with_c1(text)) {
        text++;
    }
    return *text != '\0';
}

/* Jansson has one precision for a whole document, which prints 0.004 as 0.0040000000000000001. So
 * it is handed one scalar at a time. */
static bool dump_scalar(FILE *stream, const json_t *json)
{
    int digits = 15;
    for (; json_is_real(json) && digits < 17; digits++) {
        char text[32];
        snprintf(text, sizeof text, "%.*g", digits, json_real_value(json));
        if (strtod(text, NULL) == json_real_value(json)) {
            break;
        }
    }
    bool escapes = json_is_string(json) && has_c1_control(json_string_value(json));
    return json_dumpf(json, stream,
                      JSON_ENCODE_ANY | (escapes ? JSON_ENSURE_ASCII : 0) |
                          JSON_REAL_PRECISION((size_t)digits)) == 0;
}

/* A negative depth keeps everything on one line. */
static void start_line(FILE *stream, int depth)
{
    if (depth >= 0) {
        fprintf(stream, "\n%*s", 2 * depth, "");
    }
}

static bool dump_key(FILE *stream, const char *key, int depth)
{
    json_t *text = json_string_nocheck(key);
    bool done = dump_scalar(stream, text) && fputs(depth < 0 ? ":" : ": ", stream) >= 0;
    json_decref(text);
    return done;
}

static bool dump_value(FILE *stream, const json_t *json, int depth)
{
    bool is_object = json_is_object(json);
    if (!is_object && !json_is_array(json)) {
        return dump_scalar(stream, json);
    }
    size_t count = is_object ? json_object_size(json) : json_array_size(json);
    void *member = json_object_iter((json_t *)json);
    int inner = depth < 0 ? depth : depth + 1;
    bool done = true;
    fputc(is_object ? '{' : '[', stream);
    for (size_t i = 0; done && i < count; i++) {
        fputs(i > 0 ? "," : "", stream);
        start_line(stream, inner);
        if (is_object) {
            done = dump_key(stream, json_object_iter_key(member), depth) &&
                   dump_value(stream, json_object_iter_value(member), inner);
            member = json_object_iter_next((json_t *)json, member);
        } else {
            done = dump_value(stream, json_array_get(json, i), inner);
        }
    }
    start_line(stream, count > 0 ? depth : -1);
    fputc(is_object ? '}' : ']', stream);
    return done;
}

static bool dump_and_release(FILE *stream, json_t *json, int depth)
{
    bool done = json && dump_value(stream, json, depth);
    json_decref(json);
    return done;
}

static bool dump_message(FILE *stream, const void *message, int depth);

static bool dump_item(FILE *stream, const ProtobufCFieldDescriptor *field, const void *slot,
                      int depth)
{
    if (field->type == PROTOBUF_C_TYPE_MESSAGE && *(void *const *)slot) {
        return dump_message(stream, *(void *const *)slot, depth);
    }
    return dump_and_release(stream, write_value(field, slot), depth);
}

static bool dump_field(FILE *stream, const void *message, const ProtobufCFieldDescriptor *field,
                       int depth)
{
    if (field->label != PROTOBUF_C_LABEL_REPEATED) {
        return dump_item(stream, field, rumor_field_value(message, field, 0), depth);
    }
    if (rumor_field_map_value(field)) {
        return dump_and_release(stream, write_repeated(message, field), depth);
    }
    size_t count = rumor_field_count(message, field);
    int inner = depth < 0 ? depth : depth + 1;
    bool done = true;
    fputc('[', stream);
    for (size_t i = 0; done && i < count; i++) {
        fputs(i > 0 ? "," : "", stream);
        start_line(stream, inner);
        done = dump_item(stream, field, rumor_field_value(message, field, i), inner);
    }
    start_line(stream, count > 0 ? depth : -1);
    fputc(']', stream);
    return done;
}

/* What dump_value makes of rumor_json_write, without the tree, which is many times as large. */
static bool dump_message(FILE *stream, const void *message, int depth)
{
    const ProtobufCMessageDescriptor *type = ((const ProtobufCMessage *)message)->descriptor;
    int inner = depth < 0 ? depth : depth + 1;
    size_t count = 0;
    bool done = true;
    fputc('{', stream);
    for (size_t i = 0; done && i < type->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &type->fields[i];
        if (field->label == PROTOBUF_C_LABEL_REPEATED || rumor_field_count(message, field) > 0) {
            char name[RUMOR_FIELD_NAME_SIZE];
            fputs(count++ > 0 ? "," : "", stream);
            start_line(stream, inner);
            fprintf(stream, "\"%s\":%s", rumor_field_json_name(field, name), depth < 0 ? "" : " ");
            done = dump_field(stream, message, field, inner);
        }
    }
    start_line(stream, count > 0 ? depth : -1);
    fputc('}', stream);
    return done && !ferror(stream);
}

bool rumor_json_stream(const void *message, bool indented, FILE *stream)
{
    return dump_message(stream, message, indented ? 0 : -1);
}

/* Of the message, or else of the value. */
static char *to_text(const void *message, const json_t *json, bool indented)
{
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    if (!stream) {
        return NULL;
    }
    bool done = message ? rumor_json_stream(message, indented, stream)
                        : dump_value(stream, json, indented ? 0 : -1) && !ferror(stream);
    if (fclose(stream) != 0 || !done) {
        free(text);
        return NULL;
    }
    return text;
}

char *rumor_json_dump(const json_t *json, bool indented)
{
    return to_text(NULL, json, indented);
}

char *rumor_json_print(const void *message, bool indented)
{
    return to_text(message, NULL, indented);
}
