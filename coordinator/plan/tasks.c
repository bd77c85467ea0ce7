/* Each chain's task on each of its ranks: the instructions of its operators, in both passes. */
#include "coordinator/plan/tasks.h"

#include <math.h>
#include <string.h>

#include "common/placement.h"
#include "coordinator/plan/renditions.h"

/* What an operator's backward instruction needs from its forward one. */
struct saved {
    uint32_t weight;   /* the same on every rank of the stage */
    uint32_t split_id; /* of `weight`; the bias has the next */
    uint32_t *moments; /* a layernorm's buffer, by index */
};

struct task_lowering {
    rumor_writer writer;
    rumor_renditions renditions;
    rumor_arena *scratch;
    const rumor_chains *chains;
    Rumor__V1__Plan *plan;
    struct saved *saved; /* by node */
    uint32_t split_tensors;
};

static void add_rank(struct task_lowering *self, uint32_t stage, uint32_t index)
{
    rumor_writer *writer = &self->writer;
    const rumor_model *model = writer->model;
    uint32_t number = rumor_model_rank(model, stage, index);
    uint32_t shard = rumor_shard_of(model->spec->grid, number);
    Rumor__V1__RankPlan *rank = self->plan->ranks[shard];
    rumor_writer_rank(writer, stage, index)->plan = rank;
    rank->rank = number;
    rank->shard = shard;
    rank->stage = stage;
    rank->index = index;
    rank->micro_batch_rows = model->rows;
    rank->data = rumor_writer_check(
        writer, rumor_message_new(writer->arena, &rumor__v1__rank_data__descriptor));
    if (rank->data) {
        rank->data->first_row =
            rumor_rectangle_of(model, &model->nodes[model->x], RUMOR_BY_BATCH, index).row;
        rank->data->x_features = model->nodes[model->x].features;
        rank->data->classes = model->classes;
        rank->data->y_features = model->scorer == RUMOR_NONE ? model->nodes[model->y].features : 0;
    }
}

static void add_weight(struct task_lowering *self, uint32_t op, uint32_t index, bool is_bias)
{
    rumor_writer *writer = &self->writer;
    const rumor_model *model = writer->model;
    const rumor_node *node = &model->nodes[op];
    Rumor__V1__RankPlan *rank = rumor_writer_rank(writer, node->stage, index)->plan;
    Rumor__V1__Weight *weight =
        rumor_writer_check(writer, RUMOR_ADD(writer->arena, rank, weights, weight));
    uint32_t *shape = rumor_writer_check(writer, RUMOR_NEW(writer->arena, uint32_t, 2));
    if (!weight || !shape) {
        return;
    }
    bool is_linear = node->kind->id == RUMOR_OP_LINEAR;
    rumor_rectangle outputs = rumor_rectangle_of(model, node, rumor_output_spread(node), index);
    shape[0] = outputs.columns;
    shape[1] = model->nodes[node->inputs[0]].features;
    weight->name = rumor_writer_check(writer, rumor_arena_printf(writer->arena, "%s.%s", node->name,
                                                                 is_bias ? "bias" : "weight"));
    weight->shape = shape;
    weight->n_shape = is_linear && !is_bias ? 2 : 1;
    weight->first_row = outputs.column;
    weight->total_rows = node->features;
    weight->split_id = self->saved[op].split_id ? self->saved[op].split_id + is_bias : 0;
    weight->replicated = !node->split && model->width > 1;
    weight->center = !is_linear && !is_bias;
    weight->spread = is_linear && shape[1] ? 1 / sqrt(shape[1]) : 0;
}

static void add_weights(struct task_lowering *self, uint32_t op)
{
    const rumor_model *model = self->writer.model;
    const rumor_node *node = &model->nodes[op];
    struct saved *saved = &self->saved[op];
    saved->weight = (uint32_t)rumor_writer_rank(&self->writer, node->stage, 0)->plan->n_weights;
    if (node->split && model->width > 1) {
        saved->split_id = self->split_tensors + 1;
        self->split_tensors += 2;
    }
    for (uint32_t index = 0; index < model->width; index++) {
        add_weight(self, op, index, false);
        add_weight(self, op, index, true);
    }
    if (node->kind->id == RUMOR_OP_LAYERNORM) {
        saved->moments =
            rumor_writer_check(&self->writer, RUMOR_NEW(self->scratch, uint32_t, model->width));
    }
}

static uint32_t input_value(const struct task_lowering *self, const rumor_node *node,
                            uint32_t input, uint32_t index)
{
    return rumor_rendition_read_by(&self->renditions, node, input)->buffers[index].value;
}

/* Have `sketch` write the gradient of one of an operator's inputs, or add to it. */
static void write_gradient(struct task_lowering *self, const rumor_node *node, uint32_t input,
                           uint32_t index, rumor_sketch *sketch)
{
    rumor_rendition *rendition = rumor_rendition_read_by(&self->renditions, node, input);
    sketch->adds = rendition->buffers[index].gradient != RUMOR_NONE;
    sketch->writes[sketch->write_count++] =
        rumor_rendition_portion(&self->writer, rendition, index, true).buffer;
}

