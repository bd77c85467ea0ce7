/* JSON to messages. It recurses only as deep as the messages, none of which holds itself. */
#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "common/suggest.h"
#include "common/utf8.h"
#include "proto/base64.h"
#include "proto/fields.h"
#include "proto/json_reader.h"

/* A tree of Jansson's takes up to 80 times its text, so larger texts are read in pieces. */
enum { LARGEST_TREE_BYTES = 64 << 10 };

typedef rumor_json_reader reader;

static rumor_status read_message(const reader *r, const rumor_field_path *path,
                                 const ProtobufCMessageDescriptor *type, const json_t *json,
                                 void **out);

static rumor_status refuse_value(const reader *r, const rumor_field_path *path, const char *wanted,
                                 const json_t *json)
{
    if (json_is_object(json) || json_is_array(json)) {
        return rumor_refuse_at(path, r->err, "expected %s, not %s", wanted,
                               json_is_array(json) ? "a list" : "an object");
    }
    char *shown = rumor_json_dump(json, false);
    if (!shown) {
        return rumor_fail_memory(r->err, "an error message");
    }
    rumor_status status = rumor_refuse_at(path, r->err, "expected %s, not %s", wanted, shown);
    free(shown);
    return status;
}

/* Protobuf's JSON lets a number stand in quotes, and has words for those that JSON lacks. */
static bool as_number(const json_t *json, double *value)
{
    static const struct {
        const char *word;
        double value;
    } words[] = {{"NaN", NAN}, {"Infinity", INFINITY}, {"-Infinity", -INFINITY}};
    if (!json_is_string(json)) {
        *value = json_number_value(json);
        return json_is_number(json);
    }
    for (size_t i = 0; i < RUMOR_COUNT(words); i++) {
        if (strcmp(json_string_value(json), words[i].word) == 0) {
            *value = words[i].value;
            return true;
        }
    }
    const char *text = json_string_value(json);
    json_t *inner = strpbrk(text, "[{") ? NULL : json_loads(text, JSON_DECODE_ANY, NULL);
    bool is_number = json_is_number(inner);
    *value = json_number_value(inner);
    json_decref(inner);
    return is_number;
}

/* As a sign and a magnitude, which covers the signed and the unsigned types. */
static bool as_integer(const json_t *json, bool *negative, uint64_t *magnitude)
{
    if (json_is_integer(json)) {
        uint64_t bits = (uint64_t)json_integer_value(json);
        *negative = json_integer_value(json) < 0;
        *magnitude = *negative ? ~bits + 1 : bits;
        return true;
    }
    if (json_is_string(json)) {
        const char *digits = json_string_value(json);
        *negative = *digits == '-';
        digits += *negative;
        if (*digits && digits[strspn(digits, "0123456789")] == '\0') {
            errno = 0;
            *magnitude = strtoull(digits, NULL, 10);
            return errno == 0;
        }
    }
    double value;
    if (!as_number(json, &value) || value != floor(value) || fabs(value) > 0x1p53) {
        return false;
    }
    *negative = value < 0;
    *magnitude = (uint64_t)fabs(value);
    return true;
}

static rumor_status read_integer(const reader *r, const rumor_field_path *path,
                                 const ProtobufCFieldDescriptor *field, const json_t *json,
                                 void *slot)
{
    ProtobufCType type = field->type;
    bool is_unsigned = type == PROTOBUF_C_TYPE_UINT32 || type == PROTOBUF_C_TYPE_FIXED32 ||
                       type == PROTOBUF_C_TYPE_UINT64 || type == PROTOBUF_C_TYPE_FIXED64;
    bool is_wide = rumor_field_value_size(field) == sizeof(uint64_t);
    uint64_t highest = (is_wide ? UINT64_MAX : UINT32_MAX) / (is_unsigned ? 1 : 2);
    uint64_t deepest = is_unsigned ? 0 : highest + 1;
    bool negative = false;
    uint64_t magnitude = 0;
    if (!as_integer(json, &negative, &magnitude) || magnitude > (negative ? deepest : highest)) {
        char wanted[96];
        snprintf(wanted, sizeof wanted, "a whole number from %s%" PRIu64 " to %" PRIu64,
                 is_unsigned ? "" : "-", deepest, highest);
        return refuse_value(r, path, wanted, json);
    }
    uint64_t bits = negative ? ~magnitude + 1 : magnitude;
    if (is_wide) {
        *(uint64_t *)slot = bits;
    } else {
        *(uint32_t *)slot = (uint32_t)bits;
    }
    return RUMOR_OK;
}

static rumor_status read_real(const reader *r, const rumor_field_path *path,
                              const ProtobufCFieldDescriptor *field, const json_t *json, void *slot)
{
    double value;
    if (!as_number(json, &value)) {
        return refuse_value(r, path, "a number", json);
    }
    if (field->type == PROTOBUF_C_TYPE_DOUBLE) {
        *(double *)slot = value;
    } else if (isfinite(value) && fabs(value) > FLT_MAX) {
        return refuse_value(r, path, "a number that fits 32 bits", json);
    } else {
        *(float *)slot = (float)value;
    }
    return RUMOR_OK;
}

