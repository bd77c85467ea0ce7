/* Searches over machines, in which only the missing edges are stored; see reach_map.h. */
#include "common/reach_map.h"

#include <stdlib.h>

#define NONE UINT32_MAX

typedef struct {
    uint64_t key;
    uint32_t index;
} keyed;

typedef struct {
    uint32_t first, size; /* its members, in `by_machine` */
    uint32_t cut_count;
    uint32_t part;
    uint32_t turns;
    uint32_t came_from; /* in the last search */
} machine;

struct rumor_reach_map {
    keyed *by_machine;    /* the members */
    uint32_t *machine_of; /* by member */
    machine *machines;
    uint32_t machine_count;
    keyed *cuts; /* each in both directions, ascending */
    size_t cut_count;
    keyed *by_cut_count; /* the machines */
    uint32_t best_count; /* of them have the fewest cuts */
    uint32_t *queue;
    uint32_t part_count;
    uint32_t turns;
};

static int by_key(const void *left, const void *right)
{
    uint64_t first = ((const keyed *)left)->key;
    uint64_t second = ((const keyed *)right)->key;
    return (first > second) - (first < second);
}

static int by_key_and_index(const void *left, const void *right)
{
    uint32_t first = ((const keyed *)left)->index;
    uint32_t second = ((const keyed *)right)->index;
    int order = by_key(left, right);
    return order ? order : (first > second) - (first < second);
}

static keyed cut_between(uint32_t from, uint32_t to)
{
    return (keyed){(uint64_t)from << 32 | to, from};
}

static bool are_cut(const rumor_reach_map *map, uint32_t from, uint32_t to)
{
    keyed wanted = cut_between(from, to);
    return bsearch(&wanted, map->cuts, map->cut_count, sizeof wanted, by_key) != NULL;
}

static void list_machines(rumor_reach_map *map, const uint64_t *machines, uint32_t members)
{
    for (uint32_t member = 0; member < members; member++) {
        map->by_machine[member] = (keyed){machines[member], member};
    }
    qsort(map->by_machine, members, sizeof(keyed), by_key_and_index);
    for (uint32_t i = 0; i < members; i++) {
        if (i == 0 || map->by_machine[i].key != map->by_machine[i - 1].key) {
            map->machines[map->machine_count++].first = i;
        }
        map->machines[map->machine_count - 1].size++;
        map->machine_of[map->by_machine[i].index] = map->machine_count - 1;
    }
}

static uint32_t find_machine(const rumor_reach_map *map, uint32_t members, uint64_t id)
{
    const keyed *found = bsearch(&(keyed){id, 0}, map->by_machine, members, sizeof *found, by_key);
    return found && id != 0 ? map->machine_of[found->index] : NONE;
}

static void list_cuts(rumor_reach_map *map, uint32_t members, const rumor_cut *cuts, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint32_t one = find_machine(map, members, cuts[i].machines[0]);
        uint32_t other = find_machine(map, members, cuts[i].machines[1]);
        if (one != NONE && other != NONE && one != other) {
            map->cuts[map->cut_count++] = cut_between(one, other);
            map->cuts[map->cut_count++] = cut_between(other, one);
        }
    }
    qsort(map->cuts, map->cut_count, sizeof(keyed), by_key);
    for (size_t i = 0; i < map->cut_count; i++) {
        map->machines[map->cuts[i].index].cut_count +=
            i == 0 || map->cuts[i].key != map->cuts[i - 1].key;
    }
}

static void rank_machines(rumor_reach_map *map)
{
    for (uint32_t i = 0; i < map->machine_count; i++) {
        map->by_cut_count[i] = (keyed){map->machines[i].cut_count, i};
    }
    qsort(map->by_cut_count, map->machine_count, sizeof(keyed), by_key_and_index);
    while (map->best_count < map->machine_count &&
           map->by_cut_count[map->best_count].key == map->by_cut_count[0].key) {
        map->best_count++;
    }
}

static void swap(uint32_t *queue, uint32_t one, uint32_t other)
{
    uint32_t kept = queue[one];
    queue[one] = queue[other];
    queue[other] = kept;
}

