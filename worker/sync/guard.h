/* Keeping weights that have run away, though finite, out of other workers' models.
 *
 * A worker has run away if its weights are a hundred times as large as they were a moment ago, and
 * as a peer's. Either alone is common: a model that starts at zero jumps, and one that has not
 * trained stays small. So the smallest model is never given up. */
#ifndef RUMOR_WORKER_SYNC_GUARD_H
#define RUMOR_WORKER_SYNC_GUARD_H

#include <rumor.h>
#include <stdbool.h>

#include "worker/link/link.h"

typedef struct {
    float now;   /* see rumor_engine_read_magnitude */
    float usual; /* follows it, but at most doubles in an exchange; 0 before the first epoch */
} rumor_magnitude;

bool rumor_magnitude_has_run_away(rumor_magnitude own, float peers);
/* After an exchange that it was part of. */
void rumor_magnitude_settle(rumor_magnitude *own);

/* What a team finds the highest of. */
typedef struct {
    double suspect; /* the magnitude of weights that have jumped, else 0 */
    double negated; /* magnitude */
} rumor_guard_bid;

/* Wait for the stream and measure the weights, giving them up if they are not finite. */
rumor_status rumor_guard_measure(rumor_worker *worker, void *stream, rumor_error *err);
/* Whether they had just jumped when last measured. */
bool rumor_guard_is_suspect(const rumor_worker *worker);

/* A part for the collective that shares weights of this magnitude, or what came of them. */
rumor_reduce_part rumor_guard_place_bid(rumor_magnitude own, rumor_guard_bid *bid);
/* After it and before its result is used. RUMOR_INTERRUPTED if a member has run away, which then
 * gives up its state. */
rumor_status rumor_guard_judge(rumor_worker *worker, rumor_magnitude own,
                               const rumor_guard_bid *highest, rumor_error *err);
/* Give up weights that have run away from a peer's. */
rumor_status rumor_guard_give_up(rumor_worker *worker, rumor_magnitude own, float peers,
                                 rumor_error *err);

#endif
