#include "coordinator/cli/yaml.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <yaml.h>

#include "common/macros.h"
#include "proto/fields.h"

/* libyaml's time is quadratic in the depth and in the anchors. Values and bytes count again for
 * each alias to them. */
enum { DEEPEST = 32, MOST_ANCHORS = 1000, MOST_VALUES = 2000000, MOST_BYTES = 32 << 20 };

typedef struct {
    yaml_document_t *document;
    size_t values;
    size_t bytes;
    rumor_error *err;
} converter;

/* What a node should be: a message of `type`, else a value of `field`, else anything. */
typedef struct {
    const ProtobufCMessageDescriptor *type;
    const ProtobufCFieldDescriptor *field;
    bool collection; /* the whole list or map of such values */
} expectation;

#define refuse_at(mark, err, format, ...)                                                          \
    rumor_fail((err), RUMOR_INVALID, "line %zu: " format, (mark).line + 1, __VA_ARGS__)

size_t rumor_line_at(const char *text, size_t offset)
{
    size_t line = 1;
    for (size_t i = 0; i < offset; i++) {
        line += text[i] == '\n';
    }
    return line;
}

static rumor_status refuse_syntax(const yaml_parser_t *parser, const char *text, size_t size,
                                  rumor_error *err)
{
    if (parser->error == YAML_MEMORY_ERROR) {
        return rumor_fail_memory(err, "the YAML document");
    }
    if (parser->error == YAML_READER_ERROR) {
        size_t line = rumor_line_at(text, RUMOR_MIN(parser->problem_offset, size));
        return rumor_fail(err, RUMOR_INVALID, "line %zu: %s; save the file as UTF-8 text", line,
                          parser->problem);
    }
    bool tab = strstr(parser->problem, "cannot start any token") && memchr(text, '\t', size);
    return rumor_fail(err, RUMOR_INVALID, "invalid YAML at line %zu, column %zu: %s%s%s%s",
                      parser->problem_mark.line + 1, parser->problem_mark.column + 1,
                      parser->problem, parser->context ? " " : "",
                      parser->context ? parser->context : "",
                      tab ? "; indent with spaces, not tabs" : "");
}

typedef struct {
    size_t depth;
    size_t anchors;
    size_t values;
} tally;

static rumor_status count_event(tally *seen, const yaml_event_t *event, rumor_error *err)
{
    switch (event->type) {
    case YAML_SCALAR_EVENT:
        seen->anchors += event->data.scalar.anchor != NULL;
        break;
    case YAML_SEQUENCE_START_EVENT:
        seen->anchors += event->data.sequence_start.anchor != NULL;
        seen->depth++;
        break;
    case YAML_MAPPING_START_EVENT:
        seen->anchors += event->data.mapping_start.anchor != NULL;
        seen->depth++;
        break;
    case YAML_SEQUENCE_END_EVENT:
    case YAML_MAPPING_END_EVENT:
        seen->depth--;
        return RUMOR_OK;
    default:
        break;
    }
    if (seen->depth > DEEPEST) {
        return refuse_at(event->start_mark, err, "nested more than %d deep", DEEPEST);
    }
    if (seen->anchors > MOST_ANCHORS) {
        return refuse_at(event->start_mark, err, "more than %d anchors", MOST_ANCHORS);
    }
    if (++seen->values > MOST_VALUES) {
        return refuse_at(event->start_mark, err, "more than %d values", MOST_VALUES);
    }
    return RUMOR_OK;
}

static rumor_status check_limits(yaml_parser_t *parser, const char *text, size_t size,
                                 rumor_error *err)
{
    tally seen = {0};
    for (bool more = true; more;) {
        yaml_event_t event;
        if (!yaml_parser_parse(parser, &event)) {
            return refuse_syntax(parser, text, size, err);
        }
        more = event.type != YAML_STREAM_END_EVENT;
        rumor_status status = count_event(&seen, &event, err);
        yaml_event_delete(&event);
        RUMOR_TRY(status);
    }
    return RUMOR_OK;
}

/* NULL unless the node is a scalar without quotes. */
static const char *plain_text(const yaml_node_t *node)
{
    bool plain =
        node->type == YAML_SCALAR_NODE && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
    return plain ? (const char *)node->data.scalar.value : NULL;
}

static bool is_null(const yaml_node_t *node)
{
    const char *text = plain_text(node);
    return text && (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0);
}

static json_t *to_boolean(const char *text)
{
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on"};
    for (size_t i = 0; i < RUMOR_COUNT(words); i++) {
        if (strcasecmp(text, words[i]) == 0) {
            return json_boolean(i % 2 == 1);
        }
    }
    return json_string(text);
}

