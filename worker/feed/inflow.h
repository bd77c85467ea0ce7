/* The frames of one feed as they reach its recipient, within one epoch. */
#ifndef RUMOR_WORKER_FEED_INFLOW_H
#define RUMOR_WORKER_FEED_INFLOW_H

#include "worker/exchange/kit.h"
#include "worker/feed/records.h"

enum { RUMOR_MOST_SLOTS = 64 };

/* Zero is a closed one. Only inflow.c looks inside. */
typedef struct {
    const rumor_kit *kit;
    uint32_t peer;
    char *slots; /* pinned */
    size_t slot_count, frame_bytes;
    size_t oldest, in_flight;
    struct {
        rumor_ticket ticket;
        size_t bytes;
        bool ends_shipment;
    } awaited[RUMOR_MOST_SLOTS];
    rumor_manifest manifest;
    rumor_ticket manifest_ticket; /* 0 once it has come */
    uint32_t posted;              /* of its frames */
    uint64_t unlisted_frames;
} rumor_inflow;

/* It expects `frames`, which may be UINT64_MAX, and takes at most `bytes` of memory. */
rumor_status rumor_inflow_open(rumor_inflow *inflow, const rumor_kit *kit, uint32_t peer,
                               uint64_t frames, size_t frame_bytes, size_t bytes, rumor_error *err);
/* The link must have let go of its memory. */
void rumor_inflow_close(rumor_inflow *inflow);

typedef struct {
    const char *data; /* NULL if none has come */
    size_t bytes;
    bool ends_shipment;
} rumor_frame_in;

/* The oldest frame, which stays until it is released. */
rumor_status rumor_inflow_peek(rumor_inflow *inflow, rumor_frame_in *frame, rumor_error *err);
void rumor_inflow_release(rumor_inflow *inflow);
/* Whether any of the expected frames has yet to be released. */
bool rumor_inflow_has_more(const rumor_inflow *inflow);
/* What the next frame waits for, as of the last peek; 0 for nothing. */
rumor_ticket rumor_inflow_awaited(const rumor_inflow *inflow);
/* Whether the donor has no more frames on their way, as of the last peek. */
bool rumor_inflow_is_idle(const rumor_inflow *inflow);

#endif
