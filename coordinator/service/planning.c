#include "coordinator/service/planning.h"

#include "coordinator/service/commit.h"
#include "coordinator/service/job.h"

struct planning {
    rumor_task task;
    rumor_service *service;
    rumor_call *call;
    rumor_proposal proposal;
    rumor_planned *then;
    int64_t job_key;
    const rumor_blueprint *base; /* the job's, when this began */
    rumor_blueprint *made;
};

static void plan(void *context)
{
    struct planning *planning = context;
    rumor_blueprint_plan(&planning->proposal, &planning->service->plan_budget, &planning->made,
                         &planning->call->err);
}

static rumor_status go_on(const struct planning *planning, rumor_job *job)
{
    rumor_service *service = planning->service;
    rumor_call *call = planning->call;
    bool outdated = planning->base &&
                    (!job || job->condition != RUMOR_JOB_READY || job->blueprint != planning->base);
    if (outdated || service->closing) {
        rumor_service_defer(service, call);
        return RUMOR_OK;
    }
    RUMOR_TRY(call->err.code);
    RUMOR_TRY(rumor_blueprint_lend(planning->made, call));
    return planning->then(service, job, call, planning->made);
}

static void finish(void *context)
{
    const struct planning *planning = context;
    rumor_service *service = planning->service;
    rumor_job *job = planning->base ? rumor_job_find_again(service, planning->base->spec->name,
                                                           planning->job_key)
                                    : NULL;
    if (job) {
        job->planning = false;
    }
    rumor_service_tick(service);
    if (go_on(planning, job) != RUMOR_OK) {
        rumor_commit_answer(service, planning->call, job ? job->changeset : 0);
    }
    rumor_blueprint_release(planning->made);
    rumor_service_resume_deferred(service);
}

/* They are made again for whoever asks. */
static void drop_plans_of_ended_jobs(const rumor_service *service)
{
    for (size_t i = 0; i < service->job_count; i++) {
        const rumor_job *job = service->jobs[i];
        if (job->condition == RUMOR_JOB_READY && rumor_cluster_has_ended(job->cluster)) {
            rumor_blueprint_drop_plan(job->blueprint);
        }
    }
}

rumor_status rumor_planning_start(rumor_service *service, rumor_job *job, rumor_call *call,
                                  rumor_proposal proposal, rumor_planned *then)
{
    if (job && job->planning) {
        rumor_service_defer(service, call);
        return RUMOR_OK;
    }
    struct planning *planning = RUMOR_NEW(&call->arena, struct planning, 1);
    if (!planning) {
        return rumor_fail_memory(&call->err, "a plan");
    }
    *planning =
        (struct planning){.service = service, .call = call, .proposal = proposal, .then = then};
    if (job) {
        RUMOR_TRY(rumor_blueprint_lend(job->blueprint, call));
        planning->job_key = job->key;
        planning->base = job->blueprint;
        job->planning = true;
    }
    drop_plans_of_ended_jobs(service);
    planning->task = (rumor_task){.work = plan, .done = finish, .context = planning};
    /* Workers wait for their job's plan, so it does not queue behind those of new jobs. */
    rumor_clerks_submit(service->clerks, job ? RUMOR_CLERK_REPLAN : RUMOR_CLERK_PLAN,
                        &planning->task);
    return RUMOR_OK;
}

static rumor_status adopt_plan(rumor_service *service, rumor_job *job, rumor_call *call,
                               rumor_blueprint *blueprint)
{
    const Rumor__V1__DataSpec *data = job->blueprint->spec->data;
    bool learned_features = data && data->features != blueprint->spec->data->features;
    RUMOR_TRY(rumor_job_adopt(job, blueprint, &call->err));
    if (learned_features && rumor_commit_row(job, &call->err) != RUMOR_OK) {
        rumor_job_break(job, &call->err);
        return call->err.code;
    }
    rumor_service_defer(service, call);
    return RUMOR_OK;
}

rumor_status rumor_planning_complete(rumor_job *job, rumor_call *call, uint32_t features)
{
    rumor_proposal proposal = {.spec = job->blueprint->spec, .features = features};
    return rumor_planning_start(job->service, job, call, proposal, adopt_plan);
}
