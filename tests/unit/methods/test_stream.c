/* `stream` on four nodes, with seeded delays, late nodes and epochs that end in mid-flight.
 *
 * Every node notes the sum of its own updates. With an outer rate of 1 and no momentum, the mean of
 * the weights must have moved by the mean of those sums, whatever was in flight or left out. */
#include <math.h>
#include <stdio.h>
#include <xxhash.h>

#include "common/macros.h"
#include "common/random.h"
#include "tests/unit/check.h"
#include "tests/unit/methods/nodes.h"

enum { STEP_MS = 40, MOST_FLIGHTS = 256, LAST = NODES - 1 };

typedef struct {
    double moved[WEIGHTS];          /* by its own updates */
    float unshared;                 /* the largest gap between a weight and its anchor */
    uint64_t anchors[MOST_FLIGHTS]; /* their hashes by outer step, or 0 */
    uint32_t steps_taken;
    uint32_t quiet_step; /* from which its gradients are 0 */
    uint32_t caught_up;  /* flights, on entering an epoch */
    int64_t longest_ms;  /* of its calls for a step */
    int64_t end_ms;
    double disagreement;
    char fault[256];
} record;

static record records[NODES];
static uint32_t last_step;
static int64_t ending_ms;
static float poison;
static uint32_t edit_step;

static const char *stream(const char *wire, uint32_t every, uint32_t staleness, double momentum)
{
    static char text[256];
    snprintf(text, sizeof text,
             "'algorithm': 'stream', 'wire': '%s', 'every': %u, 'staleness': %u, "
             "'outer': {'kind': 'nesterov', 'every': 1, 'lr': 1, 'momentum': %g}",
             wire, every, staleness, momentum);
    return text;
}

static const node *run(const char *sync, void (*work)(node *), uint32_t steps, uint64_t seed)
{
    memset(records, 0, sizeof records);
    last_step = steps;
    return nodes_run(&(scenario){.sync = sync, .work = work}, seed);
}

static rumor_progress progress_of(const node *self)
{
    return rumor_channel_progress(self->kit.channel);
}

static void start_from_zero(node *self)
{
    records[self->rank].quiet_step = UINT32_MAX;
    memset(self->weights, 0, sizeof self->weights);
    NODE_OK(rumor_engine_export(self->kit.optimizer, NULL, rumor_engine_anchor(self->kit.optimizer),
                                1, NULL, &err));
}

static void take_notes(node *self)
{
    record *notes = &records[self->rank];
    const rumor_engine_layout *layout = self->kit.layout;
    const float *anchor = rumor_engine_anchor(self->kit.optimizer);
    uint32_t landed = progress_of(self).outer_steps;
    fake_require(landed < MOST_FLIGHTS);
    notes->anchors[landed] = XXH3_64bits(anchor, layout->flat_count * sizeof *anchor);
    notes->unshared = 0;
    for (size_t i = 0; i < WEIGHTS; i++) {
        size_t at = i < FIRST_TENSOR ? i : layout->tensors[1].flat_begin + i - FIRST_TENSOR;
        fake_require(fabsf(anchor[at]) < 100);
        notes->unshared = fmaxf(notes->unshared, fabsf(self->weights[i] - anchor[at]));
    }
    notes->end_ms = fake_now_ms();
}

/* With gradients between -1 and 1 that no other step has. */
static void take_step(node *self, int64_t work_ms)
{
    record *notes = &records[self->rank];
    uint64_t seed = (uint64_t)self->rank << 32 | notes->steps_taken;
    bool learns = progress_of(self).step < notes->quiet_step;
    for (size_t i = 0; i < WEIGHTS; i++) {
        self->gradients[i] = learns ? (float)rumor_random_below(&seed, 256) / 128 - 1 : 0;
        notes->moved[i] -= RATE * self->gradients[i];
    }
    fake_sleep(work_ms);
    int64_t since_ms = fake_now_ms();
    fake_require(node_step(self) == RUMOR_OK);
    notes->longest_ms = RUMOR_MAX(notes->longest_ms, fake_now_ms() - since_ms);
    notes->steps_taken++;
    take_notes(self);
}

static void finish(node *self)
{
    rumor_stepper_finish(self->stepper);
    while (rumor_stepper_duty(self->stepper) == RUMOR_DUTY_MIX) {
        NODE_OK(rumor_stepper_drain(self->stepper, NULL, &err));
        NODE_OK(rumor_stepper_start_round(self->stepper, NULL, &err));
        take_notes(self);
    }
}

