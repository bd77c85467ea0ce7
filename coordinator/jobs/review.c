/* Deciding, from the members as they stand, whether the job goes on and in what epoch. */
#include <string.h>

#include "coordinator/jobs/review.h"

#include "coordinator/jobs/cuts.h"
#include "coordinator/jobs/holders.h"
#include "coordinator/jobs/syncing.h"

enum { MOST_RELAPSES = 3 };

void rumor_review_soon(rumor_cluster *cluster, const char *format, ...)
{
    if (!cluster->cause[0]) {
        FORMAT_ARGUMENTS(cluster->cause);
    }
    rumor_deadlines_gather(cluster->deadlines, cluster->now_ms);
}

static void survey_rank(const rumor_cluster *cluster, const struct member *member,
                        struct node *node)
{
    if (!is_present(member)) {
        node->complete = node->on_hand = node->finished = false;
        return;
    }
    const Rumor__V1__Standing *standing = &member->standing;
    struct holding holding = rumor_holding_of(member);
    bool available = is_available(cluster, member);
    node->complete &= available;
    node->on_hand &= available || (standing->activity == AWAY && !member->record.leaving);
    node->veteran |= standing->mixed_epoch > 0;
    node->finished &= standing->activity == FINISHED && holding.exists &&
                      standing->mixed_epoch >= cluster->record.train_epoch &&
                      standing->mixed_epoch >= RUMOR_MAX(cluster->record.sync_epoch, 1);
    node->trains |= standing->activity == TRAINING && holding.exists;
    node->warming_up |= standing->warming_up && standing->mixed_epoch == 0;
}

static void survey(struct review *review)
{
    const rumor_cluster *cluster = review->cluster;
    for (uint32_t i = 0; i < review->node_count; i++) {
        review->nodes[i] = (struct node){.complete = true, .on_hand = true, .finished = true};
    }
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        survey_rank(cluster, cluster->members[rank], node_of(review, rank));
    }
}

/* A worker that is away still counts, so that its evaluation pauses nobody. */
static bool has_quorum(const struct review *review)
{
    uint32_t ranks = 0;
    for (uint32_t i = 0; i < review->node_count; i++) {
        ranks += review->nodes[i].on_hand ? review->node_ranks : 0;
    }
    return ranks > 0 && ranks >= review->cluster->spec->min_workers;
}

static void hold(rumor_cluster *cluster, Rumor__V1__JobPhase phase, const char *reason)
{
    rumor_epoch_close(cluster, "%s", reason);
    rumor_faults_call_roll(cluster);
    if (phase == PAUSED && rumor_deadlines_patience_is_over(cluster->deadlines, cluster->now_ms)) {
        rumor_phase_set(cluster, FAILED, "paused for %g s (timeouts.joinSeconds): %s",
                        cluster->spec->timeouts->join_seconds, reason);
    } else {
        rumor_phase_set(cluster, phase, "%s", reason);
    }
}

static void pause_for_workers(const struct review *review)
{
    rumor_cluster *cluster = review->cluster;
    char absentees[REASON_BYTES];
    char reason[REASON_BYTES];
    rumor_wording_absentees(cluster, absentees);
    if (cluster->spec->min_workers > review->node_ranks || review->node_ranks == 1) {
        rumor_wording_format(reason, "fewer than minWorkers (%u) can train: %s",
                             cluster->spec->min_workers, absentees);
    } else {
        rumor_wording_format(reason, "no node has all of its %u ranks: %s", review->node_ranks,
                             absentees);
    }
    rumor_deadlines_end_grace(cluster->deadlines);
    hold(cluster, PAUSED, reason);
}

/* The first epoch waits for everyone, until joinSeconds. */
static bool may_start(const struct review *review)
{
    rumor_cluster *cluster = review->cluster;
    uint32_t ready = 0;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        ready += is_available(cluster, cluster->members[rank]);
    }
    bool out_of_time = rumor_deadlines_patience_is_over(cluster->deadlines, cluster->now_ms);
    if (out_of_time && !cluster->overdue && cluster->present >= cluster->spec->min_workers &&
        rumor_join_settle_all(cluster)) {
        /* They have only now learnt their ranks, and need time to load. */
        cluster->overdue = true;
        rumor_deadlines_set_patience(cluster->deadlines, cluster->now_ms + cluster->join_ms);
        out_of_time = false;
    }
    bool all_ready = ready == (cluster->overdue ? cluster->present : cluster->spec->workers);
    if ((all_ready || out_of_time) && has_quorum(review)) {
        return true;
    }
    char absentees[REASON_BYTES];
    rumor_wording_absentees(cluster, absentees);
    if (out_of_time) {
        rumor_phase_set(cluster, FAILED,
                        "too few workers were ready after %g s (timeouts.joinSeconds): %s",
                        cluster->spec->timeouts->join_seconds, absentees);
    } else {
        rumor_phase_set(cluster, PENDING, "waiting for workers: %s", absentees);
    }
    return false;
}

