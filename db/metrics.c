#include "db/metrics.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>

#include "common/macros.h"

/* A level keeps about KEPT points, and its oldest go to the next level MERGED at a time. From a
 * point a second, eight levels reach back two months. */
enum { KEPT = 300, MERGED = 4 };

/* The caller frees it. NULL when memory runs out. */
static char *print_values(const Rumor__V1__MetricPoint *point)
{
    json_auto_t *object = json_object();
    for (size_t i = 0; i < point->n_values; i++) {
        json_object_set_new(object, point->values[i]->name, json_real(point->values[i]->value));
    }
    return json_dumps(object, JSON_COMPACT | JSON_REAL_PRECISION(15));
}

static bool parse_values(rumor_arena *arena, const char *text, Rumor__V1__MetricPoint *point)
{
    json_auto_t *object = text ? json_loads(text, 0, NULL) : NULL;
    point->values =
        rumor_message_array(arena, &rumor__v1__named_value__descriptor, json_object_size(object));
    bool is_whole = object && point->values;
    for (void *next = json_object_iter(object); is_whole && next;
         next = json_object_iter_next(object, next)) {
        Rumor__V1__NamedValue *named = point->values[point->n_values++];
        named->name = rumor_arena_strdup(arena, json_object_iter_key(next));
        named->value = json_number_value(json_object_iter_value(next));
        is_whole = named->name != NULL;
    }
    return is_whole;
}

static rumor_status insert(rumor_sql *sql, int64_t job, const Rumor__V1__MetricPoint *point,
                           rumor_error *err)
{
    char *logged = print_values(point);
    if (!logged) {
        return rumor_fail_memory(err, "a job's metrics");
    }
    rumor_status status = rumor_sql_run(
        sql,
        RUMOR_SQL_WITH(
            "INSERT OR REPLACE INTO metrics VALUES (?, 0, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            RUMOR_INTEGER(job), RUMOR_REAL(point->time), RUMOR_REAL(point->seconds),
            RUMOR_INTEGER(point->step), RUMOR_INTEGER(point->epoch), RUMOR_INTEGER(point->live),
            RUMOR_REAL(point->has_loss_case ? point->loss : NAN),
            RUMOR_REAL(point->steps_per_second), RUMOR_REAL(point->samples_per_second),
            RUMOR_REAL(point->sent_bytes_per_second), RUMOR_REAL(point->wait_share),
            RUMOR_REAL(point->disagreement), RUMOR_REAL(point->lr), RUMOR_TEXT(logged)),
        err);
    free(logged);
    return status;
}

static rumor_status merge_oldest(rumor_sql *sql, int64_t job, int64_t level, rumor_error *err)
{
#define OLDEST " FROM metrics WHERE job = ?1 AND level = ?2 ORDER BY time LIMIT ?3"
    /* Beside a single max(), SQLite takes plain columns from the row that has the maximum. */
    static const char *const statements[] = {
        ("INSERT OR REPLACE INTO metrics SELECT job, level + 1, max(time), sum(seconds), step,"
         " epoch, live, avg(loss), avg(steps_per_second), avg(samples_per_second),"
         " avg(sent_bytes_per_second), avg(wait_share), avg(disagreement), avg(lr),"
         " (SELECT json_group_object(key, mean) FROM (SELECT key, avg(value) AS mean"
         "  FROM (SELECT logged" OLDEST ") AS merged, json_each(merged.logged)"
         "  GROUP BY key LIMIT 64))"
         " FROM (SELECT *" OLDEST ")"),
        ("DELETE FROM metrics WHERE job = ?1 AND level = ?2 AND time IN (SELECT time" OLDEST ")"),
    };
    for (size_t i = 0; i < RUMOR_COUNT(statements); i++) {
        RUMOR_TRY(rumor_sql_run(sql,
                                RUMOR_SQL_WITH(statements[i], RUMOR_INTEGER(job),
                                               RUMOR_INTEGER(level), RUMOR_INTEGER(MERGED)),
                                err));
    }
    return RUMOR_OK;
}

static rumor_status thin(rumor_sql *sql, int64_t job, rumor_error *err)
{
    for (int64_t level = 0;; level++) {
        int64_t count;
        RUMOR_TRY(rumor_sql_integer(
            sql,
            RUMOR_SQL_WITH("SELECT count(*) FROM metrics WHERE job = ? AND level = ?",
                           RUMOR_INTEGER(job), RUMOR_INTEGER(level)),
            &count, err));
        if (count < KEPT + MERGED) {
            return RUMOR_OK;
        }
        for (; count >= KEPT + MERGED; count -= MERGED) {
            RUMOR_TRY(merge_oldest(sql, job, level, err));
        }
    }
}

rumor_status rumor_metrics_write(rumor_sql *sql, int64_t job, const Rumor__V1__MetricPoint *points,
                                 size_t count, rumor_error *err)
{
    for (size_t i = 0; i < count; i++) {
        RUMOR_TRY(insert(sql, job, &points[i], err));
    }
    return count > 0 ? thin(sql, job, err) : RUMOR_OK;
}

static void *read_point(const rumor_sql_reader *reader, sqlite3_stmt *row)
{
    Rumor__V1__MetricPoint *point = rumor_message_new(reader->arena, reader->type);
    if (!point) {
        return NULL;
    }
    int column = 0;
    point->time = sqlite3_column_double(row, column++);
    point->seconds = sqlite3_column_double(row, column++);
    point->step = (uint32_t)sqlite3_column_int64(row, column++);
    point->epoch = (uint32_t)sqlite3_column_int64(row, column++);
    point->live = (uint32_t)sqlite3_column_int64(row, column++);
    if (sqlite3_column_type(row, column) != SQLITE_NULL) {
        point->has_loss_case = RUMOR__V1__METRIC_POINT__HAS_LOSS_LOSS;
    }
    point->loss = sqlite3_column_double(row, column++);
    point->steps_per_second = sqlite3_column_double(row, column++);
    point->samples_per_second = sqlite3_column_double(row, column++);
    point->sent_bytes_per_second = sqlite3_column_double(row, column++);
    point->wait_share = sqlite3_column_double(row, column++);
    point->disagreement = sqlite3_column_double(row, column++);
    point->lr = sqlite3_column_double(row, column++);
    const char *logged = (const char *)sqlite3_column_text(row, column);
    return parse_values(reader->arena, logged, point) ? point : NULL;
}

rumor_status rumor_metrics_read(rumor_sql *sql, int64_t job, double after, rumor_arena *arena,
                                Rumor__V1__JobMetrics *out, rumor_error *err)
{
    return rumor_sql_list(
        sql,
        RUMOR_SQL_WITH("SELECT time, seconds, step, epoch, live, loss, steps_per_second,"
                       " samples_per_second, sent_bytes_per_second, wait_share, disagreement, lr,"
                       " logged FROM metrics WHERE job = ? AND time > ? ORDER BY time",
                       RUMOR_INTEGER(job), RUMOR_REAL(after)),
        (rumor_sql_reader){arena, read_point, &rumor__v1__metric_point__descriptor}, &out->points,
        &out->n_points, err);
}
