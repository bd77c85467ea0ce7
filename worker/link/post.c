/* The training thread's side of a link: queueing batches and waiting for them. */
#include "worker/link/internal.h"

#include "common/clock.h"
#include "common/macros.h"

static rumor_status take_batch(rumor_link *link, size_t capacity, rumor_batch **batch,
                               rumor_error *err)
{
    pthread_mutex_lock(&link->mutex);
    *batch = rumor_queue_take_spare(&link->queue);
    pthread_mutex_unlock(&link->mutex);
    return rumor_batch_prepare(batch, &link->options.device, capacity, err);
}

static rumor_status admit(rumor_link *link, uint32_t epoch, rumor_batch *batch, rumor_error *err)
{
    if (link->state.phase != RUMOR_LINK_UP || link->state.epoch != epoch) {
        return rumor_fail(err, RUMOR_INTERRUPTED, "the link of epoch %u is not up", epoch);
    }
    const rumor_schedule *schedule = &batch->schedule;
    for (uint32_t round = 0; batch->is_collective && round < schedule->rounds; round++) {
        size_t slot = 0;
        RUMOR_TRY(rumor_roster_find(&link->roster, schedule->ahead[round], &slot, err));
        RUMOR_TRY(rumor_roster_find(&link->roster, schedule->behind[round], &slot, err));
    }
    batch->in_group = batch->is_collective && rumor_roster_is_group(&link->roster, batch->team);
    return rumor_roster_address(&link->roster, batch->operations, batch->count, err);
}

/* Queue the batch if `status`, from filling it, is good. Either way it is no longer the caller's.
 */
static rumor_status submit(rumor_link *link, uint32_t epoch, rumor_batch *batch,
                           rumor_status status, void *stream, rumor_ticket *ticket,
                           rumor_error *err)
{
    rumor_device *device = &link->options.device;
    if (status == RUMOR_OK) {
        status = device->ops->record_event(device, batch->event, stream, err);
    }
    pthread_mutex_lock(&link->mutex);
    if (status == RUMOR_OK) {
        status = admit(link, epoch, batch, err);
    }
    if (status == RUMOR_OK) {
        *ticket = rumor_queue_push(&link->queue, batch);
    } else {
        rumor_queue_give_spare(&link->queue, batch);
    }
    pthread_mutex_unlock(&link->mutex);
    if (status == RUMOR_OK) {
        link->transport->wake(link->transport_state);
    }
    return status;
}

static rumor_status post_transfers(rumor_link *link, uint32_t epoch,
                                   const rumor_transfer *transfers, size_t count,
                                   bool wants_confirmation, void *stream, rumor_ticket *ticket,
                                   rumor_error *err)
{
    *ticket = 0;
    rumor_batch *batch = NULL;
    rumor_status status = take_batch(link, count, &batch, err);
    if (status == RUMOR_OK) {
        for (size_t i = 0; i < count; i++) {
            batch->operations[i] = (rumor_operation){.transfer = transfers[i]};
        }
        batch->count = count;
        batch->wants_confirmation = wants_confirmation;
    }
    return submit(link, epoch, batch, status, stream, ticket, err);
}

rumor_status rumor_link_post(rumor_link *link, uint32_t epoch, const rumor_transfer *transfers,
                             size_t count, void *stream, rumor_ticket *ticket, rumor_error *err)
{
    return post_transfers(link, epoch, transfers, count, false, stream, ticket, err);
}

rumor_status rumor_link_post_confirmed(rumor_link *link, uint32_t epoch,
                                       const rumor_transfer *transfers, size_t count, void *stream,
                                       rumor_ticket *ticket, rumor_error *err)
{
    return post_transfers(link, epoch, transfers, count, true, stream, ticket, err);
}

static rumor_status post_collective(rumor_link *link, uint32_t epoch, const Rumor__V1__Team *team,
                                    const rumor_collective *collective, void *stream,
                                    rumor_ticket *ticket, rumor_error *err)
{
    rumor_batch *batch = NULL;
    rumor_status status = take_batch(link, RUMOR_MAX_STEP_OPERATIONS, &batch, err);
    if (status == RUMOR_OK) {
        batch->is_collective = true;
        batch->team = team;
        status = rumor_schedule_init(&batch->schedule, team, collective, err);
    }
    return submit(link, epoch, batch, status, stream, ticket, err);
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

/* With the mutex held, which it lets go of meanwhile. An error ends the wait for the stream, and is
 * left for the transport thread to find. */
static bool is_busy(rumor_link *link, void *event, bool *done)
{
    rumor_device *device = &link->options.device;
    *done = false;
    pthread_mutex_unlock(&link->mutex);
    rumor_status status = device->ops->query_event(device, event, done, NULL);
    pthread_mutex_lock(&link->mutex);
    return status == RUMOR_OK && !*done;
}

/* Only this thread uses a batch again, so one that ends during a query is still the same one. */
static bool waits_for_stream(rumor_link *link, rumor_ticket ticket)
{
    bool done = false;
    for (rumor_batch *at = link->queue.unstarted; at && at->ticket <= ticket;) {
        if (at->is_reached) {
            at = at->next;
            continue;
        }
        bool waits = is_busy(link, at->event, &done);
        if (!done) {
            return waits;
        }
        at->is_reached = true;
        link->transport->wake(link->transport_state);
        at = link->queue.unstarted;
    }
    return link->mark && is_busy(link, link->mark, &done);
}

bool rumor_link_await_stream(rumor_link *link, rumor_ticket ticket, int64_t timeout_ms)
{
    if (link->options.device.is_host) {
        return true;
    }
    int64_t deadline_ms = rumor_now_ms() + RUMOR_MIN(timeout_ms, INT64_MAX / 2);
    int32_t pending = RUMOR_NO_RANK;
    bool waits = true;
    pthread_mutex_lock(&link->mutex);
    for (;;) {
        waits = waits_for_stream(link, ticket) &&
                rumor_queue_check(&link->queue, ticket, &pending) == RUMOR_TIMEOUT;
        int64_t now_ms = rumor_now_ms();
        if (!waits || now_ms >= deadline_ms) {
            break;
        }
        rumor_cond_wait_until(&link->settled, &link->mutex, now_ms + 1);
    }
    pthread_mutex_unlock(&link->mutex);
    return !waits;
}

rumor_status rumor_link_wait(rumor_link *link, rumor_ticket ticket, int64_t timeout_ms,
                             int32_t *pending)
{
    int64_t deadline_ms = rumor_now_ms() + RUMOR_MIN(timeout_ms, INT64_MAX / 2);
    int32_t awaited = RUMOR_NO_RANK;
    bool has_time = timeout_ms > 0;
    pthread_mutex_lock(&link->mutex);
    rumor_status status = rumor_queue_check(&link->queue, ticket, &awaited);
    while (status == RUMOR_TIMEOUT && has_time) {
        has_time = rumor_cond_wait_until(&link->settled, &link->mutex, deadline_ms);
        status = rumor_queue_check(&link->queue, ticket, &awaited);
    }
    pthread_mutex_unlock(&link->mutex);
    if (pending) {
        *pending = awaited;
    }
    return status;
}
