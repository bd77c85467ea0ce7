#include "coordinator/launch/local.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/arena.h"
#include "common/clock.h"
#include "coordinator/launch/environment.h"
#include "coordinator/launch/family.h"
#include "coordinator/launch/outlets.h"
#include "coordinator/launch/process.h"

/* A sync shows no progress, and is waited for this many times as long as an idle worker. */
enum { SYNC_PATIENCE = 20 };
enum { LOOK_GAP_MS = 50 };
/* A large process takes a while to end after the kernel has killed it. */
enum { OOM_GAP_MS = 1000, OOM_ECHO_MS = 30000, KILLED_CHILD_STATUS = 128 + SIGKILL };

struct rumor_local {
    _Atomic pid_t *groups;    /* by rank, 0 when not running; shared with the guard */
    rumor_families *families; /* while they are watched, if /proc tells */
    bool stopping;
    int64_t watched_ms;
    int64_t next_look_ms;
    uint64_t oom_kills;  /* on this machine, */
    int64_t oom_read_ms; /* as of then */
    int64_t oom_until_ms;
    struct rlimit files; /* as this process got it, and the workers do */
    pid_t guard;
    int lifeline; /* the guard acts when the last copy of this is closed */
};

static const size_t groups_bytes = RUMOR_MAX_LOCAL_WORKERS * sizeof(_Atomic pid_t);

static rumor_status fail_to_start(const char *what, rumor_error *err)
{
    return rumor_fail(err, RUMOR_EXHAUSTED, "cannot start %s: %s", what, strerror(errno));
}

void rumor_local_watch(rumor_local *local)
{
    pid_t groups[RUMOR_MAX_LOCAL_WORKERS];
    for (uint32_t rank = 0; rank < RUMOR_MAX_LOCAL_WORKERS; rank++) {
        groups[rank] = local->groups[rank];
    }
    rumor_families_free(local->families);
    local->families = rumor_local_count_running(local) > 0
                          ? rumor_families_find(groups, RUMOR_MAX_LOCAL_WORKERS)
                          : NULL;
    local->watched_ms = rumor_now_ms();
}

static void signal_group(const rumor_local *local, uint32_t rank, int signal_number)
{
    pid_t pid = local->groups[rank];
    if (pid > 0) {
        kill(-pid, signal_number);
    }
}

void rumor_local_stop(rumor_local *local)
{
    rumor_local_watch(local);
    local->stopping = true;
    for (uint32_t rank = 0; rank < RUMOR_MAX_LOCAL_WORKERS; rank++) {
        if (!local->families) {
            signal_group(local, rank, SIGTERM);
        }
        signal_group(local, rank, SIGCONT);
    }
    if (local->families) {
        rumor_families_follow(local->families, true);
    }
}

bool rumor_local_is_idle(const rumor_local *local, int64_t span_ms)
{
    int64_t active_ms = local->families
                            ? rumor_families_active_ms(local->families, SYNC_PATIENCE * span_ms)
                            : local->watched_ms;
    return rumor_now_ms() - active_ms >= span_ms;
}

void rumor_local_kill(const rumor_local *local, uint32_t rank)
{
    signal_group(local, rank, SIGKILL);
    if (local->families) {
        rumor_families_kill(local->families, rank);
    }
}

/* A wrapper may end before the worker behind it has saved. */
static bool is_still_stopping(const rumor_local *local, uint32_t rank)
{
    return local->stopping && local->families && rumor_families_has(local->families, rank);
}

/* They are not the guard's children, so it cannot collect them. */
static void stop_orphans(rumor_local *local, rumor_outlets *outlets, int64_t stop_ms)
{
    rumor_local_stop(local);
    while (rumor_local_count_running(local) > 0) {
        rumor_outlets_pass_on(outlets, LOOK_GAP_MS);
        if (local->families) {
            rumor_families_follow(local->families, true);
        }
        bool is_over = rumor_local_is_idle(local, stop_ms);
        for (uint32_t rank = 0; rank < RUMOR_MAX_LOCAL_WORKERS; rank++) {
            if (is_over || (local->families && !is_still_stopping(local, rank))) {
                rumor_local_kill(local, rank);
                local->groups[rank] = 0;
            }
        }
    }
}

