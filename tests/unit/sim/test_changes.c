/* What people and workers do on purpose to a simulated job: change it, leave it, finish it. */
#include "tests/unit/sim/sim.h"

static sim *job;

static bool takes_the_mean(void *context)
{
    const sim_process *process = context;
    return process->assignment && process->assignment->purpose == SIM_PURPOSE(MEAN);
}

static bool knows_the_mean_is_final(void *context)
{
    const sim_process *process = context;
    return process->directive.mean_epoch != 0;
}

static void a_new_graph_opens_an_epoch_and_a_new_rate_does_not(void **state)
{
    (void)state;
    job = sim_start("'workers': 4");
    assert_int_equal(desk_update(&job->desk, "'lrScale': 0.5"), RUMOR_OK);
    sim_run(job, 100);
    assert_true(sim_info(sim_at(job, 3)).lr_scale == 0.5);
    assert_int_equal(desk_job(&job->desk).epoch, 1);

    assert_int_equal(desk_update(&job->desk, "'topology': {'graph': 'complete'}"), RUMOR_OK);
    job->coordinator_down_ms = sim_after(1);
    sim_run_until_mixing(job, 4);
    assert_int_equal(sim_at(job, 0)->assignment->rounds[0]->n_sends, 3);
}

static void those_that_must_be_identical_take_a_new_rate_in_one_step(void **state)
{
    (void)state;
    static const char *const jobs[] = {
        "'workers': 2, 'sync': {'algorithm': 'allreduce'}",
        "'workers': 4, 'sync': {'group': {'size': 2}}",
        "'workers': 2, 'grid': {'axes': ['model'], 'dims': [2]}",
    };
    for (size_t i = 0; i < RUMOR_COUNT(jobs); i++) {
        job = sim_start(jobs[i]);
        sim_at(job, 1)->cut_off_ms = sim_after(200);
        assert_int_equal(desk_update(&job->desk, "'lrScale': 0.5"), RUMOR_OK);
        /* Their bits are compared at every step. */
        sim_run(job, 1000);
        assert_true(sim_info(sim_at(job, 1)).lr_scale == 0.5);
        assert_int_equal(desk_job(&job->desk).epoch, 1);
    }
}

static void removed_ranks_are_told_so(void **state)
{
    (void)state;
    job = sim_start("'workers': 4");
    sim_process *last = sim_at(job, 3);
    assert_int_equal(desk_update(&job->desk, "'workers': 2"), RUMOR_OK);
    sim_run_until_mixing(job, 2);
    sim_run(job, 100);
    assert_string_equal(last->ending, "removed");
    assert_null(desk_worker(&job->desk, 3));
    assert_int_equal(sim_at(job, 0)->assignment->grid->dims[0], 2);
}

static void a_shrink_that_would_discard_the_last_copy_is_refused(void **state)
{
    (void)state;
    job = sim_start("'workers': 2");
    sim_kill(sim_at(job, 0));
    sim_run_until_mixing(job, 1);
    assert_int_equal(desk_update(&job->desk, "'workers': 1"), RUMOR_PRECONDITION);
    assert_contains(job->desk.err.message, "rank 1 holds");
    sim_spawn(job, 0);
    sim_run_until_mixing(job, 2);
    sim_run(job, 100);
    assert_int_equal(desk_update(&job->desk, "'workers': 1"), RUMOR_OK);
}

static void only_the_last_to_leave_saves(void **state)
{
    (void)state;
    job = sim_start("'workers': 2" SAVES);
    sim_stop(sim_at(job, 0));
    assert_in_range(sim_run_until_mixing(job, 1), 0, 200);
    assert_int_equal(sim_checkpoint_step(job), 0);
    sim_process *last = sim_at(job, 1);
    sim_stop(last);
    sim_run(job, 100);
    assert_int_equal(sim_checkpoint_step(job), sim_info(last).step);

    assert_int_equal(desk_update(&job->desk, "'workers': 3"), RUMOR_OK);
    for (uint32_t rank = 0; rank < 3; rank++) {
        sim_spawn(job, rank);
    }
    assert_in_range(sim_run_until_mixing(job, 3), 0, 500);
    assert_int_equal(sim_at(job, 2)->assignment->restore_step, sim_info(last).step);
}

