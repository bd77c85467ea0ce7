/* Any text as a rate, a time and a count. What is accepted is a number that can be planned with. */
#include <assert.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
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
    free(text);
    return 0;
}
