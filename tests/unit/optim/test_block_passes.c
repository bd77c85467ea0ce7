/* The engine's passes that encode or decode, against the plain reference, on every wire. */
#include "common/dtype.h"
#include "tests/unit/optim/wire_reference.h"

enum { TENSORS = 4 };

static rig r;
static uint64_t seed;
static const rumor_wire *wire;
static rumor_range range; /* all but the first chunk */

static void put_values(void *const *arrays)
{
    for (size_t i = 0; i < TENSORS; i++) {
        void *raw = RUMOR_NEW(&r.arena, float, r.sizes[i]);
        rumor_dtype_convert(raw, r.tensors[i].dtype, wire_values(&r, &seed, r.sizes[i], 2),
                            RUMOR_FP32, r.sizes[i]);
        wire_write(&r, arrays[i], raw, r.sizes[i] * rumor_dtype_size(r.tensors[i].dtype));
    }
}

/* Tensors of three types with ragged ends, aligned on every other wire. */
static int open_rig(void **state)
{
    (void)state;
    r = (rig){.description = "{'kind':'adamw','lr':0.1}",
              .options.tensor_count = TENSORS,
              .sizes = {40, RUMOR_CHUNK + 203, 1, 70},
              .tensors = {[2].dtype = RUMOR_FP16, [3].dtype = RUMOR_BF16},
              .misalignment = (size_t)(wire - rumor_wires) % 2};
    seed = 1;
    rig_open(&r);
    put_values(r.weights);
    put_values(r.gradients);
    ASSERT_OK(rumor_engine_restored(r.optimizer, true, NULL, &err));
    ASSERT_OK(rumor_engine_add_outer(r.optimizer, &err));
    range = rumor_engine_chunks(r.optimizer, 1, rumor_engine_chunk_count(r.optimizer) - 1);
    return 0;
}

static int close_rig(void **state)
{
    (void)state;
    rig_close(&r);
    return 0;
}

/* The range's part of a flat buffer. */
static float *read_range(const float *flat)
{
    return wire_read(&r, flat + range.begin, range.count * sizeof *flat);
}

static float *weights_now(void)
{
    float *flat = rig_flat(&r, RUMOR_FP32);
    ASSERT_OK(rumor_engine_export(r.optimizer, NULL, flat, 1, NULL, &err));
    return flat;
}

static float *momentum(void)
{
    return rumor_engine_anchor(r.optimizer) + r.layout->flat_count;
}

/* Values for the range, with zeros for its padding. */
static float *padded_values(void)
{
    float *values = wire_values(&r, &seed, range.count, 2);
    for (size_t i = 1; i < TENSORS; i++) {
        size_t end = r.layout->tensors[i].flat_begin + r.sizes[i] - range.begin;
        for (; end % RUMOR_BLOCK != 0; end++) {
            values[end] = 0;
        }
    }
    return values;
}

static float *randomize(float *flat)
{
    float *values = padded_values();
    wire_write(&r, flat + range.begin, values, range.count * sizeof *values);
    return values;
}

static uint8_t *encoded(const float *values, rumor_rounding rounding)
{
    return wire_encode(&r, &(rumor_coding){wire, range.begin, range.count, rounding, NULL}, values);
}

/* A box on the device, whose values come back in `values`. */
static void *box_of(float **values)
{
    const uint8_t *bytes = encoded(*values, (rumor_rounding){0});
    void *box = wire_box(&r, wire, range.count);
    wire_write(&r, box, bytes, wire_bytes(wire, range.count));
    *values = wire_decode(&r, wire, bytes, range.count);
    return box;
}

static void gradients_are_unscaled_and_encoded_with_zeros_for_the_rest(void **state)
{
    (void)state;
    const rumor_rounding rounding = {true, 77};
    void *bound[TENSORS] = {r.gradients[0], r.gradients[1], NULL, r.gradients[3]};
    float *scaler = wire_floats(&r, (const float[]){4, 0}, 2);
    ASSERT_OK(rumor_optimizer_bind(r.optimizer, NULL, bound, &err));
    rumor_optimizer_set_scaler(r.optimizer, scaler, scaler + 1);
    float *want = RUMOR_NEW(&r.arena, float, range.count);
    void *box = wire_box(&r, wire, range.count);
    ASSERT_OK(rumor_engine_gather_box(r.optimizer, &range, true, wire, rounding, box, NULL, &err));
    assert_box(&r, wire, box, RUMOR_NEW(&r.arena, uint8_t, 4 * range.count), range.count);

    for (int overflowed = 0; overflowed < 2; overflowed++) {
        rig_fill(&r, scaler + 1, RUMOR_FP32, overflowed, 1);
        for (size_t i = 1; i < TENSORS; i++) {
            const double *gradient = rig_get(&r, r.gradients[i], r.tensors[i].dtype, r.sizes[i]);
            float *to = want + r.layout->tensors[i].flat_begin - range.begin;
            for (size_t j = 0; j < r.sizes[i]; j++) {
                to[j] = overflowed ? NAN : bound[i] ? (float)gradient[j] / 4 : 0;
            }
        }
        ASSERT_OK(
            rumor_engine_gather_box(r.optimizer, &range, false, wire, rounding, box, NULL, &err));
        assert_box(&r, wire, box, encoded(want, rounding), range.count);
    }
}

