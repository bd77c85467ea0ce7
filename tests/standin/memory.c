/* The stand-in's device memory, and copies. No address is given out twice, so that a stale one is
 * always caught. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/standin/gpu.h"

static const size_t ADDRESS_BYTES = (size_t)64 << 30;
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
    REQUIRE(fd >= 0 && ftruncate(fd, (off_t)ADDRESS_BYTES) == 0, "shared memory is available");
    addresses = mmap(NULL, ADDRESS_BYTES, PROT_NONE, MAP_SHARED, fd, 0);
    contents = mmap(NULL, ADDRESS_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    REQUIRE(addresses != MAP_FAILED && contents != MAP_FAILED, "shared memory is available");
    close(fd);
    /* A core dump would fill it all. */
    madvise(addresses, ADDRESS_BYTES, MADV_DONTDUMP);
    madvise(contents, ADDRESS_BYTES, MADV_DONTDUMP);
}

void standin_expose(bool exposed)
{
    static bool is_exposed;
    if (exposed == is_exposed) {
        return;
    }
    is_exposed = exposed;
    /* Its cost grows with the range, so what lies below the oldest allocation is left out. */
    size_t start = used;
    for (const block *at = blocks; at; at = at->next) {
        start = at->offset - at->offset % (size_t)getpagesize();
    }
    mprotect(addresses + start, used - start, exposed ? PROT_READ | PROT_WRITE : PROT_NONE);
}

static const block *block_around(const void *memory)
{
    uintptr_t offset = (uintptr_t)memory - (uintptr_t)addresses;
    const block *at = blocks;
    while (at && offset - at->offset >= at->size) {
        at = at->next;
    }
    return at;
}

/* NULL if `memory` is the host's. */
static const block *find_block(const void *memory, size_t bytes)
{
    uintptr_t offset = (uintptr_t)memory - (uintptr_t)addresses;
    if (offset >= used) {
        return NULL;
    }
    const block *at = block_around(memory);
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
    if (bytes > standin_current_gpu().memory_bytes - allocated[ordinal]) {
        return standin_leave(cudaErrorMemoryAllocation);
    }
    /* A gap follows, so that running past the end lands in no other allocation. */
    size_t span = (bytes / PAGE_BYTES + 2) * PAGE_BYTES;
    REQUIRE(span <= ADDRESS_BYTES - used, "a process allocates at most 64 GiB, freed or not");
    block *fresh = standin_alloc(sizeof *fresh);
    *fresh = (block){blocks, used, bytes, ordinal};
    allocated[ordinal] += bytes;
    blocks = fresh;
    memset(contents + used, 0xFF, bytes);
    *memory = addresses + used;
    used += span;
    return standin_leave(cudaSuccess);
}

/* Like the real one, it waits for the whole device. */
cudaError_t cudaFree(void *memory)
{
    STANDIN_TRY(standin_enter_unsafe());
    const block *owned = find_block(memory, 0);
    standin_drain(owned ? owned->ordinal : standin_ordinal());
    standin_expose(false);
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

standin_extent standin_reachable(const void *memory)
{
    const block *found = block_around(memory);
    if (found && found->ordinal == standin_working_ordinal()) {
        return (standin_extent){addresses + found->offset, found->size};
    }
    found = *find_pinned(memory);
    return found ? (standin_extent){(const char *)found->offset, found->size} : (standin_extent){0};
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
