/* Seeing one job through on this machine, with a coordinator inside this process. */
#ifndef RUMOR_COORDINATOR_CLI_SUPERVISOR_H
#define RUMOR_COORDINATOR_CLI_SUPERVISOR_H

#include <rumor/v1/coordinator.pb-c.h>
#include <stdbool.h>

#include "common/arena.h"
#include "common/error.h"
#include "coordinator/cli/crew.h"

typedef struct {
    rumor_crew_options crew;
    uint32_t port; /* on loopback; 0 takes a free one */
    bool kill_one;
} rumor_supervision;

/* Returns once every worker is gone, and fails unless the job succeeded. *job is the job as it
 * ended, or NULL if it never ran. It takes over the process's signals for good, so call it before
 * starting any thread. */
rumor_status rumor_supervise(rumor_arena *arena, const Rumor__V1__JobSpec *spec,
                             const rumor_supervision *options, Rumor__V1__Job **job,
                             rumor_error *err);

#endif
