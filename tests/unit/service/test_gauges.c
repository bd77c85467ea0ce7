/* Rates and sums from the totals that heartbeats carry. */
#include <math.h>

#include "coordinator/service/gauges.h"
#include "tests/unit/check.h"

static void report(rumor_gauge *gauge, double seconds, uint32_t steps, double wait_seconds,
                   double loss)
{
    Rumor__V1__NamedValue value = RUMOR__V1__NAMED_VALUE__INIT;
    Rumor__V1__NamedValue *values[] = {&value};
    Rumor__V1__WorkerMetrics metrics = RUMOR__V1__WORKER_METRICS__INIT;
    value.name = "loss";
    value.value = loss;
    metrics.seconds = seconds;
    metrics.steps = steps;
    metrics.samples = 32.0 * steps;
    metrics.wait_seconds = wait_seconds;
    metrics.values = values;
    metrics.n_values = loss != 0;
    rumor_gauge_update(gauge, &metrics);
}

static void rates_leave_out_the_time_before_the_first_step(void **state)
{
    (void)state;
    rumor_gauge gauge = {0};
    report(&gauge, 100, 0, 0, 0);
    report(&gauge, 160, 0, 0, 0);
    report(&gauge, 162, 20, 0.5, 0);
    assert_true(gauge.rates.steps == 10 && gauge.rates.wait_seconds == 0.25);
    rumor_gauge_clear(&gauge);
}

static void slow_steps_read_steadily_and_a_standstill_reads_zero(void **state)
{
    (void)state;
    rumor_gauge gauge = {0};
    for (uint32_t second = 0; second <= 40; second++) {
        report(&gauge, second, 1 + second / 8, 0, 0);
        assert_true(gauge.rates.steps == (second < 8 ? 0 : 0.125));
    }
    report(&gauge, 63, 6, 23, 0);
    assert_true(gauge.rates.steps == 0.125);
    report(&gauge, 64, 6, 24, 0);
    assert_true(gauge.rates.steps == 0 && gauge.rates.wait_seconds == 1);
    rumor_gauge_clear(&gauge);
}

static void a_sum_skips_what_is_not_finite(void **state)
{
    (void)state;
    rumor_gauge gauges[5] = {0};
    const double losses[] = {1, 3, NAN, INFINITY};
    for (size_t i = 0; i < 4; i++) {
        report(&gauges[i], 1, 1, 0, losses[i]);
        report(&gauges[i], 2, 11, i == 0 ? NAN : INFINITY, 0);
    }
    Rumor__V1__JobProgress progress = RUMOR__V1__JOB_PROGRESS__INIT;
    rumor_gauges_sum(gauges, 5, &progress);
    assert_true(progress.loss == 2 && progress.steps_per_second == 10);
    assert_true(progress.samples_per_second == 1280 && progress.wait_share == 0.75);
    for (size_t i = 0; i < 4; i++) {
        rumor_gauge_clear(&gauges[i]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rates_leave_out_the_time_before_the_first_step),
        cmocka_unit_test(slow_steps_read_steadily_and_a_standstill_reads_zero),
        cmocka_unit_test(a_sum_skips_what_is_not_finite),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
