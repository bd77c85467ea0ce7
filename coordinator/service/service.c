#include "coordinator/service/service.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/macros.h"
#include "coordinator/service/commit.h"
#include "coordinator/service/deleted.h"
#include "coordinator/service/handlers.h"
#include "coordinator/service/job.h"
#include "coordinator/service/launching.h"
#include "coordinator/service/polls.h"
#include "coordinator/service/series.h"
#include "proto/fields.h"

enum {
    LONGEST_WAIT_MS = 100,
    /* Of one turn of the loop, or one commit, no more than this counts against leases. */
    LONGEST_DELAY_MS = 2 * LONGEST_WAIT_MS,
};

static const struct method {
    const char *name;
    rumor_handler *handle;
    enum { NO_JOB, BY_NAME, BY_IDENTITY } finds;
    bool only_reads;
} methods[] = {
    {"Heartbeat", rumor_handle_heartbeat, BY_IDENTITY, false},
    {"Report", rumor_handle_report, BY_IDENTITY, false},
    {"EnterEpoch", rumor_handle_enter_epoch, BY_IDENTITY, false},
    {"Meet", rumor_handle_meet, BY_IDENTITY, false},
    {"Join", rumor_handle_join, BY_IDENTITY, false},
    {"GetTasks", rumor_handle_get_tasks, BY_IDENTITY, false},
    {"Declare", rumor_handle_declare, BY_IDENTITY, false},
    {"Leave", rumor_handle_leave, BY_IDENTITY, false},
    {"SendLog", rumor_handle_send_log, BY_IDENTITY, false},
    {"Enlist", rumor_handle_enlist, BY_IDENTITY, false},
    {"CreateJob", rumor_handle_create_job, NO_JOB, false},
    {"UpdateJob", rumor_handle_update_job, BY_NAME, false},
    {"CancelJob", rumor_handle_cancel_job, BY_NAME, false},
    {"DeleteJob", rumor_handle_delete_job, BY_NAME, false},
    {"GetJob", rumor_handle_get_job, BY_NAME, true},
    {"ListJobs", rumor_handle_list_jobs, NO_JOB, true},
    {"ListWorkers", rumor_handle_list_workers, BY_NAME, true},
    {"ListEvents", rumor_handle_list_events, BY_NAME, true},
    {"ListLogs", rumor_handle_list_logs, BY_NAME, true},
    {"ListEpochs", rumor_handle_list_epochs, BY_NAME, true},
    {"GetTopology", rumor_handle_get_topology, BY_NAME, true},
    {"GetMetrics", rumor_handle_get_metrics, BY_NAME, true},
    {"GetPlan", rumor_handle_get_plan, BY_NAME, true},
    {"GetManifest", rumor_handle_get_manifest, BY_NAME, true},
    {"CreatePlan", rumor_handle_create_plan, NO_JOB, true},
    {"PreviewTopology", rumor_handle_preview_topology, NO_JOB, true},
    {"GetChoices", rumor_handle_get_choices, NO_JOB, true},
    {"GetContact", rumor_handle_get_contact, NO_JOB, true},
};

static const struct method *find_method(const ProtobufCMethodDescriptor *descriptor)
{
    const struct method *method = methods;
    while (strcmp(method->name, descriptor->name) != 0) {
        method++;
        assert(method < methods + RUMOR_COUNT(methods));
    }
    return method;
}

bool rumor_rpc_is_for_workers(const ProtobufCMethodDescriptor *method)
{
    return find_method(method)->finds == BY_IDENTITY;
}

bool rumor_rpc_only_reads(const ProtobufCMethodDescriptor *method)
{
    return find_method(method)->only_reads;
}

void *rumor_call_new_response(rumor_call *call)
{
    void *response = rumor_message_new(&call->arena, call->method->output);
    if (!response) {
        (void)rumor_fail_memory(&call->err, "an answer");
    }
    return response;
}

rumor_status rumor_service_create(const char *db_path, uint32_t max_jobs, size_t plan_bytes,
                                  rumor_clerks *clerks, rumor_service **out, rumor_error *err)
{
    *out = NULL;
    rumor_service *service = calloc(1, sizeof *service);
    if (!service) {
        return rumor_fail_memory(err, "the coordinator");
    }
    service->clerks = clerks;
    service->max_jobs = max_jobs;
    service->plan_budget.limit_bytes = plan_bytes;
    service->now_ms = service->lease_ms = rumor_now_ms();
    TAILQ_INIT(&service->touched);
    TAILQ_INIT(&service->deferred);
    rumor_commits_init(&service->commits);
    rumor_status status = rumor_store_open(db_path, &service->store, err);
    if (status == RUMOR_OK) {
        status = rumor_jobs_load(service, err);
    }
    if (status != RUMOR_OK) {
        rumor_service_destroy(service);
        return status;
    }
    *out = service;
    return RUMOR_OK;
}

