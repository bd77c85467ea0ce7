/* The list of batches and their tickets; see queue.h. */
#include "worker/link/queue.h"

#include <stdlib.h>

rumor_status rumor_batch_prepare(rumor_batch **batch, rumor_device *device, size_t capacity,
                                 rumor_error *err)
{
    if (!*batch) {
        *batch = calloc(1, sizeof **batch);
    }
    rumor_batch *fresh = *batch;
    if (!fresh) {
        return rumor_fail_memory(err, "a batch of transfers");
    }
    if (capacity > fresh->capacity) {
        rumor_operation *grown = reallocarray(fresh->operations, capacity, sizeof *grown);
        if (!grown) {
            return rumor_fail_memory(err, "a batch of transfers");
        }
        fresh->operations = grown;
        fresh->capacity = capacity;
    }
    fresh->count = 0;
    fresh->is_reached = false;
    fresh->is_collective = false;
    fresh->in_group = false;
    fresh->won_vote = false;
    fresh->wants_confirmation = false;
    fresh->pending = RUMOR_NO_RANK;
    return fresh->event ? RUMOR_OK : device->ops->create_event(device, &fresh->event, err);
}

void rumor_queue_free(rumor_queue *queue, rumor_device *device)
{
    rumor_queue_interrupt(queue);
    for (rumor_batch *batch; (batch = rumor_queue_take_spare(queue));) {
        device->ops->destroy_event(device, batch->event);
        free(batch->operations);
        free(batch);
    }
}

rumor_batch *rumor_queue_take_spare(rumor_queue *queue)
{
    rumor_batch *batch = queue->spare;
    if (batch) {
        queue->spare = batch->next;
    }
    return batch;
}

void rumor_queue_give_spare(rumor_queue *queue, rumor_batch *batch)
{
    if (batch) {
        batch->next = queue->spare;
        queue->spare = batch;
    }
}

rumor_ticket rumor_queue_push(rumor_queue *queue, rumor_batch *batch)
{
    batch->ticket = ++queue->issued;
    batch->next = NULL;
    *(queue->newest ? &queue->newest->next : &queue->oldest) = batch;
    queue->newest = batch;
    if (!queue->unstarted) {
        queue->unstarted = batch;
    }
    return batch->ticket;
}

void rumor_queue_finish(rumor_queue *queue, rumor_batch *batch)
{
    rumor_batch *before = NULL;
    for (rumor_batch *at = queue->oldest; at != batch; at = at->next) {
        before = at;
    }
    *(before ? &before->next : &queue->oldest) = batch->next;
    if (queue->newest == batch) {
        queue->newest = before;
    }
    rumor_queue_give_spare(queue, batch);
}

void rumor_queue_interrupt(rumor_queue *queue)
{
    if (!queue->oldest) {
        return;
    }
    queue->forgotten = queue->lost_last;
    queue->lost_first = queue->oldest->ticket;
    queue->lost_last = queue->newest->ticket;
    queue->unstarted = NULL;
    while (queue->oldest) {
        rumor_queue_finish(queue, queue->oldest);
    }
}

rumor_status rumor_queue_check(const rumor_queue *queue, rumor_ticket ticket, int32_t *pending)
{
    *pending = RUMOR_NO_RANK;
    if (ticket == 0) {
        return RUMOR_OK;
    }
    if (ticket <= queue->forgotten || (ticket >= queue->lost_first && ticket <= queue->lost_last)) {
        return RUMOR_INTERRUPTED;
    }
    /* One that has not started waits for whom the batch before it waits. */
    int32_t awaited = RUMOR_NO_RANK;
    for (const rumor_batch *at = queue->oldest; at && at->ticket <= ticket; at = at->next) {
        int32_t rank = at->pending;
        awaited = rank != RUMOR_NO_RANK ? rank : awaited;
        if (at->ticket == ticket) {
            *pending = awaited;
            return RUMOR_TIMEOUT;
        }
    }
    return RUMOR_OK;
}
