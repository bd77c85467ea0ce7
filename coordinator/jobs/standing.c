/* Taking in what a worker says about itself. */
#include "coordinator/jobs/syncing.h"

static void note_progress(rumor_cluster *cluster, const struct member *member)
{
    Rumor__V1__ClusterRecord *record = &cluster->record;
    const Rumor__V1__Standing *standing = &member->standing;
    if (!record->trained && standing->done_epoch > 0 &&
        (member->progress.step > 0 || !standing->holding)) {
        record->trained = true;
        cluster->journal.cluster = true;
    }
    if (standing->has_checkpoint_case &&
        (!record->has_checkpoint_case || standing->checkpoint_step > record->checkpoint_step)) {
        record->has_checkpoint_case = RUMOR__V1__CLUSTER_RECORD__HAS_CHECKPOINT_CHECKPOINT_STEP;
        record->checkpoint_step = standing->checkpoint_step;
        record->checkpoint_round = standing->checkpoint_round;
        record->checkpoint_epoch = standing->mixed_epoch;
        cluster->relapses = 0;
        rumor_journal_event(cluster, "checkpoint", member->record.rank, NO_RANK,
                            "rank %u has a complete checkpoint of step %u", member->record.rank,
                            standing->checkpoint_step);
        if (!epoch_is_open(cluster)) {
            rumor_review_soon(cluster, "a checkpoint was found");
        }
    }
}

static void note_warning(rumor_cluster *cluster, struct member *member, const char *warning)
{
    if (!warning[0] || rumor_table_hash(warning) == member->record.warning) {
        return;
    }
    member->record.warning = rumor_table_hash(warning);
    rumor_journal_save(cluster, member);
    rumor_journal_event(cluster, "warning", member->record.rank, NO_RANK, "rank %u: %s",
                        member->record.rank, warning);
}

/* A holder outlives a copy that is cut short, so state is only ever lost by turning non-finite or
 * running away. That may happen before the worker has said that it healed. */
static bool has_lost_state(const rumor_cluster *cluster, const struct member *member, bool held)
{
    return !member->standing.holding &&
           (held ||
            (is_seated(cluster, member) && member->standing.done_epoch == cluster->record.epoch));
}

static void follow_seat(rumor_cluster *cluster, struct member *member, const char *model)
{
    uint32_t rank = member->record.rank;
    if (rumor_loans_keep_seat(cluster, member)) {
        return;
    }
    if (seat_of(cluster, member)->borrowing) {
        rumor_epoch_close(cluster, "rank %u no longer wants that mean", rank);
        return;
    }
    if (is_stalled(cluster, member)) {
        const Rumor__V1__Seat *seat = cluster->epoch.record->seats[cluster->epoch.seat_of[rank]];
        /* A visitor that has healed holds nobody up. */
        if (seat->mixes || member->standing.done_epoch != cluster->record.epoch) {
            rumor_roster_drop(cluster, member, "lost",
                              "its training has been stuck for %g s (timeouts.stallSeconds)",
                              cluster->spec->timeouts->stall_seconds);
            return;
        }
    } else if (!is_available(cluster, member) && !rumor_lingering_is_allowed(cluster, member)) {
        rumor_epoch_close(cluster, "rank %u is %s", rank, rumor_wording_obstacle(cluster, member));
        return;
    }
    if (member->standing.done_epoch == cluster->record.epoch) {
        rumor_epoch_mark_done(cluster, member, model);
    }
}

static const char *change_in_words(const Rumor__V1__Standing *before,
                                   const Rumor__V1__Standing *now)
{
    if (now->activity == FINISHED) {
        return "finished";
    }
    if (now->activity == AWAY) {
        return "is away";
    }
    return before->activity == AWAY ? "came back" : "is ready";
}

void rumor_standing_absorb(rumor_cluster *cluster, struct member *member,
                           const Rumor__V1__Standing *standing)
{
    if (!standing || standing->sequence < member->standing.sequence ||
        rumor_cluster_has_ended(cluster)) {
        return;
    }
    Rumor__V1__Standing before = member->standing;
    uint32_t blurred_epoch_before = member->progress.blurred_epoch;
    bool was_stalled = is_stalled(cluster, member);
    Rumor__V1__Figures figures_before = member->figures;
    bool needed_lock_step = member->needs_lock_step[0] != '\0';
    rumor_roster_set_standing(member, standing);
    cluster->traffic_pulse += standing->copied_bytes != before.copied_bytes ||
                              standing->traffic_pulse != before.traffic_pulse;
    note_progress(cluster, member);
    note_warning(cluster, member, standing->warning);
    rumor_noting_absorb(cluster, member, standing);
    rumor_feeds_absorb(cluster, member, &before, blurred_epoch_before);

    bool changed = before.activity != standing->activity || before.holding != standing->holding ||
                   before.warming_up != standing->warming_up ||
                   before.current_epoch != standing->current_epoch ||
                   before.borrowing != standing->borrowing ||
                   blurred_epoch_before < member->progress.blurred_epoch ||
                   was_stalled != is_stalled(cluster, member);
    if (changed || before.done_epoch != standing->done_epoch ||
        before.mixed_epoch != standing->mixed_epoch || before.up_epoch != standing->up_epoch) {
        rumor_journal_save(cluster, member);
    }
    /* A worker that comes back with state is not being healed just now. */
    bool is_new_state = member->record.epoch > 0 || standing->done_epoch == 0;
    if (!before.holding && standing->holding && is_new_state) {
        member->record.healed_epoch = standing->up_epoch;
    }
    if (standing->seen_epoch > before.seen_epoch) {
        rumor_faults_answer_roll(cluster, member);
    }
    if (has_lost_state(cluster, member, before.holding)) {
        rumor_faults_non_finite(cluster, member);
    }
    if (is_seated(cluster, member)) {
        follow_seat(cluster, member, standing->result ? standing->result->model : "");
    }
    if (standing->failure && is_present(member)) {
        rumor_faults_link_failed(cluster, member, standing->failure);
    }
    if (changed || (!is_seated(cluster, member) && before.done_epoch != standing->done_epoch)) {
        rumor_review_soon(cluster, "rank %u %s", member->record.rank,
                          change_in_words(&before, standing));
    } else if (before.batches_hash != standing->batches_hash ||
               before.gradients_hash != standing->gradients_hash ||
               before.rested != standing->rested) {
        rumor_review_soon(cluster, "%s", "");
    }
    if (needed_lock_step != (member->needs_lock_step[0] != '\0')) {
        rumor_journal_save(cluster, member);
        cluster->steering.knowledge = UNPROBED;
        rumor_review_soon(cluster, "%s", "");
    }
    rumor_steering_absorb(cluster, member, &figures_before);
    rumor_turns_absorb(cluster, member, &before, standing);
}

rumor_status rumor_cluster_report(rumor_cluster *cluster, const Rumor__V1__Identity *identity,
                                  const Rumor__V1__Standing *standing, const char *fatal,
                                  int64_t now_ms, uint32_t *rank, rumor_error *err)
{
    struct member *member;
    rumor_status status =
        rumor_roster_hear(cluster, identity ? identity->worker_id : "", now_ms, &member, err);
    /* A call that fails makes its worker leave, and only then can the program judge the fault. */
    if (member && fatal && fatal[0]) {
        rumor_phase_set(cluster, FAILED, "rank %u on %s: %s", member->record.rank, member->host,
                        fatal);
    }
    if (!member || status != RUMOR_OK) {
        return status;
    }
    *rank = member->record.rank;
    rumor_standing_absorb(cluster, member, standing);
    return RUMOR_OK;
}
