/* Merging operators into chains without making a cycle.
 *
 * Each group gets a level that never falls along an edge, and rises along one that needs an
 * exchange. Neighbours of one level merge. Every edge that is left then rises, so no path can come
 * back to a group. Levels are set as early as possible, then as late as possible, since each finds
 * merges that the other misses. */
#include "common/macros.h"
#include "coordinator/plan/boxing.h"
#include "coordinator/plan/chains.h"

static bool is_forward(const rumor_node *node)
{
    return node->kind && !node->kind->is_loss;
}

static bool can_merge(const rumor_model *model, const rumor_node *from, const rumor_node *to)
{
    return is_forward(from) && is_forward(to) && from->stage == to->stage &&
           from->split == to->split &&
           rumor_spreads_agree(model, rumor_output_spread(from), rumor_input_spread(to));
}

/* `chains` must list the nodes by chain. Counts down from 0 when it sets them late. */
static void set_levels(const rumor_model *model, const rumor_chains *chains, bool late,
                       int32_t *levels)
{
    for (uint32_t i = 0; i < model->count; i++) {
        const rumor_node *to = &model->nodes[chains->nodes.items[late ? model->count - 1 - i : i]];
        for (uint32_t j = 0; j < to->input_count; j++) {
            const rumor_node *from = &model->nodes[to->inputs[j]];
            int32_t rise = from->chain != to->chain && !can_merge(model, from, to);
            if (late) {
                levels[from->chain] = RUMOR_MIN(levels[from->chain], levels[to->chain] - rise);
            } else {
                levels[to->chain] = RUMOR_MAX(levels[to->chain], levels[from->chain] + rise);
            }
        }
    }
}

static uint32_t find_root(uint32_t *parents, uint32_t chain)
{
    while (parents[chain] != chain) {
        parents[chain] = parents[parents[chain]];
        chain = parents[chain];
    }
    return chain;
}

static void join_neighbours(const rumor_model *model, const int32_t *levels, uint32_t *parents)
{
    for (uint32_t i = 0; i < model->count; i++) {
        const rumor_node *to = &model->nodes[model->order[i]];
        for (uint32_t j = 0; j < to->input_count; j++) {
            const rumor_node *from = &model->nodes[to->inputs[j]];
            if (levels[from->chain] == levels[to->chain] && can_merge(model, from, to)) {
                uint32_t first = find_root(parents, from->chain);
                uint32_t second = find_root(parents, to->chain);
                parents[RUMOR_MAX(first, second)] = RUMOR_MIN(first, second);
            }
        }
    }
}

/* The chains as a graph, with a variable for each. Numbers that no node has are dropped. */
static rumor_status order_chains(rumor_arena *scratch, const rumor_model *model, uint32_t numbers,
                                 rumor_order *order, rumor_error *err)
{
    rumor_graph_edge *edges =
        RUMOR_NEW(scratch, rumor_graph_edge, (size_t)model->count * (RUMOR_MAX_INPUTS + 1));
    bool *has_output = RUMOR_NEW(scratch, bool, numbers);
    if (!edges || !has_output) {
        return rumor_fail_memory(err, "the chain graph");
    }
    size_t count = 0;
    for (uint32_t i = 0; i < model->count; i++) {
        const rumor_node *to = &model->nodes[model->order[i]];
        if (!has_output[to->chain]) {
            has_output[to->chain] = true;
            edges[count++] = (rumor_graph_edge){to->chain, numbers + to->chain};
        }
        for (uint32_t j = 0; j < to->input_count; j++) {
            uint32_t from = model->nodes[to->inputs[j]].chain;
            if (from != to->chain) {
                edges[count++] = (rumor_graph_edge){numbers + from, to->chain};
            }
        }
    }
    rumor_graph graph = {.operators = numbers, .nodes = 2 * numbers};
    RUMOR_TRY(rumor_graph_connect(scratch, &graph, edges, count, err));
    rumor_graph_clean(&graph);
    return rumor_graph_order(scratch, &graph, RUMOR_TOPOLOGICAL, order, err);
}

static rumor_status list_nodes(rumor_arena *scratch, const rumor_model *model, rumor_chains *chains,
                               rumor_error *err)
{
    rumor_pair *pairs = RUMOR_NEW(scratch, rumor_pair, model->count);
    for (uint32_t i = 0; pairs && i < model->count; i++) {
        pairs[i] = (rumor_pair){model->nodes[model->order[i]].chain, model->order[i]};
    }
    if (!pairs || !rumor_lists_group(scratch, pairs, model->count, chains->count, &chains->nodes)) {
        return rumor_fail_memory(err, "the chains");
    }
    return RUMOR_OK;
}

static void renumber(rumor_model *model, const uint32_t *numbers)
{
    for (uint32_t i = 0; i < model->count; i++) {
        rumor_node *node = &model->nodes[model->order[i]];
        node->chain = numbers[node->chain];
    }
}

static rumor_status merge_once(rumor_arena *scratch, rumor_model *model, bool late,
                               rumor_chains *chains, rumor_error *err)
{
    int32_t *levels = RUMOR_NEW(scratch, int32_t, chains->count);
    uint32_t *numbers = RUMOR_NEW(scratch, uint32_t, chains->count);
    if (!levels || !numbers) {
        return rumor_fail_memory(err, "the chains");
    }
    for (uint32_t chain = 0; chain < chains->count; chain++) {
        numbers[chain] = chain;
    }
    set_levels(model, chains, late, levels);
    join_neighbours(model, levels, numbers);
    for (uint32_t chain = 0; chain < chains->count; chain++) {
        numbers[chain] = find_root(numbers, chain);
    }
    renumber(model, numbers);

    rumor_order order;
    RUMOR_TRY(order_chains(scratch, model, chains->count, &order, err));
    for (uint32_t i = 0; i < order.count; i++) {
        numbers[order.operators[i]] = i;
    }
    renumber(model, numbers);
    chains->count = order.count;
    return list_nodes(scratch, model, chains, err);
}

rumor_status rumor_chains_merge(rumor_arena *scratch, rumor_model *model, rumor_chains *out,
                                rumor_error *err)
{
    *out = (rumor_chains){.count = model->count};
    for (uint32_t i = 0; i < model->count; i++) {
        model->nodes[model->order[i]].chain = i;
    }
    RUMOR_TRY(list_nodes(scratch, model, out, err));
    RUMOR_TRY(merge_once(scratch, model, false, out, err));
    return merge_once(scratch, model, true, out, err);
}
