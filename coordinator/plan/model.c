/* From a list of operators to a graph and an order, refusing what is no trainable model. */
#include "coordinator/plan/model.h"

#include <ctype.h>
#include <jansson.h>
#include <string.h>

#include "common/suggest.h"
#include "coordinator/plan/warnings.h"

enum { REPORTED_NODES = 4 };

static rumor_status check_name(const char *name, uint32_t op, rumor_error *err)
{
    size_t length = strlen(name);
    if (length == 0 || length > RUMOR_MAX_OPERATOR_NAME) {
        return rumor_fail(err, RUMOR_INVALID,
                          "model.ops[%u].name: an operator needs a name of 1 to %d bytes", op,
                          RUMOR_MAX_OPERATOR_NAME);
    }
    for (size_t i = 0; i < length; i++) {
        if (iscntrl((unsigned char)name[i])) {
            return rumor_fail(err, RUMOR_INVALID,
                              "model.ops[%u].name: a name cannot hold control characters", op);
        }
    }
    return RUMOR_OK;
}

static rumor_status declare(rumor_model *model, json_t *numbers, uint32_t op, rumor_error *err)
{
    const Rumor__V1__OperatorSpec *declared = model->spec->model->ops[op];
    rumor_node *node = &model->nodes[op];
    RUMOR_TRY(check_name(declared->name, op, err));
    node->name = declared->name;
    const json_t *taken = json_object_get(numbers, node->name);
    if (taken) {
        bool by_data = json_integer_value(taken) >= model->x;
        return rumor_refuse_operator(model, op, ".name", err, "has the name of %s",
                                     by_data ? "a data input" : "an earlier operator");
    }
    if (rumor_operator_kind_find("", declared->kind, &node->kind, err) != RUMOR_OK) {
        return rumor_fail_within(err, RUMOR_INVALID, "model.ops[%u].kind: operator '%s'", op,
                                 node->name);
    }
    if (json_object_set_new_nocheck(numbers, node->name, json_integer(op)) != 0) {
        return rumor_fail_memory(err, "the operators' names");
    }
    return RUMOR_OK;
}

static rumor_status refuse_input_count(const rumor_model *model, uint32_t op, rumor_error *err)
{
    const rumor_operator_kind *kind = model->nodes[op].kind;
    return rumor_refuse_operator(model, op, ".inputs", err, "has %zu inputs, but %s takes %u",
                                 model->spec->model->ops[op]->n_inputs, kind->name, kind->inputs);
}

static rumor_status resolve_inputs(rumor_model *model, const json_t *numbers, uint32_t op,
                                   rumor_error *err)
{
    const Rumor__V1__OperatorSpec *declared = model->spec->model->ops[op];
    rumor_node *node = &model->nodes[op];
    if (declared->n_inputs > RUMOR_MAX_INPUTS) {
        return refuse_input_count(model, op, err);
    }
    for (uint32_t i = 0; i < declared->n_inputs; i++) {
        const json_t *number = json_object_get(numbers, declared->inputs[i]);
        size_t input = (size_t)json_integer_value(number);
        if (!number && rumor_choose("", "input", declared->inputs[i], model->nodes, model->y + 1,
                                    sizeof *node, &input, err) != RUMOR_OK) {
            return rumor_fail_within(err, RUMOR_INVALID, "model.ops[%u].inputs[%u]: operator '%s'",
                                     op, i, node->name);
        }
        node->inputs[node->input_count++] = (uint32_t)input;
    }
    return RUMOR_OK;
}

static rumor_status resolve_names(rumor_model *model, rumor_error *err)
{
    model->nodes[model->x].name = "x";
    model->nodes[model->y].name = "y";
    json_t *numbers = json_pack("{sisi}", "x", (int)model->x, "y", (int)model->y);
    rumor_status status = numbers ? RUMOR_OK : rumor_fail_memory(err, "the operators' names");
    for (uint32_t op = 0; status == RUMOR_OK && op < model->x; op++) {
        status = declare(model, numbers, op, err);
    }
    for (uint32_t op = 0; status == RUMOR_OK && op < model->x; op++) {
        status = resolve_inputs(model, numbers, op, err);
    }
    json_decref(numbers);
    return status;
}

