/* The desk, served as the real service does it, at the end of an unreliable way. */
#include "tests/unit/sim/sim.h"

enum { HOLD_MS = 250, LATEST_MS = 25, LATEST_ECHO_MS = 800 };

#define IS(request, name)                                                                          \
    (((const ProtobufCMessage *)(request))->descriptor == &rumor__v1__##name##_request__descriptor)

const void *sim_field(const void *message, const char *name)
{
    const ProtobufCMessage *header = message;
    const ProtobufCFieldDescriptor *field =
        protobuf_c_message_descriptor_get_field_by_name(header->descriptor, name);
    return field ? *(const void *const *)((const char *)message + field->offset) : NULL;
}

static int64_t arrival_ms(const sim *self)
{
    return sim_after(1 + (fake_chance(self->trouble) ? fake_below(LATEST_MS) : 0));
}

sim_call *sim_coordinator_send(sim *self, sim_process *process, const void *request,
                               const void *waiter)
{
    sim_call **place = &self->calls;
    while (*place) {
        place = &(*place)->next;
    }
    sim_call *call = *place = calloc(1, sizeof *call);
    call->due_ms = arrival_ms(self);
    call->process = process;
    call->waiter = waiter;
    call->request = rumor_message_copy(&call->arena, request);
    if (self->machines && IS(request, enter_epoch)) {
        ((Rumor__V1__EnterEpochRequest *)call->request)->machine =
            (unsigned char)self->machines[process->rank];
    }
    fake_wake(self);
    return call;
}

static void remove_call(sim_call **place)
{
    sim_call *call = *place;
    *place = call->next;
    rumor_arena_free(&call->arena);
    free(call);
}

void sim_coordinator_forget_calls(sim *self)
{
    while (self->calls) {
        remove_call(&self->calls);
    }
}

static void send_back(const sim *self, sim_call *call)
{
    call->stage = SIM_ANSWERED;
    call->due_ms = arrival_ms(self);
    if (call->waiter) {
        fake_wake(call->waiter);
    }
}

static void turn_away(const sim *self, sim_call *call, rumor_status status, const char *why)
{
    call->response = NULL;
    rumor_error_set(&call->err, status, "%s", why);
    send_back(self, call);
}

static bool is_lost(const sim *self, const sim_call *call)
{
    return fake_now_ms() < call->process->cut_off_ms || fake_chance(self->trouble);
}

static rumor_status join(sim *self, sim_call *call)
{
    Rumor__V1__JoinResponse *response;
    RUMOR_TRY(rumor_cluster_join(self->desk.cluster, call->request, fake_now_ms(), &call->arena,
                                 &response, &call->err));
    response->job_id = rumor_arena_printf(&call->arena, "%032x", self->submissions);
    fake_require(response->ended[0] ||
                 (response->settled && response->rank == call->process->rank));
    call->response = response;
    return RUMOR_OK;
}

static rumor_status hand_over(sim *self, sim_call *call)
{
    rumor_cluster *cluster = self->desk.cluster;
    const void *request = call->request;
    int64_t now_ms = fake_now_ms();
    if (IS(request, join)) {
        return join(self, call);
    }
    if (IS(request, declare)) {
        call->response = rumor_message_new(&call->arena, &rumor__v1__declare_response__descriptor);
        return rumor_cluster_declare(cluster, request, now_ms, &call->err);
    }
    if (IS(request, leave)) {
        Rumor__V1__LeaveResponse *left;
        RUMOR_TRY(rumor_cluster_leave(cluster, request, now_ms, &call->arena, &left, &call->err));
        sim_trace(call->process, "leaves: save %d at step %u, ask again %d", left->save_first,
                  left->save_step, left->ask_again);
        call->response = left;
        return RUMOR_OK;
    }
    if (IS(request, enter_epoch)) {
        return rumor_cluster_enter(cluster, request, now_ms, &call->rank, &call->err);
    }
    fake_require(IS(request, report) || IS(request, heartbeat));
    RUMOR_TRY(rumor_cluster_report(cluster, sim_field(request, "identity"),
                                   sim_field(request, "standing"), sim_field(request, "fatal"),
                                   now_ms, &call->rank, &call->err));
    rumor_cluster_count(cluster, call->rank, sim_field(request, "metrics"));
    return RUMOR_OK;
}

static void note_delivery(sim_call *call)
{
    sim_process *process = call->process;
    const Rumor__V1__Standing *standing = sim_field(call->request, "standing");
    if (standing && standing->sequence >= process->told_sequence) {
        process->told_sequence = standing->sequence;
        process->told_holding = standing->holding;
        process->told_progress = *standing->progress;
        process->told_mixed_epoch = standing->mixed_epoch;
    }
}

/* Returns whether it reached the desk. */
static bool feed(sim *self, sim_call *call)
{
    if (is_lost(self, call)) {
        turn_away(self, call, RUMOR_UNAVAILABLE, "the request was lost");
        return false;
    }
    if (fake_now_ms() < self->refusing_ms) {
        turn_away(self, call, RUMOR_UNAUTHENTICATED, "the token is wrong");
        return false;
    }
    call->stage = SIM_FED;
    if (hand_over(self, call) == RUMOR_OK) {
        note_delivery(call);
    } else {
        call->response = NULL;
        fake_require(IS(call->request, join) || call->err.code == RUMOR_PRECONDITION);
    }
    if (IS(call->request, join)) {
        sim_check_rank(self, call->process);
    }
    if (fake_chance(self->trouble)) {
        sim_call *echo = sim_coordinator_send(self, call->process, call->request, NULL);
        echo->due_ms += fake_below(LATEST_ECHO_MS);
    }
    return true;
}

static bool try_answer(sim *self, sim_call *call, bool is_due)
{
    if (call->response || call->err.code != RUMOR_OK) {
        return true;
    }
    rumor_cluster *cluster = self->desk.cluster;
    const Rumor__V1__Identity *identity = sim_field(call->request, "identity");
    Rumor__V1__Directive *directive;
    if (rumor_cluster_directive(cluster, identity->worker_id, &call->arena, &directive,
                                &call->err) != RUMOR_OK) {
        return true;
    }
    if (!IS(call->request, enter_epoch)) {
        const Rumor__V1__HeartbeatRequest *poll = call->request;
        if (!is_due && IS(poll, heartbeat) && directive->version == poll->known_version) {
            return false;
        }
        Rumor__V1__DirectiveResponse *response = call->response =
            rumor_message_new(&call->arena, &rumor__v1__directive_response__descriptor);
        response->directive = directive;
        return true;
    }
    const Rumor__V1__EnterEpochRequest *entry = call->request;
    Rumor__V1__Assignment *assignment = NULL;
    rumor_cluster_assignment(cluster, identity->worker_id, entry->epoch, &call->arena, &assignment,
                             NULL);
    if (!is_due && !assignment && directive->epoch == entry->epoch) {
        return false;
    }
    if (assignment) {
        sim_check_assignment(self, call->process, assignment);
    }
    Rumor__V1__EnterEpochResponse *response = call->response =
        rumor_message_new(&call->arena, &rumor__v1__enter_epoch_response__descriptor);
    response->directive = directive;
    response->assignment = assignment;
    response->host_workers = rumor_cluster_host_workers(cluster, identity->worker_id);
    return true;
}

/* A parked poll is looked at only when its rank is woken or its time is up. */
static void answer(sim *self, sim_call *call)
{
    bool is_fresh = call->stage == SIM_FED;
    bool is_woken = is_fresh || self->desk.woken[call->rank];
    bool is_due = is_fresh ? call->rank >= self->desk.spec->workers : fake_now_ms() >= call->due_ms;
    if (!is_woken && !is_due) {
        return;
    }
    fake_require(is_woken || !try_answer(self, call, false));
    if (!try_answer(self, call, is_due)) {
        call->due_ms = is_fresh ? sim_after(HOLD_MS) : call->due_ms;
        call->stage = SIM_PARKED;
    } else if (is_lost(self, call)) {
        turn_away(self, call, RUMOR_UNAVAILABLE, "the answer was lost");
    } else {
        send_back(self, call);
    }
}

static void commit(sim *self)
{
    bool had_ended = rumor_cluster_has_ended(self->desk.cluster);
    size_t told = self->desk.event_count;
    desk_commit(&self->desk);
    for (; told < self->desk.event_count; told++) {
        sim_trace(NULL, "%s: %s", self->desk.events[told]->kind, self->desk.events[told]->message);
    }
    if (!had_ended && rumor_cluster_has_ended(self->desk.cluster) &&
        strstr(desk_job(&self->desk).reason, "no worker holds")) {
        fake_require(!sim_state_is_known(self));
    }
}

static void serve(sim *self)
{
    bool has_work = fake_now_ms() >= self->desk.deadline_ms;
    for (sim_call *call = self->calls; call; call = call->next) {
        if (call->stage == SIM_SENT && fake_now_ms() >= call->due_ms) {
            has_work |= feed(self, call);
        }
    }
    if (has_work) {
        commit(self);
    }
    for (sim_call *call = self->calls; call; call = call->next) {
        if (call->waiter && (call->stage == SIM_FED || call->stage == SIM_PARKED)) {
            answer(self, call);
        }
    }
    memset(self->desk.woken, 0, SIM_RANKS * sizeof(bool));
}

static void stay_down(sim *self)
{
    for (sim_call *call = self->calls; call; call = call->next) {
        if (call->stage != SIM_ANSWERED) {
            turn_away(self, call, RUMOR_UNAVAILABLE, "the coordinator is down");
        }
    }
    if (fake_now_ms() < self->coordinator_down_ms) {
        return;
    }
    sim_trace(NULL, "the coordinator restarts");
    self->coordinator_down_ms = 0;
    desk_restart(&self->desk);
    for (sim_process *process = self->processes; process->pid; process++) {
        process->told_progress = (Rumor__V1__Progress){0};
    }
}

/* Returns when the next one is due. */
static int64_t sweep_calls(sim *self)
{
    int64_t next_ms = FAKE_NEVER;
    for (sim_call **place = &self->calls; *place;) {
        const sim_call *call = *place;
        if (!call->waiter && call->stage != SIM_SENT) {
            remove_call(place);
            continue;
        }
        next_ms = call->stage == SIM_ANSWERED ? next_ms : RUMOR_MIN(next_ms, call->due_ms);
        place = &(*place)->next;
    }
    return next_ms;
}

void *sim_coordinator_run(void *job)
{
    sim *self = job;
    for (;;) {
        self->desk.now_ms = fake_now_ms();
        if (self->coordinator_down_ms) {
            stay_down(self);
        } else {
            serve(self);
        }
        int64_t calls_ms = sweep_calls(self);
        int64_t own_ms =
            self->coordinator_down_ms ? self->coordinator_down_ms : self->desk.deadline_ms;
        fake_wait(self, RUMOR_MIN(calls_ms, own_ms));
    }
    return NULL;
}
