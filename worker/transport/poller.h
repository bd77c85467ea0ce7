/* Where the transport thread sleeps, for all transports at once. */
#ifndef RUMOR_WORKER_TRANSPORT_POLLER_H
#define RUMOR_WORKER_TRANSPORT_POLLER_H

#include <stdbool.h>
#include <stdint.h>

#include "common/error.h"

typedef struct rumor_poller rumor_poller;

/* A sleep sets these when they become true. Whoever finds otherwise clears them. */
typedef struct {
    bool readable, writable, hung_up;
    unsigned arrivals; /* rises whenever more has come to read */
} rumor_readiness;

rumor_status rumor_poller_create(rumor_poller **out, rumor_error *err);
/* Accepts NULL. */
void rumor_poller_destroy(rumor_poller *poller);

rumor_status rumor_poller_watch(rumor_poller *poller, int fd, rumor_readiness *readiness,
                                rumor_error *err);
/* Closing `fd` is not enough while a child that was just forked still shares it. */
void rumor_poller_forget(rumor_poller *poller, int fd);

/* Until something watched changes, the poller is woken, or the time is up. */
void rumor_poller_sleep(rumor_poller *poller, int64_t limit_us);
/* On any thread. It also ends a sleep that has yet to begin. */
void rumor_poller_wake(rumor_poller *poller);

#endif