static void train_on(node *self, int64_t work_ms, uint32_t jitter_ms)
{
    while (progress_of(self).step < last_step) {
        take_step(self, work_ms + fake_below(jitter_ms + 1));
    }
    finish(self);
}

static void assert_anchors_are_identical(const node *nodes, uint32_t count)
{
    for (uint32_t rank = 1; rank < count; rank++) {
        assert_int_equal(nodes[rank].progress.outer_steps, nodes[0].progress.outer_steps);
        for (uint32_t i = 0; i < MOST_FLIGHTS; i++) {
            uint64_t own = records[rank].anchors[i];
            assert_true(!own || !records[0].anchors[i] || own == records[0].anchors[i]);
        }
        assert_true(records[rank].anchors[nodes[0].progress.outer_steps] != 0);
    }
}

/* How far the mean of the weights is, at worst, from where the nodes' own updates put it. */
static double lost_from_the_mean(const node *nodes)
{
    double most = 0;
    for (size_t i = 0; i < WEIGHTS; i++) {
        double gap = 0;
        for (uint32_t rank = 0; rank < NODES; rank++) {
            gap += nodes[rank].weights[i] - records[rank].moved[i];
        }
        most = fmax(most, fabs(gap) / NODES);
    }
    return most;
}

static void train_unevenly(node *self)
{
    start_from_zero(self);
    train_on(self, STEP_MS / 4, 2 * STEP_MS);
}

static void anchors_stay_identical_whoever_is_late(void **state)
{
    (void)state;
    for (uint32_t seed = 0; seed < 15; seed++) {
        const char *sync =
            stream(rumor_wires[seed % rumor_wire_count].name, 1 + seed % 6, 2 + seed % 7, 0.5);
        const node *nodes = run(sync, train_unevenly, 30, seed);
        assert_anchors_are_identical(nodes, NODES);
        assert_true(nodes[0].progress.outer_steps >= 8);
    }
}

/* An owner keeps back what rounding left out of its last mean, and no more however long the run. */
static void the_sum_is_kept_on_every_wire(void **state)
{
    (void)state;
    static const struct {
        const char *wire;
        double bound;
    } cases[] = {{"fp32", 1e-5}, {"fp16", 3e-4}, {"bf16", 2e-3}, {"int8", 3e-3}, {"int4", 0.05}};
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        const node *nodes = run(stream(cases[i].wire, 2, i % 2, 0), train_unevenly, 60, i);
        assert_anchors_are_identical(nodes, NODES);
        assert_int_equal(nodes[0].progress.outer_steps, 60);
        assert_int_equal(nodes[0].progress.round, 30);
        if (lost_from_the_mean(nodes) > cases[i].bound) {
            FAIL("on %s the mean is %g off", cases[i].wire, lost_from_the_mean(nodes));
        }
    }
}

static uint64_t hash_of(const node *nodes)
{
    return XXH3_64bits(nodes[LAST].weights, sizeof nodes[LAST].weights);
}

static void up_to_a_staleness_of_one_timing_changes_no_bit(void **state)
{
    (void)state;
    for (uint32_t staleness = 0; staleness < 2; staleness++) {
        const char *sync = stream("int4", 3, staleness, 0.5);
        uint64_t first = hash_of(run(sync, train_unevenly, 12, 1));
        assert_int_equal(hash_of(run(sync, train_unevenly, 12, 2)), first);
    }
}

/* As the coordinator would, with the first `size` nodes. `shares` may be NULL. */
static void enter_anew(node *self, uint32_t size, double *shares)
{
    uint32_t epoch = rumor_channel_epoch(self->kit.channel) + 1;
    Rumor__V1__Assignment *assignment = fake_assignment(&self->arena, epoch, size, self->rank);
    assignment->nodes->n_link_shares = shares ? size : 0;
    assignment->nodes->link_shares = shares;
    node_end_epoch(self);
    fake_require(fake_link_enter(self->control.seat.link, assignment));
    self->control.epoch = epoch;
    self->control.assignment = assignment;
    uint32_t landed = progress_of(self).outer_steps;
    NODE_OK(rumor_channel_enter(self->kit.channel, epoch, &err));
    NODE_OK(rumor_stepper_enter(self->stepper, NULL, &err));
    NODE_OK(rumor_channel_open(self->kit.channel, NULL, &err));
    NODE_OK(rumor_stepper_begin(self->stepper, NULL, &err));
    records[self->rank].caught_up += progress_of(self).outer_steps - landed;
    take_notes(self);
}

