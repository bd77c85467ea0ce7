#include "coordinator/http/listener.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/ip.h"
#include "common/macros.h"

/* The kernel lowers it to net.core.somaxconn. */
enum { BACKLOG = 65535 };
enum { TLS_HANDSHAKE_BYTE = 0x16 };

/* Copy the host without its brackets, and return what follows it; NULL when it is malformed. */
static const char *split_host(const char *authority, char host[static RUMOR_HOST_SIZE])
{
    bool bracketed = authority[0] == '[';
    const char *start = authority + bracketed;
    size_t length = strcspn(start, bracketed ? "]" : ":");
    if (length == 0 || length + 2 >= RUMOR_HOST_SIZE || (bracketed && start[length] != ']')) {
        return NULL;
    }
    memcpy(host, start, length);
    host[length] = '\0';
    return start + length + bracketed;
}

static bool is_port_suffix(const char *text)
{
    if (text[0] != ':') {
        return false;
    }
    size_t digits = strspn(text + 1, "0123456789");
    return digits > 0 && text[1 + digits] == '\0' && strtoul(text + 1, NULL, 10) <= UINT16_MAX;
}

static bool is_loopback_address(const char *host)
{
    struct in_addr v4;
    struct in6_addr v6;
    if (inet_pton(AF_INET, host, &v4) == 1) {
        return ntohl(v4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    }
    return inet_pton(AF_INET6, host, &v6) == 1 && IN6_IS_ADDR_LOOPBACK(&v6);
}

static rumor_status bind_socket(const char *address, const struct addrinfo *info,
                                rumor_listener *listener, rumor_error *err)
{
    int fd = socket(info->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int on = 1;
    int off = 0;
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } bound = {.v6 = {0}};
    socklen_t size = sizeof bound;
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0 ||
        /* So that [::] takes IPv4 too, whatever the system's default is. */
        (info->ai_family == AF_INET6 &&
         setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off) != 0) ||
        bind(fd, info->ai_addr, info->ai_addrlen) != 0 || listen(fd, BACKLOG) != 0 ||
        getsockname(fd, &bound.any, &size) != 0) {
        rumor_error_set(err, RUMOR_IO, "cannot listen on %s: %s", address, strerror(errno));
        if (fd >= 0) {
            close(fd);
        }
        return RUMOR_IO;
    }
    listener->fd = fd;
    listener->port = ntohs(info->ai_family == AF_INET ? bound.v4.sin_port : bound.v6.sin6_port);
    return RUMOR_OK;
}

/* Of a name with both kinds of address, such as localhost, take IPv4: every machine has it. */
static const struct addrinfo *choose_address(const struct addrinfo *found)
{
    for (const struct addrinfo *info = found; info; info = info->ai_next) {
        if (info->ai_family == AF_INET) {
            return info;
        }
    }
    return found;
}

static bool lacks_ipv6(void)
{
    int fd = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) {
        return errno == EAFNOSUPPORT;
    }
    close(fd);
    return false;
}

rumor_status rumor_listener_open(const char *address, bool loopback_only, rumor_listener *out,
                                 rumor_error *err)
{
    *out = (rumor_listener){.fd = -1};
    char host[RUMOR_HOST_SIZE];
    const char *port = split_host(address, host);
    if (!port || !is_port_suffix(port)) {
        return rumor_fail(err, RUMOR_INVALID,
                          "cannot listen on '%s': write HOST:PORT, such as 127.0.0.1:7460, "
                          "0.0.0.0:7460 or [::]:7460",
                          address);
    }
    snprintf(out->host, sizeof out->host, "%.*s", (int)(port - address), address);
    /* [::] means every address, also under a kernel that has only IPv4. */
    if (strcmp(host, "::") == 0 && lacks_ipv6()) {
        snprintf(host, sizeof host, "0.0.0.0");
        snprintf(out->host, sizeof out->host, "%s", host);
    }

    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found = NULL;
    int failure = getaddrinfo(host, port + 1, &hints, &found);
    if (failure != 0) {
        return rumor_fail(err, RUMOR_INVALID, "cannot listen on %s: %s", address,
                          gai_strerror(failure));
    }
    const struct addrinfo *info = choose_address(found);
    const rumor_ip ip = rumor_ip_of(info->ai_addr);
    out->loopback = rumor_ip_is_loopback(&ip);
    out->wildcard = rumor_ip_is_wildcard(&ip) ? info->ai_family : AF_UNSPEC;
    rumor_status status =
        loopback_only && !out->loopback
            ? rumor_fail(err, RUMOR_INVALID,
                         "%s is not a loopback address, so it needs an admin token: set "
                         "RUMOR_TOKEN or give --token-file",
                         address)
            : bind_socket(address, info, out, err);
    freeaddrinfo(found);
    return status;
}

