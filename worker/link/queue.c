/* The list of postings and their tickets; see queue.h. */
#include "worker/link/queue.h"

#include <stdlib.h>

#include "common/clock.h"
#include "common/macros.h"

enum { KIND_SHIFT = 63 };

struct rumor_queue {
    rumor_queue_kind kind;
    rumor_device device;

    pthread_mutex_t mutex;
    pthread_cond_t settled; /* some ticket's fate is known */
    rumor_posting *oldest, *newest;
    rumor_posting *unstarted; /* the first that the transport thread has not taken */
    rumor_posting *spare;
    rumor_ticket issued;
    /* Tickets up to `forgotten`, and from `lost_first` to `lost_last`, were interrupted. */
    rumor_ticket forgotten, lost_first, lost_last;
};

rumor_queue *rumor_queue_create(rumor_queue_kind kind, const rumor_device *device)
{
    rumor_queue *queue = calloc(1, sizeof *queue);
    if (queue) {
        queue->kind = kind;
        queue->device = *device;
        queue->issued = (rumor_ticket)kind << KIND_SHIFT;
        pthread_mutex_init(&queue->mutex, NULL);
        rumor_cond_init(&queue->settled);
    }
    return queue;
}

void rumor_queue_destroy(rumor_queue *queue)
{
    if (!queue) {
        return;
    }
    rumor_queue_interrupt(queue);
    while (queue->spare) {
        rumor_posting *posting = queue->spare;
        queue->spare = posting->next;
        queue->device.ops->destroy_event(&queue->device, posting->event);
        free(posting->operations);
        free(posting->receipts);
        free(posting);
    }
    pthread_cond_destroy(&queue->settled);
    pthread_mutex_destroy(&queue->mutex);
    free(queue);
}

rumor_queue_kind rumor_ticket_queue(rumor_ticket ticket)
{
    return (rumor_queue_kind)(ticket >> KIND_SHIFT);
}

static rumor_status prepare(rumor_queue *queue, rumor_posting *posting, size_t capacity,
                            rumor_error *err)
{
    if (capacity > posting->capacity) {
        free(posting->operations);
        free(posting->receipts);
        posting->operations = calloc(capacity, sizeof *posting->operations);
        posting->receipts = calloc(capacity, sizeof *posting->receipts);
        posting->capacity = posting->operations && posting->receipts ? capacity : 0;
        if (posting->capacity == 0) {
            return rumor_fail_memory(err, "a posting of transfers");
        }
    }
    *posting = (rumor_posting){.event = posting->event,
                               .capacity = posting->capacity,
                               .operations = posting->operations,
                               .receipts = posting->receipts,
                               .pending = RUMOR_NO_RANK};
    if (posting->event || queue->kind == RUMOR_BACKGROUND_QUEUE) {
        return RUMOR_OK;
    }
    return queue->device.ops->create_event(&queue->device, &posting->event, err);
}

rumor_status rumor_queue_take_spare(rumor_queue *queue, size_t capacity, rumor_posting **out,
                                    rumor_error *err)
{
    pthread_mutex_lock(&queue->mutex);
    rumor_posting *posting = queue->spare;
    queue->spare = posting ? posting->next : NULL;
    pthread_mutex_unlock(&queue->mutex);
    posting = posting ? posting : calloc(1, sizeof *posting);
    if (!posting) {
        return rumor_fail_memory(err, "a posting of transfers");
    }
    rumor_status status = prepare(queue, posting, capacity, err);
    if (status != RUMOR_OK) {
        rumor_queue_give_spare(queue, posting);
        return status;
    }
    *out = posting;
    return RUMOR_OK;
}

static void keep_spare(rumor_queue *queue, rumor_posting *posting)
{
    posting->next = queue->spare;
    queue->spare = posting;
}

void rumor_queue_give_spare(rumor_queue *queue, rumor_posting *posting)
{
    pthread_mutex_lock(&queue->mutex);
    keep_spare(queue, posting);
    pthread_mutex_unlock(&queue->mutex);
}

rumor_ticket rumor_queue_push(rumor_queue *queue, rumor_posting *posting)
{
    pthread_mutex_lock(&queue->mutex);
    rumor_ticket ticket = posting->ticket = ++queue->issued;
    posting->next = NULL;
    *(queue->newest ? &queue->newest->next : &queue->oldest) = posting;
    queue->newest = posting;
    if (!queue->unstarted) {
        queue->unstarted = posting;
    }
    pthread_mutex_unlock(&queue->mutex);
    return ticket;
}

