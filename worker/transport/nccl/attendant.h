/* A thread that makes a communicator's calls in the transport thread's place.
 *
 * Loading a kernel or freeing memory waits for the whole GPU, and can hold up every other thread's
 * CUDA calls meanwhile, NCCL's included. If a kernel then waits for a dead peer, only an abort ends
 * that, so the thread that aborts must make no such call while a kernel runs. NCCL 2.26 also keeps
 * an unfinished call in its thread's own state, where it would mix with the abort's group. */
#ifndef RUMOR_WORKER_TRANSPORT_NCCL_ATTENDANT_H
#define RUMOR_WORKER_TRANSPORT_NCCL_ATTENDANT_H

#include <pthread.h>
#include <semaphore.h>

#include "worker/transport/transport.h"

typedef rumor_status rumor_attendant_call(void *context, rumor_error *err);

/* Zero is one that has not started. */
typedef struct {
    const rumor_transport_options *options;
    pthread_t thread;
    bool has_thread;
    sem_t asked, answered;
    rumor_attendant_call *call; /* NULL while no answer is due */
    void *context;
    rumor_status status;
    rumor_error failure;
} rumor_attendant;

/* It wakes the transport thread whenever it has an answer. */
rumor_status rumor_attendant_start(rumor_attendant *self, const rumor_transport_options *options,
                                   rumor_error *err);
void rumor_attendant_stop(rumor_attendant *self);

/* One call at a time. */
void rumor_attendant_ask(rumor_attendant *self, rumor_attendant_call *call, void *context);
/* Whether the call is done, and how it went. Never blocks. */
rumor_status rumor_attendant_poll(rumor_attendant *self, bool *done, rumor_error *err);
/* Wait for an answer that is still due, and drop it. */
void rumor_attendant_settle(rumor_attendant *self);

#endif
