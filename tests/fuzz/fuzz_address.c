/* Any text as a list of addresses. It is only parsed: resolving it would ask a name server. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "worker/transport/tcp/address.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    char *text = strndup((const char *)bytes, size);
    if (text && rumor_address_names_port(text)) {
        assert(strchr(text, ':') && strpbrk(text, "123456789"));
    }
    free(text);
    return 0;
}
