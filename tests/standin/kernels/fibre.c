/* See fibre.h. swapcontext would cost a system call for each switch. */
#include "tests/standin/kernels/fibre.h"

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "tests/standin/gpu.h"

enum { CACHE_LINE_BYTES = 64, STAGGER_LINES = 5, STAGGER_STEPS = 64 };

#ifdef __x86_64__

/* Unlike the portable switch, it keeps calls and returns paired, and so predictable. */
__asm__(".pushsection .text\n"
        ".globl standin_fibre_switch\n"
        ".hidden standin_fibre_switch\n"
        ".type standin_fibre_switch, @function\n"
        "standin_fibre_switch:\n"
        "    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "    mov %rsp, (%rdi)\n"
        "    mov (%rsi), %rsp\n"
        "    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "    ret\n"
        ".size standin_fibre_switch, . - standin_fibre_switch\n"
        ".popsection");

/* As if it had been switched away from just before `body`. */
static void prepare(standin_fibre *fibre, size_t stack_bytes, void (*body)(void))
{
    enum { PUSHED = 6 };
    void (**entry)(void) = (void (**)(void))(fibre->stack + stack_bytes) - 2;
    *entry = body;
    fibre->registers[0] = entry - PUSHED;
}

#else

static struct {
    standin_fibre creator, *fibre;
    void (*body)(void);
} starting;

/* The jump may not be in the function that saves its target. */
__attribute__((noinline)) static void resume(standin_fibre *fibre)
{
    __builtin_longjmp(fibre->registers, 1);
}

/* Without noipa, a caller may keep values in registers that these two functions leave alone. */
__attribute__((noipa)) void standin_fibre_switch(standin_fibre *from, standin_fibre *to)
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

static void prepare(standin_fibre *fibre, size_t stack_bytes, void (*body)(void))
{
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = fibre->stack, .ss_size = stack_bytes};
    context.uc_link = NULL;
    makecontext(&context, start, 0);

    starting.fibre = fibre;
    starting.body = body;
    if (__builtin_setjmp(starting.creator.registers) == 0) {
        setcontext(&context);
    }
}

#endif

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
    prepare(fibre, STANDIN_STACK_BYTES - stagger, body);
}
