/* Heals in the background: who waits for them, what they send, and what cuts them short. */
#include <stdio.h>

#include "tests/unit/sim/sim.h"
#include "worker/optim/engine.h"

/* A frame takes as long as two steps, and a heal half a second. */
enum { FRAME_MS = 2 * SIM_STEP_MS, WINDOW_FRAMES = 64 };

static const char *const methods[] = {
    "'algorithm': 'gossip'",
    "'algorithm': 'gossip', 'outer': {'kind': 'slowmo', 'every': 12}",
    "'algorithm': 'average', 'every': 12, 'outer': {'kind': 'nesterov'}",
    "'algorithm': 'allreduce'",
    "'algorithm': 'stream', 'every': 3",
};

static sim *job;

static void start(uint32_t workers, const char *sync, const char *more)
{
    char fields[256];
    snprintf(fields, sizeof fields, "'workers': %u, 'sync': {%s}%s", workers, sync, more);
    job = sim_create(fields, 1);
    job->window_frames = WINDOW_FRAMES;
    sim_spawn_all(job);
    sim_run_until_mixing(job, workers);
    sim_run(job, 1000);
}

static size_t events(const char *kind, const char *text)
{
    return desk_count(&job->desk, kind, text);
}

static sim_process *replace(uint32_t rank)
{
    uint32_t live = sim_info(sim_at(job, rank)).live;
    uint32_t node_ranks =
        job->desk.spec->sync->group->size * rumor_shard_count(job->desk.spec->grid);
    sim_kill(sim_at(job, rank));
    sim_run_until_mixing(job, live - node_ranks);
    return sim_spawn(job, rank);
}

static bool mixes(void *process)
{
    return ((sim_process *)process)->standing.mixed_epoch > 0;
}

static bool holds(void *process)
{
    return ((sim_process *)process)->standing.holding;
}

/* Returns the longest time between two steps of `watched`. */
static int64_t watch_until_mixing(const sim_process *watched, sim_process *newcomer)
{
    int64_t longest_ms = 0;
    int64_t step_ms = fake_now_ms();
    uint32_t step = sim_info(watched).step;
    for (int64_t end_ms = FAKE_NEVER; fake_now_ms() < end_ms; sim_run(job, 1)) {
        assert_in_range(fake_now_ms(), 0, 60000);
        end_ms = mixes(newcomer) ? RUMOR_MIN(end_ms, sim_after(4 * SIM_STEP_MS)) : end_ms;
        longest_ms = RUMOR_MAX(longest_ms, fake_now_ms() - step_ms);
        if (sim_info(watched).step != step) {
            step = sim_info(watched).step;
            step_ms = fake_now_ms();
        }
    }
    return longest_ms;
}

static void the_others_train_on_while_a_newcomer_heals(void **state)
{
    (void)state;
    for (size_t i = 0; i < RUMOR_COUNT(methods); i++) {
        start(4, methods[i], "");
        sim_process *newcomer = replace(3);
        uint32_t step = sim_info(sim_at(job, 0)).step;
        fake_network.copy_ms = FRAME_MS;
        int64_t since_ms = fake_now_ms();
        /* A whole copy that they waited for would be one gap, and longer than half of the heal. */
        int64_t longest_ms = watch_until_mixing(sim_at(job, 0), newcomer);
        assert_in_range(longest_ms, SIM_STEP_MS, (fake_now_ms() - since_ms) / 3);
        assert_true(sim_info(sim_at(job, 0)).step > step + 8);
        assert_int_equal(events("heal", "rank 3 heals from ranks 0, 1, 2 while they train"), 1);
        assert_int_equal(events("healed", "rank 3"), 1);
    }
}

/* What the copy at its admission found to differ, in bytes, beyond counters and extra state. */
static uint64_t admit(sim_process *newcomer)
{
    newcomer->copied_at_once = 0;
    sim_run_until(job, mixes, newcomer);
    bool is_lock_step = sim_info(newcomer).lock_step;
    return newcomer->copied_at_once - sizeof(sim_lineage) -
           (is_lock_step ? SIM_TENSORS * sizeof(int64_t) : 0);
}

