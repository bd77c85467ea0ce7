/* Routes that differ from peer to peer. This program has a table of its own, with a transport
 * through the tests' shared memory that joins ranks 0 and 1, and ranks 2 and 3. */
#include <stdatomic.h>
#include <string.h>

#include "common/macros.h"
#include "tests/unit/link/traffic.h"
#include "worker/transport/transport.h"

enum { TRAY_BYTES = 4096, POLL_US = 200 };
static const rumor_route_speed TRAY_SPEED = {123, 456};

/* One for each rank, which takes its partner's transfers out of it. */
typedef struct {
    atomic_bool is_full;
    char bytes[TRAY_BYTES];
    atomic_size_t carried_bytes;
} tray;

static struct {
    uint32_t rank;
    rumor_operation *first[2], *last[2]; /* by `is_send` */
} trays;

static rumor_status tray_create(const rumor_transport_options *options, void **self,
                                rumor_error *err)
{
    (void)self, (void)err;
    trays.rank = options->rank;
    return RUMOR_OK;
}

static void tray_close(void *self)
{
    (void)self;
    trays.first[false] = trays.first[true] = NULL;
}

static bool tray_reaches(void *self, const Rumor__V1__Peer *peer)
{
    (void)self;
    return peer->rank == (trays.rank ^ 1U);
}

static rumor_status tray_open(void *self, const rumor_transport_epoch *epoch, rumor_error *err)
{
    (void)err;
    for (size_t slot = 0; slot < epoch->assignment->n_peers; slot++) {
        assert_int_equal(epoch->carries[slot], tray_reaches(self, epoch->assignment->peers[slot]));
    }
    return RUMOR_OK;
}

static void tray_start(void *self, rumor_operation *operations, size_t count)
{
    (void)self;
    for (rumor_operation *at = operations; at < operations + count; at++) {
        bool is_send = at->transfer.is_send;
        assert_true(at->transfer.peer == (trays.rank ^ 1U) && at->transfer.bytes <= TRAY_BYTES);
        at->next = NULL;
        *(trays.first[is_send] ? &trays.last[is_send]->next : &trays.first[is_send]) = at;
        trays.last[is_send] = at;
    }
}

static rumor_status tray_advance(void *self, rumor_transport_report *report, rumor_error *err)
{
    (void)self, (void)err;
    for (uint32_t is_send = 0; is_send < 2; is_send++) {
        rumor_operation *at = trays.first[is_send];
        tray *place = (tray *)cluster_shared() + (trays.rank ^ is_send);
        if (at && place->is_full != is_send) {
            memcpy(is_send ? place->bytes : at->transfer.data,
                   is_send ? at->transfer.data : place->bytes, at->transfer.bytes);
            place->carried_bytes += is_send ? at->transfer.bytes : 0;
            place->is_full = is_send;
            trays.first[is_send] = at->next;
            at->done = true;
        }
    }
    report->up = true;
    return RUMOR_OK;
}

static int64_t tray_longest_sleep_us(void *self)
{
    (void)self;
    return trays.first[false] || trays.first[true] ? POLL_US : INT64_MAX;
}

static rumor_route_speed tray_speed(void *self, size_t slot)
{
    (void)self, (void)slot;
    return TRAY_SPEED;
}

rumor_status rumor_transport_table(const rumor_device *device,
                                   const rumor_transport *table[RUMOR_MAX_TRANSPORTS],
                                   size_t *count, rumor_error *err)
{
    (void)device, (void)err;
    static const rumor_transport by_tray = {.name = "a tray",
                                            .concurrent = true,
                                            .create = tray_create,
                                            .destroy = tray_close,
                                            .open = tray_open,
                                            .close = tray_close,
                                            .start = tray_start,
                                            .advance = tray_advance,
                                            .reaches = tray_reaches,
                                            .longest_sleep_us = tray_longest_sleep_us,
                                            .speed = tray_speed};
    table[0] = &by_tray;
    table[1] = &rumor_tcp_transport;
    *count = 2;
    return RUMOR_OK;
}

static size_t carried_bytes(const member *self)
{
    return ((tray *)cluster_shared())[self->rank].carried_bytes;
}

/* Two transfers each way with every peer, all interleaved in one posting. */
static void each_peers_transfers_take_its_route_in_order(member *self)
{
    enum { COUNT = 2 * 3 };
    cluster_enter(self, 1, EVERYONE);
    uint32_t out[COUNT];
    uint32_t in[COUNT] = {0};
    rumor_transfer transfers[2 * COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        uint32_t peer = self->rank ^ (uint32_t)(3 - i % 3);
        out[i] = 100 * self->rank + (uint32_t)i;
        transfers[2 * i] = send_to(peer, &out[i], sizeof out[i]);
        transfers[2 * i + 1] = receive_from(peer, &in[i], sizeof in[i]);
    }
    await_ticket(self, post(self, transfers, RUMOR_COUNT(transfers)), RUMOR_OK);
    for (size_t i = 0; i < COUNT; i++) {
        assert_int_equal(in[i], (size_t)100 * transfers[2 * i].peer + i);
    }
    assert_int_equal(carried_bytes(self), 2 * sizeof in[0]);
}

static void a_collective_crosses_routes_in_each_epoch(member *self)
{
    for (uint32_t epoch = 1; epoch <= 2; epoch++) {
        cluster_enter(self, epoch, EVERYONE);
        team_storage storage;
        double own = 1U << self->rank;
        double values[4] = {own, own, own, own};
        rumor_ticket ticket = 0;
        MUST(rumor_link_allreduce(self->link, epoch, cluster_team(self, EVERYONE, &storage),
                                  &(rumor_reduce_part){RUMOR_SUM_HOST_DOUBLES, values, 4}, 1, NULL,
                                  &ticket, &self->err));
        await_ticket(self, ticket, RUMOR_OK);
        assert_true(values[0] == 15 && values[1] == 15 && values[2] == 15 && values[3] == 15);
        assert_true(carried_bytes(self) > 0);
        cluster_meet(self);
    }
}

static void the_background_takes_the_route_and_the_base_names_a_dead_peer(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    uint32_t value = self->rank + 7;
    rumor_transfer transfer = {1 - self->rank, self->rank == 0, true, &value, sizeof value};
    await_ticket(self, post_background(self, transfer), RUMOR_OK);
    assert_true(value == 7 && carried_bytes(self) == (self->rank == 1 ? sizeof value : 0));
    cluster_meet(self);
    if (self->rank == 1) {
        cluster_die(self);
    }
    cluster_await_loss(self, 1, "closed the connection");
}

static void a_speed_is_that_of_the_peers_route(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    rumor_route_speed near = rumor_link_speed(self->link, self->rank ^ 1U);
    assert_memory_equal(&near, &TRAY_SPEED, sizeof near);
    rumor_route_speed far = rumor_link_speed(self->link, self->rank ^ 2U);
    assert_true(far.bytes_per_second == 0 && far.round_trip_seconds > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_RANKS(each_peers_transfers_take_its_route_in_order, 4),
        ON_RANKS(a_collective_crosses_routes_in_each_epoch, 4),
        ON_RANKS(the_background_takes_the_route_and_the_base_names_a_dead_peer, 2),
        ON_RANKS(a_speed_is_that_of_the_peers_route, 4),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
