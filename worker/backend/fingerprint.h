/* Noticing that memory has changed, without keeping a copy of it. A fingerprint is compared only
 * with another of the same device. CUDA compiles this too. */
#ifndef RUMOR_WORKER_BACKEND_FINGERPRINT_H
#define RUMOR_WORKER_BACKEND_FINGERPRINT_H

#include "worker/backend/device.h"

enum { RUMOR_FINGERPRINT_WORDS = 512 };

/* A GPU's blocks each write a word of their own, and the host writes only the first. */
typedef struct {
    uint64_t words[RUMOR_FINGERPRINT_WORDS];
} rumor_fingerprint;

/* Its address and its size are even. */
typedef struct {
    const void *data;
    size_t bytes;
    uint64_t label; /* tells equal bytes in different roles apart */
} rumor_specimen;

/* Queue it. The list is host memory, and may change on return. The rest is on the device. */
rumor_status rumor_fingerprint_take(rumor_device *device, const rumor_specimen *specimens,
                                    size_t count, rumor_fingerprint *out, void *stream,
                                    rumor_error *err);

typedef struct {
    /* As above, into one that is zero. */
    rumor_status (*add)(rumor_device *device, const rumor_specimen *specimens, size_t count,
                        rumor_fingerprint *out, void *stream, rumor_error *err);
} rumor_fingerprint_kernels;

#define RUMOR_CUDA_FINGERPRINT_SYMBOL "rumor_cuda_fingerprint_kernels"
RUMOR_API extern const rumor_fingerprint_kernels rumor_cuda_fingerprint_kernels;

#endif
