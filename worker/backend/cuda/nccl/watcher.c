/* Waiting for a stream on a thread of its own; see watcher.h. */
#include "worker/backend/cuda/nccl/watcher.h"

#include <sys/eventfd.h>

#include "common/thread.h"

static rumor_status await_stream(rumor_watcher *self, rumor_error *err)
{
    rumor_device *device = self->device;
    RUMOR_TRY(device->ops->record_event(device, self->event, self->stream, err));
    return device->ops->wait_event(device, self->event, err);
}

/* Being asked with nothing to watch means stop. */
static void *watch(void *argument)
{
    rumor_watcher *self = argument;
    while (sem_wait(&self->asked) == 0 && self->is_watching) {
        self->status = await_stream(self, &self->failure);
        sem_post(&self->answered);
        eventfd_write(self->wake_fd, 1);
    }
    return NULL;
}

rumor_status rumor_watcher_start(rumor_watcher *self, rumor_device *device, void *stream,
                                 int wake_fd, rumor_error *err)
{
    *self = (rumor_watcher){.device = device, .stream = stream, .wake_fd = wake_fd};
    sem_init(&self->asked, 0, 0);
    sem_init(&self->answered, 0, 0);
    RUMOR_TRY(device->ops->create_event(device, &self->event, err));
    RUMOR_TRY(rumor_thread_start(&self->thread, "rumor-watcher", watch, self, err));
    self->has_thread = true;
    return RUMOR_OK;
}

void rumor_watcher_stop(rumor_watcher *self)
{
    if (self->has_thread) {
        sem_post(&self->asked);
        pthread_join(self->thread, NULL);
    }
    if (self->device) {
        self->device->ops->destroy_event(self->device, self->event);
        sem_destroy(&self->asked);
        sem_destroy(&self->answered);
    }
    *self = (rumor_watcher){0};
}

rumor_status rumor_watcher_poll(rumor_watcher *self, bool *done, rumor_error *err)
{
    if (!self->is_watching) {
        self->is_watching = true;
        sem_post(&self->asked);
    }
    *done = sem_trywait(&self->answered) == 0;
    if (!*done) {
        return RUMOR_OK;
    }
    self->is_watching = false;
    return self->status == RUMOR_OK ? RUMOR_OK
                                    : rumor_fail(err, self->status, "%s", self->failure.message);
}

void rumor_watcher_settle(rumor_watcher *self)
{
    if (self->is_watching) {
        sem_wait(&self->answered);
        self->is_watching = false;
    }
}
