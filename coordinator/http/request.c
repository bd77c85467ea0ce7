#include "coordinator/http/request.h"

#include <stdlib.h>
#include <string.h>

#include "common/suggest.h"
#include "proto/fields.h"
#include "proto/json.h"

const char *rumor_request_header(const rumor_exchange *exchange, const char *name)
{
    return MHD_lookup_connection_value(exchange->connection, MHD_HEADER_KIND, name);
}

size_t rumor_request_stated_size(const rumor_exchange *exchange)
{
    const char *length = rumor_request_header(exchange, MHD_HTTP_HEADER_CONTENT_LENGTH);
    return length ? strtoull(length, NULL, 10) : 0;
}

static bool is_media_type(const char *header, rumor_format format)
{
    const char *type = rumor_format_media_type(format);
    return header && strcspn(header, "; ") == strlen(type) &&
           strncasecmp(header, type, strlen(type)) == 0;
}

static rumor_status read_connect_format(rumor_exchange *exchange, rumor_error *err)
{
    const char *type = rumor_request_header(exchange, MHD_HTTP_HEADER_CONTENT_TYPE);
    if (is_media_type(type, RUMOR_FORMAT_PROTO)) {
        exchange->format = RUMOR_FORMAT_PROTO;
    } else if (!is_media_type(type, RUMOR_FORMAT_JSON)) {
        exchange->http_status = MHD_HTTP_UNSUPPORTED_MEDIA_TYPE;
        return rumor_fail(err, RUMOR_INVALID,
                          "Content-Type is '%.100s'; send application/proto or application/json",
                          type ? type : "");
    }
    return RUMOR_OK;
}

static rumor_status read_encoding(rumor_exchange *exchange, rumor_error *err)
{
    const char *encoding = rumor_request_header(exchange, MHD_HTTP_HEADER_CONTENT_ENCODING);
    exchange->gzipped = encoding && strcasecmp(encoding, "gzip") == 0;
    if (encoding && !exchange->gzipped && strcasecmp(encoding, "identity") != 0) {
        return rumor_fail(err, RUMOR_UNIMPLEMENTED,
                          "Content-Encoding is '%.100s'; send gzip or identity", encoding);
    }
    return RUMOR_OK;
}

static rumor_status read_plan_format(rumor_exchange *exchange, const char *word, rumor_error *err)
{
    static const struct {
        const char *name;
        rumor_format format;
    } formats[] = {
        {"json", RUMOR_FORMAT_JSON},
        {"text", RUMOR_FORMAT_TEXT},
        {"dot", RUMOR_FORMAT_DOT},
    };
    size_t index;
    RUMOR_TRY(RUMOR_CHOOSE("format", "format", word, formats, &index, err));
    exchange->format = formats[index].format;
    return RUMOR_OK;
}

struct query {
    rumor_exchange *exchange;
    json_t *fields;
};

/* A value that is no JSON number or boolean stays text, for the mapper to refuse by name. */
static json_t *query_value(const ProtobufCFieldDescriptor *field, const char *text)
{
    bool is_text = !field || field->type == PROTOBUF_C_TYPE_STRING;
    json_t *value = is_text ? NULL : json_loads(text, JSON_DECODE_ANY, NULL);
    return value ? value : json_string(text);
}

static enum MHD_Result read_parameter(void *context, enum MHD_ValueKind kind, const char *key,
                                      const char *value)
{
    (void)kind;
    struct query *query = context;
    rumor_exchange *exchange = query->exchange;
    rumor_error *err = &exchange->call.err;
    const char *text = value ? value : "";
    if (exchange->match.route->draws_plans && strcmp(key, "format") == 0) {
        read_plan_format(exchange, text, err);
    } else if (exchange->match.route->has_body) {
        rumor_error_set(err, RUMOR_INVALID, "%.100s: this route reads its body, not the query",
                        key);
    } else if (json_object_get(query->fields, key)) {
        rumor_error_set(err, RUMOR_INVALID, "%.100s: given twice", key);
    } else {
        const ProtobufCFieldDescriptor *field = rumor_field_find(exchange->call.method->input, key);
        if (json_object_set_new(query->fields, key, query_value(field, text)) != 0) {
            (void)rumor_fail_memory(err, "the query");
        }
    }
    return err->code == RUMOR_OK ? MHD_YES : MHD_NO;
}

