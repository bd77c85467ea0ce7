#include "coordinator/http/openapi.h"

#include <ctype.h>
#include <jansson.h>
#include <rumor/v1/coordinator.pb-c.h>
#include <string.h>

#include "coordinator/http/body.h"
#include "coordinator/http/routes.h"
#include "proto/fields.h"

/* Jansson's builders take NULL for a value and then fail themselves, so only the end is checked. */

static json_t *reference(const char *name)
{
    return json_pack("{s:s+}", "$ref", "#/components/schemas/", name);
}

static json_t *enum_schema(const ProtobufCEnumDescriptor *type)
{
    json_t *names = json_array();
    for (unsigned i = 0; i < type->n_values; i++) {
        json_array_append_new(names, json_string(type->values[i].name));
    }
    return json_pack("{s:s, s:o}", "type", "string", "enum", names);
}

static json_t *value_schema(const ProtobufCFieldDescriptor *field)
{
    switch (field->type) {
    case PROTOBUF_C_TYPE_MESSAGE:
        return reference(((const ProtobufCMessageDescriptor *)field->descriptor)->short_name);
    case PROTOBUF_C_TYPE_ENUM:
        return enum_schema(field->descriptor);
    case PROTOBUF_C_TYPE_STRING:
        return json_pack("{s:s}", "type", "string");
    case PROTOBUF_C_TYPE_BYTES:
        return json_pack("{s:s, s:s}", "type", "string", "format", "byte");
    case PROTOBUF_C_TYPE_BOOL:
        return json_pack("{s:s}", "type", "boolean");
    case PROTOBUF_C_TYPE_FLOAT:
    case PROTOBUF_C_TYPE_DOUBLE:
        return json_pack("{s:s, s:s}", "type", "number", "format", "double");
    case PROTOBUF_C_TYPE_UINT32:
    case PROTOBUF_C_TYPE_FIXED32:
        return json_pack("{s:s, s:i, s:I}", "type", "integer", "minimum", 0, "maximum",
                         (json_int_t)UINT32_MAX);
    case PROTOBUF_C_TYPE_INT32:
    case PROTOBUF_C_TYPE_SINT32:
    case PROTOBUF_C_TYPE_SFIXED32:
        return json_pack("{s:s, s:s}", "type", "integer", "format", "int32");
    default:
        return json_pack("{s:s, s:s}", "type", "string", "format", "int64");
    }
}

static json_t *field_schema(const ProtobufCFieldDescriptor *field)
{
    const ProtobufCFieldDescriptor *map_value = rumor_field_map_value(field);
    if (map_value) {
        return json_pack("{s:s, s:o}", "type", "object", "additionalProperties",
                         value_schema(map_value));
    }
    if (field->label == PROTOBUF_C_LABEL_REPEATED) {
        return json_pack("{s:s, s:o}", "type", "array", "items", value_schema(field));
    }
    return value_schema(field);
}

/* Add the message's schema and those of the messages within it. No message holds itself. */
static void define(json_t *schemas, const ProtobufCMessageDescriptor *type)
{
    if (json_object_get(schemas, type->short_name)) {
        return;
    }
    json_t *properties = json_object();
    for (unsigned i = 0; i < type->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &type->fields[i];
        char name[RUMOR_FIELD_NAME_SIZE];
        json_object_set_new(properties, rumor_field_json_name(field, name), field_schema(field));
        const ProtobufCFieldDescriptor *map_value = rumor_field_map_value(field);
        const ProtobufCFieldDescriptor *value = map_value ? map_value : field;
        if (value->type == PROTOBUF_C_TYPE_MESSAGE) {
            define(schemas, value->descriptor);
        }
    }
    json_object_set_new(schemas, type->short_name,
                        json_pack("{s:s, s:o}", "type", "object", "properties", properties));
}

static json_t *json_content(const char *schema)
{
    return json_pack("{s:{s:o}}", "application/json", "schema", reference(schema));
}

static json_t *parameter(const char *name, bool in_path, json_t *schema)
{
    return json_pack("{s:s, s:s, s:b, s:o}", "name", name, "in", in_path ? "path" : "query",
                     "required", in_path, "schema", schema);
}

