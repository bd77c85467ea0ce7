/* Gossip in fragments, on a coded wire, with a local outer step and between stale groups. */
#include <math.h>
#include <stdio.h>

#include "common/macros.h"
#include "tests/unit/check.h"
#include "tests/unit/methods/nodes.h"

enum { SEEDS = 40, STEPS = 24 };
static const double MEAN_GRADIENT = 2.5;

static uint32_t steps;

static void take_steps(node *self, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        fake_require(node_step(self) == RUMOR_OK);
    }
}

static void drain(node *self)
{
    NODE_OK(rumor_stepper_drain(self->stepper, NULL, &err));
}

static void train(node *self)
{
    take_steps(self, steps);
    drain(self);
}

/* The same for the same seed. */
static const char *draw_sync(uint32_t seed, char text[static 200])
{
    static const char *const wires[] = {"fp32", "bf16", "fp16", "int8"};
    static const uint32_t intervals[] = {1, 2, 3, 4, 6, 8, 12};
    uint32_t every = intervals[seed % RUMOR_COUNT(intervals)];
    (void)snprintf(text, 200,
                   "'algorithm': 'gossip', 'wire': '%s', 'every': %u, 'fragments': %u, "
                   "'staleness': %u",
                   wires[seed % RUMOR_COUNT(wires)], every, every - seed / 7 % every, seed / 5 % 2);
    return text;
}

static double first_mean(graph_kind graph, size_t index)
{
    return graph == TWO_GROUPS ? (node_first_weight(0, index) + node_first_weight(2, index)) / 2
                               : nodes_first_mean(index);
}

static void assert_mean_moved_by(const node *nodes, const scenario *plan, double change)
{
    for (size_t i = 0; i < WEIGHTS; i++) {
        double moved = nodes_mean(nodes, i) - first_mean(plan->graph, i);
        if (!(fabs(moved - change) < 2e-5)) {
            FAIL("%s: the mean of weight %zu moved by %g, not %g", plan->sync, i, moved, change);
        }
    }
}

static void the_sum_is_kept(void **state)
{
    (void)state;
    steps = STEPS;
    for (uint32_t seed = 0; seed < SEEDS; seed++) {
        char sync[200];
        scenario plan = {draw_sync(seed, sync), seed % 3 ? EXPONENTIAL : TWO_GROUPS, train};
        const node *nodes = nodes_run(&plan, seed);
        assert_mean_moved_by(nodes, &plan, -RATE * STEPS * MEAN_GRADIENT);
        assert_int_equal(nodes[1].progress.round, STEPS / nodes[1].sync.every);
    }
}

static void only_mix(node *self)
{
    memset(self->gradients, 0, sizeof self->gradients);
    train(self);
}

static void each_fragment_has_a_push_sum_weight_of_its_own(void **state)
{
    (void)state;
    steps = STEPS;
    for (uint32_t seed = 0; seed < SEEDS; seed += 3) {
        char sync[200];
        scenario plan = {draw_sync(seed, sync), LOPSIDED, only_mix};
        assert_mean_moved_by(nodes_run(&plan, seed), &plan, 0);
    }
}

static void train_alike(node *self)
{
    for (size_t i = 0; i < WEIGHTS; i++) {
        self->weights[i] = sinf((float)i);
        self->gradients[i] = cosf((float)i) / 7;
    }
    train(self);
}

static void identical_nodes_stay_identical_and_no_wire_moves_them(void **state)
{
    (void)state;
    static float unmixed[WEIGHTS];
    steps = STEPS;
    scenario plan = {"'algorithm': 'gossip', 'every': 100", EXPONENTIAL, train_alike};
    memcpy(unmixed, nodes_run(&plan, 0)[0].weights, sizeof unmixed);
    for (uint32_t seed = 0; seed < SEEDS; seed++) {
        char sync[200];
        plan.sync = draw_sync(seed, sync);
        const node *nodes = nodes_run(&plan, seed);
        assert_true(nodes_are_identical(nodes));
        assert_memory_equal(nodes[0].weights, unmixed, sizeof unmixed);
    }
}

static void eight_bits_bring_nodes_closer_than_one_of_their_levels(void **state)
{
    (void)state;
    steps = 40;
    const node *nodes =
        nodes_run(&(scenario){"'algorithm': 'gossip', 'wire': 'int8'", EXPONENTIAL, only_mix}, 1);
    for (size_t i = 0; i < WEIGHTS; i++) {
        assert_float_equal(nodes[0].weights[i], nodes_first_mean(i), 2.0 / 127);
    }
}

