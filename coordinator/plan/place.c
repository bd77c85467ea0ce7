/* Each operator's stage and policy. */
#include <string.h>

#include "common/macros.h"
#include "common/placement.h"
#include "common/suggest.h"
#include "coordinator/plan/model.h"

uint32_t rumor_model_rank(const rumor_model *model, uint32_t stage, uint32_t index)
{
    const Rumor__V1__GridSpec *grid = model->spec->grid;
    return rumor_axis_move(grid, "model", rumor_axis_move(grid, "pipe", 0, stage), index);
}

static rumor_status read_grid(rumor_model *model, rumor_error *err)
{
    const Rumor__V1__GridSpec *grid = model->spec->grid;
    for (size_t i = 0; i < grid->n_axes; i++) {
        const char *axis = grid->axes[i];
        bool is_known = !strcmp(axis, "data") || !strcmp(axis, "pipe") || !strcmp(axis, "model");
        if (!is_known && grid->dims[i] > 1) {
            return rumor_fail(err, RUMOR_INVALID,
                              "grid.axes[%zu]: a declared model has no work for the axis '%s'; use "
                              "data, pipe and model",
                              i, axis);
        }
    }
    if (rumor_shard_count(grid) > RUMOR_MAX_REPLICA_RANKS) {
        return rumor_fail(err, RUMOR_INVALID,
                          "grid.dims: pipe times model is %u ranks, more than the limit, %d",
                          rumor_shard_count(grid), RUMOR_MAX_REPLICA_RANKS);
    }
    model->stages = rumor_axis_size(grid, "pipe");
    model->width = rumor_axis_size(grid, "model");
    return RUMOR_OK;
}

static rumor_status choose_policy(rumor_model *model, uint32_t op, rumor_error *err)
{
    const char *const policies[] = {rumor_policy_name(false), rumor_policy_name(true)};
    const char *stated = model->spec->model->ops[op]->parallel;
    rumor_node *node = &model->nodes[op];
    if (!*stated) {
        node->split = node->kind->element_wise && model->nodes[node->inputs[0]].split;
        return RUMOR_OK;
    }
    size_t policy;
    if (RUMOR_CHOOSE("", "policy", stated, policies, &policy, err) != RUMOR_OK) {
        return rumor_fail_within(err, RUMOR_INVALID, "model.ops[%u].parallel: operator '%s'", op,
                                 node->name);
    }
    node->split = policy == 1;
    if (node->split && node->kind->needs_whole_rows) {
        return rumor_refuse_operator(model, op, ".parallel", err,
                                     "cannot split its features, since %s needs all of them; use "
                                     "parallel: data",
                                     node->kind->name);
    }
    return RUMOR_OK;
}

static rumor_status choose_stage(rumor_model *model, uint32_t op, rumor_error *err)
{
    const Rumor__V1__OperatorSpec *declared = model->spec->model->ops[op];
    rumor_node *node = &model->nodes[op];
    node->stage = declared->has_stage_case ? declared->stage : model->nodes[node->inputs[0]].stage;
    if (node->stage >= model->stages) {
        return rumor_refuse_operator(model, op, ".stage", err,
                                     "is in stage %u, but the grid's pipe axis ends at stage %u",
                                     node->stage, model->stages - 1);
    }
    for (uint32_t i = 0; i < node->input_count; i++) {
        rumor_node *input = &model->nodes[node->inputs[i]];
        if (node->inputs[i] == model->y) {
            input->stage = RUMOR_MIN(input->stage, node->stage);
        } else if (input->stage > node->stage) {
            return rumor_refuse_operator(model, op, ".stage", err,
                                         "is in stage %u, but reads '%s' from the later stage %u",
                                         node->stage, input->name, input->stage);
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_model_place(rumor_model *model, rumor_error *err)
{
    RUMOR_TRY(read_grid(model, err));
    /* y is loaded in the first stage that reads it. */
    model->nodes[model->y].stage = model->stages - 1;
    bool is_used[RUMOR_MAX_REPLICA_RANKS] = {false};
    for (uint32_t i = 0; i < model->count; i++) {
        uint32_t op = model->order[i];
        if (model->nodes[op].kind) {
            RUMOR_TRY(choose_policy(model, op, err));
            RUMOR_TRY(choose_stage(model, op, err));
            is_used[model->nodes[op].stage] = true;
        }
    }
    for (uint32_t stage = 0; stage < model->stages; stage++) {
        if (!is_used[stage]) {
            return rumor_fail(err, RUMOR_INVALID,
                              "model.ops: no operator is in stage %u; give one `stage: %u` or "
                              "shorten the grid's pipe axis",
                              stage, stage);
        }
    }
    return RUMOR_OK;
}