/* Breadth first from queue[begin], among the machines behind it. Those that it reaches are moved
 * up, and it returns their end. It stops at the first that can connect to `goal`, which may be
 * NONE. */
static uint32_t explore(rumor_reach_map *map, uint32_t begin, uint32_t goal)
{
    uint32_t *queue = map->queue;
    uint32_t end = begin + 1;
    for (uint32_t head = begin; head < end; head++) {
        for (uint32_t i = end; i < map->machine_count; i++) {
            if (are_cut(map, queue[head], queue[i])) {
                continue;
            }
            map->machines[queue[i]].came_from = queue[head];
            swap(queue, i, end++);
            if (goal != NONE && !are_cut(map, queue[end - 1], goal)) {
                return end;
            }
        }
    }
    return end;
}

static void find_parts(rumor_reach_map *map)
{
    for (uint32_t i = 0; i < map->machine_count; i++) {
        map->queue[i] = i;
    }
    for (uint32_t next = 0; next < map->machine_count; map->part_count++) {
        for (uint32_t end = explore(map, next, NONE); next < end; next++) {
            map->machines[map->queue[next]].part = map->part_count;
        }
    }
}

rumor_reach_map *rumor_reach_map_create(rumor_arena *arena, const uint64_t *machines,
                                        uint32_t members, const rumor_cut *cuts, size_t cut_count)
{
    rumor_reach_map *map = RUMOR_NEW(arena, rumor_reach_map, 1);
    if (!map) {
        return NULL;
    }
    map->by_machine = RUMOR_NEW(arena, keyed, members);
    map->machine_of = RUMOR_NEW(arena, uint32_t, members);
    map->machines = RUMOR_NEW(arena, machine, members);
    map->cuts = RUMOR_NEW(arena, keyed, 2 * cut_count);
    map->by_cut_count = RUMOR_NEW(arena, keyed, members);
    map->queue = RUMOR_NEW(arena, uint32_t, members);
    if (!map->by_machine || !map->machine_of || !map->machines || !map->cuts ||
        !map->by_cut_count || !map->queue) {
        return NULL;
    }
    list_machines(map, machines, members);
    list_cuts(map, members, cuts, cut_count);
    rank_machines(map);
    find_parts(map);
    return map;
}

static const machine *machine_of(const rumor_reach_map *map, uint32_t member)
{
    return &map->machines[map->machine_of[member]];
}

bool rumor_reach_map_is_cut(const rumor_reach_map *map, uint32_t member, uint32_t other)
{
    return are_cut(map, map->machine_of[member], map->machine_of[other]);
}

bool rumor_reach_map_has_cuts(const rumor_reach_map *map, uint32_t member)
{
    return machine_of(map, member)->cut_count > 0;
}

bool rumor_reach_map_is_first_on_machine(const rumor_reach_map *map, uint32_t member)
{
    return map->by_machine[machine_of(map, member)->first].index == member;
}

uint32_t rumor_reach_map_part_count(const rumor_reach_map *map)
{
    return map->part_count;
}

uint32_t rumor_reach_map_part(const rumor_reach_map *map, uint32_t member)
{
    return machine_of(map, member)->part;
}

uint32_t rumor_reach_map_find_way(rumor_reach_map *map, uint32_t from, uint32_t to, uint32_t *way)
{
    if (rumor_reach_map_part(map, from) != rumor_reach_map_part(map, to)) {
        return 0;
    }
    /* From the far end, so that the way back is the way there. */
    uint32_t start = map->machine_of[to];
    uint32_t queued = 0;
    map->queue[queued++] = start;
    for (uint32_t i = 0; i < map->machine_count; i++) {
        uint32_t place = i < map->best_count ? (i + map->turns) % map->best_count : i;
        if (map->by_cut_count[place].index != start) {
            map->queue[queued++] = map->by_cut_count[place].index;
        }
    }
    map->turns++;
    uint32_t length = 0;
    way[length++] = from;
    uint32_t at = map->queue[explore(map, 0, map->machine_of[from]) - 1];
    for (; at != start; at = map->machines[at].came_from) {
        machine *relay = &map->machines[at];
        way[length++] = map->by_machine[relay->first + relay->turns++ % relay->size].index;
    }
    way[length++] = to;
    return length;
}
