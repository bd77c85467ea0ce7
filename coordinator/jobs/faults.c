/* Finding out who is at fault: roll calls, failing links, and workers that keep relapsing. */
#include "coordinator/jobs/cuts.h"

enum {
    SUSPECT_ROLL_CALL_MS = 250,
    ROLL_CALL_MS = 2000,
    /* Calling a large job takes the coordinator itself a while. */
    CALLS_PER_MS = 4,
    FIRST_BACK_OFF_MS = 1000,
    MOST_DOUBLINGS = 20,
    STRIKE_MEMORY_MS = 120000,
    LINK_STRIKES = 2,
    SOLO_STRIKES = 3,
};

static int64_t roll_call_end(const rumor_cluster *cluster, int64_t span_ms)
{
    return cluster->now_ms + RUMOR_MIN(span_ms, cluster->lease_ms) +
           cluster->present / CALLS_PER_MS;
}

static void call(rumor_cluster *cluster, struct member *member, int64_t deadline_ms)
{
    member->roll_call_ms = deadline_ms;
    rumor_deadlines_watch_member(cluster->deadlines, deadline_ms);
}

/* A call that is still unanswered carries over, with time to hear of the new epoch. */
void rumor_faults_call_roll(rumor_cluster *cluster)
{
    int64_t soonest = roll_call_end(cluster, SUSPECT_ROLL_CALL_MS);
    struct member *member;
    TAILQ_FOREACH(member, &cluster->leases, by_lease)
    {
        if (!is_seated(cluster, member)) {
            member->roll_call_ms = 0;
        } else if (member->roll_call_ms) {
            call(cluster, member, RUMOR_MAX(member->roll_call_ms, soonest));
        } else {
            call(cluster, member, roll_call_end(cluster, ROLL_CALL_MS));
        }
    }
}

void rumor_faults_answer_roll(rumor_cluster *cluster, struct member *member)
{
    member->roll_call_ms = 0;
    if (is_seated(cluster, member) && member->standing.seen_epoch < cluster->record.epoch) {
        call(cluster, member, roll_call_end(cluster, ROLL_CALL_MS));
    }
}

static struct member *named_peer(const rumor_cluster *cluster, const struct member *reporter,
                                 const Rumor__V1__LinkFailure *failure)
{
    if (!failure->has_peer_case || failure->peer >= cluster->spec->workers) {
        return NULL;
    }
    struct member *peer = cluster->members[failure->peer];
    return is_present(peer) && peer != reporter ? peer : NULL;
}

static void suspect(rumor_cluster *cluster, struct member *peer, uint32_t epoch)
{
    if (peer && peer->record.epoch == cluster->record.epoch && peer->failure_epoch < epoch &&
        peer->standing.seen_epoch <= epoch) {
        int64_t deadline_ms = roll_call_end(cluster, SUSPECT_ROLL_CALL_MS);
        call(cluster, peer,
             peer->roll_call_ms ? RUMOR_MIN(peer->roll_call_ms, deadline_ms) : deadline_ms);
    }
}

static void close_for_link(rumor_cluster *cluster)
{
    const struct failed_link *link = &cluster->failed_link;
    if (link->peer != NO_RANK) {
        suspect(cluster, cluster->members[link->peer], link->epoch);
        rumor_epoch_close(cluster, "rank %u lost its link to rank %u: %s", link->reporter,
                          link->peer, link->message);
    } else {
        rumor_epoch_close(cluster, "the transport of rank %u failed: %s", link->reporter,
                          link->message);
    }
}

void rumor_faults_link_failed(rumor_cluster *cluster, struct member *reporter,
                              const Rumor__V1__LinkFailure *failure)
{
    if (failure->epoch <= reporter->failure_epoch || failure->epoch > reporter->record.epoch) {
        return;
    }
    /* One failure tears down more links, so a worker that was named may just be a bystander. */
    reporter->failure_epoch = failure->epoch;
    rumor_faults_answer_roll(cluster, reporter);

    struct member *peer = named_peer(cluster, reporter, failure);
    struct failed_link *link = &cluster->failed_link;
    if (!is_seated(cluster, reporter) || failure->epoch != cluster->record.epoch) {
        /* An epoch that ended for any other cause has told its members to hang up. */
        suspect(cluster, failure->epoch == link->epoch ? peer : NULL, failure->epoch);
        return;
    }
    if (link->epoch != failure->epoch) {
        link->epoch = failure->epoch;
        link->reporter = reporter->record.rank;
        link->peer = peer ? peer->record.rank : NO_RANK;
        link->is_cut = false;
        rumor_wording_format(link->message, "%s", failure->message);
    }
    if (!rumor_cuts_hear(cluster, reporter, failure)) {
        close_for_link(cluster);
    }
}

void rumor_faults_end_hearing(rumor_cluster *cluster)
{
    if (rumor_cuts_are_heard(cluster)) {
        close_for_link(cluster);
    }
}

static void strike(const rumor_cluster *cluster, struct member *member, uint32_t partner)
{
    struct strikes *strikes = &member->strikes;
    if (cluster->now_ms >= strikes->forgotten_ms) {
        *strikes = (struct strikes){.partner = partner};
    }
    strikes->count++;
    strikes->many_partners |= partner != strikes->partner;
    strikes->partner = partner;
    strikes->forgotten_ms = cluster->now_ms + STRIKE_MEMORY_MS;
}

