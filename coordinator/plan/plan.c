/* The planner's steps, from operators to chains, boxing and tasks. */
#include "coordinator/plan/plan.h"

#include "common/placement.h"
#include "coordinator/plan/costs.h"
#include "coordinator/plan/tasks.h"
#include "coordinator/plan/warnings.h"

/* For a step of all ranks, these bound the schedules' memory and the dry run's time. */
enum { MAX_SCHEDULED_EVENTS = 1000000, MAX_TRANSFERS = 50000000 };

static double count_weights(const rumor_model *model, const rumor_node *node)
{
    if (!node->kind->has_weights) {
        return 0;
    }
    double columns = node->kind->id == RUMOR_OP_LINEAR ? model->nodes[node->inputs[0]].features : 1;
    return node->features * (columns + 1);
}

static rumor_status list_operators(rumor_arena *arena, rumor_arena *scratch,
                                   const rumor_model *model, Rumor__V1__Plan *plan,
                                   rumor_error *err)
{
    int32_t *places = RUMOR_NEW(scratch, int32_t, model->y + 1);
    if (!places) {
        return rumor_fail_memory(err, "the plan's operators");
    }
    for (uint32_t i = 0; i < model->count; i++) {
        const rumor_node *node = &model->nodes[model->order[i]];
        places[model->order[i]] = node->kind ? (int32_t)plan->n_operators : -1;
        if (!node->kind) {
            continue;
        }
        Rumor__V1__PlannedOperator *listed = RUMOR_ADD(arena, plan, operators, planned_operator);
        int32_t *producers = RUMOR_NEW(arena, int32_t, node->input_count);
        if (!listed || !producers) {
            return rumor_fail_memory(err, "the plan's operators");
        }
        for (uint32_t j = 0; j < node->input_count; j++) {
            producers[j] = places[node->inputs[j]];
        }
        listed->producers = producers;
        listed->n_producers = node->input_count;
        const Rumor__V1__OperatorSpec *declared = model->spec->model->ops[model->order[i]];
        listed->name = declared->name;
        listed->kind = declared->kind;
        listed->inputs = declared->inputs;
        listed->n_inputs = declared->n_inputs;
        listed->features = node->features;
        listed->stage = node->stage;
        listed->parallel = (char *)rumor_policy_name(node->split);
        listed->parameters = count_weights(model, node);
        listed->chain = node->chain;
        plan->parameters += listed->parameters;
    }
    return RUMOR_OK;
}

static rumor_status check_step_size(const Rumor__V1__Plan *plan, uint32_t micro_batches,
                                    rumor_error *err)
{
    uint64_t events = 0;
    uint64_t transfers = 0;
    for (size_t i = 0; i < plan->n_ranks; i++) {
        const Rumor__V1__RankPlan *rank = plan->ranks[i];
        events += 2 + rank->n_routes;
        for (size_t j = 0; j < rank->n_tasks; j++) {
            transfers += rank->tasks[j]->n_transfers;
        }
        for (size_t j = 0; j < rank->n_routes; j++) {
            transfers += rank->routes[j]->n_transfers;
        }
    }
    if (events * micro_batches > MAX_SCHEDULED_EVENTS ||
        transfers * micro_batches > MAX_TRANSFERS) {
        return rumor_fail(err, RUMOR_INVALID,
                          "train.microBatches: with %u, a replica's step has more than %d passes "
                          "and handovers or %d transfers; use fewer",
                          micro_batches, MAX_SCHEDULED_EVENTS, MAX_TRANSFERS);
    }
    return RUMOR_OK;
}

static rumor_status plan_model(rumor_arena *arena, rumor_arena *scratch,
                               const Rumor__V1__JobSpec *spec, Rumor__V1__Plan *plan,
                               rumor_error *err)
{
    rumor_model model;
    RUMOR_TRY(rumor_model_read(arena, scratch, spec, plan, &model, err));
    RUMOR_TRY(rumor_model_infer_shapes(&model, err));
    RUMOR_TRY(rumor_model_place(&model, err));

    rumor_chains chains;
    RUMOR_TRY(rumor_chains_merge(scratch, &model, &chains, err));
    RUMOR_TRY(rumor_chains_describe(arena, scratch, &model, &chains, plan, err));
    RUMOR_TRY(list_operators(arena, scratch, &model, plan, err));

    uint32_t micro_batches = spec->train->micro_batches;
    RUMOR_TRY(rumor_tasks_create(arena, scratch, &model, &chains, plan, err));
    RUMOR_TRY(check_step_size(plan, micro_batches, err));
    for (size_t i = 0; i < plan->n_ranks; i++) {
        RUMOR_TRY(rumor_buffers_assign(scratch, plan->ranks[i], err));
        RUMOR_TRY(rumor_pipeline_schedule(arena, model.stages, micro_batches, plan->ranks[i], err));
    }
    RUMOR_TRY(rumor_plan_dry_run(plan, err));
    return rumor_plan_add_warnings(arena, &model, plan, err);
}

rumor_status rumor_plan_create(rumor_arena *arena, const Rumor__V1__JobSpec *spec,
                               Rumor__V1__Plan **out, rumor_error *err)
{
    *out = NULL;
    Rumor__V1__Plan *plan = rumor_message_new(arena, &rumor__v1__plan__descriptor);
    if (!plan) {
        return rumor_fail_memory(err, "a plan");
    }
    plan->name = spec->name;
    rumor_arena scratch = {.budget = arena->budget};
    rumor_status status = spec->model ? plan_model(arena, &scratch, spec, plan, err) : RUMOR_OK;
    if (status == RUMOR_OK) {
        status = rumor_plan_add_costs(arena, &scratch, spec, plan, err);
    }
    arena->refusal = scratch.refusal ? scratch.refusal : arena->refusal;
    rumor_arena_free(&scratch);
    *out = status == RUMOR_OK ? plan : NULL;
    return status;
}

Rumor__V1__RankPlan *rumor_plan_of_rank(const Rumor__V1__Plan *plan,
                                        const Rumor__V1__GridSpec *grid, uint32_t rank)
{
    uint32_t shard = rumor_shard_of(grid, rank);
    return shard < plan->n_ranks ? plan->ranks[shard] : NULL;
}
