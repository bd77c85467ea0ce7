/* The optimizer through its public header, outside a job. */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/optim/rig.h"

enum { SIZE = 37, LAST = SIZE - 1 };

static void an_edited_weight_wins_over_its_master(void **state)
{
    (void)state;
    rig r = {.description = "{'kind':'sgd','lr':0.001}",
             .sizes = {2},
             .tensors = {{.dtype = RUMOR_BF16}}};
    rig_open(&r);
    rig_set_weight(&r, 0, 1);
    rig_set_gradient(&r, 0, -1);
    rig_step(&r);
    rig_put(&r, r.weights[0], RUMOR_BF16, (const double[]){5}, 1);
    rig_step(&r);
    assert_near(rig_slot(&r, 0, "master")[0], 5.001);
    assert_near(rig_slot(&r, 0, "master")[1], 1.002);
    assert_near(rig_weights(&r, 0)[1], 1);
    rig_close(&r);
}

static void a_step_follows_weights_and_gradients_that_moved(void **state)
{
    (void)state;
    rig r = {.description = "{'kind':'sgd','lr':1}",
             .options = {.weights_untouched = 1},
             .sizes = {SIZE},
             .tensors = {{.dtype = RUMOR_FP16}}};
    rig_open(&r);
    rig_set_gradient(&r, 0, 1);
    rig_step(&r);
    void *weight = rig_array(&r, RUMOR_FP16, SIZE, 1);
    void *gradient = rig_array(&r, RUMOR_FP16, SIZE, 2);
    void *odd = (char *)gradient + 1;
    rig_fill(&r, weight, RUMOR_FP16, 10, SIZE);
    rig_fill(&r, gradient, RUMOR_FP16, 3, SIZE);
    ASSERT_FAILS(rumor_optimizer_bind(r.optimizer, &weight, &odd, &err), RUMOR_INVALID,
                 "tensor 't0': its gradient");
    assert_ptr_equal(rumor_engine_state(r.optimizer, 0).data, r.weights[0]);
    ASSERT_OK(rumor_optimizer_bind(r.optimizer, &weight, &gradient, &err));
    rig_step(&r);
    assert_near(rig_get(&r, weight, RUMOR_FP16, SIZE)[LAST], 7);
    assert_near(rig_weights(&r, 0)[LAST], -1);
    assert_ptr_equal(rumor_engine_state(r.optimizer, 0).data, weight);
    rig_close(&r);
}

/* Enough tensors for a GPU to need several uploads, all queued with no wait between them. */
static void thousands_of_tensors_move_at_every_step(void **state)
{
    (void)state;
    enum { COUNT = 3000, STEPS = 5 };
    rig r = {.description = "{}"};
    rig_open(&r);
    float *weights = rig_array(&r, RUMOR_FP32, COUNT, 0);
    float *values = rig_array(&r, RUMOR_FP32, COUNT + STEPS, 0);
    double *ramp = RUMOR_NEW(&r.arena, double, COUNT + STEPS);
    rumor_tensor *tensors = RUMOR_NEW(&r.arena, rumor_tensor, COUNT);
    void **gradients = RUMOR_NEW(&r.arena, void *, COUNT);
    for (int i = 0; i < COUNT + STEPS; i++) {
        ramp[i] = i;
    }
    for (int i = 0; i < COUNT; i++) {
        tensors[i] = (rumor_tensor){.size = sizeof *tensors,
                                    .name = rumor_arena_printf(&r.arena, "%d", i),
                                    .data = weights + i};
    }
    rig_put(&r, values, RUMOR_FP32, ramp, COUNT + STEPS);
    r.options.tensors = tensors;
    r.options.tensor_count = COUNT;
    r.options.description = rig_json(&r.arena, "{'kind':'sgd','lr':1}");
    rumor_optimizer_destroy(r.optimizer);
    ASSERT_OK(rumor_optimizer_create(&r.options, &r.optimizer, &err));
    for (int step = 0; step < STEPS; step++) {
        for (int i = 0; i < COUNT; i++) {
            gradients[i] = values + i + step;
        }
        ASSERT_OK(rumor_optimizer_bind(r.optimizer, NULL, gradients, &err));
        rig_step(&r);
    }
    const double *got = rig_get(&r, weights, RUMOR_FP32, COUNT);
    for (int i = 0; i < COUNT; i++) {
        assert_near(got[i], -(STEPS * i + 10));
    }
    rig_close(&r);
}

