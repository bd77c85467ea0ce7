#include "coordinator/service/job.h"

#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/macros.h"
#include "common/placement.h"
#include "coordinator/service/commit.h"
#include "coordinator/service/launching.h"
#include "coordinator/service/polls.h"
#include "coordinator/service/series.h"

enum { RELOAD_RETRY_MS = 1000 };

size_t rumor_job_position(const rumor_service *service, const char *name)
{
    size_t low = 0;
    size_t high = service->job_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(service->jobs[middle]->name, name) < 0) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

rumor_job *rumor_job_find(const rumor_service *service, const char *name)
{
    size_t position = rumor_job_position(service, name);
    bool found = position < service->job_count && strcmp(service->jobs[position]->name, name) == 0;
    return found ? service->jobs[position] : NULL;
}

rumor_job *rumor_job_find_again(const rumor_service *service, const char *name, int64_t key)
{
    rumor_job *job = rumor_job_find(service, name);
    return job && job->key == key ? job : NULL;
}

/* An empty job in its place in the list; NULL when memory runs out. */
static rumor_job *insert(rumor_service *service, const char *name, int64_t key)
{
    rumor_job **jobs =
        (rumor_job **)reallocarray((void *)service->jobs, service->job_count + 1, sizeof(void *));
    if (!jobs) {
        return NULL;
    }
    service->jobs = jobs;
    rumor_job *job = calloc(1, sizeof *job);
    if (!job) {
        return NULL;
    }
    job->service = service;
    job->key = key;
    job->due_ms = RUMOR_NEVER;
    snprintf(job->name, sizeof job->name, "%s", name);
    TAILQ_INIT(&job->fed);
    TAILQ_INIT(&job->parked);
    size_t position = rumor_job_position(service, name);
    for (size_t i = service->job_count; i > position; i--) {
        jobs[i] = jobs[i - 1];
    }
    jobs[position] = job;
    service->job_count++;
    service->last_key = RUMOR_MAX(service->last_key, key);
    return job;
}

static void untouch(rumor_job *job)
{
    if (job->touched) {
        TAILQ_REMOVE(&job->service->touched, job, touched_link);
        job->touched = false;
    }
}

void rumor_job_touch(rumor_job *job)
{
    if (!job->touched) {
        TAILQ_INSERT_TAIL(&job->service->touched, job, touched_link);
        job->touched = true;
    }
}

void rumor_job_remove(rumor_job *job)
{
    rumor_service *service = job->service;
    rumor_error gone;
    rumor_error_set(&gone, RUMOR_NOT_FOUND, "job '%s' was deleted", job->name);
    rumor_polls_refuse(job, &gone);
    untouch(job);
    for (size_t i = rumor_job_position(service, job->name); i + 1 < service->job_count; i++) {
        service->jobs[i] = service->jobs[i + 1];
    }
    service->job_count--;
    for (uint32_t rank = 0; rank < job->ranks; rank++) {
        rumor_gauge_clear(&job->gauges[rank]);
    }
    free(job->gauges);
    free((void *)job->parked_by_rank);
    rumor_series_free(&job->series);
    free(job->failed_processes);
    free(job->holdup);
    rumor_claims_free(&job->claims);
    rumor_arena_free(&job->outline_arena);
    rumor_cluster_destroy(job->cluster);
    rumor_blueprint_release(job->blueprint);
    free(job);
}

static rumor_status make_room(rumor_job *job, uint32_t ranks, rumor_error *err)
{
    if (ranks <= job->ranks) {
        return RUMOR_OK;
    }
    rumor_gauge *gauges = reallocarray(job->gauges, ranks, sizeof *gauges);
    if (gauges) {
        job->gauges = gauges;
    }
    rumor_call **parked =
        (rumor_call **)reallocarray((void *)job->parked_by_rank, ranks, sizeof(void *));
    if (parked) {
        job->parked_by_rank = parked;
    }
    if (!gauges || !parked) {
        return rumor_fail_memory(err, "a job's ranks");
    }
    for (; job->ranks < ranks; job->ranks++) {
        gauges[job->ranks] = (rumor_gauge){0};
        parked[job->ranks] = NULL;
    }
    return RUMOR_OK;
}

