#include "coordinator/cli/supervisor.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/macros.h"
#include "common/placement.h"
#include "coordinator/cli/display.h"
#include "coordinator/cli/remote.h"
#include "coordinator/http/server.h"
#include "coordinator/launch/environment.h"
#include "coordinator/launch/local.h"

enum {
    TICK_MS = 100,
    AIMING_TICK_MS = 20, /* until --kill-one has struck */
    /* Workers hear by themselves that the job is over, and may have something to say. */
    GOODBYE_MS = 1000,
    /* One Ctrl-C can arrive twice: from the terminal, and passed on by make or timeout. */
    ECHO_MS = 500,
    /* For --kill-one, when the script does not say how many steps it will take. */
    FALLBACK_KILL_STEP = 100,
    /* Longer than PyTorch and its frameworks take to import. */
    UNJOINED_SECONDS = 30,
    FOR_EVER = -1,
};

static const char HOW_TO_JOIN[] =
    "a script joins with rumor.torch, rumor.transformers, rumor.accelerate or rumor.lightning";

typedef struct {
    bool started;
    bool ended; /* and `exit` is yet to be judged */
    bool failed_early;
    uint32_t restarts;
    rumor_local_exit exit;
} slot;

typedef struct {
    const rumor_supervision *options;
    rumor_local *local;
    rumor_server *server;
    rumor_remote remote;
    rumor_display display;
    rumor_local_options launch;
    int signal_fd;
    int port_fd;         /* holds MASTER_PORT */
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
    int64_t interrupted_ms; /* 0 until the first Ctrl-C */
    bool interrupted_again;
    slot slots[RUMOR_MAX_LOCAL_WORKERS];
} supervisor;

static rumor_status take_signals(supervisor *s, rumor_error *err)
{
    sigset_t taken;
    sigemptyset(&taken);
    sigaddset(&taken, SIGINT);
    sigaddset(&taken, SIGTERM);
    sigaddset(&taken, SIGCHLD);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) {
        sigaddset(&taken, SIGHUP);
    }
    signal(SIGPIPE, SIG_IGN);
    sigprocmask(SIG_BLOCK, &taken, NULL);
    s->signal_fd = signalfd(-1, &taken, SFD_CLOEXEC | SFD_NONBLOCK);
    return s->signal_fd >= 0
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_EXHAUSTED, "cannot watch signals: %s", strerror(errno));
}

static bool kill_is_due(const supervisor *s)
{
    return s->options->kill_one && !s->killed_one;
}

/* Until the next tick, a signal, or a worker's end. */
static void wait_for_news(supervisor *s)
{
    struct pollfd watched[] = {{s->signal_fd, POLLIN, 0}, {s->display.relay_fd, POLLIN, 0}};
    int64_t tick_ms = kill_is_due(s) ? AIMING_TICK_MS : TICK_MS;
    int64_t deadline_ms = rumor_now_ms() + tick_ms;
    for (int64_t left_ms = tick_ms; left_ms > 0 && !watched[0].revents;
         left_ms = deadline_ms - rumor_now_ms()) {
        poll(watched, RUMOR_COUNT(watched), (int)left_ms);
        rumor_display_relay(&s->display);
    }
    struct signalfd_siginfo received;
    while (read(s->signal_fd, &received, sizeof received) > 0) {
        if (received.ssi_signo != SIGCHLD) {
            s->interrupted_ms = s->interrupted_ms ? s->interrupted_ms : rumor_now_ms();
            s->interrupted_again |= rumor_now_ms() - s->interrupted_ms > ECHO_MS;
        }
    }
    for (rumor_local_exit exit; rumor_local_reap(s->local, &exit);) {
        s->slots[exit.rank].ended = true;
        s->slots[exit.rank].exit = exit;
    }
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
        (rumor_job_is(s->job, "pending") && !s->slots[s->refused_rank].ended)) {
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
            rumor_display_say(&s->display, "[%5.1f s] %s", event->time - s->job->create_time,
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
    rumor_status status = rumor_remote_job(&fresh, "GetJob", s->launch.job, &job, err);
    if (status != RUMOR_OK) {
        rumor_arena_free(&fresh.arena);
        return status;
    }
    rumor_arena_free(&s->remote.arena);
    s->remote.arena = fresh.arena;
    s->job = job;
    if (*job->backend && !s->backend_shown) {
        s->backend_shown = true;
        rumor_display_say(&s->display, "Device: %s", job->backend);
    }
    return show_events(s, err);
}

static bool is_clean(const rumor_local_exit *exit)
{
    return exit->status == 0 && exit->signal_number == 0;
}

static const char *describe_exit(const rumor_local_exit *exit, char text[static 96])
{
    if (exit->signal_number) {
        snprintf(text, 96, "worker %u was ended by signal %d (%s)", exit->rank, exit->signal_number,
                 strsignal(exit->signal_number));
    } else {
        snprintf(text, 96, "worker %u exited with status %d", exit->rank, exit->status);
    }
    return text;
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
        if (s->slots[rank].started && !rumor_local_is_running(s->local, rank) && !broken[node]) {
            broken[node] = true;
            able -= node_size;
        }
    }
    return able;
}

