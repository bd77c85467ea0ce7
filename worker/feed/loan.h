/* A *loan* brings one worker's weights to another that wants the mean, in the background queue.
 *
 * The *borrower* sends an order, and the *lender* each piece from that one on, in fp32. A piece is
 * a run of chunks, after one float that says what it counts for. */
#ifndef RUMOR_WORKER_FEED_LOAN_H
#define RUMOR_WORKER_FEED_LOAN_H

#include "common/macros.h"
#include "worker/exchange/kit.h"
#include "worker/feed/sizes.h"

typedef struct {
    uint32_t first_piece;
    uint32_t step; /* the borrower's */
} rumor_loan_order;

/* The same on both ends. */
typedef struct {
    uint32_t rank;
    /* The weights as a flat buffer; NULL while they are in the tensors. */
    const float *aside;
    float share; /* 1, or 0 for weights that should be in no mean */
} rumor_loan_party;

static inline uint32_t rumor_loan_piece_chunks(void)
{
    return RUMOR_MAX(rumor_feed_get_sizes()->piece_bytes / sizeof(float) / RUMOR_CHUNK, 1U);
}

/* Room for any piece. */
static inline size_t rumor_loan_slot_floats(void)
{
    return 1 + (size_t)rumor_loan_piece_chunks() * RUMOR_CHUNK;
}

static inline uint32_t rumor_loan_pieces(const rumor_kit *kit)
{
    uint32_t chunks = rumor_loan_piece_chunks();
    return (rumor_engine_chunk_count(kit->optimizer) + chunks - 1) / chunks;
}

static inline rumor_range rumor_loan_range(const rumor_kit *kit, uint32_t piece)
{
    uint32_t first = piece * rumor_loan_piece_chunks();
    uint32_t left = rumor_engine_chunk_count(kit->optimizer) - first;
    return rumor_engine_chunks(kit->optimizer, first, RUMOR_MIN(left, rumor_loan_piece_chunks()));
}

/* How many pieces of each loan may be on their way, if all together may take `window_bytes`. */
static inline uint32_t rumor_loan_slots(const rumor_kit *kit, size_t window_bytes, size_t loans)
{
    size_t slots = window_bytes / loans / (rumor_loan_slot_floats() * sizeof(float));
    return (uint32_t)RUMOR_MAX(RUMOR_MIN(slots, rumor_loan_pieces(kit)), 2U);
}

static inline rumor_status rumor_loan_post(const rumor_kit *kit, uint32_t peer, bool is_send,
                                           void *data, size_t bytes, rumor_ticket *ticket,
                                           rumor_error *err)
{
    rumor_transfer transfer = {peer, is_send, true, data, bytes};
    return rumor_channel_post_background(kit->channel, &transfer, 1, ticket, err);
}

/* Sleep for at most `timeout_ms`. */
static inline rumor_status rumor_loan_poll(const rumor_kit *kit, rumor_ticket ticket,
                                           int64_t timeout_ms, bool *is_done, rumor_error *err)
{
    rumor_status status =
        rumor_link_wait(rumor_channel_link(kit->channel), ticket, timeout_ms, NULL);
    *is_done = status == RUMOR_OK;
    return status == RUMOR_INTERRUPTED ? rumor_channel_interrupt(kit->channel, err) : RUMOR_OK;
}

#endif
