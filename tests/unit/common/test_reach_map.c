/* The ways of a map, against distances by Floyd and Warshall. */
#include <stdlib.h>

#include "common/macros.h"
#include "common/reach_map.h"
#include "tests/unit/check.h"

enum { MACHINES = 7, MEMBERS = 10, FAR = 100, SEEDS = 500 };

typedef struct {
    uint64_t machines[MEMBERS];
    rumor_cut cuts[MACHINES * MACHINES];
    size_t cut_count;
    uint32_t hops[MEMBERS][MEMBERS];
} network;

static bool is_cut(const network *net, uint32_t one, uint32_t other)
{
    bool found = false;
    for (size_t i = 0; i < 2 * net->cut_count; i++) {
        found |= net->cuts[i / 2].machines[i % 2] == net->machines[one] &&
                 net->cuts[i / 2].machines[1 - i % 2] == net->machines[other];
    }
    return found && net->machines[one] != net->machines[other];
}

static network draw(unsigned seed)
{
    network net = {.cut_count = seed % (MACHINES * MACHINES)};
    for (size_t i = 0; i < MEMBERS; i++) {
        net.machines[i] = 1 + rand_r(&seed) % MACHINES;
    }
    for (size_t i = 0; i < 2 * net.cut_count; i++) {
        net.cuts[i / 2].machines[i % 2] = 1 + rand_r(&seed) % MACHINES;
    }
    for (uint32_t i = 0; i < MEMBERS * MEMBERS; i++) {
        net.hops[i / MEMBERS][i % MEMBERS] = is_cut(&net, i / MEMBERS, i % MEMBERS) ? FAR : 1;
    }
    for (uint32_t via = 0; via < MEMBERS; via++) {
        for (uint32_t i = 0; i < MEMBERS * MEMBERS; i++) {
            uint32_t *hops = &net.hops[i / MEMBERS][i % MEMBERS];
            *hops = RUMOR_MIN(*hops, net.hops[i / MEMBERS][via] + net.hops[via][i % MEMBERS]);
        }
    }
    return net;
}

static void check_pair(const network *net, rumor_reach_map *map, uint32_t from, uint32_t to)
{
    uint32_t hops = net->hops[from][to];
    assert_int_equal(rumor_reach_map_is_cut(map, from, to), hops > 1);
    assert_int_equal(rumor_reach_map_part(map, from) == rumor_reach_map_part(map, to), hops < FAR);
    if (hops == 1) {
        return;
    }
    uint32_t way[MEMBERS];
    uint32_t length = rumor_reach_map_find_way(map, from, to, way);
    assert_int_equal(length, hops < FAR ? hops + 1 : 0);
    assert_true(length == 0 || (way[0] == from && way[length - 1] == to));
    for (uint32_t i = 1; i < length; i++) {
        assert_false(is_cut(net, way[i - 1], way[i]));
    }
}

static void ways_are_shortest_and_cross_no_cut(void **state)
{
    (void)state;
    for (unsigned seed = 0; seed < SEEDS; seed++) {
        network net = draw(seed);
        rumor_arena arena = {0};
        rumor_reach_map *map =
            rumor_reach_map_create(&arena, net.machines, MEMBERS, net.cuts, net.cut_count);
        for (uint32_t i = 0; i < MEMBERS * MEMBERS; i++) {
            check_pair(&net, map, i / MEMBERS, i % MEMBERS);
        }
        rumor_arena_free(&arena);
    }
}

static void members_of_open_machines_take_turns(void **state)
{
    (void)state;
    const uint64_t machines[] = {1, 2, 3, 3, 4, 4, 5, 6};
    const rumor_cut cuts[] = {{{1, 2}}, {{5, 6}}};
    rumor_arena arena = {0};
    rumor_reach_map *map = rumor_reach_map_create(&arena, machines, 8, cuts, 2);
    uint32_t turns[8] = {0};
    for (int i = 0; i < 8; i++) {
        uint32_t way[8];
        assert_int_equal(rumor_reach_map_find_way(map, 0, 1, way), 3);
        turns[way[1]]++;
    }
    assert_memory_equal(turns, ((uint32_t[]){0, 0, 2, 2, 2, 2, 0, 0}), sizeof turns);
    rumor_arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ways_are_shortest_and_cross_no_cut),
        cmocka_unit_test(members_of_open_machines_take_turns),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
