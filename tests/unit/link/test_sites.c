/* GPUs that NCCL does not join: transfers through pinned memory, and sites side by side. */
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "tests/unit/link/traffic.h"
#include "worker/link/copier.h"

#define ROUTE(name) RUMOR__V1__PEER_ROUTE__PEER_ROUTE_##name

/* More chunks than are under way at once, and a short one. */
enum { LARGE = 6 * RUMOR_COPY_BYTES + 3, FLOATS = 1001 };

/* Loopback is no private network, so each machine is a site. */
static void live_on(member *self, uint64_t machine)
{
    self->options.machine = machine;
    self->routes = "auto";
}

static void check_sum(member *self, unsigned ranks)
{
    float values[FLOATS];
    for (size_t i = 0; i < FLOATS; i++) {
        values[i] = (float)(i << self->rank);
    }
    float *memory = device_allocate(self, sizeof values);
    device_copy(self, memory, values, sizeof values);
    double own = 1U << self->rank;
    const rumor_reduce_part parts[] = {{RUMOR_SUM_FLOATS, memory, FLOATS},
                                       {RUMOR_SUM_HOST_DOUBLES, &own, 1}};
    team_storage storage;
    rumor_ticket ticket = 0;
    MUST(rumor_link_allreduce(self->link, self->epoch, cluster_team(self, ranks, &storage), parts,
                              2, NULL, &ticket, &self->err));
    await_ticket(self, ticket, RUMOR_OK);
    device_copy(self, values, memory, sizeof values);
    unsigned expected = ranks & ((1U << self->size) - 1);
    assert_true(own == expected);
    for (size_t i = 0; i < FLOATS; i++) {
        assert_true(values[i] == (float)(i * expected));
    }
    device_release(self, memory);
}

static void check_routes(member *self, unsigned by_nccl)
{
    for (uint32_t peer = 0; peer < self->size; peer++) {
        if (peer != self->rank) {
            assert_int_equal(rumor_link_route(self->link, peer),
                             by_nccl >> peer & 1U ? ROUTE(NCCL) : ROUTE(TLS));
        }
    }
}

static void host_and_device_transfers_keep_their_order_under_forced_tls(member *self)
{
    self->options.machine = 1;
    self->routes = "tls";
    cluster_enter(self, 1, EVERYONE);
    check_routes(self, 0);
    static const size_t sizes[] = {LARGE, 0, 1, RUMOR_COPY_BYTES, 100};
    enum { COUNT = RUMOR_COUNT(sizes) };
    uint32_t peer = 1 - self->rank;
    uint32_t headers[2][COUNT];
    rumor_transfer transfers[2][COUNT][2];
    for (uint32_t is_send = 0; is_send < 2; is_send++) {
        for (uint32_t i = 0; i < COUNT; i++) {
            void *memory = device_allocate(self, sizes[i]);
            pattern_write(self, memory, sizes[i], headers[is_send][i] = 2 * i + self->rank);
            transfers[is_send][i][0] = (rumor_transfer){peer, is_send, false, memory, sizes[i]};
            transfers[is_send][i][1] =
                (rumor_transfer){peer, is_send, true, &headers[is_send][i], 4};
        }
    }
    await_ticket(self, post(self, (rumor_transfer *)transfers, 4 * (size_t)COUNT), RUMOR_OK);
    for (uint32_t i = 0; i < COUNT; i++) {
        assert_int_equal(headers[0][i], 2 * i + peer);
        pattern_check(self, transfers[0][i][0].data, sizes[i], 2 * i + peer);
    }
    check_sum(self, EVERYONE);
}

static void a_round_and_a_sum_cross_sites(member *self)
{
    static const unsigned sites[] = {0x09, 0x06, 0x06, 0x09, 0x10};
    live_on(self, sites[self->rank]);
    cluster_enter(self, 1, EVERYONE);
    check_routes(self, sites[self->rank]);
    pass_around(self, EVERYONE, RUMOR_COPY_BYTES + 1);
    check_sum(self, EVERYONE);
}

static void a_peer_dies_in_the_middle_of_a_staged_transfer(member *self)
{
    live_on(self, self->rank + 1);
    cluster_enter(self, 1, EVERYONE);
    char *memory = device_allocate(self, 2 * (size_t)LARGE);
    cluster_meet(self);
    if (self->rank == 2) {
        /* The first chunk of what the others wait for. */
        const rumor_transfer some[] = {send_to(0, memory, RUMOR_COPY_BYTES),
                                       send_to(1, memory, RUMOR_COPY_BYTES)};
        await_ticket(self, post(self, some, 2), RUMOR_OK);
        cluster_meet(self);
        cluster_die(self);
    }
    const rumor_transfer both[] = {receive_from(2, memory, LARGE),
                                   send_to(2, memory + LARGE, LARGE)};
    rumor_ticket ticket = post(self, both, 1 + self->rank);
    await_moved(self, ticket, RUMOR_COPY_BYTES);
    cluster_meet(self);
    await_ticket(self, ticket, RUMOR_INTERRUPTED);
    assert_int_equal(cluster_await(self, RUMOR_LINK_FAILED).failed_peer, 2);
    device_release(self, memory);
    cluster_meet(self);
    cluster_enter(self, 2, 0x3);
    pass_around(self, 0x3, LARGE);
}

