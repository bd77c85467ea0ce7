/* `rumor cancel`: stop a job. */
#include "coordinator/cli/commands.h"
#include "coordinator/cli/remote.h"

static rumor_status cancel(rumor_remote *remote, rumor_error *err)
{
    Rumor__V1__Job *job = NULL;
    RUMOR_TRY(rumor_remote_job(remote, "CancelJob", remote->operand, &job, err));
    if (remote->json) {
        return rumor_cli_print_json(job, err);
    }
    rumor_job_print(job);
    return RUMOR_OK;
}

int rumor_command_cancel(int argc, char **argv)
{
    static const rumor_remote_command command = {
        "NAME", "Stop a job. Its workers save and exit, and the coordinator keeps its record.",
        .run = cancel};
    return rumor_remote_main(&command, argc, argv);
}
