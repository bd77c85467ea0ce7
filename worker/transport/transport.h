/* A way to move bytes between ranks. Only `create`, `destroy` and `share_gpu` are called from
 * outside the transport thread, and no call waits for a peer.
 *
 * One transport is the *base*. It reaches every peer, tells which one is lost, and carries signals.
 * The others open once it is up, one after the other, from the table's end to its start. */
#ifndef RUMOR_WORKER_TRANSPORT_TRANSPORT_H
#define RUMOR_WORKER_TRANSPORT_TRANSPORT_H

#include <rumor/v1/worker.pb-c.h>
#include <sys/socket.h>

#include "worker/backend/device.h"
#include "worker/transport/poller.h"
#include "worker/transport/transfer.h"

enum { RUMOR_MAX_PARTS = 8, RUMOR_MAX_TRANSPORTS = 4 };

/* Transfers pair up only within one of these. */
typedef enum { RUMOR_STEP_QUEUE, RUMOR_BACKGROUND_QUEUE, RUMOR_QUEUES } rumor_queue_kind;

/* A transfer on its way. */
typedef struct rumor_operation {
    rumor_transfer transfer;
    rumor_queue_kind queue;
    size_t slot; /* the peer's place in the assignment's peers */
    /* The transport's. It forgets an operation that is done. */
    bool done;
    size_t moved_bytes; /* may stay 0 */
    struct rumor_operation *next;
} rumor_operation;

typedef struct {
    void *data;
    size_t count;
    size_t element_bytes;
    bool on_host;
    rumor_reduce_kind reduction;
} rumor_payload;

/* An all-reduce, or an all-gather of one part. */
typedef struct {
    bool reduces;
    rumor_payload parts[RUMOR_MAX_PARTS];
    size_t count;
} rumor_collective;

typedef struct {
    rumor_device device;
    uint32_t rank;
    uint64_t machine; /* as in Peer */
    const char *advertise;
    const uint8_t *secret;
    size_t secret_size;
    int64_t timeout_ms;
    /* The bytes that the background earns for each of the step's, while both want the wire. */
    const _Atomic double *background_share;
    rumor_poller *poller;               /* where the transport thread sleeps */
    void (*wake)(rumor_poller *poller); /* rumor_poller_wake, for a transport in another library */
} rumor_transport_options;

/* Both ends get the same answer. */
static inline bool rumor_shares_machine(const rumor_transport_options *options,
                                        const Rumor__V1__Peer *peer)
{
    return options->machine != 0 && options->machine == peer->machine;
}

/* Start *signals*: small transfers of host memory by the base, in the step's queue. */
typedef void rumor_signal(void *context, rumor_operation *operations, size_t count);

/* A connection of the base, as this worker's kernel sees it. */
typedef struct {
    struct sockaddr_storage own, other;
} rumor_connection_ends;

/* The members of one communicator. With fewer than two there is none. */
typedef struct {
    uint32_t size, index;
    uint8_t bootstrap[RUMOR_BOOTSTRAP_BYTES];
    const uint32_t *indices; /* by slot, of the peers that it carries; NULL in a group */
} rumor_crew;

typedef struct {
    const Rumor__V1__Assignment *assignment;
    const bool *carries; /* by slot: it `reaches` the peer */
    /* For agreeing with peers, until it reports that it is up. By then all that it started must be
     * done, and have paired up with the signals of the same transport at the other end. */
    rumor_signal *signal;
    void *context;
    /* If it moves device memory: those who may use it together (see worker/link/site.h), and among
     * them the ranks that share gradients at every step. */
    const rumor_crew *site, *group;
} rumor_transport_epoch;

typedef struct {
    bool up;           /* every peer has answered */
    int32_t peer;      /* at the other end of a failure, else one that has not answered; if known */
    bool has_measured; /* `speed` has news */
    rumor_unreached unreached; /* when the base fails to connect */
} rumor_transport_report;

typedef struct {
    const char *name;
    Rumor__V1__PeerRoute route; /* unless it is the base */
    /* Work may be started while earlier work is in flight. */
    bool concurrent;
    /* An abort may let the peer's side of a transfer end as done, with wrong data: NCCL's aborted
     * kernel skips its copies, but still tells the peer that they were made. */
    bool aborts_look_done;
    /* It reaches the near peers of its site. Any other transport is given host memory alone, and
     * the background's transfers too. */
    bool moves_device_memory;

    /* `options` outlives the transport. A failed `create` leaves something for `destroy`, which
     * accepts NULL. */
    rumor_status (*create)(const rumor_transport_options *options, void **self, rumor_error *err);
    void (*destroy)(void *self);
    /* Begin to connect. What the fields of `epoch` point to lives until `close`. */
    rumor_status (*open)(void *self, const rumor_transport_epoch *epoch, rumor_error *err);
    /* Forget all operations, stop touching their buffers, and leave the epoch. May be repeated. */
    void (*close)(void *self);
    void (*start)(void *self, rumor_operation *operations, size_t count);
    /* Do a bounded amount of work. RUMOR_PRECONDITION means that no peer can be the cause. The
     * base's is called between epochs too, and does not fail then. */
    rumor_status (*advance)(void *self, rumor_transport_report *report, rumor_error *err);

    /* The base has these three. Both ends of a pair describe the same connection. */
    rumor_connection_ends (*ends)(void *self, size_t slot);
    const char *(*address)(void *self);
    /* As `close`, after a failure, except that peers are not told: they would blame this worker. */
    void (*halt)(void *self);

    /* The rest may be NULL. */

    /* Whether it can be this peer's route, if not always. Both ends must get the same answer. */
    bool (*reaches)(void *self, const Rumor__V1__Peer *peer);
    /* Once it is up: whether it does carry a peer that it reaches. If not, the next in the table
     * does. Both ends must get the same answer. */
    bool (*has_connected)(void *self, size_t slot);
    /* How soon `advance` is due even if nothing wakes the poller. */
    int64_t (*longest_sleep_us)(void *self);
    /* What it has measured. Without it, the link times its postings. */
    rumor_route_speed (*speed)(void *self, size_t slot);
    /* For a site or a group. This process must live until all its members have opened. */
    rumor_status (*make_bootstrap)(uint8_t bootstrap[RUMOR_BOOTSTRAP_BYTES], rumor_error *err);
    /* Told of a failure to get ready for which no peer is to blame: whether a new epoch would not
     * help either. If so it adds to `err` what may. */
    bool (*gives_up)(void *self, rumor_status status, rumor_error *err);
    /* Run a collective of all the epoch's members, or of the group, in its own way; the parts of an
     * all-gather are equal. `operations` only stand for it, and become done with it. A group's may
     * be started while one set of transfers is in flight. */
    void (*start_collective)(void *self, const rumor_collective *collective, bool in_group,
                             rumor_operation *operations, size_t count);
    void (*share_gpu)(void *self);
} rumor_transport;

extern const rumor_transport rumor_tcp_transport;
RUMOR_API extern const rumor_transport rumor_nccl_transport; /* in librumor-cuda.so */

/* The transports of a worker on this device: the best first, and the base last. */
rumor_status rumor_transport_table(const rumor_device *device,
                                   const rumor_transport *table[RUMOR_MAX_TRANSPORTS],
                                   size_t *count, rumor_error *err);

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
