/* One fault at a time in a simulated job, with what must come of it. */
#include <math.h>

#include "tests/unit/sim/sim.h"

static sim *job;

static size_t events(const char *kind, const char *text)
{
    return desk_count(&job->desk, kind, text);
}

static const char *job_state(void)
{
    return desk_job(&job->desk).state;
}

static void survivors_mix_again_after_the_short_roll_call(void **state)
{
    (void)state;
    job = sim_start("'workers': 4, 'topology': {'graph': 'bipartite-linear'}");
    sim_kill(sim_at(job, 0));
    assert_in_range(sim_run_until_mixing(job, 3), 250, 500);
    assert_int_equal(events("lost", "rank 0 on host (pid 1) was lost: it missed the roll call"), 1);
    assert_int_equal(events("topology", "exponential"), 1);
    assert_int_equal(events("heal", ""), 0);
    assert_string_equal(desk_worker(&job->desk, 0)->state, "lost");
    assert_string_equal(desk_worker(&job->desk, 1)->state, "active");
    assert_true(sim_at(job, 1)->directive.leader);
}

static void hanging_up_for_a_planned_epoch_makes_nobody_a_suspect(void **state)
{
    (void)state;
    job = sim_start("'workers': 2");
    sim_process *reporter = sim_at(job, 0);
    uint32_t epoch = reporter->directive.epoch;
    /* Its link fails, as when the peer hangs up, before it has heard of the new epoch. */
    reporter->cut_off_ms = sim_after(100);
    sim_at(job, 1)->os->frozen_ms = sim_after(1000);
    assert_int_equal(desk_update(&job->desk, "'workers': 2, 'topology': {'graph': 'ring'}"),
                     RUMOR_OK);
    job->blocked[1] = 1;
    sim_run(job, 100);
    job->blocked[1] = 0;
    assert_int_equal(desk_job(&job->desk).epoch, epoch + 1);
    assert_int_equal(reporter->failed_epoch, epoch);
    sim_run_until_mixing(job, 2);
    assert_int_equal(events("lost", ""), 0);
}

static void a_silent_loss_runs_out_its_lease(void **state)
{
    (void)state;
    job = sim_start("'workers': 4");
    fake_network.is_silent = true;
    sim_kill(sim_at(job, 2));
    assert_in_range(sim_run_until_mixing(job, 3), 2000, 3300);
    assert_int_equal(events("lost", "lease"), 1);
}

static void a_frozen_worker_comes_back_and_heals(void **state)
{
    (void)state;
    job = sim_start("'workers': 4");
    sim_at(job, 1)->os->frozen_ms = sim_after(5000);
    sim_run_until_mixing(job, 3);
    sim_run_until_mixing(job, 4);
    assert_int_equal(events("joined", "rank 1 came back with its state"), 1);
    assert_int_equal(events("heal", "its own state is stale"), 1);
}

static void a_returning_holder_keeps_its_model_only_within_eight_rounds(void **state)
{
    (void)state;
    for (uint32_t behind = 8; behind <= 9; behind++) {
        job = sim_start("'workers': 2");
        sim_at(job, 1)->away_ms = INT64_MAX;
        sim_run_until_mixing(job, 1);
        while (sim_info(sim_at(job, 0)).round < sim_info(sim_at(job, 1)).round + behind) {
            sim_run(job, 1);
        }
        sim_at(job, 0)->stuck_ms = sim_after(500);
        sim_at(job, 1)->away_ms = 0;
        sim_run_until_mixing(job, 2);
        assert_int_equal(events("heal", "rank 1"), behind > 8);
    }
}

static void a_slow_abort_is_no_loss(void **state)
{
    (void)state;
    job = sim_start("'workers': 4");
    sim_at(job, 1)->aborting_ms = sim_after(6000);
    sim_kill(sim_at(job, 3));
    sim_run(job, 3000);
    assert_contains(desk_worker(&job->desk, 0)->detail, "waiting for rank 1 to enter");
    sim_run_until_mixing(job, 3);
    assert_int_equal(events("lost", ""), 1);
}

static void a_worker_that_never_enters_is_dropped(void **state)
{
    (void)state;
    job = sim_start("'workers': 3");
    sim_at(job, 1)->aborting_ms = INT64_MAX;
    sim_kill(sim_at(job, 2));
    sim_run_until_mixing(job, 1);
    assert_int_equal(events("lost", "rank 1 on host (pid 2) was lost: it did not enter"), 1);
}

