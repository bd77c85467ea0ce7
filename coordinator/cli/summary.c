#include "coordinator/cli/summary.h"

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "common/log.h"

void rumor_summary_print_scores(const Rumor__V1__JobSpec *spec, const Rumor__V1__Result *result)
{
    printf("  steps         %u\n", result->steps);
    bool is_test = strcmp(result->scored_on, "test") == 0;
    const char *remark = is_test       ? ""
                         : spec->model ? " on data.train, which it has trained on"
                                       : " as the script reported it";
    if (spec->model || result->loss != 0) {
        printf("  %-13s %.4f%s\n", is_test ? "test loss" : "loss", result->loss, remark);
    }
    /* A job that does not classify has none. */
    if (result->accuracy != 0) {
        printf("  %-13s %.2f%%%s\n", is_test ? "test accuracy" : "accuracy", 100 * result->accuracy,
               remark);
    }
    printf("  disagreement  %.3g\n", result->disagreement);
}

static bool is_under(const char *file, const char *folder)
{
    size_t length = strlen(folder);
    return length > 0 && strncmp(file, folder, length) == 0 &&
           (file[length] == '/' || folder[length - 1] == '/');
}

void rumor_summary_print_model(const Rumor__V1__JobSpec *spec, const Rumor__V1__Result *result)
{
    rumor_log_scrub(spec->output);
    rumor_log_scrub(result->model);
    rumor_log_scrub(result->model_host);
    if (is_under(result->model, spec->output)) {
        printf("  model         %s\n", result->model);
    } else if (*result->model && *spec->output) {
        printf("  model         %s on %s, NOT under the job's output, %s\n", result->model,
               result->model_host, spec->output);
    } else if (*result->model) {
        printf("  model         %s on %s, since the job has no output\n", result->model,
               result->model_host);
    } else if (*spec->output && result->has_workers_lost_case) {
        printf("  model         NOT written to %s; the job's events say why\n", spec->output);
    }
}

static void print_work(const char *unit, double done, double planned)
{
    printf("  trained on    %.0f", done);
    if (planned > 0) {
        /* Rounded down, so that 100% means all. */
        printf(" of %.0f planned %s (%.0f%%)\n", planned, unit, floor(100 * done / planned));
    } else {
        printf(" %s\n", unit);
    }
}

static void print_workers(const Rumor__V1__JobSpec *spec, const Rumor__V1__Result *result)
{
    printf("  workers       ");
    if (result->workers_finished > 0) {
        printf("%u of %u finished, ", result->workers_finished, spec->workers);
    }
    printf("%u lost", result->workers_lost);
    if (result->ranks_never_joined > 0) {
        printf(", %u never joined", result->ranks_never_joined);
    }
    if (result->ranks_not_replaced > 0) {
        printf(", %u not replaced", result->ranks_not_replaced);
    }
    putchar('\n');
}

void rumor_summary_print_counts(const Rumor__V1__JobSpec *spec, const Rumor__V1__Result *result)
{
    if (result->has_samples_case) {
        print_work("samples", result->samples, result->planned_samples);
    } else if (result->has_replica_steps_case) {
        print_work("batches", result->replica_steps, result->planned_replica_steps);
    }
    if (result->has_resumed_step_case) {
        printf("  resumed from  step %u\n", result->resumed_step);
    }
    if (result->rewinds > 0) {
        printf("  went back     %u time%s to a checkpoint; steps taken again count twice\n",
               result->rewinds, result->rewinds == 1 ? "" : "s");
    }
    if (result->has_workers_lost_case) {
        print_workers(spec, result);
    }
}
