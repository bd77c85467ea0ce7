/* Time. Deadlines are always on the monotonic clock. */
#ifndef RUMOR_COMMON_CLOCK_H
#define RUMOR_COMMON_CLOCK_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

int64_t rumor_now_ms(void);
double rumor_now_seconds(void);
/* Seconds since 1970, for what people read. */
double rumor_unix_seconds(void);

/* A condition variable for rumor_cond_wait_until. */
void rumor_cond_init(pthread_cond_t *cond);
/* False once the deadline has passed. */
bool rumor_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, int64_t deadline_ms);

#endif
