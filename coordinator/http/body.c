#include "coordinator/http/body.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "common/macros.h"
#include "common/utf8.h"
#include "coordinator/plan/plan.h"
#include "coordinator/service/metric_table.h"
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

static bool append(rumor_body *body, const void *bytes, size_t size)
{
    size_t total = body->size + size;
    if (!body->bytes || total > body->capacity) {
        /* One more, since an empty body must not look like a failure. */
        size_t capacity = RUMOR_MAX(total + 1, 2 * body->capacity);
        char *grown = realloc(body->bytes, capacity);
        if (!grown) {
            return false;
        }
        body->bytes = grown;
        body->capacity = capacity;
    }
    memcpy(body->bytes + body->size, bytes, size);
    body->size = total;
    return true;
}

rumor_status rumor_body_append(rumor_body *body, const void *bytes, size_t size, rumor_error *err)
{
    RUMOR_TRY(rumor_body_check_size(body->size + size, err));
    return append(body, bytes, size) ? RUMOR_OK : rumor_fail_memory(err, "a request's body");
}

/* It stops early, with RUMOR_EXHAUSTED, once `out` is past the limit. */
static rumor_status inflate_members(z_stream *stream, size_t limit, rumor_body *out,
                                    rumor_error *err)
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
        if (out->size > limit) {
            return RUMOR_EXHAUSTED;
        }
        if (result == Z_STREAM_END) {
            if (stream->avail_in == 0) {
                return RUMOR_OK;
            }
            inflateReset(stream);
        }
    }
}

static rumor_status inflate_body(const rumor_body *body, size_t limit, rumor_body *out,
                                 rumor_error *err)
{
    z_stream stream = {.next_in = (Bytef *)body->bytes, .avail_in = (uInt)body->size};
    if (inflateInit2(&stream, GZIP_WINDOW_BITS) != Z_OK) {
        return rumor_fail_memory(err, "a gzip stream");
    }
    rumor_status status = inflate_members(&stream, limit, out, err);
    inflateEnd(&stream);
    return status;
}

bool rumor_body_inflate_small(rumor_body *body, size_t limit)
{
    rumor_body inflated = {0};
    if (body->size > limit || inflate_body(body, limit, &inflated, NULL) != RUMOR_OK) {
        free(inflated.bytes);
        return false;
    }
    free(body->bytes);
    *body = inflated;
    return true;
}

rumor_status rumor_body_read(rumor_arena *arena, const rumor_body *body, bool gzipped,
                             rumor_format format, const ProtobufCMessageDescriptor *type, void *out,
                             rumor_error *err)
{
    rumor_body inflated = {0};
    rumor_status status = RUMOR_OK;
    /* Connect leaves an empty message uncompressed, whatever the header says. */
    if (gzipped && body->size > 0) {
        status = inflate_body(body, RUMOR_MAX_BODY_BYTES, &inflated, err);
        body = &inflated;
    }
    const char *bytes = body->bytes ? body->bytes : "";
    arena->limit_bytes = RUMOR_MAX_REQUEST_BYTES;
    if (status == RUMOR_OK) {
        status = format == RUMOR_FORMAT_PROTO
                     ? rumor_proto_parse(arena, type, bytes, body->size, out, err)
                     : rumor_json_parse(arena, type, bytes, body->size, out, err);
    }
    arena->limit_bytes = 0;
    free(inflated.bytes);
    if (arena->refusal == RUMOR_ARENA_OVER_LIMIT) {
        return rumor_fail(err, RUMOR_EXHAUSTED,
                          "the request has too many values: they take more than %d MiB to hold",
                          RUMOR_MAX_REQUEST_BYTES >> 20);
    }
    return status;
}

static rumor_body of_text(char *text)
{
    return (rumor_body){.bytes = text, .size = text ? strlen(text) : 0};
}

typedef struct {
    rumor_body body;
    bool is_too_large;
} reply_sink;

static ssize_t add_to_reply(void *context, const char *bytes, size_t size)
{
    reply_sink *sink = context;
    sink->is_too_large |= sink->body.size + size > RUMOR_MAX_REPLY_BYTES;
    return !sink->is_too_large && append(&sink->body, bytes, size) ? (ssize_t)size : 0;
}

static bool pack(const void *message, reply_sink *sink)
{
    size_t size = protobuf_c_message_get_packed_size(message);
    sink->is_too_large = size > RUMOR_MAX_REPLY_BYTES;
    /* One more, since an empty message must not look like a failure. */
    sink->body.bytes = sink->is_too_large ? NULL : malloc(size + 1);
    if (sink->body.bytes) {
        sink->body.size = protobuf_c_message_pack(message, (uint8_t *)sink->body.bytes);
    }
    return sink->body.bytes != NULL;
}

static bool print(const void *message, rumor_format format, reply_sink *sink)
{
    FILE *out = fopencookie(sink, "w", (cookie_io_functions_t){.write = add_to_reply});
    if (!out) {
        return false;
    }
    bool done = true;
    if (format == RUMOR_FORMAT_MANIFEST) {
        fputs(((const Rumor__V1__Manifest *)message)->document, out);
    } else if (format == RUMOR_FORMAT_CSV) {
        done = rumor_metric_write_csv(message, out);
    } else if (format != RUMOR_FORMAT_JSON) {
        (format == RUMOR_FORMAT_DOT ? rumor_plan_write_dot : rumor_plan_write_text)(message, out);
    } else if (((const ProtobufCMessage *)message)->descriptor == &rumor__v1__plan__descriptor) {
        done = rumor_plan_write_json(message, false, out);
    } else {
        done = rumor_json_stream(message, false, out);
    }
    done &= !ferror(out);
    return fclose(out) == 0 && done;
}

rumor_status rumor_body_write(const void *message, rumor_format format, rumor_body *out,
                              rumor_error *err)
{
    reply_sink sink = {0};
    if (format == RUMOR_FORMAT_PROTO ? pack(message, &sink) : print(message, format, &sink)) {
        *out = sink.body;
        return RUMOR_OK;
    }
    free(sink.body.bytes);
    return sink.is_too_large
               ? rumor_fail(err, RUMOR_EXHAUSTED,
                            "the response is over the limit of %d MiB; ask for a page of it, or "
                            "for another format",
                            RUMOR_MAX_REPLY_BYTES >> 20)
               : rumor_fail_memory(err, "the response");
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
        [RUMOR_FORMAT_CSV] = "text/csv; charset=utf-8",
        [RUMOR_FORMAT_MANIFEST] = "application/json",
    };
    return types[format];
}