static void pieces_stay_current_until_the_newcomer_mixes(void **state)
{
    (void)state;
    static const char *const shared[] = {
        "'algorithm': 'allreduce'",
        "'algorithm': 'allreduce', 'wire': 'int4'",
        "'algorithm': 'allreduce', 'wire': 'bf16'",
        "'algorithm': 'stream', 'every': 2",
        "'algorithm': 'average', 'outer': {'kind': 'nesterov', 'every': 1}",
        "'algorithm': 'gossip', 'outer': {'kind': 'slowmo', 'every': 1}",
    };
    for (size_t i = 0; i < 2 * RUMOR_COUNT(shared); i++) {
        start(3, shared[i / 2], "");
        sim_process *newcomer = replace(2);
        newcomer->warming_ms = i % 2 ? sim_after(1000) : 0;
        assert_int_equal(admit(newcomer), 0);
    }
}

static void a_first_step_costs_a_second_copy_only_if_it_is_long(void **state)
{
    (void)state;
    static const char *const shared[] = {"'algorithm': 'allreduce'", "'algorithm': 'stream'"};
    for (size_t i = 0; i < 2 * RUMOR_COUNT(shared); i++) {
        bool is_long = i % 2;
        start(3, shared[i / 2], "");
        sim_process *newcomer = replace(2);
        newcomer->warming_ms = is_long ? FAKE_NEVER : 1;
        sim_run_until(job, holds, newcomer);
        uint32_t pieces = newcomer->pieces;
        uint32_t step = sim_info(sim_at(job, 0)).step;
        if (is_long) {
            sim_run(job, 6 * WINDOW_FRAMES * SIM_STEP_MS);
            assert_true(sim_info(sim_at(job, 0)).step > step + 4 * WINDOW_FRAMES);
            newcomer->warming_ms = 1;
        }
        assert_int_equal(admit(newcomer), 0);
        assert_int_equal(newcomer->pieces - pieces, is_long ? SIM_TENSORS : 0);
    }
}

static void pieces_outlive_a_donor_and_an_epoch(void **state)
{
    (void)state;
    for (size_t i = 0; i < 2 * RUMOR_COUNT(methods); i++) {
        start(4, methods[i / 2], "");
        sim_process *unharmed = replace(3);
        sim_run_until(job, mixes, unharmed);
        uint32_t pieces = unharmed->pieces;
        sim_process *newcomer = replace(3);
        /* Fast enough for a change at every step. */
        fake_network.copy_ms = SIM_STEP_MS / 2;
        while (newcomer->pieces < (i % 2 ? pieces - 2 : 1)) {
            sim_run(job, 1);
            assert_in_range(fake_now_ms(), 0, 60000);
        }
        assert_false(mixes(newcomer));
        sim_kill(sim_at(job, 0));
        assert_int_equal(admit(newcomer), 0);
        assert_int_equal(newcomer->pieces, pieces);
        assert_int_equal(events("heal", "rank 3"), 2);
    }
}

static void the_job_outlives_losses_that_come_faster_than_heals(void **state)
{
    (void)state;
    enum { WORKERS = 8, LOSS_MS = 1500 };
    for (size_t i = 0; i < RUMOR_COUNT(methods); i++) {
        start(WORKERS, methods[i], "");
        fake_network.copy_ms = FRAME_MS;
        uint32_t slow_heals = 0;
        for (uint32_t turn = 0; turn < 3 * WORKERS; turn++) {
            sim_kill(sim_at(job, turn % WORKERS));
            sim_process *newcomer = sim_spawn(job, turn % WORKERS);
            newcomer->warming_ms = sim_after(LOSS_MS);
            sim_run(job, LOSS_MS);
            slow_heals += !mixes(newcomer);
            assert_false(rumor_cluster_has_ended(job->desk.cluster));
        }
        assert_int_equal(slow_heals, 3 * WORKERS);
        job->total_steps = desk_job(&job->desk).progress->step + 100;
        sim_run_to_end(job);
        assert_string_equal(desk_job(&job->desk).state, "succeeded");
    }
}

