/* One block of a kernel: its threads take turns, each until a barrier or a shuffle stops it. */
#ifndef RUMOR_TESTS_STANDIN_KERNELS_BLOCK_H
#define RUMOR_TESTS_STANDIN_KERNELS_BLOCK_H

#include <stdatomic.h>
#include <stdbool.h>

#include "tests/standin/kernels/fibre.h"
#include "tests/standin/kernels/kernel.h"

static inline uint64_t standin_volume(uint3 size)
{
    return (uint64_t)size.x * size.y * size.z;
}

/* Needs the GPU's lock. */
void standin_block_run(const standin_kernel *kernel, uint64_t index, bool backwards);

/* Whose turn it is. A phase lasts from a block's start or barrier to its next, and no two share a
 * number. */
typedef struct {
    uint16_t thread;
    uint64_t phase, first_phase;
} standin_turn;

extern standin_turn standin_now;
extern char *_Atomic standin_stack;

static inline bool standin_is_on_stack(const void *address)
{
    char *stack = atomic_load_explicit(&standin_stack, memory_order_relaxed);
    return (uintptr_t)address - (uintptr_t)stack < STANDIN_STACK_BYTES;
}

/* False for the host code of a .cu file, even while another thread runs a kernel. */
static inline bool standin_is_in_kernel(void)
{
    return standin_is_on_stack(__builtin_frame_address(0));
}

/* End the process, naming the rule broken and the thread that broke it. */
__attribute__((format(printf, 1, 2))) _Noreturn void standin_fault(const char *format, ...);

#endif
