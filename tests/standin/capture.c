/* What the capture of a CUDA graph forbids to the threads of a process. It records no work. */
#include <stdlib.h>

#include "tests/standin/gpu.h"

/* A capture, and afterwards its empty graph. */
struct standin_graph {
    struct standin_graph *next;
    cudaStream_t stream;
    cudaStreamCaptureMode mode;
    pthread_t owner;
    bool is_invalid;
};

static cudaGraph_t captures;
static _Thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

static cudaGraph_t *find_capture(cudaStream_t stream)
{
    cudaGraph_t *at = &captures;
    while (*at && (*at)->stream != stream) {
        at = &(*at)->next;
    }
    return at;
}

bool standin_is_captured(cudaStream_t stream)
{
    return *find_capture(stream) != NULL;
}

static bool forbids_this_thread(cudaGraph_t capture)
{
    if (thread_mode == cudaStreamCaptureModeRelaxed) {
        return false;
    }
    if (pthread_equal(capture->owner, pthread_self())) {
        return capture->mode != cudaStreamCaptureModeRelaxed;
    }
    return capture->mode == cudaStreamCaptureModeGlobal &&
           thread_mode == cudaStreamCaptureModeGlobal;
}

cudaError_t standin_enter_unsafe(void)
{
    standin_enter();
    cudaError_t result = cudaSuccess;
    for (cudaGraph_t capture = captures; capture; capture = capture->next) {
        if (forbids_this_thread(capture)) {
            capture->is_invalid = true;
            result = cudaErrorStreamCaptureUnsupported;
        }
    }
    return result == cudaSuccess ? result : standin_leave(result);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode)
{
    cudaStreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode)
{
    standin_enter();
    if (!stream || standin_is_captured(stream)) {
        return standin_leave(stream ? cudaErrorIllegalState : cudaErrorStreamCaptureUnsupported);
    }
    cudaGraph_t capture = standin_alloc(sizeof *capture);
    *capture = (struct standin_graph){captures, stream, mode, pthread_self(), false};
    captures = capture;
    return standin_leave(cudaSuccess);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph)
{
    standin_enter();
    *graph = NULL;
    cudaGraph_t *at = find_capture(stream);
    cudaGraph_t capture = *at;
    if (!capture) {
        return standin_leave(cudaErrorIllegalState);
    }
    if (capture->mode != cudaStreamCaptureModeRelaxed &&
        !pthread_equal(capture->owner, pthread_self())) {
        return standin_leave(cudaErrorStreamCaptureWrongThread);
    }
    *at = capture->next;
    if (capture->is_invalid) {
        free(capture);
        return standin_leave(cudaErrorStreamCaptureInvalidated);
    }
    *graph = capture;
    return standin_leave(cudaSuccess);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    free(graph);
    return standin_result(graph ? cudaSuccess : cudaErrorInvalidValue);
}
