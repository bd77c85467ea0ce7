/* Parsing, resolving and binding addresses; see address.h. */
#include "worker/transport/tcp/address.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "worker/transport/tcp/socket.h"

enum { HOST_BYTES = 256, LAST_PORT = 65535 };

typedef struct {
    char host[HOST_BYTES];
    unsigned port; /* 0: none given */
} endpoint;

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} socket_address;

/* Read a port and move past it. 0 if there is none. */
static unsigned read_port(const char **text)
{
    size_t digits = strspn(*text, "0123456789");
    unsigned long port = digits > 0 && digits <= 5 ? strtoul(*text, NULL, 10) : 0;
    *text += digits;
    return port <= LAST_PORT ? (unsigned)port : 0;
}

static rumor_status parse_endpoint(const char *text, endpoint *out, rumor_error *err)
{
    bool bracketed = *text == '[';
    bool bare_ipv6 = !bracketed && strchr(text, ':') != strrchr(text, ':');
    const char *host = text + bracketed;
    size_t length = bare_ipv6 ? strlen(host) : strcspn(host, bracketed ? "]" : ":");
    const char *rest = host + length;
    bool valid = length > 0 && length < HOST_BYTES && strcspn(host, " \t\r\n/") >= length;
    if (bracketed) {
        valid = valid && *rest++ == ']';
    }
    *out = (endpoint){0};
    if (valid && *rest == ':') {
        rest++;
        out->port = read_port(&rest);
        valid = out->port != 0;
    }
    if (!valid || *rest) {
        return rumor_fail(err, RUMOR_INVALID,
                          "'%s' is no address; write a host, host:port or [IPv6 address]:port",
                          text);
    }
    memcpy(out->host, host, length);
    return RUMOR_OK;
}

static rumor_status read_port_range(unsigned *first, unsigned *last, rumor_error *err)
{
    const char *text = getenv("RUMOR_PORTS");
    *first = *last = 0;
    if (!text || !*text) {
        return RUMOR_OK;
    }
    const char *rest = text;
    *first = *last = read_port(&rest);
    if (*rest == '-') {
        rest++;
        *last = read_port(&rest);
    }
    if (*rest || *first == 0 || *last < *first) {
        return rumor_fail(err, RUMOR_INVALID,
                          "RUMOR_PORTS is '%s'; write a port or a range, such as 7500-7599", text);
    }
    return RUMOR_OK;
}

static in_port_t *port_of(socket_address *address)
{
    return address->any.sa_family == AF_INET ? &address->v4.sin_port : &address->v6.sin6_port;
}

/* Returns 0, with the port in `address`, or an errno. */
static int listen_at(socket_address *address, unsigned port, int *listener)
{
    int fd = rumor_socket_open(address->any.sa_family);
    if (fd < 0) {
        return errno;
    }
    const int on = 1;
    const int off = 0;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (address->any.sa_family == AF_INET6) {
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    }
    *port_of(address) = htons((uint16_t)port);
    socklen_t size = sizeof *address;
    if (bind(fd, &address->any, size) != 0 || listen(fd, SOMAXCONN) != 0 ||
        getsockname(fd, &address->any, &size) != 0) {
        int error = errno;
        rumor_socket_close(fd);
        return error;
    }
    *listener = fd;
    return 0;
}

static int listen_in_range(socket_address *address, unsigned first, unsigned last, int *listener)
{
    int error = EADDRINUSE;
    for (unsigned port = first; port <= last && error == EADDRINUSE; port++) {
        error = listen_at(address, port, listener);
    }
    return error;
}

/* A name may mean another address to peers than it does here, and an address that is not this
 * machine's is forwarded to it: both listen on every interface. */
static int listen_for(const char *host, unsigned first, unsigned last, socket_address *address,
                      int *listener)
{
    const struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    struct addrinfo *numeric = NULL;
    int error = EADDRNOTAVAIL;
    if (getaddrinfo(host, NULL, &hints, &numeric) == 0) {
        memcpy(address, numeric->ai_addr, numeric->ai_addrlen);
        freeaddrinfo(numeric);
        error = listen_in_range(address, first, last, listener);
    }
    if (error == EADDRNOTAVAIL) {
        *address = (socket_address){.v6 = {.sin6_family = AF_INET6}};
        error = listen_in_range(address, first, last, listener);
    }
    if (error == EAFNOSUPPORT) {
        *address = (socket_address){.v4 = {.sin_family = AF_INET}};
        error = listen_in_range(address, first, last, listener);
    }
    return error;
}

rumor_status rumor_address_listen(const char *advertise, int *listener,
                                  char address[RUMOR_ADDRESS_BYTES], rumor_error *err)
{
    endpoint told;
    unsigned first = 0;
    unsigned last = 0;
    RUMOR_TRY(parse_endpoint(advertise, &told, err));
    RUMOR_TRY(read_port_range(&first, &last, err));
    socket_address bound = {0};
    int error = listen_for(told.host, first, last, &bound, listener);
    if (error != 0) {
        return rumor_fail(err, RUMOR_UNAVAILABLE, "cannot listen for peers at %s%s: %s", told.host,
                          first ? " on any port of RUMOR_PORTS" : "", strerror(error));
    }
    bool is_ipv6 = strchr(told.host, ':') != NULL;
    snprintf(address, RUMOR_ADDRESS_BYTES, "%s%s%s:%u", is_ipv6 ? "[" : "", told.host,
             is_ipv6 ? "]" : "", told.port ? told.port : ntohs(*port_of(&bound)));
    return RUMOR_OK;
}

rumor_status rumor_address_call(const char *address, unsigned attempt, int *fd, rumor_error *err)
{
    endpoint target;
    RUMOR_TRY(parse_endpoint(address, &target, err));
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    struct addrinfo *found = NULL;
    int result = getaddrinfo(target.host, NULL, &hints, &found);
    if (result != 0) {
        return rumor_fail(err, RUMOR_UNAVAILABLE, "%s", gai_strerror(result));
    }
    const struct addrinfo *chosen = found;
    for (unsigned i = 0; i < attempt; i++) {
        chosen = chosen->ai_next ? chosen->ai_next : found;
    }
    socket_address remote = {0};
    memcpy(&remote, chosen->ai_addr, chosen->ai_addrlen);
    freeaddrinfo(found);
    *port_of(&remote) = htons((uint16_t)target.port);

    int opened = rumor_socket_open(remote.any.sa_family);
    if (opened < 0 || (connect(opened, &remote.any, sizeof remote) != 0 && errno != EINPROGRESS)) {
        rumor_error_set(err, RUMOR_UNAVAILABLE, "%s", strerror(errno));
        rumor_socket_close(opened);
        return RUMOR_UNAVAILABLE;
    }
    *fd = opened;
    return RUMOR_OK;
}
