/* What a job relies on in the engine: mixing, sharing between ranks, outer steps and state. */
#include "tests/unit/optim/rig.h"

enum { SIZE = 37, LAST = SIZE - 1 };

static const rumor_update plain_update = {.lr_scale = 1, .delta_scale = 1};

static void snapshots_saturate_finite_values_only(void **state)
{
    (void)state;
    static const struct {
        rumor_dtype wire;
        double largest;
    } wires[] = {{RUMOR_FP16, 65504}, {RUMOR_BF16, 0x1.FEp127}, {RUMOR_FP32, 0x1.FFFFFEp127}};
    const double weights[] = {0x1.FFFFFEp127, -0x1.FFFFFEp127, 0x1p-24, INFINITY, NAN};
    for (size_t i = 0; i < RUMOR_COUNT(wires); i++) {
        rig r = {.description = "{'kind':'none'}", .sizes = {RUMOR_COUNT(weights)}};
        rig_open(&r);
        rumor_mix mix = {
            .wire = wires[i].wire, .outbox = rig_flat(&r, wires[i].wire), .snapshots = true};
        rig_put(&r, r.weights[0], RUMOR_FP32, weights, RUMOR_COUNT(weights));
        rig_update(&r, NULL, &mix);
        const double *sent = rig_get(&r, mix.outbox, mix.wire, r.layout->flat_count);
        assert_near(sent[0], wires[i].largest);
        assert_near(sent[1], -wires[i].largest);
        assert_near(sent[2], 0x1p-24);
        assert_true(isinf(sent[3]) && isnan(sent[4]));
        assert_near(sent[5], 0);
        rig_close(&r);
    }
}

static void the_kind_none_mixes_what_the_caller_updated(void **state)
{
    (void)state;
    rig r = {.description = "{'kind':'none'}", .sizes = {SIZE}, .tensors = {{.dtype = RUMOR_BF16}}};
    rig_open(&r);
    void *inboxes[] = {rig_flat(&r, RUMOR_FP32), rig_flat(&r, RUMOR_FP32)};
    rumor_mix mix = {.outbox = rig_flat(&r, RUMOR_FP32),
                     .snapshots = true,
                     .keep = 1,
                     .inbox_count = 2,
                     .inboxes = (const void *const *)inboxes,
                     .shares = (const float[]){0.5F, 0.25F}};
    rig_set_weight(&r, 0, 2);
    rig_update(&r, NULL, &mix);
    rig_set_weight(&r, 0, 3);
    rig_set_gradient(&r, 0, 100);
    rig_fill(&r, inboxes[0], RUMOR_FP32, 8, SIZE);
    rig_fill(&r, inboxes[1], RUMOR_FP32, 2.001, SIZE);
    mix.mixes = true;
    rig_update(&r, &plain_update, &mix);

    assert_near(rig_weights(&r, 0)[LAST], 6);
    /* With no master, the snapshot is of the rounded weight. */
    assert_near(rig_get(&r, mix.outbox, RUMOR_FP32, SIZE)[LAST], 6);
    assert_near(rig_stats(&r).disagreement, sqrt(3.0 * 3.0 / 2));
    assert_int_equal(rumor_engine_state_count(r.optimizer), 1);
    rig_close(&r);
}

static void the_kind_none_hands_back_the_mean_gradient(void **state)
{
    (void)state;
    rig r = {.description = "{'kind':'none'}", .sizes = {SIZE}, .tensors = {{.dtype = RUMOR_FP16}}};
    rig_open(&r);
    rumor_update update = plain_update;
    float *sums = rig_flat(&r, RUMOR_FP32);
    rig_fill(&r, sums, RUMOR_FP32, 6, SIZE);
    update.reduced = sums;
    update.replicas = (const double[]){4};
    update.present = (const double[]){3};
    rig_update(&r, &update, NULL);
    assert_near(rig_get(&r, r.gradients[0], RUMOR_FP16, SIZE)[LAST], 1.5);
    assert_near(rig_weights(&r, 0)[LAST], 0);
    rig_close(&r);
}