static void a_stuck_worker_is_dropped_but_one_that_is_away_is_not(void **state)
{
    (void)state;
    job = sim_start("'workers': 3");
    sim_at(job, 0)->away_ms = sim_after(40000);
    sim_at(job, 1)->stuck_ms = sim_after(40000);
    assert_in_range(sim_run_until_mixing(job, 1), 20000, 22000);
    assert_true(sim_at(job, 0)->standing.stalled_seconds > 19);
    sim_run_until_mixing(job, 3);
    assert_int_equal(events("lost", ""), 1);
    assert_int_equal(events("lost", "rank 1 on host (pid 2) was lost: its training has been stuck"),
                     1);
}

static void a_worker_that_is_away_counts_towards_the_minimum(void **state)
{
    (void)state;
    job = sim_start("'workers': 3, 'minWorkers': 3");
    sim_at(job, 0)->away_ms = INT64_MAX;
    assert_in_range(sim_run_until_mixing(job, 2), 0, 300);
    assert_string_equal(desk_worker(&job->desk, 0)->detail, "away");
}

static void a_newcomer_warms_up_as_a_visitor(void **state)
{
    (void)state;
    job = sim_start("'workers': 3");
    sim_kill(sim_at(job, 2));
    sim_run_until_mixing(job, 2);
    sim_process *newcomer = sim_spawn(job, 2);
    newcomer->warming_ms = sim_after(10000);
    sim_run_until_mixing(job, 2);
    sim_run(job, 5000);
    assert_true(newcomer->standing.holding && !newcomer->assignment->mixes);
    assert_true(sim_info(sim_at(job, 0)).step > sim_info(newcomer).step + 50);
    assert_in_range(sim_run_until_mixing(job, 3), 4000, 5500);
}

static void newcomers_heal_by_doubling_from_different_donors(void **state)
{
    (void)state;
    job = sim_start("'workers': 2");
    fake_network.copy_ms = 1000;
    assert_int_equal(desk_update(&job->desk, "'workers': 16"), RUMOR_OK);
    for (uint32_t rank = 2; rank < 16; rank++) {
        sim_spawn(job, rank);
    }
    assert_in_range(sim_run_until_mixing(job, 16), 2500, 3900);
    assert_int_equal(events("heal", ""), 14);
}

static void a_stream_of_joins_does_not_abort_a_heal(void **state)
{
    (void)state;
    job = sim_start("'workers': 1");
    fake_network.copy_ms = 2000;
    desk_update(&job->desk, "'workers': 12");
    for (uint32_t rank = 1; rank < 12; rank++) {
        sim_spawn(job, rank);
        sim_run(job, 300);
    }
    assert_true(sim_at(job, 1)->standing.holding);
    sim_run_until_mixing(job, 12);
    assert_int_equal(events("heal", "rank 1 heals"), 1);
}

static void state_that_is_provably_identical_is_not_copied(void **state)
{
    (void)state;
    job = sim_start("'workers': 3, 'sync': {'algorithm': 'allreduce'}");
    for (uint32_t rank = 0; rank < 3; rank++) {
        sim_at(job, rank)->stuck_ms = sim_after(1000);
    }
    sim_run(job, 100);
    sim_kill(sim_at(job, 2));
    sim_run_until_mixing(job, 2);
    assert_int_equal(sim_at(job, 0)->assignment->n_copies, 0);
}

static void an_incomplete_node_sits_out_and_then_heals_whole(void **state)
{
    (void)state;
    job = sim_start(PIPELINES);
    sim_kill(sim_at(job, 2));
    sim_run_until_mixing(job, 2);
    sim_run(job, 1000);
    assert_int_equal(sim_at(job, 3)->directive.epoch, 0);
    sim_spawn(job, 2);
    sim_run_until_mixing(job, 4);
    assert_int_equal(events("heal", "rank 2 heals from rank 0"), 1);
    assert_int_equal(events("heal", "rank 3 heals from rank 1"), 1);
}

static void a_rank_of_an_incomplete_node_donates_the_last_copy(void **state)
{
    (void)state;
    job = sim_start(PIPELINES);
    sim_kill(sim_at(job, 0));
    sim_kill(sim_at(job, 3));
    sim_run(job, 4000);
    assert_string_equal(desk_job(&job->desk).reason,
                        "no node has all of its 2 ranks: ranks 0, 3 are missing");
    sim_spawn(job, 0);
    sim_run_until_mixing(job, 2);
    assert_int_equal(events("heal", "rank 0 heals from rank 2"), 1);
}

static void below_the_minimum_the_job_pauses_and_later_fails(void **state)
{
    (void)state;
    job = sim_start("'workers': 3, 'minWorkers': 3");
    sim_kill(sim_at(job, 1));
    sim_run(job, 90000);
    assert_string_equal(job_state(), "paused");
    sim_spawn(job, 1);
    sim_run_until_mixing(job, 3);
    assert_string_equal(job_state(), "running");
    sim_kill(sim_at(job, 2));
    sim_run(job, 99000);
    assert_string_equal(job_state(), "paused");
    sim_run_to_end(job);
    assert_string_equal(desk_job(&job->desk).reason,
                        "paused for 100 s (timeouts.joinSeconds): fewer than minWorkers (3) can "
                        "train: rank 2 is missing");
}

