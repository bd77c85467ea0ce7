/* The graph whose rounds the job lists itself. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "coordinator/plan/peers/edge_list.h"

/* Sums of weights that differ by less are equal: ten shares of 0.1 leave nothing. */
#define WEIGHT_TOLERANCE 1e-9

/* Each direction's copy is sorted by round, the end that asks, and the other end. */
struct custom {
    rumor_edge_list by[2];
};

static rumor_status check_edge(const Rumor__V1__Edge *edge, uint32_t nodes, rumor_error *err)
{
    if (edge->src >= nodes || edge->dst >= nodes) {
        const bool is_src = edge->src >= nodes;
        return rumor_fail(err, RUMOR_INVALID, "%s: node %u is out of range; the nodes are 0 to %u",
                          is_src ? "src" : "dst", is_src ? edge->src : edge->dst, nodes - 1);
    }
    if (edge->src == edge->dst) {
        return rumor_fail(err, RUMOR_INVALID,
                          "dst: node %u sends to itself; leave the edge out, since a node keeps "
                          "what it does not send",
                          edge->src);
    }
    if (!(edge->weight > 0)) {
        return rumor_fail(err, RUMOR_INVALID,
                          "weight: must be positive, not %g (from node %u to node %u)",
                          edge->weight, edge->src, edge->dst);
    }
    return RUMOR_OK;
}

/* `given` holds a zero for each node, and does again on success. */
static rumor_status check_round(const Rumor__V1__Round *round, size_t number, uint32_t nodes,
                                double *given, rumor_error *err)
{
    for (size_t i = 0; i < round->n_edges; i++) {
        rumor_error why;
        if (check_edge(round->edges[i], nodes, &why) != RUMOR_OK) {
            return rumor_fail(err, RUMOR_INVALID, "topology.rounds[%zu].edges[%zu].%s", number, i,
                              why.message);
        }
        given[round->edges[i]->src] += round->edges[i]->weight;
    }
    for (size_t i = 0; i < round->n_edges; i++) {
        const uint32_t node = round->edges[i]->src;
        if (given[node] > 1 - WEIGHT_TOLERANCE) {
            return rumor_fail(err, RUMOR_INVALID,
                              "topology.rounds[%zu]: node %u gives away %g of its model and keeps "
                              "nothing; its weights must add up to less than 1",
                              number, node, given[node]);
        }
        given[node] = 0;
    }
    return RUMOR_OK;
}

static rumor_status check_rounds(const Rumor__V1__TopologySpec *spec, uint32_t nodes,
                                 rumor_error *err)
{
    double *given = calloc(nodes, sizeof *given);
    rumor_status status = given ? RUMOR_OK : rumor_fail_memory(err, "a check of the graph");
    for (size_t i = 0; i < spec->n_rounds && status == RUMOR_OK; i++) {
        status = check_round(spec->rounds[i], i, nodes, given, err);
    }
    free(given);
    return status;
}

rumor_status rumor_custom_check_edges(const Rumor__V1__TopologySpec *spec, rumor_error *err)
{
    if (spec->n_rounds == 0 || spec->n_rounds > RUMOR_MAX_NODES) {
        return rumor_fail(err, RUMOR_INVALID,
                          "topology.rounds: the graph 'custom' needs 1 to %d rounds, in the form "
                          "that `rumor topology --json` prints; it has %zu",
                          RUMOR_MAX_NODES, spec->n_rounds);
    }
    return check_rounds(spec, RUMOR_MAX_NODES, err);
}

/* The edges between live nodes, renumbered by their positions in `live`. */
static rumor_status gather(rumor_arena *arena, const Rumor__V1__TopologySpec *spec,
                           const uint32_t *live, rumor_edge_list *list, rumor_error *err)
{
    size_t total = 0;
    for (size_t round = 0; round < spec->n_rounds; round++) {
        total += spec->rounds[round]->n_edges;
    }
    list->edges = RUMOR_NEW(arena, rumor_listed_edge, total);
    uint32_t *place = calloc(RUMOR_MAX_NODES, sizeof *place); /* position plus one */
    if (!list->edges || !place) {
        free(place);
        return rumor_fail_memory(err, "a schedule");
    }
    for (uint32_t i = 0; i < list->nodes; i++) {
        const uint32_t node = live ? live[i] : i;
        if (node < RUMOR_MAX_NODES) {
            place[node] = i + 1;
        }
    }
    for (uint32_t round = 0; round < spec->n_rounds; round++) {
        for (size_t i = 0; i < spec->rounds[round]->n_edges; i++) {
            const Rumor__V1__Edge *edge = spec->rounds[round]->edges[i];
            if (place[edge->src] != 0 && place[edge->dst] != 0) {
                list->edges[list->count++] = (rumor_listed_edge){
                    round, {place[edge->src] - 1, place[edge->dst] - 1}, edge->weight};
            }
        }
    }
    free(place);
    return RUMOR_OK;
}

rumor_status rumor_custom_check_nodes(const Rumor__V1__TopologySpec *spec, uint32_t nodes,
                                      rumor_error *err)
{
    RUMOR_TRY(check_rounds(spec, nodes, err));
    rumor_arena scratch = {0};
    rumor_edge_list list = {.nodes = nodes};
    rumor_status status = gather(&scratch, spec, NULL, &list, err);
    if (status == RUMOR_OK) {
        status = rumor_edges_check_connected(&list, NULL, err);
    }
    rumor_arena_free(&scratch);
    if (status == RUMOR_INVALID) {
        rumor_error_prefix(err, "topology.rounds: the rounds together are not strongly connected");
    }
    return status;
}

