/* The life of one epoch: opened, entered by all, assigned, done, closed. */
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/jobs/cuts.h"
#include "coordinator/jobs/holders.h"
#include "coordinator/jobs/syncing.h"
#include "coordinator/plan/spec.h"

enum {
    MOST_ADDRESS_BYTES = 1024,
    /* A burst of losses in a large job makes a few epochs, not one for each. */
    SEATS_PER_MS = 50,
    /* Aborting the old transport can take seconds, however short the job's own timeouts are. */
    SHORTEST_ENTRY_MS = 30000,
};

static bool index_seats(rumor_cluster *cluster, struct epoch *epoch)
{
    const Rumor__V1__EpochRecord *record = epoch->record;
    const Rumor__V1__SyncSpec *sync = record->sync ? record->sync : cluster->spec->sync;
    const Rumor__V1__GroupSpec *group = sync->group;
    uint32_t replicas = rumor_axis_size(record->grid, "data");
    epoch->rank_count = replicas * cluster->shard_count;
    epoch->seat_of = RUMOR_NEW(&epoch->arena, uint32_t, epoch->rank_count);
    epoch->attendance = RUMOR_NEW(&epoch->arena, struct attendance, record->n_seats);
    epoch->replicas = RUMOR_NEW(&epoch->arena, uint32_t, replicas);
    epoch->nodes = RUMOR_NEW(&epoch->arena, uint32_t, replicas);
    if (!epoch->seat_of || !epoch->attendance || !epoch->replicas || !epoch->nodes) {
        return false;
    }
    memset(epoch->seat_of, 0xFF, epoch->rank_count * sizeof *epoch->seat_of);
    for (uint32_t i = 0; i < record->n_seats; i++) {
        uint32_t rank = record->seats[i]->rank;
        epoch->seat_of[rank] = i;
        if (!record->seats[i]->mixes || rumor_shard_of(record->grid, rank) != 0) {
            continue;
        }
        uint32_t replica = rumor_axis_index(record->grid, "data", rank);
        if (rumor_group_place(group, replica) == 0) {
            epoch->nodes[epoch->node_count++] = rumor_group_of(group, replica);
        }
        epoch->replicas[epoch->replica_count++] = replica;
    }
    epoch->leader = rumor_rank_at(record->grid, epoch->replicas[0], 0);
    epoch->opened_ms = cluster->now_ms;
    return record->purpose != TRAIN || !rumor_traits_of(sync->algorithm)->uses_graph ||
           rumor_schedule_create(&epoch->arena, record->topology, epoch->nodes, epoch->node_count,
                                 &epoch->schedule, NULL) == RUMOR_OK;
}

static bool index_copies(struct epoch *epoch)
{
    const Rumor__V1__EpochRecord *record = epoch->record;
    uint32_t *room = RUMOR_NEW(&epoch->arena, uint32_t, 2 * record->n_copies);
    if (!room) {
        return false;
    }
    for (size_t i = 0; i < record->n_copies; i++) {
        epoch->attendance[epoch->seat_of[record->copies[i]->source]].copy_count++;
        epoch->attendance[epoch->seat_of[record->copies[i]->target]].copy_count++;
    }
    for (size_t i = 0; i < record->n_seats; i++) {
        struct attendance *attendance = &epoch->attendance[i];
        attendance->copies = room;
        room += attendance->copy_count;
        attendance->copy_count = 0;
    }
    for (uint32_t i = 0; i < record->n_copies; i++) {
        struct attendance *source = &epoch->attendance[epoch->seat_of[record->copies[i]->source]];
        struct attendance *target = &epoch->attendance[epoch->seat_of[record->copies[i]->target]];
        source->copies[source->copy_count++] = i;
        target->copies[target->copy_count++] = i;
    }
    return true;
}

static struct member *member_of(const rumor_cluster *cluster, size_t seat)
{
    return cluster->members[cluster->epoch.record->seats[seat]->rank];
}

/* Nobody waits for a seat that is fed. */
static void count_done(rumor_cluster *cluster)
{
    struct epoch *epoch = &cluster->epoch;
    for (size_t i = 0; i < epoch->record->n_seats; i++) {
        epoch->attendance[i].done =
            member_of(cluster, i)->standing.done_epoch == epoch->record->number ||
            epoch->record->seats[i]->feed != FEED(NONE);
        epoch->done += epoch->attendance[i].done;
    }
}

