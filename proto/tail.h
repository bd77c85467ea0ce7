/* The end of what a worker's process has printed, and sending it to the coordinator. */
#ifndef RUMOR_PROTO_TAIL_H
#define RUMOR_PROTO_TAIL_H

#include <rumor/v1/logs.pb-c.h>

#include "proto/client.h"

enum { RUMOR_TAIL_BYTES = 16 << 10 };

/* Zero is empty, and it may be copied by assignment. */
typedef struct {
    uint64_t newlines;
    bool has_returned; /* the next character redraws the line */
    size_t size;
    char bytes[RUMOR_TAIL_BYTES];
} rumor_tail;

/* Any bytes, in any pieces. Of a progress bar it keeps only the last state. */
void rumor_tail_add(rumor_tail *tail, const char *bytes, size_t size);

/* One attempt. The caller sets the request's `process_id`, `rank`, `pid` and ending; this adds the
 * identity, the host and `tail`, which may be NULL. `*response` is in the arena. */
rumor_status rumor_tail_send(rumor_client *client, const char *job, const rumor_tail *tail,
                             Rumor__V1__SendLogRequest request, int64_t timeout_ms,
                             rumor_arena *arena, Rumor__V1__SendLogResponse **response,
                             rumor_error *err);

#endif
