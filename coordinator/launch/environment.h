/* The variables of a worker on this machine: Rumor's own, and those that torchrun would set. */
#ifndef RUMOR_COORDINATOR_LAUNCH_ENVIRONMENT_H
#define RUMOR_COORDINATOR_LAUNCH_ENVIRONMENT_H

#include "common/arena.h"
#include "coordinator/launch/local.h"

/* For execve. NULL when memory runs out. */
char **rumor_environment_make(rumor_arena *arena, const rumor_local_options *options,
                              const rumor_local_worker *worker);

/* A port for MASTER_PORT. While *fd is open a worker can listen on it, and nobody else is given it
 * by chance. */
rumor_status rumor_environment_reserve_port(int *fd, uint32_t *port, rumor_error *err);

#endif
