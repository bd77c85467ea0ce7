/* Private addresses, and the interfaces that NCCL may pick; see private_network.h. */
#include "worker/link/private_network.h"

#include <net/if.h>
#include <stdlib.h>
#include <string.h>

#include "common/ip.h"

static const uint8_t MAPPED_IPV4[12] = {[10] = 0xFF, 0xFF};

static rumor_endpoint endpoint_of(const void *address)
{
    rumor_endpoint out = {0};
    const struct sockaddr_in *four = address;
    const struct sockaddr_in6 *six = address;
    if (four->sin_family == AF_INET) {
        memcpy(out.address, MAPPED_IPV4, sizeof MAPPED_IPV4);
        memcpy(out.address + sizeof MAPPED_IPV4, &four->sin_addr, sizeof four->sin_addr);
        memcpy(out.port, &four->sin_port, sizeof out.port);
    } else if (four->sin_family == AF_INET6) {
        memcpy(out.address, &six->sin6_addr, sizeof out.address);
        memcpy(out.port, &six->sin6_port, sizeof out.port);
    }
    return out;
}

static bool is_private(rumor_endpoint endpoint)
{
    rumor_ip mapped = {.v6 = {.sin6_family = AF_INET6}};
    memcpy(&mapped.v6.sin6_addr, endpoint.address, sizeof endpoint.address);
    const rumor_ip ip = rumor_ip_of(&mapped.any);
    return rumor_ip_is_private(&ip) || rumor_ip_is_link_local(&ip);
}

rumor_sight rumor_sight_of(const rumor_connection_ends *ends)
{
    return (rumor_sight){endpoint_of(&ends->own), endpoint_of(&ends->other)};
}

bool rumor_sights_are_private(const rumor_sight *here, const rumor_sight *there)
{
    const rumor_sight mirrored = {there->other, there->own};
    return memcmp(here, &mirrored, sizeof mirrored) == 0 && is_private(here->own) &&
           is_private(here->other);
}

/* A list of prefixes. After "^" it names those left out, and after "=" whole names. */
static bool is_named(const char *interface, const char *names)
{
    bool leaves_out = *names == '^';
    names += leaves_out;
    bool is_exact = *names == '=';
    for (names += is_exact; *names; names += *names == ',') {
        size_t length = strcspn(names, ",:");
        if (length > 0 && strncmp(interface, names, length) == 0 &&
            (!is_exact || !interface[length])) {
            return !leaves_out;
        }
        names += strcspn(names, ",");
    }
    return leaves_out;
}

static bool is_usable(const struct ifaddrs *entry, const char *family)
{
    int kind = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    bool wants_six = family && strcmp(family, "AF_INET6") == 0;
    return (kind == AF_INET6 || (kind == AF_INET && !wants_six)) &&
           (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP;
}

/* NCCL takes only the first address of each. */
bool rumor_interfaces_are_private(const struct ifaddrs *all, const char *names, const char *family)
{
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        bool counts = is_usable(entry, family) && !is_private(endpoint_of(entry->ifa_addr)) &&
                      (!names || strlen(names) <= 1 || is_named(entry->ifa_name, names));
        for (const struct ifaddrs *at = all; counts && at != entry; at = at->ifa_next) {
            counts = !is_usable(at, family) || strcmp(at->ifa_name, entry->ifa_name) != 0;
        }
        if (counts) {
            return false;
        }
    }
    return true;
}

bool rumor_own_interfaces_are_private(const char *names, const char *family)
{
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all) != 0) {
        return false;
    }
    bool stays = rumor_interfaces_are_private(all, names, family);
    freeifaddrs(all);
    return stays;
}

bool rumor_nccl_stays_private(void)
{
    return rumor_own_interfaces_are_private(getenv("NCCL_SOCKET_IFNAME"),
                                            getenv("NCCL_SOCKET_FAMILY"));
}
