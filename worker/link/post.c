/* The training thread's side of a link: queueing postings and waiting for them. */
#include "worker/link/internal.h"

#include "common/clock.h"
#include "common/macros.h"

/* With the mutex held. `team` is NULL unless it is a collective. */
static rumor_status admit(rumor_link *link, uint32_t epoch, rumor_posting *posting,
                          const Rumor__V1__Team *team, rumor_error *err)
{
    if (rumor_link_phase_now(link) != RUMOR_LINK_UP || link->orders.epoch != epoch) {
        return rumor_fail(err, RUMOR_INTERRUPTED, "the link of epoch %u is not up", epoch);
    }
    const rumor_circulant *circulant = &posting->circulant;
    for (uint32_t level = 0; team && level < circulant->levels; level++) {
        size_t slot = 0;
        RUMOR_TRY(rumor_peers_find(&link->peers, circulant->ahead[level], &slot, err));
        RUMOR_TRY(rumor_peers_find(&link->peers, circulant->behind[level], &slot, err));
    }
    posting->in_group = team && rumor_router_runs_collective(link->router, true) &&
                        rumor_peers_is_group(&link->peers, team);
    return rumor_peers_place(&link->peers, posting->operations, posting->count, err);
}

/* Whether it is queued or not, the posting is no longer the caller's. */
static rumor_status submit(rumor_link *link, rumor_queue_kind kind, uint32_t epoch,
                           rumor_posting *posting, const Rumor__V1__Team *team, void *stream,
                           rumor_ticket *ticket, rumor_error *err)
{
    rumor_device *device = &link->options.device;
    rumor_status status = kind == RUMOR_STEP_QUEUE
                              ? device->ops->record_event(device, posting->event, stream, err)
                              : RUMOR_OK;
    if (status == RUMOR_OK) {
        pthread_mutex_lock(&link->mutex);
        status = admit(link, epoch, posting, team, err);
        *ticket = status == RUMOR_OK ? rumor_queue_push(link->queues[kind], posting) : 0;
        pthread_mutex_unlock(&link->mutex);
    }
    if (status == RUMOR_OK) {
        rumor_router_wake(link->router);
    } else {
        rumor_queue_give_spare(link->queues[kind], posting);
    }
    return status;
}

typedef struct {
    bool wants_confirmation;
    rumor_preparation preparation;
} transfer_terms;

static rumor_status post_transfers(rumor_link *link, rumor_queue_kind kind, uint32_t epoch,
                                   const rumor_transfer *transfers, size_t count,
                                   transfer_terms terms, void *stream, rumor_ticket *ticket,
                                   rumor_error *err)
{
    *ticket = 0;
    rumor_posting *posting = NULL;
    RUMOR_TRY(rumor_queue_take_spare(link->queues[kind], count, &posting, err));
    for (size_t i = 0; i < count; i++) {
        posting->operations[i] = (rumor_operation){.transfer = transfers[i], .queue = kind};
    }
    posting->count = count;
    posting->wants_confirmation = terms.wants_confirmation;
    posting->preparation = terms.preparation;
    return submit(link, kind, epoch, posting, NULL, stream, ticket, err);
}

rumor_status rumor_link_post(rumor_link *link, uint32_t epoch, const rumor_transfer *transfers,
                             size_t count, void *stream, rumor_ticket *ticket, rumor_error *err)
{
    return post_transfers(link, RUMOR_STEP_QUEUE, epoch, transfers, count, (transfer_terms){0},
                          stream, ticket, err);
}

rumor_status rumor_link_post_confirmed(rumor_link *link, uint32_t epoch,
                                       const rumor_transfer *transfers, size_t count, void *stream,
                                       rumor_ticket *ticket, rumor_error *err)
{
    return post_transfers(link, RUMOR_STEP_QUEUE, epoch, transfers, count,
                          (transfer_terms){.wants_confirmation = true}, stream, ticket, err);
}

rumor_status rumor_link_post_prepared(rumor_link *link, uint32_t epoch,
                                      rumor_preparation preparation,
                                      const rumor_transfer *transfers, size_t count, void *stream,
                                      rumor_ticket *ticket, rumor_error *err)
{
    return post_transfers(link, RUMOR_STEP_QUEUE, epoch, transfers, count,
                          (transfer_terms){.preparation = preparation}, stream, ticket, err);
}

rumor_status rumor_link_post_background(rumor_link *link, uint32_t epoch,
                                        const rumor_transfer *transfers, size_t count,
                                        rumor_ticket *ticket, rumor_error *err)
{
    return post_transfers(link, RUMOR_BACKGROUND_QUEUE, epoch, transfers, count,
                          (transfer_terms){0}, NULL, ticket, err);
}

