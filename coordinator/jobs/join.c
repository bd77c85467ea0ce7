/* Giving a worker a rank, or the reason why it gets none. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/jobs/holders.h"

enum {
    /* An occupant's last words may still be on their way when its replacement first asks. */
    LAST_WORDS_MS = 250,
    SHORTEST_ASK_AGAIN_MS = 160,
};

static rumor_status check_request(const Rumor__V1__JoinRequest *request, rumor_error *err)
{
    size_t id_length = request->identity ? strlen(request->identity->worker_id) : 0;
    if (id_length == 0 || id_length >= ID_BYTES) {
        return rumor_fail(err, RUMOR_INVALID, "identity.workerId: must have 1 to %d bytes",
                          ID_BYTES - 1);
    }
    if (strlen(request->host) >= HOST_BYTES) {
        return rumor_fail(err, RUMOR_INVALID, "host: must have at most %d bytes", HOST_BYTES - 1);
    }
    return RUMOR_OK;
}

static bool offers(const Rumor__V1__JoinRequest *request, const char *backend)
{
    for (size_t i = 0; i < request->n_backends; i++) {
        if (strcmp(request->backends[i], backend) == 0) {
            return true;
        }
    }
    return false;
}

static const char *backend_for(const rumor_cluster *cluster, const Rumor__V1__JoinRequest *request)
{
    if (cluster->backend[0]) {
        return cluster->backend;
    }
    if (strcmp(cluster->spec->device, "auto") != 0) {
        return cluster->spec->device;
    }
    return offers(request, "cuda") || offers(request, "unusable-cuda") ? "cuda" : "cpu";
}

/* Whether `occupant` has been heard from since this worker first asked for a rank that is taken. */
static bool outlives_claim(rumor_cluster *cluster, const struct member *occupant, const char *id)
{
    uint64_t hash = rumor_table_hash(id);
    for (size_t i = 0; i < CLAIM_SLOTS; i++) {
        if (cluster->claims[i].id_hash == hash) {
            return occupant->heard_ms > cluster->claims[i].since_ms + LAST_WORDS_MS;
        }
    }
    uint32_t slot = cluster->next_claim++ % CLAIM_SLOTS;
    cluster->claims[slot].id_hash = hash;
    cluster->claims[slot].since_ms = cluster->now_ms;
    return false;
}

static uint32_t lowest_free_rank(rumor_cluster *cluster)
{
    while (is_present(cluster->members[cluster->lowest_free])) {
        cluster->lowest_free++;
    }
    return cluster->lowest_free;
}

static rumor_status pick_rank(rumor_cluster *cluster, const Rumor__V1__JoinRequest *request,
                              uint32_t *out, rumor_error *err)
{
    uint32_t workers = cluster->spec->workers;
    if (cluster->present == workers) {
        if (outlives_claim(cluster, TAILQ_FIRST(&cluster->leases), request->identity->worker_id)) {
            return rumor_fail(err, RUMOR_EXHAUSTED,
                              "job %s already has all of its %u workers; raise `workers` first",
                              cluster->spec->name, workers);
        }
        return rumor_fail(err, RUMOR_UNAVAILABLE, "all %u ranks of job %s are taken for now",
                          workers, cluster->spec->name);
    }
    *out = lowest_free_rank(cluster);
    /* A replacement keeps its host's ranks together by taking one that was lost there. */
    for (uint32_t rank = *out; rank < workers && cluster->members[rank]; rank++) {
        const struct member *last = cluster->members[rank];
        if (last->gone[0] && strcmp(last->host, request->host) == 0) {
            *out = rank;
            break;
        }
    }
    return RUMOR_OK;
}

static bool brings_last_copy(const rumor_cluster *cluster, const Rumor__V1__JoinRequest *request)
{
    return request->standing && request->standing->holding &&
           !rumor_holders_best(cluster, rumor_shard_of(cluster->spec->grid, request->rank));
}

