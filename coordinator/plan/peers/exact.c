/* The Base-(k+1) graph (arXiv:2305.11420), whose period gives the exact mean on any number of
 * nodes. Only its outline is stored; a node's edges follow from its digits. All edges go both ways.
 */
#include <assert.h>

#include "common/macros.h"
#include "coordinator/plan/peers/family.h"

enum { MOST_DIGITS = 32 };

/* The exact mean of a smooth number of nodes, which has no prime factor above the base: in each
 * round, the nodes that differ in one digit form a clique. */
struct cube {
    uint32_t size;
    uint32_t length;
    uint32_t factors[MOST_DIGITS]; /* ascending */
};

/* `parts` equal sub-blocks. It averages itself, trades with all later blocks so that its mean is
 * everyone's, and spreads that within each sub-block. */
struct block {
    uint32_t start;
    uint32_t parts;
    struct cube whole;
    struct cube part;
};

/* The exact mean of any number of nodes: a block for each nonzero digit, or one if it is smooth. */
struct simple {
    uint32_t size;
    uint32_t length;
    uint32_t block_count;
    struct block blocks[MOST_DIGITS];
};

/* `within` on each of across.size consecutive groups, then `across` between equal positions. */
struct exact {
    struct simple within;
    struct cube across;
};

/* The cube on the largest smooth divisor of `size`. */
static struct cube smooth_part(uint32_t size, uint32_t base)
{
    struct cube cube = {.size = 1};
    uint32_t descending[MOST_DIGITS];
    for (uint32_t factor = RUMOR_MIN(base, size); factor >= 2; factor--) {
        while (size / cube.size % factor == 0) {
            descending[cube.length++] = factor;
            cube.size *= factor;
        }
    }
    for (uint32_t i = 0; i < cube.length; i++) {
        cube.factors[i] = descending[cube.length - 1 - i];
    }
    return cube;
}

static void outline_simple(struct simple *simple, uint32_t size, uint32_t base)
{
    assert(base >= 2);
    struct cube whole = smooth_part(size, base);
    *simple = (struct simple){.size = size};
    if (whole.size == size) {
        simple->blocks[simple->block_count++].whole = whole;
        simple->length = whole.length;
        return;
    }
    uint32_t power = 1;
    while (size / power >= base) {
        power *= base;
    }
    for (uint32_t start = 0; power > 0; power /= base) {
        uint32_t digit = (size - start) / power;
        if (digit > 0) {
            simple->blocks[simple->block_count++] = (struct block){
                start, digit, smooth_part(digit * power, base), smooth_part(power, base)};
            start += digit * power;
        }
    }
    /* Each later block trades a round later but is at least a round shorter. */
    simple->length = simple->blocks[0].whole.length + 1 + simple->blocks[0].part.length;
}

/* The clique of `node`, which has `position` in a cube whose positions are `spacing` nodes apart.
 */
static uint32_t cube_edges(const struct cube *cube, uint32_t round, uint32_t node,
                           uint32_t position, uint32_t spacing, rumor_peer *peers)
{
    if (round >= cube->length) {
        return 0;
    }
    uint32_t stride = 1;
    for (uint32_t i = 0; i < round; i++) {
        stride *= cube->factors[i];
    }
    const uint32_t factor = cube->factors[round];
    const uint32_t own = position / stride % factor;
    uint32_t count = 0;
    for (uint32_t digit = 0; digit < factor; digit++) {
        if (digit != own) {
            peers[count++] = (rumor_peer){node + (digit - own) * stride * spacing, 1.0 / factor};
        }
    }
    return count;
}

/* The round in which `block` trades with all later blocks. `node` is in it or in one of those. */
static uint32_t trade_edges(const struct simple *simple, const struct block *block, uint32_t node,
                            rumor_peer *peers)
{
    const uint32_t position = node % simple->size;
    const uint32_t first = node - position;
    const uint32_t rest = block->start + block->whole.size;
    const double weight = (double)block->part.size / (simple->size - block->start);
    if (position < rest) {
        uint32_t partner = rest + (position - block->start) % block->part.size;
        if (partner >= simple->size) {
            return 0;
        }
        peers[0] = (rumor_peer){first + partner, weight};
        return 1;
    }
    for (uint32_t part = 0; part < block->parts; part++) {
        uint32_t partner = block->start + part * block->part.size + (position - rest);
        peers[part] = (rumor_peer){first + partner, weight};
    }
    return block->parts;
}

