/* The methods that workers call. Each tells the cluster, and leaves the answering to polls.c. */
#include <string.h>

#include "common/clock.h"
#include "coordinator/plan/plan.h"
#include "coordinator/service/handlers.h"
#include "coordinator/service/planning.h"
#include "coordinator/service/polls.h"
#include "coordinator/service/series.h"

static rumor_status answer(rumor_job *job, rumor_call *call, const void *response)
{
    if (!response) {
        return rumor_fail_memory(&call->err, "an answer");
    }
    call->response = response;
    rumor_polls_add(job, call);
    return RUMOR_OK;
}

rumor_status rumor_handle_join(rumor_service *service, rumor_job *job, rumor_call *call)
{
    Rumor__V1__JoinResponse *response;
    RUMOR_TRY(rumor_cluster_join(job->cluster, call->request, service->lease_ms, &call->arena,
                                 &response, &call->err));
    char *secret = rumor_arena_strdup(&call->arena, job->link_secret);
    response->link_secret = (ProtobufCBinaryData){strlen(job->link_secret), (uint8_t *)secret};
    response->seen_from = call->caller;
    response->job_id = rumor_arena_strdup(&call->arena, job->id);
    return answer(job, call, secret && response->job_id ? response : NULL);
}

rumor_status rumor_handle_get_tasks(rumor_service *service, rumor_job *job, rumor_call *call)
{
    const Rumor__V1__GetTasksRequest *request = call->request;
    const Rumor__V1__JobSpec *spec = job->blueprint->spec;
    rumor_error *err = &call->err;
    uint32_t rank;
    RUMOR_TRY(rumor_cluster_report(job->cluster, request->identity, NULL, NULL, service->lease_ms,
                                   &rank, err));
    if (!spec->model) {
        return rumor_fail(
            err, RUMOR_INVALID,
            "job '%s' declares no model, so it has no tasks; it expects your own loop", job->name);
    }
    uint32_t features = spec->data->features ? spec->data->features : request->features;
    if (features == 0) {
        return rumor_fail(err, RUMOR_INVALID, "features: job '%s' does not state it, so send it",
                          job->name);
    }
    if (request->features && request->features != features) {
        return rumor_fail(err, RUMOR_INVALID,
                          "data.features: job '%s' has %u, but a sample of this worker's x has %u",
                          job->name, features, request->features);
    }
    if (!job->blueprint->plan || spec->data->features == 0) {
        return rumor_planning_complete(job, call, features);
    }
    RUMOR_TRY(rumor_blueprint_lend(job->blueprint, call));
    Rumor__V1__GetTasksResponse *response = rumor_call_new_response(call);
    if (response) {
        response->plan = rumor_plan_of_rank(job->blueprint->plan, spec->grid, rank);
        response->graph = job->blueprint->graph.facts;
        response->n_graph = job->blueprint->graph.count;
    }
    return answer(job, call, response);
}

rumor_status rumor_handle_declare(rumor_service *service, rumor_job *job, rumor_call *call)
{
    const Rumor__V1__DeclareRequest *request = call->request;
    RUMOR_TRY(rumor_cluster_declare(job->cluster, request, service->lease_ms, &call->err));
    Rumor__V1__DeclareResponse *response = rumor_call_new_response(call);
    if (response) {
        response->shares_gpu = rumor_cluster_shares_gpu(job->cluster, request->identity->worker_id);
    }
    return answer(job, call, response);
}

rumor_status rumor_handle_leave(rumor_service *service, rumor_job *job, rumor_call *call)
{
    Rumor__V1__LeaveResponse *response;
    rumor_job_hide_secrets(job, ((Rumor__V1__LeaveRequest *)call->request)->reason);
    RUMOR_TRY(rumor_cluster_leave(job->cluster, call->request, service->lease_ms, &call->arena,
                                  &response, &call->err));
    return answer(job, call, response);
}

/* NULL with call->err set when the worker is gone. */
static Rumor__V1__Directive *directive_for(const rumor_job *job, rumor_call *call,
                                           const Rumor__V1__Identity *identity)
{
    Rumor__V1__Directive *directive;
    rumor_status status = rumor_cluster_directive(job->cluster, identity->worker_id, &call->arena,
                                                  &directive, &call->err);
    return status == RUMOR_OK ? directive : NULL;
}

