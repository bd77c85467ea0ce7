/* Datagrams with SCM_RIGHTS; see mailbox.h. */
#include "worker/transport/shm/mailbox.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

typedef struct {
    _Alignas(struct cmsghdr) char bytes[CMSG_SPACE(sizeof(rumor_parcel))];
} attachment;

/* The zeros at its end are part of the name. */
static struct sockaddr_un address_of(const rumor_mailbox_name *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "rumor-%016" PRIx64 "%016" PRIx64,
             name->words[0], name->words[1]);
    return address;
}

int rumor_mailbox_open(rumor_mailbox_name *name)
{
    if (getrandom(name, sizeof *name, 0) != sizeof *name) {
        return -1;
    }
    struct sockaddr_un address = address_of(name);
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && bind(fd, (struct sockaddr *)&address, sizeof address) != 0) {
        close(fd);
        return -1;
    }
    return fd;
}

bool rumor_mailbox_send(int mailbox, const rumor_mailbox_name *peer, rumor_parcel parcel)
{
    struct sockaddr_un address = address_of(peer);
    attachment files = {0};
    struct msghdr message = {.msg_control = &files, .msg_controllen = sizeof files};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof parcel), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &parcel, sizeof parcel);
    return connect(mailbox, (struct sockaddr *)&address, sizeof address) == 0 &&
           sendmsg(mailbox, &message, MSG_NOSIGNAL) == 0;
}

/* A stranger's files are never opened here. */
static bool skip_to(int mailbox, const rumor_mailbox_name *peer)
{
    const struct sockaddr_un address = address_of(peer);
    do {
        struct sockaddr_un sender = {0};
        socklen_t size = sizeof sender;
        if (recvfrom(mailbox, NULL, 0, MSG_PEEK, (struct sockaddr *)&sender, &size) < 0) {
            return false;
        }
        if (size == sizeof address && memcmp(&sender, &address, size) == 0) {
            return true;
        }
    } while (recv(mailbox, NULL, 0, 0) == 0);
    return false;
}

bool rumor_mailbox_take(int mailbox, const rumor_mailbox_name *peer, rumor_parcel *parcel)
{
    attachment files = {0};
    struct msghdr message = {.msg_control = &files, .msg_controllen = sizeof files};
    if (!skip_to(mailbox, peer) || recvmsg(mailbox, &message, MSG_CMSG_CLOEXEC) < 0) {
        return false;
    }
    const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    size_t bytes = header && header->cmsg_type == SCM_RIGHTS ? header->cmsg_len - CMSG_LEN(0) : 0;
    if (bytes == sizeof *parcel) {
        memcpy(parcel, CMSG_DATA(header), sizeof *parcel);
        return true;
    }
    /* This process had room for only one more file. */
    if (bytes == sizeof(int)) {
        int fd = -1;
        memcpy(&fd, CMSG_DATA(header), sizeof fd);
        close(fd);
    }
    return false;
}
