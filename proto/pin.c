#include "proto/pin.h"

#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#include "proto/base64.h"

enum { PATIENCE_SECONDS = 5 };

bool rumor_pin_is_valid(const char *text)
{
    uint8_t hash[RUMOR_PIN_SIZE];
    size_t size = 0;
    size_t prefix = strlen(RUMOR_PIN_PREFIX);
    return strlen(text) == RUMOR_PIN_SIZE - 1 && strncmp(text, RUMOR_PIN_PREFIX, prefix) == 0 &&
           rumor_base64_decode(text + prefix, hash, &size) && size == RUMOR_PIN_HASH_BYTES;
}

static socklen_t name_socket(uint16_t port, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length =
        snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "rumor-pin-%u", port);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

int rumor_pin_listen(uint16_t port)
{
    struct sockaddr_un address;
    socklen_t size = name_socket(port, &address);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && (bind(fd, (struct sockaddr *)&address, size) != 0 || listen(fd, SOMAXCONN))) {
        close(fd);
        return -1;
    }
    return fd;
}

void rumor_pin_tell(int listener, const char *pin)
{
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd >= 0) {
        send(fd, pin, strlen(pin), MSG_NOSIGNAL);
        close(fd);
    }
}

bool rumor_pin_ask(uint16_t port, char pin[static RUMOR_PIN_SIZE])
{
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd < 0) {
        return false;
    }
    struct sockaddr_un address;
    socklen_t size = name_socket(port, &address);
    struct timeval patience = {.tv_sec = PATIENCE_SECONDS};
    struct ucred owner;
    socklen_t owner_size = sizeof owner;
    memset(pin, 0, RUMOR_PIN_SIZE);
    /* Anyone may take the name, so only its owner makes it worth believing. */
    bool is_told = setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) == 0 &&
                   setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0 &&
                   connect(fd, (struct sockaddr *)&address, size) == 0 &&
                   getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &owner, &owner_size) == 0 &&
                   (owner.uid == geteuid() || owner.uid == 0) &&
                   recv(fd, pin, RUMOR_PIN_SIZE - 1, 0) > 0;
    close(fd);
    return is_told && rumor_pin_is_valid(pin);
}
