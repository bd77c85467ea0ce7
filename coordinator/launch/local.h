/* A job's workers as processes of this machine. Each has a process group of its own, which ends
 * with it, and none outlives this process, however that ends. One thread makes all calls. */
#ifndef RUMOR_COORDINATOR_LAUNCH_LOCAL_H
#define RUMOR_COORDINATOR_LAUNCH_LOCAL_H

#include <stdbool.h>
#include <stdint.h>

#include "common/error.h"

enum { RUMOR_MAX_LOCAL_WORKERS = 1024 };

typedef struct rumor_local rumor_local;

/* Call it before starting any thread: it forks a guard that clears up after a SIGKILL. */
rumor_status rumor_local_create(rumor_local **out, rumor_error *err);
/* Kills whatever still runs. Accepts NULL. */
void rumor_local_destroy(rumor_local *local);

typedef struct {
    char *const *command; /* ends in NULL; found through $PATH */
    const char *coordinator;
    const char *job;
    const char *token;
    uint32_t workers;    /* that share the machine's cores */
    uint32_t first_rank; /* in the job, of the one that is rank 0 here */
    int stdout_fd;
    int stderr_fd;
} rumor_local_options;

/* For a rank that is not running. A command that cannot be run is RUMOR_INVALID. */
rumor_status rumor_local_start(rumor_local *local, const rumor_local_options *options,
                               uint32_t rank, rumor_error *err);

bool rumor_local_is_running(const rumor_local *local, uint32_t rank);
uint32_t rumor_local_count_running(const rumor_local *local);

/* To the worker and its descendants, if it runs. A frozen worker is woken to get it. */
void rumor_local_signal(const rumor_local *local, uint32_t rank, int signal_number);
void rumor_local_signal_all(const rumor_local *local, int signal_number);

typedef struct {
    uint32_t rank;
    int status;        /* its exit status, when */
    int signal_number; /* this is 0 */
} rumor_local_exit;

/* Collect one worker that has ended. False, at once, when there is none. */
bool rumor_local_reap(rumor_local *local, rumor_local_exit *out);

#endif
