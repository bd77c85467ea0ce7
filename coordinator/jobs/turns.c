/* Who takes the job's turns. One worker at a time is the *taker*, for a numbered term, and decides
 * by itself. The next term begins only once it has given that up, with all that it has done, or has
 * been dropped. */
#include "coordinator/jobs/state.h"

static void take_in(rumor_cluster *cluster, Rumor__V1__Note *const *turns, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        cluster->out_of_memory |=
            rumor_notes_put(&cluster->turns, turns[i], NULL) == RUMOR_NO_MEMORY;
    }
    cluster->record.turns = cluster->turns.all;
    cluster->record.n_turns = cluster->turns.count;
}

void rumor_turns_restore(rumor_cluster *cluster, const Rumor__V1__ClusterRecord *stored)
{
    take_in(cluster, stored->turns, stored->n_turns);
}

/* NULL between two terms. */
static const struct member *find_taker(const rumor_cluster *cluster)
{
    const Rumor__V1__ClusterRecord *record = &cluster->record;
    const struct member *member =
        record->taker < cluster->spec->workers ? cluster->members[record->taker] : NULL;
    return is_present(member) && member->record.turn_term == record->turn_term &&
                   member->standing.ended_term < record->turn_term
               ? member
               : NULL;
}

/* The leader, unless that has finished before others. NULL when nobody trains. */
static struct member *find_fittest(const rumor_cluster *cluster)
{
    const Rumor__V1__EpochRecord *epoch = cluster->epoch.record;
    for (size_t i = 0; epoch->purpose == TRAIN && i < epoch->n_seats; i++) {
        struct member *member = cluster->members[epoch->seats[i]->rank];
        bool trains = member->standing.activity == TRAINING || member->standing.lingers;
        if (epoch->seats[i]->mixes && trains &&
            rumor_shard_of(cluster->spec->grid, member->record.rank) == 0) {
            return member;
        }
    }
    return NULL;
}

void rumor_turns_review(rumor_cluster *cluster)
{
    Rumor__V1__ClusterRecord *record = &cluster->record;
    const struct member *taker = find_taker(cluster);
    /* Between epochs it stays the taker, since it may be stepping alone. */
    struct member *fittest = epoch_is_open(cluster) ? find_fittest(cluster) : NULL;
    if (taker && fittest && fittest != taker && !record->taker_is_recalled) {
        record->taker_is_recalled = true;
        cluster->journal.cluster = true;
    } else if (!taker && fittest) {
        /* A worker can be ahead of a database that was restored from a copy. */
        record->turn_term = RUMOR_MAX(record->turn_term, fittest->standing.ended_term) + 1;
        fittest->record.turn_term = record->turn_term;
        record->taker = fittest->record.rank;
        record->taker_is_recalled = false;
        cluster->journal.cluster = true;
        rumor_journal_save(cluster, fittest);
        taker = fittest;
    }
    /* It may also be that a reservation has ended. */
    if (taker) {
        rumor_rank_set_add(&cluster->journal.woken, taker->record.rank);
    }
}

/* A turn is not written by itself: its worker tells a restarted coordinator again. */
void rumor_turns_absorb(rumor_cluster *cluster, const struct member *member,
                        const Rumor__V1__Standing *before, const Rumor__V1__Standing *standing)
{
    take_in(cluster, standing->turns, standing->n_turns);
    if (before->ended_term != standing->ended_term ||
        before->reserved_steps != standing->reserved_steps) {
        cluster->journal.cluster = true;
        rumor_journal_save(cluster, member);
        rumor_turns_review(cluster);
    }
}

bool rumor_turns_direct(const rumor_cluster *cluster, const struct member *member,
                        rumor_arena *arena, Rumor__V1__Directive *directive)
{
    if (member != find_taker(cluster)) {
        return true;
    }
    directive->turn_term = cluster->record.turn_term;
    directive->takes_turns = !cluster->record.taker_is_recalled;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        const struct member *other = cluster->members[rank];
        if (is_present(other) && other != member) {
            directive->reserved_steps =
                RUMOR_MAX(directive->reserved_steps, other->standing.reserved_steps);
        }
    }
    directive->n_turns = cluster->turns.count;
    return rumor_notes_copy_from(&cluster->turns, 0, arena, &directive->turns);
}
