/* The background's queue, on the CPU and beside NCCL. */
#include <stdlib.h>

#include "common/macros.h"
#include "tests/unit/link/traffic.h"

enum { LARGE_BYTES = 16 << 20 };

static char *host_pattern(member *self, size_t bytes, uint64_t seed)
{
    char *memory = malloc(bytes + 1);
    assert_non_null(memory);
    pattern_write(self, memory, bytes, seed);
    return memory;
}

/* From rank 0 to rank 1. */
static rumor_transfer one_way(const member *self, void *data, size_t bytes)
{
    return (rumor_transfer){1 - self->rank, self->rank == 0, true, data, bytes};
}

static void transfers_of_any_size_arrive_both_ways(member *self)
{
    static const size_t sizes[] = {0, 1, 0, 17, 256 << 10, (3 << 20) + 1, 0};
    enum { COUNT = RUMOR_COUNT(sizes) };
    cluster_enter(self, 1, EVERYONE);
    uint32_t peer = 1 - self->rank;
    rumor_transfer transfers[2 * COUNT];
    uint64_t total = 0;
    for (size_t i = 0; i < COUNT; i++) {
        transfers[i] = send_to(peer, host_pattern(self, sizes[i], 2 * i + self->rank), sizes[i]);
        transfers[COUNT + i] = receive_from(peer, host_pattern(self, sizes[i], 99), sizes[i]);
        total += sizes[i];
    }
    rumor_ticket ticket = 0;
    MUST(rumor_link_post_background(self->link, 1, transfers, RUMOR_COUNT(transfers), &ticket,
                                    &self->err));
    assert_true(rumor_link_await_stream(self->link, ticket, 0));
    await_ticket(self, ticket, RUMOR_OK);
    for (size_t i = 0; i < COUNT; i++) {
        pattern_check(self, transfers[COUNT + i].data, sizes[i], 2 * i + peer);
        free(transfers[i].data);
        free(transfers[COUNT + i].data);
    }
    assert_int_equal(rumor_link_total_sent(self->link), total);
    assert_int_equal(rumor_link_moved_bytes(self->link, ticket), 0);
}

static void each_queue_pairs_up_with_its_like(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    uint32_t values[2] = {self->rank == 0 ? 11 : 0, self->rank == 0 ? 22 : 0};
    rumor_ticket step = self->rank == 0 ? post_one(self, one_way(self, &values[0], 4)) : 0;
    rumor_ticket background = post_background(self, one_way(self, &values[1], 4));
    await_ticket(self, step ? step : post_one(self, one_way(self, &values[0], 4)), RUMOR_OK);
    await_ticket(self, background, RUMOR_OK);
    assert_true(values[0] == 11 && values[1] == 22);
}

static rumor_ticket post_sum(member *self, double *value)
{
    team_storage storage;
    rumor_ticket ticket = 0;
    *value = 1;
    MUST(rumor_link_allreduce(self->link, 1, cluster_team(self, EVERYONE, &storage),
                              &(rumor_reduce_part){RUMOR_SUM_HOST_DOUBLES, value, 1}, 1, NULL,
                              &ticket, &self->err));
    return ticket;
}

/* Rank 0 is stuck in a send that fills its socket, with a collective behind it. */
static void a_stuck_step_does_not_hold_it_up(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    void *weights = device_allocate(self, LARGE_BYTES);
    char *state = host_pattern(self, LARGE_BYTES, self->rank);
    double sum = 0;
    rumor_ticket step = 0;
    if (self->rank == 0) {
        post_one(self, send_to(1, weights, LARGE_BYTES));
        step = post_sum(self, &sum);
    }
    await_ticket(self, post_background(self, one_way(self, state, LARGE_BYTES)), RUMOR_OK);
    pattern_check(self, state, LARGE_BYTES, 0);
    assert_int_equal(rumor_link_wait(self->link, step, 0, NULL), step ? RUMOR_TIMEOUT : RUMOR_OK);
    cluster_meet(self);
    if (self->rank == 1) {
        post_one(self, receive_from(0, weights, LARGE_BYTES));
        step = post_sum(self, &sum);
    }
    await_ticket(self, step, RUMOR_OK);
    assert_true(sum == 2);
    device_release(self, weights);
    free(state);
}

static void it_does_not_hold_up_the_step_and_shows_what_has_moved(member *self)
{
    enum { FIRST_BYTES = 1000 };
    cluster_enter(self, 1, EVERYONE);
    char *state = host_pattern(self, LARGE_BYTES, self->rank);
    const rumor_transfer parts[] = {one_way(self, state, FIRST_BYTES),
                                    one_way(self, state + FIRST_BYTES, LARGE_BYTES - FIRST_BYTES)};
    rumor_ticket ticket = 0;
    MUST(rumor_link_post_background(self->link, 1, parts, 2 - self->rank, &ticket, &self->err));
    double sum = 0;
    await_ticket(self, post_sum(self, &sum), RUMOR_OK);
    pass_around(self, EVERYONE, 1000);
    if (self->rank == 0) {
        int32_t pending = RUMOR_NO_RANK;
        await_moved(self, ticket, FIRST_BYTES);
        assert_int_equal(rumor_link_wait(self->link, ticket, 20, &pending), RUMOR_TIMEOUT);
        assert_int_equal(pending, 1);
        assert_int_equal(rumor_link_moved_bytes(self->link, ticket), FIRST_BYTES);
    }
    cluster_meet(self);
    await_ticket(self, self->rank == 0 ? ticket : post_background(self, parts[1]), RUMOR_OK);
    pattern_check(self, state, LARGE_BYTES, 0);
    free(state);
}

