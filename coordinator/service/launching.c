#include "coordinator/service/launching.h"

#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "common/utf8.h"
#include "coordinator/launch/kubernetes_grants.h"
#include "coordinator/service/commit.h"
#include "coordinator/service/handlers.h"
#include "coordinator/service/job.h"
#include "proto/json.h"

/* Between passes: once a change has had time to be committed, with work in hand, and with none. */
enum { SOON_MS = 50, BUSY_MS = 2000, IDLE_MS = 30000 };
enum { LONGEST_HOLDUP_BYTES = 1000 };

typedef struct {
    rumor_task task;
    rumor_service *service;
    rumor_launch_pass pass;
    rumor_blueprint **blueprints; /* one for each launch */
} service_pass;

rumor_status rumor_service_set_up_launching(rumor_service *service,
                                            const rumor_launching_options *options,
                                            rumor_error *err)
{
    rumor_launching *launching = &service->launching;
    RUMOR_TRY(rumor_store_read_id(service->store, &launching->arena, &launching->id, err));
    Rumor__V1__Contact *contact = &launching->contact;
    rumor__v1__contact__init(contact);
    contact->url = rumor_arena_strdup(&launching->arena, options->advertise);
    contact->pin = (char *)(options->pin ? options->pin : "");
    launching->pods_pin = options->pin_may_change ? NULL : options->pin;
    contact->is_guess = options->is_guess;
    contact->plain_http = options->plain_http;
    const char *grants =
        rumor_arena_strdup(&launching->arena, options->grants ? options->grants : "");
    if (!contact->url || !grants) {
        return rumor_fail_memory(err, "the coordinator's flags");
    }
    if (rumor_grants_validate(grants, err) != RUMOR_OK) {
        return rumor_fail_within(err, RUMOR_INVALID, "--kubernetes-allow");
    }
    launching->launcher.grants = grants;
    return options->kubernetes ? rumor_kube_open(options->kubernetes, options->account,
                                                 &launching->launcher.api, err)
                               : RUMOR_OK;
}

void rumor_launching_close(rumor_launching *launching)
{
    if (launching->launcher.api) {
        rumor_kube_interrupt(launching->launcher.api);
    }
}

void rumor_launching_destroy(rumor_launching *launching)
{
    rumor_kube_close(launching->launcher.api);
    json_decref(launching->launcher.memory);
    rumor_arena_free(&launching->arena);
}

rumor_status rumor_launching_admit(const rumor_service *service, const Rumor__V1__JobSpec *spec,
                                   rumor_error *err)
{
    /* Whoever applies a manifest does so with their own rights. */
    const rumor_launcher *launcher = &service->launching.launcher;
    return launcher->api && spec->launch
               ? rumor_grants_check(launcher->grants, spec->launch->kubernetes, err)
               : RUMOR_OK;
}

void rumor_launching_hasten(const rumor_job *job)
{
    rumor_service *service = job->service;
    if (job->blueprint->spec->launch) {
        service->launching.due_ms = RUMOR_MIN(service->launching.due_ms, service->now_ms + SOON_MS);
    }
}

void rumor_launching_resize(rumor_job *job, uint32_t workers)
{
    const Rumor__V1__JobSpec *spec = job->blueprint->spec;
    if (job->service->launching.launcher.api && spec->launch && workers < spec->workers) {
        job->shrunk_to = job->shrunk_to ? RUMOR_MIN(job->shrunk_to, workers) : workers;
    }
}

const char *rumor_launching_obstacle(const rumor_job *job)
{
    if (!job->blueprint->spec->launch || job->service->launching.launcher.api) {
        return NULL;
    }
    return "this coordinator starts no pods, since it runs without --kubernetes; give the output "
           "of `rumor manifest` to `kubectl apply -f -`";
}

rumor_status rumor_launching_explain(const rumor_job *job, rumor_arena *arena, Rumor__V1__Job *view,
                                     rumor_error *err)
{
    bool has_ended = rumor_cluster_has_ended(job->cluster);
    /* The first worker to join fixes the backend. */
    if (!*view->backend && !has_ended && rumor_launching_obstacle(job)) {
        view->reason = (char *)rumor_launching_obstacle(job);
    } else if (job->holdup && (!has_ended || strcmp(view->state, "failed") == 0)) {
        view->reason = rumor_arena_printf(arena, "%s%s%s", view->reason, *view->reason ? "; " : "",
                                          job->holdup);
    }
    return view->reason ? RUMOR_OK : rumor_fail_memory(err, "a job");
}

static rumor_manifest manifest_of(const rumor_job *job)
{
    const rumor_launching *launching = &job->service->launching;
    return (rumor_manifest){launching->id,
                            launching->contact.url,
                            job->id,
                            job->token,
                            .spec = job->blueprint->spec,
                            .pin = launching->pods_pin,
                            .plain_http = launching->contact.plain_http};
}

rumor_status rumor_handle_get_manifest(rumor_service *service, rumor_job *job, rumor_call *call)
{
    if (!job->blueprint->spec->launch) {
        return rumor_fail(&call->err, RUMOR_PRECONDITION,
                          "job '%s' has no `launch.kubernetes`, which names the image", job->name);
    }
    Rumor__V1__Manifest *response = rumor_call_new_response(call);
    rumor_manifest manifest = manifest_of(job);
    json_t *list = rumor_manifest_list(&manifest);
    char *text = list ? rumor_json_dump(list, true) : NULL;
    char *document = text ? rumor_arena_printf(&call->arena, "%s\n", text) : NULL;
    free(text);
    json_decref(list);
    if (!response || !document) {
        return rumor_fail_memory(&call->err, "a manifest");
    }
    response->document = document;
    call->response = response;
    rumor_commit_answer(service, call, job->changeset);
    return RUMOR_OK;
}

