#include "worker/runtime/instructions.h"

#include <string.h>

#include "common/macros.h"

float *rumor_machine_buffer(const rumor_machine *machine, uint32_t buffer, uint32_t micro_batch)
{
    const Rumor__V1__RankPlan *plan = machine->plan;
    char *area = plan->buffers[buffer]->kept
                     ? machine->slots + micro_batch % plan->slots * plan->slot_bytes
                     : machine->scratch;
    return (float *)(area + plan->buffers[buffer]->offset);
}

struct matrix {
    float *data;
    size_t rows, columns;
};

static struct matrix matrix_of(const rumor_machine *machine, uint32_t buffer)
{
    const Rumor__V1__Buffer *shape = machine->plan->buffers[buffer];
    return (struct matrix){rumor_machine_buffer(machine, buffer, machine->micro_batch), shape->rows,
                           shape->columns};
}

static struct matrix input(const rumor_machine *machine, const rumor_action *action, size_t index)
{
    return matrix_of(machine, action->instruction->reads[index]);
}

static struct matrix output(const rumor_machine *machine, const rumor_action *action, size_t index)
{
    return matrix_of(machine, action->instruction->writes[index]);
}

static rumor_gradient_out input_gradient(const rumor_machine *machine, const rumor_action *action)
{
    bool is_needed = action->instruction->n_writes > 0;
    return (rumor_gradient_out){is_needed ? output(machine, action, 0).data : NULL,
                                action->instruction->adds};
}

enum weight_part { WEIGHT, BIAS };

static const float *weight(const rumor_machine *machine, const rumor_action *action,
                           enum weight_part part)
{
    return machine->weights->values[action->instruction->weight + part];
}

static rumor_gradient_out weight_gradient(const rumor_machine *machine, const rumor_action *action,
                                          enum weight_part part)
{
    return (rumor_gradient_out){machine->weights->gradients[action->instruction->weight + part],
                                false};
}

static rumor_status run_load(const rumor_machine *machine, const rumor_action *action,
                             rumor_error *err)
{
    struct matrix to = output(machine, action, 0);
    void *rows = to.data;
    if (machine->uploads) {
        RUMOR_TRY(rumor_uploads_take(machine->uploads, &rows, err));
    }
    const uint64_t *samples = machine->samples + machine->plan->data->first_row;
    if (strcmp(action->instruction->name, "x") == 0) {
        rumor_dataset_gather_x(machine->data, samples, to.rows, rows);
    } else {
        rumor_dataset_gather_y(machine->data, samples, to.rows, rows);
    }
    if (!machine->uploads) {
        return RUMOR_OK;
    }
    return rumor_uploads_send(machine->uploads, to.data, to.rows * to.columns * sizeof *to.data,
                              machine->stream, err);
}

static rumor_status run_copy(const rumor_machine *machine, const rumor_action *action,
                             rumor_error *err)
{
    const Rumor__V1__Block *block = action->instruction->block;
    struct matrix from = input(machine, action, 0);
    struct matrix to = output(machine, action, 0);
    rumor_block_move move = {
        .rows = block->rows,
        .columns = block->columns,
        .to = to.data + block->to_row * to.columns + block->to_column,
        .to_stride = to.columns,
        .from = from.data + block->from_row * from.columns + block->from_column,
        .from_stride = from.columns,
    };
    return machine->kernels->ops->move(machine->kernels, &move, action->instruction->adds, err);
}

static rumor_status run_linear(const rumor_machine *machine, const rumor_action *action,
                               rumor_error *err)
{
    rumor_model_kernels *kernels = machine->kernels;
    struct matrix x = input(machine, action, 0);
    rumor_linear op = {
        .rows = x.rows,
        .in = x.columns,
        .out = machine->plan->weights[action->instruction->weight]->shape[0],
        .x = x.data,
        .weight = weight(machine, action, WEIGHT),
        .bias = weight(machine, action, BIAS),
    };
    if (!action->instruction->backward) {
        return kernels->ops->linear_forward(kernels, &op, output(machine, action, 0).data, err);
    }
    return kernels->ops->linear_backward(
        kernels, &op, input(machine, action, 1).data, input_gradient(machine, action),
        weight_gradient(machine, action, WEIGHT), weight_gradient(machine, action, BIAS), err);
}

