/* The contract of worker/link/link.h, on every backend: transfers, collectives and epochs. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "common/random.h"
#include "common/split.h"
#include "tests/unit/link/traffic.h"

/* More than sockets or NCCL can buffer. */
enum { LARGE_BYTES = 16 << 20 };

static void transfers_of_any_size_arrive(member *self)
{
    static const size_t sizes[] = {0, 1, 17, 65536, 800 * 1000 + 1, 5 << 20};
    cluster_enter(self, 1, EVERYONE);
    uint64_t total = 0;
    for (size_t i = 0; i < RUMOR_COUNT(sizes); i++) {
        pass_around(self, EVERYONE, sizes[i]);
        total += sizes[i];
    }
    uint64_t sent = 0;
    uint64_t received = 0;
    rumor_link_traffic(self->link, (self->rank + 1) % self->size, &sent, &received);
    assert_int_equal(sent, total);
    assert_int_equal(received, 0);
    rumor_link_traffic(self->link, (self->rank + 2) % self->size, &sent, &received);
    assert_true(sent == 0 && received == total);
    assert_int_equal(rumor_link_total_sent(self->link), total);
}

static void host_and_device_buffers_share_a_batch(member *self)
{
    enum { SMALL = 5, MEDIUM = 1001, BIG = (2 << 20) + 1 };
    static char small[2][SMALL];
    static char big[2][BIG];
    cluster_enter(self, 1, EVERYONE);
    char *medium = device_allocate(self, 2 * (size_t)MEDIUM);
    uint32_t peer = 1 - self->rank;
    rumor_transfer batch[] = {
        send_to(peer, small[0], SMALL), receive_from(peer, small[1], SMALL),
        send_to(peer, medium, MEDIUM),  receive_from(peer, medium + MEDIUM, MEDIUM),
        send_to(peer, big[0], BIG),     receive_from(peer, big[1], BIG),
    };
    for (size_t i = 0; i < RUMOR_COUNT(batch); i += 2) {
        batch[i].on_host = batch[i + 1].on_host = batch[i].bytes != MEDIUM;
        pattern_write(self, batch[i].data, batch[i].bytes, i + self->rank);
    }
    await_ticket(self, post(self, batch, RUMOR_COUNT(batch)), RUMOR_OK);
    for (size_t i = 0; i < RUMOR_COUNT(batch); i += 2) {
        pattern_check(self, batch[i].data, batch[i].bytes, i + self->rank);
        pattern_check(self, batch[i + 1].data, batch[i].bytes, i + peer);
    }
    device_release(self, medium);
}

static void transfers_pair_up_in_order_however_they_are_batched(member *self)
{
    enum { COUNT = 100, BYTES = 300 };
    cluster_enter(self, 1, EVERYONE);
    char *memory = device_allocate(self, (size_t)COUNT * BYTES);
    rumor_transfer transfers[COUNT];
    rumor_ticket tickets[COUNT] = {0};
    if (self->rank == 0) {
        pattern_write(self, memory, (size_t)COUNT * BYTES, 5);
        for (size_t i = 0; i < COUNT; i++) {
            transfers[i] = send_to(1, memory + i * BYTES, BYTES);
        }
        tickets[0] = post(self, transfers, COUNT);
    } else {
        for (size_t i = 0; i < COUNT; i++) {
            tickets[i] = post_one(self, receive_from(0, memory + i * BYTES, BYTES));
        }
    }
    for (size_t i = 2 * (size_t)COUNT; i-- > 0;) {
        await_ticket(self, tickets[i / 2], RUMOR_OK);
    }
    pattern_check(self, memory, (size_t)COUNT * BYTES, 5);
    device_release(self, memory);
}