static void a_restart_of_the_coordinator_disturbs_nobody(void **state)
{
    (void)state;
    job = sim_start("'workers': 4");
    uint32_t step = sim_info(sim_at(job, 0)).step;
    job->coordinator_down_ms = sim_after(10000);
    sim_run(job, 20000);
    assert_int_equal(desk_job(&job->desk).epoch, 1);
    assert_true(desk_job(&job->desk).progress->step > step + 300);

    job->coordinator_down_ms = sim_after(10000);
    sim_kill(sim_at(job, 2));
    assert_in_range(sim_run_until_mixing(job, 3), 10000, 10600);
    assert_int_equal(events("lost", ""), 1);
}

static void workers_cut_off_from_the_coordinator_all_keep_their_state(void **state)
{
    (void)state;
    job = sim_start("'workers': 4");
    for (uint32_t rank = 0; rank < 4; rank++) {
        sim_at(job, rank)->cut_off_ms = sim_after(6000 + 600 * (int64_t)rank);
    }
    sim_run_until_mixing(job, 4);
    assert_int_equal(events("joined", "came back with its state"), 4);
    assert_int_equal(events("heal", ""), 0);
}

static void the_last_holder_gets_its_rank_back_from_a_newcomer(void **state)
{
    (void)state;
    job = sim_start("'workers': 1");
    sim_process *holder = sim_at(job, 0);
    holder->os->frozen_ms = sim_after(6000);
    sim_process *newcomer = sim_spawn(job, 0);
    sim_run_until_mixing(job, 1);
    sim_run(job, 3000);
    assert_int_equal(events("evicted", "pid 2"), 1);
    assert_string_equal(newcomer->ending, "refused");
    assert_int_equal(holder->lineage.history, 1);
}

static void lost_state_comes_from_the_checkpoint_or_fails_the_job(void **state)
{
    (void)state;
    job = sim_start(PIPELINES);
    sim_kill(sim_at(job, 1));
    sim_kill(sim_at(job, 3));
    sim_spawn(job, 1);
    sim_run_to_end(job);
    assert_contains(
        desk_job(&job->desk).reason,
        "no worker holds rank 1's part of the model any more, and there is no checkpoint");

    job = sim_resume(PIPELINES SAVES, 7);
    sim_kill(sim_at(job, 1));
    sim_kill(sim_at(job, 3));
    sim_spawn(job, 1);
    sim_run_until_mixing(job, 2);
    assert_int_equal(sim_at(job, 0)->assignment->restore_step, 7);
    assert_int_equal(sim_at(job, 1)->assignment->restore_step, 7);
    /* The seventh round was still in flight. */
    assert_int_equal(sim_at(job, 1)->assignment->start->round, 6);
}

static void a_model_that_keeps_diverging_fails_the_job(void **state)
{
    (void)state;
    job = sim_resume("'workers': 1" SAVES, 7);
    for (int i = 0; i < 3; i++) {
        sim_at(job, 0)->poison = NAN;
        sim_run_until_mixing(job, 1);
    }
    sim_at(job, 0)->poison = NAN;
    sim_run_to_end(job);
    assert_int_equal(events("restore", "step 7"), 1 + 3);
    assert_contains(desk_job(&job->desk).reason, "non-finite");
}

static bool is_spoiled(void *context)
{
    const sim_process *process = context;
    return process->is_spoiled;
}

static void weights_that_run_away_are_replaced_and_reach_nobody(void **state)
{
    (void)state;
    static const char *const jobs[] = {
        "'workers': 4",
        "'workers': 4, 'sync': {'algorithm': 'allreduce'}",
        "'workers': 4, 'sync': {'algorithm': 'average'}",
        "'workers': 4, 'sync': {'group': {'size': 2}}",
        "'workers': 4, 'grid': {'axes': ['data', 'model'], 'dims': [2, 2]}",
    };
    for (size_t i = 0; i < RUMOR_COUNT(jobs); i++) {
        job = sim_start(jobs[i]);
        sim_at(job, 1)->poison = SIM_RUNAWAY;
        sim_run_until(job, is_spoiled, sim_at(job, 1));
        /* From here on, the checks let only the victim be unsound. */
        job->has_run_away = false;
        sim_run_until_mixing(job, 4);
        sim_run(job, 500);
        assert_false(sim_at(job, 1)->is_spoiled);
        assert_int_equal(events("non-finite", ""), 1);
        assert_int_equal(events("heal", "rank 1 heals"), 1);
    }
}

