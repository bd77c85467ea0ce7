/* Each rank's schedule, buffers and costs, and the dry run over all of them. */
#include <math.h>

#include "coordinator/plan/tasks.h"
#include "tests/unit/planner/jobs.h"

#define PIPELINE                                                                                   \
    "a linear x 6; b linear a 6 @1 /model; c add b a @2; d linear c 4 @3; loss cross-entropy d y"
#define MLP "a linear x 8; b relu a; c linear b 4; loss cross-entropy c y"

static void stages_alternate_one_forward_with_one_backward(void **state)
{
    enum { STAGES = 4 };
    for (uint32_t count = 1; count <= 6; count++) {
        const Rumor__V1__Plan *plan = test_plan(
            *state, &(test_job){.ops = PIPELINE, .stages = STAGES, .micro_batches = count});
        for (uint32_t stage = 0; stage < STAGES; stage++) {
            const Rumor__V1__RankPlan *rank = plan->ranks[stage];
            uint32_t forward = 0;
            uint32_t backward = 0;
            uint32_t most_held = 0;
            for (size_t i = 0; i < rank->n_schedule; i++) {
                const Rumor__V1__Turn *turn = rank->schedule[i];
                if (strcmp(turn->pass, "forward") == 0) {
                    assert_int_equal(turn->tick, stage + 2 * forward);
                    assert_int_equal(turn->micro_batch, forward++);
                } else if (strcmp(turn->pass, "backward") == 0) {
                    assert_int_equal(turn->tick, 2 * STAGES - 1 - stage + 2 * backward);
                    assert_int_equal(turn->micro_batch, backward++);
                }
                most_held = RUMOR_MAX(most_held, forward - backward);
            }
            assert_int_equal(backward, count);
            assert_int_equal(most_held, RUMOR_MIN(STAGES - stage, count));
            assert_int_equal(rank->slots, most_held);
            for (size_t i = 0; i < rank->n_evaluation; i++) {
                assert_string_not_equal(rank->evaluation[i]->pass, "backward");
            }
        }
    }
}

static void random_plans_pass_the_dry_run(void **state)
{
    for (uint64_t seed = 0; seed < 300; seed++) {
        test_job job = test_random_job(*state, seed, 5);
        assert_int_equal(rumor_plan_dry_run(test_plan(*state, &job), NULL), RUMOR_OK);
        rumor_arena_free(*state);
    }
}

static void assert_dry_run_fails(const Rumor__V1__Plan *plan, const char *words)
{
    ASSERT_FAILS(rumor_plan_dry_run(plan, &err), RUMOR_INTERNAL, words);
}

static void the_dry_run_finds_broken_plans(void **state)
{
    const test_job job = {PIPELINE, .stages = 4, .width = 2, .micro_batches = 4};
    Rumor__V1__Plan *plan = test_plan(*state, &job);
    plan->ranks[0]->routes[0]->transfers[0]->rows--;
    assert_dry_run_fails(plan, "values of micro-batch 0");

    plan = test_plan(*state, &job);
    plan->ranks[7]->n_record = 0;
    assert_dry_run_fails(plan, "in a step, shard 0 would wait for ever");

    plan = test_plan(*state, &job);
    plan->ranks[2]->n_evaluation--;
    assert_dry_run_fails(plan, "in an evaluation");
}

static void sends_are_not_taken_to_be_buffered(void **state)
{
    Rumor__V1__Plan *plan = test_plan(
        *state, &(test_job){.ops = "a linear x 4 /model; loss cross-entropy a y", .width = 2});
    /* Both ranks send their part of x in one batch, and receive the other only in the next. */
    for (size_t shard = 0; shard < 2; shard++) {
        Rumor__V1__Task *first = NULL;
        Rumor__V1__Task **task = plan->ranks[shard]->tasks;
        while (!first) {
            first = (*task)->n_transfers > 0 ? *task : NULL;
            task++;
        }
        assert_int_equal(first->n_transfers, 2);
        assert_int_equal((*task)->n_transfers, 0);
        size_t send = first->transfers[0]->send ? 0 : 1;
        (*task)->transfers = first->transfers + 1 - send;
        first->transfers += send;
        first->n_transfers = (*task)->n_transfers = 1;
    }
    assert_dry_run_fails(plan, "would wait for ever");
}

static void the_first_layer_computes_no_input_gradient(void **state)
{
    const Rumor__V1__RankPlan *rank = test_plan(*state, &(test_job){.ops = MLP})->ranks[0];
    const char *text = "";
    for (size_t i = 0; i < rank->n_tasks; i++) {
        for (size_t j = 0; j < rank->tasks[i]->n_instructions; j++) {
            const Rumor__V1__Instruction *step = rank->tasks[i]->instructions[j];
            text = rumor_arena_printf(*state, "%s%s%s:%zu ", text, step->name,
                                      step->backward ? "'" : "", step->n_writes);
        }
    }
    assert_string_equal(text, "x:1 y:1 a:1 b:1 c:1 loss:0 loss':1 c':1 b':1 a':0 ");
}