static void a_batch_waits_for_the_callers_stream(member *self)
{
    enum { BYTES = 1 << 20, DELAYS = 50 };
    cluster_enter(self, 1, EVERYONE);
    rumor_device *device = &self->device;
    char *source = device_allocate(self, BYTES);
    char *wire = device_allocate(self, BYTES);
    pattern_write(self, source, BYTES, 9);
    void *stream = NULL;
    MUST(device->ops->create_stream(device, &stream, &self->err));
    for (int i = 0; i < DELAYS; i++) {
        MUST(device->ops->zero(device, wire, BYTES, stream, &self->err));
    }
    if (self->rank == 0) {
        MUST(device->ops->copy(device, wire, source, BYTES, stream, &self->err));
    }
    rumor_transfer transfer = {1 - self->rank, self->rank == 0, false, wire, BYTES};
    rumor_ticket ticket = 0;
    MUST(rumor_link_post(self->link, 1, &transfer, 1, stream, &ticket, &self->err));
    await_ticket(self, ticket, RUMOR_OK);
    MUST(device->ops->synchronize(device, stream, &self->err));
    pattern_check(self, wire, BYTES, 9);
    device->ops->destroy_stream(device, stream);
    device_release(self, source);
    device_release(self, wire);
}

/* Of very different sizes, so that the order of a sum shows in its bits. */
static float addend(uint32_t rank, size_t i)
{
    uint64_t seed = i * MAX_RANKS + rank;
    return (float)ldexp(rumor_random_unit(&seed), (int)rumor_random_below(&seed, 12));
}

/* Returns a digest of the sum's bits. */
static uint64_t check_sum(member *self, unsigned ranks, const float *found, size_t count)
{
    uint64_t digest = 0;
    for (size_t i = 0; i < count; i++) {
        double expected = 0;
        for (uint32_t rank = 0; rank < self->size; rank++) {
            expected += ranks >> rank & 1U ? addend(rank, i) : 0;
        }
        if (!(fabs(found[i] - expected) <= 1e-6 * expected)) {
            FAIL("element %zu of %zu is %.9g, not %.9g", i, count, found[i], expected);
        }
        uint32_t bits = 0;
        memcpy(&bits, &found[i], sizeof bits);
        digest = digest * 1000003 + bits;
    }
    return digest;
}

static uint64_t reduce_once(member *self, unsigned ranks, size_t count)
{
    team_storage storage;
    const Rumor__V1__Team *team = cluster_team(self, ranks, &storage);
    float *values = calloc(count + 1, sizeof *values);
    assert_non_null(values);
    for (size_t i = 0; i < count; i++) {
        values[i] = addend(self->rank, i);
    }
    values[count] = -1;
    float *memory = device_allocate(self, (count + 1) * sizeof *values);
    device_copy(self, memory, values, (count + 1) * sizeof *values);
    double sums[2] = {1, 1U << self->rank};
    double maxima[3] = {team->index, -(double)team->index, team->index + 1 < team->size ? NAN : 4};
    const rumor_reduce_part parts[] = {{RUMOR_SUM_HOST_DOUBLES, sums, 2},
                                       {RUMOR_SUM_FLOATS, memory, count},
                                       {RUMOR_MAX_HOST_DOUBLES, maxima, 3}};
    rumor_ticket ticket = 0;
    MUST(rumor_link_allreduce(self->link, self->epoch, team, parts, 3, NULL, &ticket, &self->err));
    await_ticket(self, ticket, RUMOR_OK);

    assert_true(sums[0] == team->size && sums[1] == (ranks & ((1U << self->size) - 1)));
    assert_true(maxima[0] == team->size - 1 && maxima[1] == 0 && maxima[2] == 4);
    device_copy(self, values, memory, (count + 1) * sizeof *values);
    assert_true(values[count] == -1);
    uint64_t digest = check_sum(self, ranks, values, count);
    device_release(self, memory);
    free(values);
    return digest;
}

/* The ranks from `first` on: every size of team, up to the whole epoch. */
static unsigned from_rank(uint32_t first)
{
    return (unsigned)EVERYONE << first;
}

