/* It queues all copies that wait on a stream of its own, and sleeps until they are done. */
#include "worker/link/copier.h"

#include <stdlib.h>

#include "common/thread.h"

struct rumor_copier {
    const rumor_transport_options *options;
    rumor_device device;
    void *stream, *event; /* made at first use */
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    rumor_copy *first, *last;
    bool is_busy, stops;
    rumor_status status;
    rumor_error failure;
};

static rumor_status queue_copy(rumor_copier *self, rumor_copy *copy, rumor_error *err)
{
    rumor_device *device = &self->device;
    if (!copy->pinned) {
        RUMOR_TRY(device->ops->allocate_pinned(device, RUMOR_COPY_BYTES, &copy->pinned, err));
    }
    return device->ops->copy(device, copy->to_device ? copy->on_device : copy->pinned,
                             copy->to_device ? copy->pinned : copy->on_device, copy->bytes,
                             self->stream, err);
}

static rumor_status run(rumor_copier *self, rumor_copy *copies, rumor_error *err)
{
    rumor_device *device = &self->device;
    if (!self->stream) {
        RUMOR_TRY(device->ops->adopt_thread(device, err));
        RUMOR_TRY(device->ops->create_stream(device, &self->stream, err));
    }
    if (!self->event) {
        RUMOR_TRY(device->ops->create_event(device, &self->event, err));
    }
    for (rumor_copy *copy = copies; copy; copy = copy->next) {
        RUMOR_TRY(queue_copy(self, copy, err));
    }
    RUMOR_TRY(device->ops->record_event(device, self->event, self->stream, err));
    RUMOR_TRY(device->ops->wait_event(device, self->event, err));
    while (copies) {
        rumor_copy *copy = copies;
        copies = copy->next;
        copy->done = true;
    }
    return RUMOR_OK;
}

static void *serve(void *argument)
{
    rumor_copier *self = argument;
    pthread_mutex_lock(&self->mutex);
    while (!self->stops) {
        rumor_copy *copies = self->first;
        if (!copies || self->status != RUMOR_OK) {
            pthread_cond_wait(&self->changed, &self->mutex);
            continue;
        }
        self->first = NULL;
        self->is_busy = true;
        pthread_mutex_unlock(&self->mutex);
        rumor_status status = run(self, copies, &self->failure);
        if (status != RUMOR_OK && self->stream) {
            self->device.ops->synchronize(&self->device, self->stream, NULL);
        }
        pthread_mutex_lock(&self->mutex);
        self->status = status;
        self->is_busy = false;
        pthread_cond_broadcast(&self->changed);
        rumor_poller_wake(self->options->poller);
    }
    pthread_mutex_unlock(&self->mutex);
    return NULL;
}

rumor_status rumor_copier_create(const rumor_transport_options *options, rumor_copier **out,
                                 rumor_error *err)
{
    rumor_copier *self = *out = malloc(sizeof *self);
    if (!self) {
        return rumor_fail_memory(err, "a link");
    }
    *self = (rumor_copier){.options = options,
                           .device = options->device,
                           .mutex = PTHREAD_MUTEX_INITIALIZER,
                           .changed = PTHREAD_COND_INITIALIZER};
    RUMOR_TRY(rumor_thread_start(&self->thread, "rumor-copier", serve, self, err));
    self->has_thread = true;
    return RUMOR_OK;
}

void rumor_copier_destroy(rumor_copier *copier)
{
    if (copier && copier->has_thread) {
        pthread_mutex_lock(&copier->mutex);
        copier->stops = true;
        pthread_cond_broadcast(&copier->changed);
        pthread_mutex_unlock(&copier->mutex);
        pthread_join(copier->thread, NULL);
        copier->device.ops->destroy_event(&copier->device, copier->event);
        copier->device.ops->destroy_stream(&copier->device, copier->stream);
    }
    free(copier);
}

void rumor_copier_add(rumor_copier *copier, rumor_copy *copy)
{
    copy->done = false;
    copy->next = NULL;
    pthread_mutex_lock(&copier->mutex);
    *(copier->first ? &copier->last->next : &copier->first) = copy;
    copier->last = copy;
    pthread_cond_broadcast(&copier->changed);
    pthread_mutex_unlock(&copier->mutex);
}

rumor_status rumor_copier_check(rumor_copier *copier, rumor_error *err)
{
    pthread_mutex_lock(&copier->mutex);
    rumor_status status = copier->status;
    pthread_mutex_unlock(&copier->mutex);
    return status == RUMOR_OK ? RUMOR_OK : rumor_fail(err, status, "%s", copier->failure.message);
}

void rumor_copier_settle(rumor_copier *copier)
{
    pthread_mutex_lock(&copier->mutex);
    copier->first = NULL;
    while (copier->is_busy) {
        pthread_cond_wait(&copier->changed, &copier->mutex);
    }
    copier->status = RUMOR_OK;
    pthread_mutex_unlock(&copier->mutex);
}
