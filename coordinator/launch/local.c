#include "coordinator/launch/local.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/arena.h"
#include "common/macros.h"

/* It lives in memory that is shared with the guard. */
struct rumor_local {
    _Atomic pid_t groups[RUMOR_MAX_LOCAL_WORKERS]; /* by rank; 0 when not running */
    pid_t guard;
    int lifeline; /* the guard acts when the last copy of this is closed */
};

static rumor_status fail_to_start(const char *what, rumor_error *err)
{
    return rumor_fail(err, RUMOR_EXHAUSTED, "cannot start %s: %s", what, strerror(errno));
}

/* PR_SET_PDEATHSIG would reach the workers but not their children. In a session of its own, the
 * guard is spared by whatever is sent to our process group. */
static _Noreturn void guard(const rumor_local *local, int lifeline)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    setsid();
    prctl(PR_SET_NAME, "rumor-guard");
    char nothing;
    while (read(lifeline, &nothing, 1) < 0 && errno == EINTR) {
    }
    rumor_local_signal_all(local, SIGKILL);
    _exit(0);
}

rumor_status rumor_local_create(rumor_local **out, rumor_error *err)
{
    *out = NULL;
    /* A parent may have left it ignored, and then no worker's end could be collected. */
    signal(SIGCHLD, SIG_DFL);
    rumor_local *local =
        mmap(NULL, sizeof *local, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (local == MAP_FAILED) {
        return rumor_fail_memory(err, "the table of workers");
    }
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) {
        munmap(local, sizeof *local);
        return fail_to_start("the workers' guard", err);
    }
    pid_t pid = fork();
    if (pid == 0) {
        close(ends[1]);
        guard(local, ends[0]);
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
        kill(-pid, SIGKILL);
        local->groups[rank] = 0;
        waitpid(pid, NULL, 0);
    }
}

void rumor_local_destroy(rumor_local *local)
{
    if (!local) {
        return;
    }
    rumor_local_signal_all(local, SIGKILL);
    for (uint32_t rank = 0; rank < RUMOR_MAX_LOCAL_WORKERS; rank++) {
        collect(local, rank);
    }
    close(local->lifeline);
    if (local->guard > 0) {
        waitpid(local->guard, NULL, 0);
    }
    munmap(local, sizeof *local);
}

static uint32_t thread_share(uint32_t workers)
{
    cpu_set_t cores;
    int count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    return RUMOR_MAX((uint32_t)count / workers, 1);
}

static bool sets_variable(char *const *entries, size_t count, const char *entry)
{
    size_t length = strcspn(entry, "=") + 1;
    for (size_t i = 0; i < count; i++) {
        if (strncmp(entries[i], entry, length) == 0) {
            return true;
        }
    }
    return false;
}

/* NULL when memory runs out. */
static char **make_environment(rumor_arena *arena, const rumor_local_options *options,
                               uint32_t rank)
{
    const char *threads = getenv("OMP_NUM_THREADS");
    char *own[] = {
        rumor_arena_printf(arena, "RUMOR_COORDINATOR=%s", options->coordinator),
        rumor_arena_printf(arena, "RUMOR_JOB=%s", options->job),
        rumor_arena_printf(arena, "RUMOR_TOKEN=%s", options->token),
        rumor_arena_printf(arena, "RUMOR_RANK=%u", options->first_rank + rank),
        rumor_arena_printf(arena, "RUMOR_LOCAL_WORKERS=%u", options->workers),
        rumor_arena_printf(arena, "LOCAL_RANK=%u", rank),
        threads && *threads
            ? rumor_arena_printf(arena, "OMP_NUM_THREADS=%s", threads)
            : rumor_arena_printf(arena, "OMP_NUM_THREADS=%u", thread_share(options->workers)),
    };
    size_t inherited = 0;
    while (environ[inherited]) {
        inherited++;
    }
    char **entries = RUMOR_NEW(arena, char *, RUMOR_COUNT(own) + inherited + 1);
    size_t count = 0;
    for (; count < RUMOR_COUNT(own); count++) {
        if (!entries || !own[count]) {
            return NULL;
        }
        entries[count] = own[count];
    }
    for (size_t i = 0; i < inherited; i++) {
        if (!sets_variable(own, RUMOR_COUNT(own), environ[i])) {
            entries[count++] = environ[i];
        }
    }
    return entries;
}