static bool has_mean(const rumor_cluster *cluster, const struct member *member)
{
    return is_available(cluster, member) && member->standing.holding &&
           member->standing.done_epoch >= cluster->record.mean_epoch;
}

static bool try_publish(struct review *review)
{
    rumor_cluster *cluster = review->cluster;
    for (uint32_t replica = 0; replica < cluster->replica_count; replica++) {
        bool whole = true;
        for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
            whole &= has_mean(cluster, member_at(cluster, replica, shard));
        }
        if (!whole) {
            continue;
        }
        for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
            review->roles[rumor_rank_at(cluster->spec->grid, replica, shard)] = MIXES;
        }
        rumor_detours_seat_relays(review, has_mean);
        if (!rumor_detours_cut_off(review)) {
            rumor_epoch_open(cluster, PUBLISH, review->roles, false);
        }
        return true;
    }
    return false;
}

/* Newcomers that have never mixed do not keep a finished job waiting. */
static bool all_have_finished(const struct review *review)
{
    bool any = false;
    for (uint32_t i = 0; i < review->node_count; i++) {
        const struct node *node = &review->nodes[i];
        if (node->on_hand && node->veteran && !(node->complete && node->finished)) {
            return false;
        }
        any |= node->complete && node->finished;
    }
    return any;
}

static bool shard_has_incumbent(const rumor_cluster *cluster, uint32_t shard)
{
    for (uint32_t replica = 0; replica < cluster->replica_count; replica++) {
        const struct member *member = member_at(cluster, replica, shard);
        if (rumor_holding_of(member).exists && member->record.epoch > 0) {
            return true;
        }
    }
    return false;
}

static bool may_gain_holders(const rumor_cluster *cluster)
{
    bool bereft = false;
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        bereft |= !shard_has_incumbent(cluster, shard);
    }
    bool vacancy = false;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        const struct member *member = cluster->members[rank];
        vacancy |= member && !(rumor_holding_of(member).exists && member->record.declared);
    }
    return cluster->record.holder_lost && bereft && vacancy;
}

/* After an outage in front of the coordinator workers trickle back. Going on with the first, or
 * with a checkpoint, would throw away what the others still hold. */
static bool waits_for_holders(rumor_cluster *cluster)
{
    if (!may_gain_holders(cluster)) {
        return false;
    }
    bool all_or_nothing =
        !cluster->record.has_checkpoint_case && rumor_holders_missing_shard(cluster) != NO_RANK;
    if (!rumor_deadlines_grant_grace(cluster->deadlines, cluster->now_ms,
                                     (all_or_nothing ? 2 : 1) * cluster->lease_ms)) {
        return false;
    }
    hold(cluster, PAUSED, "waiting for dropped workers to come back with their state");
    return true;
}

/* False, with the job failed or about to, when neither a worker nor a checkpoint can supply the
 * state. */
static bool state_survives(rumor_cluster *cluster)
{
    const Rumor__V1__ClusterRecord *record = &cluster->record;
    uint32_t shard = rumor_holders_missing_shard(cluster);
    if (shard == NO_RANK || !record->trained) {
        return true;
    }
    char hindrance[REASON_BYTES];
    if (!record->has_checkpoint_case) {
        rumor_wording_format(
            hindrance,
            "there is no checkpoint; set `output` and `checkpoint.every` to survive this");
    } else if (cluster->relapses >= MOST_RELAPSES) {
        rumor_wording_format(hindrance,
                             "%d restarts from step %u ended the same way; lower the learning rate",
                             MOST_RELAPSES, record->checkpoint_step);
    } else if (!rumor_holders_can_rewind(cluster)) {
        /* They may have left unheard, and then have their lease no longer than this. */
        if (rumor_deadlines_grant_grace(cluster->deadlines, cluster->now_ms, cluster->lease_ms)) {
            hold(cluster, PAUSED,
                 "a part of the model is lost, and finished workers cannot go back");
            return false;
        }
        rumor_wording_format(
            hindrance, "finished workers cannot go back; run the job again to resume from step %u",
            record->checkpoint_step);
    } else {
        return true;
    }
    char what[REASON_BYTES] = "the model";
    if (cluster->shard_count > 1) {
        rumor_wording_format(what, "rank %u's part of the model",
                             rumor_rank_at(cluster->spec->grid, 0, shard));
    }
    rumor_phase_set(cluster, FAILED, "no worker holds %s any more%s, and %s", what,
                    cluster->went_non_finite ? " (it turned non-finite or ran away)" : "",
                    hindrance);
    return false;
}

