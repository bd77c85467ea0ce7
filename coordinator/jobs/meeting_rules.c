/* For whom a meeting waits. Its callers take no part in epochs or steps meanwhile, so it must never
 * wait for a worker that is waiting for them. */
#include <string.h>

#include "coordinator/jobs/meetings.h"

/* After so long in one call of the library, a worker may be waiting for the callers. */
static const double CATCHING_UP_SECONDS = 0.1;
static const double BEHIND_SECONDS = 2;

bool rumor_occasions_share_ranks(const Rumor__V1__Occasion *one, const Rumor__V1__Occasion *other)
{
    return one->n_ranks == other->n_ranks &&
           (one->n_ranks == 0 ||
            memcmp(one->ranks, other->ranks, one->n_ranks * sizeof *one->ranks) == 0);
}

static bool includes(const Rumor__V1__Occasion *occasion, uint32_t rank)
{
    for (size_t i = 0; i < occasion->n_ranks; i++) {
        if (occasion->ranks[i] == rank) {
            return true;
        }
    }
    return occasion->n_ranks == 0;
}

static int compare(const Rumor__V1__Whereabouts *one, const Rumor__V1__Whereabouts *other)
{
    const uint32_t left[] = {one->stage, one->step, one->moment};
    const uint32_t right[] = {other->stage, other->step, other->moment};
    for (size_t i = 0; i < RUMOR_COUNT(left); i++) {
        if (left[i] != right[i]) {
            return left[i] < right[i] ? -1 : 1;
        }
    }
    return 0;
}

const struct caller *rumor_meeting_caller(const rumor_cluster *cluster, uint32_t rank)
{
    const struct member *member = cluster->members[rank];
    const struct caller *caller = &cluster->meetings->callers[rank];
    return is_present(member) && strcmp(member->id, caller->worker_id) == 0 ? caller : NULL;
}

bool rumor_meeting_is_gone(const rumor_cluster *cluster, uint32_t rank)
{
    const struct member *member = cluster->members[rank];
    if (!is_present(member) || member->record.leaving) {
        return true;
    }
    const struct caller *caller = rumor_meeting_caller(cluster, rank);
    /* Once the job has ended, its leases no longer run out. */
    int64_t heard_ms = caller ? caller->heard_ms : cluster->meetings->since_ms;
    return (caller && caller->has_closed) ||
           (rumor_cluster_has_ended(cluster) && cluster->now_ms - heard_ms > cluster->lease_ms);
}

static bool is_in_force(const rumor_cluster *cluster, uint32_t epoch)
{
    return epoch_is_open(cluster) && cluster->epoch.record->number == epoch;
}

static enum role_in_meeting has_passed(const rumor_cluster *cluster, const Rumor__V1__Occasion *own,
                                       const Rumor__V1__Whereabouts *other)
{
    bool is_calm = own->at->stage == STAGE(LOADING) ? cluster->record.phase == PENDING
                                                    : is_in_force(cluster, own->at->epoch);
    /* Workers may finish at different steps. */
    bool is_done = other->stage >= STAGE(FINISHING) || other->step == STOPPED_STEP;
    return is_calm && own->at->is_unbroken && other->is_unbroken && !is_done ? SKIPPED : PASSED;
}

/* For a worker whose own open call is at the same moment. */
static enum role_in_meeting compare_calls(const rumor_cluster *cluster, uint32_t host,
                                          const struct caller *other)
{
    const struct caller *own = &cluster->meetings->callers[host];
    if (!includes(other->occasion, host) || other->occasion->needs_all) {
        return AWAITED;
    }
    if (other->occasion->follows) {
        return rumor_records_missed(cluster->meetings, own) ? PASSED : AWAITED;
    }
    if (!rumor_occasions_share_ranks(own->occasion, other->occasion)) {
        /* Unless one of them is late, each waits for the other, and they are refused together. */
        if (rumor_records_missed(cluster->meetings, own)) {
            return PASSED;
        }
        return rumor_records_missed(cluster->meetings, other) ? AWAITED : PRESENT;
    }
    if (other->occasion->index == own->occasion->index) {
        return PRESENT;
    }
    return other->occasion->index > own->occasion->index ? PASSED : AWAITED;
}

static enum role_in_meeting while_missing(const rumor_cluster *cluster,
                                          const Rumor__V1__Occasion *occasion, uint32_t rank)
{
    bool is_source = occasion->has_source_case && occasion->source == rank;
    return occasion->at->stage == STAGE(LOADING) && cluster->record.phase == PENDING &&
                   (is_source || !cluster->meetings->gave_up_on_missing)
               ? AWAITED
               : ABSENT;
}

static enum role_in_meeting while_loading(const rumor_cluster *cluster, uint32_t rank)
{
    /* Whoever has joined can remind a new coordinator of the outcome. */
    bool has_reported = rumor_meeting_caller(cluster, rank) ||
                        cluster->now_ms - cluster->meetings->since_ms > cluster->lease_ms;
    if (cluster->members[rank]->standing.activity != LOADING) {
        return has_reported && cluster->record.phase != PENDING ? PASSED : AWAITED;
    }
    return AWAITED;
}

static bool mixes(const rumor_cluster *cluster, uint32_t rank)
{
    const Rumor__V1__Seat *seat = seat_of(cluster, cluster->members[rank]);
    return seat && seat->mixes;
}

static bool owes_entry(const rumor_cluster *cluster, uint32_t host)
{
    return mixes(cluster, host) &&
           cluster->members[host]->standing.done_epoch != cluster->epoch.record->number;
}