/* Between fork and exec in a program with threads: nothing here may take a lock. */
static _Noreturn void become_worker(_Atomic pid_t *group, const rumor_local_options *options,
                                    char **environment, int report_fd)
{
    /* While this process still holds the lifeline, so that the guard cannot miss it. */
    setpgid(0, 0);
    *group = getpid();

    sigset_t none;
    sigemptyset(&none);
    signal(SIGPIPE, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    /* It is in the terminal's background, where reading, and at times writing, would stop it. */
    signal(SIGTTOU, SIG_IGN);
    sigprocmask(SIG_SETMASK, &none, NULL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(options->stdout_fd, STDOUT_FILENO);
    dup2(options->stderr_fd, STDERR_FILENO);
    close_range(STDERR_FILENO + 1, ~0U, CLOSE_RANGE_CLOEXEC);
    execvpe(options->command[0], options->command, environment);
    int problem = errno;
    _exit(write(report_fd, &problem, sizeof problem) > 0 ? 127 : 126);
}

static rumor_status spawn(rumor_local *local, const rumor_local_options *options, uint32_t rank,
                          char **environment, rumor_error *err)
{
    int report[2];
    if (pipe2(report, O_CLOEXEC) != 0) {
        return fail_to_start("a worker", err);
    }
    pid_t pid = fork();
    if (pid == 0) {
        become_worker(&local->groups[rank], options, environment, report[1]);
    }
    rumor_status status = pid > 0 ? RUMOR_OK : fail_to_start("a worker", err);
    close(report[1]);
    int problem = 0;
    if (read(report[0], &problem, sizeof problem) > 0) {
        collect(local, rank);
        status = rumor_fail(err, RUMOR_INVALID, "cannot run '%s': %s", options->command[0],
                            strerror(problem));
    }
    close(report[0]);
    return status;
}

rumor_status rumor_local_start(rumor_local *local, const rumor_local_options *options,
                               uint32_t rank, rumor_error *err)
{
    rumor_arena scratch = {0};
    char **environment = make_environment(&scratch, options, rank);
    rumor_status status = environment ? spawn(local, options, rank, environment, err)
                                      : rumor_fail_memory(err, "a worker's environment");
    rumor_arena_free(&scratch);
    return status;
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

void rumor_local_signal(const rumor_local *local, uint32_t rank, int signal_number)
{
    pid_t pid = local->groups[rank];
    if (pid > 0) {
        kill(-pid, signal_number);
        kill(-pid, SIGCONT);
    }
}

void rumor_local_signal_all(const rumor_local *local, int signal_number)
{
    for (uint32_t rank = 0; rank < RUMOR_MAX_LOCAL_WORKERS; rank++) {
        rumor_local_signal(local, rank, signal_number);
    }
}

bool rumor_local_reap(rumor_local *local, rumor_local_exit *out)
{
    for (uint32_t rank = 0; rank < RUMOR_MAX_LOCAL_WORKERS; rank++) {
        siginfo_t info = {0};
        pid_t pid = local->groups[rank];
        if (pid > 0 && waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 &&
            info.si_pid == pid) {
            collect(local, rank);
            bool exited = info.si_code == CLD_EXITED;
            *out = (rumor_local_exit){.rank = rank,
                                      .status = exited ? info.si_status : 0,
                                      .signal_number = exited ? 0 : info.si_status};
            return true;
        }
    }
    return false;
}
