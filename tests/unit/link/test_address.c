/* Which addresses a worker offers, and which of a peer's it calls. Nothing here is called. */
#include <stdio.h>
#include <string.h>

#include "tests/unit/link/cluster.h"
#include "worker/transport/tcp/address.h"
#include "worker/transport/tcp/socket.h"

static void assert_calls(const char *address, bool shares_machine, const char *expected)
{
    rumor_targets targets;
    assert_int_equal(rumor_address_resolve(address, shares_machine, &targets, NULL), RUMOR_OK);
    char all[RUMOR_ADDRESS_BYTES] = "";
    for (size_t i = 0, length = 0; i < targets.count; i++) {
        char one[RUMOR_TARGET_BYTES];
        rumor_address_format(&targets.at[i], one);
        length += (size_t)snprintf(all + length, sizeof all - length, "%s%s", i ? " " : "", one);
    }
    assert_string_equal(all, expected);
}

static void loopback_is_for_the_own_machine_and_nothing_else_is(void **state)
{
    (void)state;
    const char *offered = "198.51.100.1:70 [2001:db8::1]:70 127.0.0.1:70";
    assert_calls(offered, true, "127.0.0.1:70");
    assert_calls(offered, false, "198.51.100.1:70 [2001:db8::1]:70");
    assert_calls("127.0.1.1:70 localhost:70 [::1]:70 198.51.100.1:70", false, "198.51.100.1:70");
}

static void a_single_address_is_called_as_it_was_told(void **state)
{
    (void)state;
    assert_calls("127.0.0.1:9000", false, "127.0.0.1:9000");
    assert_calls("198.51.100.1:70", true, "198.51.100.1:70");
}

static void the_way_to_the_coordinator_comes_first_and_loopback_last(void **state)
{
    (void)state;
    char hosts[RUMOR_ADDRESS_BYTES];
    rumor_interfaces_list("2001:db8::1", "::ffff:198.51.100.1", hosts);
    assert_ptr_equal(strstr(hosts, "2001:db8::1,198.51.100.1,"), hosts);
    assert_string_equal(strrchr(hosts, ','), ",127.0.0.1");
    rumor_interfaces_list("198.51.100.1", "::ffff:198.51.100.1", hosts);
    assert_null(strstr(hosts + 1, "198.51.100.1"));
}

static void loopback_and_link_local_ways_add_nothing(void **state)
{
    (void)state;
    char plain[RUMOR_ADDRESS_BYTES];
    char hosts[RUMOR_ADDRESS_BYTES];
    rumor_interfaces_list("", "", plain);
    assert_null(strstr(plain, "fe80:"));
    rumor_interfaces_list("127.0.1.1", "::ffff:127.0.0.1", hosts);
    assert_string_equal(hosts, plain);
    rumor_interfaces_list("169.254.1.1", "fe80::1", hosts);
    assert_string_equal(hosts, plain);
}

static void those_on_this_machine_need_not_go_through_a_router(void **state)
{
    (void)state;
    int listener = -1;
    char address[RUMOR_ADDRESS_BYTES];
    assert_int_equal(rumor_address_listen(" router.example:9000 ", &listener, address, NULL),
                     RUMOR_OK);
    rumor_socket_close(listener);
    assert_ptr_equal(strstr(address, "router.example:9000 127.0.0.1:"), address);
    assert_calls(address, true, strchr(address, ' ') + 1);
}

static void a_port_is_noticed_anywhere_in_a_list(void **state)
{
    (void)state;
    assert_false(rumor_address_names_port("a,fd00::1,[fd00::2]"));
    assert_true(rumor_address_names_port("a,[fd00::2]:70"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(loopback_is_for_the_own_machine_and_nothing_else_is),
        cmocka_unit_test(a_single_address_is_called_as_it_was_told),
        cmocka_unit_test(the_way_to_the_coordinator_comes_first_and_loopback_last),
        cmocka_unit_test(loopback_and_link_local_ways_add_nothing),
        cmocka_unit_test(those_on_this_machine_need_not_go_through_a_router),
        cmocka_unit_test(a_port_is_noticed_anywhere_in_a_list),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
