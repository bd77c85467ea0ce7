/* How many stripes a route needs. No I/O and no clock.
 *
 * A socket delivers at most its buffer in a round trip, and the kernel lets that grow only so far:
 * to 4 MB by default, which at 100 ms is some 250 Mbit/s. Below that limit it keeps the buffer at
 * several times what a round trip carries. So more stripes help only where that is no longer so. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_WIDTH_H
#define RUMOR_WORKER_TRANSPORT_TCP_WIDTH_H

#include <stddef.h>

#include "worker/transport/tcp/socket.h"

enum { RUMOR_MOST_STRIPES = 16 };

/* Whether a route is so long that it may come to need more than one. */
bool rumor_width_may_grow(double round_trip_seconds);
/* For a route that has `count`, from its facts since the totals in `judged`, which it moves on once
 * enough has been sent to tell. `buffer_bytes` is one stripe's. */
size_t rumor_width_needed(size_t count, uint64_t buffer_bytes, rumor_socket_totals *judged,
                          const rumor_socket_facts *now);

#endif
