/* What the store keeps, what it forgets, and what a failed commit leaves. */
#include <math.h>

#include "db/migrate.h"
#include "db/sql.h"
#include "db/store.h"
#include "tests/unit/check.h"
#include "tests/unit/db/folder.h"

enum { JOB = 5 };

static rumor_arena arena;

static rumor_store *open_with_job(const char *path)
{
    Rumor__V1__JobSpec spec = RUMOR__V1__JOB_SPEC__INIT;
    spec.name = "it's'); DROP TABLE jobs";
    rumor_job_row row = {JOB, "id", "token", "secret", 12.5, &spec, 2};
    rumor_store *store;
    ASSERT_OK(rumor_store_open(path, &store, &err));
    ASSERT_OK(rumor_store_commit(store, &(rumor_store_change){.job = JOB, .row = &row}, &err));
    return store;
}

static void close_store(rumor_store *store)
{
    rumor_store_close(store);
    rumor_arena_free(&arena);
}

static int64_t ask(rumor_store *store, const char *query)
{
    int64_t value;
    ASSERT_OK(rumor_sql_integer(store, RUMOR_SQL(query), &value, &err));
    return value;
}

static void commit_epoch(rumor_store *store, uint32_t number, char *graph, double time)
{
    Rumor__V1__TopologySpec topology = RUMOR__V1__TOPOLOGY_SPEC__INIT;
    Rumor__V1__EpochRecord record = RUMOR__V1__EPOCH_RECORD__INIT;
    Rumor__V1__Epoch summary = RUMOR__V1__EPOCH__INIT;
    topology.graph = graph;
    record.topology = &topology;
    record.number = summary.number = number;
    record.assigned = time > number;
    summary.time = time;
    rumor_store_change change = {.job = JOB, .records.epoch = &record, .epoch = &summary};
    ASSERT_OK(rumor_store_commit(store, &change, &err));
}

static rumor_status commit_events(rumor_store *store, uint32_t first, uint32_t count,
                                  rumor_error *err)
{
    rumor_store_change change = {.job = JOB, .event_count = count};
    change.events = rumor_message_array(&arena, &rumor__v1__event__descriptor, count);
    for (uint32_t i = 0; i < count; i++) {
        change.events[i]->id = first + i;
    }
    return rumor_store_commit(store, &change, err);
}

static void assert_events(rumor_store *store, rumor_store_page page, size_t count, uint32_t first)
{
    Rumor__V1__ListEventsResponse found = RUMOR__V1__LIST_EVENTS_RESPONSE__INIT;
    ASSERT_OK(rumor_store_list_events(store, JOB, page, &arena, &found, &err));
    assert_int_equal(found.n_events, count);
    assert_int_equal(found.events[0]->id, first);
}

static void a_job_comes_back_with_its_latest_records(void **state)
{
    rumor_store *store = open_with_job(*state);
    Rumor__V1__ClusterRecord cluster = RUMOR__V1__CLUSTER_RECORD__INIT;
    Rumor__V1__MemberRecord **members =
        rumor_message_array(&arena, &rumor__v1__member_record__descriptor, 3);
    members[0]->rank = members[2]->rank = 3;
    members[0]->worker_id = "replaced";
    members[2]->worker_id = "replacement";
    rumor_store_change later = {.job = JOB, .records = {.members = members + 2, .member_count = 1}};
    rumor_store_change change = {
        &later, JOB, .records = {.cluster = &cluster, .members = members, .member_count = 2}};
    ASSERT_OK(rumor_store_commit(store, &change, &err));
    commit_epoch(store, 1, "ring", 1);
    commit_epoch(store, 2, "ring", 2);
    commit_epoch(store, 2, "ring", 9);
    rumor_store_close(store);

    ASSERT_OK(rumor_store_open(*state, &store, &err));
    int64_t key;
    rumor_job_row row;
    rumor_cluster_records records;
    ASSERT_OK(rumor_store_next_job(store, 0, &key, &err));
    ASSERT_OK(rumor_store_read_job(store, key, &arena, &row, &records, &err));
    assert_string_equal(row.spec->name, "it's'); DROP TABLE jobs");
    assert_string_equal(row.token, "token");
    assert_true(row.create_time == 12.5);
    assert_int_equal(row.shrunk_to, 2);
    assert_non_null(records.cluster); /* although it packs to no bytes at all */
    assert_int_equal(records.member_count, 2);
    assert_string_equal(records.members[1]->worker_id, "replacement");
    assert_true(records.epoch->number == 2 && records.epoch->assigned);
    assert_string_equal(records.epoch->topology->graph, "ring");
    assert_int_equal(ask(store, "SELECT max(time) FROM epochs"), 2);
    ASSERT_OK(rumor_store_next_job(store, key, &key, &err));
    assert_int_equal(key, 0);
    close_store(store);
}

