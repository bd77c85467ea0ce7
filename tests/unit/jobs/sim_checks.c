/* What must hold in every run of the simulated job. */
#include <stdio.h>
#include <stdlib.h>

#include "common/team.h"
#include "tests/unit/jobs/sim.h"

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
    for (const sim_process *other = self->processes; other->pid; other++) {
        sim_require(self,
                    other == process || other->rank != process->rank || !is_known(self, other));
    }
}

/* The step that every shard has been reported to hold since `epoch`, or -1. */
static int64_t known_step(sim *self, uint32_t epoch)
{
    const Rumor__V1__GridSpec *grid = self->desk.spec->grid;
    int64_t least = INT64_MAX;
    for (uint32_t shard = 0; shard < rumor_shard_count(grid); shard++) {
        int64_t most = -1;
        for (const sim_process *process = self->processes; process->pid; process++) {
            if (process->told_holding && process->told_mixed_epoch >= epoch &&
                rumor_shard_of(grid, process->rank) == shard && is_known(self, process)) {
                most = RUMOR_MAX(most, (int64_t)process->told_step);
            }
        }
        least = RUMOR_MIN(least, most);
    }
    return least;
}

bool sim_state_is_known(sim *self)
{
    return known_step(self, 0) >= 0;
}

static bool has_peer(const Rumor__V1__Assignment *assignment, uint32_t rank)
{
    for (size_t i = 0; i < assignment->n_peers; i++) {
        if (assignment->peers[i]->rank == rank) {
            return true;
        }
    }
    return false;
}

