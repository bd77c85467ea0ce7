/* A simulated worker's control thread, and the unreliable way to the coordinator. */
#include <inttypes.h>
#include <stdio.h>

#include "tests/unit/jobs/sim.h"

/* Serve any worker's request but a Join. */
static rumor_status serve(sim *self, const void *request, rumor_arena *arena,
                          Rumor__V1__LeaveResponse **left)
{
    rumor_cluster *cluster = self->desk.cluster;
    const ProtobufCMessageDescriptor *type = ((const ProtobufCMessage *)request)->descriptor;
    const Rumor__V1__ReportRequest *report = request;
    int64_t now_ms = self->desk.now_ms;
    uint32_t rank;
    rumor_status status;
    if (type == &rumor__v1__declare_request__descriptor) {
        status = rumor_cluster_declare(cluster, request, now_ms, NULL);
    } else if (type == &rumor__v1__enter_epoch_request__descriptor) {
        status = rumor_cluster_enter(cluster, request, now_ms, &rank, NULL);
    } else if (type == &rumor__v1__leave_request__descriptor) {
        status = rumor_cluster_leave(cluster, request, now_ms, arena, left, NULL);
    } else {
        status = rumor_cluster_report(cluster, report->identity, report->standing, NULL, now_ms,
                                      &rank, NULL);
    }
    return status;
}

static void commit(sim *self)
{
    bool had_ended = rumor_cluster_has_ended(self->desk.cluster);
    desk_commit(&self->desk);
    if (!had_ended && rumor_cluster_has_ended(self->desk.cluster) &&
        strstr(desk_job(&self->desk).reason, "no worker holds")) {
        sim_require(self, !sim_state_is_known(self));
    }
}

/* An old request arrives once more, and its answer goes nowhere. */
void sim_control_echo(sim *self)
{
    const ProtobufCMessage **echo = &self->echoes[rumor_random_below(&self->random, SIM_ECHOES)];
    if (!*echo) {
        return;
    }
    rumor_arena arena = {0};
    Rumor__V1__JoinResponse *joined;
    Rumor__V1__LeaveResponse *left;
    if ((*echo)->descriptor == &rumor__v1__join_request__descriptor) {
        rumor_cluster_join(self->desk.cluster, (const void *)*echo, self->desk.now_ms, &arena,
                           &joined, NULL);
    } else {
        serve(self, *echo, &arena, &left);
    }
    *echo = NULL;
    commit(self);
    rumor_arena_free(&arena);
}

static void note_delivery(sim *self, sim_process *process, const void *request)
{
    if (((const ProtobufCMessage *)request)->descriptor !=
        &rumor__v1__declare_request__descriptor) {
        process->told_holding = process->standing.holding;
        process->told_step = process->progress.step;
        process->told_mixed_epoch = process->standing.mixed_epoch;
    }
    if (sim_chance(self, self->trouble)) {
        self->echoes[rumor_random_below(&self->random, SIM_ECHOES)] =
            rumor_message_copy(&self->desk.arena, request);
    }
}

static void rejoin(sim *self, sim_process *process)
{
    memcpy(process->previous_id, process->id, sizeof process->id);
    snprintf(process->id, sizeof process->id, "%" PRIx64, rumor_random_next(&self->random));
    process->stage = SIM_JOINING;
    process->epoch = 0;
    process->assignment = NULL;
    process->polling = false;
    process->directive.version = 0;
    process->directive.leader = false;
}

static void end(sim_process *process, const char *ending, uint32_t mean_epoch)
{
    process->final_mean = mean_epoch == process->mean_epoch ? mean_epoch : 0;
    sim_exit(process, ending);
}

