/* Deciding who may use NCCL together, with no network: addresses, and floods over any graph. */
#include <arpa/inet.h>
#include <net/if.h>
#include <string.h>

#include "common/macros.h"
#include "common/random.h"
#include "tests/unit/check.h"
#include "worker/link/flood.h"
#include "worker/link/private_network.h"

static struct sockaddr_storage at(const char *host, uint16_t port)
{
    union {
        struct sockaddr_storage any;
        struct sockaddr_in four;
        struct sockaddr_in6 six;
    } address = {.four.sin_port = htons(port)};
    bool is_six = strchr(host, ':') != NULL;
    address.any.ss_family = is_six ? AF_INET6 : AF_INET;
    void *bytes = is_six ? (void *)&address.six.sin6_addr : (void *)&address.four.sin_addr;
    assert_int_equal(inet_pton(address.any.ss_family, host, bytes), 1);
    return address.any;
}

static void only_a_direct_connection_between_private_addresses_is_private(void **state)
{
    (void)state;
    static const struct {
        const char *caller, *dialled, *callee, *seen;
        uint16_t seen_port;
        bool is_private;
    } cases[] = {
        {"10.0.0.1", "10.0.0.2", "10.0.0.2", "10.0.0.1", 1, true},
        {"172.31.0.1", "192.168.0.2", "::ffff:192.168.0.2", "::ffff:172.31.0.1", 1, true},
        {"fd00::1", "fd00::2", "fd00::2", "fd00::1", 1, true},
        /* Two providers with one range, a forwarded port, and a proxy on the caller's machine. */
        {"10.0.0.1", "198.51.100.2", "10.0.0.2", "203.0.113.1", 1, false},
        {"10.0.0.1", "10.0.0.9", "10.0.0.2", "10.0.0.1", 1, false},
        {"10.0.0.1", "10.0.0.2", "10.0.0.2", "10.0.0.1", 9, false},
        {"10.0.0.1", "198.51.100.2", "198.51.100.2", "10.0.0.1", 1, false},
        {"172.32.0.1", "172.32.0.2", "172.32.0.2", "172.32.0.1", 1, false},
        {"100.64.0.1", "100.64.0.2", "100.64.0.2", "100.64.0.1", 1, false},
        {"2001:db8::1", "2001:db8::2", "2001:db8::2", "2001:db8::1", 1, false},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        rumor_sight caller = rumor_sight_of(
            &(rumor_connection_ends){at(cases[i].caller, 1), at(cases[i].dialled, 2)});
        rumor_sight callee = rumor_sight_of(&(rumor_connection_ends){
            at(cases[i].callee, 2), at(cases[i].seen, cases[i].seen_port)});
        assert_int_equal(rumor_sights_are_private(&caller, &callee), cases[i].is_private);
        assert_int_equal(rumor_sights_are_private(&callee, &caller), cases[i].is_private);
    }
    const rumor_sight unknown = rumor_sight_of(&(rumor_connection_ends){0});
    assert_false(rumor_sights_are_private(&unknown, &unknown));
}

static void nccl_must_have_no_public_interface_to_pick(void **state)
{
    (void)state;
    static const char *const listed[][2] = {
        {"lo", "127.0.0.1"},    {"eth0", "198.51.100.2"}, {"eth01", "10.0.0.2"},
        {"ib0", "192.168.0.2"}, {"ib0", "2001:db8::2"},   {"veth", "fe80::2"},
    };
    enum { COUNT = RUMOR_COUNT(listed) };
    struct sockaddr_storage addresses[COUNT];
    struct ifaddrs all[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        addresses[i] = at(listed[i][1], 0);
        all[i] = (struct ifaddrs){.ifa_next = i + 1 < COUNT ? &all[i + 1] : NULL,
                                  .ifa_name = (char *)listed[i][0],
                                  .ifa_flags = IFF_UP | (i == 0 ? IFF_LOOPBACK : 0),
                                  .ifa_addr = (struct sockaddr *)&addresses[i]};
    }
    static const char *const private[] = {"ib",       "eth01,ib0", "=eth01",
                                          "=eth,ib0", "^eth",      "^=eth0"};
    static const char *const public[] = {NULL,    "",    "eth",   "ib,eth0",
                                         "=eth0", "^ib", "^=eth", "eth0:1"};
    for (size_t i = 0; i < RUMOR_COUNT(private); i++) {
        assert_true(rumor_interfaces_are_private(all, private[i], NULL));
    }
    for (size_t i = 0; i < RUMOR_COUNT(public); i++) {
        assert_false(rumor_interfaces_are_private(all, public[i], NULL));
    }
    assert_false(rumor_interfaces_are_private(all, "ib", "AF_INET6"));
    all[1].ifa_flags = 0;
    assert_true(rumor_interfaces_are_private(all, NULL, NULL));
}