static void a_leaver_does_not_rely_on_workers_that_have_just_died(void **state)
{
    (void)state;
    static const struct {
        const char *fields;
        uint32_t first_dead, last_dead;
        bool saves;
    } rows[] = {
        {"'workers': 2" SAVES, 1, 1, true},  {"'workers': 3" SAVES, 1, 2, true},
        {"'workers': 3" SAVES, 1, 1, false}, {PIPELINES SAVES, 3, 3, true},
        {PIPELINES SAVES, 1, 1, false},
    };
    for (size_t i = 0; i < 2 * RUMOR_COUNT(rows); i++) {
        job = sim_start(rows[i / 2].fields);
        fake_network.is_silent = i % 2;
        for (uint32_t rank = rows[i / 2].first_dead; rank <= rows[i / 2].last_dead; rank++) {
            sim_kill(sim_at(job, rank));
        }
        sim_process *leaver = sim_at(job, 0);
        sim_stop(leaver);
        sim_run(job, 1200);
        assert_string_equal(leaver->ending, "left");
        assert_int_equal(sim_checkpoint_step(job), rows[i / 2].saves ? sim_info(leaver).step : 0);
    }
}

static void all_leaving_in_any_order_save_every_shard_at_one_step(void **state)
{
    (void)state;
    for (uint32_t order = 0; order < 256; order++) {
        job = sim_start(PIPELINES SAVES);
        uint32_t step = sim_info(sim_at(job, 0)).step;
        for (uint32_t turn = 0; turn < 4; turn++) {
            for (uint32_t rank = 0; rank < 4; rank++) {
                if ((order >> (2 * rank) & 3) == turn) {
                    sim_stop(sim_at(job, rank));
                }
            }
            sim_run(job, SIM_STEP_MS);
        }
        sim_run(job, 100);
        assert_in_range(sim_checkpoint_step(job), step - 1, step + 4);
    }
}

static void a_dead_rank_is_not_chosen_to_save(void **state)
{
    (void)state;
    for (uint32_t order = 0; order < 4 * 27; order++) {
        job = sim_start(PIPELINES SAVES);
        fake_network.is_silent = true;
        uint32_t dead = order % 4;
        uint32_t step = sim_info(sim_at(job, dead)).step;
        sim_kill(sim_at(job, dead));
        const uint32_t turns[] = {order / 4 % 3, order / 12 % 3, order / 36};
        for (uint32_t turn = 0; turn < 3; turn++) {
            for (uint32_t i = 0; i < 3; i++) {
                if (turns[i] == turn) {
                    sim_stop(sim_at(job, (dead + 1 + i) % 4));
                }
            }
            sim_run(job, 300);
        }
        sim_run(job, 1200);
        assert_true(sim_checkpoint_step(job) >= step - 1);
    }
}

static void a_stale_shard_is_not_saved_with_newer_ones(void **state)
{
    (void)state;
    job = sim_start(PIPELINES SAVES);
    sim_kill(sim_at(job, 1));
    sim_run_until_mixing(job, 2);
    sim_run(job, 2000);
    sim_at(job, 2)->os->frozen_ms = sim_after(1500);
    sim_stop(sim_at(job, 0));
    sim_run(job, 1500);
    assert_null(sim_at(job, 0));
    assert_int_equal(desk_count(&job->desk, "saving", ""), 0);
}

static void a_rank_that_stays_saves_along_with_the_last_of_another_shard(void **state)
{
    (void)state;
    job = sim_start("'workers': 2, 'grid': {'axes': ['pipe'], 'dims': [2]}" SAVES);
    sim_process *leaver = sim_at(job, 1);
    sim_stop(leaver);
    sim_run(job, 200);
    assert_int_equal(sim_checkpoint_step(job), sim_info(leaver).step);
    sim_spawn(job, 1);
    sim_run_until_mixing(job, 2);
    assert_false(sim_at(job, 0)->directive.has_save_case);
}

static void a_finished_job_takes_the_mean_publishes_and_turns_latecomers_away(void **state)
{
    (void)state;
    job = sim_start("'workers': 3");
    job->total_steps = 100;
    sim_run_to_end(job);
    desk_restart(&job->desk);
    Rumor__V1__Job view = desk_job(&job->desk);
    assert_string_equal(view.state, "succeeded");
    assert_int_equal(view.result->steps, 100);
    double most = 0;
    for (uint32_t rank = 0; rank < 3; rank++) {
        most = RUMOR_MAX(most, job->processes[rank].disagreement);
    }
    assert_true(view.result->accuracy == 0.75 && most > 0 && view.result->disagreement == most);
    assert_true(job->epochs[2]->assignments[0]->finishing_models);
    for (uint32_t rank = 0; rank < 3; rank++) {
        assert_int_equal(job->processes[rank].final_mean, 2);
        assert_string_equal(desk_worker(&job->desk, rank)->state, "finished");
    }

    sim_process *late = sim_spawn(job, 1);
    sim_run_to_end(job);
    assert_string_equal(late->ending, "succeeded");
    assert_int_equal(desk_update(&job->desk, "'lrScale': 2"), RUMOR_PRECONDITION);
}

