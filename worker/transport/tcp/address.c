/* Parsing, resolving and binding addresses; see address.h. */
#include "worker/transport/tcp/address.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "worker/transport/tcp/socket.h"

enum { HOST_BYTES = 256, LAST_PORT = 65535 };

typedef struct {
    char host[HOST_BYTES];
    unsigned port; /* 0: none given */
} endpoint;

typedef struct {
    endpoint at[RUMOR_MOST_ADDRESSES];
    size_t count;
} endpoint_list;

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

/* Blanks around a separator do not count. */
static rumor_status parse_list(const char *text, const char *separator, endpoint_list *list,
                               rumor_error *err)
{
    list->count = 0;
    for (const char *rest = text;; rest++) {
        if (list->count == RUMOR_MOST_ADDRESSES) {
            return rumor_fail(err, RUMOR_INVALID, "'%s' has more than %d addresses", text,
                              RUMOR_MOST_ADDRESSES);
        }
        rest += strspn(rest, " ");
        size_t length = strcspn(rest, separator);
        char one[RUMOR_ADDRESS_BYTES];
        snprintf(one, sizeof one, "%.*s", (int)length, rest);
        for (size_t end = strlen(one); end > 0 && one[end - 1] == ' '; end--) {
            one[end - 1] = '\0';
        }
        if (!*one) {
            return rumor_fail(err, RUMOR_INVALID, "'%s' lacks an address", text);
        }
        RUMOR_TRY(parse_endpoint(one, &list->at[list->count++], err));
        rest += length;
        if (!*rest) {
            return RUMOR_OK;
        }
    }
}

static bool is_loopback(const endpoint *one)
{
    rumor_ip ip;
    return rumor_ip_parse(one->host, &ip) ? rumor_ip_is_loopback(&ip)
                                          : strcasecmp(one->host, "localhost") == 0;
}

static size_t count_loopback(const endpoint_list *list)
{
    size_t count = 0;
    for (size_t i = 0; i < list->count; i++) {
        count += is_loopback(&list->at[i]);
    }
    return count;
}

