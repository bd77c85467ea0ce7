/* A group's own communicator, on the stand-in. Ranks 0 and 1 are one group and 2 and 3 the other,
 * unless a test says otherwise. */
#include <stdlib.h>
#include <unistd.h>

#include "common/random.h"
#include "common/split.h"
#include "tests/unit/link/traffic.h"

enum { GRADIENTS = 100, EVEN_BYTES = 1200 };

typedef struct {
    size_t bytes;
    char *outbox, *inbox;
    float *gradients;
    team_storage storage;
    const Rumor__V1__Team *group;
    uint32_t partner; /* in the other group */
    uint32_t header_out, header_in;
} node;

static void enter_groups(member *self, node *own, size_t bytes)
{
    uint32_t half = self->size / 2;
    self->group = ((1U << half) - 1) << (self->rank < half ? 0 : half);
    cluster_enter(self, 1, EVERYONE);
    *own = (node){.bytes = bytes, .partner = (self->rank + half) % self->size};
    own->group = cluster_team(self, self->group, &own->storage);
    own->outbox = device_allocate(self, bytes);
    own->inbox = device_allocate(self, bytes);
    own->gradients = device_allocate(self, GRADIENTS * sizeof(float));
}

static size_t slice_begin(const node *own, uint32_t index)
{
    return rumor_split_begin(own->bytes, own->group->size, index);
}

static size_t slice_bytes(const node *own, uint32_t index)
{
    return rumor_split_count(own->bytes, own->group->size, index);
}

/* As gossip does it: each member exchanges a slice, and the group gathers them. */
static rumor_ticket post_round(member *self, node *own, uint32_t round)
{
    size_t begin = slice_begin(own, own->group->index);
    size_t bytes = slice_bytes(own, own->group->index);
    pattern_write(self, own->outbox + begin, bytes, round * MAX_RANKS + self->rank);
    own->header_out = round;
    const rumor_transfer transfers[] = {
        {own->partner, true, true, &own->header_out, sizeof own->header_out},
        send_to(own->partner, own->outbox + begin, bytes),
        {own->partner, false, true, &own->header_in, sizeof own->header_in},
        receive_from(own->partner, own->inbox + begin, bytes),
    };
    rumor_ticket ticket = 0;
    MUST(rumor_link_post_confirmed(self->link, 1, transfers, 4, NULL, &ticket, &self->err));
    MUST(rumor_link_allgather(self->link, 1, own->group, own->inbox, own->bytes, 1, NULL, &ticket,
                              &self->err));
    return ticket;
}

static void finish_round(member *self, const node *own, uint32_t round, rumor_ticket ticket)
{
    await_ticket(self, ticket, RUMOR_OK);
    assert_int_equal(own->header_in, round);
    for (uint32_t i = 0; i < own->group->size; i++) {
        pattern_check(self, own->inbox + slice_begin(own, i), slice_bytes(own, i),
                      round * MAX_RANKS + own->partner - own->group->index + i);
    }
}

static rumor_ticket post_sum(member *self, const node *own, double *members)
{
    float values[GRADIENTS];
    for (size_t i = 0; i < GRADIENTS; i++) {
        values[i] = (float)(i << self->rank);
    }
    device_copy(self, own->gradients, values, sizeof values);
    *members = 1;
    const rumor_reduce_part parts[] = {{RUMOR_SUM_HOST_DOUBLES, members, 1},
                                       {RUMOR_SUM_FLOATS, own->gradients, GRADIENTS}};
    rumor_ticket ticket = 0;
    MUST(rumor_link_allreduce(self->link, 1, own->group, parts, 2, NULL, &ticket, &self->err));
    assert_true(rumor_link_await_stream(self->link, ticket, PATIENCE_MS));
    return ticket;
}

static void sum_gradients(member *self, const node *own)
{
    double members = 0;
    float values[GRADIENTS];
    await_ticket(self, post_sum(self, own, &members), RUMOR_OK);
    device_copy(self, values, own->gradients, sizeof values);
    assert_true(members == own->group->size);
    for (size_t i = 0; i < GRADIENTS; i++) {
        assert_true(values[i] == (float)(i * self->group));
    }
}

static void a_group_uses_nccls_own_collectives(member *self)
{
    node own;
    enter_groups(self, &own, EVEN_BYTES);
    int before = standin()->collectives;
    sum_gradients(self, &own);
    assert_int_equal(standin()->collectives, before + 2);
    finish_round(self, &own, 1, post_round(self, &own, 1));
    assert_int_equal(standin()->collectives, before + 3);
}

static void so_do_replicas_that_share_all_gradients(member *self)
{
    node own;
    self->is_in_lock_step = true;
    enter_groups(self, &own, EVEN_BYTES);
    int before = standin()->collectives;
    sum_gradients(self, &own);
    assert_int_equal(standin()->collectives, before + 2);
}

/* The second group posts its round only when the first has taken two steps. */
static void gradients_overtake_a_round_in_flight(member *self)
{
    node own;
    enter_groups(self, &own, EVEN_BYTES);
    bool is_early = self->rank < own.partner;
    rumor_ticket ticket = 0;
    if (is_early) {
        ticket = post_round(self, &own, 1);
        sum_gradients(self, &own);
        sum_gradients(self, &own);
        assert_int_equal(rumor_link_wait(self->link, ticket, 0, NULL), RUMOR_TIMEOUT);
    }
    cluster_meet(self);
    finish_round(self, &own, 1, is_early ? ticket : post_round(self, &own, 1));
}