/* PR_SET_PDEATHSIG would reach the workers but not their children. In a session of its own, the
 * guard is spared by whatever is sent to our process group. */
static _Noreturn void guard(rumor_local *local, int lifeline, int64_t stop_ms)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    setsid();
    prctl(PR_SET_NAME, "rumor-guard");
    rumor_outlets outlets = {0};
    rumor_outlets_collect(&outlets, lifeline);
    if (rumor_local_count_running(local) > 0) {
        stop_orphans(local, &outlets, stop_ms);
        rumor_outlets_pass_on(&outlets, LOOK_GAP_MS);
    }
    _exit(0);
}

rumor_status rumor_local_create(int64_t stop_ms, rumor_local **out, rumor_error *err)
{
    *out = NULL;
    /* A parent may have left it ignored, and then no worker's end could be collected. */
    signal(SIGCHLD, SIG_DFL);
    rumor_local *local = calloc(1, sizeof *local);
    if (local) {
        local->groups =
            mmap(NULL, groups_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    }
    if (!local || local->groups == MAP_FAILED) {
        free(local);
        return rumor_fail_memory(err, "the table of workers");
    }
    local->oom_kills = rumor_process_count_oom_kills();
    /* Each worker's output takes two. */
    getrlimit(RLIMIT_NOFILE, &local->files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){local->files.rlim_max, local->files.rlim_max});
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
        munmap((void *)local->groups, groups_bytes);
        free(local);
        return fail_to_start("the workers' guard", err);
    }
    pid_t pid = fork();
    if (pid == 0) {
        close(ends[1]);
        guard(local, ends[0], stop_ms);
    }
    rumor_status status = pid > 0 ? RUMOR_OK : fail_to_start("the workers' guard", err);
    close(ends[0]);
    local->guard = pid;
    local->lifeline = ends[1];
    if (status != RUMOR_OK) {
        rumor_local_destroy(local);
        return status;
    }
    *out = local;
    return RUMOR_OK;
}

/* The group goes first: until its leader is collected, nobody else can have its number. */
static void collect(rumor_local *local, uint32_t rank)
{
    pid_t pid = local->groups[rank];
    if (pid > 0) {
        rumor_local_kill(local, rank);
        local->groups[rank] = 0;
        waitpid(pid, NULL, 0);
    }
}

void rumor_local_destroy(rumor_local *local)
{
    if (!local) {
        return;
    }
    for (uint32_t rank = 0; rank < RUMOR_MAX_LOCAL_WORKERS; rank++) {
        rumor_local_kill(local, rank);
    }
    for (uint32_t rank = 0; rank < RUMOR_MAX_LOCAL_WORKERS; rank++) {
        collect(local, rank);
    }
    close(local->lifeline);
    if (local->guard > 0) {
        waitpid(local->guard, NULL, 0);
    }
    rumor_families_free(local->families);
    munmap((void *)local->groups, groups_bytes);
    free(local);
}