static json_t *parameters(const rumor_route *route, const ProtobufCMessageDescriptor *request)
{
    json_t *list = json_array();
    for (unsigned i = 0; i < request->n_fields; i++) {
        char name[RUMOR_FIELD_NAME_SIZE];
        rumor_field_json_name(&request->fields[i], name);
        bool in_path = strcmp(name, "name") == 0 && strstr(route->path, "{name}");
        if (in_path || !route->has_body) {
            json_array_append_new(list,
                                  parameter(name, in_path, field_schema(&request->fields[i])));
        }
    }
    if (route->draws_plans) {
        json_t *formats =
            json_pack("{s:s, s:[sss]}", "type", "string", "enum", "json", "text", "dot");
        json_array_append_new(list, parameter("format", false, formats));
    }
    if (route->is_table) {
        json_t *formats = json_pack("{s:s, s:[ss]}", "type", "string", "enum", "json", "csv");
        json_array_append_new(list, parameter("format", false, formats));
    }
    return list;
}

static json_t *responses(const rumor_route *route, const ProtobufCMessageDescriptor *response)
{
    json_t *content = route->is_manifest ? json_pack("{s:{s:{s:s}}}", "application/json", "schema",
                                                     "type", "object")
                                         : json_content(response->short_name);
    for (rumor_format format = RUMOR_FORMAT_TEXT; route->draws_plans && format <= RUMOR_FORMAT_DOT;
         format++) {
        json_object_set_new(content, rumor_format_media_type(format),
                            json_pack("{s:{s:s}}", "schema", "type", "string"));
    }
    if (route->is_table) {
        json_object_set_new(content, rumor_format_media_type(RUMOR_FORMAT_CSV),
                            json_pack("{s:{s:s}}", "schema", "type", "string"));
    }
    return json_pack("{s:{s:s, s:o}, s:{s:s, s:o}}", route->creates ? "201" : "200", "description",
                     "Success", "content", content, "default", "description", "Failure", "content",
                     json_content("Error"));
}

static void add_operation(json_t *paths, const rumor_route *route, const char *id, const char *tag)
{
    const ProtobufCMethodDescriptor *method = rumor_rpc_named(route->method);
    json_t *body = route->has_body ? json_pack("{s:b, s:o}", "required", true, "content",
                                               json_content(method->input->short_name))
                                   : NULL;
    json_t *operation =
        json_pack("{s:s, s:s*, s:[s], s:o, s:o*, s:o}", "operationId", id, "summary",
                  route->summary, "tags", tag, "parameters", parameters(route, method->input),
                  "requestBody", body, "responses", responses(route, method->output));
    char verb[sizeof "DELETE"] = "";
    for (size_t i = 0; route->verb[i] && i + 1 < sizeof verb; i++) {
        verb[i] = (char)tolower(route->verb[i]);
    }
    if (!json_object_get(paths, route->path)) {
        json_object_set_new(paths, route->path, json_object());
    }
    json_object_set_new(json_object_get(paths, route->path), verb, operation);
}

static void add_connect_methods(json_t *paths, json_t *schemas)
{
    const ProtobufCServiceDescriptor *service = &rumor__v1__coordinator__descriptor;
    for (unsigned i = 0; i < service->n_methods; i++) {
        const ProtobufCMethodDescriptor *method = &service->methods[i];
        char path[sizeof RUMOR_CONNECT_PREFIX + RUMOR_FIELD_NAME_SIZE];
        char id[sizeof "Connect" + RUMOR_FIELD_NAME_SIZE];
        snprintf(path, sizeof path, RUMOR_CONNECT_PREFIX "%s", method->name);
        snprintf(id, sizeof id, "Connect%s", method->name);
        rumor_route route = {"POST", path, method->name, .has_body = true};
        add_operation(paths, &route, id, "Connect");
        define(schemas, method->input);
        define(schemas, method->output);
    }
}

char *rumor_openapi_print(void)
{
    json_t *paths = json_object();
    json_t *schemas = json_pack("{s:{s:s, s:[ss], s:{s:{s:s}, s:{s:s}}}}", "Error", "type",
                                "object", "required", "code", "message", "properties", "code",
                                "type", "string", "message", "type", "string");
    for (size_t i = 0; i < rumor_route_count; i++) {
        if (rumor_routes[i].kind == RUMOR_ROUTE_REST) {
            add_operation(paths, &rumor_routes[i], rumor_routes[i].method, "REST");
        }
    }
    add_connect_methods(paths, schemas);
    json_t *components = json_pack("{s:o, s:{s:{s:s, s:s}}}", "schemas", schemas, "securitySchemes",
                                   "token", "type", "http", "scheme", "bearer");
    json_t *document =
        json_pack("{s:s, s:{s:s, s:s}, s:[{}, {s:[]}], s:o, s:o}", "openapi", "3.0.3", "info",
                  "title", "Rumor coordinator", "version", RUMOR_VERSION, "security", "token",
                  "paths", paths, "components", components);
    char *text = json_dumps(document, JSON_COMPACT);
    json_decref(document);
    return text;
}
