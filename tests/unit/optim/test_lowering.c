/* Descriptions: their defaults, what is refused, and the stages and passes that they lower to. */
#include <string.h>

#include "common/optimizer/program.h"
#include "proto/json.h"
#include "tests/unit/optim/rig.h"

static rumor_arena arena;

static rumor_status normalize(const char *quoted, Rumor__V1__OptimizerSpec **spec,
                              rumor_error *problem)
{
    const char *json = rig_json(&arena, quoted);
    ASSERT_OK(rumor_json_parse(&arena, &rumor__v1__optimizer_spec__descriptor, json, strlen(json),
                               spec, &err));
    return rumor_optimizer_normalize(&arena, *spec, problem);
}

static void bad_descriptions_are_refused_by_path(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"{'kind':'adamww'}", "optimizer.kind: unknown optimizer 'adamww'; did you mean 'adamw'"},
        {"{'lr':-1}", "optimizer.lr: must be finite and at least 0, not -1"},
        {"{'lr':1e39}", "optimizer.lr:"},
        {"{'lr':'NaN'}", "optimizer.lr:"},
        {"{'betas':[0.9,1]}", "optimizer.betas[1]: must be at least 0 and below 1"},
        {"{'betas':[-0.1,0.5]}", "optimizer.betas[0]:"},
        {"{'betas':[0.9]}", "optimizer.betas: needs two numbers"},
        {"{'eps':0}", "optimizer.eps:"},
        {"{'clipNorm':-1}", "optimizer.clipNorm:"},
        {"{'momentum':0.9}", "optimizer.momentum: adamw has no such option"},
        {"{'centered':true}", "optimizer.centered: adamw has no such option"},
        {"{'kind':'none','clipNorm':1}", "optimizer.clipNorm: none has no such option"},
        {"{'lossScale':0}", "optimizer.lossScale:"},
        {"{'growthInterval':5}", "optimizer.growthInterval: needs dynamicLossScale"},
        {"{'dynamicLossScale':true,'growthInterval':0}", "optimizer.growthInterval:"},
        {"{'kind':'sgd','nesterov':true}", "optimizer.nesterov:"},
        {"{'kind':'sgd','nesterov':true,'momentum':0.9,'dampening':0.1}", "optimizer.nesterov:"},
        {"{'kind':'adagrad','initialAccumulatorValue':-1}", "optimizer.initialAccumulatorValue:"},
        {"{'decay':'l1'}", "optimizer.decay:"},
        {"{'reduction':'average'}", "optimizer.reduction:"},
        {"{'schedule':{'kind':'cosin'}}", "optimizer.schedule.kind:"},
        {"{'stateType':'int8'}", "optimizer.stateType:"},
        {"{'slots':[{'name':'exp_avg','type':'fp64'}]}", "optimizer.slots[0].type:"},
        {"{'slots':[{'name':'sum','type':'bf16'}]}", "optimizer.slots[0].name:"},
        {"{'kind':'sgd','slots':[{'name':'sum','type':'bf16'}]}", "optimizer.slots:"},
        {"{'variable':['lr','momentum']}", "optimizer.variable[1]: adamw has no momentum"},
        {"{'overrides':[{'lr':1}]}", "optimizer.overrides[0].match:"},
        {"{'overrides':[{'match':'a'},{'match':'b','eps':-1}]}", "optimizer.overrides[1].eps:"},
        {"{'overrides':[{'match':'a','group':{'size':0}}]}", "optimizer.overrides[0].group.size:"},
        {"{'dynamicLossScale':true,'overrides':[{'match':'a','group':{}}]}",
         "optimizer.overrides[0].group: cannot go with dynamicLossScale"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        Rumor__V1__OptimizerSpec *spec = NULL;
        ASSERT_FAILS(normalize(cases[i][0], &spec, &err), RUMOR_INVALID, cases[i][1]);
    }
}

static void a_printed_description_reads_back_the_same(void **state)
{
    (void)state;
    static const char *const cases[] = {
        "{}",
        "{'kind':'sgd','lr':0,'momentum':0}",
        "{'kind':'adam','betas':[0,0],'dynamicLossScale':true}",
        "{'kind':'lamb','biasCorrection':false,'overrides':[{'match':'*','group':{}}]}",
        "{'kind':'adamax'}",
        "{'kind':'adagrad'}",
        "{'kind':'rmsprop','alpha':1}",
        "{'kind':'adadelta'}",
        "{'kind':'none'}",
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        Rumor__V1__OptimizerSpec *spec = NULL;
        ASSERT_OK(normalize(cases[i], &spec, &err));
        char *once = rumor_json_print(spec, false);
        ASSERT_OK(normalize(once, &spec, &err));
        char *twice = rumor_json_print(spec, false);
        assert_string_equal(once, twice);
        free(twice);
        free(once);
    }
}

