/* How two workers prove to each other that they belong to one job and epoch. No I/O.
 *
 *   caller:   protocol, epoch, its rank, the callee's rank, the queue, a nonce
 *   callee:   a nonce, HMAC-SHA256(secret, "callee" and all of the above)
 *   caller:   HMAC-SHA256(secret, "caller" and the same)
 *
 * Each proof covers the other side's nonce, so none can be replayed or reflected. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_HANDSHAKE_H
#define RUMOR_WORKER_TRANSPORT_TCP_HANDSHAKE_H

#include <sys/uio.h>

#include "worker/transport/transport.h"

enum { RUMOR_NONCE_BYTES = 16, RUMOR_PROOF_BYTES = 32 };

/* The three messages, one after the other. Numbers are little-endian. */
typedef struct {
    char protocol[8];
    uint32_t epoch, caller, callee, queue;
    uint8_t caller_nonce[RUMOR_NONCE_BYTES];
    uint8_t callee_nonce[RUMOR_NONCE_BYTES];
    uint8_t callee_proof[RUMOR_PROOF_BYTES];
    uint8_t caller_proof[RUMOR_PROOF_BYTES];
} rumor_transcript;

typedef struct {
    const rumor_transport_options *options;
    uint32_t epoch;
    bool is_caller;
    size_t moved; /* bytes of the transcript */
    rumor_transcript transcript;
} rumor_handshake;

/* Call `callee` for one of the queues, or answer whoever calls if it is RUMOR_NO_RANK. */
rumor_status rumor_handshake_begin(rumor_handshake *handshake,
                                   const rumor_transport_options *options, uint32_t epoch,
                                   int32_t callee, rumor_queue_kind queue, rumor_error *err);

/* The bytes to send or to receive next; none once the other side is proven and has our proof. */
struct iovec rumor_handshake_next(rumor_handshake *handshake, bool *is_send);
/* So many of them have moved. Fails if the other side is not to be admitted. */
rumor_status rumor_handshake_advance(rumor_handshake *handshake, size_t bytes, rumor_error *err);

/* The first message has passed, and it was for this worker and epoch. */
bool rumor_handshake_greeted(const rumor_handshake *handshake);
/* Whom the caller claims to be, and for which queue it calls, once greeted. */
uint32_t rumor_handshake_caller(const rumor_handshake *handshake);
rumor_queue_kind rumor_handshake_queue(const rumor_handshake *handshake);

#endif
