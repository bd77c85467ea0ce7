/* Workers that leave on purpose, and the checkpoint that the last of them write. */
#include <string.h>

#include "coordinator/jobs/holders.h"

/* A worker that died a moment ago still has its lease. So a leaver relies only on those that are
 * heard from after it first asked, and waits this long for them. */
enum { WAIT_FOR_OTHERS_MS = 1000 };

static int64_t first_asked_ms(const rumor_cluster *cluster, const Rumor__V1__LeaveRequest *request)
{
    uint64_t stated_ms = request->first_asked_ms;
    return stated_ms > 0 && stated_ms < (uint64_t)cluster->now_ms ? (int64_t)stated_ms
                                                                  : cluster->now_ms;
}

static bool may_wait(const rumor_cluster *cluster, const Rumor__V1__LeaveRequest *request)
{
    /* A large job's polls are held a millisecond for each worker. */
    int64_t hold_ms = RUMOR_MIN((int64_t)cluster->spec->workers, rumor_cluster_poll_ms(cluster));
    return cluster->now_ms - first_asked_ms(cluster, request) < WAIT_FOR_OTHERS_MS + hold_ms;
}

static bool is_live_holder(const struct member *member, int64_t heard_after_ms)
{
    return rumor_holding_of(member).exists && member->heard_ms > heard_after_ms;
}

/* One that is away may be killed before it comes back to save. */
static bool stays_with_state(const struct member *member, int64_t heard_after_ms)
{
    return is_live_holder(member, heard_after_ms) && !member->record.leaving &&
           member->standing.activity != AWAY;
}

/* Whether a whole replica stays behind with state as recent as the leaver's. */
static bool is_dispensable(const rumor_cluster *cluster, const struct member *leaver,
                           int64_t heard_after_ms)
{
    struct holding own = rumor_holding_of(leaver);
    for (uint32_t replica = 0; replica < cluster->replica_count; replica++) {
        bool whole = true;
        for (uint32_t shard = 0; whole && shard < cluster->shard_count; shard++) {
            const struct member *member = member_at(cluster, replica, shard);
            struct holding holding = rumor_holding_of(member);
            whole = stays_with_state(member, heard_after_ms) &&
                    (!rumor_holding_is_ahead(own, holding) ||
                     rumor_holding_is_fit(cluster, holding, own));
        }
        if (whole) {
            return true;
        }
    }
    return false;
}

static bool shares_own_group(const Rumor__V1__GroupSpec *group, const rumor_cluster *cluster,
                             uint32_t rank, int64_t heard_after_ms)
{
    const Rumor__V1__GridSpec *grid = cluster->spec->grid;
    uint32_t index = rumor_group_of(group, rumor_axis_index(grid, "data", rank));
    for (uint32_t place = 0; place < group->size; place++) {
        uint32_t replica = rumor_group_replica(group, index, place);
        if (stays_with_state(member_at(cluster, replica, rumor_shard_of(grid, rank)),
                             heard_after_ms)) {
            return true;
        }
    }
    return false;
}

static bool takes_last_own_tensors(const rumor_cluster *cluster, uint32_t rank,
                                   int64_t heard_after_ms)
{
    uint32_t shard = rumor_shard_of(cluster->spec->grid, rank);
    for (size_t i = 0; i < rumor_layouts_own_groups(cluster, shard); i++) {
        if (!shares_own_group(cluster->layouts[shard]->layout->own_groups[i], cluster, rank,
                              heard_after_ms)) {
            return true;
        }
    }
    return false;
}

static void ask_to_save(rumor_cluster *cluster, struct member *member, uint32_t step)
{
    member->record.has_save_case = RUMOR__V1__MEMBER_RECORD__HAS_SAVE_SAVE_STEP;
    member->record.save_step = step;
    rumor_journal_save(cluster, member);
    rumor_rank_set_add(&cluster->journal.woken, member->record.rank);
}

