/* The methods with which people create, change and look at jobs. */
#include "common/macros.h"
#include "coordinator/service/commit.h"
#include "coordinator/service/handlers.h"
#include "coordinator/service/job.h"
#include "coordinator/service/launching.h"
#include "coordinator/service/paging.h"
#include "coordinator/service/planning.h"

/* A page of jobs ends early once their specs add up to this. */
enum { PAGE_SPEC_BYTES = 4 << 20 };

static rumor_status answer(rumor_service *service, rumor_call *call, const void *response,
                           uint64_t changeset)
{
    call->response = response;
    rumor_commit_answer(service, call, changeset);
    return RUMOR_OK;
}

static rumor_status describe(rumor_job *job, rumor_call *call, Rumor__V1__Job **view)
{
    RUMOR_TRY(rumor_blueprint_lend(job->blueprint, call));
    return rumor_job_describe(job, &call->arena, view, &call->err);
}

static rumor_status answer_with_job(rumor_job *job, rumor_call *call, bool with_token)
{
    rumor_job_advance(job);
    if (job->condition != RUMOR_JOB_READY) {
        return rumor_fail_memory(&call->err, "a job's changes");
    }
    Rumor__V1__Job *view;
    RUMOR_TRY(describe(job, call, &view));
    view->token = rumor_arena_strdup(&call->arena, with_token ? job->token : "");
    if (!view->token) {
        return rumor_fail_memory(&call->err, "an answer");
    }
    return answer(job->service, call, view, job->changeset);
}

static rumor_status check_room(const rumor_service *service, rumor_error *err)
{
    if (service->job_count >= service->max_jobs) {
        return rumor_fail(err, RUMOR_EXHAUSTED,
                          "the coordinator is at its limit of %u jobs; delete some that have "
                          "ended, or start it with a higher --max-jobs",
                          service->max_jobs);
    }
    return RUMOR_OK;
}

static rumor_status create_planned(rumor_service *service, rumor_job *job, rumor_call *call,
                                   rumor_blueprint *blueprint)
{
    const rumor_job *namesake = rumor_job_find(service, blueprint->spec->name);
    if (namesake && namesake->condition != RUMOR_JOB_READY &&
        namesake->condition != RUMOR_JOB_BROKEN) {
        rumor_service_defer(service, call);
        return RUMOR_OK;
    }
    if (namesake) {
        rumor_error_set(&call->err, RUMOR_EXISTS,
                        "there is already a job '%s'; delete it or choose another name",
                        namesake->name);
        return answer(service, call, NULL, namesake->changeset);
    }
    RUMOR_TRY(check_room(service, &call->err));
    RUMOR_TRY(rumor_launching_admit(service, blueprint->spec, &call->err));
    RUMOR_TRY(rumor_job_create(service, blueprint, &job, &call->err));
    if (rumor_launching_obstacle(job)) {
        rumor_cluster_note(job->cluster, "warning", rumor_launching_obstacle(job));
    }
    rumor_launching_hasten(job);
    return answer_with_job(job, call, true);
}

rumor_status rumor_handle_create_job(rumor_service *service, rumor_job *job, rumor_call *call)
{
    const Rumor__V1__JobSpec *spec = call->request;
    if (!rumor_job_find(service, spec->name)) {
        RUMOR_TRY(check_room(service, &call->err));
    }
    return rumor_planning_start(service, job, call, (rumor_proposal){.spec = spec, .is_new = true},
                                create_planned);
}

static rumor_status answer_with_plan(rumor_service *service, rumor_job *job, rumor_call *call,
                                     rumor_blueprint *blueprint)
{
    return answer(service, call, blueprint->plan, job ? job->changeset : 0);
}

rumor_status rumor_handle_create_plan(rumor_service *service, rumor_job *job, rumor_call *call)
{
    rumor_proposal proposal = {.spec = call->request, .is_new = true};
    return rumor_planning_start(service, job, call, proposal, answer_with_plan);
}

rumor_status rumor_handle_get_plan(rumor_service *service, rumor_job *job, rumor_call *call)
{
    if (!job->blueprint->plan) {
        return rumor_planning_complete(job, call, 0);
    }
    RUMOR_TRY(rumor_blueprint_lend(job->blueprint, call));
    return answer_with_plan(service, job, call, job->blueprint);
}

rumor_status rumor_handle_get_job(rumor_service *service, rumor_job *job, rumor_call *call)
{
    (void)service;
    return answer_with_job(job, call, true);
}