static void a_change_is_the_weights_less_the_anchor(void **state)
{
    (void)state;
    const float *anchor = randomize(rumor_engine_anchor(r.optimizer));
    float *change = read_range(weights_now());
    for (size_t i = 0; i < range.count; i++) {
        change[i] -= anchor[i];
    }
    for (int random = 0; random < 2; random++) {
        rumor_rounding rounding = {random, 5};
        void *box = wire_box(&r, wire, range.count);
        ASSERT_OK(rumor_engine_encode_change(r.optimizer, &range, wire, rounding, box, NULL, &err));
        assert_box(&r, wire, box, encoded(change, rounding), range.count);
    }
}

static void a_mean_change_moves_the_anchor_and_the_weights(void **state)
{
    (void)state;
    const struct {
        float momentum;
        bool was_counted;
        bool leaves_weights;
    } cases[] = {{0.5F, true, false}, {0, true, false}, {0.5F, false, false}, {0.5F, true, true}};
    const float lr = 0.75F;
    float *anchor = randomize(rumor_engine_anchor(r.optimizer));
    float *kept = randomize(momentum());
    float *all = wire_read(&r, weights_now(), r.layout->flat_count * sizeof *all);
    for (size_t c = 0; c < RUMOR_COUNT(cases); c++) {
        float beta = cases[c].momentum;
        float *mean = padded_values();
        float *own = padded_values();
        rumor_mean_change change = {wire,
                                    box_of(&mean),
                                    box_of(&own),
                                    {.nesterov = true, .momentum = beta, .lr = lr},
                                    cases[c].leaves_weights};
        change.own = cases[c].was_counted ? change.own : NULL;
        ASSERT_OK(rumor_engine_apply_change(r.optimizer, &range, &change, NULL, &err));
        for (size_t i = 0; i < range.count; i++) {
            /* The state holds the momentum of anchor - mean, as for every outer step. */
            float u = beta * -kept[i] + mean[i];
            float moved = anchor[i] + (lr * mean[i] + lr * beta * u);
            if (!change.leaves_weights) {
                all[range.begin + i] += moved - anchor[i] - (change.own ? own[i] : 0);
            }
            anchor[i] = moved;
            kept[i] = beta > 0 ? -u : kept[i];
        }
        assert_floats(&r, rumor_engine_anchor(r.optimizer) + range.begin, anchor, range.count);
        assert_floats(&r, momentum() + range.begin, kept, range.count);
        assert_floats(&r, weights_now(), all, r.layout->flat_count);
    }
}

static void what_rounding_leaves_out_of_a_change_goes_with_the_next(void **state)
{
    (void)state;
    const float *start = read_range(weights_now());
    void *box = wire_box(&r, wire, range.count);
    rumor_mean_change alone = {wire, box, box, {.nesterov = true, .lr = 1}, false};
    for (int round = 0; round < 7; round++) {
        ASSERT_OK(rumor_engine_encode_change(r.optimizer, &range, wire, (rumor_rounding){0}, box,
                                             NULL, &err));
        ASSERT_OK(rumor_engine_apply_change(r.optimizer, &range, &alone, NULL, &err));
    }
    const float *anchor = read_range(rumor_engine_anchor(r.optimizer));
    const float *weights = read_range(weights_now());
    for (size_t i = 0; i < range.count; i++) {
        assert_true(fabsf(anchor[i] - start[i]) < 2e-6F && fabsf(weights[i] - start[i]) < 2e-6F);
    }
}

/* The weights as the first update leaves them. It puts everything back. */
static float *weights_after_update(const rumor_update *update)
{
    size_t count = rumor_engine_state_count(r.optimizer);
    void **saved = RUMOR_NEW(&r.arena, void *, count);
    float *updated = NULL;
    for (int restores = 0; restores < 2; restores++) {
        for (size_t i = 0; i < count; i++) {
            rumor_state_entry entry = rumor_engine_state(r.optimizer, i);
            size_t bytes = entry.count * rumor_dtype_size(entry.dtype);
            saved[i] = restores ? saved[i] : wire_read(&r, entry.data, bytes);
            wire_write(&r, entry.data, saved[i], bytes);
        }
        if (!restores) {
            rig_update(&r, update, NULL);
            updated = wire_read(&r, weights_now(), r.layout->flat_count * sizeof *updated);
        }
    }
    return updated;
}

