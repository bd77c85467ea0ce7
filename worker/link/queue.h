/* Postings that are not yet done, and the fate of every ticket. Any thread may call these. */
#ifndef RUMOR_WORKER_LINK_QUEUE_H
#define RUMOR_WORKER_LINK_QUEUE_H

#include "worker/link/posting.h"

typedef struct rumor_queue rumor_queue;

/* NULL when memory runs out. */
rumor_queue *rumor_queue_create(rumor_queue_kind kind, const rumor_device *device);
/* Accepts NULL. */
void rumor_queue_destroy(rumor_queue *queue);
rumor_queue_kind rumor_ticket_queue(rumor_ticket ticket);

/* An empty posting with room for `capacity` operations, to be pushed or given back. Postings are
 * used again, so that a steady loop does not allocate. */
rumor_status rumor_queue_take_spare(rumor_queue *queue, size_t capacity, rumor_posting **out,
                                    rumor_error *err);
void rumor_queue_give_spare(rumor_queue *queue, rumor_posting *posting);
rumor_ticket rumor_queue_push(rumor_queue *queue, rumor_posting *posting);

/* For the transport thread. */

/* The first that has not started and for which `is_passed` (may be NULL) is false, or NULL. */
rumor_posting *rumor_queue_unstarted(rumor_queue *queue, bool (*is_passed)(const rumor_posting *));
/* One that overtakes must be finished before any other starts. */
void rumor_queue_note_start(rumor_queue *queue, const rumor_posting *posting);
void rumor_queue_finish(rumor_queue *queue, rumor_posting *posting);
void rumor_queue_interrupt(rumor_queue *queue);

/* For waiters. */

/* As rumor_link_wait and rumor_link_moved_bytes. */
rumor_status rumor_queue_wait(rumor_queue *queue, rumor_ticket ticket, int64_t timeout_ms,
                              int32_t *pending);
uint64_t rumor_queue_moved_bytes(rumor_queue *queue, rumor_ticket ticket);
/* The first up to this ticket that has not started and whose stream is not known to have got there,
 * or NULL. It may end at any time, but stays that posting until the caller posts another. */
rumor_posting *rumor_queue_unreached(rumor_queue *queue, rumor_ticket ticket);

#endif
