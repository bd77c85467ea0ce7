/* TCP, the base transport: each turn serves the step's connections, and then the background's with
 * what the step leaves of the wire. */
#include <math.h>
#include <stdlib.h>

#include "common/clock.h"
#include "common/macros.h"
#include "worker/transport/tcp/backlog.h"
#include "worker/transport/tcp/mesh.h"

enum {
    MEASURE_MS = 500,
    /* Rates that were measured this close together are of two connections that shared the wire. */
    TOGETHER_MS = 2000,
};

typedef struct {
    rumor_mesh *mesh;
    const rumor_transport_options *options;
    bool is_open;
    bool is_up; /* every peer has both its connections */
    int64_t next_measure_ms;
} tcp_transport;

static rumor_status tcp_create(const rumor_transport_options *options, void **self,
                               rumor_error *err)
{
    tcp_transport *tcp = *self = calloc(1, sizeof *tcp);
    if (!tcp) {
        return rumor_fail_memory(err, "the TCP transport");
    }
    tcp->options = options;
    return rumor_mesh_create(options, &tcp->mesh, err);
}

static void tcp_destroy(void *self)
{
    tcp_transport *tcp = self;
    if (tcp) {
        rumor_mesh_destroy(tcp->mesh);
    }
    free(tcp);
}

static const char *tcp_address(void *self)
{
    const tcp_transport *tcp = self;
    return rumor_mesh_address(tcp->mesh);
}

static rumor_connection_ends tcp_ends(void *self, size_t slot)
{
    const tcp_transport *tcp = self;
    int fd = rumor_connection_socket(rumor_mesh_connection(tcp->mesh, slot, RUMOR_STEP_QUEUE));
    rumor_connection_ends ends = {0};
    getsockname(fd, (struct sockaddr *)&ends.own, &(socklen_t){sizeof ends.own});
    getpeername(fd, (struct sockaddr *)&ends.other, &(socklen_t){sizeof ends.other});
    return ends;
}

static rumor_status tcp_open(void *self, const rumor_transport_epoch *epoch, rumor_error *err)
{
    tcp_transport *tcp = self;
    *tcp = (tcp_transport){.mesh = tcp->mesh, .options = tcp->options, .is_open = true};
    return rumor_mesh_open(tcp->mesh, epoch->assignment, err);
}

static void tcp_halt(void *self)
{
    tcp_transport *tcp = self;
    tcp->is_open = false;
    rumor_mesh_halt(tcp->mesh);
}

static void tcp_close(void *self)
{
    tcp_transport *tcp = self;
    tcp->is_open = false;
    rumor_mesh_leave(tcp->mesh);
}

static void tcp_start(void *self, rumor_operation *operations, size_t count)
{
    tcp_transport *tcp = self;
    for (size_t i = 0; i < count; i++) {
        rumor_connection *connection =
            rumor_mesh_connection(tcp->mesh, operations[i].slot, operations[i].queue);
        if (connection) {
            rumor_connection_start(connection, &operations[i]);
        }
    }
}

static rumor_credit *credit_of(const rumor_mesh *mesh, size_t slot)
{
    return rumor_connection_credit(rumor_mesh_connection(mesh, slot, RUMOR_BACKGROUND_QUEUE));
}

/* All peers count, since one wire leads to them all. While the background has nothing to move,
 * this makes no system call. The step may never leave the wire, so the background has an
 * `earning` for each of its bytes. */
static void share_wire(rumor_mesh *mesh, double earning, bool is_send, int64_t now_ms)
{
    size_t count = rumor_mesh_peer_count(mesh);
    uint64_t wanting = 0;
    uint64_t step_bytes = 0;
    for (size_t slot = 0; slot < count; slot++) {
        wanting += rumor_credit_has_work(credit_of(mesh, slot), is_send);
        step_bytes += rumor_connection_take_moved(
            rumor_mesh_connection(mesh, slot, RUMOR_STEP_QUEUE), is_send);
    }
    if (wanting == 0) {
        return;
    }
    bool yields = false;
    for (size_t slot = 0; slot < count && !yields; slot++) {
        yields = rumor_connection_uses_wire(rumor_mesh_connection(mesh, slot, RUMOR_STEP_QUEUE),
                                            is_send, now_ms);
    }
    for (size_t slot = 0; slot < count; slot++) {
        rumor_credit *credit = credit_of(mesh, slot);
        bool earns = rumor_credit_has_work(credit, is_send);
        uint64_t share = earns ? (uint64_t)((double)step_bytes * earning) / wanting : 0;
        rumor_credit_allow(credit, is_send, yields ? share : RUMOR_UNLIMITED);
    }
}

/* What the peer delivered before it went has arrived, on whichever connection that was seen. */
static int32_t lose_peer(rumor_mesh *mesh, size_t slot, rumor_error *err)
{
    for (rumor_queue_kind queue = 0; queue < RUMOR_QUEUES; queue++) {
        rumor_connection *connection = rumor_mesh_connection(mesh, slot, queue);
        if (connection) {
            rumor_connection_drain(connection);
        }
    }
    return rumor_mesh_blame(mesh, slot, err);
}

static rumor_status serve(rumor_mesh *mesh, rumor_queue_kind queue, int64_t now_ms,
                          rumor_transport_report *report, rumor_error *err)
{
    for (size_t slot = 0; slot < rumor_mesh_peer_count(mesh); slot++) {
        rumor_connection *connection = rumor_mesh_connection(mesh, slot, queue);
        rumor_status status = connection ? rumor_connection_pump(connection, err) : RUMOR_OK;
        if (status == RUMOR_OK && connection && report->has_measured) {
            status = rumor_connection_measure(connection, now_ms, err);
        } else if (connection) {
            rumor_connection_glance(connection, now_ms);
        }
        if (status != RUMOR_OK) {
            report->peer = lose_peer(mesh, slot, err);
            rumor_mesh_hang_up(mesh, slot);
            return status;
        }
        if (rumor_mesh_is_left(mesh, slot)) {
            rumor_error_set(err, RUMOR_UNAVAILABLE, "it has left the epoch");
            report->peer = lose_peer(mesh, slot, err);
            return RUMOR_UNAVAILABLE;
        }
    }
    return RUMOR_OK;
}

