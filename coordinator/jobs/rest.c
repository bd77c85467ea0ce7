/* A newcomer's epoch can wait for the end of a step. Cutting the step short would waste it, and
 * could leave some replicas a step ahead of the others. */
#include "coordinator/jobs/state.h"

/* Those who have not stopped soon after the first are early in their next step. */
enum { LONGEST_STEP_MS = 30000, STRAGGLERS_MS = 250 };

static bool steps_wait_for_peers(const rumor_cluster *cluster)
{
    const Rumor__V1__SyncSpec *sync = cluster->spec->sync;
    return cluster->lock_step || !rumor_traits_of(sync->algorithm)->overlaps ||
           sync->group->size > 1 || cluster->shard_count > 1;
}

bool rumor_rest_is_taken(rumor_cluster *cluster)
{
    struct epoch *epoch = &cluster->epoch;
    if (!epoch_is_open(cluster) || epoch->record->purpose != TRAIN ||
        !steps_wait_for_peers(cluster) ||
        !cluster->members[epoch->leader]->standing.has_large_state) {
        return true;
    }
    if (epoch->rest == 0) {
        /* A time, so that it is another number after a restart too. */
        epoch->rest = (uint32_t)cluster->now_ms | 1;
        epoch->rest_until_ms = cluster->now_ms + LONGEST_STEP_MS;
        rumor_journal_wake_all(cluster);
    }
    bool all_rest = true;
    for (size_t i = 0; i < epoch->record->n_seats; i++) {
        const Rumor__V1__Seat *seat = epoch->record->seats[i];
        bool rests = cluster->members[seat->rank]->standing.rested == epoch->rest;
        all_rest &= rests || !seat->mixes;
        if (rests && seat->mixes) {
            epoch->rest_until_ms = RUMOR_MIN(epoch->rest_until_ms, cluster->now_ms + STRAGGLERS_MS);
        }
    }
    return all_rest || cluster->now_ms >= epoch->rest_until_ms;
}

void rumor_rest_call_off(rumor_cluster *cluster)
{
    if (cluster->epoch.rest != 0) {
        cluster->epoch.rest = 0;
        rumor_journal_wake_all(cluster);
    }
}