static void join(sim *self, sim_process *process, Rumor__V1__Identity *identity, rumor_arena *arena)
{
    char *backends[] = {"cpu"};
    Rumor__V1__JoinRequest request = RUMOR__V1__JOIN_REQUEST__INIT;
    request.identity = identity;
    request.has_rank_case = RUMOR__V1__JOIN_REQUEST__HAS_RANK_RANK;
    request.rank = process->rank;
    request.host = "host";
    request.pid = process->pid;
    request.n_backends = 1;
    request.backends = backends;
    request.standing = &process->standing;
    request.previous_worker_id = process->previous_id;
    Rumor__V1__JoinResponse *response;
    rumor_status status =
        rumor_cluster_join(self->desk.cluster, &request, self->desk.now_ms, arena, &response, NULL);
    if (status == RUMOR_OK) {
        note_delivery(self, process, &request);
    }
    commit(self);
    if (status == RUMOR_PRECONDITION) {
        rejoin(self, process);
    } else if (status == RUMOR_EXISTS || status == RUMOR_INVALID) {
        sim_exit(process, "refused");
    } else if (status == RUMOR_OK && response->ended[0]) {
        end(process, response->ended, response->mean_epoch);
    } else if (status == RUMOR_OK) {
        sim_require(self, response->settled && response->rank == process->rank);
        sim_check_rank(self, process);
        process->stage = SIM_DECLARING;
    } else {
        sim_require(self, status == RUMOR_UNAVAILABLE);
    }
}

/* False when the worker has been dropped or the answer is lost. */
static bool call(sim *self, sim_process *process, const void *request, rumor_arena *arena,
                 Rumor__V1__LeaveResponse **left)
{
    rumor_status status = serve(self, request, arena, left);
    note_delivery(self, process, request);
    commit(self);
    if (sim_chance(self, self->trouble)) {
        return false;
    }
    if (status != RUMOR_OK) {
        sim_require(self, status == RUMOR_PRECONDITION);
        rejoin(self, process);
    }
    return status == RUMOR_OK;
}

static void declare(sim *self, sim_process *process, Rumor__V1__Identity *identity)
{
    Rumor__V1__GroupSpec group = RUMOR__V1__GROUP_SPEC__INIT;
    group.has_size_case = RUMOR__V1__GROUP_SPEC__HAS_SIZE_SIZE;
    group.has_stride_case = RUMOR__V1__GROUP_SPEC__HAS_STRIDE_STRIDE;
    group.size = self->own_group_size;
    group.stride = 1;
    Rumor__V1__GroupSpec *groups[] = {&group};
    Rumor__V1__Layout layout = RUMOR__V1__LAYOUT__INIT;
    layout.n_own_groups = group.size > 0;
    layout.own_groups = groups;
    Rumor__V1__DeclareRequest request = RUMOR__V1__DECLARE_REQUEST__INIT;
    request.identity = identity;
    request.layout = &layout;
    if (call(self, process, &request, NULL, NULL)) {
        process->stage = SIM_MEMBER;
    }
}

static void leave(sim *self, sim_process *process, Rumor__V1__Identity *identity,
                  rumor_arena *arena)
{
    Rumor__V1__LeaveRequest request = RUMOR__V1__LEAVE_REQUEST__INIT;
    request.identity = identity;
    request.standing = &process->standing;
    request.reason = "it was asked to stop";
    request.can_save = self->checkpoint_every && process->standing.holding;
    request.first_asked_ms = process->first_asked_ms;
    Rumor__V1__LeaveResponse *response;
    process->epoch = 0;
    if (!call(self, process, &request, arena, &response)) {
        return;
    }
    if (response->ask_again) {
        process->first_asked_ms = response->first_asked_ms;
        return;
    }
    if (response->save_first) {
        sim_training_save(self, process, response->save_step);
        request.can_save = false;
        process->standing.sequence++;
        call(self, process, &request, arena, &response);
    }
    sim_exit(process, "left");
}

