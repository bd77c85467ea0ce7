/* What the subcommands that talk to a coordinator share. */
#ifndef RUMOR_COORDINATOR_CLI_REMOTE_H
#define RUMOR_COORDINATOR_CLI_REMOTE_H

#include <rumor/v1/coordinator.pb-c.h>

#include "coordinator/cli/flags.h"
#include "proto/client.h"

typedef struct {
    rumor_client *client;
    rumor_arena arena; /* holds the answers */
    const char *url;
    const char *operand;
    char **command; /* what follows "--", if the subcommand takes it; or NULL */
    bool json;
    const void *options; /* the command's own */
    int64_t deadline_ms; /* a call lasts at most a second beyond it; 0: none */
} rumor_remote;

typedef struct {
    const char *operand_name; /* NULL: it takes none */
    const char *about;
    rumor_status (*run)(rumor_remote *remote, rumor_error *err);
    /* Optional: flags beside the common ones, how the usage shows them, and what they fill. */
    const rumor_flag *flags;
    size_t flag_count;
    const char *synopsis;
    const void *options;
} rumor_remote_command;

/* Read the common flags, connect and run the command. Returns the exit status. */
int rumor_remote_main(const rumor_remote_command *command, int argc, char **argv);
/* The same, and the words after "--" go to `remote->command`. */
int rumor_remote_main_with_command(const rumor_remote_command *command, int argc, char **argv);

/* One call. A job that comes back has a spec and a progress. */
rumor_status rumor_remote_call(rumor_remote *remote, const char *method, const void *request,
                               void *response, rumor_error *err);
rumor_status rumor_remote_job(rumor_remote *remote, const char *method, const char *name,
                              Rumor__V1__Job **job, rumor_error *err);
rumor_status rumor_remote_workers(rumor_remote *remote, const char *name,
                                  Rumor__V1__ListWorkersResponse **workers, rumor_error *err);

/* How other machines reach the coordinator: as it advertises itself, else as this command did if
 * that was not by loopback, else as it guesses. */
rumor_status rumor_remote_contact(rumor_remote *remote, Rumor__V1__Contact **contact,
                                  rumor_error *err);

/* Print the planner's warnings about a job on standard error, if its plan can be had. */
void rumor_remote_warn(rumor_remote *remote, const char *name);

bool rumor_job_is(const Rumor__V1__Job *job, const char *state);
bool rumor_job_has_ended(const Rumor__V1__Job *job);

/* The job's state with its reason, and its progress or result, on standard output. */
void rumor_job_print(const Rumor__V1__Job *job);

#endif
