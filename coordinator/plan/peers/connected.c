/* Whether a list of edges lets every node reach every other. */
#include <stdio.h>

#include "coordinator/plan/peers/edge_list.h"

enum { MOST_NAMED = 12, NAME_BYTES = 16 };

/* The nodes that node 0 reaches by following edges from their `direction` end. NULL without memory.
 */
static bool *search(rumor_arena *scratch, const rumor_edge_list *list,
                    enum rumor_edge_direction direction)
{
    /* Each node's edges as a chain of indices plus one. */
    size_t *first = RUMOR_NEW(scratch, size_t, list->nodes);
    size_t *next = RUMOR_NEW(scratch, size_t, list->count);
    uint32_t *pending = RUMOR_NEW(scratch, uint32_t, list->nodes);
    bool *reached = RUMOR_NEW(scratch, bool, list->nodes);
    if (!first || !next || !pending || !reached) {
        return NULL;
    }
    for (size_t i = 0; i < list->count; i++) {
        uint32_t node = list->edges[i].ends[direction];
        next[i] = first[node];
        first[node] = i + 1;
    }
    reached[0] = true;
    for (uint32_t pending_count = 1; pending_count > 0;) {
        for (size_t link = first[pending[--pending_count]]; link != 0; link = next[link - 1]) {
            uint32_t other = list->edges[link - 1].ends[!direction];
            if (!reached[other]) {
                reached[other] = true;
                pending[pending_count++] = other;
            }
        }
    }
    return reached;
}

static rumor_status check_reached(const bool *reached, uint32_t nodes, const uint32_t *names,
                                  enum rumor_edge_direction direction, rumor_error *err)
{
    char text[(MOST_NAMED + 2) * NAME_BYTES];
    size_t length = 0;
    uint32_t missing = 0;
    for (uint32_t node = 0; node < nodes; node++) {
        if (!reached[node] && missing++ < MOST_NAMED) {
            length += (size_t)snprintf(text + length, sizeof text - length, "%s%u",
                                       missing > 1 ? ", " : "", names ? names[node] : node);
        }
    }
    if (missing == 0) {
        return RUMOR_OK;
    }
    if (missing > MOST_NAMED) {
        snprintf(text + length, sizeof text - length, " and %u more", missing - MOST_NAMED);
    }
    const char *noun = missing > 1 ? "nodes" : "node";
    const uint32_t root = names ? names[0] : 0;
    if (direction == RUMOR_SENDS) {
        return rumor_fail(err, RUMOR_INVALID, "no path leads from node %u to %s %s", root, noun,
                          text);
    }
    return rumor_fail(err, RUMOR_INVALID, "no path leads from %s %s to node %u", noun, text, root);
}

rumor_status rumor_edges_check_connected(const rumor_edge_list *list, const uint32_t *names,
                                         rumor_error *err)
{
    rumor_arena scratch = {0};
    rumor_status status = RUMOR_OK;
    for (int direction = RUMOR_SENDS; direction <= RUMOR_RECEIVES && status == RUMOR_OK;
         direction++) {
        const bool *reached = search(&scratch, list, direction);
        status = reached ? check_reached(reached, list->nodes, names, direction, err)
                         : rumor_fail_memory(err, "a search of the graph");
    }
    rumor_arena_free(&scratch);
    return status;
}
