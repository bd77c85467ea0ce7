/* What the link measures, and the background's throttle. */
#include <unistd.h>

#include "common/macros.h"
#include "tests/unit/link/traffic.h"
#include "worker/transport/tcp/backlog.h"
#include "worker/transport/tcp/head_start.h"
#include "worker/transport/tcp/rate.h"
#include "worker/transport/tcp/throttle.h"

static bool update(rumor_rate *rate, uint64_t bytes, uint32_t segments, double seconds)
{
    return rumor_rate_update(rate, &(rumor_socket_facts){.totals = {bytes, segments, seconds}});
}

static void a_rate_comes_only_from_enough_bulk(void **state)
{
    (void)state;
    rumor_rate rate = {0};
    /* Many signals, then too few bytes, and then enough. */
    assert_false(update(&rate, 240000, 10000, 9));
    assert_false(update(&rate, 340000, 10070, 9.125));
    assert_true(rate.bytes_per_second == 0);
    assert_true(update(&rate, 440000, 10140, 9.25));
    assert_true(rate.bytes_per_second == 800000);
    assert_false(update(&rate, 440000, 10140, 9.25));
    assert_true(rate.bytes_per_second == 800000);
}

static void a_rate_follows_a_change(void **state)
{
    (void)state;
    rumor_rate rate = {0};
    rumor_socket_totals totals = {0};
    for (int i = 0; i < 40; i++) {
        totals.acknowledged_bytes += i < 10 ? 10000000 : 500000;
        totals.segments += 300;
        totals.sending_seconds += 0.5;
        assert_true(rumor_rate_update(&rate, &(rumor_socket_facts){.totals = totals}));
    }
    assert_in_range((uint64_t)rate.bytes_per_second, 1000000, 1010000);
}

static void a_delayed_acknowledgement_does_not_lower_a_rate(void **state)
{
    (void)state;
    rumor_rate rate = {0};
    assert_false(update(&rate, 0, 0, 0));
    rumor_rate_glance(&rate,
                      &(rumor_socket_facts){.has_backlog = true, .totals = {9000, 99, 0.01}});
    rumor_rate_glance(&rate, &(rumor_socket_facts){.totals = {800000, 560, 1.0 / 32}});
    rumor_rate_glance(&rate, &(rumor_socket_facts){.totals = {801000, 560, 0.07}});
    assert_true(update(&rate, 801000, 560, 0.07));
    assert_true(rate.bytes_per_second == 800000 * 32);
}

static void the_throttle_grants_what_is_earned_but_no_more_than_is_posted(void **state)
{
    (void)state;
    enum { CAME = 1000000 };
    rumor_throttle throttle = {0};
    rumor_throttle_grant(&throttle, CAME, CAME, 0);
    rumor_throttle_note_arrival(&throttle, CAME, false, 0.01);
    assert_in_range(rumor_throttle_room(&throttle, CAME + 900000, CAME, 0), 1, 100000);
    assert_int_equal(rumor_throttle_room(&throttle, CAME + 900000, CAME, CAME + 500000), 500000);
    assert_int_equal(rumor_throttle_room(&throttle, CAME + 10, CAME, CAME + 500000), 10);
}

/* Fast senders with busy steps claim far more than a slow receiver's wire can take. */
static void what_is_earned_makes_no_long_queue(void **state)
{
    (void)state;
    enum { TICKS = 5000, BYTES_A_TICK = 400 };
    rumor_throttle throttle = {0};
    rumor_throttle_note_round_trip(&throttle, 0.001);
    uint64_t arrived = 0;
    for (size_t tick = 0; tick < TICKS; tick++) {
        double now_seconds = (double)tick / 1e3;
        uint64_t room = rumor_throttle_room(&throttle, UINT64_MAX / 2, arrived, UINT64_MAX / 2);
        rumor_throttle_grant(&throttle, room, arrived, now_seconds);
        assert_in_range(rumor_throttle_granted(&throttle) - arrived, BYTES_A_TICK,
                        250 * BYTES_A_TICK);
        arrived += BYTES_A_TICK;
        rumor_throttle_note_arrival(&throttle, arrived, false, now_seconds);
    }
}

/* A route in ticks of a millisecond: grants take a round trip to bring bytes to its narrow point.
 */
