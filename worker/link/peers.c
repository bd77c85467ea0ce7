/* Checking an assignment and looking up its peers; see peers.h. */
#include "worker/link/peers.h"

#include <stdlib.h>

#include "common/methods.h"
#include "proto/detour.h"
#include "worker/link/circulant.h"

static int by_rank(const void *left, const void *right)
{
    uint32_t a = (*(const Rumor__V1__Peer *const *)left)->rank;
    uint32_t b = (*(const Rumor__V1__Peer *const *)right)->rank;
    return (a > b) - (a < b);
}

static rumor_status check_peers(const Rumor__V1__Assignment *assignment, uint32_t rank,
                                rumor_error *err)
{
    for (size_t i = 0; i < assignment->n_peers; i++) {
        const Rumor__V1__Peer *peer = assignment->peers[i];
        if (peer->rank == rank || (i > 0 && peer->rank == assignment->peers[i - 1]->rank)) {
            return rumor_fail(err, RUMOR_INVALID, "the assignment of epoch %u names rank %u twice",
                              assignment->epoch, peer->rank);
        }
    }
    return RUMOR_OK;
}

static rumor_status check_detour(const rumor_peers *peers, const Rumor__V1__Detour *detour,
                                 uint32_t rank, rumor_error *err)
{
    size_t place = rumor_detour_place(detour, rank);
    size_t count = detour->n_ranks;
    if (count < 3 || place == count || detour->number == 0) {
        return rumor_fail(err, RUMOR_INVALID,
                          "the assignment has a detour that is not this worker's");
    }
    size_t slot = 0;
    RUMOR_TRY(rumor_peers_find(peers, detour->ranks[(place + 1) % count], &slot, err));
    return rumor_peers_find(peers, detour->ranks[(place + count - 1) % count], &slot, err);
}

static rumor_status choose_group(rumor_peers *peers, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = peers->assignment;
    /* The group is whoever shares gradients. */
    bool lock_step = assignment->sync && rumor_traits_of(assignment->sync->algorithm)->lock_step;
    const Rumor__V1__Team *group = lock_step ? assignment->replicas : assignment->group;
    if (assignment->purpose != RUMOR__V1__PURPOSE__PURPOSE_TRAIN || !group || group->size < 2) {
        return RUMOR_OK;
    }
    peers->group = group;
    rumor_circulant checked;
    return rumor_circulant_init(&checked, group, &(rumor_collective){0}, err);
}

static rumor_status fill(rumor_peers *peers, const Rumor__V1__Assignment *assignment,
                         const rumor_link_options *options, bool wants_group, rumor_error *err)
{
    size_t count = assignment->n_peers;
    peers->assignment = rumor_message_copy(&peers->arena, assignment);
    if (!peers->assignment) {
        return rumor_fail_memory(err, "the list of peers");
    }
    if (count > 1) {
        qsort(peers->assignment->peers, count, sizeof(Rumor__V1__Peer *), by_rank);
    }
    RUMOR_TRY(check_peers(peers->assignment, options->rank, err));
    for (size_t i = 0; i < assignment->n_detours; i++) {
        RUMOR_TRY(check_detour(peers, assignment->detours[i], options->rank, err));
    }
    rumor_detours_mark_peers(peers->assignment, options->rank);
    return wants_group ? choose_group(peers, err) : RUMOR_OK;
}

rumor_status rumor_peers_init(rumor_peers *peers, const Rumor__V1__Assignment *assignment,
                              const rumor_link_options *options, bool wants_group, rumor_error *err)
{
    *peers = (rumor_peers){0};
    rumor_status status = fill(peers, assignment, options, wants_group, err);
    if (status != RUMOR_OK) {
        rumor_peers_free(peers);
    }
    return status;
}

void rumor_peers_free(rumor_peers *peers)
{
    rumor_arena_free(&peers->arena);
    *peers = (rumor_peers){0};
}

rumor_status rumor_peers_find(const rumor_peers *peers, uint32_t rank, size_t *slot,
                              rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = peers->assignment;
    const Rumor__V1__Peer *wanted = &(Rumor__V1__Peer){.rank = rank};
    Rumor__V1__Peer **found = NULL;
    if (assignment && assignment->n_peers > 0) {
        found = bsearch(&wanted, assignment->peers, assignment->n_peers, sizeof(Rumor__V1__Peer *),
                        by_rank);
    }
    if (!found) {
        return rumor_fail(err, RUMOR_INVALID, "rank %u is no peer of this worker in this epoch",
                          rank);
    }
    *slot = (size_t)(found - assignment->peers);
    return RUMOR_OK;
}

bool rumor_peers_is_group(const rumor_peers *peers, const Rumor__V1__Team *team)
{
    const Rumor__V1__Team *group = peers->group;
    bool is_same = group && team->size == group->size && team->index == group->index;
    for (size_t i = 0; is_same && i < group->n_ahead; i++) {
        is_same = team->ahead[i] == group->ahead[i] && team->behind[i] == group->behind[i];
    }
    return is_same;
}

bool rumor_peers_is_group_neighbour(const rumor_peers *peers, uint32_t rank)
{
    const Rumor__V1__Team *group = peers->group;
    for (size_t i = 0; group && i < group->n_ahead; i++) {
        if (group->ahead[i] == rank || group->behind[i] == rank) {
            return true;
        }
    }
    return false;
}

rumor_status rumor_peers_place(const rumor_peers *peers, rumor_operation *operations, size_t count,
                               rumor_error *err)
{
    for (size_t i = 0; i < count; i++) {
        RUMOR_TRY(rumor_peers_find(peers, operations[i].transfer.peer, &operations[i].slot, err));
    }
    return RUMOR_OK;
}
