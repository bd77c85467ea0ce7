#include "coordinator/launch/environment.h"

#include <inttypes.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/macros.h"

enum { MOST_OWN_VARIABLES = 32 };

typedef struct {
    rumor_arena *arena;
    char **entries;
    size_t count;
    bool failed;
} variables;

static void set_text(variables *list, const char *name, const char *value)
{
    list->entries[list->count] = rumor_arena_printf(list->arena, "%s=%s", name, value);
    list->failed |= !list->entries[list->count++];
}

static void set_number(variables *list, const char *name, uint64_t value)
{
    list->entries[list->count] = rumor_arena_printf(list->arena, "%s=%" PRIu64, name, value);
    list->failed |= !list->entries[list->count++];
}

static void share_threads(variables *list, uint32_t workers)
{
    const char *threads = getenv("OMP_NUM_THREADS");
    const char *wanted = getenv("RUMOR_THREADS");
    if (threads && *threads) {
        return;
    }
    if (wanted && *wanted) {
        set_text(list, "OMP_NUM_THREADS", wanted);
    } else {
        cpu_set_t cores;
        int count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
        set_number(list, "OMP_NUM_THREADS", RUMOR_MAX((uint32_t)count / workers, 1));
    }
}

static void describe_worker(variables *list, const rumor_local_options *options,
                            const rumor_local_worker *worker)
{
    set_text(list, "RUMOR_COORDINATOR", options->coordinator);
    set_text(list, "RUMOR_JOB", options->job);
    set_text(list, "RUMOR_TOKEN", options->token);
    set_number(list, "RUMOR_PROCESS_ID", worker->process_id);
    set_number(list, "RUMOR_RANK", worker->rank);
    set_number(list, "RUMOR_LOCAL_WORKERS", options->workers);
    set_number(list, "RANK", worker->rank);
    set_number(list, "ROLE_RANK", worker->rank);
    set_number(list, "GROUP_RANK", options->group_rank);
    set_number(list, "LOCAL_RANK", worker->local_rank);
    set_number(list, "LOCAL_WORLD_SIZE", options->workers);
    share_threads(list, options->workers);
    const char *advertised = getenv("RUMOR_ADVERTISE");
    if (options->is_whole_job && !(advertised && *advertised)) {
        set_text(list, "RUMOR_ADVERTISE", "127.0.0.1");
    }
}

/* A pod's manifest sets the same. */
static void describe_job(variables *list, const rumor_local_options *options, uint32_t restarts)
{
    set_number(list, "WORLD_SIZE", options->job_workers);
    set_number(list, "ROLE_WORLD_SIZE", options->job_workers);
    set_number(list, "GROUP_WORLD_SIZE",
               RUMOR_MAX((options->job_workers + options->workers - 1) / options->workers,
                         options->group_rank + 1));
    set_text(list, "ROLE_NAME", "default");
    set_text(list, "MASTER_ADDR", options->master_address);
    set_number(list, "MASTER_PORT", options->master_port);
    set_text(list, "TORCHELASTIC_RUN_ID", options->job);
    set_number(list, "TORCHELASTIC_RESTART_COUNT", restarts);
    set_number(list, "TORCHELASTIC_MAX_RESTARTS", options->max_restarts);
    /* So rank 0 opens the store itself, if the script wants a process group. */
    set_text(list, "TORCHELASTIC_USE_AGENT_STORE", "False");
}

static bool is_stale(const char *entry, const variables *list, size_t own_count, bool describes_job)
{
    size_t length = strcspn(entry, "=") + 1;
    for (size_t i = 0; i < own_count; i++) {
        if (strncmp(list->entries[i], entry, length) == 0) {
            return true;
        }
    }
    /* The others speak of the agent of a torchrun that started this program. */
    return describes_job && strncmp(entry, "TORCHELASTIC_", strlen("TORCHELASTIC_")) == 0;
}

char **rumor_environment_make(rumor_arena *arena, const rumor_local_options *options,
                              const rumor_local_worker *worker)
{
    size_t inherited = 0;
    while (environ[inherited]) {
        inherited++;
    }
    variables list = {arena,
                      .entries = RUMOR_NEW(arena, char *, MOST_OWN_VARIABLES + inherited + 1)};
    if (!list.entries) {
        return NULL;
    }
    describe_worker(&list, options, worker);
    if (options->job_workers > 0) {
        describe_job(&list, options, worker->restarts);
    } else if (worker->restarts > 0) {
        const char *of_pod = getenv("TORCHELASTIC_RESTART_COUNT");
        set_number(&list, "TORCHELASTIC_RESTART_COUNT",
                   worker->restarts + (of_pod ? strtoull(of_pod, NULL, 10) : 0));
    }
    size_t own_count = list.count;
    for (size_t i = 0; !list.failed && i < inherited; i++) {
        if (!is_stale(environ[i], &list, own_count, options->job_workers > 0)) {
            list.entries[list.count++] = environ[i];
        }
    }
    return list.failed ? NULL : list.entries;
}

rumor_status rumor_environment_reserve_port(int *fd, uint32_t *port, rumor_error *err)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    *fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (*fd < 0 || setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        bind(*fd, (struct sockaddr *)&address, size) != 0 ||
        getsockname(*fd, (struct sockaddr *)&address, &size) != 0) {
        return rumor_fail(err, RUMOR_EXHAUSTED, "cannot find a free port for MASTER_PORT: %m");
    }
    *port = ntohs(address.sin_port);
    return RUMOR_OK;
}