static uint32_t simple_edges(const struct simple *simple, uint32_t round, uint32_t node,
                             rumor_peer *peers)
{
    const uint32_t position = node % simple->size;
    uint32_t own = simple->block_count - 1;
    while (simple->blocks[own].start > position) {
        own--;
    }
    const struct block *block = &simple->blocks[own];
    const uint32_t offset = position - block->start;
    const uint32_t first_trade = simple->blocks[0].whole.length;
    if (round < first_trade) {
        return cube_edges(&block->whole, round, node, offset, 1, peers);
    }
    const uint32_t trader = round - first_trade;
    const bool is_last = own == simple->block_count - 1;
    if (trader < own || (trader == own && !is_last)) {
        return trade_edges(simple, &simple->blocks[trader], node, peers);
    }
    return is_last ? 0 : cube_edges(&block->part, trader - own - 1, node, offset, 1, peers);
}

static uint32_t edges_of(const rumor_schedule *schedule, enum rumor_edge_direction direction,
                         uint32_t round, uint32_t node, rumor_peer *peers)
{
    (void)direction;
    const struct exact *exact = schedule->layout;
    const struct simple *within = &exact->within;
    if (round < within->length) {
        return simple_edges(within, round, node, peers);
    }
    return cube_edges(&exact->across, round - within->length, node, node / within->size,
                      within->size, peers);
}

static void count_degree(rumor_schedule *schedule, uint32_t degree, uint64_t edges)
{
    schedule->edges += edges;
    schedule->most[RUMOR_SENDS] = RUMOR_MAX(schedule->most[RUMOR_SENDS], degree);
    schedule->most[RUMOR_RECEIVES] = schedule->most[RUMOR_SENDS];
}

static void count_cubes(rumor_schedule *schedule, const struct cube *cube, uint64_t copies)
{
    for (uint32_t round = 0; round < cube->length; round++) {
        uint32_t degree = cube->factors[round] - 1;
        count_degree(schedule, degree, copies * cube->size * degree);
    }
}

static void count_edges(rumor_schedule *schedule, const struct exact *exact)
{
    const struct simple *within = &exact->within;
    const uint64_t groups = exact->across.size;
    count_cubes(schedule, &exact->across, within->size);
    for (uint32_t i = 0; i < within->block_count; i++) {
        const struct block *block = &within->blocks[i];
        const uint32_t later = within->size - block->start - block->whole.size;
        count_cubes(schedule, &block->whole, groups);
        if (later > 0) {
            count_degree(schedule, block->parts, 2 * groups * block->parts * later);
            count_cubes(schedule, &block->part, groups * block->parts);
        }
    }
}

rumor_status rumor_exact_build(rumor_arena *arena, rumor_schedule *schedule, rumor_error *err)
{
    const uint32_t nodes = schedule->nodes;
    const uint32_t base = RUMOR_MIN(schedule->peers, nodes - 1) + 1;
    struct exact *exact = RUMOR_NEW(arena, struct exact, 1);
    if (!exact) {
        return rumor_fail_memory(err, "a schedule");
    }
    exact->across = smooth_part(nodes, base);
    outline_simple(&exact->within, nodes / exact->across.size, base);

    struct simple undivided;
    outline_simple(&undivided, nodes, base);
    if (undivided.length < exact->within.length + exact->across.length) {
        *exact = (struct exact){undivided, {.size = 1}};
    }
    schedule->period = exact->within.length + exact->across.length;
    count_edges(schedule, exact);
    schedule->layout = exact;
    schedule->edges_of = edges_of;
    return RUMOR_OK;
}