static void train_until_the_epoch_ends(node *self)
{
    start_from_zero(self);
    while (fake_now_ms() < ending_ms && rumor_channel_is_open(self->kit.channel)) {
        take_step(self, 1 + fake_below(2 * STEP_MS));
    }
}

static void train_through_a_new_epoch(node *self)
{
    train_until_the_epoch_ends(self);
    enter_anew(self, NODES, NULL);
    /* They finish together, since one that has finished weighs nothing. */
    for (uint32_t i = 0; i < last_step; i++) {
        take_step(self, STEP_MS);
    }
    finish(self);
}

static void an_epoch_that_ends_in_mid_flight_costs_no_copy_and_no_progress(void **state)
{
    (void)state;
    uint32_t caught_up = 0;
    for (uint32_t seed = 0; seed < 12; seed++) {
        ending_ms = 1200 + 17 * seed;
        const node *nodes = run(stream("fp32", 3, 1, 0), train_through_a_new_epoch, 5, seed);
        assert_anchors_are_identical(nodes, NODES);
        for (uint32_t rank = 0; rank < NODES; rank++) {
            caught_up += records[rank].caught_up;
        }
        assert_true(lost_from_the_mean(nodes) < 1e-5);
    }
    assert_true(caught_up >= 4);
}

static void lose_the_last_node(node *self)
{
    train_until_the_epoch_ends(self);
    if (self->rank == LAST) {
        node_end_epoch(self);
        return;
    }
    enter_anew(self, NODES - 1, NULL);
    records[self->rank].quiet_step = 20;
    train_on(self, STEP_MS, 0);
}

static void the_others_take_over_a_lost_owners_slices(void **state)
{
    (void)state;
    uint32_t caught_up = 0;
    for (uint32_t seed = 0; seed < 8; seed++) {
        ending_ms = 1300 + 23 * seed;
        const node *nodes = run(stream("int4", 3, 8, 0), lose_the_last_node, 50, seed);
        assert_anchors_are_identical(nodes, NODES - 1);
        for (uint32_t rank = 0; rank < LAST; rank++) {
            caught_up += records[rank].caught_up;
            assert_true(records[rank].unshared < 1e-4);
        }
    }
    assert_true(caught_up >= 4);
}

/* Only the last node learns, in one step that ends when the others are far ahead. */
static void be_late_once(node *self)
{
    start_from_zero(self);
    records[self->rank].quiet_step = 0;
    while (self->rank == LAST && progress_of(self).step < 5) {
        take_step(self, STEP_MS);
    }
    if (self->rank == LAST) {
        records[LAST].quiet_step = UINT32_MAX;
        take_step(self, 12 * STEP_MS);
        records[LAST].quiet_step = 0;
    }
    train_on(self, STEP_MS, 0);
}

static void nobody_waits_for_a_late_node_and_its_change_comes_later(void **state)
{
    (void)state;
    const node *nodes = run(stream("int8", 4, 8, 0), be_late_once, 40, 1);
    assert_anchors_are_identical(nodes, NODES);
    assert_int_equal(records[0].longest_ms, 0);
    assert_int_equal(records[0].steps_taken, 40);
    assert_in_range(records[LAST].steps_taken, 28, 32);
    /* It weighs less for the steps that it skipped. */
    for (size_t i = 0; i < WEIGHTS; i++) {
        double moved = records[LAST].moved[i];
        double share = nodes[0].weights[i] / moved;
        assert_true(fabs(moved) < RATE / 2 || (share > 0.05 && share < 0.26));
    }
    assert_true(records[LAST].unshared < 1e-4);
}

static void be_absent(node *self)
{
    start_from_zero(self);
    take_step(self, STEP_MS);
    if (self->rank == LAST) {
        take_step(self, 100 * STEP_MS);
    }
    train_on(self, STEP_MS, 0);
}

static void the_others_run_only_so_far_ahead_of_an_absent_node(void **state)
{
    (void)state;
    const node *nodes = run(stream("int4", 4, 4, 0), be_absent, 40, 1);
    assert_anchors_are_identical(nodes, NODES);
    /* Twice the staleness in means that it keeps, and the staleness in steps after those. */
    assert_in_range(records[0].longest_ms, 85 * STEP_MS, 92 * STEP_MS);
}

