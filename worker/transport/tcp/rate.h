/* A connection's rate, from the kernel's totals. No I/O and no clock. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_RATE_H
#define RUMOR_WORKER_TRANSPORT_TCP_RATE_H

#include "worker/transport/tcp/socket.h"

/* Zero is a new connection's. Only rate.c writes it. */
typedef struct {
    double bytes_per_second; /* 0 until enough has been sent */
    rumor_socket_totals since;
    double bytes, seconds; /* recent sums, in which the older count less */
} rumor_rate;

/* Whether these totals have given a new figure. */
bool rumor_rate_update(rumor_rate *rate, const rumor_socket_totals *totals);

#endif