void rumor_epoch_restore(rumor_cluster *cluster, const Rumor__V1__EpochRecord *stored)
{
    struct epoch *epoch = &cluster->epoch;
    epoch->record = rumor_message_copy(&epoch->arena, stored);
    if (!epoch->record || !index_seats(cluster, epoch) || !index_copies(epoch)) {
        cluster->out_of_memory = true;
        return;
    }
    if (!stored->closed && stored->assigned) {
        count_done(cluster);
        rumor_feeds_restore(cluster);
    }
}

enum role rumor_role_of(const Rumor__V1__Seat *seat)
{
    if (seat->borrowing) {
        return BORROWS;
    }
    if (seat->feed != FEED(NONE)) {
        return seat->feed == FEED(PIECES) ? GETS_PIECES : GETS_CHANGES;
    }
    return seat->mixes ? MIXES : VISITS;
}

static bool list_seats(const rumor_cluster *cluster, const enum role *roles, struct epoch *epoch)
{
    Rumor__V1__EpochRecord *record = epoch->record;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        record->n_seats += roles[rank] != SITS_OUT;
    }
    record->seats =
        rumor_message_array(&epoch->arena, &rumor__v1__seat__descriptor, record->n_seats);
    for (uint32_t rank = 0, seat = 0; record->seats && rank < cluster->spec->workers; rank++) {
        if (roles[rank] != SITS_OUT) {
            record->seats[seat]->rank = rank;
            if (roles[rank] == GETS_PIECES || roles[rank] == GETS_CHANGES) {
                record->seats[seat]->feed =
                    roles[rank] == GETS_PIECES ? FEED(PIECES) : FEED(CHANGES);
            }
            if (roles[rank] == BORROWS) {
                record->seats[seat]->feed = FEED(LOANS);
                record->seats[seat]->borrowing = cluster->members[rank]->standing.borrowing;
            }
            record->seats[seat++]->mixes = roles[rank] == MIXES;
        }
    }
    return record->seats != NULL;
}

static bool build(rumor_cluster *cluster, Rumor__V1__Purpose purpose, const enum role *roles,
                  struct epoch *epoch)
{
    Rumor__V1__EpochRecord *record = epoch->record =
        rumor_message_new(&epoch->arena, &rumor__v1__epoch_record__descriptor);
    if (!record) {
        return false;
    }
    record->number = cluster->record.epoch + 1;
    record->purpose = purpose;
    record->sync_is_automatic = rumor_sync_is_auto(cluster->asked);
    record->grid = rumor_message_copy(&epoch->arena, cluster->spec->grid);
    record->topology = rumor_message_copy(&epoch->arena, cluster->spec->topology);
    record->sync = rumor_message_copy(&epoch->arena, cluster->spec->sync);
    record->start = rumor_message_new(&epoch->arena, &rumor__v1__progress__descriptor);
    return record->grid && record->topology && record->sync && record->start &&
           list_seats(cluster, roles, epoch) && index_seats(cluster, epoch);
}

static void warn_of_shared_hosts(rumor_cluster *cluster)
{
    const struct epoch *epoch = &cluster->epoch;
    if (cluster->record.warned_of_shared_hosts || !epoch->schedule ||
        rumor_sync_is_auto(cluster->asked) || cluster->spec->sync->group->size > 1) {
        return;
    }
    rumor_table seen = {0};
    uint32_t pair[2] = {NO_RANK, NO_RANK};
    for (uint32_t i = 0; i < epoch->replica_count; i++) {
        const struct member *member = member_at(cluster, epoch->replicas[i], 0);
        uint32_t other;
        if (!rumor_table_get(&seen, member->host, &other)) {
            cluster->out_of_memory |= !rumor_table_set(&seen, member->host, member->record.rank);
        } else if (pair[0] == NO_RANK) {
            pair[0] = other;
            pair[1] = member->record.rank;
        }
    }
    if (seen.count > 1 && pair[0] != NO_RANK) {
        cluster->record.warned_of_shared_hosts = true;
        rumor_journal_event(cluster, "warning", pair[0], pair[1],
                            "ranks %u and %u share host %s without a group, so each sends a whole "
                            "model through its network card; set sync.group.size to the replicas "
                            "on a host",
                            pair[0], pair[1], cluster->members[pair[0]]->host);
    }
    rumor_table_free(&seen);
}

