#include "coordinator/service/series.h"

#include <assert.h>
#include <math.h>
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

/* Sums and means of any number of values then stay finite. */
static const double largest_value = 1e100;

static void add_logged(rumor_series *series, const Rumor__V1__NamedValue *named)
{
    size_t name_size = strlen(named->name) + 1;
    if (name_size > RUMOR_GAUGE_NAME_SIZE || strcmp(named->name, "loss") == 0 ||
        !(fabs(named->value) <= largest_value)) {
        return;
    }
    if (!series->logged) {
        series->logged = calloc(RUMOR_GAUGE_VALUES, sizeof *series->logged);
    }
    size_t i = 0;
    while (series->logged && i < series->logged_count &&
           strcmp(series->logged[i].name, named->name) != 0) {
        i++;
    }
    if (!series->logged || i == RUMOR_GAUGE_VALUES) {
        return;
    }
    rumor_logged_sum *logged = &series->logged[i];
    if (i == series->logged_count) {
        series->logged_count++;
        *logged = (rumor_logged_sum){0};
        memcpy(logged->name, named->name, name_size);
    }
    logged->sum += named->value;
    logged->count++;
}

static void take_logged(rumor_series *series, rumor_recent_point *recent)
{
    Rumor__V1__MetricPoint *point = &recent->point;
    size_t count = series->logged_count;
    series->logged_count = 0;
    if (count > 0) {
        point->values =
            rumor_message_array(&recent->arena, &rumor__v1__named_value__descriptor, count);
    }
    for (size_t i = 0; point->values && i < count; i++) {
        Rumor__V1__NamedValue *named = point->values[point->n_values];
        named->name = rumor_arena_strdup(&recent->arena, series->logged[i].name);
        named->value = series->logged[i].sum / series->logged[i].count;
        point->n_values += named->name != NULL;
    }
}

void rumor_series_report(rumor_job *job, uint32_t rank, const Rumor__V1__WorkerMetrics *metrics)
{
    if (!metrics || rank >= job->ranks) {
        return;
    }
    Rumor__V1__WorkerMetrics kept = *metrics;
    kept.n_edges = RUMOR_MIN(kept.n_edges, job->ranks);
    rumor_gauge_update(&job->gauges[rank], &kept);
    rumor_series *series = &job->series;
    for (size_t i = 0; i < metrics->n_values; i++) {
        add_logged(series, metrics->values[i]);
    }
    /* The scores of the final model come with the heartbeat that ends the job. */
    bool is_training = metrics->steps > 0 && !rumor_cluster_has_ended(job->cluster);
    if (!is_training && series->logged_count == 0) {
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
        rumor_arena_free(&series->points[0].arena);
        memmove(series->points, series->points + 1, series->count * sizeof *series->points);
    }
    const Rumor__V1__JobProgress *progress = view->progress;
    rumor_recent_point *recent = &series->points[series->count++];
    *recent = (rumor_recent_point){.point = RUMOR__V1__METRIC_POINT__INIT};
    take_logged(series, recent);
    Rumor__V1__MetricPoint *point = &recent->point;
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

Rumor__V1__MetricPoint *rumor_series_copy(const rumor_series *series, size_t count,
                                          rumor_arena *arena)
{
    Rumor__V1__MetricPoint *points = RUMOR_NEW(arena, Rumor__V1__MetricPoint, count);
    for (size_t i = 0; points && i < count; i++) {
        const Rumor__V1__MetricPoint *copy =
            rumor_message_copy(arena, &series->points[series->count - count + i].point);
        if (!copy) {
            return NULL;
        }
        points[i] = *copy;
    }
    return points;
}

void rumor_series_free(rumor_series *series)
{
    for (size_t i = 0; i < series->count; i++) {
        rumor_arena_free(&series->points[i].arena);
    }
    free(series->points);
    free(series->logged);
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
    Rumor__V1__MetricPoint *points = rumor_series_copy(series, count, &arena);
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
