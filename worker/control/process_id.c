#include "worker/control/process_id.h"

#include <gnutls/crypto.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <unistd.h>

enum { KERNEL_RANDOM_BYTES = 16 };

uint64_t rumor_process_id(void)
{
    const char *given = getenv("RUMOR_PROCESS_ID");
    uint64_t id = given ? strtoull(given, NULL, 10) : 0;
    if (id != 0) {
        return id;
    }
    /* A restarted container has the same host and pid, and a forked child the same random bytes.
     * Those also guard the stack, so the hash must not give them away. */
    const void *key = (const void *)getauxval(AT_RANDOM); // NOLINT(performance-no-int-to-ptr)
    pid_t pid = getpid();
    uint64_t digest[4] = {0};
    (void)gnutls_hmac_fast(GNUTLS_MAC_SHA256, key, KERNEL_RANDOM_BYTES, &pid, sizeof pid, digest);
    return digest[0] | 1U;
}
