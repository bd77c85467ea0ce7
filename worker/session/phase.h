/* Where a worker is in its life. docs/internals/architecture.md has the diagram. */
#ifndef RUMOR_WORKER_SESSION_PHASE_H
#define RUMOR_WORKER_SESSION_PHASE_H

#include <rumor/v1/worker.pb-c.h>
#include <stdbool.h>

typedef enum {
    RUMOR_LOADING,     /* has a rank, and no model yet */
    RUMOR_CATCHING_UP, /* follows the coordinator until it has a step to take */
    RUMOR_READY,       /* between steps */
    RUMOR_STEPPING,    /* the caller computes a step's gradients */
    RUMOR_WARMING_UP,  /* the same for a visitor, whose step is not applied */
    RUMOR_AWAY,
    RUMOR_DRAINING, /* the caller has finished, and its last round or its peers' steps have not */
    RUMOR_SERVING,  /* the coordinator knows; it serves its peers until the job ends */
    RUMOR_DEPARTED,
} rumor_phase;

bool rumor_phase_may_follow(rumor_phase before, rumor_phase after);
/* What the coordinator is told. */
Rumor__V1__Activity rumor_phase_activity(rumor_phase phase);

static inline bool rumor_phase_is_in_step(rumor_phase phase)
{
    return phase == RUMOR_STEPPING || phase == RUMOR_WARMING_UP;
}

#endif
