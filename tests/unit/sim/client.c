/* The functions of proto/client.h over the simulated coordinator, and what they overhear. */
#include "proto/client.h"

#include <stdio.h>

#include "tests/unit/fakes/holdings.h"
#include "tests/unit/sim/sim.h"

struct rumor_client {
    bool is_interrupted;
};

rumor_status rumor_client_create(const char *url, const char *token, rumor_client **out,
                                 rumor_error *err)
{
    (void)url, (void)token, (void)err;
    *out = calloc(1, sizeof **out);
    return RUMOR_OK;
}

void rumor_client_destroy(rumor_client *client)
{
    free(client);
}

void rumor_client_interrupt(rumor_client *client)
{
    client->is_interrupted = true;
    fake_wake(client);
}

const char *rumor_client_local_address(const rumor_client *client)
{
    (void)client;
    return "host";
}

static void overhear_request(sim_process *process, const void *request)
{
    const Rumor__V1__Identity *identity = sim_field(request, "identity");
    if (strcmp(identity->worker_id, process->id) != 0) {
        snprintf(process->id, sizeof process->id, "%s", identity->worker_id);
        process->directive = (Rumor__V1__Directive){0};
        process->assignment = NULL;
    }
    const Rumor__V1__Standing *standing = sim_field(request, "standing");
    if (!standing) {
        return;
    }
    /* Peers that are alive wait for each other only if they disagree on what comes next. */
    fake_require(!standing->failure || !strstr(standing->failure->message, "waited"));
    process->failed_epoch = standing->failure ? standing->failure->epoch : 0;
    process->disagreement = RUMOR_MAX(process->disagreement, standing->result->disagreement);
    process->standing = *standing;
    process->standing.progress = NULL;
    process->standing.result = NULL;
    process->standing.failure = NULL;
    process->standing.warning = NULL;
    process->has_held |= standing->holding;
    sim *job = sim_current();
    job->last_mixed_epoch = RUMOR_MAX(job->last_mixed_epoch, standing->mixed_epoch);
}

static void overhear_directive(sim_process *process, const Rumor__V1__Directive *directive)
{
    if (directive->epoch != process->directive.epoch) {
        sim_trace(process, "hears of epoch %u", directive->epoch);
        fake_require(!directive->epoch || directive->epoch > process->standing.seen_epoch);
        process->assignment = NULL;
    }
    process->directive = *directive;
    process->directive.job_state = process->directive.reason = NULL;
}

static void overhear_assignment(sim_process *process, uint32_t epoch)
{
    process->assignment = sim_current()->epochs[epoch]->assignments[process->rank];
    if (!process->has_held) {
        process->lineage = (sim_lineage){.history = epoch};
    }
}

static void overhear_response(sim_process *process, const ProtobufCMessage *response)
{
    if (response->descriptor == &rumor__v1__join_response__descriptor) {
        const Rumor__V1__JoinResponse *joined = (const void *)response;
        process->directive.mean_epoch = joined->mean_epoch;
        process->was_removed = strcmp(joined->ended, "removed") == 0;
    }
    const Rumor__V1__Directive *directive = sim_field(response, "directive");
    const Rumor__V1__Assignment *assignment = sim_field(response, "assignment");
    if (directive) {
        overhear_directive(process, directive);
    }
    if (assignment) {
        overhear_assignment(process, assignment->epoch);
    }
}

static void hang_up(void *thing, size_t size)
{
    (void)size;
    sim_call *call = thing;
    call->waiter = NULL;
}

static rumor_status await_answer(rumor_client *client, const sim_call *call, int64_t deadline_ms,
                                 rumor_error *err)
{
    while (!client->is_interrupted) {
        bool is_answered = call->stage == SIM_ANSWERED;
        if (is_answered && fake_now_ms() >= call->due_ms) {
            return call->response ? RUMOR_OK
                                  : rumor_fail(err, call->err.code, "%s", call->err.message);
        }
        if (fake_now_ms() >= deadline_ms) {
            return rumor_fail(err, RUMOR_TIMEOUT, "the desk did not answer");
        }
        fake_wait(client, is_answered ? RUMOR_MIN(call->due_ms, deadline_ms) : deadline_ms);
    }
    return RUMOR_INTERRUPTED;
}

static rumor_status converse(rumor_client *client, const void *request, int64_t timeout_ms,
                             rumor_arena *arena, void **response, rumor_error *err)
{
    sim_process *process = fake_self()->context;
    overhear_request(process, request);
    fake_step_outside();
    sim_call *call = sim_coordinator_send(sim_current(), process, request, client);
    fake_step_inside();
    fake_hold(call, hang_up, 0);
    rumor_status status = await_answer(client, call, sim_after(timeout_ms), err);
    if (status == RUMOR_OK) {
        *response = rumor_message_copy(arena, call->response);
        overhear_response(process, *response);
    } else if (status == RUMOR_EXISTS || status == RUMOR_INVALID ||
               status == RUMOR_UNAUTHENTICATED) {
        process->refusal = status;
    }
    fake_let_go(call, hang_up);
    hang_up(call, 0);
    return status;
}

rumor_status rumor_client_call(rumor_client *client, const char *method, const void *request,
                               int64_t timeout_ms, rumor_arena *arena, void *response,
                               rumor_error *err)
{
    rumor_status status = client->is_interrupted
                              ? RUMOR_INTERRUPTED
                              : converse(client, request, timeout_ms, arena, response, err);
    if (status == RUMOR_INTERRUPTED) {
        client->is_interrupted = false;
        return rumor_fail(err, status, "%s was interrupted", method);
    }
    return status;
}
