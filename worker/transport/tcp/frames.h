/* What a connection carries after its handshake: bursts of transfers, and notices.
 *
 * A frame's header is 16 bytes: its epoch (32 bits), the length of its burst (24), its kind (8) and
 * a number (64), all little-endian. A burst is bounded, so that a sender which abandons a transfer
 * owes little more of it, and its epoch tells the receiver to skip it. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_FRAMES_H
#define RUMOR_WORKER_TRANSPORT_TCP_FRAMES_H

#include <sys/uio.h>

#include "worker/transport/transport.h"

enum {
    RUMOR_FRAME_HEADER_BYTES = 16,
    RUMOR_BURST_BYTES = 256 << 10,
    RUMOR_FRAMES_A_CALL = 32,
};

typedef enum {
    RUMOR_FRAME_BURST, /* its number is the size of the whole transfer */
    /* These three take a connection into an epoch. */
    RUMOR_FRAME_ASK,     /* from the lower rank */
    RUMOR_FRAME_ANSWER,  /* from the higher */
    RUMOR_FRAME_CONFIRM, /* from the lower, which will now take no other */
    RUMOR_FRAME_LEAVE,
    RUMOR_FRAME_GRANT, /* its number is the credit for bursts since the epoch began */
    RUMOR_FRAME_CLAIM, /* its number is the credit that the sender's share of its wire is worth */
    RUMOR_FRAME_READY, /* its number is what the step's connection has posted receives for */
    RUMOR_FRAME_KINDS,
} rumor_frame_kind;

typedef struct {
    uint32_t epoch;
    uint32_t length;
    uint32_t kind;
    uint64_t number;
} rumor_frame;

void rumor_frame_encode(rumor_frame frame, uint8_t header[RUMOR_FRAME_HEADER_BYTES]);
rumor_frame rumor_frame_decode(const uint8_t header[RUMOR_FRAME_HEADER_BYTES]);

/* The credit that a transfer or a burst takes. An empty one too must wait for its receive. */
static inline uint64_t rumor_frame_cost(uint64_t bytes)
{
    return bytes > 0 ? bytes : 1;
}

/* The memory of one system call. */
typedef struct {
    struct iovec at[2 * RUMOR_FRAMES_A_CALL];
    size_t count, bytes;
    size_t skip; /* so much of what is added first has already moved */
} rumor_vectors;

void rumor_vectors_begin(rumor_vectors *vectors, size_t skip);
void rumor_vectors_add(rumor_vectors *vectors, void *base, size_t offset, size_t length);
/* Keep no more than the first so many bytes. */
void rumor_vectors_limit(rumor_vectors *vectors, uint64_t bytes);

#endif
