/* Links whose ranks share a machine. test_link.c runs over shared memory too. */
#include <glob.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "common/files.h"
#include "common/random.h"
#include "tests/unit/link/traffic.h"
#include "worker/transport/shm/region.h"

enum { RING_BYTES = RUMOR_MOST_RING_BYTES, LARGE_BYTES = 3 * RING_BYTES + 5, SMALL_BYTES = 100 };

static bool is_shared_with(member *self, uint32_t peer)
{
    return rumor_link_route(self->link, peer) == RUMOR__V1__PEER_ROUTE__PEER_ROUTE_SHM;
}

static size_t count_regions(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    assert_non_null(maps);
    size_t count = 0;
    for (char line[512]; fgets(line, sizeof line, maps);) {
        count += strstr(line, "/memfd:rumor") != NULL;
    }
    fclose(maps);
    return count;
}

static void only_ranks_of_one_machine_share_memory_and_only_for_an_epoch(member *self)
{
    static const uint64_t machines[] = {1, 1, 2, 0, 0};
    self->options.machine = machines[self->rank];
    for (uint32_t epoch = 1; epoch <= 2; epoch++) {
        cluster_enter(self, epoch, EVERYONE);
        for (uint32_t peer = 0; peer < self->size; peer++) {
            assert_int_equal(is_shared_with(self, peer), self->rank + peer == 1);
        }
        assert_int_equal(count_regions(), self->rank < 2 ? 2 : 0);
        pass_around(self, EVERYONE, LARGE_BYTES);
        cluster_meet(self);
    }
    cluster_prepare(self, 3, EVERYONE);
    assert_int_equal(count_regions(), 0);
}

static void many_exchanges_of_any_size_arrive(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    uint8_t *data = calloc(1, LARGE_BYTES);
    uint64_t seed = 5;
    for (unsigned i = 0; i < 600; i++) {
        size_t bytes = rumor_random_next(&seed) % (i % 10 == 0 ? LARGE_BYTES : 5000);
        rumor_transfer transfer = {1 - self->rank, i % 2 == self->rank, true, data, bytes};
        data[bytes / 2] = transfer.is_send ? (uint8_t)i : 0;
        await_ticket(self, i % 3 ? post_one(self, transfer) : post_background(self, transfer),
                     RUMOR_OK);
        assert_true(bytes == 0 || data[bytes / 2] == (uint8_t)i);
    }
    free(data);
}

static void the_background_waits_for_its_receive_and_holds_nothing_up(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    uint8_t data[SMALL_BYTES];
    rumor_transfer transfer = {1 - self->rank, self->rank == 0, true, data, sizeof data};
    pattern_write(self, data, sizeof data, self->rank);
    rumor_ticket ticket = self->rank == 0 ? post_background(self, transfer) : 0;
    pass_around(self, EVERYONE, LARGE_BYTES);
    if (self->rank == 0) {
        assert_int_equal(rumor_link_wait(self->link, ticket, 0, NULL), RUMOR_TIMEOUT);
    }
    cluster_meet(self);
    await_ticket(self, self->rank == 0 ? ticket : post_background(self, transfer), RUMOR_OK);
    pattern_check(self, data, sizeof data, 0);
}

/* Returns the process's id once all its threads have stopped. */
static pid_t await_stop(const _Atomic pid_t *pid)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task/*/stat", (int)*pid);
    for (bool runs = true; runs; usleep(1000)) {
        glob_t threads;
        assert_int_equal(glob(path, 0, NULL, &threads), 0);
        runs = false;
        for (size_t i = 0; i < threads.gl_pathc; i++) {
            char text[64] = {0};
            rumor_file_read_part(threads.gl_pathv[i], 0, sizeof text - 1, text, NULL);
            runs |= !strstr(text, ") T ");
        }
        globfree(&threads);
    }
    return *pid;
}

/* Rank 1 freezes with a ring's worth of a large transfer on its way, and rank 0 takes that much. */
static rumor_ticket receive_a_part(member *self, pid_t *sender)
{
    static uint8_t data[LARGE_BYTES];
    _Atomic pid_t *pids = cluster_shared();
    pids[self->rank] = getpid();
    cluster_enter(self, 1, EVERYONE);
    assert_true(is_shared_with(self, 1 - self->rank));
    if (self->rank == 1) {
        await_moved(self, post_one(self, send_to(0, data, LARGE_BYTES)), RING_BYTES - 64);
        cluster_freeze(self);
    }
    *sender = await_stop(&pids[1]);
    rumor_ticket ticket = post_one(self, receive_from(1, data, LARGE_BYTES));
    await_moved(self, ticket, RING_BYTES - 64);
    return ticket;
}

static void a_sender_that_is_killed_half_way_is_named(member *self)
{
    pid_t sender = 0;
    rumor_ticket ticket = receive_a_part(self, &sender);
    kill(sender, SIGKILL);
    await_ticket(self, ticket, RUMOR_INTERRUPTED);
    cluster_await_loss(self, 1, "closed");
}