/* Higher is better: public IPv4, private IPv4, IPv6, and last a bridge for guests. 0 is of no use
 * to other machines. */
static int rate_address(const rumor_ip *ip, rumor_ip_use use, int wildcard)
{
    bool is_v6 = ip->any.sa_family == AF_INET6;
    if (use == RUMOR_IP_USELESS || (is_v6 && wildcard != AF_INET6)) {
        return 0;
    }
    if (use == RUMOR_IP_FOR_GUESTS) {
        return 1;
    }
    if (is_v6) {
        return 2;
    }
    bool is_carriers = ntohl(ip->v4.sin_addr.s_addr) >> 22 == 0x191; /* 100.64.0.0/10 */
    return rumor_ip_is_private(ip) || is_carriers ? 3 : 4;
}

/* An address and not the machine's name, which a rented machine's peers cannot resolve. */
void rumor_listener_guess_host(const rumor_listener *listener, char host[static RUMOR_HOST_SIZE])
{
    snprintf(host, RUMOR_HOST_SIZE, "%s", listener->wildcard ? "127.0.0.1" : listener->host);
    struct ifaddrs *all = NULL;
    if (!listener->wildcard || getifaddrs(&all) != 0) {
        return;
    }
    int best = 0;
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        const rumor_ip ip = rumor_ip_of(entry->ifa_addr);
        int rating = rate_address(&ip, rumor_ip_use_of(all, entry), listener->wildcard);
        if (rating > best) {
            char text[INET6_ADDRSTRLEN];
            rumor_ip_format(&ip, text);
            best = rating;
            snprintf(host, RUMOR_HOST_SIZE, strchr(text, ':') ? "[%s]" : "%s", text);
        }
    }
    freeifaddrs(all);
}

rumor_status rumor_listener_await_speech(const rumor_listener *listener, uint32_t seconds,
                                         rumor_error *err)
{
    int value = (int)RUMOR_MIN(seconds, INT32_MAX);
    return setsockopt(listener->fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &value, sizeof value) == 0
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_IO, "cannot set TCP_DEFER_ACCEPT: %s", strerror(errno));
}

bool rumor_listener_accept(const rumor_listener *listener, rumor_caller *caller)
{
    caller->address_size = sizeof caller->address;
    caller->fd = accept4(listener->fd, (struct sockaddr *)&caller->address, &caller->address_size,
                         SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (caller->fd < 0) {
        return false;
    }
    unsigned char first = 0;
    caller->is_plain = recv(caller->fd, &first, 1, MSG_PEEK) == 1 && first != TLS_HANDSHAKE_BYTE;
    return true;
}

bool rumor_listener_goes_by(const rumor_listener *listener, const char *authority)
{
    char host[RUMOR_HOST_SIZE];
    const char *port = split_host(authority, host);
    if (!port || (port[0] != '\0' && !is_port_suffix(port))) {
        return false;
    }
    return strcasecmp(host, "localhost") == 0 || is_loopback_address(host) ||
           strcasecmp(host, listener->host) == 0;
}
