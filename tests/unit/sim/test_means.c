/* Holding the mean model while the job runs. */
#include <stdio.h>

#include "tests/unit/sim/sim.h"

#define TEST(name) cmocka_unit_test_teardown(name, sim_destroy)

static bool has_mean(void *process)
{
    return ((sim_process *)process)->means > 0;
}

/* Nodes that never mix and no longer learn, each with its number as a weight. */
static sim *start_apart(const char *shape, const char *sync, uint32_t node_ranks)
{
    char fields[256];
    snprintf(fields, sizeof fields, "%s, 'sync': {'every': 100000, %s}", shape, sync);
    sim *job = sim_start(fields);
    assert_int_equal(desk_update(&job->desk, "'lrScale': 0"), RUMOR_OK);
    sim_run(job, 500);
    for (uint32_t rank = 0; rank < job->desk.spec->workers; rank++) {
        uint32_t node = rank / node_ranks;
        sim_at(job, rank)->weights[SIM_COMMON][2] = (float)node;
    }
    return job;
}

static void each_node_counts_once_and_nobody_waits(void **state)
{
    static const struct {
        const char *shape;
        const char *sync;
        uint32_t node_ranks;
        uint32_t asking; /* the lowest ranks */
        float mean;
    } cases[] = {
        {"'workers': 4", "'algorithm': 'gossip'", 1, 1, 1.5F},
        {"'workers': 4", "'algorithm': 'gossip'", 1, 4, 1.5F},
        {"'workers': 3", "'algorithm': 'average'", 1, 2, 1},
        {"'workers': 6", "'group': {'size': 2}", 2, 1, 1},
        {"'workers': 6", "'group': {'size': 2}", 2, 3, 1},
        {"'workers': 6, 'grid': {'axes': ['data', 'model'], 'dims': [3, 2]}", "'staleness': 1", 2,
         2, 1},
        /* Of the nodes 0, 1, 2, 3, 5, 6, 7, 8, 10 and so on. */
        {"'workers': 20", "'algorithm': 'gossip'", 1, 1, 9},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        sim *job = start_apart(cases[i].shape, cases[i].sync, cases[i].node_ranks);
        for (uint32_t rank = 0; rank < cases[i].asking; rank++) {
            sim_at(job, rank)->averaged_ms = INT64_MAX;
        }
        sim_process *last = sim_at(job, job->desk.spec->workers - 1);
        uint32_t step = sim_info(last).step;
        sim_run(job, 40 * SIM_STEP_MS);
        assert_true(last->averaged_ms || sim_info(last).step >= step + 30);
        for (uint32_t rank = 0; rank < cases[i].asking; rank++) {
            const sim_process *process = sim_at(job, rank);
            if (process->means != 1 || process->mean[SIM_COMMON][2] != cases[i].mean) {
                fail_msg("case %zu: rank %u has %g", i, rank, process->mean[SIM_COMMON][2]);
            }
            sim_at(job, rank)->averaged_ms = 1;
        }
        sim_run_until_mixing(job, job->desk.spec->workers);
        sim_destroy(state);
    }
}

static void a_seat_is_kept_until_others_have_waited(void **state)
{
    (void)state;
    sim *job = sim_start("'workers': 3, 'sync': {'algorithm': 'allreduce'}");
    uint32_t epoch = desk_job(&job->desk).epoch;
    sim_at(job, 0)->averaged_ms = sim_after(1500);
    sim_run(job, 2500);
    for (uint32_t rank = 0; rank < 3; rank++) {
        sim_at(job, rank)->averaged_ms = sim_after(400000 + 500 * rank);
    }
    sim_run(job, 403000);
    assert_int_equal(desk_job(&job->desk).epoch, epoch);
    assert_int_equal(sim_at(job, 0)->means, 2);

    sim_at(job, 0)->averaged_ms = INT64_MAX;
    assert_in_range(sim_run_until_mixing(job, 2), 2000, 2500);
    sim_at(job, 0)->averaged_ms = 1;
    sim_run_until_mixing(job, 3);
}

static void the_last_that_trains_saves_while_another_holds_the_mean(void **state)
{
    (void)state;
    sim *job = sim_start("'workers': 2, 'sync': {'algorithm': 'allreduce'}" SAVES);
    sim_at(job, 0)->averaged_ms = INT64_MAX;
    sim_run_until(job, has_mean, sim_at(job, 0));
    sim_stop(sim_at(job, 1));
    sim_run(job, 5000);
    assert_null(sim_at(job, 1));
    assert_true(sim_checkpoint_step(job) > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(each_node_counts_once_and_nobody_waits),
        TEST(a_seat_is_kept_until_others_have_waited),
        TEST(the_last_that_trains_saves_while_another_holds_the_mean),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
