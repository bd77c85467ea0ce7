/* A call to a coordinator that is made on a thread, so that a launcher never waits for it. */
#ifndef RUMOR_COORDINATOR_CLI_ERRAND_H
#define RUMOR_COORDINATOR_CLI_ERRAND_H

#include <pthread.h>
#include <stdbool.h>

#include "proto/client.h"

/* While it `is_out`, the fields above that one are its thread's. */
typedef struct {
    rumor_client *client;
    const char *method;
    rumor_arena arena; /* for the request and the response */
    const void *request;
    void *response;
    rumor_error outcome;
    bool is_out;
    _Atomic bool is_over;
    _Atomic bool is_recalled;
    pthread_t thread;
} rumor_errand;

rumor_status rumor_errand_start(rumor_errand *errand, rumor_error *err);
/* True once for each start, when the call is over. Does not wait. */
bool rumor_errand_returns(rumor_errand *errand);
/* Waits for up to `wait_ms` if it is out, and then cuts it short. */
void rumor_errand_recall(rumor_errand *errand, int64_t wait_ms);

#endif
