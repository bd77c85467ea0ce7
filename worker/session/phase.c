#include "worker/session/phase.h"

#define ONLY(phase) (1U << (unsigned)(phase))

bool rumor_phase_may_follow(rumor_phase before, rumor_phase after)
{
    /* What the caller may choose whenever the turn is its own. */
    enum { CHOICES = ONLY(RUMOR_CATCHING_UP) | ONLY(RUMOR_AWAY) | ONLY(RUMOR_DRAINING) };
    static const unsigned successors[] = {
        [RUMOR_LOADING] = ONLY(RUMOR_CATCHING_UP),
        [RUMOR_CATCHING_UP] = ONLY(RUMOR_READY) | ONLY(RUMOR_STEPPING) | ONLY(RUMOR_WARMING_UP),
        [RUMOR_READY] = CHOICES,
        [RUMOR_STEPPING] = CHOICES | ONLY(RUMOR_READY),
        [RUMOR_WARMING_UP] = CHOICES | ONLY(RUMOR_READY),
        [RUMOR_AWAY] = CHOICES,
        [RUMOR_DRAINING] = ONLY(RUMOR_SERVING),
        [RUMOR_SERVING] = 0,
    };
    return before != RUMOR_DEPARTED &&
           (after == RUMOR_DEPARTED || (successors[before] & ONLY(after)));
}

Rumor__V1__Activity rumor_phase_activity(rumor_phase phase)
{
    switch (phase) {
    case RUMOR_LOADING:
        return RUMOR__V1__ACTIVITY__ACTIVITY_LOADING;
    case RUMOR_AWAY:
        return RUMOR__V1__ACTIVITY__ACTIVITY_AWAY;
    case RUMOR_SERVING:
        return RUMOR__V1__ACTIVITY__ACTIVITY_FINISHED;
    default:
        return RUMOR__V1__ACTIVITY__ACTIVITY_TRAINING;
    }
}