static uint32_t count_mixed_fragments(const node *self)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < self->sync.fragments; i++) {
        size_t first = rumor_engine_cut(self->kit.optimizer, i, self->sync.fragments).begin;
        count += self->weights[first] != node_first_weight(self->rank, first);
    }
    return count;
}

static void watch_fragments(node *self)
{
    static const uint32_t mixed_after_step[] = {0, 0, 0, 1, 1, 1, 2, 2, 3};
    memset(self->gradients, 0, sizeof self->gradients);
    for (size_t i = 0; i < RUMOR_COUNT(mixed_after_step); i++) {
        take_steps(self, 1);
        fake_require(count_mixed_fragments(self) == mixed_after_step[i]);
    }
}

static void fragments_start_at_even_spaces_and_are_mixed_a_step_later(void **state)
{
    (void)state;
    scenario plan = {"'algorithm': 'gossip', 'every': 8, 'fragments': 3", EXPONENTIAL,
                     watch_fragments};
    assert_int_equal(nodes_run(&plan, 1)[0].progress.round, 1);
}

static void live_through_short_epochs(node *self)
{
    memset(self->gradients, 0, sizeof self->gradients);
    for (uint32_t epoch = 2; epoch < 5; epoch++) {
        take_steps(self, 1);
        fake_sleep(500);
        node_end_epoch(self);
        node_enter(self, epoch);
    }
    drain(self);
    fake_require(count_mixed_fragments(self) == 3);
}

static void epochs_shorter_than_a_round_starve_no_fragment(void **state)
{
    (void)state;
    scenario plan = {"'algorithm': 'gossip', 'every': 3, 'fragments': 3", EXPONENTIAL,
                     live_through_short_epochs};
    assert_mean_moved_by(nodes_run(&plan, 1), &plan, 0);
}

static void train_from_zero(node *self)
{
    memset(self->weights, 0, sizeof self->weights);
    NODE_OK(rumor_engine_export(self->kit.optimizer, NULL, rumor_engine_anchor(self->kit.optimizer),
                                1, NULL, &err));
    train(self);
}

static void an_exact_outer_step_takes_a_whole_round_of_fragments(void **state)
{
    (void)state;
    steps = 12;
    scenario plan = {"'algorithm': 'gossip', 'every': 3, 'fragments': 3, 'outer': {'kind': "
                     "'nesterov', 'every': 2, 'momentum': 0.5, 'lr': 0.5}",
                     EXPONENTIAL, train_from_zero};
    const node *nodes = nodes_run(&plan, 1);
    assert_true(nodes_are_identical(nodes));
    assert_float_equal(nodes[0].weights[77], -RATE * 6 * MEAN_GRADIENT * (1.5 + 1.75) / 2, 1e-5);
    assert_int_equal(nodes[3].progress.outer_steps, 2);
}

static void the_mean_of_local_outer_steps_is_the_outer_step_of_the_mean(void **state)
{
    (void)state;
    steps = 12;
    scenario plan = {"'algorithm': 'gossip', 'every': 6, 'staleness': 0, 'outer': {'kind': "
                     "'local', 'every': 1, 'momentum': 0.5, 'lr': 0.5}",
                     EXPONENTIAL, train_from_zero};
    const node *nodes = nodes_run(&plan, 1);
    assert_false(nodes_are_identical(nodes));
    assert_float_equal(nodes_mean(nodes, 77), -RATE * 6 * MEAN_GRADIENT * (1.5 + 1.75) / 2, 1e-5);
    assert_int_equal(nodes[3].progress.outer_steps, 0);
}

static void serve_after_finishing(node *self)
{
    static float finished[NODES][WEIGHTS];
    take_steps(self, steps);
    rumor_stepper_finish(self->stepper);
    drain(self);
    memcpy(finished[self->rank], self->weights, sizeof self->weights);
    while (rumor_stepper_duty(self->stepper) == RUMOR_DUTY_MIX) {
        NODE_OK(rumor_stepper_start_round(self->stepper, NULL, &err));
        drain(self);
    }
    for (size_t i = 0; i < WEIGHTS; i++) {
        fake_require(self->weights[i] == finished[self->rank][i]);
    }
}

static void nodes_that_finish_together_keep_their_weights(void **state)
{
    (void)state;
    static const char *const cases[] = {
        "'algorithm': 'gossip'",
        "'algorithm': 'gossip', 'every': 4, 'fragments': 4, 'outer': {'kind': 'local', 'every': 1, "
        "'momentum': 0.5, 'lr': 1}",
    };
    steps = 6;
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        assert_false(nodes_are_identical(
            nodes_run(&(scenario){cases[i], EXPONENTIAL, serve_after_finishing}, i)));
    }
}

