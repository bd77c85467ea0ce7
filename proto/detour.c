#include "proto/detour.h"

size_t rumor_detour_place(const Rumor__V1__Detour *detour, uint32_t rank)
{
    size_t place = 0;
    while (place < detour->n_ranks && detour->ranks[place] != rank) {
        place++;
    }
    return place;
}

bool rumor_detours_append(rumor_arena *arena, const Rumor__V1__Detour *detour,
                          Rumor__V1__Detour ***list, size_t *count)
{
    /* The room doubles whenever the count reaches a power of two. */
    bool is_full = (*count & (*count - 1)) == 0;
    Rumor__V1__Detour **room =
        is_full ? RUMOR_NEW(arena, Rumor__V1__Detour *, 2 * *count + 1) : *list;
    Rumor__V1__Detour *copy = rumor_message_copy(arena, detour);
    if (!room || !copy) {
        return false;
    }
    for (size_t i = 0; is_full && i < *count; i++) {
        room[i] = (*list)[i];
    }
    room[(*count)++] = copy;
    *list = room;
    return true;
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