static void old_epochs_go_but_not_the_topology_still_in_force(void **state)
{
    (void)state;
    rumor_store *store = open_with_job(NULL);
    uint32_t newest = RUMOR_KEPT_EPOCHS + 5;
    for (uint32_t number = 1; number <= newest; number++) {
        commit_epoch(store, number, number < 3 ? "a" : number < newest ? "b" : "c", number);
    }
    Rumor__V1__EpochRecord *epoch;
    ASSERT_OK(rumor_store_read_epoch(store, JOB, 5, &arena, &epoch, &err));
    assert_null(epoch);
    ASSERT_OK(rumor_store_read_epoch(store, JOB, 6, &arena, &epoch, &err));
    assert_string_equal(epoch->topology->graph, "b");
    ASSERT_OK(rumor_store_read_epoch(store, JOB, 0, &arena, &epoch, &err));
    assert_string_equal(epoch->topology->graph, "c");
    assert_int_equal(ask(store, "SELECT count(*) FROM topologies"), 2);
    close_store(store);
}

static void events_are_paged_from_either_end_and_the_oldest_go(void **state)
{
    (void)state;
    rumor_store *store = open_with_job(NULL);
    ASSERT_OK(commit_events(store, 1, 10, &err));
    assert_events(store, (rumor_store_page){0, INT64_MAX, 4, false}, 4, 1);
    assert_events(store, (rumor_store_page){8, INT64_MAX, 4, false}, 2, 9);
    assert_events(store, (rumor_store_page){2, 6, 4, true}, 3, 5);
    ASSERT_OK(commit_events(store, RUMOR_KEPT_EVENTS + 3, 1, &err));
    assert_events(store, (rumor_store_page){0, INT64_MAX, 100, false}, 8, 4);
    close_store(store);
}

static void thinning_keeps_the_whole_span_its_means_and_the_newest_points(void **state)
{
    (void)state;
    enum { BATCH = 100, TOTAL = 20000 };
    rumor_store *store = open_with_job(NULL);
    for (uint32_t first = 1; first <= TOTAL; first += BATCH) {
        Rumor__V1__MetricPoint points[BATCH];
        for (uint32_t i = 0; i < BATCH; i++) {
            rumor__v1__metric_point__init(&points[i]);
            points[i].time = points[i].steps_per_second = points[i].step = first + i;
            points[i].seconds = 1;
        }
        rumor_store_change change = {.job = JOB, .points = points, .point_count = BATCH};
        ASSERT_OK(rumor_store_commit(store, &change, &err));
    }
    Rumor__V1__JobMetrics found = RUMOR__V1__JOB_METRICS__INIT;
    ASSERT_OK(rumor_store_read_metrics(store, JOB, 0, &arena, &found, &err));
    assert_in_range(found.n_points, 900, 1200);
    double end = 0;
    for (size_t i = 0; i < found.n_points; i++) {
        const Rumor__V1__MetricPoint *point = found.points[i];
        assert_true(point->time - point->seconds == end && point->step == point->time);
        assert_true(fabs(point->steps_per_second - (end + 1 + point->time) / 2) < 1e-9);
        assert_false(point->has_loss_case);
        end = point->time;
    }
    assert_true(end == TOTAL);
    ASSERT_OK(rumor_store_read_metrics(store, JOB, TOTAL - 300, &arena, &found, &err));
    assert_int_equal(found.n_points, 300);
    close_store(store);
}

static void a_full_disk_commits_nothing_and_passes(void **state)
{
    rumor_store *store = open_with_job(*state);
    ASSERT_OK(commit_events(store, 1, 2, &err));
    ask(store, "PRAGMA max_page_count = 1");
    ASSERT_FAILS(commit_events(store, 3, 5000, &err), RUMOR_IO, "rumor.db is full");
    assert_events(store, (rumor_store_page){0, INT64_MAX, 10, true}, 2, 2);
    ask(store, "PRAGMA max_page_count = 100000");
    ASSERT_OK(commit_events(store, 3, 5000, &err));
    assert_events(store, (rumor_store_page){0, INT64_MAX, 1, true}, 1, 5002);
    close_store(store);
}

static void removing_a_job_removes_its_history(void **state)
{
    (void)state;
    rumor_store *store = open_with_job(NULL);
    commit_epoch(store, 1, "ring", 1);
    ASSERT_OK(commit_events(store, 1, 3, &err));
    ASSERT_OK(rumor_store_commit(store, &(rumor_store_change){.job = JOB, .removes = true}, &err));
    rumor_job_row row;
    rumor_cluster_records records;
    ASSERT_FAILS(rumor_store_read_job(store, JOB, &arena, &row, &records, &err), RUMOR_NOT_FOUND,
                 "no job");
    assert_int_equal(ask(store, "SELECT count(*) FROM (SELECT job FROM events UNION ALL SELECT job"
                                " FROM epochs UNION ALL SELECT job FROM topologies)"),
                     0);
    close_store(store);
}

