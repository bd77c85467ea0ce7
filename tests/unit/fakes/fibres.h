/* Processes and threads on a virtual clock, all in one thread of the test. A seed fixes every run.
 *
 * The product's calls for threads, locks, time and chance are bound to these when a test is linked
 * (mk/fakes.mk). Code takes no time, and the clock jumps to whenever a fibre is next due. */
#ifndef RUMOR_TESTS_FAKES_FIBRES_H
#define RUMOR_TESTS_FAKES_FIBRES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define FAKE_NEVER INT64_MAX

typedef struct fake_fibre fake_fibre;

typedef struct {
    uint32_t pid;      /* from 1 */
    int64_t frozen_ms; /* none of its fibres runs before then */
    bool has_ended;
    size_t leaks; /* what it still held when its last fibre returned */
    void *context;
    /* Private. */
    fake_fibre *main;
    struct fake_holding *holdings;
    size_t holding_count;
    size_t holding_room;
} fake_process;

/* For the test itself. */

/* Kills whatever is left from before, and sets the clock to 1000 ms. */
void fake_world_open(uint64_t seed);
void fake_world_close(void);
/* The chance that a fibre loses a millisecond or two before it takes a lock; 0 at first. */
void fake_world_set_preemption(double chance);
/* Called after fake_fail, before the test is failed. */
void fake_world_on_failure(void (*report)(void));

/* It ends when `main` returns, and stays readable until the world is closed. */
fake_process *fake_spawn(void (*main)(void *context), void *context);
/* Its fibres never run again, and its memory and files are released. */
void fake_kill(fake_process *process);
void fake_run(int64_t span_ms);
/* `is_reached` is asked whenever a fibre has run. False if `patience_ms` passed first. */
bool fake_run_until(bool (*is_reached)(void *context), void *context, int64_t patience_ms);
/* Until every process has ended, which must take less than `patience_ms`. */
void fake_run_to_end(int64_t patience_ms);

/* For the test and for fibres. */

int64_t fake_now_ms(void);
uint64_t fake_random(void);
uint32_t fake_below(uint32_t limit);
bool fake_chance(double chance);
/* NULL in the test itself, and in a fibre of no process. */
fake_process *fake_self(void);
fake_process *fake_find(uint32_t pid);
/* NULL in the test itself. */
fake_fibre *fake_current(void);
/* A fibre of the caller's process, or of none. */
fake_fibre *fake_start(void *(*run)(void *argument), void *argument);
/* Wake the fibres that wait for `object`. */
void fake_wake(const void *object);

/* Fail the test. Unlike cmocka's assertions, this is safe on a fibre's stack. */
_Noreturn void fake_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define fake_require(condition)                                                                    \
    ((condition) ? (void)0 : fake_fail("%s:%d: %s", __FILE__, __LINE__, #condition))

/* For fibres. */

/* False if the deadline came first. */
bool fake_wait(const void *object, int64_t deadline_ms);
void fake_sleep(int64_t span_ms);
bool fake_join(fake_fibre *fibre, int64_t deadline_ms, void **result);
/* A point at which a real thread might lose its core. */
void fake_preempt(void);

#endif
