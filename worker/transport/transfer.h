/* What the link's callers and the transports both speak of. */
#ifndef RUMOR_WORKER_TRANSPORT_TRANSFER_H
#define RUMOR_WORKER_TRANSPORT_TRANSFER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    RUMOR_NO_RANK = -1,
    RUMOR_ADDRESS_BYTES = 512, /* for all of a worker's addresses */
    RUMOR_BOOTSTRAP_BYTES = 128,
    RUMOR_MOST_UNREACHED = 64,
};

/* The peers with which no connection has been made, in rank order. */
typedef struct {
    uint32_t ranks[RUMOR_MOST_UNREACHED];
    size_t count;
} rumor_unreached;

typedef struct {
    uint32_t peer; /* a rank among the assignment's peers */
    bool is_send;
    bool on_host; /* `data` is host memory even on a GPU; both ends must agree */
    void *data;
    size_t bytes; /* both ends must agree; may be 0 */
} rumor_transfer;

typedef enum {
    RUMOR_SUM_FLOATS,       /* fp32 on the device */
    RUMOR_SUM_HOST_DOUBLES, /* small */
    RUMOR_MAX_HOST_DOUBLES, /* small; a NaN loses to any number */
} rumor_reduce_kind;

/* Each is 0 until it has been measured. */
typedef struct {
    double bytes_per_second;   /* to the peer, while there is something to send and it is awaited */
    double round_trip_seconds; /* with empty queues */
} rumor_route_speed;

#endif
