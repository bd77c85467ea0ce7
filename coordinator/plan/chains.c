/* The plan's chains of all nine kinds, and the connections between them. */
#include "coordinator/plan/chains.h"

#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "coordinator/plan/boxing.h"

struct describer {
    rumor_arena *arena;
    rumor_arena *scratch;
    const rumor_model *model;
    rumor_chains *chains;
    Rumor__V1__Plan *plan;
    rumor_error *err;
    uint32_t *ranks; /* by stage, then by index */
};

/* NULL for chains that may not be connected. */
static const char *connection_kind(const Rumor__V1__Chain *src, const Rumor__V1__Chain *dst)
{
    static const struct {
        const char *src, *dst, *under_data, *under_model;
    } allowed[] = {
        {"source", "forward", "forward-boxing", "forward-boxing"},
        {"source", "loss", "forward-boxing", "forward-boxing"},
        {"forward", "forward", "forward-boxing", "forward-boxing"},
        {"forward", "loss", "forward-boxing", "forward-boxing"},
        {"loss", "backward", "backward-boxing", "backward-boxing"},
        {"backward", "backward", "backward-boxing", "backward-boxing"},
        {"forward", "backward", "one-to-one", "one-to-one"},
        {"update", "forward", "one-to-one", "one-to-one"},
        {"update", "backward", "one-to-one", "one-to-one"},
        {"loss", "loss-accumulate", "one-to-one", "one-to-one"},
        {"backward", "gradient-accumulate", "one-to-one", "one-to-one"},
        {"loss-accumulate", "loss-record", "add-clone", "add-clone"},
        {"gradient-accumulate", "update", "add-clone", "one-to-one"},
        {"update", "save", "select", "one-to-one"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(allowed); i++) {
        if (!strcmp(allowed[i].src, src->kind) && !strcmp(allowed[i].dst, dst->kind)) {
            bool split = !strcmp(src->parallel, rumor_policy_name(true));
            return split ? allowed[i].under_model : allowed[i].under_data;
        }
    }
    return NULL;
}

static rumor_status connect_chains(struct describer *self, uint32_t src, uint32_t dst,
                                   char **tensors, size_t count)
{
    Rumor__V1__Chain **chains = self->plan->chains;
    const char *kind = connection_kind(chains[src], chains[dst]);
    if (!kind) {
        return rumor_fail(self->err, RUMOR_INTERNAL, "a %s chain cannot feed a %s chain",
                          chains[src]->kind, chains[dst]->kind);
    }
    Rumor__V1__Connection *connection = RUMOR_ADD(self->arena, self->plan, connections, connection);
    if (!connection) {
        return rumor_fail_memory(self->err, "a connection");
    }
    connection->src = src;
    connection->dst = dst;
    connection->kind = (char *)kind;
    connection->tensors = tensors;
    connection->n_tensors = count;
    return RUMOR_OK;
}

/* A chain with the placement and operators of `like`. */
static rumor_status derive(struct describer *self, const char *kind, uint32_t like, uint32_t *id)
{
    Rumor__V1__Chain *chain = RUMOR_ADD(self->arena, self->plan, chains, chain);
    if (!chain) {
        return rumor_fail_memory(self->err, "a chain");
    }
    *chain = *self->plan->chains[like];
    chain->kind = (char *)kind;
    chain->id = *id = (uint32_t)self->plan->n_chains - 1;
    return RUMOR_OK;
}

static rumor_status add_merged(struct describer *self, uint32_t id)
{
    const rumor_model *model = self->model;
    const uint32_t *nodes = rumor_list(&self->chains->nodes, id);
    uint32_t count = rumor_list_length(&self->chains->nodes, id);
    Rumor__V1__Chain *chain = RUMOR_ADD(self->arena, self->plan, chains, chain);
    char **names = RUMOR_NEW(self->arena, char *, count);
    if (!chain || !names) {
        return rumor_fail_memory(self->err, "a chain");
    }
    const rumor_node *first = &model->nodes[nodes[0]];
    for (uint32_t i = 0; i < count; i++) {
        names[i] = (char *)model->nodes[nodes[i]].name;
    }
    chain->id = id;
    chain->kind = !first->kind ? "source" : first->kind->is_loss ? "loss" : "forward";
    chain->stage = first->stage;
    chain->parallel = (char *)rumor_policy_name(first->split);
    chain->operators = names;
    chain->n_operators = count;
    chain->ranks = self->ranks + first->stage * model->width;
    chain->n_ranks = model->width;
    return RUMOR_OK;
}

static rumor_status add_loss_chains(struct describer *self, uint32_t loss)
{
    uint32_t accumulate;
    uint32_t record;
    RUMOR_TRY(derive(self, "loss-accumulate", loss, &accumulate));
    RUMOR_TRY(derive(self, "loss-record", loss, &record));
    /* The replica's first rank reports. */
    Rumor__V1__Chain *recorder = self->plan->chains[record];
    recorder->stage = 0;
    recorder->ranks = self->ranks;
    recorder->n_ranks = 1;
    RUMOR_TRY(connect_chains(self, loss, accumulate, recorder->operators, 1));
    return connect_chains(self, accumulate, record, recorder->operators, 1);
}

static int compare_names(const void *first, const void *second)
{
    return strcmp(*(char *const *)first, *(char *const *)second);
}

static rumor_status name_weights(struct describer *self, uint32_t forward, char ***names,
                                 size_t *count)
{
    static const char *const suffixes[] = {"weight", "bias"};
    for (uint32_t i = 0; i < rumor_list_length(&self->chains->nodes, forward); i++) {
        const rumor_node *node = &self->model->nodes[rumor_list(&self->chains->nodes, forward)[i]];
        for (size_t j = 0; node->kind->has_weights && j < RUMOR_COUNT(suffixes); j++) {
            char **name = rumor_append(self->arena, names, count, sizeof *name);
            if (!name ||
                !(*name = rumor_arena_printf(self->arena, "%s.%s", node->name, suffixes[j]))) {
                return rumor_fail_memory(self->err, "a weight's name");
            }
        }
    }
    if (*names) {
        qsort(*names, *count, sizeof **names, compare_names);
    }
    return RUMOR_OK;
}

static rumor_status add_weight_chains(struct describer *self, uint32_t forward, uint32_t backward)
{
    char **weights = NULL;
    size_t count = 0;
    RUMOR_TRY(name_weights(self, forward, &weights, &count));
    if (count == 0) {
        return RUMOR_OK;
    }
    uint32_t accumulate;
    uint32_t update;
    uint32_t save;
    RUMOR_TRY(derive(self, "gradient-accumulate", forward, &accumulate));
    RUMOR_TRY(derive(self, "update", forward, &update));
    RUMOR_TRY(derive(self, "save", forward, &save));
    if (!self->model->nodes[*rumor_list(&self->chains->nodes, forward)].split) {
        self->plan->chains[save]->n_ranks = 1;
    }
    RUMOR_TRY(connect_chains(self, backward, accumulate, weights, count));
    RUMOR_TRY(connect_chains(self, accumulate, update, weights, count));
    RUMOR_TRY(connect_chains(self, update, forward, weights, count));
    RUMOR_TRY(connect_chains(self, update, backward, weights, count));
    return connect_chains(self, update, save, weights, count);
}

static size_t sort_unique(char **names, size_t count)
{
    qsort(names, count, sizeof *names, compare_names);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (kept == 0 || names[kept - 1] != names[i]) {
            names[kept++] = names[i];
        }
    }
    return kept;
}