/* Ranks 0 and 1 lie within a site, and ranks 2 to 4 do not. */
static void only_a_group_within_a_site_gets_a_communicator(member *self)
{
    live_on(self, self->rank < 4 ? 1 : 2);
    self->group = self->rank < 2 ? 0x03 : 0x1C;
    cluster_enter(self, 1, EVERYONE);
    int before = standin()->collectives;
    check_sum(self, self->group);
    assert_int_equal(standin()->collectives - before, self->rank < 2 ? 2 : 0);
}

static void forced_tls_starts_no_nccl(member *self)
{
    setenv("RUMOR_STANDIN_NCCL_FAULT", "it was started", 1);
    self->options.machine = 1;
    self->routes = "tls";
    self->group = 0x3;
    cluster_enter(self, 1, EVERYONE);
    check_sum(self, EVERYONE);
    assert_int_equal(standin()->launches, 0);
}

/* Machines of two workers each, on a network that is said to be private. */
static void a_machine_that_nccl_does_not_reach_falls_back_alone(member *self)
{
    self->options.machine = 1 + self->rank / 2;
    standin()->network = self->rank == 5 ? STANDIN_NETWORK_REFUSES : STANDIN_NETWORK_WORKS;
    standin()->machine = (int)self->options.machine;
    for (uint32_t epoch = 1; epoch <= 2; epoch++) {
        cluster_prepare(self, epoch, EVERYONE);
        cluster_open(self, EVERYONE);
        if (self->rank == 5) {
            rumor_link_state state = cluster_await(self, RUMOR_LINK_FAILED);
            assert_false(state.is_hopeless);
            assert_int_equal(strstr(state.failure.message, "now uses TLS") != NULL, epoch == 2);
        }
        cluster_meet(self);
    }
    cluster_enter(self, 3, EVERYONE);
    check_routes(self, self->rank < 4 ? 0x0F : 0x30);
    check_sum(self, EVERYONE);
}

/* Ranks 0 and 2 are cut off from each other, and both are near the third machine. */
static void no_communicator_spans_a_cut(member *self)
{
    self->options.machine = 1 + self->rank / 2;
    static uint32_t way[] = {0, 4, 2};
    static Rumor__V1__Detour detour = RUMOR__V1__DETOUR__INIT;
    detour.number = 1;
    detour.ranks = way;
    detour.n_ranks = RUMOR_COUNT(way);
    self->detour = self->rank % 2 == 0 ? &detour : NULL;
    bool is_beyond = self->rank / 2 == 1;
    standin()->machine = (int)self->options.machine;
    standin()->network = is_beyond ? STANDIN_NETWORK_REFUSES : STANDIN_NETWORK_WORKS;
    cluster_enter(self, 1, EVERYONE);
    check_routes(self, is_beyond ? 0x0C : 0x33);
    check_sum(self, EVERYONE);
}

/* Rank 1's time never runs out: rank 0's failure ends the epoch. */
static void after_a_silent_start_all_who_waited_fall_back(member *self)
{
    self->options.machine = self->rank + 1;
    self->options.timeout_ms = self->rank == 0 ? 4000 : 6000;
    standin()->network = STANDIN_NETWORK_DROPS;
    standin()->machine = (int)self->options.machine;
    cluster_prepare(self, 1, EVERYONE);
    cluster_open(self, EVERYONE);
    if (self->rank == 0) {
        assert_mentions(cluster_await(self, RUMOR_LINK_FAILED).failure.message, "now uses TLS");
    }
    cluster_meet(self);
    if (self->rank > 0) {
        cluster_enter(self, 2, 0x6);
        assert_int_equal(rumor_link_route(self->link, 3 - self->rank), ROUTE(TLS));
        check_sum(self, 0x6);
    }
}

int main(void)
{
    const struct CMUnitTest anywhere[] = {
        ON_RANKS(host_and_device_transfers_keep_their_order_under_forced_tls, 2),
        ON_RANKS(a_round_and_a_sum_cross_sites, 5),
        ON_RANKS(a_peer_dies_in_the_middle_of_a_staged_transfer, 3),
    };
    const struct CMUnitTest on_standin[] = {
        ON_RANKS(only_a_group_within_a_site_gets_a_communicator, 5),
        ON_RANKS(forced_tls_starts_no_nccl, 2),
        ON_RANKS(a_machine_that_nccl_does_not_reach_falls_back_alone, 6),
        ON_RANKS(no_communicator_spans_a_cut, 6),
        ON_RANKS(after_a_silent_start_all_who_waited_fall_back, 3),
    };
    const char *device = getenv("RUMOR_TEST_DEVICE");
    bool on_gpu = device && strncmp(device, "cuda", 4) == 0;
    cluster_use(on_gpu ? device : "standin");
    int failures = cmocka_run_group_tests(anywhere, NULL, NULL);
    return on_gpu ? failures : failures + cmocka_run_group_tests(on_standin, NULL, NULL);
}
