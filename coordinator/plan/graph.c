#include "coordinator/plan/graph.h"

#include "common/macros.h"

enum { LONGEST_SPELLED_CYCLE = 24 };

/* Each operator's producers once, in no particular order. */
static bool find_producers(rumor_arena *arena, const rumor_graph *graph, rumor_lists *out)
{
    uint32_t *seen_by = RUMOR_NEW(arena, uint32_t, graph->operators);
    rumor_pair *pairs = NULL;
    size_t count = 0;
    if (!seen_by) {
        return false;
    }
    for (uint32_t op = 0; op < graph->operators; op++) {
        for (uint32_t i = 0; i < rumor_list_length(&graph->inputs, op); i++) {
            uint32_t variable = rumor_list(&graph->inputs, op)[i];
            for (uint32_t j = 0; j < rumor_list_length(&graph->inputs, variable); j++) {
                uint32_t producer = rumor_list(&graph->inputs, variable)[j];
                if (seen_by[producer] == op + 1) {
                    continue;
                }
                seen_by[producer] = op + 1;
                rumor_pair *pair = rumor_append(arena, &pairs, &count, sizeof *pair);
                if (!pair) {
                    return false;
                }
                *pair = (rumor_pair){op, producer};
            }
        }
    }
    return rumor_lists_group(arena, pairs, count, graph->operators, out);
}

rumor_status rumor_graph_connect(rumor_arena *arena, rumor_graph *graph,
                                 const rumor_graph_edge *edges, size_t count, rumor_error *err)
{
    rumor_pair *pairs = RUMOR_NEW(arena, rumor_pair, count);
    graph->dropped = RUMOR_NEW(arena, bool, graph->nodes);
    if (!pairs || !graph->dropped) {
        return rumor_fail_memory(err, "a graph");
    }
    for (size_t i = 0; i < count; i++) {
        pairs[i] = (rumor_pair){edges[i].to, edges[i].from};
    }
    rumor_lists unsorted;
    if (!rumor_lists_group(arena, pairs, count, graph->nodes, &graph->inputs) ||
        !rumor_lists_transpose(arena, &graph->inputs, graph->nodes, &graph->outputs) ||
        !find_producers(arena, graph, &unsorted) ||
        !rumor_lists_transpose(arena, &unsorted, graph->operators, &graph->consumers) ||
        !rumor_lists_transpose(arena, &graph->consumers, graph->operators, &graph->producers)) {
        return rumor_fail_memory(err, "a graph");
    }
    return RUMOR_OK;
}

void rumor_graph_clean(rumor_graph *graph)
{
    for (uint32_t node = 0; node < graph->nodes; node++) {
        graph->dropped[node] = rumor_list_length(&graph->inputs, node) == 0 &&
                               rumor_list_length(&graph->outputs, node) == 0;
    }
}

enum mark { UNSEEN, ON_PATH, EMITTED };

/* A depth-first walk, with its stack on the heap. */
struct walk {
    const rumor_graph *graph;
    uint32_t *path;
    uint32_t depth;
    uint32_t *followed; /* how many of an operator's neighbours have been tried */
    uint32_t *arrived;  /* how many of its producers have been emitted */
    uint8_t *marks;
    rumor_order *order;
};

static bool start_walk(rumor_arena *arena, const rumor_graph *graph, rumor_order *order,
                       struct walk *walk)
{
    *order = (rumor_order){RUMOR_NEW(arena, uint32_t, graph->operators), 0};
    *walk = (struct walk){
        .graph = graph,
        .path = RUMOR_NEW(arena, uint32_t, graph->operators),
        .followed = RUMOR_NEW(arena, uint32_t, graph->operators),
        .arrived = RUMOR_NEW(arena, uint32_t, graph->operators),
        .marks = RUMOR_NEW(arena, uint8_t, graph->operators),
        .order = order,
    };
    return order->operators && walk->path && walk->followed && walk->arrived && walk->marks;
}

/* The next untried neighbour of the operator at the end of the path, or RUMOR_NONE. */
static uint32_t next_neighbour(struct walk *walk, const rumor_lists *neighbours)
{
    uint32_t op = walk->path[walk->depth - 1];
    if (walk->followed[op] == rumor_list_length(neighbours, op)) {
        return RUMOR_NONE;
    }
    return rumor_list(neighbours, op)[walk->followed[op]++];
}

static void emit(struct walk *walk, uint32_t op)
{
    walk->marks[op] = EMITTED;
    walk->order->operators[walk->order->count++] = op;
}

/* The path runs against the data, so it is read from its end back to `first`. */
static rumor_status refuse_cycle(const struct walk *walk, uint32_t first, rumor_error *err)
{
    const char **names = walk->graph->names;
    rumor_error spelled;
    rumor_error_set(&spelled, RUMOR_INVALID, "%s", names[first]);
    uint32_t length = 1;
    for (uint32_t i = walk->depth - 1; walk->path[i] != first; i--) {
        if (++length <= LONGEST_SPELLED_CYCLE) {
            rumor_error_set(&spelled, RUMOR_INVALID, "%s -> %s", spelled.message,
                            names[walk->path[i]]);
        }
    }
    if (length > LONGEST_SPELLED_CYCLE) {
        rumor_error_set(&spelled, RUMOR_INVALID, "%s -> (%u more)", spelled.message,
                        length - LONGEST_SPELLED_CYCLE);
    }
    return rumor_fail(err, RUMOR_INVALID, "the operators form a cycle: %s -> %s", spelled.message,
                      names[first]);
}