static rumor_status add_backward_chain(struct describer *self, uint32_t forward)
{
    const uint32_t *nodes = rumor_list(&self->chains->nodes, forward);
    uint32_t count = rumor_list_length(&self->chains->nodes, forward);
    char **saved = RUMOR_NEW(self->arena, char *, count);
    if (!saved) {
        return rumor_fail_memory(self->err, "a chain");
    }
    bool trains = false;
    size_t saved_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        const rumor_node *node = &self->model->nodes[nodes[i]];
        trains |= node->trains;
        if (node->trains && node->kind->id != RUMOR_OP_ADD) {
            saved[saved_count++] = (char *)self->model->nodes[node->inputs[0]].name;
        }
    }
    if (!trains) {
        return RUMOR_OK;
    }
    uint32_t *backward = &self->chains->backward[forward];
    RUMOR_TRY(derive(self, "backward", forward, backward));
    RUMOR_TRY(connect_chains(self, forward, *backward, saved, sort_unique(saved, saved_count)));
    return add_weight_chains(self, forward, *backward);
}

/* One tensor, or its gradient, on its way from one chain to another. */
struct crossing {
    uint32_t src, dst;
    rumor_spread from, to;
    const char *tensor;
};

static int compare_crossings(const void *first_crossing, const void *second_crossing)
{
    const struct crossing *first = first_crossing;
    const struct crossing *second = second_crossing;
    const int64_t differences[] = {
        (int64_t)first->src - second->src,
        (int64_t)first->dst - second->dst,
        (int64_t)first->from - second->from,
        (int64_t)first->to - second->to,
    };
    for (size_t i = 0; i < RUMOR_COUNT(differences); i++) {
        if (differences[i] != 0) {
            return differences[i] < 0 ? -1 : 1;
        }
    }
    return 0;
}

