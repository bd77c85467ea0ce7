/* A GPU as a device, on the CUDA runtime. */
#include <nccl.h>
#include <stdio.h>
#include <string.h>

#include "worker/backend/cuda/backend.h"
#include "worker/backend/cuda/runtime.h"

rumor_status rumor_cuda_check(const rumor_device *device, cudaError_t result, const char *action,
                              rumor_error *err)
{
    if (result == cudaSuccess) {
        return RUMOR_OK;
    }
    cudaGetLastError();
    rumor_status code = result == cudaErrorMemoryAllocation ? RUMOR_NO_MEMORY : RUMOR_DEVICE;
    return rumor_fail(err, code, "cannot %s on %s: %s", action, device->name,
                      cudaGetErrorString(result));
}

rumor_status rumor_cuda_select(const rumor_device *device, rumor_error *err)
{
    return rumor_cuda_check(device, cudaSetDevice(device->ordinal), "work", err);
}

static rumor_status adopt_thread(const rumor_device *device, rumor_error *err)
{
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    RUMOR_TRY(rumor_cuda_select(device, err));
    return rumor_cuda_check(device, cudaThreadExchangeStreamCaptureMode(&mode),
                            "work beside the capture of a graph", err);
}

static rumor_status create_stream(rumor_device *device, void **stream, rumor_error *err)
{
    *stream = NULL;
    RUMOR_TRY(rumor_cuda_select(device, err));
    cudaStream_t created = NULL;
    RUMOR_TRY(rumor_cuda_check(device, cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking),
                               "create a stream", err));
    *stream = created;
    return RUMOR_OK;
}

static void destroy_stream(rumor_device *device, void *stream)
{
    if (stream && rumor_cuda_select(device, NULL) == RUMOR_OK) {
        rumor_cuda_check(device, cudaStreamDestroy(stream), "destroy a stream", NULL);
    }
}

static rumor_status synchronize(rumor_device *device, void *stream, rumor_error *err)
{
    RUMOR_TRY(rumor_cuda_select(device, err));
    return rumor_cuda_check(device, cudaStreamSynchronize(stream), "finish queued work", err);
}

static rumor_status zero(rumor_device *device, void *memory, size_t bytes, void *stream,
                         rumor_error *err)
{
    if (bytes == 0) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_cuda_select(device, err));
    return rumor_cuda_check(device, cudaMemsetAsync(memory, 0, bytes, stream), "zero memory", err);
}

/* On a stream of its own, so as not to wait for what the host program has queued. */
static rumor_status zero_now(rumor_device *device, void *memory, size_t bytes, rumor_error *err)
{
    void *stream = NULL;
    RUMOR_TRY(create_stream(device, &stream, err));
    rumor_status status = zero(device, memory, bytes, stream, err);
    if (status == RUMOR_OK) {
        status = synchronize(device, stream, err);
    }
    destroy_stream(device, stream);
    return status;
}

static void release(rumor_device *device, void *memory)
{
    if (memory && rumor_cuda_select(device, NULL) == RUMOR_OK) {
        rumor_cuda_check(device, cudaFree(memory), "free memory", NULL);
    }
}

static rumor_status allocate(rumor_device *device, size_t bytes, void **out, rumor_error *err)
{
    *out = NULL;
    RUMOR_TRY(rumor_cuda_select(device, err));
    void *memory = NULL;
    rumor_status status =
        rumor_cuda_check(device, cudaMalloc(&memory, bytes ? bytes : 1), "allocate", err);
    if (status != RUMOR_OK) {
        return rumor_fail_within(err, status, "%zu bytes", bytes);
    }
    status = zero_now(device, memory, bytes, err);
    if (status != RUMOR_OK) {
        release(device, memory);
        return status;
    }
    *out = memory;
    return RUMOR_OK;
}

static rumor_status allocate_pinned(rumor_device *device, size_t bytes, void **out,
                                    rumor_error *err)
{
    *out = NULL;
    RUMOR_TRY(rumor_cuda_select(device, err));
    return rumor_cuda_check(device, cudaMallocHost(out, bytes ? bytes : 1), "pin host memory", err);
}

static void release_pinned(rumor_device *device, void *memory)
{
    if (memory && rumor_cuda_select(device, NULL) == RUMOR_OK) {
        rumor_cuda_check(device, cudaFreeHost(memory), "free pinned memory", NULL);
    }
}

static rumor_status copy(rumor_device *device, void *to, const void *from, size_t bytes,
                         void *stream, rumor_error *err)
{
    if (bytes == 0) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_cuda_select(device, err));
    return rumor_cuda_check(device, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream),
                            "copy memory", err);
}

