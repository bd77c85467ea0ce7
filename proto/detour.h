/* Reading the detours of an assignment. */
#ifndef RUMOR_PROTO_DETOUR_H
#define RUMOR_PROTO_DETOUR_H

#include <rumor/v1/worker.pb-c.h>

/* Its index among the detour's ranks, or their count if it is not on it. */
size_t rumor_detour_place(const Rumor__V1__Detour *detour, uint32_t rank);

/* Set Peer.is_relayed in the assignment of `rank`. */
void rumor_detours_mark_peers(Rumor__V1__Assignment *assignment, uint32_t rank);

#endif
