#include "coordinator/service/series.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/macros.h"
#include "coordinator/service/commit.h"
#include "coordinator/service/job.h"

enum {
    /* Points are denser at first, so that a short job has a curve too. */
    EARLY_MS = 15000,
    EARLY_SPAN_MS = 250,
    SPAN_MS = 1000,
    SAVE_GAP_MS = 5000,
    /* Workers' totals go along, so that a crash loses little of one that dies with it. */
    MOST_SAVED_COUNTS = 256,
};

static_assert(SAVE_GAP_MS / EARLY_SPAN_MS < RUMOR_RECENT_POINTS, "no point is dropped unsaved");

void rumor_series_report(rumor_job *job, uint32_t rank, const Rumor__V1__WorkerMetrics *metrics)
{
    if (!metrics || rank >= job->ranks) {
        return;
    }
    Rumor__V1__WorkerMetrics kept = *metrics;
    kept.n_edges = RUMOR_MIN(kept.n_edges, job->ranks);
    rumor_gauge_update(&job->gauges[rank], &kept);
    rumor_series *series = &job->series;
    if (metrics->steps == 0 || rumor_cluster_has_ended(job->cluster)) {
        return;
    }
    if (!series->points) {
        series->points = calloc(RUMOR_RECENT_POINTS, sizeof *series->points);
        series->first_ms = series->started_ms = series->saved_ms = job->service->now_ms;
    }
    series->has_news = series->points != NULL;
}

static void append(rumor_series *series, const Rumor__V1__Job *view, int64_t now_ms)
{
    if (series->count == RUMOR_RECENT_POINTS) {
        series->count--;
        memmove(series->points, series->points + 1, series->count * sizeof *series->points);
    }
    const Rumor__V1__JobProgress *progress = view->progress;
    Rumor__V1__MetricPoint *point = &series->points[series->count++];
    rumor__v1__metric_point__init(point);
    point->time = rumor_unix_seconds();
    point->seconds = (double)(now_ms - series->started_ms) / 1000;
    point->step = progress->step;
    point->epoch = view->epoch;
    point->live = progress->live;
    if (progress->has_loss_case) {
        point->has_loss_case = RUMOR__V1__METRIC_POINT__HAS_LOSS_LOSS;
        point->loss = progress->loss;
    }
    point->steps_per_second = progress->steps_per_second;
    point->samples_per_second = progress->samples_per_second;
    point->sent_bytes_per_second = progress->sent_bytes_per_second;
    point->wait_share = progress->wait_share;
    point->disagreement = progress->disagreement;
    point->lr = progress->lr;
    series->unsaved = RUMOR_MIN(series->unsaved + 1, series->count);
}

static void take_point(rumor_job *job, int64_t now_ms)
{
    rumor_arena arena = {0};
    Rumor__V1__Job *view;
    if (rumor_job_describe(job, &arena, &view, NULL) == RUMOR_OK) {
        append(&job->series, view, now_ms);
    }
    rumor_arena_free(&arena);
    job->series.has_news = false;
    job->series.started_ms = now_ms;
}

void rumor_series_save(rumor_job *job)
{
    rumor_series *series = &job->series;
    size_t count = series->unsaved;
    if (count == 0) {
        return;
    }
    series->unsaved = 0;
    series->saved_ms = job->service->now_ms;
    rumor_arena arena = {0};
    Rumor__V1__MetricPoint *points = RUMOR_NEW(&arena, Rumor__V1__MetricPoint, count);
    Rumor__V1__MemberRecord **members =
        points ? RUMOR_NEW(&arena, Rumor__V1__MemberRecord *, MOST_SAVED_COUNTS) : NULL;
    if (!members) {
        rumor_arena_free(&arena);
        return;
    }
    size_t counted = rumor_cluster_take_counts(job->cluster, &arena, members, MOST_SAVED_COUNTS);
    rumor_change *change = rumor_commit_add(job, &arena, false);
    if (change) {
        change->stored.records.members = members;
        change->stored.records.member_count = counted;
        memcpy(points, series->points + series->count - count, count * sizeof *points);
        change->stored.points = points;
        change->stored.point_count = count;
    }
}

int64_t rumor_series_advance(rumor_job *job, int64_t now_ms)
{
    rumor_series *series = &job->series;
    bool ended = rumor_cluster_has_ended(job->cluster);
    int64_t span_ms = now_ms - series->first_ms < EARLY_MS ? EARLY_SPAN_MS : SPAN_MS;
    if (series->has_news && (ended || now_ms >= series->started_ms + span_ms)) {
        take_point(job, now_ms);
    }
    if (ended || now_ms >= series->saved_ms + SAVE_GAP_MS) {
        rumor_series_save(job);
    }
    int64_t point_ms = series->has_news ? series->started_ms + span_ms : RUMOR_NEVER;
    int64_t save_ms = series->unsaved > 0 ? series->saved_ms + SAVE_GAP_MS : RUMOR_NEVER;
    return RUMOR_MIN(point_ms, save_ms);
}
