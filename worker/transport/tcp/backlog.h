/* How much the step's sender may leave unacknowledged. No I/O.
 *
 * Reno and CUBIC fill any queue. In front of a slow link that may be seconds long, and the worker's
 * heartbeats wait in it until its lease has run out. SO_SNDBUF would bound it too, but ends the
 * kernel's own tuning for good, which a route that becomes fast needs. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_BACKLOG_H
#define RUMOR_WORKER_TRANSPORT_TCP_BACKLOG_H

#include "worker/transport/transfer.h"

/* Nothing tells when there is room again, so a sender without any looks this often. */
enum { RUMOR_BACKLOG_LOOK_MS = 10 };

/* How many bytes may follow the `unacknowledged`. Until the route's rate is known, any number.
 * `timeout_ms` is the transport's. */
uint64_t rumor_backlog_room(rumor_route_speed speed, int64_t timeout_ms, uint64_t unacknowledged);

#endif
