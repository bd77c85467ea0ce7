/* One socket under an edge-triggered epoll: first its handshake, then its frames. Its errors say
 * what happened, and leave it to the caller to say with whom. */
#ifndef RUMOR_WORKER_BACKEND_CPU_TCP_CONNECTION_H
#define RUMOR_WORKER_BACKEND_CPU_TCP_CONNECTION_H

#include "worker/backend/cpu/tcp/frames.h"
#include "worker/backend/cpu/tcp/handshake.h"

typedef struct {
    int fd;
    int epoll;
    bool readable, writable; /* until a call finds otherwise */
    bool hung_up;
    bool proven;
    rumor_handshake handshake;
    rumor_frames sends, receives;
} rumor_connection;

/* Takes over `fd`, also on failure. Its epoll events carry the connection. `callee` is as for
 * rumor_handshake_begin. */
rumor_status rumor_connection_create(int fd, int epoll, const rumor_link_options *options,
                                     uint32_t epoch, int32_t callee, rumor_connection **out,
                                     rumor_error *err);
/* Close *connection, if there is one, and set it to NULL. */
void rumor_connection_drop(rumor_connection **connection);

void rumor_connection_notify(rumor_connection *connection, uint32_t events);

/* Take the handshake as far as it goes without waiting; it may end `proven`. */
rumor_status rumor_connection_greet(rumor_connection *connection, rumor_error *err);

/* Send and receive once each, so that no peer starves another. */
rumor_status rumor_connection_pump(rumor_connection *connection, rumor_error *err);
/* Fails once the other host has owed an acknowledgement for `timeout_ms`. */
rumor_status rumor_connection_check_cut(const rumor_connection *connection, int64_t timeout_ms,
                                        rumor_error *err);
/* Pumping would do something now. */
bool rumor_connection_is_busy(const rumor_connection *connection);

#endif
