#include "coordinator/plan/traits.h"

#include <assert.h>

bool rumor_traits_can(const rumor_traits *traits, rumor_ability ability)
{
    switch (ability) {
    case RUMOR_ABILITY_LOCK_STEP:
        return traits->lock_step;
    case RUMOR_ABILITY_MEAN_OF_MODELS:
        return !traits->lock_step && !traits->uses_graph && !traits->overlaps;
    case RUMOR_ABILITY_OVERLAP:
        return traits->overlaps;
    case RUMOR_ABILITY_GRAPH:
        return traits->uses_graph;
    case RUMOR_ABILITY_STREAM:
        return traits->overlaps && !traits->uses_graph;
    }
    return false;
}

const char *rumor_traits_suggest(rumor_ability ability)
{
    const rumor_traits *traits = rumor_methods;
    while (!rumor_traits_can(traits, ability)) {
        traits++;
        assert(traits < rumor_methods + rumor_method_count);
    }
    return traits->name;
}

Rumor__V1__Traits *rumor_traits_describe(rumor_arena *arena, const rumor_traits *traits)
{
    Rumor__V1__Traits *message = rumor_message_new(arena, &rumor__v1__traits__descriptor);
    if (message) {
        message->algorithm = (char *)traits->name;
        message->lock_step = traits->lock_step;
        message->uses_graph = traits->uses_graph;
        message->overlaps = traits->overlaps;
    }
    return message;
}