static rumor_status read_enum(const reader *r, const rumor_field_path *path,
                              const ProtobufCFieldDescriptor *field, const json_t *json, void *slot)
{
    if (!json_is_string(json)) {
        return read_integer(r, path, field, json, slot);
    }
    const ProtobufCEnumDescriptor *type = field->descriptor;
    size_t index;
    if (rumor_choose("", "value", json_string_value(json), type->values, type->n_values,
                     sizeof *type->values, &index, r->err) != RUMOR_OK) {
        rumor_field_path_prefix(path, r->err);
        return RUMOR_INVALID;
    }
    *(int *)slot = type->values[index].value;
    return RUMOR_OK;
}

static rumor_status read_text(const reader *r, const rumor_field_path *path, const json_t *json,
                              char **slot)
{
    if (!json_is_string(json)) {
        return refuse_value(r, path, "text", json);
    }
    if (strlen(json_string_value(json)) != json_string_length(json)) {
        return rumor_refuse_at(path, r->err, "the text holds a NUL character");
    }
    *slot = rumor_arena_strdup(r->arena, json_string_value(json));
    return *slot ? RUMOR_OK : rumor_fail_memory(r->err, "a message");
}

static rumor_status read_bytes(const reader *r, const rumor_field_path *path, const json_t *json,
                               ProtobufCBinaryData *slot)
{
    char *text = NULL;
    RUMOR_TRY(read_text(r, path, json, &text));
    /* In place: the bytes are shorter than their text. */
    slot->data = (uint8_t *)text;
    if (!rumor_base64_decode(text, slot->data, &slot->len)) {
        return refuse_value(r, path, "base64", json);
    }
    return RUMOR_OK;
}

rumor_status rumor_json_read_value(const reader *r, const rumor_field_path *path,
                                   const ProtobufCFieldDescriptor *field, const json_t *json,
                                   void *slot)
{
    switch (field->type) {
    case PROTOBUF_C_TYPE_MESSAGE:
        return read_message(r, path, field->descriptor, json, slot);
    case PROTOBUF_C_TYPE_STRING:
        return read_text(r, path, json, slot);
    case PROTOBUF_C_TYPE_BYTES:
        return read_bytes(r, path, json, slot);
    case PROTOBUF_C_TYPE_ENUM:
        return read_enum(r, path, field, json, slot);
    case PROTOBUF_C_TYPE_FLOAT:
    case PROTOBUF_C_TYPE_DOUBLE:
        return read_real(r, path, field, json, slot);
    case PROTOBUF_C_TYPE_BOOL:
        *(protobuf_c_boolean *)slot = json_is_true(json);
        return json_is_boolean(json) ? RUMOR_OK : refuse_value(r, path, "true or false", json);
    default:
        return read_integer(r, path, field, json, slot);
    }
}

static rumor_status read_list(const reader *r, const rumor_field_path *path, const json_t *json,
                              void **items, size_t *count)
{
    if (!json_is_array(json)) {
        return refuse_value(r, path, "a list", json);
    }
    size_t size = rumor_field_value_size(path->field);
    *count = json_array_size(json);
    *items = rumor_arena_alloc(r->arena, *count, size);
    if (!*items) {
        return rumor_fail_memory(r->err, "a message");
    }
    for (size_t i = 0; i < *count; i++) {
        rumor_field_path item = {.parent = path, .index = i};
        RUMOR_TRY(rumor_json_read_value(r, &item, path->field, json_array_get(json, i),
                                        (char *)*items + i * size));
    }
    return RUMOR_OK;
}

static rumor_status read_map(const reader *r, const rumor_field_path *path, const json_t *json,
                             void **items, size_t *count)
{
    if (!json_is_object(json)) {
        return refuse_value(r, path, "an object", json);
    }
    const ProtobufCMessageDescriptor *type = path->field->descriptor;
    void **entries = rumor_message_array(r->arena, type, json_object_size(json));
    if (!entries) {
        return rumor_fail_memory(r->err, "a message");
    }
    *items = (void *)entries;
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)json, key, value)
    {
        char *entry = entries[(*count)++];
        char **key_slot = (char **)(void *)(entry + type->fields[0].offset);
        *key_slot = rumor_arena_strdup(r->arena, key);
        if (!*key_slot) {
            return rumor_fail_memory(r->err, "a message");
        }
        rumor_field_path item = {.parent = path, .key = key};
        RUMOR_TRY(rumor_json_read_value(r, &item, &type->fields[1], value,
                                        entry + type->fields[1].offset));
    }
    return RUMOR_OK;
}

