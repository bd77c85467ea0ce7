/* The way of a node that lags into a job that trains on. It mixes once it has been through these:
 *
 * 1. For each shard one rank, the *head*, is fed a blurred state. In lock step every rank is one.
 * 2. The head copies it to its group, over the group's own fast links.
 * 3. Those whose first step is slow take it.
 * 4. If part of the state must be identical everywhere, the heads are fed that part and its changes
 *    until it is current. With nothing to do in 2, this is the feed of 1, and goes on through 3. */
#include <stdlib.h>

#include "coordinator/jobs/holders.h"
#include "coordinator/jobs/review.h"

static bool has_shared_state(const rumor_cluster *cluster)
{
    return cluster->lock_step || rumor_sync_shares_anchor(cluster->spec->sync);
}

static bool is_fed(const rumor_cluster *cluster, const struct member *member)
{
    return rumor_holding_is_fed(cluster, rumor_holding_of(member));
}

static bool lags(const rumor_cluster *cluster, const struct member *member, struct holding best)
{
    if (!is_present(member) || !member->standing.has_large_state || !best.exists) {
        return false;
    }
    struct holding own = rumor_holding_of(member);
    bool missed_change = cluster->lock_step
                             ? own.step != best.step
                             : has_shared_state(cluster) && own.outer_steps != best.outer_steps;
    return !rumor_holding_is_fit(cluster, own, best) || (own.epoch < best.epoch && missed_change);
}

static bool has_donor(const struct review *review, uint32_t rank)
{
    const rumor_cluster *cluster = review->cluster;
    for (uint32_t replica = 0; replica < cluster->replica_count; replica++) {
        const struct node *node =
            &review->nodes[rumor_group_of(cluster->spec->sync->group, replica)];
        if (node->complete && !node->lags && !node->warming_up &&
            rumor_feeds_may_pair(cluster, rank, replica)) {
            return true;
        }
    }
    return false;
}

/* Tensors with a replica group of their own come from that group. A node with a rank that nobody
 * could feed is copied to as it enters. */
static void exempt_lone_nodes(const struct review *review)
{
    rumor_cluster *cluster = review->cluster;
    bool *is_lone = JOBS_NEW(cluster, review->scratch, bool, review->node_count);
    for (uint32_t rank = 0; is_lone && rank < cluster->spec->workers; rank++) {
        is_lone[node_of_rank(cluster, rank)] |=
            node_of(review, rank)->lags && !has_donor(review, rank);
    }
    for (uint32_t i = 0; is_lone && i < review->node_count; i++) {
        review->nodes[i].lags &= !is_lone[i];
    }
}

void rumor_admission_survey(const struct review *review)
{
    const rumor_cluster *cluster = review->cluster;
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        struct holding best = rumor_holding_of(rumor_holders_best(cluster, shard));
        for (uint32_t replica = 0; replica < cluster->replica_count; replica++) {
            uint32_t rank = rumor_rank_at(cluster->spec->grid, replica, shard);
            node_of(review, rank)->lags |= lags(cluster, cluster->members[rank], best);
        }
    }
    if (rumor_layouts_own_groups(cluster, 0) > 0) {
        exempt_lone_nodes(review);
    }
}

bool rumor_admission_was_hasty(rumor_cluster *cluster)
{
    const struct epoch *epoch = &cluster->epoch;
    bool could_be_fed = epoch->record->allows_feeds && rumor_layouts_own_groups(cluster, 0) == 0;
    for (uint32_t shard = 0; could_be_fed && shard < cluster->shard_count; shard++) {
        struct holding best = rumor_holding_of(rumor_holders_best(cluster, shard));
        for (uint32_t i = 0; i < epoch->replica_count; i++) {
            const struct member *member = member_at(cluster, epoch->replicas[i], shard);
            if (lags(cluster, member, best) && !is_fed(cluster, member)) {
                return true;
            }
        }
    }
    return false;
}

/* The ranks of one node and shard. */
struct column {
    const struct review *review;
    uint32_t node;
    uint32_t shard;
};

static const struct member *member_in(struct column column, uint32_t place)
{
    const rumor_cluster *cluster = column.review->cluster;
    return member_at(cluster, rumor_group_replica(cluster->spec->sync->group, column.node, place),
                     column.shard);
}

/* Its step would keep whoever copies to or from it waiting. */
static bool is_in_first_step(const struct member *member)
{
    return member->standing.holding && member->standing.warming_up;
}

static bool is_current(const rumor_cluster *cluster, const struct member *member)
{
    return is_seated(cluster, member) && member->standing.current_epoch == cluster->record.epoch;
}

/* Returns whether it could mix. */
static bool seat_head(const struct review *review, const struct member *head, bool has_work_left)
{
    const rumor_cluster *cluster = review->cluster;
    enum role *role = &review->roles[head->record.rank];
    bool follows = has_shared_state(cluster) && !has_work_left;
    if (!is_in_first_step(head) && (follows || !is_fed(cluster, head))) {
        *role = follows ? GETS_CHANGES : GETS_PIECES;
    }
    return is_fed(cluster, head) && !has_work_left && (!follows || is_current(cluster, head));
}