static void lower_source(struct task_lowering *self, uint32_t source, uint32_t index)
{
    const rumor_model *model = self->writer.model;
    rumor_portion loaded =
        rumor_rendition_portion(&self->writer, self->renditions.of[source], index, false);
    rumor_sketch load = {"load", model->nodes[source].name, .writes = {loaded.buffer},
                         .write_count = 1};
    rumor_write_instruction(&self->writer, loaded.rank, &load);
    loaded.rank->plan->data->x |= source == model->x;
    loaded.rank->plan->data->y |= source == model->y;
}

/* A loss makes its gradients at once, so that its inputs need not be kept. */
static void lower_loss(struct task_lowering *self, uint32_t op, uint32_t index)
{
    const rumor_model *model = self->writer.model;
    const rumor_node *node = &model->nodes[op];
    rumor_rank_writer *rank = rumor_writer_rank(&self->writer, node->stage, index);
    uint32_t values[] = {input_value(self, node, 0, index), input_value(self, node, 1, index)};
    rumor_sketch forward = {node->kind->name, node->name, .scores = op == model->scorer,
                            .reads = {values[0], values[1]}, .read_count = 2};
    rumor_write_instruction(&self->writer, rank, &forward);
    for (uint32_t input = 0; input < 2; input++) {
        if (model->nodes[node->inputs[input]].trains) {
            rumor_sketch backward = {node->kind->name, node->name, .backward = true,
                                     .reads = {values[input], values[1 - input]}, .read_count = 2};
            write_gradient(self, node, input, index, &backward);
            rumor_write_instruction(&self->writer, rank, &backward);
        }
    }
}

static void lower_forward(struct task_lowering *self, uint32_t op, uint32_t index)
{
    const rumor_node *node = &self->writer.model->nodes[op];
    struct saved *saved = &self->saved[op];
    rumor_portion output =
        rumor_rendition_portion(&self->writer, self->renditions.of[op], index, false);
    rumor_sketch sketch = {node->kind->name, node->name, .weight = saved->weight,
                           .writes = {output.buffer}, .write_count = 1};
    for (uint32_t input = 0; input < node->input_count; input++) {
        sketch.reads[sketch.read_count++] = input_value(self, node, input, index);
    }
    if (saved->moments) {
        saved->moments[index] = rumor_write_buffer(&self->writer, output.rank, output.part.rows, 2);
        sketch.writes[sketch.write_count++] = saved->moments[index];
    }
    rumor_write_instruction(&self->writer, output.rank, &sketch);
}

/* Both inputs get the output's gradient. The last takes over its buffer, if it has none yet. */
static void lower_add_backward(struct task_lowering *self, uint32_t op, uint32_t index)
{
    const rumor_model *model = self->writer.model;
    const rumor_node *node = &model->nodes[op];
    rumor_portion output =
        rumor_rendition_portion(&self->writer, self->renditions.of[op], index, true);
    for (uint32_t input = 2; input-- > 0;) {
        rumor_rendition *rendition = rumor_rendition_read_by(&self->renditions, node, input);
        if (!rendition->tensor->trains) {
            continue;
        }
        bool adds = rendition->buffers[index].gradient != RUMOR_NONE;
        if (!adds && (input == 0 || !model->nodes[node->inputs[0]].trains)) {
            rendition->buffers[index].gradient = output.buffer;
            continue;
        }
        rumor_move copy = {rendition->tensor->name, output, .piece = output.part, .backward = true,
                           .adds = adds};
        copy.to = rumor_rendition_portion(&self->writer, rendition, index, true);
        rumor_write_copy(&self->writer, &copy);
    }
}

static void lower_backward(struct task_lowering *self, uint32_t op, uint32_t index)
{
    const rumor_model *model = self->writer.model;
    const rumor_node *node = &model->nodes[op];
    const struct saved *saved = &self->saved[op];
    rumor_portion output =
        rumor_rendition_portion(&self->writer, self->renditions.of[op], index, true);
    rumor_sketch sketch = {node->kind->name,
                           node->name,
                           .backward = true,
                           .weight = saved->weight,
                           .reads = {input_value(self, node, 0, index), output.buffer},
                           .read_count = 2};
    if (saved->moments) {
        sketch.reads[sketch.read_count++] = saved->moments[index];
    }
    if (model->nodes[node->inputs[0]].trains) {
        write_gradient(self, node, 0, index, &sketch);
    }
    rumor_write_instruction(&self->writer, output.rank, &sketch);
}

typedef void lower_function(struct task_lowering *self, uint32_t node, uint32_t index);

static void lower_on_each_rank(struct task_lowering *self, uint32_t node, lower_function *lower)
{
    for (uint32_t index = 0; index < self->writer.model->width; index++) {
        if (self->writer.status == RUMOR_OK) {
            lower(self, node, index);
        }
    }
}

/* Give every rank of the chain its task, even one that stays empty. */
static void begin_chain(struct task_lowering *self, const Rumor__V1__Chain *chain, const char *pass)
{
    rumor_writer_begin(&self->writer, chain, chain->kind, pass);
    for (uint32_t index = 0; index < chain->n_ranks; index++) {
        rumor_writer_task(&self->writer, rumor_writer_rank(&self->writer, chain->stage, index));
    }
}

