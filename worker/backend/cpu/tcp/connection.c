/* Reading and writing one socket; see connection.h. */
#include "worker/backend/cpu/tcp/connection.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "worker/backend/cpu/tcp/socket.h"

enum { MAX_VECTORS = 64 };

rumor_status rumor_connection_create(int fd, int epoll, const rumor_link_options *options,
                                     uint32_t epoch, int32_t callee, rumor_connection **out,
                                     rumor_error *err)
{
    rumor_connection *connection = malloc(sizeof *connection);
    if (!connection) {
        rumor_socket_close(fd);
        return rumor_fail_memory(err, "a connection");
    }
    *connection = (rumor_connection){.fd = fd, .epoll = epoll, .readable = true, .writable = true};
    rumor_socket_tune(fd, options->timeout_ms);
    rumor_status status =
        rumor_handshake_begin(&connection->handshake, options, epoch, callee, err);
    struct epoll_event event = {EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, {.ptr = connection}};
    if (status == RUMOR_OK && epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) != 0) {
        status = rumor_fail(err, RUMOR_IO, "cannot watch a connection: %s", strerror(errno));
    }
    if (status != RUMOR_OK) {
        rumor_connection_drop(&connection);
    }
    *out = connection;
    return status;
}

void rumor_connection_drop(rumor_connection **connection)
{
    if (*connection) {
        /* Closing is not enough while a child that was just forked still shares the socket. */
        epoll_ctl((*connection)->epoll, EPOLL_CTL_DEL, (*connection)->fd, NULL);
        rumor_socket_close((*connection)->fd);
        free(*connection);
        *connection = NULL;
    }
}

void rumor_connection_notify(rumor_connection *connection, uint32_t events)
{
    bool hung_up = (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
    connection->hung_up |= hung_up;
    connection->readable |= hung_up || (events & EPOLLIN) != 0;
    connection->writable |= hung_up || (events & EPOLLOUT) != 0;
}

static rumor_status fail_with(int error, rumor_error *err)
{
    if (error == ETIMEDOUT) {
        return rumor_fail(err, RUMOR_UNAVAILABLE, "its host has stopped answering");
    }
    bool closed = error == 0 || error == ECONNRESET || error == EPIPE;
    return rumor_fail(err, RUMOR_UNAVAILABLE, "%s",
                      closed ? "it closed the connection" : strerror(error));
}

/* One system call. Moving less than `wanted` means that the socket has no more to give for now. */
static rumor_status move(rumor_connection *connection, bool is_send, struct iovec *vectors,
                         size_t count, size_t wanted, size_t *moved, rumor_error *err)
{
    struct msghdr message = {.msg_iov = vectors, .msg_iovlen = count};
    ssize_t result = is_send ? sendmsg(connection->fd, &message, MSG_NOSIGNAL)
                             : recvmsg(connection->fd, &message, 0);
    if (result == 0 || (result < 0 && errno != EAGAIN)) {
        return fail_with(result == 0 ? 0 : errno, err);
    }
    *moved = result < 0 ? 0 : (size_t)result;
    *(is_send ? &connection->writable : &connection->readable) = *moved == wanted;
    return RUMOR_OK;
}

static rumor_status check_hangup(const rumor_connection *connection, rumor_error *err)
{
    if (!connection->hung_up) {
        return RUMOR_OK;
    }
    int error = 0;
    socklen_t size = sizeof error;
    getsockopt(connection->fd, SOL_SOCKET, SO_ERROR, &error, &size);
    return fail_with(error, err);
}

rumor_status rumor_connection_greet(rumor_connection *connection, rumor_error *err)
{
    for (;;) {
        bool is_send = false;
        struct iovec next = rumor_handshake_next(&connection->handshake, &is_send);
        if (next.iov_len == 0) {
            connection->proven = true;
            return RUMOR_OK;
        }
        if (!(is_send ? connection->writable : connection->readable)) {
            return check_hangup(connection, err);
        }
        size_t moved = 0;
        RUMOR_TRY(move(connection, is_send, &next, 1, next.iov_len, &moved, err));
        if (moved > 0) {
            RUMOR_TRY(rumor_handshake_advance(&connection->handshake, moved, err));
        }
    }
}

static bool can_send(const rumor_connection *connection)
{
    return connection->sends.first && connection->writable && !connection->hung_up;
}

static bool can_receive(const rumor_connection *connection)
{
    return connection->receives.first && connection->readable;
}

static rumor_status move_frames(rumor_connection *connection, bool is_send, rumor_error *err)
{
    rumor_frames *frames = is_send ? &connection->sends : &connection->receives;
    struct iovec vectors[MAX_VECTORS];
    size_t wanted = 0;
    size_t moved = 0;
    size_t count = rumor_frames_next(frames, vectors, MAX_VECTORS, &wanted);
    RUMOR_TRY(move(connection, is_send, vectors, count, wanted, &moved, err));
    return rumor_frames_advance(frames, moved, err);
}

rumor_status rumor_connection_pump(rumor_connection *connection, rumor_error *err)
{
    if (can_send(connection)) {
        RUMOR_TRY(move_frames(connection, true, err));
    }
    if (can_receive(connection)) {
        RUMOR_TRY(move_frames(connection, false, err));
    }
    return can_receive(connection) ? RUMOR_OK : check_hangup(connection, err);
}

rumor_status rumor_connection_check_cut(const rumor_connection *connection, int64_t timeout_ms,
                                        rumor_error *err)
{
    return rumor_socket_is_cut(connection->fd, timeout_ms) ? fail_with(ETIMEDOUT, err) : RUMOR_OK;
}

bool rumor_connection_is_busy(const rumor_connection *connection)
{
    return can_send(connection) || can_receive(connection);
}
