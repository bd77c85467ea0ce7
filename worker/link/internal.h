/* What the link's callers (link.c, post.c) share with its thread (thread.c). */
#ifndef RUMOR_WORKER_LINK_INTERNAL_H
#define RUMOR_WORKER_LINK_INTERNAL_H

#include <pthread.h>
#include <sys/types.h>

#include "worker/link/flow.h"

/* What the link has been asked to do. */
typedef struct {
    uint64_t resets;
    uint32_t epoch;
    bool opens;
    bool stops;
} rumor_link_orders;

struct rumor_link {
    /* Fixed once created. */
    rumor_link_options options;
    rumor_arena arena;
    rumor_router *router;
    rumor_ledger *ledger;
    rumor_queue *queues[RUMOR_QUEUES];
    rumor_flow *flow;
    pid_t pid;
    pthread_t thread;
    bool has_thread;

    /* Never held across a call that can block. */
    pthread_mutex_t mutex;
    /* Written by link.c. `peers` only while READY, so the thread reads it freely otherwise. */
    rumor_link_orders orders;
    rumor_peers peers;
    /* Written by thread.c: what came of the orders, which counts until the next reset. */
    rumor_link_state outcome;
    uint64_t outcome_resets;

    void *mark; /* post.c's event, made at first use */
};

/* With the mutex held. */
static inline rumor_link_phase rumor_link_phase_now(const rumor_link *link)
{
    if (link->outcome_resets != link->orders.resets) {
        return RUMOR_LINK_RESETTING;
    }
    bool is_opening = link->outcome.phase == RUMOR_LINK_READY && link->orders.opens;
    return is_opening ? RUMOR_LINK_OPENING : link->outcome.phase;
}

void *rumor_link_thread(void *argument);

#endif