rumor_posting *rumor_queue_unstarted(rumor_queue *queue, bool (*is_passed)(const rumor_posting *))
{
    pthread_mutex_lock(&queue->mutex);
    rumor_posting *posting = queue->unstarted;
    while (posting && is_passed && is_passed(posting)) {
        posting = posting->next;
    }
    pthread_mutex_unlock(&queue->mutex);
    return posting;
}

void rumor_queue_note_start(rumor_queue *queue, const rumor_posting *posting)
{
    pthread_mutex_lock(&queue->mutex);
    if (queue->unstarted == posting) {
        queue->unstarted = posting->next;
    }
    pthread_mutex_unlock(&queue->mutex);
}

static void take_out(rumor_queue *queue, rumor_posting *posting)
{
    rumor_posting *before = NULL;
    for (rumor_posting *at = queue->oldest; at != posting; at = at->next) {
        before = at;
    }
    *(before ? &before->next : &queue->oldest) = posting->next;
    if (queue->newest == posting) {
        queue->newest = before;
    }
    keep_spare(queue, posting);
}

void rumor_queue_finish(rumor_queue *queue, rumor_posting *posting)
{
    pthread_mutex_lock(&queue->mutex);
    take_out(queue, posting);
    pthread_mutex_unlock(&queue->mutex);
    pthread_cond_broadcast(&queue->settled);
}

void rumor_queue_interrupt(rumor_queue *queue)
{
    pthread_mutex_lock(&queue->mutex);
    if (queue->oldest) {
        queue->forgotten = queue->lost_last;
        queue->lost_first = queue->oldest->ticket;
        queue->lost_last = queue->newest->ticket;
        queue->unstarted = NULL;
    }
    while (queue->oldest) {
        take_out(queue, queue->oldest);
    }
    pthread_mutex_unlock(&queue->mutex);
    pthread_cond_broadcast(&queue->settled);
}

static rumor_status check(const rumor_queue *queue, rumor_ticket ticket, int32_t *pending)
{
    *pending = RUMOR_NO_RANK;
    if (ticket == 0) {
        return RUMOR_OK;
    }
    if (ticket <= queue->forgotten || (ticket >= queue->lost_first && ticket <= queue->lost_last)) {
        return RUMOR_INTERRUPTED;
    }
    /* One that has not started waits for whom the posting before it waits. */
    int32_t awaited = RUMOR_NO_RANK;
    for (const rumor_posting *at = queue->oldest; at && at->ticket <= ticket; at = at->next) {
        int32_t rank = at->pending;
        awaited = rank != RUMOR_NO_RANK ? rank : awaited;
        if (at->ticket == ticket) {
            *pending = awaited;
            return RUMOR_TIMEOUT;
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_queue_wait(rumor_queue *queue, rumor_ticket ticket, int64_t timeout_ms,
                              int32_t *pending)
{
    int64_t deadline_ms = rumor_now_ms() + RUMOR_MIN(timeout_ms, INT64_MAX / 2);
    int32_t awaited = RUMOR_NO_RANK;
    bool has_time = timeout_ms > 0;
    pthread_mutex_lock(&queue->mutex);
    rumor_status status = check(queue, ticket, &awaited);
    while (status == RUMOR_TIMEOUT && has_time) {
        has_time = rumor_cond_wait_until(&queue->settled, &queue->mutex, deadline_ms);
        status = check(queue, ticket, &awaited);
    }
    pthread_mutex_unlock(&queue->mutex);
    if (pending) {
        *pending = awaited;
    }
    return status;
}

uint64_t rumor_queue_moved_bytes(rumor_queue *queue, rumor_ticket ticket)
{
    pthread_mutex_lock(&queue->mutex);
    const rumor_posting *at = queue->oldest;
    while (at && at->ticket != ticket) {
        at = at->next;
    }
    uint64_t bytes = at ? at->moved_bytes : 0;
    pthread_mutex_unlock(&queue->mutex);
    return bytes;
}

static bool is_reached(const rumor_posting *posting)
{
    return posting->is_reached;
}

rumor_posting *rumor_queue_unreached(rumor_queue *queue, rumor_ticket ticket)
{
    rumor_posting *posting = rumor_queue_unstarted(queue, is_reached);
    return posting && posting->ticket <= ticket ? posting : NULL;
}