static void assert_magnitude_is_of_the_weights(void)
{
    double sum = 0;
    for (size_t i = 0; i < TENSORS; i++) {
        const double *weights = rig_weights(&r, i);
        for (size_t j = 0; j < r.sizes[i]; j++) {
            sum += pow(weights[j], 4);
        }
    }
    float *magnitude = rig_array(&r, RUMOR_FP32, 1, 0);
    ASSERT_OK(rumor_engine_read_magnitude(r.optimizer, magnitude, NULL, &err));
    assert_near(*rig_get(&r, magnitude, RUMOR_FP32, 1), pow(sum, 0.25));
}

static void check_writing_pass(const rumor_outer *outer)
{
    const rumor_update update = {.lr_scale = 1, .delta_scale = 1};
    const float shares[] = {0.25F, 0.3F};
    float *anchor = randomize(rumor_engine_anchor(r.optimizer));
    float *kept = randomize(momentum());
    float *all = weights_after_update(&update);
    float *own = padded_values();
    float *theirs[] = {padded_values(), padded_values()};
    rumor_decoding room;
    rumor_mix mix = rumor_codec_begin(wire, &range, box_of(&own));
    for (size_t peer = 0; peer < 2; peer++) {
        rumor_codec_decode(&mix, &room, box_of(&theirs[peer]), shares[peer]);
    }
    rumor_codec_encode(&mix);
    mix.keep = 0.875F;
    mix.rounding = (rumor_rounding){wire->code_bits > 0, 11};
    mix.outer = outer;
    mix.moves_anchor = outer != NULL;
    rig_update(&r, &update, &mix);

    float *weights = all + range.begin;
    double squares[2] = {0};
    for (size_t i = 0; i < range.count; i++) {
        float change = (mix.keep - 1) * (weights[i] - own[i]);
        for (size_t peer = 0; peer < 2; peer++) {
            change += shares[peer] * (theirs[peer][i] - own[i]);
            squares[0] += pow(theirs[peer][i] - own[i], 2);
            squares[1] += pow(own[i], 2);
        }
        weights[i] += change;
        if (outer) {
            float gap = anchor[i] + change - weights[i];
            kept[i] = (float)outer->momentum * kept[i] + gap;
            anchor[i] = weights[i] = weights[i] + (float)(1 - outer->lr) * gap -
                                     (float)(outer->lr * outer->momentum) * kept[i];
        }
    }
    assert_floats(&r, weights_now(), all, r.layout->flat_count);
    assert_floats(&r, rumor_engine_anchor(r.optimizer) + range.begin, anchor, range.count);
    assert_box(&r, wire, mix.outbox, encoded(weights, mix.rounding), range.count);
    assert_near(rig_stats(&r).disagreement, sqrt(squares[0] / squares[1]));
    assert_magnitude_is_of_the_weights();
}

static void one_pass_updates_mixes_and_snapshots(void **state)
{
    (void)state;
    check_writing_pass(NULL);
}

static void a_local_outer_step_comes_between_the_mix_and_the_snapshot(void **state)
{
    (void)state;
    check_writing_pass(&(rumor_outer){.nesterov = true, .momentum = 0.5, .lr = 0.75});
}

static void a_peers_overflow_is_not_mixed_in(void **state)
{
    (void)state;
    enum { BAD = 37 };
    const float *before = read_range(weights_now());
    float *own = read_range(weights_now());
    float *theirs = read_range(weights_now());
    theirs[BAD] = NAN;
    rumor_decoding room;
    rumor_mix mix = rumor_codec_begin(wire, &range, box_of(&own));
    rumor_codec_decode(&mix, &room, box_of(&theirs), 0.5F);
    rig_update(&r, NULL, &mix);
    assert_floats(&r, weights_now() + range.begin, before, range.count);
    assert_false(rig_stats(&r).non_finite);

    rig_set_weight(&r, 1, INFINITY);
    rumor_codec_encode(&mix);
    rig_update(&r, NULL, &mix);
    assert_true(rig_stats(&r).non_finite);
}

static void an_update_can_leave_the_magnitude(void **state)
{
    (void)state;
    void *bound[TENSORS] = {r.gradients[0]};
    ASSERT_OK(rumor_optimizer_bind(r.optimizer, NULL, bound, &err));
    rig_update(&r, &(rumor_update){.lr_scale = 1, .delta_scale = 1, .probes = true}, NULL);
    assert_magnitude_is_of_the_weights();
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, open_rig, close_rig)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(gradients_are_unscaled_and_encoded_with_zeros_for_the_rest),
        TEST(a_change_is_the_weights_less_the_anchor),
        TEST(a_mean_change_moves_the_anchor_and_the_weights),
        TEST(what_rounding_leaves_out_of_a_change_goes_with_the_next),
        TEST(one_pass_updates_mixes_and_snapshots),
        TEST(a_local_outer_step_comes_between_the_mix_and_the_snapshot),
        TEST(a_peers_overflow_is_not_mixed_in),
        TEST(an_update_can_leave_the_magnitude),
    };
    return run_on_every_wire(tests, RUMOR_COUNT(tests), &wire);
}