static void obey(sim *self, sim_process *process, const Rumor__V1__Directive *directive)
{
    process->directive = *directive;
    if (directive->epoch != process->epoch) {
        sim_require(self, !directive->epoch || directive->epoch > process->standing.seen_epoch);
        process->epoch = directive->epoch;
        process->assignment = NULL;
        process->link_broken = false;
        process->standing.seen_epoch = RUMOR_MAX(process->standing.seen_epoch, directive->epoch);
        process->has_news = true;
    }
    if (directive->has_save_case) {
        sim_training_save(self, process, directive->save_step);
    }
    if (rumor_cluster_has_ended(self->desk.cluster)) {
        end(process, directive->job_state, directive->mean_epoch);
    }
}

static bool wants_to_enter(const sim *self, const sim_process *process)
{
    return process->epoch && !process->assignment && self->desk.now_ms >= process->aborting_ms;
}

/* As the server does: a parked poll is looked at only when its rank is woken or its time is up. */
static void answer_poll(sim *self, sim_process *process, bool is_fresh, rumor_arena *arena)
{
    rumor_cluster *cluster = self->desk.cluster;
    bool woken = is_fresh || self->desk.woken[process->rank];
    if (!woken && self->desk.now_ms < process->polled_ms + rumor_cluster_poll_ms(cluster)) {
        return;
    }
    Rumor__V1__Directive *directive;
    Rumor__V1__Assignment *assignment = NULL;
    if (rumor_cluster_directive(cluster, process->id, arena, &directive, NULL) != RUMOR_OK) {
        rejoin(self, process);
        return;
    }
    self->desk.woken[process->rank] = false;
    if (process->entering) {
        rumor_cluster_assignment(cluster, process->id, process->epoch, arena, &assignment, NULL);
    }
    bool has_answer = assignment || directive->version != process->directive.version;
    sim_require(self, woken || !has_answer);
    process->polling = woken && !has_answer;
    if (assignment) {
        process->assignment = sim_check_assignment(self, process, assignment);
        process->restored = false;
        process->copies_done = 0;
        process->copying_ms = 0;
    }
    obey(self, process, directive);
}

static void poll_coordinator(sim *self, sim_process *process, Rumor__V1__Identity *identity,
                             rumor_arena *arena)
{
    bool entering = wants_to_enter(self, process);
    bool is_fresh = process->has_news || !process->polling || entering != process->entering;
    if (is_fresh) {
        char address[16];
        snprintf(address, sizeof address, "pid %u", process->pid);
        Rumor__V1__ReportRequest report = RUMOR__V1__REPORT_REQUEST__INIT;
        Rumor__V1__EnterEpochRequest entry = RUMOR__V1__ENTER_EPOCH_REQUEST__INIT;
        report.identity = entry.identity = identity;
        report.standing = entry.standing = &process->standing;
        entry.epoch = process->epoch;
        entry.address = address;
        if (process->directive.makes_bootstrap) {
            entry.bootstrap = (ProtobufCBinaryData){sizeof entry.epoch, (uint8_t *)&entry.epoch};
        }
        if (!call(self, process, entering ? (void *)&entry : &report, arena, NULL)) {
            return;
        }
        process->has_news = false;
        process->entering = entering;
        process->polled_ms = self->desk.now_ms;
    }
    answer_poll(self, process, is_fresh, arena);
}

void sim_control_tick(sim *self, sim_process *process)
{
    if (self->coordinator_down_ms || self->desk.now_ms < process->cut_off_ms ||
        sim_chance(self, self->trouble)) {
        process->polling = false;
        return;
    }
    rumor_arena arena = {0};
    Rumor__V1__Identity identity = RUMOR__V1__IDENTITY__INIT;
    identity.worker_id = process->id;
    process->standing.sequence++;
    if (process->stopping) {
        leave(self, process, &identity, &arena);
    } else if (process->stage == SIM_JOINING) {
        join(self, process, &identity, &arena);
    } else if (process->stage == SIM_DECLARING) {
        declare(self, process, &identity);
    } else {
        poll_coordinator(self, process, &identity, &arena);
    }
    rumor_arena_free(&arena);
}
