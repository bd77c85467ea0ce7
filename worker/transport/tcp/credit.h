/* Which bytes of a background connection may move. No I/O.
 *
 * A sender cuts only what its receiver has granted, and a receiver grants what its throttle and its
 * posted receives have room for. Each is also held to an *allowance*, which is its worker's share
 * of the wire for the background. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_CREDIT_H
#define RUMOR_WORKER_TRANSPORT_TCP_CREDIT_H

#include "worker/transport/tcp/receiver.h"
#include "worker/transport/tcp/sender.h"

#define RUMOR_UNLIMITED UINT64_MAX

typedef struct rumor_credit rumor_credit;

/* Both outlive it. NULL when memory runs out. Release it with free(). */
rumor_credit *rumor_credit_create(rumor_sender *sender, const rumor_receiver *receiver);
void rumor_credit_begin_epoch(rumor_credit *credit, uint32_t epoch);

/* Posted bytes have yet to be cut, or to be granted. */
bool rumor_credit_has_work(const rumor_credit *credit, bool is_send);
/* Add to an allowance. RUMOR_UNLIMITED holds until another number is given. */
void rumor_credit_allow(rumor_credit *credit, bool is_send, uint64_t bytes);
/* It could cut or grant now if its allowances were unlimited; it can with them as they are. */
bool rumor_credit_wants_wire(const rumor_credit *credit);
bool rumor_credit_can_move(const rumor_credit *credit);

/* Give the sender the bursts and the grant that are due. */
void rumor_credit_move(rumor_credit *credit, double now_seconds);
void rumor_credit_note_round_trip(rumor_credit *credit, double seconds);
void rumor_credit_note_arrival(rumor_credit *credit, double now_seconds);

#endif