/* Put the path's {name} into the request, which may repeat it but not contradict it. */
static rumor_status take_name(rumor_exchange *exchange, rumor_error *err)
{
    char *name = exchange->match.name;
    if (!name || !name[0]) {
        return RUMOR_OK;
    }
    const ProtobufCFieldDescriptor *field = rumor_field_find(exchange->call.method->input, "name");
    char **slot = (char **)((char *)exchange->call.request + field->offset);
    if ((*slot)[0] && strcmp(*slot, name) != 0) {
        return rumor_fail(err, RUMOR_INVALID, "name: '%s' is not the job in the path, '%s'", *slot,
                          name);
    }
    *slot = name;
    return RUMOR_OK;
}

static rumor_status read_query(rumor_exchange *exchange, rumor_error *err)
{
    rumor_call *call = &exchange->call;
    struct query query = {.exchange = exchange, .fields = json_object()};
    if (!query.fields) {
        return rumor_fail_memory(err, "the query");
    }
    MHD_get_connection_values(exchange->connection, MHD_GET_ARGUMENT_KIND, read_parameter, &query);
    if (err->code == RUMOR_OK && !exchange->match.route->has_body &&
        rumor_json_read(&call->arena, call->method->input, query.fields, &call->request, err) ==
            RUMOR_OK) {
        take_name(exchange, err);
    }
    json_decref(query.fields);
    return err->code;
}

static rumor_status check_sender(rumor_exchange *exchange, const char *verb, const char *path,
                                 rumor_error *err)
{
    const rumor_guard *guard = &exchange->site->guard;
    RUMOR_TRY(rumor_guard_check_site(guard, rumor_request_header(exchange, MHD_HTTP_HEADER_HOST),
                                     rumor_request_header(exchange, MHD_HTTP_HEADER_ORIGIN), err));
    RUMOR_TRY(rumor_route_match(&exchange->call.arena, verb, path, &exchange->match, err));
    return rumor_guard_check_token(guard, &exchange->match,
                                   rumor_request_header(exchange, MHD_HTTP_HEADER_AUTHORIZATION),
                                   &exchange->call.only_job, err);
}

rumor_status rumor_request_admit(rumor_exchange *exchange, const char *verb, const char *path)
{
    rumor_error *err = &exchange->call.err;
    RUMOR_TRY(check_sender(exchange, verb, path, err));
    RUMOR_TRY(rumor_body_check_size(rumor_request_stated_size(exchange), err));
    exchange->call.method = exchange->match.method;
    if (!exchange->call.method) {
        return RUMOR_OK;
    }
    RUMOR_TRY(read_encoding(exchange, err));
    if (exchange->match.route->is_manifest) {
        exchange->format = RUMOR_FORMAT_MANIFEST;
    }
    /* REST reads JSON whatever the type says, since `curl -d` calls it a form. */
    return exchange->match.route->kind == RUMOR_ROUTE_CONNECT ? read_connect_format(exchange, err)
                                                              : read_query(exchange, err);
}

rumor_status rumor_request_decode(rumor_exchange *exchange)
{
    rumor_call *call = &exchange->call;
    rumor_format format =
        exchange->format == RUMOR_FORMAT_PROTO ? RUMOR_FORMAT_PROTO : RUMOR_FORMAT_JSON;
    RUMOR_TRY(rumor_body_read(&call->arena, &exchange->request, exchange->gzipped, format,
                              call->method->input, &call->request, &call->err));
    return take_name(exchange, &call->err);
}
