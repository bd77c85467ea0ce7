/* What must hold of the ranks and the epochs in every run of the simulated job. */
#include <stdio.h>
#include <stdlib.h>

#include "common/team.h"
#include "tests/unit/sim/sim.h"

enum { MOST_ROUNDS_APART = 8 };

static bool is_known(const sim *self, const sim_process *process)
{
    rumor_arena arena = {0};
    Rumor__V1__Directive *directive;
    rumor_status status =
        rumor_cluster_directive(self->desk.cluster, process->id, &arena, &directive, NULL);
    rumor_arena_free(&arena);
    return status == RUMOR_OK;
}

void sim_check_rank(sim *self, const sim_process *process)
{
    for (const sim_process *other = self->processes; other->pid && is_known(self, process);
         other++) {
        fake_require(other == process || other->rank != process->rank || !is_known(self, other));
    }
}

/* The step or round that every shard has been reported to hold since `epoch`, or -1. */
static int64_t known(sim *self, uint32_t epoch, bool in_rounds)
{
    const Rumor__V1__GridSpec *grid = self->desk.spec->grid;
    int64_t least = INT64_MAX;
    for (uint32_t shard = 0; shard < rumor_shard_count(grid); shard++) {
        int64_t most = -1;
        for (const sim_process *process = self->processes; process->pid; process++) {
            if (process->told_holding && process->told_mixed_epoch >= epoch &&
                rumor_shard_of(grid, process->rank) == shard && is_known(self, process)) {
                const Rumor__V1__Progress *told = &process->told_progress;
                most = RUMOR_MAX(most, (int64_t)(in_rounds ? told->round : told->step));
            }
        }
        least = RUMOR_MIN(least, most);
    }
    return least;
}

bool sim_state_is_known(sim *self)
{
    return known(self, 0, false) >= 0;
}

static const Rumor__V1__Peer *find_peer(const Rumor__V1__Assignment *assignment, uint32_t rank)
{
    for (size_t i = 0; i < assignment->n_peers; i++) {
        if (assignment->peers[i]->rank == rank) {
            return assignment->peers[i];
        }
    }
    return NULL;
}

static bool has_peer(const Rumor__V1__Assignment *assignment, uint32_t rank)
{
    return find_peer(assignment, rank) != NULL;
}

static bool has_detour(const Rumor__V1__Assignment *assignment, const Rumor__V1__Detour *detour)
{
    size_t matches = 0;
    for (size_t i = 0; i < assignment->n_detours; i++) {
        const Rumor__V1__Detour *own = assignment->detours[i];
        matches += own->number == detour->number && own->n_ranks == detour->n_ranks &&
                   memcmp(own->ranks, detour->ranks, own->n_ranks * sizeof *own->ranks) == 0;
    }
    return matches == 1;
}

static void check_detours(const sim_epoch *epoch, const Rumor__V1__Assignment *own)
{
    for (size_t i = 0; i < own->n_detours; i++) {
        const Rumor__V1__Detour *detour = own->detours[i];
        for (size_t k = 0; k < detour->n_ranks; k++) {
            const Rumor__V1__Assignment *theirs = epoch->assignments[detour->ranks[k]];
            fake_require(theirs && has_detour(theirs, detour));
            bool is_last = k + 1 == detour->n_ranks;
            const Rumor__V1__Peer *next = find_peer(theirs, detour->ranks[is_last ? 0 : k + 1]);
            fake_require(next && next->is_relayed == is_last);
        }
    }
}

static void check_peers(const sim_epoch *epoch, uint32_t rank)
{
    const Rumor__V1__Assignment *own = epoch->assignments[rank];
    for (size_t i = 0; i < own->n_peers; i++) {
        const Rumor__V1__Peer *peer = own->peers[i];
        const Rumor__V1__Assignment *theirs = epoch->assignments[peer->rank];
        fake_require(peer->rank != rank && theirs && has_peer(theirs, rank));
        fake_require(peer->index == theirs->index);
        fake_require(strtoul(peer->address + 4, NULL, 10) == epoch->members[peer->rank]->pid);
    }
    for (size_t i = 0; i < own->n_copies; i++) {
        const Rumor__V1__Copy *copy = own->copies[i];
        fake_require(has_peer(own, copy->source == rank ? copy->target : copy->source));
    }
}

/* An assignment's teams in a fixed order; NULL past the last. */
static const Rumor__V1__Team *team_at(const Rumor__V1__Assignment *assignment, size_t index)
{
    const Rumor__V1__Team *fixed[] = {assignment->replicas, assignment->nodes, assignment->group,
                                      assignment->replica};
    if (index < RUMOR_COUNT(fixed)) {
        return fixed[index];
    }
    index -= RUMOR_COUNT(fixed);
    if (index < assignment->n_axes) {
        return assignment->axes[index];
    }
    index -= assignment->n_axes;
    return index < assignment->n_own_groups ? assignment->own_groups[index] : NULL;
}

