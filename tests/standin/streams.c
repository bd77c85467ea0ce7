/* The stand-in's streams and events, whose work runs only when someone asks about it. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/standin/gpu.h"

struct standin_stream {
    struct standin_stream *next;
    standin_task *first, *last;
    uint64_t queued, finished;
    bool launching;
    bool destroyed; /* it stays in the list, since events may still refer to it */
};

struct standin_event {
    cudaStream_t stream;
    uint64_t position;
};

rumor_standin_control rumor_standin = {.version = 22600};

static pthread_mutex_t gpu_lock = PTHREAD_MUTEX_INITIALIZER;
static struct standin_stream default_stream;
static bool device_is_awaited;
static _Thread_local bool has_device;
static _Thread_local cudaError_t last_error;

void standin_break(const char *rule)
{
    fprintf(stderr, "the stand-in for CUDA and NCCL saw this rule broken: %s\n", rule);
    abort();
}

void *standin_alloc(size_t bytes)
{
    void *memory = calloc(1, bytes ? bytes : 1);
    REQUIRE(memory, "the test fits in memory");
    return memory;
}

void standin_enter_unhindered(void)
{
    REQUIRE(has_device, "a thread selects the device before it uses it");
    REQUIRE(last_error == cudaSuccess, "no error is left behind for the host program to find");
    pthread_mutex_lock(&gpu_lock);
}

cudaError_t standin_leave(cudaError_t result)
{
    pthread_mutex_unlock(&gpu_lock);
    last_error = result;
    return result;
}

cudaError_t cudaGetLastError(void)
{
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error)
{
    return error == cudaErrorMemoryAllocation ? "out of memory" : "some other error";
}

cudaError_t cudaDriverGetVersion(int *version)
{
    *version = 13000;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal)
{
    REQUIRE(ordinal == 0, "there is one device");
    has_device = true;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest)
{
    *lowest = 0;
    *highest = -1;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
{
    REQUIRE(flags == cudaStreamNonBlocking, "no stream is tied to the default one");
    standin_enter();
    *stream = standin_alloc(sizeof **stream);
    (*stream)->next = default_stream.next;
    default_stream.next = *stream;
    return standin_leave(cudaSuccess);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority)
{
    (void)priority;
    return cudaStreamCreateWithFlags(stream, flags);
}

static cudaStream_t use(cudaStream_t stream)
{
    stream = stream ? stream : &default_stream;
    REQUIRE(!stream->destroyed, "a destroyed stream is not used");
    REQUIRE(!stream->launching, "a stream is not touched while NCCL is in progress");
    return stream;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    standin_enter();
    use(stream)->destroyed = true;
    return standin_leave(cudaSuccess);
}

void standin_set_launching(cudaStream_t stream, bool launching)
{
    stream->launching = launching;
}

void standin_enqueue(cudaStream_t stream, standin_task *task)
{
    stream = use(stream);
    task->launcher = pthread_self();
    *(stream->first ? &stream->last->next : &stream->first) = task;
    stream->last = task;
    stream->queued++;
}

static void pause_unlocked(void)
{
    standin_leave(cudaSuccess);
    usleep(100);
    standin_enter_unhindered();
}

void standin_enter(void)
{
    standin_enter_unhindered();
    while (device_is_awaited) {
        pause_unlocked();
    }
}

static bool run_one(cudaStream_t stream)
{
    standin_task *task = stream->first;
    if (!task || stream == rumor_standin.held_stream || !task->run(task)) {
        return false;
    }
    stream->first = task->next;
    stream->finished++;
    free(task);
    return true;
}

static bool run_all(cudaStream_t stream)
{
    while (run_one(stream)) {
    }
    REQUIRE(!stream->first || stream == rumor_standin.held_stream ||
                !pthread_equal(stream->first->launcher, pthread_self()),
            "the thread that must abort NCCL never blocks on a stream that waits for a peer");
    return !stream->first;
}

static bool run_streams(void)
{
    bool idle = true;
    for (cudaStream_t stream = &default_stream; stream; stream = stream->next) {
        idle = run_all(stream) && idle;
    }
    return idle;
}

void standin_synchronize_device(void)
{
    standin_enter();
    device_is_awaited = true;
    while (!run_streams()) {
        pause_unlocked();
    }
    device_is_awaited = false;
    standin_leave(cudaSuccess);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    standin_enter();
    while (!run_all(use(stream))) {
        pause_unlocked();
    }
    return standin_leave(cudaSuccess);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    (void)flags;
    standin_enter();
    *event = standin_alloc(sizeof **event);
    (*event)->stream = &default_stream;
    return standin_leave(cudaSuccess);
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    standin_enter();
    event->stream = use(stream);
    event->position = event->stream->queued;
    return standin_leave(cudaSuccess);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    standin_enter();
    while (event->stream->finished < event->position) {
        if (!run_one(event->stream) && !run_all(event->stream)) {
            pause_unlocked();
        }
    }
    return standin_leave(cudaSuccess);
}

/* The first answer is "not yet" whenever there is work before the event. */
cudaError_t cudaEventQuery(cudaEvent_t event)
{
    standin_enter();
    bool done = event->stream->finished >= event->position;
    while (event->stream->finished < event->position && run_one(event->stream)) {
    }
    return standin_leave(done ? cudaSuccess : cudaErrorNotReady);
}
