/* `allreduce` on each wire, with gradients that are announced during the backward pass. The model
 * is large enough for several buckets, and its gradients are small whole numbers, so that exact
 * sums have one value in any order. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/macros.h"
#include "common/random.h"
#include "tests/unit/check.h"
#include "tests/unit/methods/nodes.h"
#include "worker/codec/codec.h"

enum { TENSORS = 7, MOST_STEPS = 64, FIRST_EARLY_STEP = 3 };
/* Of the values, in thousandths. One spans buckets, and none is a multiple of a block. */
static const size_t PARTS[TENSORS] = {400, 1, 150, 149, 0, 200, 100};
static const char *const WIRES[] = {"fp32", "bf16", "fp16", "int8", "int4"};

typedef struct {
    node *node;
    rumor_kit kit;
    rumor_stepper *stepper;
    rumor_gradients *shared;
    uint64_t counts[TENSORS];
    float *weights[TENSORS];
    float *gradients[TENSORS];
    void *bound[TENSORS];
    uint32_t step;
} replica;

static struct {
    const char *wire;
    uint64_t seed;
    uint32_t steps;
    unsigned announcers; /* a bit for each rank */
    bool lists_no_members;
    bool has_micro_batches; /* on rank 1 alone */
    uint32_t expected_steps;
    void (*program)(replica *self); /* a step's backward pass */
} given;

static struct {
    size_t count;
    float *weights[NODES];
    double *exact; /* what the weights would be without rounding */
    /* Of rank 0, in each step. */
    uint64_t early_bytes[MOST_STEPS], bytes[MOST_STEPS];
    uint64_t finishing_bytes;
} seen;

static bool is_exact(void)
{
    return strcmp(given.wire, "fp32") == 0;
}

static size_t tensor_size(size_t tensor)
{
    return PARTS[tensor] * (is_exact() ? 800 : 140) + 3;
}

static bool has_micro_batches(const replica *self)
{
    return given.has_micro_batches && self->node->rank == 1;
}

static void assemble(replica *self)
{
    static const char *const names[TENSORS] = {"a", "b", "c", "d", "e", "f", "g"};
    rumor_tensor tensors[TENSORS];
    float *weights = seen.weights[self->node->rank];
    for (size_t i = 0; i < TENSORS; weights += self->counts[i++]) {
        self->counts[i] = tensor_size(i);
        self->weights[i] = weights;
        self->gradients[i] = RUMOR_NEW(&self->node->arena, float, self->counts[i]);
        tensors[i] = (rumor_tensor){.size = sizeof(rumor_tensor),
                                    .name = names[i],
                                    .data = weights,
                                    .shape = &self->counts[i],
                                    .dims = 1};
    }
    rumor_optimizer_options options = {
        .size = sizeof options,
        .tensors = tensors,
        .tensor_count = TENSORS,
        .threads = 1,
        .micro_batches = has_micro_batches(self) ? 2 : 1,
        .description = "{\"kind\": \"sgd\", \"lr\": 0.015625, \"reduction\": \"sum\"}"};
    rumor_kit *kit = &self->kit;
    *kit = self->node->kit;
    NODE_OK(rumor_optimizer_create(&options, &kit->optimizer, &err));
    kit->layout = rumor_engine_describe(kit->optimizer);
    kit->guard = rumor_guard_create(&self->node->arena, kit->channel, kit->optimizer);
    NODE_OK(kit->device->ops->allocate(kit->device, kit->layout->flat_count * sizeof(float),
                                       (void **)&kit->flat, &err));
    NODE_OK(rumor_stepper_create(kit, NULL, NULL, &self->stepper, &err));
    self->shared = rumor_stepper_gradients(self->stepper);
    fake_require(rumor_gradients_overlap(self->shared) != has_micro_batches(self));
}

static void announce(replica *self, uint32_t tensor)
{
    if (given.announcers >> self->node->rank & 1U &&
        rumor_gradients_announce(self->shared, tensor, self->gradients[tensor])) {
        rumor_status status = rumor_gradients_advance(self->shared, NULL, NULL);
        fake_require(status == RUMOR_OK || status == RUMOR_INTERRUPTED);
    }
}

