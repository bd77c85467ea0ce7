#include "proto/detour.h"

size_t rumor_detour_place(const Rumor__V1__Detour *detour, uint32_t rank)
{
    size_t place = 0;
    while (place < detour->n_ranks && detour->ranks[place] != rank) {
        place++;
    }
    return place;
}

void rumor_detours_mark_peers(Rumor__V1__Assignment *assignment, uint32_t rank)
{
    for (size_t i = 0; i < assignment->n_detours; i++) {
        const Rumor__V1__Detour *detour = assignment->detours[i];
        uint32_t low = detour->ranks[0];
        uint32_t high = detour->ranks[detour->n_ranks - 1];
        for (size_t k = 0; (rank == low || rank == high) && k < assignment->n_peers; k++) {
            Rumor__V1__Peer *peer = assignment->peers[k];
            peer->is_relayed |= peer->rank == (rank == low ? high : low);
        }
    }
}