static bool relay_readiness(const tcp_transport *tcp)
{
    bool has_news = false;
    for (size_t slot = 0; tcp->is_up && slot < rumor_mesh_peer_count(tcp->mesh); slot++) {
        has_news |= rumor_connection_relay_readiness(
            rumor_mesh_connection(tcp->mesh, slot, RUMOR_STEP_QUEUE),
            rumor_mesh_connection(tcp->mesh, slot, RUMOR_BACKGROUND_QUEUE));
    }
    return has_news;
}

static rumor_status advance_epoch(tcp_transport *tcp, rumor_transport_report *report,
                                  rumor_error *err)
{
    RUMOR_TRY(rumor_mesh_connect(tcp->mesh, report, err));
    report->up = report->peer == RUMOR_NO_RANK;
    int64_t now_ms = rumor_now_ms();
    report->has_measured = now_ms >= tcp->next_measure_ms || report->up != tcp->is_up;
    if (report->has_measured) {
        tcp->next_measure_ms = now_ms + MEASURE_MS;
    }
    tcp->is_up = report->up;

    /* That news must not queue behind this worker's own bytes. */
    if (relay_readiness(tcp)) {
        RUMOR_TRY(serve(tcp->mesh, RUMOR_BACKGROUND_QUEUE, now_ms, report, err));
    }
    RUMOR_TRY(serve(tcp->mesh, RUMOR_STEP_QUEUE, now_ms, report, err));
    if (tcp->is_up) {
        share_wire(tcp->mesh, *tcp->options->background_share, true, now_ms);
        share_wire(tcp->mesh, *tcp->options->background_share, false, now_ms);
    }
    RUMOR_TRY(serve(tcp->mesh, RUMOR_BACKGROUND_QUEUE, now_ms, report, err));
    (void)relay_readiness(tcp);
    return rumor_mesh_relay(tcp->mesh, report, err);
}

static rumor_status tcp_advance(void *self, rumor_transport_report *report, rumor_error *err)
{
    tcp_transport *tcp = self;
    if (!tcp->is_open) {
        rumor_mesh_tidy(tcp->mesh);
        return RUMOR_OK;
    }
    rumor_status status = advance_epoch(tcp, report, err);
    tcp->is_up = tcp->is_up && status == RUMOR_OK;
    return status;
}

/* It watches a backlog to know the rate, or when either queue may go on. */
static int64_t next_look_ms(const rumor_mesh *mesh)
{
    int64_t ms = MEASURE_MS;
    for (size_t slot = 0; slot < rumor_mesh_peer_count(mesh); slot++) {
        const rumor_connection *step = rumor_mesh_connection(mesh, slot, RUMOR_STEP_QUEUE);
        if (rumor_connection_wants_glance(step) || rumor_credit_wants_wire(credit_of(mesh, slot))) {
            return RUMOR_GLANCE_MS;
        }
        ms = rumor_connection_awaits_room(step) ? RUMOR_BACKLOG_LOOK_MS : ms;
    }
    return ms;
}

static int64_t tcp_longest_sleep_us(void *self)
{
    const tcp_transport *tcp = self;
    if (rumor_mesh_is_busy(tcp->mesh, tcp->is_open)) {
        return 0;
    }
    if (!tcp->is_open) {
        return INT64_MAX;
    }
    int64_t own_ms = tcp->is_up ? next_look_ms(tcp->mesh)
                                : RUMOR_MIN(rumor_mesh_patience_ms(tcp->mesh), MEASURE_MS);
    int64_t relay_ms = rumor_mesh_relay_patience_ms(tcp->mesh);
    return 1000L * RUMOR_MIN(own_ms, relay_ms);
}

static rumor_route_speed tcp_speed(void *self, size_t slot)
{
    const tcp_transport *tcp = self;
    rumor_route_speed speeds[RUMOR_QUEUES] = {0};
    int64_t rated_ms[RUMOR_QUEUES] = {0};
    for (rumor_queue_kind queue = 0; queue < RUMOR_QUEUES; queue++) {
        const rumor_connection *connection = rumor_mesh_connection(tcp->mesh, slot, queue);
        if (connection) {
            speeds[queue] = rumor_connection_speed(connection, &rated_ms[queue]);
        }
    }
    size_t newer = rated_ms[RUMOR_BACKGROUND_QUEUE] > rated_ms[RUMOR_STEP_QUEUE];
    rumor_route_speed speed = speeds[newer];
    const rumor_route_speed *other = &speeds[1 - newer];
    if (rated_ms[newer] - rated_ms[1 - newer] < TOGETHER_MS) {
        speed.bytes_per_second = fmax(speed.bytes_per_second, other->bytes_per_second);
    }
    speed.round_trip_seconds = fmin(speed.round_trip_seconds, other->round_trip_seconds);
    return speed;
}

const rumor_transport rumor_tcp_transport = {
    .name = "TCP",
    .concurrent = true,
    .create = tcp_create,
    .destroy = tcp_destroy,
    .open = tcp_open,
    .close = tcp_close,
    .start = tcp_start,
    .advance = tcp_advance,
    .ends = tcp_ends,
    .address = tcp_address,
    .halt = tcp_halt,
    .longest_sleep_us = tcp_longest_sleep_us,
    .speed = tcp_speed,
};
