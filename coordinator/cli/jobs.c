/* `rumor jobs`: list a coordinator's jobs. */
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/remote.h"
#include "coordinator/plan/lists.h"

enum { PAGE_SIZE = 100 };

static rumor_status fetch_all(rumor_remote *remote, Rumor__V1__ListJobsResponse *all,
                              rumor_error *err)
{
    Rumor__V1__ListJobsRequest request = RUMOR__V1__LIST_JOBS_REQUEST__INIT;
    request.page_size = PAGE_SIZE;
    do {
        Rumor__V1__ListJobsResponse *page = NULL;
        RUMOR_TRY(rumor_remote_call(remote, "ListJobs", &request, (void *)&page, err));
        for (size_t i = 0; i < page->n_jobs; i++) {
            Rumor__V1__Job **added =
                rumor_append(&remote->arena, &all->jobs, &all->n_jobs, sizeof *added);
            if (!added) {
                return rumor_fail_memory(err, "the list of jobs");
            }
            *added = page->jobs[i];
        }
        request.page_token = page->next_page_token;
    } while (*request.page_token);
    return RUMOR_OK;
}

static void print_table(const Rumor__V1__ListJobsResponse *all)
{
    int width = (int)strlen("NAME");
    for (size_t i = 0; i < all->n_jobs; i++) {
        width = RUMOR_MAX(width, (int)strlen(all->jobs[i]->name));
    }
    printf("%-*s  %-9s  %6s  %7s  %8s  CREATED\n", width, "NAME", "STATE", "LIVE", "WORKERS",
           "STEP");
    for (size_t i = 0; i < all->n_jobs; i++) {
        const Rumor__V1__Job *job = all->jobs[i];
        time_t seconds = (time_t)job->create_time;
        struct tm local = {0};
        char created[32];
        localtime_r(&seconds, &local);
        strftime(created, sizeof created, "%Y-%m-%d %H:%M", &local);
        printf("%-*s  %-9s  %6u  %7u  %8u  %s\n", width, job->name, job->state, job->progress->live,
               job->spec->workers, job->progress->step, created);
    }
}

static rumor_status list(rumor_remote *remote, rumor_error *err)
{
    Rumor__V1__ListJobsResponse all = RUMOR__V1__LIST_JOBS_RESPONSE__INIT;
    RUMOR_TRY(fetch_all(remote, &all, err));
    if (remote->json) {
        return rumor_cli_print_json(&all, err);
    }
    print_table(&all);
    return RUMOR_OK;
}

int rumor_command_jobs(int argc, char **argv)
{
    static const rumor_remote_command command = {NULL, "List a coordinator's jobs.", .run = list};
    return rumor_remote_main(&command, argc, argv);
}
