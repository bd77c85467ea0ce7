/* What two workers ask of GnuTLS's handshake: TLS 1.3, with a pre-shared key and ECDHE. No I/O.
 *
 * The key's name is the caller's *greeting*, and the key is an HMAC of that under the job's secret.
 * A callee has a key only for greetings to its own rank and epoch, so a call that reaches another
 * worker, or comes back to its caller, is refused. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_HANDSHAKE_H
#define RUMOR_WORKER_TRANSPORT_TCP_HANDSHAKE_H

#include <gnutls/gnutls.h>

#include "worker/transport/transport.h"

typedef struct {
    uint32_t epoch;
    int32_t callee; /* RUMOR_NO_RANK: answer whoever calls in this epoch, and learn the rest */
    rumor_queue_kind queue;
    uint32_t detour; /* of which this is a leg, else 0 */
    uint64_t widens; /* the id of the connection of which this is a further stripe, else 0 */
} rumor_greeting;

/* It must not move once it has begun. */
typedef struct {
    const rumor_transport_options *options;
    bool is_caller;
    rumor_greeting greeting;
    uint32_t caller;
    gnutls_session_t session;

    bool is_greeted;
    gnutls_alert_description_t refusal; /* of a greeting, else 0 */
    gnutls_psk_client_credentials_t caller_key;
    gnutls_psk_server_credentials_t callee_keys;
} rumor_handshake;

/* Makes the session, which has yet to be given a transport. End it after a failure too. */
rumor_status rumor_handshake_begin(rumor_handshake *handshake,
                                   const rumor_transport_options *options, rumor_greeting greeting,
                                   rumor_error *err);
void rumor_handshake_end(rumor_handshake *handshake);

/* As far as the transport lets it. `is_done` once the other side is proven and ours is written.
 * Fails if the other side is not to be admitted, and tells a refused worker why, by an alert. */
rumor_status rumor_handshake_advance(rumor_handshake *handshake, bool *is_done, rumor_error *err);

/* The greeting has passed, and it was for this worker and epoch. */
bool rumor_handshake_greeted(const rumor_handshake *handshake);
/* Whom the caller claims to be, and for which queue it calls, once greeted. */
uint32_t rumor_handshake_caller(const rumor_handshake *handshake);
rumor_queue_kind rumor_handshake_queue(const rumor_handshake *handshake);
/* Once done: a number that both ends know, and no other connection has. Never 0. */
uint64_t rumor_handshake_id(const rumor_handshake *handshake);

#endif
