/* `rumor submit`: create a job on a coordinator. */
#include <stdio.h>

#include "coordinator/cli/commands.h"
#include "coordinator/cli/job_file.h"
#include "coordinator/cli/remote.h"

static rumor_status submit(rumor_remote *remote, rumor_error *err)
{
    Rumor__V1__JobSpec *spec = NULL;
    Rumor__V1__Job *job = NULL;
    RUMOR_TRY(rumor_job_file_load(&remote->arena, remote->operand, &spec, err));
    RUMOR_TRY(rumor_remote_call(remote, "CreateJob", spec, (void *)&job, err));
    rumor_remote_warn(remote, job->name);
    if (remote->json) {
        return rumor_cli_print_json(job, err);
    }
    printf("Created the job %s.\n", job->name);
    if (!job->spec->launch) {
        printf("Start each of its %u workers with:\n  RUMOR_COORDINATOR=%s RUMOR_JOB=%s %s\n",
               job->spec->workers, remote->url, job->name,
               job->spec->model ? "rumor-worker" : "YOUR-COMMAND");
    } else {
        rumor_job_print(job);
    }
    return RUMOR_OK;
}

int rumor_command_submit(int argc, char **argv)
{
    static const rumor_remote_command command = {
        "JOB", "Create a job on a coordinator from a JSON or YAML file; - is standard input.",
        .run = submit};
    return rumor_remote_main(&command, argc, argv);
}
