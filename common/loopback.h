/* Whether traffic to an address stays on this machine's loopback. */
#ifndef RUMOR_COMMON_LOOPBACK_H
#define RUMOR_COMMON_LOOPBACK_H

#include <stdbool.h>
#include <sys/socket.h>

/* 127.0.0.0/8, also as IPv6 maps it, or ::1. */
bool rumor_is_loopback(const struct sockaddr *address);
/* 0.0.0.0 or ::, which to a listener is every address, and to a caller loopback. */
bool rumor_is_wildcard(const struct sockaddr *address);

#endif