static rumor_launch_goal goal_of(const rumor_job *job)
{
    if (job->condition != RUMOR_JOB_READY || job->changeset > job->service->commits.settled) {
        return RUMOR_LAUNCH_LEAVE;
    }
    if (!rumor_cluster_has_ended(job->cluster)) {
        return RUMOR_LAUNCH_RUN;
    }
    const char *state = rumor_cluster_state(job->cluster);
    if (strcmp(state, "succeeded") == 0) {
        return RUMOR_LAUNCH_FINISH;
    }
    return strcmp(state, "failed") == 0 ? RUMOR_LAUNCH_HALT : RUMOR_LAUNCH_REMOVE;
}

static void release(service_pass *work)
{
    for (size_t i = 0; i < work->pass.count; i++) {
        rumor_blueprint_release(work->blueprints[i]);
    }
    rumor_arena_free(&work->pass.arena);
    free(work);
}

/* It must hold every job or none, since what is missing is removed. */
static bool gather(service_pass *work)
{
    const rumor_service *service = work->service;
    rumor_launch_pass *pass = &work->pass;
    pass->coordinator_id = service->launching.id;
    pass->launches = RUMOR_NEW(&pass->arena, rumor_launch, service->job_count + 1);
    work->blueprints = RUMOR_NEW(&pass->arena, rumor_blueprint *, service->job_count + 1);
    if (!pass->launches || !work->blueprints) {
        return false;
    }
    for (size_t i = 0; i < service->job_count; i++) {
        const rumor_job *job = service->jobs[i];
        if (!job->blueprint->spec->launch) {
            continue;
        }
        rumor_launch launch = {manifest_of(job), goal_of(job), .shrunk_to = job->shrunk_to};
        launch.manifest.job_id = rumor_arena_strdup(&pass->arena, job->id);
        launch.manifest.token = rumor_arena_strdup(&pass->arena, job->token);
        if (!launch.manifest.job_id || !launch.manifest.token) {
            return false;
        }
        work->blueprints[pass->count] = rumor_blueprint_share(job->blueprint);
        pass->launches[pass->count++] = launch;
    }
    return true;
}

static void reconcile(void *context)
{
    service_pass *work = context;
    rumor_launcher_reconcile(&work->service->launching.launcher, &work->pass);
}

static void apply_findings(rumor_job *job, const rumor_launch *launch)
{
    for (size_t i = 0; i < launch->note_count; i++) {
        rumor_cluster_note(job->cluster, launch->notes[i].kind, launch->notes[i].message);
    }
    if (launch->failure) {
        rumor_cluster_fail(job->cluster, launch->failure);
    }
    if (launch->has_shrunk && launch->shrunk_to == job->shrunk_to) {
        rumor_error err;
        job->shrunk_to = 0;
        if (rumor_commit_row(job, &err) != RUMOR_OK) {
            rumor_job_break(job, &err);
        }
        rumor_launching_hasten(job);
    }
    rumor_job_touch(job);
}

/* A job that has failed keeps its last one, which may be why. */
static void keep_holdup(rumor_job *job, const rumor_launch *launch)
{
    if (launch->goal == RUMOR_LAUNCH_RUN) {
        const char *holdup = launch->failure ? NULL : launch->holdup;
        free(job->holdup);
        job->holdup =
            holdup ? strndup(holdup, strlen(holdup) > LONGEST_HOLDUP_BYTES
                                         ? rumor_utf8_character_start(holdup, LONGEST_HOLDUP_BYTES)
                                         : LONGEST_HOLDUP_BYTES)
                   : NULL;
    }
}

static void finish(void *context)
{
    service_pass *work = context;
    rumor_service *service = work->service;
    rumor_launching *launching = &service->launching;
    rumor_service_tick(service);
    launching->is_working = false;
    launching->due_ms =
        RUMOR_MIN(launching->due_ms, service->now_ms + (work->pass.is_busy ? BUSY_MS : IDLE_MS));
    for (size_t i = 0; i < work->pass.count; i++) {
        const rumor_launch *launch = &work->pass.launches[i];
        rumor_job *job = rumor_job_find(service, launch->manifest.spec->name);
        bool has_news = launch->note_count > 0 || launch->failure || launch->has_shrunk;
        if (!job || job->condition != RUMOR_JOB_READY ||
            strcmp(job->id, launch->manifest.job_id) != 0) {
            continue;
        }
        keep_holdup(job, launch);
        if (has_news) {
            apply_findings(job, launch);
        }
    }
    release(work);
}

void rumor_launching_advance(rumor_service *service)
{
    rumor_launching *launching = &service->launching;
    if (!launching->launcher.api || launching->is_working || service->closing ||
        service->now_ms < launching->due_ms) {
        return;
    }
    service_pass *work = calloc(1, sizeof *work);
    if (!work) {
        return;
    }
    work->service = service;
    if (!gather(work)) {
        release(work);
        return;
    }
    launching->is_working = true;
    launching->due_ms = RUMOR_NEVER;
    work->task = (rumor_task){.work = reconcile, .done = finish, .context = work};
    rumor_clerks_submit(service->clerks, RUMOR_CLERK_LAUNCH, &work->task);
}
