#include "tests/unit/fakes/fibres.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

#include "common/arena.h"
#include "common/macros.h"
#include "common/random.h"
#include "tests/unit/check.h"
#include "tests/unit/fakes/holdings.h"
#include "tests/unit/fakes/stacks.h"

enum { MOST_FIBRES = 512, MOST_PROCESSES = 512, FIRST_MS = 1000, MOST_TURNS_AT_ONCE = 1000000 };

struct fake_fibre {
    fake_process *process;
    int64_t due_ms;
    uint64_t turn; /* orders those that are due together */
    const void *awaited;
    bool was_woken;
    bool has_returned;
    fake_stack *stack;
    void *(*run)(void *argument);
    void (*main)(void *context);
    void *argument;
    void *result;
};

static struct {
    uint64_t seed;
    uint64_t random;
    int64_t now_ms;
    uint64_t turns;
    uint32_t turns_at_once; /* and locks taken, since the clock last moved */
    double preemption;
    fake_fibre *current;
    fake_fibre *fibres[MOST_FIBRES];
    size_t fibre_count;
    fake_process *processes[MOST_PROCESSES];
    uint32_t process_count;
    rumor_arena arena;
    void (*report)(void);
    char failure[2048];
} world;

static void *allocate(size_t size)
{
    fake_step_outside();
    void *memory = rumor_arena_alloc(&world.arena, 1, size);
    fake_step_inside();
    return memory;
}

static size_t remove_fibres(const fake_process *process, const fake_fibre *only)
{
    size_t kept = 0;
    size_t before = world.fibre_count;
    for (size_t i = 0; i < before; i++) {
        fake_fibre *fibre = world.fibres[i];
        if (fibre->process == process && (!only || fibre == only)) {
            fake_stack_destroy(fibre->stack);
        } else {
            world.fibres[kept++] = fibre;
        }
    }
    world.fibre_count = kept;
    return before - kept;
}

void fake_kill(fake_process *process)
{
    fake_require(!world.current);
    process->has_ended = true;
    /* First, since what it holds may lie on a stack. */
    size_t holdings = fake_holdings_release(process);
    process->leaks = remove_fibres(process, NULL) == 0 ? holdings : 0;
}

void fake_world_close(void)
{
    world.current = NULL;
    fake_holdings_reset();
    for (uint32_t i = 0; i < world.process_count; i++) {
        fake_kill(world.processes[i]);
    }
    remove_fibres(NULL, NULL);
    rumor_arena_free(&world.arena);
    memset(&world, 0, sizeof world);
}

void fake_world_open(uint64_t seed)
{
    fake_world_close();
    world.seed = world.random = seed;
    world.now_ms = FIRST_MS;
}

void fake_world_set_preemption(double chance)
{
    world.preemption = chance;
}

void fake_world_on_failure(void (*report)(void))
{
    world.report = report;
}

static _Noreturn void fail_test(void)
{
    void (*report)(void) = world.report;
    world.report = NULL;
    if (report) {
        report();
    }
    FAIL("seed %" PRIu64 ", at %" PRId64 " ms: %s", world.seed, world.now_ms, world.failure);
}

_Noreturn void fake_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(world.failure, sizeof world.failure, format, arguments);
    va_end(arguments);
    if (world.current) {
        fake_stack_leave(world.current->stack);
    }
    fail_test();
}

int64_t fake_now_ms(void)
{
    return world.now_ms;
}

uint64_t fake_random(void)
{
    return rumor_random_next(&world.random);
}

uint32_t fake_below(uint32_t limit)
{
    return rumor_random_below(&world.random, limit);
}

bool fake_chance(double chance)
{
    return chance > 0 && rumor_random_unit(&world.random) < chance;
}

fake_process *fake_self(void)
{
    return world.current ? world.current->process : NULL;
}

fake_process *fake_find(uint32_t pid)
{
    return pid >= 1 && pid <= world.process_count ? world.processes[pid - 1] : NULL;
}

fake_fibre *fake_current(void)
{
    return world.current;
}

static void run_current(void)
{
    fake_fibre *self = world.current;
    if (self->main) {
        self->main(self->argument);
    } else {
        self->result = self->run(self->argument);
    }
    self->has_returned = true;
    fake_wake(self);
    fake_stack_leave(self->stack);
}

