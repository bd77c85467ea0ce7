#include "coordinator/service/secret.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

rumor_status rumor_secret_make(char secret[static RUMOR_SECRET_LENGTH + 1], rumor_error *err)
{
    unsigned char bytes[RUMOR_SECRET_LENGTH / 2];
    if (getentropy(bytes, sizeof bytes) != 0) {
        return rumor_fail(err, RUMOR_IO, "cannot get random bytes: %s", strerror(errno));
    }
    for (size_t i = 0; i < sizeof bytes; i++) {
        snprintf(secret + 2 * i, 3, "%02x", bytes[i]);
    }
    return RUMOR_OK;
}

bool rumor_secret_matches(const char *secret, const char *offered)
{
    size_t secret_length = strlen(secret);
    size_t offered_length = strlen(offered);
    volatile size_t difference = secret_length ^ offered_length;
    for (size_t i = 0; i < offered_length; i++) {
        difference |= (unsigned char)(offered[i] ^ secret[i % secret_length]);
    }
    return difference == 0;
}
