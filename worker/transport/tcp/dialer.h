/* Calling one peer for one connection. Its addresses are called in order, each a moment after the
 * one before and without giving that one up, until a greeting succeeds. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_DIALER_H
#define RUMOR_WORKER_TRANSPORT_TCP_DIALER_H

#include "worker/transport/tcp/connection.h"

/* What an address gets before the next is called too. */
enum { RUMOR_STAGGER_MS = 250 };

typedef struct {
    const rumor_transport_options *options;
    uint32_t epoch;
    uint32_t rank;
    rumor_queue_kind queue;
    uint32_t detour;     /* as in rumor_greeting */
    const char *address; /* as in Peer; it outlives the dialer */
    /* Then nothing stands between the two, and a refusal is not waited out. */
    bool shares_machine;
} rumor_callee;

typedef struct rumor_dialer rumor_dialer;

rumor_status rumor_dialer_create(const rumor_callee *callee, rumor_dialer **out, rumor_error *err);
/* Hang up on the calls of *dialer, if there is one, and set it to NULL. */
void rumor_dialer_drop(rumor_dialer **dialer);

/* As far as it goes without waiting. Returns a connection that has been greeted, or NULL. It starts
 * no call unless `may_call`. */
rumor_connection *rumor_dialer_advance(rumor_dialer *dialer, bool may_call, int64_t now_ms);
/* When it would start its next call. */
int64_t rumor_dialer_due_ms(const rumor_dialer *dialer);
/* Only with a peer on this machine. */
bool rumor_dialer_has_given_up(const rumor_dialer *dialer);

/* Append each address that was called, and what came of it, to the message in `err`. */
void rumor_dialer_explain(const rumor_dialer *dialer, rumor_error *err);

#endif
