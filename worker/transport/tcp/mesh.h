/* A proven connection for each queue to each peer of an epoch. One that an earlier epoch has left
 * is used again if its other end answers on it, and is made anew if not (see pairing.h). */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_MESH_H
#define RUMOR_WORKER_TRANSPORT_TCP_MESH_H

#include "worker/transport/tcp/connection.h"

typedef struct rumor_mesh rumor_mesh;

/* Listens from now on. Destroy *out after a failure too. */
rumor_status rumor_mesh_create(const rumor_transport_options *options, rumor_mesh **out,
                               rumor_error *err);
/* Accepts NULL. */
void rumor_mesh_destroy(rumor_mesh *mesh);
const char *rumor_mesh_address(const rumor_mesh *mesh);

/* Closes the connections of ranks that are no longer peers, or have another address. */
rumor_status rumor_mesh_open(rumor_mesh *mesh, const Rumor__V1__Assignment *assignment,
                             rumor_error *err);
/* Call and answer as far as that goes without waiting; once all are connected, turn away callers
 * unless they may bring stripes.
 * The report's `peer` gets the rank that failed, else one that is missing, else RUMOR_NO_RANK. It
 * fails once the options' timeout has passed, and the report then has all that are missing. */
rumor_status rumor_mesh_connect(rumor_mesh *mesh, rumor_transport_report *report, rumor_error *err);
/* While some are missing: how soon to connect again even if no socket has news. */
int64_t rumor_mesh_patience_ms(const rumor_mesh *mesh);
/* Pass on the bytes of the detours that this worker is a relay of. It measures their legs when the
 * report says that it is time to. */
rumor_status rumor_mesh_relay(rumor_mesh *mesh, rumor_transport_report *report, rumor_error *err);
int64_t rumor_mesh_relay_patience_ms(const rumor_mesh *mesh);
/* Let go of all operations. Both may be repeated. */
void rumor_mesh_halt(rumor_mesh *mesh);
/* The same, and tell the peers. */
void rumor_mesh_leave(rumor_mesh *mesh);
/* After either: send and skip what is left of the epoch, and drop connections that fail. */
void rumor_mesh_tidy(rumor_mesh *mesh);
/* Connecting or pumping would do something now. */
bool rumor_mesh_is_busy(const rumor_mesh *mesh, bool answers_callers);

size_t rumor_mesh_peer_count(const rumor_mesh *mesh);
/* NULL unless it is in the epoch. */
rumor_connection *rumor_mesh_connection(const rumor_mesh *mesh, size_t slot,
                                        rumor_queue_kind queue);
/* The peer in this slot has told that it left the epoch. */
bool rumor_mesh_is_left(const rumor_mesh *mesh, size_t slot);
void rumor_mesh_hang_up(rumor_mesh *mesh, size_t slot);
/* Put the peer's rank and address before the message in `err`, and return the rank. */
int32_t rumor_mesh_blame(const rumor_mesh *mesh, size_t slot, rumor_error *err);

#endif
