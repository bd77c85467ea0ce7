/* A connection's rate, from the kernel's totals. No I/O and no clock.
 *
 * The totals leave out the time with nothing to send, and with a reader whose buffer is full. But
 * a late reader's host also delays the last acknowledgement, which can double the time of a short
 * transfer. So the first transfer after each update is timed by itself too, without that tail. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_RATE_H
#define RUMOR_WORKER_TRANSPORT_TCP_RATE_H

#include "worker/transport/tcp/socket.h"

/* Zero is a new connection's. Only rate.c writes it. */
typedef struct {
    double bytes_per_second; /* 0 until enough has been sent */
    bool awaits_tail;        /* it should be shown the totals until a backlog has ended */

    rumor_socket_totals counted, idle;
    /* Recent sums, in which the older count less. */
    struct rumor_rate_sum {
        double bytes, seconds;
    } whole, without_tails;
} rumor_rate;

/* Now and then. Returns whether these facts have given a new figure. */
bool rumor_rate_update(rumor_rate *rate, const rumor_socket_facts *facts);
/* Often, from when something has been sent. */
void rumor_rate_glance(rumor_rate *rate, const rumor_socket_facts *facts);

#endif
