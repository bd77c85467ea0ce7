/* Device memory that grows to the largest size asked of it. */
#ifndef RUMOR_WORKER_BACKEND_SCRATCH_H
#define RUMOR_WORKER_BACKEND_SCRATCH_H

#include "worker/backend/device.h"

/* Zero is empty. */
typedef struct {
    void *memory;
    size_t bytes;
} rumor_scratch;

/* The room that one piece takes, so that the next is aligned too. */
static inline size_t rumor_scratch_span(size_t bytes)
{
    return (bytes + 255) / 256 * 256;
}

static inline void rumor_scratch_free(rumor_scratch *scratch, rumor_device *device)
{
    device->ops->release(device, scratch->memory);
    *scratch = (rumor_scratch){0};
}

/* Growing loses the contents and waits for the whole GPU, so no transfer may be in flight. */
static inline rumor_status rumor_scratch_reserve(rumor_scratch *scratch, rumor_device *device,
                                                 size_t bytes, rumor_error *err)
{
    if (bytes > scratch->bytes) {
        rumor_scratch_free(scratch, device);
        RUMOR_TRY(device->ops->allocate(device, bytes, &scratch->memory, err));
        scratch->bytes = bytes;
    }
    return RUMOR_OK;
}

#endif
