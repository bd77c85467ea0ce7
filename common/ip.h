/* IP addresses: what kind one is, and which are this machine's. */
#ifndef RUMOR_COMMON_IP_H
#define RUMOR_COMMON_IP_H

#include <ifaddrs.h>
#include <netinet/in.h>
#include <stdbool.h>

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} rumor_ip;

/* With its port. An IPv4 address in IPv6's form becomes plain IPv4. NULL and any other family give
 * AF_UNSPEC. */
rumor_ip rumor_ip_of(const struct sockaddr *address);
/* False if the host is not numeric. */
bool rumor_ip_parse(const char *host, rumor_ip *ip);
void rumor_ip_format(const rumor_ip *ip, char text[INET6_ADDRSTRLEN]);
in_port_t *rumor_ip_port(rumor_ip *ip);
/* Whatever their ports. */
bool rumor_ip_is_same(const rumor_ip *one, const rumor_ip *other);

bool rumor_ip_is_loopback(const rumor_ip *ip);
/* 0.0.0.0 or ::, which to a listener is every address, and to a caller loopback. */
bool rumor_ip_is_wildcard(const rumor_ip *ip);
bool rumor_ip_is_link_local(const rumor_ip *ip);
/* Of RFC 1918, or a unique local one. */
bool rumor_ip_is_private(const rumor_ip *ip);

/* How likely another machine is to reach this one at an interface's address. */
typedef enum {
    RUMOR_IP_USELESS,    /* down, loopback or link-local */
    RUMOR_IP_FOR_GUESTS, /* of a bridge for containers or virtual machines */
    RUMOR_IP_FURTHER,    /* its interface has an earlier one of that family */
    RUMOR_IP_MAIN,
} rumor_ip_use;

/* `entry` is in the list `all`, as getifaddrs gives it. */
rumor_ip_use rumor_ip_use_of(const struct ifaddrs *all, const struct ifaddrs *entry);

/* Whether it is another host's address in the subnet of one of this machine's interfaces. */
bool rumor_ip_adjoins(const rumor_ip *ip);

#endif
