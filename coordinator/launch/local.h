/* A job's workers as processes of this machine. Each has a process group of its own, which ends
 * with it, and none outlives this process, however that ends. One thread makes all calls. */
#ifndef RUMOR_COORDINATOR_LAUNCH_LOCAL_H
#define RUMOR_COORDINATOR_LAUNCH_LOCAL_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "common/error.h"

enum { RUMOR_MAX_LOCAL_WORKERS = 1024 };

typedef struct rumor_local rumor_local;

/* Call it before starting any thread: it forks a guard that stops the workers after a SIGKILL, and
 * kills those that are then idle for `stop_ms`. */
rumor_status rumor_local_create(int64_t stop_ms, rumor_local **out, rumor_error *err);
/* Kills whatever still runs. Accepts NULL. */
void rumor_local_destroy(rumor_local *local);

typedef struct {
    char *const *command; /* ends in NULL; found through $PATH */
    const char *coordinator;
    const char *job;
    const char *token;
    uint32_t workers; /* that share the machine's cores */
    /* 0: they inherit what torchrun's variables say about the job, such as WORLD_SIZE. */
    uint32_t job_workers;
    uint32_t group_rank; /* this machine's, as torchrun counts them */
    bool is_whole_job;   /* so no other machine need reach them */
    const char *master_address;
    uint32_t master_port;
    uint32_t max_restarts;
} rumor_local_options;

/* A worker writes to one end, and what is read from the other is meant for `target_fd`. */
typedef struct {
    int read_fd;
    int write_fd;
    int target_fd;
} rumor_local_stream;

/* The first is its standard error, and the last its standard output. */
typedef struct {
    rumor_local_stream streams[2];
    uint32_t count;
} rumor_local_output;

/* Everywhere else in this file, a rank is a local one. */
typedef struct {
    uint32_t local_rank;
    uint32_t rank;
    uint32_t restarts;
    uint64_t process_id;
    rumor_local_output output;
} rumor_local_worker;

/* For a rank that is not running. A command that cannot be run is RUMOR_INVALID. */
rumor_status rumor_local_start(rumor_local *local, const rumor_local_options *options,
                               const rumor_local_worker *worker, rumor_error *err);

pid_t rumor_local_pid(const rumor_local *local, uint32_t rank);
bool rumor_local_is_running(const rumor_local *local, uint32_t rank);
uint32_t rumor_local_count_running(const rumor_local *local);

/* The worker and its descendants, if it runs. */
void rumor_local_kill(const rumor_local *local, uint32_t rank);

/* Once no more workers are to be started: begin to watch them end, or also to ask them to, in the
 * order of family.h. Either restarts the idle time. Call rumor_local_reap often from then on. */
void rumor_local_watch(rumor_local *local);
void rumor_local_stop(rumor_local *local);
/* After either: whether none has been seen saving for that long. */
bool rumor_local_is_idle(const rumor_local *local, int64_t span_ms);

typedef struct {
    uint32_t rank;
    int status;         /* its exit status, when */
    int signal_number;  /* this is 0 */
    bool out_of_memory; /* most likely */
} rumor_local_exit;

/* Collect one worker that has ended. False, at once, when there is none. */
bool rumor_local_reap(rumor_local *local, rumor_local_exit *out);

#endif
