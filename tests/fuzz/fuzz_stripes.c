/* Whatever a socket delivers to a handshake, and whatever a proven peer sends as portions. */
#include <endian.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/macros.h"
#include "worker/transport/tcp/stripes.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* The input starts with who gets the rest, and the size of a read. */
enum { CALLER, CALLEE, PROVEN_CALLEE, TARGETS };
enum { PREFIX_BYTES = 2, MOST_BYTES = 32 << 10, EPOCH = 1, HEADER_BYTES = 8 };

static const uint8_t SECRET[] = "a secret that no input knows";
static rumor_transport_options options[2];

static void require(bool condition)
{
    if (!condition) {
        abort();
    }
}

static rumor_stripes *make_end(int socket, uint32_t rank)
{
    int fd = rumor_socket_open(AF_UNIX);
    require(dup2(socket, fd) == fd);
    rumor_greeting greeting = {.epoch = EPOCH, .callee = rank == CALLER ? CALLEE : RUMOR_NO_RANK};
    rumor_stripes *end = NULL;
    require(rumor_stripes_create(fd, &options[rank], greeting, &end, NULL) == RUMOR_OK);
    return end;
}

static bool greet(rumor_stripes *end)
{
    bool is_done = false;
    rumor_stripes_look_again(end);
    return rumor_tls_greet(rumor_stripes_first(end), &is_done, NULL) == RUMOR_OK && is_done;
}

/* What the portions hold, up to the first that is out of turn or empty. */
static size_t unwrap(const uint8_t *wire, size_t size, uint8_t *out)
{
    size_t total = 0;
    for (size_t at = 0, number = 0; size - at >= HEADER_BYTES; number++) {
        uint64_t header = 0;
        memcpy(&header, wire + at, HEADER_BYTES);
        at += HEADER_BYTES;
        size_t length = RUMOR_MIN(le64toh(header) >> 32 & 0xFFFFFF, size - at);
        if ((uint32_t)le64toh(header) != number || length == 0) {
            break;
        }
        memcpy(out + total, wire + at, length);
        total += length;
        at += length;
    }
    return total;
}

static void feed_portions(const int pair[2], const uint8_t *wire, size_t size, size_t most)
{
    static uint8_t expected[MOST_BYTES];
    static uint8_t got[MOST_BYTES + UINT8_MAX + 1];
    rumor_stripes *caller = make_end(pair[0], CALLER);
    rumor_stripes *callee = make_end(pair[1], CALLEE);
    require(!greet(caller) && !greet(callee) && greet(caller) && greet(callee));
    const struct iovec all = {(void *)wire, size};
    require(rumor_tls_send(rumor_stripes_first(caller), &all, 1, NULL) == RUMOR_OK);
    rumor_stripes_look_again(callee);
    size_t total = 0;
    for (size_t moved = 0; rumor_stripes_may_receive(callee); total += moved) {
        const rumor_vectors vectors = {.at = {{got + total, most}}, .count = 1, .bytes = most};
        (void)rumor_stripes_receive(callee, &vectors, &moved, NULL);
    }
    require(total == unwrap(wire, size, expected) && memcmp(got, expected, total) == 0);
    rumor_stripes_destroy(caller);
    rumor_stripes_destroy(callee);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static rumor_poller *poller;
    if (size < PREFIX_BYTES || size > MOST_BYTES) {
        return 0;
    }
    require(poller || rumor_poller_create(&poller, NULL) == RUMOR_OK);
    for (uint32_t rank = 0; rank < 2; rank++) {
        options[rank] = (rumor_transport_options){
            .rank = rank, .secret = SECRET, .secret_size = sizeof SECRET, .poller = poller};
    }
    int pair[2];
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) == 0);
    uint32_t target = data[0] % TARGETS;
    size -= PREFIX_BYTES;
    if (target == PROVEN_CALLEE) {
        feed_portions(pair, data + PREFIX_BYTES, size, (size_t)data[1] + 1);
    } else {
        /* Nobody without the secret gets through. */
        rumor_stripes *end = make_end(pair[0], target);
        require(write(pair[1], data + PREFIX_BYTES, size) == (ssize_t)size && !greet(end));
        rumor_stripes_destroy(end);
    }
    close(pair[0]);
    close(pair[1]);
    return 0;
}
