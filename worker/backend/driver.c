#include "worker/backend/driver.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "worker/backend/loader.h"

#define DRIVER_LIBRARY "libcuda.so.1"

/* Values of CUresult. */
enum {
    STUB_LIBRARY = 34,
    NO_DEVICE = 100,
    SYSTEM_NOT_READY = 802,
    SYSTEM_DRIVER_MISMATCH = 803,
    COMPAT_NOT_SUPPORTED = 804,
};

typedef struct {
    int (*init)(unsigned flags);
    int (*get_version)(int *version);
    int (*get_error_string)(int result, const char **text);
    int (*get_count)(int *count);
    int (*get_device)(int *device, int ordinal);
    int (*get_name)(char *name, int bytes, int device);
    int (*get_uuid)(uint8_t *uuid, int device);
} driver_calls;

/* The driver does not bear being unloaded, so its handle is never closed. */
static bool find_calls(int flags, driver_calls *calls)
{
    void *library = dlopen(DRIVER_LIBRARY, RTLD_NOW | RTLD_LOCAL | flags);
    if (!library) {
        return false;
    }
    *calls = (driver_calls){
        .init = dlsym(library, "cuInit"),
        .get_version = dlsym(library, "cuDriverGetVersion"),
        .get_error_string = dlsym(library, "cuGetErrorString"),
        .get_count = dlsym(library, "cuDeviceGetCount"),
        .get_device = dlsym(library, "cuDeviceGet"),
        .get_name = dlsym(library, "cuDeviceGetName"),
        /* Not cuDeviceGetUuid_v2, which tells the slices of one GPU apart. */
        .get_uuid = dlsym(library, "cuDeviceGetUuid"),
    };
    return calls->init && calls->get_version && calls->get_error_string && calls->get_count &&
           calls->get_device && calls->get_name && calls->get_uuid;
}

/* The driver reads the list up to the first entry that is neither an index nor a UUID. */
static bool all_are_hidden(void)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && strspn(visible, "0123456789") == 0 && strncmp(visible, "GPU-", 4) != 0 &&
           strncmp(visible, "MIG-", 4) != 0;
}

/* Images bring the driver's library to machines without a GPU, where it fails in several ways. */
static bool failure_means_gpu(int result)
{
    if (result == STUB_LIBRARY || result == NO_DEVICE || all_are_hidden()) {
        return false;
    }
    return result == SYSTEM_NOT_READY || result == SYSTEM_DRIVER_MISMATCH ||
           result == COMPAT_NOT_SUPPORTED || access("/dev/nvidiactl", F_OK) == 0;
}

void rumor_driver_ask(rumor_driver *out)
{
    *out = (rumor_driver){0};
    driver_calls calls;
    if (!find_calls(0, &calls)) {
        return;
    }
    int result = calls.init(0);
    if (result != STUB_LIBRARY) {
        out->path = rumor_library_holding(calls.init);
        calls.get_version(&out->cuda_version);
    }
    result = result ? result : calls.get_count(&out->gpu_count);
    if (result != 0 && failure_means_gpu(result)) {
        const char *text = NULL;
        calls.get_error_string(result, &text);
        rumor_error_set(&out->failure, RUMOR_DEVICE,
                        "the NVIDIA driver does not start: %s (error %d); repair it, or restart "
                        "the machine if it was just upgraded",
                        text ? text : "no reason given", result);
    }
}

int rumor_driver_cuda_version(void)
{
    driver_calls calls;
    int version = 0;
    return find_calls(0, &calls) && calls.get_version(&version) == 0 ? version : 0;
}

void rumor_driver_identify(int ordinal, rumor_gpu_facts *gpu)
{
    driver_calls calls;
    int device = 0;
    char name[sizeof gpu->name] = "";
    uint8_t uuid[sizeof gpu->uuid];
    if (find_calls(RTLD_NOLOAD, &calls) && calls.get_device(&device, ordinal) == 0 &&
        calls.get_name(name, sizeof name - 1, device) == 0 && calls.get_uuid(uuid, device) == 0) {
        memcpy(gpu->name, name, sizeof name);
        memcpy(gpu->uuid, uuid, sizeof uuid);
    }
}