/* Node n's tensor is the graph's node `operators + n`, which exists only if something reads it. */
static rumor_status build_graph(rumor_arena *scratch, const rumor_model *model, rumor_graph *graph,
                                rumor_error *err)
{
    uint32_t operators = model->x;
    *graph = (rumor_graph){.operators = operators, .nodes = operators + model->y + 1};
    graph->names = RUMOR_NEW(scratch, const char *, graph->nodes);
    bool *is_read = RUMOR_NEW(scratch, bool, model->y + 1);
    rumor_graph_edge *edges =
        RUMOR_NEW(scratch, rumor_graph_edge, (size_t)operators * (RUMOR_MAX_INPUTS + 1));
    if (!graph->names || !is_read || !edges) {
        return rumor_fail_memory(err, "the operator graph");
    }
    for (uint32_t node = 0; node < graph->nodes; node++) {
        graph->names[node] = model->nodes[node < operators ? node : node - operators].name;
    }
    size_t count = 0;
    for (uint32_t op = 0; op < operators; op++) {
        for (uint32_t i = 0; i < model->nodes[op].input_count; i++) {
            uint32_t input = model->nodes[op].inputs[i];
            edges[count++] = (rumor_graph_edge){operators + input, op};
            if (input < operators && !is_read[input]) {
                edges[count++] = (rumor_graph_edge){input, operators + input};
            }
            is_read[input] = true;
        }
    }
    return rumor_graph_connect(scratch, graph, edges, count, err);
}

static rumor_status order_nodes(rumor_arena *scratch, rumor_model *model, const rumor_graph *graph,
                                rumor_error *err)
{
    static const char *const kinds[] = {
        [RUMOR_TOPOLOGICAL] = "topological",
        [RUMOR_DEPTH_FIRST] = "depth-first",
    };
    size_t kind = RUMOR_TOPOLOGICAL;
    if (*model->spec->model->order) {
        RUMOR_TRY(
            RUMOR_CHOOSE("model.order", "order", model->spec->model->order, kinds, &kind, err));
    }
    rumor_order order;
    rumor_status status = rumor_graph_order(scratch, graph, (rumor_order_kind)kind, &order, err);
    if (status != RUMOR_OK) {
        return rumor_fail_within(err, status, "model.ops");
    }
    model->order = RUMOR_NEW(scratch, uint32_t, model->y + 1);
    if (!model->order) {
        return rumor_fail_memory(err, "an order");
    }
    for (uint32_t source = model->x; source <= model->y; source++) {
        if (!graph->dropped[graph->operators + source]) {
            model->order[model->count++] = source;
        }
    }
    memcpy(model->order + model->count, order.operators, order.count * sizeof *order.operators);
    model->count += order.count;
    return RUMOR_OK;
}

static rumor_status check_connected(rumor_arena *scratch, const rumor_graph *graph,
                                    rumor_error *err)
{
    rumor_components components;
    RUMOR_TRY(rumor_graph_components(scratch, graph, &components, err));
    if (components.count <= 1) {
        return RUMOR_OK;
    }
    char report[sizeof err->message] = "";
    FILE *out = fmemopen(report, sizeof report - 1, "w");
    if (!out) {
        return rumor_fail_memory(err, "a report");
    }
    rumor_graph_write_components(graph, &components, REPORTED_NODES, out);
    fclose(out);
    return rumor_fail(err, RUMOR_INVALID, "model.ops: the model has %u unconnected parts: %s",
                      components.count, report);
}

static rumor_status follow_inputs(rumor_model *model, uint32_t op, rumor_error *err)
{
    rumor_node *node = &model->nodes[op];
    if (node->input_count != node->kind->inputs) {
        return refuse_input_count(model, op, err);
    }
    node->trains = node->kind->has_weights;
    for (uint32_t i = 0; i < node->input_count; i++) {
        const rumor_node *input = &model->nodes[node->inputs[i]];
        if (input->kind && input->kind->is_loss) {
            return rumor_refuse_operator(model, op, ".inputs", err,
                                         "reads the loss '%s'; losses are added up by themselves",
                                         input->name);
        }
        node->trains |= input->trains;
    }
    return RUMOR_OK;
}