/* Decimal, with `_` between digits allowed. */
static json_t *to_number(const char *text)
{
    char digits[64];
    size_t length = strspn(text, "0123456789_+-.eE");
    if (text[length] || length >= sizeof digits || *text == '_') {
        return json_string(text);
    }
    char *next = digits;
    for (size_t i = 0; i <= length; i++) {
        *next = text[i];
        next += text[i] != '_';
    }
    char *end;
    double value = strtod(digits, &end);
    if (*end || !isfinite(value)) {
        return json_string(text);
    }
    bool whole = !strpbrk(digits, ".eE") && fabs(value) < 0x1p53;
    return whole ? json_integer((json_int_t)value) : json_real(value);
}

/* 010 is eight to YAML 1.1 and ten to YAML 1.2. */
static bool may_be_octal(const char *text)
{
    size_t length = strspn(text, "01234567");
    return *text == '0' && !text[length] && length - strspn(text, "0") > 1;
}

static rumor_status convert_scalar(const converter *c, const yaml_node_t *node, expectation want,
                                   json_t **out)
{
    const char *plain = plain_text(node);
    ProtobufCType type = want.field ? want.field->type : PROTOBUF_C_TYPE_STRING;
    if (is_null(node)) {
        *out = json_null();
    } else if (!plain || type == PROTOBUF_C_TYPE_STRING || type == PROTOBUF_C_TYPE_BYTES) {
        *out = json_stringn((const char *)node->data.scalar.value, node->data.scalar.length);
    } else if (may_be_octal(plain)) {
        return refuse_at(node->start_mark, c->err,
                         "%s could be octal or decimal; write it without the leading 0", plain);
    } else {
        *out = type == PROTOBUF_C_TYPE_BOOL ? to_boolean(plain) : to_number(plain);
    }
    return *out ? RUMOR_OK : refuse_at(node->start_mark, c->err, "%s", "the text is not UTF-8");
}

static expectation one_of(const ProtobufCFieldDescriptor *field)
{
    bool is_message = field->type == PROTOBUF_C_TYPE_MESSAGE;
    return (expectation){.type = is_message ? field->descriptor : NULL, .field = field};
}

static expectation member_of(expectation parent, const char *key)
{
    if (parent.collection) {
        return one_of(rumor_field_map_value(parent.field));
    }
    const ProtobufCFieldDescriptor *field = rumor_field_find(parent.type, key);
    if (field && field->label == PROTOBUF_C_LABEL_REPEATED) {
        return (expectation){.field = field, .collection = true};
    }
    return field ? one_of(field) : (expectation){0};
}

/* Counts the node against the limits. */
static rumor_status visit(converter *c, int id, const yaml_node_t **out)
{
    const yaml_node_t *node = yaml_document_get_node(c->document, id);
    c->bytes += node->type == YAML_SCALAR_NODE ? node->data.scalar.length : 0;
    if (++c->values > MOST_VALUES || c->bytes > MOST_BYTES) {
        return refuse_at(node->start_mark, c->err,
                         "aliases expand to more than %d values or %d MiB", MOST_VALUES,
                         MOST_BYTES >> 20);
    }
    *out = node;
    return RUMOR_OK;
}

static rumor_status convert(converter *c, int id, expectation want, size_t depth, json_t **out);

/* `<<: *other` or `<<: [*a, *b]` supplies the keys that `object` lacks. */
static rumor_status merge(converter *c, int id, expectation want, size_t depth, json_t *object)
{
    const yaml_node_t *node = yaml_document_get_node(c->document, id);
    bool several = node->type == YAML_SEQUENCE_NODE;
    const int *source = several ? node->data.sequence.items.start : &id;
    const int *end = several ? node->data.sequence.items.top : &id + 1;
    rumor_status status = RUMOR_OK;
    for (; status == RUMOR_OK && source < end; source++) {
        json_t *defaults = NULL;
        status = convert(c, *source, want, depth + 1, &defaults);
        if (status == RUMOR_OK && json_object_update_missing(object, defaults) != 0) {
            status = refuse_at(node->start_mark, c->err, "%s", "`<<` takes mappings");
        }
        json_decref(defaults);
    }
    return status;
}

