/* Changing the sync of a job that runs. The simulation checks at every step that what must be
 * identical is; test_schedules.c does this amid random faults. */
#include <math.h>
#include <stdio.h>

#include "tests/unit/sim/sim.h"

#define LOCK_STEP "'algorithm': 'allreduce'"
/* No round comes within a test, so every replica has a model of its own. */
#define APART "'algorithm': 'gossip', 'every': 1000"

enum { WORKERS = 4 };

static sim *job;

static void start(const char *sync, const char *more)
{
    char fields[256];
    snprintf(fields, sizeof fields, "'workers': %d, 'sync': {%s}%s", WORKERS, sync, more);
    job = sim_start(fields);
}

static void change_to(const char *sync)
{
    char fields[256];
    snprintf(fields, sizeof fields, "'sync': {%s}", sync);
    assert_int_equal(desk_update(&job->desk, fields), RUMOR_OK);
}

static void finish(void)
{
    job->total_steps = desk_job(&job->desk).progress->step + 100;
    sim_run_to_end(job);
    assert_string_equal(desk_job(&job->desk).state, "succeeded");
}

static bool is_in_new_step(void *epoch)
{
    const sim_epoch *next = job->epochs[*(uint32_t *)epoch + 1];
    return next && next->latest[0].is_taken;
}

static void lock_step_begins_with_the_mean_of_weights_and_momenta(void **state)
{
    (void)state;
    start(APART, "");
    uint32_t epoch = desk_job(&job->desk).epoch;
    change_to(LOCK_STEP);
    sim_run_until(job, is_in_new_step, &epoch);
    const sim_epoch *first = job->epochs[epoch + 1];
    assert_true(first->healed[0].weights[0][0] != first->healed[1].weights[0][0]);
    for (size_t t = 0; t < SIM_TENSORS; t++) {
        for (size_t i = 0; i < SIM_WIDTH; i++) {
            double weight = 0;
            double momentum = 0;
            for (size_t rank = 0; rank < WORKERS; rank++) {
                weight += first->healed[rank].weights[t][i] / WORKERS;
                momentum += first->healed[rank].momenta[t][i] / WORKERS;
            }
            assert_float_equal(first->latest[0].weights[t][i], weight, 1e-6);
            assert_float_equal(first->latest[0].momenta[t][i], momentum, 1e-6);
        }
    }
    assert_true(sim_info(sim_at(job, 3)).lock_step);
    finish();
}

static void any_sync_can_follow_any_other_with_no_heal(void **state)
{
    (void)state;
    for (uint32_t from = 0; from < sim_sync_count; from++) {
        start(sim_syncs[from], "");
        for (uint32_t to = 0; to < sim_sync_count; to++) {
            for (int back = 0; to != from && back < 2; back++) {
                uint32_t step = sim_info(sim_at(job, 0)).step;
                change_to(sim_syncs[back ? from : to]);
                sim_run_until_mixing(job, WORKERS);
                sim_run(job, 10 * SIM_STEP_MS);
                assert_true(sim_info(sim_at(job, 0)).step > step);
            }
        }
        assert_int_equal(desk_count(&job->desk, "heal", ""), 0);
        finish();
    }
}

static void a_loss_at_any_moment_of_a_change_is_survived(void **state)
{
    (void)state;
    static const char *const targets[] = {LOCK_STEP, "'algorithm': 'stream', 'group': {'size': 2}"};
    for (int64_t delay_ms = 40; delay_ms < 140; delay_ms += 2) {
        start(APART, "");
        change_to(targets[delay_ms / 2 % 2]);
        sim_run(job, delay_ms);
        sim_kill(sim_at(job, 0));
        job->coordinator_down_ms = delay_ms % 3 == 0 ? sim_after(200) : 0;
        sim_spawn(job, 0);
        sim_run(job, 5000);
        assert_int_equal(sim_info(sim_at(job, 0)).live, WORKERS);
        finish();
    }
}

static void a_worker_that_was_away_takes_up_the_new_sync(void **state)
{
    (void)state;
    for (uint32_t to = 0; to < sim_sync_count; to++) {
        start("'every': 50, 'outer': {'kind': 'nesterov'}", "");
        sim_at(job, 1)->away_ms = sim_after(400);
        sim_run_until_mixing(job, WORKERS - 1);
        change_to(sim_syncs[to]);
        sim_run(job, 1500);
        rumor_worker_info info = sim_info(sim_at(job, 1));
        assert_int_equal(info.live, WORKERS);
        assert_int_equal(info.lock_step, desk_job(&job->desk).traits->lock_step);
        finish();
    }
}

