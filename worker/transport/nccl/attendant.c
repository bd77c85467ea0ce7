/* Running calls on a thread of their own; see attendant.h. */
#include "worker/transport/nccl/attendant.h"

#include <errno.h>

#include "common/thread.h"

static void await(sem_t *semaphore)
{
    while (sem_wait(semaphore) != 0 && errno == EINTR) {
    }
}

/* Being asked with no call means stop. */
static void *attend(void *argument)
{
    rumor_attendant *self = argument;
    const rumor_device *device = &self->options->device;
    for (await(&self->asked); self->call; await(&self->asked)) {
        self->status = device->ops->adopt_thread(device, &self->failure);
        if (self->status == RUMOR_OK) {
            self->status = self->call(self->context, &self->failure);
        }
        sem_post(&self->answered);
        self->options->wake(self->options->poller);
    }
    return NULL;
}

rumor_status rumor_attendant_start(rumor_attendant *self, const rumor_transport_options *options,
                                   rumor_error *err)
{
    *self = (rumor_attendant){.options = options};
    sem_init(&self->asked, 0, 0);
    sem_init(&self->answered, 0, 0);
    RUMOR_TRY(rumor_thread_start(&self->thread, "rumor-nccl", attend, self, err));
    self->has_thread = true;
    return RUMOR_OK;
}

void rumor_attendant_stop(rumor_attendant *self)
{
    if (self->has_thread) {
        sem_post(&self->asked);
        pthread_join(self->thread, NULL);
    }
    if (self->options) {
        sem_destroy(&self->asked);
        sem_destroy(&self->answered);
    }
    *self = (rumor_attendant){0};
}

void rumor_attendant_ask(rumor_attendant *self, rumor_attendant_call *call, void *context)
{
    self->call = call;
    self->context = context;
    sem_post(&self->asked);
}

rumor_status rumor_attendant_poll(rumor_attendant *self, bool *done, rumor_error *err)
{
    *done = sem_trywait(&self->answered) == 0;
    if (!*done) {
        return RUMOR_OK;
    }
    self->call = NULL;
    return self->status == RUMOR_OK ? RUMOR_OK
                                    : rumor_fail(err, self->status, "%s", self->failure.message);
}

void rumor_attendant_settle(rumor_attendant *self)
{
    if (self->call) {
        await(&self->answered);
        self->call = NULL;
    }
}
