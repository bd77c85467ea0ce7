/* `rumor join`: run this machine's workers for a job. */
#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/enlistment.h"
#include "coordinator/cli/worker_path.h"

typedef struct {
    rumor_enlistment enlistment;
    char **command;
    const char *workers;
    const char *pin;
    int pod_status;
} join_request;

static const char *variable_or(const char *name, const char *fallback)
{
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

/* Only a worker has the backends, and a process that has started CUDA cannot fork. */
static rumor_status count_gpus(rumor_arena *arena, uint32_t *count, rumor_error *err)
{
    char *worker = NULL;
    RUMOR_TRY(rumor_worker_path(arena, &worker, err));
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) {
        return rumor_fail(err, RUMOR_EXHAUSTED, "cannot count this machine's GPUs: %m");
    }
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    pid_t pid;
    char text[16] = "";
    char *words[] = {worker, "--count-gpus", NULL};
    bool has_started = posix_spawn(&pid, worker, &actions, NULL, words, environ) == 0;
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    bool has_answered = read(ends[0], text, sizeof text - 1) > 0;
    close(ends[0]);
    if (has_started) {
        waitpid(pid, NULL, 0);
    }
    text[strcspn(text, "\n")] = '\0';
    if (!has_answered || rumor_flags_count("", text, count, NULL) != RUMOR_OK) {
        return rumor_fail(
            err, RUMOR_IO,
            "%s cannot count this machine's GPUs; say how many workers to start, as in -n 8",
            worker);
    }
    return RUMOR_OK;
}

static rumor_status count_workers(rumor_arena *arena, const char *asked, uint32_t *workers,
                                  rumor_error *err)
{
    if (!asked) {
        RUMOR_TRY(count_gpus(arena, workers, err));
        *workers = RUMOR_MAX(*workers, 1);
    } else {
        RUMOR_TRY(rumor_flags_count("--workers", asked, workers, err));
    }
    return *workers > 0 && *workers <= RUMOR_MAX_LOCAL_WORKERS
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_INVALID, "--workers: must be from 1 to %d",
                            RUMOR_MAX_LOCAL_WORKERS);
}

static rumor_status join(rumor_arena *arena, void *context, rumor_error *err)
{
    join_request *asked = context;
    rumor_enlistment *options = &asked->enlistment;
    options->crew.command = asked->command;
    if (options->is_pod) {
        RUMOR_TRY(rumor_flags_count("JOB_COMPLETION_INDEX, which a job's pods have",
                                    variable_or("JOB_COMPLETION_INDEX", ""), &options->pod_index,
                                    err));
    }
    if (!options->job) {
        return rumor_fail(err, RUMOR_INVALID,
                          "name the job, as in: rumor join JOB -- python train.py");
    }
    if (asked->pin && setenv("RUMOR_PIN", asked->pin, 1) != 0) {
        return rumor_fail_memory(err, "the pin");
    }
    RUMOR_TRY(count_workers(arena, asked->workers, &options->workers, err));
    return rumor_enlist(arena, options, &asked->pod_status, err);
}

int rumor_command_join(int argc, char **argv)
{
    join_request asked = {.enlistment.coordinator =
                              variable_or("RUMOR_COORDINATOR", "http://127.0.0.1:7460"),
                          .enlistment.job = variable_or("RUMOR_JOB", NULL)};
    rumor_enlistment *options = &asked.enlistment;
    enum { OWN_FLAGS = 4 };
    rumor_flag flags[OWN_FLAGS + RUMOR_CREW_FLAGS] = {
        {"workers", "N", "The most to start; by default one for each GPU, or one",
         .text = &asked.workers, .letter = 'n'},
        {"coordinator", "URL", "Default: $RUMOR_COORDINATOR, or http://127.0.0.1:7460",
         .text = &options->coordinator},
        {"pin", "PIN", "The coordinator's certificate; default: $RUMOR_PIN", .text = &asked.pin},
        {"pod", NULL, "Take ranks by $JOB_COMPLETION_INDEX, and end when a worker fails for good",
         .on = &options->is_pod},
    };
    rumor_crew_flags(&options->crew, flags + OWN_FLAGS);
    const rumor_usage usage = {
        .synopsis = "[JOB] [FLAGS] [-- COMMAND...]",
        .about = "Run this machine's workers for a job, and restart those that die. COMMAND is "
                 "your own\n"
                 "training loop. If the job is full, wait for a free rank. The exit status is 0 "
                 "only if\n"
                 "the job has succeeded. The token comes from $RUMOR_TOKEN.\n\n"
                 "`rumor submit` and `rumor invite` print the whole line.",
        .flags = flags,
        .flag_count = RUMOR_COUNT(flags),
        .operand_name = "JOB",
        .operand = &options->job,
        .command = &asked.command,
    };
    int exit_status = rumor_cli_main(&usage, argc, argv, join, &asked);
    return exit_status ? exit_status : asked.pod_status;
}
