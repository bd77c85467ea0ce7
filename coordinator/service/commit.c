#include "coordinator/service/commit.h"

#include "common/clock.h"
#include "common/log.h"
#include "coordinator/service/deleted.h"
#include "coordinator/service/handlers.h"
#include "coordinator/service/job.h"

enum { RETRY_GAP_MS = 200, LOGGED_EVENTS_A_CHANGESET = 50 };

void rumor_commits_init(rumor_commits *commits)
{
    commits->open.number = 1;
    TAILQ_INIT(&commits->held);
}

rumor_change *rumor_commit_add(rumor_job *job, rumor_arena *arena, bool binding)
{
    rumor_change *change = RUMOR_NEW(arena, rumor_change, 1);
    if (!change) {
        rumor_arena_free(arena);
        return NULL;
    }
    *change = (rumor_change){.stored.job = job->key, .arena = *arena, .job = job};
    *arena = (rumor_arena){0};
    rumor_changeset *changeset = &job->service->commits.open;
    if (changeset->last) {
        changeset->last->stored.next = &change->stored;
    } else {
        changeset->first = change;
    }
    changeset->last = change;
    if (binding) {
        job->changeset = changeset->number;
    }
    return change;
}

rumor_status rumor_commit_row(rumor_job *job, rumor_error *err)
{
    rumor_arena arena = {0};
    rumor_job_row *row = RUMOR_NEW(&arena, rumor_job_row, 1);
    rumor_change *change = row ? rumor_commit_add(job, &arena, true) : NULL;
    if (!change) {
        return rumor_fail_memory(err, "a job's row");
    }
    change->blueprint = rumor_blueprint_share(job->blueprint);
    *row = (rumor_job_row){job->key,         job->id,          job->token,
                           job->link_secret, job->create_time, job->blueprint->spec,
                           job->shrunk_to};
    change->stored.row = row;
    return RUMOR_OK;
}

void rumor_commit_answer(rumor_service *service, rumor_call *call, uint64_t changeset)
{
    if (changeset <= service->commits.settled) {
        call->done(call);
        return;
    }
    call->changeset = changeset;
    TAILQ_INSERT_TAIL(&service->commits.held, call, link);
}

static rumor_change *next_change(const rumor_change *change)
{
    return (rumor_change *)change->stored.next;
}

static void free_changeset(rumor_changeset *changeset)
{
    while (changeset->first) {
        rumor_change change = *changeset->first;
        changeset->first = next_change(&change);
        rumor_blueprint_release(change.blueprint);
        rumor_arena_free(&change.arena);
    }
    changeset->last = NULL;
}

static void log_events(const rumor_changeset *changeset)
{
    size_t count = 0;
    for (const rumor_change *change = changeset->first; change; change = next_change(change)) {
        for (size_t i = 0; i < change->stored.event_count; i++) {
            if (count++ < LOGGED_EVENTS_A_CHANGESET) {
                rumor_log(RUMOR_LOG_INFO, "job %s: %s", change->job->name,
                          change->stored.events[i]->message);
            }
        }
    }
    if (count > LOGGED_EVENTS_A_CHANGESET) {
        rumor_log(RUMOR_LOG_INFO, "and %zu more events, which the API lists",
                  count - LOGGED_EVENTS_A_CHANGESET);
    }
}

static void succeed(rumor_service *service)
{
    rumor_commits *commits = &service->commits;
    if (commits->failure.code != RUMOR_OK) {
        rumor_log(RUMOR_LOG_WARNING, "the database can be written again");
        commits->failure.code = RUMOR_OK;
    }
    commits->commits++;
    commits->settled = commits->writing.number;
    struct rumor_calls held = TAILQ_HEAD_INITIALIZER(held);
    TAILQ_CONCAT(&held, &commits->held, link);
    for (rumor_call *call; (call = rumor_calls_pop(&held));) {
        rumor_commit_answer(service, call, call->changeset);
    }
    log_events(&commits->writing);
    bool removed = false;
    /* A removal is its job's last change. */
    for (rumor_change *change = commits->writing.first; change; change = next_change(change)) {
        if (change->stored.removes) {
            rumor_log(RUMOR_LOG_INFO, "job %s: deleted", change->job->name);
            rumor_deleted_add(change->job);
            rumor_job_remove(change->job);
            removed = true;
        }
    }
    if (removed) {
        rumor_service_resume_deferred(service);
    }
}

/* Metrics alone are not worth a reload. */
static void abandon(rumor_changeset *changeset, uint64_t settled)
{
    for (rumor_change *change = changeset->first; change; change = next_change(change)) {
        if (change->job->changeset > settled) {
            rumor_job_reload(change->job);
        }
    }
    free_changeset(changeset);
}

static void fail(rumor_service *service)
{
    rumor_commits *commits = &service->commits;
    bool known = commits->failure.code != RUMOR_OK;
    rumor_error_set(&commits->failure, RUMOR_UNAVAILABLE,
                    "the coordinator cannot record changes: %s", commits->outcome.message);
    if (!known) {
        rumor_log(RUMOR_LOG_ERROR, "%s; running epochs go on, and changes are refused",
                  commits->failure.message);
    }
    commits->failures++;
    commits->not_before_ms = service->now_ms + RETRY_GAP_MS;
    /* The open changeset builds on the failed one. */
    abandon(&commits->writing, commits->settled);
    abandon(&commits->open, commits->settled);
    commits->settled = commits->open.number++;
    for (rumor_call *call; (call = rumor_calls_pop(&commits->held));) {
        if (rumor_rpc_only_reads(call->method)) {
            rumor_service_defer(service, call);
        } else {
            call->err = commits->failure;
            call->done(call);
        }
    }
    rumor_service_resume_deferred(service);
}

static void write_changeset(void *context)
{
    rumor_service *service = context;
    rumor_commits *commits = &service->commits;
    double start = rumor_now_seconds();
    commits->outcome.code =
        rumor_store_commit(service->store, &commits->writing.first->stored, &commits->outcome);
    commits->outcome_seconds = rumor_now_seconds() - start;
}

static void finish_changeset(void *context)
{
    rumor_service *service = context;
    rumor_commits *commits = &service->commits;
    rumor_service_tick(service);
    commits->seconds += commits->outcome_seconds;
    (commits->outcome.code == RUMOR_OK ? succeed : fail)(service);
    free_changeset(&commits->writing);
    rumor_commit_start(service);
}

void rumor_commit_start(rumor_service *service)
{
    rumor_commits *commits = &service->commits;
    if (!commits->open.first || commits->writing.first ||
        service->now_ms < commits->not_before_ms) {
        return;
    }
    commits->writing = commits->open;
    commits->writing_since_ms = service->now_ms;
    commits->open = (rumor_changeset){.number = commits->writing.number + 1};
    commits->task =
        (rumor_task){.work = write_changeset, .done = finish_changeset, .context = service};
    rumor_clerks_submit(service->clerks, RUMOR_CLERK_STORE, &commits->task);
}