static bool only_rank_2_took_an_outer_step(void *unused)
{
    (void)unused;
    uint32_t round = sim_info(sim_at(job, 2)).round;
    return round % 3 == 0 && sim_info(sim_at(job, 0)).round < round &&
           sim_info(sim_at(job, 1)).round < round && sim_info(sim_at(job, 3)).round < round;
}

/* The checks compare the anchors and the replicated tensors as each epoch begins. */
static void an_outer_step_that_few_finish_leaves_one_anchor(void **state)
{
    (void)state;
    for (uint32_t seed = 0; seed < 20; seed++) {
        job = sim_create("'workers': 4, 'grid': {'axes': ['data', 'model'], 'dims': [2, 2]}, "
                         "'sync': {'outer': {'kind': 'slowmo', 'every': 3}}" SAVES,
                         seed);
        fake_network.trouble = 0.8;
        sim_spawn_all(job);
        sim_run_until(job, only_rank_2_took_an_outer_step, NULL);
        /* So they hear that the epoch is over before they get to the end of that step. */
        for (uint32_t rank = 0; rank < 4; rank++) {
            sim_at(job, rank)->os->frozen_ms = sim_after(200);
        }
        if (seed % 2) {
            assert_int_equal(desk_update(&job->desk, "'topology': {'graph': 'ring'}"), RUMOR_OK);
        } else {
            sim_cancel(job);
            sim_resubmit(job);
            sim_spawn_all(job);
        }
        sim_run_until_mixing(job, 4);
        sim_run(job, 500);
    }
}

static void a_failing_link_is_named_and_its_higher_end_backs_off(void **state)
{
    (void)state;
    job = sim_start("'workers': 4");
    job->blocked[0] = 1;
    job->blocked[1] = 2;
    assert_in_range(sim_run_until_mixing(job, 3), 0, 1000);
    assert_true(events("link", "between rank 1 on host and rank 2 on host") > 0);
    sim_run(job, 5000);
    assert_int_equal(events("benched", "rank 2 is left out for 1 s"), 1);
    assert_int_equal(events("benched", "rank 2 is left out for 2 s"), 1);
    assert_int_equal(events("benched", "rank 2 is left out for 4 s"), 1);
    assert_int_equal(events("benched", "") + events("lost", ""), 3);
    job->blocked[1] = 1;
    sim_run_until_mixing(job, 4);
}

static void a_rank_that_nobody_can_reach_is_the_one_left_out(void **state)
{
    (void)state;
    job = sim_start("'workers': 4");
    job->unreachable = 0;
    sim_run(job, 60000);
    assert_int_equal(sim_at(job, 0)->directive.epoch, 0);
    assert_int_equal(sim_at(job, 1)->assignment->live, 3);
}

int main(void)
{
#define TEST(name) cmocka_unit_test_teardown(name, sim_destroy)
    const struct CMUnitTest tests[] = {
        TEST(survivors_mix_again_after_the_short_roll_call),
        TEST(hanging_up_for_a_planned_epoch_makes_nobody_a_suspect),
        TEST(a_silent_loss_runs_out_its_lease),
        TEST(a_frozen_worker_comes_back_and_heals),
        TEST(a_returning_holder_keeps_its_model_only_within_eight_rounds),
        TEST(a_slow_abort_is_no_loss),
        TEST(a_worker_that_never_enters_is_dropped),
        TEST(a_stuck_worker_is_dropped_but_one_that_is_away_is_not),
        TEST(a_worker_that_is_away_counts_towards_the_minimum),
        TEST(a_newcomer_warms_up_as_a_visitor),
        TEST(newcomers_heal_by_doubling_from_different_donors),
        TEST(a_stream_of_joins_does_not_abort_a_heal),
        TEST(state_that_is_provably_identical_is_not_copied),
        TEST(an_incomplete_node_sits_out_and_then_heals_whole),
        TEST(a_rank_of_an_incomplete_node_donates_the_last_copy),
        TEST(below_the_minimum_the_job_pauses_and_later_fails),
        TEST(a_restart_of_the_coordinator_disturbs_nobody),
        TEST(workers_cut_off_from_the_coordinator_all_keep_their_state),
        TEST(the_last_holder_gets_its_rank_back_from_a_newcomer),
        TEST(lost_state_comes_from_the_checkpoint_or_fails_the_job),
        TEST(a_model_that_keeps_diverging_fails_the_job),
        TEST(weights_that_run_away_are_replaced_and_reach_nobody),
        TEST(an_outer_step_that_few_finish_leaves_one_anchor),
        TEST(a_failing_link_is_named_and_its_higher_end_backs_off),
        TEST(a_rank_that_nobody_can_reach_is_the_one_left_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
