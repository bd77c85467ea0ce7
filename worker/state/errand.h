/* Work with files, on a thread of its own, since a call to a dead disk never returns. */
#ifndef RUMOR_WORKER_STATE_ERRAND_H
#define RUMOR_WORKER_STATE_ERRAND_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "common/error.h"

/* Zero is idle. One thread starts it and waits for it. */
typedef struct {
    atomic_uint pulse; /* the work raises it as it goes */
    /* Private. */
    pthread_t thread;
    bool is_running;
    unsigned seen_pulse;
    double silent_seconds;
} rumor_errand;

/* It must be idle. */
rumor_status rumor_errand_start(rumor_errand *errand, const char *name, void *(*work)(void *),
                                void *argument, rumor_error *err);
/* Whether it is idle. The wait ends when the pulse has stood still for `patience_seconds`, counting
 * earlier waits. The thread then still uses all that it was given. */
bool rumor_errand_wait(rumor_errand *errand, double patience_seconds);
/* Wait for it never again. */
void rumor_errand_abandon(rumor_errand *errand);

#endif