static bool others_train(const struct review *review)
{
    uint32_t ranks = 0;
    bool trains = false;
    for (uint32_t i = 0; i < review->node_count; i++) {
        const struct node *node = &review->nodes[i];
        if (node->on_hand && !node->warming_up && !node->lags) {
            ranks += review->node_ranks;
            trains |= node->complete && node->trains;
        }
    }
    return trains && ranks >= review->cluster->spec->min_workers;
}

static bool seat_nodes(const struct review *review, bool allows_visitors)
{
    const rumor_cluster *cluster = review->cluster;
    bool any = false;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        const struct node *node = node_of(review, rank);
        /* A pipeline's first step needs its transport, so it cannot warm up on the side. */
        bool warms_up = node->warming_up && cluster->shard_count == 1;
        if (node->complete && !(allows_visitors && (warms_up || node->lags))) {
            review->roles[rank] = MIXES;
            any = true;
        } else if (node->complete && !node->lags && !cluster->members[rank]->standing.holding) {
            review->roles[rank] = VISITS;
        }
    }
    if (allows_visitors) {
        rumor_admission_seat(review);
    }
    return any;
}

/* When no mixing rank has the shard's state, its holder visits. Returns a holder that cannot. */
static const struct member *seat_donor(const struct review *review, uint32_t shard)
{
    const rumor_cluster *cluster = review->cluster;
    const struct member *best = rumor_holders_best(cluster, shard);
    const struct member *donor = NULL;
    for (uint32_t replica = 0; best && replica < cluster->replica_count; replica++) {
        const struct member *member = member_at(cluster, replica, shard);
        struct holding holding = rumor_holding_of(member);
        if (!is_available(cluster, member) ||
            !rumor_holding_is_fit(cluster, holding, rumor_holding_of(best))) {
            continue;
        }
        if (review->roles[member->record.rank] == MIXES) {
            return NULL;
        }
        donor = rumor_holding_is_ahead(holding, rumor_holding_of(donor)) ? member : donor;
    }
    if (!donor) {
        return best;
    }
    review->roles[donor->record.rank] = VISITS;
    return NULL;
}

static bool epoch_still_serves(const struct review *review)
{
    const rumor_cluster *cluster = review->cluster;
    const struct epoch *epoch = &cluster->epoch;
    if (!epoch_is_open(cluster) || cluster->record.spec_changed ||
        cluster->cuts.retried_epoch == cluster->record.epoch) {
        return false;
    }
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        uint32_t seat = epoch->seat_of[rank];
        enum role has = seat == NO_RANK ? SITS_OUT : rumor_role_of(epoch->record->seats[seat]);
        enum role needs = review->roles[rank];
        /* One that has got what it came for, or that takes its first step, may stay. */
        const struct member *member = cluster->members[rank];
        bool is_spent =
            has == VISITS || (has == GETS_PIECES && !member->donor_count) ||
            (has == GETS_CHANGES && member->standing.holding && member->standing.warming_up) ||
            (has == BORROWS && rumor_loans_are_settled(cluster, member));
        bool serves = needs == RELAYS ? has == VISITS
                                      : needs != VISITS && needs == (is_spent ? SITS_OUT : has);
        if (!serves) {
            return false;
        }
    }
    return true;
}

static bool seat_borrowers(const struct review *review)
{
    bool any = false;
    for (uint32_t rank = 0; rank < review->cluster->spec->workers; rank++) {
        if (rumor_loans_are_wanted(review->cluster->members[rank])) {
            review->roles[rank] = BORROWS;
            any = true;
        }
    }
    return any;
}

/* While nobody can train. False if nobody wants the mean either. */
static bool lend_among_borrowers(struct review *review)
{
    rumor_cluster *cluster = review->cluster;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        review->roles[rank] = SITS_OUT;
    }
    if (!seat_borrowers(review)) {
        return false;
    }
    if (!rumor_detours_cut_off(review) && !epoch_still_serves(review)) {
        rumor_epoch_open(cluster, BORROW, review->roles, false);
    }
    return true;
}

static bool seat_donors(struct review *review)
{
    rumor_cluster *cluster = review->cluster;
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        const struct member *awaited = seat_donor(review, shard);
        if (awaited) {
            char reason[REASON_BYTES];
            rumor_wording_format(reason, "waiting for rank %u, which has the state but is %s",
                                 awaited->record.rank, rumor_wording_obstacle(cluster, awaited));
            if (!lend_among_borrowers(review)) {
                hold(cluster, awaited->standing.activity == AWAY ? RUNNING : PAUSED, reason);
            }
            return false;
        }
    }
    return true;
}

