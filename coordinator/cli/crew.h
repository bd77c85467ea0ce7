/* The workers of a launcher, as `rumor run` and `rumor join` both keep them: starting, restarting
 * and stopping them, and hearing signals. The caller decides which ranks there are. */
#ifndef RUMOR_COORDINATOR_CLI_CREW_H
#define RUMOR_COORDINATOR_CLI_CREW_H

#include "coordinator/cli/flags.h"
#include "coordinator/cli/log_sender.h"
#include "coordinator/launch/local.h"

enum { RUMOR_CREW_TICK_MS = 100, RUMOR_EXIT_TEXT_SIZE = 128 };

typedef struct {
    char *const *command;  /* a worker's; ends in NULL */
    uint32_t max_restarts; /* of each worker */
    uint32_t stop_seconds; /* how long workers that must stop may go without saving */
    bool keep_stdout;      /* the workers' output goes to standard error */
} rumor_crew_options;

/* Sets the defaults, and makes the flags that change them. */
enum { RUMOR_CREW_FLAGS = 2 };
void rumor_crew_flags(rumor_crew_options *options, rumor_flag flags[static RUMOR_CREW_FLAGS]);

/* What is known of one local rank. */
typedef struct {
    bool started;
    bool ended;    /* and `exit` is yet to be judged */
    bool finished; /* its training, as the coordinator says */
    bool failed_early;
    bool is_dismissed; /* killed, since it hangs or the job succeeded without it */
    uint32_t rank;
    uint32_t restarts;
    uint64_t process_id;
    rumor_local_exit exit;
} rumor_slot;

typedef struct {
    rumor_local *local;
    rumor_display display;
    rumor_log_sender *sender; /* from the first start on */
    bool keep_stdout;
    bool is_stopping;
    rumor_local_options launch; /* the caller fills in what it says of the job */
    int64_t stop_ms;
    bool waits_for_stop; /* after a signal, whoever sent it also sets the deadline */
    int signal_fd;
    int port_fd;            /* holds `own_port` */
    uint32_t own_port;      /* for MASTER_PORT, if rank 0 is here */
    int64_t interrupted_ms; /* 0 until the first Ctrl-C or SIGTERM */
    bool interrupted_again; /* by Ctrl-C */
    rumor_slot slots[RUMOR_MAX_LOCAL_WORKERS];
    rumor_parcel *parcels[RUMOR_MAX_LOCAL_WORKERS]; /* of those that run */
} rumor_crew;

/* It takes over the process's signals for good, so call it before starting any thread. Close it
 * even if this fails. */
rumor_status rumor_crew_open(rumor_crew *crew, const rumor_crew_options *options, rumor_error *err);
/* Kills whatever still runs. */
void rumor_crew_close(rumor_crew *crew);

rumor_status rumor_crew_start(rumor_crew *crew, uint32_t local_rank, uint32_t rank,
                              rumor_error *err);
/* Whether a worker that has ended did so by failing, and has restarts left. */
bool rumor_crew_may_restart(const rumor_crew *crew, uint32_t local_rank);
rumor_status rumor_crew_restart(rumor_crew *crew, uint32_t local_rank, rumor_error *err);

/* Until `tick_ms` have passed, a signal comes, or a worker ends. */
void rumor_crew_wait(rumor_crew *crew, int64_t tick_ms);

bool rumor_slot_ended_well(const rumor_slot *slot);
/* Such as "worker 3 exited with status 1". */
const char *rumor_slot_describe(const rumor_slot *slot, char text[static RUMOR_EXIT_TEXT_SIZE]);

/* For a job that has ended, once the slots say who has `finished`. Gives the workers time to end by
 * themselves, and fails unless the job succeeded and so did they. */
rumor_status rumor_crew_see_off(rumor_crew *crew, const Rumor__V1__Job *job, bool has_killed,
                                rumor_error *err);
/* Asks those that still run to stop, waits while they save, and kills the rest. `status` is how
 * things stand, and a worker's exception is added to `err`. */
void rumor_crew_stop(rumor_crew *crew, rumor_status status, rumor_error *err);

/* For messages about a script that never joins. */
extern const char rumor_how_to_join[];

#endif
