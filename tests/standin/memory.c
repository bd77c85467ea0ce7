/* The stand-in's device memory. An address is a reservation that faults when touched; the bytes
 * are kept elsewhere. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/standin/gpu.h"
#include "worker/backend/cuda/runtime.h"

typedef struct block {
    struct block *next;
    void *address;
    char *bytes;
    size_t size;
} block;

static block *blocks;

void *standin_find(const void *memory, size_t bytes)
{
    for (const block *at = blocks; at; at = at->next) {
        uintptr_t offset = (uintptr_t)memory - (uintptr_t)at->address;
        if (offset < at->size) {
            REQUIRE(bytes <= at->size - offset, "a range stays inside its allocation");
            return at->bytes + offset;
        }
    }
    return NULL;
}

void *standin_resolve(const void *memory, size_t bytes)
{
    void *found = standin_find(memory, bytes);
    REQUIRE(found, "kernels and NCCL are given device memory that is still allocated");
    return found;
}

cudaError_t cudaMalloc(void **memory, size_t bytes)
{
    standin_enter();
    void *address = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) {
        return standin_leave(cudaErrorMemoryAllocation);
    }
    block *fresh = standin_alloc(sizeof *fresh);
    *fresh = (block){blocks, address, memset(standin_alloc(bytes), 0xFF, bytes), bytes};
    blocks = fresh;
    *memory = address;
    return standin_leave(cudaSuccess);
}

/* Like the real one, it waits for the whole device. */
cudaError_t cudaFree(void *memory)
{
    standin_enter();
    while (!standin_run_streams()) {
        standin_leave(cudaSuccess);
        usleep(100);
        standin_enter();
    }
    block **at = &blocks;
    while (*at && (*at)->address != memory) {
        at = &(*at)->next;
    }
    block *found = *at;
    REQUIRE(found, "only what was allocated is freed");
    *at = found->next;
    munmap(found->address, found->size);
    free(found->bytes);
    free(found);
    return standin_leave(cudaSuccess);
}

typedef struct {
    standin_task task;
    void *to;
    const void *from;
    size_t bytes;
    int value;
} memory_task;

static cudaError_t queue(cudaStream_t stream, memory_task task)
{
    standin_enter();
    memory_task *queued = standin_alloc(sizeof *queued);
    *queued = task;
    standin_enqueue(stream, &queued->task);
    return standin_leave(cudaSuccess);
}

static bool run_copy(standin_task *task)
{
    const memory_task *copy = (memory_task *)task;
    void *to = standin_find(copy->to, copy->bytes);
    const void *from = standin_find(copy->from, copy->bytes);
    memmove(to ? to : copy->to, from ? from : copy->from, copy->bytes);
    return true;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    (void)kind;
    standin_enter();
    bool from_host = !standin_find(from, bytes);
    standin_leave(cudaSuccess);
    queue(stream, (memory_task){{.run = run_copy}, to, from, bytes, 0});
    /* Ordinary host memory has been read on return, which may take waiting for the stream. */
    return from_host ? cudaStreamSynchronize(stream) : cudaSuccess;
}

static bool run_fill(standin_task *task)
{
    const memory_task *fill = (memory_task *)task;
    memset(standin_resolve(fill->to, fill->bytes), fill->value, fill->bytes);
    return true;
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream)
{
    return queue(stream, (memory_task){{.run = run_fill}, memory, NULL, bytes, value});
}

static bool run_add(standin_task *task)
{
    const memory_task *add = (memory_task *)task;
    float *to = standin_resolve(add->to, add->bytes);
    const float *from = standin_resolve(add->from, add->bytes);
    for (size_t i = 0; i < add->bytes / sizeof *to; i++) {
        to[i] += from[i];
    }
    return true;
}

cudaError_t rumor_cuda_launch_add(float *to, const float *from, size_t count, cudaStream_t stream)
{
    REQUIRE(count > 0, "a kernel has at least one block");
    return queue(stream, (memory_task){{.run = run_add}, to, from, count * sizeof *to, 0});
}
