/* Passing bytes between two legs of a detour, in both directions and without reading them.
 *
 * A relay holds no bytes of its own: it takes from one leg only what the other has room for, so a
 * late reader at one end stops the sender at the other, as on a connection of their own. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_RELAY_H
#define RUMOR_WORKER_TRANSPORT_TCP_RELAY_H

#include "worker/transport/tcp/connection.h"

enum { RUMOR_LEGS = 2 };

/* The legs of one queue. One that is not in the epoch yet is NULL. One that is must not have been
 * pumped since, except by this. */
typedef struct {
    rumor_connection *legs[RUMOR_LEGS];
    int64_t timeout_ms; /* the transport's */
} rumor_relay;

/* A bounded amount. On failure, `failed` gets the leg. */
rumor_status rumor_relay_advance(const rumor_relay *relay, bool measures, size_t *failed,
                                 rumor_error *err);
/* How soon to advance even if no socket has news. */
int64_t rumor_relay_patience_ms(const rumor_relay *relay);

#endif
