/* Ranks, claims, layouts and the wait for the first epoch, request by request. */
#include <stdio.h>
#include <string.h>

#include "common/macros.h"
#include "tests/unit/jobs/desk.h"

enum { ANY_RANK = -1 };

static desk office;
static Rumor__V1__JoinResponse *joined;

static int close_office(void **state)
{
    (void)state;
    desk_close(&office);
    return 0;
}

static rumor_status join_with(const char *id, int rank, const char *host, size_t backend_count)
{
    char *backends[] = {"cpu", "cuda"};
    Rumor__V1__Identity identity = RUMOR__V1__IDENTITY__INIT;
    identity.worker_id = (char *)id;
    Rumor__V1__JoinRequest request = RUMOR__V1__JOIN_REQUEST__INIT;
    request.identity = &identity;
    if (rank != ANY_RANK) {
        request.has_rank_case = RUMOR__V1__JOIN_REQUEST__HAS_RANK_RANK;
        request.rank = (uint32_t)rank;
    }
    request.host = (char *)host;
    request.backends = backends;
    request.n_backends = backend_count;
    rumor_status status = rumor_cluster_join(office.cluster, &request, office.now_ms, &office.arena,
                                             &joined, &office.err);
    desk_commit(&office);
    return status;
}

static rumor_status join(const char *id, int rank, const char *host)
{
    return join_with(id, rank, host, 1);
}

static rumor_status report(const char *id, const Rumor__V1__Standing *standing, const char *fatal)
{
    Rumor__V1__Identity identity = RUMOR__V1__IDENTITY__INIT;
    identity.worker_id = (char *)id;
    uint32_t rank;
    rumor_status status = rumor_cluster_report(office.cluster, &identity, standing, fatal,
                                               office.now_ms, &rank, &office.err);
    desk_commit(&office);
    return status;
}

static rumor_status declare(const char *id, const char *optimizer, const char *form, size_t tensors)
{
    Rumor__V1__TensorLayout weight = RUMOR__V1__TENSOR_LAYOUT__INIT;
    Rumor__V1__TensorLayout bias = RUMOR__V1__TENSOR_LAYOUT__INIT;
    Rumor__V1__TensorLayout extra = RUMOR__V1__TENSOR_LAYOUT__INIT;
    weight.name = "weight";
    weight.form = (char *)form;
    bias.name = "bias";
    extra.name = "extra";
    Rumor__V1__TensorLayout *list[] = {&weight, &bias, &extra};
    Rumor__V1__Layout layout = RUMOR__V1__LAYOUT__INIT;
    layout.optimizer = (char *)optimizer;
    layout.tensors = list;
    layout.n_tensors = tensors;
    Rumor__V1__Identity identity = RUMOR__V1__IDENTITY__INIT;
    identity.worker_id = (char *)id;
    Rumor__V1__DeclareRequest request = RUMOR__V1__DECLARE_REQUEST__INIT;
    request.identity = &identity;
    request.layout = &layout;
    rumor_status status =
        rumor_cluster_declare(office.cluster, &request, office.now_ms, &office.err);
    desk_commit(&office);
    return status;
}

static void get_ready(const char *id)
{
    Rumor__V1__Standing standing = RUMOR__V1__STANDING__INIT;
    standing.activity = RUMOR__V1__ACTIVITY__ACTIVITY_TRAINING;
    assert_int_equal(declare(id, "sgd", "[2]", 2), RUMOR_OK);
    assert_int_equal(report(id, &standing, NULL), RUMOR_OK);
}

static void expect_seat(const char *id, uint32_t rank, uint32_t host_index, uint32_t host_workers)
{
    assert_int_equal(join(id, ANY_RANK, ""), RUMOR_OK);
    assert_true(joined->settled);
    assert_int_equal(joined->rank, rank);
    assert_int_equal(joined->host_index, host_index);
    assert_int_equal(joined->host_workers, host_workers);
}

static void workers_without_hints_are_ranked_by_host(void **state)
{
    (void)state;
    desk_open(&office, "'workers': 5");
    join("a", ANY_RANK, "node10");
    join("b", ANY_RANK, "node9");
    join("hinted", 0, "other");
    assert_true(joined->settled);
    join("c", ANY_RANK, "node10");
    assert_false(joined->settled);
    desk_restart(&office);
    join("d", ANY_RANK, "node9");
    expect_seat("hinted", 0, 0, 1);
    expect_seat("b", 1, 0, 2);
    expect_seat("d", 2, 1, 2);
    expect_seat("a", 3, 0, 2);
    expect_seat("c", 4, 1, 2);
}

