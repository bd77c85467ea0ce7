#include "common/clock.h"

#include <time.h>

static double read_seconds(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int64_t rumor_now_ms(void)
{
    return (int64_t)(rumor_now_seconds() * 1e3);
}

double rumor_now_seconds(void)
{
    return read_seconds(CLOCK_MONOTONIC);
}

double rumor_unix_seconds(void)
{
    return read_seconds(CLOCK_REALTIME);
}

void rumor_cond_init(pthread_cond_t *cond)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool rumor_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, int64_t deadline_ms)
{
    struct timespec deadline = {.tv_sec = deadline_ms / 1000,
                                .tv_nsec = deadline_ms % 1000 * 1000000};
    return pthread_cond_timedwait(cond, mutex, &deadline) == 0;
}