static bool all_failed_early(const supervisor *s)
{
    for (uint32_t rank = 0; rank < s->job->spec->workers; rank++) {
        if (!s->slots[rank].failed_early) {
            return false;
        }
    }
    return true;
}

/* A worker ended while the job had not. */
static rumor_status replace(supervisor *s, slot *worker, rumor_error *err)
{
    char how[96];
    describe_exit(&worker->exit, how);
    bool pending = rumor_job_is(s->job, "pending");
    worker->failed_early |= pending && worker->exit.status != 0;
    /* When every worker fails before the start, the command is at fault. */
    bool hopeless = pending && all_failed_early(s);
    if (!is_clean(&worker->exit) && worker->restarts < s->options->max_restarts && !hopeless) {
        rumor_display_say(&s->display, "%s; restart %u of at most %u", how, ++worker->restarts,
                          s->options->max_restarts);
        return rumor_local_start(s->local, &s->launch, worker->exit.rank, worker->restarts, err);
    }
    if (pending && is_clean(&worker->exit) && !s->job->spec->model) {
        return rumor_fail(err, RUMOR_ABORTED, "%s before the job had started; %s", how,
                          HOW_TO_JOIN);
    }
    if (pending) {
        return rumor_fail(err, RUMOR_ABORTED, "%s before the job had started", how);
    }
    rumor_display_say(&s->display, "%s without finishing, and is not restarted", how);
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
    s->launch.workers = spec->workers;
    for (uint32_t rank = 0; rank < RUMOR_MAX_LOCAL_WORKERS; rank++) {
        slot *worker = &s->slots[rank];
        if (rank >= spec->workers) {
            *worker = (slot){0};
        } else if (worker->ended && worker->started) {
            worker->ended = false;
            RUMOR_TRY(replace(s, worker, err));
        } else if (!worker->started && !rumor_local_is_running(s->local, rank)) {
            *worker = (slot){.started = true};
            RUMOR_TRY(rumor_local_start(s->local, &s->launch, rank, 0, err));
        }
    }
    if (rumor_local_count_running(s->local) == 0) {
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
        rumor_display_say(&s->display, "Killing worker %u at about step %.0f, as asked", rank,
                          step);
        rumor_local_kill(s->local, rank);
    }
}

/* A stock Trainer would run for hours, and look as if all were well. */
static void point_out_unjoined(supervisor *s, double seconds)
{
    if (!s->unjoined_shown && !s->backend_shown && !s->job->spec->model &&
        seconds >= UNJOINED_SECONDS) {
        s->unjoined_shown = true;
        rumor_display_say(&s->display,
                          "No worker has joined after %d s. Whatever they train meanwhile is no "
                          "part of this job: %s",
                          UNJOINED_SECONDS, HOW_TO_JOIN);
    }
}

/* Until the job ends, or cannot go on. Exits are collected before the job is read, so that a worker
 * that ended with the job is never taken for a lost one. */
static rumor_status train(supervisor *s, rumor_error *err)
{
    double start_seconds = rumor_now_seconds();
    while (!rumor_job_has_ended(s->job)) {
        if (s->interrupted_ms) {
            return rumor_fail(err, RUMOR_CANCELLED, "interrupted");
        }
        RUMOR_TRY(staff(s, err));
        kill_one_halfway(s);
        point_out_unjoined(s, rumor_now_seconds() - start_seconds);
        rumor_display_show(&s->display, s->job);
        wait_for_news(s);
        RUMOR_TRY(refresh(s, err));
        RUMOR_TRY(check_refusal(s, err));
    }
    if (kill_is_due(s)) {
        rumor_display_say(&s->display, "The job ended before --kill-one could kill a worker");
    }
    if (rumor_job_is(s->job, "succeeded")) {
        return RUMOR_OK;
    }
    return rumor_fail(err, RUMOR_ABORTED, "the job %s%s%s",
                      rumor_job_is(s->job, "failed") ? "failed" : "was cancelled",
                      *s->job->reason ? ": " : "", s->job->reason);
}

/* False when none was saving for `idle_ms`, or on Ctrl-C; if `patient`, only on a second one. */
static bool wait_for_workers(supervisor *s, int64_t idle_ms, bool patient)
{
    while (rumor_local_count_running(s->local) > 0) {
        bool told_to_stop = patient ? s->interrupted_again : s->interrupted_ms != 0;
        if (told_to_stop || (idle_ms != FOR_EVER && rumor_local_is_idle(s->local, idle_ms))) {
            return false;
        }
        wait_for_news(s);
    }
    return true;
}

static int64_t stop_ms(const supervisor *s)
{
    return 1000 * (int64_t)s->options->stop_seconds;
}