static rumor_status add(rumor_device *device, float *to, const float *from, size_t count,
                        void *stream, rumor_error *err)
{
    if (count == 0) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_cuda_select(device, err));
    return rumor_cuda_check(device, rumor_cuda_launch_add(to, from, count, stream), "add", err);
}

static rumor_status create_event(rumor_device *device, void **event, rumor_error *err)
{
    *event = NULL;
    RUMOR_TRY(rumor_cuda_select(device, err));
    cudaEvent_t created = NULL;
    const unsigned flags = cudaEventDisableTiming | cudaEventBlockingSync;
    RUMOR_TRY(rumor_cuda_check(device, cudaEventCreateWithFlags(&created, flags), "create an event",
                               err));
    *event = created;
    return RUMOR_OK;
}

static void destroy_event(rumor_device *device, void *event)
{
    if (event && rumor_cuda_select(device, NULL) == RUMOR_OK) {
        rumor_cuda_check(device, cudaEventDestroy(event), "destroy an event", NULL);
    }
}

static rumor_status record_event(rumor_device *device, void *event, void *stream, rumor_error *err)
{
    RUMOR_TRY(rumor_cuda_select(device, err));
    return rumor_cuda_check(device, cudaEventRecord(event, stream), "record an event", err);
}

static rumor_status query_event(rumor_device *device, void *event, bool *done, rumor_error *err)
{
    RUMOR_TRY(rumor_cuda_select(device, err));
    cudaError_t result = cudaEventQuery(event);
    *done = result == cudaSuccess;
    if (result == cudaErrorNotReady) {
        cudaGetLastError();
        return RUMOR_OK;
    }
    return rumor_cuda_check(device, result, "finish queued work", err);
}

static rumor_status wait_event(rumor_device *device, void *event, rumor_error *err)
{
    RUMOR_TRY(rumor_cuda_select(device, err));
    return rumor_cuda_check(device, cudaEventSynchronize(event), "finish queued work", err);
}

static int count_devices(rumor_error *why)
{
    int count = 0;
    cudaError_t result = cudaGetDeviceCount(&count);
    if (result == cudaSuccess && count > 0) {
        return count;
    }
    cudaGetLastError();
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver > 0 && result == cudaErrorInsufficientDriver) {
        rumor_error_set(why, RUMOR_DEVICE,
                        "the NVIDIA driver is for CUDA %d.%d, and too old for the CUDA backend; "
                        "upgrade it, or build Rumor with CUDA %d",
                        driver / 1000, driver % 1000 / 10, driver / 1000);
        return 0;
    }
    rumor_error_set(why, RUMOR_DEVICE, "%s%s", driver == 0 ? "" : "CUDA does not start: ",
                    driver == 0 ? "no NVIDIA driver is installed"
                                : cudaGetErrorString(result ? result : cudaErrorNoDevice));
    return 0;
}

static rumor_status describe(int ordinal, rumor_gpu_facts *gpu, rumor_error *err)
{
    rumor_device device = {0};
    snprintf(device.name, sizeof device.name, "cuda:%hu", (unsigned short)ordinal);
    struct cudaDeviceProp found;
    RUMOR_TRY(rumor_cuda_check(&device, cudaGetDeviceProperties(&found, ordinal),
                               "read the properties", err));
    *gpu = (rumor_gpu_facts){.memory_bytes = found.totalGlobalMem,
                             .capability_major = found.major,
                             .capability_minor = found.minor};
    snprintf(gpu->name, sizeof gpu->name, "%s", found.name);
    memcpy(gpu->uuid, found.uuid.bytes, sizeof gpu->uuid);
    return RUMOR_OK;
}

static void read_versions(int *cuda, int *nccl)
{
    if (cudaRuntimeGetVersion(cuda) != cudaSuccess) {
        cudaGetLastError();
        *cuda = 0;
    }
    if (ncclGetVersion(nccl) != ncclSuccess) {
        *nccl = 0;
    }
}

static const struct rumor_device_ops device_ops = {
    .allocate = allocate,
    .release = release,
    .allocate_pinned = allocate_pinned,
    .release_pinned = release_pinned,
    .copy = copy,
    .zero = zero,
    .add = add,
    .synchronize = synchronize,
    .create_stream = create_stream,
    .destroy_stream = destroy_stream,
    .create_event = create_event,
    .destroy_event = destroy_event,
    .record_event = record_event,
    .query_event = query_event,
    .wait_event = wait_event,
    .adopt_thread = adopt_thread,
};

const rumor_cuda_backend rumor_cuda_devices = {
    .version = RUMOR_VERSION,
    .count_devices = count_devices,
    .describe = describe,
    .read_versions = read_versions,
    .device = &device_ops,
};
