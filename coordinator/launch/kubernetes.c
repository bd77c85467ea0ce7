#include "coordinator/launch/kubernetes.h"

#include <stdio.h>
#include <string.h>

#include "common/clock.h"
#include "common/log.h"
#include "coordinator/launch/kubernetes_grants.h"
#include "coordinator/launch/kubernetes_pods.h"

/* One job's part of a pass. */
typedef struct {
    rumor_kube *api;
    const char *grants;
    rumor_arena *arena;
    rumor_launch *launch;
    char name[RUMOR_OBJECT_NAME_SIZE];
    json_t *job;      /* the Kubernetes Job, or NULL */
    json_t *memory;   /* "troubles", "owner", "workers" and "deadline", from earlier passes */
    json_t *troubles; /* the keys of those that have been told and are still there */
} job_turn;

static bool note(job_turn *turn, const char *kind, const char *message)
{
    rumor_launch *launch = turn->launch;
    if (!launch->notes) {
        launch->notes = RUMOR_NEW(turn->arena, rumor_launch_note, RUMOR_MOST_LAUNCH_NOTES);
    }
    if (!launch->notes || !message || launch->note_count == RUMOR_MOST_LAUNCH_NOTES) {
        return false;
    }
    char *copy = rumor_arena_strdup(turn->arena, message);
    if (copy) {
        launch->notes[launch->note_count++] = (rumor_launch_note){kind, copy};
    }
    return copy != NULL;
}

#define NOTE(turn, ...) note((turn), "launch", rumor_arena_printf((turn)->arena, __VA_ARGS__))

/* One event for as long as a trouble lasts. One that finds no room is told by a later pass. */
static void note_trouble(job_turn *turn, const char *key, const char *kind, const char *message)
{
    bool holds_up = strcmp(kind, "pod-waiting") == 0 || strcmp(kind, "launch-error") == 0;
    if (holds_up && message && !turn->launch->holdup) {
        turn->launch->holdup = rumor_arena_strdup(turn->arena, message);
    }
    if (json_object_get(turn->troubles, key) ||
        json_object_get(json_object_get(turn->memory, "troubles"), key) ||
        note(turn, kind, message)) {
        json_object_set_new(turn->troubles, key, json_true());
    }
}

static const char *uid_of(const job_turn *turn)
{
    return rumor_kube_text(turn->job, "metadata.uid");
}

static json_int_t count_of(const job_turn *turn, const char *path)
{
    return json_integer_value(rumor_kube_field(turn->job, path));
}

static rumor_status list_pods(const job_turn *turn, const char *fields, json_t **pods,
                              rumor_error *err)
{
    char labels[128];
    snprintf(labels, sizeof labels, "batch.kubernetes.io/controller-uid=%s", uid_of(turn));
    return rumor_kube_list(turn->api, RUMOR_KUBE_PODS, labels, fields, pods, err);
}

static bool is_from_pod_security(const char *refusal)
{
    return strstr(refusal, "violates PodSecurity") != NULL;
}

/* An image may need its own user, so that is taken from it only where the namespace insists. The
 * standard may be the whole cluster's, and only a trial shows it. Other refusals, such as a
 * quota's, come after Pod Security's, and are told when real pods meet them. */
static rumor_status learn_standard(job_turn *turn, rumor_error *err)
{
    rumor_manifest *manifest = &turn->launch->manifest;
    if (*manifest->spec->launch->kubernetes->pod_security) {
        return RUMOR_OK;
    }
    rumor_status status =
        rumor_kube_dry_run(turn->api, RUMOR_KUBE_PODS, rumor_manifest_probe(manifest), err);
    manifest->admits_baseline = status != RUMOR_DENIED || !is_from_pod_security(err->message);
    return status == RUMOR_DENIED || status == RUMOR_INVALID ? RUMOR_OK : status;
}

static rumor_status create_job(job_turn *turn, uint32_t pods, rumor_error *err)
{
    rumor_launch *launch = turn->launch;
    /* The job may have been accepted by a coordinator with other flags. */
    RUMOR_TRY(rumor_grants_check(turn->grants, launch->manifest.spec->launch->kubernetes, err));
    RUMOR_TRY(learn_standard(turn, err));
    rumor_status status = rumor_kube_create(
        turn->api, RUMOR_KUBE_JOBS, rumor_manifest_job(&launch->manifest, pods), &turn->job, err);
    if (status == RUMOR_OK) {
        const json_t *user =
            rumor_kube_field(turn->job, "spec.template.spec.securityContext.runAsUser");
        char who[32] = "the image's user";
        if (user) {
            snprintf(who, sizeof who, "user %lld", (long long)json_integer_value(user));
        }
        NOTE(turn, "created the Kubernetes Job %s of size %u, to run as %s", turn->name, pods, who);
    } else if (status == RUMOR_INVALID) {
        launch->failure = rumor_arena_strdup(turn->arena, err->message);
    }
    return status;
}

