/* A worker's own time for a step. */
#include "tests/unit/check.h"
#include "worker/session/pace.h"

static rumor_pace pace;
static double now_seconds;

static int begin(void **state)
{
    (void)state;
    pace = (rumor_pace){0};
    rumor_pace_resume(&pace, now_seconds);
    return 0;
}

static void take_steps(int count, double seconds)
{
    for (int i = 0; i < count; i++) {
        rumor_pace_count_step(&pace, now_seconds += seconds);
    }
}

static void three_steps_give_a_figure_however_slow_the_first_two(void **state)
{
    (void)state;
    take_steps(2, 60);
    assert_true(pace.step_seconds == 0);
    take_steps(1, 0.1);
    assert_float_equal(pace.step_seconds, 0.1, 1e-6);
    assert_false(pace.is_steady);
    take_steps(10, 0.1);
    assert_true(pace.is_steady && !rumor_pace_needs_idle_device(&pace));
}

static void pauses_and_one_long_step_do_not_count_but_a_lasting_change_does(void **state)
{
    (void)state;
    take_steps(100, 0.1);
    take_steps(1, 30);
    for (int i = 0; i < 30; i++) {
        rumor_pace_pause(&pace, now_seconds);
        rumor_pace_resume(&pace, now_seconds += 5);
        take_steps(1, 0.1);
        assert_float_equal(pace.step_seconds, 0.1, 1e-6);
    }
    take_steps(20, 0.4);
    assert_float_equal(pace.step_seconds, 0.4, 1e-6);
}

static void a_caller_that_queues_steps_is_timed_by_its_device(void **state)
{
    (void)state;
    take_steps(20, 0.1);
    for (int i = 0; i < 20; i++) {
        take_steps(9, 0.001);
        take_steps(1, 0.991);
    }
    assert_float_equal(pace.step_seconds, 0.1, 0.01);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(three_steps_give_a_figure_however_slow_the_first_two, begin),
        cmocka_unit_test_setup(pauses_and_one_long_step_do_not_count_but_a_lasting_change_does,
                               begin),
        cmocka_unit_test_setup(a_caller_that_queues_steps_is_timed_by_its_device, begin),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