static void announce(rumor_cluster *cluster)
{
    static const char *const purposes[] = {[TRAIN] = "trains",
                                           [MEAN] = "takes the final mean",
                                           [PUBLISH] = "saves the model",
                                           [BORROW] = "takes a mean"};
    const struct epoch *epoch = &cluster->epoch;
    size_t workers = epoch->record->purpose == BORROW
                         ? epoch->record->n_seats
                         : (size_t)epoch->replica_count * cluster->shard_count;
    bool has_cause = cluster->cause[0] && epoch->record->number > 1;
    rumor_journal_event(cluster, "epoch", NO_RANK, NO_RANK, "epoch %u %s on %u of %u workers%s%s",
                        epoch->record->number, purposes[epoch->record->purpose], (uint32_t)workers,
                        cluster->spec->workers, has_cause ? ": " : "",
                        has_cause ? cluster->cause : "");
    if (epoch->schedule && rumor_schedule_adaptation(epoch->schedule)) {
        rumor_journal_event(cluster, "topology", NO_RANK, NO_RANK, "%s",
                            rumor_schedule_adaptation(epoch->schedule));
    }
    warn_of_shared_hosts(cluster);
}

void rumor_epoch_open(rumor_cluster *cluster, Rumor__V1__Purpose purpose, const enum role *roles,
                      bool from_checkpoint)
{
    struct epoch next = {0};
    if (!build(cluster, purpose, roles, &next)) {
        rumor_arena_free(&next.arena);
        cluster->out_of_memory = true;
        return;
    }
    next.record->from_checkpoint = from_checkpoint;
    rumor_arena_free(&cluster->epoch.arena);
    cluster->epoch = next;
    cluster->record.epoch = next.record->number;
    cluster->record.spec_changed = false;
    if (purpose != PUBLISH) {
        cluster->record.mean_epoch = 0;
    }
    for (size_t i = 0; i < next.record->n_seats; i++) {
        member_of(cluster, i)->record.epoch = next.record->number;
        rumor_journal_save(cluster, member_of(cluster, i));
    }
    cluster->journal.epoch = true;
    rumor_journal_wake_all(cluster);
    rumor_phase_set(cluster, RUNNING, "%s", "");
    announce(cluster);
    rumor_faults_call_roll(cluster);
}

void rumor_epoch_close(rumor_cluster *cluster, const char *format, ...)
{
    if (!epoch_is_open(cluster)) {
        return;
    }
    struct epoch *epoch = &cluster->epoch;
    FORMAT_ARGUMENTS(cluster->cause);
    epoch->record->closed = true;
    cluster->journal.epoch = true;
    rumor_journal_wake_all(cluster);
    rumor_deadlines_review_by(cluster->deadlines,
                              epoch->opened_ms + (int64_t)epoch->record->n_seats / SEATS_PER_MS);
}

static rumor_status take_entry(rumor_cluster *cluster, uint32_t seat,
                               const Rumor__V1__EnterEpochRequest *request, rumor_error *err)
{
    struct epoch *epoch = &cluster->epoch;
    char *address = rumor_arena_strdup(&epoch->arena, request->address);
    if (!address) {
        return rumor_fail_memory(err, "an address");
    }
    epoch->record->seats[seat]->address = address;
    epoch->record->seats[seat]->machine = request->machine;
    rumor_cuts_note_machine(cluster, member_of(cluster, seat), request->machine);
    epoch->attendance[seat].entered = true;
    while (epoch->entered < epoch->record->n_seats && epoch->attendance[epoch->entered].entered) {
        epoch->entered++;
    }
    return RUMOR_OK;
}

