/* Greetings, keys and refusals; see handshake.h. */
#include "worker/transport/tcp/handshake.h"

#include <endian.h>
#include <gnutls/crypto.h>
#include <string.h>

/* The digit is the version of the greeting and of all that follows it. */
static const char PROTOCOL[8] = "RUMOR/4";
static const char PRIORITIES[] = "NORMAL:-VERS-ALL:+VERS-TLS1.3:-KX-ALL:+ECDHE-PSK:-CIPHER-ALL:"
                                 "+AES-128-GCM:-GROUP-ALL:+GROUP-X25519:+GROUP-SECP256R1";

enum { KEY_BYTES = 32, LONGEST_MESSAGE_BYTES = 4 << 10 };

/* Numbers are little-endian. */
typedef struct {
    char protocol[8];
    uint32_t epoch, caller, callee, queue;
    uint64_t detour, widens;
} key_name;
_Static_assert(sizeof(key_name) == 40, "no padding");

static int derive_key(const rumor_handshake *handshake, const key_name *name,
                      uint8_t key[KEY_BYTES])
{
    return gnutls_hmac_fast(GNUTLS_MAC_SHA256, handshake->options->secret,
                            handshake->options->secret_size, name, sizeof *name, key);
}

static int offer_key(rumor_handshake *handshake)
{
    const rumor_greeting *greeting = &handshake->greeting;
    key_name name = {.epoch = htole32(greeting->epoch),
                     .caller = htole32(handshake->caller),
                     .callee = htole32((uint32_t)greeting->callee),
                     .queue = htole32(greeting->queue),
                     .detour = htole64(greeting->detour),
                     .widens = htole64(greeting->widens)};
    memcpy(name.protocol, PROTOCOL, sizeof PROTOCOL);
    uint8_t key[KEY_BYTES];
    int result = derive_key(handshake, &name, key);
    if (result >= 0) {
        result = gnutls_psk_allocate_client_credentials(&handshake->caller_key);
    }
    if (result >= 0) {
        result = gnutls_psk_set_client_credentials2(
            handshake->caller_key, &(gnutls_datum_t){(uint8_t *)&name, sizeof name},
            &(gnutls_datum_t){key, sizeof key}, GNUTLS_PSK_KEY_RAW);
    }
    return result < 0
               ? result
               : gnutls_credentials_set(handshake->session, GNUTLS_CRD_PSK, handshake->caller_key);
}

static int find_key(gnutls_session_t session, const gnutls_datum_t *given, gnutls_datum_t *key)
{
    rumor_handshake *handshake = gnutls_session_get_ptr(session);
    key_name name;
    if (given->size != sizeof name || memcmp(given->data, PROTOCOL, sizeof PROTOCOL) != 0) {
        handshake->refusal = GNUTLS_A_PROTOCOL_VERSION;
        return -1;
    }
    memcpy(&name, given->data, sizeof name);
    if (le32toh(name.epoch) != handshake->greeting.epoch ||
        le32toh(name.callee) != handshake->options->rank ||
        le32toh(name.caller) == handshake->options->rank || le32toh(name.queue) >= RUMOR_QUEUES) {
        handshake->refusal = GNUTLS_A_ACCESS_DENIED;
        return -1;
    }
    *key = (gnutls_datum_t){gnutls_malloc(KEY_BYTES), KEY_BYTES};
    if (!key->data || derive_key(handshake, &name, key->data) < 0) {
        gnutls_free(key->data);
        *key = (gnutls_datum_t){0};
        return -1;
    }
    handshake->is_greeted = true;
    handshake->caller = le32toh(name.caller);
    handshake->greeting.queue = (rumor_queue_kind)le32toh(name.queue);
    handshake->greeting.detour = (uint32_t)le64toh(name.detour);
    handshake->greeting.widens = le64toh(name.widens);
    return 0;
}

static int await_key(rumor_handshake *handshake)
{
    int result = gnutls_psk_allocate_server_credentials(&handshake->callee_keys);
    if (result < 0) {
        return result;
    }
    gnutls_psk_set_server_credentials_function2(handshake->callee_keys, find_key);
    return gnutls_credentials_set(handshake->session, GNUTLS_CRD_PSK, handshake->callee_keys);
}

