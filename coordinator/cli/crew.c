#include "coordinator/cli/crew.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/macros.h"
#include "coordinator/cli/remote.h"
#include "coordinator/cli/spout.h"
#include "coordinator/launch/environment.h"

enum {
    /* Workers hear by themselves that the job is over, and may have something to say. */
    GOODBYE_MS = 1000,
    /* One Ctrl-C can arrive twice: from the terminal, and passed on by make or timeout. */
    ECHO_MS = 500,
    WRITING_GAP_MS = 2000,
    FOR_EVER = -1,
};

const char rumor_how_to_join[] =
    "a script joins with rumor.torch, rumor.transformers, rumor.accelerate or rumor.lightning";

void rumor_crew_flags(rumor_crew_options *options, rumor_flag flags[static RUMOR_CREW_FLAGS])
{
    options->max_restarts = 3;
    options->stop_seconds = 30;
    flags[0] = (rumor_flag){"max-restarts", "N", "Restarts of each worker that dies (3)",
                            .count = &options->max_restarts};
    flags[1] = (rumor_flag){"stop-seconds", "N",
                            "Kill stopped workers once none has been saving for this long (30)",
                            .count = &options->stop_seconds};
}

static rumor_status take_signals(rumor_crew *crew, rumor_error *err)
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
    crew->signal_fd = signalfd(-1, &taken, SFD_CLOEXEC | SFD_NONBLOCK);
    return crew->signal_fd >= 0
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_EXHAUSTED, "cannot watch signals: %s", strerror(errno));
}

rumor_status rumor_crew_open(rumor_crew *crew, const rumor_crew_options *options, rumor_error *err)
{
    crew->port_fd = -1;
    crew->stop_ms = 1000 * (int64_t)options->stop_seconds;
    rumor_display_open(&crew->display);
    RUMOR_TRY(take_signals(crew, err));
    RUMOR_TRY(rumor_local_create(crew->stop_ms, &crew->local, err));
    RUMOR_TRY(rumor_spouts_open(err));
    RUMOR_TRY(rumor_environment_reserve_port(&crew->port_fd, &crew->own_port, err));
    crew->keep_stdout = options->keep_stdout;
    crew->launch = (rumor_local_options){
        .command = options->command,
        .master_address = "127.0.0.1",
        .master_port = crew->own_port,
        .max_restarts = options->max_restarts,
    };
    return RUMOR_OK;
}

void rumor_crew_close(rumor_crew *crew)
{
    rumor_local_destroy(crew->local);
    rumor_log_sender_close(crew->sender);
    rumor_display_close(&crew->display);
    if (crew->signal_fd >= 0) {
        close(crew->signal_fd);
    }
    if (crew->port_fd >= 0) {
        close(crew->port_fd);
    }
}

static rumor_status start_process(rumor_crew *crew, uint32_t local_rank, rumor_error *err)
{
    rumor_slot *slot = &crew->slots[local_rank];
    const rumor_local_options *launch = &crew->launch;
    rumor_local_worker worker = {
        .local_rank = local_rank, .rank = slot->rank, .restarts = slot->restarts};
    if (getentropy(&worker.process_id, sizeof worker.process_id) != 0) {
        return rumor_fail(err, RUMOR_IO, "cannot get random bytes: %m");
    }
    if (!crew->sender) {
        RUMOR_TRY(rumor_log_sender_open(launch->coordinator, launch->token, launch->job,
                                        &crew->sender, err));
    }
    rumor_relay *relay = NULL;
    RUMOR_TRY(rumor_relay_open(&crew->display, crew->keep_stdout, &worker.output, &relay, err));
    slot->ended = slot->is_dismissed = false;
    slot->process_id = worker.process_id;
    rumor_status status = rumor_local_start(crew->local, launch, &worker, err);
    rumor_relay_let_go(relay);
    if (status != RUMOR_OK) {
        rumor_relay_close(relay);
        return status;
    }
    crew->parcels[local_rank] = rumor_log_sender_add(crew->sender, relay, &worker,
                                                     rumor_local_pid(crew->local, local_rank));
    return crew->parcels[local_rank] ? RUMOR_OK : rumor_fail_memory(err, "a worker's log");
}

