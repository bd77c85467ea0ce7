/* Coming to one connection with a peer, which both ends agree on.
 *
 * Either end calls, so that one of them may be behind NAT. The lower rank begins. It also chooses:
 * it asks on one connection only, the one that the last epoch left or else the first to be greeted.
 * The higher rank answers on all that it has, and keeps the one on which it is confirmed. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_PAIRING_H
#define RUMOR_WORKER_TRANSPORT_TCP_PAIRING_H

#include "common/ip.h"
#include "worker/transport/tcp/dialer.h"

enum { RUMOR_MOST_CANDIDATES = 8 };

typedef struct {
    /* The outcome, once it is in the epoch. Until then the kept or the chosen one, or NULL. */
    rumor_connection *connection;
    rumor_ip other_end; /* of that outcome, kept since a broken socket no longer tells */

    /* The rest is pairing.c's own. */
    rumor_callee callee;
    bool is_kept;
    int64_t call_ms, redial_ms;
    rumor_dialer *dialer;
    rumor_connection *candidates[RUMOR_MOST_CANDIDATES]; /* the higher rank's */
} rumor_pairing;

/* Takes over `kept`, a resting connection of an earlier epoch, which may be NULL. */
void rumor_pairing_begin(rumor_pairing *pairing, const rumor_callee *callee, rumor_connection *kept,
                         int64_t now_ms);
/* Close all but `connection`. */
void rumor_pairing_stop(rumor_pairing *pairing);

/* Takes over a connection with the peer that has just been greeted. */
void rumor_pairing_offer(rumor_pairing *pairing, rumor_connection *greeted);
/* As far as it goes without waiting. RUMOR_UNAVAILABLE if waiting will not help. */
rumor_status rumor_pairing_advance(rumor_pairing *pairing, int64_t now_ms, rumor_error *err);
/* It has a connection, and the peer cannot be counting on another. */
bool rumor_pairing_is_settled(const rumor_pairing *pairing);
/* When to advance even if no socket has news. */
int64_t rumor_pairing_due_ms(const rumor_pairing *pairing);

/* Append what has been tried to the message in `err`. */
void rumor_pairing_explain(const rumor_pairing *pairing, rumor_error *err);

#endif