static void bench(rumor_cluster *cluster, struct member *member, const char *why)
{
    uint32_t rank = member->record.rank;
    uint32_t doublings = RUMOR_MIN(member->strikes.benchings, (uint32_t)MOST_DOUBLINGS);
    int64_t back_off_ms = (int64_t)FIRST_BACK_OFF_MS << doublings;
    member->strikes.benchings++;
    member->benched_ms = cluster->now_ms + back_off_ms;
    member->strikes.forgotten_ms = member->benched_ms + STRIKE_MEMORY_MS;
    rumor_deadlines_watch_member(cluster->deadlines, member->benched_ms);
    rumor_journal_event(cluster, "benched", rank, NO_RANK, "rank %u is left out for %g s: %s", rank,
                        (double)back_off_ms / 1000, why);
    if (is_seated(cluster, member)) {
        rumor_epoch_close(cluster, "rank %u is left out", rank);
    }
}

static void judge_pair(rumor_cluster *cluster, struct member *low, struct member *high)
{
    strike(cluster, low, high->record.rank);
    strike(cluster, high, low->record.rank);
    rumor_journal_event(cluster, "link", low->record.rank, high->record.rank,
                        "the link between rank %u on %s and rank %u on %s failed, though both are "
                        "alive: %s",
                        low->record.rank, low->host, high->record.rank, high->host,
                        cluster->failed_link.message);
    /* Whoever fails with everyone, say by advertising a wrong address, is the one at fault. */
    bool blames_low = low->strikes.many_partners && !high->strikes.many_partners;
    struct member *culprit = blames_low ? low : high;
    if (culprit->strikes.count >= LINK_STRIKES) {
        char why[REASON_BYTES];
        rumor_wording_format(why, "its link to rank %u keeps failing", culprit->strikes.partner);
        culprit->cut_off_epoch = cluster->record.epoch + 1;
        rumor_wording_format(cluster->cuts.separation,
                             "the link between rank %u on %s and rank %u on %s keeps failing: %s",
                             low->record.rank, low->host, high->record.rank, high->host,
                             cluster->failed_link.message);
        bench(cluster, culprit, why);
    }
}

static struct member *seated_member(const rumor_cluster *cluster, uint32_t rank)
{
    struct member *member = rank < cluster->spec->workers ? cluster->members[rank] : NULL;
    return member && is_seated(cluster, member) ? member : NULL;
}

void rumor_faults_judge_link(rumor_cluster *cluster)
{
    struct failed_link *link = &cluster->failed_link;
    struct member *reporter = seated_member(cluster, link->reporter);
    struct member *peer = seated_member(cluster, link->peer);
    if (link->epoch == 0 || link->epoch + 1 != cluster->record.epoch || !reporter || link->is_cut) {
        return;
    }
    if (peer) {
        bool reporter_is_low = link->reporter < link->peer;
        judge_pair(cluster, reporter_is_low ? reporter : peer, reporter_is_low ? peer : reporter);
    } else if (link->peer == NO_RANK) {
        strike(cluster, reporter, NO_RANK);
        if (reporter->strikes.count >= SOLO_STRIKES) {
            char why[REASON_BYTES];
            rumor_wording_format(why, "its transport keeps failing: %s", link->message);
            bench(cluster, reporter, why);
        }
    }
}

void rumor_faults_non_finite(rumor_cluster *cluster, struct member *member)
{
    uint32_t rank = member->record.rank;
    cluster->record.trained = true;
    cluster->went_non_finite = true;
    rumor_journal_event(cluster, "non-finite", rank, NO_RANK,
                        "the state of rank %u stopped being finite, or ran away, by step %u, so it "
                        "must heal",
                        rank, member->progress.step);
    if (is_seated(cluster, member)) {
        rumor_epoch_close(cluster, "rank %u must heal", rank);
    }
    strike(cluster, member, NO_RANK);
    if (member->strikes.count >= SOLO_STRIKES) {
        bench(cluster, member, "its state keeps turning non-finite or running away");
    }
}

void rumor_faults_run_timers(rumor_cluster *cluster)
{
    /* Between epochs there is no call to answer. The first drop below closes the epoch. */
    bool calling = epoch_is_open(cluster);
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        struct member *member = cluster->members[rank];
        if (!is_present(member)) {
            continue;
        }
        if (member->benched_ms && cluster->now_ms >= member->benched_ms) {
            member->benched_ms = 0;
            rumor_review_soon(cluster, "rank %u is readmitted", rank);
        }
        if (member->roll_call_ms && cluster->now_ms >= member->roll_call_ms) {
            member->roll_call_ms = 0;
            if (calling) {
                rumor_roster_drop(cluster, member, "lost", "it missed the roll call of epoch %u",
                                  cluster->record.epoch);
            }
        }
        rumor_deadlines_watch_member(cluster->deadlines, member->benched_ms);
        rumor_deadlines_watch_member(cluster->deadlines, member->roll_call_ms);
    }
}