static void allreduce_gives_everyone_the_same_bits(member *self)
{
    static const size_t counts[] = {0, 1, 3, 1000, 10007};
    uint64_t *digests = cluster_shared();
    cluster_enter(self, 1, EVERYONE);
    for (uint32_t first = 0; first < self->size; first++) {
        for (size_t i = 0; i < RUMOR_COUNT(counts); i++, digests += MAX_RANKS) {
            if (self->rank >= first) {
                digests[self->rank] = reduce_once(self, from_rank(first), counts[i]);
                assert_int_equal(reduce_once(self, from_rank(first), counts[i]),
                                 digests[self->rank]);
            }
            cluster_meet(self);
            assert_true(self->rank < first || digests[self->rank] == digests[first]);
        }
    }
}

static void allreduce_moves_the_least_bytes(member *self)
{
    enum { SHARE = 1000 };
    cluster_enter(self, 1, EVERYONE);
    team_storage storage;
    size_t count = (size_t)SHARE * self->size;
    rumor_reduce_part part = {RUMOR_SUM_FLOATS, device_allocate(self, count * 4), count};
    rumor_ticket ticket = 0;
    MUST(rumor_link_allreduce(self->link, 1, cluster_team(self, EVERYONE, &storage), &part, 1, NULL,
                              &ticket, &self->err));
    await_ticket(self, ticket, RUMOR_OK);
    assert_int_equal(rumor_link_total_sent(self->link), 2 * (count - SHARE) * sizeof(float));
    device_release(self, part.data);
}

static void gather_once(member *self, unsigned ranks, size_t count)
{
    enum { ELEMENT_BYTES = 2 };
    team_storage storage;
    const Rumor__V1__Team *team = cluster_team(self, ranks, &storage);
    char *memory = device_allocate(self, count * ELEMENT_BYTES);
    pattern_write(self, memory + rumor_split_begin(count, team->size, team->index) * ELEMENT_BYTES,
                  rumor_split_count(count, team->size, team->index) * ELEMENT_BYTES, team->index);
    rumor_ticket ticket = 0;
    MUST(rumor_link_allgather(self->link, self->epoch, team, memory, count, ELEMENT_BYTES, NULL,
                              &ticket, &self->err));
    await_ticket(self, ticket, RUMOR_OK);
    for (uint32_t i = 0; i < team->size; i++) {
        pattern_check(self, memory + rumor_split_begin(count, team->size, i) * ELEMENT_BYTES,
                      rumor_split_count(count, team->size, i) * ELEMENT_BYTES, i);
    }
    device_release(self, memory);
}

static void allgather_hands_every_part_to_everyone(member *self)
{
    static const size_t counts[] = {0, 2, 420, 10007};
    cluster_enter(self, 1, EVERYONE);
    for (uint32_t first = 0; first <= self->rank; first++) {
        for (size_t i = 0; i < RUMOR_COUNT(counts); i++) {
            gather_once(self, from_rank(first), counts[i]);
        }
    }
}

static void a_groups_collectives_work_in_each_epoch(member *self)
{
    self->group = self->rank < 3 ? 0x7 : 0x18;
    for (uint32_t epoch = 1; epoch <= 2; epoch++) {
        cluster_enter(self, epoch, EVERYONE);
        reduce_once(self, self->group, 10007);
        gather_once(self, self->group, 420);
        gather_once(self, self->group, 10007);
        reduce_once(self, EVERYONE, 10);
        cluster_meet(self);
    }
}