static void serve_a_node_that_trains_on(node *self)
{
    take_steps(self, self->rank == 0 ? STEPS : 1);
    rumor_stepper_finish(self->stepper);
    while (rumor_stepper_drain(self->stepper, NULL, NULL) == RUMOR_OK &&
           rumor_stepper_duty(self->stepper) == RUMOR_DUTY_MIX &&
           rumor_stepper_start_round(self->stepper, NULL, NULL) == RUMOR_OK) {
    }
}

static void finished_nodes_follow_one_that_trains_on(void **state)
{
    (void)state;
    const node *nodes = nodes_run(
        &(scenario){"'algorithm': 'gossip'", EXPONENTIAL, serve_a_node_that_trains_on}, 1);
    for (uint32_t rank = 1; rank < NODES; rank++) {
        assert_float_equal(nodes[rank].weights[9], nodes[0].weights[9], RATE / 2);
    }
}

enum { STALE_STEPS = 200, FAST_MS = 100, SLOW_MS = 400 };
static int64_t took_ms[NODES];
static uint64_t paths[NODES]; /* a hash of the steps and rounds that each went through */

static void run_beside_a_slow_rank(node *self)
{
    int64_t start_ms = fake_now_ms();
    paths[self->rank] = 0;
    for (uint32_t step = 0; step < STALE_STEPS;) {
        fake_sleep(self->rank == 0 ? SLOW_MS : FAST_MS);
        take_steps(self, 1);
        rumor_progress progress = rumor_channel_progress(self->kit.channel);
        self->jumps += progress.step > step + 1;
        step = progress.step;
        paths[self->rank] = (paths[self->rank] * 31 + step) * 31 + progress.round;
    }
    took_ms[self->rank] = fake_now_ms() - start_ms;
    /* As an idle node would, so that the others can end. */
    rumor_stepper_finish(self->stepper);
    while (rumor_stepper_duty(self->stepper) == RUMOR_DUTY_FOLLOW && node_step(self) == RUMOR_OK) {
    }
    while (rumor_stepper_drain(self->stepper, NULL, NULL) == RUMOR_OK &&
           rumor_stepper_duty(self->stepper) == RUMOR_DUTY_MIX &&
           rumor_stepper_start_round(self->stepper, NULL, NULL) == RUMOR_OK) {
    }
}

static void a_slow_node_skips_steps_as_one_and_holds_nobody_up(void **state)
{
    (void)state;
    static const char *const cases[] = {
        "'algorithm': 'gossip', 'staleness': 16",
        "'algorithm': 'gossip', 'staleness': 16, 'every': 4, 'fragments': 4, 'wire': 'bf16'",
    };
    static const graph_kind graphs[] = {EXPONENTIAL, TWO_GROUPS, TWO_SHARDED};
    for (size_t i = 0; i < RUMOR_COUNT(cases) * RUMOR_COUNT(graphs); i++) {
        scenario plan = {cases[i % 2], graphs[i / 2], run_beside_a_slow_rank};
        const node *nodes = nodes_run(&plan, i);
        assert_true(nodes[0].jumps > 5);
        /* On the fake clock. */
        assert_true(took_ms[3] < STALE_STEPS * SLOW_MS / 2);
        if (plan.graph != EXPONENTIAL) {
            assert_true(paths[0] == paths[1] && paths[2] == paths[3]);
        }
        if (plan.graph == TWO_GROUPS) {
            assert_memory_equal(nodes[0].weights, nodes[1].weights, sizeof nodes[0].weights);
            assert_memory_equal(nodes[2].weights, nodes[3].weights, sizeof nodes[0].weights);
        }
    }
}

#define TEST(name) cmocka_unit_test_teardown(name, nodes_teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(the_sum_is_kept),
        TEST(each_fragment_has_a_push_sum_weight_of_its_own),
        TEST(identical_nodes_stay_identical_and_no_wire_moves_them),
        TEST(eight_bits_bring_nodes_closer_than_one_of_their_levels),
        TEST(fragments_start_at_even_spaces_and_are_mixed_a_step_later),
        TEST(epochs_shorter_than_a_round_starve_no_fragment),
        TEST(an_exact_outer_step_takes_a_whole_round_of_fragments),
        TEST(the_mean_of_local_outer_steps_is_the_outer_step_of_the_mean),
        TEST(nodes_that_finish_together_keep_their_weights),
        TEST(finished_nodes_follow_one_that_trains_on),
        TEST(a_slow_node_skips_steps_as_one_and_holds_nobody_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
