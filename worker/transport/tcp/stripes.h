/* One ordered stream of bytes each way, over as many TLS sessions as it takes to fill a route.
 *
 * It begins with one *stripe*, and the end that called dials more when either end wants them (see
 * width.h). A sender cuts the stream into *portions*, and gives each to the next stripe that has
 * room. A portion's header is 8 bytes, little-endian: its number (32 bits), its length (24), and
 * how many stripes its sender wants (8). With an empty portion a callee tells that it has taken a
 * stripe.
 */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_STRIPES_H
#define RUMOR_WORKER_TRANSPORT_TCP_STRIPES_H

#include "worker/transport/tcp/frames.h"
#include "worker/transport/tcp/socket.h"
#include "worker/transport/tcp/tls.h"

/* So much a send always takes, if it can send at all. */
enum { RUMOR_PORTION_BYTES = RUMOR_TLS_BATCH_BYTES - 8 };

typedef struct rumor_stripes rumor_stripes;

/* Takes over `fd`, also on failure. */
rumor_status rumor_stripes_create(int fd, const rumor_transport_options *options,
                                  rumor_greeting greeting, rumor_stripes **out, rumor_error *err);
/* Accepts NULL. */
void rumor_stripes_destroy(rumor_stripes *stripes);
/* Nothing below is for use until its handshake is done. */
rumor_tls *rumor_stripes_first(const rumor_stripes *stripes);
/* Those that carry bytes. */
size_t rumor_stripes_count(const rumor_stripes *stripes);

/* Want at least so many. */
void rumor_stripes_widen(rumor_stripes *stripes, size_t count);
/* Go on with its calls and, unless `epoch` is 0, dial those that are wanted. After a call has
 * failed it makes do until the next epoch. */
void rumor_stripes_dial(rumor_stripes *stripes, uint32_t epoch);
/* Take the session out of a proven `caller`, if that has called to widen these. */
void rumor_stripes_adopt(rumor_stripes *stripes, rumor_stripes *caller);

bool rumor_stripes_can_send(const rumor_stripes *stripes);
rumor_status rumor_stripes_send(rumor_stripes *stripes, const rumor_vectors *vectors, size_t *moved,
                                rumor_error *err);
bool rumor_stripes_can_flush(const rumor_stripes *stripes);
rumor_status rumor_stripes_flush(rumor_stripes *stripes, rumor_error *err);

/* True at least until a receive has got less than it asked for. */
bool rumor_stripes_may_receive(const rumor_stripes *stripes);
/* Fails only if it has moved nothing. */
rumor_status rumor_stripes_receive(rumor_stripes *stripes, const rumor_vectors *vectors,
                                   size_t *moved, rumor_error *err);

/* As those of tls.h and socket.h, for all stripes together. */
uint64_t rumor_stripes_bytes_read(const rumor_stripes *stripes);
void rumor_stripes_look_again(rumor_stripes *stripes);
void rumor_stripes_acknowledge(rumor_stripes *stripes);
rumor_status rumor_stripes_check(const rumor_stripes *stripes, rumor_error *err);
rumor_socket_facts rumor_stripes_inspect(rumor_stripes *stripes);
uint64_t rumor_stripes_unacknowledged(const rumor_stripes *stripes);

#endif
