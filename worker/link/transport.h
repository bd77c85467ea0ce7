/* What a backend supplies to move bytes between ranks. Only `create`, `destroy`, `share_gpu` and
 * `wake` are called from outside the transport thread. */
#ifndef RUMOR_WORKER_LINK_TRANSPORT_H
#define RUMOR_WORKER_LINK_TRANSPORT_H

#include "worker/link/link.h"

enum { RUMOR_MAX_PARTS = 8, RUMOR_OPERATION_HEADER_BYTES = 16 };

/* A transfer on its way. */
typedef struct rumor_operation {
    rumor_transfer transfer;
    size_t slot; /* the peer's place in the assignment's peers */
    bool done;   /* set by the transport, which then forgets the operation */
    /* The transport's own, until it is done. */
    struct rumor_operation *next;
    uint8_t header[RUMOR_OPERATION_HEADER_BYTES];
} rumor_operation;

typedef struct {
    void *data;
    size_t count;
    size_t element_bytes;
    bool on_host;
    rumor_reduction reduction;
} rumor_payload;

/* An all-reduce, or an all-gather of one part. */
typedef struct {
    bool reduces;
    rumor_payload parts[RUMOR_MAX_PARTS];
    size_t count;
} rumor_collective;

typedef struct {
    bool up;          /* every peer has answered */
    int32_t peer;     /* at the other end of a failure, else one that has not answered; if known */
    bool is_starting; /* all are connected, and the transport itself limits the time for the rest */
    bool is_hopeless; /* as in rumor_link_state */
} rumor_transport_report;

typedef struct rumor_roster rumor_roster;
typedef rumor_status rumor_start(void *self, rumor_operation *operations, size_t count,
                                 rumor_error *err);

typedef struct {
    /* Work may be started while earlier work is in flight. */
    bool concurrent;
    /* An abort may let the peer's side of a transfer end as done, with wrong data: NCCL's aborted
     * kernel skips its copies, but still tells the peer that they were made. */
    bool aborts_look_done;

    /* `options` outlives the transport. A failed `create` leaves something for `destroy`, which
     * accepts NULL. */
    rumor_status (*create)(const rumor_link_options *options, void **self, rumor_error *err);
    void (*destroy)(void *self);
    void (*share_gpu)(void *self); /* may be NULL */

    /* Fill in the address and, if asked, the bootstrap data. */
    rumor_status (*prepare)(void *self, bool makes_bootstrap, rumor_link_state *state,
                            rumor_error *err);
    /* Begin to connect. The roster lives until `close`. */
    rumor_status (*open)(void *self, const rumor_roster *roster, rumor_error *err);
    /* After a failure: forget all operations and stop touching their buffers. */
    void (*halt)(void *self);
    /* Halt, and give up everything of the epoch. Both may be repeated. */
    void (*close)(void *self);

    rumor_start *start;
    /* May be NULL. Run a collective of all the epoch's members, or of the roster's group, in the
     * backend's own way; the parts of an all-gather are equal. `operations` only stand for it, and
     * become done with it. A group's may be started while one set of transfers is in flight. */
    rumor_status (*start_collective)(void *self, const rumor_collective *collective, bool in_group,
                                     rumor_operation *operations, size_t count, rumor_error *err);
    /* Needed with `start_collective` or `aborts_look_done`. Start small transfers of host memory
     * that pair up only with other signals, wait for nothing in flight, and are never wrong. */
    rumor_start *signal;
    /* Do a bounded amount of work, without waiting for any peer. */
    rumor_status (*progress)(void *self, rumor_transport_report *report, rumor_error *err);

    /* Sleep until `progress` may have something to do, `wake` is called, or the time is up. A
     * `wake` that came since the last `sleep` counts. */
    void (*sleep)(void *self, int64_t limit_us);
    void (*wake)(void *self);
} rumor_transport;

extern const rumor_transport rumor_tcp_transport, rumor_gpu_transport;

/* How long to sleep between looks at a GPU that has been busy for `waited_seconds`: short at first,
 * and never adding more than a sixteenth to a long wait. */
static inline int64_t rumor_poll_interval_us(double waited_seconds)
{
    double interval_us = waited_seconds * 1e6 / 16;
    if (interval_us > 1000) {
        return 1000;
    }
    return interval_us > 10 ? (int64_t)interval_us : 10;
}

#endif