rumor_status rumor_job_adopt(rumor_job *job, rumor_blueprint *blueprint, rumor_error *err)
{
    RUMOR_TRY(make_room(job, blueprint->spec->workers, err));
    rumor_blueprint_share(blueprint);
    rumor_blueprint_release(job->blueprint);
    job->blueprint = blueprint;
    job->outline = NULL;
    return RUMOR_OK;
}

static rumor_status start_afresh(rumor_job *job, rumor_blueprint *blueprint, rumor_error *err)
{
    char secret[RUMOR_SECRET_LENGTH + 1];
    RUMOR_TRY(rumor_secret_make(secret, err));
    RUMOR_TRY(rumor_secret_make(job->id, err));
    RUMOR_TRY(rumor_secret_make(job->link_secret, err));
    snprintf(job->token, sizeof job->token, "%s.%s", blueprint->spec->name, secret);
    job->create_time = rumor_unix_seconds();
    RUMOR_TRY(rumor_job_adopt(job, blueprint, err));
    RUMOR_TRY(
        rumor_cluster_create(blueprint->spec, NULL, job->service->lease_ms, &job->cluster, err));
    return rumor_commit_row(job, err);
}

rumor_status rumor_job_create(rumor_service *service, rumor_blueprint *blueprint, rumor_job **out,
                              rumor_error *err)
{
    rumor_job *job = insert(service, blueprint->spec->name, service->last_key + 1);
    if (!job) {
        return rumor_fail_memory(err, "a job");
    }
    rumor_status status = start_afresh(job, blueprint, err);
    if (status != RUMOR_OK) {
        rumor_job_remove(job);
        return status;
    }
    *out = job;
    return RUMOR_OK;
}

/* A job as the store has it. */
struct stored_job {
    rumor_task task;
    rumor_job *job;
    rumor_arena arena;
    rumor_job_row row;
    rumor_cluster_records records;
    rumor_error err;
};

static rumor_status restore(rumor_job *job, struct stored_job *stored, rumor_error *err)
{
    const rumor_job_row *row = &stored->row;
    snprintf(job->id, sizeof job->id, "%s", row->id);
    snprintf(job->token, sizeof job->token, "%s", row->token);
    snprintf(job->link_secret, sizeof job->link_secret, "%s", row->link_secret);
    job->create_time = row->create_time;
    job->shrunk_to = row->shrunk_to;
    rumor_blueprint *blueprint;
    RUMOR_TRY(rumor_blueprint_restore(row->spec, &job->service->plan_budget, &blueprint, err));
    rumor_status status = rumor_job_adopt(job, blueprint, err);
    rumor_blueprint_release(blueprint);
    RUMOR_TRY(status);
    RUMOR_TRY(rumor_cluster_create(job->blueprint->spec,
                                   stored->records.cluster ? &stored->records : NULL,
                                   job->service->lease_ms, &job->cluster, err));
    job->condition = RUMOR_JOB_READY;
    rumor_job_touch(job);
    return RUMOR_OK;
}

static rumor_status load(rumor_service *service, int64_t key, struct stored_job *stored,
                         rumor_error *err)
{
    RUMOR_TRY(rumor_store_read_job(service->store, key, &stored->arena, &stored->row,
                                   &stored->records, err));
    rumor_job *job = insert(service, stored->row.spec->name, key);
    if (!job) {
        return rumor_fail_memory(err, "a job");
    }
    job->claims.restored_ms = service->lease_ms;
    return restore(job, stored, err);
}

rumor_status rumor_jobs_load(rumor_service *service, rumor_error *err)
{
    for (int64_t key = 0;;) {
        RUMOR_TRY(rumor_store_next_job(service->store, key, &key, err));
        if (key == 0) {
            return RUMOR_OK;
        }
        struct stored_job stored = {0};
        rumor_status status = load(service, key, &stored, err);
        rumor_arena_free(&stored.arena);
        RUMOR_TRY(status);
    }
}