/* Rank 0 waits for the round first, so rank 1 may not leave the all-gather for later. */
static void one_member_that_waits_for_the_round_keeps_the_order(member *self)
{
    node own;
    double members = 0;
    enter_groups(self, &own, EVEN_BYTES);
    rumor_ticket ticket = self->rank < 2 ? post_round(self, &own, 1) : 0;
    rumor_ticket sum = self->rank == 1 ? post_sum(self, &own, &members) : 0;
    assert_int_equal(rumor_link_wait(self->link, sum, 20, NULL), sum ? RUMOR_TIMEOUT : RUMOR_OK);
    cluster_meet(self);
    finish_round(self, &own, 1, ticket ? ticket : post_round(self, &own, 1));
    await_ticket(self, sum ? sum : post_sum(self, &own, &members), RUMOR_OK);
    assert_true(members == 2);
}

/* On a GPU that runs one kernel at a time, ranks that launch in different orders hang. */
static void race(member *self, size_t bytes)
{
    node own;
    uint64_t seed = self->rank;
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 1);
    enter_groups(self, &own, bytes);
    for (uint32_t round = 1; round <= 40; round++) {
        usleep((useconds_t)rumor_random_below(&seed, 3000));
        rumor_ticket ticket = post_round(self, &own, round);
        usleep((useconds_t)rumor_random_below(&seed, 1500));
        sum_gradients(self, &own);
        finish_round(self, &own, round, ticket);
    }
}

static void all_launch_in_one_order_whenever_rounds_end(member *self)
{
    race(self, EVEN_BYTES);
}

static void so_they_do_with_slices_of_unequal_size(member *self)
{
    race(self, EVEN_BYTES + 1);
}

static void *free_memory(void *argument)
{
    member *self = argument;
    self->device.ops->release(&self->device, device_allocate(self, 1));
    return NULL;
}

/* The round never ends, and another thread's cudaFree holds up every CUDA call behind it: the
 * launch of the all-reduce too, if it comes first. */
static void both_communicators_are_aborted_while_the_gpu_is_stuck(member *self)
{
    node own;
    double members = 0;
    enter_groups(self, &own, EVEN_BYTES);
    cluster_meet(self);
    if (self->rank >= 2) {
        cluster_freeze(self);
    }
    rumor_ticket ticket = post_round(self, &own, 1);
    sum_gradients(self, &own);
    rumor_ticket sum = post_sum(self, &own, &members);
    pthread_t other;
    assert_int_equal(pthread_create(&other, NULL, free_memory, self), 0);
    assert_int_equal(rumor_link_wait(self->link, ticket, 20, NULL), RUMOR_TIMEOUT);
    cluster_meet(self);

    rumor_link_reset(self->link, 0);
    await_ticket(self, ticket, RUMOR_INTERRUPTED);
    assert_int_not_equal(rumor_link_wait(self->link, sum, 0, NULL), RUMOR_TIMEOUT);
    pthread_join(other, NULL);
    cluster_enter(self, 2, 0x3);
    pass_around(self, 0x3, 64);
}

/* As in test_nccl.c: rank 0's kernel runs on while it aborts, and lets rank 1's end. */
static void a_groups_sum_with_an_aborting_member_does_not_count(member *self)
{
    node own;
    double members = 0;
    enter_groups(self, &own, EVEN_BYTES);
    cluster_meet(self);
    rumor_ticket sum = 0;
    if (self->rank == 0) {
        int launches = standin()->launches;
        sum = post_sum(self, &own, &members);
        while (standin()->launches == launches) {
            usleep(500);
        }
        standin()->holds_abort = true;
        standin()->reports_error = true;
        cluster_await(self, RUMOR_LINK_FAILED);
    }
    cluster_meet(self);
    if (self->rank == 1) {
        sum = post_sum(self, &own, &members);
        while (rumor_link_total_sent(self->link) == 0) {
            usleep(500);
        }
        assert_int_equal(rumor_link_wait(self->link, sum, 50, NULL), RUMOR_TIMEOUT);
        rumor_link_reset(self->link, 0);
    }
    cluster_meet(self);
    standin()->holds_abort = false;
    await_ticket(self, sum, sum ? RUMOR_INTERRUPTED : RUMOR_OK);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_RANKS(a_group_uses_nccls_own_collectives, 6),
        ON_RANKS(so_do_replicas_that_share_all_gradients, 4),
        ON_RANKS(gradients_overtake_a_round_in_flight, 8),
        ON_RANKS(one_member_that_waits_for_the_round_keeps_the_order, 4),
        ON_RANKS(all_launch_in_one_order_whenever_rounds_end, 6),
        ON_RANKS(so_they_do_with_slices_of_unequal_size, 4),
        ON_RANKS(both_communicators_are_aborted_while_the_gpu_is_stuck, 4),
        ON_RANKS(a_groups_sum_with_an_aborting_member_does_not_count, 4),
    };
    cluster_use("standin");
    return cmocka_run_group_tests(tests, NULL, NULL);
}