static const struct member *head_of(struct column column)
{
    const rumor_cluster *cluster = column.review->cluster;
    const struct member *head = member_in(column, 0);
    for (uint32_t place = 1; !is_fed(cluster, head) && place < cluster->spec->sync->group->size;
         place++) {
        const struct member *member = member_in(column, place);
        bool is_better = is_fed(cluster, member) ||
                         rumor_holding_is_ahead(rumor_holding_of(member), rumor_holding_of(head));
        head = is_better ? member : head;
    }
    return head;
}

static bool seat_column(struct column column)
{
    const struct review *review = column.review;
    const rumor_cluster *cluster = review->cluster;
    uint32_t places = cluster->spec->sync->group->size;
    if (cluster->lock_step) {
        bool is_ready = true;
        for (uint32_t place = 0; place < places; place++) {
            is_ready &= seat_head(review, member_in(column, place), false);
        }
        return is_ready;
    }
    const struct member *head = head_of(column);
    bool has_work_left = false;
    for (uint32_t place = 0; place < places; place++) {
        const struct member *mate = member_in(column, place);
        if (mate == head || is_fed(cluster, mate)) {
            continue;
        }
        has_work_left = true;
        if (is_fed(cluster, head) && !is_in_first_step(head) && !is_in_first_step(mate)) {
            review->roles[head->record.rank] = review->roles[mate->record.rank] = VISITS;
        }
    }
    return seat_head(review, head, has_work_left);
}

struct claim {
    uint32_t node;
    double done_share; /* of its heal; below 0 if that has not begun */
};

/* Gives each rank of a node the role that `change` makes of its present one. */
static void recast(const struct review *review, uint32_t node, enum role (*change)(enum role))
{
    const rumor_cluster *cluster = review->cluster;
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        for (uint32_t place = 0; place < cluster->spec->sync->group->size; place++) {
            uint32_t rank = member_in((struct column){review, node, shard}, place)->record.rank;
            review->roles[rank] = change(review->roles[rank]);
        }
    }
}

static enum role to_mixing(enum role role)
{
    (void)role;
    return MIXES;
}

static enum role to_unfed(enum role role)
{
    return role == VISITS ? VISITS : SITS_OUT;
}

/* False unless one of the node's ranks is to be fed. */
static bool stake_claim(const struct review *review, uint32_t node, struct claim *claim)
{
    const rumor_cluster *cluster = review->cluster;
    bool is_made = false;
    *claim = (struct claim){node, -1};
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        for (uint32_t place = 0; place < cluster->spec->sync->group->size; place++) {
            const struct member *member = member_in((struct column){review, node, shard}, place);
            const Rumor__V1__Standing *standing = &member->standing;
            enum role role = review->roles[member->record.rank];
            is_made |= role == GETS_PIECES || role == GETS_CHANGES;
            /* One that has begun goes on, or two would take turns at every review. */
            double done_share = member->donor_count > 0
                                    ? 1 + (double)standing->copied_bytes /
                                              (double)RUMOR_MAX(standing->copy_bytes, 1)
                                    : is_fed(cluster, member) - 1.0;
            claim->done_share = RUMOR_MAX(claim->done_share, done_share);
        }
    }
    return is_made;
}

static int furthest_first(const void *left, const void *right)
{
    const struct claim *first = left;
    const struct claim *second = right;
    if (first->done_share != second->done_share) {
        return first->done_share > second->done_share ? -1 : 1;
    }
    return first->node < second->node ? -1 : 1;
}

void rumor_admission_seat(const struct review *review)
{
    rumor_cluster *cluster = review->cluster;
    struct claim *claims = JOBS_NEW(cluster, review->scratch, struct claim, review->node_count);
    uint32_t claim_count = 0;
    uint32_t training_nodes = 0;
    for (uint32_t node = 0; claims && node < review->node_count; node++) {
        const struct node *facts = &review->nodes[node];
        training_nodes += facts->complete && !facts->lags && !facts->warming_up;
        if (!facts->complete || !facts->lags) {
            continue;
        }
        bool is_ready = true;
        for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
            is_ready &= seat_column((struct column){review, node, shard});
        }
        if (is_ready && !facts->warming_up) {
            recast(review, node, to_mixing);
        } else {
            claim_count += stake_claim(review, node, &claims[claim_count]);
        }
    }
    /* Few donors that served everyone at once could all be gone before any copy is whole. */
    if (claim_count > 1) {
        qsort(claims, claim_count, sizeof *claims, furthest_first);
    }
    for (uint32_t i = RUMOR_MAX(training_nodes, 2) - 1; i < claim_count; i++) {
        recast(review, claims[i].node, to_unfed);
    }
}
