/* The fused kernels against the interpreter, for every kind and type and each set of kernels. */
#include <string.h>

#include "common/dtype.h"
#include "common/random.h"
#include "proto/json.h"
#include "tests/unit/optim/interpreter.h"
#include "tests/unit/optim/rig.h"

enum { TENSORS = 5, STEPS = 3, TYPES = 3, TOTAL_STEPS = 10 };

/* A wide eps keeps the comparison well conditioned where a gradient is nearly 0. */
static const char *const kinds[] = {
    "'kind':'sgd'",
    "'kind':'sgd','momentum':0.9,'dampening':0.3,'weightDecay':0.1",
    "'kind':'sgd','momentum':0.8,'nesterov':true,'weightDecay':0.1,'decay':'decoupled'",
    "'kind':'adam','eps':0.01,'weightDecay':0.1,'maximize':true",
    "'kind':'adam','eps':0.01,'amsgrad':true,'betas':[0.5,0.5],'biasCorrection':false",
    "'kind':'adam','eps':0.01,'amsgrad':true,'betas':[0,0]",
    "'kind':'adamw','eps':0.01,'weightDecay':0.1",
    "'kind':'adamw','eps':0.01,'slots':[{'name':'exp_avg','type':'bf16'}]",
    "'kind':'lamb','eps':0.01,'normCap':3",
    "'kind':'adamax','eps':0.01,'betas':[0.8,0.7]",
    "'kind':'adagrad','eps':0.01,'lrDecay':0.2,'initialAccumulatorValue':0.5",
    "'kind':'rmsprop','eps':0.01,'alpha':0.9",
    "'kind':'rmsprop','eps':0.01,'alpha':0.9,'centered':true,'momentum':0.5",
    "'kind':'adadelta','eps':0.01,'weightDecay':0.1",
};
static const char *const reductions[] = {"mean", "sum", "running-mean"};
static const float shares[REFERENCE_INBOXES] = {0.25F, 0.125F, 0.3F};

typedef struct {
    rig rig;
    uint64_t random;
    rumor_optimizer_setting setting;
    reference_tensor tensors[TENSORS];
    reference_step reference;
    void *outbox;
    void *inboxes[REFERENCE_INBOXES];
    float *reduced;
    double present[TENSORS];
} trial;

static uint32_t pick(trial *t, uint32_t choices)
{
    return rumor_random_below(&t->random, choices);
}

/* Returns the values as the array holds them. */
static double *put_random(trial *t, void *array, rumor_dtype type, size_t count, double scale,
                          double one_of_them)
{
    double *values = RUMOR_NEW(&t->rig.arena, double, count + 1);
    for (size_t i = 0; i < count; i++) {
        values[i] = (2 * rumor_random_unit(&t->random) - 1) * scale;
    }
    values[pick(t, (uint32_t)count)] += one_of_them;
    rig_put(&t->rig, array, type, values, count);
    return rig_get(&t->rig, array, type, count);
}

static void describe(trial *t, const char *kind, rumor_dtype weights, rumor_dtype state)
{
    t->setting.weights = weights;
    t->setting.micro_batches = pick(t, 2) ? 1 : REFERENCE_BATCHES;
    t->setting.weights_untouched = pick(t, 2);
    t->setting.reduces = pick(t, 4) == 0;
    t->setting.inboxes = pick(t, REFERENCE_INBOXES + 1);
    t->setting.wire = (rumor_dtype)pick(t, TYPES);
    t->rig = (rig){
        .options = {.tensor_count = TENSORS,
                    .total_steps = TOTAL_STEPS,
                    .micro_batches = t->setting.micro_batches,
                    .weights_untouched = t->setting.weights_untouched},
        .sizes = {1, RUMOR_CHUNK + 1 + pick(t, 70), 0, 2 + pick(t, 30), 64},
    };
    t->rig.misalignment = pick(t, 2) * pick(t, 8);
    const char *reduction = reductions[pick(t, RUMOR_COUNT(reductions))];
    uint32_t clip_norm = pick(t, 2) * 20;
    t->rig.description = rumor_arena_printf(
        &t->rig.arena,
        "{%s,'lr':0.1,'stateType':'%s','reduction':'%s','clipNorm':%u,'lossScale':%d,"
        "'schedule':{'kind':'cosine','warmup':2},"
        "'overrides':[{'match':'t[34]','lr':0.3},{'match':'t4','weightDecay':0}]}",
        kind, rumor_dtype_name(state), reduction, clip_norm, pick(t, 2) ? 1 : 48);
    for (size_t i = 0; i < TENSORS; i++) {
        t->rig.tensors[i].dtype = weights;
    }
}

