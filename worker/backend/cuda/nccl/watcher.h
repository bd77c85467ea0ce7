/* A thread that waits for a stream in the transport thread's place.
 *
 * Loading a kernel or freeing memory waits for the whole GPU, and can hold up every other thread's
 * CUDA calls meanwhile, queries included. If NCCL's kernel then waits for a dead peer, only an
 * abort ends that, so the thread that aborts must make no CUDA call while the kernel runs. */
#ifndef RUMOR_WORKER_BACKEND_CUDA_NCCL_WATCHER_H
#define RUMOR_WORKER_BACKEND_CUDA_NCCL_WATCHER_H

#include <pthread.h>
#include <semaphore.h>

#include "worker/backend/device.h"

/* Zero is one that has not started. */
typedef struct {
    rumor_device *device;
    void *stream, *event;
    int wake_fd;
    pthread_t thread;
    bool has_thread, is_watching;
    sem_t asked, answered;
    rumor_status status;
    rumor_error failure;
} rumor_watcher;

/* It writes to the eventfd `wake_fd` whenever it has an answer. Call `stop` after a failure too. */
rumor_status rumor_watcher_start(rumor_watcher *self, rumor_device *device, void *stream,
                                 int wake_fd, rumor_error *err);
void rumor_watcher_stop(rumor_watcher *self);

/* Whether the work that was on the stream at the first of these calls is done. Never blocks. */
rumor_status rumor_watcher_poll(rumor_watcher *self, bool *done, rumor_error *err);
/* Wait for an answer that is still due, and drop it. */
void rumor_watcher_settle(rumor_watcher *self);

#endif
