/* Large JSON to messages. Jansson can only build a whole tree, so this follows the punctuation of
 * messages and lists, and hands it one key or value at a time. */
#include <stdio.h>
#include <string.h>

#include "common/macros.h"
#include "proto/json_reader.h"

/* Of a map, the only value with parts that is read whole. */
enum { LARGEST_MAP_BYTES = 512 << 10, FIRST_LIST_ITEMS = 2 };

typedef struct {
    rumor_json_reader reader;
    const char *text;
    size_t size;
    size_t at;
} cursor;

/* Skips white space. '\0' at the end. */
static char peek(cursor *in)
{
    while (in->at < in->size && in->text[in->at] && strchr(" \t\r\n", in->text[in->at])) {
        in->at++;
    }
    return in->at < in->size ? in->text[in->at] : '\0';
}

static bool take(cursor *in, char mark)
{
    bool found = peek(in) == mark;
    in->at += found;
    return found;
}

/* `problem` has its place counted from the cursor. */
static rumor_status refuse_syntax(const cursor *in, json_error_t *problem)
{
    bool is_on_this_line = problem->line == 1;
    for (size_t i = in->at; i-- > 0;) {
        is_on_this_line &= in->text[i] != '\n';
        problem->line += in->text[i] == '\n';
        problem->column += is_on_this_line && ((unsigned char)in->text[i] & 0xC0U) != 0x80U;
    }
    return rumor_json_refuse_syntax(in->text, in->size, problem, in->reader.err);
}

static rumor_status refuse_mark(cursor *in, const char *wanted)
{
    json_error_t problem = {.line = 1, .column = 1};
    char found[] = {peek(in), '\0'};
    snprintf(problem.text, sizeof problem.text, "%s expected near %s%s%s", wanted,
             *found ? "'" : "end of file", found, *found ? "'" : "");
    refuse_syntax(in, &problem);
    return RUMOR_INVALID;
}

static rumor_status take_piece(cursor *in, json_t **out)
{
    bool has_parts = peek(in) == '{' || peek(in) == '[';
    size_t left = in->size - in->at;
    size_t size = has_parts ? RUMOR_MIN(left, (size_t)LARGEST_MAP_BYTES) : left;
    json_error_t problem;
    *out = json_loadb(in->text + in->at, size,
                      JSON_REJECT_DUPLICATES | JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &problem);
    if (*out) {
        in->at += (size_t)problem.position;
        return RUMOR_OK;
    }
    if (size < left && (size_t)problem.position >= size) {
        problem = (json_error_t){.line = 1, .column = 1};
        snprintf(problem.text, sizeof problem.text, "a value of more than %d KiB does not fit here",
                 LARGEST_MAP_BYTES >> 10);
    }
    return refuse_syntax(in, &problem);
}

static rumor_status read_message(cursor *in, const rumor_field_path *path,
                                 const ProtobufCMessageDescriptor *type, void **out);

static rumor_status read_item(cursor *in, const rumor_field_path *path,
                              const ProtobufCFieldDescriptor *field, void *slot)
{
    if (field->type == PROTOBUF_C_TYPE_MESSAGE && take(in, '{')) {
        return read_message(in, path, field->descriptor, slot);
    }
    json_t *json;
    RUMOR_TRY(take_piece(in, &json));
    rumor_status status = rumor_json_read_value(&in->reader, path, field, json, slot);
    json_decref(json);
    return status;
}

/* After its opening bracket. */
static rumor_status read_list(cursor *in, const rumor_field_path *path, char **items, size_t *count)
{
    if (take(in, ']')) {
        return RUMOR_OK;
    }
    size_t size = rumor_field_value_size(path->field);
    size_t capacity = 0;
    do {
        if (*count == capacity) {
            capacity = RUMOR_MAX(2 * capacity, (size_t)FIRST_LIST_ITEMS);
            char *grown = rumor_arena_alloc(in->reader.arena, capacity, size);
            if (!grown) {
                return rumor_fail_memory(in->reader.err, "a message");
            }
            *items = *count ? memcpy(grown, *items, *count * size) : grown;
        }
        rumor_field_path item = {.parent = path, .index = *count};
        RUMOR_TRY(read_item(in, &item, path->field, *items + (*count)++ * size));
    } while (take(in, ','));
    return take(in, ']') ? RUMOR_OK : refuse_mark(in, "']'");
}

static rumor_status read_field(cursor *in, const rumor_field_path *path, char *message)
{
    const ProtobufCFieldDescriptor *field = path->field;
    void *slot = message + field->offset;
    bool is_list = field->label == PROTOBUF_C_LABEL_REPEATED;
    if (is_list && !rumor_field_map_value(field) && take(in, '[')) {
        return read_list(in, path, slot, (void *)(message + field->quantifier_offset));
    }
    if (!is_list && field->type == PROTOBUF_C_TYPE_MESSAGE &&
        !(field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF) && take(in, '{')) {
        return read_message(in, path, field->descriptor, slot);
    }
    json_t *json;
    RUMOR_TRY(take_piece(in, &json));
    rumor_status status =
        json_is_null(json) ? RUMOR_OK : rumor_json_read_field(&in->reader, path, json, message);
    json_decref(json);
    return status;
}

static rumor_status read_key(cursor *in, const ProtobufCMessageDescriptor *type,
                             rumor_field_path *path)
{
    if (peek(in) != '"') {
        return refuse_mark(in, "string or '}'");
    }
    json_t *key;
    RUMOR_TRY(take_piece(in, &key));
    path->field = rumor_field_find(type, json_string_value(key));
    if (!path->field) {
        rumor_json_refuse_field(&in->reader, path->parent, type, json_string_value(key));
        json_decref(key);
        return RUMOR_INVALID;
    }
    json_decref(key);
    return take(in, ':') ? RUMOR_OK : refuse_mark(in, "':'");
}

/* After its opening brace. */
static rumor_status read_message(cursor *in, const rumor_field_path *path,
                                 const ProtobufCMessageDescriptor *type, void **out)
{
    *out = rumor_message_new(in->reader.arena, type);
    if (!*out) {
        return rumor_fail_memory(in->reader.err, "a message");
    }
    if (take(in, '}')) {
        return RUMOR_OK;
    }
    uint64_t seen = 0;
    do {
        rumor_field_path here = {.parent = path};
        RUMOR_TRY(read_key(in, type, &here));
        uint64_t bit = UINT64_C(1) << (size_t)(here.field - type->fields);
        if (seen & bit) {
            return rumor_refuse_at(&here, in->reader.err, "given twice");
        }
        seen |= bit;
        RUMOR_TRY(read_field(in, &here, *out));
    } while (take(in, ','));
    return take(in, '}') ? RUMOR_OK : refuse_mark(in, "'}'");
}

rumor_status rumor_json_parse_pieces(rumor_arena *arena, const ProtobufCMessageDescriptor *type,
                                     const char *text, size_t size, void *out, rumor_error *err)
{
    cursor in = {{arena, err}, text, size, 0};
    void *message = NULL;
    RUMOR_TRY(take(&in, '{') ? read_message(&in, NULL, type, &message) : refuse_mark(&in, "'{'"));
    if (peek(&in) || in.at < size) {
        return refuse_mark(&in, "end of file");
    }
    memcpy(out, (void *)&message, sizeof message);
    return RUMOR_OK;
}