static void a_lone_holder_makes_one_whole_copy_before_it_begins_another(void **state)
{
    (void)state;
    start(4, methods[0], "");
    for (uint32_t rank = 1; rank < 4; rank++) {
        sim_kill(sim_at(job, rank));
    }
    sim_run_until_mixing(job, 1);
    for (uint32_t rank = 1; rank < 4; rank++) {
        sim_spawn(job, rank);
    }
    while (events("healed", "") == 0) {
        assert_in_range(events("heal", ""), 0, 1);
        sim_run(job, 1);
    }
    sim_run_until_mixing(job, 4);
}

static void a_holder_whose_donors_all_die_goes_on_from_its_own_weights(void **state)
{
    (void)state;
    start(2, "'algorithm': 'allreduce'", "");
    sim_process *holder = sim_at(job, 1);
    holder->away_ms = sim_after(1000);
    sim_run(job, 500);
    sim_model before = sim_model_of(holder);
    fake_network.copy_ms = FRAME_MS;
    const char *bits = (const char *)before.weights;
    while (memcmp(bits, (const char *)holder->weights, sizeof before.weights) == 0) {
        sim_run(job, 1);
    }
    sim_kill(sim_at(job, 0));
    holder->stuck_ms = FAKE_NEVER;
    sim_run_until_mixing(job, 1);
    assert_int_equal(sim_info(holder).step, before.step);
    assert_memory_equal(before.weights, holder->weights, sizeof before.weights);
}

static void a_holder_whose_donors_all_die_keeps_no_part_of_their_anchor(void **state)
{
    (void)state;
    start(2, "'algorithm': 'average', 'every': 2, 'outer': {'kind': 'nesterov'}", "");
    sim_process *holder = sim_at(job, 1);
    holder->away_ms = sim_after(1000);
    sim_run(job, 500);
    sim_model before = sim_model_of(holder);
    fake_network.copy_ms = FRAME_MS;
    while (sim_model_of(holder).anchor_hash == before.anchor_hash) {
        sim_run(job, 1);
    }
    sim_kill(sim_at(job, 0));
    holder->stuck_ms = FAKE_NEVER;
    sim_run_until_mixing(job, 1);
    assert_memory_equal(before.weights, holder->weights, sizeof before.weights);
    assert_memory_equal(rumor_engine_anchor(holder->optimizer), holder->weights[SIM_COMMON],
                        sizeof holder->weights[SIM_COMMON]);
}

static void a_blurred_state_is_the_jobs_once_no_other_is_left(void **state)
{
    (void)state;
    for (size_t i = 0; i < RUMOR_COUNT(methods); i++) {
        start(2, methods[i], "");
        sim_process *newcomer = replace(1);
        newcomer->warming_ms = sim_after(3000);
        sim_run_until(job, holds, newcomer);
        uint32_t step = sim_info(newcomer).step;
        sim_kill(sim_at(job, 0));
        job->total_steps = step + 10;
        sim_run_to_end(job);
        assert_string_equal(desk_job(&job->desk).state, "succeeded");
        assert_int_equal(newcomer->lowest_step, step);
    }
}

static void a_newcomers_old_state_gives_way_to_a_newer_checkpoint(void **state)
{
    (void)state;
    for (size_t i = 0; i < RUMOR_COUNT(methods); i++) {
        start(2, methods[i], ", 'checkpoint': {'every': 1000}");
        sim_process *newcomer = replace(1);
        newcomer->warming_ms = FAKE_NEVER;
        sim_run_until(job, holds, newcomer);
        sim_run(job, 200 * SIM_STEP_MS);
        uint32_t step = sim_info(sim_at(job, 0)).step;
        assert_true(step > sim_info(newcomer).step + 150);
        sim_stop(sim_at(job, 0));
        sim_run(job, 2000);
        newcomer->warming_ms = 1;
        job->total_steps = step + 10;
        sim_run_to_end(job);
        assert_string_equal(desk_job(&job->desk).state, "succeeded");
        assert_int_equal(events("restore", ""), 1);
    }
}

