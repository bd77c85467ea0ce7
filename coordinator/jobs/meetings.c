/* A program's own collectives: taking workers' calls, and deciding each meeting once. */
#include "coordinator/jobs/meetings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_NAMED_RANKS = 8 };

static void end_call(struct caller *caller)
{
    rumor_arena_free(&caller->arena);
    caller->occasion = NULL;
    caller->part = (ProtobufCBinaryData){0};
}

static void forget_call(struct caller *caller)
{
    end_call(caller);
    rumor_records_release(caller->answer);
    caller->answer = NULL;
}

void rumor_meetings_free(rumor_cluster *cluster)
{
    struct meetings *meetings = cluster->meetings;
    if (!meetings) {
        return;
    }
    for (uint32_t rank = 0; rank < meetings->capacity; rank++) {
        forget_call(&meetings->callers[rank]);
    }
    rumor_records_clear(meetings);
    free(meetings->callers);
    free(meetings);
    cluster->meetings = NULL;
}

static bool reserve(rumor_cluster *cluster, uint64_t fresh_memory)
{
    struct meetings *meetings = cluster->meetings;
    if (!meetings) {
        meetings = cluster->meetings = calloc(1, sizeof *meetings);
        if (!meetings) {
            return false;
        }
        meetings->memory = fresh_memory;
        meetings->since_ms = cluster->now_ms;
        TAILQ_INIT(&meetings->lasting.queue);
        TAILQ_INIT(&meetings->recent.queue);
    }
    if (!meetings->callers || meetings->capacity < cluster->capacity) {
        struct caller *more = reallocarray(meetings->callers, cluster->capacity, sizeof *more);
        if (!more) {
            return false;
        }
        memset(more + meetings->capacity, 0,
               (cluster->capacity - meetings->capacity) * sizeof *more);
        meetings->callers = more;
        meetings->capacity = cluster->capacity;
    }
    return true;
}

/* Such as "ranks 1, 2". */
static void name_ranks(const rumor_cluster *cluster, uint32_t host, enum role_in_meeting role,
                       char text[REASON_BYTES])
{
    char list[REASON_BYTES] = "";
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        if (rumor_meeting_role(cluster, host, rank) == role && count++ < MOST_NAMED_RANKS) {
            size_t used = strlen(list);
            snprintf(list + used, sizeof list - used, "%s%u", used ? ", " : "", rank);
        }
    }
    rumor_wording_format(text, "%s %s%s", count == 1 ? "rank" : "ranks", list,
                         count > MOST_NAMED_RANKS ? " and more" : "");
}

static void name_moment(const Rumor__V1__Whereabouts *at, char text[REASON_BYTES])
{
    if (at->step == STOPPED_STEP) {
        rumor_wording_format(text, "after the last step");
    } else if (at->stage == STAGE(TRAINING)) {
        bool is_before = at->moment == RUMOR__V1__MOMENT__MOMENT_BEFORE_UPDATE;
        rumor_wording_format(text, "%s the update of step %u", is_before ? "before" : "after",
                             at->step);
    } else if (at->stage == STAGE(LOADING)) {
        rumor_wording_format(text, "before joining");
    } else {
        rumor_wording_format(
            text, "%s", at->stage == STAGE(JOINED) ? "before the first step" : "after the end");
    }
}

/* Why the calls of those present make no meeting, or "". */
static char *find_refusal(rumor_cluster *cluster, uint32_t host, const Rumor__V1__Outcome *outcome,
                          bool was_skipped, rumor_arena *arena)
{
    const Rumor__V1__Occasion *own = outcome->occasion;
    char when[REASON_BYTES];
    name_moment(own->at, when);
    for (size_t i = 0; i < outcome->n_present; i++) {
        uint32_t rank = outcome->present[i]->rank;
        const Rumor__V1__Occasion *other = cluster->meetings->callers[rank].occasion;
        bool has_same_ranks = rumor_occasions_share_ranks(own, other);
        if (!has_same_ranks || strcmp(own->name, other->name) != 0) {
            return rumor_arena_printf(arena, "%s, rank %u called %s, but rank %u called %s%s", when,
                                      host, own->name, rank, other->name,
                                      has_same_ranks ? "" : " among other ranks");
        }
    }
    if (!was_skipped) {
        return "";
    }
    char callers[REASON_BYTES];
    char others[REASON_BYTES];
    name_ranks(cluster, host, PRESENT, callers);
    name_ranks(cluster, host, SKIPPED, others);
    return rumor_arena_printf(arena, "%s, %s called %s, but %s went on without that call", when,
                              callers, own->name, others);
}

