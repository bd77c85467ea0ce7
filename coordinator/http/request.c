#include "coordinator/http/request.h"

#include <stdlib.h>
#include <string.h>

#include "common/suggest.h"
#include "proto/fields.h"
#include "proto/json.h"

const char *rumor_request_header(const rumor_inquiry *inquiry, const char *name)
{
    return MHD_lookup_connection_value(inquiry->connection, MHD_HEADER_KIND, name);
}

size_t rumor_request_stated_size(const rumor_inquiry *inquiry)
{
    const char *length = rumor_request_header(inquiry, MHD_HTTP_HEADER_CONTENT_LENGTH);
    return length ? strtoull(length, NULL, 10) : 0;
}

static bool is_media_type(const char *header, rumor_format format)
{
    const char *type = rumor_format_media_type(format);
    return header && strcspn(header, "; ") == strlen(type) &&
           strncasecmp(header, type, strlen(type)) == 0;
}

static rumor_status read_connect_format(rumor_inquiry *inquiry, rumor_error *err)
{
    const char *type = rumor_request_header(inquiry, MHD_HTTP_HEADER_CONTENT_TYPE);
    if (is_media_type(type, RUMOR_FORMAT_PROTO)) {
        inquiry->format = RUMOR_FORMAT_PROTO;
    } else if (!is_media_type(type, RUMOR_FORMAT_JSON)) {
        inquiry->http_status = MHD_HTTP_UNSUPPORTED_MEDIA_TYPE;
        return rumor_fail(err, RUMOR_INVALID,
                          "Content-Type is '%.100s'; send application/proto or application/json",
                          type ? type : "");
    }
    return RUMOR_OK;
}

static rumor_status read_encoding(rumor_inquiry *inquiry, rumor_error *err)
{
    const char *encoding = rumor_request_header(inquiry, MHD_HTTP_HEADER_CONTENT_ENCODING);
    inquiry->gzipped = encoding && strcasecmp(encoding, "gzip") == 0;
    if (encoding && !inquiry->gzipped && strcasecmp(encoding, "identity") != 0) {
        return rumor_fail(err, RUMOR_UNIMPLEMENTED,
                          "Content-Encoding is '%.100s'; send gzip or identity", encoding);
    }
    return RUMOR_OK;
}

static rumor_status read_plan_format(rumor_inquiry *inquiry, const char *word, rumor_error *err)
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
    inquiry->format = formats[index].format;
    return RUMOR_OK;
}

static rumor_status read_table_format(rumor_inquiry *inquiry, const char *word, rumor_error *err)
{
    static const struct {
        const char *name;
    } formats[] = {{"json"}, {"csv"}};
    size_t index;
    RUMOR_TRY(RUMOR_CHOOSE("format", "format", word, formats, &index, err));
    inquiry->format = index == 0 ? RUMOR_FORMAT_JSON : RUMOR_FORMAT_CSV;
    return RUMOR_OK;
}

struct query {
    rumor_inquiry *inquiry;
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
    rumor_inquiry *inquiry = query->inquiry;
    rumor_error *err = &inquiry->call.err;
    const char *text = value ? value : "";
    if (inquiry->match.route->draws_plans && strcmp(key, "format") == 0) {
        read_plan_format(inquiry, text, err);
    } else if (inquiry->match.route->is_table && strcmp(key, "format") == 0) {
        read_table_format(inquiry, text, err);
    } else if (inquiry->match.route->has_body) {
        rumor_error_set(err, RUMOR_INVALID, "%.100s: this route reads its body, not the query",
                        key);
    } else if (json_object_get(query->fields, key)) {
        rumor_error_set(err, RUMOR_INVALID, "%.100s: given twice", key);
    } else {
        const ProtobufCFieldDescriptor *field = rumor_field_find(inquiry->call.method->input, key);
        if (json_object_set_new(query->fields, key, query_value(field, text)) != 0) {
            (void)rumor_fail_memory(err, "the query");
        }
    }
    return err->code == RUMOR_OK ? MHD_YES : MHD_NO;
}

