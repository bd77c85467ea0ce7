/* Creating a cluster, changing its job, and moving it on in time. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/jobs/cuts.h"
#include "coordinator/jobs/holders.h"
#include "coordinator/jobs/syncing.h"
#include "coordinator/plan/spec.h"

static int64_t to_ms(double seconds)
{
    return llround(fmin(fmax(seconds * 1000, 1), 0x1p50));
}

static bool reserve(rumor_cluster *cluster, uint32_t ranks)
{
    if (ranks <= cluster->capacity) {
        return true;
    }
    struct member **members = reallocarray(cluster->members, ranks, sizeof(void *));
    if (!members) {
        return false;
    }
    cluster->members = members;
    memset(members + cluster->capacity, 0, (ranks - cluster->capacity) * sizeof(void *));
    if (!rumor_journal_reserve(cluster, ranks) || !rumor_links_reserve(cluster, ranks)) {
        return false;
    }
    cluster->capacity = ranks;
    return true;
}

static bool adopt_spec(rumor_cluster *cluster, const Rumor__V1__JobSpec *spec)
{
    Rumor__V1__JobSpec light = *spec;
    Rumor__V1__ModelSpec model;
    if (spec->model) {
        model = *spec->model;
        model.n_ops = 0;
        light.model = &model;
    }
    rumor_arena arena = {0};
    Rumor__V1__JobSpec *copy = rumor_message_copy(&arena, &light);
    if (!copy || !reserve(cluster, spec->workers)) {
        rumor_arena_free(&arena);
        return false;
    }
    rumor_arena_free(&cluster->spec_arena);
    cluster->spec_arena = arena;
    cluster->spec = copy;
    cluster->shard_count = rumor_shard_count(copy->grid);
    cluster->replica_count = rumor_axis_size(copy->grid, "data");
    cluster->lease_ms = to_ms(copy->timeouts->lease_seconds);
    cluster->join_ms = to_ms(copy->timeouts->join_seconds);
    cluster->stall_ms = to_ms(copy->timeouts->stall_seconds);
    return rumor_syncing_adopt(cluster);
}

static void adopt_record(rumor_cluster *cluster, const Rumor__V1__ClusterRecord *record)
{
    static const Rumor__V1__ClusterRecord blank = RUMOR__V1__CLUSTER_RECORD__INIT;
    static const Rumor__V1__Result no_result = RUMOR__V1__RESULT__INIT;
    static const Rumor__V1__TallyRecord no_tally = RUMOR__V1__TALLY_RECORD__INIT;
    record = record ? record : &blank;
    rumor_wording_format(cluster->reason, "%s", record->reason);
    snprintf(cluster->backend, sizeof cluster->backend, "%s", record->backend);
    const Rumor__V1__Result *result =
        record->result
            ? rumor_jobs_checked(cluster, rumor_message_copy(&cluster->arena, record->result))
            : NULL;
    cluster->result = result ? *result : no_result;
    cluster->tally = record->tally ? *record->tally : no_tally;
    cluster->tally.base = no_tally.base;
    cluster->record = *record;
    cluster->record.base = blank.base;
    cluster->record.reason = cluster->reason;
    rumor_wording_format(cluster->crash, "%s", record->crash);
    cluster->record.crash = cluster->crash;
    rumor_wording_format(cluster->sync_reason, "%s", record->sync_reason);
    cluster->record.sync_reason = cluster->sync_reason;
    cluster->record.backend = cluster->backend;
    cluster->record.result = &cluster->result;
    cluster->record.tally = record->tally || record->phase == PENDING ? &cluster->tally : NULL;
    rumor_noting_restore(cluster, record);
    rumor_turns_restore(cluster, record);
}

static void restore(rumor_cluster *cluster, const rumor_cluster_records *stored)
{
    for (size_t i = 0; i < stored->member_count; i++) {
        const Rumor__V1__MemberRecord *record = stored->members[i];
        if (record->worker_id[0] && record->rank < cluster->spec->workers) {
            rumor_roster_add(cluster, record);
        }
    }
    for (size_t i = 0; i < stored->layout_count; i++) {
        cluster->layouts[stored->layouts[i]->shard] = rumor_jobs_checked(
            cluster, rumor_message_copy(&cluster->layout_arenas[stored->layouts[i]->shard],
                                        stored->layouts[i]));
    }
    if (stored->epoch && !cluster->out_of_memory) {
        rumor_epoch_restore(cluster, stored->epoch);
    }
}

rumor_status rumor_cluster_create(const Rumor__V1__JobSpec *spec,
                                  const rumor_cluster_records *stored, int64_t now_ms,
                                  rumor_cluster **out, rumor_error *err)
{
    *out = NULL;
    /* A stored spec may be a later release's. */
    const rumor_traits *traits = NULL;
    const Rumor__V1__SyncSpec *in_force = stored && stored->cluster ? stored->cluster->sync : NULL;
    RUMOR_TRY(rumor_sync_is_auto(spec->sync)
                  ? RUMOR_OK
                  : rumor_traits_find(spec->sync->algorithm, &traits, err));
    RUMOR_TRY(in_force ? rumor_traits_find(in_force->algorithm, &traits, err) : RUMOR_OK);
    rumor_cluster *cluster = calloc(1, sizeof *cluster);
    if (!cluster) {
        return rumor_fail_memory(err, "a job's membership");
    }
    TAILQ_INIT(&cluster->leases);
    cluster->first = NO_RANK;
    cluster->now_ms = cluster->steering.probed_ms = now_ms;
    adopt_record(cluster, stored ? stored->cluster : NULL);
    cluster->deadlines = rumor_deadlines_create(&cluster->arena);
    if (cluster->deadlines && adopt_spec(cluster, spec)) {
        cluster->layout_arenas = RUMOR_NEW(&cluster->arena, rumor_arena, cluster->shard_count);
    }
    if (cluster->layout_arenas) {
        cluster->layouts =
            RUMOR_NEW(&cluster->arena, Rumor__V1__LayoutRecord *, cluster->shard_count);
    }
    if (cluster->layouts && stored) {
        restore(cluster, stored);
    }
    if (!cluster->layouts || cluster->out_of_memory) {
        rumor_cluster_destroy(cluster);
        return rumor_fail_memory(err, "a job's membership");
    }
    rumor_deadlines_reset(cluster->deadlines, now_ms);
    if (cluster->record.phase != RUNNING) {
        rumor_deadlines_set_patience(cluster->deadlines, now_ms + cluster->join_ms);
    }
    *out = cluster;
    return RUMOR_OK;
}

