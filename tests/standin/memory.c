/* The stand-in's device memory, and copies. No address is given out twice, so that a stale one is
 * always caught. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/standin/gpu.h"
#include "worker/backend/cuda/runtime.h"

static const size_t CAPACITY = (size_t)4 << 30;
enum { PAGE_BYTES = 4096 };

typedef struct block {
    struct block *next;
    size_t offset, size;
    int ordinal;
} block;

static char *addresses; /* what callers get: it faults, except while a kernel runs */
static char *contents;  /* the same memory, for copies and NCCL */
static size_t used;
static size_t allocated[STANDIN_MAX_GPUS];
static block *blocks;
static block *pinned; /* their offsets are host addresses */

static void map_memory(void)
{
    int fd = memfd_create("standin-memory", MFD_CLOEXEC);
    REQUIRE(fd >= 0 && ftruncate(fd, (off_t)CAPACITY) == 0, "shared memory is available");
    addresses = mmap(NULL, CAPACITY, PROT_NONE, MAP_SHARED, fd, 0);
    contents = mmap(NULL, CAPACITY, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    REQUIRE(addresses != MAP_FAILED && contents != MAP_FAILED, "shared memory is available");
    close(fd);
}

void standin_expose(bool exposed)
{
    mprotect(addresses, used, exposed ? PROT_READ | PROT_WRITE : PROT_NONE);
}

/* NULL if `memory` is the host's. */
static const block *find_block(const void *memory, size_t bytes)
{
    uintptr_t offset = (uintptr_t)memory - (uintptr_t)addresses;
    if (offset >= used) {
        return NULL;
    }
    const block *at = blocks;
    while (at && offset - at->offset >= at->size) {
        at = at->next;
    }
    REQUIRE(at && bytes <= at->size - (offset - at->offset), "a range lies in a live allocation");
    return at;
}

void *standin_find(const void *memory, size_t bytes)
{
    return find_block(memory, bytes) ? contents + ((const char *)memory - addresses) : NULL;
}

void *standin_resolve(const void *memory, size_t bytes)
{
    const block *found = find_block(memory, bytes);
    REQUIRE(found, "kernels and NCCL are given device memory");
    REQUIRE(found->ordinal == standin_working_ordinal(), "a GPU works on its own memory");
    return standin_find(memory, bytes);
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    standin_enter();
    *total_bytes = standin_current_gpu().memory_bytes;
    *free_bytes = *total_bytes - allocated[standin_ordinal()];
    return standin_leave(cudaSuccess);
}

cudaError_t cudaMalloc(void **memory, size_t bytes)
{
    STANDIN_TRY(standin_enter_unsafe());
    int ordinal = standin_ordinal();
    if (!addresses) {
        map_memory();
    }
    if (bytes > standin_current_gpu().memory_bytes - allocated[ordinal] ||
        bytes > CAPACITY - used) {
        return standin_leave(cudaErrorMemoryAllocation);
    }
    block *fresh = standin_alloc(sizeof *fresh);
    *fresh = (block){blocks, used, bytes, ordinal};
    allocated[ordinal] += bytes;
    blocks = fresh;
    memset(contents + used, 0xFF, bytes);
    *memory = addresses + used;
    used += (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    return standin_leave(cudaSuccess);
}

/* Like the real one, it waits for the whole device. */
cudaError_t cudaFree(void *memory)
{
    STANDIN_TRY(standin_enter_unsafe());
    const block *owned = find_block(memory, 0);
    standin_drain(owned ? owned->ordinal : standin_ordinal());
    block **at = &blocks;
    while (*at && addresses + (*at)->offset != memory) {
        at = &(*at)->next;
    }
    block *found = *at;
    REQUIRE(found, "only what was allocated is freed");
    *at = found->next;
    allocated[found->ordinal] -= found->size;
    madvise(contents + found->offset, found->size, MADV_REMOVE);
    free(found);
    return standin_leave(cudaSuccess);
}

cudaError_t cudaMallocHost(void **memory, size_t bytes)
{
    STANDIN_TRY(standin_enter_unsafe());
    *memory = standin_alloc(bytes);
    block *fresh = standin_alloc(sizeof *fresh);
    *fresh = (block){pinned, (uintptr_t)*memory, bytes, standin_ordinal()};
    pinned = fresh;
    return standin_leave(cudaSuccess);
}

static block **find_pinned(const void *memory)
{
    block **at = &pinned;
    while (*at && (uintptr_t)memory - (*at)->offset >= (*at)->size) {
        at = &(*at)->next;
    }
    return at;
}

cudaError_t cudaFreeHost(void *memory)
{
    STANDIN_TRY(standin_enter_unsafe());
    standin_drain(standin_ordinal());
    block **at = find_pinned(memory);
    block *found = *at;
    REQUIRE(found, "only what was pinned is freed");
    *at = found->next;
    free(found);
    free(memory);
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
    bool from_host = !standin_find(from, bytes) && !*find_pinned(from);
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
