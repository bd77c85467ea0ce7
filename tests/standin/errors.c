/* The stand-in's errors: those that CUDA returns, and broken rules, which end the process. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/standin/gpu.h"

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

cudaError_t standin_result(cudaError_t result)
{
    if (result != cudaSuccess) {
        last_error = result;
    }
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
    switch (error) {
    case cudaSuccess:
        return "no error";
    case cudaErrorInvalidValue:
        return "invalid argument";
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorInvalidConfiguration:
        return "invalid configuration argument";
    case cudaErrorInsufficientDriver:
        return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorNoDevice:
        return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
        return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle:
        return "invalid resource handle";
    case cudaErrorIllegalState:
        return "the operation cannot be performed in the present state";
    case cudaErrorNotReady:
        return "device not ready";
    case cudaErrorStreamCaptureUnsupported:
        return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
        return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureWrongThread:
        return "attempt to terminate a thread-local capture sequence from another thread";
    }
    return "unrecognized error code";
}
