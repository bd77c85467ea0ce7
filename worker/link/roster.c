/* Looking up peers and counting their bytes; see roster.h. */
#include "worker/link/roster.h"

#include <stdlib.h>

#include "worker/link/schedule.h"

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

static rumor_status choose_group(rumor_roster *roster, const rumor_link_options *options,
                                 rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = roster->assignment;
    const Rumor__V1__Team *group =
        options->replicas_are_group ? assignment->replicas : assignment->group;
    if (options->device.is_host || assignment->purpose != RUMOR__V1__PURPOSE__PURPOSE_TRAIN ||
        !group || group->size < 2) {
        return RUMOR_OK;
    }
    roster->group = group;
    rumor_schedule checked;
    return rumor_schedule_init(&checked, group, &(rumor_collective){0}, err);
}

static rumor_status fill(rumor_roster *roster, const Rumor__V1__Assignment *assignment,
                         const rumor_link_options *options, rumor_error *err)
{
    size_t count = assignment->n_peers;
    roster->assignment = rumor_message_copy(&roster->arena, assignment);
    roster->sent = RUMOR_NEW(&roster->arena, uint64_t, count);
    roster->received = RUMOR_NEW(&roster->arena, uint64_t, count);
    if (!roster->assignment || !roster->sent || !roster->received) {
        return rumor_fail_memory(err, "the list of peers");
    }
    if (count > 1) {
        qsort(roster->assignment->peers, count, sizeof(Rumor__V1__Peer *), by_rank);
    }
    RUMOR_TRY(check_peers(roster->assignment, options->rank, err));
    return choose_group(roster, options, err);
}

rumor_status rumor_roster_init(rumor_roster *roster, const Rumor__V1__Assignment *assignment,
                               const rumor_link_options *options, rumor_error *err)
{
    *roster = (rumor_roster){0};
    rumor_status status = fill(roster, assignment, options, err);
    if (status != RUMOR_OK) {
        rumor_roster_free(roster);
    }
    return status;
}

void rumor_roster_free(rumor_roster *roster)
{
    rumor_arena_free(&roster->arena);
    *roster = (rumor_roster){0};
}

rumor_status rumor_roster_find(const rumor_roster *roster, uint32_t rank, size_t *slot,
                               rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = roster->assignment;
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

bool rumor_roster_is_group(const rumor_roster *roster, const Rumor__V1__Team *team)
{
    const Rumor__V1__Team *group = roster->group;
    bool is_same = group && team->size == group->size && team->index == group->index;
    for (size_t i = 0; is_same && i < group->n_ahead; i++) {
        is_same = team->ahead[i] == group->ahead[i] && team->behind[i] == group->behind[i];
    }
    return is_same;
}

bool rumor_roster_is_group_neighbour(const rumor_roster *roster, uint32_t rank)
{
    const Rumor__V1__Team *group = roster->group;
    for (size_t i = 0; group && i < group->n_ahead; i++) {
        if (group->ahead[i] == rank || group->behind[i] == rank) {
            return true;
        }
    }
    return false;
}

rumor_status rumor_roster_address(const rumor_roster *roster, rumor_operation *operations,
                                  size_t count, rumor_error *err)
{
    for (size_t i = 0; i < count; i++) {
        RUMOR_TRY(rumor_roster_find(roster, operations[i].transfer.peer, &operations[i].slot, err));
    }
    return RUMOR_OK;
}

uint64_t rumor_roster_book(rumor_roster *roster, const rumor_operation *operations, size_t count)
{
    uint64_t sent = 0;
    for (size_t i = 0; i < count; i++) {
        const rumor_transfer *transfer = &operations[i].transfer;
        (transfer->is_send ? roster->sent : roster->received)[operations[i].slot] +=
            transfer->bytes;
        sent += transfer->is_send ? transfer->bytes : 0;
    }
    return sent;
}