static void an_id_that_cannot_be_read_is_an_error(void **state)
{
    (void)state;
    rumor_store *store = open_with_job(NULL);
    ASSERT_OK(rumor_sql_script(
        store, "DROP TABLE coordinator; CREATE TABLE coordinator AS SELECT NULL AS id", &err));
    const char *id;
    ASSERT_FAILS(rumor_store_read_id(store, &arena, &id, &err), RUMOR_IO, "may be damaged");
    close_store(store);
}

static void logs_are_bounded_but_a_failed_one_outlasts_the_others(void **state)
{
    (void)state;
    rumor_store *store = open_with_job(NULL);
    Rumor__V1__Log log = RUMOR__V1__LOG__INIT;
    for (log.process_id = 1; log.process_id <= RUMOR_KEPT_LOGS + 200; log.process_id++) {
        log.failed = log.process_id <= RUMOR_KEPT_FAILED_LOGS + 1;
        ASSERT_OK(rumor_store_commit(store, &(rumor_store_change){.job = JOB, .log = &log}, &err));
    }
    assert_int_equal(ask(store, "SELECT count(*) FROM logs WHERE NOT failed"), RUMOR_KEPT_LOGS);
    assert_int_equal(ask(store, "SELECT count(*) FROM logs WHERE failed"), RUMOR_KEPT_FAILED_LOGS);
    assert_int_equal(ask(store, "SELECT min(process_id) FROM logs"), 2);
    close_store(store);
}

static void thinning_keeps_the_mean_of_each_name_and_a_rare_value(void **state)
{
    (void)state;
    rumor_store *store = open_with_job(NULL);
    Rumor__V1__MetricPoint point = RUMOR__V1__METRIC_POINT__INIT;
    point.values = rumor_message_array(&arena, &rumor__v1__named_value__descriptor, 2);
    point.values[0]->name = "a \"b\".\\\né";
    point.values[1]->name = "rare";
    point.values[1]->value = 1e-30;
    for (point.step = 1; point.step <= 304; point.step++) {
        point.time = point.values[0]->value = point.step;
        point.n_values = point.step == 2 ? 2 : 1;
        rumor_store_change change = {.job = JOB, .points = &point, .point_count = 1};
        ASSERT_OK(rumor_store_commit(store, &change, &err));
    }
    Rumor__V1__JobMetrics found = RUMOR__V1__JOB_METRICS__INIT;
    ASSERT_OK(rumor_store_read_metrics(store, JOB, 0, &arena, &found, &err));
    const Rumor__V1__MetricPoint *merged = found.points[0];
    assert_int_equal(merged->n_values, 2);
    assert_string_equal(merged->values[0]->name, point.values[0]->name);
    assert_true(merged->values[0]->value == 2.5 && fabs(merged->values[1]->value - 1e-30) < 1e-40);
    close_store(store);
}

static void a_file_of_the_first_format_keeps_its_metrics(void **state)
{
    rumor_sql old;
    ASSERT_OK(rumor_sql_open(&old, *state, &err));
    ASSERT_OK(rumor_migrate(&old, (const char *[]){rumor_migrations[0], NULL}, &err));
    ASSERT_OK(
        rumor_sql_script(&old,
                         "INSERT INTO jobs VALUES (5, 'old', '', '', '', 1, x'', 0);"
                         "INSERT INTO metrics VALUES (5, 0, 9, 1, 7, 1, 2, 3, 0, 0, 0, 0, 0, 4)",
                         &err));
    rumor_sql_close(&old);
    rumor_store *store;
    Rumor__V1__JobMetrics found = RUMOR__V1__JOB_METRICS__INIT;
    ASSERT_OK(rumor_store_open(*state, &store, &err));
    ASSERT_OK(rumor_store_read_metrics(store, JOB, 0, &arena, &found, &err));
    assert_int_equal(found.n_points, 1);
    const Rumor__V1__MetricPoint *point = found.points[0];
    assert_true(point->step == 7 && point->loss == 3 && point->lr == 4 && point->n_values == 0);
    close_store(store);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_FOLDER(a_job_comes_back_with_its_latest_records),
        cmocka_unit_test(old_epochs_go_but_not_the_topology_still_in_force),
        cmocka_unit_test(events_are_paged_from_either_end_and_the_oldest_go),
        cmocka_unit_test(thinning_keeps_the_whole_span_its_means_and_the_newest_points),
        cmocka_unit_test(thinning_keeps_the_mean_of_each_name_and_a_rare_value),
        cmocka_unit_test(logs_are_bounded_but_a_failed_one_outlasts_the_others),
        IN_FOLDER(a_file_of_the_first_format_keeps_its_metrics),
        IN_FOLDER(a_full_disk_commits_nothing_and_passes),
        cmocka_unit_test(removing_a_job_removes_its_history),
        cmocka_unit_test(an_id_that_cannot_be_read_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
