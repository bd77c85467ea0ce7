/* Addresses as text: listening at some, and finding where to call a peer. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_ADDRESS_H
#define RUMOR_WORKER_TRANSPORT_TCP_ADDRESS_H

#include "worker/transport/tcp/interfaces.h"
#include "worker/transport/transport.h"

/* Listen on a port of $RUMOR_PORTS ("7500" or "7500-7599"), else on any. `advertise` is a host,
 * host:port or [host]:port, or several with commas between them. A single one that is numeric and
 * this machine's is all that is listened on. `address` gets what peers are told, as in Peer. */
rumor_status rumor_address_listen(const char *advertise, int *listener,
                                  char address[RUMOR_ADDRESS_BYTES], rumor_error *err);

/* Whether `advertise` fixes a port, which then serves one listener only. */
bool rumor_address_names_port(const char *advertise);

typedef struct {
    rumor_ip at[RUMOR_MOST_ADDRESSES]; /* the best first */
    size_t count;
} rumor_targets;

/* Where to call a peer with this address. One on this machine is called by loopback if it offers
 * that. One on another machine never is, unless it offers nothing else: then its user has set up a
 * tunnel. Fails if that leaves nothing. */
rumor_status rumor_address_resolve(const char *address, bool shares_machine, rumor_targets *targets,
                                   rumor_error *err);

enum { RUMOR_TARGET_BYTES = INET6_ADDRSTRLEN + sizeof "[]:65535" };
void rumor_address_format(const rumor_ip *target, char text[RUMOR_TARGET_BYTES]);
/* Of a peer's addresses, the one with the host `reached`, or else that host alone. */
void rumor_address_pick(const char *address, const rumor_ip *reached,
                        char text[RUMOR_TARGET_BYTES]);

/* Begin to connect. */
rumor_status rumor_address_call(const rumor_ip *target, int *fd, rumor_error *err);

#endif
