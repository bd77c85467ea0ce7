#include "worker/runtime/uploads.h"

rumor_status rumor_uploads_init(rumor_uploads *self, rumor_device *device, size_t bytes,
                                rumor_error *err)
{
    *self = (rumor_uploads){.device = device};
    for (size_t i = 0; i < RUMOR_UPLOAD_BUFFERS; i++) {
        RUMOR_TRY(device->ops->allocate_pinned(device, bytes, &self->buffers[i], err));
        RUMOR_TRY(device->ops->create_event(device, &self->events[i], err));
    }
    return RUMOR_OK;
}

void rumor_uploads_free(rumor_uploads *self)
{
    rumor_device *device = self->device;
    for (size_t i = 0; device && i < RUMOR_UPLOAD_BUFFERS; i++) {
        device->ops->release_pinned(device, self->buffers[i]);
        device->ops->destroy_event(device, self->events[i]);
    }
    *self = (rumor_uploads){0};
}

rumor_status rumor_uploads_take(rumor_uploads *self, void **buffer, rumor_error *err)
{
    *buffer = self->buffers[self->turn];
    return self->device->ops->wait_event(self->device, self->events[self->turn], err);
}

rumor_status rumor_uploads_send(rumor_uploads *self, void *to, size_t bytes, void *stream,
                                rumor_error *err)
{
    rumor_device *device = self->device;
    size_t turn = self->turn;
    self->turn = (turn + 1) % RUMOR_UPLOAD_BUFFERS;
    RUMOR_TRY(device->ops->copy(device, to, self->buffers[turn], bytes, stream, err));
    return device->ops->record_event(device, self->events[turn], stream, err);
}