static void gathering_repeats_and_carries_the_callers_overflow(void **state)
{
    (void)state;
    rig r = {.description = "{'kind':'sgd','lr':1}",
             .options = {.tensor_count = 2},
             .sizes = {SIZE, SIZE}};
    rig_open(&r);
    float *flat = rig_flat(&r, RUMOR_FP32);
    float *scaler = rig_array(&r, RUMOR_FP32, 2, 0);
    double present[2];
    rig_set_gradient(&r, 0, 8);
    rig_fill(&r, flat, RUMOR_FP32, 5, r.layout->flat_count);
    rig_put(&r, scaler, RUMOR_FP32, (const double[]){4, 0}, 2);
    rumor_optimizer_set_scaler(r.optimizer, scaler, scaler + 1);
    ASSERT_OK(rumor_optimizer_bind(r.optimizer, NULL, (void *[]){r.gradients[0], NULL}, &err));
    for (int idle = 0; idle < 2; idle++) {
        ASSERT_OK(rumor_engine_gather(r.optimizer, idle, flat, present, NULL, &err));
        assert_near(rig_get(&r, flat, RUMOR_FP32, SIZE)[LAST], idle ? 0 : 2);
        assert_near(rig_get(&r, rig_at(&r, flat, RUMOR_FP32, 1), RUMOR_FP32, SIZE)[LAST], 0);
        assert_true(present[0] == !idle && present[1] == 0);
    }

    rig_put(&r, scaler, RUMOR_FP32, (const double[]){4, 1}, 2);
    ASSERT_OK(rumor_engine_gather(r.optimizer, false, flat, present, NULL, &err));
    rig_put(&r, scaler, RUMOR_FP32, (const double[]){4, 0}, 2); /* as on another replica */
    rumor_update update = plain_update;
    update.reduced = flat;
    update.replicas = (const double[]){2};
    update.present = present;
    rig_update(&r, &update, NULL);
    assert_near(rig_weights(&r, 0)[LAST], 0);
    assert_int_equal(rig_stats(&r).skipped_steps, 1);
    rig_close(&r);
}

static void a_non_finite_weight_is_reported_until_the_state_is_restored(void **state)
{
    (void)state;
    rig r = {.description = "{'kind':'sgd'}", .sizes = {SIZE}};
    rig_open(&r);
    rig_put(&r, (float *)r.gradients[0] + LAST, RUMOR_FP32, (const double[]){NAN}, 1);
    rumor_update update = plain_update;
    update.force_check = true;
    rig_update(&r, &update, NULL);
    assert_false(rig_stats(&r).non_finite);
    rig_step(&r);
    assert_true(rig_stats(&r).non_finite);
    rig_set_weight(&r, 0, 1);
    rig_set_gradient(&r, 0, 1);
    rig_step(&r);
    assert_true(rig_stats(&r).non_finite);
    ASSERT_OK(rumor_engine_restored(r.optimizer, false, NULL, &err));
    rig_step(&r);
    assert_false(rig_stats(&r).non_finite);
    rig_close(&r);
}

static void tensors_shared_alike_lie_together_and_common_ones_clip_alone(void **state)
{
    (void)state;
    rig r = {.description = "{'kind':'sgd','lr':1,'clipNorm':1,'overrides':["
                            "{'match':'absent','group':{'size':2}},{'match':'t0','group':{}}]}",
             .options = {.tensor_count = 4},
             .sizes = {1, 1, 1, 1},
             .tensors = {[1] = {.flags = RUMOR_TENSOR_REPLICATED}, [3] = {.role = RUMOR_BUFFER}}};
    rig_open(&r);
    const rumor_section *sections = r.layout->sections;
    assert_int_equal(r.layout->own_group_count, 2);
    assert_int_equal(r.layout->section_count, 3);
    assert_true(sections[0].own_group == RUMOR_COMMON_GROUP && !sections[0].replicated);
    assert_true(sections[1].own_group == RUMOR_COMMON_GROUP && sections[1].replicated);
    assert_int_equal(sections[2].own_group, 1);
    assert_int_equal(sections[2].range.begin, r.layout->tensors[0].flat_begin);

    const double gradients[] = {12, 3, 4, 1};
    const double weights[] = {-12.0 / 13, -0.6, -0.8, 0};
    for (size_t i = 0; i < 4; i++) {
        rig_set_gradient(&r, i, gradients[i]);
    }
    rig_step(&r);
    for (size_t i = 0; i < 4; i++) {
        assert_near(rig_weights(&r, i)[0], weights[i]);
    }
    rig_close(&r);
}

typedef struct {
    rig *rig;
    rumor_status answer;
    size_t calls;
} twin;

/* As if another rank held as much again. */
static rumor_status agree_with_twin(void *context, float *values, size_t count, void *stream,
                                    rumor_error *err)
{
    (void)stream, (void)err;
    twin *other = context;
    double *sums = rig_get(other->rig, values, RUMOR_FP32, count);
    for (size_t i = 0; i < count; i++) {
        sums[i] *= 2;
    }
    rig_put(other->rig, values, RUMOR_FP32, sums, count);
    other->calls++;
    return other->answer;
}

