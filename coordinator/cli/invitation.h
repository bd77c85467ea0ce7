/* The line that is pasted on each machine to join a job. */
#ifndef RUMOR_COORDINATOR_CLI_INVITATION_H
#define RUMOR_COORDINATOR_CLI_INVITATION_H

#include "coordinator/cli/remote.h"

/* For a shell, with no newline. `job` has its token; `command` ends in NULL, or is NULL. What the
 * user should know about the line goes to standard error. */
rumor_status rumor_invitation_make(rumor_remote *remote, const Rumor__V1__Job *job,
                                   char *const *command, const char **line, rumor_error *err);

#endif