static void check_teams(const sim_epoch *epoch, uint32_t rank)
{
    const Rumor__V1__Assignment *own = epoch->assignments[rank];
    fake_require(own->replicas->size * own->replica->size == own->live);
    fake_require(own->purpose == SIM_PURPOSE(PUBLISH) ||
                 own->nodes->size * own->group->size == own->replicas->size);
    for (size_t i = 0; team_at(own, i); i++) {
        const Rumor__V1__Team *team = team_at(own, i);
        uint32_t skips[RUMOR_MAX_SKIPS] = {0};
        fake_require(team->n_ahead == rumor_team_skips(team->size, skips));
        for (size_t k = 0; k < team->n_ahead; k++) {
            fake_require(has_peer(own, team->ahead[k]));
            const Rumor__V1__Team *theirs = team_at(epoch->assignments[team->ahead[k]], i);
            fake_require(theirs && theirs->size == team->size && theirs->behind[k] == rank);
            fake_require(theirs->index == (team->index + skips[k]) % team->size);
            fake_require((theirs->index > team->index) == (team->ahead[k] > rank));
        }
    }
}

static void check_rounds(const sim_epoch *epoch, uint32_t rank)
{
    const Rumor__V1__Assignment *own = epoch->assignments[rank];
    for (size_t t = 0; t < own->n_rounds; t++) {
        for (size_t i = 0; i < own->rounds[t]->n_sends; i++) {
            const Rumor__V1__OwnEdge *edge = own->rounds[t]->sends[i];
            fake_require(has_peer(own, edge->peer));
            fake_require(rumor_shard_of(own->grid, edge->peer) == rumor_shard_of(own->grid, rank));
            const Rumor__V1__OwnRound *theirs = epoch->assignments[edge->peer]->rounds[t];
            size_t matches = 0;
            for (size_t j = 0; j < theirs->n_receives; j++) {
                matches += theirs->receives[j]->peer == rank &&
                           theirs->receives[j]->weight == edge->weight;
            }
            fake_require(matches == 1);
        }
    }
}

static void check_epoch(sim *self, const sim_epoch *epoch, const Rumor__V1__Assignment *any)
{
    uint32_t members = 0;
    int64_t step = 0;
    int64_t round = 0;
    bool restores = false;
    for (uint32_t rank = 0; rank < SIM_RANKS; rank++) {
        const Rumor__V1__Assignment *own = epoch->assignments[rank];
        if (!own) {
            continue;
        }
        fake_require(own->index == members++ && own->members == any->members);
        check_peers(epoch, rank);
        check_detours(epoch, own);
        if (own->mixes) {
            check_teams(epoch, rank);
            check_rounds(epoch, rank);
            step = RUMOR_MAX(step, own->start->step);
            round = RUMOR_MAX(round, own->start->round);
        }
        restores |= own->has_restore_case != 0;
    }
    fake_require(members == any->members);
    fake_require(any->purpose == SIM_PURPOSE(BORROW) || epoch->assignments[any->leader]->mixes);
    /* The last copy of the state is never discarded. */
    uint32_t since = RUMOR_MAX(self->last_mixed_epoch, 1);
    if (any->purpose == SIM_PURPOSE(TRAIN)) {
        fake_require(restores ? step >= known(self, since, false)
                              : round + MOST_ROUNDS_APART >= known(self, since, true));
    }
}

static bool is_same_assignment(const Rumor__V1__Assignment *first,
                               const Rumor__V1__Assignment *second)
{
    rumor_arena arena = {0};
    size_t sizes[2];
    const void *mine = rumor_message_pack(&arena, first, &sizes[0]);
    const void *theirs = rumor_message_pack(&arena, second, &sizes[1]);
    bool same = sizes[0] == sizes[1] && memcmp(mine, theirs, sizes[0]) == 0;
    rumor_arena_free(&arena);
    return same;
}

void sim_check_assignment(sim *self, const sim_process *process,
                          const Rumor__V1__Assignment *assignment)
{
    fake_require(assignment->epoch < SIM_EPOCHS);
    sim_epoch *epoch = self->epochs[assignment->epoch];
    if (!epoch) {
        epoch = self->epochs[assignment->epoch] = RUMOR_NEW(&self->desk.arena, sim_epoch, 1);
        for (sim_process *member = self->processes; member->pid; member++) {
            Rumor__V1__Assignment *theirs;
            rumor_cluster_assignment(self->desk.cluster, member->id, assignment->epoch,
                                     &self->desk.arena, &theirs, NULL);
            if (theirs) {
                epoch->members[member->rank] = member;
                epoch->assignments[member->rank] = theirs;
            }
        }
        check_epoch(self, epoch, assignment);
    }
    /* One member list an epoch, also across restarts of the coordinator. */
    fake_require(epoch->members[process->rank] == process);
    fake_require(is_same_assignment(assignment, epoch->assignments[process->rank]));
}
