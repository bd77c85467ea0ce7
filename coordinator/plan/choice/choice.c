/* The search over settings, and when to stay with the one in force. */
#include "coordinator/plan/choice/choice.h"

#include <math.h>

#include "common/defaults.h"
#include "common/macros.h"
#include "common/team.h"
#include "coordinator/plan/spec_parts.h"
#include "coordinator/plan/traits.h"

/* A setting stays while figures that are off by this factor would make it the best, */
static const double DOUBT = 1.4, TIE = 1.005;
/* unless it loses this much on the figures as they are. */
static const double MOST_LOSS = 1.08;
/* A job ends at a step and not at a loss, so it leaves lock step only for a clear gain. */
static const double LEAST_GAIN = 1.08;
static const double LONG_STEP_SECONDS = 1, LONG_SECONDS_A_PARAMETER = 4e-9;
/* How far ahead a change must pay for itself, in a job of unknown length. */
static const double HORIZON_SECONDS = 600;
/* Going to lock step takes the mean of the weights and two moments, and to an anchor of one. */
enum { LEVELLED_MODELS = 3 };
enum { LEAST_STALENESS = 8, MOST_FRAGMENTS = 16, OUTER_FROM_EVERY = 8, TRIPS_A_ROUND = 3 };

static const uint32_t intervals[] = {1,  2,  3,  4,  5,  6,   8,   10,  12,  16,  20,  24,
                                     32, 40, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024};

rumor_setting rumor_setting_of(const Rumor__V1__SyncSpec *sync, uint32_t peers)
{
    rumor_setting setting = {.traits = rumor_traits_of(sync->algorithm),
                             .wire = rumor_wires,
                             .every = sync->every,
                             .fragments = RUMOR_MAX(sync->fragments, 1),
                             .staleness = sync->staleness,
                             .group_size = sync->group->size,
                             .peers = RUMOR_MAX(peers, 1)};
    (void)rumor_wire_find(sync->wire, &setting.wire, NULL);
    return setting;
}

bool rumor_setting_is_same(const rumor_setting *first, const rumor_setting *second)
{
    return first->traits == second->traits && first->wire == second->wire &&
           first->every == second->every && first->fragments == second->fragments &&
           first->staleness == second->staleness && first->group_size == second->group_size;
}

rumor_setting rumor_choice_first(void)
{
    return (rumor_setting){.traits = rumor_traits_of(rumor_traits_suggest(RUMOR_ABILITY_LOCK_STEP)),
                           .wire = rumor_wires,
                           .every = 1,
                           .fragments = 1,
                           .staleness = 1,
                           .group_size = 1,
                           .peers = 1};
}

bool rumor_choice_is_possible(const rumor_conditions *conditions, const rumor_setting *setting)
{
    const rumor_traits *traits = setting->traits;
    if (traits->lock_step) {
        return setting->wire == rumor_wires || conditions->replicas <= RUMOR_MOST_MESHED;
    }
    uint32_t nodes = conditions->replicas / setting->group_size;
    bool has_group = setting->group_size == 1 || setting->group_size == conditions->island_size;
    if (conditions->needs_lock_step || !has_group) {
        return false;
    }
    return traits->uses_graph ? rumor_wire_value_bytes(setting->wire) >= 1
                              : nodes <= RUMOR_MOST_MESHED;
}

/* The time to a given loss, for each step of DDP's, with a bias towards lock step. */
static double cost_of(const rumor_conditions *conditions, const rumor_setting *setting)
{
    rumor_forecast forecast = rumor_forecast_of(conditions, setting);
    return forecast.step_seconds * forecast.steps_needed *
           (setting->traits->lock_step ? 1 : LEAST_GAIN);
}

typedef struct {
    rumor_setting setting;
    double cost;
} contest;

static void compete(const rumor_conditions *conditions, rumor_setting setting, contest *best)
{
    double cost =
        rumor_choice_is_possible(conditions, &setting) ? cost_of(conditions, &setting) : INFINITY;
    if (cost < best->cost) {
        *best = (contest){setting, cost};
    }
}

/* Enough steps for a round trip, in a power of two so that it seldom changes. */
static uint32_t staleness_for(const rumor_conditions *conditions)
{
    uint32_t staleness = LEAST_STALENESS;
    while (conditions->step_seconds > 0 && staleness < RUMOR_MOST_FRAGMENTS &&
           staleness * conditions->step_seconds < 2 * conditions->round_trip_seconds) {
        staleness *= 2;
    }
    return staleness;
}

/* A stream whose rounds come later than planned has the outer momentum of a shorter interval. */
static bool is_hasty(const rumor_conditions *conditions, const rumor_setting *setting)
{
    return !setting->traits->uses_graph && conditions->step_seconds > 0 &&
           setting->every * conditions->step_seconds <
               TRIPS_A_ROUND * conditions->round_trip_seconds;
}

static void try_intervals(const rumor_conditions *conditions, rumor_setting setting, contest *best)
{
    setting.group_size = conditions->island_size;
    setting.staleness = staleness_for(conditions);
    for (size_t i = 0; i < RUMOR_COUNT(intervals); i++) {
        setting.every = intervals[i];
        if (is_hasty(conditions, &setting) && i + 1 < RUMOR_COUNT(intervals)) {
            continue;
        }
        uint32_t most = setting.traits->uses_graph ? RUMOR_MIN(setting.every, MOST_FRAGMENTS) : 1;
        /* The most fragments first, since among equals they are the freshest. */
        for (setting.fragments = most; setting.fragments > 0; setting.fragments--) {
            if (setting.every % setting.fragments == 0) {
                compete(conditions, setting, best);
            }
        }
    }
}