rumor_status rumor_crew_start(rumor_crew *crew, uint32_t local_rank, uint32_t rank,
                              rumor_error *err)
{
    crew->slots[local_rank] = (rumor_slot){.started = true, .rank = rank};
    return start_process(crew, local_rank, err);
}

bool rumor_crew_may_restart(const rumor_crew *crew, uint32_t local_rank)
{
    const rumor_slot *slot = &crew->slots[local_rank];
    return !rumor_slot_ended_well(slot) && slot->restarts < crew->launch.max_restarts;
}

rumor_status rumor_crew_restart(rumor_crew *crew, uint32_t local_rank, rumor_error *err)
{
    rumor_slot *slot = &crew->slots[local_rank];
    char how[RUMOR_EXIT_TEXT_SIZE];
    slot->restarts++;
    rumor_display_say(&crew->display, "%s; restart %u of at most %u",
                      rumor_slot_describe(slot, how), slot->restarts, crew->launch.max_restarts);
    return start_process(crew, local_rank, err);
}

void rumor_crew_wait(rumor_crew *crew, int64_t tick_ms)
{
    poll(&(struct pollfd){crew->signal_fd, POLLIN, 0}, 1, (int)tick_ms);
    struct signalfd_siginfo received;
    while (read(crew->signal_fd, &received, sizeof received) > 0) {
        if (received.ssi_signo != SIGCHLD) {
            crew->interrupted_ms = crew->interrupted_ms ? crew->interrupted_ms : rumor_now_ms();
            /* A notice, a shutdown and a closed session may all come while a worker saves. */
            crew->interrupted_again |=
                received.ssi_signo == SIGINT && rumor_now_ms() - crew->interrupted_ms > ECHO_MS;
            rumor_spouts_hurry();
        }
    }
    for (rumor_local_exit exit; rumor_local_reap(crew->local, &exit);) {
        rumor_slot *slot = &crew->slots[exit.rank];
        bool was_stopped = crew->is_stopping || crew->interrupted_ms || slot->is_dismissed;
        exit.out_of_memory &= !was_stopped;
        slot->ended = true;
        slot->exit = exit;
        if (crew->parcels[exit.rank]) {
            rumor_log_sender_end(crew->sender, crew->parcels[exit.rank], &exit, was_stopped);
            crew->parcels[exit.rank] = NULL;
        }
    }
}

bool rumor_slot_ended_well(const rumor_slot *slot)
{
    return slot->exit.status == 0 && slot->exit.signal_number == 0;
}

const char *rumor_slot_describe(const rumor_slot *slot, char text[static RUMOR_EXIT_TEXT_SIZE])
{
    const rumor_local_exit *exit = &slot->exit;
    if (exit->out_of_memory) {
        snprintf(text, RUMOR_EXIT_TEXT_SIZE, "worker %u was killed, most likely for lack of memory",
                 slot->rank);
    } else if (exit->signal_number) {
        snprintf(text, RUMOR_EXIT_TEXT_SIZE, "worker %u was ended by signal %d (%s)", slot->rank,
                 exit->signal_number, strsignal(exit->signal_number));
    } else {
        snprintf(text, RUMOR_EXIT_TEXT_SIZE, "worker %u exited with status %d", slot->rank,
                 exit->status);
    }
    return text;
}

/* False when none was saving for `idle_ms`, or on Ctrl-C; if `patient`, only on a second one. */
static bool wait_for_workers(rumor_crew *crew, int64_t idle_ms, bool patient)
{
    while (rumor_local_count_running(crew->local) > 0) {
        bool told_to_stop = patient ? crew->interrupted_again : crew->interrupted_ms != 0;
        bool has_deadline = idle_ms != FOR_EVER && !(crew->waits_for_stop && crew->interrupted_ms);
        if (told_to_stop || (has_deadline && rumor_local_is_idle(crew->local, idle_ms))) {
            return false;
        }
        rumor_crew_wait(crew, RUMOR_CREW_TICK_MS);
    }
    return true;
}

