/* The rank that a worker asks for, and the size check of its options. */
#include "common/macros.h"
#include "common/sized.h"
#include "tests/unit/check.h"
#include "worker/control/settings.h"

enum { MOST_VARIABLES = 4 };

static rumor_status read_with(const char *const variables[][2], int32_t given, int64_t *rank,
                              rumor_error *err)
{
    clearenv();
    for (size_t i = 0; i < MOST_VARIABLES && variables[i][0]; i++) {
        setenv(variables[i][0], variables[i][1], 1);
    }
    rumor_worker_options options;
    rumor_worker_options_init(&options);
    options.coordinator = "http://127.0.0.1:1";
    options.job = "job";
    options.device = "cpu";
    options.rank = given;
    rumor_arena arena = {0};
    rumor_settings settings = {0};
    rumor_status status = rumor_settings_read(&options, &arena, &settings, err);
    rumor_arena_free(&arena);
    *rank = settings.rank;
    return status;
}

static void the_rank_comes_from_the_first_source_that_has_one(void **unused)
{
    (void)unused;
    static const struct {
        const char *variables[MOST_VARIABLES][2];
        int32_t given;
        int64_t rank;
    } cases[] = {
        {{{NULL}}, -1, -1},
        {{{"RUMOR_RANK", "2"}}, 0, 0},
        {{{"RUMOR_RANK", "2"}, {"RANK", "3"}}, -1, 2},
        {{{"RUMOR_RANK", ""}, {"RANK", "3"}, {"SLURM_PROCID", "4"}}, -1, 3},
        {{{"SLURM_PROCID", "4"}, {"JOB_COMPLETION_INDEX", "5"}}, -1, 4},
        {{{"JOB_COMPLETION_INDEX", "5"}}, -1, 5},
        {{{"JOB_COMPLETION_INDEX", "5"}, {"LOCAL_RANK", "1"}, {"RUMOR_LOCAL_WORKERS", "4"}},
         -1,
         21},
        {{{"JOB_COMPLETION_INDEX", "1"}, {"LOCAL_RANK", "1"}, {"LOCAL_WORLD_SIZE", "2"}}, -1, 3},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        int64_t rank = 0;
        ASSERT_OK(read_with(cases[i].variables, cases[i].given, &rank, &err));
        assert_int_equal(rank, cases[i].rank);
    }
}

static void a_rank_that_is_unclear_is_refused(void **unused)
{
    (void)unused;
    static const struct {
        const char *variables[MOST_VARIABLES][2];
        const char *words;
    } cases[] = {
        {{{"RANK", "one"}}, "RANK is 'one'"},
        {{{"RUMOR_RANK", "-1"}}, "RUMOR_RANK is '-1'"},
        {{{"JOB_COMPLETION_INDEX", "0"}, {"LOCAL_RANK", "1"}}, "set RUMOR_LOCAL_WORKERS"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        int64_t rank = 0;
        ASSERT_FAILS(read_with(cases[i].variables, -1, &rank, &err), RUMOR_INVALID, cases[i].words);
    }
}

static void a_newer_struct_is_accepted_while_its_new_fields_are_zero(void **unused)
{
    (void)unused;
    uint32_t known[2] = {0};
    static uint32_t newer[3] = {sizeof newer, 7, 0};
    ASSERT_OK(rumor_sized_read(known, sizeof known, newer, "options", &err));
    assert_int_equal(known[1], 7);
    newer[2] = 1;
    ASSERT_FAILS(rumor_sized_read(known, sizeof known, newer, "options", &err), RUMOR_UNIMPLEMENTED,
                 "does not know");
    newer[0] = 0;
    ASSERT_FAILS(rumor_sized_read(known, sizeof known, newer, "options", &err), RUMOR_INVALID,
                 "sizeof(options)");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_rank_comes_from_the_first_source_that_has_one),
        cmocka_unit_test(a_rank_that_is_unclear_is_refused),
        cmocka_unit_test(a_newer_struct_is_accepted_while_its_new_fields_are_zero),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
