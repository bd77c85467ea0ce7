/* Who feeds whom in an epoch, and how far each heal has come. */
#include <string.h>

#include "coordinator/jobs/holders.h"

enum {
    FEW_NODES = 2,
    /* Moments up to this old still suit the model, and save the most of a copy. */
    MOST_STEPS_WITH_OWN_MOMENTS = 256,
    /* A heal's progress becomes an event at each quarter, if it is as slow as this. */
    QUARTERS = 4,
    SLOW_SECONDS = 10,
};

bool rumor_feeds_may_pair(const rumor_cluster *cluster, uint32_t rank, uint32_t replica)
{
    const Rumor__V1__GridSpec *grid = cluster->spec->grid;
    uint32_t shard = rumor_shard_of(grid, rank);
    uint32_t own = rumor_axis_index(grid, "data", rank);
    for (size_t i = 0; i < rumor_layouts_own_groups(cluster, shard); i++) {
        const Rumor__V1__GroupSpec *group = cluster->layouts[shard]->layout->own_groups[i];
        if (rumor_group_of(group, replica) != rumor_group_of(group, own)) {
            return false;
        }
    }
    return true;
}

static bool can_donate(const rumor_cluster *cluster, const struct member *member)
{
    const Rumor__V1__Seat *seat = is_present(member) ? seat_of(cluster, member) : NULL;
    return seat && seat->mixes;
}

static void add_donor(struct member *target, uint32_t rank)
{
    for (uint32_t i = 0; i < target->donor_count; i++) {
        if (target->donors[i] == rank) {
            return;
        }
    }
    target->donors[target->donor_count++] = rank;
}

/* Its donors so far stay, since they have changes on the way that no other could send again. */
static void keep_donors(const rumor_cluster *cluster, struct member *target)
{
    uint32_t kept = 0;
    for (uint32_t i = 0; i < target->donor_count; i++) {
        uint32_t rank = target->donors[i];
        if (rank < cluster->spec->workers && can_donate(cluster, cluster->members[rank])) {
            target->donors[kept++] = rank;
        }
    }
    target->donor_count = kept;
}

static void find_donors(const rumor_cluster *cluster, struct member *target)
{
    const struct epoch *epoch = &cluster->epoch;
    const Rumor__V1__GroupSpec *group = cluster->spec->sync->group;
    uint32_t rank = target->record.rank;
    uint32_t shard = rumor_shard_of(cluster->spec->grid, rank);
    uint32_t place = rumor_group_place(group, rumor_axis_index(cluster->spec->grid, "data", rank));
    bool has_own_groups = rumor_layouts_own_groups(cluster, shard) > 0;
    for (uint32_t i = 0; i < epoch->replica_count && target->donor_count < MOST_DONORS; i++) {
        uint32_t replica =
            epoch->replicas[(i + (uint64_t)rank * MOST_DONORS) % epoch->replica_count];
        /* The ranks of a node share a network card, so one of them is enough. */
        if (has_own_groups ? rumor_feeds_may_pair(cluster, rank, replica)
                           : rumor_group_place(group, replica) == place) {
            add_donor(target, rumor_rank_at(cluster->spec->grid, replica, shard));
        }
    }
}

static Rumor__V1__Scope scope_for(const rumor_cluster *cluster, const struct member *target)
{
    struct holding own = rumor_holding_of(target);
    if (!own.exists || !rumor_holding_is_current_history(cluster, own)) {
        return SCOPE(ALL);
    }
    uint32_t shard = rumor_shard_of(cluster->spec->grid, target->record.rank);
    uint32_t step = rumor_holding_of(rumor_holders_best(cluster, shard)).step;
    bool is_recent = step <= own.step + RUMOR_MIN(own.step, (uint32_t)MOST_STEPS_WITH_OWN_MOMENTS);
    return !cluster->lock_step && (is_recent || own.is_blurred) ? SCOPE(OUTER) : SCOPE(UNFROZEN);
}

static void list_donors(const uint32_t *donors, uint32_t count, char text[REASON_BYTES])
{
    rumor_wording_format(text, "from rank%s", count > 1 ? "s" : "");
    for (uint32_t i = 0; i < count; i++) {
        char before[REASON_BYTES];
        memcpy(before, text, sizeof before);
        rumor_wording_format(text, "%s%s %u", before, i > 0 ? "," : "", donors[i]);
    }
}

static void tell_of_start(rumor_cluster *cluster, const struct member *target)
{
    char donors[REASON_BYTES];
    list_donors(target->donors, target->donor_count, donors);
    rumor_journal_event(cluster, "heal", target->record.rank, target->donors[0],
                        "rank %u heals %s while they train%s", target->record.rank, donors,
                        target->standing.holding ? ", as its own state is stale" : "");
}

/* A second worker that lacks the state shows that losses may outpace heals. The donors then give
 * up enough of their links to fill each newcomer's, and up to half. */
static double urgency_of(const rumor_cluster *cluster)
{
    const struct epoch *epoch = &cluster->epoch;
    uint32_t node_ranks = cluster->spec->sync->group->size * cluster->shard_count;
    double donors = epoch->node_count;
    double newcomers = (double)cluster->present / node_ranks - donors;
    bool are_few = donors <= FEW_NODES && 2 * donors * node_ranks <= cluster->spec->workers;
    if (newcomers <= 1 || are_few) {
        return are_few;
    }
    return newcomers / RUMOR_MAX(donors - newcomers, newcomers);
}

