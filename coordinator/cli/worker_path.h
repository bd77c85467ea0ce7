/* Where `rumor-worker` is: beside this program. */
#ifndef RUMOR_COORDINATOR_CLI_WORKER_PATH_H
#define RUMOR_COORDINATOR_CLI_WORKER_PATH_H

#include "common/arena.h"
#include "common/error.h"

rumor_status rumor_worker_path(rumor_arena *arena, char **path, rumor_error *err);

#endif