static size_t find_crossings(const struct describer *self, struct crossing *crossings)
{
    const rumor_model *model = self->model;
    const uint32_t *backward = self->chains->backward;
    size_t count = 0;
    for (uint32_t i = 0; i < model->count; i++) {
        const rumor_node *reader = &model->nodes[model->order[i]];
        for (uint32_t j = 0; j < reader->input_count; j++) {
            const rumor_node *tensor = &model->nodes[reader->inputs[j]];
            if (tensor->chain == reader->chain) {
                continue;
            }
            rumor_spread made = rumor_output_spread(tensor);
            rumor_spread read = rumor_input_spread(reader);
            crossings[count++] =
                (struct crossing){tensor->chain, reader->chain, made, read, tensor->name};
            if (tensor->trains) {
                uint32_t src = reader->kind->is_loss ? reader->chain : backward[reader->chain];
                crossings[count++] =
                    (struct crossing){src, backward[tensor->chain], read, made, tensor->name};
            }
        }
    }
    return count;
}

static rumor_status add_boxing(struct describer *self)
{
    struct crossing *crossings = RUMOR_NEW(self->scratch, struct crossing,
                                           (size_t)self->model->count * RUMOR_MAX_INPUTS * 2);
    size_t count = crossings ? find_crossings(self, crossings) : 0;
    char **tensors = RUMOR_NEW(self->arena, char *, count);
    if (!crossings || !tensors) {
        return rumor_fail_memory(self->err, "the connections");
    }
    qsort(crossings, count, sizeof *crossings, compare_crossings);
    for (size_t begin = 0, end = 0; begin < count; begin = end) {
        const struct crossing *first = &crossings[begin];
        for (; end < count && compare_crossings(first, &crossings[end]) == 0; end++) {
            tensors[end] = (char *)crossings[end].tensor;
        }
        RUMOR_TRY(connect_chains(self, first->src, first->dst, tensors + begin,
                                 sort_unique(tensors + begin, end - begin)));
        Rumor__V1__Connection *added = self->plan->connections[self->plan->n_connections - 1];
        added->combine = (char *)rumor_combine_name(first->from);
        added->distribute = (char *)rumor_distribute_name(first->to);
    }
    return RUMOR_OK;
}

rumor_status rumor_chains_describe(rumor_arena *arena, rumor_arena *scratch,
                                   const rumor_model *model, rumor_chains *chains,
                                   Rumor__V1__Plan *plan, rumor_error *err)
{
    uint32_t *ranks = RUMOR_NEW(arena, uint32_t, model->stages * model->width);
    struct describer self = {arena, scratch, model, chains, plan, err, ranks};
    chains->backward = RUMOR_NEW(scratch, uint32_t, chains->count);
    if (!ranks || !chains->backward) {
        return rumor_fail_memory(err, "the chains");
    }
    for (uint32_t i = 0; i < model->stages * model->width; i++) {
        ranks[i] = rumor_model_rank(model, i / model->width, i % model->width);
    }
    for (uint32_t id = 0; id < chains->count; id++) {
        chains->backward[id] = RUMOR_NONE;
        RUMOR_TRY(add_merged(&self, id));
    }
    for (uint32_t id = chains->count; id-- > 0;) {
        const rumor_operator_kind *kind = model->nodes[*rumor_list(&chains->nodes, id)].kind;
        if (kind) {
            RUMOR_TRY(kind->is_loss ? add_loss_chains(&self, id) : add_backward_chain(&self, id));
        }
    }
    return add_boxing(&self);
}
