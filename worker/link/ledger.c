/* Counts and speeds under a mutex of their own; see ledger.h. */
#include "worker/link/ledger.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

/* A time is only an upper bound, so the best one counts, and fades while none matches it. */
static const double KEPT_SHARE = 0.9;
enum { LEAST_TIMED_BYTES = 64 << 10 };

typedef struct {
    uint32_t rank;
    rumor_ledger_entry entry;
    double timed_bytes_per_second;
} account;

struct rumor_ledger {
    pthread_mutex_t mutex;
    uint32_t epoch;
    account *accounts; /* by slot */
    size_t count;
    uint64_t total_sent;
};

rumor_ledger *rumor_ledger_create(void)
{
    rumor_ledger *ledger = calloc(1, sizeof *ledger);
    if (ledger) {
        pthread_mutex_init(&ledger->mutex, NULL);
    }
    return ledger;
}

void rumor_ledger_destroy(rumor_ledger *ledger)
{
    if (ledger) {
        pthread_mutex_destroy(&ledger->mutex);
        free(ledger->accounts);
    }
    free(ledger);
}

rumor_status rumor_ledger_begin_epoch(rumor_ledger *ledger, const rumor_peers *peers,
                                      rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = peers->assignment;
    account *accounts = calloc(assignment->n_peers + 1, sizeof *accounts);
    if (!accounts) {
        return rumor_fail_memory(err, "the peers' figures");
    }
    for (size_t slot = 0; slot < assignment->n_peers; slot++) {
        accounts[slot].rank = assignment->peers[slot]->rank;
    }
    pthread_mutex_lock(&ledger->mutex);
    free(ledger->accounts);
    ledger->accounts = accounts;
    ledger->count = assignment->n_peers;
    ledger->epoch = assignment->epoch;
    pthread_mutex_unlock(&ledger->mutex);
    return RUMOR_OK;
}

void rumor_ledger_book(rumor_ledger *ledger, const rumor_operation *operations, size_t count)
{
    pthread_mutex_lock(&ledger->mutex);
    for (size_t i = 0; i < count; i++) {
        const rumor_transfer *transfer = &operations[i].transfer;
        rumor_ledger_entry *entry = &ledger->accounts[operations[i].slot].entry;
        *(transfer->is_send ? &entry->sent : &entry->received) += transfer->bytes;
        ledger->total_sent += transfer->is_send ? transfer->bytes : 0;
    }
    pthread_mutex_unlock(&ledger->mutex);
}

void rumor_ledger_note_route(rumor_ledger *ledger, size_t slot, Rumor__V1__PeerRoute route,
                             rumor_route_speed speed)
{
    pthread_mutex_lock(&ledger->mutex);
    ledger->accounts[slot].entry.speed = speed;
    ledger->accounts[slot].entry.route = route;
    pthread_mutex_unlock(&ledger->mutex);
}

void rumor_ledger_note_time(rumor_ledger *ledger, size_t slot, uint64_t bytes, double seconds)
{
    if (bytes >= LEAST_TIMED_BYTES && seconds > 0) {
        pthread_mutex_lock(&ledger->mutex);
        double *best = &ledger->accounts[slot].timed_bytes_per_second;
        *best = fmax(*best * KEPT_SHARE, (double)bytes / seconds);
        pthread_mutex_unlock(&ledger->mutex);
    }
}

rumor_ledger_entry rumor_ledger_read(rumor_ledger *ledger, uint32_t epoch, uint32_t peer)
{
    account found = {0};
    pthread_mutex_lock(&ledger->mutex);
    for (size_t slot = 0; slot < ledger->count && ledger->epoch == epoch; slot++) {
        if (ledger->accounts[slot].rank == peer) {
            found = ledger->accounts[slot];
            break;
        }
    }
    pthread_mutex_unlock(&ledger->mutex);
    if (found.entry.speed.bytes_per_second == 0) {
        found.entry.speed.bytes_per_second = found.timed_bytes_per_second;
    }
    return found.entry;
}

uint64_t rumor_ledger_total_sent(rumor_ledger *ledger)
{
    pthread_mutex_lock(&ledger->mutex);
    uint64_t total = ledger->total_sent;
    pthread_mutex_unlock(&ledger->mutex);
    return total;
}
