/* This machine's own addresses, and what kind an address is. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_INTERFACES_H
#define RUMOR_WORKER_TRANSPORT_TCP_INTERFACES_H

#include <netinet/in.h>
#include <stdbool.h>

#include "worker/transport/transfer.h"

/* What a worker offers, its loopback address included. */
enum { RUMOR_MOST_ADDRESSES = 8 };

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} rumor_ip;

/* False if the host is not numeric. An IPv4 address in IPv6's form becomes plain IPv4. */
bool rumor_ip_parse(const char *host, rumor_ip *ip);
void rumor_ip_format(const rumor_ip *ip, char text[INET6_ADDRSTRLEN]);
bool rumor_ip_is_loopback(const rumor_ip *ip);
bool rumor_ip_is_link_local(const rumor_ip *ip);
/* Of RFC 1918, or a unique local one. */
bool rumor_ip_is_private(const rumor_ip *ip);

/* Another host's address in the subnet of one of this machine's interfaces. */
bool rumor_interfaces_adjoin(const rumor_ip *ip);

/* What a worker advertises unless it is told: hosts with commas between them. First come its end
 * of the connection to the coordinator and that end as the coordinator sees it, then those of the
 * interfaces that are up, and last loopback. Either of the two may be empty. */
void rumor_interfaces_list(const char *local, const char *seen, char hosts[RUMOR_ADDRESS_BYTES]);

#endif
