/* The listening socket. */
#ifndef RUMOR_COORDINATOR_HTTP_LISTENER_H
#define RUMOR_COORDINATOR_HTTP_LISTENER_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

#include "common/error.h"

enum { RUMOR_HOST_SIZE = 256 };

typedef struct {
    int fd;
    char host[RUMOR_HOST_SIZE]; /* as a URL spells it */
    uint16_t port;
    bool loopback;
    int wildcard; /* the family whose every address it has, or AF_UNSPEC */
} rumor_listener;

/* With `loopback_only`, any other address is refused before it is bound. The caller closes fd. */
rumor_status rumor_listener_open(const char *address, bool loopback_only, rumor_listener *out,
                                 rumor_error *err);

/* The host at which other machines are most likely to reach it, as a URL spells it. */
void rumor_listener_guess_host(const rumor_listener *listener, char host[static RUMOR_HOST_SIZE]);

typedef struct {
    int fd;
    struct sockaddr_storage address;
    socklen_t address_size;
    bool is_plain; /* what it has sent is no TLS */
} rumor_caller;

/* From now on, the kernel keeps a connection to itself for so long, or until it sends something. */
rumor_status rumor_listener_await_speech(const rumor_listener *listener, uint32_t seconds,
                                         rumor_error *err);
/* False, with errno set, when there is none. */
bool rumor_listener_accept(const rumor_listener *listener, rumor_caller *caller);

/* Whether "HOST" or "HOST:PORT" is localhost, a loopback address or the listener's own host. */
bool rumor_listener_goes_by(const rumor_listener *listener, const char *authority);

#endif
