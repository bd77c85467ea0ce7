/* A member that steps out may *linger*: it keeps its seat until others have waited a little for it.
 * After a short absence it then goes on with them, and needs neither an epoch nor a heal. */
#include <math.h>

#include "coordinator/jobs/state.h"

enum { USUAL_WAIT_MS = 2000, WAITED_STEPS = 2 };

bool rumor_lingering_is_allowed(const rumor_cluster *cluster, const struct member *member)
{
    const struct epoch *epoch = &cluster->epoch;
    const Rumor__V1__Seat *seat = seat_of(cluster, member);
    return member->standing.activity == AWAY && member->standing.lingers &&
           !member->record.leaving && seat && seat->mixes && epoch->record->purpose == TRAIN &&
           member->standing.done_epoch == epoch->record->number;
}

static int64_t wait_ms(const rumor_cluster *cluster, const struct member *member)
{
    const Rumor__V1__Timeouts *timeouts = cluster->spec->timeouts;
    double least_ms =
        timeouts->has_away_seconds_case ? timeouts->away_seconds * 1000 : USUAL_WAIT_MS;
    double steps_ms = WAITED_STEPS * member->figures.step_seconds * 1000;
    double longest_ms = (double)cluster->stall_ms / 2;
    return (int64_t)fmin(fmax(steps_ms, least_ms), longest_ms);
}

bool rumor_lingering_review(rumor_cluster *cluster)
{
    struct epoch *epoch = &cluster->epoch;
    const struct member *absent = NULL;
    bool is_awaited = false;
    for (size_t i = 0; epoch_is_open(cluster) && i < epoch->record->n_seats; i++) {
        const struct member *member = cluster->members[epoch->record->seats[i]->rank];
        absent = rumor_lingering_is_allowed(cluster, member) ? member : absent;
        is_awaited |= member->standing.activity == TRAINING || member->standing.borrowing;
    }
    if (!absent || !is_awaited) {
        epoch->linger_until_ms = 0;
        return absent != NULL;
    }
    if (epoch->linger_until_ms == 0) {
        epoch->linger_until_ms = cluster->now_ms + wait_ms(cluster, absent);
    }
    if (cluster->now_ms >= epoch->linger_until_ms) {
        rumor_epoch_close(cluster, "rank %u is away", absent->record.rank);
    }
    return epoch_is_open(cluster);
}
