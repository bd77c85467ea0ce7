/* The frames of one feed at its donor, from when they are filled until they have been applied. */
#ifndef RUMOR_WORKER_FEED_OUTFLOW_H
#define RUMOR_WORKER_FEED_OUTFLOW_H

#include "worker/exchange/kit.h"
#include "worker/feed/records.h"

/* Set the first four fields, and zero the rest. */
typedef struct {
    const rumor_kit *kit;
    uint32_t peer;
    size_t frame_bytes;
    size_t most_frames;
    /* Read only. */
    uint64_t filled_frames; /* ever */
    /* Private. */
    uint64_t applied_frames;
    size_t frame_count;
    struct rumor_frame_block *blocks;
    struct rumor_out_frame *spare, *oldest, *newest, *unsent;
    bool newest_is_open;
    rumor_ticket last_ticket;
} rumor_outflow;

/* The link must have let go of the frames. It is then as new. */
void rumor_outflow_clear(rumor_outflow *outflow);

/* Pinned room for the bytes of a record that is appended; NULL while all frames are taken. */
void *rumor_outflow_append(rumor_outflow *outflow, rumor_record record);
/* The part of its frames that is taken, from 0 to 1. */
double rumor_outflow_fullness(const rumor_outflow *outflow);
bool rumor_outflow_is_empty(const rumor_outflow *outflow);

/* Wait for the stream, and send what has not been sent in this epoch. */
rumor_status rumor_outflow_send(rumor_outflow *outflow, void *stream, rumor_error *err);
rumor_status rumor_outflow_await_sent(rumor_outflow *outflow, rumor_error *err);
void rumor_outflow_note_applied(rumor_outflow *outflow, uint64_t frames);
/* In a new epoch, all that has not been applied is to be sent again. */
void rumor_outflow_rewind(rumor_outflow *outflow);

#endif
