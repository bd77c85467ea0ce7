/* The control thread: one call to the coordinator after another. */
#include <string.h>

#include "common/clock.h"
#include "worker/control/internal.h"

typedef enum { HEARTBEAT, FLUSH, REPORT, ENTER } call_kind;

typedef struct {
    call_kind kind;
    uint32_t known_version;
    rumor_link_state link;
    Rumor__V1__Identity *identity;
    Rumor__V1__Standing *standing;
} next_call;

/* With the mutex held. */
static void watch_link(rumor_control *control, const rumor_link_state *link)
{
    if (link->epoch != control->epoch || link->epoch == 0 || control->epoch_is_broken) {
        return;
    }
    if (link->phase == RUMOR_LINK_FAILED) {
        rumor_control_note_failure(control, link->failed_peer, link->failure.message);
        control->unreached = link->unreached;
    } else if (link->phase == RUMOR_LINK_UP && control->standing.up_epoch != link->epoch) {
        control->standing.up_epoch = link->epoch;
        control->has_news = true;
        rumor_control_announce(control);
    }
}

static next_call choose_call(rumor_control *control, rumor_arena *arena)
{
    next_call call = {.kind = HEARTBEAT};
    pthread_mutex_lock(&control->mutex);
    rumor_link_get_state(control->seat.link, &call.link);
    watch_link(control, &call.link);
    bool is_ready = control->epoch != 0 && call.link.epoch == control->epoch &&
                    call.link.phase == RUMOR_LINK_READY;
    if (control->has_news) {
        call.kind = control->flushes_meter ? FLUSH : REPORT;
    } else if (is_ready && control->assigned_epoch != control->epoch) {
        call.kind = ENTER;
    } else if (control->turns.has_news) {
        call.kind = FLUSH;
    }
    call.identity = rumor_identity_build(control, arena);
    call.standing = rumor_standing_build(control, arena);
    control->in_long_poll = call.kind == HEARTBEAT || call.kind == ENTER;
    control->turns.has_news = false;
    control->has_news = false;
    control->flushes_meter = false;
    call.known_version = control->version;
    pthread_mutex_unlock(&control->mutex);
    return call;
}

static rumor_status report(rumor_control *control, const next_call *call, rumor_arena *arena,
                           Rumor__V1__Directive **directive, rumor_error *err)
{
    Rumor__V1__ReportRequest at_once = RUMOR__V1__REPORT_REQUEST__INIT;
    Rumor__V1__HeartbeatRequest poll = RUMOR__V1__HEARTBEAT_REQUEST__INIT;
    at_once.identity = poll.identity = call->identity;
    at_once.standing = poll.standing = call->standing;
    bool is_poll = call->kind != REPORT;
    if (is_poll) {
        /* Any other version is answered at once. */
        poll.known_version = call->kind == FLUSH ? ~call->known_version : call->known_version;
        poll.metrics = rumor_meter_read(control->meter, control->seat.link, arena);
    }
    Rumor__V1__DirectiveResponse *response = NULL;
    RUMOR_TRY(rumor_client_call(control->client, is_poll ? "Heartbeat" : "Report",
                                is_poll ? (void *)&poll : (void *)&at_once,
                                rumor_control_call_timeout_ms(control), arena, &response, err));
    *directive = response->directive;
    return RUMOR_OK;
}

static rumor_status open_link(rumor_control *control, const Rumor__V1__Assignment *assignment,
                              rumor_error *err)
{
    RUMOR_TRY(rumor_meter_begin_epoch(control->meter, assignment, err));
    pthread_mutex_lock(&control->mutex);
    rumor_arena_free(&control->assignment_arena);
    control->assignment = rumor_message_copy(&control->assignment_arena, assignment);
    control->assigned_epoch = assignment->epoch;
    control->sync_is_automatic = assignment->sync_is_automatic;
    bool is_kept = control->assignment != NULL;
    pthread_mutex_unlock(&control->mutex);
    return is_kept ? rumor_link_open(control->seat.link, assignment, err)
                   : rumor_fail_memory(err, "an epoch's assignment");
}

static rumor_status enter(rumor_control *control, next_call *call, rumor_arena *arena,
                          Rumor__V1__Directive **directive, rumor_error *err)
{
    Rumor__V1__EnterEpochRequest request = RUMOR__V1__ENTER_EPOCH_REQUEST__INIT;
    request.identity = call->identity;
    request.standing = call->standing;
    request.epoch = call->link.epoch;
    request.address = call->link.address;
    request.machine = control->settings.machine;
    Rumor__V1__EnterEpochResponse *response = NULL;
    RUMOR_TRY(rumor_client_call(control->client, "EnterEpoch", &request,
                                rumor_control_call_timeout_ms(control), arena, &response, err));
    *directive = response->directive;
    atomic_store(&control->host_workers, response->host_workers);
    return response->assignment ? open_link(control, response->assignment, err) : RUMOR_OK;
}

