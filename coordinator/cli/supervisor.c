#include "coordinator/cli/supervisor.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/placement.h"
#include "coordinator/cli/remote.h"
#include "coordinator/http/server.h"

enum {
    AIMING_TICK_MS = 20, /* until --kill-one has struck */
    /* For --kill-one, when the script does not say how many steps it will take. */
    FALLBACK_KILL_STEP = 100,
    /* Longer than PyTorch and its frameworks take to import. */
    UNJOINED_SECONDS = 30,
};

typedef struct {
    const rumor_supervision *options;
    rumor_crew crew;
    rumor_server *server;
    rumor_remote remote;
    Rumor__V1__Job *job; /* the latest, in remote.arena */
    uint32_t last_event;
    /* The first worker that was refused before the start, if `refusal` is not RUMOR_OK. */
    rumor_error refusal;
    uint32_t refused_rank;
    bool backend_shown;
    bool unjoined_shown;
    bool killed_one;
    uint32_t seen_step; /* and since when */
    double seen_seconds;
} supervisor;

static bool kill_is_due(const supervisor *s)
{
    return s->options->kill_one && !s->killed_one;
}

static void note_refusal(supervisor *s, const Rumor__V1__Event *event)
{
    if (s->refusal.code == RUMOR_OK && event->epoch == 0 && strcmp(event->kind, "refused") == 0 &&
        event->n_ranks == 1 && event->ranks[0] < s->job->spec->workers) {
        rumor_error_set(&s->refusal, RUMOR_ABORTED, "%s", event->message);
        s->refused_rank = event->ranks[0];
    }
}

/* It would be refused again, and the others must not train without it. Until the job starts, it
 * gets the time to say more and exit. */
static rumor_status check_refusal(const supervisor *s, rumor_error *err)
{
    if (s->refusal.code == RUMOR_OK ||
        (rumor_job_is(s->job, "pending") && !s->crew.slots[s->refused_rank].ended)) {
        return RUMOR_OK;
    }
    *err = s->refusal;
    return err->code;
}

static rumor_status show_events(supervisor *s, rumor_error *err)
{
    Rumor__V1__ListEventsRequest request = RUMOR__V1__LIST_EVENTS_REQUEST__INIT;
    Rumor__V1__ListEventsResponse *page = NULL;
    request.name = s->job->name;
    do {
        request.after = s->last_event;
        RUMOR_TRY(rumor_remote_call(&s->remote, "ListEvents", &request, (void *)&page, err));
        for (size_t i = 0; i < page->n_events; i++) {
            const Rumor__V1__Event *event = page->events[i];
            rumor_display_say(&s->crew.display, "[%5.1f s] %s", event->time - s->job->create_time,
                              event->message);
            s->last_event = event->id;
            note_refusal(s, event);
        }
    } while (*page->next_page_token && page->n_events > 0);
    return RUMOR_OK;
}

/* A failure leaves the previous job in place. */
static rumor_status refresh(supervisor *s, rumor_error *err)
{
    rumor_remote fresh = {.client = s->remote.client};
    Rumor__V1__Job *job = NULL;
    rumor_status status = rumor_remote_job(&fresh, "GetJob", s->crew.launch.job, &job, err);
    if (status != RUMOR_OK) {
        rumor_arena_free(&fresh.arena);
        return status;
    }
    rumor_arena_free(&s->remote.arena);
    s->remote.arena = fresh.arena;
    s->job = job;
    if (*job->backend && !s->backend_shown) {
        s->backend_shown = true;
        rumor_display_say(&s->crew.display, "Device: %s", job->backend);
    }
    return show_events(s, err);
}

/* The ranks of the nodes that are whole, since no other can train. */
static uint32_t count_able(const supervisor *s)
{
    const Rumor__V1__JobSpec *spec = s->job->spec;
    bool broken[RUMOR_MAX_LOCAL_WORKERS] = {false};
    uint32_t node_size = rumor_shard_count(spec->grid) * spec->sync->group->size;
    uint32_t able = spec->workers;
    for (uint32_t rank = 0; rank < spec->workers; rank++) {
        uint32_t node =
            rumor_group_of(spec->sync->group, rumor_axis_index(spec->grid, "data", rank));
        if (s->crew.slots[rank].started && !rumor_local_is_running(s->crew.local, rank) &&
            !broken[node]) {
            broken[node] = true;
            able -= node_size;
        }
    }
    return able;
}

static bool all_failed_early(const supervisor *s)
{
    for (uint32_t rank = 0; rank < s->job->spec->workers; rank++) {
        if (!s->crew.slots[rank].failed_early) {
            return false;
        }
    }
    return true;
}

