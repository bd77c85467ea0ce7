#include "coordinator/jobs/holders.h"

#include <stdlib.h>

enum { MOST_ROUNDS_APART = 8 };

struct holding rumor_holding_of(const struct member *member)
{
    if (!is_present(member) || !member->standing.holding) {
        return (struct holding){0};
    }
    const Rumor__V1__Standing *standing = &member->standing;
    uint32_t blurred_epoch = member->progress.blurred_epoch;
    return (struct holding){
        .exists = true,
        .epoch =
            blurred_epoch ? blurred_epoch : RUMOR_MAX(standing->done_epoch, standing->mixed_epoch),
        .mixed = standing->mixed_epoch > 0 && !blurred_epoch &&
                 standing->mixed_epoch >= RUMOR_MAX(standing->done_epoch, standing->up_epoch),
        .is_blurred = blurred_epoch > 0,
        .healed_epoch = member->record.healed_epoch,
        .outer_steps = member->progress.outer_steps,
        .step = member->progress.step,
        .round = member->progress.round,
        .substeps = member->progress.substeps,
    };
}

bool rumor_holding_is_ahead(struct holding first, struct holding second)
{
    const uint32_t mine[] = {first.exists, first.epoch, !first.is_blurred, first.outer_steps,
                             first.step,   first.round, first.substeps};
    const uint32_t theirs[] = {second.exists, second.epoch, !second.is_blurred, second.outer_steps,
                               second.step,   second.round, second.substeps};
    for (size_t i = 0; i < RUMOR_COUNT(mine); i++) {
        if (mine[i] != theirs[i]) {
            return mine[i] > theirs[i];
        }
    }
    return false;
}

bool rumor_holding_is_same(const rumor_cluster *cluster, struct holding first,
                           struct holding second)
{
    /* The last epochs of a job level its progress without copying anything. */
    return first.mixed && second.mixed && first.epoch > cluster->record.ending_epoch &&
           !rumor_holding_is_ahead(first, second) && !rumor_holding_is_ahead(second, first);
}

bool rumor_holding_is_current_history(const rumor_cluster *cluster, struct holding holding)
{
    return RUMOR_MAX(holding.epoch, holding.healed_epoch) >= cluster->record.origin_epoch;
}

bool rumor_holding_is_fed(const rumor_cluster *cluster, struct holding holding)
{
    return holding.is_blurred && holding.epoch >= cluster->record.origin_epoch;
}

bool rumor_holding_is_fit(const rumor_cluster *cluster, struct holding holding, struct holding best)
{
    if (!holding.exists || (holding.is_blurred && !best.is_blurred)) {
        return false;
    }
    /* Far ends of a large graph can be many rounds apart without either being stale. */
    if (holding.mixed && best.mixed && holding.epoch == best.epoch) {
        return true;
    }
    int64_t apart = cluster->lock_step ? (int64_t)holding.step - best.step
                                       : (int64_t)holding.round - best.round;
    return llabs(apart) <= MOST_ROUNDS_APART && holding.outer_steps <= best.outer_steps &&
           rumor_holding_is_current_history(cluster, holding) ==
               rumor_holding_is_current_history(cluster, best);
}

struct member *rumor_holders_best_heard(const rumor_cluster *cluster, uint32_t shard,
                                        int64_t heard_after_ms)
{
    struct member *best = NULL;
    for (uint32_t replica = 0; replica < cluster->replica_count; replica++) {
        struct member *member = member_at(cluster, replica, shard);
        if (rumor_holding_is_ahead(rumor_holding_of(member), rumor_holding_of(best)) &&
            member->heard_ms > heard_after_ms) {
            best = member;
        }
    }
    return best;
}

struct member *rumor_holders_best(const rumor_cluster *cluster, uint32_t shard)
{
    return rumor_holders_best_heard(cluster, shard, ANY_TIME);
}

uint32_t rumor_holders_missing_shard(const rumor_cluster *cluster)
{
    uint32_t outdated = NO_RANK;
    bool any_current = false;
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        struct holding best = rumor_holding_of(rumor_holders_best(cluster, shard));
        if (!best.exists) {
            return shard;
        }
        if (rumor_holding_is_current_history(cluster, best)) {
            any_current = true;
        } else {
            outdated = shard;
        }
    }
    /* Only a restore that was cut short leaves shards that do not belong together. */
    return any_current && cluster->record.has_checkpoint_case ? outdated : NO_RANK;
}

bool rumor_holders_can_rewind(const rumor_cluster *cluster)
{
    const struct member *member;
    TAILQ_FOREACH(member, &cluster->leases, by_lease)
    {
        if (member->standing.activity == FINISHED &&
            member->progress.step > cluster->record.checkpoint_step) {
            return false;
        }
    }
    return true;
}

/* Whether all that is left of a shard sat out while the others trained far on and saved. */
static bool is_overtaken(const rumor_cluster *cluster, uint32_t shard)
{
    const Rumor__V1__ClusterRecord *record = &cluster->record;
    const struct member *best = rumor_holders_best(cluster, shard);
    struct holding saved = {.exists = true,
                            .epoch = record->checkpoint_epoch,
                            .step = record->checkpoint_step,
                            .round = record->checkpoint_round};
    struct holding held = rumor_holding_of(best);
    return best->standing.mixed_epoch < saved.epoch && record->origin_epoch <= saved.epoch &&
           (cluster->lock_step ? saved.step > held.step + MOST_ROUNDS_APART
                               : saved.round > held.round + MOST_ROUNDS_APART);
}

bool rumor_holders_need_checkpoint(const rumor_cluster *cluster)
{
    if (!cluster->record.has_checkpoint_case) {
        return false;
    }
    bool needs_it = rumor_holders_missing_shard(cluster) != NO_RANK;
    for (uint32_t shard = 0; !needs_it && shard < cluster->shard_count; shard++) {
        needs_it = is_overtaken(cluster, shard) && rumor_holders_can_rewind(cluster);
    }
    return needs_it;
}
