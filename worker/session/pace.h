/* A worker's own time for a step, without its waits for peers. No clock and no I/O.
 *
 * Steps are timed in *spells*, since a GPU's caller may queue several before it waits for any. The
 * first spells are short, to give a figure soon, and end with the device idle. */
#ifndef RUMOR_WORKER_SESSION_PACE_H
#define RUMOR_WORKER_SESSION_PACE_H

#include <stdbool.h>
#include <stdint.h>

enum { RUMOR_KEPT_SPELLS = 3 };

/* Zero has timed nothing. */
typedef struct {
    double step_seconds; /* 0 until there is a figure */
    bool is_steady;

    bool runs;
    double since_seconds;
    double pending_seconds; /* of the step under way */
    double spell_seconds;
    uint32_t spell_steps;
    uint32_t spells;
    double means[RUMOR_KEPT_SPELLS];
} rumor_pace;

/* Each `now_seconds` is on a clock that stands still while the worker waits for a peer. */
void rumor_pace_resume(rumor_pace *pace, double now_seconds);
void rumor_pace_pause(rumor_pace *pace, double now_seconds);
/* The time since the last step was no step's. It pauses. */
void rumor_pace_forget(rumor_pace *pace);
/* Whether the device must have finished the step before it is counted. */
bool rumor_pace_needs_idle_device(const rumor_pace *pace);
/* Returns whether that gave a new figure. */
bool rumor_pace_count_step(rumor_pace *pace, double now_seconds);

#endif
