#include "worker/method/stream/cut.h"

#include "common/macros.h"
#include "common/split.h"

enum {
    UNIT = RUMOR_FLAT_ALIGNMENT, /* whole blocks of any wire, aligned like a box */
    LEAST_STRIP_BYTES = 2 << 10,
    /* The first node sends a window to every other, so it is a small share of a round's bytes. */
    WINDOW_SHARE = 64,
    LEAST_WINDOW_BYTES = 1 << 10,
};

static void cut_section(const rumor_kit *kit, size_t section, rumor_cut *cut)
{
    const rumor_range *whole = &kit->layout->sections[section].range;
    uint32_t end = whole->first_chunk + whole->chunk_count;
    uint32_t next = whole->first_chunk;
    for (uint32_t i = 0; i < cut->fragments; i++) {
        size_t limit = whole->begin + rumor_split_begin(whole->count, cut->fragments, i + 1);
        uint32_t first = next;
        while (next < end && rumor_engine_chunk(kit->optimizer, next).flat_begin < limit) {
            next++;
        }
        if (next > first) {
            rumor_range range = rumor_engine_chunks(kit->optimizer, first, next - first);
            cut->ranges[i * cut->sections + section] = range;
            cut->values[i] += range.count;
        }
    }
}

bool rumor_cut_plan(const rumor_kit *kit, rumor_arena *arena, rumor_cut *out)
{
    uint32_t fragments = kit->sync->every;
    size_t sections = kit->layout->section_count;
    *out = (rumor_cut){.wire = kit->sync->wire,
                       .fragments = fragments,
                       .sections = sections,
                       .ranges = RUMOR_NEW(arena, rumor_range, fragments * sections),
                       .values = RUMOR_NEW(arena, size_t, fragments)};
    if (!out->ranges || !out->values) {
        return false;
    }
    for (size_t i = 0; i < sections; i++) {
        cut_section(kit, i, out);
    }
    for (uint32_t i = 0; i < fragments; i++) {
        out->most_bytes = RUMOR_MAX(out->most_bytes, rumor_cut_box_bytes(out, i));
    }
    size_t share = rumor_cut_bytes(out, kit->layout->flat_count) / WINDOW_SHARE;
    share -= share % RUMOR_PANE_ALIGNMENT;
    return rumor_windows_plan(kit->layout, RUMOR_MAX(share, LEAST_WINDOW_BYTES), arena,
                              &out->windows);
}

const rumor_range *rumor_cut_ranges(const rumor_cut *cut, uint32_t flight)
{
    return &cut->ranges[flight % cut->fragments * cut->sections];
}

const rumor_window *rumor_cut_window(const rumor_cut *cut, uint32_t flight)
{
    const rumor_windows *windows = &cut->windows;
    return windows->count > 0 && flight % cut->fragments == 0
               ? &windows->list[flight / cut->fragments % windows->count]
               : NULL;
}

static size_t units_before(size_t units, const Rumor__V1__Team *nodes, uint32_t owner)
{
    double before = 0;
    double total = 0;
    for (uint32_t i = 0; i < nodes->n_link_shares; i++) {
        before += i < owner ? nodes->link_shares[i] : 0;
        total += nodes->link_shares[i];
    }
    return total > 0 && nodes->n_link_shares == nodes->size
               ? (size_t)((double)units * (before / total))
               : rumor_split_begin(units, nodes->size, owner);
}

rumor_run rumor_cut_slice(const rumor_cut *cut, uint32_t flight, const Rumor__V1__Team *nodes,
                          uint32_t owner)
{
    size_t units = cut->values[flight % cut->fragments] / UNIT;
    size_t first = units_before(units, nodes, owner);
    return (rumor_run){first * UNIT, (units_before(units, nodes, owner + 1) - first) * UNIT};
}

static uint32_t strips_in(const rumor_cut *cut, size_t values)
{
    uint32_t strips = RUMOR_MOST_STRIPS;
    while (strips > 1 && rumor_cut_bytes(cut, values) / strips < LEAST_STRIP_BYTES) {
        strips--;
    }
    return strips;
}

uint32_t rumor_cut_count_strips(const rumor_cut *cut, rumor_run slice)
{
    return slice.count > 0 ? strips_in(cut, slice.count) : 0;
}

rumor_run rumor_cut_strip(const rumor_cut *cut, rumor_run slice, uint32_t index)
{
    size_t units = slice.count / UNIT;
    uint32_t strips = strips_in(cut, slice.count);
    return (rumor_run){slice.first + rumor_split_begin(units, strips, index) * UNIT,
                       rumor_split_count(units, strips, index) * UNIT};
}
