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

/* One lock covers the whole GPU. Entering requires the thread to have selected the device. */
void standin_enter(void);
/* For what needs no CUDA call, and so goes on while another thread waits for the whole device. */
void standin_enter_unhindered(void);
cudaError_t standin_leave(cudaError_t result);

/* Wait until every stream is idle. Takes the lock. */
void standin_synchronize_device(void);

/* Work on a stream. `run` returns false while it waits for a peer; it is then freed. */
typedef struct standin_task {
    struct standin_task *next;
    bool (*run)(struct standin_task *task);
    pthread_t launcher;
} standin_task;

/* The rest needs the lock. */
void standin_enqueue(cudaStream_t stream, standin_task *task);
/* NCCL has work for this stream that is not on it yet. */
void standin_set_launching(cudaStream_t stream, bool launching);

/* Let a kernel, which is host code here, use device addresses; or no longer. */
void standin_expose(bool exposed);

/* Where a range of device memory really is; NULL if `memory` is the host's. */
void *standin_find(const void *memory, size_t bytes);
/* The same, for what must be device memory. */
void *standin_resolve(const void *memory, size_t bytes);

#endif