fake_fibre *fake_start(void *(*run)(void *argument), void *argument)
{
    fake_require(world.fibre_count < MOST_FIBRES);
    fake_fibre *fibre = world.fibres[world.fibre_count++] = allocate(sizeof *fibre);
    *fibre = (fake_fibre){.process = fake_self(),
                          .due_ms = world.now_ms,
                          .turn = world.turns++,
                          .stack = fake_stack_create(run_current),
                          .run = run,
                          .argument = argument};
    return fibre;
}

fake_process *fake_spawn(void (*main)(void *context), void *context)
{
    fake_require(world.process_count < MOST_PROCESSES);
    fake_process *process = world.processes[world.process_count++] = allocate(sizeof *process);
    process->pid = world.process_count;
    process->context = context;
    process->main = fake_start(NULL, context);
    process->main->process = process;
    process->main->main = main;
    return process;
}

void fake_wake(const void *object)
{
    for (size_t i = 0; i < world.fibre_count; i++) {
        fake_fibre *fibre = world.fibres[i];
        if (fibre->awaited == object) {
            fibre->awaited = NULL;
            fibre->was_woken = true;
            fibre->due_ms = world.now_ms;
            fibre->turn = world.turns++;
        }
    }
}

static void count_turn(void)
{
    if (++world.turns_at_once > MOST_TURNS_AT_ONCE) {
        fake_fail("pid %u spins without letting time pass", fake_self() ? fake_self()->pid : 0);
    }
}

bool fake_wait(const void *object, int64_t deadline_ms)
{
    fake_fibre *self = world.current;
    fake_require(self && !fake_is_outside());
    count_turn();
    self->awaited = object;
    self->was_woken = false;
    self->due_ms = RUMOR_MAX(deadline_ms, world.now_ms);
    self->turn = world.turns++;
    int own_errno = errno;
    fake_stack_leave(self->stack);
    errno = own_errno;
    self->awaited = NULL;
    return self->was_woken;
}

void fake_sleep(int64_t span_ms)
{
    fake_wait(NULL, world.now_ms + span_ms);
}

bool fake_join(fake_fibre *fibre, int64_t deadline_ms, void **result)
{
    if (!fibre->has_returned) {
        fake_wait(fibre, deadline_ms);
    }
    if (fibre->has_returned && result) {
        *result = fibre->result;
    }
    return fibre->has_returned;
}

void fake_preempt(void)
{
    count_turn();
    if (!fake_is_outside() && fake_chance(world.preemption)) {
        fake_sleep(fake_below(3));
    }
}

/* NULL if none is due by then. */
static fake_fibre *next_due(int64_t *due_ms)
{
    fake_fibre *next = NULL;
    for (size_t i = 0; i < world.fibre_count; i++) {
        fake_fibre *fibre = world.fibres[i];
        if (fibre->due_ms > *due_ms) {
            continue;
        }
        int64_t at_ms = RUMOR_MAX(fibre->due_ms, fibre->process ? fibre->process->frozen_ms : 0);
        if (at_ms < *due_ms || (at_ms == *due_ms && (!next || fibre->turn < next->turn))) {
            next = fibre;
            *due_ms = at_ms;
        }
    }
    return next;
}

static void give_turn(fake_fibre *fibre)
{
    world.current = fibre;
    fake_stack_enter(fibre->stack);
    world.current = NULL;
    if (world.failure[0]) {
        fail_test();
    }
    if (fibre->has_returned) {
        remove_fibres(fibre->process, fibre);
        if (fibre->main) {
            fake_kill(fibre->process);
        }
    }
}

bool fake_run_until(bool (*is_reached)(void *context), void *context, int64_t patience_ms)
{
    fake_require(!world.current);
    int64_t end_ms = world.now_ms + patience_ms;
    while (!is_reached || !is_reached(context)) {
        int64_t due_ms = end_ms;
        fake_fibre *next = next_due(&due_ms);
        if (due_ms > world.now_ms) {
            world.now_ms = due_ms;
            world.turns_at_once = 0;
        }
        if (!next) {
            return false;
        }
        give_turn(next);
    }
    return true;
}

void fake_run(int64_t span_ms)
{
    fake_run_until(NULL, NULL, span_ms);
}

static bool all_have_ended(void *unused)
{
    (void)unused;
    for (uint32_t i = 0; i < world.process_count; i++) {
        if (!world.processes[i]->has_ended) {
            return false;
        }
    }
    return true;
}

void fake_run_to_end(int64_t patience_ms)
{
    fake_require(fake_run_until(all_have_ended, NULL, patience_ms));
}