static void gradients_share_the_scratch_area(void **state)
{
    const Rumor__V1__RankPlan *rank =
        test_plan(*state,
                  &(test_job){.ops = "a linear x 64; b tanh a; c tanh b; d tanh c; e tanh d; "
                                     "f tanh e; g linear f 5; loss mse g x",
                              .batch = 64})
            ->ranks[0];
    enum { WIDE = 64 * 64 * 4, NARROW = 64 * 5 * 4 };
    assert_int_equal(rank->slot_bytes, 6 * WIDE + 2 * NARROW);
    assert_int_equal(rank->scratch_bytes, 2 * WIDE + NARROW);
}

static void a_rank_holds_only_its_shard(void **state)
{
    const Rumor__V1__Plan *plan = test_plan(
        *state, &(test_job){.ops = "a linear x 7 /model; b linear a 4; loss cross-entropy b y",
                            .width = 3});
    static const uint32_t rows[] = {3, 2, 2};
    static const uint32_t first_rows[] = {0, 3, 5};
    for (size_t i = 0; i < 3; i++) {
        const Rumor__V1__RankPlan *rank = plan->ranks[i];
        assert_int_equal(rank->split_tensors, 2);
        assert_string_equal(rank->weights[1]->name, "a.bias");
        assert_int_equal(rank->weights[1]->split_id, 2);
        assert_int_equal(rank->weights[0]->shape[0], rows[i]);
        assert_int_equal(rank->weights[0]->first_row, first_rows[i]);
        assert_true(!rank->weights[0]->replicated && rank->weights[2]->replicated);
        uint32_t parameters = rows[i] * (X_FEATURES + 1) + 4 * 8;
        assert_int_equal(rank->memory->weights, 4 * parameters);
        assert_int_equal(rank->memory->optimizer, 8 * parameters);
        /* Its 4 samples of x to two ranks, their 8 of its features, and its 4 of theirs back. */
        assert_int_equal(rank->traffic->boxing,
                         4 * (2 * 4 * X_FEATURES + 8 * rows[i] + 4 * (7 - rows[i])));
    }
}

static void bytes_between_nodes_follow_the_algorithm(void **state)
{
    static const struct {
        const char *sync;
        double between_nodes;
    } cases[] = {
        {"", 7},
        {"\"algorithm\": \"gossip\"", 4},
        {"\"algorithm\": \"allreduce\", \"wire\": \"int4\"", 7 * 18 / 128.0},
        {"\"algorithm\": \"stream\", \"every\": 4", 7 * 18 / 128.0 / 4},
        {"\"wire\": \"int8\", \"every\": 2, \"outer\": {\"kind\": \"local\"}", 34 / 64.0},
        {"\"wire\": \"bf16\"", 2},
        {"\"every\": 4", 1},
        {"\"algorithm\": \"allreduce\"", 7},
        {"\"algorithm\": \"average\", \"every\": 2", 3.5},
        {"\"group\": {\"size\": 2}", 4},
        {"\"outer\": {\"kind\": \"slowmo\", \"every\": 3}", 5},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        const char *more = rumor_arena_printf(*state, "\"sync\": {%s}", cases[i].sync);
        const Rumor__V1__Plan *plan =
            test_plan(*state, &(test_job){.ops = MLP, .replicas = 8, .more = more});
        if (fabs(plan->node_bytes / plan->parameters - cases[i].between_nodes) > 1e-9) {
            fail_msg("%s: %g", more, plan->node_bytes / plan->parameters);
        }
        assert_int_equal(plan->allreduce_bytes, 7 * plan->parameters);
    }
}

static void a_weight_with_its_own_group_is_sent_only_there(void **state)
{
    static const char more[] =
        "\"sync\": {\"algorithm\": \"allreduce\"}, \"optimizer\": {\"overrides\": ["
        "{\"match\": \"a.weight\", \"group\": {\"size\": 1}},"
        "{\"match\": \"c.weight\", \"group\": {\"size\": 2}}]}";
    const Rumor__V1__Plan *plan =
        test_plan(*state, &(test_job){.ops = MLP, .replicas = 8, .more = more});
    enum { C_WEIGHT = 4 * 8, BIASES = 8 + 4 };
    assert_int_equal(plan->node_bytes, 4 * C_WEIGHT + 7 * BIASES);
    assert_int_equal(plan->ranks[0]->traffic->sync, plan->node_bytes);
    assert_int_equal(plan->allreduce_bytes, 7 * plan->parameters);
}

static void a_job_without_a_model_has_only_its_traffic(void **state)
{
    Rumor__V1__JobSpec *spec = test_spec(*state, &(test_job){.ops = MLP, .replicas = 2});
    spec->model = NULL;
    spec->optimizer = NULL;
    spec->data = NULL;
    spec->train = NULL;
    const Rumor__V1__Plan *plan = test_plan_spec(*state, spec);
    assert_null(rumor_plan_of_rank(plan, spec->grid, 0));
    assert_null(plan->optimizer);
    assert_int_equal(plan->bytes_per_parameter->between_nodes, 4);
}