static void a_sender_that_freezes_half_way_is_waited_for_until_the_reset(member *self)
{
    pid_t sender = 0;
    rumor_ticket ticket = receive_a_part(self, &sender);
    int32_t pending = RUMOR_NO_RANK;
    clock_t before = clock();
    assert_int_equal(rumor_link_wait(self->link, ticket, 200, &pending), RUMOR_TIMEOUT);
    assert_int_equal(pending, 1);
    assert_true(clock() - before < CLOCKS_PER_SEC / 50); /* it does not spin */
    cluster_enter(self, 2, 1U);
    await_ticket(self, ticket, RUMOR_INTERRUPTED);
}

static void a_receiver_that_dies_half_way_is_named(member *self)
{
    static uint8_t data[LARGE_BYTES];
    cluster_enter(self, 1, EVERYONE);
    rumor_ticket ticket = self->rank == 1 ? post_one(self, send_to(0, data, LARGE_BYTES)) : 0;
    await_moved(self, ticket, self->rank == 1 ? RING_BYTES - 64 : 0);
    cluster_meet(self);
    if (self->rank == 0) {
        cluster_die(self);
    }
    await_ticket(self, ticket, RUMOR_INTERRUPTED);
    cluster_await_loss(self, 0, "closed");
}

/* The receiver is stopped meanwhile, so it learns of the bytes and of the leaving at once. */
static void what_a_peer_sent_before_it_left_arrives(member *self)
{
    _Atomic pid_t *pids = cluster_shared();
    pids[self->rank] = getpid();
    cluster_enter(self, 1, EVERYONE);
    uint32_t value = self->rank;
    rumor_transfer transfer = {1 - self->rank, self->rank == 1, true, &value, sizeof value};
    rumor_ticket ticket = self->rank == 0 ? post_one(self, transfer) : 0;
    if (self->rank == 0) {
        await_ticket(self, post_one(self, send_to(1, NULL, 0)), RUMOR_OK);
    }
    cluster_meet(self);
    if (self->rank == 1) {
        kill(pids[0], SIGSTOP);
        await_stop(&pids[0]);
        await_ticket(self, post_one(self, transfer), RUMOR_OK);
        rumor_link_destroy(self->link);
        self->link = NULL;
        kill(pids[0], SIGCONT);
        return;
    }
    await_ticket(self, ticket, RUMOR_OK);
    assert_int_equal(value, 1);
}

static void a_rank_that_can_make_no_region_uses_tls_at_both_ends(member *self)
{
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    if (self->rank == 1) {
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, usual.rlim_max});
    }
    cluster_enter(self, 1, EVERYONE);
    setrlimit(RLIMIT_FSIZE, &usual);
    for (uint32_t peer = 0; peer < self->size; peer++) {
        assert_int_equal(is_shared_with(self, peer), self->rank != 1 && peer + self->rank == 2);
    }
    assert_int_equal(count_regions(), self->rank == 1 ? 0 : 2);
    pass_around(self, EVERYONE, LARGE_BYTES);
}

static void a_rank_without_the_secret_gets_no_memory(member *self)
{
    static const uint8_t WRONG[] = "the secret of another job";
    if (self->rank == 1) {
        self->options.secret = WRONG;
        self->options.secret_size = sizeof WRONG;
    }
    self->options.timeout_ms = 300;
    cluster_prepare(self, 1, EVERYONE);
    cluster_open(self, EVERYONE);
    cluster_await(self, RUMOR_LINK_FAILED);
    assert_int_equal(count_regions(), 0);
}

static void the_route_has_a_rate_and_a_round_trip(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    pass_around(self, EVERYONE, LARGE_BYTES);
    while (rumor_link_speed(self->link, 1 - self->rank).bytes_per_second == 0) {
        usleep(1000);
    }
    assert_true(rumor_link_speed(self->link, 1 - self->rank).round_trip_seconds > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_RANKS(only_ranks_of_one_machine_share_memory_and_only_for_an_epoch, 5),
        ON_RANKS(many_exchanges_of_any_size_arrive, 2),
        ON_RANKS(the_background_waits_for_its_receive_and_holds_nothing_up, 2),
        ON_RANKS(a_sender_that_is_killed_half_way_is_named, 2),
        ON_RANKS(a_receiver_that_dies_half_way_is_named, 2),
        ON_RANKS(a_sender_that_freezes_half_way_is_waited_for_until_the_reset, 2),
        ON_RANKS(what_a_peer_sent_before_it_left_arrives, 2),
        ON_RANKS(a_rank_that_can_make_no_region_uses_tls_at_both_ends, 3),
        ON_RANKS(a_rank_without_the_secret_gets_no_memory, 2),
        ON_RANKS(the_route_has_a_rate_and_a_round_trip, 2),
    };
    cluster_use("shm");
    return cmocka_run_group_tests(tests, NULL, NULL);
}
