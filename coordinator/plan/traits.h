/* The table of methods as people meet it: in advice, and in the API. */
#ifndef RUMOR_COORDINATOR_PLAN_TRAITS_H
#define RUMOR_COORDINATOR_PLAN_TRAITS_H

#include <rumor/v1/job.pb-c.h>

#include "common/arena.h"
#include "common/methods.h"

typedef enum {
    RUMOR_ABILITY_LOCK_STEP,
    RUMOR_ABILITY_MEAN_OF_MODELS, /* every round is one, and it is exact */
    RUMOR_ABILITY_OVERLAP,
    RUMOR_ABILITY_GRAPH,
    RUMOR_ABILITY_STREAM, /* means of fragments, taken in the background around a shared anchor */
} rumor_ability;

bool rumor_traits_can(const rumor_traits *traits, rumor_ability ability);
/* The name of the first method that has it. */
const char *rumor_traits_suggest(rumor_ability ability);

/* NULL when memory runs out. */
Rumor__V1__Traits *rumor_traits_describe(rumor_arena *arena, const rumor_traits *traits);

#endif
