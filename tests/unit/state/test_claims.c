/* Two jobs and one folder. */
#include <unistd.h>

#include "tests/unit/check.h"
#include "tests/unit/state/ranks.h"
#include "worker/state/claim.h"

/* A test that waits for a claim to be dead has the short one. */
enum { BEAT_MS = 1000, SHORT_BEAT_MS = 20 };

static atomic_uint pulse;

static rumor_claim_need always_live(void *unused)
{
    (void)unused;
    return RUMOR_CLAIM_LIVE;
}

static rumor_claim_need ends_after_one_beat(void *beats)
{
    return ++*(int *)beats > 1 ? RUMOR_CLAIM_OVER : RUMOR_CLAIM_ENDING;
}

static rumor_claim *create(const char *output, const char *job, uint32_t rank, uint32_t beat_ms,
                           int *beats)
{
    rumor_claim_options options = {
        output, job, job, rank, beat_ms, beats ? ends_after_one_beat : always_live, beats};
    rumor_claim *claim = NULL;
    ASSERT_OK(rumor_claim_create(&options, &claim, &err));
    return claim;
}

static rumor_claim *take(rumor_claim *claim)
{
    ASSERT_OK(rumor_claim_await(claim, &pulse, &err));
    ASSERT_OK(rumor_claim_take(claim, &pulse, &err));
    return claim;
}

static void a_live_job_is_named_and_its_own_workers_are_let_in(void **output)
{
    rumor_claim *first = take(create(*output, "first", 0, BEAT_MS, NULL));
    rumor_claim *peer = take(create(*output, "first", 1, BEAT_MS, NULL));
    ASSERT_OK(rumor_claim_keep(peer, &err));
    assert_true(rumor_claim_destroy(first));
    rumor_claim *second = create(*output, "second", 0, BEAT_MS, NULL);
    ASSERT_FAILS(rumor_claim_await(second, &pulse, &err), RUMOR_EXISTS, "another job, 'first'");
    assert_true(rumor_claim_destroy(peer));
    assert_true(rumor_claim_destroy(take(second)));
}

static void one_that_comes_between_the_look_and_the_taking_wins(void **output)
{
    rumor_claim *slow = create(*output, "slow", 0, BEAT_MS, NULL);
    ASSERT_OK(rumor_claim_await(slow, &pulse, &err));
    rumor_claim *quick = take(create(*output, "quick", 0, BEAT_MS, NULL));
    ASSERT_OK(rumor_claim_keep(quick, &err));
    ASSERT_FAILS(rumor_claim_take(slow, &pulse, &err), RUMOR_EXISTS, "'quick'");
    ASSERT_OK(rumor_claim_check(quick, &err));
    assert_true(rumor_claim_destroy(slow));
    assert_true(rumor_claim_destroy(quick));
}

static void a_silent_job_loses_the_folder_and_then_keeps_out(void **output)
{
    rumor_claim *frozen = take(create(*output, "frozen", 0, SHORT_BEAT_MS, NULL));
    rumor_claim *next = take(create(*output, "next", 0, SHORT_BEAT_MS, NULL));
    ASSERT_OK(rumor_claim_keep(next, &err));
    rumor_error problem;
    while (rumor_claim_check(frozen, &problem) == RUMOR_OK) {
        usleep(1000);
    }
    assert_non_null(strstr(problem.message, "'next'"));
    assert_true(rumor_claim_destroy(next));
    ASSERT_OK(rumor_claim_check(frozen, &err));
    assert_true(rumor_claim_destroy(frozen));
}

static void a_job_that_is_ending_is_waited_for(void **output)
{
    int beats = 0;
    rumor_claim *ending = take(create(*output, "ending", 0, BEAT_MS / 4, &beats));
    ASSERT_OK(rumor_claim_keep(ending, &err));
    assert_true(rumor_claim_destroy(take(create(*output, "next", 0, BEAT_MS, NULL))));
    assert_true(rumor_claim_destroy(ending));
}

static void the_claim_of_a_lost_machine_is_removed(void **output)
{
    char path[PATH_MAX];
    ASSERT_OK(rumor_path_print(path, &err, "%s/.rumor/live.7.1.0.%d.9.id.lost", (char *)*output,
                               SHORT_BEAT_MS));
    ASSERT_OK(rumor_file_replace(path, NULL, 0, &err));
    rumor_claim *next = create(*output, "next", 0, SHORT_BEAT_MS, NULL);
    ASSERT_OK(rumor_claim_await(next, &pulse, &err));
    assert_int_equal(access(path, F_OK), 0);
    ASSERT_OK(rumor_claim_take(next, &pulse, &err));
    assert_int_equal(access(path, F_OK), -1);
    assert_true(rumor_claim_destroy(next));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_A_FOLDER(a_live_job_is_named_and_its_own_workers_are_let_in),
        IN_A_FOLDER(one_that_comes_between_the_look_and_the_taking_wins),
        IN_A_FOLDER(a_silent_job_loses_the_folder_and_then_keeps_out),
        IN_A_FOLDER(a_job_that_is_ending_is_waited_for),
        IN_A_FOLDER(the_claim_of_a_lost_machine_is_removed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