static void tuning_changes_one_group_or_nothing(void **state)
{
    (void)state;
    rig r = {.description = "{'kind':'sgd','lr':1,'variable':['weightDecay']}",
             .options = {.tensor_count = 2},
             .sizes = {1, 1},
             .tensors = {{.group = 0}, {.group = 7}}};
    rig_open(&r);
    const struct {
        rumor_hyperparameter change;
        rumor_status status;
        const char *words;
    } refused[] = {
        {{"momentum", 0.9}, RUMOR_PRECONDITION, "`variable`"},
        {{"lr", NAN}, RUMOR_INVALID, "lr: must be finite"},
        {{"beta1", 0.5}, RUMOR_INVALID, "sgd has no beta1"},
        {{"weight_decay", 0}, RUMOR_INVALID, "did you mean 'weightDecay'"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(refused); i++) {
        rumor_hyperparameter changes[] = {{"lr", 100}, refused[i].change};
        ASSERT_FAILS(rumor_optimizer_tune(r.optimizer, 0, changes, 2, &err), refused[i].status,
                     refused[i].words);
    }
    rumor_hyperparameter changes[] = {{"lr", 2}, {"weightDecay", 0.25}, {"momentum", 0}};
    ASSERT_OK(rumor_optimizer_tune(r.optimizer, 7, changes, 3, &err));
    for (size_t i = 0; i < 2; i++) {
        rig_set_weight(&r, i, 8);
        rig_set_gradient(&r, i, 1);
    }
    rig_step(&r);
    assert_near(rig_weights(&r, 0)[0], 7);
    assert_near(rig_weights(&r, 1)[0], 2);
    rig_close(&r);
}

static void the_schedule_advances_and_can_be_moved(void **state)
{
    (void)state;
    rig r = {.description = "{'kind':'sgd','lr':1,'schedule':{'kind':'linear'}}",
             .options = {.total_steps = 8},
             .sizes = {1}};
    rig_open(&r);
    rig_set_gradient(&r, 0, -8);
    rig_step(&r);
    rig_step(&r);
    rumor_optimizer_seek(r.optimizer, 6);
    rig_step(&r);
    assert_near(rig_weights(&r, 0)[0], 8 + 7 + 2);
    rig_close(&r);
}

static void a_dynamic_loss_scale_halves_on_overflow_and_doubles_when_quiet(void **state)
{
    (void)state;
    static const struct {
        double gradient;
        double weight;
        double scale;
    } steps[] = {{-8, 1, 8}, {INFINITY, 1, 4}, {-4, 2, 4}, {-4, 3, 8}, {-8, 4, 8}, {NAN, 4, 4}};
    rig r = {.description =
                 "{'kind':'sgd','lr':1,'dynamicLossScale':true,'lossScale':8,'growthInterval':2}",
             .sizes = {SIZE},
             .tensors = {{.dtype = RUMOR_FP16}}};
    rig_open(&r);
    for (size_t i = 0; i < RUMOR_COUNT(steps); i++) {
        rig_set_gradient(&r, 0, steps[i].gradient);
        rig_step(&r);
        assert_near(rig_weights(&r, 0)[LAST], steps[i].weight);
        assert_near(rig_slot(&r, 0, "step")[0], steps[i].weight);
        assert_near(rig_get(&r, rumor_optimizer_loss_scale(r.optimizer), RUMOR_FP32, 1)[0],
                    steps[i].scale);
    }
    rig_close(&r);
}

static void the_callers_scaler_unscales_and_skips(void **state)
{
    (void)state;
    rig r = {.description = "{'kind':'sgd','lr':1}", .sizes = {SIZE}};
    rig_open(&r);
    float *scaler = rig_array(&r, RUMOR_FP32, 2, 0);
    rumor_optimizer_set_scaler(r.optimizer, scaler, scaler + 1);
    rig_set_gradient(&r, 0, -8);
    for (int found = 0; found < 2; found++) {
        rig_put(&r, scaler, RUMOR_FP32, (const double[]){4, found}, 2);
        rig_step(&r);
        assert_near(rig_weights(&r, 0)[LAST], 2);
        assert_near(rig_slot(&r, 0, "step")[0], 1);
    }
    rumor_optimizer_set_scaler(r.optimizer, NULL, NULL);
    rig_step(&r);
    assert_near(rig_weights(&r, 0)[LAST], 10);
    rig_close(&r);
}

static void accumulation_out_of_turn_is_refused(void **state)
{
    (void)state;
    rig r = {.description = "{'kind':'sgd','lr':1}", .options = {.micro_batches = 2}, .sizes = {1}};
    rig_open(&r);
    rig_set_gradient(&r, 0, -3);
    ASSERT_FAILS(rumor_optimizer_step(r.optimizer, NULL, &err), RUMOR_PRECONDITION,
                 "rumor_optimizer_accumulate");
    ASSERT_OK(rumor_optimizer_accumulate(r.optimizer, NULL, &err));
    ASSERT_OK(rumor_optimizer_accumulate(r.optimizer, NULL, &err));
    ASSERT_FAILS(rumor_optimizer_accumulate(r.optimizer, NULL, &err), RUMOR_PRECONDITION,
                 "all 2 micro-batches");
    rig_step(&r);
    assert_near(rig_weights(&r, 0)[0], 3);
    rig_close(&r);
}

static void slots_are_listed_and_copied_by_name(void **state)
{
    (void)state;
    rig r = {.description = "{'slots':[{'name':'exp_avg_sq','type':'fp16'}]}",
             .options = {.tensor_count = 2},
             .sizes = {2, 2},
             .tensors = {{.role = RUMOR_FROZEN, .dtype = RUMOR_INT8}, {.dtype = RUMOR_BF16}}};
    rig_open(&r);
    const rumor_slot want[] = {{0, RUMOR_FP32, "master", 2},
                               {0, RUMOR_FP32, "exp_avg", 2},
                               {0, RUMOR_FP16, "exp_avg_sq", 2},
                               {0, RUMOR_INT64, "step", 1}};
    rumor_slot slot = {.size = sizeof slot};
    for (uint32_t i = 0; i < RUMOR_COUNT(want); i++) {
        ASSERT_OK(rumor_optimizer_get_slot(r.optimizer, 1, i, &slot, &err));
        assert_string_equal(slot.name, want[i].name);
        assert_true(slot.dtype == want[i].dtype && slot.count == want[i].count);
    }
    assert_int_equal(rumor_optimizer_get_slot(r.optimizer, 1, 4, &slot, NULL), RUMOR_NOT_FOUND);
    assert_int_equal(rumor_optimizer_get_slot(r.optimizer, 0, 0, &slot, NULL), RUMOR_NOT_FOUND);
    assert_int_equal(rumor_optimizer_get_slot(r.optimizer, 2, 0, &slot, NULL), RUMOR_INVALID);

    float mean[2] = {10, 20};
    ASSERT_FAILS(rumor_optimizer_write_slot(r.optimizer, 1, "exp_avg", mean, 4, NULL, &err),
                 RUMOR_INVALID, "exp_avg of t1 holds 2 values of fp32, not 4 bytes");
    ASSERT_FAILS(rumor_optimizer_write_slot(r.optimizer, 1, "sum", mean, 8, NULL, &err),
                 RUMOR_NOT_FOUND, "t1 has no slot 'sum'");
    ASSERT_OK(rumor_optimizer_write_slot(r.optimizer, 1, "exp_avg", mean, 8, NULL, &err));
    rig_set_gradient(&r, 1, 0x1p20);
    rig_step(&r);
    ASSERT_OK(rumor_optimizer_read_slot(r.optimizer, 1, "exp_avg", mean, 8, NULL, &err));
    assert_near(mean[1], 18 + 0.1 * 0x1p20);
    assert_near(rig_slot(&r, 1, "exp_avg_sq")[1], 65504);
    rig_close(&r);
}

static void bad_tensors_are_refused_by_name(void **state)
{
    (void)state;
    static float memory[16];
    const uint64_t shape[] = {2, 3};
    const uint64_t huge[] = {1ULL << 32, 1ULL << 32};
    const struct {
        rumor_tensor second;
        const char *words;
    } cases[] = {
        {{.name = "a", .data = memory + 8}, "two tensors are named 'a'"},
        {{.name = "b", .data = memory + 5}, "'a' and 'b' share memory"},
        {{.data = memory + 8}, "tensors[1] needs a name"},
        {{.name = "b"}, "tensor 'b': its data"},
        {{.name = "b", .data = (char *)memory + 33}, "tensor 'b': its data"},
        {{.name = "b", .dtype = RUMOR_FP64}, "tensor 'b': cannot train fp64"},
        {{.name = "b", .dtype = (rumor_dtype)99}, "unknown"},
        {{.name = "b", .dims = 1}, "needs a shape"},
        {{.name = "b", .dims = 2, .shape = huge}, "more than 2^40 elements"},
        {{.name = "b", .dims = 2, .shape = shape, .strides = (const uint64_t[]){4, 1}}, "gaps"},
        {{.name = "b", .split_id = 1}, "split_tensors"},
    };
    rumor_tensor tensors[2] = {{.size = sizeof *tensors,
                                .name = "a",
                                .data = memory,
                                .dims = 2,
                                .shape = shape,
                                .strides = (const uint64_t[]){1, 2}}};
    rumor_optimizer_options options = {
        .size = sizeof options, .tensor_count = 2, .tensors = tensors, .description = "{}"};
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        rumor_optimizer *optimizer = NULL;
        tensors[1] = cases[i].second;
        tensors[1].size = sizeof *tensors;
        ASSERT_FAILS(rumor_optimizer_create(&options, &optimizer, &err), RUMOR_INVALID,
                     cases[i].words);
        assert_null(optimizer);
    }
}