static void one_rank_of_a_group_is_fed_and_heals_the_others(void **state)
{
    (void)state;
    start(6, "'algorithm': 'gossip', 'group': {'size': 2}", "");
    sim_kill(sim_at(job, 4));
    sim_kill(sim_at(job, 5));
    sim_run_until_mixing(job, 4);
    sim_spawn(job, 4);
    sim_spawn(job, 5);
    sim_run_until_mixing(job, 6);
    assert_int_equal(events("heal", "rank 4 heals from ranks 0, 2 while"), 1);
    assert_int_equal(events("heal", "rank 5 heals from rank 4"), 1);
}

static void an_epoch_for_a_newcomer_cuts_no_step_short(void **state)
{
    (void)state;
    start(3, "'algorithm': 'allreduce'", "");
    sim_process *newcomer = replace(2);
    sim_process *survivor = sim_at(job, 0);
    survivor->repeated_steps = 0;
    sim_run_until(job, mixes, newcomer);
    assert_int_equal(survivor->repeated_steps, 0);
}

static size_t count_copies_from(uint32_t rank, uint32_t first_epoch)
{
    size_t count = 0;
    for (uint32_t epoch = first_epoch; epoch < SIM_EPOCHS; epoch++) {
        const sim_epoch *seen = job->epochs[epoch];
        const Rumor__V1__Assignment *assignment = seen ? seen->assignments[rank] : NULL;
        for (size_t i = 0; assignment && i < assignment->n_copies; i++) {
            count += assignment->copies[i]->source == rank;
        }
    }
    return count;
}

/* Rank 8 is no donor. It keeps the donors from opening the epoch in which the heal ends. */
static void a_blurred_state_is_not_ahead_of_donors_that_are_still_entering(void **state)
{
    (void)state;
    for (int64_t steps = 1; steps <= 4; steps++) {
        start(11, "'algorithm': 'allreduce'", "");
        sim_process *newcomer = replace(10);
        uint32_t first_epoch = sim_info(sim_at(job, 0)).epoch + 1;
        fake_network.copy_ms = FRAME_MS;
        while (events("heal", "rank 10") == 0) {
            sim_run(job, 1);
        }
        sim_run(job, steps * SIM_STEP_MS);
        sim_at(job, 8)->stuck_ms = FAKE_NEVER;
        sim_run(job, 2 * SIM_STEP_MS);
        sim_kill(sim_at(job, 9));
        sim_run(job, 1500);
        sim_kill(sim_at(job, 8));
        sim_run_until(job, mixes, newcomer);
        assert_int_equal(count_copies_from(10, first_epoch), 0);
    }
}

int main(void)
{
#define TEST(name) cmocka_unit_test_teardown(name, sim_destroy)
    const struct CMUnitTest tests[] = {
        TEST(the_others_train_on_while_a_newcomer_heals),
        TEST(pieces_stay_current_until_the_newcomer_mixes),
        TEST(a_first_step_costs_a_second_copy_only_if_it_is_long),
        TEST(pieces_outlive_a_donor_and_an_epoch),
        TEST(the_job_outlives_losses_that_come_faster_than_heals),
        TEST(a_lone_holder_makes_one_whole_copy_before_it_begins_another),
        TEST(a_holder_whose_donors_all_die_goes_on_from_its_own_weights),
        TEST(a_holder_whose_donors_all_die_keeps_no_part_of_their_anchor),
        TEST(a_blurred_state_is_the_jobs_once_no_other_is_left),
        TEST(a_blurred_state_is_not_ahead_of_donors_that_are_still_entering),
        TEST(a_newcomers_old_state_gives_way_to_a_newer_checkpoint),
        TEST(one_rank_of_a_group_is_fed_and_heals_the_others),
        TEST(an_epoch_for_a_newcomer_cuts_no_step_short),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