/* "pass(bytes): stages | ..." */
static const char *spell(const Rumor__V1__OptimizerPlan *plan)
{
    const char *text = "";
    for (size_t i = 0; i < plan->n_passes; i++) {
        const Rumor__V1__OptimizerPass *pass = plan->passes[i];
        text = rumor_arena_printf(&arena, "%s%s%s(%u):", text, i ? " | " : "", pass->name,
                                  pass->bytes * pass->runs);
        for (size_t j = 0; j < pass->n_stages; j++) {
            text = rumor_arena_printf(&arena, "%s %s", text, pass->stages[j]);
        }
    }
    return text;
}

static void stages_fuse_into_the_fewest_passes(void **state)
{
    (void)state;
    static const struct {
        const char *description;
        rumor_optimizer_setting setting;
        uint32_t state_bytes;
        const char *passes;
    } cases[] = {
        {"{'kind':'adamw'}",
         {.inboxes = 1, .weights_untouched = true},
         8,
         "update(36): average average-square direction decoupled-decay step mix snapshot"},
        {"{'kind':'adam'}",
         {.inboxes = 1, .weights_untouched = true, .wire = RUMOR_BF16},
         8,
         "update(32): average average-square direction step mix snapshot"},
        {"{'kind':'sgd','momentum':0,'weightDecay':0}", {0}, 0, "update(12): direction step"},
        {"{'kind':'sgd','variable':['momentum']}",
         {0},
         4,
         "update(20): dampened-add direction step"},
        {"{'kind':'sgd','overrides':[{'match':'a','weightDecay':1}]}",
         {0},
         0,
         "update(12): l2-decay direction step"},
        {"{'kind':'adam','betas':[0,0.9],'stateType':'bf16'}",
         {0},
         2,
         "update(16): average-square direction step"},
        {"{'kind':'sgd','clipNorm':1}",
         {.weights = RUMOR_FP16, .weights_untouched = true},
         4,
         "measure(2): cast check | update(12): cast check clip direction step"},
        {"{'kind':'sgd'}",
         {.micro_batches = 4, .reduces = true},
         4,
         "accumulate(48): accumulate | reduce(8): reduce | update(12): unscale direction zero "
         "step"},
        {"{'kind':'lamb','weightDecay':0}",
         {0},
         8,
         "trust(16): average average-square direction trust-ratio | "
         "update(28): average average-square direction trust-ratio step"},
        {"{'kind':'none'}", {.inboxes = 2, .weights = RUMOR_BF16}, 0, "update(20): mix snapshot"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        Rumor__V1__OptimizerSpec *spec = NULL;
        Rumor__V1__OptimizerPlan *plan = NULL;
        ASSERT_OK(normalize(cases[i].description, &spec, &err));
        ASSERT_OK(rumor_optimizer_lower(&arena, spec, &cases[i].setting, &plan, &err));
        assert_string_equal(spell(plan), cases[i].passes);
        assert_int_equal(plan->state_bytes, cases[i].state_bytes);
    }
}

static void a_later_override_wins_field_by_field(void **state)
{
    (void)state;
    Rumor__V1__OptimizerSpec *spec = NULL;
    ASSERT_OK(normalize("{'lr':1,'overrides':[{'match':'*.bias','lr':2,'weightDecay':0,'group':{}},"
                        "{'match':'fc2.*','lr':3}]}",
                        &spec, &err));
    assert_near(rumor_program_hypers(spec, "fc1.weight").of[RUMOR_LR], 1);
    assert_near(rumor_program_hypers(spec, "fc1.bias").of[RUMOR_LR], 2);
    assert_near(rumor_program_hypers(spec, "fc2.bias").of[RUMOR_LR], 3);
    assert_near(rumor_program_hypers(spec, "fc2.bias").of[RUMOR_WEIGHT_DECAY], 0);
    assert_null(rumor_optimizer_own_group(spec, "fc2.weight"));
    assert_int_equal(rumor_optimizer_own_group(spec, "fc2.bias")->size, 1);
}

static void the_schedule_is_the_lower_of_warmup_and_decay(void **state)
{
    (void)state;
    static const struct {
        const char *kind;
        uint32_t warmup;
        uint32_t step;
        double factor;
    } cases[] = {
        {"constant", 0, 0, 1},   {"constant", 4, 0, 0.25}, {"constant", 4, 3, 1},
        {"constant", 0, 500, 1}, {"linear", 0, 25, 0.75},  {"linear", 90, 80, 0.2},
        {"linear", 0, 500, 0},   {"cosine", 0, 50, 0.5},   {"cosine", 0, 500, 0},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        Rumor__V1__ScheduleSpec schedule = {.kind = (char *)cases[i].kind,
                                            .warmup = cases[i].warmup};
        assert_near(rumor_rate_factor(&schedule, cases[i].step, 100), cases[i].factor);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_descriptions_are_refused_by_path),
        cmocka_unit_test(a_printed_description_reads_back_the_same),
        cmocka_unit_test(stages_fuse_into_the_fewest_passes),
        cmocka_unit_test(a_later_override_wins_field_by_field),
        cmocka_unit_test(the_schedule_is_the_lower_of_warmup_and_decay),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    rumor_arena_free(&arena);
    return failures;
}