static void write_forward_chain(struct task_lowering *self, uint32_t id)
{
    const uint32_t *nodes = rumor_list(&self->chains->nodes, id);
    uint32_t count = rumor_list_length(&self->chains->nodes, id);
    begin_chain(self, self->plan->chains[id], "forward");
    for (uint32_t i = 0; i < count && self->writer.status == RUMOR_OK; i++) {
        const rumor_operator_kind *kind = self->writer.model->nodes[nodes[i]].kind;
        if (kind && kind->has_weights) {
            add_weights(self, nodes[i]);
        }
        lower_on_each_rank(self, nodes[i],
                           !kind           ? lower_source
                           : kind->is_loss ? lower_loss
                                           : lower_forward);
    }
    rumor_renditions_box(&self->renditions, self->plan->chains[id], nodes, count, false);
}

static void write_backward_chain(struct task_lowering *self, uint32_t forward)
{
    const uint32_t *nodes = rumor_list(&self->chains->nodes, forward);
    uint32_t count = rumor_list_length(&self->chains->nodes, forward);
    const Rumor__V1__Chain *chain = self->plan->chains[self->chains->backward[forward]];
    rumor_renditions_box(&self->renditions, chain, nodes, count, true);
    begin_chain(self, chain, "backward");
    for (uint32_t i = count; i-- > 0;) {
        const rumor_node *node = &self->writer.model->nodes[nodes[i]];
        if (node->trains) {
            lower_on_each_rank(self, nodes[i],
                               node->kind->id == RUMOR_OP_ADD ? lower_add_backward
                                                              : lower_backward);
        }
    }
}

static void write_chains_of_kind(struct task_lowering *self, const char *kind, const char *pass)
{
    for (size_t id = self->chains->count; id < self->plan->n_chains; id++) {
        if (strcmp(self->plan->chains[id]->kind, kind) == 0) {
            begin_chain(self, self->plan->chains[id], pass);
        }
    }
}

static void write_record(struct task_lowering *self, Rumor__V1__RankPlan *scorer)
{
    Rumor__V1__RankPlan *recorder = self->plan->ranks[0];
    if (scorer == recorder || scorer->n_record > 0) {
        return;
    }
    rumor_writer *writer = &self->writer;
    Rumor__V1__Transfer *send =
        rumor_writer_check(writer, RUMOR_ADD(writer->arena, scorer, record, transfer));
    Rumor__V1__Transfer *receive =
        rumor_writer_check(writer, RUMOR_ADD(writer->arena, recorder, record, transfer));
    if (send && receive) {
        send->send = true;
        receive->shard = scorer->shard;
    }
}

static void write_tasks(struct task_lowering *self)
{
    const rumor_model *model = self->writer.model;
    for (uint32_t id = 0; id < self->chains->count; id++) {
        write_forward_chain(self, id);
    }
    write_chains_of_kind(self, "loss-accumulate", "forward");
    for (uint32_t id = self->chains->count; id-- > 0;) {
        if (self->chains->backward[id] != RUMOR_NONE) {
            write_backward_chain(self, id);
        }
    }
    write_chains_of_kind(self, "gradient-accumulate", "backward");
    write_chains_of_kind(self, "loss-record", "step");
    write_chains_of_kind(self, "update", "step");
    write_chains_of_kind(self, "save", "step");
    for (uint32_t i = 0; i < model->count; i++) {
        const rumor_node *node = &model->nodes[model->order[i]];
        for (uint32_t index = 0; node->kind && node->kind->is_loss && index < model->width;
             index++) {
            write_record(self, rumor_writer_rank(&self->writer, node->stage, index)->plan);
        }
    }
}

rumor_status rumor_tasks_create(rumor_arena *arena, rumor_arena *scratch, const rumor_model *model,
                                const rumor_chains *chains, Rumor__V1__Plan *plan, rumor_error *err)
{
    uint32_t ranks = model->stages * model->width;
    struct task_lowering self = {
        .writer = {arena, model, RUMOR_NEW(scratch, rumor_rank_writer, ranks), .err = err},
        .scratch = scratch,
        .chains = chains,
        .plan = plan,
        .saved = RUMOR_NEW(scratch, struct saved, model->y + 1),
    };
    plan->ranks = rumor_message_array(arena, &rumor__v1__rank_plan__descriptor, ranks);
    if (!self.writer.ranks || !self.saved || !plan->ranks) {
        return rumor_fail_memory(err, "the ranks' tasks");
    }
    plan->n_ranks = ranks;
    for (uint32_t i = 0; i < ranks; i++) {
        add_rank(&self, i / model->width, i % model->width);
    }
    rumor_renditions_create(scratch, &self.writer, &self.renditions);
    RUMOR_TRY(self.writer.status);
    write_tasks(&self);
    for (uint32_t shard = 0; shard < ranks; shard++) {
        plan->ranks[shard]->split_tensors = self.split_tensors;
    }
    return self.writer.status;
}
