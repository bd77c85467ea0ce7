/* The handshake's messages and proofs; see handshake.h. */
#include "worker/transport/tcp/handshake.h"

#include <endian.h>
#include <errno.h>
#include <nettle/hmac.h>
#include <nettle/memops.h>
#include <string.h>
#include <sys/random.h>

/* The digit is the version of the handshake and of the frames. */
static const char PROTOCOL[8] = "RUMOR/3";

enum {
    GREETING_END = offsetof(rumor_transcript, callee_nonce),
    ANSWER_END = offsetof(rumor_transcript, caller_proof),
    TRANSCRIPT_END = sizeof(rumor_transcript),
};
_Static_assert(TRANSCRIPT_END == 24 + 2 * (RUMOR_NONCE_BYTES + RUMOR_PROOF_BYTES), "no padding");

static void prove(const rumor_handshake *handshake, const char *role,
                  uint8_t proof[RUMOR_PROOF_BYTES])
{
    struct hmac_sha256_ctx hmac;
    hmac_sha256_set_key(&hmac, handshake->options->secret_size, handshake->options->secret);
    hmac_sha256_update(&hmac, strlen(role), (const uint8_t *)role);
    hmac_sha256_update(&hmac, offsetof(rumor_transcript, callee_proof),
                       (const uint8_t *)&handshake->transcript);
    hmac_sha256_digest(&hmac, RUMOR_PROOF_BYTES, proof);
}

static rumor_status verify(const rumor_handshake *handshake, const char *role,
                           const uint8_t proof[RUMOR_PROOF_BYTES], rumor_error *err)
{
    uint8_t expected[RUMOR_PROOF_BYTES];
    prove(handshake, role, expected);
    if (!memeql_sec(expected, proof, sizeof expected)) {
        return rumor_fail(err, RUMOR_UNAUTHENTICATED, "it does not know this job's secret");
    }
    return RUMOR_OK;
}

rumor_status rumor_handshake_begin(rumor_handshake *handshake,
                                   const rumor_transport_options *options, uint32_t epoch,
                                   int32_t callee, rumor_queue_kind queue, rumor_error *err)
{
    *handshake =
        (rumor_handshake){.options = options, .epoch = epoch, .is_caller = callee != RUMOR_NO_RANK};
    rumor_transcript *transcript = &handshake->transcript;
    if (handshake->is_caller) {
        memcpy(transcript->protocol, PROTOCOL, sizeof PROTOCOL);
        transcript->epoch = htole32(epoch);
        transcript->caller = htole32(options->rank);
        transcript->callee = htole32((uint32_t)callee);
        transcript->queue = htole32(queue);
    }
    uint8_t *nonce = handshake->is_caller ? transcript->caller_nonce : transcript->callee_nonce;
    if (getrandom(nonce, RUMOR_NONCE_BYTES, 0) != RUMOR_NONCE_BYTES) {
        return rumor_fail(err, RUMOR_IO, "cannot get random bytes: %s", strerror(errno));
    }
    return RUMOR_OK;
}

struct iovec rumor_handshake_next(rumor_handshake *handshake, bool *is_send)
{
    size_t moved = handshake->moved;
    bool answering = moved >= GREETING_END && moved < ANSWER_END;
    size_t end = moved < GREETING_END ? GREETING_END : TRANSCRIPT_END;
    *is_send = answering != handshake->is_caller;
    return (struct iovec){(char *)&handshake->transcript + moved,
                          (answering ? ANSWER_END : end) - moved};
}

rumor_status rumor_handshake_advance(rumor_handshake *handshake, size_t bytes, rumor_error *err)
{
    rumor_transcript *transcript = &handshake->transcript;
    handshake->moved += bytes;
    if (handshake->is_caller) {
        if (handshake->moved == ANSWER_END) {
            RUMOR_TRY(verify(handshake, "callee", transcript->callee_proof, err));
            prove(handshake, "caller", transcript->caller_proof);
        }
    } else if (handshake->moved == GREETING_END) {
        if (memcmp(transcript->protocol, PROTOCOL, sizeof PROTOCOL) != 0 ||
            le32toh(transcript->epoch) != handshake->epoch ||
            le32toh(transcript->callee) != handshake->options->rank ||
            le32toh(transcript->queue) >= RUMOR_QUEUES) {
            return rumor_fail(err, RUMOR_UNAUTHENTICATED, "it called another worker or epoch");
        }
        prove(handshake, "callee", transcript->callee_proof);
    } else if (handshake->moved == TRANSCRIPT_END) {
        return verify(handshake, "caller", transcript->caller_proof, err);
    }
    return RUMOR_OK;
}

bool rumor_handshake_greeted(const rumor_handshake *handshake)
{
    return handshake->moved >= GREETING_END;
}

uint32_t rumor_handshake_caller(const rumor_handshake *handshake)
{
    return le32toh(handshake->transcript.caller);
}

rumor_queue_kind rumor_handshake_queue(const rumor_handshake *handshake)
{
    return (rumor_queue_kind)le32toh(handshake->transcript.queue);
}
