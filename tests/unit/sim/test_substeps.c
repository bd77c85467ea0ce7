/* Steps of several updates. The simulation checks at every step, and after each epoch's copies,
 * that those who share gradients have the same weights and momenta. */
#include "tests/unit/sim/sim.h"

enum { SEEDS = 6, KILLS = 4 };

static bool are_a_substep_apart(void *job)
{
    const sim_process *first = sim_at(job, 0);
    const sim_process *second = sim_at(job, 1);
    return memcmp((const void *)first->momenta, (const void *)second->momenta,
                  sizeof first->momenta) != 0;
}

static void a_kill_between_substeps_leaves_the_replicas_identical(void **state)
{
    (void)state;
    static const char *const jobs[] = {
        "'workers': 4, 'sync': {'algorithm': 'allreduce'}",
        "'workers': 3, 'sync': {'algorithm': 'allreduce', 'wire': 'int8'}",
        "'workers': 6, 'sync': {'group': {'size': 3}}",
    };
    for (uint32_t seed = 0; seed < SEEDS * RUMOR_COUNT(jobs); seed++) {
        sim *job = sim_create(jobs[seed % RUMOR_COUNT(jobs)], seed);
        uint32_t workers = job->desk.spec->workers;
        job->has_substeps = true;
        fake_network.trouble = 0.5;
        sim_spawn_all(job);
        sim_run_until_mixing(job, workers);
        for (uint32_t i = 0; i < KILLS; i++) {
            sim_run(job, 100 + fake_below(200));
            sim_run_until(job, are_a_substep_apart, job);
            /* So the one behind hears that the epoch is over before it has the mean. */
            sim_at(job, 0)->os->frozen_ms = sim_at(job, 1)->os->frozen_ms = sim_after(200);
            sim_kill(sim_at(job, 2));
            sim_run(job, 4000);
            sim_spawn(job, 2);
            sim_run_until_mixing(job, workers);
        }
        assert_true(sim_at(job, 0)->momenta[SIM_TENSORS - 1][0] != 0);
        job->total_steps = sim_info(sim_at(job, 0)).step + 10;
        sim_run_to_end(job);
        assert_string_equal(rumor_cluster_state(job->desk.cluster), "succeeded");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(a_kill_between_substeps_leaves_the_replicas_identical,
                                  sim_destroy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
