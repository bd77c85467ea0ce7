/* The method with which a launcher keeps its ranks and hears how the job is. */
#include "coordinator/service/commit.h"
#include "coordinator/service/handlers.h"
#include "coordinator/service/job.h"

/* A schedule of the job's own can be large, and a launcher has no use for it. */
static Rumor__V1__JobSpec *without_topology(const Rumor__V1__JobSpec *whole, rumor_arena *arena)
{
    Rumor__V1__JobSpec spec = *whole;
    spec.topology = NULL;
    return rumor_message_copy(arena, &spec);
}

rumor_status rumor_handle_enlist(rumor_service *service, rumor_job *job, rumor_call *call)
{
    rumor_arena *arena = &call->arena;
    rumor_error *err = &call->err;
    const Rumor__V1__JobSpec *spec = job->blueprint->spec;
    Rumor__V1__ListWorkersResponse *members;
    Rumor__V1__EnlistResponse *response = rumor_call_new_response(call);
    if (!response) {
        return err->code;
    }
    RUMOR_TRY(rumor_blueprint_lend(job->blueprint, call));
    RUMOR_TRY(rumor_job_describe(job, arena, &response->job, err));
    RUMOR_TRY(rumor_cluster_workers(job->cluster, arena, &members, err));
    RUMOR_TRY(rumor_claims_renew(&job->claims, spec, members, call->request, service->lease_ms,
                                 arena, response, err));
    response->job->spec = without_topology(spec, arena);
    response->job->token = rumor_arena_strdup(arena, job->token);
    response->job_id = rumor_arena_strdup(arena, job->id);
    if (!response->job->spec || !response->job->token || !response->job_id) {
        return rumor_fail_memory(err, "an answer");
    }
    call->response = response;
    rumor_commit_answer(service, call, job->changeset);
    return RUMOR_OK;
}