static rumor_status create_once(const job_turn *turn, rumor_kube_kind kind, json_t *object,
                                rumor_error *err)
{
    rumor_status status = rumor_kube_create(turn->api, kind, object, NULL, err);
    return status == RUMOR_EXISTS ? RUMOR_OK : status;
}

/* They come second and belong to the Job, so Kubernetes removes them, whatever happens to us. Nor
 * do we need the right to read Secrets. No pod starts without the last two. */
static rumor_status create_belongings(job_turn *turn, rumor_error *err)
{
    const rumor_manifest *manifest = &turn->launch->manifest;
    const char *uid = uid_of(turn);
    if (strcmp(rumor_kube_text(turn->memory, "owner"), uid) == 0) {
        return RUMOR_OK;
    }
    RUMOR_TRY(create_once(turn, RUMOR_KUBE_SERVICES, rumor_manifest_service(manifest, uid), err));
    RUMOR_TRY(create_once(turn, RUMOR_KUBE_CONFIG_MAPS, rumor_manifest_size(manifest, uid), err));
    RUMOR_TRY(create_once(turn, RUMOR_KUBE_SECRETS, rumor_manifest_secret(manifest, uid), err));
    json_object_set_new(turn->memory, "owner", json_string(uid));
    return RUMOR_OK;
}

/* Before the Job is resized, so that new pods read the new size. */
static rumor_status state_size(job_turn *turn, rumor_error *err)
{
    const rumor_manifest *manifest = &turn->launch->manifest;
    if (json_integer_value(json_object_get(turn->memory, "workers")) != manifest->spec->workers) {
        rumor_status status = rumor_kube_patch(turn->api, RUMOR_KUBE_CONFIG_MAPS, turn->name,
                                               rumor_manifest_size(manifest, uid_of(turn)), err);
        if (status == RUMOR_NOT_FOUND) {
            json_object_del(turn->memory, "owner");
        }
        RUMOR_TRY(status);
        json_object_set_new(turn->memory, "workers", json_integer(manifest->spec->workers));
    }
    return RUMOR_OK;
}

static rumor_status resize(job_turn *turn, uint32_t size, rumor_error *err)
{
    if (count_of(turn, "spec.completions") != size) {
        json_t *changes =
            json_pack("{s:{s:i, s:i}}", "spec", "completions", (int)size, "parallelism", (int)size);
        RUMOR_TRY(rumor_kube_patch(turn->api, RUMOR_KUBE_JOBS, turn->name, changes, err));
        NOTE(turn, "resized the Kubernetes Job %s to %u", turn->name, size);
    } else if (turn->launch->shrunk_to) {
        json_t *pods;
        RUMOR_TRY(list_pods(turn, "", &pods, err));
        turn->launch->has_shrunk = rumor_pods_have_shrunk(turn->job, pods, size);
        json_decref(pods);
    }
    return RUMOR_OK;
}

/* Asks for events only while some pod is being created. */
static rumor_status find_holdups(const job_turn *turn, const json_t *pods, json_t **holdups,
                                 rumor_error *err)
{
    *holdups = NULL;
    for (size_t i = 0; i < json_array_size(pods); i++) {
        if (rumor_pod_is_being_created(json_array_get(pods, i))) {
            json_t *events;
            RUMOR_TRY(rumor_kube_list(turn->api, RUMOR_KUBE_EVENTS, "",
                                      "involvedObject.kind=Pod,reason!=FailedScheduling,"
                                      "reason!=Scheduled,reason!=Created,reason!=Started",
                                      &events, err));
            *holdups = rumor_pods_find_holdups(events);
            json_decref(events);
            break;
        }
    }
    return RUMOR_OK;
}

static rumor_status inspect_pods(job_turn *turn, rumor_error *err)
{
    json_t *pods;
    RUMOR_TRY(list_pods(turn, "status.phase!=Running,status.phase!=Succeeded", &pods, err));
    json_t *holdups;
    rumor_status status = find_holdups(turn, pods, &holdups, err);
    for (size_t i = 0; i < json_array_size(pods); i++) {
        rumor_pod_trouble trouble;
        if (rumor_pod_diagnose(json_array_get(pods, i), holdups, &trouble)) {
            note_trouble(turn, trouble.key, trouble.kind, trouble.message);
        }
        if (trouble.may_lack_secret) {
            json_object_del(turn->memory, "owner");
        }
    }
    json_decref(holdups);
    json_decref(pods);
    const char *spent = rumor_kube_text(turn->job, "status.failedIndexes");
    if (*spent) {
        note_trouble(turn, spent, "pod-failed",
                     rumor_arena_printf(turn->arena,
                                        "pods with index %s have used up their retries", spent));
    }
    return status;
}

