/* The guard's copies of the workers' output streams. Once the launcher has been killed the guard
 * reads them, so that a worker which prints while it saves is neither stopped nor ended by it. */
#ifndef RUMOR_COORDINATOR_LAUNCH_OUTLETS_H
#define RUMOR_COORDINATOR_LAUNCH_OUTLETS_H

#include <poll.h>

#include "coordinator/launch/local.h"

typedef struct {
    struct pollfd watched[2 * RUMOR_MAX_LOCAL_WORKERS];
    int target_fds[2 * RUMOR_MAX_LOCAL_WORKERS];
    uint32_t count;
} rumor_outlets;

/* In the launcher. They replace those of the local rank's last worker. */
void rumor_outlets_send(int socket_fd, const rumor_local_worker *worker);

/* In the guard. Returns when the socket's other end is closed. */
void rumor_outlets_collect(rumor_outlets *outlets, int socket_fd);
/* For that long. What the target cannot take at once is dropped. */
void rumor_outlets_pass_on(rumor_outlets *outlets, int64_t span_ms);

#endif
