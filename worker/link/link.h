/* The transport thread: the only one that touches sockets or NCCL.
 *
 * The control thread moves it from epoch to epoch and is never blocked by it. The training thread
 * queues transfers and collectives, in the same order on all ranks. What one call queues is a
 * *posting*. There is a queue for the step and one for the background, and each peer has a *route*:
 * the transport that carries the step's bytes to it. */
#ifndef RUMOR_WORKER_LINK_LINK_H
#define RUMOR_WORKER_LINK_LINK_H

#include <rumor/v1/worker.pb-c.h>

#include "worker/backend/device.h"
#include "worker/transport/transfer.h"

typedef struct rumor_link rumor_link;

typedef struct {
    rumor_device device;
    uint32_t rank;
    uint64_t machine;      /* as in Peer */
    const char *advertise; /* a host, or host:port where peers must use another port */
    const uint8_t *secret; /* the job's; a connection that cannot prove it is closed */
    size_t secret_size;
    /* For connecting, and for a connection whose other end has stopped acknowledging. A peer that
     * is merely slow to post is no failure. */
    int64_t timeout_ms;
    int64_t nccl_timeout_ms; /* for NCCL to start, once connected; `timeout_ms` if that is longer */
    /* Called on the transport thread, with no lock held, when the phase has changed. */
    void (*changed)(void *context);
    void *context;
} rumor_link_options;

/* It leaves the GPU untouched: starting one takes seconds, and the caller's lease is running. */
rumor_status rumor_link_create(const rumor_link_options *options, rumor_link **out,
                               rumor_error *err);
/* Aborts whatever is in flight. Accepts NULL, and does nothing in a forked child. */
void rumor_link_destroy(rumor_link *link);

/* Another worker of the job already uses this one's GPU, and need not be told. On any thread,
 * before the first rumor_link_open. Later, or on the CPU, it does nothing. */
void rumor_link_share_gpu(rumor_link *link);

typedef enum {
    RUMOR_LINK_RESETTING, /* aborting the previous epoch */
    RUMOR_LINK_READY,     /* has its address, and waits for rumor_link_open */
    RUMOR_LINK_OPENING,
    RUMOR_LINK_UP, /* every peer has answered */
    RUMOR_LINK_FAILED,
} rumor_link_phase;

typedef struct {
    uint32_t epoch;
    rumor_link_phase phase;
    char address[RUMOR_ADDRESS_BYTES];
    int32_t failed_peer; /* FAILED: the rank at the other end, or RUMOR_NO_RANK */
    bool is_hopeless;    /* FAILED: NCCL has never worked here, and a new epoch will not help */
    rumor_unreached unreached; /* FAILED: empty unless it failed to connect */
    rumor_error failure;
} rumor_link_state;

/* These three return at once, on any thread. */

/* Abort the current epoch and get ready for this one, or for none if it is 0. The peers' links fail
 * unless they do the same. TCP connections stay, for an epoch with the same peers. */
void rumor_link_reset(rumor_link *link, uint32_t epoch);
/* Connect to the assignment's peers. Keeps a copy. Ignored unless READY for that epoch. */
rumor_status rumor_link_open(rumor_link *link, const Rumor__V1__Assignment *assignment,
                             rumor_error *err);
void rumor_link_get_state(rumor_link *link, rumor_link_state *state);

/* What follows is for the training thread. None of it allocates once its queues have grown. */

/* 0 is a ticket that is always done. Within a queue, a later one is greater. */
typedef uint64_t rumor_ticket;

/* Queue one posting, whose transfers progress together once the work now on `stream` is done. Sends
 * and receives between two ranks pair up in the order they were posted. A posting may have to wait
 * for all earlier ones (NCCL) or may overtake them (TCP), so ranks must agree on an order that
 * works either way. RUMOR_INTERRUPTED unless the link is UP in `epoch`. */
rumor_status rumor_link_post(rumor_link *link, uint32_t epoch, const rumor_transfer *transfers,
                             size_t count, void *stream, rumor_ticket *ticket, rumor_error *err);

/* On a GPU, a receive whose sender aborts may still end as done, with wrong data. A posting that is
 * posted this way, like any collective, is done only when its peers have ended their own postings
 * unharmed. So all its transfers with a peer must pair up with one such posting of that peer's. */
rumor_status rumor_link_post_confirmed(rumor_link *link, uint32_t epoch,
                                       const rumor_transfer *transfers, size_t count, void *stream,
                                       rumor_ticket *ticket, rumor_error *err);