static void start(trial *t)
{
    rig *r = &t->rig;
    rig_open(r);
    Rumor__V1__OptimizerSpec *spec = NULL;
    Rumor__V1__OptimizerPlan *plan = NULL;
    ASSERT_OK(rumor_json_parse(&r->arena, &rumor__v1__optimizer_spec__descriptor,
                               r->options.description, strlen(r->options.description), &spec,
                               &err));
    ASSERT_OK(rumor_optimizer_normalize(&r->arena, spec, &err));
    ASSERT_OK(rumor_optimizer_lower(&r->arena, spec, &t->setting, &plan, &err));
    t->reference = (reference_step){.spec = spec,
                                    .plan = plan,
                                    .tensors = t->tensors,
                                    .tensor_count = TENSORS,
                                    .micro_batches = t->setting.micro_batches,
                                    .replicas = t->setting.reduces ? 3 : 1,
                                    .shares = shares,
                                    .inbox_count = t->setting.inboxes};
    t->outbox = rig_flat(r, t->setting.wire);
    t->reduced = rig_flat(r, RUMOR_FP32);
    for (size_t i = 0; i < t->setting.inboxes; i++) {
        t->inboxes[i] = rig_flat(r, t->setting.wire);
    }
    for (size_t i = 0; i < TENSORS; i++) {
        put_random(t, r->weights[i], t->setting.weights, r->sizes[i], 1, 0);
    }
    rig_update(r, NULL,
               &(rumor_mix){.wire = t->setting.wire, .outbox = t->outbox, .snapshots = true});
}

static double *get_flat(trial *t, void *flat, rumor_dtype type, size_t tensor)
{
    return rig_get(&t->rig, rig_at(&t->rig, flat, type, tensor), type, t->rig.sizes[tensor]);
}

/* The interpreter starts each step from the kernels' own state, so that roundings do not add up. */
static void copy_state(trial *t)
{
    rig *r = &t->rig;
    const Rumor__V1__OptimizerPlan *plan = t->reference.plan;
    ASSERT_OK(rumor_engine_export(r->optimizer, NULL, t->reduced, 1, NULL, &err));
    for (int32_t i = 0; i < TENSORS; i++) {
        reference_tensor *tensor = &t->tensors[i];
        *tensor = (reference_tensor){
            .count = r->sizes[i],
            .hypers = rumor_program_hypers(t->reference.spec, r->tensors[i].name),
            .step = rig_slot(r, i, "step")[0],
            .weight = get_flat(t, t->reduced, RUMOR_FP32, i),
            .outbox = get_flat(t, t->outbox, t->setting.wire, i),
        };
        for (size_t slot = 0; slot < plan->n_slots; slot++) {
            tensor->slots[slot] = rig_slot(r, i, plan->slots[slot]->name);
        }
        for (size_t j = 0; j < t->setting.inboxes; j++) {
            tensor->inboxes[j] =
                put_random(t, rig_at(r, t->inboxes[j], t->setting.wire, i), t->setting.wire,
                           r->sizes[i], 1, j % 2 ? NAN : INFINITY);
        }
    }
}

