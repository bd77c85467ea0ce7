/* Who lends weights to a worker that wants the mean: one rank of its shard in each other node. */
#include <string.h>

#include "coordinator/jobs/state.h"

/* A borrower's link carries a whole model from each. */
enum { MOST_LENDERS = 15 };

bool rumor_loans_are_wanted(const struct member *member)
{
    return is_present(member) && member->standing.borrowing && !member->record.leaving &&
           !member->benched_ms && !member->is_cut_off;
}

bool rumor_loans_are_settled(const rumor_cluster *cluster, const struct member *member)
{
    return !member->standing.borrowing && member->standing.borrowed_epoch == cluster->record.epoch;
}

bool rumor_loans_keep_seat(const rumor_cluster *cluster, const struct member *member)
{
    const Rumor__V1__Seat *seat = seat_of(cluster, member);
    return seat && seat->borrowing && !member->record.leaving &&
           (seat->borrowing == member->standing.borrowing ||
            rumor_loans_are_settled(cluster, member));
}

/* In the order of their nodes. */
static uint32_t list_lenders(const rumor_cluster *cluster, uint32_t shard, uint32_t *lenders)
{
    const Rumor__V1__EpochRecord *record = cluster->epoch.record;
    memset(lenders, 0xFF, cluster->replica_count * sizeof *lenders);
    for (size_t i = 0; i < record->n_seats; i++) {
        const Rumor__V1__Seat *seat = record->seats[i];
        uint32_t *lender = &lenders[node_of_rank(cluster, seat->rank)];
        if ((seat->mixes || seat->borrowing) && *lender == NO_RANK &&
            rumor_shard_of(record->grid, seat->rank) == shard) {
            *lender = seat->rank;
        }
    }
    uint32_t count = 0;
    for (uint32_t node = 0; node < cluster->replica_count; node++) {
        if (lenders[node] != NO_RANK) {
            lenders[count++] = lenders[node];
        }
    }
    return count;
}

/* Evenly spaced from its own node on, since neighbours' weights are the most alike. */
static void add_loans(rumor_cluster *cluster, uint32_t borrower, const uint32_t *lenders,
                      uint32_t count)
{
    Rumor__V1__EpochRecord *record = cluster->epoch.record;
    uint32_t own = 0;
    while (node_of_rank(cluster, lenders[own]) != node_of_rank(cluster, borrower)) {
        own++;
    }
    uint32_t taken = RUMOR_MIN(count, MOST_LENDERS + 1U);
    for (uint32_t i = 1; i < taken; i++) {
        Rumor__V1__Loan *loan = record->loans[record->n_loans++];
        loan->lender = lenders[(own + (uint64_t)i * count / taken) % count];
        loan->borrower = borrower;
    }
}

void rumor_loans_plan(rumor_cluster *cluster)
{
    struct epoch *epoch = &cluster->epoch;
    Rumor__V1__EpochRecord *record = epoch->record;
    size_t borrowers = 0;
    for (size_t i = 0; i < record->n_seats; i++) {
        borrowers += record->seats[i]->borrowing != 0;
    }
    if (borrowers == 0) {
        return;
    }
    uint32_t *lenders = JOBS_NEW(cluster, &epoch->arena, uint32_t, cluster->replica_count);
    record->loans =
        rumor_jobs_checked(cluster, rumor_message_array(&epoch->arena, &rumor__v1__loan__descriptor,
                                                        borrowers * MOST_LENDERS));
    for (uint32_t shard = 0; lenders && record->loans && shard < cluster->shard_count; shard++) {
        uint32_t count = list_lenders(cluster, shard, lenders);
        for (size_t i = 0; i < record->n_seats; i++) {
            const Rumor__V1__Seat *seat = record->seats[i];
            if (seat->borrowing && rumor_shard_of(record->grid, seat->rank) == shard) {
                add_loans(cluster, seat->rank, lenders, count);
            }
        }
    }
}