static rumor_status fill_object(converter *c, const yaml_node_t *node, expectation want,
                                size_t depth, json_t *object)
{
    int merged = 0;
    for (const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
         pair < node->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = NULL;
        RUMOR_TRY(visit(c, pair->key, &key));
        const char *name = key->type == YAML_SCALAR_NODE ? (char *)key->data.scalar.value : NULL;
        if (!name || strlen(name) != key->data.scalar.length) {
            return refuse_at(key->start_mark, c->err, "%s", "a key must be plain text");
        }
        bool merges = plain_text(key) && strcmp(name, "<<") == 0;
        if (merges ? merged != 0 : json_object_get(object, name) != NULL) {
            return refuse_at(key->start_mark, c->err, "'%s' is given twice", name);
        }
        if (merges) {
            merged = pair->value;
            continue;
        }
        json_t *value = NULL;
        rumor_status status = convert(c, pair->value, member_of(want, name), depth + 1, &value);
        if (json_object_set_new(object, name, value) != 0 && status == RUMOR_OK) {
            status = refuse_at(key->start_mark, c->err, "%s", "the key is not UTF-8");
        }
        RUMOR_TRY(status);
    }
    return merged ? merge(c, merged, want, depth, object) : RUMOR_OK;
}

static rumor_status fill_array(converter *c, const yaml_node_t *node, expectation want,
                               size_t depth, json_t *array)
{
    for (const int *item = node->data.sequence.items.start; item < node->data.sequence.items.top;
         item++) {
        json_t *value = NULL;
        rumor_status status = convert(c, *item, one_of(want.field), depth + 1, &value);
        if (json_array_append_new(array, value) != 0 && status == RUMOR_OK) {
            status = rumor_fail_memory(c->err, "the YAML document");
        }
        RUMOR_TRY(status);
    }
    return RUMOR_OK;
}

/* The caller owns *out even after a failure. A list or mapping where none belongs stays empty. */
static rumor_status convert(converter *c, int id, expectation want, size_t depth, json_t **out)
{
    const yaml_node_t *node = NULL;
    RUMOR_TRY(visit(c, id, &node));
    if (depth > DEEPEST) {
        return refuse_at(node->start_mark, c->err, "aliases nest more than %d deep", DEEPEST);
    }
    if (node->type == YAML_SCALAR_NODE) {
        return convert_scalar(c, node, want, out);
    }
    bool is_map = want.collection && rumor_field_map_value(want.field);
    *out = node->type == YAML_MAPPING_NODE ? json_object() : json_array();
    if (!*out) {
        return rumor_fail_memory(c->err, "the YAML document");
    }
    if (node->type == YAML_MAPPING_NODE) {
        return want.type || is_map ? fill_object(c, node, want, depth, *out) : RUMOR_OK;
    }
    return want.collection && !is_map ? fill_array(c, node, want, depth, *out) : RUMOR_OK;
}

/* Empty documents, as after a last "---", do not count. */
static rumor_status convert_stream(yaml_parser_t *parser, const ProtobufCMessageDescriptor *type,
                                   const char *text, size_t size, json_t **out, rumor_error *err)
{
    rumor_status status = RUMOR_OK;
    for (bool more = true; more && status == RUMOR_OK;) {
        yaml_document_t document;
        if (!yaml_parser_load(parser, &document)) {
            return refuse_syntax(parser, text, size, err);
        }
        const yaml_node_t *root = yaml_document_get_root_node(&document);
        more = root != NULL;
        if (root && !is_null(root) && *out) {
            status = refuse_at(root->start_mark, err, "%s", "a second document; a file holds one");
        } else if (root && !is_null(root)) {
            converter c = {.document = &document, .err = err};
            status = convert(&c, 1, (expectation){.type = type}, 0, out);
        }
        yaml_document_delete(&document);
    }
    return status == RUMOR_OK && !*out ? rumor_fail(err, RUMOR_INVALID, "the file is empty")
                                       : status;
}

rumor_status rumor_yaml_to_json(const ProtobufCMessageDescriptor *type, const char *text,
                                size_t size, json_t **out, rumor_error *err)
{
    *out = NULL;
    rumor_status status = RUMOR_OK;
    for (int pass = 0; pass < 2 && status == RUMOR_OK; pass++) {
        yaml_parser_t parser;
        if (!yaml_parser_initialize(&parser)) {
            return rumor_fail_memory(err, "a YAML parser");
        }
        yaml_parser_set_input_string(&parser, (const unsigned char *)text, size);
        status = pass == 0 ? check_limits(&parser, text, size, err)
                           : convert_stream(&parser, type, text, size, out, err);
        yaml_parser_delete(&parser);
    }
    if (status != RUMOR_OK) {
        json_decref(*out);
        *out = NULL;
    }
    return status;
}
