/* A node with old weights drags nobody back, and takes its peers'. */
#include <math.h>

#include "common/macros.h"
#include "tests/unit/check.h"
#include "tests/unit/methods/nodes.h"

static const float OLD = -8;

static unsigned listeners; /* a bit for each rank */
static uint32_t steps;

static bool is_listener(uint32_t rank)
{
    return (listeners >> rank & 1) != 0;
}

/* Speakers all hold the same weights, and every node has the same gradient. */
static void start_listening(node *self)
{
    rumor_exchange *exchange = rumor_stepper_exchange(self->stepper);
    for (size_t i = 0; i < WEIGHTS; i++) {
        self->weights[i] = node_first_weight(0, i);
        self->gradients[i] = 1;
    }
    if (self->sync.outer_every > 0) {
        NODE_OK(rumor_engine_export(self->kit.optimizer, NULL,
                                    rumor_engine_anchor(self->kit.optimizer), 1, NULL, &err));
    }
    /* A group's members enter an epoch with the same weights. */
    bool is_grouped = rumor_channel_assignment(self->kit.channel)->group->size > 1;
    bool is_old = is_listener(self->rank) || (is_grouped && is_listener(self->rank ^ 1));
    self->buffer = is_old ? OLD : 1;
    for (size_t i = 0; is_old && i < WEIGHTS; i++) {
        self->weights[i] += OLD;
    }
    rumor_exchange_set_state(
        exchange, (rumor_exchange_state){.weight = 1, .listens = is_listener(self->rank)});
}

static void train(node *self)
{
    for (uint32_t i = 0; i < steps; i++) {
        fake_require(node_step(self) == RUMOR_OK);
    }
    NODE_OK(rumor_stepper_drain(self->stepper, NULL, &err));
}

static void listen_and_train(node *self)
{
    start_listening(self);
    train(self);
}

static void assert_all_at(const node *nodes, double change, const char *name)
{
    for (uint32_t rank = 0; rank < NODES; rank++) {
        for (size_t i = 0; i < WEIGHTS; i++) {
            double moved = nodes[rank].weights[i] - node_first_weight(0, i);
            if (!(fabs(moved - change) < 1e-5)) {
                FAIL("%s, listeners %#x: weight %zu of rank %u moved by %g, not %g", name,
                     listeners, i, rank, moved, change);
            }
        }
        assert_false(nodes[rank].listens);
    }
}

static void all_end_as_if_no_weights_had_been_old(void **state)
{
    (void)state;
    static const char *const cases[] = {
        "'algorithm': 'gossip'",
        "'algorithm': 'gossip', 'staleness': 0",
        "'algorithm': 'gossip', 'every': 3, 'fragments': 3",
        "'algorithm': 'average', 'every': 2",
        "'algorithm': 'gossip', 'outer': {'kind': 'nesterov', 'every': 1, 'momentum': 0, 'lr': 1}",
    };
    nodes_have_buffers = true;
    steps = 12;
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        for (listeners = 1; listeners < (1U << NODES) - 1; listeners++) {
            const node *nodes =
                nodes_run(&(scenario){cases[i], EXPONENTIAL, listen_and_train}, listeners);
            assert_all_at(nodes, -RATE * steps, cases[i]);
            for (uint32_t rank = 0; rank < NODES; rank++) {
                assert_true(nodes[rank].buffer == 1);
            }
        }
    }
}

static void a_group_listens_if_any_member_does(void **state)
{
    (void)state;
    static const char *const cases[] = {"'algorithm': 'gossip'", "'algorithm': 'average'"};
    steps = 3;
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        for (listeners = 1; listeners < 4; listeners++) {
            assert_all_at(nodes_run(&(scenario){cases[i], TWO_GROUPS, listen_and_train}, i),
                          -RATE * steps, cases[i]);
        }
    }
}

static void listen_after_finishing(node *self)
{
    start_listening(self);
    rumor_stepper_finish(self->stepper);
    fake_require(node_step(self) == RUMOR_OK);
    NODE_OK(rumor_stepper_start_round(self->stepper, NULL, &err));
    NODE_OK(rumor_stepper_drain(self->stepper, NULL, &err));
}

static void so_does_one_that_has_finished(void **state)
{
    (void)state;
    scenario plan = {"'algorithm': 'gossip'", TWO_GROUPS, listen_after_finishing};
    for (listeners = 1; listeners < 4; listeners++) {
        const node *nodes = nodes_run(&plan, listeners);
        assert_all_at(nodes, 0, plan.sync);
        assert_memory_equal(nodes[0].weights, nodes[1].weights, sizeof nodes[0].weights);
    }
}

static void a_listeners_jump_is_no_progress_for_its_local_outer_step(void **state)
{
    (void)state;
    scenario plan = {"'algorithm': 'gossip', 'staleness': 0, 'outer': {'kind': 'local', 'every': "
                     "1, 'momentum': 0.5, 'lr': 1}",
                     EXPONENTIAL, listen_and_train};
    listeners = 0;
    steps = 6;
    float expected = nodes_run(&plan, 1)[0].weights[3];
    listeners = 1;
    /* It has missed one step's momentum. */
    assert_float_equal(nodes_run(&plan, 1)[0].weights[3], expected, RATE);
}

static void it_listens_until_its_last_fragment_is_replaced(void **state)
{
    (void)state;
    listeners = 1;
    for (steps = 1; steps <= 3; steps++) {
        scenario plan = {"'algorithm': 'gossip', 'every': 3, 'fragments': 3", EXPONENTIAL,
                         listen_and_train};
        assert_int_equal(nodes_run(&plan, steps)[0].listens, steps < 3);
    }
}

static void listen_through_a_new_epoch(node *self)
{
    start_listening(self);
    rumor_exchange_set_state(rumor_stepper_exchange(self->stepper),
                             (rumor_exchange_state){.weight = 1});
    fake_sleep(500);
    node_end_epoch(self);
    node_enter(self, 2);
    train(self);
}

static void only_new_weights_end_the_listening(void **state)
{
    (void)state;
    listeners = 2;
    steps = 2;
    scenario plan = {"'algorithm': 'gossip'", EXPONENTIAL, listen_through_a_new_epoch};
    assert_all_at(nodes_run(&plan, 1), -RATE * steps, plan.sync);
}

static void listen_with_own_weights(node *self)
{
    memset(self->gradients, 0, sizeof self->gradients);
    rumor_exchange_set_state(rumor_stepper_exchange(self->stepper),
                             (rumor_exchange_state){.weight = 1, .listens = true});
    train(self);
}

static void where_all_listen_nobody_does(void **state)
{
    (void)state;
    static const char *const cases[] = {"'algorithm': 'gossip'", "'algorithm': 'average'"};
    steps = 10;
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        const node *nodes =
            nodes_run(&(scenario){cases[i], EXPONENTIAL, listen_with_own_weights}, i);
        assert_true(nodes_are_identical(nodes));
        assert_float_equal(nodes[0].weights[5], nodes_first_mean(5), 1e-6);
        assert_false(nodes[0].listens);
    }
}

#define TEST(name) cmocka_unit_test_teardown(name, nodes_teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(all_end_as_if_no_weights_had_been_old),
        TEST(a_group_listens_if_any_member_does),
        TEST(so_does_one_that_has_finished),
        TEST(a_listeners_jump_is_no_progress_for_its_local_outer_step),
        TEST(it_listens_until_its_last_fragment_is_replaced),
        TEST(only_new_weights_end_the_listening),
        TEST(where_all_listen_nobody_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
