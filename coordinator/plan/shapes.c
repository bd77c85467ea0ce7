/* The width of every tensor of a model. A width of 0 is not known yet, and fits any other. */
#include "common/macros.h"
#include "coordinator/plan/model.h"

/* Matrix libraries count in 32 bits. */
enum { MAX_FEATURES = 1 << 24, MAX_TENSOR_ELEMENTS = INT32_MAX };

static rumor_status check_same_width(const rumor_model *model, uint32_t op, rumor_error *err)
{
    const rumor_node *first = &model->nodes[model->nodes[op].inputs[0]];
    const rumor_node *second = &model->nodes[model->nodes[op].inputs[1]];
    if (first->features && second->features && first->features != second->features) {
        return rumor_refuse_operator(model, op, ".inputs", err,
                                     "needs inputs of one shape, but '%s' has %u features and "
                                     "'%s' has %u",
                                     first->name, first->features, second->name, second->features);
    }
    return RUMOR_OK;
}

/* The losses decide what y holds. `values_reader` is an earlier mse that reads it, or RUMOR_NONE.
 */
static rumor_status read_target(rumor_model *model, uint32_t op, uint32_t *values_reader,
                                rumor_error *err)
{
    const rumor_node *node = &model->nodes[op];
    uint32_t features = model->nodes[node->inputs[0]].features;
    rumor_node *y = &model->nodes[model->y];
    bool wants_labels = node->kind->id == RUMOR_OP_CROSS_ENTROPY;
    if (node->inputs[1] != model->y) {
        return wants_labels ? rumor_refuse_operator(model, op, ".inputs[1]", err,
                                                    "needs the labels y here, not '%s'",
                                                    model->nodes[node->inputs[1]].name)
                            : check_same_width(model, op, err);
    }
    uint32_t rival = wants_labels ? *values_reader : model->scorer;
    if (rival != RUMOR_NONE) {
        return rumor_refuse_operator(model, op, ".inputs[1]", err,
                                     "and '%s' disagree on whether y holds labels or values",
                                     model->nodes[rival].name);
    }
    if (wants_labels) {
        bool is_first = model->scorer == RUMOR_NONE;
        model->classes = is_first ? features : RUMOR_MIN(model->classes, features);
        model->scorer = is_first ? op : RUMOR_MAX(model->scorer, op);
        y->features = 1;
        return RUMOR_OK;
    }
    RUMOR_TRY(check_same_width(model, op, err));
    *values_reader = op;
    y->features = RUMOR_MAX(y->features, features);
    return RUMOR_OK;
}

static rumor_status infer_output(rumor_model *model, uint32_t op, rumor_error *err)
{
    rumor_node *node = &model->nodes[op];
    uint32_t stated = model->spec->model->ops[op]->features;
    if (node->kind->id == RUMOR_OP_LINEAR) {
        if (stated == 0 || stated > MAX_FEATURES) {
            return rumor_refuse_operator(model, op, ".features", err,
                                         "needs from 1 to %d output features", MAX_FEATURES);
        }
        node->features = stated;
        return RUMOR_OK;
    }
    if (node->input_count > 1) {
        RUMOR_TRY(check_same_width(model, op, err));
    }
    for (uint32_t i = 0; i < node->input_count; i++) {
        node->features = RUMOR_MAX(node->features, model->nodes[node->inputs[i]].features);
    }
    return RUMOR_OK;
}

static rumor_status check_width(const rumor_model *model, uint32_t op, rumor_error *err)
{
    const rumor_node *node = &model->nodes[op];
    uint32_t stated = model->spec->model->ops[op]->features;
    uint32_t features = model->nodes[node->kind->is_loss ? node->inputs[0] : op].features;
    if (stated && features && stated != features) {
        return rumor_refuse_operator(model, op, ".features", err,
                                     "states %u features, but %s keeps the shape of '%s', which "
                                     "has %u",
                                     stated, node->kind->name, model->nodes[node->inputs[0]].name,
                                     features);
    }
    features = RUMOR_MAX(features, model->nodes[node->inputs[0]].features);
    if ((uint64_t)features * model->rows > MAX_TENSOR_ELEMENTS) {
        return rumor_refuse_operator(model, op, "", err,
                                     "has %u features for each of %u samples, more than %d values; "
                                     "raise train.microBatches",
                                     features, model->rows, MAX_TENSOR_ELEMENTS);
    }
    return RUMOR_OK;
}

rumor_status rumor_model_infer_shapes(rumor_model *model, rumor_error *err)
{
    const Rumor__V1__TrainSpec *train = model->spec->train;
    model->rows = (train->batch - 1) / train->micro_batches + 1;
    model->nodes[model->x].features = model->spec->data->features;
    model->scorer = RUMOR_NONE;
    uint32_t values_reader = RUMOR_NONE;
    for (uint32_t i = 0; i < model->count; i++) {
        uint32_t op = model->order[i];
        const rumor_node *node = &model->nodes[op];
        if (!node->kind) {
            continue;
        }
        for (uint32_t j = 0; j < (node->kind->is_loss ? 1 : node->input_count); j++) {
            if (node->inputs[j] == model->y) {
                return rumor_refuse_operator(model, op, ".inputs", err, "reads y, which %s",
                                             "can only be the second input of a loss");
            }
        }
        RUMOR_TRY(node->kind->is_loss ? read_target(model, op, &values_reader, err)
                                      : infer_output(model, op, err));
        RUMOR_TRY(check_width(model, op, err));
    }
    return RUMOR_OK;
}
