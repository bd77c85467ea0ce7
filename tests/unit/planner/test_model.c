/* Which models are refused, and the shapes, placement and chains of the others. */
#include <stdbool.h>
#include <stdlib.h>

#include "tests/unit/planner/jobs.h"

#define HEAD "; out linear a 4; loss cross-entropy out y"

static void assert_refused(rumor_arena *arena, const Rumor__V1__JobSpec *spec, const char *words)
{
    Rumor__V1__Plan *plan;
    ASSERT_FAILS(rumor_plan_create(arena, spec, &plan, &err), RUMOR_INVALID, words);
    assert_null(plan);
}

static void bad_models_are_refused_by_operator_name(void **state)
{
    static const struct {
        test_job job;
        const char *words;
    } cases[] = {
        {{.ops = ""}, "model.ops: a model needs operators"},
        {{.ops = "a linaer x 3" HEAD},
         "ops[0].kind: operator 'a': unknown operator kind 'linaer'; did"},
        {{.ops = "a relu x; a relu x" HEAD},
         "ops[1].name: operator 'a' has the name of an earlier"},
        {{.ops = "y relu x"}, "ops[0].name: operator 'y' has the name of a data input"},
        {{.ops = "a\nb relu x"}, "ops[0].name: a name cannot hold control characters"},
        {{.ops = "first relu x; a relu frist" HEAD},
         "ops[1].inputs[0]: operator 'a': unknown input 'frist'; did you mean 'first'?"},
        {{.ops = "a add x b; b relu a" HEAD}, "model.ops: the operators form a cycle: a -> b -> a"},
        {{.ops = "a relu a" HEAD}, "cycle: a -> a"},
        {{.ops = "a relu x x" HEAD}, "operator 'a' has 2 inputs, but relu takes 1"},
        {{.ops = "a add x x x" HEAD}, "operator 'a' has 3 inputs, but add takes 2"},
        {{.ops = "a relu" HEAD}, "operator 'a' has 0 inputs"},
        {{.ops = "a linear x" HEAD}, "ops[0].features: operator 'a' needs from 1 to"},
        {{.ops = "a linear x 16777217" HEAD}, "ops[0].features: operator 'a' needs from 1 to"},
        {{.ops = "a linear x 16777216" HEAD, .batch = 128},
         "operator 'a' has 16777216 features for"},
        {{.ops = "a relu x 6" HEAD},
         "operator 'a' states 6 features, but relu keeps the shape of 'x'"},
        {{.ops = "b linear x 3; a add x b" HEAD},
         "'a' needs inputs of one shape, but 'x' has 5 features "
         "and 'b' has 3"},
        {{.ops = "a linear x 3; loss mse a x"}, "operator 'loss' needs inputs of one shape"},
        {{.ops = "a linear x 3"}, "operator 'a' leads to no loss"},
        {{.ops = "a relu x; b relu a" HEAD},
         "operator 'b' is read by nothing, so the loss 'loss' is"},
        {{.ops = "a relu x; loss cross-entropy a y"},
         "operator 'loss' is a loss that is unreachable"},
        {{.ops = "a linear x 3; b linear y 3; loss mse b y"},
         "2 unconnected parts: part 1: operator a (in: x; out: none), tensor x (in: none; out: a). "
         "part 2: operator b"},
        {{.ops = "a relu x" HEAD "; b relu loss"}, "operator 'b' reads the loss 'loss'"},
        {{.ops = "a add x y" HEAD},
         "operator 'a' reads y, which can only be the second input of a loss"},
        {{.ops = "a linear x 5; loss cross-entropy a x"},
         "operator 'loss' needs the labels y here"},
        {{.ops = "a relu x" HEAD "; b mse out y"},
         "'b' and 'loss' disagree on whether y holds labels"},
        {{.ops = "a linear x 2; b linear x 3; p mse a y; q mse b y"},
         "'q' needs inputs of one shape"},
        {{.ops = "a relu x /modle" HEAD}, "ops[0].parallel: operator 'a': unknown policy 'modle'"},
        {{.ops = "a layernorm x /model" HEAD}, "operator 'a' cannot split its features"},
        {{.ops = "a relu x" HEAD " /model"}, "operator 'loss' cannot split its features"},
        {{.ops = "a relu x @1" HEAD}, "ops[0].stage: operator 'a' is in stage 1, but the grid's"},
        {{.ops = "b relu x @1; a relu b @0" HEAD, .stages = 2},
         "'a' is in stage 0, but reads 'b' from"},
        {{.ops = "b relu x; a relu b @2" HEAD, .stages = 3}, "no operator is in stage 1"},
        {{.ops = "a relu x" HEAD, .width = 1025}, "grid.dims: pipe times model is 1025 ranks"},
        {{.ops = "a relu x" HEAD, .batch = 600000, .micro_batches = 600000},
         "train.microBatches: with"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        assert_refused(*state, test_spec(*state, &cases[i].job), cases[i].words);
    }
}

static void bad_settings_around_a_model_are_refused(void **state)
{
    const test_job job = {"a relu x" HEAD, .width = 2};
    Rumor__V1__JobSpec *spec = test_spec(*state, &job);
    spec->model->order = "depthfirst";
    assert_refused(*state, spec, "model.order: unknown order 'depthfirst'; did you mean");
    spec = test_spec(*state, &job);
    spec->grid->axes[2] = "expert";
    assert_refused(*state, spec, "grid.axes[2]: a declared model has no work for the axis");
    spec = test_spec(*state, &job);
    spec->data->train->y = "";
    assert_refused(*state, spec, "data.train.y: required, since operator 'loss' reads y");
    spec = test_spec(*state, &job);
    spec->model->ops[0]->name = "";
    assert_refused(*state, spec, "model.ops[0].name: an operator needs a name");
}

static void doubtful_jobs_get_warnings(void **state)
{
    static const struct {
        test_job job;
        const char *words;
    } cases[] = {
        {{.ops = "idle relu; a relu x" HEAD}, "operator 'idle' has no inputs and no readers"},
        {{.ops = "b relu x; a relu b @1" HEAD, .stages = 2}, "each of the 2 stages idles 50%"},
        {{.ops = "a relu x" HEAD, .width = 3, .batch = 2}, "without a sample"},
        {{.ops = "a relu x" HEAD,
          .more = "\"optimizer\": {\"overrides\": [{\"match\": \"*.bias\", "
                  "\"lr\": 1}, {\"match\": \"*.bais\", \"lr\": 1}]}"},
         "optimizer.overrides[1] matches no weight"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        const Rumor__V1__Plan *plan = test_plan(*state, &cases[i].job);
        assert_int_equal(plan->n_warnings, 1);
        assert_non_null(strstr(plan->warnings[0], cases[i].words));
    }
    assert_int_equal(test_plan(*state, &(test_job){.ops = "a relu x" HEAD})->n_warnings, 0);
}

static void an_unknown_width_of_x_fits_any_other(void **state)
{
    Rumor__V1__JobSpec *spec =
        test_spec(*state, &(test_job){.ops = "b linear x 3 /model; a add x b" HEAD, .width = 2});
    spec->data->features = 0;
    const Rumor__V1__Plan *plan = test_plan_spec(*state, spec);
    assert_int_equal(plan->operators[1]->features, 3);
    assert_non_null(strstr(plan->warnings[0], "data.features is not known"));
}

static void placement_follows_the_first_input(void **state)
{
    const Rumor__V1__Plan *plan = test_plan(
        *state,
        &(test_job){.ops = "p linear x 6 /model; q relu p; r linear q 6 @1 /model; s add r q; "
                           "t layernorm s; a add t s" HEAD,
                    .stages = 2,
                    .width = 2});
    static const char *const wanted[] = {"p 0 model", "q 0 model", "r 1 model",  "s 1 model",
                                         "t 1 data",  "a 1 data",  "out 1 data", "loss 1 data"};
    assert_int_equal(plan->n_operators, RUMOR_COUNT(wanted));
    for (size_t i = 0; i < RUMOR_COUNT(wanted); i++) {
        const Rumor__V1__PlannedOperator *op = plan->operators[i];
        assert_string_equal(
            rumor_arena_printf(*state, "%s %u %s", op->name, op->stage, op->parallel), wanted[i]);
    }
    assert_int_equal(plan->parameters, 6 * 6 + 6 * 7 + 2 * 6 + 4 * 7);
}

static char *join(rumor_arena *arena, char *const *names, size_t count)
{
    char *text = "";
    for (size_t i = 0; i < count; i++) {
        text = rumor_arena_printf(arena, "%s%s%s", text, i ? " " : "", names[i]);
    }
    return text;
}

static const char *chains_of_kind(rumor_arena *arena, const Rumor__V1__Plan *plan, const char *kind)
{
    const char *text = "";
    for (size_t i = 0; i < plan->n_chains; i++) {
        const Rumor__V1__Chain *chain = plan->chains[i];
        if (strcmp(chain->kind, kind) == 0) {
            text = rumor_arena_printf(arena, "%s(%s)", text,
                                      join(arena, chain->operators, chain->n_operators));
        }
    }
    return text;
}

static void the_order_is_the_job_s_choice(void **state)
{
    Rumor__V1__JobSpec *spec = test_spec(
        *state, &(test_job){.ops = "p relu x; q tanh x; r relu p; s tanh q; a add r s" HEAD});
    spec->model->order = "topological";
    assert_string_equal(chains_of_kind(*state, test_plan_spec(*state, spec), "forward"),
                        "(p q r s a out)");
    spec->model->order = "depth-first";
    assert_string_equal(chains_of_kind(*state, test_plan_spec(*state, spec), "forward"),
                        "(p r q s a out)");
}

static void neighbours_merge_unless_that_makes_a_cycle(void **state)
{
    static const struct {
        test_job job;
        const char *chains;
    } cases[] = {
        {{.ops = "p linear x 5; a add p x" HEAD, .width = 2}, "(p a out)"},
        {{.ops = "p linear x 5 /model; a relu p" HEAD, .width = 2}, "(p a)(out)"},
        {{.ops = "p linear x 5 /model; a linear p 5 /model" HEAD, .width = 2}, "(p)(a)(out)"},
        {{.ops = "p linear x 5 /model; a linear p 5 /model" HEAD, .width = 1}, "(p a)(out)"},
        {{.ops = "p linear x 5; a relu p @1" HEAD, .stages = 2}, "(p)(a out)"},
        {{.ops = "p linear x 5; q linear p 5 /model; a add p q" HEAD, .width = 2}, "(p)(q)(a out)"},
        {{.ops = "p linear x 5; q linear x 5 /model; a add p q" HEAD, .width = 2}, "(q)(p a out)"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        assert_string_equal(chains_of_kind(*state, test_plan(*state, &cases[i].job), "forward"),
                            cases[i].chains);
    }
}

/* Its layers meet in all four pairs of policies. */
static const test_job all_pairs = {
    "n tanh x /model; d linear n 6; p linear d 7 /model; q linear p 6 /model @1; "
    "s add q d /data; a relu s @2" HEAD,
    .replicas = 2, .stages = 3, .width = 2, .micro_batches = 4};

static void training_adds_the_other_kinds_of_chain(void **state)
{
    static const char *const wanted[][2] = {
        {"source", "(x)(y)"},
        {"forward", "(n)(d)(p)(q)(s)(a out)"},
        {"loss", "(loss)"},
        {"backward", "(a out)(s)(q)(p)(d)"},
        {"loss-accumulate", "(loss)"},
        {"loss-record", "(loss)"},
        {"gradient-accumulate", "(a out)(q)(p)(d)"},
        {"update", "(a out)(q)(p)(d)"},
        {"save", "(a out)(q)(p)(d)"},
    };
    const Rumor__V1__Plan *plan = test_plan(*state, &all_pairs);
    for (size_t i = 0; i < RUMOR_COUNT(wanted); i++) {
        assert_string_equal(chains_of_kind(*state, plan, wanted[i][0]), wanted[i][1]);
    }
}

static void connections_follow_the_boxing_table(void **state)
{
    static const char *const wanted[] = {
        "forward d > forward p: forward-boxing concat-batch clone d",
        "backward p > backward d: backward-boxing add split-batch d",
        "forward p > forward q: forward-boxing concat-features clone p",
        "backward q > backward p: backward-boxing add split-features p",
        "forward q > forward s: forward-boxing concat-features split-batch q",
        "backward s > backward q: backward-boxing concat-batch split-features q",
        "forward d > forward s: forward-boxing concat-batch split-batch d",
        "backward s > backward d: backward-boxing concat-batch split-batch d",
        "source x > forward n: forward-boxing concat-batch split-features x",
        "loss loss > backward a: backward-boxing concat-batch split-batch out",
        "forward a > backward a: one-to-one   a s",
        "loss-accumulate loss > loss-record loss: add-clone   loss",
        "gradient-accumulate d > update d: add-clone   d.bias d.weight",
        "gradient-accumulate p > update p: one-to-one   p.bias p.weight",
        "update d > save d: select   d.bias d.weight",
        "update p > save p: one-to-one   p.bias p.weight",
    };
    const Rumor__V1__Plan *plan = test_plan(*state, &all_pairs);
    for (size_t i = 0; i < RUMOR_COUNT(wanted); i++) {
        size_t found = 0;
        for (size_t j = 0; j < plan->n_connections; j++) {
            const Rumor__V1__Connection *edge = plan->connections[j];
            const Rumor__V1__Chain *src = plan->chains[edge->src];
            const Rumor__V1__Chain *dst = plan->chains[edge->dst];
            const char *text =
                rumor_arena_printf(*state, "%s %s > %s %s: %s %s %s %s", src->kind, *src->operators,
                                   dst->kind, *dst->operators, edge->kind, edge->combine,
                                   edge->distribute, join(*state, edge->tensors, edge->n_tensors));
            found += strcmp(text, wanted[i]) == 0;
        }
        if (found != 1) {
            fail_msg("%zu times: %s", found, wanted[i]);
        }
    }
}

static void a_chain_has_one_task_on_each_of_its_ranks(void **state)
{
    const Rumor__V1__JobSpec *spec = test_spec(*state, &all_pairs);
    const Rumor__V1__Plan *plan = test_plan_spec(*state, spec);
    for (size_t id = 0; id < plan->n_chains; id++) {
        const Rumor__V1__Chain *chain = plan->chains[id];
        size_t found = 0;
        for (size_t shard = 0; shard < plan->n_ranks; shard++) {
            const Rumor__V1__RankPlan *rank = plan->ranks[shard];
            for (size_t i = 0; i < rank->n_tasks; i++) {
                const Rumor__V1__Task *task = rank->tasks[i];
                if (task->chain == id && strcmp(task->kind, chain->kind) == 0) {
                    assert_int_equal(task->index, found);
                    assert_int_equal(task->count, chain->n_ranks);
                    assert_string_equal(task->parallel, chain->parallel);
                    assert_int_equal(rank->rank, chain->ranks[found++]);
                }
            }
        }
        assert_int_equal(found, chain->n_ranks);
    }
    /* Rank 7 is stage 1, replica 1, model 1. */
    assert_int_equal(rumor_plan_of_rank(plan, spec->grid, 7)->rank, 5);
}

static void a_plan_past_the_limit_is_refused(void **state)
{
    const char *ops = "t0 linear x 1 /model";
    for (int i = 1; i < 4; i++) {
        ops = rumor_arena_printf(*state, "%s; t%d linear t%d 1 /model", ops, i, i - 1);
    }
    ops = rumor_arena_printf(*state, "%s; a relu t3" HEAD, ops);
    assert_refused(*state, test_spec(*state, &(test_job){.ops = ops, .width = 1024, .batch = 1}),
                   "model.ops: the plan would have more than 4000000");
}

static void a_chain_of_100000_operators_is_planned(void **state)
{
    enum { OPERATORS = 100000 };
    char *ops;
    size_t size;
    FILE *out = open_memstream(&ops, &size);
    fputs("loss mse t1 x", out);
    for (int i = 1; i < OPERATORS - 1; i++) {
        fprintf(out, "; t%d tanh t%d", i, i + 1);
    }
    fprintf(out, "; t%d linear x %d", OPERATORS - 1, X_FEATURES);
    fclose(out);
    const Rumor__V1__JobSpec *spec = test_spec(*state, &(test_job){.ops = ops});
    free(ops);
    const Rumor__V1__Plan *plan = test_plan_spec(*state, spec);
    assert_int_equal(plan->n_operators, OPERATORS);
    assert_int_equal(plan->chains[1]->n_operators, OPERATORS - 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(bad_models_are_refused_by_operator_name),
        ARENA_TEST(bad_settings_around_a_model_are_refused),
        ARENA_TEST(doubtful_jobs_get_warnings),
        ARENA_TEST(an_unknown_width_of_x_fits_any_other),
        ARENA_TEST(placement_follows_the_first_input),
        ARENA_TEST(the_order_is_the_job_s_choice),
        ARENA_TEST(neighbours_merge_unless_that_makes_a_cycle),
        ARENA_TEST(training_adds_the_other_kinds_of_chain),
        ARENA_TEST(connections_follow_the_boxing_table),
        ARENA_TEST(a_chain_has_one_task_on_each_of_its_ranks),
        ARENA_TEST(a_plan_past_the_limit_is_refused),
        ARENA_TEST(a_chain_of_100000_operators_is_planned),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