/* Odd ranks go through the tensors in an order of their own. `missing` gets no gradient. */
static void backward(replica *self, uint32_t missing)
{
    uint32_t rank = self->node->rank;
    for (uint32_t i = TENSORS; i-- > 0;) {
        uint32_t tensor = rank % 2 ? (i * rank + 2) % TENSORS : i;
        if (tensor == missing) {
            continue;
        }
        float *gradient = self->gradients[tensor];
        if (!self->bound[tensor]) {
            self->bound[tensor] = memset(gradient, 0, self->counts[tensor] * sizeof(float));
        }
        uint32_t shift = (uint32_t)given.seed + self->step * 77 + rank * 1001 + tensor;
        for (uint32_t k = 0; k < self->counts[tensor]; k++) {
            gradient[k] += (float)((k + shift) * 2654435761U >> 28) - 7;
        }
        announce(self, tensor);
        fake_sleep(30);
    }
}

static void collective(replica *self)
{
    double sum = 1;
    rumor_channel *channel = self->kit.channel;
    NODE_OK(rumor_gradients_make_way(self->shared, NULL, &err));
    NODE_OK(rumor_channel_reduce(channel, rumor_channel_assignment(channel)->replicas,
                                 &(rumor_reduce_part){RUMOR_SUM_HOST_DOUBLES, &sum, 1}, 1, NULL,
                                 &err));
    fake_require(sum == NODES);
}

static void book_exact_step(const replica *self)
{
    double *exact = seen.exact;
    for (size_t i = 0; i < TENSORS; exact += self->counts[i++]) {
        for (size_t k = 0; self->bound[i] && k < self->counts[i]; k++) {
            exact[k] -= 0.0625 * self->gradients[i][k] / NODES;
        }
    }
}

static void check_reduced(replica *self)
{
    rumor_range range = rumor_engine_chunks(self->kit.optimizer, 3, 1);
    rumor_reduced reduced = rumor_gradients_reduced(self->shared, &range);
    fake_require(strcmp(reduced.wire->name, given.lists_no_members ? "fp32" : given.wire) == 0);
    static float sums[RUMOR_CHUNK];
    NODE_OK(rumor_codec_unpack_sum(
        NULL, &(rumor_coding){.wire = reduced.wire, .begin = range.begin, .count = range.count},
        &(rumor_terms){.count = 1, .boxes = &reduced.box, .weights = &reduced.weight}, sums, NULL,
        &err));
    for (size_t i = 0; i < range.count; i++) {
        fake_require(sums[i] == self->kit.flat[range.begin + i]);
    }
}

static void take_step(replica *self)
{
    rumor_link *link = self->node->control.seat.link;
    uint64_t before = rumor_link_total_sent(link);
    memset(self->bound, 0, sizeof self->bound);
    given.program(self);
    fake_sleep(200);
    uint64_t early = rumor_link_total_sent(link) - before;
    NODE_OK(rumor_optimizer_bind(self->kit.optimizer, NULL, self->bound, &err));
    if (has_micro_batches(self)) {
        NODE_OK(rumor_optimizer_accumulate(self->kit.optimizer, NULL, &err));
        NODE_OK(rumor_optimizer_bind(self->kit.optimizer, NULL, (void *[TENSORS]){0}, &err));
    }
    rumor_step_report report;
    NODE_OK(rumor_stepper_step(self->stepper, NULL, &report, &err));
    fake_require(report.is_taken);
    book_exact_step(self);
    check_reduced(self);
    if (self->node->rank == 0) {
        seen.early_bytes[self->step] = early;
        seen.bytes[self->step] = rumor_link_total_sent(link) - before;
    }
}

static void finish(replica *self)
{
    rumor_link *link = self->node->control.seat.link;
    uint64_t before = rumor_link_total_sent(link);
    rumor_step_report report;
    rumor_stepper_finish(self->stepper);
    NODE_OK(rumor_stepper_step(self->stepper, NULL, &report, &err));
    fake_require(!report.is_taken && rumor_stepper_duty(self->stepper) != RUMOR_DUTY_FOLLOW);
    seen.finishing_bytes += rumor_link_total_sent(link) - before;
}

static void train(node *own)
{
    replica self = {.node = own};
    assemble(&self);
    own->control.assignment->replicas->n_members = given.lists_no_members ? 0 : NODES;
    rumor_channel_expect(self.kit.channel, given.expected_steps);
    for (; self.step < given.steps; self.step++) {
        take_step(&self);
    }
    if (given.expected_steps > 0) {
        finish(&self);
    }
    rumor_stepper_destroy(self.stepper);
    self.kit.device->ops->release(self.kit.device, self.kit.flat);
    rumor_optimizer_destroy(self.kit.optimizer);
}

static void forget(void)
{
    for (size_t rank = 0; rank < NODES; rank++) {
        free(seen.weights[rank]);
    }
    free(seen.exact);
    memset(&seen, 0, sizeof seen);
}