static void a_replacement_takes_the_place_freed_on_its_host(void **state)
{
    (void)state;
    desk_open(&office, "'workers': 4");
    const char *ids[] = {"a", "b", "c", "d"};
    for (int rank = 0; rank < 4; rank++) {
        join(ids[rank], rank, rank < 2 ? "left" : "right");
        get_ready(ids[rank]);
    }
    desk_wait(&office, 1000);
    Rumor__V1__Standing standing = RUMOR__V1__STANDING__INIT;
    standing.activity = RUMOR__V1__ACTIVITY__ACTIVITY_TRAINING;
    standing.seen_epoch = 1;
    report("b", &standing, NULL);
    report("d", &standing, NULL);
    desk_wait(&office, 1100);
    join("e", ANY_RANK, "right");
    expect_seat("e", 2, 0, 2);
}

static void a_lease_ends_at_its_deadline_and_its_id_with_it(void **state)
{
    (void)state;
    desk_open(&office, "'workers': 2");
    join("a", 0, "host");
    desk_wait(&office, 4999);
    assert_int_equal(report("a", NULL, NULL), RUMOR_OK);
    office.now_ms += 5000;
    assert_int_equal(report("a", NULL, NULL), RUMOR_PRECONDITION);
    assert_contains(office.err.message, "its lease of 5 s ran out");
    assert_string_equal(desk_worker(&office, 0)->state, "lost");
    desk_restart(&office);
    assert_int_equal(join("a", 0, "host"), RUMOR_PRECONDITION);
    assert_int_equal(join("b", 0, "host"), RUMOR_OK);
    assert_int_equal(join("a", 1, "host"), RUMOR_PRECONDITION);
}

static void a_claim_waits_until_the_occupant_lapses_or_speaks(void **state)
{
    (void)state;
    desk_open(&office, "'workers': 1");
    join("a", 0, "first");
    assert_int_equal(join("b", 0, "second"), RUMOR_UNAVAILABLE);
    assert_int_equal(join("spare", ANY_RANK, "second"), RUMOR_UNAVAILABLE);
    desk_wait(&office, 1000);
    assert_int_equal(join("b", 0, "second"), RUMOR_UNAVAILABLE);
    report("a", NULL, NULL);
    assert_int_equal(join("b", 0, "second"), RUMOR_EXISTS);
    assert_contains(office.err.message, "on first");
    assert_int_equal(join("spare", ANY_RANK, "second"), RUMOR_EXHAUSTED);
    assert_int_equal(desk_count(&office, "refused", "on second"), 2);

    assert_int_equal(join("c", 0, "third"), RUMOR_UNAVAILABLE);
    desk_wait(&office, 5000);
    assert_int_equal(join("c", 0, "third"), RUMOR_OK);
}

static void bad_joins_are_refused(void **state)
{
    (void)state;
    desk_open(&office, "'workers': 2");
    char long_text[300] = "";
    memset(long_text, 'x', sizeof long_text - 1);
    assert_int_equal(join("", 0, "host"), RUMOR_INVALID);
    assert_int_equal(join(long_text, 0, "host"), RUMOR_INVALID);
    assert_int_equal(join("a", 0, long_text), RUMOR_INVALID);
    assert_int_equal(join("a", 2, "host"), RUMOR_INVALID);
    assert_contains(office.err.message, "ranks 0 to 1");
    assert_null(desk_worker(&office, 0));
}

static void the_first_join_fixes_the_backend(void **state)
{
    (void)state;
    desk_open(&office, "'workers': 2");
    join_with("a", 0, "host", 2);
    assert_string_equal(joined->backend, "cuda");
    desk_restart(&office);
    assert_int_equal(join_with("b", 1, "host", 1), RUMOR_INVALID);
    assert_contains(office.err.message, "runs on cuda");
}

