/* Each way to average, taken step by step on four nodes. */
#include <math.h>

#include "common/macros.h"
#include "tests/unit/check.h"
#include "tests/unit/methods/nodes.h"

enum { STEPS = 12 };
static const double MEAN_GRADIENT = 2.5;

static void take_steps(node *self, uint32_t steps)
{
    for (uint32_t i = 0; i < steps; i++) {
        fake_require(node_step(self) == RUMOR_OK);
    }
}

static void train(node *self)
{
    take_steps(self, STEPS);
}

static void train_and_drain(node *self)
{
    train(self);
    NODE_OK(rumor_stepper_drain(self->stepper, NULL, &err));
}

static void assert_mean_moved_by(const node *nodes, double change, const char *name)
{
    for (size_t i = 0; i < WEIGHTS; i++) {
        if (fabs(nodes_mean(nodes, i) - nodes_first_mean(i) - change) > 1e-5) {
            FAIL("%s: the mean of weight %zu moved by %g, not %g", name, i,
                 nodes_mean(nodes, i) - nodes_first_mean(i), change);
        }
    }
}

static void the_mean_of_every_method_moves_by_the_mean_gradient(void **state)
{
    (void)state;
    for (size_t i = 0; i < rumor_method_count; i++) {
        rumor_arena arena = {0};
        const char *sync = rumor_arena_printf(&arena, "'algorithm': '%s'", rumor_methods[i].name);
        const node *nodes = nodes_run(&(scenario){sync, EXPONENTIAL, train_and_drain}, i);
        assert_mean_moved_by(nodes, -RATE * STEPS * MEAN_GRADIENT, sync);
        assert_int_equal(nodes[1].progress.step, STEPS);
        assert_int_equal(nodes[1].progress.round, STEPS);
        rumor_arena_free(&arena);
    }
}

static void gossip_keeps_the_sum_on_any_wire_and_graph(void **state)
{
    (void)state;
    static const struct {
        const char *sync;
        graph_kind graph;
        uint32_t rounds;
    } cases[] = {
        {"'algorithm': 'gossip', 'staleness': 0", EXPONENTIAL, STEPS},
        {"'algorithm': 'gossip', 'every': 5", EXPONENTIAL, 2},
        {"'algorithm': 'gossip', 'wire': 'bf16'", EXPONENTIAL, STEPS},
        {"'algorithm': 'gossip', 'wire': 'fp16', 'every': 3", LOPSIDED, 4},
        {"'algorithm': 'gossip', 'staleness': 0", LOPSIDED, STEPS},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        const node *nodes =
            nodes_run(&(scenario){cases[i].sync, cases[i].graph, train_and_drain}, i);
        assert_mean_moved_by(nodes, -RATE * STEPS * MEAN_GRADIENT, cases[i].sync);
        assert_int_equal(nodes[2].progress.round, cases[i].rounds);
        assert_int_equal(nodes[2].push_sum_weight != 1, cases[i].graph == LOPSIDED);
    }
}

static void mix_twice(node *self)
{
    memset(self->gradients, 0, sizeof self->gradients);
    take_steps(self, 2);
}

static void a_period_of_synchronous_gossip_is_the_exact_mean(void **state)
{
    (void)state;
    const node *nodes =
        nodes_run(&(scenario){"'algorithm': 'gossip', 'staleness': 0", EXPONENTIAL, mix_twice}, 1);
    assert_true(nodes_are_identical(nodes));
    assert_mean_moved_by(nodes, 0, "gossip");
}

static void average_makes_nodes_identical_only_at_its_rounds(void **state)
{
    (void)state;
    assert_true(nodes_are_identical(
        nodes_run(&(scenario){"'algorithm': 'average', 'every': 4", EXPONENTIAL, train}, 1)));
    assert_false(nodes_are_identical(
        nodes_run(&(scenario){"'algorithm': 'average', 'every': 5", EXPONENTIAL, train}, 1)));
}

static void allreduce_brings_nodes_together_and_gives_them_the_same_update(void **state)
{
    (void)state;
    const node *nodes = nodes_run(&(scenario){"'algorithm': 'allreduce'", EXPONENTIAL, train}, 1);
    assert_true(nodes_are_identical(nodes));
    assert_true(nodes[0].weights[WEIGHTS - 1] ==
                nodes_first_mean(WEIGHTS - 1) - RATE * STEPS * MEAN_GRADIENT);
}

static void train_from_zero(node *self)
{
    memset(self->weights, 0, sizeof self->weights);
    NODE_OK(rumor_engine_export(self->kit.optimizer, NULL, rumor_engine_anchor(self->kit.optimizer),
                                1, NULL, &err));
    train(self);
}

static void an_outer_step_follows_its_rule_under_either_method(void **state)
{
    (void)state;
    static const char *const cases[] = {
        "'algorithm': 'average', 'every': 6, 'outer': {'kind': 'nesterov', 'every': 1, 'momentum': "
        "0.5, 'lr': 0.5}",
        "'algorithm': 'gossip', 'every': 2, 'outer': {'kind': 'nesterov', 'every': 3, 'momentum': "
        "0.5, 'lr': 0.5}",
    };
    /* The momentum is D and then 1.5 D, and each outer step is (D + momentum / 2) / 2. */
    double gap = RATE * 6 * MEAN_GRADIENT;
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        const node *nodes = nodes_run(&(scenario){cases[i], EXPONENTIAL, train_from_zero}, i);
        assert_true(nodes_are_identical(nodes));
        assert_float_equal(nodes[0].weights[77], -gap * (1.5 + 1.75) / 2, 1e-5);
        assert_int_equal(nodes[3].progress.outer_steps, 2);
    }
}