static void bad_options_are_refused_and_no_tensors_is_fine(void **state)
{
    (void)state;
    const struct {
        rumor_optimizer_options options;
        const char *words;
    } cases[] = {
        {{0}, "needs a description"},
        {{.description = "{\"rate\": 1}"}, "rate"},
        {{.description = "{\"schedule\": {\"kind\": \"cosine\"}}"}, "needs total_steps"},
        {{.description = "{\"kind\": \"none\"}", .micro_batches = 2}, "no accumulators"},
        {{.description = "{}", .tensor_count = 1}, "tensors is NULL"},
        {{.description = "{}", .device = "tpu"}, "tpu"},
    };
    rumor_optimizer *optimizer = NULL;
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        rumor_optimizer_options options = cases[i].options;
        options.size = sizeof options;
        ASSERT_FAILS(rumor_optimizer_create(&options, &optimizer, &err), RUMOR_INVALID,
                     cases[i].words);
    }
    rumor_optimizer_options empty = {.size = sizeof empty,
                                     .description = "{\"kind\": \"lamb\", \"clipNorm\": 1}"};
    setenv("RUMOR_SIMD", "mmx", 1);
    ASSERT_FAILS(rumor_optimizer_create(&empty, &optimizer, &err), RUMOR_DEVICE, "RUMOR_SIMD");
    unsetenv("RUMOR_SIMD");
    empty.device = getenv("RUMOR_TEST_DEVICE");
    ASSERT_OK(rumor_optimizer_create(&empty, &optimizer, &err));
    ASSERT_OK(rumor_optimizer_step(optimizer, NULL, &err));
    rumor_optimizer_destroy(optimizer);
}

