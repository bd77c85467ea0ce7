/* The CPU's transport: one TCP connection a peer and an epoch, under one epoll. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/macros.h"
#include "worker/backend/cpu/tcp/address.h"
#include "worker/backend/cpu/tcp/mesh.h"
#include "worker/backend/cpu/tcp/socket.h"
#include "worker/link/roster.h"

enum { EVENTS_A_TURN = 64, CUT_CHECK_MS = 500 };

typedef struct {
    rumor_mesh mesh;
    int wake_fd;
    char address[RUMOR_ADDRESS_BYTES];
    bool active; /* opened, and not halted */
    int64_t next_cut_check_ms;
} tcp_transport;

static bool watch(const tcp_transport *tcp, int *fd)
{
    struct epoll_event event = {EPOLLIN | EPOLLET, {.ptr = fd}};
    return *fd >= 0 && epoll_ctl(tcp->mesh.epoll, EPOLL_CTL_ADD, *fd, &event) == 0;
}

static rumor_status tcp_create(const rumor_link_options *options, void **self, rumor_error *err)
{
    tcp_transport *tcp = *self = malloc(sizeof *tcp);
    if (!tcp) {
        return rumor_fail_memory(err, "the TCP transport");
    }
    *tcp = (tcp_transport){
        .mesh = {.options = options, .epoll = epoll_create1(EPOLL_CLOEXEC), .listener = -1},
        .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
    };
    RUMOR_TRY(rumor_address_listen(options->advertise, &tcp->mesh.listener, tcp->address, err));
    if (!watch(tcp, &tcp->wake_fd) || !watch(tcp, &tcp->mesh.listener)) {
        return rumor_fail(err, RUMOR_IO, "cannot set up epoll: %s", strerror(errno));
    }
    return RUMOR_OK;
}

static void tcp_destroy(void *self)
{
    tcp_transport *tcp = self;
    if (tcp) {
        rumor_socket_close(tcp->mesh.listener);
        close(tcp->wake_fd);
        close(tcp->mesh.epoll);
        free(tcp);
    }
}

static rumor_status tcp_prepare(void *self, bool makes_bootstrap, rumor_link_state *state,
                                rumor_error *err)
{
    (void)makes_bootstrap, (void)err;
    const tcp_transport *tcp = self;
    memcpy(state->address, tcp->address, sizeof state->address);
    return RUMOR_OK;
}

static rumor_status tcp_open(void *self, const rumor_roster *roster, rumor_error *err)
{
    tcp_transport *tcp = self;
    tcp->active = true;
    tcp->mesh.has_callers = true;
    return rumor_mesh_open(&tcp->mesh, roster->assignment, err);
}

/* Healthy connections stay open until the next epoch. Closing them would spread the failure, and
 * have other workers blame this one. */
static void tcp_halt(void *self)
{
    tcp_transport *tcp = self;
    tcp->active = false;
}

static void tcp_close(void *self)
{
    tcp_transport *tcp = self;
    tcp_halt(tcp);
    rumor_mesh_close(&tcp->mesh);
}

static rumor_status tcp_start(void *self, rumor_operation *operations, size_t count,
                              rumor_error *err)
{
    (void)err;
    tcp_transport *tcp = self;
    for (size_t i = 0; i < count; i++) {
        rumor_operation *operation = &operations[i];
        rumor_connection *connection = tcp->mesh.channels[operation->slot].connection;
        if (connection) {
            bool is_send = operation->transfer.is_send;
            rumor_frames_push(is_send ? &connection->sends : &connection->receives, operation);
        }
    }
    return RUMOR_OK;
}

static rumor_status serve(rumor_connection *connection, bool checks_cut, int64_t timeout_ms,
                          rumor_error *err)
{
    RUMOR_TRY(rumor_connection_pump(connection, err));
    return checks_cut ? rumor_connection_check_cut(connection, timeout_ms, err) : RUMOR_OK;
}

static rumor_status tcp_progress(void *self, rumor_transport_report *report, rumor_error *err)
{
    tcp_transport *tcp = self;
    rumor_mesh *mesh = &tcp->mesh;
    RUMOR_TRY(rumor_mesh_connect(mesh, &report->peer, err));
    report->up = mesh->complete;

    int64_t now_ms = rumor_now_ms();
    bool checks_cut = now_ms >= tcp->next_cut_check_ms;
    if (checks_cut) {
        tcp->next_cut_check_ms = now_ms + CUT_CHECK_MS;
    }
    for (size_t i = 0; i < mesh->count; i++) {
        rumor_channel *channel = &mesh->channels[i];
        if (!channel->connection || !channel->connection->proven) {
            continue;
        }
        rumor_status status =
            serve(channel->connection, checks_cut, mesh->options->timeout_ms, err);
        if (status != RUMOR_OK) {
            rumor_connection_drop(&channel->connection);
            report->peer = (int32_t)channel->peer->rank;
            return rumor_fail_within(err, status, "lost rank %u at %s", channel->peer->rank,
                                     channel->peer->address);
        }
    }
    return RUMOR_OK;
}

static bool has_work(const rumor_mesh *mesh)
{
    for (size_t i = 0; i < mesh->count; i++) {
        const rumor_connection *connection = mesh->channels[i].connection;
        if (connection && rumor_connection_is_busy(connection)) {
            return true;
        }
    }
    return mesh->has_callers;
}

static void tcp_sleep(void *self, int64_t limit_us)
{
    tcp_transport *tcp = self;
    if (tcp->active) {
        limit_us = has_work(&tcp->mesh) ? 0 : RUMOR_MIN(limit_us, CUT_CHECK_MS * 1000L);
    }
    /* epoll counts in milliseconds, which is too coarse for looking after a GPU. */
    int64_t limit_ms = (limit_us + 999) / 1000;
    if (limit_us > 0 && limit_us < 1000) {
        struct pollfd any = {.fd = tcp->mesh.epoll, .events = POLLIN};
        ppoll(&any, 1, &(struct timespec){.tv_nsec = limit_us * 1000}, NULL);
        limit_ms = 0;
    }
    struct epoll_event events[EVENTS_A_TURN];
    int count = epoll_wait(tcp->mesh.epoll, events, EVENTS_A_TURN, (int)limit_ms);
    /* Each write to the eventfd is an edge of its own, so it is never read. */
    for (int i = 0; i < count; i++) {
        void *source = events[i].data.ptr;
        if (source == &tcp->mesh.listener) {
            tcp->mesh.has_callers = true;
        } else if (source != &tcp->wake_fd) {
            rumor_connection_notify(source, events[i].events);
        }
    }
}

static void tcp_wake(void *self)
{
    const tcp_transport *tcp = self;
    eventfd_write(tcp->wake_fd, 1);
}

const rumor_transport rumor_tcp_transport = {
    .concurrent = true,
    .create = tcp_create,
    .destroy = tcp_destroy,
    .prepare = tcp_prepare,
    .open = tcp_open,
    .halt = tcp_halt,
    .close = tcp_close,
    .start = tcp_start,
    .progress = tcp_progress,
    .sleep = tcp_sleep,
    .wake = tcp_wake,
};