/* Between fork and exec in a program with threads: nothing here may take a lock. */
static _Noreturn void become_worker(rumor_local *local, const rumor_local_options *options,
                                    const rumor_local_worker *worker, char **environment,
                                    int report_fd)
{
    /* While this process still holds the lifeline, so that the guard cannot miss it. */
    setpgid(0, 0);
    local->groups[worker->local_rank] = getpid();

    sigset_t none;
    sigemptyset(&none);
    signal(SIGPIPE, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    /* When systemd ends a session, all its processes get this right after SIGTERM. */
    signal(SIGHUP, SIG_IGN);
    /* It is in the terminal's background, where reading, and at times writing, would stop it. */
    signal(SIGTTOU, SIG_IGN);
    sigprocmask(SIG_SETMASK, &none, NULL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(worker->output.streams[worker->output.count - 1].write_fd, STDOUT_FILENO);
    dup2(worker->output.streams[0].write_fd, STDERR_FILENO);
    setrlimit(RLIMIT_NOFILE, &local->files);
    close_range(STDERR_FILENO + 1, ~0U, CLOSE_RANGE_CLOEXEC);
    execvpe(options->command[0], options->command, environment);
    int problem = errno;
    _exit(write(report_fd, &problem, sizeof problem) > 0 ? 127 : 126);
}

static rumor_status spawn(rumor_local *local, const rumor_local_options *options,
                          const rumor_local_worker *worker, char **environment, rumor_error *err)
{
    int report[2];
    if (pipe2(report, O_CLOEXEC) != 0) {
        return fail_to_start("a worker", err);
    }
    rumor_outlets_send(local->lifeline, worker);
    pid_t pid = fork();
    if (pid == 0) {
        become_worker(local, options, worker, environment, report[1]);
    }
    rumor_status status = pid > 0 ? RUMOR_OK : fail_to_start("a worker", err);
    close(report[1]);
    int problem = 0;
    if (read(report[0], &problem, sizeof problem) > 0) {
        collect(local, worker->local_rank);
        status = rumor_fail(err, RUMOR_INVALID, "cannot run '%s': %s", options->command[0],
                            strerror(problem));
    }
    close(report[0]);
    return status;
}

rumor_status rumor_local_start(rumor_local *local, const rumor_local_options *options,
                               const rumor_local_worker *worker, rumor_error *err)
{
    rumor_arena scratch = {0};
    char **environment = rumor_environment_make(&scratch, options, worker);
    rumor_status status = environment ? spawn(local, options, worker, environment, err)
                                      : rumor_fail_memory(err, "a worker's environment");
    rumor_arena_free(&scratch);
    return status;
}

pid_t rumor_local_pid(const rumor_local *local, uint32_t rank)
{
    return local->groups[rank];
}

bool rumor_local_is_running(const rumor_local *local, uint32_t rank)
{
    return local->groups[rank] > 0;
}

uint32_t rumor_local_count_running(const rumor_local *local)
{
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < RUMOR_MAX_LOCAL_WORKERS; rank++) {
        count += rumor_local_is_running(local, rank);
    }
    return count;
}

/* Whether the kernel has lately killed any process for lack of memory. It does not say which. */
static bool has_run_out(rumor_local *local)
{
    uint64_t kills = rumor_process_count_oom_kills();
    local->oom_read_ms = rumor_now_ms();
    local->oom_until_ms =
        kills > local->oom_kills ? local->oom_read_ms + OOM_ECHO_MS : local->oom_until_ms;
    local->oom_kills = kills;
    return local->oom_read_ms < local->oom_until_ms;
}

bool rumor_local_reap(rumor_local *local, rumor_local_exit *out)
{
    if (rumor_now_ms() >= local->oom_read_ms + OOM_GAP_MS) {
        has_run_out(local);
    }
    if (local->families && rumor_now_ms() >= local->next_look_ms) {
        rumor_families_follow(local->families, local->stopping);
        local->next_look_ms = rumor_now_ms() + LOOK_GAP_MS;
    }
    for (uint32_t rank = 0; rank < RUMOR_MAX_LOCAL_WORKERS; rank++) {
        siginfo_t info = {0};
        pid_t pid = local->groups[rank];
        if (pid > 0 && !is_still_stopping(local, rank) &&
            waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 &&
            info.si_pid == pid) {
            collect(local, rank);
            bool exited = info.si_code == CLD_EXITED;
            *out = (rumor_local_exit){.rank = rank,
                                      .status = exited ? info.si_status : 0,
                                      .signal_number = exited ? 0 : info.si_status};
            out->out_of_memory =
                (out->signal_number == SIGKILL || out->status == KILLED_CHILD_STATUS) &&
                has_run_out(local);
            return true;
        }
    }
    return false;
}
