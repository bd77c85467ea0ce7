/* A kernel may touch its thread's stack, its arguments, constants, the allocations of its GPU,
 * pinned memory, and shared memory.
 *
 * Shared memory is static here, and so lies among the variables that start as zero. Each byte
 * remembers who used it in which phase, so a race is found in whatever order the threads ran. */
#include "tests/standin/kernels/access.h"

#include <string.h>

#include "tests/standin/gpu.h"
#include "tests/standin/kernels/block.h"

/* From the linker: this library's start, and its variables that start as zero. */
__attribute__((visibility("hidden"))) extern const char __ehdr_start[], __bss_start[], _end[];

enum { SEVERAL = UINT16_MAX, PAGE_BITS = 12, CACHED_PAGES = 251 };

typedef struct {
    uint64_t write_phase, read_phase;
    uint16_t writer, reader;
    uint32_t settled_bytes; /* so many from here have SEVERAL readers in `read_phase` */
} history;

static history *histories;
static standin_extent arguments;
static standin_extent recent[CACHED_PAGES]; /* the allocation last found around a page */

void standin_access_begin_kernel(const standin_kernel *kernel)
{
    if (!histories) {
        histories = standin_alloc(((uintptr_t)_end - (uintptr_t)__bss_start) * sizeof *histories);
    }
    arguments = (standin_extent){kernel->arguments, kernel->argument_bytes};
    memset(recent, 0, sizeof recent);
}

static bool holds(standin_extent extent, const char *address, size_t bytes)
{
    size_t offset = (uintptr_t)address - (uintptr_t)extent.start;
    return offset < extent.bytes && bytes <= extent.bytes - offset;
}

static standin_extent between(const char *start, const char *end)
{
    return (standin_extent){start, (uintptr_t)end - (uintptr_t)start};
}

/* A place in the library's code, as addr2line takes it. */
static size_t offset_of(const void *code)
{
    return (uintptr_t)code - (uintptr_t)__ehdr_start - 1;
}

_Noreturn static void report_race(const char *own_use, const char *other_use, const void *code)
{
    standin_fault("a __syncthreads lies between two threads' uses of shared memory: this one %s "
                  "what another %s, at code offset %#zx",
                  own_use, other_use, offset_of(code));
}

static void write_shared(history *first, size_t bytes, const void *code)
{
    const standin_turn now = standin_now;
    for (history *byte = first; byte < first + bytes; byte++) {
        if (byte->write_phase == now.phase && byte->writer != now.thread) {
            report_race("writes", "wrote", code);
        }
        if (byte->read_phase == now.phase && byte->reader != now.thread) {
            report_race("writes", "read", code);
        }
        byte->write_phase = now.phase;
        byte->writer = now.thread;
    }
}

static void read_shared(history *first, size_t bytes, const void *code)
{
    const standin_turn now = standin_now;
    bool settled = true;
    for (history *byte = first; byte < first + bytes; byte++) {
        if (byte->write_phase < now.first_phase) {
            standin_fault("shared memory is written, and a __syncthreads passed, before it is "
                          "read: at code offset %#zx",
                          offset_of(code));
        }
        if (byte->write_phase == now.phase && byte->writer != now.thread) {
            report_race("reads", "wrote", code);
        }
        bool alone = byte->read_phase != now.phase || byte->reader == now.thread;
        byte->reader = alone ? now.thread : SEVERAL;
        byte->read_phase = now.phase;
        byte->settled_bytes = 0;
        settled = settled && !alone;
    }
    first->settled_bytes = settled ? (uint32_t)bytes : 0;
}

__attribute__((noinline)) static void check_elsewhere(standin_extent *cached, const char *address,
                                                      size_t bytes, bool writes, const void *code)
{
    if (!writes && (holds(arguments, address, bytes) ||
                    holds(between(__ehdr_start, __bss_start), address, bytes))) {
        return;
    }
    *cached = standin_reachable(address);
    if (!holds(*cached, address, bytes)) {
        standin_fault("a kernel stays within live allocations of its GPU, or pinned memory: it %s "
                      "%zu bytes at %p, at code offset %#zx",
                      writes ? "writes" : "reads", bytes, (const void *)address, offset_of(code));
    }
}

/* Much of a kernel's time goes here, so the common cases make no further call. */
__attribute__((always_inline)) static inline void check(const char *address, size_t bytes,
                                                        bool writes, const void *code)
{
    if (standin_is_on_stack(address) || !standin_is_in_kernel()) {
        return;
    }
    if (!holds(between(__bss_start, _end), address, bytes)) {
        standin_extent *cached =
            &recent[(uint32_t)((uintptr_t)address >> PAGE_BITS) % CACHED_PAGES];
        if (!holds(*cached, address, bytes)) {
            check_elsewhere(cached, address, bytes, writes, code);
        }
        return;
    }
    history *first = &histories[(uintptr_t)address - (uintptr_t)__bss_start];
    if (writes) {
        write_shared(first, bytes, code);
    } else if (first->read_phase != standin_now.phase || bytes > first->settled_bytes) {
        read_shared(first, bytes, code);
    }
}

/* What follows is called by code that the compiler adds to the kernels. */
#pragma GCC diagnostic ignored "-Wmissing-prototypes"

#define DEFINE_HOOKS(suffix, bytes, ...)                                                           \
    void standin_read##suffix(__VA_ARGS__)                                                         \
    {                                                                                              \
        check(address, bytes, false, __builtin_return_address(0));                                 \
    }                                                                                              \
    void standin_write##suffix(__VA_ARGS__)                                                        \
    {                                                                                              \
        check(address, bytes, true, __builtin_return_address(0));                                  \
    }
DEFINE_HOOKS(1, 1, const char *address)
DEFINE_HOOKS(2, 2, const char *address)
DEFINE_HOOKS(4, 4, const char *address)
DEFINE_HOOKS(8, 8, const char *address)
DEFINE_HOOKS(16, 16, const char *address)
DEFINE_HOOKS(_range, bytes, const char *address, size_t bytes)

void standin_init(void)
{
}

typedef struct {
    const char *file;
    uint32_t line;
} source_place;

void standin_misaligned(const source_place *place, const void *address)
{
    standin_fault("an address is aligned for its type, vectors included: %p, at %s:%u", address,
                  place->file, place->line);
}

void standin_out_of_bounds(const source_place *place)
{
    standin_fault("an index lies within its array: at %s:%u", place->file, place->line);
}