rumor_status rumor_cluster_enter(rumor_cluster *cluster,
                                 const Rumor__V1__EnterEpochRequest *request, int64_t now_ms,
                                 uint32_t *rank, rumor_error *err)
{
    if (strlen(request->address) > MOST_ADDRESS_BYTES) {
        return rumor_fail(err, RUMOR_INVALID, "an address has at most %d bytes",
                          MOST_ADDRESS_BYTES);
    }
    RUMOR_TRY(rumor_cluster_report(cluster, request->identity, request->standing, NULL, now_ms,
                                   rank, err));
    const struct epoch *epoch = &cluster->epoch;
    struct member *member = cluster->members[*rank];
    if (!is_seated(cluster, member) || request->epoch != epoch->record->number) {
        return RUMOR_OK;
    }
    member->roll_call_ms = 0;
    uint32_t seat = epoch->seat_of[*rank];
    if (epoch->record->assigned || epoch->attendance[seat].entered) {
        return RUMOR_OK;
    }
    return take_entry(cluster, seat, request, err);
}

/* The members were chosen from older standings than those they entered with. */
static bool seats_hold_the_state(const rumor_cluster *cluster)
{
    if (rumor_holders_need_checkpoint(cluster) != cluster->epoch.record->from_checkpoint) {
        return false;
    }
    for (uint32_t shard = 0;
         !cluster->epoch.record->from_checkpoint && shard < cluster->shard_count; shard++) {
        struct holding best = rumor_holding_of(rumor_holders_best(cluster, shard));
        bool held = !best.exists && !cluster->record.trained;
        for (uint32_t replica = 0; !held && replica < cluster->replica_count; replica++) {
            const struct member *member = member_at(cluster, replica, shard);
            held = rumor_holding_is_fit(cluster, rumor_holding_of(member), best) &&
                   is_seated(cluster, member) && seat_of(cluster, member)->feed == FEED(NONE);
        }
        if (!held) {
            return false;
        }
    }
    return true;
}

static void plan_training(rumor_cluster *cluster)
{
    Rumor__V1__EpochRecord *record = cluster->epoch.record;
    record->converts = rumor_syncing_must_convert(cluster);
    if (cluster->record.sync_before) {
        record->sync_before = rumor_jobs_checked(
            cluster, rumor_message_copy(&cluster->epoch.arena, cluster->record.sync_before));
    }
    rumor_links_refresh(cluster);
    rumor_steering_plan(cluster);
    rumor_feeds_plan(cluster);
    rumor_copies_plan(cluster);
    if (cluster->epoch.record->from_checkpoint) {
        rumor_tally_restore(cluster, cluster->epoch.record->start->step);
    }
    cluster->record.train_epoch = cluster->record.epoch;
    cluster->relapses += cluster->epoch.record->from_checkpoint && cluster->went_non_finite;
    cluster->went_non_finite = false;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        struct member *member = cluster->members[rank];
        if (member && member->record.has_save_case &&
            !(is_present(member) && member->record.leaving)) {
            member->record.has_save_case = RUMOR__V1__MEMBER_RECORD__HAS_SAVE__NOT_SET;
            rumor_journal_save(cluster, member);
        }
    }
}

static void plan_ending(rumor_cluster *cluster)
{
    Rumor__V1__EpochRecord *record = cluster->epoch.record;
    cluster->record.ending_epoch = record->number;
    record->finishing_models = record->purpose == MEAN;
    for (size_t i = 0; i < record->n_seats; i++) {
        const struct member *member = member_of(cluster, i);
        record->finishing_models &=
            member->standing.finish_round == member_of(cluster, 0)->standing.finish_round;
        record->start->round = RUMOR_MAX(record->start->round, member->progress.round);
        record->start->step = RUMOR_MAX(record->start->step, member->progress.step);
        record->seats[i]->start_step = member->progress.step;
    }
}

static void assign(rumor_cluster *cluster)
{
    Rumor__V1__EpochRecord *record = cluster->epoch.record;
    rumor_faults_judge_link(cluster);
    if (record->purpose == TRAIN && !seats_hold_the_state(cluster)) {
        rumor_epoch_close(cluster, "the holders of the state changed");
    } else if (rumor_admission_was_hasty(cluster)) {
        rumor_epoch_close(cluster, "a worker must heal first");
    } else if (!rumor_detours_connect_seats(cluster)) {
        rumor_epoch_close(cluster, "some workers have no way to the others");
    }
    if (record->closed) {
        return;
    }
    if (record->purpose == TRAIN) {
        plan_training(cluster);
    } else if (record->purpose != BORROW) {
        plan_ending(cluster);
    }
    rumor_loans_plan(cluster);
    cluster->out_of_memory |= !index_copies(&cluster->epoch);
    rumor_detours_plan(cluster);
    record->assigned = true;
    count_done(cluster);
    if (record->purpose == BORROW) {
        /* No report of work done will bring the review that arrivals have waited for. */
        rumor_review_soon(cluster, "%s", "");
    } else {
        cluster->record.holder_lost = false;
        cluster->record.sync_before = NULL;
        rumor_deadlines_end_grace(cluster->deadlines);
    }
    cluster->journal.cluster = true;
    cluster->journal.epoch = true;
    rumor_journal_wake_all(cluster);
}

