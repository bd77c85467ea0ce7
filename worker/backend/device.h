/* Where tensors live: memory, streams and events, on the CPU or one GPU. */
#ifndef RUMOR_WORKER_BACKEND_DEVICE_H
#define RUMOR_WORKER_BACKEND_DEVICE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

enum { RUMOR_UUID_BYTES = 41 };

typedef struct rumor_device rumor_device;

/* Any thread may call these; each selects the device itself. A NULL stream is the default one, and
 * any size may be 0. */
struct rumor_device_ops {
    /* Zeroed on return and aligned to 256 bytes. `release` accepts NULL. */
    rumor_status (*allocate)(rumor_device *device, size_t bytes, void **out, rumor_error *err);
    void (*release)(rumor_device *device, void *memory);
    /* Host memory, which a copy uses only when the stream reaches it and does not wait for. */
    rumor_status (*allocate_pinned)(rumor_device *device, size_t bytes, void **out,
                                    rumor_error *err);
    void (*release_pinned)(rumor_device *device, void *memory);
    /* Either side may be host or device memory. Queued: see `synchronize`. */
    rumor_status (*copy)(rumor_device *device, void *to, const void *from, size_t bytes,
                         void *stream, rumor_error *err);
    rumor_status (*zero)(rumor_device *device, void *memory, size_t bytes, void *stream,
                         rumor_error *err);
    /* to[i] += from[i], both on the device. */
    rumor_status (*add)(rumor_device *device, float *to, const float *from, size_t count,
                        void *stream, rumor_error *err);
    rumor_status (*synchronize)(rumor_device *device, void *stream, rumor_error *err);
    /* A stream that does not wait for the default one. */
    rumor_status (*create_stream)(rumor_device *device, void **stream, rumor_error *err);
    void (*destroy_stream)(rumor_device *device, void *stream);
    rumor_status (*create_event)(rumor_device *device, void **event, rumor_error *err);
    void (*destroy_event)(rumor_device *device, void *event);
    rumor_status (*record_event)(rumor_device *device, void *event, void *stream, rumor_error *err);
    rumor_status (*query_event)(rumor_device *device, void *event, bool *done, rumor_error *err);
    /* Sleeps, where `synchronize` may spin. An event that was never recorded is done. */
    rumor_status (*wait_event)(rumor_device *device, void *event, rumor_error *err);
    /* Let this thread, one of the library's own, query and wait while the host program captures a
     * CUDA graph. NULL on the CPU. */
    rumor_status (*adopt_thread)(const rumor_device *device, rumor_error *err);
};

struct rumor_device {
    const struct rumor_device_ops *ops;
    bool is_host; /* its memory is host memory, and its work is done on return */
    int ordinal;
    char name[16]; /* "cpu" or "cuda:N" */
    /* "GPU-" and 36 characters, as nvidia-smi prints it; empty on the CPU. The slices (MIG) of one
     * GPU all have its UUID, because NCCL takes them for one GPU too. */
    char uuid[RUMOR_UUID_BYTES];
};

typedef struct {
    char name[256];
    uint8_t uuid[16];
    uint64_t memory_bytes;
    int capability_major, capability_minor;
} rumor_gpu_facts;

void rumor_gpu_uuid_text(const rumor_gpu_facts *gpu, char text[RUMOR_UUID_BYTES]);

/* Copy, and wait for the stream. */
rumor_status rumor_device_copy_now(rumor_device *device, void *to, const void *from, size_t bytes,
                                   void *stream, rumor_error *err);

/* The usable GPUs. With none, `why` (may be NULL) says what is missing. */
int rumor_cuda_device_count(rumor_error *why);

/* Of a usable GPU. */
rumor_status rumor_cuda_describe(int ordinal, rumor_gpu_facts *gpu, rumor_error *err);

/* "cpu", "cuda" or "cuda:N". A device holds no resources, and may be copied. Opening one creates no
 * CUDA context. */
rumor_status rumor_device_open(const char *name, rumor_device *out, rumor_error *err);

/* A function table that librumor-cuda.so exports, or NULL. The library is loaded on demand (see
 * loader.h), and is never unloaded. */
const void *rumor_cuda_table(const char *symbol);

/* This process's share of the cores that it may use: $RUMOR_THREADS, else those cores divided by
 * $RUMOR_LOCAL_WORKERS, else by `host_workers`. At least 1. */
uint32_t rumor_thread_share(uint32_t host_workers);

#endif
