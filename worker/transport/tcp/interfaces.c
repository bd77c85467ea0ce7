/* Choosing among a machine's addresses; see interfaces.h. */
#include "worker/transport/tcp/interfaces.h"

#include <stdio.h>
#include <string.h>

_Static_assert(RUMOR_MOST_ADDRESSES *(INET6_ADDRSTRLEN + sizeof "[]:65535") <= RUMOR_ADDRESS_BYTES,
               "all fit, with their ports");

typedef struct {
    rumor_ip at[RUMOR_MOST_ADDRESSES - 1];
    size_t count;
} ip_list;

static void add_if_usable(ip_list *list, const rumor_ip *ip)
{
    bool is_usable = !rumor_ip_is_loopback(ip) && !rumor_ip_is_link_local(ip);
    for (size_t i = 0; i < list->count; i++) {
        is_usable &= !rumor_ip_is_same(ip, &list->at[i]);
    }
    if (is_usable && list->count < RUMOR_MOST_ADDRESSES - 1) {
        list->at[list->count++] = *ip;
    }
}

static void add_interfaces(ip_list *list, const struct ifaddrs *all)
{
    for (rumor_ip_use use = RUMOR_IP_MAIN; use > RUMOR_IP_USELESS; use--) {
        /* The families take turns, so that a host with many networks still offers IPv6. */
        static const int families[] = {AF_INET, AF_INET6};
        const struct ifaddrs *next[] = {all, all};
        for (size_t turn = 0; next[0] || next[1]; turn = 1 - turn) {
            size_t before = list->count;
            for (; next[turn] && list->count == before; next[turn] = next[turn]->ifa_next) {
                rumor_ip ip = rumor_ip_of(next[turn]->ifa_addr);
                if (ip.any.sa_family == families[turn] && rumor_ip_use_of(all, next[turn]) == use) {
                    add_if_usable(list, &ip);
                }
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
