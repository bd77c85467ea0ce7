/* Sockets and their options; see socket.h. */
#include "worker/transport/tcp/socket.h"

#include <errno.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/macros.h"

enum { KEEPALIVE_PROBES = 4, LONGEST_KEEPALIVE_SECONDS = 30, OPEN_WINDOW_BYTES = 8 << 20 };

/* Every open socket of the process. The lock is held across fork(). */
static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t registry_once = PTHREAD_ONCE_INIT;
static int *registered;
static size_t registered_count;

static void lock_registry(void)
{
    pthread_mutex_lock(&registry_lock);
}

static void unlock_registry(void)
{
    pthread_mutex_unlock(&registry_lock);
}

static void close_all_in_child(void)
{
    while (registered_count > 0) {
        close(registered[--registered_count]);
    }
    unlock_registry();
}

static void watch_forks(void)
{
    pthread_atfork(lock_registry, unlock_registry, close_all_in_child);
}

/* Takes the result of the call that made the socket, under the lock, and unlocks. */
static int register_and_unlock(int fd)
{
    int error = errno;
    int *grown = fd < 0 ? NULL : reallocarray(registered, registered_count + 1, sizeof *grown);
    if (grown) {
        registered = grown;
        registered[registered_count++] = fd;
    } else if (fd >= 0) {
        close(fd);
        fd = -1;
        error = ENOMEM;
    }
    unlock_registry();
    errno = error;
    return fd;
}

int rumor_socket_open(int family)
{
    pthread_once(&registry_once, watch_forks);
    lock_registry();
    return register_and_unlock(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

int rumor_socket_accept(int listener)
{
    lock_registry();
    return register_and_unlock(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

void rumor_socket_close(int fd)
{
    lock_registry();
    for (size_t i = 0; i < registered_count; i++) {
        if (registered[i] == fd) {
            registered[i] = registered[--registered_count];
            close(fd);
            break;
        }
    }
    unlock_registry();
}

int rumor_socket_call_again(int fd)
{
    struct sockaddr_storage peer = {0};
    socklen_t size = sizeof peer;
    if (getpeername(fd, (struct sockaddr *)&peer, &size) != 0) {
        return -1;
    }
    int opened = rumor_socket_open(peer.ss_family);
    if (opened >= 0 && connect(opened, (struct sockaddr *)&peer, size) != 0 &&
        errno != EINPROGRESS) {
        rumor_socket_close(opened);
        return -1;
    }
    return opened;
}

rumor_status rumor_socket_fail(int error, rumor_error *err)
{
    if (error == ETIMEDOUT) {
        return rumor_fail(err, RUMOR_UNAVAILABLE, "its host has stopped answering");
    }
    bool closed = error == 0 || error == ECONNRESET || error == EPIPE;
    return rumor_fail(err, RUMOR_UNAVAILABLE, "%s",
                      closed ? "it closed the connection" : strerror(error));
}

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

void rumor_socket_tune(int fd, int64_t timeout_ms)
{
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);

    int64_t interval = timeout_ms / 1000 / (KEEPALIVE_PROBES + 1);
    interval = RUMOR_MIN(RUMOR_MAX(interval, 1), LONGEST_KEEPALIVE_SECONDS);
    int64_t probes = RUMOR_MIN(RUMOR_MAX(timeout_ms / 1000 / interval - 1, 2), 127);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, (int)interval);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, (int)interval);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, (int)probes);

    /* Close with a reset. An orderly close would queue behind data that the peer has not asked for
     * yet, and hide this process's death from it. */
    const struct linger at_once = {.l_onoff = 1, .l_linger = 0};
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

void rumor_socket_limit_unsent(int fd, int bytes)
{
    set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, bytes);
}

void rumor_socket_open_window(int fd)
{
    /* The buffer grows to hold this mark, and stays so. SO_RCVBUF would end the kernel's tuning. */
    set_option(fd, SOL_SOCKET, SO_RCVLOWAT, OPEN_WINDOW_BYTES);
    set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 1);
}

void rumor_socket_acknowledge(int fd)
{
    /* An even value does it once, and leaves small messages to be acknowledged by their answers. */
    set_option(fd, IPPROTO_TCP, TCP_QUICKACK, 2);
}

rumor_socket_facts rumor_socket_inspect(int fd)
{
    struct tcp_info info = {0};
    socklen_t size = sizeof info;
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size);
    /* A live host with a full window is silent for long, but answers each probe or repeat. */
    bool repeats_unanswered =
        info.tcpi_retransmits >= 2 && info.tcpi_last_data_sent < info.tcpi_last_ack_recv;
    return (rumor_socket_facts){
        .unanswered_ms = repeats_unanswered || info.tcpi_probes >= 3 ? info.tcpi_last_ack_recv : 0,
        /* An acknowledgement of up to two segments may be delayed. */
        .has_backlog = info.tcpi_notsent_bytes > 0 || info.tcpi_unacked > 2,
        .unsent_bytes = info.tcpi_notsent_bytes,
        .since_sent_ms = info.tcpi_last_data_sent,
        .round_trip_seconds = info.tcpi_min_rtt == UINT32_MAX ? 0 : info.tcpi_min_rtt / 1e6,
        .recent_round_trip_seconds = info.tcpi_rtt / 1e6,
        .totals = {info.tcpi_bytes_acked, info.tcpi_data_segs_out,
                   (double)(info.tcpi_busy_time - info.tcpi_rwnd_limited) / 1e6,
                   (double)info.tcpi_busy_time / 1e6},
    };
}

uint64_t rumor_socket_unacknowledged(int fd)
{
    int bytes = 0;
    return ioctl(fd, SIOCOUTQ, &bytes) == 0 ? (uint64_t)bytes : 0;
}

uint64_t rumor_socket_send_buffer(int fd)
{
    int bytes = 0;
    getsockopt(fd, SOL_SOCKET, SO_SNDBUF, &bytes, &(socklen_t){sizeof bytes});
    return (uint64_t)bytes;
}

bool rumor_socket_defeats_bbr(const rumor_socket_facts *facts, double bytes_per_second)
{
    static const double SHORT_SECONDS = 0.005;
    static const double SLOW_BYTES_PER_SECOND = 25e6;
    return bytes_per_second > 0 && bytes_per_second < SLOW_BYTES_PER_SECOND &&
           facts->round_trip_seconds < SHORT_SECONDS &&
           facts->recent_round_trip_seconds > 2 * SHORT_SECONDS;
}

void rumor_socket_leave_bbr(int fd)
{
    char name[16] = {0};
    socklen_t size = sizeof name - 1;
    getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &size);
    if (strcmp(name, "bbr") == 0) {
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", sizeof "reno");
    }
}
