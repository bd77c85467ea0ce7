#include "coordinator/http/reply.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/macros.h"
#include "proto/codes.h"

enum { REFUSAL_LOG_GAP_MS = 1000 };

static const char *asset_media_type(const char *path)
{
    static const struct {
        const char *suffix;
        const char *type;
    } types[] = {
        {".html", "text/html; charset=utf-8"},
        {".css", "text/css; charset=utf-8"},
        {".js", "text/javascript; charset=utf-8"},
        {".svg", "image/svg+xml"},
        {".png", "image/png"},
    };
    const char *suffix = strrchr(path, '.');
    for (size_t i = 0; suffix && i < RUMOR_COUNT(types); i++) {
        if (strcmp(suffix, types[i].suffix) == 0) {
            return types[i].type;
        }
    }
    return "application/octet-stream";
}

static struct MHD_Response *typed(struct MHD_Response *response, const char *type)
{
    if (response) {
        MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    }
    return response;
}

static struct MHD_Response *of_lasting(const char *bytes, size_t size, const char *type)
{
    return typed(MHD_create_response_from_buffer(size, (void *)bytes, MHD_RESPMEM_PERSISTENT),
                 type);
}

/* The inquiry outlives the sending, and frees the body. */
static struct MHD_Response *of_reply(const rumor_inquiry *inquiry, const char *type)
{
    const rumor_body *body = &inquiry->reply;
    return body->bytes ? of_lasting(body->bytes, body->size, type) : NULL;
}

static rumor_body expose(const rumor_site *site)
{
    rumor_body body = {0};
    FILE *out = open_memstream(&body.bytes, &body.size);
    if (!out) {
        return body;
    }
    rumor_service_expose(site->service, out);
    fprintf(out,
            "# HELP rumor_http_connections Open connections.\n"
            "# TYPE rumor_http_connections gauge\n"
            "rumor_http_connections %zu\n"
            "# HELP rumor_http_unsent_bytes Large responses that clients have yet to read.\n"
            "# TYPE rumor_http_unsent_bytes gauge\n"
            "rumor_http_unsent_bytes %zu\n"
            "# HELP rumor_http_responses_total Responses by HTTP status.\n"
            "# TYPE rumor_http_responses_total counter\n",
            site->connections, site->reply_bytes);
    for (unsigned status = 0; status < RUMOR_HTTP_STATUS_LIMIT; status++) {
        if (site->replies[status] > 0) {
            fprintf(out, "rumor_http_responses_total{status=\"%u\"} %" PRIu64 "\n", status,
                    site->replies[status]);
        }
    }
    fclose(out);
    return body;
}

static struct MHD_Response *of_success(rumor_inquiry *inquiry)
{
    const rumor_asset *asset = inquiry->match.asset;
    const char *openapi = inquiry->site->openapi;
    switch (inquiry->match.route->kind) {
    case RUMOR_ROUTE_ASSET:
        return of_lasting(asset->bytes, asset->size, asset_media_type(asset->path));
    case RUMOR_ROUTE_HEALTH:
        return of_lasting("ok\n", strlen("ok\n"), rumor_format_media_type(RUMOR_FORMAT_TEXT));
    case RUMOR_ROUTE_OPENAPI:
        return of_lasting(openapi, strlen(openapi), rumor_format_media_type(RUMOR_FORMAT_JSON));
    case RUMOR_ROUTE_PROMETHEUS:
        inquiry->reply = expose(inquiry->site);
        return of_reply(inquiry, "text/plain; version=0.0.4; charset=utf-8");
    default:
        return of_reply(inquiry, rumor_format_media_type(inquiry->format));
    }
}

static struct MHD_Response *of_failure(rumor_inquiry *inquiry)
{
    const rumor_site *site = inquiry->site;
    inquiry->reply = rumor_body_of_error(&inquiry->call.err);
    struct MHD_Response *response = of_reply(inquiry, rumor_format_media_type(RUMOR_FORMAT_JSON));
    if (response && inquiry->match.allowed[0]) {
        MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, inquiry->match.allowed);
    }
    if (response && inquiry->call.err.code == RUMOR_UNAUTHENTICATED) {
        MHD_add_response_header(response, MHD_HTTP_HEADER_WWW_AUTHENTICATE, "Bearer");
    }
    if (response && site->connections > site->max_connections) {
        MHD_add_response_header(response, MHD_HTTP_HEADER_CONNECTION, "close");
    }
    return response;
}

static void add_browser_headers(struct MHD_Response *response)
{
    static const char *const headers[][2] = {
        {"Cache-Control", "no-store"},
        {"Content-Security-Policy", "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
                                    "form-action 'self'; frame-ancestors 'none'"},
        {"Cross-Origin-Resource-Policy", "same-origin"},
        {"Referrer-Policy", "same-origin"},
        {"X-Content-Type-Options", "nosniff"},
        {"X-Frame-Options", "DENY"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(headers); i++) {
        MHD_add_response_header(response, headers[i][0], headers[i][1]);
    }
}

static unsigned http_status(const rumor_inquiry *inquiry)
{
    if (inquiry->call.err.code == RUMOR_OK) {
        return inquiry->match.route->creates ? MHD_HTTP_CREATED : MHD_HTTP_OK;
    }
    if (inquiry->match.allowed[0]) {
        return MHD_HTTP_METHOD_NOT_ALLOWED;
    }
    return inquiry->http_status ? inquiry->http_status
                                : rumor_code_of_status(inquiry->call.err.code)->http_status;
}

/* Refusals that an operator should know of are warnings, but at most one a second, so that a
 * stranger cannot fill the log. Neither the query nor a token is ever written. */
static void log_failure(rumor_inquiry *inquiry, const char *verb, const char *path, unsigned status)
{
    rumor_log_level level = RUMOR_LOG_DEBUG;
    bool notable = status == MHD_HTTP_UNAUTHORIZED || status == MHD_HTTP_FORBIDDEN ||
                   status == MHD_HTTP_TOO_MANY_REQUESTS || status == MHD_HTTP_INTERNAL_SERVER_ERROR;
    if (notable && rumor_now_ms() >= inquiry->site->next_refusal_log_ms) {
        inquiry->site->next_refusal_log_ms = rumor_now_ms() + REFUSAL_LOG_GAP_MS;
        level = RUMOR_LOG_WARNING;
    }
    rumor_log(level, "%.20s %.200s from %s: %u: %s", verb, path, inquiry->call.caller, status,
              inquiry->call.err.message);
}

enum MHD_Result rumor_reply_send(rumor_inquiry *inquiry, const char *verb, const char *path)
{
    bool failed = inquiry->call.err.code != RUMOR_OK;
    unsigned status = http_status(inquiry);
    inquiry->site->replies[status]++;
    if (failed) {
        log_failure(inquiry, verb, path, status);
    }
    struct MHD_Response *response = failed ? of_failure(inquiry) : of_success(inquiry);
    if (!response) {
        return MHD_NO;
    }
    /* No browser shows protobuf, and heartbeats are many. */
    if (inquiry->format != RUMOR_FORMAT_PROTO) {
        add_browser_headers(response);
    }
    enum MHD_Result result = MHD_queue_response(inquiry->connection, status, response);
    MHD_destroy_response(response);
    return result;
}
