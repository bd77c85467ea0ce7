/* Any text as the value of a flag. A rate, a time or a count that is accepted can be planned with,
 * and grants that are accepted allow a Secret only by its name. */
#include <assert.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "coordinator/launch/kubernetes_grants.h"
#include "coordinator/plan/amounts.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    rumor_status (*const readers[])(const char *, const char *, double *, rumor_error *) = {
        rumor_read_rate, rumor_read_seconds, rumor_read_count};
    char *text = strndup((const char *)bytes, size);
    for (size_t i = 0; text && i < RUMOR_COUNT(readers); i++) {
        double amount = 0;
        rumor_error err;
        rumor_status status = readers[i]("--flag", text, &amount, &err);
        assert(status == RUMOR_OK ? amount > 0 && isfinite(amount) : status == RUMOR_INVALID);
    }
    double delay = 0;
    if (text && rumor_read_delay("--flag", text, &delay, NULL) == RUMOR_OK) {
        assert(delay >= 0 && isfinite(delay));
    }
    if (text && rumor_grants_validate(text, NULL) == RUMOR_OK) {
        Rumor__V1__SecretSpec secret = RUMOR__V1__SECRET_SPEC__INIT;
        Rumor__V1__KubernetesSpec pod = RUMOR__V1__KUBERNETES_SPEC__INIT;
        secret.name = "hf";
        pod.secrets = &(Rumor__V1__SecretSpec *){&secret};
        pod.n_secrets = 1;
        assert(rumor_grants_check(text, &pod, NULL) != RUMOR_OK || strstr(text, "secret=hf"));
    }
    free(text);
    return 0;
}