static rumor_status post_collective(rumor_link *link, uint32_t epoch, const Rumor__V1__Team *team,
                                    const rumor_collective *collective, void *stream,
                                    rumor_ticket *ticket, rumor_error *err)
{
    rumor_circulant circulant;
    rumor_posting *posting = NULL;
    RUMOR_TRY(rumor_circulant_init(&circulant, team, collective, err));
    RUMOR_TRY(rumor_queue_take_spare(link->queues[RUMOR_STEP_QUEUE], RUMOR_MAX_HOP_OPERATIONS,
                                     &posting, err));
    posting->is_collective = true;
    posting->circulant = circulant;
    return submit(link, RUMOR_STEP_QUEUE, epoch, posting, team, stream, ticket, err);
}

rumor_status rumor_link_allreduce(rumor_link *link, uint32_t epoch, const Rumor__V1__Team *team,
                                  const rumor_reduce_part *parts, size_t count, void *stream,
                                  rumor_ticket *ticket, rumor_error *err)
{
    *ticket = 0;
    if (count > RUMOR_MAX_PARTS) {
        return rumor_fail(err, RUMOR_INVALID, "an all-reduce has at most %d parts, not %zu",
                          RUMOR_MAX_PARTS, count);
    }
    rumor_collective collective = {.reduces = true, .count = count};
    for (size_t i = 0; i < count; i++) {
        bool on_host = parts[i].reduction != RUMOR_SUM_FLOATS;
        collective.parts[i] = (rumor_payload){
            .data = parts[i].data,
            .count = parts[i].count,
            .element_bytes = on_host ? sizeof(double) : sizeof(float),
            .on_host = on_host,
            .reduction = parts[i].reduction,
        };
    }
    return post_collective(link, epoch, team, &collective, stream, ticket, err);
}

rumor_status rumor_link_allgather(rumor_link *link, uint32_t epoch, const Rumor__V1__Team *team,
                                  void *data, size_t count, size_t element_bytes, void *stream,
                                  rumor_ticket *ticket, rumor_error *err)
{
    *ticket = 0;
    rumor_collective collective = {
        .parts = {{.data = data, .count = count, .element_bytes = element_bytes}},
        .count = 1,
    };
    return post_collective(link, epoch, team, &collective, stream, ticket, err);
}

rumor_status rumor_link_mark_stream(rumor_link *link, void *stream, rumor_error *err)
{
    rumor_device *device = &link->options.device;
    if (!link->mark) {
        RUMOR_TRY(device->ops->create_event(device, &link->mark, err));
    }
    return device->ops->record_event(device, link->mark, stream, err);
}

/* An error ends the wait for the stream, and is left for the transport thread to find. */
static bool is_busy(rumor_link *link, void *event, bool *done)
{
    rumor_device *device = &link->options.device;
    *done = false;
    return device->ops->query_event(device, event, done, NULL) == RUMOR_OK && !*done;
}

static bool waits_for_stream(rumor_link *link, rumor_ticket ticket)
{
    bool done = false;
    for (rumor_posting *at; (at = rumor_queue_unreached(link->queues[RUMOR_STEP_QUEUE], ticket));) {
        bool waits = is_busy(link, at->event, &done);
        if (!done) {
            return waits;
        }
        at->is_reached = true;
        rumor_router_wake(link->router);
    }
    return link->mark && is_busy(link, link->mark, &done);
}

bool rumor_link_await_stream(rumor_link *link, rumor_ticket ticket, int64_t timeout_ms)
{
    if (link->options.device.is_host || rumor_ticket_queue(ticket) != RUMOR_STEP_QUEUE) {
        return true;
    }
    int64_t deadline_ms = rumor_now_ms() + RUMOR_MIN(timeout_ms, INT64_MAX / 2);
    while (waits_for_stream(link, ticket)) {
        bool has_time = rumor_now_ms() < deadline_ms;
        if (rumor_link_wait(link, ticket, has_time ? 1 : 0, NULL) != RUMOR_TIMEOUT) {
            break;
        }
        if (!has_time) {
            return false;
        }
    }
    return true;
}

rumor_status rumor_link_wait(rumor_link *link, rumor_ticket ticket, int64_t timeout_ms,
                             int32_t *pending)
{
    return rumor_queue_wait(link->queues[rumor_ticket_queue(ticket)], ticket, timeout_ms, pending);
}

uint64_t rumor_link_moved_bytes(rumor_link *link, rumor_ticket ticket)
{
    return rumor_queue_moved_bytes(link->queues[rumor_ticket_queue(ticket)], ticket);
}