static void set_due(rumor_job *job, int64_t due_ms)
{
    job->due_ms = due_ms;
    job->service->due_ms = RUMOR_MIN(job->service->due_ms, due_ms);
}

static void break_down(rumor_job *job, const char *why)
{
    rumor_log(RUMOR_LOG_ERROR, "job %s cannot be reloaded, and will be tried again: %s", job->name,
              why);
    job->condition = RUMOR_JOB_BROKEN;
    set_due(job, job->service->now_ms + RELOAD_RETRY_MS);
}

static void read_again(void *context)
{
    struct stored_job *stored = context;
    stored->err.code =
        rumor_store_read_job(stored->job->service->store, stored->job->key, &stored->arena,
                             &stored->row, &stored->records, &stored->err);
}

static void finish_reload(void *context)
{
    struct stored_job *stored = context;
    rumor_job *job = stored->job;
    rumor_service *service = job->service;
    if (stored->err.code == RUMOR_NOT_FOUND) {
        rumor_job_remove(job); /* its creation was what failed */
    } else if (stored->err.code != RUMOR_OK || restore(job, stored, &stored->err) != RUMOR_OK) {
        break_down(job, stored->err.message);
    }
    rumor_arena_free(&stored->arena);
    free(stored);
    rumor_service_resume_deferred(service);
}

/* The store must have all of the job's changes that it will ever get. */
static void start_reload(rumor_job *job)
{
    struct stored_job *stored = calloc(1, sizeof *stored);
    if (!stored) {
        break_down(job, "there is no memory");
        return;
    }
    job->condition = RUMOR_JOB_RELOADING;
    job->due_ms = RUMOR_NEVER;
    stored->job = job;
    stored->task = (rumor_task){.work = read_again, .done = finish_reload, .context = stored};
    rumor_clerks_submit(job->service->clerks, RUMOR_CLERK_STORE, &stored->task);
}

static void discard_cluster(rumor_job *job, const rumor_error *why)
{
    rumor_polls_refuse(job, why);
    rumor_cluster_destroy(job->cluster);
    job->cluster = NULL;
}

void rumor_job_reload(rumor_job *job)
{
    if (job->condition != RUMOR_JOB_RELOADING) {
        discard_cluster(job, &job->service->commits.failure);
        start_reload(job);
    }
}

void rumor_job_break(rumor_job *job, const rumor_error *cause)
{
    rumor_error why;
    rumor_error_set(&why, RUMOR_UNAVAILABLE, "%s", cause->message);
    discard_cluster(job, &why);
    break_down(job, why.message);
}

static Rumor__V1__Epoch *summarize(const rumor_job *job, const Rumor__V1__EpochRecord *record,
                                   rumor_arena *arena)
{
    static char *const purposes[] = {
        [RUMOR__V1__PURPOSE__PURPOSE_TRAIN] = "train",
        [RUMOR__V1__PURPOSE__PURPOSE_MEAN] = "mean",
        [RUMOR__V1__PURPOSE__PURPOSE_PUBLISH] = "publish",
        [RUMOR__V1__PURPOSE__PURPOSE_BORROW] = "borrow",
    };
    Rumor__V1__Epoch *epoch = rumor_message_new(arena, &rumor__v1__epoch__descriptor);
    if (!epoch) {
        return NULL;
    }
    uint32_t mixing = 0;
    for (size_t i = 0; i < record->n_seats; i++) {
        mixing += record->seats[i]->mixes != 0;
    }
    epoch->number = record->number;
    epoch->time = rumor_unix_seconds();
    epoch->purpose = purposes[record->purpose];
    epoch->graph = record->topology->graph;
    /* Rounded up, since one replica publishes for its whole node. */
    const Rumor__V1__SyncSpec *sync = record->sync ? record->sync : job->blueprint->spec->sync;
    uint32_t node_ranks = rumor_shard_count(record->grid) * sync->group->size;
    epoch->nodes = (mixing + node_ranks - 1) / node_ranks;
    epoch->members = (uint32_t)record->n_seats;
    return epoch;
}