/* A quota or an admission rule refuses the Job's controller, and not us. */
static rumor_status inspect_refusals(job_turn *turn, rumor_error *err)
{
    if (count_of(turn, "status.active") + count_of(turn, "status.succeeded") >=
        count_of(turn, "spec.completions")) {
        return RUMOR_OK;
    }
    char fields[128];
    json_t *events;
    snprintf(fields, sizeof fields, "reason=FailedCreate,involvedObject.uid=%s", uid_of(turn));
    RUMOR_TRY(rumor_kube_list(turn->api, RUMOR_KUBE_EVENTS, "", fields, &events, err));
    if (json_array_size(events) > 0) {
        const json_t *newest = json_array_get(events, json_array_size(events) - 1);
        const char *refusal = rumor_kube_text(newest, "message");
        const char *remedy =
            is_from_pod_security(refusal) ? " (submit the job with `podSecurity: restricted`)" : "";
        note_trouble(
            turn, "pods refused", "launch-error",
            rumor_arena_printf(turn->arena, "Kubernetes refused a pod%s: %s", remedy, refusal));
    }
    json_decref(events);
    return RUMOR_OK;
}

static bool is_over(const job_turn *turn)
{
    return rumor_kube_condition(turn->job, "Failed", "True") ||
           rumor_kube_condition(turn->job, "Complete", "True");
}

static rumor_status run(job_turn *turn, rumor_error *err)
{
    rumor_launch *launch = turn->launch;
    uint32_t workers = launch->shrunk_to ? launch->shrunk_to : launch->manifest.spec->workers;
    uint32_t size = rumor_manifest_pods(&launch->manifest, workers);
    if (!turn->job) {
        RUMOR_TRY(create_job(turn, size, err));
    }
    if (is_over(turn)) {
        launch->failure = rumor_arena_printf(
            turn->arena, "all of its pods have ended before it did; see kubectl logs job/%s",
            turn->name);
        return inspect_pods(turn, err);
    }
    RUMOR_TRY(create_belongings(turn, err));
    RUMOR_TRY(state_size(turn, err));
    RUMOR_TRY(resize(turn, size, err));
    RUMOR_TRY(inspect_pods(turn, err));
    return inspect_refusals(turn, err);
}

/* A script goes on after its job has ended, to save the model or to print why it failed. */
static rumor_status is_quiet(job_turn *turn, bool *quiet, rumor_error *err)
{
    double patience = turn->launch->manifest.spec->timeouts->stall_seconds;
    if (!json_object_get(turn->memory, "deadline")) {
        json_object_set_new(turn->memory, "deadline", json_real(rumor_now_seconds() + patience));
    }
    json_t *pods;
    RUMOR_TRY(list_pods(turn, "status.phase=Running", &pods, err));
    *quiet = json_array_size(pods) == 0;
    if (!*quiet &&
        rumor_now_seconds() > json_real_value(json_object_get(turn->memory, "deadline"))) {
        NOTE(turn, "pod %s still runs %g s after the end (timeouts.stallSeconds), and is stopped",
             rumor_kube_text(json_array_get(pods, 0), "metadata.name"), patience);
        *quiet = true;
    }
    json_decref(pods);
    return RUMOR_OK;
}

static rumor_status wind_up(job_turn *turn, rumor_error *err)
{
    rumor_launch_goal goal = turn->launch->goal;
    bool quiet = true;
    RUMOR_TRY(goal == RUMOR_LAUNCH_REMOVE ? RUMOR_OK : is_quiet(turn, &quiet, err));
    if (quiet && goal == RUMOR_LAUNCH_HALT) {
        RUMOR_TRY(rumor_kube_patch(turn->api, RUMOR_KUBE_JOBS, turn->name,
                                   json_pack("{s:{s:b}}", "spec", "suspend", true), err));
        NOTE(turn, "suspended the Kubernetes Job %s; its failed pods stay until the job is deleted",
             turn->name);
    } else if (quiet) {
        RUMOR_TRY(rumor_kube_delete(turn->api, RUMOR_KUBE_JOBS, turn->name, err));
        NOTE(turn, "removed the Kubernetes Job %s", turn->name);
    }
    return RUMOR_OK;
}