void rumor_service_destroy(rumor_service *service)
{
    if (!service) {
        return;
    }
    for (size_t i = service->job_count; i > 0; i--) {
        rumor_job_remove(service->jobs[i - 1]);
    }
    free((void *)service->jobs);
    rumor_deleted_free(service);
    rumor_launching_destroy(&service->launching);
    rumor_store_close(service->store);
    free(service);
}

void rumor_service_tick(rumor_service *service)
{
    int64_t now_ms = rumor_now_ms();
    int64_t counted_ms = RUMOR_MIN(now_ms, service->now_ms + LONGEST_DELAY_MS);
    if (service->commits.writing.first) {
        counted_ms = RUMOR_MIN(counted_ms, service->commits.writing_since_ms + LONGEST_DELAY_MS);
    }
    service->lease_ms += RUMOR_MAX(counted_ms - service->now_ms, 0);
    service->now_ms = now_ms;
}

static const void *field_pointer(const rumor_call *call, const char *name)
{
    const ProtobufCFieldDescriptor *field = rumor_field_find(call->method->input, name);
    return *(const void *const *)rumor_field_value(call->request, field, 0);
}

static rumor_status find_named(rumor_service *service, const char *name, rumor_job **job,
                               rumor_error *err)
{
    *job = rumor_job_find(service, name);
    return *job ? RUMOR_OK : rumor_fail(err, RUMOR_NOT_FOUND, "there is no job '%s'", name);
}

/* In mid-job the refusal reads as an outage, through which any release trains on and then saves. */
static rumor_status refuse_release(rumor_job *job, const Rumor__V1__Identity *identity,
                                   rumor_error *err)
{
    bool has_joined = identity->job_id[0] != '\0';
    rumor_error_set(err, has_joined ? RUMOR_UNAVAILABLE : RUMOR_INVALID,
                    "a worker of Rumor %.32s cannot use this coordinator of Rumor " RUMOR_VERSION
                    "; %sinstall the same release for both",
                    identity->release[0] ? identity->release : "0.1.0",
                    has_joined ? "stop it with SIGTERM, so that it saves, and " : "");
    if (job && job->condition == RUMOR_JOB_READY && !job->told_of_release) {
        job->told_of_release = true;
        rumor_cluster_note(job->cluster, "refused", err->message);
        rumor_job_touch(job);
    }
    return err->code;
}

/* *job stays NULL if the call has been answered. */
static rumor_status find_workers_job(rumor_service *service, rumor_call *call, rumor_job **job)
{
    rumor_error *err = &call->err;
    const Rumor__V1__Identity *identity = field_pointer(call, "identity");
    if (!identity) {
        return rumor_fail(err, RUMOR_INVALID, "identity: missing");
    }
    rumor_job *named = rumor_job_find(service, identity->job);
    bool is_its_job = named && strcmp(identity->job_id, named->id) == 0;
    if (!is_its_job && rumor_deleted_answer(service, identity, call)) {
        return RUMOR_OK;
    }
    if (call->only_job && (!named || named->key != call->only_job)) {
        return rumor_fail(err, RUMOR_DENIED, "the token is not that of job '%s'", identity->job);
    }
    if (strcmp(identity->release, RUMOR_VERSION) != 0) {
        return refuse_release(named, identity, err);
    }
    RUMOR_TRY(find_named(service, identity->job, job, err));
    bool may_be_first = strcmp(call->method->name, "Join") == 0 ||
                        strcmp(call->method->name, "SendLog") == 0 ||
                        strcmp(call->method->name, "Enlist") == 0;
    if (!is_its_job && (identity->job_id[0] || !may_be_first)) {
        return rumor_fail(err, RUMOR_NOT_FOUND,
                          "this worker's job '%s' is gone, and another has its name",
                          identity->job);
    }
    return RUMOR_OK;
}

static rumor_status refuse_while_stopping(rumor_error *err)
{
    return rumor_fail(err, RUMOR_UNAVAILABLE, "the coordinator is stopping");
}

