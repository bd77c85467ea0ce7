/* Putting another sync in force.
 *
 * What must be identical differs between methods: all replicas, a group's, or an anchor. After a
 * change of that, epochs *convert*: their copies only heal, and the members then take the mean of
 * whatever differs and must not. An epoch that breaks leaves sound models, so the next repeats it.
 */
#include "coordinator/jobs/syncing.h"

#include <string.h>

#include "common/defaults.h"
#include "coordinator/jobs/holders.h"
#include "coordinator/plan/spec.h"
#include "coordinator/plan/traits.h"

static bool keep(rumor_cluster *cluster, const Rumor__V1__SyncSpec *sync,
                 const Rumor__V1__SyncSpec *before)
{
    rumor_arena arena = {0};
    Rumor__V1__SyncSpec *copy = rumor_message_copy(&arena, sync);
    Rumor__V1__SyncSpec *older = before ? rumor_message_copy(&arena, before) : NULL;
    if (!copy || (before && !older)) {
        rumor_arena_free(&arena);
        return false;
    }
    RUMOR_DEFAULT_FIELD(copy, fragments, 1);
    rumor_arena_free(&cluster->sync_arena);
    cluster->sync_arena = arena;
    cluster->spec->sync = cluster->record.sync = copy;
    cluster->record.sync_before = older;
    cluster->lock_step = rumor_traits_of(copy->algorithm)->lock_step;
    return true;
}

bool rumor_syncing_adopt(rumor_cluster *cluster)
{
    Rumor__V1__SyncSpec *asked = cluster->spec->sync;
    cluster->asked = asked;
    if (!rumor_sync_is_auto(asked)) {
        RUMOR_DEFAULT_FIELD(asked, fragments, 1);
    }
    const Rumor__V1__SyncSpec *sync = cluster->record.sync;
    if (!sync) {
        rumor_setting first = rumor_choice_first();
        sync = rumor_sync_is_auto(asked) ? rumor_choice_spell_out(&cluster->arena, NULL, &first)
                                         : asked;
    }
    return sync && keep(cluster, sync, cluster->record.sync_before);
}

bool rumor_syncing_streams(const Rumor__V1__SyncSpec *sync)
{
    return rumor_traits_can(rumor_traits_of(sync->algorithm), RUMOR_ABILITY_STREAM);
}

rumor_status rumor_syncing_check(const rumor_cluster *cluster, const Rumor__V1__SyncSpec *asked,
                                 rumor_error *err)
{
    char why[REASON_BYTES];
    if (rumor_sync_is_auto(asked) || rumor_traits_of(asked->algorithm)->lock_step ||
        !(cluster->lock_step || asked->staleness > 1) ||
        !rumor_conditions_need_lock_step(cluster, why)) {
        return RUMOR_OK;
    }
    return rumor_fail(err, RUMOR_PRECONDITION, "sync: %s, so use the algorithm `%s` or `%s`", why,
                      rumor_traits_suggest(RUMOR_ABILITY_LOCK_STEP), RUMOR_AUTO);
}

static bool has_same_rules(const Rumor__V1__SyncSpec *first, const Rumor__V1__SyncSpec *second)
{
    bool lock_step = rumor_traits_of(first->algorithm)->lock_step;
    if (lock_step || rumor_traits_of(second->algorithm)->lock_step) {
        return lock_step == rumor_traits_of(second->algorithm)->lock_step;
    }
    return first->group->size == second->group->size &&
           first->group->stride == second->group->stride &&
           rumor_sync_keeps_outer_state(first, second);
}

void rumor_syncing_change(rumor_cluster *cluster, const Rumor__V1__SyncSpec *sync,
                          const char *reason)
{
    const Rumor__V1__SyncSpec *old = cluster->spec->sync;
    bool converts = !has_same_rules(old, sync);
    /* Under the sync that the workers last had. */
    const Rumor__V1__SyncSpec *before = cluster->record.sync_before;
    before = !converts && rumor_syncing_streams(old) ? (before ? before : old) : NULL;
    if (converts) {
        cluster->record.sync_epoch = cluster->record.epoch + 1;
    }
    char words[RUMOR_CHOICE_TEXT_BYTES];
    rumor_sync_in_words(sync, words);
    if (reason) {
        rumor_journal_event(cluster, "sync", NO_RANK, NO_RANK, "%s. To pin this, set sync: %s",
                            reason, words);
    } else {
        rumor_journal_event(cluster, "sync", NO_RANK, NO_RANK, "sync is now %s", words);
    }
    /* The changes that are on their way to those who heal are of the old method. */
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        if (cluster->members[rank]) {
            cluster->members[rank]->donor_count = 0;
        }
    }
    rumor_epoch_close(cluster, "the sync changed");
    cluster->out_of_memory |= !keep(cluster, sync, before);
}

bool rumor_syncing_must_convert(const rumor_cluster *cluster)
{
    const Rumor__V1__EpochRecord *record = cluster->epoch.record;
    for (uint32_t shard = 0; !record->from_checkpoint && shard < cluster->shard_count; shard++) {
        struct holding best = rumor_holding_of(rumor_holders_best(cluster, shard));
        bool any_old = false;
        bool any_new = false;
        for (uint32_t replica = 0; replica < cluster->replica_count; replica++) {
            const struct member *member = member_at(cluster, replica, shard);
            if (is_present(member) && is_seated(cluster, member) &&
                rumor_holding_is_fit(cluster, rumor_holding_of(member), best)) {
                uint32_t mixed = member->standing.mixed_epoch;
                any_old |= mixed > 0 && mixed < cluster->record.sync_epoch;
                any_new |= mixed >= cluster->record.sync_epoch;
            }
        }
        /* In lock step one that has the mean can give it to the others. */
        if (any_old && !(cluster->lock_step && any_new)) {
            return true;
        }
    }
    return false;
}

rumor_status rumor_syncing_describe(const rumor_cluster *cluster, rumor_arena *arena,
                                    Rumor__V1__Job *job, rumor_error *err)
{
    const Rumor__V1__SyncSpec *sync = cluster->spec->sync;
    job->traits = rumor_traits_describe(arena, rumor_traits_of(sync->algorithm));
    Rumor__V1__SyncStatus *status = job->sync =
        rumor_message_new(arena, &rumor__v1__sync_status__descriptor);
    if (!status || !job->traits) {
        return rumor_fail_memory(err, "a job");
    }
    status->in_force = rumor_message_copy(arena, sync);
    status->automatic = rumor_sync_is_auto(cluster->asked);
    if (status->automatic) {
        const char *reason = cluster->sync_reason;
        status->reason =
            rumor_arena_strdup(arena, *reason ? reason : "the links have not been measured yet");
        status->expected_step_seconds = cluster->record.expected_step_seconds;
    }
    return status->in_force && status->reason ? rumor_links_describe(cluster, arena, status, err)
                                              : rumor_fail_memory(err, "a job");
}
