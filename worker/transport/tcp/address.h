/* Addresses as text: listening at one, and calling one. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_ADDRESS_H
#define RUMOR_WORKER_TRANSPORT_TCP_ADDRESS_H

#include "worker/transport/transport.h"

/* Listen on a port of $RUMOR_PORTS ("7500" or "7500-7599"), else on any. `advertise` is a host,
 * host:port or [host]:port; only that address is listened on if it is numeric and this machine's.
 * `address` gets what peers must call. */
rumor_status rumor_address_listen(const char *advertise, int *listener,
                                  char address[RUMOR_ADDRESS_BYTES], rumor_error *err);

/* Begin to connect. Where a name has several addresses, successive attempts take them in turn. */
rumor_status rumor_address_call(const char *address, unsigned attempt, int *fd, rumor_error *err);

#endif
