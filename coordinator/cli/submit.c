/* `rumor submit`: create a job on a coordinator. */
#include <stdio.h>

#include "common/log.h"
#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/invitation.h"
#include "coordinator/cli/job_file.h"

typedef struct {
    const char *name; /* or NULL */
    bool reuses;
} submit_options;

/* A job fails when it has been without workers for long, as while Slurm requeues it. The one that
 * replaces it resumes from the checkpoint in `output`. */
static rumor_status reuse(rumor_remote *remote, const Rumor__V1__JobSpec *spec,
                          Rumor__V1__Job **job, const char **verb, rumor_error *err)
{
    RUMOR_TRY(rumor_remote_job(remote, "GetJob", spec->name, job, err));
    if (!rumor_job_is(*job, "failed")) {
        *verb = "Kept";
        return RUMOR_OK;
    }
    rumor_log_scrub((*job)->reason);
    fprintf(stderr, "Replacing the job %s, which had failed: %s\n", spec->name, (*job)->reason);
    Rumor__V1__JobName request = RUMOR__V1__JOB_NAME__INIT;
    Rumor__V1__Empty *answer = NULL;
    request.name = spec->name;
    RUMOR_TRY(rumor_remote_call(remote, "DeleteJob", &request, (void *)&answer, err));
    return rumor_remote_call(remote, "CreateJob", spec, (void *)job, err);
}

static rumor_status submit(rumor_remote *remote, rumor_error *err)
{
    const submit_options *options = remote->options;
    Rumor__V1__JobSpec *spec = NULL;
    Rumor__V1__Job *job = NULL;
    RUMOR_TRY(rumor_job_file_load(&remote->arena, remote->operand, &spec, err));
    spec->name = options->name ? (char *)options->name : spec->name;
    if (spec->launch && remote->command) {
        return rumor_fail(
            err, RUMOR_INVALID,
            "the job has a `launch`, so its command goes in launch.kubernetes.command");
    }
    const char *verb = "Created";
    rumor_status status = rumor_remote_call(remote, "CreateJob", spec, (void *)&job, err);
    RUMOR_TRY(status == RUMOR_EXISTS && options->reuses ? reuse(remote, spec, &job, &verb, err)
                                                        : status);
    rumor_remote_warn(remote, job->name);
    if (remote->json) {
        return rumor_cli_print_json(job, err);
    }
    printf("%s the job %s.\n", verb, job->name);
    if (job->spec->launch) {
        rumor_job_print(job);
        return RUMOR_OK;
    }
    const char *line = NULL;
    RUMOR_TRY(rumor_invitation_make(remote, job, remote->command, &line, err));
    printf("To start its %u worker%s, run this on each machine:\n  %s\n", job->spec->workers,
           job->spec->workers == 1 ? "" : "s", line);
    return RUMOR_OK;
}

int rumor_command_submit(int argc, char **argv)
{
    submit_options options = {0};
    const rumor_flag flags[] = {
        {"name", "NAME", "In place of the file's", .text = &options.name},
        {"reuse", NULL, "If the job exists, keep it as it is, or replace it if it has failed",
         .on = &options.reuses},
    };
    const rumor_remote_command command = {
        "JOB",
        "Create a job on a coordinator from a JSON or YAML file; - is standard input. Print the\n"
        "line that joins a machine to it, with COMMAND in it.",
        submit,
        flags,
        RUMOR_COUNT(flags),
        "[--name NAME] [--reuse]",
        &options};
    return rumor_remote_main_with_command(&command, argc, argv);
}
