/* `rumor resize`: change a job's number of workers. */
#include <stdio.h>

#include "common/defaults.h"
#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/remote.h"

typedef struct {
    uint32_t workers;
} resize_options;

static void print_change(const Rumor__V1__Job *job, uint32_t before)
{
    uint32_t now = job->spec->workers;
    if (now == before) {
        printf("The job %s already has %u worker%s.\n", job->name, now, now == 1 ? "" : "s");
        return;
    }
    printf("Resized the job %s from %u to %u worker%s.\n", job->name, before, now,
           now == 1 ? "" : "s");
    if (now < before) {
        printf("Workers from rank %u on are told to stop.\n", now);
    } else if (!job->spec->launch) {
        printf("Start %u more with the line that `rumor invite %s` prints, unless spares wait.\n",
               now - before, job->name);
    }
}

static rumor_status resize(rumor_remote *remote, rumor_error *err)
{
    const resize_options *options = remote->options;
    Rumor__V1__Job *before = NULL;
    Rumor__V1__Job *job = NULL;
    Rumor__V1__UpdateJobRequest request = RUMOR__V1__UPDATE_JOB_REQUEST__INIT;
    request.name = (char *)remote->operand;
    RUMOR_SET_FIELD(&request, workers, options->workers);
    RUMOR_TRY(rumor_remote_job(remote, "GetJob", remote->operand, &before, err));
    RUMOR_TRY(rumor_remote_call(remote, "UpdateJob", &request, (void *)&job, err));
    if (remote->json) {
        return rumor_cli_print_json(job, err);
    }
    print_change(job, before->spec->workers);
    return RUMOR_OK;
}

int rumor_command_resize(int argc, char **argv)
{
    resize_options options = {0};
    const rumor_flag flags[] = {
        {"workers", "N", "The new number", .count = &options.workers, .letter = 'n',
         .required = true},
    };
    const rumor_remote_command command = {
        "NAME",
        "Change a job's number of workers. Growing frees ranks, and shrinking stops the highest.",
        resize,
        flags,
        RUMOR_COUNT(flags),
        "--workers N",
        &options};
    return rumor_remote_main(&command, argc, argv);
}
