/* Lists of detours. */
#ifndef RUMOR_PROTO_DETOUR_H
#define RUMOR_PROTO_DETOUR_H

#include <rumor/v1/worker.pb-c.h>

#include "common/arena.h"

/* Its index among the detour's ranks, or their count if it is not on it. */
size_t rumor_detour_place(const Rumor__V1__Detour *detour, uint32_t rank);

/* Add a copy to a list that only this has filled. False when memory runs out. */
bool rumor_detours_append(rumor_arena *arena, const Rumor__V1__Detour *detour,
                          Rumor__V1__Detour ***list, size_t *count);

/* Set Peer.is_relayed in the assignment of `rank`. */
void rumor_detours_mark_peers(Rumor__V1__Assignment *assignment, uint32_t rank);

#endif
