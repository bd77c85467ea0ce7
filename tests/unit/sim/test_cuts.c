/* Machines that cannot connect to each other. */
#include <stdio.h>

#include "tests/unit/sim/sim.h"

#define TEST(name) cmocka_unit_test_teardown(name, sim_destroy)
#define REMEDY "open a port to one of them (RUMOR_PORTS), or forward one (RUMOR_ADVERTISE)"

enum { TIMEOUT_MS = 4500, SLACK_MS = 1000 };

static sim *job;

static size_t events(const char *kind, const char *text)
{
    return desk_count(&job->desk, kind, text);
}

static void create(const char *machines, const char *cuts, const char *more, uint64_t seed)
{
    char fields[256];
    snprintf(fields, sizeof fields, "'workers': %zu%s", strlen(machines), more);
    job = sim_create(fields, seed);
    job->machines = machines;
    job->cuts = cuts;
}

/* Returns how long it took until so many mixed. */
static int64_t start(const char *machines, const char *cuts, const char *more, uint32_t ranks)
{
    create(machines, cuts, more, 1);
    sim_spawn_all(job);
    return sim_run_until_mixing(job, ranks);
}

static void finish_with(uint32_t workers)
{
    job->total_steps = RUMOR_MIN(job->total_steps, desk_job(&job->desk).progress->step + 200);
    sim_run_to_end(job);
    Rumor__V1__Job view = desk_job(&job->desk);
    assert_string_equal(view.state, "succeeded");
    assert_int_equal(view.result->workers_finished, workers);
    assert_int_equal(view.reason[0] == '\0', workers == job->desk.spec->workers);
}

