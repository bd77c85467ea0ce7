/* How `stream` cuts the model: into fragments, a fragment into its owners' slices, and a slice
 * into the *strips* that are summed while others still travel. */
#ifndef RUMOR_WORKER_METHOD_STREAM_CUT_H
#define RUMOR_WORKER_METHOD_STREAM_CUT_H

#include "worker/exchange/kit.h"
#include "worker/exchange/windows.h"

enum { RUMOR_MOST_STRIPS = 4 };

/* A fragment has a range of each section, so ranks that hold the same replicated tensors cut them
 * alike. Its box holds those ranges end to end. */
typedef struct {
    const rumor_wire *wire;
    uint32_t fragments;
    size_t sections;
    rumor_range *ranges;
    size_t *values; /* for each fragment */
    size_t most_bytes;
    rumor_windows windows; /* of the buffers */
} rumor_cut;

/* False when memory runs out. */
bool rumor_cut_plan(const rumor_kit *kit, rumor_arena *arena, rumor_cut *out);

/* A *flight* is one exchange of one fragment. Its number is the count of outer steps before it. */
const rumor_range *rumor_cut_ranges(const rumor_cut *cut, uint32_t flight);
/* The window of buffers that goes with it, which follows the box; or NULL. */
const rumor_window *rumor_cut_window(const rumor_cut *cut, uint32_t flight);

static inline size_t rumor_cut_bytes(const rumor_cut *cut, size_t values)
{
    return values / cut->wire->block_values * cut->wire->block_bytes;
}

static inline size_t rumor_cut_box_bytes(const rumor_cut *cut, uint32_t flight)
{
    return rumor_cut_bytes(cut, cut->values[flight % cut->fragments]);
}

/* For any box and its window. */
static inline size_t rumor_cut_room(const rumor_cut *cut)
{
    return cut->most_bytes + cut->windows.most_bytes;
}

/* Values of a box. */
typedef struct {
    size_t first;
    size_t count;
} rumor_run;

rumor_run rumor_cut_slice(const rumor_cut *cut, uint32_t flight, const Rumor__V1__Team *nodes,
                          uint32_t owner);
uint32_t rumor_cut_count_strips(const rumor_cut *cut, rumor_run slice);
rumor_run rumor_cut_strip(const rumor_cut *cut, rumor_run slice, uint32_t index);

#endif