static rumor_status emit_after_producers(struct walk *walk, uint32_t last, rumor_error *err)
{
    walk->marks[last] = ON_PATH;
    walk->path[walk->depth++] = last;
    while (walk->depth > 0) {
        uint32_t producer = next_neighbour(walk, &walk->graph->producers);
        if (producer == RUMOR_NONE) {
            emit(walk, walk->path[--walk->depth]);
        } else if (walk->marks[producer] == ON_PATH) {
            return refuse_cycle(walk, producer, err);
        } else if (walk->marks[producer] == UNSEEN) {
            walk->marks[producer] = ON_PATH;
            walk->path[walk->depth++] = producer;
        }
    }
    return RUMOR_OK;
}

static void enter_if_ready(struct walk *walk, uint32_t op)
{
    const rumor_graph *graph = walk->graph;
    if (walk->marks[op] == EMITTED ||
        walk->arrived[op] < rumor_list_length(&graph->producers, op)) {
        return;
    }
    emit(walk, op);
    walk->path[walk->depth++] = op;
    for (uint32_t i = 0; i < rumor_list_length(&graph->consumers, op); i++) {
        walk->arrived[rumor_list(&graph->consumers, op)[i]]++;
    }
}

static void emit_with_consumers(struct walk *walk, uint32_t root)
{
    enter_if_ready(walk, root);
    while (walk->depth > 0) {
        uint32_t consumer = next_neighbour(walk, &walk->graph->consumers);
        if (consumer == RUMOR_NONE) {
            walk->depth--;
        } else {
            enter_if_ready(walk, consumer);
        }
    }
}

rumor_status rumor_graph_order(rumor_arena *arena, const rumor_graph *graph, rumor_order_kind kind,
                               rumor_order *out, rumor_error *err)
{
    struct walk walk;
    if (!start_walk(arena, graph, out, &walk)) {
        return rumor_fail_memory(err, "an order");
    }
    /* For either kind, since this is the walk that finds cycles. */
    for (uint32_t op = 0; op < graph->operators; op++) {
        if (!graph->dropped[op] && walk.marks[op] == UNSEEN) {
            RUMOR_TRY(emit_after_producers(&walk, op, err));
        }
    }
    if (kind == RUMOR_TOPOLOGICAL) {
        return RUMOR_OK;
    }
    if (!start_walk(arena, graph, out, &walk)) {
        return rumor_fail_memory(err, "an order");
    }
    for (uint32_t op = 0; op < graph->operators; op++) {
        if (!graph->dropped[op] && rumor_list_length(&graph->producers, op) == 0) {
            emit_with_consumers(&walk, op);
        }
    }
    return RUMOR_OK;
}

/* A breadth-first search, whose queue is also its result. */
struct search {
    rumor_pair *found;
    uint32_t count;
    bool *seen;
};

static void reach(struct search *search, uint32_t component, const uint32_t *nodes, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        if (!search->seen[nodes[i]]) {
            search->seen[nodes[i]] = true;
            search->found[search->count++] = (rumor_pair){component, nodes[i]};
        }
    }
}

rumor_status rumor_graph_components(rumor_arena *arena, const rumor_graph *graph,
                                    rumor_components *out, rumor_error *err)
{
    struct search search = {RUMOR_NEW(arena, rumor_pair, graph->nodes), 0,
                            RUMOR_NEW(arena, bool, graph->nodes)};
    if (!search.found || !search.seen) {
        return rumor_fail_memory(err, "a graph's components");
    }
    out->count = 0;
    uint32_t next = 0;
    for (uint32_t start = 0; start < graph->nodes; start++) {
        if (graph->dropped[start] || search.seen[start]) {
            continue;
        }
        reach(&search, out->count, &start, 1);
        for (; next < search.count; next++) {
            uint32_t node = search.found[next].item;
            reach(&search, out->count, rumor_list(&graph->inputs, node),
                  rumor_list_length(&graph->inputs, node));
            reach(&search, out->count, rumor_list(&graph->outputs, node),
                  rumor_list_length(&graph->outputs, node));
        }
        out->count++;
    }
    if (!rumor_lists_group(arena, search.found, search.count, out->count, &out->nodes)) {
        return rumor_fail_memory(err, "a graph's components");
    }
    return RUMOR_OK;
}

static void write_omitted(uint32_t count, uint32_t limit, FILE *out)
{
    if (count > limit) {
        fprintf(out, " and %u more", count - limit);
    }
}

static void write_ends(const rumor_graph *graph, const rumor_lists *ends, uint32_t node,
                       uint32_t limit, FILE *out)
{
    uint32_t count = rumor_list_length(ends, node);
    fputs(count ? "" : " none", out);
    for (uint32_t i = 0; i < RUMOR_MIN(count, limit); i++) {
        fprintf(out, " %s", graph->names[rumor_list(ends, node)[i]]);
    }
    write_omitted(count, limit, out);
}

void rumor_graph_write_components(const rumor_graph *graph, const rumor_components *components,
                                  uint32_t limit, FILE *out)
{
    for (uint32_t component = 0; component < RUMOR_MIN(components->count, limit); component++) {
        fprintf(out, "%spart %u:", component ? ". " : "", component + 1);
        uint32_t count = rumor_list_length(&components->nodes, component);
        for (uint32_t i = 0; i < RUMOR_MIN(count, limit); i++) {
            uint32_t node = rumor_list(&components->nodes, component)[i];
            fprintf(out, "%s %s %s (in:", i ? "," : "",
                    node < graph->operators ? "operator" : "tensor", graph->names[node]);
            write_ends(graph, &graph->inputs, node, limit, out);
            fputs("; out:", out);
            write_ends(graph, &graph->outputs, node, limit, out);
            fputc(')', out);
        }
        write_omitted(count, limit, out);
    }
    write_omitted(components->count, limit, out);
}
