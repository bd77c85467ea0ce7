/* `rumor pod`: the workers of one pod, which stand and fall together. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/log.h"
#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/flags.h"
#include "coordinator/launch/local.h"

/* After one has failed, the others are killed once none has been saving for STOP_MS. */
enum { STOP_MS = 30000, TICK_NS = 100000000, SIGNAL_STATUS_BASE = 128 };

static rumor_status read_environment(rumor_local_options *options, rumor_error *err)
{
    const char *index_text = getenv("JOB_COMPLETION_INDEX");
    const char *token = getenv("RUMOR_TOKEN");
    options->coordinator = getenv("RUMOR_COORDINATOR");
    options->job = getenv("RUMOR_JOB");
    options->token = token ? token : "";
    if (!index_text || !options->coordinator || !options->job) {
        return rumor_fail(err, RUMOR_INVALID,
                          "JOB_COMPLETION_INDEX, RUMOR_COORDINATOR and RUMOR_JOB must be set, as "
                          "they are in a job's pods");
    }
    uint32_t index;
    RUMOR_TRY(rumor_flags_count("JOB_COMPLETION_INDEX", index_text, &index, err));
    options->first_rank = (uint32_t)RUMOR_MIN((uint64_t)index * options->workers, INT32_MAX);
    return RUMOR_OK;
}

/* Returns the status of the first worker that failed, or 0. */
static int supervise(rumor_local *local, const rumor_local_options *options,
                     const sigset_t *signals)
{
    int first_failure = 0;
    bool stopping = false;
    bool has_deadline = false;
    while (rumor_local_count_running(local) > 0 &&
           !(has_deadline && rumor_local_is_idle(local, STOP_MS))) {
        int received = sigtimedwait(signals, NULL, &(struct timespec){.tv_nsec = TICK_NS});
        for (rumor_local_exit ended; rumor_local_reap(local, &ended);) {
            int status =
                ended.signal_number ? SIGNAL_STATUS_BASE + ended.signal_number : ended.status;
            if (status != 0 && first_failure == 0) {
                rumor_log(RUMOR_LOG_ERROR, "rank %u ended with status %d, and so does its pod",
                          options->first_rank + ended.rank, status);
                first_failure = status;
                /* When Kubernetes stops the pod, it also sets the deadline. */
                has_deadline = !stopping;
            }
        }
        if (!stopping && (first_failure || received == SIGTERM || received == SIGINT)) {
            stopping = true;
            rumor_local_stop(local);
        }
    }
    return first_failure;
}

static rumor_status run(rumor_local_options *options, int *exit_status, rumor_error *err)
{
    if (!options->command) {
        return rumor_fail(err, RUMOR_INVALID, "give the workers' command after --");
    }
    if (options->workers == 0 || options->workers > RUMOR_MAX_LOCAL_WORKERS) {
        return rumor_fail(err, RUMOR_INVALID, "--workers: must be from 1 to %d",
                          RUMOR_MAX_LOCAL_WORKERS);
    }
    RUMOR_TRY(read_environment(options, err));
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGCHLD);
    sigprocmask(SIG_BLOCK, &signals, NULL);

    rumor_local *local;
    rumor_status status = rumor_local_create(STOP_MS, &local, err);
    for (uint32_t i = 0; status == RUMOR_OK && i < options->workers; i++) {
        status = rumor_local_start(local, options, i, 0, err);
    }
    if (status == RUMOR_OK) {
        *exit_status = supervise(local, options, &signals);
    }
    rumor_local_destroy(local);
    return status;
}

int rumor_command_pod(int argc, char **argv)
{
    rumor_local_options options = {.stdout_fd = STDOUT_FILENO, .stderr_fd = STDERR_FILENO};
    char **command = NULL;
    const rumor_flag flags[] = {
        {"workers", "N", "how many to start", .count = &options.workers, .required = true},
    };
    const rumor_usage usage = {
        .synopsis = "--workers N -- COMMAND...",
        .about =
            "Run the workers of a pod with several GPUs, from rank N x $JOB_COMPLETION_INDEX.\n"
            "When one fails it stops the others, and exits with that one's status.",
        .flags = flags,
        .flag_count = RUMOR_COUNT(flags),
        .command = &command,
    };
    int exit_status = 0;
    if (!rumor_flags_parse(&usage, argc, argv, &exit_status)) {
        return exit_status;
    }
    options.command = command;
    rumor_error err;
    rumor_status status = run(&options, &exit_status, &err);
    return status == RUMOR_OK ? exit_status : rumor_cli_exit(status, &err);
}
