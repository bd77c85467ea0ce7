/* `rumor status`: a job, and who is late or lost. */
#include <stdio.h>
#include <string.h>

#include "common/log.h"
#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/remote.h"

/* Of a larger job, only the workers that need attention are listed. */
enum { MOST_ROWS = 64 };

static bool needs_attention(const Rumor__V1__Worker *worker)
{
    return strcmp(worker->state, "joining") == 0 || strcmp(worker->state, "lost") == 0;
}

static void print_workers(const Rumor__V1__ListWorkersResponse *list)
{
    int width = (int)strlen("HOST");
    for (size_t i = 0; i < list->n_workers; i++) {
        width = RUMOR_MAX(width, (int)strlen(list->workers[i]->host));
    }
    printf("\n%5s  %-8s  %-*s  %8s  %8s  %8s  %7s\n", "RANK", "STATE", width, "HOST", "PID", "STEP",
           "STEPS/S", "WAITING");
    size_t hidden = 0;
    for (size_t i = 0; i < list->n_workers; i++) {
        const Rumor__V1__Worker *worker = list->workers[i];
        if (list->n_workers > MOST_ROWS && !needs_attention(worker)) {
            hidden++;
            continue;
        }
        rumor_log_scrub(worker->host);
        rumor_log_scrub(worker->detail);
        printf("%5u  %-8s  %-*s  %8u  %8u  %8.1f  %6.0f%%%s%s\n", worker->rank, worker->state,
               width, worker->host, worker->pid, worker->step, worker->steps_per_second,
               100 * worker->wait_share, *worker->detail ? "  " : "", worker->detail);
    }
    if (hidden > 0) {
        printf("%zu more are active or finished.\n", hidden);
    }
}

/* The gaps in the list, which is in rank order. */
static void print_absent(const Rumor__V1__ListWorkersResponse *list, uint32_t workers)
{
    bool any = false;
    uint32_t first = 0;
    for (size_t i = 0; i <= list->n_workers; i++) {
        uint32_t end = i < list->n_workers ? RUMOR_MIN(list->workers[i]->rank, workers) : workers;
        if (first < end) {
            printf("%s%u", any ? ", " : "\nRanks that have not joined: ", first);
            if (end - first > 1) {
                printf("-%u", end - 1);
            }
            any = true;
        }
        first = end + 1;
    }
    fputs(any ? "\n" : "", stdout);
}

static rumor_status show(rumor_remote *remote, rumor_error *err)
{
    Rumor__V1__Job *job = NULL;
    RUMOR_TRY(rumor_remote_job(remote, "GetJob", remote->operand, &job, err));
    if (remote->json) {
        return rumor_cli_print_json(job, err);
    }
    Rumor__V1__ListWorkersResponse *list = NULL;
    RUMOR_TRY(rumor_remote_workers(remote, job->name, &list, err));
    rumor_job_print(job);
    if (list->n_workers > 0) {
        print_workers(list);
    }
    print_absent(list, job->spec->workers);
    return RUMOR_OK;
}

int rumor_command_status(int argc, char **argv)
{
    static const rumor_remote_command command = {
        "NAME", "Show a job, its workers, and which of them are late or lost.", show};
    return rumor_remote_main(&command, argc, argv);
}