static void answer_with(rumor_call *call, Rumor__V1__Directive *directive)
{
    Rumor__V1__DirectiveResponse *response = directive ? rumor_call_new_response(call) : NULL;
    if (response) {
        response->directive = directive;
        call->response = response;
    }
}

static void answer_report(const rumor_job *job, rumor_call *call, bool due)
{
    (void)due;
    const Rumor__V1__ReportRequest *request = call->request;
    answer_with(call, directive_for(job, call, request->identity));
}

rumor_status rumor_handle_report(rumor_service *service, rumor_job *job, rumor_call *call)
{
    const Rumor__V1__ReportRequest *request = call->request;
    rumor_job_hide_secrets(job, request->fatal);
    RUMOR_TRY(rumor_cluster_report(job->cluster, request->identity, request->standing,
                                   request->fatal, service->lease_ms, &call->poll.rank,
                                   &call->err));
    call->poll.answer = answer_report;
    rumor_polls_add(job, call);
    return RUMOR_OK;
}

static void answer_heartbeat(const rumor_job *job, rumor_call *call, bool due)
{
    const Rumor__V1__HeartbeatRequest *request = call->request;
    Rumor__V1__Directive *directive = directive_for(job, call, request->identity);
    if (directive && (due || directive->version != request->known_version)) {
        answer_with(call, directive);
    }
}

rumor_status rumor_handle_heartbeat(rumor_service *service, rumor_job *job, rumor_call *call)
{
    const Rumor__V1__HeartbeatRequest *request = call->request;
    RUMOR_TRY(rumor_cluster_report(job->cluster, request->identity, request->standing, NULL,
                                   service->lease_ms, &call->poll.rank, &call->err));
    rumor_cluster_count(job->cluster, call->poll.rank, request->metrics);
    rumor_series_report(job, call->poll.rank, request->metrics);
    call->poll.answer = answer_heartbeat;
    rumor_polls_add(job, call);
    return RUMOR_OK;
}

static void answer_entry(const rumor_job *job, rumor_call *call, bool due)
{
    const Rumor__V1__EnterEpochRequest *request = call->request;
    Rumor__V1__Directive *directive = directive_for(job, call, request->identity);
    Rumor__V1__Assignment *assignment;
    if (!directive ||
        rumor_cluster_assignment(job->cluster, request->identity->worker_id, request->epoch,
                                 &call->arena, &assignment, &call->err) != RUMOR_OK) {
        return;
    }
    bool has_answer = due || assignment || directive->epoch != request->epoch;
    Rumor__V1__EnterEpochResponse *response = has_answer ? rumor_call_new_response(call) : NULL;
    if (response) {
        response->directive = directive;
        response->assignment = assignment;
        response->host_workers =
            rumor_cluster_host_workers(job->cluster, request->identity->worker_id);
        call->response = response;
    }
}

rumor_status rumor_handle_enter_epoch(rumor_service *service, rumor_job *job, rumor_call *call)
{
    RUMOR_TRY(rumor_cluster_enter(job->cluster, call->request, service->lease_ms, &call->poll.rank,
                                  &call->err));
    call->poll.answer = answer_entry;
    rumor_polls_add(job, call);
    return RUMOR_OK;
}

static void answer_meeting(const rumor_job *job, rumor_call *call, bool due)
{
    Rumor__V1__MeetResponse *response = NULL;
    (void)rumor_cluster_meeting(job->cluster, call->request, due, &call->arena, &response,
                                &call->err);
    call->response = response;
}

rumor_status rumor_handle_meet(rumor_service *service, rumor_job *job, rumor_call *call)
{
    uint64_t microseconds = (uint64_t)(rumor_unix_seconds() * 1e6);
    RUMOR_TRY(rumor_cluster_meet(job->cluster, call->request, microseconds, service->lease_ms,
                                 &call->poll.rank, &call->err));
    call->poll.answer = answer_meeting;
    rumor_polls_add(job, call);
    return RUMOR_OK;
}