/* The replicas must end with the same bits, and exact sums with the right ones. */
static void run(const char *wire, void (*program)(replica *self), uint32_t steps,
                unsigned announcers)
{
    forget();
    given.wire = wire;
    given.program = program;
    given.steps = steps;
    given.announcers = announcers;
    for (size_t i = 0; i < TENSORS; i++) {
        seen.count += tensor_size(i);
    }
    for (size_t rank = 0; rank < NODES; rank++) {
        seen.weights[rank] = calloc(seen.count, sizeof(float));
    }
    seen.exact = calloc(seen.count, sizeof(double));
    char sync[64];
    (void)snprintf(sync, sizeof sync, "'algorithm': 'allreduce', 'wire': '%s'", wire);
    nodes_run(&(scenario){.sync = sync, .work = train}, given.seed);
    for (size_t rank = 1; rank < NODES; rank++) {
        assert_memory_equal(seen.weights[rank], seen.weights[0], seen.count * sizeof(float));
    }
    for (size_t i = 0; (is_exact() || given.lists_no_members) && i < seen.count; i++) {
        if (seen.weights[0][i] != seen.exact[i]) {
            FAIL("weight %zu is %g, not %g", i, seen.weights[0][i], seen.exact[i]);
        }
    }
}

static int teardown(void **state)
{
    forget();
    memset(&given, 0, sizeof given);
    return nodes_teardown(state);
}

enum { ALL = (1 << NODES) - 1, NONE_MISSING = TENSORS };

static void plain(replica *self)
{
    backward(self, NONE_MISSING);
}

static void each_wire_rounds_without_bias_and_sends_its_own_bytes(void **state)
{
    (void)state;
    enum { STEPS = 4 };
    /* The gap between two values of the wire, among values of up to 8. */
    static const double gaps[] = {0, 1. / 16, 1. / 128, 8.1 / 127, 8.1 / 7};
    for (size_t i = 1; i < RUMOR_COUNT(WIRES); i++) {
        run(WIRES[i], plain, STEPS, 0);
        double sum = 0;
        double squares = 0;
        for (size_t k = 0; k < seen.count; k++) {
            double error = (seen.weights[0][k] - seen.exact[k]) / 0.0625;
            assert_true(fabs(error) <= 2 * STEPS * gaps[i]);
            sum += error;
            squares += error * error;
        }
        assert_true(fabs(sum) <= 5 * sqrt(squares));
        const rumor_wire *wire = NULL;
        assert_int_equal(rumor_wire_find(WIRES[i], &wire, NULL), RUMOR_OK);
        double least = 2. * (NODES - 1) / NODES * (double)seen.count * rumor_wire_value_bytes(wire);
        assert_in_range(seen.bytes[1], least * 0.99, least * 1.02);
    }
}

static void a_team_that_lists_no_members_sums_exactly(void **state)
{
    (void)state;
    given.lists_no_members = true;
    run("int4", plain, FIRST_EARLY_STEP + 1, ALL);
    assert_true(seen.early_bytes[FIRST_EARLY_STEP] > 0);
}

static void accumulate(replica *self)
{
    backward(self, NONE_MISSING);
    backward(self, NONE_MISSING);
}

static void leave_one_out(replica *self)
{
    backward(self, self->node->rank == 2 ? 0 : 3);
}

static void reduce_before(replica *self)
{
    collective(self);
    plain(self);
}

static void reduce_after(replica *self)
{
    plain(self);
    collective(self);
}

static void a_steady_program_sends_everything_early_and_once(void **state)
{
    (void)state;
    enum { STEPS = FIRST_EARLY_STEP + 2 };
    void (*const programs[])(replica *) = {plain, accumulate, leave_one_out, reduce_before,
                                           reduce_after};
    for (size_t i = 0; i < RUMOR_COUNT(programs); i++) {
        run(i == 0 ? "fp32" : "int8", programs[i], STEPS, ALL);
        for (size_t step = FIRST_EARLY_STEP; step < STEPS; step++) {
            assert_true(seen.early_bytes[step] > seen.bytes[0] * 0.98);
            assert_true(seen.bytes[step] < seen.bytes[0] * 1.02);
        }
    }
}

static void reduce_midway(replica *self)
{
    plain(self);
    if (self->step >= FIRST_EARLY_STEP) {
        collective(self);
    }
}

static void a_rank_with_micro_batches_keeps_up_with_those_that_overlap(void **state)
{
    (void)state;
    given.has_micro_batches = true;
    run("fp32", reduce_midway, FIRST_EARLY_STEP + 2, ALL);
    assert_true(seen.early_bytes[FIRST_EARLY_STEP] > seen.bytes[0] * 0.98);
}

