/* What NVIDIA's driver says of this machine. It needs neither CUDA nor the CUDA backend. */
#ifndef RUMOR_WORKER_BACKEND_DRIVER_H
#define RUMOR_WORKER_BACKEND_DRIVER_H

#include "worker/backend/device.h"

typedef struct {
    const char *path; /* of its library; NULL where there is no driver */
    int cuda_version; /* the newest that it runs: 1000 * major + 10 * minor */
    int gpu_count;    /* of those that CUDA_VISIBLE_DEVICES leaves */
    /* The machine has a GPU, and this is why the driver cannot count it; or RUMOR_OK. */
    rumor_error failure;
} rumor_driver;

/* Starts the driver, after which a forked child cannot use it. Creates no context. */
void rumor_driver_ask(rumor_driver *out);

/* As `cuda_version`, or 0 where there is no driver. Does not start it. */
int rumor_driver_cuda_version(void);

static inline bool rumor_driver_has_gpu(const rumor_driver *driver)
{
    return driver->gpu_count > 0 || driver->failure.code != RUMOR_OK;
}

/* Why no GPU is usable: a driver that does not start comes before what the backend says. */
static inline const rumor_error *rumor_driver_blame(const rumor_driver *driver,
                                                    const rumor_error *backend)
{
    return driver->failure.code != RUMOR_OK ? &driver->failure : backend;
}

/* Overwrites the name and the UUID, if this process has started the driver. */
void rumor_driver_identify(int ordinal, rumor_gpu_facts *gpu);

#endif
