/* `rumor delete`: remove a job's record. */
#include <stdio.h>

#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/remote.h"

typedef struct {
    bool force;
} delete_options;

/* A stopped worker may save outside `output`, and then only the job's events say where. */
static rumor_status require_end(rumor_remote *remote, rumor_error *err)
{
    Rumor__V1__Job *job = NULL;
    RUMOR_TRY(rumor_remote_job(remote, "GetJob", remote->operand, &job, err));
    return rumor_job_has_ended(job)
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_PRECONDITION,
                            "job '%s' is %s; stop it first with `rumor cancel %s`, or give --force",
                            job->name, job->state, job->name);
}

static rumor_status delete_job(rumor_remote *remote, rumor_error *err)
{
    const delete_options *options = remote->options;
    RUMOR_TRY(options->force ? RUMOR_OK : require_end(remote, err));
    Rumor__V1__JobName request = RUMOR__V1__JOB_NAME__INIT;
    Rumor__V1__Empty *answer = NULL;
    request.name = (char *)remote->operand;
    RUMOR_TRY(rumor_remote_call(remote, "DeleteJob", &request, (void *)&answer, err));
    if (remote->json) {
        return rumor_cli_print_json(answer, err);
    }
    printf("Deleted the job %s.\n", remote->operand);
    return RUMOR_OK;
}

int rumor_command_delete(int argc, char **argv)
{
    delete_options options = {0};
    const rumor_flag flags[] = {
        {"force", NULL, "Also if it has not ended; its workers save and exit",
         .on = &options.force},
    };
    const rumor_remote_command command = {
        "NAME",
        "Remove a job that has ended, with its events and metrics. Its output folder stays.",
        delete_job,
        flags,
        RUMOR_COUNT(flags),
        "[--force]",
        &options};
    return rumor_remote_main(&command, argc, argv);
}