static void half_a_split_tensor_steps_as_the_whole_does(void **state)
{
    (void)state;
    const char *description = "{'kind':'lamb','lr':0.1,'clipNorm':1,'eps':0.1,'normCap':5}";
    rig whole = {.description = description, .sizes = {2 * SIZE}};
    rig half = {.description = description,
                .options = {.split_tensors = 3},
                .sizes = {SIZE},
                .tensors = {{.split_id = 2, .total_rows = 2 * SIZE}}};
    twin other = {&half, RUMOR_INTERRUPTED, 0};
    rumor_update update = plain_update;
    update.agree = agree_with_twin;
    update.context = &other;
    for (size_t i = 0; i < 2; i++) {
        rig *r = i ? &half : &whole;
        rig_open(r);
        rig_set_weight(r, 0, 1);
        rig_set_gradient(r, 0, 2);
    }
    assert_int_equal(rumor_engine_measure(half.optimizer, &update, NULL, NULL), RUMOR_INTERRUPTED);
    other.answer = RUMOR_OK;
    for (int step = 0; step < 2; step++) {
        rig_step(&whole);
        rig_update(&half, &update, NULL);
    }
    assert_int_equal(other.calls, 5);
    assert_near(rig_weights(&half, 0)[LAST], rig_weights(&whole, 0)[LAST]);
    assert_near(rig_slot(&half, 0, "exp_avg")[LAST], rig_slot(&whole, 0, "exp_avg")[LAST]);
    rig_close(&half);
    rig_close(&whole);
}

static void one_rank_of_a_stage_counts_its_replicated_tensors(void **state)
{
    (void)state;
    rig r = {.description = "{'kind':'sgd','clipNorm':1}",
             .options = {.tensor_count = 2},
             .sizes = {1, 1},
             .tensors = {{.flags = RUMOR_TENSOR_REPLICATED}}};
    rig_open(&r);
    twin other = {&r, RUMOR_OK, 0};
    rumor_update update = plain_update;
    update.agree = agree_with_twin;
    update.context = &other;
    rig_set_gradient(&r, 0, 3);
    rig_set_gradient(&r, 1, 4);
    for (int counts = 0; counts < 2; counts++) {
        update.counts_replicated = counts;
        rig_update(&r, &update, NULL);
        assert_near(rig_get(&r, rumor_optimizer_gradient_norm(r.optimizer), RUMOR_FP32, 1)[0],
                    sqrt(2) * (counts ? 5 : 4));
    }
    rig_close(&r);
}

static void outer_steps_follow_their_formulas(void **state)
{
    (void)state;
    /* From the anchor 4, two steps towards the means 3 and then 1. */
    static const struct {
        rumor_outer outer;
        double anchor;
        double momentum;
    } cases[] = {
        {{.momentum = 0.5, .lr = 0.5, .inner_lr = 0.25}, 2, 12},
        {{.momentum = 0.5, .lr = 0.5, .inner_lr = 0}, 1, 0},
        {{.nesterov = true, .momentum = 0.5, .lr = 0.5}, 1.4375, 2.75},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        rig r = {.description = "{}", .sizes = {SIZE}, .tensors = {{.dtype = RUMOR_BF16}}};
        rig_open(&r);
        float *sums = rig_flat(&r, RUMOR_FP32);
        ASSERT_OK(rumor_engine_add_outer(r.optimizer, &err));
        rig_set_weight(&r, 0, 8);
        ASSERT_OK(rumor_engine_export(r.optimizer, NULL, rumor_engine_anchor(r.optimizer), 0.5,
                                      NULL, &err));
        for (int sum = 6; sum > 0; sum -= 4) {
            rig_fill(&r, sums, RUMOR_FP32, sum, SIZE);
            ASSERT_OK(
                rumor_engine_outer(r.optimizer, NULL, &cases[i].outer, sums, 0.5, NULL, &err));
        }
        assert_near(rig_weights(&r, 0)[LAST], cases[i].anchor);
        assert_near(rig_slot(&r, 0, "outer_anchor")[LAST], cases[i].anchor);
        assert_near(rig_slot(&r, 0, "outer_momentum")[LAST], cases[i].momentum);
        rig_close(&r);
    }
}

