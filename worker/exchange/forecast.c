#include "worker/exchange/forecast.h"

#include "common/macros.h"

enum {
    FEWEST_REHEARSALS = 2,
    DISTRUST_A_MISS = 2,
    MOST_DISTRUST = 8,
    FORGIVING_STEPS = 16,
    /* After a failed rehearsal, since watching reads the gradients twice. */
    REST_STEPS = 14,
};

rumor_bucket_set rumor_forecast_misses(const rumor_forecast *forecast, const rumor_findings *agreed)
{
    rumor_bucket_set changed = 0;
    for (uint32_t i = 0; i < RUMOR_MOST_BUCKETS; i++) {
        changed |= (rumor_bucket_set)(agreed->of[i].verdict == RUMOR_CHANGED) << i;
    }
    return changed & forecast->early;
}

static void remember(struct rumor_bucket_past *past, bool was_early, double verdict)
{
    past->rest_steps -= past->rest_steps > 0;
    if (verdict == RUMOR_HELD) {
        past->calm_steps++;
        past->distrust -=
            was_early && past->distrust > 0 && past->calm_steps % FORGIVING_STEPS == 0;
    } else if (verdict == RUMOR_CHANGED && was_early) {
        past->calm_steps = 0;
        past->distrust = RUMOR_MIN(past->distrust + DISTRUST_A_MISS, MOST_DISTRUST);
    } else if (verdict == RUMOR_CHANGED) {
        past->calm_steps = 0;
        past->rest_steps = REST_STEPS;
    }
}

/* Of two that one tensor completes, the later one is first, like the later layers. */
static void enlist(rumor_forecast *forecast, const rumor_findings *agreed, uint32_t bucket)
{
    uint32_t place = forecast->early_count++;
    for (; place > 0 &&
           agreed->of[forecast->order[place - 1]].position >= agreed->of[bucket].position;
         place--) {
        forecast->order[place] = forecast->order[place - 1];
    }
    forecast->order[place] = bucket;
    forecast->early |= 1U << bucket;
}

void rumor_forecast_learn(rumor_forecast *forecast, const rumor_findings *agreed)
{
    rumor_bucket_set were_early = forecast->early;
    forecast->watched = forecast->early = forecast->early_count = 0;
    forecast->collectives = (uint32_t)agreed->collectives;
    for (uint32_t i = 0; i < RUMOR_MOST_BUCKETS; i++) {
        struct rumor_bucket_past *past = &forecast->past[i];
        remember(past, were_early >> i & 1U, agreed->of[i].verdict);
        if (agreed->of[i].position == 0 || past->rest_steps > 0) {
            continue;
        }
        forecast->watched |= 1U << i;
        if (past->calm_steps >= (uint32_t)FEWEST_REHEARSALS << past->distrust) {
            enlist(forecast, agreed, i);
        }
    }
}