static void edit_on_one_rank(replica *self)
{
    plain(self);
    self->gradients[TENSORS - 1][5] += self->node->rank == 2;
}

static void a_bucket_that_is_always_edited_is_never_sent_twice_and_holds_up_no_other(void **state)
{
    (void)state;
    enum { STEPS = 20 };
    run("int4", edit_on_one_rank, STEPS, ALL);
    for (size_t step = FIRST_EARLY_STEP; step < STEPS; step++) {
        assert_in_range(seen.early_bytes[step], seen.bytes[0] * 0.6, seen.bytes[0] * 0.9);
        assert_true(seen.bytes[step] < seen.bytes[0] * 1.02);
    }
}

static void edit_now_and_then(replica *self)
{
    plain(self);
    self->gradients[TENSORS - 1][5] += self->step % 5 == 4;
}

static void a_bucket_that_is_often_edited_soon_stops_going_early(void **state)
{
    (void)state;
    run("int4", edit_now_and_then, MOST_STEPS, ALL);
    for (size_t step = 1; step < MOST_STEPS; step++) {
        assert_int_equal(seen.bytes[step] > seen.bytes[0] * 1.1, step == 4);
    }
}

/* Calm until the buckets go early, and then anything, on one rank or on all. */
static void misbehave(replica *self)
{
    uint64_t chance = given.seed * 1000 + self->step;
    uint32_t fault =
        self->step == FIRST_EARLY_STEP ? given.seed % 8 : rumor_random_below(&chance, 16);
    uint32_t tensor = rumor_random_below(&chance, TENSORS);
    bool is_mine = rumor_random_below(&chance, NODES) == self->node->rank;
    fault = self->step < FIRST_EARLY_STEP ? UINT32_MAX : fault;
    if (fault == 0) {
        collective(self);
    }
    backward(self, fault == 1 && is_mine ? tensor : NONE_MISSING);
    if (fault == 2 && is_mine) {
        self->gradients[tensor][rumor_random_below(&chance, self->counts[tensor])] += 1;
    } else if (fault == 3 && is_mine) {
        self->bound[tensor] = NULL;
    } else if (fault == 4 && is_mine) {
        backward(self, tensor);
    } else if (fault == 5) {
        collective(self);
        backward(self, tensor);
        collective(self);
    } else if (fault == 6) {
        node_end_epoch(self->node);
        fake_sleep(1000);
        node_enter(self->node, rumor_channel_epoch(self->kit.channel) + 1);
    } else if (fault == 7) {
        memset(self->bound, 0, sizeof self->bound);
        backward(self, is_mine ? tensor : NONE_MISSING);
    }
}

static void announcing_changes_no_bit_whatever_the_program_does(void **state)
{
    (void)state;
    enum { STEPS = 7, SEEDS = 24 };
    uint32_t repeats = 0;
    for (given.seed = 0; given.seed < SEEDS; given.seed++) {
        const char *wire = WIRES[given.seed % RUMOR_COUNT(WIRES)];
        run(wire, misbehave, STEPS, given.seed % 3 ? ALL : ALL - 4);
        repeats += seen.bytes[FIRST_EARLY_STEP] > seen.bytes[0] * 1.1;
        if (!is_exact()) {
            float *announced = seen.weights[0];
            seen.weights[0] = NULL;
            run(wire, misbehave, STEPS, 0);
            assert_memory_equal(announced, seen.weights[0], seen.count * sizeof(float));
            free(announced);
        }
    }
    assert_true(repeats >= SEEDS / 2);
}

static void those_who_finish_when_they_said_so_send_no_zeros(void **state)
{
    (void)state;
    enum { STEPS = FIRST_EARLY_STEP + 3 };
    for (given.expected_steps = STEPS - 2; given.expected_steps <= STEPS; given.expected_steps++) {
        run("int8", reduce_after, STEPS, ALL);
        assert_int_equal(seen.finishing_bytes < 100, given.expected_steps == STEPS);
    }
}

#define TEST(name) cmocka_unit_test_teardown(name, teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(each_wire_rounds_without_bias_and_sends_its_own_bytes),
        TEST(a_team_that_lists_no_members_sums_exactly),
        TEST(a_steady_program_sends_everything_early_and_once),
        TEST(a_bucket_that_is_always_edited_is_never_sent_twice_and_holds_up_no_other),
        TEST(a_bucket_that_is_often_edited_soon_stops_going_early),
        TEST(those_who_finish_when_they_said_so_send_no_zeros),
        TEST(a_rank_with_micro_batches_keeps_up_with_those_that_overlap),
        TEST(announcing_changes_no_bit_whatever_the_program_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