static void try_method(const rumor_conditions *conditions, const rumor_traits *traits,
                       contest *best)
{
    rumor_setting setting = rumor_choice_first();
    setting.traits = traits;
    for (size_t i = 0; i < rumor_wire_count; i++) {
        setting.wire = &rumor_wires[i];
        /* fp16 is no smaller than bf16, and can overflow. A mean that blocks is never the best. */
        if (setting.wire->dtype == RUMOR_FP16) {
            continue;
        }
        /* On a wire of floats, the boxes of a stream would take several times the model. */
        if (rumor_traits_can(traits, RUMOR_ABILITY_STREAM) && setting.wire->code_bits == 0) {
            continue;
        }
        if (traits->lock_step) {
            compete(conditions, setting, best);
        } else if (traits->overlaps && conditions->replicas > conditions->island_size) {
            try_intervals(conditions, setting, best);
        }
    }
}

bool rumor_choice_within(const rumor_conditions *conditions, const rumor_traits *traits,
                         rumor_setting *out)
{
    contest best = {.cost = INFINITY};
    try_method(conditions, traits, &best);
    *out = best.setting;
    return best.cost < INFINITY;
}

static contest find_best(const rumor_conditions *conditions)
{
    contest best = {rumor_choice_first(), INFINITY};
    for (size_t i = 0; conditions->replicas > 1 && i < rumor_method_count; i++) {
        try_method(conditions, &rumor_methods[i], &best);
    }
    return best;
}

/* Before any step has been timed. Lock step is cheap to leave, and so is an anchor, while models
 * that have drifted apart are dear to bring together. So the method is one for a long step. */
static rumor_setting guess(const rumor_conditions *conditions)
{
    rumor_conditions slow = *conditions;
    slow.step_seconds = slow.slowest_step_seconds = slow.mean_step_seconds =
        fmax(LONG_STEP_SECONDS, conditions->parameters * LONG_SECONDS_A_PARAMETER);
    rumor_setting setting = find_best(&slow).setting;
    const rumor_traits *method = setting.traits;
    const rumor_traits *anchored = rumor_traits_of(rumor_traits_suggest(RUMOR_ABILITY_STREAM));
    if (method->lock_step || !rumor_choice_within(conditions, anchored, &setting)) {
        (void)rumor_choice_within(conditions, method, &setting);
    }
    return setting;
}

/* The same job with links and stragglers that are worse by a factor. */
static rumor_conditions worsened(rumor_conditions conditions, double factor)
{
    conditions.slowest_bytes_per_second /= factor;
    conditions.mean_bytes_per_second /= factor;
    conditions.round_trip_seconds *= factor;
    conditions.slowest_step_seconds +=
        (conditions.slowest_step_seconds - conditions.step_seconds) * (factor - 1);
    return conditions;
}

static bool is_within_doubt(const rumor_conditions *conditions, const rumor_setting *current)
{
    for (int power = -2; power <= 2; power++) {
        rumor_conditions other = worsened(*conditions, pow(DOUBT, power / 2.0));
        if (cost_of(&other, current) <= TIE * find_best(&other).cost) {
            return true;
        }
    }
    return false;
}

static bool pays_for_itself(const rumor_conditions *conditions, const rumor_setting *current,
                            const contest *best)
{
    const rumor_traits *from = current->traits;
    const rumor_traits *to = best->setting.traits;
    int models =
        to->lock_step ? LEVELLED_MODELS * !from->lock_step : from->uses_graph && !to->uses_graph;
    double price = models * rumor_forecast_exact_seconds(conditions);
    double seconds_left = conditions->steps_left * cost_of(conditions, current);
    double share = 1 - best->cost / cost_of(conditions, current);
    return share * (seconds_left > 0 ? seconds_left : fmax(HORIZON_SECONDS, 20 * price)) > price;
}

rumor_setting rumor_choice_make(const rumor_conditions *conditions, const rumor_setting *current)
{
    if (conditions->step_seconds == 0 && conditions->replicas > 1) {
        return guess(conditions);
    }
    contest best = find_best(conditions);
    if (!current || conditions->replicas < 2 || !rumor_choice_is_possible(conditions, current)) {
        return best.setting;
    }
    bool is_close = !conditions->is_first_timing &&
                    cost_of(conditions, current) <= MOST_LOSS * best.cost &&
                    is_within_doubt(conditions, current);
    return is_close || !pays_for_itself(conditions, current, &best) ? *current : best.setting;
}

Rumor__V1__SyncSpec *rumor_choice_spell_out(rumor_arena *arena, const rumor_conditions *conditions,
                                            const rumor_setting *setting)
{
    Rumor__V1__SyncSpec *sync = rumor_message_new(arena, &rumor__v1__sync_spec__descriptor);
    Rumor__V1__GroupSpec *group = rumor_message_new(arena, &rumor__v1__group_spec__descriptor);
    Rumor__V1__OuterSpec *outer = rumor_message_new(arena, &rumor__v1__outer_spec__descriptor);
    if (!sync || !group || !outer) {
        return NULL;
    }
    sync->algorithm = (char *)setting->traits->name;
    sync->wire = (char *)setting->wire->name;
    RUMOR_SET_FIELD(sync, every, setting->every);
    RUMOR_SET_FIELD(sync, fragments, setting->fragments);
    RUMOR_SET_FIELD(sync, staleness, setting->staleness);
    RUMOR_SET_FIELD(group, size, setting->group_size);
    RUMOR_SET_FIELD(group, stride, setting->group_size > 1 ? conditions->island_stride : 1);
    sync->group = group;
    if (setting->traits->uses_graph && setting->every >= OUTER_FROM_EVERY) {
        outer->kind = "local";
        sync->outer = outer;
    }
    return rumor_spec_normalize_outer(arena, sync, NULL) == RUMOR_OK ? sync : NULL;
}
