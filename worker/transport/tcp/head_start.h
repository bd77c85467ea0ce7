/* How far the step's sender may run ahead of the receives that its peer has posted. No I/O.
 *
 * Bytes that come early share the peer's wire with those that it is waiting for, which makes a
 * late peer later still. Where peers change from round to round, that settles with half of each
 * wire idle. So a receiver tells what it is ready for, and a sender's *head start* only covers the
 * time that this news takes. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_HEAD_START_H
#define RUMOR_WORKER_TRANSPORT_TCP_HEAD_START_H

#include "worker/transport/transfer.h"

/* Whether a receiver must tell that it has `posted` bytes, when it last told of `told`. */
bool rumor_head_start_must_tell(uint64_t posted, uint64_t told);
/* How many more bytes may follow those `sent`. Until the route's rate is known, any number. */
uint64_t rumor_head_start_room(rumor_route_speed speed, uint64_t told, uint64_t sent);

#endif
