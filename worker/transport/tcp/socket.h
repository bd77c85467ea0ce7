/* Non-blocking TCP sockets that no child process inherits, whether it execs or only forks. A child
 * that held one would keep a dead worker's connections alive. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_SOCKET_H
#define RUMOR_WORKER_TRANSPORT_TCP_SOCKET_H

#include <stdbool.h>
#include <stdint.h>

#include "common/error.h"

/* These two return -1 and set errno as socket() and accept() do. */
int rumor_socket_open(int family);
int rumor_socket_accept(int listener);
void rumor_socket_close(int fd);
/* Begin another connection to the address that `fd` is connected to. -1 if that fails. */
int rumor_socket_call_again(int fd);
/* Say what an errno of a connection, or 0 for its end, tells about the other side. */
rumor_status rumor_socket_fail(int error, rumor_error *err);

/* Set a connection up for low latency and for noticing within `timeout_ms` that it is dead. */
void rumor_socket_tune(int fd, int64_t timeout_ms);

/* Take no more while so many bytes have yet to be sent for the first time. */
void rumor_socket_limit_unsent(int fd, int bytes);

/* Let megabytes lie unread from now on. The kernel grows a buffer only as fast as it is read, and a
 * BBR that meets a full one in its first round trips takes hundreds more to find the route's rate.
 */
void rumor_socket_open_window(int fd);

/* While bytes lie unread, Linux holds their acknowledgement back. That stalls their sender, and
 * makes a late reader look like a slow route. */
void rumor_socket_acknowledge(int fd);

/* Since the connection began. */
typedef struct {
    uint64_t acknowledged_bytes;
    uint32_t segments;      /* of data sent */
    double sending_seconds; /* with bytes to deliver, and room for them at the other end */
    double busy_seconds;    /* with bytes to deliver */
} rumor_socket_totals;

/* What the kernel knows of a connection. What it does not tell is 0. */
typedef struct {
    /* How long the other host has owed an acknowledgement. Keepalive covers only a connection with
     * nothing to send, and TCP_USER_TIMEOUT would also end one whose reader is merely late. */
    int64_t unanswered_ms;
    bool has_backlog; /* more than the last bytes of a transfer are still to be delivered */
    uint32_t unsent_bytes;
    int64_t since_sent_ms;
    double round_trip_seconds; /* the least of the last minutes */
    double recent_round_trip_seconds;
    rumor_socket_totals totals;
} rumor_socket_facts;

rumor_socket_facts rumor_socket_inspect(int fd);
/* Bytes that were written, sent or not, and that the other host has yet to acknowledge. */
uint64_t rumor_socket_unacknowledged(int fd);
/* How much the kernel lets that be for now. */
uint64_t rumor_socket_send_buffer(int fd);

/* BBR sizes its window by the least round trip. On a short, slow route with traffic both ways, the
 * acknowledgements wait far longer than that behind the other direction's bytes, and BBR leaves a
 * quarter of the wire idle. Reno, which any process may choose, does not. The second call changes
 * nothing on a socket that has another congestion control. */
bool rumor_socket_defeats_bbr(const rumor_socket_facts *facts, double bytes_per_second);
void rumor_socket_leave_bbr(int fd);

#endif
