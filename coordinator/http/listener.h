/* The listening socket. */
#ifndef RUMOR_COORDINATOR_HTTP_LISTENER_H
#define RUMOR_COORDINATOR_HTTP_LISTENER_H

#include <stdbool.h>
#include <stdint.h>

#include "common/error.h"

enum { RUMOR_HOST_SIZE = 256 };

typedef struct {
    int fd;
    char host[RUMOR_HOST_SIZE]; /* as a URL spells it */
    uint16_t port;
    bool loopback;
} rumor_listener;

/* With `loopback_only`, any other address is refused before it is bound. The caller closes fd. */
rumor_status rumor_listener_open(const char *address, bool loopback_only, rumor_listener *out,
                                 rumor_error *err);

/* Whether "HOST" or "HOST:PORT" is localhost, a loopback address or the listener's own host. */
bool rumor_listener_goes_by(const rumor_listener *listener, const char *authority);

#endif