/* A visitor that holds a state is given none, so its seat costs the others nothing. */
static bool may_relay(const rumor_cluster *cluster, const struct member *member)
{
    return is_available(cluster, member) && member->standing.holding &&
           !member->standing.warming_up;
}

static bool connect_seats(struct review *review)
{
    rumor_detours_seat_relays(review, may_relay);
    return !rumor_detours_cut_off(review);
}

static void go_on_training(struct review *review)
{
    rumor_cluster *cluster = review->cluster;
    bool from_checkpoint = rumor_holders_need_checkpoint(cluster);
    rumor_admission_survey(review);
    bool allows_visitors = !from_checkpoint && others_train(review);
    seat_borrowers(review);
    if (!seat_nodes(review, allows_visitors)) {
        char absentees[REASON_BYTES];
        rumor_wording_absentees(cluster, absentees);
        if (!lend_among_borrowers(review)) {
            hold(cluster, RUNNING, absentees);
        }
    } else if ((from_checkpoint || seat_donors(review)) && connect_seats(review) &&
               !epoch_still_serves(review)) {
        review->awaits_rest = !rumor_rest_is_taken(cluster);
        if (!review->awaits_rest) {
            rumor_epoch_open(cluster, TRAIN, review->roles, from_checkpoint);
        }
        if (!review->awaits_rest && epoch_is_open(cluster)) {
            cluster->epoch.record->allows_feeds = allows_visitors;
        }
    }
}

static void decide(struct review *review)
{
    rumor_cluster *cluster = review->cluster;
    survey(review);
    if (cluster->record.phase == PENDING && !may_start(review)) {
        return;
    }
    if (!rumor_batches_differ(cluster)) {
        return;
    }
    if (cluster->record.mean_epoch && try_publish(review)) {
        return;
    }
    bool finished = all_have_finished(review);
    if (!finished && !has_quorum(review)) {
        pause_for_workers(review);
        return;
    }
    if (waits_for_holders(cluster) || !state_survives(cluster)) {
        return;
    }
    if (!finished) {
        go_on_training(review);
        return;
    }
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        const struct node *node = node_of(review, rank);
        review->roles[rank] = node->complete && node->finished ? MIXES : SITS_OUT;
    }
    if (!rumor_detours_cut_off(review)) {
        rumor_wording_format(cluster->cause, "all have finished");
        rumor_epoch_open(cluster, MEAN, review->roles, false);
    }
}

/* Whether there is a way between two workers depends on who else gets a seat. */
static void decide_for_those_connected(struct review *review)
{
    rumor_cluster *cluster = review->cluster;
    rumor_detours_readmit(cluster);
    do {
        review->begins_again = false;
        memset(review->roles, 0, cluster->spec->workers * sizeof *review->roles);
        decide(review);
    } while (review->begins_again && !cluster->out_of_memory);
    rumor_detours_announce_cut_off(cluster);
}

void rumor_review(rumor_cluster *cluster)
{
    /* Arrivals wait until the epoch has done its copies, or a stream of them would heal nobody.
     * Its last report brings the next review. */
    const struct epoch *epoch = &cluster->epoch;
    bool is_kept = rumor_lingering_review(cluster);
    if (is_kept) {
        rumor_rest_call_off(cluster);
        cluster->cause[0] = '\0';
    } else if (!epoch_is_open(cluster) || epoch->done == epoch->record->n_seats) {
        rumor_arena scratch = {0};
        bool awaits_rest = !rumor_steering_review(cluster);
        uint32_t group_size = cluster->spec->sync->group->size;
        struct review review = {.cluster = cluster,
                                .scratch = &scratch,
                                .awaits_rest = awaits_rest,
                                .node_count = cluster->replica_count / group_size,
                                .node_ranks = group_size * cluster->shard_count};
        review.nodes = JOBS_NEW(cluster, &scratch, struct node, review.node_count);
        review.roles = JOBS_NEW(cluster, &scratch, enum role, cluster->spec->workers);
        if (review.nodes && review.roles && !awaits_rest) {
            decide_for_those_connected(&review);
        }
        rumor_arena_free(&scratch);
        if (!review.awaits_rest) {
            rumor_rest_call_off(cluster);
            cluster->cause[0] = '\0';
        }
    }
    rumor_deadlines_end_review(cluster->deadlines);
    if (is_kept && epoch->linger_until_ms) {
        rumor_deadlines_review_by(cluster->deadlines, epoch->linger_until_ms);
    } else if (!is_kept && epoch_is_open(cluster) && epoch->rest) {
        rumor_deadlines_review_by(cluster->deadlines, epoch->rest_until_ms);
    } else if (cluster->cuts.retry_ms > cluster->now_ms) {
        rumor_deadlines_review_by(cluster->deadlines, cluster->cuts.retry_ms);
    }
}
