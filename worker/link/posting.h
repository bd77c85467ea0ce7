/* What one call queues: transfers, or a collective. A value that passes from the thread that posts
 * it to the transport thread, and each part says who writes it. */
#ifndef RUMOR_WORKER_LINK_POSTING_H
#define RUMOR_WORKER_LINK_POSTING_H

#include <stdatomic.h>

#include "worker/link/circulant.h"
#include "worker/link/link.h"

/* What a signal of confirmation stands for, and what it brings. */
typedef struct {
    uint64_t bytes;
    double seconds;
} rumor_receipt;

typedef struct rumor_posting {
    /* The queue's. */
    struct rumor_posting *next;
    rumor_ticket ticket;
    void *event; /* marks the caller's work that comes first; NULL in the background */
    size_t capacity;

    /* The poster's until it is queued, and then the transport thread's. */
    rumor_operation *operations;
    rumor_receipt *receipts; /* one for each */
    size_t count;
    bool is_collective;
    bool in_group; /* a collective of the group, which has a communicator */
    bool wants_confirmation;
    rumor_preparation preparation; /* its `run` is NULL if there is none */
    rumor_circulant circulant;

    /* The marked work is done: a fact, which whoever sees it first may note. */
    atomic_bool is_reached;

    /* The transport thread's. Waiters read the first two. */
    _Atomic int32_t pending; /* a rank that it waits for */
    _Atomic uint64_t moved_bytes;
    struct rumor_posting *next_running;
    size_t finished;         /* operations before this one are done */
    uint64_t finished_bytes; /* theirs, and those of earlier hops */
    bool has_hops;           /* runs the circulant, as opposed to one set of operations */
    uint32_t hop;
    uint32_t confirmations; /* begun, after the last hop */
    double started_seconds, took_seconds;
    bool won_vote; /* see turns.c */
} rumor_posting;

#endif