/* A new epoch spoils no step that each worker takes by itself. */
static bool may_enter(const rumor_cluster *cluster, uint32_t host)
{
    return !cluster->meetings->callers[host].at.needs_peers && !cluster->lock_step &&
           cluster->spec->sync->group->size == 1 &&
           cluster->members[host]->standing.activity == TRAINING;
}

/* Whether a worker cannot begin a step before the host has gone on. */
static bool is_held_up(const rumor_cluster *cluster, uint32_t host, uint32_t rank)
{
    const Rumor__V1__Whereabouts *at = &cluster->meetings->callers[rank].at;
    if (!at->is_catching_up || at->inside_seconds < CATCHING_UP_SECONDS) {
        return false;
    }
    if (at->inside_seconds * 1000 > (double)cluster->lease_ms) {
        return true;
    }
    return epoch_is_open(cluster) &&
           (!mixes(cluster, rank) || (owes_entry(cluster, host) && !may_enter(cluster, host)));
}

static enum role_in_meeting while_training(const rumor_cluster *cluster, uint32_t host,
                                           uint32_t rank)
{
    const Rumor__V1__Whereabouts *at = cluster->meetings->callers[host].occasion->at;
    const struct member *member = cluster->members[rank];
    const struct caller *caller = rumor_meeting_caller(cluster, rank);
    if (is_in_force(cluster, at->epoch) && mixes(cluster, rank)) {
        /* One that is steps behind, or has yet to stop, may need a round that comes later. */
        bool may_be_stuck = cluster->spec->sync->staleness > 1 || at->step == STOPPED_STEP;
        return may_be_stuck && caller && caller->at.step < at->step &&
                       caller->at.inside_seconds > BEHIND_SECONDS
                   ? ABSENT
                   : AWAITED;
    }
    if (!caller || member->standing.mixed_epoch == 0) {
        return ABSENT;
    }
    if (member->standing.activity == AWAY) {
        return !caller->was_away || caller->at.step == at->step ? AWAITED : ABSENT;
    }
    /* One that sits out may still be in the step in which it left. */
    if (is_in_force(cluster, at->epoch) && caller->at.step != at->step) {
        return ABSENT;
    }
    return is_available(cluster, member) && !is_held_up(cluster, host, rank) ? AWAITED : ABSENT;
}

/* For a meeting whose members are given, so that it does not matter where they are. */
static enum role_in_meeting when_named(const rumor_cluster *cluster, const struct caller *own,
                                       uint32_t rank)
{
    const Rumor__V1__Occasion *occasion = own->occasion;
    const struct caller *other =
        rumor_meeting_is_gone(cluster, rank) ? NULL : &cluster->meetings->callers[rank];
    const Rumor__V1__Occasion *its =
        other && rumor_meeting_caller(cluster, rank) ? other->occasion : NULL;
    if (its && its->needs_all == occasion->needs_all && its->follows == occasion->follows &&
        rumor_occasions_share_ranks(its, occasion)) {
        return PRESENT;
    }
    if (!occasion->follows) {
        return AWAITED;
    }
    const Rumor__V1__Outcome *first = rumor_records_numbered(cluster->meetings, occasion->follows);
    for (size_t i = 0; other && first && i < first->n_present; i++) {
        if (first->present[i]->rank != rank) {
            continue;
        }
        /* The coordinator may have started since, and not yet know the process. */
        bool is_unheard = other->number == 0 &&
                          cluster->now_ms - cluster->meetings->since_ms <= cluster->lease_ms;
        if (!is_unheard && first->present[i]->caller != other->number) {
            return ABSENT;
        }
        return compare(&other->at, occasion->at) > 0 ? PASSED : AWAITED;
    }
    return ABSENT;
}

enum role_in_meeting rumor_meeting_role(const rumor_cluster *cluster, uint32_t host, uint32_t rank)
{
    const struct caller *own = &cluster->meetings->callers[host];
    const Rumor__V1__Occasion *occasion = own->occasion;
    if (rank == host) {
        return PRESENT;
    }
    if (!includes(occasion, rank)) {
        return ABSENT;
    }
    if (occasion->needs_all || occasion->follows) {
        return when_named(cluster, own, rank);
    }
    if (rumor_meeting_is_gone(cluster, rank)) {
        return while_missing(cluster, occasion, rank);
    }
    const struct caller *other = rumor_meeting_caller(cluster, rank);
    if (other && !other->at.is_warming_up) {
        int order = compare(&other->at, occasion->at);
        if (order == 0 && other->occasion) {
            return compare_calls(cluster, host, other);
        }
        /* A step can be taken again, so what it said in an older epoch may be out of date. */
        bool is_current = other->occasion || other->at.epoch >= occasion->at->epoch ||
                          other->at.stage > occasion->at->stage;
        if (order > 0 && is_current) {
            return has_passed(cluster, occasion, &other->at);
        }
    }
    if (occasion->at->stage == STAGE(LOADING)) {
        return while_loading(cluster, rank);
    }
    if (occasion->at->stage == STAGE(FINISHED)) {
        return cluster->members[rank]->standing.activity == FINISHED ? AWAITED : ABSENT;
    }
    return while_training(cluster, host, rank);
}

bool rumor_meeting_needs_host(const rumor_cluster *cluster, uint32_t host)
{
    bool can_enter = owes_entry(cluster, host) && may_enter(cluster, host);
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        if ((rumor_loans_are_wanted(cluster->members[rank]) ||
             (can_enter && cluster->meetings->callers[rank].at.is_catching_up)) &&
            rumor_meeting_role(cluster, host, rank) == AWAITED) {
            return true;
        }
    }
    return false;
}
