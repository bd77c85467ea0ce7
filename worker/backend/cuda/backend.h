/* The table through which librumor-cuda.so offers its devices. Needs no CUDA header. */
#ifndef RUMOR_WORKER_BACKEND_CUDA_BACKEND_H
#define RUMOR_WORKER_BACKEND_CUDA_BACKEND_H

#include "worker/backend/device.h"

/* Of NCCL's versions, as ncclGetVersion gives them. */
enum { RUMOR_OLDEST_NCCL = 22600 };

typedef struct {
    const char *version; /* of Rumor: the tables are no stable interface */
    int (*count_devices)(rumor_error *why);
    rumor_status (*describe)(int ordinal, rumor_gpu_facts *gpu, rumor_error *err);
    /* Of the libraries that are loaded, each in its own numbering; 0 when one does not say. */
    void (*read_versions)(int *cuda, int *nccl);
    const struct rumor_device_ops *device;
} rumor_cuda_backend;

#define RUMOR_CUDA_BACKEND_SYMBOL "rumor_cuda_devices"
RUMOR_API extern const rumor_cuda_backend rumor_cuda_devices;

#endif
