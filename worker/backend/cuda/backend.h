/* The table through which librumor-cuda.so offers its devices. Needs no CUDA header. */
#ifndef RUMOR_WORKER_BACKEND_CUDA_BACKEND_H
#define RUMOR_WORKER_BACKEND_CUDA_BACKEND_H

#include "worker/backend/device.h"

typedef struct {
    const char *version; /* of Rumor: the tables are no stable interface */
    int (*count_devices)(rumor_error *why);
    const struct rumor_device_ops *device;
} rumor_cuda_backend;

#define RUMOR_CUDA_BACKEND_SYMBOL "rumor_cuda_devices"
RUMOR_API extern const rumor_cuda_backend rumor_cuda_devices;

#endif