/* In a graph without cycles, every operator leads to a loss when all that nothing reads are losses.
 */
static rumor_status check_losses(const rumor_model *model, const rumor_graph *graph,
                                 rumor_error *err)
{
    uint32_t loss = RUMOR_NONE;
    uint32_t untrained_loss = RUMOR_NONE;
    uint32_t dead_end = RUMOR_NONE;
    for (uint32_t i = 0; i < model->count; i++) {
        uint32_t op = model->order[i];
        const rumor_node *node = &model->nodes[op];
        if (node->kind && node->kind->is_loss) {
            loss = op;
            untrained_loss = node->trains ? untrained_loss : op;
        } else if (node->kind && rumor_list_length(&graph->consumers, op) == 0) {
            dead_end = op;
        }
    }
    if (loss == RUMOR_NONE && dead_end == RUMOR_NONE) {
        return rumor_fail(err, RUMOR_INVALID,
                          "model.ops: a model needs operators that lead from x to a loss");
    }
    if (loss == RUMOR_NONE) {
        return rumor_refuse_operator(model, dead_end, "", err, "leads to no loss; %s",
                                     "add a cross-entropy or mse operator that reads it");
    }
    if (dead_end != RUMOR_NONE) {
        return rumor_refuse_operator(
            model, dead_end, "", err,
            "is read by nothing, so the loss '%s' is unreachable from it; connect or remove it",
            model->nodes[loss].name);
    }
    if (untrained_loss != RUMOR_NONE) {
        return rumor_refuse_operator(model, untrained_loss, "", err, "is a loss that %s",
                                     "is unreachable from any weight, so it trains nothing");
    }
    return RUMOR_OK;
}

static rumor_status check_targets(const rumor_model *model, const rumor_graph *graph,
                                  rumor_error *err)
{
    const Rumor__V1__DataSpec *data = model->spec->data;
    uint32_t y = graph->operators + model->y;
    if (graph->dropped[y] || (*data->train->y && (!data->test || *data->test->y))) {
        return RUMOR_OK;
    }
    return rumor_fail(err, RUMOR_INVALID, "data.%s.y: required, since operator '%s' reads y",
                      *data->train->y ? "test" : "train",
                      graph->names[*rumor_list(&graph->outputs, y)]);
}

rumor_status rumor_model_read(rumor_arena *arena, rumor_arena *scratch,
                              const Rumor__V1__JobSpec *spec, Rumor__V1__Plan *plan,
                              rumor_model *out, rumor_error *err)
{
    uint32_t operators = (uint32_t)spec->model->n_ops;
    *out = (rumor_model){
        .spec = spec,
        .nodes = RUMOR_NEW(scratch, rumor_node, operators + 2),
        .x = operators,
        .y = operators + 1,
    };
    if (!out->nodes) {
        return rumor_fail_memory(err, "the operators");
    }
    RUMOR_TRY(resolve_names(out, err));

    rumor_graph graph;
    RUMOR_TRY(build_graph(scratch, out, &graph, err));
    rumor_graph_clean(&graph);
    RUMOR_TRY(order_nodes(scratch, out, &graph, err));
    for (uint32_t op = 0; op < operators; op++) {
        if (graph.dropped[op]) {
            RUMOR_TRY(rumor_plan_warn(arena, plan, err,
                                      "operator '%s' has no inputs and no readers, and is dropped",
                                      out->nodes[op].name));
        }
    }
    for (uint32_t i = 0; i < out->count; i++) {
        if (out->nodes[out->order[i]].kind) {
            RUMOR_TRY(follow_inputs(out, out->order[i], err));
        }
    }
    RUMOR_TRY(check_connected(scratch, &graph, err));
    RUMOR_TRY(check_losses(out, &graph, err));
    return check_targets(out, &graph, err);
}