void rumor_cluster_destroy(rumor_cluster *cluster)
{
    if (!cluster) {
        return;
    }
    rumor_meetings_free(cluster);
    rumor_roster_free(cluster);
    rumor_cuts_free(cluster);
    rumor_journal_free(&cluster->journal);
    rumor_notes_free(&cluster->notes);
    rumor_notes_free(&cluster->turns);
    rumor_arena_free(&cluster->epoch.arena);
    for (uint32_t shard = 0; cluster->layout_arenas && shard < cluster->shard_count; shard++) {
        rumor_arena_free(&cluster->layout_arenas[shard]);
    }
    rumor_arena_free(&cluster->arena);
    rumor_arena_free(&cluster->spec_arena);
    rumor_arena_free(&cluster->sync_arena);
    free(cluster->links);
    free(cluster);
}

static int64_t next_deadline(const rumor_cluster *cluster)
{
    if (rumor_cluster_has_ended(cluster)) {
        return RUMOR_NEVER;
    }
    const struct member *silent = TAILQ_FIRST(&cluster->leases);
    int64_t deadline_ms = silent ? silent->heard_ms + cluster->lease_ms : RUMOR_NEVER;
    deadline_ms = RUMOR_MIN(deadline_ms, rumor_epoch_deadline(cluster));
    deadline_ms = RUMOR_MIN(deadline_ms, rumor_cuts_hearing_deadline(cluster));
    return RUMOR_MIN(deadline_ms, rumor_deadlines_next(cluster->deadlines));
}

static void announce_first(rumor_cluster *cluster)
{
    uint32_t ranks[] = {cluster->first, rumor_views_first(cluster)};
    for (size_t i = 0; ranks[0] != ranks[1] && i < RUMOR_COUNT(ranks); i++) {
        if (ranks[i] < cluster->spec->workers) {
            rumor_rank_set_add(&cluster->journal.woken, ranks[i]);
        }
    }
    cluster->first = ranks[1];
}

rumor_status rumor_cluster_advance(rumor_cluster *cluster, int64_t now_ms, rumor_arena *arena,
                                   rumor_cluster_changes *changes, rumor_error *err)
{
    *changes = (rumor_cluster_changes){0};
    rumor_roster_expire(cluster, now_ms);
    if (!rumor_cluster_has_ended(cluster) && !cluster->out_of_memory) {
        if (rumor_deadlines_take_members(cluster->deadlines, cluster->now_ms)) {
            rumor_faults_run_timers(cluster);
        }
        rumor_faults_end_hearing(cluster);
        rumor_epoch_advance(cluster);
        if (rumor_deadlines_begin_review(cluster->deadlines, cluster->now_ms)) {
            rumor_review(cluster);
            rumor_turns_review(cluster);
        }
    }
    if (!cluster->out_of_memory) {
        announce_first(cluster);
        rumor_journal_take(cluster, arena, changes);
    }
    if (cluster->out_of_memory) {
        return rumor_fail_memory(err, "a job's membership");
    }
    changes->deadline_ms = next_deadline(cluster);
    return RUMOR_OK;
}

