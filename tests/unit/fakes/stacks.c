#include "tests/unit/fakes/stacks.h"

#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

#define UNWATCHED __attribute__((noinline, no_sanitize("address", "thread")))

enum { STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10 };

__typeof__(mmap) __real_mmap;

/* It lies just above its stack. */
struct fake_stack {
    void *registers[5];
    const void *bottom;
    size_t bytes;
    void (*run)(void);
    bool is_fresh;
    bool is_dying;
    void *sanitizer; /* its own record of this stack */
    fake_stack *next_spare;
};

static fake_stack home;
static fake_stack *entered;
static fake_stack *spares;
static ucontext_t first_entry;

UNWATCHED static void announce_departure(fake_stack *from, const fake_stack *to)
{
#if defined(__SANITIZE_ADDRESS__)
    __sanitizer_start_switch_fiber(from->is_dying ? NULL : &from->sanitizer, to->bottom, to->bytes);
#elif defined(__SANITIZE_THREAD__)
    from->sanitizer = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(to->sanitizer, 0);
#else
    (void)from, (void)to;
#endif
}

UNWATCHED static void announce_arrival(fake_stack *at)
{
#ifdef __SANITIZE_ADDRESS__
    bool is_home = at == &home;
    __sanitizer_finish_switch_fiber(at->sanitizer, is_home ? NULL : &home.bottom,
                                    is_home ? NULL : &home.bytes);
#else
    (void)at;
#endif
}

UNWATCHED static void jump(fake_stack *to)
{
    if (to->is_fresh) {
        to->is_fresh = false;
        setcontext(&first_entry);
    }
    __builtin_longjmp(to->registers, 1);
}

/* swapcontext would make a system call each time. */
UNWATCHED static void switch_stacks(fake_stack *from, fake_stack *to)
{
    if (__builtin_setjmp(from->registers) == 0) {
        announce_departure(from, to);
        jump(to);
    }
}

UNWATCHED static void begin(void)
{
    announce_arrival(entered);
    entered->run();
    abort();
}

fake_stack *fake_stack_create(void (*run)(void))
{
    fake_stack *stack = spares;
    if (stack) {
        spares = stack->next_spare;
    } else {
        char *memory = __real_mmap(NULL, GUARD_BYTES + STACK_BYTES + sizeof *stack,
                                   PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED || mprotect(memory, GUARD_BYTES, PROT_NONE) != 0) {
            abort();
        }
        stack = (fake_stack *)(memory + GUARD_BYTES + STACK_BYTES);
    }
    *stack = (fake_stack){
        .bottom = (char *)stack - STACK_BYTES, .bytes = STACK_BYTES, .run = run, .is_fresh = true};
#ifdef __SANITIZE_THREAD__
    stack->sanitizer = __tsan_create_fiber(0);
#endif
    return stack;
}

static void prepare_first_entry(const fake_stack *stack)
{
    getcontext(&first_entry);
    first_entry.uc_stack = (stack_t){.ss_sp = (void *)stack->bottom, .ss_size = stack->bytes};
    makecontext(&first_entry, begin, 0);
}

void fake_stack_enter(fake_stack *stack)
{
    if (stack->is_fresh) {
        prepare_first_entry(stack);
    }
    entered = stack;
    switch_stacks(&home, stack);
    announce_arrival(&home);
    entered = NULL;
}

void fake_stack_leave(fake_stack *stack)
{
    do {
        switch_stacks(stack, &home);
        announce_arrival(stack);
    } while (stack->is_dying);
}

void fake_stack_destroy(fake_stack *stack)
{
#if defined(__SANITIZE_ADDRESS__)
    /* It frees its record only as a stack is left. One of cmocka's failures has left it already. */
    if (!stack->is_fresh && !entered) {
        stack->is_dying = true;
        fake_stack_enter(stack);
    }
    ASAN_UNPOISON_MEMORY_REGION(stack->bottom, stack->bytes);
#elif defined(__SANITIZE_THREAD__)
    __tsan_destroy_fiber(stack->sanitizer);
#endif
    stack->next_spare = spares;
    spares = stack;
}
