/* Transfers in the current epoch, and waiting for them under a deadline. */
#include "common/clock.h"
#include "worker/sync/worker.h"

enum { SLICE_MS = 100, STOP_GRACE_SECONDS = 1 };

rumor_status rumor_sync_interrupt(rumor_worker *worker, rumor_error *err)
{
    worker->epoch.is_ready = false;
    return rumor_fail(err, RUMOR_INTERRUPTED, "epoch %u ended during a transfer",
                      worker->epoch.number);
}

rumor_status rumor_sync_checked(rumor_worker *worker, rumor_status status, rumor_error *err)
{
    return status == RUMOR_INTERRUPTED ? rumor_sync_interrupt(worker, err) : status;
}

rumor_status rumor_sync_post(rumor_worker *worker, const rumor_transfer *transfers, size_t count,
                             void *stream, rumor_ticket *ticket, rumor_error *err)
{
    rumor_status status = rumor_link_post_confirmed(worker->seat->link, worker->epoch.number,
                                                    transfers, count, stream, ticket, err);
    return rumor_sync_checked(worker, status, err);
}

/* The caller may have queued a whole round's steps. */
static double stream_patience_seconds(const rumor_worker *worker)
{
    return worker->seat->spec->timeouts->stall_seconds * worker->method.every;
}

/* A peer that is stuck or gone is dropped before this runs out, even with a whole round to go. */
static double patience_seconds(const rumor_worker *worker)
{
    return stream_patience_seconds(worker) + 2 * worker->seat->spec->timeouts->lease_seconds;
}

static bool must_stop(rumor_worker *worker, double waited_seconds)
{
    return rumor_control_should_stop(worker->control) && waited_seconds > STOP_GRACE_SECONDS;
}

static void give_up(rumor_worker *worker, int32_t peer, double waited_seconds, bool is_stopping)
{
    rumor_error why;
    if (is_stopping) {
        rumor_error_set(&why, RUMOR_CANCELLED, "rank %u was asked to stop", worker->seat->rank);
    } else if (peer == RUMOR_NO_RANK) {
        rumor_error_set(&why, RUMOR_TIMEOUT, "waited %.0f s for its peers", waited_seconds);
    } else {
        rumor_error_set(&why, RUMOR_TIMEOUT, "waited %.0f s for rank %d", waited_seconds, peer);
    }
    rumor_control_break_epoch(worker->control, worker->epoch.number,
                              is_stopping ? RUMOR_NO_RANK : peer, why.message);
}

/* While the worker's own GPU is busy, no peer is late. If this fails, the epoch is broken. */
static rumor_status await_stream(rumor_worker *worker, rumor_ticket ticket, rumor_error *err)
{
    double since_seconds = rumor_now_seconds();
    while (!rumor_link_await_stream(worker->seat->link, ticket, SLICE_MS)) {
        double waited_seconds = rumor_now_seconds() - since_seconds;
        if (must_stop(worker, waited_seconds)) {
            give_up(worker, RUMOR_NO_RANK, waited_seconds, true);
            break;
        }
        if (waited_seconds > stream_patience_seconds(worker)) {
            rumor_error why;
            rumor_error_set(&why, RUMOR_DEVICE,
                            "waited %.0f s for the work on its own stream of %s; look for a kernel "
                            "that hangs, or raise timeouts.stallSeconds",
                            waited_seconds, worker->device.name);
            rumor_control_break_epoch(worker->control, worker->epoch.number, RUMOR_NO_RANK,
                                      why.message);
            return rumor_fail(err, why.code, "%s", why.message);
        }
    }
    return RUMOR_OK;
}

static rumor_status await_peers(rumor_worker *worker, rumor_ticket ticket)
{
    rumor_link *link = worker->seat->link;
    int32_t pending = RUMOR_NO_RANK;
    rumor_status status = rumor_link_wait(link, ticket, 0, &pending);
    double waited_seconds = 0;
    bool has_given_up = false;
    /* After giving up it waits on, since only the link can say that it has let go of the buffers.
     */
    while (status == RUMOR_TIMEOUT) {
        int32_t awaited = pending;
        double since_seconds = rumor_now_seconds();
        status = rumor_link_wait(link, ticket, SLICE_MS, &pending);
        double slice_seconds = rumor_now_seconds() - since_seconds;
        rumor_meter_add_wait(worker->meter, awaited, slice_seconds);
        waited_seconds += slice_seconds;
        if (status != RUMOR_TIMEOUT || has_given_up) {
            continue;
        }
        bool is_stopping = must_stop(worker, waited_seconds);
        has_given_up = is_stopping || waited_seconds > patience_seconds(worker);
        if (has_given_up) {
            give_up(worker, pending, waited_seconds, is_stopping);
        }
    }
    return status;
}

rumor_status rumor_sync_wait(rumor_worker *worker, rumor_ticket ticket, rumor_error *err)
{
    rumor_status own = await_stream(worker, ticket, err);
    rumor_status status =
        rumor_sync_checked(worker, await_peers(worker, ticket), own == RUMOR_OK ? err : NULL);
    return own == RUMOR_OK ? status : own;
}

rumor_status rumor_sync_reduce(rumor_worker *worker, const Rumor__V1__Team *team,
                               const rumor_reduce_part *parts, size_t count, void *stream,
                               rumor_error *err)
{
    if (team->size < 2) {
        return RUMOR_OK;
    }
    rumor_ticket ticket = 0;
    rumor_status status = rumor_link_allreduce(worker->seat->link, worker->epoch.number, team,
                                               parts, count, stream, &ticket, err);
    RUMOR_TRY(rumor_sync_checked(worker, status, err));
    return rumor_sync_wait(worker, ticket, err);
}

rumor_status rumor_sync_gather(rumor_worker *worker, void *flat, size_t element_bytes, void *stream,
                               rumor_ticket *ticket, rumor_error *err)
{
    rumor_status status = rumor_link_allgather(
        worker->seat->link, worker->epoch.number, worker->epoch.assignment->group, flat,
        worker->state.layout->flat_count, element_bytes, stream, ticket, err);
    return rumor_sync_checked(worker, status, err);
}

rumor_status rumor_sync_commit(rumor_worker *worker, rumor_progress progress, rumor_error *err)
{
    if (!rumor_control_commit(worker->control, worker->epoch.number, progress)) {
        return rumor_sync_interrupt(worker, err);
    }
    worker->state.progress = progress;
    return RUMOR_OK;
}