static void feed_gradients(trial *t)
{
    rig *r = &t->rig;
    const Rumor__V1__OptimizerSpec *spec = t->reference.spec;
    bool overflows = spec->clip_norm > 0 && pick(t, 6) == 0;
    for (size_t batch = 0; batch < t->setting.micro_batches; batch++) {
        void *bound[TENSORS] = {0};
        for (size_t i = 0; i < TENSORS; i++) {
            if (pick(t, i == 1 ? 8 : 2) != 0) {
                bound[i] = r->gradients[i];
                t->tensors[i].batches[batch] =
                    put_random(t, bound[i], t->setting.weights, r->sizes[i], spec->loss_scale,
                               overflows ? INFINITY : 0);
            }
        }
        ASSERT_OK(rumor_optimizer_bind(r->optimizer, NULL, bound, &err));
        ASSERT_OK(rumor_optimizer_accumulate(r->optimizer, NULL, &err));
    }
}

/* Stand in for the all-reduce. */
static void add_other_replicas(trial *t)
{
    rig *r = &t->rig;
    ASSERT_OK(rumor_engine_gather(r->optimizer, false, t->reduced, t->present, NULL, &err));
    for (size_t i = 0; i < TENSORS; i++) {
        if (pick(t, 2)) {
            double *sum = get_flat(t, t->reduced, RUMOR_FP32, i);
            void *place = rig_at(r, t->reduced, RUMOR_FP32, i);
            t->tensors[i].others =
                put_random(t, place, RUMOR_FP32, r->sizes[i], t->reference.spec->loss_scale, 0);
            for (size_t k = 0; k < r->sizes[i]; k++) {
                sum[k] += t->tensors[i].others[k];
            }
            rig_put(r, place, RUMOR_FP32, sum, r->sizes[i]);
            t->present[i]++;
        }
    }
}

/* Within a few fp32 roundings of numbers near 1, and one rounding to the type. */
static void compare(const trial *t, const char *what, size_t tensor, const double *got,
                    const double *want, rumor_dtype type)
{
    const double rounding[] = {[RUMOR_FP32] = 0, [RUMOR_BF16] = 0x1p-8, [RUMOR_FP16] = 0x1p-11};
    for (size_t i = 0; i < t->rig.sizes[tensor]; i++) {
        if (!(fabs(got[i] - want[i]) <= 1e-5 + (2e-6 + rounding[type]) * fabs(want[i]))) {
            fail_msg("%s on %s weights with %s: %s of t%zu[%zu] is %.9g, not %.9g",
                     t->rig.description, rumor_dtype_name(t->setting.weights),
                     t->rig.layout->kernels, what, tensor, i, got[i], want[i]);
        }
    }
}

static void compare_state(trial *t)
{
    rig *r = &t->rig;
    const Rumor__V1__OptimizerPlan *plan = t->reference.plan;
    for (int32_t i = 0; i < TENSORS; i++) {
        const reference_tensor *want = &t->tensors[i];
        compare(t, "the weight", i, rig_weights(r, i), want->weight, t->setting.weights);
        assert_near(rig_slot(r, i, "step")[0], want->step);
        for (size_t slot = 0; slot < plan->n_slots; slot++) {
            const char *name = plan->slots[slot]->name;
            rumor_dtype type = RUMOR_FP32;
            ASSERT_OK(rumor_dtype_parse("slot", plan->slots[slot]->type, &type, &err));
            compare(t, name, i, rig_slot(r, i, name),
                    strcmp(name, "master") == 0 ? want->weight : want->slots[slot], type);
        }
        if (t->setting.inboxes > 0) {
            compare(t, "the snapshot", i, get_flat(t, t->outbox, t->setting.wire, i), want->outbox,
                    t->setting.wire);
        }
    }
}

