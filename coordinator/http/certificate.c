#include "coordinator/http/certificate.h"

#include <gnutls/gnutls.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/arena.h"
#include "common/clock.h"
#include "common/files.h"
#include "common/log.h"
#include "coordinator/http/self_signed.h"

enum { CHAIN, KEY, FILES };
enum { MAX_PEM_BYTES = 1 << 20, READ_GAP_MS = 1000 };

/* Older ones stay until the end: connections may still use them, and renewals are few. */
struct credentials {
    gnutls_certificate_credentials_t pair;
    struct credentials *older;
};

struct rumor_certificate {
    rumor_arena arena;
    char *paths[FILES]; /* NULL when it is in no files */
    char *texts[FILES]; /* as last read, whether or not they were of use */
    struct credentials *newest;
    char pin[RUMOR_PIN_SIZE]; /* of the newest */
    int64_t next_read_ms;
    bool is_unreadable;
};

/* Both or neither, so that a change is never noted before it can be judged. */
static rumor_status read_files(rumor_certificate *certificate, bool *changed, rumor_error *err)
{
    char *texts[FILES] = {NULL};
    rumor_status status = RUMOR_OK;
    for (size_t i = 0; status == RUMOR_OK && i < FILES; i++) {
        size_t size;
        status = rumor_file_read(certificate->paths[i], MAX_PEM_BYTES, &texts[i], &size, err);
    }
    for (size_t i = 0; i < FILES; i++) {
        if (status != RUMOR_OK) {
            free(texts[i]);
            continue;
        }
        *changed |= !certificate->texts[i] || strcmp(texts[i], certificate->texts[i]) != 0;
        free(certificate->texts[i]);
        certificate->texts[i] = texts[i];
    }
    return status;
}

static rumor_status adopt_texts(rumor_certificate *certificate, rumor_error *err)
{
    gnutls_datum_t pem[FILES];
    for (size_t i = 0; i < FILES; i++) {
        pem[i] = (gnutls_datum_t){(unsigned char *)certificate->texts[i],
                                  (unsigned)strlen(certificate->texts[i])};
    }
    struct credentials *fresh = calloc(1, sizeof *fresh);
    if (!fresh || gnutls_certificate_allocate_credentials(&fresh->pair) < 0) {
        free(fresh);
        return rumor_fail_memory(err, "a certificate");
    }
    int result = gnutls_certificate_set_x509_key_mem(fresh->pair, &pem[CHAIN], &pem[KEY],
                                                     GNUTLS_X509_FMT_PEM);
    if (result < 0) {
        gnutls_certificate_free_credentials(fresh->pair);
        free(fresh);
        if (!certificate->paths[CHAIN]) {
            return rumor_fail(err, RUMOR_IO, "cannot use the certificate in the database: %s",
                              gnutls_strerror(result));
        }
        return rumor_fail(
            err, RUMOR_INVALID, "%s and %s are not a PEM certificate and its unencrypted key: %s",
            certificate->paths[CHAIN], certificate->paths[KEY], gnutls_strerror(result));
    }
    fresh->older = certificate->newest;
    certificate->newest = fresh;
    rumor_self_signed_pin(certificate->texts[CHAIN], certificate->pin);
    return RUMOR_OK;
}

/* Takes over `certificate`, whose texts have been set if `status` is RUMOR_OK. */
static rumor_status finish_opening(rumor_certificate *certificate, rumor_status status,
                                   rumor_certificate **out, rumor_error *err)
{
    status = status == RUMOR_OK ? adopt_texts(certificate, err) : status;
    if (status != RUMOR_OK) {
        rumor_certificate_close(certificate);
        return status;
    }
    *out = certificate;
    return RUMOR_OK;
}

rumor_status rumor_certificate_open(const char *chain_path, const char *key_path,
                                    rumor_certificate **out, rumor_error *err)
{
    *out = NULL;
    rumor_certificate *certificate = calloc(1, sizeof *certificate);
    if (!certificate) {
        return rumor_fail_memory(err, "a certificate");
    }
    certificate->paths[CHAIN] = rumor_arena_strdup(&certificate->arena, chain_path);
    certificate->paths[KEY] = rumor_arena_strdup(&certificate->arena, key_path);
    bool changed = false;
    rumor_status status = certificate->paths[CHAIN] && certificate->paths[KEY]
                              ? read_files(certificate, &changed, err)
                              : rumor_fail_memory(err, "a path");
    return finish_opening(certificate, status, out, err);
}

rumor_status rumor_certificate_adopt(const char *pem, rumor_certificate **out, rumor_error *err)
{
    *out = NULL;
    rumor_certificate *certificate = calloc(1, sizeof *certificate);
    if (!certificate) {
        return rumor_fail_memory(err, "a certificate");
    }
    certificate->texts[CHAIN] = strdup(pem);
    certificate->texts[KEY] = strdup(pem);
    rumor_status status = certificate->texts[CHAIN] && certificate->texts[KEY]
                              ? RUMOR_OK
                              : rumor_fail_memory(err, "a certificate");
    return finish_opening(certificate, status, out, err);
}

void rumor_certificate_close(rumor_certificate *certificate)
{
    if (!certificate) {
        return;
    }
    while (certificate->newest) {
        struct credentials *gone = certificate->newest;
        certificate->newest = gone->older;
        gnutls_certificate_free_credentials(gone->pair);
        free(gone);
    }
    free(certificate->texts[CHAIN]);
    free(certificate->texts[KEY]);
    rumor_arena_free(&certificate->arena);
    free(certificate);
}

char *rumor_certificate_chain(const rumor_certificate *certificate)
{
    return certificate->texts[CHAIN];
}

char *rumor_certificate_key(const rumor_certificate *certificate)
{
    return certificate->texts[KEY];
}

const char *rumor_certificate_pin(const rumor_certificate *certificate)
{
    return certificate->pin;
}

/* A pipe can be read only once, and may block. */
static bool is_plain_file(const char *path)
{
    struct stat about;
    return stat(path, &about) == 0 && S_ISREG(about.st_mode);
}

/* By path and content, since a mounted Secret is renewed by turning a link. */
static void renew(rumor_certificate *certificate)
{
    if (!is_plain_file(certificate->paths[CHAIN]) || !is_plain_file(certificate->paths[KEY])) {
        return;
    }
    bool changed = false;
    rumor_error err;
    rumor_status status = read_files(certificate, &changed, &err);
    bool is_told = status != RUMOR_OK && certificate->is_unreadable;
    certificate->is_unreadable = status != RUMOR_OK;
    if (is_told || (status == RUMOR_OK && !changed)) {
        return;
    }
    if (status == RUMOR_OK && adopt_texts(certificate, &err) == RUMOR_OK) {
        rumor_log(RUMOR_LOG_INFO, "took up the renewed certificate in %s",
                  certificate->paths[CHAIN]);
    } else {
        rumor_log(RUMOR_LOG_WARNING, "the earlier certificate stays in use: %s", err.message);
    }
}

void rumor_certificate_present(rumor_certificate *certificate, struct MHD_Connection *connection)
{
    if (certificate->paths[CHAIN] && rumor_now_ms() >= certificate->next_read_ms) {
        certificate->next_read_ms = rumor_now_ms() + READ_GAP_MS;
        renew(certificate);
    }
    const union MHD_ConnectionInfo *info =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_GNUTLS_SESSION);
    if (info && info->tls_session) {
        gnutls_credentials_set(info->tls_session, GNUTLS_CRD_CERTIFICATE,
                               certificate->newest->pair);
    }
}
