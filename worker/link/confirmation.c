/* One signal for each transfer, or a barrier for a collective; see confirmation.h. */
#include "worker/link/confirmation.h"

#include <math.h>

#include "common/clock.h"

static void turn_into_signals(rumor_posting *posting)
{
    for (size_t i = 0; i < posting->count; i++) {
        rumor_operation *operation = &posting->operations[i];
        rumor_receipt *receipt = &posting->receipts[i];
        *receipt = (rumor_receipt){operation->transfer.bytes, posting->took_seconds};
        operation->transfer.data = &receipt->seconds;
        operation->transfer.bytes = sizeof receipt->seconds;
        operation->done = false;
    }
}

/* Transfers in a row with one peer, in one direction, count as one. */
static void note_transfers(const rumor_posting *posting, rumor_ledger *ledger)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < posting->count; i++) {
        const rumor_operation *at = &posting->operations[i];
        bytes += posting->receipts[i].bytes;
        if (i + 1 == posting->count || at[1].slot != at->slot ||
            at[1].transfer.is_send != at->transfer.is_send) {
            rumor_ledger_note_time(ledger, at->slot, bytes,
                                   fmin(posting->took_seconds, posting->receipts[i].seconds));
            bytes = 0;
        }
    }
}

/* Only one that a transport ran in its own way says anything about one route. */
static rumor_status note_collective(const rumor_posting *posting, const rumor_peers *peers,
                                    rumor_ledger *ledger, rumor_error *err)
{
    rumor_operation ring[2];
    size_t count = posting->has_hops ? 0 : rumor_circulant_as_ring(&posting->circulant, ring);
    RUMOR_TRY(rumor_peers_place(peers, ring, count, err));
    for (size_t i = 0; i < count; i++) {
        rumor_ledger_note_time(ledger, ring[i].slot, ring[i].transfer.bytes, posting->took_seconds);
    }
    return RUMOR_OK;
}

rumor_status rumor_confirmation_advance(rumor_posting *posting, const rumor_peers *peers,
                                        rumor_ledger *ledger, bool *is_due, rumor_error *err)
{
    uint32_t due = posting->is_collective ? posting->circulant.levels : posting->wants_confirmation;
    *is_due = posting->confirmations < due;
    if (due == 0) {
        return RUMOR_OK;
    }
    if (posting->confirmations == 0) {
        posting->took_seconds = rumor_now_seconds() - posting->started_seconds;
    } else if (!posting->is_collective) {
        note_transfers(posting, ledger);
    }
    for (size_t i = 0; posting->is_collective && posting->confirmations && i < posting->count;
         i++) {
        posting->took_seconds = fmin(posting->took_seconds, posting->receipts[i].seconds);
    }
    if (!*is_due) {
        return posting->is_collective ? note_collective(posting, peers, ledger, err) : RUMOR_OK;
    }
    if (posting->is_collective) {
        posting->count = rumor_circulant_barrier(&posting->circulant, posting->confirmations,
                                                 posting->operations);
        RUMOR_TRY(rumor_peers_place(peers, posting->operations, posting->count, err));
    }
    turn_into_signals(posting);
    posting->confirmations++;
    return RUMOR_OK;
}