/* Each batch uses what the one before it leaves, and only the last is waited for. */
static void a_collective_comes_between_its_neighbours(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    float values[3] = {(float)self->rank + 1, 0, 0};
    float *memory = device_allocate(self, sizeof values);
    device_copy(self, memory, values, sizeof values);
    uint32_t next = (self->rank + 1) % self->size;
    uint32_t before = (self->rank + self->size - 1) % self->size;
    post(self, (rumor_transfer[]){send_to(next, memory, 4), receive_from(before, memory + 1, 4)},
         2);
    team_storage storage;
    rumor_ticket ticket = 0;
    MUST(rumor_link_allreduce(self->link, 1, cluster_team(self, EVERYONE, &storage),
                              &(rumor_reduce_part){RUMOR_SUM_FLOATS, memory + 1, 1}, 1, NULL,
                              &ticket, &self->err));
    const rumor_transfer last[] = {send_to(next, memory + 1, 4),
                                   receive_from(before, memory + 2, 4)};
    await_ticket(self, post(self, last, 2), RUMOR_OK);
    assert_int_equal(rumor_link_wait(self->link, ticket, 0, NULL), RUMOR_OK);
    device_copy(self, values, memory, sizeof values);
    assert_true(2 * values[2] == (float)(self->size * (self->size + 1)));
    device_release(self, memory);
}

static void a_lone_member_is_up_by_itself(member *self)
{
    cluster_enter(self, 1, 1U << self->rank);
    reduce_once(self, 1U << self->rank, 5);
    await_ticket(self, post(self, NULL, 0), RUMOR_OK);
    assert_int_equal(rumor_link_total_sent(self->link), 0);
}

static void what_cannot_be_posted_is_refused(member *self)
{
    rumor_ticket ticket = 0;
    team_storage storage;
    rumor_transfer transfer = send_to(1 - self->rank, NULL, 0);
    cluster_prepare(self, 2, EVERYONE);
    assert_int_equal(rumor_link_post(self->link, 2, &transfer, 1, NULL, &ticket, NULL),
                     RUMOR_INTERRUPTED);
    cluster_open(self, EVERYONE);
    cluster_await(self, RUMOR_LINK_UP);
    assert_int_equal(rumor_link_post(self->link, 1, &transfer, 1, NULL, &ticket, NULL),
                     RUMOR_INTERRUPTED);
    transfer.peer = 7;
    assert_int_equal(rumor_link_post(self->link, 2, &transfer, 1, NULL, &ticket, &self->err),
                     RUMOR_INVALID);
    assert_mentions(self->err.message, "rank 7 is no peer");

    const Rumor__V1__Team *team = cluster_team(self, EVERYONE, &storage);
    const rumor_reduce_part parts[9] = {0};
    assert_int_equal(rumor_link_allreduce(self->link, 2, team, parts, 9, NULL, &ticket, NULL),
                     RUMOR_INVALID);
    MUST(rumor_link_allreduce(self->link, 2, team, parts, 8, NULL, &ticket, &self->err));
    await_ticket(self, ticket, RUMOR_OK);
    storage.ahead[0] = 7;
    assert_int_equal(rumor_link_allreduce(self->link, 2, team, parts, 1, NULL, &ticket, NULL),
                     RUMOR_INVALID);
    storage.team.size = 3;
    assert_int_equal(rumor_link_allgather(self->link, 2, team, NULL, 0, 1, NULL, &ticket, NULL),
                     RUMOR_INVALID);
    assert_int_equal(ticket, 0);
    pass_around(self, EVERYONE, 10);
}

static void a_wait_names_the_late_peer(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    void *memory = device_allocate(self, 8);
    rumor_ticket ticket = 0;
    if (self->rank == 0) {
        ticket = post_one(self, receive_from(2, memory, 8));
        for (int32_t pending = RUMOR_NO_RANK; pending != 2;) {
            assert_int_equal(pending, RUMOR_NO_RANK);
            assert_int_equal(rumor_link_wait(self->link, ticket, 5, &pending), RUMOR_TIMEOUT);
        }
    }
    cluster_meet(self);
    if (self->rank == 2) {
        ticket = post_one(self, send_to(0, memory, 8));
    }
    await_ticket(self, ticket, RUMOR_OK);
    device_release(self, memory);
}