static void train_through_a_new_epoch(node *self)
{
    take_steps(self, 3);
    fake_sleep(500);
    node_end_epoch(self);
    bool steps_alone = !self->sync.needs_peers;
    fake_require(rumor_stepper_may_step_alone(self->stepper) == steps_alone);
    uint32_t round = rumor_channel_progress(self->kit.channel).round;
    fake_require(node_step(self) == (steps_alone ? RUMOR_OK : RUMOR_INTERRUPTED));
    fake_require(rumor_channel_progress(self->kit.channel).round == round);
    fake_require(rumor_exchange_get_state(rumor_stepper_exchange(self->stepper)).round_pending ==
                 steps_alone);
    node_enter(self, 2);
    take_steps(self, STEPS - 3 - steps_alone);
    NODE_OK(rumor_stepper_drain(self->stepper, NULL, &err));
}

static void a_new_epoch_loses_no_step_and_takes_up_the_pending_round(void **state)
{
    (void)state;
    static const struct {
        const char *sync;
        uint32_t rounds;
    } cases[] = {{"'algorithm': 'gossip'", STEPS - 1},
                 {"'algorithm': 'average'", STEPS},
                 {"'algorithm': 'allreduce'", STEPS}};
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        const node *nodes =
            nodes_run(&(scenario){cases[i].sync, EXPONENTIAL, train_through_a_new_epoch}, i);
        assert_mean_moved_by(nodes, -RATE * STEPS * MEAN_GRADIENT, cases[i].sync);
        assert_int_equal(nodes[0].progress.step, STEPS);
        assert_int_equal(nodes[0].progress.round, cases[i].rounds);
    }
}

/* A node that rests and then exits interrupts the others, as the final mean's epoch would. */
static void finish_unevenly(node *self)
{
    take_steps(self, self->rank == 2 ? STEPS : self->rank);
    rumor_stepper_finish(self->stepper);
    rumor_status status = RUMOR_OK;
    while (status == RUMOR_OK && rumor_stepper_duty(self->stepper) != RUMOR_DUTY_NONE) {
        if (rumor_stepper_duty(self->stepper) == RUMOR_DUTY_FOLLOW) {
            status = node_step(self);
        } else if ((status = rumor_stepper_drain(self->stepper, NULL, NULL)) == RUMOR_OK &&
                   rumor_stepper_duty(self->stepper) == RUMOR_DUTY_MIX) {
            status = rumor_stepper_start_round(self->stepper, NULL, NULL);
        }
    }
    fake_require(status == RUMOR_OK || status == RUMOR_INTERRUPTED);
}

static void finished_nodes_serve_until_the_last_has_finished_and_then_rest(void **state)
{
    (void)state;
    static const char *const cases[] = {"'algorithm': 'gossip'", "'algorithm': 'average'",
                                        "'algorithm': 'allreduce'"};
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        const node *nodes = nodes_run(&(scenario){cases[i], EXPONENTIAL, finish_unevenly}, i);
        assert_int_equal(nodes[2].progress.step, STEPS);
        assert_in_range(nodes[0].progress.round, STEPS, STEPS + 4 * NODES);
    }
}

static void run_ahead_of_a_slow_node(node *self)
{
    while (rumor_channel_progress(self->kit.channel).step < 100) {
        uint32_t step = rumor_channel_progress(self->kit.channel).step;
        fake_sleep(self->rank == 0 ? 200 : 50);
        fake_require(node_step(self) == RUMOR_OK);
        self->jumps += rumor_channel_progress(self->kit.channel).step > step + 1;
    }
}

static void above_a_staleness_of_one_a_slow_node_skips_steps(void **state)
{
    (void)state;
    const node *nodes = nodes_run(
        &(scenario){"'algorithm': 'gossip', 'staleness': 8", EXPONENTIAL, run_ahead_of_a_slow_node},
        1);
    assert_true(nodes[0].jumps > 5);
    assert_true(nodes[1].progress.round < 50);
}

#define TEST(name) cmocka_unit_test_teardown(name, nodes_teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(the_mean_of_every_method_moves_by_the_mean_gradient),
        TEST(gossip_keeps_the_sum_on_any_wire_and_graph),
        TEST(a_period_of_synchronous_gossip_is_the_exact_mean),
        TEST(average_makes_nodes_identical_only_at_its_rounds),
        TEST(allreduce_brings_nodes_together_and_gives_them_the_same_update),
        TEST(an_outer_step_follows_its_rule_under_either_method),
        TEST(a_new_epoch_loses_no_step_and_takes_up_the_pending_round),
        TEST(finished_nodes_serve_until_the_last_has_finished_and_then_rest),
        TEST(above_a_staleness_of_one_a_slow_node_skips_steps),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
