/* Non-blocking TCP sockets that no child process inherits, whether it execs or only forks. A child
 * that held one would keep a dead worker's connections alive. */
#ifndef RUMOR_WORKER_BACKEND_CPU_TCP_SOCKET_H
#define RUMOR_WORKER_BACKEND_CPU_TCP_SOCKET_H

#include <stdbool.h>
#include <stdint.h>

/* These two return -1 and set errno as socket() and accept() do. */
int rumor_socket_open(int family);
int rumor_socket_accept(int listener);
void rumor_socket_close(int fd);

/* Set a connection up for low latency and for noticing within `timeout_ms` that it is dead. */
void rumor_socket_tune(int fd, int64_t timeout_ms);

/* The other host has owed an acknowledgement for `timeout_ms`. Keepalive covers only a connection
 * with nothing to send, and TCP_USER_TIMEOUT would also end one whose reader is merely late. */
bool rumor_socket_is_cut(int fd, int64_t timeout_ms);

#endif
