/* Any text as NCCL_SOCKET_IFNAME, on a machine with one public interface. */
#include <assert.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#include "worker/link/private_network.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(0xC6336402)}};
    const struct ifaddrs only = {
        .ifa_name = "eth0", .ifa_flags = IFF_UP, .ifa_addr = (struct sockaddr *)&address};
    char *names = strndup((const char *)bytes, size);
    if (names && rumor_interfaces_are_private(&only, names, NULL)) {
        assert(strncmp(names, "eth0,", 5) != 0 && (*names != '^' || strchr(names, 'e')));
    }
    free(names);
    return 0;
}