static rumor_status claim_rank(rumor_cluster *cluster, const Rumor__V1__JoinRequest *request,
                               rumor_error *err)
{
    uint32_t rank = request->rank;
    if (rank >= cluster->spec->workers) {
        return rumor_fail(err, RUMOR_INVALID, "rank %u is out of range: job %s has ranks 0 to %u",
                          rank, cluster->spec->name, cluster->spec->workers - 1);
    }
    struct member *occupant = cluster->members[rank];
    if (!is_present(occupant)) {
        return RUMOR_OK;
    }
    if (!occupant->record.settled && cluster->present < cluster->spec->workers) {
        uint32_t vacant = lowest_free_rank(cluster);
        rumor_roster_lift(cluster, occupant);
        rumor_roster_place(cluster, occupant, vacant);
        rumor_journal_save(cluster, occupant);
        return RUMOR_OK;
    }
    if (brings_last_copy(cluster, request)) {
        rumor_roster_drop(cluster, occupant, "evicted",
                          "the rank's earlier worker came back with the last copy of the state");
        return RUMOR_OK;
    }
    if (!occupant->record.leaving &&
        outlives_claim(cluster, occupant, request->identity->worker_id)) {
        return rumor_fail(err, RUMOR_EXISTS,
                          "rank %u of job %s is held by pid %u on %s, which is alive", rank,
                          cluster->spec->name, occupant->record.pid, occupant->host);
    }
    return rumor_fail(err, RUMOR_UNAVAILABLE,
                      "rank %u of job %s is held by pid %u on %s until its lease runs out", rank,
                      cluster->spec->name, occupant->record.pid, occupant->host);
}

static int by_host(const void *left, const void *right)
{
    const struct member *first = *(struct member *const *)left;
    const struct member *second = *(struct member *const *)right;
    int order = strverscmp(first->host, second->host);
    if (order == 0) {
        order = (first->record.pid > second->record.pid) - (first->record.pid < second->record.pid);
    }
    return order ? order : strcmp(first->id, second->id);
}

bool rumor_join_settle_all(rumor_cluster *cluster)
{
    rumor_arena scratch = {0};
    struct member **waiting = JOBS_NEW(cluster, &scratch, struct member *, cluster->present);
    size_t count = 0;
    for (uint32_t rank = 0; waiting && rank < cluster->spec->workers; rank++) {
        struct member *member = cluster->members[rank];
        if (is_present(member) && !member->record.settled) {
            waiting[count++] = member;
            rumor_roster_lift(cluster, member);
        }
    }
    if (count > 0) {
        qsort(waiting, count, sizeof(void *), by_host);
    }
    for (size_t i = 0; i < count; i++) {
        rumor_roster_place(cluster, waiting[i], lowest_free_rank(cluster));
        rumor_roster_settle(cluster, waiting[i]);
    }
    rumor_arena_free(&scratch);
    return count > 0;
}

/* A process that joins again under a new id keeps its GPU and the work that it has done. */
static void inherit(rumor_cluster *cluster, const char *previous_id,
                    Rumor__V1__MemberRecord *record)
{
    struct member *last = cluster->members[record->rank];
    if (!last || strcmp(last->id, previous_id) != 0) {
        record->tallied_before = *previous_id != '\0';
        return;
    }
    record->gpu = last->record.gpu;
    record->shares_gpu = last->record.shares_gpu;
    record->steps = last->record.steps;
    record->samples = last->record.samples;
    record->tallied_before = last->record.tallied_before;
    last->record.steps = last->record.samples = 0;
    last->is_no_loss = true;
}

static rumor_status admit(rumor_cluster *cluster, const Rumor__V1__JoinRequest *request,
                          struct member **out, rumor_error *err)
{
    const char *backend = backend_for(cluster, request);
    if (!offers(request, backend)) {
        return rumor_fail(err, RUMOR_INVALID, "job %s runs on %s, which this worker does not have",
                          cluster->spec->name, backend);
    }
    Rumor__V1__MemberRecord record = RUMOR__V1__MEMBER_RECORD__INIT;
    record.rank = request->rank;
    record.worker_id = request->identity->worker_id;
    record.host = request->host;
    record.pid = request->pid;
    record.process_id = request->process_id;
    rumor_status claim = request->has_rank_case ? claim_rank(cluster, request, err) : RUMOR_OK;
    bool takes_any = !request->has_rank_case ||
                     (request->rank_is_wish && (claim == RUMOR_EXISTS || claim == RUMOR_INVALID));
    RUMOR_TRY(takes_any ? pick_rank(cluster, request, &record.rank, err) : claim);
    inherit(cluster, request->previous_worker_id, &record);
    struct member *member = *out = rumor_roster_add(cluster, &record);
    if (!member) {
        return rumor_fail_memory(err, "a member");
    }
    if (!cluster->backend[0]) {
        snprintf(cluster->backend, sizeof cluster->backend, "%s", backend);
        cluster->journal.cluster = true;
    }
    rumor_journal_save(cluster, member);
    rumor_review_soon(cluster, "rank %u joined", record.rank);
    rumor_standing_absorb(cluster, member, request->standing);
    member->failure_epoch = member->standing.seen_epoch;