int64_t rumor_epoch_deadline(const rumor_cluster *cluster)
{
    if (!epoch_is_open(cluster) || cluster->epoch.record->assigned) {
        return RUMOR_NEVER;
    }
    return cluster->epoch.opened_ms + RUMOR_MAX(cluster->stall_ms, (int64_t)SHORTEST_ENTRY_MS);
}

void rumor_epoch_advance(rumor_cluster *cluster)
{
    const struct epoch *epoch = &cluster->epoch;
    int64_t deadline_ms = rumor_epoch_deadline(cluster);
    if (deadline_ms == RUMOR_NEVER) {
        return;
    }
    if (epoch->entered == epoch->record->n_seats) {
        assign(cluster);
        return;
    }
    for (size_t i = 0; cluster->now_ms >= deadline_ms && i < epoch->record->n_seats; i++) {
        if (!epoch->attendance[i].entered) {
            rumor_roster_drop(cluster, member_of(cluster, i), "lost",
                              "it did not enter epoch %u within %g s", epoch->record->number,
                              (double)(deadline_ms - epoch->opened_ms) / 1000);
        }
    }
}

static void commit_mean(rumor_cluster *cluster)
{
    const Rumor__V1__EpochRecord *record = cluster->epoch.record;
    cluster->result.disagreement = 0;
    for (size_t i = 0; i < record->n_seats; i++) {
        cluster->result.disagreement =
            RUMOR_MAX(member_of(cluster, i)->result.disagreement, cluster->result.disagreement);
        member_of(cluster, i)->cut_off_epoch = 0;
    }
    cluster->result.steps = record->start->step;
    cluster->result.workers_finished = (uint32_t)record->n_seats;
    cluster->record.mean_epoch = record->number;
    cluster->journal.cluster = true;
    rumor_epoch_close(cluster, "all hold the mean");
}

static char *keep(rumor_cluster *cluster, const char *text)
{
    char *copy = rumor_jobs_checked(cluster, rumor_arena_strdup(&cluster->arena, text));
    return copy ? copy : "";
}

static void conclude(rumor_cluster *cluster, const struct member *leader, const char *model)
{
    Rumor__V1__Result *result = &cluster->result;
    result->steps = RUMOR_MAX(result->steps, leader->result.steps);
    result->loss = leader->result.loss;
    result->accuracy = leader->result.accuracy;
    if (*model && strlen(model) < PATH_MAX) {
        result->model = keep(cluster, model);
        result->model_host = keep(cluster, leader->host);
    }
    if (isfinite(result->loss)) {
        char left_out[REASON_BYTES];
        rumor_wording_left_out(cluster, left_out);
        rumor_phase_set(cluster, SUCCEEDED, "%s", left_out);
    } else {
        rumor_phase_set(cluster, FAILED, "the final model's loss is not finite (%g)", result->loss);
    }
}

void rumor_epoch_mark_done(rumor_cluster *cluster, struct member *member, const char *model)
{
    struct epoch *epoch = &cluster->epoch;
    struct attendance *attendance = &epoch->attendance[epoch->seat_of[member->record.rank]];
    if (!epoch->record->assigned || attendance->done) {
        return;
    }
    attendance->done = true;
    bool all_done = ++epoch->done == epoch->record->n_seats;
    if (epoch->record->purpose == PUBLISH && member->record.rank == epoch->leader) {
        conclude(cluster, member, model);
    } else if (all_done && epoch->record->purpose == MEAN) {
        commit_mean(cluster);
    } else if (all_done) {
        rumor_review_soon(cluster, "%s", "");
    }
}