/* Device work that a posting's sends depend on. `run` is called on the transport thread and queues
 * it on `stream`. It is never called once the posting has been interrupted. */
typedef struct {
    rumor_status (*run)(void *context, void *stream, rumor_error *err);
    void *context;
} rumor_preparation;

/* As rumor_link_post, but on every transport it waits until all earlier postings are done, and then
 * for the preparation, which may use what those brought. Later postings start no sooner. */
rumor_status rumor_link_post_prepared(rumor_link *link, uint32_t epoch,
                                      rumor_preparation preparation,
                                      const rumor_transfer *transfers, size_t count, void *stream,
                                      rumor_ticket *ticket, rumor_error *err);

/* Queue transfers of host memory, whatever `on_host` says, that are ready now. On any thread. They
 * pair up, in order, only with the peer's background transfers, and a send moves only once its
 * receive is posted. They neither wait for the step's postings nor hold them up, but while those
 * use the wire they get only their share of bytes. They never end as done with wrong data. */
rumor_status rumor_link_post_background(rumor_link *link, uint32_t epoch,
                                        const rumor_transfer *transfers, size_t count,
                                        rumor_ticket *ticket, rumor_error *err);

typedef struct {
    rumor_reduce_kind reduction;
    void *data;
    size_t count;
} rumor_reduce_part;

/* Queue an all-reduce in place of up to 8 parts, with the same bits on every member and in every
 * run. It starts when all earlier postings are done, and later ones wait for it.
 *
 * The exception is an all-reduce of the assignment's group on a GPU. Once rumor_link_await_stream
 * has seen its stream get there, it may overtake a confirmed posting with ranks outside the group,
 * and the group's all-gathers that wait for that posting. It must share no buffer with those. */
rumor_status rumor_link_allreduce(rumor_link *link, uint32_t epoch, const Rumor__V1__Team *team,
                                  const rumor_reduce_part *parts, size_t count, void *stream,
                                  rumor_ticket *ticket, rumor_error *err);

/* Queue an all-gather in place on the device, which starts when all earlier postings are done.
 * Member i holds part i of `count` elements, split as in common/split.h. */
rumor_status rumor_link_allgather(rumor_link *link, uint32_t epoch, const Rumor__V1__Team *team,
                                  void *data, size_t count, size_t element_bytes, void *stream,
                                  rumor_ticket *ticket, rumor_error *err);

/* Sleep while the caller's own work is what a posting waits for: the work before it or an earlier
 * posting, or before the mark. False if that still holds after `timeout_ms`. */
bool rumor_link_await_stream(rumor_link *link, rumor_ticket ticket, int64_t timeout_ms);
/* Put the mark behind the work now on `stream`. No posting waits for it, but until it is done, the
 * caller loses no time to a peer. */
rumor_status rumor_link_mark_stream(rumor_link *link, void *stream, rumor_error *err);

/* Sleep until a posting is done, for at most `timeout_ms` (0 polls). Tickets may be waited for in
 * any order, repeatedly or never. RUMOR_OK           its data is in place for any stream
 *   RUMOR_TIMEOUT      not yet; `pending` (may be NULL) gets a rank that it waits for
 *   RUMOR_INTERRUPTED  its epoch failed or was reset, and the link no longer touches any buffer of
 *                      that epoch. A posting that was done before that may give either answer. */
rumor_status rumor_link_wait(rumor_link *link, rumor_ticket ticket, int64_t timeout_ms,
                             int32_t *pending);

/* The rest is for any thread. */

/* What the background may move while the step uses the wire. It is 1/8 at first, and lasts across
 * epochs. A value that is not above 0 restores that. */
void rumor_link_set_background_share(rumor_link *link, double bytes_for_each_step_byte);

/* What a posting has sent and received so far, or 0 once it is over. One that stands behind another
 * with the same peer shows nothing, and NCCL shows a transfer only when it has ended. */
uint64_t rumor_link_moved_bytes(rumor_link *link, rumor_ticket ticket);

/* Of the route to a peer of the current epoch, as its traffic has shown it. */
rumor_route_speed rumor_link_speed(rumor_link *link, uint32_t peer);
Rumor__V1__PeerRoute rumor_link_route(rumor_link *link, uint32_t peer);

/* Bytes moved with one peer in the current epoch, in both queues and collectives included, and
 * bytes sent to anyone since the link was created. */
void rumor_link_traffic(rumor_link *link, uint32_t peer, uint64_t *sent, uint64_t *received);
uint64_t rumor_link_total_sent(rumor_link *link);

#endif
