/* Batches on their way to a GPU. Pinned buffers take turns, so that the host gathers the next batch
 * while the GPU still works, and is never more than two batches ahead of it. */
#ifndef RUMOR_WORKER_RUNTIME_UPLOADS_H
#define RUMOR_WORKER_RUNTIME_UPLOADS_H

#include "worker/backend/device.h"

enum { RUMOR_UPLOAD_BUFFERS = 4 }; /* x and y of two batches */

/* Zero is an empty one. */
typedef struct {
    rumor_device *device;
    void *buffers[RUMOR_UPLOAD_BUFFERS];
    void *events[RUMOR_UPLOAD_BUFFERS]; /* after each buffer's last copy */
    size_t turn;
} rumor_uploads;

/* Each buffer has `bytes`. Call `free` after a failure too. */
rumor_status rumor_uploads_init(rumor_uploads *self, rumor_device *device, size_t bytes,
                                rumor_error *err);
void rumor_uploads_free(rumor_uploads *self);

/* The buffer to fill next, once the GPU has read what it held. */
rumor_status rumor_uploads_take(rumor_uploads *self, void **buffer, rumor_error *err);
/* Queue the copy of that buffer. */
rumor_status rumor_uploads_send(rumor_uploads *self, void *to, size_t bytes, void *stream,
                                rumor_error *err);

#endif