static void answer(rumor_cluster *cluster, uint32_t rank, struct record *record)
{
    struct caller *caller = &cluster->meetings->callers[rank];
    record->holders++;
    forget_call(caller);
    caller->answer = record;
    rumor_rank_set_add(&cluster->journal.woken, rank);
}

typedef struct {
    uint32_t of_role[SKIPPED + 1];
    bool is_alone; /* the host meets nobody */
} head_count;

static void decide(rumor_cluster *cluster, uint32_t host, const head_count *heads)
{
    struct meetings *meetings = cluster->meetings;
    const Rumor__V1__Occasion *occasion = meetings->callers[host].occasion;
    rumor_arena arena = {0};
    Rumor__V1__Outcome outcome = RUMOR__V1__OUTCOME__INIT;
    outcome.number = meetings->last_number + 1;
    outcome.occasion = (Rumor__V1__Occasion *)occasion;
    outcome.present =
        rumor_message_array(&arena, &rumor__v1__attendance__descriptor, heads->of_role[PRESENT]);
    for (uint32_t rank = 0; outcome.present && rank < cluster->spec->workers; rank++) {
        if (heads->is_alone ? rank == host : rumor_meeting_role(cluster, host, rank) == PRESENT) {
            Rumor__V1__Attendance *one = outcome.present[outcome.n_present++];
            one->rank = rank;
            one->caller = meetings->callers[rank].number;
            one->serial = meetings->callers[rank].serial;
            one->part = meetings->callers[rank].part;
        }
    }
    outcome.refusal = find_refusal(cluster, host, &outcome, heads->of_role[SKIPPED] > 0, &arena);
    struct record *record = NULL;
    if (rumor_jobs_checked(cluster, outcome.present) &&
        rumor_jobs_checked(cluster, outcome.refusal)) {
        outcome.is_lasting = is_before_training(occasion) && !occasion->needs_all &&
                             !occasion->follows && !*outcome.refusal && !heads->of_role[PASSED];
        record = rumor_records_make(cluster, &outcome);
    }
    if (record && !heads->is_alone) {
        rumor_records_keep(meetings, record);
    }
    for (size_t i = 0; record && i < outcome.n_present; i++) {
        answer(cluster, outcome.present[i]->rank, record);
    }
    rumor_arena_free(&arena);
}

/* The others have passed this call, and no record of it is left. Nobody is present in the outcome,
 * so that the host cannot take its own data for their result. */
static void turn_away(rumor_cluster *cluster, uint32_t host)
{
    Rumor__V1__Outcome outcome = RUMOR__V1__OUTCOME__INIT;
    outcome.number = cluster->meetings->last_number + 1;
    outcome.occasion = (Rumor__V1__Occasion *)cluster->meetings->callers[host].occasion;
    struct record *record = rumor_records_make(cluster, &outcome);
    if (record) {
        answer(cluster, host, record);
    }
}

/* A job may start with fewer workers than it has ranks, so its first meetings leave it the time. */
static void consider_giving_up(rumor_cluster *cluster, const struct caller *host)
{
    cluster->meetings->gave_up_on_missing |=
        cluster->record.phase == PENDING && cluster->present < cluster->spec->workers &&
        cluster->present >= cluster->spec->min_workers &&
        (cluster->overdue || cluster->now_ms - host->called_ms > cluster->join_ms / 2);
}

/* In lock step, a step that its source has not begun when the epoch ends is taken again. Until then
 * it must run on something. */
static struct record *find_makeshift(const rumor_cluster *cluster, uint32_t host)
{
    const struct caller *caller = &cluster->meetings->callers[host];
    const Rumor__V1__Occasion *occasion = caller->occasion;
    bool is_relayed = caller->part.len == 0;
    if (!occasion->at->in_lock_step || !occasion->has_source_case || !is_relayed ||
        occasion->at->stage != STAGE(TRAINING) || occasion->source >= cluster->spec->workers) {
        return NULL;
    }
    const struct caller *source = rumor_meeting_caller(cluster, occasion->source);
    return source && source->at.is_catching_up && source->at.epoch == occasion->at->epoch &&
                   source->at.step < occasion->at->step
               ? rumor_records_alike(cluster->meetings, occasion)
               : NULL;
}

