#include "proto/tail.h"

#include <string.h>
#include <unistd.h>

enum { DROPPED_AT_ONCE = RUMOR_TAIL_BYTES / 8 };

static void erase_line(rumor_tail *tail)
{
    const char *newline = memrchr(tail->bytes, '\n', tail->size);
    tail->size = newline ? (size_t)(newline + 1 - tail->bytes) : 0;
}

static void drop_oldest(rumor_tail *tail)
{
    const char *start = tail->bytes + DROPPED_AT_ONCE;
    const char *newline = memchr(start, '\n', DROPPED_AT_ONCE);
    start = newline ? newline + 1 : start;
    tail->size -= (size_t)(start - tail->bytes);
    memmove(tail->bytes, start, tail->size);
}

/* A nested bar is drawn on a new line, and then the cursor goes up again. */
static void follow_cursor_up(rumor_tail *tail)
{
    static const char up[] = "\033[A";
    size_t length = strlen(up);
    if (tail->size >= length && memcmp(tail->bytes + tail->size - length, up, length) == 0) {
        erase_line(tail);
        if (tail->size > 0) {
            tail->size--;
            tail->newlines--;
        }
    }
}

void rumor_tail_add(rumor_tail *tail, const char *bytes, size_t size)
{
    for (const char *next = bytes; next < bytes + size; next++) {
        if (tail->has_returned && *next != '\r' && *next != '\n') {
            erase_line(tail);
        }
        tail->has_returned = *next == '\r';
        if (tail->has_returned) {
            continue;
        }
        if (tail->size == sizeof tail->bytes) {
            drop_oldest(tail);
        }
        tail->bytes[tail->size++] = *next;
        tail->newlines += *next == '\n';
        if (*next == 'A') {
            follow_cursor_up(tail);
        }
    }
}

rumor_status rumor_tail_send(rumor_client *client, const char *job, const rumor_tail *tail,
                             Rumor__V1__SendLogRequest request, int64_t timeout_ms,
                             rumor_arena *arena, Rumor__V1__SendLogResponse **response,
                             rumor_error *err)
{
    Rumor__V1__Identity identity = RUMOR__V1__IDENTITY__INIT;
    identity.job = (char *)job;
    identity.release = RUMOR_VERSION;
    request.identity = &identity;
    char host[256] = "";
    (void)gethostname(host, sizeof host - 1);
    request.host = host;
    if (tail) {
        request.tail = (ProtobufCBinaryData){tail->size, (uint8_t *)tail->bytes};
        request.newlines = tail->newlines;
    }
    return rumor_client_call(client, "SendLog", &request, timeout_ms, arena, (void *)response, err);
}