static void the_throttle_fills_a_route_and_keeps_its_queue_short(void **state)
{
    (void)state;
    enum { TICKS = 6000, SETTLED = 4000 };
    static const struct {
        uint64_t bytes_a_tick;
        size_t round_trip;
        uint64_t most_queued_ticks;
    } routes[] = {{2500, 1, 40}, {25000, 1, 20}, {125000, 100, 80}, {1250000, 2, 20}};
    static uint64_t granted[TICKS];
    for (size_t i = 0; i < RUMOR_COUNT(routes); i++) {
        rumor_throttle throttle = {0};
        uint64_t arrived = 0;
        uint64_t settled = 0;
        for (size_t tick = 0; tick < TICKS; tick++) {
            size_t late = routes[i].round_trip;
            uint64_t queued = tick < late ? 0 : granted[tick - late] - arrived;
            assert_true(queued <= routes[i].most_queued_ticks * routes[i].bytes_a_tick);
            arrived += RUMOR_MIN(queued, routes[i].bytes_a_tick);
            rumor_throttle_note_arrival(&throttle, arrived, false, (double)tick / 1e3);
            uint64_t room = rumor_throttle_room(&throttle, UINT64_MAX / 2, arrived, 0);
            rumor_throttle_grant(&throttle, room, arrived, (double)tick / 1e3);
            granted[tick] = rumor_throttle_granted(&throttle);
            settled = tick < SETTLED ? arrived : settled;
        }
        assert_true(arrived - settled >= routes[i].bytes_a_tick * (TICKS - SETTLED) * 95 / 100);
    }
}

/* How much it lets be on its way, on a route that always takes `seconds` for all of that. */
static uint64_t settled_grant(double round_trip_seconds, double seconds, bool is_two_way)
{
    rumor_throttle throttle = {0};
    rumor_throttle_note_round_trip(&throttle, round_trip_seconds);
    uint64_t room = 0;
    for (int turn = 0; turn < 8; turn++) {
        uint64_t arrived = rumor_throttle_granted(&throttle);
        room = rumor_throttle_room(&throttle, UINT64_MAX / 2, arrived, 0);
        rumor_throttle_grant(&throttle, room, arrived, turn * seconds);
        rumor_throttle_note_arrival(&throttle, arrived + room, is_two_way, (turn + 1) * seconds);
    }
    return room;
}

static void the_throttle_does_not_take_a_queue_for_a_long_route(void **state)
{
    (void)state;
    uint64_t least = rumor_throttle_room(&(rumor_throttle){0}, UINT64_MAX / 2, 0, 0);
    assert_int_equal(settled_grant(0.0001, 0.1, false), least);
    assert_int_equal(settled_grant(0.0001, 0.1, true), least);
    assert_true(settled_grant(0.1, 0.1, false) > 10 * least);
    assert_int_equal(settled_grant(0.1, 0.4, false), least);
    assert_true(settled_grant(0.1, 0.4, true) > 10 * least);
}

static void a_head_start_covers_a_round_trip_and_all_that_is_untold(void **state)
{
    (void)state;
    enum { TOLD = 1 << 20 };
    assert_true(rumor_head_start_room((rumor_route_speed){0}, 0, TOLD) > UINT32_MAX);
    assert_in_range(rumor_head_start_room((rumor_route_speed){1e7, 0.1}, TOLD, TOLD), 1000000,
                    1500000);
    const rumor_route_speed crawl = {1, 0};
    uint64_t posted = TOLD;
    for (; !rumor_head_start_must_tell(posted, TOLD); posted++) {
        assert_true(rumor_head_start_room(crawl, TOLD, posted) > 0);
    }
    assert_int_equal(rumor_head_start_room(crawl, TOLD, 2 * posted - TOLD), 0);
}

static void a_backlog_fills_a_long_route_and_a_small_part_of_a_lease(void **state)
{
    (void)state;
    enum { LEASE_OF_5_S = 7500, RATE = 400000 };
    const rumor_route_speed near = {RATE, 0};
    assert_true(rumor_backlog_room((rumor_route_speed){0}, LEASE_OF_5_S, 1 << 30) > UINT32_MAX);
    assert_in_range(rumor_backlog_room(near, LEASE_OF_5_S, 0), RATE / 2 - 1, RATE / 2);
    assert_in_range(rumor_backlog_room(near, LEASE_OF_5_S, RATE / 4), RATE / 4 - 1, RATE / 4);
    assert_int_equal(rumor_backlog_room(near, LEASE_OF_5_S, RATE), 0);
    assert_true(rumor_backlog_room((rumor_route_speed){RATE, 1}, 1, 0) > 2 * (uint64_t)RATE);
    assert_true(rumor_backlog_room((rumor_route_speed){1, 0}, 1, 0) > 4096);
}

