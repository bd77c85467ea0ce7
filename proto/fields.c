#include "proto/fields.h"

#include <string.h>

const char *rumor_field_json_name(const ProtobufCFieldDescriptor *field,
                                  char buffer[static RUMOR_FIELD_NAME_SIZE])
{
    size_t length = 0;
    bool word_starts = false;
    for (const char *c = field->name; *c && length + 1 < RUMOR_FIELD_NAME_SIZE; c++) {
        if (*c != '_') {
            bool raise = word_starts && *c >= 'a' && *c <= 'z';
            buffer[length++] = (char)(raise ? *c - 'a' + 'A' : *c);
        }
        word_starts = *c == '_';
    }
    buffer[length] = '\0';
    return buffer;
}

const ProtobufCFieldDescriptor *rumor_field_find(const ProtobufCMessageDescriptor *type,
                                                 const char *name)
{
    for (size_t i = 0; i < type->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &type->fields[i];
        char camel[RUMOR_FIELD_NAME_SIZE];
        if (strcmp(name, field->name) == 0 ||
            strcmp(name, rumor_field_json_name(field, camel)) == 0) {
            return field;
        }
    }
    return NULL;
}

/* protobuf-c marks a map only by the list of `NameEntry {key, value}` that stands for it. */
const ProtobufCFieldDescriptor *rumor_field_map_value(const ProtobufCFieldDescriptor *field)
{
    static const char suffix[] = "Entry";
    if (field->type != PROTOBUF_C_TYPE_MESSAGE || field->label != PROTOBUF_C_LABEL_REPEATED) {
        return NULL;
    }
    const ProtobufCMessageDescriptor *entry = field->descriptor;
    size_t length = strlen(entry->name);
    bool is_map = entry->n_fields == 2 && strcmp(entry->fields[0].name, "key") == 0 &&
                  entry->fields[0].type == PROTOBUF_C_TYPE_STRING && length > strlen(suffix) &&
                  strcmp(entry->name + length - strlen(suffix), suffix) == 0;
    return is_map ? &entry->fields[1] : NULL;
}

size_t rumor_field_value_size(const ProtobufCFieldDescriptor *field)
{
    switch (field->type) {
    case PROTOBUF_C_TYPE_INT64:
    case PROTOBUF_C_TYPE_SINT64:
    case PROTOBUF_C_TYPE_SFIXED64:
    case PROTOBUF_C_TYPE_UINT64:
    case PROTOBUF_C_TYPE_FIXED64:
    case PROTOBUF_C_TYPE_DOUBLE:
        return sizeof(uint64_t);
    case PROTOBUF_C_TYPE_STRING:
    case PROTOBUF_C_TYPE_MESSAGE:
        return sizeof(void *);
    case PROTOBUF_C_TYPE_BYTES:
        return sizeof(ProtobufCBinaryData);
    default:
        return sizeof(uint32_t);
    }
}

size_t rumor_field_count(const void *message, const ProtobufCFieldDescriptor *field)
{
    const void *quantifier = (const char *)message + field->quantifier_offset;
    if (field->label == PROTOBUF_C_LABEL_REPEATED) {
        return *(const size_t *)quantifier;
    }
    if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF && *(const uint32_t *)quantifier != field->id) {
        return 0;
    }
    return field->type != PROTOBUF_C_TYPE_MESSAGE ||
           *(void *const *)rumor_field_value(message, field, 0) != NULL;
}

const void *rumor_field_value(const void *message, const ProtobufCFieldDescriptor *field,
                              size_t index)
{
    const void *member = (const char *)message + field->offset;
    if (field->label != PROTOBUF_C_LABEL_REPEATED) {
        return member;
    }
    return *(const char *const *)member + index * rumor_field_value_size(field);
}

void rumor_field_path_prefix(const rumor_field_path *path, rumor_error *err)
{
    const char *joint = ": ";
    for (const rumor_field_path *step = path; step && err; step = step->parent) {
        char camel[RUMOR_FIELD_NAME_SIZE];
        const char *name = step->field ? rumor_field_json_name(step->field, camel) : step->key;
        if (name) {
            bool fits = strnlen(name, RUMOR_FIELD_NAME_SIZE) < RUMOR_FIELD_NAME_SIZE;
            rumor_error_set(err, err->code, "%s%s%s", fits ? name : "...", joint, err->message);
        } else {
            rumor_error_set(err, err->code, "[%zu]%s%s", step->index, joint, err->message);
        }
        joint = name ? "." : "";
    }
}