/* The others are in a collective that waits for the last rank when it goes. */
static void lose_last_rank(member *self, void (*go)(member *self))
{
    enum { COUNT = 1 << 18 };
    cluster_enter(self, 1, EVERYONE);
    pass_around(self, EVERYONE, 1000);
    team_storage storage;
    rumor_reduce_part part = {RUMOR_SUM_FLOATS, device_allocate(self, COUNT * sizeof(float)),
                              COUNT};
    rumor_ticket ticket = 0;
    if (self->rank + 1 < self->size) {
        MUST(rumor_link_allreduce(self->link, 1, cluster_team(self, EVERYONE, &storage), &part, 1,
                                  NULL, &ticket, &self->err));
        assert_int_equal(rumor_link_wait(self->link, ticket, 20, NULL), RUMOR_TIMEOUT);
    }
    cluster_meet(self);
    if (self->rank + 1 == self->size) {
        go(self);
    }
    cluster_meet(self);

    unsigned survivors = (1U << (self->size - 1)) - 1;
    rumor_link_reset(self->link, 0);
    await_ticket(self, ticket, RUMOR_INTERRUPTED);
    device_release(self, part.data);
    cluster_enter(self, 2, survivors);
    pass_around(self, survivors, 100000);
    reduce_once(self, survivors, 100);
    await_ticket(self, ticket, RUMOR_INTERRUPTED);
}

static void survivors_go_on_after_a_kill(member *self)
{
    lose_last_rank(self, cluster_die);
}

static void survivors_go_on_after_a_freeze(member *self)
{
    lose_last_rank(self, cluster_freeze);
}

static void a_member_leaves_and_comes_back(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    pass_around(self, EVERYONE, 1000);
    cluster_meet(self);
    if (self->rank != 0) {
        cluster_enter(self, 2, from_rank(1));
        pass_around(self, from_rank(1), 200);
    }
    cluster_meet(self);
    cluster_enter(self, 3, EVERYONE);
    pass_around(self, EVERYONE, 30);
    uint64_t sent = 0;
    uint64_t received = 0;
    rumor_link_traffic(self->link, (self->rank + 1) % self->size, &sent, &received);
    assert_int_equal(sent, 30);
    assert_int_equal(rumor_link_total_sent(self->link), self->rank == 0 ? 1030 : 1230);
}

static void a_peer_that_never_answers_is_named_in_time(member *self)
{
    self->options.timeout_ms = 200;
    cluster_prepare(self, 1, EVERYONE);
    if (self->rank == 0) {
        cluster_open(self, EVERYONE);
        rumor_link_state state = cluster_await(self, RUMOR_LINK_FAILED);
        assert_int_equal(state.failure.code, RUMOR_TIMEOUT);
        assert_int_equal(state.failed_peer, 1);
        assert_mentions(state.failure.message, "rank 1 at 127.0.0.1");
    }
}

static void an_epoch_can_be_abandoned_while_it_opens(member *self)
{
    for (uint32_t epoch = 1; epoch <= self->size; epoch++) {
        cluster_prepare(self, epoch, EVERYONE);
        if (self->rank + 1 != epoch) {
            cluster_open(self, EVERYONE);
        }
        cluster_meet(self);
    }
    cluster_enter(self, self->size + 1, EVERYONE);
    pass_around(self, EVERYONE, 1000);
}

static void destroying_a_link_lets_go_of_its_buffers(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    void *memory = device_allocate(self, LARGE_BYTES);
    rumor_ticket ticket = post_one(self, send_to(1 - self->rank, memory, LARGE_BYTES));
    assert_int_equal(rumor_link_wait(self->link, ticket, 20, NULL), RUMOR_TIMEOUT);
    cluster_meet(self);
    rumor_link_destroy(self->link);
    self->link = NULL;
    device_release(self, memory);
}

