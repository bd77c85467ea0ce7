/* What the link's callers (link.c, post.c) share with its thread (the other files). */
#ifndef RUMOR_WORKER_LINK_INTERNAL_H
#define RUMOR_WORKER_LINK_INTERNAL_H

#include <pthread.h>
#include <sys/types.h>

#include "worker/link/queue.h"
#include "worker/link/spread.h"

/* A group's decision whether an all-reduce goes before an all-gather. */
typedef struct {
    bool is_open;
    rumor_spread spread;
    rumor_batch *overtaker; /* NULL if this member has none */
} rumor_vote;

struct rumor_link {
    /* Fixed once created. */
    rumor_link_options options;
    rumor_arena arena;
    const rumor_transport *transport;
    void *transport_state;
    pid_t pid;
    pthread_t thread;
    bool has_thread;

    /* Never held across a call that can block. */
    pthread_mutex_t mutex;
    pthread_cond_t settled; /* some ticket's fate is known */
    rumor_link_state state;
    uint64_t resets; /* what the thread learnt counts only if this has not moved meanwhile */
    bool makes_bootstrap;
    bool stopping;
    rumor_roster roster; /* replaced only while READY, so the thread reads it freely otherwise */
    rumor_queue queue;
    uint64_t total_sent;

    void *mark; /* the training thread's event, made at first use */

    /* The transport thread's. */
    rumor_vote vote;
    rumor_workspace workspace;
    rumor_batch *running;
    double blocked_since; /* when the next batch began to wait for the caller's stream, or 0 */
};

void *rumor_link_thread(void *argument);

/* A batch that may start now, or NULL. `limit_us` is lowered if the answer may soon change. */
rumor_status rumor_turns_next(rumor_link *link, rumor_batch **next, int64_t *limit_us,
                              rumor_error *err);
bool rumor_vote_can_go_on(const rumor_vote *vote);

/* Start the batches whose turn has come. `limit_us` is lowered if one waits for a stream. */
rumor_status rumor_flow_start(rumor_link *link, int64_t *limit_us, rumor_error *err);
/* Take collectives to their next step and hand back finished batches. Sets `moved` if any did. */
rumor_status rumor_flow_collect(rumor_link *link, bool *moved, rumor_error *err);
/* Interrupt every batch, once the transport has let go of them. */
void rumor_flow_interrupt(rumor_link *link);

#endif
