/* The service's figures in Prometheus's text format. Job names are DNS labels, which need no
 * escaping there. */
#include <math.h>
#include <string.h>

#include "common/macros.h"
#include "coordinator/service/job.h"

static const char *const states[] = {"pending",   "running", "paused",
                                     "succeeded", "failed",  "cancelled"};

static const struct {
    const char *name;
    const char *help;
} job_gauges[] = {
    {"epoch", "The newest epoch."},
    {"step", "The step it has reached."},
    {"workers", "Workers it asks for."},
    {"live_workers", "Workers that train."},
    {"loss", "The mean of the workers' latest losses."},
    {"steps_per_second", "The mean over the workers."},
    {"samples_per_second", "The sum over the workers."},
    {"sent_bytes_per_second", "The sum over the workers."},
    {"wait_ratio", "The share of their time that workers are blocked on peers."},
    {"disagreement", "The largest relative distance of a worker to its peers."},
};

/* In the order of job_gauges; NaN where there is none. */
static double job_gauge(const Rumor__V1__Job *job, size_t index)
{
    const Rumor__V1__JobProgress *progress = job->progress;
    const double values[RUMOR_COUNT(job_gauges)] = {
        job->epoch,
        progress->step,
        job->spec->workers,
        progress->live,
        progress->has_loss_case ? progress->loss : NAN,
        progress->steps_per_second,
        progress->samples_per_second,
        progress->sent_bytes_per_second,
        progress->wait_share,
        progress->disagreement,
    };
    return values[index];
}

static void introduce(FILE *out, const char *prefix, const char *name, const char *type,
                      const char *help)
{
    fprintf(out, "# HELP %s%s %s\n# TYPE %s%s %s\n", prefix, name, help, prefix, name, type);
}

static void write_jobs(const rumor_service *service, Rumor__V1__Job *const *views, FILE *out)
{
    introduce(out, "rumor_", "jobs", "gauge", "Jobs by state.");
    for (size_t state = 0; state < RUMOR_COUNT(states); state++) {
        size_t count = 0;
        for (size_t i = 0; i < service->job_count; i++) {
            count += views[i] && strcmp(views[i]->state, states[state]) == 0;
        }
        fprintf(out, "rumor_jobs{state=\"%s\"} %zu\n", states[state], count);
    }
    for (size_t gauge = 0; gauge < RUMOR_COUNT(job_gauges); gauge++) {
        introduce(out, "rumor_job_", job_gauges[gauge].name, "gauge", job_gauges[gauge].help);
        for (size_t i = 0; i < service->job_count; i++) {
            bool active = views[i] && !rumor_cluster_has_ended(service->jobs[i]->cluster);
            if (active && !isnan(job_gauge(views[i], gauge))) {
                fprintf(out, "rumor_job_%s{name=\"%s\"} %.10g\n", job_gauges[gauge].name,
                        views[i]->name, job_gauge(views[i], gauge));
            }
        }
    }
}

static void write_one(FILE *out, const char *name, const char *type, const char *help, double value)
{
    introduce(out, "rumor_", name, type, help);
    fprintf(out, "rumor_%s %.15g\n", name, value);
}

void rumor_service_expose(const rumor_service *service, FILE *out)
{
    rumor_arena arena = {0};
    Rumor__V1__Job **views = RUMOR_NEW(&arena, Rumor__V1__Job *, service->job_count);
    for (size_t i = 0; views && i < service->job_count; i++) {
        if (service->jobs[i]->condition == RUMOR_JOB_READY) {
            rumor_job_describe(service->jobs[i], &arena, &views[i], NULL);
        }
    }
    if (views) {
        write_jobs(service, views, out);
    }
    rumor_arena_free(&arena);

    const rumor_commits *commits = &service->commits;
    write_one(out, "commits_total", "counter", "Commits to the database.",
              (double)commits->commits);
    write_one(out, "commit_failures_total", "counter", "Commits that failed.",
              (double)commits->failures);
    write_one(out, "commit_seconds_total", "counter", "Time spent on commits.", commits->seconds);
    write_one(out, "database_writable", "gauge", "0 if the last commit failed.",
              commits->failure.code == RUMOR_OK);
}
