/* Which of this machine's addresses a worker offers. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_INTERFACES_H
#define RUMOR_WORKER_TRANSPORT_TCP_INTERFACES_H

#include "common/ip.h"
#include "worker/transport/transfer.h"

/* What a worker offers, its loopback address included. */
enum { RUMOR_MOST_ADDRESSES = 8 };

/* What a worker advertises unless it is told: hosts with commas between them. First come its end
 * of the connection to the coordinator and that end as the coordinator sees it, then those of the
 * interfaces, the most useful first, and last loopback. Either of the two may be empty. */
void rumor_interfaces_list(const char *local, const char *seen, char hosts[RUMOR_ADDRESS_BYTES]);

#endif