static bool has_news(const rumor_cluster_changes *changes)
{
    const rumor_cluster_records *records = &changes->records;
    return records->cluster || records->epoch || records->member_count > 0 ||
           records->layout_count > 0 || changes->event_count > 0;
}

/* Takes over the arena when there is something to store. */
static rumor_status record(rumor_job *job, const rumor_cluster_changes *changes, rumor_arena *arena,
                           rumor_error *err)
{
    const rumor_cluster_records *records = &changes->records;
    if (!has_news(changes)) {
        return RUMOR_OK;
    }
    const Rumor__V1__Epoch *epoch = records->epoch ? summarize(job, records->epoch, arena) : NULL;
    rumor_change *change = epoch || !records->epoch ? rumor_commit_add(job, arena, true) : NULL;
    if (!change) {
        return rumor_fail_memory(err, "a job's changes");
    }
    change->stored.records = *records;
    change->stored.epoch = epoch;
    change->stored.events = changes->events;
    change->stored.event_count = changes->event_count;
    double time = rumor_unix_seconds();
    for (size_t i = 0; i < changes->event_count; i++) {
        changes->events[i]->time = time;
    }
    for (size_t i = 0; i < records->member_count && !rumor_cluster_has_ended(job->cluster); i++) {
        const Rumor__V1__MemberRecord *member = records->members[i];
        if (member->rank < job->ranks && (member->gone[0] || !member->worker_id[0])) {
            rumor_gauge_clear(&job->gauges[member->rank]);
        }
    }
    return RUMOR_OK;
}

void rumor_job_advance(rumor_job *job)
{
    rumor_service *service = job->service;
    int64_t now_ms = service->now_ms;
    untouch(job);
    if (job->condition == RUMOR_JOB_BROKEN) {
        if (service->commits.open.first) {
            set_due(job, now_ms + RELOAD_RETRY_MS);
        } else {
            start_reload(job);
        }
        return;
    }
    job->due_ms = RUMOR_NEVER;
    if (job->condition != RUMOR_JOB_READY) {
        return;
    }
    rumor_arena arena = {0};
    rumor_cluster_changes changes;
    rumor_error err;
    if (rumor_cluster_advance(job->cluster, service->lease_ms, &arena, &changes, &err) ==
            RUMOR_OK &&
        record(job, &changes, &arena, &err) == RUMOR_OK) {
        int64_t polls_ms = rumor_polls_advance(job, changes.woken, changes.woken_count, now_ms);
        int64_t series_ms = rumor_series_advance(job, now_ms);
        int64_t cluster_ms = changes.deadline_ms == RUMOR_NEVER
                                 ? RUMOR_NEVER
                                 : now_ms + (changes.deadline_ms - service->lease_ms);
        set_due(job, RUMOR_MIN(cluster_ms, RUMOR_MIN(polls_ms, series_ms)));
    } else {
        rumor_job_break(job, &err);
    }
    rumor_arena_free(&arena);
}

rumor_status rumor_job_describe(const rumor_job *job, rumor_arena *arena, Rumor__V1__Job **out,
                                rumor_error *err)
{
    Rumor__V1__Job *view = rumor_message_new(arena, &rumor__v1__job__descriptor);
    if (!view) {
        return rumor_fail_memory(err, "a job");
    }
    RUMOR_TRY(rumor_cluster_describe(job->cluster, arena, view, err));
    Rumor__V1__JobSpec *spec = job->blueprint->spec;
    view->name = spec->name;
    view->spec = spec;
    view->create_time = job->create_time;
    RUMOR_TRY(rumor_launching_explain(job, arena, view, err));
    view->progress->total_steps = spec->train ? spec->train->steps : 0;
    rumor_gauges_sum(job->gauges, job->ranks, view->progress);
    *out = view;
    return RUMOR_OK;
}