static void a_step_leaves_the_callers_floating_point_mode_alone(void **state)
{
    (void)state;
    rig r = {.description = "{}", .sizes = {SIZE}};
    rig_open(&r);
    rig_step(&r);
    volatile float tiny = 0x1p-126F;
    assert_true(tiny / 2 * 2 == tiny);
    rig_close(&r);
}

static void a_forked_child_steps_and_exits_without_the_threads(void **state)
{
    (void)state;
    rig r = {.description = "{'kind':'sgd','lr':1}",
             .options = {.threads = 3},
             .sizes = {100 * RUMOR_CHUNK}};
    rig_open(&r);
    if (!r.device.is_host) {
        rig_close(&r);
        skip();
    }
    rig_set_gradient(&r, 0, -1);
    rig_step(&r);
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        rumor_status status = rumor_optimizer_step(r.optimizer, NULL, NULL);
        rumor_optimizer_destroy(r.optimizer);
        _exit(status == RUMOR_OK && ((float *)r.weights[0])[r.sizes[0] - 1] == 2 ? 0 : 1);
    }
    int outcome = -1;
    assert_int_equal(waitpid(child, &outcome, 0), child);
    assert_int_equal(outcome, 0);
    rig_close(&r);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_edited_weight_wins_over_its_master),
        cmocka_unit_test(a_step_follows_weights_and_gradients_that_moved),
        cmocka_unit_test(thousands_of_tensors_move_at_every_step),
        cmocka_unit_test(tuning_changes_one_group_or_nothing),
        cmocka_unit_test(the_schedule_advances_and_can_be_moved),
        cmocka_unit_test(a_dynamic_loss_scale_halves_on_overflow_and_doubles_when_quiet),
        cmocka_unit_test(the_callers_scaler_unscales_and_skips),
        cmocka_unit_test(accumulation_out_of_turn_is_refused),
        cmocka_unit_test(slots_are_listed_and_copied_by_name),
        cmocka_unit_test(bad_tensors_are_refused_by_name),
        cmocka_unit_test(bad_options_are_refused_and_no_tensors_is_fine),
        cmocka_unit_test(a_step_leaves_the_callers_floating_point_mode_alone),
        cmocka_unit_test(a_forked_child_steps_and_exits_without_the_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
