/* Assignments made without a coordinator. */
#include <string.h>

#include "common/team.h"
#include "tests/unit/fakes/network.h"

Rumor__V1__Team *fake_team(rumor_arena *arena, const uint32_t *ranks, uint32_t size, uint32_t index)
{
    Rumor__V1__Team *team = rumor_message_new(arena, &rumor__v1__team__descriptor);
    uint32_t skips[RUMOR_MAX_SKIPS] = {0};
    team->size = size;
    team->index = index;
    team->n_members = size;
    team->members = memcpy(RUMOR_NEW(arena, uint32_t, size), ranks, size * sizeof *ranks);
    team->n_ahead = team->n_behind = rumor_team_skips(size, skips);
    team->ahead = RUMOR_NEW(arena, uint32_t, team->n_ahead);
    team->behind = RUMOR_NEW(arena, uint32_t, team->n_behind);
    for (size_t k = 0; k < team->n_ahead; k++) {
        team->ahead[k] = ranks[(index + skips[k]) % size];
        team->behind[k] = ranks[(index + size - skips[k]) % size];
    }
    return team;
}

Rumor__V1__Assignment *fake_assignment(rumor_arena *arena, uint32_t epoch, uint32_t size,
                                       uint32_t rank)
{
    Rumor__V1__Assignment *own = rumor_message_new(arena, &rumor__v1__assignment__descriptor);
    own->epoch = epoch;
    own->members = own->live = size;
    own->index = rank;
    own->mixes = true;
    own->peers = rumor_message_array(arena, &rumor__v1__peer__descriptor, size - 1);
    uint32_t *ranks = RUMOR_NEW(arena, uint32_t, size);
    for (uint32_t other = 0; other < size; other++) {
        ranks[other] = other;
        if (other != rank) {
            Rumor__V1__Peer *peer = own->peers[own->n_peers++];
            peer->rank = peer->index = other;
            peer->address = rumor_arena_printf(arena, "pid %u", other + 1);
        }
    }
    own->replicas = own->nodes = fake_team(arena, ranks, size, rank);
    own->group = own->replica = fake_team(arena, &rank, 1, 0);
    return own;
}
