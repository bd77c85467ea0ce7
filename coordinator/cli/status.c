/* `rumor status`: a job, how it averages, and who is late, lost or healing. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/log.h"
#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/remote.h"
#include "coordinator/plan/amounts.h"
#include "coordinator/plan/choice/choice.h"

/* Of a larger job, only the workers that need attention are listed. */
enum { MOST_ROWS = 64 };
enum { MOST_LISTED_RANKS = 8, BAR_WIDTH = 20 };

static bool needs_attention(const Rumor__V1__Worker *worker)
{
    return worker->heal || strcmp(worker->state, "joining") == 0 ||
           strcmp(worker->state, "lost") == 0;
}

static void print_ranks(const uint32_t *ranks, size_t count)
{
    fputs(count == 1 ? "rank " : "ranks ", stdout);
    for (size_t i = 0; i < RUMOR_MIN(count, MOST_LISTED_RANKS); i++) {
        printf("%s%u", i > 0 ? ", " : "", ranks[i]);
    }
    if (count > MOST_LISTED_RANKS) {
        printf(" and %zu more", count - MOST_LISTED_RANKS);
    }
}

static void print_links(const Rumor__V1__SyncStatus *sync)
{
    double least = INFINITY;
    double most = 0;
    for (size_t i = 0; i < sync->n_links; i++) {
        double rate = sync->links[i]->bytes_per_second;
        least = rate > 0 ? fmin(least, rate) : least;
        most = fmax(most, rate);
    }
    if (most > 0) {
        printf("  links         %s", rumor_in_bits_a_second(least).text);
        if (least < most) {
            printf(" to %s", rumor_in_bits_a_second(most).text);
        }
        putchar('\n');
    }
    for (size_t i = 0; i < sync->n_links; i++) {
        const Rumor__V1__HostLink *link = sync->links[i];
        if (link->slow) {
            rumor_log_scrub(link->host);
            printf("  slow link     %s has %s (", link->host,
                   rumor_in_bits_a_second(link->bytes_per_second).text);
            print_ranks(link->ranks, link->n_ranks);
            puts(")");
        }
    }
}

static void print_sync(const Rumor__V1__SyncStatus *sync)
{
    char words[RUMOR_CHOICE_TEXT_BYTES];
    rumor_sync_in_words(sync->in_force, words);
    rumor_log_scrub(words);
    printf("  sync          %s\n", words);
    if (sync->automatic) {
        rumor_log_scrub(sync->reason);
        printf("  auto's reason %s\n", sync->reason);
    }
    print_links(sync);
}

static void print_heal(const Rumor__V1__Heal *heal)
{
    double done = heal->total_bytes > 0 ? fmin(heal->done_bytes / heal->total_bytes, 1) : 0;
    char bar[BAR_WIDTH + 1] = "";
    memset(bar, '#', (size_t)(fmax(done, 0) * BAR_WIDTH));
    printf("[%-*s] ", BAR_WIDTH, bar);
    if (heal->total_bytes > 0) {
        printf("%s of %s ", rumor_in_bytes(heal->done_bytes).text,
               rumor_in_bytes(heal->total_bytes).text);
    }
    fputs("from ", stdout);
    print_ranks(heal->donors, heal->n_donors);
    if (heal->has_seconds_left_case) {
        printf(", %s left", rumor_in_seconds(heal->seconds_left).text);
    }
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
        printf("%5u  %-8s  %-*s  %8u  ", worker->rank, worker->heal ? "healing" : worker->state,
               width, worker->host, worker->pid);
        if (worker->heal) {
            print_heal(worker->heal);
        } else {
            printf("%8u  %8.1f  %6.0f%%%s%s", worker->step, worker->steps_per_second,
                   100 * worker->wait_share, *worker->detail ? "  " : "", worker->detail);
        }
        putchar('\n');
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
    if (job->sync && job->sync->in_force) {
        print_sync(job->sync);
    }
    if (list->n_workers > 0) {
        print_workers(list);
    }
    print_absent(list, job->spec->workers);
    return RUMOR_OK;
}

int rumor_command_status(int argc, char **argv)
{
    static const rumor_remote_command command = {
        "NAME", "Show a job, how it averages, and which workers are late, lost or healing.",
        .run = show};
    return rumor_remote_main(&command, argc, argv);
}
