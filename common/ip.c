#include "common/ip.h"

#include <arpa/inet.h>
#include <linux/if.h>
#include <netdb.h>
#include <string.h>

#include "common/macros.h"

static size_t size_of(const rumor_ip *ip)
{
    return ip->any.sa_family == AF_INET ? sizeof ip->v4.sin_addr : sizeof ip->v6.sin6_addr;
}

static const uint8_t *bytes_of(const rumor_ip *ip)
{
    return ip->any.sa_family == AF_INET ? (const uint8_t *)&ip->v4.sin_addr
                                        : ip->v6.sin6_addr.s6_addr;
}

rumor_ip rumor_ip_of(const struct sockaddr *address)
{
    rumor_ip ip = {.v6 = {0}};
    int family = address ? address->sa_family : AF_UNSPEC;
    if (family == AF_INET || family == AF_INET6) {
        memcpy(&ip, address, family == AF_INET ? sizeof ip.v4 : sizeof ip.v6);
    }
    if (family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&ip.v6.sin6_addr)) {
        return ip;
    }
    rumor_ip plain = {.v6 = {0}};
    plain.v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = ip.v6.sin6_port};
    memcpy(&plain.v4.sin_addr, bytes_of(&ip) + 12, sizeof plain.v4.sin_addr);
    return plain;
}

bool rumor_ip_parse(const char *host, rumor_ip *ip)
{
    const struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    struct addrinfo *found = NULL;
    if (getaddrinfo(host, NULL, &hints, &found) != 0) {
        return false;
    }
    *ip = rumor_ip_of(found->ai_addr);
    freeaddrinfo(found);
    return true;
}

void rumor_ip_format(const rumor_ip *ip, char text[INET6_ADDRSTRLEN])
{
    inet_ntop(ip->any.sa_family, bytes_of(ip), text, INET6_ADDRSTRLEN);
}

in_port_t *rumor_ip_port(rumor_ip *ip)
{
    return ip->any.sa_family == AF_INET ? &ip->v4.sin_port : &ip->v6.sin6_port;
}

bool rumor_ip_is_same(const rumor_ip *one, const rumor_ip *other)
{
    return one->any.sa_family == other->any.sa_family &&
           memcmp(bytes_of(one), bytes_of(other), size_of(one)) == 0;
}

bool rumor_ip_is_loopback(const rumor_ip *ip)
{
    return ip->any.sa_family == AF_INET ? bytes_of(ip)[0] == IN_LOOPBACKNET
                                        : IN6_IS_ADDR_LOOPBACK(&ip->v6.sin6_addr);
}

bool rumor_ip_is_wildcard(const rumor_ip *ip)
{
    return ip->any.sa_family != AF_UNSPEC && memcmp(bytes_of(ip), &in6addr_any, size_of(ip)) == 0;
}

bool rumor_ip_is_private(const rumor_ip *ip)
{
    const uint8_t *bytes = bytes_of(ip);
    if (ip->any.sa_family == AF_INET6) {
        return (bytes[0] & 0xFE) == 0xFC;
    }
    return bytes[0] == 10 || (bytes[0] == 172 && (bytes[1] & 0xF0) == 16) ||
           (bytes[0] == 192 && bytes[1] == 168);
}

bool rumor_ip_is_link_local(const rumor_ip *ip)
{
    const uint8_t *bytes = bytes_of(ip);
    return ip->any.sa_family == AF_INET ? bytes[0] == 169 && bytes[1] == 254
                                        : IN6_IS_ADDR_LINKLOCAL(&ip->v6.sin6_addr);
}

/* A link that has just come up, as a new container's has, gets IFF_RUNNING up to a second late. */
static bool is_running(const struct ifaddrs *interface)
{
    return (interface->ifa_flags & IFF_UP) && (interface->ifa_flags & (IFF_RUNNING | IFF_LOWER_UP));
}

static bool is_usable(const struct ifaddrs *entry)
{
    rumor_ip ip = rumor_ip_of(entry->ifa_addr);
    return is_running(entry) && ip.any.sa_family != AF_UNSPEC && !rumor_ip_is_loopback(&ip) &&
           !rumor_ip_is_link_local(&ip);
}

/* By name, since a bridge such as br0 may also be the machine's way out. */
static bool is_for_guests(const char *name)
{
    static const char *const prefixes[] = {"docker", "br-",   "veth",  "virbr",   "podman",
                                           "cni",    "lxcbr", "lxdbr", "incusbr", "vmnet"};
    for (size_t i = 0; i < RUMOR_COUNT(prefixes); i++) {
        if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0) {
            return true;
        }
    }
    return false;
}

rumor_ip_use rumor_ip_use_of(const struct ifaddrs *all, const struct ifaddrs *entry)
{
    if (!is_usable(entry)) {
        return RUMOR_IP_USELESS;
    }
    if (is_for_guests(entry->ifa_name)) {
        return RUMOR_IP_FOR_GUESTS;
    }
    for (const struct ifaddrs *at = all; at != entry; at = at->ifa_next) {
        if (strcmp(at->ifa_name, entry->ifa_name) == 0 && is_usable(at) &&
            at->ifa_addr->sa_family == entry->ifa_addr->sa_family) {
            return RUMOR_IP_FURTHER;
        }
    }
    return RUMOR_IP_MAIN;
}

static bool shares_subnet(const rumor_ip *one, const rumor_ip *other, const rumor_ip *mask)
{
    for (size_t i = 0; i < size_of(one); i++) {
        if ((bytes_of(one)[i] ^ bytes_of(other)[i]) & bytes_of(mask)[i]) {
            return false;
        }
    }
    return true;
}

bool rumor_ip_adjoins(const rumor_ip *ip)
{
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all) != 0) {
        return false;
    }
    bool adjoins = false;
    bool is_own = false;
    for (const struct ifaddrs *at = all; at; at = at->ifa_next) {
        rumor_ip own = rumor_ip_of(at->ifa_addr);
        rumor_ip mask = rumor_ip_of(at->ifa_netmask);
        if (is_running(at) && own.any.sa_family == ip->any.sa_family && at->ifa_netmask) {
            adjoins |= shares_subnet(ip, &own, &mask);
            is_own |= rumor_ip_is_same(ip, &own);
        }
    }
    freeifaddrs(all);
    return adjoins && !is_own;
}
