/* The stream for one queue of a pair of workers: its handshake, and then the frames of any number
 * of epochs. Its errors say what happened, and leave it to the caller to say with whom. After one
 * it can only be drained and dropped. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_CONNECTION_H
#define RUMOR_WORKER_TRANSPORT_TCP_CONNECTION_H

#include "worker/transport/tcp/credit.h"
#include "worker/transport/tcp/handshake.h"

typedef struct rumor_connection rumor_connection;

typedef enum {
    RUMOR_CONNECTION_GREETING, /* the handshake, which ends in its epoch */
    RUMOR_CONNECTION_IN_EPOCH,
    RUMOR_CONNECTION_RESTING,  /* between epochs, and getting rid of the last one's bytes */
    RUMOR_CONNECTION_RESUMING, /* finding out that the other end is in the next one too */
} rumor_connection_phase;

/* Takes over `fd`, also on failure. */
rumor_status rumor_connection_create(int fd, const rumor_transport_options *options,
                                     rumor_greeting greeting, rumor_connection **out,
                                     rumor_error *err);
/* Close *connection, if there is one, and set it to NULL. */
void rumor_connection_drop(rumor_connection **connection);

rumor_connection_phase rumor_connection_get_phase(const rumor_connection *connection);
const rumor_handshake *rumor_connection_handshake(const rumor_connection *connection);
/* Its first stripe's. */
int rumor_connection_socket(const rumor_connection *connection);

/* A proven caller may be no new connection, but a further stripe of one (see stripes.h). */
bool rumor_connection_is_stripe(const rumor_connection *caller);
/* Takes over such a caller, and drops it unless it is meant for `connection`, which may be NULL. */
void rumor_connection_adopt(rumor_connection *connection, rumor_connection *caller);
/* Such callers may come for it at any time of the epoch. */
bool rumor_connection_expects_stripes(const rumor_connection *connection);

/* Once greeted: let go of all operations and their buffers. False if it must be dropped instead. */
bool rumor_connection_rest(rumor_connection *connection);
/* While resting. */
void rumor_connection_tell_leaving(rumor_connection *connection);
/* Whether a new call would be quicker than sending what an old epoch has left in the kernel. */
bool rumor_connection_is_clogged(rumor_connection *connection);
/* While resting, or when just greeted. Exactly one end `asks`. */
void rumor_connection_resume(rumor_connection *connection, uint32_t epoch, bool asks);
/* The other end has told that it left this epoch. */
bool rumor_connection_is_left(const rumor_connection *connection);

/* For a relay's leg, once it is in the epoch and before it is pumped again: from now on it reads
 * nothing itself. Gives its stream of bytes, or NULL until its own last frame has been pumped out.
 */
struct rumor_stripes *rumor_connection_cede(rumor_connection *connection);

void rumor_connection_start(rumor_connection *connection, rumor_operation *operation);
/* Take the handshake as far as it goes, or send and receive once each, so that no peer starves
 * another. */
rumor_status rumor_connection_pump(rumor_connection *connection, rumor_error *err);
/* Pumping would do something now. */
bool rumor_connection_is_busy(const rumor_connection *connection);
/* Receive all that has come and has a posted receive. */
void rumor_connection_drain(rumor_connection *connection);

/* For the step's connections, in one direction: the bytes moved since this was last asked, and
 * whether a transfer is using the wire now, as opposed to waiting for its peer. */
uint64_t rumor_connection_take_moved(rumor_connection *connection, bool is_send);
bool rumor_connection_uses_wire(rumor_connection *connection, bool is_send, int64_t now_ms);

/* Pass between a peer's two connections what their ends are ready to receive for the step (see
 * head_start.h). True if the background's now has that to tell. */
bool rumor_connection_relay_readiness(rumor_connection *step, rumor_connection *background);

/* For the step's: only its bound (see backlog.h) keeps it from sending. */
bool rumor_connection_awaits_room(const rumor_connection *connection);

/* For the background's. */
rumor_credit *rumor_connection_credit(const rumor_connection *connection);

/* Nothing tells when a transfer has left the kernel, so for its rate it looks this often. */
enum { RUMOR_GLANCE_MS = 2 };
bool rumor_connection_wants_glance(const rumor_connection *connection);
void rumor_connection_glance(rumor_connection *connection, int64_t now_ms);
/* Now and then. Fails once the other host has owed an acknowledgement for the options' timeout. */
rumor_status rumor_connection_measure(rumor_connection *connection, int64_t now_ms,
                                      rumor_error *err);
/* `rated_ms` gets when its rate was last measured. */
rumor_route_speed rumor_connection_speed(const rumor_connection *connection, int64_t *rated_ms);

#endif