static void importing_writes_masters_and_weights(void **state)
{
    (void)state;
    rig r = {.description = "{}", .sizes = {SIZE}, .tensors = {{.dtype = RUMOR_BF16}}};
    rig_open(&r);
    float *flat = rig_flat(&r, RUMOR_FP32);
    rig_fill(&r, flat, RUMOR_FP32, 2.002, SIZE);
    ASSERT_OK(rumor_engine_import(r.optimizer, NULL, flat, 0.5, NULL, &err));
    assert_near(rig_weights(&r, 0)[LAST], 1);
    for (int from_weights = 0; from_weights < 2; from_weights++) {
        ASSERT_OK(rumor_engine_restored(r.optimizer, from_weights, NULL, &err));
        ASSERT_OK(rumor_engine_export(r.optimizer, NULL, flat, 1, NULL, &err));
        assert_near(rig_get(&r, flat, RUMOR_FP32, SIZE)[LAST], from_weights ? 1 : 1.001);
    }
    rig_close(&r);
}

static void micro_batches_then_step(rig *r, double gradient)
{
    rig_set_gradient(r, 0, gradient);
    ASSERT_OK(rumor_optimizer_accumulate(r->optimizer, NULL, &err));
    ASSERT_OK(rumor_optimizer_accumulate(r->optimizer, NULL, &err));
    rig_step(r);
}

static void a_copy_of_the_entries_goes_on_with_the_same_bits(void **state)
{
    (void)state;
    rig donor = {.description = "{'amsgrad':true,'dynamicLossScale':true,'lossScale':4,"
                                "'growthInterval':2}",
                 .options = {.micro_batches = 2, .weights_untouched = 1},
                 .sizes = {SIZE},
                 .tensors = {{.dtype = RUMOR_FP16}}};
    rig newcomer = donor;
    rig_open(&donor);
    rig_open(&newcomer);
    rig_set_weight(&donor, 0, 1);
    for (int step = 1; step <= 3; step++) {
        micro_batches_then_step(&donor, step);
    }
    rig_set_gradient(&newcomer, 0, INFINITY);
    ASSERT_OK(rumor_optimizer_accumulate(newcomer.optimizer, NULL, &err));
    for (size_t i = 0; i < rumor_engine_state_count(donor.optimizer); i++) {
        rumor_state_entry from = rumor_engine_state(donor.optimizer, i);
        rig_put(&newcomer, rumor_engine_state(newcomer.optimizer, i).data, from.dtype,
                rig_get(&donor, from.data, from.dtype, from.count), from.count);
    }
    ASSERT_OK(rumor_engine_restored(newcomer.optimizer, false, NULL, &err));
    for (int step = 0; step < 2; step++) {
        micro_batches_then_step(&donor, -1);
        micro_batches_then_step(&newcomer, -1);
    }
    assert_memory_equal(rig_slot(&newcomer, 0, "master"), rig_slot(&donor, 0, "master"),
                        SIZE * sizeof(double));
    assert_near(rig_slot(&newcomer, RUMOR_NO_TENSOR, "loss_scale")[0], 16);
    rig_close(&newcomer);
    rig_close(&donor);
}

static void the_rate_is_the_largest_of_any_tensor(void **state)
{
    (void)state;
    rig r = {.description = "{'lr':1,'schedule':{'kind':'linear'},"
                            "'overrides':[{'match':'t1','lr':3},{'match':'absent','lr':9}]}",
             .options = {.tensor_count = 2, .total_steps = 4}};
    rig_open(&r);
    assert_near(rumor_engine_rate(r.optimizer, 1, 2), 3 * 0.75 * 2);
    rig_close(&r);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(snapshots_saturate_finite_values_only),
        cmocka_unit_test(the_kind_none_mixes_what_the_caller_updated),
        cmocka_unit_test(the_kind_none_hands_back_the_mean_gradient),
        cmocka_unit_test(gathering_repeats_and_carries_the_callers_overflow),
        cmocka_unit_test(a_non_finite_weight_is_reported_until_the_state_is_restored),
        cmocka_unit_test(tensors_shared_alike_lie_together_and_common_ones_clip_alone),
        cmocka_unit_test(half_a_split_tensor_steps_as_the_whole_does),
        cmocka_unit_test(one_rank_of_a_stage_counts_its_replicated_tensors),
        cmocka_unit_test(outer_steps_follow_their_formulas),
        cmocka_unit_test(importing_writes_masters_and_weights),
        cmocka_unit_test(a_copy_of_the_entries_goes_on_with_the_same_bits),
        cmocka_unit_test(the_rate_is_the_largest_of_any_tensor),
    };
    int failures = 0;
    for (size_t level = 0; rig_use_kernels(level); level++) {
        failures += cmocka_run_group_tests(tests, NULL, NULL);
    }
    return failures;
}
