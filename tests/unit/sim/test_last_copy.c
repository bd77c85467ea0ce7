/* However a simulated job's last workers go, the next job goes on from their very bits. */
#include "tests/unit/sim/sim.h"

#define LOCK_STEP "'workers': 2, 'sync': {'algorithm': 'allreduce'}"

static sim *job;

/* What the first process left with is what one of a new job starts from. */
static void assert_resumes(void)
{
    sim_process last = job->processes[0];
    assert_true(last.last_info.step > 30);
    job->refusing_ms = 0;
    if (!rumor_cluster_has_ended(job->desk.cluster)) {
        sim_cancel(job);
    }
    sim_resubmit(job);
    sim_spawn_all(job);
    sim_run_until_mixing(job, job->desk.spec->workers);
    const sim_model *resumed = &job->epochs[1]->healed[0];
    assert_int_equal(resumed->step, last.last_info.step);
    assert_memory_equal(resumed->weights, last.weights, sizeof last.weights);
}

static void a_cancelled_job_is_saved(void **state)
{
    (void)state;
    static const char *const jobs[] = {"'workers': 2" SAVES, LOCK_STEP SAVES, PIPELINES SAVES};
    for (size_t i = 0; i < RUMOR_COUNT(jobs); i++) {
        job = sim_start(jobs[i]);
        job->disk_ms = 500;
        sim_cancel(job);
        sim_run_to_end(job);
        assert_string_equal(job->processes[0].ending, "cancelled");
        assert_contains(job->processes[0].last_error.message, job->folder);
        assert_resumes();
    }
}

static void programs_that_close_early_are_saved(void **state)
{
    (void)state;
    job = sim_start(LOCK_STEP SAVES);
    sim_at(job, 0)->closing_step = sim_at(job, 1)->closing_step = 60;
    sim_run_until_deserted(job);
    assert_int_equal(sim_checkpoint_step(job), 60);
    assert_resumes();
}

static void refused_workers_save_train_on_and_save_again_when_they_give_up(void **state)
{
    (void)state;
    job = sim_start(LOCK_STEP SAVES);
    job->total_steps = 200;
    job->refusing_ms = FAKE_NEVER;
    sim_run(job, 500);
    assert_in_range(sim_checkpoint_step(job), 30, 60);
    assert_in_range(sim_run_until_deserted(job), 99000, 101000);
    assert_string_equal(job->processes[0].ending, "timed out");
    assert_contains(job->processes[0].last_error.message, "the token is wrong");
    assert_int_equal(sim_checkpoint_step(job), 200);
    assert_resumes();
}

static void a_refusal_that_passes_costs_no_step(void **state)
{
    (void)state;
    job = sim_start(LOCK_STEP SAVES);
    job->refusing_ms = sim_after(10000);
    sim_run(job, 10000);
    uint32_t step = sim_info(sim_at(job, 0)).step;
    assert_true(step > 300);
    sim_run_until_mixing(job, 2);
    assert_true(sim_info(sim_at(job, 0)).step >= step);
    assert_int_equal(desk_count(&job->desk, "restore", ""), 0);
}

static void a_shard_is_saved_while_the_holder_of_another_is_only_cut_off(void **state)
{
    (void)state;
    job = sim_start("'workers': 2, 'grid': {'axes': ['pipe'], 'dims': [2]}" SAVES);
    sim_at(job, 1)->cut_off_ms = FAKE_NEVER;
    sim_run(job, 4000);
    assert_string_equal(desk_worker(&job->desk, 1)->state, "lost");
    sim_stop(sim_at(job, 0));
    sim_stop(sim_at(job, 1));
    sim_run_until_deserted(job);
    assert_resumes();
}

static bool is_scoring(void *context)
{
    const sim_process *process = context;
    return process->scored.is_taken;
}

static void a_parting_checkpoint_stays_until_the_job_has_succeeded(void **state)
{
    (void)state;
    job = sim_start("'workers': 2" SAVES);
    job->total_steps = 100;
    sim_process *leader = sim_at(job, 0);
    sim_run_until(job, is_scoring, leader);
    leader->os->frozen_ms = sim_after(1500);
    leader->cut_off_ms = sim_after(2500);
    sim_stop(sim_at(job, 1));
    sim_run(job, 2000);
    assert_int_equal(sim_checkpoint_step(job), 100);
    sim_run_to_end(job);
    assert_string_equal(leader->ending, "succeeded");
    assert_int_equal(sim_checkpoint_step(job), 0);
}

static bool has_finished(void *context)
{
    const sim_process *process = context;
    return process->standing.activity == RUMOR__V1__ACTIVITY__ACTIVITY_FINISHED;
}

static rumor_status first_replica_steps_out(sim_process *process, uint32_t step, rumor_error *err)
{
    (void)err;
    process->away_ms = process->rank < 2 && step == 95 ? FAKE_NEVER : 0;
    return RUMOR_OK;
}

static void a_finished_rank_that_left_unheard_does_not_keep_the_job_from_going_back(void **state)
{
    (void)state;
    job = sim_start(PIPELINES SAVES);
    job->total_steps = 100;
    job->in_step = first_replica_steps_out;
    sim_run_until(job, has_finished, sim_at(job, 2));
    sim_run(job, 100);
    job->in_step = NULL;
    sim_at(job, 2)->cut_off_ms = FAKE_NEVER;
    for (uint32_t rank = 0; rank < 4; rank++) {
        sim_at(job, rank)->away_ms = 0;
        sim_stop(sim_at(job, rank));
    }
    sim_run_until_deserted(job);
    sim_spawn_all(job);
    sim_run_to_end(job);
    assert_string_equal(desk_job(&job->desk).state, "succeeded");
    assert_int_equal(desk_count(&job->desk, "paused", SIM_NO_WAY_BACK), 1);
    assert_int_equal(job->processes[4].lowest_step, 96);
}

static void without_an_output_the_state_is_rescued(void **state)
{
    (void)state;
    job = sim_start("'workers': 1");
    sim_cancel(job);
    sim_run_to_end(job);
    assert_contains(job->processes[0].last_error.message, "is rescued on host");
    assert_contains(job->processes[0].last_error.message, job->folder);
}

int main(void)
{
#define TEST(name) cmocka_unit_test_teardown(name, sim_destroy)
    const struct CMUnitTest tests[] = {
        TEST(a_cancelled_job_is_saved),
        TEST(programs_that_close_early_are_saved),
        TEST(refused_workers_save_train_on_and_save_again_when_they_give_up),
        TEST(a_refusal_that_passes_costs_no_step),
        TEST(a_shard_is_saved_while_the_holder_of_another_is_only_cut_off),
        TEST(a_parting_checkpoint_stays_until_the_job_has_succeeded),
        TEST(a_finished_rank_that_left_unheard_does_not_keep_the_job_from_going_back),
        TEST(without_an_output_the_state_is_rescued),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