/* The leaver's own replica saves where it can, since its shards belong together. May be NULL. */
static struct member *saver_of(const rumor_cluster *cluster, const struct member *leaver,
                               uint32_t shard, int64_t heard_after_ms)
{
    uint32_t own_replica = rumor_axis_index(cluster->spec->grid, "data", leaver->record.rank);
    struct member *own = member_at(cluster, own_replica, shard);
    if (own == leaver || is_live_holder(own, heard_after_ms)) {
        return own;
    }
    return rumor_holders_best_heard(cluster, shard, heard_after_ms);
}

static bool savers_are_heard(const rumor_cluster *cluster, const struct member *leaver,
                             int64_t heard_after_ms)
{
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        if (saver_of(cluster, leaver, shard, heard_after_ms) !=
            saver_of(cluster, leaver, shard, ANY_TIME)) {
            return false;
        }
    }
    return true;
}

static void start_save(rumor_cluster *cluster, const struct member *leaver, int64_t heard_after_ms)
{
    uint32_t step = leaver->progress.step;
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        struct member *saver = saver_of(cluster, leaver, shard, heard_after_ms);
        ask_to_save(cluster, saver ? saver : saver_of(cluster, leaver, shard, ANY_TIME), step);
        bool all_differ = rumor_layouts_own_groups(cluster, shard) > 0;
        for (uint32_t replica = 0; all_differ && replica < cluster->replica_count; replica++) {
            if (rumor_holding_of(member_at(cluster, replica, shard)).exists) {
                ask_to_save(cluster, member_at(cluster, replica, shard), step);
            }
        }
    }
    rumor_journal_event(cluster, "saving", leaver->record.rank, NO_RANK,
                        "rank %u is among the last with the state, so step %u is saved before it "
                        "leaves",
                        leaver->record.rank, step);
}

static bool is_stale(const rumor_cluster *cluster, const struct member *member,
                     int64_t heard_after_ms)
{
    uint32_t shard = rumor_shard_of(cluster->spec->grid, member->record.rank);
    const struct member *best = rumor_holders_best(cluster, shard);
    /* Old state is better than none, but must not be saved along with the newer state of others. */
    bool saves_alone = cluster->shard_count == 1 && rumor_layouts_own_groups(cluster, shard) == 0;
    return (!saves_alone || is_live_holder(best, heard_after_ms)) &&
           !rumor_holding_is_fit(cluster, rumor_holding_of(member), rumor_holding_of(best));
}

/* One who was asked long ago, and has been left behind since, saves too old a step. */
static bool save_is_under_way(const rumor_cluster *cluster)
{
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        const struct member *member = cluster->members[rank];
        if (member && member->record.has_save_case &&
            !(rumor_holding_of(member).exists && is_stale(cluster, member, ANY_TIME))) {
            return true;
        }
    }
    return false;
}

static bool takes_last_state(const rumor_cluster *cluster, const struct member *leaver,
                             int64_t heard_after_ms)
{
    return (!is_dispensable(cluster, leaver, heard_after_ms) ||
            takes_last_own_tensors(cluster, leaver->record.rank, heard_after_ms)) &&
           !is_stale(cluster, leaver, heard_after_ms);
}

static void answer_holder(rumor_cluster *cluster, struct member *leaver,
                          const Rumor__V1__LeaveRequest *request,
                          Rumor__V1__LeaveResponse *response)
{
    int64_t asked_ms = first_asked_ms(cluster, request);
    if (!leaver->record.leaving) {
        leaver->record.leaving = true;
        rumor_journal_save(cluster, leaver);
    }
    bool takes_last = takes_last_state(cluster, leaver, asked_ms);
    if (rumor_holders_missing_shard(cluster) != NO_RANK) {
        /* That shard's holder may only be cut off, and then saves its part by itself. */
        response->save_first = takes_last && cluster->record.holder_lost;
        response->save_step = leaver->progress.step;
    } else if (takes_last && !save_is_under_way(cluster)) {
        bool is_certain = takes_last_state(cluster, leaver, ANY_TIME) &&
                          savers_are_heard(cluster, leaver, asked_ms);
        response->ask_again = !is_certain && may_wait(cluster, request);
        if (!response->ask_again) {
            start_save(cluster, leaver, asked_ms);
        }
    }
    if (leaver->record.has_save_case) {
        response->save_first = true;
        response->save_step = leaver->record.save_step;
    }
}

