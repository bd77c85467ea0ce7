/* The stand-in's streams and events, whose work runs only when someone asks about it. */
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/standin/gpu.h"

struct standin_stream {
    struct standin_stream *next;
    standin_task *first, *last;
    uint64_t queued, finished;
    int ordinal;
    bool launching;
    bool destroyed; /* it stays in the list, since events may still refer to it */
};

struct standin_event {
    cudaStream_t stream; /* at first the default one of its GPU */
    uint64_t position;
};

rumor_standin_control rumor_standin = {.version = 22600};

static pthread_mutex_t gpu_lock = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
/* Each heads the list of its GPU's streams. */
static struct standin_stream default_streams[STANDIN_MAX_GPUS];
static cudaStream_t running_stream;
static bool device_is_awaited;

void standin_enter_unhindered(void)
{
    standin_ordinal();
    REQUIRE(cudaGetLastError() == cudaSuccess,
            "no error is left behind for the host program to find");
    /* cmocka catches a crash and goes on to the next test, with the lock still taken. */
    REQUIRE(pthread_mutex_lock(&gpu_lock) == 0, "no earlier call has crashed");
}

cudaError_t standin_leave(cudaError_t result)
{
    standin_expose(false);
    pthread_mutex_unlock(&gpu_lock);
    return standin_result(result);
}

static cudaStream_t default_stream(void)
{
    int ordinal = standin_ordinal();
    default_streams[ordinal].ordinal = ordinal;
    return &default_streams[ordinal];
}

int standin_stream_ordinal(cudaStream_t stream)
{
    return stream ? stream->ordinal : standin_ordinal();
}

int standin_working_ordinal(void)
{
    return standin_stream_ordinal(running_stream);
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
    (*stream)->ordinal = standin_ordinal();
    (*stream)->next = default_stream()->next;
    default_stream()->next = *stream;
    return standin_leave(cudaSuccess);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority)
{
    (void)priority;
    return cudaStreamCreateWithFlags(stream, flags);
}

static cudaStream_t use(cudaStream_t stream)
{
    stream = stream ? stream : default_stream();
    REQUIRE(!standin_is_captured(stream), "a captured stream is left to the host program");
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
    if (!task || stream == rumor_standin.held_stream) {
        return false;
    }
    running_stream = stream;
    bool finished = task->run(task);
    running_stream = NULL;
    if (!finished) {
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

static bool run_streams(int ordinal)
{
    bool idle = true;
    for (cudaStream_t stream = &default_streams[ordinal]; stream; stream = stream->next) {
        idle = run_all(stream) && idle;
    }
    return idle;
}

void standin_drain(int ordinal)
{
    device_is_awaited = true;
    while (!run_streams(ordinal)) {
        pause_unlocked();
    }
    device_is_awaited = false;
}

cudaError_t cudaDeviceSynchronize(void)
{
    STANDIN_TRY(standin_enter_unsafe());
    standin_drain(standin_ordinal());
    return standin_leave(cudaSuccess);
}

/* The first answer is "not yet" whenever there is work before the position. */
static cudaError_t query(cudaStream_t stream, uint64_t position)
{
    bool done = stream->finished >= position;
    while (stream->finished < position && run_one(stream)) {
    }
    return done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    STANDIN_TRY(standin_enter_unsafe());
    stream = use(stream);
    return standin_leave(query(stream, stream->queued));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    STANDIN_TRY(standin_enter_unsafe());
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
    (*event)->stream = default_stream();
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
    if (use(stream)->ordinal != event->stream->ordinal) {
        return standin_leave(cudaErrorInvalidResourceHandle);
    }
    event->stream = use(stream);
    event->position = event->stream->queued;
    return standin_leave(cudaSuccess);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event)
{
    STANDIN_TRY(standin_enter_unsafe());
    while (event->stream->finished < event->position) {
        if (!run_one(event->stream) && !run_all(event->stream)) {
            pause_unlocked();
        }
    }
    return standin_leave(cudaSuccess);
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    STANDIN_TRY(standin_enter_unsafe());
    return standin_leave(query(event->stream, event->position));
}
