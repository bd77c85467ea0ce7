/* Finding a device by name, and loading the CUDA backend when one is asked for. */
#include "worker/backend/device.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "worker/backend/cpu/device.h"
#include "worker/backend/cuda/backend.h"
#include "worker/backend/driver.h"
#include "worker/backend/loader.h"

static pthread_once_t cuda_once = PTHREAD_ONCE_INIT;
static void *cuda_library;
static rumor_error cuda_absence;

static void load_cuda_library(void)
{
    cuda_library = rumor_cuda_library_open(rumor_driver_cuda_version(), &cuda_absence);
}

const void *rumor_cuda_table(const char *symbol)
{
    pthread_once(&cuda_once, load_cuda_library);
    return cuda_library ? dlsym(cuda_library, symbol) : NULL;
}

int rumor_cuda_device_count(rumor_error *why)
{
    const rumor_cuda_backend *backend = rumor_cuda_table(RUMOR_CUDA_BACKEND_SYMBOL);
    if (!backend) {
        rumor_error_set(why, RUMOR_DEVICE, "%s",
                        cuda_library ? "the CUDA library is not Rumor's; check RUMOR_CUDA_LIBRARY"
                                     : cuda_absence.message);
        return 0;
    }
    if (strcmp(backend->version, RUMOR_VERSION) != 0) {
        rumor_error_set(why, RUMOR_DEVICE,
                        "%s is from Rumor %s, and this is %s; build or install Rumor again",
                        rumor_library_holding(backend), backend->version, RUMOR_VERSION);
        return 0;
    }
    return backend->count_devices(why);
}

rumor_status rumor_cuda_describe(int ordinal, rumor_gpu_facts *gpu, rumor_error *err)
{
    const rumor_cuda_backend *backend = rumor_cuda_table(RUMOR_CUDA_BACKEND_SYMBOL);
    RUMOR_TRY(backend->describe(ordinal, gpu, err));
    /* Only the driver knows which GPU a slice is part of. */
    rumor_driver_identify(ordinal, gpu);
    return RUMOR_OK;
}

void rumor_gpu_uuid_text(const rumor_gpu_facts *gpu, char text[RUMOR_UUID_BYTES])
{
    int used = snprintf(text, RUMOR_UUID_BYTES, "GPU");
    for (size_t i = 0; i < sizeof gpu->uuid; i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        used += snprintf(text + used, (size_t)(RUMOR_UUID_BYTES - used), "%s%02x",
                         starts_group ? "-" : "", gpu->uuid[i]);
    }
}

/* Up to six digits and nothing else; otherwise -1. */
static int parse_count(const char *text)
{
    size_t digits = text ? strspn(text, "0123456789") : 0;
    return digits > 0 && digits <= 6 && !text[digits] ? (int)strtol(text, NULL, 10) : -1;
}

static rumor_status open_gpu(int ordinal, rumor_device *out, rumor_error *err)
{
    int count = rumor_cuda_device_count(err);
    if (count == 0) {
        return rumor_fail_within(err, RUMOR_DEVICE, "cannot use cuda:%d", ordinal);
    }
    if (ordinal >= count) {
        return rumor_fail(err, RUMOR_DEVICE, "cannot use cuda:%d: the last GPU here is cuda:%d",
                          ordinal, count - 1);
    }
    rumor_gpu_facts gpu;
    RUMOR_TRY(rumor_cuda_describe(ordinal, &gpu, err));
    const rumor_cuda_backend *backend = rumor_cuda_table(RUMOR_CUDA_BACKEND_SYMBOL);
    *out = (rumor_device){.ops = backend->device, .ordinal = ordinal};
    snprintf(out->name, sizeof out->name, "cuda:%hu", (unsigned short)ordinal);
    rumor_gpu_uuid_text(&gpu, out->uuid);
    return RUMOR_OK;
}

rumor_status rumor_device_open(const char *name, rumor_device *out, rumor_error *err)
{
    if (strcmp(name, "cpu") == 0) {
        *out = (rumor_device){.ops = &rumor_cpu_device_ops, .is_host = true, .name = "cpu"};
        return RUMOR_OK;
    }
    if (strcmp(name, "cuda") == 0) {
        return open_gpu(0, out, err);
    }
    int ordinal = strncmp(name, "cuda:", 5) == 0 ? parse_count(name + 5) : -1;
    if (ordinal < 0) {
        return rumor_fail(err, RUMOR_INVALID, "unknown device '%s'; use cpu, cuda or cuda:N", name);
    }
    return open_gpu(ordinal, out, err);
}

rumor_status rumor_device_copy_now(rumor_device *device, void *to, const void *from, size_t bytes,
                                   void *stream, rumor_error *err)
{
    RUMOR_TRY(device->ops->copy(device, to, from, bytes, stream, err));
    return device->ops->synchronize(device, stream, err);
}

uint32_t rumor_thread_share(uint32_t host_workers)
{
    int threads = parse_count(getenv("RUMOR_THREADS"));
    if (threads > 0) {
        return (uint32_t)threads;
    }
    cpu_set_t allowed[8]; /* room for 8,192 cores */
    if (sched_getaffinity(0, sizeof allowed, allowed) != 0) {
        return 1;
    }
    uint32_t cores = (uint32_t)CPU_COUNT_S(sizeof allowed, allowed);
    int local_workers = parse_count(getenv("RUMOR_LOCAL_WORKERS"));
    uint32_t workers = local_workers > 0 ? (uint32_t)local_workers : RUMOR_MAX(host_workers, 1U);
    return RUMOR_MAX(cores / workers, 1U);
}