static void plan_feeds(rumor_cluster *cluster, struct member *target, Rumor__V1__Feed feed,
                       double urgency)
{
    bool begins = target->donor_count == 0 && !target->progress.blurred_epoch;
    keep_donors(cluster, target);
    if (feed != FEED(REMAINDER)) {
        find_donors(cluster, target);
    }
    Rumor__V1__Scope scope = scope_for(cluster, target);
    for (uint32_t i = 0; i < target->donor_count; i++) {
        Rumor__V1__Copy *copy =
            rumor_copies_add(cluster, target->donors[i], target->record.rank, scope);
        if (copy) {
            copy->feed = feed;
            copy->urgency = urgency;
        }
    }
    if (begins && target->donor_count > 0) {
        tell_of_start(cluster, target);
    }
}

void rumor_feeds_plan(rumor_cluster *cluster)
{
    double urgency = urgency_of(cluster);
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        struct member *member = cluster->members[rank];
        if (!is_present(member)) {
            continue;
        }
        const Rumor__V1__Seat *seat = seat_of(cluster, member);
        if (seat && seat->feed != FEED(NONE) && !seat->borrowing) {
            plan_feeds(cluster, member, seat->feed, urgency);
            continue;
        }
        if (seat && seat->mixes && member->donor_count > 0 && member->progress.blurred_epoch) {
            plan_feeds(cluster, member, FEED(REMAINDER), 0);
        }
        member->donor_count = 0;
    }
}

static bool has_all_pieces(const rumor_cluster *cluster, const struct member *member)
{
    const Rumor__V1__Seat *seat = seat_of(cluster, member);
    return seat && seat->feed == FEED(PIECES) &&
           member->standing.done_epoch == cluster->record.epoch;
}

void rumor_feeds_restore(rumor_cluster *cluster)
{
    const Rumor__V1__EpochRecord *record = cluster->epoch.record;
    for (size_t i = 0; i < record->n_copies; i++) {
        const Rumor__V1__Copy *copy = record->copies[i];
        struct member *target = cluster->members[copy->target];
        if ((copy->feed == FEED(PIECES) || copy->feed == FEED(CHANGES)) &&
            target->donor_count < MOST_DONORS && !has_all_pieces(cluster, target)) {
            add_donor(target, copy->source);
        }
    }
}

uint32_t rumor_feeds_donors(const rumor_cluster *cluster, const struct member *member,
                            uint32_t *donors)
{
    if (!is_present(member) || !is_seated(cluster, member)) {
        return 0;
    }
    memcpy(donors, member->donors, sizeof member->donors);
    if (member->donor_count > 0 || member->standing.copied_bytes == 0) {
        return member->donor_count;
    }
    donors[0] = member->standing.copy_donor;
    return 1;
}

double rumor_feeds_seconds_left(const Rumor__V1__Standing *standing)
{
    double done = (double)standing->copied_bytes;
    return done > 0
               ? standing->copy_seconds * RUMOR_MAX((double)standing->copy_bytes - done, 0) / done
               : -1;
}

void rumor_feeds_describe(const rumor_cluster *cluster, const struct member *member,
                          char text[REASON_BYTES])
{
    const Rumor__V1__Standing *standing = &member->standing;
    uint32_t ranks[MOST_DONORS];
    char donors[REASON_BYTES];
    list_donors(ranks, rumor_feeds_donors(cluster, member, ranks), donors);
    if (standing->copied_bytes == 0) {
        rumor_wording_format(text, "%s", donors);
        return;
    }
    rumor_wording_format(text, "%s: %.1f of %.1f MB, %.0f s left", donors,
                         (double)standing->copied_bytes / 1e6, (double)standing->copy_bytes / 1e6,
                         rumor_feeds_seconds_left(standing));
}

static uint64_t quarters_done(const Rumor__V1__Standing *standing)
{
    return standing->copy_bytes ? standing->copied_bytes / (standing->copy_bytes / QUARTERS + 1)
                                : 0;
}

void rumor_feeds_absorb(rumor_cluster *cluster, struct member *member,
                        const Rumor__V1__Standing *before, uint32_t blurred_epoch_before)
{
    const Rumor__V1__Standing *now = &member->standing;
    uint32_t rank = member->record.rank;
    uint32_t donors[MOST_DONORS];
    if (has_all_pieces(cluster, member)) {
        member->donor_count = 0;
    }
    if (!blurred_epoch_before && member->progress.blurred_epoch && member->record.epoch > 0) {
        rumor_journal_event(cluster, "healed", rank, NO_RANK, "rank %u holds the state of step %u",
                            rank, member->progress.step);
    } else if (quarters_done(now) > quarters_done(before) &&
               now->copy_seconds + rumor_feeds_seconds_left(now) > SLOW_SECONDS &&
               rumor_feeds_donors(cluster, member, donors) > 0) {
        char progress[REASON_BYTES];
        rumor_feeds_describe(cluster, member, progress);
        rumor_journal_event(cluster, "healing", rank, donors[0], "rank %u is healing %s", rank,
                            progress);
    }
}