static void it_ends_with_its_epoch(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    char byte = 0;
    rumor_transfer transfer = receive_from(1 - self->rank, &byte, 1);
    rumor_ticket ticket = post_background(self, transfer);
    cluster_meet(self);
    cluster_enter(self, 2, EVERYONE);
    assert_int_equal(rumor_link_wait(self->link, ticket, 0, NULL), RUMOR_INTERRUPTED);
    assert_int_equal(rumor_link_post_background(self->link, 1, &transfer, 1, &ticket, NULL),
                     RUMOR_INTERRUPTED);
    transfer.peer = 7;
    assert_int_equal(rumor_link_post_background(self->link, 2, &transfer, 1, &ticket, NULL),
                     RUMOR_INVALID);
}

static void a_size_that_differs_fails_the_link(member *self)
{
    char bytes[101] = {0};
    cluster_enter(self, 1, EVERYONE);
    cluster_meet(self);
    post_background(self, one_way(self, bytes, 101 - self->rank));
    /* Shared memory has no connection to close, so its sender hears when the receiver leaves. */
    bool shares_memory = self->options.machine != 0;
    if (self->rank == 0) {
        cluster_await_loss(self, 1, shares_memory ? "left the epoch" : "closed the connection");
        return;
    }
    cluster_await_loss(self, 0, "sent 101 bytes where 100");
    if (shares_memory) {
        cluster_prepare(self, 2, 1U << self->rank);
    }
}

/* Every socket has the same pace, so if it did not yield, the background would keep up with the
 * step. Rank 1 gets the step's bytes from rank 0, and `from` and `to` move the background's. */
static void check_yielding(member *self, uint32_t from, uint32_t to)
{
    enum { STEP_BYTES = LARGE_BYTES / 2 };
    cluster_enter(self, 1, EVERYONE);
    cluster_pace(LARGE_BYTES);
    char *weights = host_pattern(self, STEP_BYTES, 0);
    char *state = host_pattern(self, LARGE_BYTES, 0);
    rumor_transfer transfer = {from + to - self->rank, self->rank == from, true, state,
                               LARGE_BYTES};
    cluster_meet(self);
    rumor_ticket step = self->rank == 1 ? post_one(self, one_way(self, weights, STEP_BYTES)) : 0;
    rumor_ticket background = self->rank == 2 ? post_background(self, transfer) : 0;
    cluster_meet(self);
    if (self->rank == 0) {
        step = post_one(self, one_way(self, weights, STEP_BYTES));
    }
    if (self->rank == from + to - 2) {
        await_moved(self, step, 1);
        background = post_background(self, transfer);
        await_ticket(self, step, RUMOR_OK);
        assert_int_equal(rumor_link_wait(self->link, background, 0, NULL), RUMOR_TIMEOUT);
        assert_in_range(rumor_link_moved_bytes(self->link, background), 0, STEP_BYTES / 3);
    }
    await_ticket(self, step, RUMOR_OK);
    await_ticket(self, background, RUMOR_OK);
    free(weights);
    free(state);
}

static void it_yields_to_what_the_step_sends(member *self)
{
    check_yielding(self, 0, 2);
}

static void it_yields_to_what_the_step_receives(member *self)
{
    check_yielding(self, 2, 1);
}

int main(void)
{
    const struct CMUnitTest everywhere[] = {
        ON_RANKS(transfers_of_any_size_arrive_both_ways, 2),
        ON_RANKS(each_queue_pairs_up_with_its_like, 2),
        ON_RANKS(a_stuck_step_does_not_hold_it_up, 2),
        ON_RANKS(it_does_not_hold_up_the_step_and_shows_what_has_moved, 2),
        ON_RANKS(it_ends_with_its_epoch, 2),
        ON_RANKS(a_size_that_differs_fails_the_link, 2),
    };
    const struct CMUnitTest on_tcp[] = {
        ON_RANKS(it_yields_to_what_the_step_sends, 3),
        ON_RANKS(it_yields_to_what_the_step_receives, 3),
    };
    int failures =
        cluster_run_contract(getenv("RUMOR_TEST_DEVICE"), everywhere, RUMOR_COUNT(everywhere));
    cluster_use("cpu");
    return failures + cmocka_run_group_tests(on_tcp, NULL, NULL);
}