static void every_method_ends_with_all_if_there_is_any_way(void **state)
{
    (void)state;
    static const struct {
        const char *machines;
        const char *cuts;
    } networks[] = {
        {"aabbccOO", "ab ac bc"},
        {"OOaaPPbb", "ab"},
        {"abcd", "ac ad bd"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(networks) * sim_sync_count; i++) {
        char more[128];
        snprintf(more, sizeof more, ", 'sync': {%s}", sim_syncs[i / RUMOR_COUNT(networks)]);
        const char *machines = networks[i % RUMOR_COUNT(networks)].machines;
        create(machines, networks[i % RUMOR_COUNT(networks)].cuts, more, i);
        job->total_steps = 30;
        sim_spawn_all(job);
        assert_in_range(sim_run_to_end(job), TIMEOUT_MS, 2 * TIMEOUT_MS + 4 * SLACK_MS);
        finish_with((uint32_t)strlen(machines));
        assert_int_equal(events("benched", "") + events("lost", ""), 0);
    }
}

static void all_pairs_are_learnt_at_the_start(void **state)
{
    (void)state;
    create("abcdefO", "ab ac ad ae af bc bd be bf cd ce cf de df ef",
           ", 'topology': {'graph': 'ring'}", 1);
    sim_spawn_all(job);
    sim_run(job, 2 * TIMEOUT_MS + SLACK_MS);
    for (uint32_t rank = 0; rank < 6; rank++) {
        sim_kill(sim_at(job, rank));
        assert_in_range(sim_run_until_mixing(job, 6), 0, SLACK_MS);
        sim_spawn(job, rank);
        assert_in_range(sim_run_until_mixing(job, 7), 0, SLACK_MS);
    }
    assert_int_equal(desk_update(&job->desk, "'sync': {'algorithm': 'stream'}"), RUMOR_OK);
    assert_in_range(sim_run_until_mixing(job, 7), 0, SLACK_MS);
    assert_int_equal(events("link", "rank 0 on host (pid 1) and rank 1 on host (pid 2) cannot "
                                    "connect, so rank 6 on host relays; for more speed, " REMEDY),
                     1);
    assert_int_equal(events("benched", ""), 0);
    finish_with(7);
}

static void a_frozen_peer_is_no_cut(void **state)
{
    (void)state;
    create("abc", "ab", "", 1);
    sim_spawn_all(job);
    sim_run(job, TIMEOUT_MS - 500);
    sim_at(job, 1)->os->frozen_ms = sim_after(2900);
    job->cuts = NULL;
    sim_run(job, 20000);
    assert_int_equal(events("link", "cannot connect") + events("benched", ""), 0);
    finish_with(3);
}

static void a_worker_with_no_way_is_named_to_the_end(void **state)
{
    (void)state;
    static const char why[] = "rank 0 is cut off: rank 0 on host (pid 1) and rank 1 on host "
                              "(pid 2) cannot connect, and no worker can relay; " REMEDY;
    assert_in_range(start("abb", "ab", "", 2), TIMEOUT_MS, TIMEOUT_MS + SLACK_MS);
    assert_string_equal(desk_job(&job->desk).state, "running");
    assert_contains(desk_job(&job->desk).reason, "rank 0 is cut off: rank 0 on host (pid 1) and");
    assert_contains(desk_worker(&job->desk, 0)->detail, REMEDY);
    assert_int_equal(events("benched", REMEDY), 1);
    finish_with(2);
    assert_int_equal(strlen(desk_job(&job->desk).reason), strlen(why));
    assert_int_equal(events("succeeded", REMEDY), 1);
}

static void below_the_minimum_it_pauses_and_then_fails(void **state)
{
    (void)state;
    create("ab", "ab", ", 'minWorkers': 2", 1);
    sim_spawn_all(job);
    sim_run(job, TIMEOUT_MS + SLACK_MS);
    assert_string_equal(desk_job(&job->desk).state, "paused");
    assert_contains(desk_job(&job->desk).reason, REMEDY);
    sim_run_to_end(job);
    assert_int_equal(events("failed", REMEDY), 1);
}

static void a_restarted_worker_is_tried_at_once(void **state)
{
    (void)state;
    for (uint32_t rank = 0; rank < 3; rank += 2) {
        start("aab", "ab", "", 2);
        job->cuts = NULL;
        sim_kill(sim_at(job, rank));
        sim_spawn(job, rank);
        assert_in_range(sim_run_until_mixing(job, 3), 0, TIMEOUT_MS);
        finish_with(3);
    }
}

static void a_partition_is_tried_again_ever_more_seldom(void **state)
{
    (void)state;
    start("abb", NULL, "", 3);
    job->cuts = "ab";
    sim_run_until_mixing(job, 2);
    assert_in_range(sim_run_until_mixing(job, 2), 18000, 18000 + TIMEOUT_MS + SLACK_MS);
    job->cuts = NULL;
    assert_in_range(sim_run_until_mixing(job, 3), 35000, 36000 + SLACK_MS);
    assert_string_equal(desk_job(&job->desk).reason, "");
    finish_with(3);
}

static void each_new_partition_is_tried_again_as_soon_as_the_first(void **state)
{
    (void)state;
    start("abb", NULL, "", 3);
    for (int outages = 0; outages < 3; outages++) {
        sim_run(job, 1000);
        job->cuts = "ab";
        sim_run_until_mixing(job, 2);
        job->cuts = NULL;
        assert_in_range(sim_run_until_mixing(job, 3), 0, 18000 + SLACK_MS);
    }
    finish_with(3);
}

static bool rank_0_has_detours(void)
{
    return sim_at(job, 0)->assignment->n_detours > 0;
}

static void an_outage_is_relayed_only_while_it_lasts(void **state)
{
    (void)state;
    start("abO", NULL, "", 3);
    sim_run(job, 1000);
    job->cuts = "ab";
    sim_run(job, 3 * TIMEOUT_MS + 18000 + TIMEOUT_MS);
    assert_true(rank_0_has_detours());
    job->cuts = NULL;
    sim_run(job, 36000);
    assert_false(rank_0_has_detours());
    assert_int_equal(events("epoch", "try it again"), 2);
    assert_int_equal(events("benched", "") + events("lost", ""), 0);
    finish_with(3);
}

static void no_epoch_ends_to_try_a_pair_that_has_never_connected(void **state)
{
    (void)state;
    start("abOO", "ab", "", 4);
    for (int restarts = 0; restarts < 2; restarts++) {
        uint32_t epoch = desk_job(&job->desk).epoch;
        sim_run(job, 18000 + TIMEOUT_MS);
        assert_int_equal(desk_job(&job->desk).epoch, epoch);
        job->coordinator_down_ms = sim_after(500);
        sim_run(job, 2 * SLACK_MS);
        sim_kill(sim_at(job, 3));
        sim_spawn(job, 3);
        sim_run(job, 3 * TIMEOUT_MS);
    }
    finish_with(4);
}

static void those_who_need_a_relay_wait_while_there_is_none(void **state)
{
    (void)state;
    start("Oabb", "ab", "", 4);
    sim_at(job, 0)->away_ms = sim_after(5000);
    assert_in_range(sim_run_until_mixing(job, 2), 0, SLACK_MS);
    assert_contains(desk_job(&job->desk).reason, "rank 1 is cut off");
    assert_in_range(sim_run_until_mixing(job, 4), 0, 5000 + SLACK_MS);
    sim_kill(sim_at(job, 0));
    assert_in_range(sim_run_until_mixing(job, 2), 0, SLACK_MS);
    sim_spawn(job, 0);
    assert_in_range(sim_run_until_mixing(job, 4), 0, SLACK_MS);
    finish_with(4);
}

static void the_part_with_the_state_goes_on(void **state)
{
    (void)state;
    start("abb", NULL, "", 3);
    sim_run(job, 1000);
    uint32_t step = sim_info(sim_at(job, 0)).step;
    job->cuts = "ab";
    for (uint32_t rank = 1; rank < 3; rank++) {
        sim_kill(sim_at(job, rank));
        sim_spawn(job, rank);
    }
    sim_run(job, 3 * TIMEOUT_MS);
    assert_contains(desk_job(&job->desk).reason, "ranks 1, 2 are cut off");
    assert_true(sim_info(sim_at(job, 0)).step > step + 100);
    finish_with(1);
}

static void a_split_replica_saves_its_model_through_a_relay(void **state)
{
    (void)state;
    create("abOO", "ab", ", 'grid': {'axes': ['data', 'pipe'], 'dims': [2, 2]}" SAVES, 1);
    job->total_steps = 20;
    sim_spawn_all(job);
    finish_with(4);

    assert_true(sim_info(&job->processes[0]).is_leader);
}

static void a_worker_whose_group_lacks_a_rank_still_relays(void **state)
{
    (void)state;
    start("OOaabb", "ab", ", 'sync': {'group': {'size': 2}}", 6);
    sim_kill(sim_at(job, 0));
    sim_run_until_mixing(job, 4);
    uint32_t epoch = desk_job(&job->desk).epoch;
    sim_run(job, 10000);
    assert_int_equal(desk_job(&job->desk).epoch, epoch);
    assert_int_equal(sim_at(job, 2)->assignment->members, 5);
    sim_spawn(job, 0);
    sim_run_until_mixing(job, 6);
    finish_with(6);
}

static void a_restarted_coordinator_keeps_the_detours(void **state)
{
    (void)state;
    start("abO", "ab", "", 3);
    uint32_t epoch = desk_job(&job->desk).epoch;
    job->coordinator_down_ms = sim_after(500);
    sim_run(job, 2 * TIMEOUT_MS);
    assert_int_equal(desk_job(&job->desk).epoch, epoch);
    finish_with(3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(every_method_ends_with_all_if_there_is_any_way),
        TEST(all_pairs_are_learnt_at_the_start),
        TEST(a_frozen_peer_is_no_cut),
        TEST(a_worker_with_no_way_is_named_to_the_end),
        TEST(below_the_minimum_it_pauses_and_then_fails),
        TEST(a_restarted_worker_is_tried_at_once),
        TEST(a_partition_is_tried_again_ever_more_seldom),
        TEST(each_new_partition_is_tried_again_as_soon_as_the_first),
        TEST(an_outage_is_relayed_only_while_it_lasts),
        TEST(no_epoch_ends_to_try_a_pair_that_has_never_connected),
        TEST(those_who_need_a_relay_wait_while_there_is_none),
        TEST(the_part_with_the_state_goes_on),
        TEST(a_split_replica_saves_its_model_through_a_relay),
        TEST(a_worker_whose_group_lacks_a_rank_still_relays),
        TEST(a_restarted_coordinator_keeps_the_detours),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
