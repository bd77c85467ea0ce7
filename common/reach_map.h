/* Who can connect to whom, among some members, and the ways round for those who cannot. No I/O.
 *
 * A *cut* is a pair of machines between which neither end can make a connection. */
#ifndef RUMOR_COMMON_REACH_MAP_H
#define RUMOR_COMMON_REACH_MAP_H

#include <stdint.h>

#include "common/arena.h"

#define RUMOR_CUT_REMEDY                                                                           \
    "open a port to one of them (RUMOR_PORTS), or forward one (RUMOR_ADVERTISE)"

typedef struct {
    uint64_t machines[2]; /* as in Peer */
} rumor_cut;

typedef struct rumor_reach_map rumor_reach_map;

/* Members are numbered by their place in `machines`. Cuts may repeat, and name other machines. NULL
 * when memory runs out. */
rumor_reach_map *rumor_reach_map_create(rumor_arena *arena, const uint64_t *machines,
                                        uint32_t members, const rumor_cut *cuts, size_t cut_count);

bool rumor_reach_map_is_cut(const rumor_reach_map *map, uint32_t member, uint32_t other);
/* Its machine is cut from that of some member. */
bool rumor_reach_map_has_cuts(const rumor_reach_map *map, uint32_t member);
bool rumor_reach_map_is_first_on_machine(const rumor_reach_map *map, uint32_t member);

/* A *part* is the members with ways between them. Parts are numbered from 0. */
uint32_t rumor_reach_map_part_count(const rumor_reach_map *map);
uint32_t rumor_reach_map_part(const rumor_reach_map *map, uint32_t member);

/* A shortest way between two members that are cut, both included, into room for all members.
 * Returns its length, or 0 if there is none. Machines with the fewest cuts relay, and they and
 * their members take turns from call to call, so equal calls in equal order give equal ways. */
uint32_t rumor_reach_map_find_way(rumor_reach_map *map, uint32_t from, uint32_t to, uint32_t *way);

#endif
