/* GetTopology has the store's clerk read an epoch, and PreviewTopology plans a job. The graphs'
 * clerk then draws for both. */
#include "coordinator/service/handlers.h"
#include "coordinator/service/job.h"
#include "coordinator/service/picture.h"
#include "coordinator/service/planning.h"

/* Copying more than this would hold up the loop; a million is a complete graph of 1,024 nodes. */
enum { MAX_LOADS = 1 << 20 };

struct viewing {
    rumor_task task;
    rumor_service *service;
    rumor_call *call;
    int64_t job_key;
    rumor_picture_input input;
};

/* NULL once the job is gone or has another spec. */
static rumor_job *job_of(const struct viewing *viewing)
{
    const Rumor__V1__JobSpec *spec = viewing->input.spec;
    rumor_job *job = rumor_job_find_again(viewing->service, spec->name, viewing->job_key);
    return job && job->blueprint->spec == spec ? job : NULL;
}

static uint32_t epoch_number(const struct viewing *viewing)
{
    return viewing->input.epoch ? viewing->input.epoch->number : 0;
}

static void draw(void *context)
{
    struct viewing *viewing = context;
    rumor_call *call = viewing->call;
    Rumor__V1__JobTopology *picture;
    if (rumor_picture_draw(&viewing->input, &call->arena, &picture, &call->err) == RUMOR_OK) {
        call->response = picture;
    }
}

static void finish(void *context)
{
    const struct viewing *viewing = context;
    rumor_job *job = job_of(viewing);
    if (job && viewing->input.outline) {
        rumor_arena_free(&job->outline_arena);
        job->outline = rumor_message_copy(&job->outline_arena, viewing->input.outline);
        job->outline_epoch = epoch_number(viewing);
    }
    viewing->call->done(viewing->call);
}

static rumor_status copy_loads(const rumor_job *job, struct viewing *viewing)
{
    uint32_t epoch = epoch_number(viewing);
    size_t total = 0;
    for (uint32_t rank = 0; rank < job->ranks; rank++) {
        total += job->gauges[rank].epoch == epoch ? job->gauges[rank].edge_count : 0;
    }
    total = total < MAX_LOADS ? total : MAX_LOADS;
    rumor_link_load *loads = RUMOR_NEW(&viewing->call->arena, rumor_link_load, total);
    if (!loads) {
        return rumor_fail_memory(&viewing->call->err, "a peer graph");
    }
    size_t count = 0;
    for (uint32_t rank = 0; rank < job->ranks; rank++) {
        const rumor_gauge *gauge = &job->gauges[rank];
        for (size_t i = 0; gauge->epoch == epoch && i < gauge->edge_count && count < total; i++) {
            loads[count++] = (rumor_link_load){rank, gauge->edges[i]};
        }
    }
    viewing->input.loads = loads;
    viewing->input.load_count = count;
    return RUMOR_OK;
}

static void start_drawing(void *context)
{
    struct viewing *viewing = context;
    rumor_call *call = viewing->call;
    const rumor_job *job = job_of(viewing);
    if (call->err.code != RUMOR_OK || (job && copy_loads(job, viewing) != RUMOR_OK)) {
        call->done(call);
        return;
    }
    if (job && job->outline && job->outline_epoch == epoch_number(viewing)) {
        viewing->input.outline = rumor_message_copy(&call->arena, job->outline);
    }
    viewing->task = (rumor_task){.work = draw, .done = finish, .context = viewing};
    rumor_clerks_submit(viewing->service->clerks, RUMOR_CLERK_GRAPH, &viewing->task);
}

static void read_epoch(void *context)
{
    struct viewing *viewing = context;
    rumor_call *call = viewing->call;
    uint32_t number = viewing->input.request->epoch;
    Rumor__V1__EpochRecord *epoch = NULL;
    if (rumor_store_read_epoch(viewing->service->store, viewing->job_key, number, &call->arena,
                               &epoch, &call->err) == RUMOR_OK &&
        !epoch && number > 0) {
        rumor_error_set(&call->err, RUMOR_NOT_FOUND,
                        "job '%s' has no epoch %u among the newest %d, which are kept",
                        viewing->input.spec->name, number, RUMOR_KEPT_EPOCHS);
    }
    viewing->input.epoch = epoch;
}

rumor_status rumor_handle_get_topology(rumor_service *service, rumor_job *job, rumor_call *call)
{
    struct viewing *viewing = RUMOR_NEW(&call->arena, struct viewing, 1);
    if (!viewing) {
        return rumor_fail_memory(&call->err, "a peer graph");
    }
    RUMOR_TRY(rumor_blueprint_lend(job->blueprint, call));
    *viewing = (struct viewing){
        .task = {.work = read_epoch, .done = start_drawing, .context = viewing},
        .service = service,
        .call = call,
        .job_key = job->key,
        .input = {.request = call->request, .spec = job->blueprint->spec},
    };
    rumor_clerks_submit(service->clerks, RUMOR_CLERK_STORE, &viewing->task);
    return RUMOR_OK;
}

static rumor_status draw_planned(rumor_service *service, rumor_job *job, rumor_call *call,
                                 rumor_blueprint *blueprint)
{
    (void)job;
    static const Rumor__V1__GetTopologyRequest whole = RUMOR__V1__GET_TOPOLOGY_REQUEST__INIT;
    struct viewing *viewing = RUMOR_NEW(&call->arena, struct viewing, 1);
    if (!viewing) {
        return rumor_fail_memory(&call->err, "a peer graph");
    }
    *viewing = (struct viewing){
        .service = service, .call = call, .input = {.request = &whole, .spec = blueprint->spec}};
    start_drawing(viewing);
    return RUMOR_OK;
}

rumor_status rumor_handle_preview_topology(rumor_service *service, rumor_job *job, rumor_call *call)
{
    rumor_proposal proposal = {.spec = call->request, .is_new = true};
    return rumor_planning_start(service, job, call, proposal, draw_planned);
}