static bool is_held_again(const rumor_cluster *cluster, uint32_t host,
                          const Rumor__V1__Outcome *earlier)
{
    for (size_t i = 0; i < earlier->n_present; i++) {
        uint32_t rank = earlier->present[i]->rank;
        if (rank != host && rank < cluster->spec->workers &&
            rumor_meeting_role(cluster, host, rank) == PRESENT) {
            return true;
        }
    }
    return false;
}

static void try_to_decide(rumor_cluster *cluster, uint32_t host)
{
    struct meetings *meetings = cluster->meetings;
    const struct caller *caller = rumor_meeting_caller(cluster, host);
    if (!caller || !caller->occasion || host >= cluster->spec->workers) {
        return;
    }
    const Rumor__V1__Occasion *occasion = caller->occasion;
    head_count heads = {.is_alone = occasion->at->is_warming_up && !occasion->needs_all};
    struct record *missed = heads.is_alone ? rumor_records_alike(meetings, occasion)
                                           : rumor_records_missed(meetings, caller);
    /* Only a step can be taken again, and only in a later epoch. */
    bool is_final = missed && (occasion->at->stage != STAGE(TRAINING) || occasion->follows ||
                               missed->outcome->occasion->at->epoch >= occasion->at->epoch);
    consider_giving_up(cluster, caller);
    for (uint32_t rank = 0; !heads.is_alone && !is_final && rank < cluster->spec->workers; rank++) {
        enum role_in_meeting role = rumor_meeting_role(cluster, host, rank);
        if (role == AWAITED) {
            meetings->callers[rank].holds_up = host;
            return;
        }
        heads.of_role[role]++;
    }
    bool is_late =
        missed && (heads.is_alone || is_final || !is_held_again(cluster, host, missed->outcome));
    struct record *known = is_late ? missed : find_makeshift(cluster, host);
    if (known) {
        answer(cluster, host, known);
        return;
    }
    if (is_before_training(occasion) && !occasion->follows && heads.of_role[PASSED] > 0 &&
        heads.of_role[SKIPPED] == 0) {
        turn_away(cluster, host);
        return;
    }
    heads.of_role[PRESENT] += heads.is_alone;
    decide(cluster, host, &heads);
}

static void take_call(rumor_cluster *cluster, struct caller *caller,
                      const Rumor__V1__MeetRequest *request)
{
    forget_call(caller);
    caller->serial = request->serial;
    caller->called_ms = cluster->now_ms;
    uint8_t *part = JOBS_NEW(cluster, &caller->arena, uint8_t, request->part.len + 1);
    if (part) {
        if (request->part.len > 0) {
            memcpy(part, request->part.data, request->part.len);
        }
        caller->part = (ProtobufCBinaryData){request->part.len, part};
        caller->occasion =
            rumor_jobs_checked(cluster, rumor_message_copy(&caller->arena, request->occasion));
    }
}

static void hear(rumor_cluster *cluster, struct caller *caller,
                 const Rumor__V1__MeetRequest *request)
{
    static const Rumor__V1__Whereabouts blank = RUMOR__V1__WHEREABOUTS__INIT;
    if (caller->number != request->caller) {
        forget_call(caller);
        *caller = (struct caller){.number = request->caller, .holds_up = caller->holds_up};
    }
    snprintf(caller->worker_id, sizeof caller->worker_id, "%s", request->identity->worker_id);
    caller->heard_ms = cluster->now_ms;
    if (request->sequence >= caller->sequence) {
        caller->sequence = request->sequence;
        caller->at = *request->at;
        caller->at.base = blank.base;
        caller->has_closed = request->closes;
        if (request->serial != caller->serial) {
            forget_call(caller);
        }
    }
    if (request->occasion && request->serial > caller->serial) {
        take_call(cluster, caller, request);
    }
}

static bool all_have_closed(const rumor_cluster *cluster)
{
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        const struct caller *caller = rumor_meeting_caller(cluster, rank);
        if (caller && !caller->has_closed) {
            return false;
        }
    }
    return true;
}