/* A worker ended while the job had not. */
static rumor_status replace(supervisor *s, rumor_slot *worker, rumor_error *err)
{
    char how[RUMOR_EXIT_TEXT_SIZE];
    rumor_slot_describe(worker, how);
    bool pending = rumor_job_is(s->job, "pending");
    worker->failed_early |= pending && worker->exit.status != 0;
    /* When every worker fails before the start, the command is at fault. */
    bool hopeless = pending && all_failed_early(s);
    if (rumor_crew_may_restart(&s->crew, worker->rank) && !hopeless) {
        return rumor_crew_restart(&s->crew, worker->rank, err);
    }
    if (pending && rumor_slot_ended_well(worker) && !s->job->spec->model) {
        return rumor_fail(err, RUMOR_ABORTED, "%s before the job had started; %s", how,
                          rumor_how_to_join);
    }
    if (pending) {
        return rumor_fail(err, RUMOR_ABORTED, "%s before the job had started", how);
    }
    rumor_display_say(&s->crew.display, "%s without finishing, and is not restarted", how);
    return RUMOR_OK;
}

/* Give every rank a process, also after a resize. */
static rumor_status staff(supervisor *s, rumor_error *err)
{
    const Rumor__V1__JobSpec *spec = s->job->spec;
    if (spec->workers > RUMOR_MAX_LOCAL_WORKERS) {
        return rumor_fail(err, RUMOR_EXHAUSTED, "the job grew past the %d workers of one machine",
                          RUMOR_MAX_LOCAL_WORKERS);
    }
    s->crew.launch.workers = s->crew.launch.job_workers = spec->workers;
    for (uint32_t rank = 0; rank < RUMOR_MAX_LOCAL_WORKERS; rank++) {
        rumor_slot *worker = &s->crew.slots[rank];
        if (rank >= spec->workers) {
            *worker = (rumor_slot){.rank = rank};
        } else if (worker->ended && worker->started) {
            worker->ended = false;
            RUMOR_TRY(replace(s, worker, err));
        } else if (!worker->started && !rumor_local_is_running(s->crew.local, rank)) {
            RUMOR_TRY(rumor_crew_start(&s->crew, rank, rank, err));
        }
    }
    if (rumor_local_count_running(s->crew.local) == 0) {
        return rumor_fail(err, RUMOR_ABORTED, "every worker has exited without finishing");
    }
    if (rumor_job_is(s->job, "paused") && count_able(s) < spec->min_workers) {
        return rumor_fail(err, RUMOR_ABORTED,
                          "%u workers are left that can train, and minWorkers is %u", count_able(s),
                          spec->min_workers);
    }
    return RUMOR_OK;
}

/* A short job may pass its middle and end between two heartbeats, so the step is extrapolated. */
static void kill_one_halfway(supervisor *s)
{
    const Rumor__V1__JobProgress *now = s->job->progress;
    if (now->step != s->seen_step) {
        s->seen_step = now->step;
        s->seen_seconds = rumor_now_seconds();
    }
    double step =
        now->step + now->steps_per_second * fmin(rumor_now_seconds() - s->seen_seconds, 0.25);
    uint32_t halfway = now->total_steps ? now->total_steps / 2 : FALLBACK_KILL_STEP;
    if (kill_is_due(s) && now->step > 0 && step >= halfway) {
        uint32_t rank = s->job->spec->workers - 1;
        s->killed_one = true;
        rumor_display_say(&s->crew.display, "Killing worker %u at about step %.0f, as asked", rank,
                          step);
        rumor_local_kill(s->crew.local, rank);
    }
}

/* A stock Trainer would run for hours, and look as if all were well. */
static void point_out_unjoined(supervisor *s, double seconds)
{
    if (!s->unjoined_shown && !s->backend_shown && !s->job->spec->model &&
        seconds >= UNJOINED_SECONDS) {
        s->unjoined_shown = true;
        rumor_display_say(&s->crew.display,
                          "No worker has joined after %d s. Whatever they train meanwhile is no "
                          "part of this job: %s",
                          UNJOINED_SECONDS, rumor_how_to_join);
    }
}

/* Until the job ends, or cannot go on. Exits are collected before the job is read, so that a worker
 * that ended with the job is never taken for a lost one. */
