/* Telling whether bytes that are not encrypted would stay on a private network. No peer is asked.
 */
#ifndef RUMOR_WORKER_LINK_PRIVATE_NETWORK_H
#define RUMOR_WORKER_LINK_PRIVATE_NETWORK_H

#include <ifaddrs.h>

#include "worker/transport/transport.h"

/* An address and a port in the network's byte order, with IPv4 mapped into IPv6. */
typedef struct {
    uint8_t address[16], port[2];
} rumor_endpoint;

/* What one end sees of a connection. */
typedef struct {
    rumor_endpoint own, other;
} rumor_sight;

rumor_sight rumor_sight_of(const rumor_connection_ends *ends);

/* The two ends' sights show private addresses, and nothing between that rewrites them. That tells
 * one network from two that both use 10.0.0.0/24. */
bool rumor_sights_are_private(const rumor_sight *here, const rumor_sight *there);

/* NCCL picks its own interfaces, so all that it may pick must be private. `names` and `family` are
 * NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY, or NULL. */
bool rumor_interfaces_are_private(const struct ifaddrs *all, const char *names, const char *family);
/* The same of this machine's, and then with this process's variables. */
bool rumor_own_interfaces_are_private(const char *names, const char *family);
bool rumor_nccl_stays_private(void);

#endif