static void only_a_slow_short_route_with_a_queue_defeats_bbr(void **state)
{
    (void)state;
    rumor_socket_facts facts = {.round_trip_seconds = 0.0002, .recent_round_trip_seconds = 0.05};
    assert_true(rumor_socket_defeats_bbr(&facts, 1e6));
    assert_false(rumor_socket_defeats_bbr(&facts, 1e9) || rumor_socket_defeats_bbr(&facts, 0));
    facts.round_trip_seconds = 0.03;
    assert_false(rumor_socket_defeats_bbr(&facts, 1e6));
    facts.round_trip_seconds = facts.recent_round_trip_seconds = 0.0002;
    assert_false(rumor_socket_defeats_bbr(&facts, 1e6));
}

/* Returns the transfer from rank 0 to rank 1 that did it. The caller releases its memory. */
static rumor_transfer measure_paced_route(member *self, unsigned pace, size_t bytes)
{
    cluster_enter(self, 1, EVERYONE);
    cluster_pace(pace);
    char *memory = device_allocate(self, bytes);
    rumor_transfer transfer = {1 - self->rank, !self->rank, true, memory, bytes};
    cluster_meet(self);
    await_ticket(self, post_one(self, transfer), RUMOR_OK);
    cluster_meet(self);
    return transfer;
}

/* The sockets would hold all of the second transfer. */
static void a_slow_route_carries_little_before_its_receive_is_posted(member *self)
{
    enum { BYTES = 256 << 10, PACE = 2 * BYTES };
    rumor_transfer transfer = measure_paced_route(self, PACE, 2 * (size_t)BYTES);
    char *memory = transfer.data;
    cluster_enter(self, 2, EVERYONE);
    transfer.bytes = BYTES;
    pattern_write(self, memory, BYTES, self->rank);
    rumor_ticket ticket = 0;
    if (self->rank == 0) {
        ticket = post_one(self, transfer);
        await_moved(self, ticket, 1);
        assert_int_equal(rumor_link_wait(self->link, ticket, 200, NULL), RUMOR_TIMEOUT);
        assert_in_range(rumor_link_moved_bytes(self->link, ticket), 1, BYTES / 4);
    }
    cluster_meet(self);
    await_ticket(self, ticket ? ticket : post_one(self, transfer), RUMOR_OK);
    pattern_check(self, memory, BYTES, 0);
    cluster_meet(self);
    device_release(self, memory);
}

/* The socket would take all of the second transfer at once. */
static void a_slow_route_is_given_little_at_a_time(member *self)
{
    enum { BYTES = 1 << 20, PACE = BYTES };
    self->options.timeout_ms = 3000;
    rumor_transfer transfer = measure_paced_route(self, PACE, 2 * (size_t)BYTES);
    char *memory = transfer.data;
    transfer.bytes = BYTES;
    pattern_write(self, memory, BYTES, self->rank);
    rumor_ticket ticket = post_one(self, transfer);
    while (rumor_link_wait(self->link, ticket, 1, NULL) == RUMOR_TIMEOUT) {
        assert_in_range(cluster_backlog(), 0, BYTES / 2);
    }
    await_ticket(self, ticket, RUMOR_OK);
    assert_in_range(cluster_backlog(), 0, BYTES / 2);
    pattern_check(self, memory, BYTES, 0);
    cluster_meet(self);
    device_release(self, memory);
}

/* The kernel sets the pace and keeps the time, so the machine's load does not matter. The reader is
 * late by four times what the transfer takes. */