    bool ordering = cluster->record.phase == PENDING && !cluster->overdue;
    if (request->has_rank_case || !ordering) {
        rumor_roster_settle(cluster, member);
    }
    if (ordering && cluster->present == cluster->spec->workers) {
        rumor_join_settle_all(cluster);
    }
    return RUMOR_OK;
}

static rumor_status admit_or_refuse(rumor_cluster *cluster, const Rumor__V1__JoinRequest *request,
                                    struct member **out, rumor_error *err)
{
    struct member *previous = rumor_roster_find(cluster, request->previous_worker_id);
    if (previous) {
        rumor_roster_drop(cluster, previous, "lost", "it is joining again under a new id");
    }
    rumor_error refusal = {0};
    rumor_status status = admit(cluster, request, out, &refusal);
    if (status == RUMOR_OK) {
        return RUMOR_OK;
    }
    if (status != RUMOR_UNAVAILABLE) {
        rumor_journal_event(cluster, "refused", request->has_rank_case ? request->rank : NO_RANK,
                            NO_RANK, "pid %u on %s was refused: %s", request->pid, request->host,
                            refusal.message);
    }
    return rumor_fail(err, status, "%s", refusal.message);
}

static bool welcome(const rumor_cluster *cluster, const struct member *member, rumor_arena *arena,
                    Rumor__V1__JoinResponse *response)
{
    response->settled = member->record.settled;
    if (!response->settled) {
        /* A millisecond for each worker keeps the coordinator's load the same at any size. */
        response->ask_again_ms =
            (uint32_t)RUMOR_MIN(rumor_cluster_poll_ms(cluster),
                                RUMOR_MAX(cluster->spec->workers, SHORTEST_ASK_AGAIN_MS));
        return true;
    }
    Rumor__V1__JobSpec spec = *cluster->spec;
    Rumor__V1__TopologySpec topology = *spec.topology;
    topology.n_rounds = 0;
    spec.topology = &topology;
    response->spec = rumor_message_copy(arena, &spec);
    response->rank = member->record.rank;
    response->backend = rumor_arena_strdup(arena, cluster->backend);
    response->host_workers = rumor_roster_host_workers(cluster, member);
    response->host_index = member->record.host_index;
    return response->spec && response->backend;
}

static bool was_removed(const rumor_cluster *cluster, const Rumor__V1__JoinRequest *request)
{
    return request->previous_worker_id[0] && request->has_rank_case &&
           request->rank >= cluster->spec->workers;
}

static bool turn_away(const rumor_cluster *cluster, rumor_arena *arena,
                      Rumor__V1__JoinResponse *response)
{
    if (rumor_cluster_has_ended(cluster)) {
        response->ended = rumor_arena_strdup(arena, rumor_cluster_state(cluster));
        response->reason = rumor_arena_strdup(arena, cluster->reason);
        response->mean_epoch = cluster->record.mean_epoch;
    } else {
        response->ended = rumor_arena_strdup(arena, "removed");
        response->reason = rumor_arena_printf(arena, "job %s was resized to %u workers",
                                              cluster->spec->name, cluster->spec->workers);
    }
    return response->ended && response->reason;
}

rumor_status rumor_cluster_join(rumor_cluster *cluster, const Rumor__V1__JoinRequest *request,
                                int64_t now_ms, rumor_arena *arena, Rumor__V1__JoinResponse **out,
                                rumor_error *err)
{
    RUMOR_TRY(check_request(request, err));
    *out = rumor_message_new(arena, &rumor__v1__join_response__descriptor);
    if (!*out) {
        return rumor_fail_memory(err, "a response");
    }
    rumor_roster_expire(cluster, now_ms);
    (*out)->has_started = cluster->record.epoch > 0;
    if (rumor_cluster_has_ended(cluster) || was_removed(cluster, request)) {
        return turn_away(cluster, arena, *out) ? RUMOR_OK : rumor_fail_memory(err, "a response");
    }

    const char *id = request->identity->worker_id;
    struct member *member = NULL;
    uint32_t rank;
    RUMOR_TRY(rumor_table_get(&cluster->ranks_by_id, id, &rank)
                  ? rumor_roster_hear(cluster, id, now_ms, &member, err)
                  : admit_or_refuse(cluster, request, &member, err));
    return welcome(cluster, member, arena, *out) ? RUMOR_OK : rumor_fail_memory(err, "a response");
}