static uint64_t sort_key(const rumor_listed_edge *edge, enum rumor_edge_direction direction)
{
    return ((uint64_t)edge->round * RUMOR_MAX_NODES + edge->ends[direction]) * RUMOR_MAX_NODES +
           edge->ends[!direction];
}

static int compare_edges(const void *left, const void *right, void *direction)
{
    const uint64_t a = sort_key(left, *(enum rumor_edge_direction *)direction);
    const uint64_t b = sort_key(right, *(enum rumor_edge_direction *)direction);
    return (a > b) - (a < b);
}

static void sort_edges(rumor_edge_list *list, enum rumor_edge_direction direction)
{
    qsort_r(list->edges, list->count, sizeof *list->edges, compare_edges, &direction);
}

/* An edge that a round of a sorted list repeats becomes one, with the summed weight. */
static void merge_repeats(rumor_edge_list *list)
{
    size_t kept = 0;
    for (size_t i = 0; i < list->count; i++) {
        if (kept > 0 && sort_key(&list->edges[kept - 1], RUMOR_SENDS) ==
                            sort_key(&list->edges[i], RUMOR_SENDS)) {
            list->edges[kept - 1].weight += list->edges[i].weight;
        } else {
            list->edges[kept++] = list->edges[i];
        }
    }
    list->count = kept;
}

/* A node's edges in a round lie side by side. Returns the first, and sets their count. */
static const rumor_listed_edge *find_run(const struct custom *custom,
                                         enum rumor_edge_direction direction, uint32_t round,
                                         uint32_t node, uint32_t *count)
{
    const rumor_edge_list *list = &custom->by[direction];
    rumor_listed_edge least = {.round = round};
    least.ends[direction] = node;
    size_t first = 0;
    for (size_t end = list->count; first < end;) {
        size_t middle = first + (end - first) / 2;
        if (compare_edges(&list->edges[middle], &least, &direction) < 0) {
            first = middle + 1;
        } else {
            end = middle;
        }
    }
    const rumor_listed_edge *run = list->edges + first;
    *count = 0;
    while (first + *count < list->count && run[*count].round == round &&
           run[*count].ends[direction] == node) {
        ++*count;
    }
    return run;
}

static uint32_t edges_of(const rumor_schedule *schedule, enum rumor_edge_direction direction,
                         uint32_t round, uint32_t node, rumor_peer *peers)
{
    uint32_t count;
    const rumor_listed_edge *run = find_run(schedule->layout, direction, round, node, &count);
    for (uint32_t i = 0; i < count; i++) {
        peers[i] = (rumor_peer){run[i].ends[!direction], run[i].weight};
    }
    return count;
}

static rumor_status contraction(const rumor_schedule *schedule, double *out, rumor_error *err)
{
    const struct custom *custom = schedule->layout;
    return rumor_edges_contraction(&custom->by[RUMOR_SENDS], out, err);
}

static double weight_of(const struct custom *custom, enum rumor_edge_direction direction,
                        uint32_t round, uint32_t node, uint32_t *count)
{
    const rumor_listed_edge *run = find_run(custom, direction, round, node, count);
    double sum = 0;
    for (uint32_t i = 0; i < *count; i++) {
        sum += run[i].weight;
    }
    return sum;
}

static void measure(const struct custom *custom, enum rumor_edge_direction direction,
                    rumor_schedule *schedule)
{
    const rumor_edge_list *list = &custom->by[direction];
    uint32_t count = 0;
    for (size_t i = 0; i < list->count; i += count) {
        const uint32_t round = list->edges[i].round;
        const uint32_t node = list->edges[i].ends[direction];
        uint32_t other_count;
        double surplus = weight_of(custom, direction, round, node, &count) -
                         weight_of(custom, !direction, round, node, &other_count);
        schedule->most[direction] = RUMOR_MAX(schedule->most[direction], count);
        schedule->regular = schedule->regular && fabs(surplus) < WEIGHT_TOLERANCE;
    }
}

rumor_status rumor_custom_build(rumor_arena *arena, const Rumor__V1__TopologySpec *spec,
                                const uint32_t *live, rumor_schedule *schedule, rumor_error *err)
{
    rumor_edge_list sends = {.nodes = schedule->nodes};
    RUMOR_TRY(gather(arena, spec, live, &sends, err));
    RUMOR_TRY(rumor_edges_check_connected(&sends, live, err));
    sort_edges(&sends, RUMOR_SENDS);
    merge_repeats(&sends);

    struct custom *custom = RUMOR_NEW(arena, struct custom, 1);
    rumor_edge_list receives = sends;
    receives.edges = RUMOR_NEW(arena, rumor_listed_edge, sends.count);
    if (!custom || !receives.edges) {
        return rumor_fail_memory(err, "a schedule");
    }
    memcpy(receives.edges, sends.edges, sends.count * sizeof *sends.edges);
    sort_edges(&receives, RUMOR_RECEIVES);
    *custom = (struct custom){.by = {[RUMOR_SENDS] = sends, [RUMOR_RECEIVES] = receives}};

    measure(custom, RUMOR_SENDS, schedule);
    measure(custom, RUMOR_RECEIVES, schedule);
    schedule->peers = schedule->most[RUMOR_SENDS];
    schedule->period = (uint32_t)spec->n_rounds;
    schedule->dynamic = spec->n_rounds > 1;
    schedule->edges = sends.count;
    schedule->layout = custom;
    schedule->edges_of = edges_of;
    schedule->contraction = contraction;
    return RUMOR_OK;
}