static void a_layout_is_refused_with_its_first_difference(void **state)
{
    (void)state;
    static const struct {
        const char *optimizer;
        const char *form;
        size_t tensors;
        const char *want;
    } cases[] = {
        {"sgd", "[3]", 3, "tensor 0 is 'weight' [3] here, but 'weight' [2] on rank 0"},
        {"sgd", "[2]", 1, "lacks the tensor 'bias'"},
        {"sgd", "[2]", 3, "has a tensor 'extra'"},
        {"adamw", "[2]", 2, "optimizer is adamw here, but sgd"},
    };
    desk_open(&office, "'workers': 2");
    join("a", 0, "host");
    get_ready("a");
    desk_restart(&office);
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        assert_int_equal(join(cases[i].want, 1, "host"), RUMOR_OK);
        assert_int_equal(
            declare(cases[i].want, cases[i].optimizer, cases[i].form, cases[i].tensors),
            RUMOR_INVALID);
        assert_contains(office.err.message, cases[i].want);
        assert_int_equal(desk_count(&office, "refused", cases[i].want), 1);
    }
}

static void a_worker_that_dies_before_the_start_is_replaced_with_its_layout(void **state)
{
    (void)state;
    desk_open(&office, "'workers': 1");
    join("a", 0, "host");
    declare("a", "sgd", "[7]", 1);
    desk_wait(&office, 5000);
    join("b", 0, "host");
    get_ready("b");
    desk_wait(&office, 100);
    assert_string_equal(desk_job(&office).state, "running");
}

static void the_first_epoch_waits_for_all_and_names_the_late(void **state)
{
    (void)state;
    desk_open(&office, "'workers': 6, 'timeouts': {'leaseSeconds': 60, 'joinSeconds': 10}");
    join("a", 0, "host");
    join("b", 2, "host");
    get_ready("a");
    desk_wait(&office, 9999);
    assert_string_equal(desk_job(&office).reason,
                        "waiting for workers: ranks 1, 3-5 are missing; rank 2 is loading");
    assert_string_equal(desk_worker(&office, 2)->detail, "loading");
    desk_wait(&office, 1);
    assert_int_equal(desk_count(&office, "epoch", "epoch 1 trains on 1 of 6"), 1);
}

static void too_few_workers_fail_the_job_by_name(void **state)
{
    (void)state;
    desk_open(&office,
              "'workers': 3, 'minWorkers': 2, 'timeouts': {'leaseSeconds': 60, 'joinSeconds': 10}");
    join("a", 1, "host");
    get_ready("a");
    desk_wait(&office, 10000);
    assert_string_equal(desk_job(&office).state, "failed");
    assert_contains(desk_job(&office).reason, "ranks 0, 2 are missing");
    join("b", 0, "host");
    assert_string_equal(joined->ended, "failed");
}

static void workers_without_hints_get_time_to_load_after_the_wait(void **state)
{
    (void)state;
    desk_open(&office, "'workers': 3, 'timeouts': {'leaseSeconds': 60, 'joinSeconds': 10}");
    join("a", ANY_RANK, "host");
    desk_wait(&office, 12000);
    expect_seat("a", 0, 0, 1);
    get_ready("a");
    desk_wait(&office, 100);
    assert_string_equal(desk_job(&office).state, "running");
}

static void ungrouped_workers_that_share_one_of_several_hosts_get_a_warning(void **state)
{
    (void)state;
    static const struct {
        const char *fields;
        const char *second_host;
        size_t want;
    } cases[] = {
        {"'workers': 4", "right", 1},
        {"'workers': 4", "left", 0},
        {"'workers': 4, 'sync': {'group': {'size': 2}}", "right", 0},
        {"'workers': 4, 'sync': {'algorithm': 'allreduce'}", "right", 0},
        {"'workers': 4, 'grid': {'axes': ['data', 'pipe'], 'dims': [2, 2]}", "right", 0},
    };
    const char *ids[] = {"a", "b", "c", "d"};
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        desk_open(&office, cases[i].fields);
        for (int rank = 0; rank < 4; rank++) {
            join(ids[rank], rank, rank < 2 ? "left" : cases[i].second_host);
            get_ready(ids[rank]);
        }
        desk_wait(&office, 100);
        assert_int_equal(desk_job(&office).epoch, 1);
        assert_int_equal(desk_count(&office, "warning", "ranks 0 and 1 share host left"),
                         cases[i].want);
        desk_close(&office);
    }
}

static void an_older_standing_is_ignored_and_a_warning_is_told_once(void **state)
{
    (void)state;
    desk_open(&office, "'workers': 2");
    join("a", 0, "host");
    Rumor__V1__Standing standing = RUMOR__V1__STANDING__INIT;
    standing.sequence = 5;
    standing.warning = "the disk is full";
    report("a", &standing, NULL);
    desk_restart(&office);
    report("a", &standing, NULL);
    standing.sequence = 4;
    standing.warning = "the disk is nearly full";
    report("a", &standing, NULL);
    assert_int_equal(desk_count(&office, "warning", "rank 0: the disk"), 1);
}

