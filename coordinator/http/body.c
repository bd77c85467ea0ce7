#include "coordinator/http/body.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "common/macros.h"
#include "common/utf8.h"
#include "coordinator/plan/plan.h"
#include "proto/codes.h"
#include "proto/json.h"

enum { GZIP_WINDOW_BITS = 16 + MAX_WBITS, INFLATE_STEP_BYTES = 32 << 10 };

rumor_status rumor_body_check_size(size_t size, rumor_error *err)
{
    if (size > RUMOR_MAX_BODY_BYTES) {
        return rumor_fail(err, RUMOR_EXHAUSTED, "the request's body is over the limit of %d MiB",
                          RUMOR_MAX_BODY_BYTES >> 20);
    }
    return RUMOR_OK;
}

rumor_status rumor_body_append(rumor_body *body, const void *bytes, size_t size, rumor_error *err)
{
    if (size == 0) {
        return RUMOR_OK;
    }
    size_t total = body->size + size;
    RUMOR_TRY(rumor_body_check_size(total, err));
    if (!body->bytes || total > body->capacity) {
        size_t capacity = RUMOR_MAX(total, 2 * body->capacity);
        char *grown = realloc(body->bytes, capacity);
        if (!grown) {
            return rumor_fail_memory(err, "a request's body");
        }
        body->bytes = grown;
        body->capacity = capacity;
    }
    memcpy(body->bytes + body->size, bytes, size);
    body->size = total;
    return RUMOR_OK;
}

static rumor_status inflate_members(z_stream *stream, rumor_body *out, rumor_error *err)
{
    for (;;) {
        unsigned char step[INFLATE_STEP_BYTES];
        stream->next_out = step;
        stream->avail_out = sizeof step;
        int result = inflate(stream, Z_NO_FLUSH);
        if (result != Z_OK && result != Z_STREAM_END) {
            return rumor_fail(err, RUMOR_INVALID, "the body is not gzip: %s",
                              stream->msg ? stream->msg : "it ends too early");
        }
        RUMOR_TRY(rumor_body_append(out, step, sizeof step - stream->avail_out, err));
        if (result == Z_STREAM_END) {
            if (stream->avail_in == 0) {
                return RUMOR_OK;
            }
            inflateReset(stream);
        }
    }
}

static rumor_status inflate_body(const rumor_body *body, rumor_body *out, rumor_error *err)
{
    z_stream stream = {.next_in = (Bytef *)body->bytes, .avail_in = (uInt)body->size};
    if (inflateInit2(&stream, GZIP_WINDOW_BITS) != Z_OK) {
        return rumor_fail_memory(err, "a gzip stream");
    }
    rumor_status status = inflate_members(&stream, out, err);
    inflateEnd(&stream);
    return status;
}

rumor_status rumor_body_read(rumor_arena *arena, const rumor_body *body, bool gzipped,
                             rumor_format format, const ProtobufCMessageDescriptor *type, void *out,
                             rumor_error *err)
{
    rumor_body inflated = {0};
    rumor_status status = RUMOR_OK;
    /* Connect leaves an empty message uncompressed, whatever the header says. */
    if (gzipped && body->size > 0) {
        status = inflate_body(body, &inflated, err);
        body = &inflated;
    }
    const char *bytes = body->bytes ? body->bytes : "";
    if (status == RUMOR_OK) {
        status = format == RUMOR_FORMAT_PROTO
                     ? rumor_proto_parse(arena, type, bytes, body->size, out, err)
                     : rumor_json_parse(arena, type, bytes, body->size, out, err);
    }
    free(inflated.bytes);
    return status;
}

static rumor_body of_text(char *text)
{
    return (rumor_body){.bytes = text, .size = text ? strlen(text) : 0};
}

static rumor_body pack(const void *message)
{
    /* One more, since an empty message must not look like a failure. */
    rumor_body body = {.bytes = malloc(protobuf_c_message_get_packed_size(message) + 1)};
    if (body.bytes) {
        body.size = protobuf_c_message_pack(message, (uint8_t *)body.bytes);
    }
    return body;
}

static rumor_body draw_plan(const Rumor__V1__Plan *plan, rumor_format format)
{
    rumor_body body = {0};
    FILE *out = open_memstream(&body.bytes, &body.size);
    if (out) {
        (format == RUMOR_FORMAT_DOT ? rumor_plan_write_dot : rumor_plan_write_text)(plan, out);
        fclose(out);
    }
    return body;
}

rumor_status rumor_body_write(const void *message, rumor_format format, rumor_body *out,
                              rumor_error *err)
{
    if (format == RUMOR_FORMAT_JSON) {
        bool is_plan =
            ((const ProtobufCMessage *)message)->descriptor == &rumor__v1__plan__descriptor;
        *out = of_text(is_plan ? rumor_plan_print_json(message, false)
                               : rumor_json_print(message, false));
    } else if (format == RUMOR_FORMAT_MANIFEST) {
        *out = of_text(strdup(((const Rumor__V1__Manifest *)message)->document));
    } else {
        *out = format == RUMOR_FORMAT_PROTO ? pack(message) : draw_plan(message, format);
    }
    return out->bytes ? RUMOR_OK : rumor_fail_memory(err, "the response");
}

/* A message may quote a header, which need not be UTF-8. */
static json_t *as_string(const rumor_error *err)
{
    json_t *string = json_string(err->message);
    if (string) {
        return string;
    }
    rumor_error ascii = *err;
    rumor_utf8_keep_ascii(ascii.message);
    return json_string(ascii.message);
}

rumor_body rumor_body_of_error(const rumor_error *err)
{
    json_t *json = json_pack("{s:s, s:o}", "code", rumor_code_of_status(err->code)->name, "message",
                             as_string(err));
    rumor_body body = of_text(json_dumps(json, JSON_COMPACT));
    json_decref(json);
    return body;
}

const char *rumor_format_media_type(rumor_format format)
{
    static const char *const types[] = {
        [RUMOR_FORMAT_JSON] = "application/json",
        [RUMOR_FORMAT_PROTO] = "application/proto",
        [RUMOR_FORMAT_TEXT] = "text/plain; charset=utf-8",
        [RUMOR_FORMAT_DOT] = "text/vnd.graphviz; charset=utf-8",
        [RUMOR_FORMAT_MANIFEST] = "application/json",
    };
    return types[format];
}