static void stop_workers(supervisor *s)
{
    if (s->interrupted_ms && rumor_local_count_running(s->local) > 0) {
        rumor_display_say(&s->display, "Stopping the workers; press Ctrl-C again to kill them");
    }
    rumor_local_stop(s->local);
    wait_for_workers(s, stop_ms(s), true);
    for (uint32_t rank = 0; rank < RUMOR_MAX_LOCAL_WORKERS; rank++) {
        if (rumor_local_is_running(s->local, rank)) {
            rumor_display_say(&s->display, "worker %u has not stopped, and is killed", rank);
            rumor_local_kill(s->local, rank);
        }
    }
}

/* The workers that finished may have more to do, such as saving the model, and a script takes as
 * long as it likes. The others, frozen or still starting, have nothing left to join. */
static rumor_status see_off(supervisor *s, rumor_error *err)
{
    Rumor__V1__ListWorkersResponse *list = NULL;
    RUMOR_TRY(rumor_remote_workers(&s->remote, s->launch.job, &list, err));
    bool finished[RUMOR_MAX_LOCAL_WORKERS] = {false};
    for (size_t i = 0; i < list->n_workers && list->workers[i]->rank < RUMOR_COUNT(finished); i++) {
        finished[list->workers[i]->rank] = strcmp(list->workers[i]->state, "finished") == 0;
    }
    for (uint32_t rank = 0; rank < RUMOR_MAX_LOCAL_WORKERS; rank++) {
        if (!finished[rank]) {
            rumor_local_kill(s->local, rank);
        }
    }
    if (s->job->spec->model) {
        rumor_local_watch(s->local);
    }
    if (!wait_for_workers(s, s->job->spec->model ? stop_ms(s) : FOR_EVER, false)) {
        return s->interrupted_ms ? rumor_fail(err, RUMOR_CANCELLED, "interrupted") : RUMOR_OK;
    }
    /* A kill that came too late to matter is no failure, unless a script had more to do. */
    bool kills_count = !s->job->spec->model && !s->killed_one;
    for (uint32_t rank = 0; rank < RUMOR_MAX_LOCAL_WORKERS; rank++) {
        const slot *worker = &s->slots[rank];
        char how[96];
        if (worker->ended && finished[rank] && !is_clean(&worker->exit) &&
            (kills_count || worker->exit.signal_number != SIGKILL)) {
            return rumor_fail(err, RUMOR_ABORTED, "the job succeeded, but then %s",
                              describe_exit(&worker->exit, how));
        }
    }
    return RUMOR_OK;
}

static rumor_status see_through(supervisor *s, rumor_error *err)
{
    rumor_display_say(&s->display, "Job %s, %u worker%s. Dashboard: %s/", s->launch.job,
                      s->job->spec->workers, s->job->spec->workers == 1 ? "" : "s",
                      s->launch.coordinator);
    rumor_remote_warn(&s->remote, s->launch.job);
    rumor_status status = train(s, err);
    bool ended = rumor_job_has_ended(s->job);
    if (status == RUMOR_OK) {
        status = see_off(s, err);
    } else if (ended) {
        rumor_local_watch(s->local);
        wait_for_workers(s, GOODBYE_MS, false);
    }
    stop_workers(s);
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
    bool share_stdout =
        s->options->keep_stdout || (s->display.relay_fd >= 0 && isatty(STDOUT_FILENO));
    s->launch = (rumor_local_options){
        .command = s->options->command,
        .coordinator = url,
        .job = spec->name,
        .token = rumor_arena_strdup(arena, job->token),
        .is_whole_job = true,
        .max_restarts = s->options->max_restarts,
        .stdout_fd = share_stdout ? s->display.workers_fd : STDOUT_FILENO,
        .stderr_fd = s->display.workers_fd,
    };
    s->job = job;
    RUMOR_TRY(rumor_environment_reserve_port(&s->port_fd, &s->launch.master_port, err));
    return s->launch.token ? RUMOR_OK : rumor_fail_memory(err, "the job's token");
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
    s->port_fd = -1;
    RUMOR_TRY(take_signals(s, err));
    rumor_display_open(&s->display);
    rumor_status status = rumor_local_create(stop_ms(s), &s->local, err);
    status = status == RUMOR_OK ? create_job(s, arena, spec, err) : status;
    if (status == RUMOR_OK) {
        status = see_through(s, err);
        s->job->token = "";
        *job = status == RUMOR_INVALID ? NULL : rumor_message_copy(arena, s->job);
    }
    rumor_local_destroy(s->local);
    rumor_display_close(&s->display);
    rumor_client_destroy(s->remote.client);
    rumor_server_stop(s->server);
    rumor_arena_free(&s->remote.arena);
    close(s->signal_fd);
    if (s->port_fd >= 0) {
        close(s->port_fd);
    }
    return status == RUMOR_OK && !*job ? rumor_fail_memory(err, "the job") : status;
}