static rumor_status obey(rumor_control *control, const Rumor__V1__Directive *directive,
                         rumor_error *err)
{
    pthread_mutex_lock(&control->mutex);
    control->version = directive->version;
    control->mean_epoch = directive->mean_epoch;
    control->lr_scale = directive->lr_scale;
    control->leads = directive->leader;
    control->is_first = directive->first;
    control->paused = strcmp(directive->job_state, "paused") == 0;
    control->wants_save = directive->has_save_case != RUMOR__V1__DIRECTIVE__HAS_SAVE__NOT_SET;
    control->save_step = directive->save_step;
    control->traffic_pulse = directive->traffic_pulse;
    control->awaits_choice = directive->awaits_choice;
    control->rest = directive->rest;
    rumor_noting_obey(control, directive);
    rumor_turns_obey(control, directive);
    if (directive->epoch != control->epoch && !control->leaving) {
        control->epoch = directive->epoch;
        control->epoch_is_broken = false;
        if (directive->epoch != 0) {
            control->standing.seen_epoch = directive->epoch;
            control->has_news = true;
        }
        rumor_link_reset(control->seat.link, directive->epoch);
    }
    rumor_control_announce(control);
    pthread_mutex_unlock(&control->mutex);
    return rumor_job_verdict(control, directive->job_state, directive->reason, err);
}

/* One call. *directive is NULL unless it was answered. */
static rumor_status poll_coordinator(rumor_control *control, rumor_arena *arena,
                                     Rumor__V1__Directive **directive, rumor_error *err)
{
    next_call call = choose_call(control, arena);
    rumor_status status = RUMOR_OK;
    if (!call.identity || !call.standing) {
        status = rumor_fail_memory(err, "a heartbeat");
    } else if (call.kind == ENTER) {
        status = enter(control, &call, arena, directive, err);
    } else {
        status = report(control, &call, arena, directive, err);
    }
    pthread_mutex_lock(&control->mutex);
    control->in_long_poll = false;
    if (status == RUMOR_OK) {
        control->answered_ms = rumor_now_ms();
        control->is_refused = false;
    } else {
        control->has_news |= call.kind == REPORT || call.kind == FLUSH;
        control->flushes_meter |= call.kind == FLUSH;
        if (status != RUMOR_INTERRUPTED) {
            control->silence = *err;
        }
    }
    pthread_mutex_unlock(&control->mutex);
    return status;
}

static bool is_stalled(rumor_control *control)
{
    pthread_mutex_lock(&control->mutex);
    bool trains = control->standing.activity == RUMOR__V1__ACTIVITY__ACTIVITY_TRAINING;
    pthread_mutex_unlock(&control->mutex);
    return trains &&
           rumor_control_stalled_seconds(control) >= control->seat.spec->timeouts->stall_seconds;
}

static rumor_status rejoin(rumor_control *control, rumor_arena *arena, rumor_error *err)
{
    rumor_control_drop_epoch(control);
    pthread_mutex_lock(&control->mutex);
    control->leads = control->is_first = false;
    rumor_turns_forfeit(control);
    bool leaving = control->leaving;
    pthread_mutex_unlock(&control->mutex);
    if (leaving) {
        return rumor_fail(err, RUMOR_CANCELLED, "this worker has left the job");
    }
    rumor_control_say(control, "dropped from the job, and joining again: %s", err->message);
    /* While its own code is stuck, it would only be dropped again. */
    for (uint32_t attempt = 0; is_stalled(control);) {
        if (!rumor_control_back_off(control, &attempt)) {
            return rumor_fail(err, RUMOR_CANCELLED, "this worker was closed");
        }
    }
    Rumor__V1__JoinResponse *joined = NULL;
    return rumor_control_join(control, arena, &joined, err);
}

static bool is_closing(rumor_control *control)
{
    pthread_mutex_lock(&control->mutex);
    bool closing = control->closing;
    pthread_mutex_unlock(&control->mutex);
    return closing;
}

void *rumor_control_run(void *argument)
{
    rumor_control *control = argument;
    rumor_arena arena = {0};
    rumor_error problem = {0};
    rumor_status verdict = RUMOR_OK;
    uint32_t failures = 0;
    rumor_status last_failure = RUMOR_OK;
    while (verdict == RUMOR_OK && !is_closing(control)) {
        Rumor__V1__Directive *directive = NULL;
        rumor_status status = poll_coordinator(control, &arena, &directive, &problem);
        if (status == RUMOR_OK) {
            if (failures > 0) {
                rumor_control_say(control, "the coordinator answers again");
            }
            failures = 0;
            verdict = directive ? obey(control, directive, &problem) : RUMOR_OK;
        } else if (status == RUMOR_PRECONDITION) {
            verdict = rejoin(control, &arena, &problem);
        } else if (!rumor_is_unanswered(status) && !rumor_control_outlasts(control, status)) {
            verdict = status;
        } else if (status != RUMOR_INTERRUPTED) {
            if (failures == 0 || rumor_is_unanswered(status) != rumor_is_unanswered(last_failure)) {
                rumor_control_say(control, "going on without the coordinator: %s", problem.message);
            }
            last_failure = status;
            rumor_control_back_off(control, &failures);
        }
        rumor_arena_free(&arena);
    }
    if (verdict != RUMOR_OK) {
        pthread_mutex_lock(&control->mutex);
        control->verdict = problem;
        control->verdict.code = verdict;
        pthread_mutex_unlock(&control->mutex);
        rumor_control_drop_epoch(control);
    }
    return NULL;
}
