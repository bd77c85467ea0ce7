/* What the stand-in's CUDA runtime offers to its NCCL and its kernels. */
#ifndef RUMOR_TESTS_STANDIN_GPU_H
#define RUMOR_TESTS_STANDIN_GPU_H

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>

#include "tests/standin/control.h"

_Noreturn void standin_break(const char *rule);
#define REQUIRE(condition, rule) ((condition) ? (void)0 : standin_break(rule))

/* Zeroed memory for the stand-in's own use. */
void *standin_alloc(size_t bytes);

/* Keep an error for cudaGetLastError, and return it. */
cudaError_t standin_result(cudaError_t result);

enum { STANDIN_MAX_GPUS = 16, STANDIN_HOST_BYTES = 64 };

/* Two processes share a GPU when `host` and `index` are equal. */
typedef struct {
    char host[STANDIN_HOST_BYTES];
    int index; /* among all of the host's GPUs, whichever CUDA_VISIBLE_DEVICES shows */
    size_t memory_bytes;
} standin_gpu;

/* The GPU that this thread has selected, and its number in this process. */
standin_gpu standin_current_gpu(void);
int standin_ordinal(void);

/* One lock covers all GPUs. Entering requires the thread to have selected one. */
void standin_enter(void);
/* For what needs no CUDA call, and so goes on while another thread waits for the whole device. */
void standin_enter_unhindered(void);
/* For what a graph's capture forbids: queries, waits and allocations. An error spoils the capture,
 * and leaves the lock untaken. */
cudaError_t standin_enter_unsafe(void);
cudaError_t standin_leave(cudaError_t result);

#define STANDIN_TRY(call)                                                                          \
    do {                                                                                           \
        cudaError_t tried = (call);                                                                \
        if (tried != cudaSuccess) {                                                                \
            return tried;                                                                          \
        }                                                                                          \
    } while (0)

/* Work on a stream. `run` returns false while it waits for a peer; it is then freed. */
typedef struct standin_task {
    struct standin_task *next;
    bool (*run)(struct standin_task *task);
    pthread_t launcher;
} standin_task;

/* The rest needs the lock. */
void standin_enqueue(cudaStream_t stream, standin_task *task);
/* The GPU that a stream belongs to. */
int standin_stream_ordinal(cudaStream_t stream);
/* The GPU whose task is running, or else the thread's. */
int standin_working_ordinal(void);
bool standin_is_captured(cudaStream_t stream);
/* Wait until every stream of a GPU is idle. */
void standin_drain(int ordinal);
/* NCCL has work for this stream that is not on it yet. */
void standin_set_launching(cudaStream_t stream, bool launching);

/* Let a kernel, which is host code here, use device addresses. That ends with the lock. */
void standin_expose(bool exposed);

/* Where a range of device memory really is; NULL if `memory` is the host's. */
void *standin_find(const void *memory, size_t bytes);
/* The same, for what must be memory of the working GPU. */
void *standin_resolve(const void *memory, size_t bytes);

typedef struct {
    const char *start;
    size_t bytes;
} standin_extent;

/* The allocation around `memory` if a kernel of the working GPU may use it; otherwise empty. */
standin_extent standin_reachable(const void *memory);

#endif
