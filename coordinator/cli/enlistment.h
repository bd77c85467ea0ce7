/* Running one machine's share of a job whose coordinator is elsewhere. */
#ifndef RUMOR_COORDINATOR_CLI_ENLISTMENT_H
#define RUMOR_COORDINATOR_CLI_ENLISTMENT_H

#include "coordinator/cli/crew.h"

typedef struct {
    rumor_crew_options crew; /* with no command: the job's own, or `rumor-worker` */
    const char *coordinator;
    const char *job;
    uint32_t workers; /* the most that it runs */
    /* A pod's ranks follow from its index, and its manifest sets torchrun's variables about the
     * job. It ends with the first worker that fails for good, since Kubernetes replaces it. */
    bool is_pod;
    uint32_t pod_index;
} rumor_enlistment;

/* Returns once every worker is gone. It fails unless the job succeeded, but a pod ends as its
 * workers did: *pod_status is that of the first that failed for good, or 0. Call it before starting
 * any thread. */
rumor_status rumor_enlist(rumor_arena *arena, const rumor_enlistment *options, int *pod_status,
                          rumor_error *err);

#endif