static void check_peers(sim *self, const sim_epoch *epoch, uint32_t rank)
{
    const Rumor__V1__Assignment *own = epoch->assignments[rank];
    for (size_t i = 0; i < own->n_peers; i++) {
        const Rumor__V1__Peer *peer = own->peers[i];
        const Rumor__V1__Assignment *theirs = epoch->assignments[peer->rank];
        sim_require(self, peer->rank != rank && theirs && has_peer(theirs, rank));
        sim_require(self, peer->index == theirs->index);
        sim_require(self, strtoul(peer->address + 4, NULL, 10) == epoch->members[peer->rank]->pid);
    }
    for (size_t i = 0; i < own->n_copies; i++) {
        const Rumor__V1__Copy *copy = own->copies[i];
        sim_require(self, has_peer(own, copy->source == rank ? copy->target : copy->source));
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

static void check_teams(sim *self, const sim_epoch *epoch, uint32_t rank)
{
    const Rumor__V1__Assignment *own = epoch->assignments[rank];
    sim_require(self, own->replicas->size * own->replica->size == own->live);
    sim_require(self, own->purpose == SIM_PURPOSE(PUBLISH) ||
                          own->nodes->size * own->group->size == own->replicas->size);
    for (size_t i = 0; team_at(own, i); i++) {
        const Rumor__V1__Team *team = team_at(own, i);
        uint32_t skips[RUMOR_MAX_SKIPS] = {0};
        sim_require(self, team->n_ahead == rumor_team_skips(team->size, skips));
        for (size_t k = 0; k < team->n_ahead; k++) {
            sim_require(self, has_peer(own, team->ahead[k]));
            const Rumor__V1__Team *theirs = team_at(epoch->assignments[team->ahead[k]], i);
            sim_require(self, theirs && theirs->size == team->size && theirs->behind[k] == rank);
            sim_require(self, theirs->index == (team->index + skips[k]) % team->size);
            sim_require(self, (theirs->index > team->index) == (team->ahead[k] > rank));
        }
    }
}

static void check_rounds(sim *self, const sim_epoch *epoch, uint32_t rank)
{
    const Rumor__V1__Assignment *own = epoch->assignments[rank];
    for (size_t t = 0; t < own->n_rounds; t++) {
        for (size_t i = 0; i < own->rounds[t]->n_sends; i++) {
            const Rumor__V1__OwnEdge *edge = own->rounds[t]->sends[i];
            sim_require(self, has_peer(own, edge->peer));
            sim_require(self,
                        rumor_shard_of(own->grid, edge->peer) == rumor_shard_of(own->grid, rank));
            const Rumor__V1__OwnRound *theirs = epoch->assignments[edge->peer]->rounds[t];
            size_t matches = 0;
            for (size_t j = 0; j < theirs->n_receives; j++) {
                matches += theirs->receives[j]->peer == rank &&
                           theirs->receives[j]->weight == edge->weight;
            }
            sim_require(self, matches == 1);
        }
    }
}

static void check_epoch(sim *self, const sim_epoch *epoch, const Rumor__V1__Assignment *any)
{
    uint32_t members = 0;
    uint32_t step = 0;
    bool restores = false;
    for (uint32_t rank = 0; rank < SIM_RANKS; rank++) {
        const Rumor__V1__Assignment *own = epoch->assignments[rank];
        if (!own) {
            continue;
        }
        sim_require(self, own->index == members++ && own->members == any->members);
        sim_require(self, own->bootstrap.len == sizeof own->epoch &&
                              memcmp(own->bootstrap.data, &own->epoch, sizeof own->epoch) == 0);
        check_peers(self, epoch, rank);
        if (own->mixes) {
            check_teams(self, epoch, rank);
            check_rounds(self, epoch, rank);
            step = RUMOR_MAX(step, own->start->step);
        }
        restores |= own->has_restore_case != 0;
    }
    sim_require(self, members == any->members && epoch->assignments[any->leader]->mixes);
    /* The last copy of the state is never discarded. */
    int64_t known = known_step(self, RUMOR_MAX(self->last_mixed_epoch, 1));
    if (known >= 0 && any->purpose == SIM_PURPOSE(TRAIN)) {
        sim_require(self, step + (restores ? 0 : MOST_ROUNDS_APART) >= known);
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

const Rumor__V1__Assignment *sim_check_assignment(sim *self, const sim_process *process,
                                                  const Rumor__V1__Assignment *assignment)
{
    sim_require(self, assignment->epoch < SIM_EPOCHS);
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
    sim_require(self, epoch->members[process->rank] == process);
    sim_require(self, is_same_assignment(assignment, epoch->assignments[process->rank]));
    return epoch->assignments[process->rank];
}

static void check_pair(sim *self, const sim_epoch *epoch, uint32_t rank, uint32_t other)
{
    const Rumor__V1__GridSpec *grid = epoch->assignments[rank]->grid;
    const Rumor__V1__SyncSpec *sync = self->desk.spec->sync;
    const sim_model *mine = &epoch->models[rank];
    const sim_model *theirs = &epoch->models[other];
    uint32_t replica = rumor_axis_index(grid, "data", rank);
    uint32_t other_replica = rumor_axis_index(grid, "data", other);
    if (rumor_axis_move(grid, "model", rank, 0) == rumor_axis_move(grid, "model", other, 0)) {
        sim_require(self, mine->replicated == theirs->replicated);
    }
    /* Shards never come from before and after a restore. */
    sim_require(self, mine->restore_step == theirs->restore_step);
    if (rumor_shard_of(grid, rank) != rumor_shard_of(grid, other)) {
        return;
    }
    /* A stale model is never mixed. */
    sim_require(self, mine->history == theirs->history);
    sim_require(self, epoch->progress[rank].round <=
                          epoch->progress[other].round + 2 * MOST_ROUNDS_APART);
    if (strcmp(sync->algorithm, "allreduce") == 0 ||
        rumor_group_of(sync->group, replica) == rumor_group_of(sync->group, other_replica)) {
        sim_require(self, mine->common == theirs->common && mine->replicated == theirs->replicated);
    }
    if (sync->outer) {
        sim_require(self, mine->anchor == theirs->anchor);
    }
    if (self->own_group_size &&
        replica / self->own_group_size == other_replica / self->own_group_size) {
        sim_require(self, mine->own == theirs->own);
    }
}

void sim_check_models(sim *self, const sim_epoch *epoch, const Rumor__V1__Assignment *assignment)
{
    for (uint32_t rank = 0; assignment->purpose == SIM_PURPOSE(TRAIN) && rank < SIM_RANKS; rank++) {
        for (uint32_t other = 0; epoch->posted[rank] && other < SIM_RANKS; other++) {
            if (epoch->posted[other]) {
                check_pair(self, epoch, rank, other);
            }
        }
    }
}