/* Put the path's {name} into the request, which may repeat it but not contradict it. */
static rumor_status take_name(rumor_inquiry *inquiry, rumor_error *err)
{
    char *name = inquiry->match.name;
    if (!name || !name[0]) {
        return RUMOR_OK;
    }
    const ProtobufCFieldDescriptor *field = rumor_field_find(inquiry->call.method->input, "name");
    char **slot = (char **)((char *)inquiry->call.request + field->offset);
    if ((*slot)[0] && strcmp(*slot, name) != 0) {
        return rumor_fail(err, RUMOR_INVALID, "name: '%s' is not the job in the path, '%s'", *slot,
                          name);
    }
    *slot = name;
    return RUMOR_OK;
}

static rumor_status read_query(rumor_inquiry *inquiry, rumor_error *err)
{
    rumor_call *call = &inquiry->call;
    struct query query = {.inquiry = inquiry, .fields = json_object()};
    if (!query.fields) {
        return rumor_fail_memory(err, "the query");
    }
    MHD_get_connection_values(inquiry->connection, MHD_GET_ARGUMENT_KIND, read_parameter, &query);
    if (err->code == RUMOR_OK && !inquiry->match.route->has_body &&
        rumor_json_read(&call->arena, call->method->input, query.fields, &call->request, err) ==
            RUMOR_OK) {
        take_name(inquiry, err);
    }
    json_decref(query.fields);
    return err->code;
}

static rumor_status check_sender(rumor_inquiry *inquiry, const char *verb, const char *path,
                                 rumor_error *err)
{
    const rumor_gate *gate = &inquiry->site->gate;
    struct MHD_Connection *connection = inquiry->connection;
    rumor_requester requester = {
        .host = rumor_request_header(inquiry, MHD_HTTP_HEADER_HOST),
        .origin = rumor_request_header(inquiry, MHD_HTTP_HEADER_ORIGIN),
        .authorization = rumor_request_header(inquiry, MHD_HTTP_HEADER_AUTHORIZATION),
    };
    requester.fd =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    requester.address =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr;
    requester.uses_tls = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_GNUTLS_SESSION);
    RUMOR_TRY(rumor_gate_check_site(gate, &requester, err));
    RUMOR_TRY(rumor_route_match(&inquiry->call.arena, verb, path, &inquiry->match, err));
    return rumor_gate_check_rights(gate, &inquiry->match, &requester, &inquiry->call.only_job, err);
}

rumor_status rumor_request_admit(rumor_inquiry *inquiry, const char *verb, const char *path)
{
    rumor_error *err = &inquiry->call.err;
    RUMOR_TRY(check_sender(inquiry, verb, path, err));
    RUMOR_TRY(rumor_body_check_size(rumor_request_stated_size(inquiry), err));
    inquiry->call.method = inquiry->match.method;
    if (!inquiry->call.method) {
        return RUMOR_OK;
    }
    RUMOR_TRY(read_encoding(inquiry, err));
    if (inquiry->match.route->is_manifest) {
        inquiry->format = RUMOR_FORMAT_MANIFEST;
    }
    /* REST reads JSON whatever the type says, since `curl -d` calls it a form. */
    return inquiry->match.route->kind == RUMOR_ROUTE_CONNECT ? read_connect_format(inquiry, err)
                                                             : read_query(inquiry, err);
}

rumor_status rumor_request_decode(rumor_inquiry *inquiry)
{
    rumor_call *call = &inquiry->call;
    rumor_format format =
        inquiry->format == RUMOR_FORMAT_PROTO ? RUMOR_FORMAT_PROTO : RUMOR_FORMAT_JSON;
    RUMOR_TRY(rumor_body_read(&call->arena, &inquiry->request, inquiry->gzipped, format,
                              call->method->input, &call->request, &call->err));
    return take_name(inquiry, &call->err);
}