static void a_long_fatal_error_fails_the_job_and_stays_valid_text(void **state)
{
    (void)state;
    desk_open(&office, "'workers': 2");
    join("a", 1, "hosts");
    char fatal[2001] = "";
    for (size_t i = 0; i + 1 < sizeof fatal; i += 2) {
        memcpy(fatal + i, "\xC3\xA9", 3);
    }
    report("a", NULL, fatal);
    const char *reason = desk_job(&office).reason;
    assert_string_equal(desk_job(&office).state, "failed");
    assert_contains(reason, "rank 1 on hosts: \xC3\xA9");
    assert_string_equal(reason + strlen(reason) - 2, "\xC3\xA9");
    assert_int_equal(rumor_cluster_cancel(office.cluster, NULL), RUMOR_PRECONDITION);
}

static void a_request_for_a_meeting_is_bounded(void **state)
{
    (void)state;
    desk_open(&office, "'workers': 2");
    join("a", 0, "host");
    Rumor__V1__Identity identity = RUMOR__V1__IDENTITY__INIT;
    identity.worker_id = "a";
    Rumor__V1__Whereabouts at = RUMOR__V1__WHEREABOUTS__INIT;
    Rumor__V1__Occasion occasion = RUMOR__V1__OCCASION__INIT;
    occasion.at = &at;
    occasion.ranks = (uint32_t[]){0, 1};
    occasion.n_ranks = 2;
    Rumor__V1__Attendance one = RUMOR__V1__ATTENDANCE__INIT;
    one.caller = 1;
    Rumor__V1__Outcome outcome = RUMOR__V1__OUTCOME__INIT;
    outcome.occasion = &occasion;
    outcome.present = (Rumor__V1__Attendance *[]){&one, &one};
    outcome.n_present = 1;
    Rumor__V1__MeetRequest request = RUMOR__V1__MEET_REQUEST__INIT;
    request.identity = &identity;
    request.caller = request.memory = 1;
    request.at = &at;
    request.remembered = (Rumor__V1__Outcome *[]){&outcome};
    request.n_remembered = 1;

    uint32_t rank = 0;
#define MEET() rumor_cluster_meet(office.cluster, &request, 1, office.now_ms, &rank, &office.err)
#define ASSERT_REFUSED(field, bad, good)                                                           \
    (field) = (bad);                                                                               \
    assert_int_equal(MEET(), RUMOR_INVALID);                                                       \
    (field) = (good);                                                                              \
    assert_int_equal(MEET(), RUMOR_OK)
    ASSERT_REFUSED(occasion.ranks[1], 0, 1);
    ASSERT_REFUSED(occasion.ranks[1], 1 << 20, 1);
    ASSERT_REFUSED(outcome.occasion, NULL, &occasion);
    ASSERT_REFUSED(outcome.number, UINT32_MAX, 1);
    ASSERT_REFUSED(outcome.n_present, 2, 1);
    ASSERT_REFUSED(one.part.len, 2 << 20, 0);
    ASSERT_REFUSED(request.n_remembered, 1 << 20, 1);
}

int main(void)
{
#define TEST(name) cmocka_unit_test_teardown(name, close_office)
    const struct CMUnitTest tests[] = {
        TEST(workers_without_hints_are_ranked_by_host),
        TEST(a_replacement_takes_the_place_freed_on_its_host),
        TEST(a_lease_ends_at_its_deadline_and_its_id_with_it),
        TEST(a_claim_waits_until_the_occupant_lapses_or_speaks),
        TEST(bad_joins_are_refused),
        TEST(the_first_join_fixes_the_backend),
        TEST(a_layout_is_refused_with_its_first_difference),
        TEST(a_worker_that_dies_before_the_start_is_replaced_with_its_layout),
        TEST(the_first_epoch_waits_for_all_and_names_the_late),
        TEST(too_few_workers_fail_the_job_by_name),
        TEST(workers_without_hints_get_time_to_load_after_the_wait),
        cmocka_unit_test(ungrouped_workers_that_share_one_of_several_hosts_get_a_warning),
        TEST(an_older_standing_is_ignored_and_a_warning_is_told_once),
        TEST(a_request_for_a_meeting_is_bounded),
        TEST(a_long_fatal_error_fails_the_job_and_stays_valid_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
