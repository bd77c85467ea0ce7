/* `rumor invite`: print the line that joins a job, and nothing else. */
#include <jansson.h>
#include <stdio.h>

#include "coordinator/cli/commands.h"
#include "coordinator/cli/invitation.h"

static rumor_status invite(rumor_remote *remote, rumor_error *err)
{
    Rumor__V1__Job *job = NULL;
    const char *line = NULL;
    RUMOR_TRY(rumor_remote_job(remote, "GetJob", remote->operand, &job, err));
    RUMOR_TRY(rumor_invitation_make(remote, job, remote->command, &line, err));
    if (!remote->json) {
        puts(line);
        return RUMOR_OK;
    }
    json_auto_t *document = json_pack("{s:s}", "line", line);
    if (!document) {
        return rumor_fail(err, RUMOR_INVALID, "the command is not UTF-8");
    }
    json_dumpf(document, stdout, JSON_INDENT(2));
    putchar('\n');
    return RUMOR_OK;
}

int rumor_command_invite(int argc, char **argv)
{
    static const rumor_remote_command command = {"NAME",
                                                 "Print the line that joins a machine to a job, "
                                                 "with COMMAND in it. It holds the job's token.",
                                                 .run = invite};
    return rumor_remote_main_with_command(&command, argc, argv);
}