static void train_with_a_slow_node(node *self)
{
    start_from_zero(self);
    records[self->rank].quiet_step = 40;
    train_on(self, self->rank == LAST ? 4 * STEP_MS : STEP_MS, 0);
}

static void a_slow_node_skips_steps_and_still_shares_every_fragment(void **state)
{
    (void)state;
    for (uint32_t every = 1; every <= 4; every++) {
        const node *nodes = run(stream("fp32", every, 8, 0), train_with_a_slow_node, 80, every);
        assert_anchors_are_identical(nodes, NODES);
        assert_int_equal(records[0].steps_taken, 80);
        assert_int_equal(records[0].longest_ms, 0);
        assert_in_range(records[LAST].steps_taken, 20, 24);
        assert_true(records[LAST].unshared < 1e-4);
    }
}

static void pull_steadily(node *self)
{
    start_from_zero(self);
    for (size_t i = 0; i < WEIGHTS; i++) {
        self->gradients[i] = -1;
    }
    while (progress_of(self).step < last_step) {
        fake_sleep(self->rank == LAST ? 4 * STEP_MS : STEP_MS);
        fake_require(node_step(self) == RUMOR_OK);
    }
    finish(self);
}

/* Unweighed, the slow node's short changes would hold the anchor back to 0.81. */
static void nodes_are_weighed_by_the_steps_that_they_take(void **state)
{
    (void)state;
    const node *nodes = run(stream("fp32", 4, 8, 0), pull_steadily, 200, 1);
    assert_float_equal(nodes[0].weights[0] / (RATE * 200), (3 + 0.25 * 0.25) / 3.25, 0.015);
}

static void train_on_slow_links(node *self)
{
    fake_network.copy_ms = 5 * STEP_MS;
    start_from_zero(self);
    train_on(self, STEP_MS, 0);
}

static void steps_wait_for_links_that_cannot_keep_up(void **state)
{
    (void)state;
    const node *nodes = run(stream("int4", 4, 4, 0), train_on_slow_links, 40, 1);
    assert_anchors_are_identical(nodes, NODES);
    assert_true(records[0].longest_ms > STEP_MS);
    assert_in_range(nodes[0].progress.outer_steps, 40 / 4, 30);
}

static void train_with_a_thin_link(node *self)
{
    static double shares[NODES] = {3, 1, 2, 0};
    start_from_zero(self);
    enter_anew(self, NODES, shares);
    train_on(self, STEP_MS, 0);
    /* One that owns nothing sends the model once a round, and its headers. */
    double models = (double)rumor_link_total_sent(self->control.seat.link) /
                    (double)(self->kit.layout->flat_count * sizeof(float));
    fake_require(fabs(models / (last_step + 1) - (1 + 2 * shares[self->rank] / 6)) < 0.1);
}

static void nodes_own_as_much_as_their_links_can_carry(void **state)
{
    (void)state;
    const node *nodes = run(stream("fp32", 1, 1, 0), train_with_a_thin_link, 40, 1);
    assert_anchors_are_identical(nodes, NODES);
    assert_true(lost_from_the_mean(nodes) < 1e-5);
}

static void go_bad(node *self)
{
    start_from_zero(self);
    while (progress_of(self).step < last_step && rumor_channel_is_open(self->kit.channel)) {
        if (self->rank == LAST && progress_of(self).step == 5) {
            self->weights[7] = poison;
        }
        fake_sleep(STEP_MS);
        (void)node_step(self);
        take_notes(self);
    }
    const char *fault = rumor_guard_fault(self->kit.guard);
    snprintf(records[self->rank].fault, sizeof records->fault, "%s", fault ? fault : "");
    /* Its peers would hear of that from the coordinator. */
    fake_sleep(10 * STEP_MS);
    node_end_epoch(self);
}

/* take_notes looks at every anchor. */
static void bad_weights_are_given_up_and_reach_no_anchor(void **state)
{
    (void)state;
    static const struct {
        float poison;
        const char *fault;
    } cases[] = {{NAN, "not finite"}, {INFINITY, "not finite"}, {1e6F, "ran away"}};
    for (size_t i = 0; i < 2 * RUMOR_COUNT(cases); i++) {
        poison = cases[i / 2].poison;
        run(stream("int8", 2, i % 2 ? 8 : 1, 0), go_bad, 20, i);
        assert_non_null(strstr(records[LAST].fault, cases[i / 2].fault));
        assert_string_equal(records[0].fault, "");
    }
}

