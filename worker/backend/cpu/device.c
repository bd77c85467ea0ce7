/* Host memory. Work is done on return, so streams and events are all NULL. */
#include "worker/backend/cpu/device.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/simd.h"

enum { ALIGNMENT = 256, HUGE_PAGE_BYTES = 2 << 20 };

static rumor_status allocate(rumor_device *device, size_t bytes, void **out, rumor_error *err)
{
    (void)device;
    *out = NULL;
    if (bytes > PTRDIFF_MAX || posix_memalign(out, ALIGNMENT, bytes ? bytes : 1) != 0) {
        return rumor_fail(err, RUMOR_NO_MEMORY, "cannot allocate %zu bytes of memory", bytes);
    }
    /* Passes over a whole model miss the TLB less on huge pages. Only the inside is advised:
     * aligning every buffer alike would make their elements compete for the same cache sets. */
    size_t lead = -(uintptr_t)*out % HUGE_PAGE_BYTES;
    if (bytes >= lead + HUGE_PAGE_BYTES) {
        size_t pages = (bytes - lead) / HUGE_PAGE_BYTES;
        madvise((char *)*out + lead, pages * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
    }
    memset(*out, 0, bytes);
    return RUMOR_OK;
}

static void release(rumor_device *device, void *memory)
{
    (void)device;
    free(memory);
}

static rumor_status copy(rumor_device *device, void *to, const void *from, size_t bytes,
                         void *stream, rumor_error *err)
{
    (void)device, (void)stream, (void)err;
    if (bytes > 0) {
        memmove(to, from, bytes);
    }
    return RUMOR_OK;
}

static rumor_status zero(rumor_device *device, void *memory, size_t bytes, void *stream,
                         rumor_error *err)
{
    (void)device, (void)stream, (void)err;
    if (bytes > 0) {
        memset(memory, 0, bytes);
    }
    return RUMOR_OK;
}

RUMOR_SIMD_CLONES static rumor_status add(rumor_device *device, float *to, const float *from,
                                          size_t count, void *stream, rumor_error *err)
{
    (void)device, (void)stream, (void)err;
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        to[i] += from[i];
    }
    return RUMOR_OK;
}

static rumor_status synchronize(rumor_device *device, void *stream, rumor_error *err)
{
    (void)device, (void)stream, (void)err;
    return RUMOR_OK;
}

static rumor_status create_handle(rumor_device *device, void **handle, rumor_error *err)
{
    (void)device, (void)err;
    *handle = NULL;
    return RUMOR_OK;
}

static void destroy_handle(rumor_device *device, void *handle)
{
    (void)device, (void)handle;
}

static rumor_status record_event(rumor_device *device, void *event, void *stream, rumor_error *err)
{
    (void)device, (void)event, (void)stream, (void)err;
    return RUMOR_OK;
}

static rumor_status query_event(rumor_device *device, void *event, bool *done, rumor_error *err)
{
    (void)device, (void)event, (void)err;
    *done = true;
    return RUMOR_OK;
}

const struct rumor_device_ops rumor_cpu_device_ops = {
    .allocate = allocate,
    .release = release,
    .allocate_pinned = allocate,
    .release_pinned = release,
    .copy = copy,
    .zero = zero,
    .add = add,
    .synchronize = synchronize,
    .create_stream = create_handle,
    .destroy_stream = destroy_handle,
    .create_event = create_handle,
    .destroy_event = destroy_handle,
    .record_event = record_event,
    .query_event = query_event,
    .wait_event = synchronize,
};
