/* Listing and sorting addresses; see interfaces.h. */
#include "worker/transport/tcp/interfaces.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/if.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>

_Static_assert(RUMOR_MOST_ADDRESSES *(INET6_ADDRSTRLEN + sizeof "[]:65535") <= RUMOR_ADDRESS_BYTES,
               "all fit, with their ports");

static size_t size_of(const rumor_ip *ip)
{
    return ip->any.sa_family == AF_INET ? sizeof ip->v4.sin_addr : sizeof ip->v6.sin6_addr;
}

static const uint8_t *bytes_of(const rumor_ip *ip)
{
    return ip->any.sa_family == AF_INET ? (const uint8_t *)&ip->v4.sin_addr
                                        : ip->v6.sin6_addr.s6_addr;
}

/* False for any other family. */
static bool copy_ip(const struct sockaddr *from, int family, rumor_ip *ip)
{
    *ip = (rumor_ip){0};
    if (!from || from->sa_family != family) {
        return false;
    }
    memcpy(ip, from, family == AF_INET ? sizeof ip->v4 : sizeof ip->v6);
    return true;
}

bool rumor_ip_parse(const char *host, rumor_ip *ip)
{
    const struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    struct addrinfo *found = NULL;
    if (getaddrinfo(host, NULL, &hints, &found) != 0) {
        return false;
    }
    copy_ip(found->ai_addr, found->ai_family, ip);
    freeaddrinfo(found);
    if (ip->any.sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&ip->v6.sin6_addr)) {
        rumor_ip plain = {.v4 = {.sin_family = AF_INET}};
        memcpy(&plain.v4.sin_addr, bytes_of(ip) + 12, sizeof plain.v4.sin_addr);
        *ip = plain;
    }
    return true;
}

void rumor_ip_format(const rumor_ip *ip, char text[INET6_ADDRSTRLEN])
{
    inet_ntop(ip->any.sa_family, bytes_of(ip), text, INET6_ADDRSTRLEN);
}

bool rumor_ip_is_loopback(const rumor_ip *ip)
{
    return ip->any.sa_family == AF_INET ? bytes_of(ip)[0] == IN_LOOPBACKNET
                                        : IN6_IS_ADDR_LOOPBACK(&ip->v6.sin6_addr);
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

static bool is_same(const rumor_ip *one, const rumor_ip *other)
{
    return one->any.sa_family == other->any.sa_family &&
           memcmp(bytes_of(one), bytes_of(other), size_of(one)) == 0;
}

/* A link that has just come up, as a new container's has, gets IFF_RUNNING up to a second late. */
static bool is_running(const struct ifaddrs *interface)
{
    return (interface->ifa_flags & IFF_UP) && (interface->ifa_flags & (IFF_RUNNING | IFF_LOWER_UP));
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

bool rumor_interfaces_adjoin(const rumor_ip *ip)
{
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all) != 0) {
        return false;
    }
    bool adjoins = false;
    bool is_own = false;
    for (const struct ifaddrs *at = all; at; at = at->ifa_next) {
        rumor_ip own;
        rumor_ip mask;
        if (is_running(at) && copy_ip(at->ifa_addr, ip->any.sa_family, &own) &&
            copy_ip(at->ifa_netmask, ip->any.sa_family, &mask)) {
            adjoins |= shares_subnet(ip, &own, &mask);
            is_own |= is_same(ip, &own);
        }
    }
    freeifaddrs(all);
    return adjoins && !is_own;
}

typedef struct {
    rumor_ip at[RUMOR_MOST_ADDRESSES - 1];
    size_t count;
} ip_list;

static void add_if_usable(ip_list *list, const rumor_ip *ip)
{
    bool is_usable = !rumor_ip_is_loopback(ip) && !rumor_ip_is_link_local(ip);
    for (size_t i = 0; i < list->count; i++) {
        is_usable &= !is_same(ip, &list->at[i]);
    }
    if (is_usable && list->count < RUMOR_MOST_ADDRESSES - 1) {
        list->at[list->count++] = *ip;
    }
}

/* The families take turns, so that a host with many bridges still offers its IPv6 address. */
static void add_interfaces(ip_list *list, const struct ifaddrs *all)
{
    static const int families[] = {AF_INET, AF_INET6};
    const struct ifaddrs *next[] = {all, all};
    for (size_t turn = 0; next[0] || next[1]; turn = 1 - turn) {
        size_t before = list->count;
        for (; next[turn] && list->count == before; next[turn] = next[turn]->ifa_next) {
            rumor_ip ip;
            if (is_running(next[turn]) && copy_ip(next[turn]->ifa_addr, families[turn], &ip)) {
                add_if_usable(list, &ip);
            }
        }
    }
}

void rumor_interfaces_list(const char *local, const char *seen, char hosts[RUMOR_ADDRESS_BYTES])
{
    ip_list list = {0};
    rumor_ip ip;
    if (rumor_ip_parse(local, &ip)) {
        add_if_usable(&list, &ip);
    }
    if (rumor_ip_parse(seen, &ip)) {
        add_if_usable(&list, &ip);
    }
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all) == 0) {
        add_interfaces(&list, all);
        freeifaddrs(all);
    }
    size_t length = 0;
    for (size_t i = 0; i < list.count; i++) {
        rumor_ip_format(&list.at[i], hosts + length);
        length += strlen(hosts + length);
        hosts[length++] = ',';
    }
    snprintf(hosts + length, RUMOR_ADDRESS_BYTES - length, "127.0.0.1");
}