rumor_status rumor_cluster_meet(rumor_cluster *cluster, const Rumor__V1__MeetRequest *request,
                                uint64_t fresh_memory, int64_t now_ms, uint32_t *rank,
                                rumor_error *err)
{
    struct member *member;
    rumor_roster_expire(cluster, now_ms);
    RUMOR_TRY(rumor_roster_get(cluster, request->identity->worker_id, &member, err));
    RUMOR_TRY(rumor_meeting_check(request, err));
    if (!reserve(cluster, fresh_memory)) {
        return rumor_fail_memory(err, "a job's meetings");
    }
    *rank = member->record.rank;
    struct meetings *meetings = cluster->meetings;
    if (request->memory != meetings->memory) {
        return RUMOR_OK;
    }
    for (size_t i = 0; i < request->n_remembered; i++) {
        rumor_records_recall(cluster, request->remembered[i]);
    }
    struct caller *caller = &meetings->callers[*rank];
    hear(cluster, caller, request);
    caller->was_away = member->standing.activity == AWAY;
    uint32_t waiting = caller->holds_up;
    caller->holds_up = NO_RANK;
    try_to_decide(cluster, *rank);
    if (waiting != NO_RANK && waiting != *rank) {
        try_to_decide(cluster, waiting);
    }
    if (request->closes && rumor_cluster_has_ended(cluster) && all_have_closed(cluster)) {
        rumor_records_clear(meetings);
    }
    return RUMOR_OK;
}

/* One that has closed its world, as after the finish, has only ended before the others. */
static bool is_missing(const rumor_cluster *cluster, uint32_t rank)
{
    const struct caller *caller = rumor_meeting_caller(cluster, rank);
    return rumor_meeting_is_gone(cluster, rank) && !(caller && caller->has_closed);
}

static void find_missing_companion(const rumor_cluster *cluster,
                                   const Rumor__V1__MeetRequest *request,
                                   Rumor__V1__MeetResponse *response)
{
    for (size_t i = 0; i < request->n_companions && !response->is_replaced; i++) {
        const Rumor__V1__Attendance *companion = request->companions[i];
        if (companion->rank >= cluster->spec->workers) {
            continue;
        }
        uint64_t number = cluster->meetings->callers[companion->rank].number;
        response->is_replaced = number != 0 && number != companion->caller;
        if (response->is_replaced || is_missing(cluster, companion->rank)) {
            response->has_missing_case = RUMOR__V1__MEET_RESPONSE__HAS_MISSING_MISSING_COMPANION;
            response->missing_companion = companion->rank;
        }
    }
}

rumor_status rumor_cluster_meeting(const rumor_cluster *cluster,
                                   const Rumor__V1__MeetRequest *request, bool is_due,
                                   rumor_arena *arena, Rumor__V1__MeetResponse **out,
                                   rumor_error *err)
{
    *out = NULL;
    struct member *member;
    RUMOR_TRY(rumor_roster_get(cluster, request->identity->worker_id, &member, err));
    const struct meetings *meetings = cluster->meetings;
    uint32_t rank = member->record.rank;
    if (!meetings || meetings->capacity < cluster->capacity) {
        return rumor_fail(err, RUMOR_UNAVAILABLE, "the job has changed; ask again");
    }
    const struct caller *caller = &meetings->callers[rank];
    Rumor__V1__MeetResponse response = RUMOR__V1__MEET_RESPONSE__INIT;
    char awaited[REASON_BYTES] = "";
    response.memory = meetings->memory;
    response.awaited = awaited;
    find_missing_companion(cluster, request, &response);
    response.has_call = request->serial != 0 && caller->number == request->caller &&
                        caller->serial == request->serial && (caller->occasion || caller->answer);
    bool is_wanted = response.has_call && request->waits;
    if (is_wanted && caller->answer) {
        response.outcome = caller->answer->outcome;
    } else if (is_wanted && !is_due) {
        return RUMOR_OK;
    } else if (is_wanted) {
        name_ranks(cluster, rank, AWAITED, awaited);
        response.must_serve = rumor_meeting_needs_host(cluster, rank);
    }
    *out = rumor_message_copy(arena, &response);
    return *out ? RUMOR_OK : rumor_fail_memory(err, "an answer");
}