static bool has_work(const job_turn *turn)
{
    switch (turn->launch->goal) {
    case RUMOR_LAUNCH_LEAVE:
    case RUMOR_LAUNCH_RUN:
        return true;
    case RUMOR_LAUNCH_HALT:
        return turn->job && !is_over(turn) &&
               !json_is_true(rumor_kube_field(turn->job, "spec.suspend"));
    default:
        return turn->job != NULL;
    }
}

/* `outage` is why the API server is not to be asked again in this pass, if it is not RUMOR_OK. */
static void take_turn(job_turn *turn, rumor_error *outage)
{
    rumor_launch_goal goal = turn->launch->goal;
    if (goal == RUMOR_LAUNCH_LEAVE || rumor_kube_field(turn->job, "metadata.deletionTimestamp")) {
        return;
    }
    turn->troubles = json_object();
    rumor_error err = *outage;
    if (err.code == RUMOR_OK) {
        err.code = (goal == RUMOR_LAUNCH_RUN ? run : wind_up)(turn, &err);
    }
    if (err.code == RUMOR_UNAVAILABLE || err.code == RUMOR_INTERRUPTED) {
        *outage = err;
    }
    if (err.code != RUMOR_OK && err.code != RUMOR_INTERRUPTED) {
        char key[32];
        snprintf(key, sizeof key, "error %d", (int)err.code);
        note_trouble(turn, key, "launch-error", err.message);
        /* It did not get to see whether the others are over. */
        json_object_update(turn->troubles, json_object_get(turn->memory, "troubles"));
    }
    json_object_set_new(turn->memory, "troubles", turn->troubles);
}

/* Fills `jobs` with this coordinator's, by name. */
static rumor_status list_jobs(rumor_kube *api, const char *coordinator_id, json_t *jobs,
                              rumor_error *err)
{
    char labels[128];
    json_t *list;
    snprintf(labels, sizeof labels, RUMOR_COORDINATOR_LABEL "=%s", coordinator_id);
    RUMOR_TRY(rumor_kube_list(api, RUMOR_KUBE_JOBS, labels, "", &list, err));
    int failed = 0;
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *job = json_array_get(list, i);
        failed |= json_object_set(jobs, rumor_kube_text(job, "metadata.name"), job);
    }
    json_decref(list);
    return failed ? rumor_fail_memory(err, "the list of Kubernetes Jobs") : RUMOR_OK;
}

static rumor_status remove_orphans(rumor_kube *api, json_t *jobs, rumor_error *err)
{
    for (void *at = json_object_iter(jobs); at; at = json_object_iter_next(jobs, at)) {
        const char *name = json_object_iter_key(at);
        if (!rumor_kube_field(json_object_iter_value(at), "metadata.deletionTimestamp")) {
            RUMOR_TRY(rumor_kube_delete(api, RUMOR_KUBE_JOBS, name, err));
            rumor_log(RUMOR_LOG_INFO, "removed the Kubernetes Job %s of a deleted job", name);
        }
    }
    return RUMOR_OK;
}

static void log_health(rumor_launcher *launcher, const rumor_error *err)
{
    bool fails = err->code != RUMOR_OK;
    if (fails != launcher->is_failing && err->code != RUMOR_INTERRUPTED) {
        rumor_log(RUMOR_LOG_WARNING, "%s", fails ? err->message : "Kubernetes answers again");
    }
    launcher->is_failing = fails;
}

void rumor_launcher_reconcile(rumor_launcher *launcher, rumor_launch_pass *pass)
{
    json_t *jobs = json_object();
    json_t *memory = json_object();
    rumor_error outage = {0};
    outage.code = list_jobs(launcher->api, pass->coordinator_id, jobs, &outage);
    for (size_t i = 0; i < pass->count; i++) {
        job_turn turn = {launcher->api, launcher->grants, &pass->arena,
                         .launch = &pass->launches[i]};
        rumor_manifest_name(&turn.launch->manifest, turn.name);
        turn.job = json_incref(json_object_get(jobs, turn.name));
        json_object_del(jobs, turn.name);
        if (has_work(&turn)) {
            json_t *earlier = json_object_get(launcher->memory, turn.name);
            turn.memory = earlier ? json_incref(earlier) : json_object();
            take_turn(&turn, &outage);
            json_object_set_new(memory, turn.name, turn.memory);
            pass->is_busy = true;
        }
        json_decref(turn.job);
    }
    if (outage.code == RUMOR_OK) {
        outage.code = remove_orphans(launcher->api, jobs, &outage);
    }
    log_health(launcher, &outage);
    pass->is_busy |= launcher->is_failing;
    json_decref(jobs);
    json_decref(launcher->memory);
    launcher->memory = memory;
}