static void the_mean_waits_for_a_worker_that_is_away(void **state)
{
    (void)state;
    job = sim_start("'workers': 2");
    job->total_steps = 100;
    sim_at(job, 0)->away_ms = sim_after(20000);
    sim_run_to_end(job);
    assert_true(job->processes[0].final_mean > 0);
    assert_int_equal(job->processes[0].final_mean, job->processes[1].final_mean);
}

static void a_loss_during_the_mean_or_the_save_is_made_good(void **state)
{
    (void)state;
    job = sim_start("'workers': 3, 'minWorkers': 3");
    job->total_steps = 100;
    sim_run_until(job, takes_the_mean, sim_at(job, 0));
    sim_kill(sim_at(job, 0));
    sim_process *leader = sim_at(job, 1);
    sim_run_until(job, knows_the_mean_is_final, leader);
    sim_kill(sim_at(job, 1));
    sim_run_to_end(job);
    assert_string_equal(desk_job(&job->desk).state, "succeeded");
    assert_int_equal(desk_count(&job->desk, "epoch", "final mean on 2 of 3"), 1);
    assert_true(job->processes[2].directive.leader && job->processes[2].final_mean > 0);
}

static void without_a_whole_replica_of_the_mean_the_job_trains_again(void **state)
{
    (void)state;
    job = sim_start(PIPELINES);
    job->total_steps = 100;
    sim_run_until(job, knows_the_mean_is_final, sim_at(job, 3));
    sim_kill(sim_at(job, 0));
    sim_kill(sim_at(job, 3));
    sim_process *newcomer = sim_spawn(job, 0);
    sim_run_to_end(job);
    assert_string_equal(newcomer->ending, "succeeded");
    assert_true(newcomer->final_mean > 2);
}

static void finished_workers_are_not_sent_back_to_a_checkpoint(void **state)
{
    (void)state;
    job = sim_resume("'workers': 2, 'grid': {'axes': ['pipe'], 'dims': [2]}" SAVES, 7);
    job->total_steps = 100;
    sim_run_until(job, takes_the_mean, sim_at(job, 1));
    sim_kill(sim_at(job, 1));
    sim_spawn(job, 1);
    sim_run_to_end(job);
    assert_contains(desk_job(&job->desk).reason, "run the job again to resume from step 7");
}

static void cancelling_stops_every_worker(void **state)
{
    (void)state;
    job = sim_start("'workers': 2");
    assert_int_equal(rumor_cluster_cancel(job->desk.cluster, NULL), RUMOR_OK);
    assert_int_equal(rumor_cluster_cancel(job->desk.cluster, NULL), RUMOR_OK);
    rumor_cluster_fail(job->desk.cluster, "too late to matter");
    desk_commit(&job->desk);
    sim_run(job, SIM_STEP_MS + 10);
    assert_string_equal(job->processes[0].ending, "cancelled");
    assert_string_equal(job->processes[1].ending, "cancelled");
    assert_true(job->desk.deadline_ms == RUMOR_NEVER);
}

int main(void)
{
#define TEST(name) cmocka_unit_test_teardown(name, sim_destroy)
    const struct CMUnitTest tests[] = {
        TEST(a_new_graph_opens_an_epoch_and_a_new_rate_does_not),
        TEST(those_that_must_be_identical_take_a_new_rate_in_one_step),
        TEST(removed_ranks_are_told_so),
        TEST(a_shrink_that_would_discard_the_last_copy_is_refused),
        TEST(only_the_last_to_leave_saves),
        TEST(a_leaver_does_not_rely_on_workers_that_have_just_died),
        TEST(all_leaving_in_any_order_save_every_shard_at_one_step),
        TEST(a_dead_rank_is_not_chosen_to_save),
        TEST(a_stale_shard_is_not_saved_with_newer_ones),
        TEST(a_rank_that_stays_saves_along_with_the_last_of_another_shard),
        TEST(a_finished_job_takes_the_mean_publishes_and_turns_latecomers_away),
        TEST(the_mean_waits_for_a_worker_that_is_away),
        TEST(a_loss_during_the_mean_or_the_save_is_made_good),
        TEST(without_a_whole_replica_of_the_mean_the_job_trains_again),
        TEST(finished_workers_are_not_sent_back_to_a_checkpoint),
        TEST(cancelling_stops_every_worker),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
