/* Error messages and their context. */
#include "tests/unit/check.h"

static void context_goes_in_front_and_keeps_the_code(void **state)
{
    (void)state;
    rumor_error err;
    rumor_error_set(&err, RUMOR_IO, "%d%% full", 100);
    rumor_error_prefix(&err, "saving %s", "a%sb");
    assert_int_equal(err.code, RUMOR_IO);
    assert_string_equal(err.message, "saving a%sb: 100% full");
    assert_int_equal(rumor_fail_within(NULL, rumor_fail(NULL, RUMOR_IO, "a"), "b"), RUMOR_IO);
}

static void a_long_message_is_cut_between_characters(void **state)
{
    (void)state;
    static const char euro[] = "\xE2\x82\xAC";
    char text[1201] = "";
    for (size_t i = 0; i + 1 < sizeof text; i++) {
        text[i] = euro[i % 3];
    }
    for (int lead = 0; lead < 3; lead++) {
        rumor_error err;
        rumor_error_set(&err, RUMOR_INVALID, "%*s%s", lead, "", text);
        size_t length = strlen(err.message);
        assert_in_range(length, sizeof err.message - 4, sizeof err.message - 1);
        assert_string_equal(err.message + length - 3, euro);
    }
}

static void every_status_has_a_name(void **state)
{
    (void)state;
    for (rumor_status status = RUMOR_OK; status <= RUMOR_CANCELLED; status++) {
        assert_string_not_equal(rumor_status_name(status), "unknown");
    }
    assert_string_equal(rumor_status_name(RUMOR_NOT_FOUND), "not_found");
    assert_string_equal(rumor_status_name(-1), "unknown");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(context_goes_in_front_and_keeps_the_code),
        cmocka_unit_test(a_long_message_is_cut_between_characters),
        cmocka_unit_test(every_status_has_a_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