static float loaded_weight(size_t index)
{
    return 20 * sinf((float)index);
}

/* Updates of about 0.0025, and at one step the same other weights on all nodes. */
static void load_other_weights(node *self)
{
    start_from_zero(self);
    uint64_t seed = self->rank;
    for (uint32_t step = 0; step < last_step; step++) {
        for (size_t i = 0; i < WEIGHTS; i++) {
            self->weights[i] = step == edit_step ? loaded_weight(i) : self->weights[i];
            self->gradients[i] = ((float)rumor_random_below(&seed, 257) / 128 - 1) / 100;
        }
        fake_sleep(1 + fake_below(2 * STEP_MS));
        fake_require(node_step(self) == RUMOR_OK);
        if (step == edit_step + 1 && ending_ms > 0) {
            enter_anew(self, NODES, (double[NODES]){3, 1, 2, 0});
        }
    }
    finish(self);
}

static void weights_that_a_script_loads_are_not_carried_further(void **state)
{
    (void)state;
    for (uint32_t seed = 0; seed < 12; seed++) {
        edit_step = seed % 2 ? 10 : 0;
        /* Owners forget what they have rounded off when an epoch ends, so those round little. */
        ending_ms = seed >= 4;
        const char *sync = stream(seed < 2 ? "int4" : seed < 4 ? "int8" : "fp16", 3, 1, 0.5);
        const node *nodes = run(sync, load_other_weights, 40, seed);
        assert_anchors_are_identical(nodes, NODES);
        for (size_t i = 0; i < WEIGHTS; i++) {
            assert_float_equal(nodes[LAST].weights[i], loaded_weight(i), 0.05);
        }
    }
}

static void steady_changes_keep_their_momentum(void **state)
{
    (void)state;
    const node *nodes = run(stream("int4", 4, 1, 0.5), pull_steadily, 200, 1);
    assert_float_equal(nodes[0].weights[0] / (RATE * 200), 1, 0.04);
}

/* From weights of 1, two nodes move up and two down by RATE in each step. */
static void pull_apart(node *self)
{
    for (size_t i = 0; i < WEIGHTS; i++) {
        self->weights[i] = 1;
        self->gradients[i] = self->rank % 2 ? 1 : -1;
    }
    NODE_OK(rumor_engine_export(self->kit.optimizer, NULL, rumor_engine_anchor(self->kit.optimizer),
                                1, NULL, &err));
    rumor_step_report report = {0};
    while (progress_of(self).step < last_step) {
        NODE_OK(rumor_stepper_step(self->stepper, NULL, &report, &err));
    }
    records[self->rank].disagreement = report.disagreement;
    finish(self);
}

static void a_step_reports_how_far_apart_the_nodes_are(void **state)
{
    (void)state;
    run(stream("int8", 2, 1, 0), pull_apart, 60, 1);
    /* After a round, two of a node's three peers are 4 * RATE away. */
    for (uint32_t rank = 0; rank < NODES; rank++) {
        assert_float_equal(records[rank].disagreement, 4 * RATE * sqrt(2.0 / 3), 0.01);
    }
}

#define TEST(name) cmocka_unit_test_teardown(name, nodes_teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(anchors_stay_identical_whoever_is_late),
        TEST(the_sum_is_kept_on_every_wire),
        TEST(up_to_a_staleness_of_one_timing_changes_no_bit),
        TEST(an_epoch_that_ends_in_mid_flight_costs_no_copy_and_no_progress),
        TEST(the_others_take_over_a_lost_owners_slices),
        TEST(nobody_waits_for_a_late_node_and_its_change_comes_later),
        TEST(the_others_run_only_so_far_ahead_of_an_absent_node),
        TEST(a_slow_node_skips_steps_and_still_shares_every_fragment),
        TEST(nodes_are_weighed_by_the_steps_that_they_take),
        TEST(steps_wait_for_links_that_cannot_keep_up),
        TEST(nodes_own_as_much_as_their_links_can_carry),
        TEST(bad_weights_are_given_up_and_reach_no_anchor),
        TEST(weights_that_a_script_loads_are_not_carried_further),
        TEST(steady_changes_keep_their_momentum),
        TEST(a_step_reports_how_far_apart_the_nodes_are),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