static rumor_status update_planned(rumor_service *service, rumor_job *job, rumor_call *call,
                                   rumor_blueprint *blueprint)
{
    rumor_error *err = &call->err;
    RUMOR_TRY(rumor_cluster_update(job->cluster, blueprint->spec, service->lease_ms, err));
    rumor_launching_resize(job, blueprint->spec->workers);
    rumor_launching_hasten(job);
    if (rumor_job_adopt(job, blueprint, err) != RUMOR_OK ||
        rumor_commit_row(job, err) != RUMOR_OK) {
        rumor_job_break(job, err);
        return err->code;
    }
    return answer_with_job(job, call, false);
}

rumor_status rumor_handle_update_job(rumor_service *service, rumor_job *job, rumor_call *call)
{
    rumor_proposal proposal = {.spec = job->blueprint->spec, .changes = call->request};
    return rumor_planning_start(service, job, call, proposal, update_planned);
}

rumor_status rumor_handle_cancel_job(rumor_service *service, rumor_job *job, rumor_call *call)
{
    (void)service;
    RUMOR_TRY(rumor_cluster_cancel(job->cluster, &call->err));
    rumor_launching_hasten(job);
    return answer_with_job(job, call, false);
}

rumor_status rumor_handle_delete_job(rumor_service *service, rumor_job *job, rumor_call *call)
{
    const void *response = rumor_call_new_response(call);
    rumor_change *change = response ? rumor_commit_add(job, &(rumor_arena){0}, true) : NULL;
    if (!change) {
        return rumor_fail_memory(&call->err, "a deletion");
    }
    change->stored.removes = true;
    job->condition = RUMOR_JOB_REMOVING;
    rumor_launching_hasten(job);
    return answer(service, call, response, job->changeset);
}

rumor_status rumor_handle_list_jobs(rumor_service *service, rumor_job *job, rumor_call *call)
{
    const Rumor__V1__ListJobsRequest *request = call->request;
    Rumor__V1__ListJobsResponse *page = rumor_call_new_response(call);
    size_t size = rumor_page_size(request->page_size);
    Rumor__V1__Job **views = RUMOR_NEW(&call->arena, Rumor__V1__Job *, size);
    if (!page || !views) {
        return rumor_fail_memory(&call->err, "the list of jobs");
    }
    page->jobs = views;
    uint64_t changeset = 0;
    size_t spec_bytes = 0;
    /* The token is the name of the next page's first job. */
    size_t position = rumor_job_position(service, request->page_token);
    for (; position < service->job_count && page->n_jobs < size && spec_bytes < PAGE_SPEC_BYTES;
         position++) {
        job = service->jobs[position];
        if (job->touched) {
            rumor_job_advance(job);
        }
        if (job->condition == RUMOR_JOB_RELOADING) {
            rumor_service_defer(service, call);
            return RUMOR_OK;
        }
        if (job->condition == RUMOR_JOB_BROKEN) {
            return rumor_fail(&call->err, RUMOR_UNAVAILABLE, "job '%s' is being reloaded",
                              job->name);
        }
        changeset = RUMOR_MAX(changeset, job->changeset);
        if (job->condition == RUMOR_JOB_READY) {
            RUMOR_TRY(describe(job, call, &views[page->n_jobs++]));
            spec_bytes += job->blueprint->spec_bytes;
        }
    }
    if (position < service->job_count) {
        page->next_page_token = rumor_arena_strdup(&call->arena, service->jobs[position]->name);
    }
    return page->next_page_token ? answer(service, call, page, changeset)
                                 : rumor_fail_memory(&call->err, "the list of jobs");
}

rumor_status rumor_handle_list_workers(rumor_service *service, rumor_job *job, rumor_call *call)
{
    const Rumor__V1__ListWorkersRequest *request = call->request;
    rumor_error *err = &call->err;
    int64_t first_rank = 0;
    Rumor__V1__ListWorkersResponse *page;
    RUMOR_TRY(rumor_page_token_read(request->page_token, &first_rank, err));
    RUMOR_TRY(rumor_cluster_workers(job->cluster, &call->arena, &page, err));
    for (; page->n_workers > 0 && page->workers[0]->rank < first_rank; page->n_workers--) {
        page->workers++;
    }
    if (request->page_size > 0 && request->page_size < page->n_workers) {
        page->n_workers = request->page_size;
        RUMOR_TRY(rumor_page_token_write(&call->arena, page->workers[page->n_workers]->rank,
                                         &page->next_page_token, err));
    }
    for (size_t i = 0; i < page->n_workers && page->workers[i]->rank < job->ranks; i++) {
        Rumor__V1__Worker *worker = page->workers[i];
        RUMOR_TRY(rumor_gauge_describe(&job->gauges[worker->rank], &call->arena, worker, err));
    }
    return answer(service, call, page, job->changeset);
}