enum { MEMBERS = 19 };

typedef struct {
    Rumor__V1__Assignment assignment;
    Rumor__V1__Peer *peers[MEMBERS];
    rumor_flood flood;
    rumor_operation *waiting[MEMBERS][2]; /* by rank and `is_send` */
    bool edges[MEMBERS];
    unsigned reachable;
    bool is_done;
} node;

static void note_signals(void *context, rumor_operation *operations, size_t count)
{
    for (rumor_operation *one = operations; one < operations + count; one++) {
        ((node *)context)->waiting[one->transfer.peer][one->transfer.is_send] = one;
    }
}

static void deliver(node *nodes, size_t from, size_t to)
{
    rumor_operation **send = &nodes[from].waiting[to][true];
    rumor_operation **receive = &nodes[to].waiting[from][false];
    if (*send && *receive) {
        memcpy((*receive)->transfer.data, (*send)->transfer.data, (*send)->transfer.bytes);
        (*send)->done = (*receive)->done = true;
        *send = *receive = NULL;
    }
}

static void join_at_random(node *nodes, uint64_t *seed)
{
    for (uint64_t edges = rumor_random_below(seed, 2 * (uint64_t)MEMBERS); edges-- > 0;) {
        size_t a = rumor_random_below(seed, MEMBERS);
        size_t b = rumor_random_below(seed, MEMBERS);
        nodes[a].edges[b] = nodes[b].edges[a] = a != b;
        unsigned both = nodes[a].reachable | nodes[b].reachable;
        for (size_t i = 0; i < MEMBERS; i++) {
            nodes[i].reachable = both >> i & 1U ? both : nodes[i].reachable;
        }
    }
}

static void flood_once(uint64_t seed)
{
    rumor_arena arena = {0};
    node *nodes = RUMOR_NEW(&arena, node, MEMBERS);
    Rumor__V1__Peer peers[MEMBERS];
    for (uint32_t i = 0; i < MEMBERS; i++) {
        peers[i] = (Rumor__V1__Peer){.rank = i};
        nodes[i].reachable = 1U << i;
        nodes->peers[i] = &peers[i];
    }
    join_at_random(nodes, &seed);
    for (uint32_t i = 0; i < MEMBERS; i++) {
        node *one = &nodes[i];
        one->assignment = (Rumor__V1__Assignment){
            .members = MEMBERS, .index = i, .n_peers = MEMBERS, .peers = nodes->peers};
        assert_true(rumor_flood_init(&one->flood, &arena, &one->assignment, note_signals, one));
        rumor_flood_begin(&one->flood, one->edges, &(rumor_flood_value){.flag = i == 0});
    }
    for (size_t left = MEMBERS, turns = 0; left > 0; turns++) {
        assert_true(turns < 100000);
        size_t i = rumor_random_below(&seed, MEMBERS);
        if (!nodes[i].is_done && rumor_flood_advance(&nodes[i].flood)) {
            nodes[i].is_done = true;
            left--;
        }
        for (size_t to = 0; to < MEMBERS; to++) {
            deliver(nodes, i, to);
        }
    }
    for (const node *one = nodes; one < nodes + MEMBERS; one++) {
        assert_int_equal(rumor_flood_result(&one->flood)->flag, one->reachable & 1U);
        for (uint32_t i = 0; i <= MEMBERS; i++) {
            assert_int_equal(rumor_flood_count_before(&one->flood, i),
                             __builtin_popcount(one->reachable & ((1U << i) - 1)));
        }
    }
    rumor_arena_free(&arena);
}

static void all_members_of_a_site_find_the_same_members(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 100; seed++) {
        flood_once(seed);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_a_direct_connection_between_private_addresses_is_private),
        cmocka_unit_test(nccl_must_have_no_public_interface_to_pick),
        cmocka_unit_test(all_members_of_a_site_find_the_same_members),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