typedef struct {
    rumor_device device;
    void *to, *from;
    size_t bytes;
    _Atomic int runs;
} relay;

static rumor_status copy_for_relay(void *context, void *stream, rumor_error *err)
{
    relay *own = context;
    own->runs++;
    return own->device.ops->copy(&own->device, own->to, own->from, own->bytes, stream, err);
}

static rumor_ticket post_relayed(member *self, relay *own, const rumor_transfer transfers[2])
{
    rumor_ticket ticket = 0;
    MUST(rumor_link_post_prepared(self->link, self->epoch, (rumor_preparation){copy_for_relay, own},
                                  transfers, 2, NULL, &ticket, &self->err));
    return ticket;
}

static void a_preparation_passes_on_what_earlier_postings_brought(member *self)
{
    enum { BYTES = 3 << 20 };
    cluster_enter(self, 1, EVERYONE);
    uint32_t next = (self->rank + 1) % self->size;
    uint32_t before = (self->rank + self->size - 1) % self->size;
    char *first = device_allocate(self, 3 * (size_t)BYTES);
    relay own = {self->device, first + 2 * (size_t)BYTES, first + BYTES, BYTES, 0};
    pattern_write(self, first, BYTES, self->rank);
    const rumor_transfer once[] = {send_to(next, first, BYTES),
                                   receive_from(before, own.from, BYTES)};
    const rumor_transfer again[] = {send_to(next, own.to, BYTES),
                                    receive_from(before, first, BYTES)};
    post(self, once, 2);
    await_ticket(self, post_relayed(self, &own, again), RUMOR_OK);
    pattern_check(self, first, BYTES, next);
    cluster_meet(self);

    /* Behind a posting that never ends, it is never run. */
    post_one(self, receive_from(before, own.from, BYTES));
    rumor_ticket ticket = 0;
    if (self->rank == 0) {
        ticket = post_relayed(self, &own, again);
        assert_int_equal(rumor_link_wait(self->link, ticket, 20, NULL), RUMOR_TIMEOUT);
    }
    cluster_meet(self);
    cluster_enter(self, 2, EVERYONE);
    await_ticket(self, ticket, ticket ? RUMOR_INTERRUPTED : RUMOR_OK);
    assert_int_equal(own.runs, 1);
    device_release(self, first);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_RANKS(transfers_of_any_size_arrive, 3),
        ON_RANKS(host_and_device_buffers_share_a_batch, 2),
        ON_RANKS(transfers_pair_up_in_order_however_they_are_batched, 2),
        ON_RANKS(a_batch_waits_for_the_callers_stream, 2),
        ON_RANKS(allreduce_gives_everyone_the_same_bits, 7),
        ON_RANKS(allreduce_moves_the_least_bytes, 5),
        ON_RANKS(allgather_hands_every_part_to_everyone, 6),
        ON_RANKS(a_groups_collectives_work_in_each_epoch, 5),
        ON_RANKS(a_collective_comes_between_its_neighbours, 3),
        ON_RANKS(a_preparation_passes_on_what_earlier_postings_brought, 3),
        ON_RANKS(a_lone_member_is_up_by_itself, 1),
        ON_RANKS(what_cannot_be_posted_is_refused, 2),
        ON_RANKS(a_wait_names_the_late_peer, 3),
        ON_RANKS(survivors_go_on_after_a_kill, 4),
        ON_RANKS(survivors_go_on_after_a_freeze, 4),
        ON_RANKS(a_member_leaves_and_comes_back, 3),
        ON_RANKS(a_peer_that_never_answers_is_named_in_time, 2),
        ON_RANKS(an_epoch_can_be_abandoned_while_it_opens, 3),
        ON_RANKS(destroying_a_link_lets_go_of_its_buffers, 2),
    };
    return cluster_run_contract(getenv("RUMOR_TEST_DEVICE"), tests, RUMOR_COUNT(tests));
}