static void a_checkpoint_resumes_under_any_other_sync(void **state)
{
    (void)state;
    static const char *const savers[] = {APART, "'algorithm': 'stream', 'every': 3",
                                         "'every': 4, 'outer': {'kind': 'local'}"};
    for (uint32_t i = 0; i < sim_sync_count * RUMOR_COUNT(savers); i++) {
        start(savers[i % RUMOR_COUNT(savers)], ", 'checkpoint': {'every': 10}");
        for (uint32_t rank = 0; rank < WORKERS; rank++) {
            sim_kill(sim_at(job, rank));
        }
        change_to(sim_syncs[i / RUMOR_COUNT(savers)]);
        sim_spawn_all(job);
        sim_run_until_mixing(job, WORKERS);
        assert_int_equal(desk_count(&job->desk, "restore", ""), 1);
        finish();
    }
}

static void a_heal_in_the_background_outlasts_a_change(void **state)
{
    (void)state;
    static const char *const syncs[] = {LOCK_STEP, "'algorithm': 'allreduce', 'wire': 'int4'",
                                        "'algorithm': 'gossip'", "'algorithm': 'stream'",
                                        "'algorithm': 'stream', 'every': 3, 'wire': 'int8'"};
    enum { COUNT = RUMOR_COUNT(syncs) };
    for (uint32_t i = 0; i < COUNT * COUNT * 4; i++) {
        char fields[256];
        snprintf(fields, sizeof fields, "'workers': %d, 'sync': {%s}", WORKERS, syncs[i % COUNT]);
        job = sim_create(fields, i);
        job->window_frames = 64;
        sim_spawn_all(job);
        sim_run_until_mixing(job, WORKERS);
        sim_run(job, 300);
        sim_kill(sim_at(job, 2));
        sim_run_until_mixing(job, WORKERS - 1);
        fake_network.copy_ms = 2 * (int64_t)SIM_STEP_MS;
        sim_spawn(job, 2);
        sim_run(job, 100 + fake_below(600));
        change_to(syncs[i / COUNT % COUNT]);
        sim_run(job, 3000);
        assert_int_equal(sim_info(sim_at(job, 2)).live, WORKERS);
        finish();
    }
}

static void an_all_reduce_over_data_brings_auto_back_to_lock_step(void **state)
{
    (void)state;
    start("'algorithm': 'auto'", "");
    sim_at(job, 2)->slower_ms = 4 * (int64_t)SIM_STEP_MS;
    sim_run(job, 15000);
    assert_true(sim_info(sim_at(job, 0)).runs_ahead);
    job->reduces_over_data = true;
    sim_run(job, 15000);
    assert_true(sim_info(sim_at(job, 0)).lock_step);
    assert_contains(desk_job(&job->desk).sync->reason, "the program all-reduces over `data`");
    assert_int_equal(desk_count(&job->desk, "left", ""), 0);
    finish();
}

static void a_worker_with_no_room_for_autos_choice_keeps_the_job_in_lock_step(void **state)
{
    (void)state;
    start("'algorithm': 'auto'", "");
    sim_at(job, 1)->has_room_only_for_lock_step = true;
    sim_at(job, 2)->slower_ms = 4 * (int64_t)SIM_STEP_MS;
    sim_run(job, 20000);
    assert_contains(desk_job(&job->desk).sync->reason, "on rank 1 there is no memory");
    assert_true(sim_info(sim_at(job, 0)).lock_step);
    assert_int_equal(sim_info(sim_at(job, 1)).live, WORKERS);
    finish();
}

static void a_worker_with_no_room_for_a_patch_leaves_and_says_why(void **state)
{
    (void)state;
    start(LOCK_STEP, "");
    sim_at(job, 1)->has_room_only_for_lock_step = true;
    sim_at(job, 1)->refusal = RUMOR_NO_MEMORY;
    change_to(APART);
    sim_run(job, 5000);
    assert_int_equal(desk_count(&job->desk, "left", "changing to sync.algorithm gossip"), 1);
    finish();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
#define TEST(name) cmocka_unit_test_teardown(name, sim_destroy)
        TEST(lock_step_begins_with_the_mean_of_weights_and_momenta),
        TEST(any_sync_can_follow_any_other_with_no_heal),
        TEST(a_loss_at_any_moment_of_a_change_is_survived),
        TEST(a_worker_that_was_away_takes_up_the_new_sync),
        TEST(a_checkpoint_resumes_under_any_other_sync),
        TEST(an_all_reduce_over_data_brings_auto_back_to_lock_step),
        TEST(a_worker_with_no_room_for_autos_choice_keeps_the_job_in_lock_step),
        TEST(a_worker_with_no_room_for_a_patch_leaves_and_says_why),
        TEST(a_heal_in_the_background_outlasts_a_change),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