static rumor_status wait_until_ready(rumor_service *service, const rumor_job *job, rumor_call *call)
{
    /* Changes do not wait for a reload: they would fail again, and take waiting reads with them. */
    if (job->condition == RUMOR_JOB_REMOVING ||
        (job->condition == RUMOR_JOB_RELOADING && rumor_rpc_only_reads(call->method))) {
        rumor_service_defer(service, call);
        return RUMOR_OK;
    }
    if (service->commits.failure.code != RUMOR_OK) {
        call->err = service->commits.failure;
        return call->err.code;
    }
    return rumor_fail(&call->err, RUMOR_UNAVAILABLE,
                      "job '%s' is being reloaded; the coordinator's log says why", job->name);
}

static rumor_status route(rumor_service *service, const struct method *method, rumor_call *call,
                          rumor_job **ready)
{
    if (service->closing) {
        return refuse_while_stopping(&call->err);
    }
    rumor_job *job = NULL;
    if (method->finds == BY_IDENTITY) {
        RUMOR_TRY(find_workers_job(service, call, &job));
        if (!job) {
            return RUMOR_OK;
        }
    } else if (method->finds == BY_NAME) {
        RUMOR_TRY(find_named(service, field_pointer(call, "name"), &job, &call->err));
        if (job->touched) {
            rumor_job_advance(job);
        }
    }
    if (job && job->condition != RUMOR_JOB_READY) {
        return wait_until_ready(service, job, call);
    }
    *ready = job;
    return method->handle(service, job, call);
}

void rumor_service_call(rumor_service *service, rumor_call *call)
{
    rumor_service_tick(service);
    call->response = NULL;
    call->err.code = RUMOR_OK;
    rumor_job *job = NULL;
    if (route(service, find_method(call->method), call, &job) == RUMOR_OK) {
        return;
    }
    /* A refusal tells of the job's state too, so it waits for the commit like any answer. */
    if (job && job->condition == RUMOR_JOB_READY) {
        rumor_polls_add(job, call);
    } else {
        call->done(call);
    }
}

rumor_call *rumor_calls_pop(struct rumor_calls *calls)
{
    rumor_call *call = TAILQ_FIRST(calls);
    if (call) {
        TAILQ_REMOVE(calls, call, link);
    }
    return call;
}

void rumor_service_defer(rumor_service *service, rumor_call *call)
{
    TAILQ_INSERT_TAIL(&service->deferred, call, link);
}

void rumor_service_resume_deferred(rumor_service *service)
{
    struct rumor_calls calls = TAILQ_HEAD_INITIALIZER(calls);
    TAILQ_CONCAT(&calls, &service->deferred, link);
    for (rumor_call *call; (call = rumor_calls_pop(&calls));) {
        rumor_service_call(service, call);
    }
}

static void touch_due_jobs(rumor_service *service)
{
    service->due_ms = RUMOR_NEVER;
    for (size_t i = 0; i < service->job_count; i++) {
        rumor_job *job = service->jobs[i];
        if (job->due_ms <= service->now_ms) {
            rumor_job_touch(job);
        } else {
            service->due_ms = RUMOR_MIN(service->due_ms, job->due_ms);
        }
    }
}

int64_t rumor_service_advance(rumor_service *service)
{
    rumor_service_tick(service);
    if (service->due_ms <= service->now_ms && !service->closing) {
        touch_due_jobs(service);
    }
    while (!TAILQ_EMPTY(&service->touched)) {
        rumor_job_advance(TAILQ_FIRST(&service->touched));
    }
    rumor_commit_start(service);
    rumor_launching_advance(service);
    int64_t latest_ms = service->now_ms + LONGEST_WAIT_MS;
    return service->closing ? latest_ms : RUMOR_MIN(service->due_ms, latest_ms);
}

void rumor_service_close(rumor_service *service)
{
    service->closing = true;
    rumor_launching_close(&service->launching);
    rumor_error why;
    refuse_while_stopping(&why);
    for (size_t i = 0; i < service->job_count; i++) {
        rumor_job *job = service->jobs[i];
        rumor_polls_refuse(job, &why);
        if (job->condition == RUMOR_JOB_READY) {
            rumor_series_save(job);
        }
    }
}

bool rumor_service_idle(const rumor_service *service)
{
    return rumor_clerks_pending(service->clerks) == 0 && !service->commits.open.first &&
           TAILQ_EMPTY(&service->touched);
}

int64_t rumor_service_job_of_token(const rumor_service *service, const char *token)
{
    /* A token starts with its job's name, so that only one secret has to be compared. */
    char name[RUMOR_NAME_SIZE];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(token, "."), token);
    const rumor_job *job = rumor_job_find(service, name);
    return job && rumor_secret_matches(job->token, token)
               ? job->key
               : rumor_deleted_job_of_token(service, token);
}
