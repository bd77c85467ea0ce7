#include "coordinator/launch/outlets.h"

#include <errno.h>
#include <limits.h>
#include <stdalign.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/clock.h"

typedef struct {
    struct {
        uint32_t place;
        int target_fd;
    } about;
    struct iovec part;
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
} letter;

static struct msghdr envelope(letter *one)
{
    one->part = (struct iovec){&one->about, sizeof one->about};
    return (struct msghdr){.msg_iov = &one->part,
                           .msg_iovlen = 1,
                           .msg_control = one->control,
                           .msg_controllen = sizeof one->control};
}

void rumor_outlets_send(int socket_fd, const rumor_local_worker *worker)
{
    for (uint32_t i = 0; i < worker->output.count; i++) {
        const rumor_local_stream *stream = &worker->output.streams[i];
        letter one = {.about = {2 * worker->local_rank + i, stream->target_fd}};
        struct msghdr message = envelope(&one);
        struct cmsghdr *rights = (struct cmsghdr *)one.control;
        *rights = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(rights), &stream->read_fd, sizeof(int));
        sendmsg(socket_fd, &message, MSG_NOSIGNAL);
    }
}

void rumor_outlets_collect(rumor_outlets *outlets, int socket_fd)
{
    for (;;) {
        letter one;
        struct msghdr message = envelope(&one);
        ssize_t size = recvmsg(socket_fd, &message, 0);
        if (size == 0 || (size < 0 && errno != EINTR)) {
            return;
        }
        const struct cmsghdr *rights = size > 0 ? CMSG_FIRSTHDR(&message) : NULL;
        if (!rights) {
            continue;
        }
        while (outlets->count <= one.about.place) {
            outlets->watched[outlets->count++] = (struct pollfd){-1, POLLIN, 0};
        }
        int *fd = &outlets->watched[one.about.place].fd;
        if (*fd >= 0) {
            close(*fd);
        }
        memcpy(fd, CMSG_DATA(rights), sizeof *fd);
        outlets->target_fds[one.about.place] = one.about.target_fd;
    }
}

/* False at the stream's end. */
static bool pass_some(int fd, int target_fd)
{
    char bytes[PIPE_BUF];
    ssize_t size = read(fd, bytes, sizeof bytes);
    if (size > 0 && poll(&(struct pollfd){target_fd, POLLOUT, 0}, 1, 0) == 1) {
        (void)!write(target_fd, bytes, (size_t)size);
    }
    return size > 0;
}

void rumor_outlets_pass_on(rumor_outlets *outlets, int64_t span_ms)
{
    int64_t deadline_ms = rumor_now_ms() + span_ms;
    for (int64_t left_ms = span_ms; left_ms > 0; left_ms = deadline_ms - rumor_now_ms()) {
        int ready = poll(outlets->watched, outlets->count, (int)left_ms);
        for (uint32_t i = 0; ready > 0 && i < outlets->count; i++) {
            struct pollfd *one = &outlets->watched[i];
            if (one->revents && !pass_some(one->fd, outlets->target_fds[i])) {
                one->fd = -1;
            }
        }
    }
}
