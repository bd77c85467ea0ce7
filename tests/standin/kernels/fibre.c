/* setcontext costs a system call, so it only starts a fibre, and the compiler's own jumps switch.
 */
#include "tests/standin/kernels/fibre.h"

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "tests/standin/gpu.h"

enum { CACHE_LINE_BYTES = 64, STAGGER_LINES = 5, STAGGER_STEPS = 64 };

static struct {
    standin_fibre creator, *fibre;
    void (*body)(void);
} starting;

/* The jump may not be in the function that saves its target. */
__attribute__((noinline)) static void resume(standin_fibre *fibre)
{
    __builtin_longjmp(fibre->registers, 1);
}

/* Or else gcc would let a caller keep values in registers that these two functions leave alone. */
#if __has_attribute(noipa)
__attribute__((noipa))
#endif
void standin_fibre_switch(standin_fibre *from, standin_fibre *to)
{
    if (__builtin_setjmp(from->registers) == 0) {
        resume(to);
    }
}

static void start(void)
{
    void (*body)(void) = starting.body;
    standin_fibre_switch(starting.fibre, &starting.creator);
    body();
}

void standin_fibre_create(standin_fibre *fibre, void (*body)(void))
{
    size_t guard_bytes = (size_t)getpagesize();
    char *memory = mmap(NULL, guard_bytes + STANDIN_STACK_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(memory != MAP_FAILED && mprotect(memory, guard_bytes, PROT_NONE) == 0,
            "the test fits in memory");
    fibre->stack = memory + guard_bytes;

    /* Stacks whose tops were aligned alike would evict each other from the cache. */
    static size_t created;
    size_t stagger = created++ * STAGGER_LINES % STAGGER_STEPS * CACHE_LINE_BYTES;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = fibre->stack, .ss_size = STANDIN_STACK_BYTES - stagger};
    context.uc_link = NULL;
    makecontext(&context, start, 0);

    starting.fibre = fibre;
    starting.body = body;
    if (__builtin_setjmp(starting.creator.registers) == 0) {
        setcontext(&context);
    }
}
