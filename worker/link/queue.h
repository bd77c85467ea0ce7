/* Batches that are posted and not yet done, and the fate of every ticket. The caller locks. */
#ifndef RUMOR_WORKER_LINK_QUEUE_H
#define RUMOR_WORKER_LINK_QUEUE_H

#include <stdatomic.h>

#include "worker/link/schedule.h"

typedef struct rumor_batch {
    struct rumor_batch *next;
    rumor_ticket ticket;
    void *event; /* marks the caller's work that comes first */
    rumor_operation *operations;
    size_t count, capacity;
    atomic_bool is_reached; /* that work was seen to be done */
    bool is_collective;
    const Rumor__V1__Team *team; /* the caller's, so only until it is queued */
    bool in_group;               /* a collective of the roster's group */
    bool wants_confirmation;
    rumor_schedule schedule;
    _Atomic int32_t pending; /* a rank that it waits for */

    /* The transport thread's. */
    struct rumor_batch *next_running;
    size_t finished; /* operations before this one are done */
    uint32_t step;
    uint32_t confirmations; /* begun, after the last step */
    bool won_vote;          /* see turns.c */
    bool is_stepwise;       /* runs the schedule, as opposed to one set of operations */
} rumor_batch;

/* Zero is an empty queue. */
typedef struct {
    rumor_batch *oldest, *newest;
    rumor_batch *unstarted; /* the first that the transport thread has not taken */
    rumor_batch *spare;
    rumor_ticket issued;
    /* Tickets up to `forgotten`, and from `lost_first` to `lost_last`, were interrupted. */
    rumor_ticket forgotten, lost_first, lost_last;
} rumor_queue;

/* Make *batch, which may be NULL, an empty batch with room for `capacity` operations. It stays the
 * caller's on failure. Needs no lock. */
rumor_status rumor_batch_prepare(rumor_batch **batch, rumor_device *device, size_t capacity,
                                 rumor_error *err);

void rumor_queue_free(rumor_queue *queue, rumor_device *device);

/* Batches are used again, so that a steady loop does not allocate. Both deal in NULL too. */
rumor_batch *rumor_queue_take_spare(rumor_queue *queue);
void rumor_queue_give_spare(rumor_queue *queue, rumor_batch *batch);

rumor_ticket rumor_queue_push(rumor_queue *queue, rumor_batch *batch);
void rumor_queue_finish(rumor_queue *queue, rumor_batch *batch);
void rumor_queue_interrupt(rumor_queue *queue);

/* As rumor_link_wait with no time. */
rumor_status rumor_queue_check(const rumor_queue *queue, rumor_ticket ticket, int32_t *pending);

#endif