void rumor_cluster_note(rumor_cluster *cluster, const char *kind, const char *message)
{
    rumor_journal_event(cluster, kind, NO_RANK, NO_RANK, "%s", message);
}

static rumor_status check_shrink(const rumor_cluster *cluster, uint32_t workers, rumor_error *err)
{
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        const struct member *best = rumor_holders_best(cluster, shard);
        bool kept = best == NULL;
        for (uint32_t replica = 0; !kept && replica < workers / cluster->shard_count; replica++) {
            kept =
                rumor_holding_is_fit(cluster, rumor_holding_of(member_at(cluster, replica, shard)),
                                     rumor_holding_of(best));
        }
        if (!kept) {
            return rumor_fail(err, RUMOR_PRECONDITION,
                              "workers: shrinking to %u would discard the last copy of the state, "
                              "which rank %u holds; let a worker below rank %u heal first",
                              workers, best->record.rank, workers);
        }
    }
    return RUMOR_OK;
}

static void remove_ranks(rumor_cluster *cluster, uint32_t workers)
{
    for (uint32_t rank = workers; rank < cluster->spec->workers; rank++) {
        struct member *member = cluster->members[rank];
        if (is_present(member)) {
            member->is_no_loss = true;
            rumor_roster_drop(cluster, member, "removed", "the job was resized to %u workers",
                              workers);
        }
        if (member) {
            rumor_roster_lift(cluster, member);
            rumor_roster_forget(cluster, member);
        }
    }
}

static bool is_same_message(rumor_cluster *cluster, const void *first, const void *second)
{
    rumor_arena scratch = {0};
    size_t sizes[2];
    const void *mine = rumor_jobs_checked(cluster, rumor_message_pack(&scratch, first, &sizes[0]));
    const void *theirs =
        rumor_jobs_checked(cluster, rumor_message_pack(&scratch, second, &sizes[1]));
    bool same = mine && theirs && sizes[0] == sizes[1] && memcmp(mine, theirs, sizes[0]) == 0;
    rumor_arena_free(&scratch);
    return same;
}

static void note_change(rumor_cluster *cluster, bool needs_epoch, const char *change)
{
    rumor_cluster_note(cluster, "updated", change);
    if (needs_epoch) {
        cluster->record.spec_changed = true;
        rumor_review_soon(cluster, "%s", change);
    }
}

rumor_status rumor_cluster_update(rumor_cluster *cluster, const Rumor__V1__JobSpec *spec,
                                  int64_t now_ms, rumor_error *err)
{
    rumor_roster_expire(cluster, now_ms);
    const Rumor__V1__JobSpec *old = cluster->spec;
    if (rumor_cluster_has_ended(cluster)) {
        return rumor_fail(err, RUMOR_PRECONDITION, "job %s has ended (%s)", old->name,
                          rumor_cluster_state(cluster));
    }
    bool has_new_sync = !rumor_sync_is_same(spec->sync, cluster->asked);
    RUMOR_TRY(has_new_sync ? rumor_syncing_check(cluster, spec->sync, err) : RUMOR_OK);
    char change[REASON_BYTES];
    if (spec->workers != old->workers) {
        RUMOR_TRY(rumor_layouts_check_replicas(cluster, spec->workers / cluster->shard_count, err));
        RUMOR_TRY(spec->workers < old->workers ? check_shrink(cluster, spec->workers, err)
                                               : RUMOR_OK);
        rumor_wording_format(change, "the job was resized from %u to %u workers", old->workers,
                             spec->workers);
        note_change(cluster, true, change);
        rumor_tally_resize(cluster);
        remove_ranks(cluster, spec->workers);
    }
    if (!is_same_message(cluster, spec->topology, old->topology)) {
        rumor_wording_format(change, "the graph is now %s (peers: %u)", spec->topology->graph,
                             spec->topology->peers);
        note_change(cluster, true, change);
    }
    if (spec->lr_scale != old->lr_scale) {
        rumor_wording_format(change, "lrScale is now %g", spec->lr_scale);
        note_change(cluster, false, change);
        rumor_journal_wake_all(cluster);
    }
    if (has_new_sync) {
        rumor_wording_format(change, "sync.algorithm is to be %s", spec->sync->algorithm);
        note_change(cluster, true, change);
        cluster->steering.knowledge = UNPROBED;
    }
    if (!adopt_spec(cluster, spec)) {
        cluster->out_of_memory = true;
        return rumor_fail_memory(err, "the job");
    }
    const Rumor__V1__GroupSpec *group = cluster->spec->sync->group;
    if (cluster->replica_count % (group->size * group->stride) != 0) {
        rumor_epoch_close(cluster, "the groups no longer fit");
        rumor_steering_review(cluster);
    }
    if (cluster->present == spec->workers) {
        rumor_join_settle_all(cluster);
    }
    return RUMOR_OK;
}
