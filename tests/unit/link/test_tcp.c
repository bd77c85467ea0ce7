/* What is particular to the TCP transport: addresses, strangers, and dead or slow peers. */
#include <arpa/inet.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/macros.h"
#include "tests/unit/link/traffic.h"
#include "worker/transport/tcp/address.h"

enum { LARGE_BYTES = 32 << 20 };

static unsigned port_in(const char *address)
{
    return (unsigned)strtoul(strrchr(address, ':') + 1, NULL, 10);
}

static struct sockaddr_in loopback(unsigned port)
{
    return (struct sockaddr_in){.sin_family = AF_INET,
                                .sin_port = htons((uint16_t)port),
                                .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static int call_rank(const member *self, uint32_t rank)
{
    struct sockaddr_in address = loopback(port_in(cluster_address(self, rank)));
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
    return fd;
}

/* A port that this process holds, and on which nobody listens. */
static unsigned hold_port(int *fd)
{
    struct sockaddr_in address = loopback(0);
    socklen_t size = sizeof address;
    *fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(bind(*fd, (struct sockaddr *)&address, size), 0);
    assert_int_equal(getsockname(*fd, (struct sockaddr *)&address, &size), 0);
    return ntohs(address.sin_port);
}

static void assert_turned_away(int fd)
{
    char byte = 0;
    assert_int_equal(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, PATIENCE_MS), 1);
    assert_true(read(fd, &byte, 1) <= 0);
    close(fd);
}

static void names_and_both_families_are_reached(member *self)
{
    static const char *const hosts[] = {"127.0.0.1", "localhost", "::1", "[::1]"};
    static const char *const told[] = {"127.0.0.1:", "localhost:", "[::1]:", "[::1]:"};
    self->options.advertise = hosts[self->rank];
    cluster_enter(self, 1, EVERYONE);
    assert_mentions(cluster_address(self, self->rank), told[self->rank]);
    pass_around(self, EVERYONE, 1000);
}

static void ipv6_and_names_work(void **state)
{
    (void)state;
    struct sockaddr_in6 address = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    int fd = socket(AF_INET6, SOCK_STREAM, 0);
    bool has_ipv6 = bind(fd, (struct sockaddr *)&address, sizeof address) == 0;
    close(fd);
    if (!has_ipv6) {
        skip();
    }
    cluster_run(4, names_and_both_families_are_reached);
}

static void a_malformed_address_or_port_range_is_refused(member *self)
{
    static const char *const addresses[] = {":80",     "host:",    "host:0", "host:65536",
                                            "host:8x", "[::1",     "[::1]x", "[]:80",
                                            "a host",  "http://a", "a,",     "a,b,c,d,e,f,g,h,i"};
    static const char *const ranges[] = {"0", "x", "7500-", "7500-7499", "7500-65536", "1,2"};
    for (size_t i = 0; i < RUMOR_COUNT(addresses); i++) {
        self->options.advertise = addresses[i];
        assert_int_equal(rumor_link_create(&self->options, &self->link, &self->err), RUMOR_INVALID);
        assert_mentions(self->err.message, addresses[i]);
    }
    self->options.advertise = "127.0.0.1";
    for (size_t i = 0; i < RUMOR_COUNT(ranges); i++) {
        setenv("RUMOR_PORTS", ranges[i], 1);
        assert_int_equal(rumor_link_create(&self->options, &self->link, &self->err), RUMOR_INVALID);
        assert_mentions(self->err.message, "RUMOR_PORTS");
    }
}

static void the_first_free_port_of_the_range_is_taken(member *self)
{
    int held = -1;
    unsigned taken = hold_port(&held);
    char range[32];
    snprintf(range, sizeof range, "%u", taken);
    setenv("RUMOR_PORTS", range, 1);
    assert_int_equal(rumor_link_create(&self->options, &self->link, &self->err), RUMOR_UNAVAILABLE);
    assert_mentions(self->err.message, "RUMOR_PORTS");

    snprintf(range, sizeof range, "%u-%u", taken, taken + 100);
    setenv("RUMOR_PORTS", range, 1);
    cluster_enter(self, 1, EVERYONE);
    assert_in_range(port_in(cluster_address(self, 0)), taken + 1, taken + 100);
    close(held);
}

/* Ranks in `deaf` tell a port at which nobody listens, as if they were behind NAT. */
static void hide(member *self, unsigned deaf)
{
    static char wrong[32];
    int held = -1;
    snprintf(wrong, sizeof wrong, "127.0.0.1:%u", hold_port(&held));
    if (deaf >> self->rank & 1) {
        self->options.advertise = wrong;
    }
}

static void on_one_machine_a_refusal_is_not_waited_out(member *self)
{
    self->options.machine = 1;
    hide(self, 0x2);
    cluster_prepare(self, 1, EVERYONE);
    cluster_open(self, EVERYONE);
    if (self->rank == 0) {
        cluster_await_loss(self, 1, "cannot connect");
        cluster_await_loss(self, 1, "refused");
    }
}

static void either_end_may_be_the_one_that_cannot_be_called(member *self)
{
    hide(self, 0x2);
    for (uint32_t epoch = 1; epoch <= 2; epoch++) {
        cluster_enter(self, epoch, EVERYONE);
        pass_around(self, EVERYONE, 1000);
        cluster_meet(self);
    }
}

static void those_that_cannot_connect_are_listed_with_the_reason(member *self)
{
    self->options.timeout_ms = 3000;
    hide(self, 0xD);
    cluster_prepare(self, 1, EVERYONE);
    cluster_open(self, EVERYONE);
    if (self->rank == 1) {
        cluster_await(self, RUMOR_LINK_UP);
        return;
    }
    cluster_await_loss(self, self->rank == 0 ? 2 : 0, "(Connection refused)");
    rumor_unreached unreached = cluster_await(self, RUMOR_LINK_FAILED).unreached;
    const uint32_t others[] = {self->rank == 0 ? 2 : 0, self->rank == 3 ? 2 : 3};
    assert_int_equal(unreached.count, 2);
    assert_memory_equal(unreached.ranks, others, sizeof others);
}

/* The first address takes calls and says nothing, and the second refuses them. Both ranks then call
 * at about the same time, and rank 0 is reached twice. */
static void many_calls_end_in_one_connection(member *self)
{
    static char list[128];
    int silent = -1;
    int deaf = -1;
    unsigned silent_port = hold_port(&silent);
    assert_int_equal(listen(silent, 16), 0);
    snprintf(list, sizeof list, "127.0.0.1:%u, 127.0.0.1:%u,127.0.0.1,127.0.0.2", silent_port,
             hold_port(&deaf));
    self->options.advertise = self->rank == 0 ? "127.0.0.1,127.0.0.2" : list;
    cluster_prepare(self, 1, EVERYONE);
    cluster_meet(self);
    cluster_open(self, EVERYONE);
    cluster_await(self, RUMOR_LINK_UP);
    pass_around(self, EVERYONE, 300000);
    int fds[MAX_SOCKETS];
    assert_int_equal(cluster_sockets(fds), 3 + 2 * (self->size - 1));
}

static void another_jobs_worker_is_not_admitted(member *self)
{
    self->options.timeout_ms = 2000;
    self->options.secret_size -= 2 * (size_t)self->rank;
    cluster_prepare(self, 1, EVERYONE);
    cluster_meet(self);
    cluster_open(self, EVERYONE);
    if (self->rank == 0) {
        cluster_await_loss(self, 1, "does not know this job's secret");
    } else {
        cluster_await(self, RUMOR_LINK_FAILED);
    }
}

static void strangers_disturb_nothing(member *self)
{
    enum { SILENT = 100 }; /* more than the lobby holds */
    static const char request[] = "GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n";
    cluster_prepare(self, 1, EVERYONE);
    /* Rank 0's own call lies in the backlog behind some strangers and before others. */
    int strangers[2 * SILENT] = {0};
    for (size_t i = 0; self->rank == 0 && i < RUMOR_COUNT(strangers); i++) {
        if (i == SILENT) {
            cluster_open(self, EVERYONE);
        }
        strangers[i] = call_rank(self, 1);
        size_t length = i % 10 == 0 ? sizeof request : i % 3;
        assert_int_equal(write(strangers[i], request, length), length);
    }
    cluster_meet(self);
    cluster_open(self, EVERYONE);
    cluster_await(self, RUMOR_LINK_UP);
    for (size_t i = 0; self->rank == 0 && i < RUMOR_COUNT(strangers); i++) {
        assert_turned_away(strangers[i]);
    }
    pass_around(self, EVERYONE, 1000);
}

static void a_size_that_differs_fails_the_link(member *self)
{
    char bytes[101] = {0};
    cluster_enter(self, 1, EVERYONE);
    if (self->rank == 0) {
        memset(bytes, 1, sizeof bytes);
        post_one(self, send_to(1, bytes, 101));
        cluster_await_loss(self, 1, "closed the connection");
    } else {
        await_ticket(self, post_one(self, receive_from(0, bytes, 100)), RUMOR_INTERRUPTED);
        cluster_await_loss(self, 0, "sent 101 bytes where 100 were expected");
        assert_int_equal(bytes[100], 0);
    }
}

static void a_later_batch_overtakes_one_that_waits(member *self)
{
    char late = 0;
    cluster_enter(self, 1, EVERYONE);
    rumor_ticket ticket = self->rank == 0 ? post_one(self, receive_from(2, &late, 1)) : 0;
    if (self->rank < 2) {
        pass_around(self, 0x3, 1000);
    }
    cluster_meet(self);
    await_ticket(self, self->rank == 2 ? post_one(self, send_to(0, &late, 1)) : ticket, RUMOR_OK);
}

/* Rank 2 dies with more sent to rank 0 than that has room for; rank 1 has nothing to do with it. */
static void a_death_is_noticed_while_idle_and_blamed_on_the_dead(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    cluster_meet(self);
    if (self->rank == 2) {
        void *memory = device_allocate(self, LARGE_BYTES);
        rumor_ticket ticket = post_one(self, send_to(0, memory, LARGE_BYTES));
        assert_int_equal(rumor_link_wait(self->link, ticket, 50, NULL), RUMOR_TIMEOUT);
        cluster_die(self);
    }
    cluster_await_loss(self, 2, "closed the connection");
}

static void a_lost_peer_is_named_by_the_address_in_use(member *self)
{
    /* Only the second is listened on. */
    cluster_prepare(self, 1, EVERYONE);
    char used[RUMOR_TARGET_BYTES];
    snprintf(used, sizeof used, "%.50s", cluster_address(self, 1));
    cluster_meet(self);
    if (self->rank == 1) {
        snprintf(cluster_address(self, 1), RUMOR_ADDRESS_BYTES, "127.0.0.2%s %s", strchr(used, ':'),
                 used);
    }
    cluster_meet(self);
    cluster_open(self, EVERYONE);
    cluster_await(self, RUMOR_LINK_UP);
    cluster_meet(self);
    if (self->rank == 1) {
        cluster_die(self);
    }
    rumor_link_state state = cluster_await(self, RUMOR_LINK_FAILED);
    assert_mentions(state.failure.message, used);
    assert_null(strstr(state.failure.message, "127.0.0.2"));
}

static void a_forked_child_does_not_hide_a_death(member *self)
{
    int *released = cluster_shared();
    cluster_enter(self, 1, EVERYONE);
    cluster_meet(self);
    if (self->rank == 0) {
        cluster_await_loss(self, 1, "closed the connection");
        __atomic_store_n(released, 1, __ATOMIC_SEQ_CST);
        return;
    }
    if (fork() == 0) {
        alarm(3 * PATIENCE_MS / 1000);
        rumor_link_destroy(self->link);
        while (!__atomic_load_n(released, __ATOMIC_SEQ_CST)) {
            usleep(1000);
        }
        _exit(0);
    }
    cluster_die(self);
}

/* Three pairs wait side by side: 0 is cut off from 1 while idle, 2 is cut off from 3 while it
 * sends, and 4 sends to 5, which reads only when the others have given up. */
static void a_cut_link_fails_and_a_late_reader_does_not(member *self)
{
    uint32_t pair = self->rank / 2;
    uint32_t other = self->rank ^ 1U;
    bool is_first = self->rank < other;
    void *memory = device_allocate(self, pair > 0 ? LARGE_BYTES : 0);
    /* It also bounds the opening, which a busy machine can hold up for seconds. */
    self->options.timeout_ms = 4000;
    cluster_prepare(self, 1, 0x3U << 2 * pair);
    cluster_meet(self);
    cluster_open(self, 0x3U << 2 * pair);
    cluster_await(self, RUMOR_LINK_UP);
    cluster_meet(self);
    if (pair < 2) {
        cluster_pull_cable();
    }
    cluster_meet(self);
    rumor_ticket ticket = 0;
    if (pair > 0 && is_first) {
        ticket = post_one(self, send_to(other, memory, LARGE_BYTES));
    }
    if (pair < 2) {
        cluster_await_loss(self, (int32_t)other, "has stopped answering");
    }
    cluster_meet(self);
    if (pair == 2 && !is_first) {
        ticket = post_one(self, receive_from(other, memory, LARGE_BYTES));
    }
    await_ticket(self, ticket, self->rank == 2 ? RUMOR_INTERRUPTED : RUMOR_OK);
    device_release(self, memory);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ipv6_and_names_work),
        ON_RANKS(a_malformed_address_or_port_range_is_refused, 1),
        ON_RANKS(the_first_free_port_of_the_range_is_taken, 1),
        ON_RANKS(on_one_machine_a_refusal_is_not_waited_out, 2),
        ON_RANKS(either_end_may_be_the_one_that_cannot_be_called, 3),
        ON_RANKS(those_that_cannot_connect_are_listed_with_the_reason, 4),
        ON_RANKS(many_calls_end_in_one_connection, 4),
        ON_RANKS(another_jobs_worker_is_not_admitted, 2),
        ON_RANKS(strangers_disturb_nothing, 2),
        ON_RANKS(a_size_that_differs_fails_the_link, 2),
        ON_RANKS(a_later_batch_overtakes_one_that_waits, 3),
        ON_RANKS(a_death_is_noticed_while_idle_and_blamed_on_the_dead, 3),
        ON_RANKS(a_lost_peer_is_named_by_the_address_in_use, 2),
        ON_RANKS(a_forked_child_does_not_hide_a_death, 2),
        ON_RANKS(a_cut_link_fails_and_a_late_reader_does_not, 6),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
