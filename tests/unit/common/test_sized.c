/* Reading public structs of other ages. */
#include <rumor.h>

#include "common/macros.h"
#include "common/sized.h"
#include "tests/unit/check.h"

static rumor_status update_nothing(void *context, rumor_error *err)
{
    (void)context;
    (void)err;
    return RUMOR_OK;
}

static void hooks_of_every_earlier_size_are_read(void **state)
{
    (void)state;
    enum { FIRST = offsetof(rumor_hooks, save_own) };
    static const struct {
        uint32_t size;
        rumor_status want;
    } cases[] = {
        {FIRST - sizeof(void *), RUMOR_INVALID},
        {FIRST, RUMOR_OK},
        {FIRST + 1, RUMOR_INVALID},
        {offsetof(rumor_hooks, restore_shards), RUMOR_OK},
        {sizeof(rumor_hooks), RUMOR_OK},
        {sizeof(rumor_hooks) + sizeof(void *), RUMOR_OK},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        rumor_hooks given[2] = {{.size = cases[i].size, .update = update_nothing}};
        rumor_hooks read = {0};
        assert_int_equal(rumor_sized_read_grown(&read, sizeof read, FIRST, given, "hooks", NULL),
                         cases[i].want);
        assert_true((read.update == update_nothing) == (cases[i].want == RUMOR_OK));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(hooks_of_every_earlier_size_are_read)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
