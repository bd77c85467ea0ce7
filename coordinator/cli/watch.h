/* Looking at a job again and again until it ends, through restarts of its coordinator. */
#ifndef RUMOR_COORDINATOR_CLI_WATCH_H
#define RUMOR_COORDINATOR_CLI_WATCH_H

#include "coordinator/cli/remote.h"

/* Called after each look at the job. It may be cut short by an outage, and is then called again. */
typedef rumor_status rumor_watcher(rumor_remote *remote, void *context, rumor_error *err);

/* Watches the job that the operand names, until it has ended or `remote->deadline_ms` has passed.
 * *job is its last state. Frees the remote's arena between looks. `watcher` may be NULL. */
rumor_status rumor_watch(rumor_remote *remote, rumor_watcher *watcher, void *context,
                         Rumor__V1__Job **job, rumor_error *err);

#endif
