#include "coordinator/http/self_signed.h"

#include <gnutls/abstract.h>
#include <gnutls/crypto.h>
#include <gnutls/x509.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "proto/base64.h"

enum { SERIAL_BYTES = 16, DAY_SECONDS = 24 * 60 * 60 };

/* Returns GnuTLS's code. The certificate never expires, since it is trusted for its key alone. */
static int sign(gnutls_x509_crt_t certificate, gnutls_x509_privkey_t key)
{
    static const char name[] = "localhost";
    unsigned char serial[SERIAL_BYTES];
    int code = gnutls_rnd(GNUTLS_RND_NONCE, serial, sizeof serial);
    serial[0] = 1; /* so that the number is positive, and has no padding */
    code = code < 0 ? code : gnutls_x509_crt_set_version(certificate, 3);
    code = code < 0 ? code : gnutls_x509_crt_set_serial(certificate, serial, sizeof serial);
    code = code < 0 ? code : gnutls_x509_crt_set_dn(certificate, "CN=Rumor coordinator", NULL);
    code = code < 0 ? code
                    : gnutls_x509_crt_set_subject_alt_name(certificate, GNUTLS_SAN_DNSNAME, name,
                                                           sizeof name - 1, GNUTLS_FSAN_SET);
    code = code < 0 ? code
                    : gnutls_x509_crt_set_activation_time(certificate, time(NULL) - DAY_SECONDS);
    code = code < 0 ? code : gnutls_x509_crt_set_expiration_time(certificate, (time_t)-1);
    code = code < 0 ? code : gnutls_x509_crt_set_key(certificate, key);
    return code < 0 ? code
                    : gnutls_x509_crt_sign2(certificate, certificate, key, GNUTLS_DIG_SHA256, 0);
}

rumor_status rumor_self_signed_make(rumor_arena *arena, const char **pem, rumor_error *err)
{
    gnutls_x509_privkey_t key = NULL;
    gnutls_x509_crt_t certificate = NULL;
    gnutls_datum_t key_text = {0};
    gnutls_datum_t certificate_text = {0};
    /* Browsers take no Ed25519. */
    unsigned curve = GNUTLS_CURVE_TO_BITS(GNUTLS_ECC_CURVE_SECP256R1);
    int code = gnutls_x509_privkey_init(&key);
    code = code < 0 ? code : gnutls_x509_privkey_generate(key, GNUTLS_PK_ECDSA, curve, 0);
    code = code < 0 ? code : gnutls_x509_crt_init(&certificate);
    code = code < 0 ? code : sign(certificate, key);
    code = code < 0 ? code : gnutls_x509_privkey_export2(key, GNUTLS_X509_FMT_PEM, &key_text);
    code = code < 0 ? code
                    : gnutls_x509_crt_export2(certificate, GNUTLS_X509_FMT_PEM, &certificate_text);
    *pem = code < 0 ? NULL
                    : rumor_arena_printf(arena, "%.*s%.*s", (int)certificate_text.size,
                                         certificate_text.data, (int)key_text.size, key_text.data);
    gnutls_free(certificate_text.data);
    gnutls_free(key_text.data);
    gnutls_x509_crt_deinit(certificate);
    gnutls_x509_privkey_deinit(key);
    if (code < 0) {
        return rumor_fail(err, RUMOR_INTERNAL, "cannot make a certificate: %s",
                          gnutls_strerror(code));
    }
    return *pem ? RUMOR_OK : rumor_fail_memory(err, "a certificate");
}

void rumor_self_signed_pin(const char *pem, char pin[static RUMOR_PIN_SIZE])
{
    const gnutls_datum_t text = {(unsigned char *)pem, (unsigned)strlen(pem)};
    gnutls_x509_crt_t certificate = NULL;
    gnutls_pubkey_t key = NULL;
    gnutls_datum_t der = {0};
    uint8_t hash[RUMOR_PIN_HASH_BYTES];
    bool has_pin = gnutls_x509_crt_init(&certificate) == 0 && gnutls_pubkey_init(&key) == 0 &&
                   gnutls_x509_crt_import(certificate, &text, GNUTLS_X509_FMT_PEM) == 0 &&
                   gnutls_x509_crt_check_issuer(certificate, certificate) &&
                   gnutls_pubkey_import_x509(key, certificate, 0) == 0 &&
                   gnutls_pubkey_export2(key, GNUTLS_X509_FMT_DER, &der) == 0 &&
                   gnutls_hash_fast(GNUTLS_DIG_SHA256, der.data, der.size, hash) == 0;
    char *encoded = has_pin ? rumor_base64_encode(hash, sizeof hash) : NULL;
    snprintf(pin, RUMOR_PIN_SIZE, "%s%s", encoded ? RUMOR_PIN_PREFIX : "", encoded ? encoded : "");
    free(encoded);
    gnutls_free(der.data);
    gnutls_pubkey_deinit(key);
    gnutls_x509_crt_deinit(certificate);
}
