/* Fragments, their boxes and the codec, apart from any method. */
#include <math.h>

#include "common/macros.h"
#include "tests/unit/check.h"
#include "tests/unit/methods/nodes.h"
#include "worker/codec/codec.h"

enum { MOST_FRAGMENTS = 7, ROUNDS = 5 };

static uint32_t fragments;

static rumor_exchange *open_exchange(node *self)
{
    rumor_exchange *exchange = NULL;
    NODE_OK(rumor_exchange_create(&self->kit, NULL, fragments, &exchange, &err));
    NODE_OK(rumor_exchange_begin_epoch(exchange, &err));
    return exchange;
}

static void close_exchange(node *self, rumor_exchange *exchange)
{
    rumor_exchange_state state = rumor_exchange_get_state(exchange);
    fake_require(!state.round_pending);
    self->push_sum_weight = state.weight;
    rumor_exchange_destroy(exchange);
}

static void commit_round(node *self)
{
    rumor_progress progress = rumor_channel_progress(self->kit.channel);
    progress.round++;
    NODE_OK(rumor_channel_commit(self->kit.channel, progress, &err));
}

/* With `updates`, the pass also takes a step, over the whole model. */
static void apply(rumor_exchange *exchange, bool updates)
{
    rumor_update update = {.lr_scale = 1, .delta_scale = 1};
    NODE_OK(rumor_exchange_apply(exchange, updates ? &update : NULL, NULL, &err));
}

/* Fragments `first` up to `end` go out in one pass, and come back in another. */
static void move_fragments(node *self, rumor_exchange *exchange, uint32_t first, uint32_t end,
                           bool updates)
{
    fake_require(end - first <= rumor_exchange_depth(exchange));
    for (uint32_t i = first; i < end; i++) {
        fake_require(rumor_fragment_get_state(exchange, i) == RUMOR_FRAGMENT_IDLE);
        rumor_fragment_add_snapshot(exchange, i, rumor_channel_progress(self->kit.channel).round);
    }
    apply(exchange, updates);
    for (uint32_t i = first; i < end; i++) {
        NODE_OK(rumor_fragment_post(exchange, i, false, NULL, &err));
        fake_require(rumor_fragment_get_state(exchange, i) == RUMOR_FRAGMENT_IN_FLIGHT);
    }
    for (uint32_t i = first; i < end; i++) {
        NODE_OK(rumor_fragment_collect(exchange, i, NULL, &err));
        fake_require(rumor_fragment_get_state(exchange, i) == RUMOR_FRAGMENT_ARRIVED);
    }
    if (end == fragments) {
        commit_round(self);
    }
    for (uint32_t i = first; i < end; i++) {
        fake_require(rumor_exchange_get_state(exchange).round_pending);
        NODE_OK(rumor_fragment_add_mix(exchange, i, false, NULL, &err));
    }
    apply(exchange, updates);
}

static void move_together(node *self)
{
    rumor_exchange *exchange = open_exchange(self);
    for (uint32_t round = 0; round < ROUNDS; round++) {
        move_fragments(self, exchange, 0, fragments, true);
    }
    close_exchange(self, exchange);
}

static void any_number_of_fragments_gives_the_bits_of_one(void **state)
{
    (void)state;
    static const char *const wires[] = {"'algorithm': 'gossip'",
                                        "'algorithm': 'gossip', 'wire': 'bf16'"};
    static float whole[WEIGHTS];
    for (size_t wire = 0; wire < RUMOR_COUNT(wires); wire++) {
        for (fragments = 1; fragments <= MOST_FRAGMENTS; fragments++) {
            const node *nodes =
                nodes_run(&(scenario){wires[wire], LOPSIDED, move_together}, fragments);
            if (fragments == 1) {
                memcpy(whole, nodes[1].weights, sizeof whole);
            }
            assert_memory_equal(nodes[1].weights, whole, sizeof whole);
        }
    }
    assert_true(whole[0] != node_first_weight(1, 0));
}

static bool steps_between;

static void move_in_turn(node *self)
{
    rumor_exchange *exchange = open_exchange(self);
    for (uint32_t i = 0; i < ROUNDS * fragments; i++) {
        move_fragments(self, exchange, i % fragments, i % fragments + 1, steps_between);
    }
    close_exchange(self, exchange);
}

static void fragments_that_move_in_turn_keep_the_sum(void **state)
{
    (void)state;
    fragments = 3;
    for (int i = 0; i < 2; i++) {
        /* Only on the even graph do all fragments have one weight at every step. */
        steps_between = i == 0;
        scenario plan = {"'algorithm': 'gossip', 'wire': 'fp16'",
                         steps_between ? EXPONENTIAL : LOPSIDED, move_in_turn};
        const node *nodes = nodes_run(&plan, 1);
        double change = steps_between ? -RATE * 2.5 * 2 * ROUNDS * fragments : 0;
        for (size_t w = 0; w < WEIGHTS; w++) {
            assert_float_equal(nodes_mean(nodes, w), nodes_first_mean(w) + change, 2e-5);
        }
    }
}

static void lose_a_round(node *self)
{
    rumor_exchange *exchange = open_exchange(self);
    rumor_fragment_make_due(exchange, 1);
    NODE_OK(rumor_exchange_begin_epoch(exchange, &err));
    for (uint32_t i = 0; i < fragments; i++) {
        fake_require(rumor_fragment_get_state(exchange, i) == RUMOR_FRAGMENT_DUE);
    }
    rumor_exchange_set_state(exchange, (rumor_exchange_state){.weight = 3});
    close_exchange(self, exchange);
}

static void a_new_epoch_starts_an_unfinished_round_over(void **state)
{
    (void)state;
    fragments = 2;
    const node *nodes =
        nodes_run(&(scenario){"'algorithm': 'gossip'", EXPONENTIAL, lose_a_round}, 1);
    assert_true(nodes[0].push_sum_weight == 3 && nodes[0].progress.round == 0);
}

static void cut_and_slice(node *self)
{
    for (uint32_t pieces = 1; pieces < 12; pieces++) {
        rumor_range end = {0};
        for (uint32_t i = 0; i < pieces; i++) {
            rumor_range range = rumor_engine_cut(self->kit.optimizer, i, pieces);
            fake_require(range.begin == end.begin && range.first_chunk == end.first_chunk);
            fake_require(range.count <= self->kit.layout->flat_count / pieces + RUMOR_CHUNK);
            end.begin += range.count;
            end.first_chunk += range.chunk_count;
            size_t bytes = 0;
            for (uint32_t part = 0; part < 3; part++) {
                rumor_slice slice = rumor_codec_slice(self->sync.wire, &range, 3, part);
                fake_require(slice.offset == bytes && slice.bytes % 2 == 0);
                bytes += slice.bytes;
            }
            fake_require(bytes == 2 * range.count &&
                         bytes == rumor_codec_bytes(self->sync.wire, &range));
        }
        fake_require(end.begin == self->kit.layout->flat_count && end.first_chunk == 4);
    }
}

static void fragments_and_their_slices_cover_the_model_once(void **state)
{
    (void)state;
    nodes_run(&(scenario){"'algorithm': 'gossip', 'wire': 'bf16'", EXPONENTIAL, cut_and_slice}, 1);
}

#define TEST(name) cmocka_unit_test_teardown(name, nodes_teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(any_number_of_fragments_gives_the_bits_of_one),
        TEST(fragments_that_move_in_turn_keep_the_sum),
        TEST(a_new_epoch_starts_an_unfinished_round_over),
        TEST(fragments_and_their_slices_cover_the_model_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