rumor_status rumor_json_read_field(const reader *r, const rumor_field_path *path,
                                   const json_t *json, char *message)
{
    const ProtobufCFieldDescriptor *field = path->field;
    void *slot = message + field->offset;
    void *quantifier = message + field->quantifier_offset;
    if (field->label == PROTOBUF_C_LABEL_REPEATED) {
        return rumor_field_map_value(field) ? read_map(r, path, json, slot, quantifier)
                                            : read_list(r, path, json, slot, quantifier);
    }
    if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF) {
        uint32_t *chosen = quantifier;
        if (*chosen != 0) {
            return rumor_refuse_at(path, r->err, "cannot be given beside its alternative");
        }
        *chosen = field->id;
    }
    return rumor_json_read_value(r, path, field, json, slot);
}

rumor_status rumor_json_refuse_field(const reader *r, const rumor_field_path *parent,
                                     const ProtobufCMessageDescriptor *type, const char *key)
{
    const char **names = RUMOR_NEW(r->arena, const char *, type->n_fields);
    char *letters = rumor_arena_alloc(r->arena, type->n_fields, RUMOR_FIELD_NAME_SIZE);
    if (!names || !letters) {
        return rumor_fail_memory(r->err, "an error message");
    }
    for (size_t i = 0; i < type->n_fields; i++) {
        names[i] = rumor_field_json_name(&type->fields[i], letters + i * RUMOR_FIELD_NAME_SIZE);
    }
    size_t index;
    rumor_choose("", "field", key, (void *)names, type->n_fields, sizeof *names, &index, r->err);
    rumor_field_path_prefix(&(rumor_field_path){.parent = parent, .key = key}, r->err);
    return RUMOR_INVALID;
}

static rumor_status read_message(const reader *r, const rumor_field_path *path,
                                 const ProtobufCMessageDescriptor *type, const json_t *json,
                                 void **out)
{
    if (!json_is_object(json)) {
        return refuse_value(r, path, "an object with named fields", json);
    }
    *out = rumor_message_new(r->arena, type);
    if (!*out) {
        return rumor_fail_memory(r->err, "a message");
    }
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)json, key, value)
    {
        rumor_field_path here = {.parent = path, .field = rumor_field_find(type, key)};
        if (!here.field) {
            return rumor_json_refuse_field(r, path, type, key);
        }
        if (strcmp(key, here.field->name) != 0 && json_object_get(json, here.field->name)) {
            return rumor_refuse_at(&here, r->err, "given twice, also as %s", here.field->name);
        }
        if (!json_is_null(value)) {
            RUMOR_TRY(rumor_json_read_field(r, &here, value, *out));
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_json_read(rumor_arena *arena, const ProtobufCMessageDescriptor *type,
                             const json_t *json, void *out, rumor_error *err)
{
    void *message = NULL;
    RUMOR_TRY(read_message(&(reader){arena, err}, NULL, type, json, &message));
    memcpy(out, (void *)&message, sizeof message);
    return RUMOR_OK;
}

rumor_status rumor_json_refuse_syntax(const char *text, size_t size, json_error_t *problem,
                                      rumor_error *err)
{
    if (json_error_code(problem) == json_error_out_of_memory) {
        return rumor_fail_memory(err, "the JSON document");
    }
    if (size >= 4 && memchr(text, '\0', 4)) {
        return rumor_fail(err, RUMOR_INVALID, "not JSON in UTF-8; if it is UTF-16, convert it");
    }
    /* Jansson quotes the input, and may stop inside a character. */
    rumor_utf8_keep_ascii(problem->text);
    const char *cause = problem->text;
    const char *near = strstr(cause, "near '");
    const char *hint = "";
    if (json_error_code(problem) == json_error_null_character) {
        cause = "the text holds a NUL character";
    } else if (near && strchr("/#}]", near[strlen("near '")])) {
        hint = "; JSON has no comments or trailing commas";
    }
    return rumor_fail(err, RUMOR_INVALID, "invalid JSON at line %d, column %d: %s%s", problem->line,
                      problem->column, cause, hint);
}

rumor_status rumor_json_parse(rumor_arena *arena, const ProtobufCMessageDescriptor *type,
                              const char *text, size_t size, void *out, rumor_error *err)
{
    size_t skipped = rumor_utf8_mark_size(text, size);
    if (size > LARGEST_TREE_BYTES) {
        return rumor_json_parse_pieces(arena, type, text + skipped, size - skipped, out, err);
    }
    json_error_t problem;
    json_t *json = json_loadb(size ? text + skipped : "", size - skipped,
                              JSON_REJECT_DUPLICATES | JSON_DECODE_ANY, &problem);
    if (!json) {
        return rumor_json_refuse_syntax(text, size, &problem, err);
    }
    rumor_status status = rumor_json_read(arena, type, json, out, err);
    json_decref(json);
    return status;
}
