/* The product's calls for threads, locks, time, chance and identity, answered by the fibres. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "common/macros.h"
#include "common/thread.h"
#include "tests/unit/fakes/fibres.h"
#include "tests/unit/fakes/wraps.h"

WRAPS(rumor_thread_start);
WRAPS(pthread_self);
WRAPS(pthread_join);
WRAPS(pthread_timedjoin_np);
WRAPS(pthread_detach);
WRAPS(pthread_mutex_lock);
WRAPS(pthread_mutex_unlock);
WRAPS(pthread_cond_wait);
WRAPS(pthread_cond_timedwait);
WRAPS(pthread_cond_broadcast);
WRAPS(pthread_cond_signal);
WRAPS(clock_gettime);
WRAPS(nanosleep);
WRAPS(usleep);
WRAPS(getentropy);
WRAPS(getrandom);
WRAPS(getpid);
WRAPS(kill);
WRAPS(gethostname);

enum { NS_PER_MS = 1000000 };

static int64_t ms_of(const struct timespec *time)
{
    return time->tv_sec * 1000 + time->tv_nsec / NS_PER_MS;
}

rumor_status __wrap_rumor_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                                       void *argument, rumor_error *err)
{
    (void)name, (void)err;
    *thread = (pthread_t)fake_start(run, argument);
    return RUMOR_OK;
}

pthread_t __wrap_pthread_self(void)
{
    return (pthread_t)fake_current();
}

int __wrap_pthread_join(pthread_t thread, void **result)
{
    return fake_join((fake_fibre *)thread, FAKE_NEVER, result) ? 0 : EINVAL;
}

int __wrap_pthread_timedjoin_np(pthread_t thread, void **result, const struct timespec *deadline)
{
    return fake_join((fake_fibre *)thread, ms_of(deadline), result) ? 0 : ETIMEDOUT;
}

int __wrap_pthread_detach(pthread_t thread)
{
    (void)thread;
    return 0;
}

/* What a mutex holds in place of its own fields, which begin as zeros. */
typedef struct __attribute__((may_alias)) {
    fake_fibre *owner;
    size_t waiters;
} lock;

_Static_assert(sizeof(lock) <= sizeof(pthread_mutex_t), "a lock fits in a mutex");

/* The test itself runs only between fibres, and needs no lock. */
int __wrap_pthread_mutex_lock(pthread_mutex_t *mutex)
{
    lock *self = (lock *)mutex;
    if (fake_current()) {
        fake_preempt();
        fake_require(self->owner != fake_current());
        for (; self->owner; self->waiters--) {
            self->waiters++;
            fake_wait(self, FAKE_NEVER);
        }
        self->owner = fake_current();
    }
    return 0;
}

int __wrap_pthread_mutex_unlock(pthread_mutex_t *mutex)
{
    lock *self = (lock *)mutex;
    if (fake_current()) {
        fake_require(self->owner == fake_current());
        self->owner = NULL;
        if (self->waiters > 0) {
            fake_wake(self);
        }
    }
    return 0;
}

static int wait_unlocked(pthread_cond_t *cond, pthread_mutex_t *mutex, int64_t deadline_ms)
{
    __wrap_pthread_mutex_unlock(mutex);
    bool was_woken = fake_wait(cond, deadline_ms);
    __wrap_pthread_mutex_lock(mutex);
    return was_woken ? 0 : ETIMEDOUT;
}

int __wrap_pthread_cond_wait(pthread_cond_t *cond, pthread_mutex_t *mutex)
{
    return wait_unlocked(cond, mutex, FAKE_NEVER);
}

int __wrap_pthread_cond_timedwait(pthread_cond_t *cond, pthread_mutex_t *mutex,
                                  const struct timespec *deadline)
{
    return wait_unlocked(cond, mutex, ms_of(deadline));
}

int __wrap_pthread_cond_broadcast(pthread_cond_t *cond)
{
    fake_wake(cond);
    return 0;
}

int __wrap_pthread_cond_signal(pthread_cond_t *cond)
{
    fake_wake(cond);
    return 0;
}

/* All clocks agree. They stand in the middle of a millisecond, where rounding is harmless. */
int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
    (void)clock;
    *now =
        (struct timespec){fake_now_ms() / 1000, fake_now_ms() % 1000 * NS_PER_MS + NS_PER_MS / 2};
    return 0;
}

int __wrap_nanosleep(const struct timespec *span, struct timespec *left)
{
    (void)left;
    fake_sleep(RUMOR_MAX(ms_of(span), 1));
    return 0;
}

int __wrap_usleep(useconds_t span_us)
{
    fake_sleep(RUMOR_MAX(span_us / 1000, 1));
    return 0;
}

int __wrap_getentropy(void *bytes, size_t size)
{
    for (size_t done = 0; done < size; done += sizeof(uint64_t)) {
        uint64_t bits = fake_random();
        memcpy((char *)bytes + done, &bits, RUMOR_MIN(sizeof bits, size - done));
    }
    return 0;
}

ssize_t __wrap_getrandom(void *bytes, size_t size, unsigned flags)
{
    (void)flags;
    __wrap_getentropy(bytes, size);
    return (ssize_t)size;
}

pid_t __wrap_getpid(void)
{
    return fake_self() ? (pid_t)fake_self()->pid : 0;
}

/* It only says whether a process exists. No signal leaves the test. */
int __wrap_kill(pid_t pid, int signal)
{
    fake_require(signal == 0);
    const fake_process *process = fake_find((uint32_t)pid);
    errno = ESRCH;
    return process && !process->has_ended ? 0 : -1;
}

int __wrap_gethostname(char *name, size_t size)
{
    snprintf(name, size, "host");
    return 0;
}