rumor_status rumor_handshake_begin(rumor_handshake *handshake,
                                   const rumor_transport_options *options, rumor_greeting greeting,
                                   rumor_error *err)
{
    bool is_caller = greeting.callee != RUMOR_NO_RANK;
    *handshake = (rumor_handshake){.options = options,
                                   .is_caller = is_caller,
                                   .greeting = greeting,
                                   .caller = options->rank,
                                   .is_greeted = is_caller};
    gnutls_session_t session = NULL;
    int result =
        gnutls_init(&session, (is_caller ? GNUTLS_CLIENT : GNUTLS_SERVER) | GNUTLS_NONBLOCK |
                                  GNUTLS_NO_TICKETS | GNUTLS_KEY_SHARE_TOP);
    if (result >= 0) {
        handshake->session = session;
        gnutls_session_set_ptr(session, handshake);
        /* The link bounds the wait. */
        gnutls_handshake_set_timeout(session, 0);
        gnutls_handshake_set_max_packet_length(session, LONGEST_MESSAGE_BYTES);
        result = gnutls_priority_set_direct(session, PRIORITIES, NULL);
    }
    if (result >= 0) {
        result = is_caller ? offer_key(handshake) : await_key(handshake);
    }
    return result < 0 ? rumor_fail(err, RUMOR_IO, "cannot set up TLS: %s", gnutls_strerror(result))
                      : RUMOR_OK;
}

void rumor_handshake_end(rumor_handshake *handshake)
{
    if (handshake->session) {
        gnutls_deinit(handshake->session);
    }
    if (handshake->caller_key) {
        gnutls_psk_free_client_credentials(handshake->caller_key);
    }
    if (handshake->callee_keys) {
        gnutls_psk_free_server_credentials(handshake->callee_keys);
    }
}

/* The alert that names the failure, whichever end found it. */
static gnutls_alert_description_t tell_failure(const rumor_handshake *handshake, int result)
{
    if (result == GNUTLS_E_FATAL_ALERT_RECEIVED) {
        return gnutls_alert_get(handshake->session);
    }
    if (handshake->is_caller || !(handshake->refusal || handshake->is_greeted)) {
        return GNUTLS_A_HANDSHAKE_FAILURE; /* a stranger, who is told nothing */
    }
    gnutls_alert_description_t alert =
        handshake->refusal ? handshake->refusal : GNUTLS_A_DECRYPT_ERROR;
    gnutls_alert_send(handshake->session, GNUTLS_AL_FATAL, alert);
    return alert;
}

static const char *explain(gnutls_alert_description_t alert)
{
    switch (alert) {
    case GNUTLS_A_DECRYPT_ERROR:
        return "it does not know this job's secret";
    case GNUTLS_A_ACCESS_DENIED:
        return "it is another worker, or in another epoch";
    case GNUTLS_A_PROTOCOL_VERSION:
        return "it runs another release of Rumor";
    default:
        return "it is no worker of this job and release";
    }
}

rumor_status rumor_handshake_advance(rumor_handshake *handshake, bool *is_done, rumor_error *err)
{
    int result = gnutls_handshake(handshake->session);
    /* TLS 1.3 could also end without the key, and would then have proven nothing. */
    *is_done = result == GNUTLS_E_SUCCESS && handshake->is_greeted &&
               gnutls_kx_get(handshake->session) == GNUTLS_KX_ECDHE_PSK;
    if (*is_done || result == GNUTLS_E_AGAIN) {
        return RUMOR_OK;
    }
    return rumor_fail(err, RUMOR_UNAUTHENTICATED, "%s", explain(tell_failure(handshake, result)));
}

bool rumor_handshake_greeted(const rumor_handshake *handshake)
{
    return handshake->is_greeted;
}

uint32_t rumor_handshake_caller(const rumor_handshake *handshake)
{
    return handshake->caller;
}

rumor_queue_kind rumor_handshake_queue(const rumor_handshake *handshake)
{
    return handshake->greeting.queue;
}

uint64_t rumor_handshake_id(const rumor_handshake *handshake)
{
    gnutls_datum_t random;
    gnutls_session_get_random(handshake->session, &random, NULL);
    uint64_t id = 0;
    /* Its first bytes may be the time. */
    memcpy(&id, random.data + random.size - sizeof id, sizeof id);
    return le64toh(id) | 1U;
}