static void check_paced_rate(member *self, rumor_ticket (*post_it)(member *, rumor_transfer))
{
    enum { BYTES = 8 << 20, PACE = 2 * BYTES };
    cluster_enter(self, 1, EVERYONE);
    cluster_pace(PACE);
    char *memory = device_allocate(self, BYTES);
    cluster_meet(self);
    sleep(2 * self->rank);
    await_ticket(self,
                 post_it(self, (rumor_transfer){1 - self->rank, !self->rank, true, memory, BYTES}),
                 RUMOR_OK);
    cluster_meet(self);
    for (uint32_t epoch = 2; epoch <= 3; epoch++) {
        cluster_enter(self, epoch, EVERYONE);
        rumor_route_speed speed = rumor_link_speed(self->link, 1 - self->rank);
        assert_in_range((uint64_t)speed.bytes_per_second, self->rank == 0 ? PACE / 2 : 0,
                        self->rank == 0 ? 2 * PACE : 0);
        assert_true(speed.round_trip_seconds > 0 && speed.round_trip_seconds < 1);
        assert_true(rumor_link_speed(self->link, 7).round_trip_seconds == 0);
        cluster_meet(self);
    }
    device_release(self, memory);
}

static void a_late_reader_does_not_lower_the_rate(member *self)
{
    check_paced_rate(self, post_one);
}

static void nor_does_it_in_the_background(member *self)
{
    check_paced_rate(self, post_background);
}

/* Both get the time of the one that did not wait. */
static void check_timed_rate(member *self, bool is_collective)
{
    enum { BYTES = 1 << 20 };
    cluster_enter(self, 1, EVERYONE);
    uint32_t peer = 1 - self->rank;
    char *memory = device_allocate(self, 2 * (size_t)BYTES);
    const rumor_transfer both[] = {send_to(peer, memory, BYTES),
                                   receive_from(peer, memory + BYTES, BYTES)};
    team_storage storage;
    rumor_ticket ticket = 0;
    usleep(200000 * self->rank);
    MUST(is_collective
             ? rumor_link_allreduce(self->link, 1, cluster_team(self, EVERYONE, &storage),
                                    &(rumor_reduce_part){RUMOR_SUM_FLOATS, memory, BYTES / 4}, 1,
                                    NULL, &ticket, &self->err)
             : rumor_link_post_confirmed(self->link, 1, both, 2, NULL, &ticket, &self->err));
    await_ticket(self, ticket, RUMOR_OK);
    rumor_route_speed *speeds = cluster_shared();
    speeds[self->rank] = rumor_link_speed(self->link, peer);
    cluster_meet(self);
    assert_true(speeds[self->rank].round_trip_seconds > 0 && speeds[0].bytes_per_second > 0);
    assert_true(speeds[0].bytes_per_second == speeds[1].bytes_per_second);
    assert_int_equal(rumor_link_total_sent(self->link), BYTES);
    device_release(self, memory);
}

static void a_late_peer_does_not_lower_nccls_rate(member *self)
{
    check_timed_rate(self, false);
}

static void nor_does_it_in_a_collective(member *self)
{
    check_timed_rate(self, true);
}

int main(void)
{
    const struct CMUnitTest on_cpu[] = {
        cmocka_unit_test(a_rate_comes_only_from_enough_bulk),
        cmocka_unit_test(a_rate_follows_a_change),
        cmocka_unit_test(a_delayed_acknowledgement_does_not_lower_a_rate),
        cmocka_unit_test(the_throttle_grants_what_is_earned_but_no_more_than_is_posted),
        cmocka_unit_test(what_is_earned_makes_no_long_queue),
        cmocka_unit_test(the_throttle_fills_a_route_and_keeps_its_queue_short),
        cmocka_unit_test(the_throttle_does_not_take_a_queue_for_a_long_route),
        cmocka_unit_test(a_head_start_covers_a_round_trip_and_all_that_is_untold),
        cmocka_unit_test(a_backlog_fills_a_long_route_and_a_small_part_of_a_lease),
        cmocka_unit_test(only_a_slow_short_route_with_a_queue_defeats_bbr),
        ON_RANKS(a_slow_route_carries_little_before_its_receive_is_posted, 2),
        ON_RANKS(a_slow_route_is_given_little_at_a_time, 2),
        ON_RANKS(a_late_reader_does_not_lower_the_rate, 2),
        ON_RANKS(nor_does_it_in_the_background, 2),
    };
    const struct CMUnitTest on_standin[] = {
        ON_RANKS(a_late_peer_does_not_lower_nccls_rate, 2),
        ON_RANKS(nor_does_it_in_a_collective, 2),
    };
    int failures = cmocka_run_group_tests(on_cpu, NULL, NULL);
    cluster_use("standin");
    return failures + cmocka_run_group_tests(on_standin, NULL, NULL);
}