static int format_endpoint(char *text, size_t size, const char *host, unsigned port)
{
    return snprintf(text, size, strchr(host, ':') ? "[%s]:%u" : "%s:%u", host, port);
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

/* Returns 0, with the port in `address`, or an errno. */
static int listen_at(rumor_ip *address, unsigned port, int *listener)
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
    *rumor_ip_port(address) = htons((uint16_t)port);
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

static int listen_in_range(rumor_ip *address, unsigned first, unsigned last, int *listener)
{
    int error = EADDRINUSE;
    for (unsigned port = first; port <= last && error == EADDRINUSE; port++) {
        error = listen_at(address, port, listener);
    }
    return error;
}

/* A name may mean another address to peers than it does here, and an address that is not this
 * machine's is forwarded to it: both listen on every interface, as several addresses do. */
static int listen_for(endpoint_list *told, unsigned first, unsigned last, rumor_ip *address,
                      int *listener)
{
    if (told->count == 1 && rumor_ip_parse(told->at[0].host, address)) {
        int error = listen_in_range(address, first, last, listener);
        if (error != EADDRNOTAVAIL) {
            return error;
        }
    }
    if (count_loopback(told) == 0 && told->count < RUMOR_MOST_ADDRESSES) {
        told->at[told->count++] = (endpoint){.host = "127.0.0.1"};
    }
    *address = (rumor_ip){.v6 = {.sin6_family = AF_INET6}};
    int error = listen_in_range(address, first, last, listener);
    if (error == EAFNOSUPPORT) {
        *address = (rumor_ip){.v4 = {.sin_family = AF_INET}};
        error = listen_in_range(address, first, last, listener);
    }
    return error;
}

rumor_status rumor_address_listen(const char *advertise, int *listener,
                                  char address[RUMOR_ADDRESS_BYTES], rumor_error *err)
{
    endpoint_list told;
    unsigned first = 0;
    unsigned last = 0;
    RUMOR_TRY(parse_list(advertise, ",", &told, err));
    RUMOR_TRY(read_port_range(&first, &last, err));
    rumor_ip bound = {0};
    int error = listen_for(&told, first, last, &bound, listener);
    if (error != 0) {
        return rumor_fail(err, RUMOR_UNAVAILABLE, "cannot listen for peers at %s%s: %s",
                          told.at[0].host, first ? " on any port of RUMOR_PORTS" : "",
                          strerror(error));
    }
    size_t length = 0;
    for (size_t i = 0; i < told.count; i++) {
        const endpoint *one = &told.at[i];
        length += (size_t)format_endpoint(address + length, RUMOR_ADDRESS_BYTES - length, one->host,
                                          one->port ? one->port : ntohs(*rumor_ip_port(&bound)));
        if (length >= RUMOR_ADDRESS_BYTES) {
            return rumor_fail(err, RUMOR_INVALID,
                              "the addresses to advertise take more than %d bytes with their ports",
                              RUMOR_ADDRESS_BYTES - 1);
        }
        address[length++] = i + 1 < told.count ? ' ' : '\0';
    }
    return RUMOR_OK;
}

bool rumor_address_names_port(const char *advertise)
{
    endpoint_list told;
    bool names_port = false;
    bool is_valid = parse_list(advertise, ",", &told, NULL) == RUMOR_OK;
    for (size_t i = 0; is_valid && i < told.count; i++) {
        names_port |= told.at[i].port != 0;
    }
    return names_port;
}

static void look_up(const endpoint *one, rumor_targets *targets, rumor_error *err)
{
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    struct addrinfo *found = NULL;
    int result = getaddrinfo(one->host, NULL, &hints, &found);
    if (result != 0) {
        rumor_error_set(err, RUMOR_UNAVAILABLE, "%s: %s", one->host, gai_strerror(result));
        return;
    }
    for (const struct addrinfo *at = found; at && targets->count < RUMOR_MOST_ADDRESSES;
         at = at->ai_next) {
        rumor_ip *target = &targets->at[targets->count++];
        *target = rumor_ip_of(at->ai_addr);
        *rumor_ip_port(target) = htons((uint16_t)one->port);
    }
    freeaddrinfo(found);
}

/* A private network that both are on is faster than a public one, and its traffic is free. The
 * peer's own first choice stays first if that is private too. */
static void prefer_neighbours(rumor_targets *targets)
{
    size_t preferred = 0;
    for (size_t i = 0; i < targets->count; i++) {
        rumor_ip target = targets->at[i];
        if (rumor_ip_is_private(&target) && (i == 0 || rumor_ip_adjoins(&target))) {
            memmove(&targets->at[preferred + 1], &targets->at[preferred],
                    (i - preferred) * sizeof target);
            targets->at[preferred++] = target;
        }
    }
}

rumor_status rumor_address_resolve(const char *address, bool shares_machine, rumor_targets *targets,
                                   rumor_error *err)
{
    endpoint_list offered;
    targets->count = 0;
    RUMOR_TRY(parse_list(address, " ", &offered, err));
    size_t loopbacks = count_loopback(&offered);
    bool takes_loopback = shares_machine ? loopbacks > 0 : loopbacks == offered.count;
    for (size_t i = 0; i < offered.count; i++) {
        if (is_loopback(&offered.at[i]) == takes_loopback) {
            look_up(&offered.at[i], targets, err);
        }
    }
    prefer_neighbours(targets);
    return targets->count > 0 ? RUMOR_OK : RUMOR_UNAVAILABLE;
}

void rumor_address_format(const rumor_ip *target, char text[RUMOR_TARGET_BYTES])
{
    char host[INET6_ADDRSTRLEN];
    rumor_ip copy = *target;
    rumor_ip_format(target, host);
    format_endpoint(text, RUMOR_TARGET_BYTES, host, ntohs(*rumor_ip_port(&copy)));
}

void rumor_address_pick(const char *address, const rumor_ip *reached, char text[RUMOR_TARGET_BYTES])
{
    char host[INET6_ADDRSTRLEN];
    rumor_ip_format(reached, host);
    snprintf(text, RUMOR_TARGET_BYTES, "%s", host);
    endpoint_list offered;
    bool is_valid = parse_list(address, " ", &offered, NULL) == RUMOR_OK;
    for (size_t i = 0; is_valid && i < offered.count; i++) {
        if (strcmp(offered.at[i].host, host) == 0) {
            format_endpoint(text, RUMOR_TARGET_BYTES, host, offered.at[i].port);
        }
    }
}

rumor_status rumor_address_call(const rumor_ip *target, int *fd, rumor_error *err)
{
    int opened = rumor_socket_open(target->any.sa_family);
    if (opened < 0 ||
        (connect(opened, &target->any, sizeof *target) != 0 && errno != EINPROGRESS)) {
        rumor_error_set(err, RUMOR_UNAVAILABLE, "%s", strerror(errno));
        rumor_socket_close(opened);
        return RUMOR_UNAVAILABLE;
    }
    *fd = opened;
    return RUMOR_OK;
}