static bool every_shard_stays(const rumor_cluster *cluster, int64_t heard_after_ms)
{
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        bool stays = false;
        for (uint32_t replica = 0; !stays && replica < cluster->replica_count; replica++) {
            stays = stays_with_state(member_at(cluster, replica, shard), heard_after_ms);
        }
        if (!stays) {
            return false;
        }
    }
    return true;
}

/* Nobody heals from another any more, and those who would save instead may be dead. */
void rumor_cluster_ending_leave(rumor_cluster_ending ending, const Rumor__V1__LeaveRequest *request,
                                Rumor__V1__LeaveResponse *response)
{
    const Rumor__V1__Progress *progress = request->standing ? request->standing->progress : NULL;
    if (request->can_save && progress && strcmp(ending.state, "succeeded") != 0) {
        response->save_first = true;
        response->save_step = progress->step;
    }
}

/* A worker that was dropped, or removed by a shrink, may still have the last copy. */
static void answer_outsider(const rumor_cluster *cluster, const Rumor__V1__LeaveRequest *request,
                            Rumor__V1__LeaveResponse *response)
{
    const Rumor__V1__Progress *progress = request->standing ? request->standing->progress : NULL;
    if (!request->can_save || !progress) {
        return;
    }
    bool is_missing = rumor_holders_missing_shard(cluster) != NO_RANK;
    if (is_missing || !every_shard_stays(cluster, first_asked_ms(cluster, request))) {
        response->ask_again = !is_missing && may_wait(cluster, request);
        response->save_first = !response->ask_again;
        response->save_step = progress->step;
    }
}

rumor_status rumor_cluster_leave(rumor_cluster *cluster, const Rumor__V1__LeaveRequest *request,
                                 int64_t now_ms, rumor_arena *arena, Rumor__V1__LeaveResponse **out,
                                 rumor_error *err)
{
    *out = rumor_message_new(arena, &rumor__v1__leave_response__descriptor);
    if (!*out) {
        return rumor_fail_memory(err, "a response");
    }
    struct member *member;
    const char *id = request->identity ? request->identity->worker_id : "";
    bool is_member = rumor_roster_hear(cluster, id, now_ms, &member, NULL) == RUMOR_OK;
    (*out)->first_asked_ms = (uint64_t)first_asked_ms(cluster, request);
    if (is_member) {
        rumor_standing_absorb(cluster, member, request->standing);
    }
    if (rumor_cluster_has_ended(cluster)) {
        rumor_cluster_ending_leave(rumor_cluster_ending_of(cluster), request, *out);
        return RUMOR_OK;
    }
    if (!is_member || !is_present(member)) {
        answer_outsider(cluster, request, *out);
        return RUMOR_OK;
    }
    if (request->can_save && member->standing.holding) {
        answer_holder(cluster, member, request, *out);
    }
    if ((*out)->save_first || (*out)->ask_again) {
        if (is_seated(cluster, member)) {
            rumor_epoch_close(cluster, "rank %u is leaving", member->record.rank);
        }
        return RUMOR_OK;
    }
    /* Other shards may still be writing, and a replacement should not start from an older step. */
    cluster->record.holder_lost |=
        member->record.has_save_case && cluster->record.checkpoint_step < member->record.save_step;
    rumor_roster_drop(cluster, member, "left", "%s",
                      request->reason[0] ? request->reason : "it gave no reason");
    return RUMOR_OK;
}
