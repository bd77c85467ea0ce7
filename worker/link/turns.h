/* Which of the step's postings starts next. For the transport thread. */
#ifndef RUMOR_WORKER_LINK_TURNS_H
#define RUMOR_WORKER_LINK_TURNS_H

#include "worker/link/queue.h"
#include "worker/link/router.h"

typedef struct rumor_turns rumor_turns;

/* All of these outlive it. NULL when memory runs out. Release it with free(). */
rumor_turns *rumor_turns_create(const rumor_device *device, const rumor_peers *peers,
                                rumor_router *router, rumor_queue *queue);

/* A posting that may start beside the `running` ones, or NULL. `limit_us` is lowered if the answer
 * may soon change. */
rumor_status rumor_turns_next(rumor_turns *turns, const rumor_posting *running,
                              rumor_posting **next, int64_t *limit_us, rumor_error *err);
/* Signals have come that may change the answer. */
bool rumor_turns_have_news(const rumor_turns *turns);
/* The epoch is over. */
void rumor_turns_reset(rumor_turns *turns);

#endif
