#include "worker/session/pace.h"

#include <math.h>

#include "common/macros.h"

/* The first is one step that may compile or load, and says nothing. The last repeats. */
static const double spell_lengths[] = {0, 0, 0, 0.25, 0.5, 1, 2};
enum { FIRST_FIGURE_SPELLS = 3, STEADY_SPELLS = 5 };

void rumor_pace_resume(rumor_pace *pace, double now_seconds)
{
    rumor_pace_pause(pace, now_seconds);
    pace->runs = true;
    pace->since_seconds = now_seconds;
}

void rumor_pace_pause(rumor_pace *pace, double now_seconds)
{
    pace->pending_seconds += pace->runs ? fmax(now_seconds - pace->since_seconds, 0) : 0;
    pace->runs = false;
}

void rumor_pace_forget(rumor_pace *pace)
{
    pace->runs = false;
    pace->pending_seconds = 0;
}

bool rumor_pace_needs_idle_device(const rumor_pace *pace)
{
    return pace->spells < STEADY_SPELLS;
}

static double median(const double values[RUMOR_KEPT_SPELLS])
{
    return fmax(fmin(values[0], values[1]), fmin(fmax(values[0], values[1]), values[2]));
}

bool rumor_pace_count_step(rumor_pace *pace, double now_seconds)
{
    rumor_pace_resume(pace, now_seconds);
    pace->spell_seconds += pace->pending_seconds;
    pace->pending_seconds = 0;
    pace->spell_steps++;
    if (pace->spell_seconds <
        spell_lengths[RUMOR_MIN(pace->spells, RUMOR_COUNT(spell_lengths) - 1)]) {
        return false;
    }
    pace->means[pace->spells++ % RUMOR_KEPT_SPELLS] = pace->spell_seconds / pace->spell_steps;
    pace->spell_seconds = 0;
    pace->spell_steps = 0;
    if (pace->spells < FIRST_FIGURE_SPELLS) {
        return false;
    }
    double seconds = pace->spells == FIRST_FIGURE_SPELLS ? fmin(pace->means[1], pace->means[2])
                                                         : median(pace->means);
    pace->step_seconds = fmax(seconds, 1e-6);
    pace->is_steady = pace->spells >= STEADY_SPELLS;
    return true;
}