static void step_both(trial *t, uint32_t position)
{
    rig *r = &t->rig;
    copy_state(t);
    feed_gradients(t);
    double replicas = t->reference.replicas;
    rumor_update update = {.step = position, .lr_scale = 0.5, .delta_scale = 1.25};
    if (t->setting.reduces) {
        add_other_replicas(t);
        update.reduced = t->reduced;
        update.replicas = &replicas;
        update.present = t->present;
    }
    rumor_mix mix = {.wire = t->setting.wire,
                     .outbox = t->outbox,
                     .mixes = true,
                     .snapshots = true,
                     .inbox_count = t->setting.inboxes,
                     .inboxes = (const void *const *)t->inboxes,
                     .shares = shares};
    mix.snapshot_is_current = pick(t, 2);
    mix.keep = pick(t, 2) ? 1 : 0.75F;
    uint32_t skipped = rig_stats(r).skipped_steps;
    rig_update(r, &update, t->setting.inboxes > 0 ? &mix : NULL);

    t->reference.keep = mix.keep;
    t->reference.rate_scale =
        0.5 * 1.25 * fmin((position + 1) / 2.0, (1 + cos(M_PI * position / TOTAL_STEPS)) / 2);
    interpret(&r->arena, &t->reference);
    compare_state(t);
    assert_int_equal(rig_stats(r).skipped_steps, skipped + t->reference.skipped);
    assert_false(rig_stats(r).non_finite);
    if (t->reference.spec->clip_norm > 0 && !t->reference.skipped) {
        assert_near(rig_get(r, rumor_optimizer_gradient_norm(r->optimizer), RUMOR_FP32, 1)[0],
                    t->reference.norm);
    }
}

static void every_kind_and_type_matches_the_interpreter(void **state)
{
    (void)state;
    trial t = {.random = 1};
    for (size_t level = 0; rig_use_kernels(level); level++) {
        for (size_t i = 0; i < RUMOR_COUNT(kinds) * TYPES * TYPES; i++) {
            describe(&t, kinds[i / TYPES / TYPES], (rumor_dtype)(i / TYPES % TYPES),
                     (rumor_dtype)(i % TYPES));
            start(&t);
            for (uint32_t position = 0; position < STEPS; position++) {
                step_both(&t, position);
            }
            rig_close(&t.rig);
        }
    }
}

/* Plain AdamW has loops of its own, which only some settings reach. */
static void plain_adamw_matches_the_interpreter_in_many_settings(void **state)
{
    (void)state;
    trial t = {.random = 2};
    for (size_t level = 0; rig_use_kernels(level); level++) {
        for (size_t i = 0; i < 40; i++) {
            describe(&t, "'kind':'adamw','eps':0.01", i % 2 ? RUMOR_BF16 : RUMOR_FP32, RUMOR_FP32);
            start(&t);
            step_both(&t, 0);
            step_both(&t, 1);
            rig_close(&t.rig);
        }
    }
}

/* Two clipped LAMB steps on enough elements for several threads. */
static void train(trial *t, uint32_t threads, size_t misalignment)
{
    rig *r = &t->rig;
    t->random = 3;
    *r = (rig){.description = "{'kind':'lamb','clipNorm':1}",
               .options = {.tensor_count = 2, .threads = threads},
               .sizes = {97 * RUMOR_CHUNK + 5, 1001},
               .tensors = {{.dtype = RUMOR_FP32}, {.dtype = RUMOR_FP16}},
               .misalignment = misalignment};
    rig_open(r);
    for (size_t i = 0; i < 2; i++) {
        put_random(t, r->weights[i], r->tensors[i].dtype, r->sizes[i], 1, 0);
        put_random(t, r->gradients[i], r->tensors[i].dtype, r->sizes[i], 1, 0);
    }
    rig_step(r);
    rig_step(r);
}

static void bits_depend_on_neither_threads_nor_alignment_nor_instruction_set(void **state)
{
    (void)state;
    trial first;
    trial other;
    train(&first, 1, 0);
    const double *weights = rig_weights(&first.rig, 0);
    const double *masters = rig_slot(&first.rig, 1, "master");
    for (size_t level = 0; rig_use_kernels(level); level++) {
        train(&other, 2 + level % 2, 1 + level);
        assert_memory_equal(rig_weights(&other.rig, 0), weights,
                            first.rig.sizes[0] * sizeof *weights);
        assert_memory_equal(rig_slot(&other.rig, 1, "master"), masters,
                            first.rig.sizes[1] * sizeof *masters);
        rig_close(&other.rig);
    }
    rig_close(&first.rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_kind_and_type_matches_the_interpreter),
        cmocka_unit_test(plain_adamw_matches_the_interpreter_in_many_settings),
        cmocka_unit_test(bits_depend_on_neither_threads_nor_alignment_nor_instruction_set),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