static rumor_status train(supervisor *s, rumor_error *err)
{
    double start_seconds = rumor_now_seconds();
    while (!rumor_job_has_ended(s->job)) {
        if (s->crew.interrupted_ms) {
            return rumor_fail(err, RUMOR_CANCELLED, "interrupted");
        }
        RUMOR_TRY(staff(s, err));
        kill_one_halfway(s);
        point_out_unjoined(s, rumor_now_seconds() - start_seconds);
        rumor_display_show(&s->crew.display, s->job);
        rumor_crew_wait(&s->crew, kill_is_due(s) ? AIMING_TICK_MS : RUMOR_CREW_TICK_MS);
        RUMOR_TRY(refresh(s, err));
        RUMOR_TRY(check_refusal(s, err));
    }
    if (kill_is_due(s)) {
        rumor_display_say(&s->crew.display, "The job ended before --kill-one could kill a worker");
    }
    return RUMOR_OK;
}

static rumor_status see_off(supervisor *s, rumor_error *err)
{
    Rumor__V1__ListWorkersResponse *list = NULL;
    RUMOR_TRY(rumor_remote_workers(&s->remote, s->crew.launch.job, &list, err));
    for (size_t i = 0; i < list->n_workers && list->workers[i]->rank < RUMOR_MAX_LOCAL_WORKERS;
         i++) {
        s->crew.slots[list->workers[i]->rank].finished =
            strcmp(list->workers[i]->state, "finished") == 0;
    }
    return rumor_crew_see_off(&s->crew, s->job, s->killed_one, err);
}

static rumor_status see_through(supervisor *s, rumor_error *err)
{
    rumor_display_say(&s->crew.display, "Job %s, %u worker%s. Dashboard: %s/", s->crew.launch.job,
                      s->job->spec->workers, s->job->spec->workers == 1 ? "" : "s",
                      s->crew.launch.coordinator);
    rumor_remote_warn(&s->remote, s->crew.launch.job);
    rumor_status status = train(s, err);
    bool ended = rumor_job_has_ended(s->job);
    status = status == RUMOR_OK ? see_off(s, err) : status;
    rumor_crew_stop(&s->crew, status, err);
    refresh(s, NULL);
    /* The coordinator would wait for other workers, but none will come. */
    if (s->refusal.code != RUMOR_OK ? status != RUMOR_OK
                                    : !ended && !rumor_job_is(s->job, "succeeded")) {
        char *reason = rumor_arena_strdup(&s->remote.arena, err->message);
        s->job->state = status == RUMOR_CANCELLED ? "cancelled" : "failed";
        s->job->reason = reason ? reason : "";
    }
    return status;
}

static rumor_status create_job(supervisor *s, rumor_arena *arena, const Rumor__V1__JobSpec *spec,
                               rumor_error *err)
{
    char listen[32];
    snprintf(listen, sizeof listen, "127.0.0.1:%u", s->options->port);
    /* Its events are shown here, in step with the bar. */
    rumor_log_set_level(RUMOR_LOG_ERROR);
    RUMOR_TRY(rumor_server_start(&(rumor_server_options){.listen = listen}, &s->server, err));
    const char *url = rumor_server_url(s->server);
    RUMOR_TRY(rumor_client_create(url, rumor_server_token(s->server), &s->remote.client, err));
    Rumor__V1__Job *job = NULL;
    RUMOR_TRY(rumor_remote_call(&s->remote, "CreateJob", spec, (void *)&job, err));
    s->job = job;
    s->crew.launch.coordinator = url;
    s->crew.launch.job = spec->name;
    s->crew.launch.token = rumor_arena_strdup(arena, job->token);
    s->crew.launch.is_whole_job = true;
    return s->crew.launch.token ? RUMOR_OK : rumor_fail_memory(err, "the job's token");
}

rumor_status rumor_supervise(rumor_arena *arena, const Rumor__V1__JobSpec *spec,
                             const rumor_supervision *options, Rumor__V1__Job **job,
                             rumor_error *err)
{
    *job = NULL;
    supervisor *s = RUMOR_NEW(arena, supervisor, 1);
    if (!s) {
        return rumor_fail_memory(err, "the table of workers");
    }
    s->options = options;
    rumor_status status = rumor_crew_open(&s->crew, &options->crew, err);
    status = status == RUMOR_OK ? create_job(s, arena, spec, err) : status;
    if (status == RUMOR_OK) {
        status = see_through(s, err);
        s->job->token = "";
        *job = status == RUMOR_INVALID ? NULL : rumor_message_copy(arena, s->job);
    }
    rumor_crew_close(&s->crew);
    rumor_client_destroy(s->remote.client);
    rumor_server_stop(s->server);
    rumor_arena_free(&s->remote.arena);
    return status == RUMOR_OK && !*job ? rumor_fail_memory(err, "the job") : status;
}