/* The caller frees it. */
static char *as_json(const Rumor__V1__Plan *plan)
{
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    assert_true(rumor_plan_write_json(plan, false, out));
    fclose(out);
    return text;
}

static void json_abridges_a_very_large_plan(void **state)
{
    static const struct {
        test_job job;
        bool has_instructions;
    } cases[] = {
        {{.ops = MLP}, true},
        {{.ops = MLP, .batch = 80000, .micro_batches = 80000}, false},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        char *text = as_json(test_plan(*state, &cases[i].job));
        assert_non_null(strstr(text, "\"activations\""));
        assert_non_null(strstr(text, "\"pass\""));
        assert_int_equal(strstr(text, "\"reads\"") != NULL, cases[i].has_instructions);
        assert_int_equal(strstr(text, "too large to show") == NULL, cases[i].has_instructions);
        free(text);
    }

    Rumor__V1__Plan *plan = test_plan(*state, &(test_job){.ops = MLP});
    Rumor__V1__Chain *chain = plan->chains[0];
    plan->n_chains = 200000;
    plan->chains = RUMOR_NEW(*state, Rumor__V1__Chain *, plan->n_chains);
    for (size_t i = 0; i < plan->n_chains; i++) {
        plan->chains[i] = chain;
    }
    char *text = as_json(plan);
    assert_non_null(strstr(text, "it has only the operators"));
    assert_true(strlen(text) < 10000);
    assert_int_equal(plan->n_warnings, 0);
    free(text);
}

static void memory_covers_the_final_mean(void **state)
{
    static const struct {
        uint32_t replicas;
        const char *more;
        double bytes_per_parameter;
    } cases[] = {
        {1, NULL, 4 + 4},
        {4, "\"topology\": {\"graph\": \"ring\", \"peers\": 1}", 4 + 2 * 4},
        {4, "\"topology\": {\"graph\": \"ring\", \"peers\": 1}, \"sync\": {\"wire\": \"bf16\"}",
         4 + 4},
        {4, "\"sync\": {\"algorithm\": \"allreduce\"}", 4 + 4},
        {4,
         "\"topology\": {\"graph\": \"ring\", \"peers\": 1}, \"sync\": {\"group\": {\"size\": 2}}",
         4 + 4 + 2 * 4},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        test_job job = {.ops = MLP, .replicas = cases[i].replicas, .more = cases[i].more};
        const Rumor__V1__Plan *plan = test_plan(*state, &job);
        assert_int_equal(plan->ranks[0]->memory->sync,
                         plan->parameters * cases[i].bytes_per_parameter);
    }
}

static void planning_stops_cleanly_wherever_its_budget_ends(void **state)
{
    for (uint64_t seed = 0; seed < 8; seed++) {
        test_job job = test_random_job(*state, seed, 3);
        const Rumor__V1__JobSpec *spec = test_spec(*state, &job);
        /* Blocks are cut to the free bytes, so these move the failure through the allocations. */
        for (size_t free_bytes = 0;; free_bytes += 48) {
            rumor_budget budget = {.limit_bytes = SIZE_MAX};
            rumor_arena arena = {
                .budget = &budget, .free_bytes = free_bytes, .limit_bytes = free_bytes + 1};
            Rumor__V1__Plan *plan;
            rumor_status status = rumor_plan_create(&arena, spec, &plan, NULL);
            assert_true(status == RUMOR_OK || arena.refusal == RUMOR_ARENA_OVER_LIMIT);
            rumor_arena_free(&arena);
            assert_int_equal(budget.used_bytes, 0);
            if (status == RUMOR_OK) {
                break;
            }
        }
        for (rumor_budget budget = {0};; budget.limit_bytes += 1024) {
            rumor_arena arena = {.budget = &budget};
            Rumor__V1__Plan *plan;
            rumor_status status = rumor_plan_create(&arena, spec, &plan, NULL);
            assert_true(status == RUMOR_OK || arena.refusal == RUMOR_ARENA_OVER_BUDGET);
            rumor_arena_free(&arena);
            if (status == RUMOR_OK) {
                break;
            }
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(memory_covers_the_final_mean),
        ARENA_TEST(planning_stops_cleanly_wherever_its_budget_ends),
        ARENA_TEST(stages_alternate_one_forward_with_one_backward),
        ARENA_TEST(random_plans_pass_the_dry_run),
        ARENA_TEST(the_dry_run_finds_broken_plans),
        ARENA_TEST(sends_are_not_taken_to_be_buffered),
        ARENA_TEST(the_first_layer_computes_no_input_gradient),
        ARENA_TEST(gradients_share_the_scratch_area),
        ARENA_TEST(a_rank_holds_only_its_shard),
        ARENA_TEST(bytes_between_nodes_follow_the_algorithm),
        ARENA_TEST(a_weight_with_its_own_group_is_sent_only_there),
        ARENA_TEST(json_abridges_a_very_large_plan),
        ARENA_TEST(a_job_without_a_model_has_only_its_traffic),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