void rumor_crew_stop(rumor_crew *crew, rumor_status status, rumor_error *err)
{
    crew->is_stopping = true;
    if (rumor_local_count_running(crew->local) > 0) {
        /* A worker that waits to print cannot save. */
        rumor_spouts_hurry();
    }
    if (crew->interrupted_ms && rumor_local_count_running(crew->local) > 0) {
        rumor_display_say(&crew->display, "Stopping the workers; press Ctrl-C again to kill them");
    }
    rumor_local_stop(crew->local);
    wait_for_workers(crew, crew->stop_ms, true);
    for (uint32_t i = 0; i < RUMOR_MAX_LOCAL_WORKERS; i++) {
        if (rumor_local_is_running(crew->local, i)) {
            rumor_display_say(&crew->display, "worker %u has not stopped, and is killed",
                              crew->slots[i].rank);
            rumor_local_kill(crew->local, i);
        }
    }
    int64_t deadline_ms = rumor_now_ms() + GOODBYE_MS;
    while (rumor_local_count_running(crew->local) > 0 && rumor_now_ms() < deadline_ms) {
        rumor_crew_wait(crew, RUMOR_CREW_TICK_MS);
    }
    if (crew->sender) {
        rumor_log_sender_flush(crew->sender);
    }
    if (crew->sender && status == RUMOR_ABORTED) {
        rumor_log_sender_explain(crew->sender, err);
    }
}

/* A script that has finished takes SIGTERM as the end, even in the middle of its model's file. */
static void let_write(rumor_crew *crew)
{
    rumor_local_watch(crew->local);
    while (rumor_local_count_running(crew->local) > 0 && !crew->interrupted_again &&
           !rumor_local_is_idle(crew->local, RUMOR_MIN(WRITING_GAP_MS, crew->stop_ms))) {
        rumor_crew_wait(crew, RUMOR_CREW_TICK_MS);
    }
}

/* The workers that finished may have more to do, such as saving the model, and a script takes as
 * long as it likes. The others, frozen or still starting, have nothing left to join. */
static rumor_status let_finish(rumor_crew *crew, bool is_script, bool has_killed, rumor_error *err)
{
    for (uint32_t i = 0; i < RUMOR_MAX_LOCAL_WORKERS; i++) {
        if (!crew->slots[i].finished) {
            crew->slots[i].is_dismissed = true;
            rumor_local_kill(crew->local, i);
        }
    }
    if (!is_script) {
        rumor_local_watch(crew->local);
    }
    if (!wait_for_workers(crew, is_script ? FOR_EVER : crew->stop_ms, false) && is_script) {
        let_write(crew);
    }
    if (rumor_local_count_running(crew->local) > 0) {
        return crew->interrupted_ms ? rumor_fail(err, RUMOR_CANCELLED, "interrupted") : RUMOR_OK;
    }
    /* A kill that came too late to matter is no failure, unless a script had more to do. */
    bool kills_count = is_script && !has_killed;
    for (uint32_t i = 0; i < RUMOR_MAX_LOCAL_WORKERS; i++) {
        const rumor_slot *slot = &crew->slots[i];
        char how[RUMOR_EXIT_TEXT_SIZE];
        if (slot->ended && slot->finished && !rumor_slot_ended_well(slot) &&
            (kills_count || slot->exit.signal_number != SIGKILL)) {
            return rumor_fail(err, RUMOR_ABORTED, "the job succeeded, but then %s",
                              rumor_slot_describe(slot, how));
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_crew_see_off(rumor_crew *crew, const Rumor__V1__Job *job, bool has_killed,
                                rumor_error *err)
{
    if (rumor_job_is(job, "succeeded")) {
        return let_finish(crew, !job->spec->model, has_killed, err);
    }
    rumor_local_watch(crew->local);
    wait_for_workers(crew, GOODBYE_MS, false);
    return rumor_fail(err, RUMOR_ABORTED, "the job %s%s%s",
                      rumor_job_is(job, "failed") ? "failed" : "was cancelled",
                      *job->reason ? ": " : "", job->reason);
}