static rumor_status run_activation(const rumor_machine *machine, const rumor_action *action,
                                   rumor_error *err)
{
    static const rumor_activation kinds[] = {
        [RUMOR_OP_RELU] = RUMOR_RELU,
        [RUMOR_OP_TANH] = RUMOR_TANH,
        [RUMOR_OP_GELU] = RUMOR_GELU,
    };
    rumor_model_kernels *kernels = machine->kernels;
    rumor_activation kind = kinds[action->operator_id];
    struct matrix x = input(machine, action, 0);
    if (!action->instruction->backward) {
        return kernels->ops->activation_forward(kernels, kind, x.rows * x.columns, x.data,
                                                output(machine, action, 0).data, err);
    }
    return kernels->ops->activation_backward(kernels, kind, x.rows * x.columns, x.data,
                                             input(machine, action, 1).data,
                                             input_gradient(machine, action), err);
}

static rumor_status run_add(const rumor_machine *machine, const rumor_action *action,
                            rumor_error *err)
{
    struct matrix sum = output(machine, action, 0);
    return machine->kernels->ops->add(machine->kernels, sum.rows * sum.columns,
                                      input(machine, action, 0).data,
                                      input(machine, action, 1).data, sum.data, err);
}

static rumor_status run_layernorm(const rumor_machine *machine, const rumor_action *action,
                                  rumor_error *err)
{
    rumor_model_kernels *kernels = machine->kernels;
    bool backward = action->instruction->backward;
    struct matrix x = input(machine, action, 0);
    rumor_layernorm op = {
        .rows = x.rows,
        .features = x.columns,
        .x = x.data,
        .weight = weight(machine, action, WEIGHT),
        .bias = weight(machine, action, BIAS),
        .moments = (backward ? input(machine, action, 2) : output(machine, action, 1)).data,
    };
    if (!backward) {
        return kernels->ops->layernorm_forward(kernels, &op, output(machine, action, 0).data, err);
    }
    return kernels->ops->layernorm_backward(
        kernels, &op, input(machine, action, 1).data, input_gradient(machine, action),
        weight_gradient(machine, action, WEIGHT), weight_gradient(machine, action, BIAS), err);
}

static rumor_status run_loss(const rumor_machine *machine, const rumor_action *action,
                             rumor_error *err)
{
    rumor_model_kernels *kernels = machine->kernels;
    struct matrix x = input(machine, action, 0);
    uint32_t first_row = RUMOR_MIN(machine->plan->data->first_row, machine->sample_count);
    rumor_loss op = {
        .kind = action->operator_id == RUMOR_OP_MSE ? RUMOR_MSE : RUMOR_CROSS_ENTROPY,
        .rows = RUMOR_MIN(x.rows, machine->sample_count - first_row),
        .features = x.columns,
        .x = x.data,
        .target = input(machine, action, 1).data,
    };
    if (!action->instruction->backward) {
        rumor_loss_sums *sums = &machine->sums[action->instruction->scores ? 1 : 0];
        return machine->sums_losses ? kernels->ops->loss_forward(kernels, &op, sums, err)
                                    : RUMOR_OK;
    }
    rumor_gradient_out dx = input_gradient(machine, action);
    if (op.rows < x.rows && !dx.accumulate) {
        RUMOR_TRY(machine->device->ops->zero(machine->device, dx.data + op.rows * x.columns,
                                             (x.rows - op.rows) * x.columns * sizeof(float),
                                             machine->stream, err));
    }
    return kernels->ops->loss_backward(kernels, &op, machine->gradient_scale,
                                       rumor_optimizer_loss_scale(machine->weights->optimizer), dx,
                                       err);
}

rumor_status rumor_action_prepare(const Rumor__V1__Instruction *instruction, rumor_action *out,
                                  rumor_error *err)
{
    static rumor_action_function *const of_operator[] = {
        [RUMOR_OP_LINEAR] = run_linear,
        [RUMOR_OP_RELU] = run_activation,
        [RUMOR_OP_TANH] = run_activation,
        [RUMOR_OP_GELU] = run_activation,
        [RUMOR_OP_ADD] = run_add,
        [RUMOR_OP_LAYERNORM] = run_layernorm,
        [RUMOR_OP_CROSS_ENTROPY] = run_loss,
        [RUMOR_OP_MSE] = run_loss,
    };
    *out = (rumor_action){.instruction = instruction};
    if (strcmp(instruction->kind, "load") == 0) {
        out->run = run_load;
    } else if (strcmp(instruction->kind, "copy") == 0) {
        out->run = run_copy;
    } else {
        const rumor_operator_kind *kind;
        RUMOR_TRY(
            rumor_operator_kind_find("the coordinator's plan", instruction->kind, &kind, err));
        out->run = of_operator[kind->id];
        out->operator_id = kind->id;
        out->gradient_count = kind->has_weights && instruction->backward ? BIAS + 1 : 0;
    }
    return RUMOR_OK;
}
