/* What `auto` chooses for given figures, and the units in which people give those. */
#include <math.h>
#include <string.h>

#include "common/macros.h"
#include "common/placement.h"
#include "common/random.h"
#include "coordinator/cli/job_file.h"
#include "coordinator/plan/amounts.h"
#include "coordinator/plan/choice/choice.h"
#include "coordinator/plan/spec.h"
#include "tests/unit/check.h"

static const double STEP = 0.05;

/* An exact all-reduce takes `steps` steps of computation. */
static rumor_conditions network(uint32_t replicas, double steps)
{
    rumor_conditions conditions = {.parameters = 1e5,
                                   .replicas = replicas,
                                   .island_size = 1,
                                   .island_stride = 1,
                                   .step_seconds = STEP,
                                   .slowest_step_seconds = STEP,
                                   .mean_step_seconds = STEP};
    conditions.slowest_bytes_per_second = conditions.mean_bytes_per_second =
        8 * conditions.parameters * (replicas - 1) / replicas / (steps * STEP);
    return conditions;
}

static rumor_setting choose(rumor_conditions conditions)
{
    return rumor_choice_make(&conditions, NULL);
}

static double cost_of(const rumor_conditions *conditions, rumor_setting setting)
{
    rumor_forecast forecast = rumor_forecast_of(conditions, &setting);
    return forecast.step_seconds * forecast.steps_needed;
}

static void slower_links_narrow_the_wire_and_then_lengthen_the_interval(void **state)
{
    (void)state;
    static const struct {
        double steps;
        const char *algorithm, *wire;
        uint32_t shortest, longest;
    } rows[] = {
        {0.01, "allreduce", "fp32", 1, 1}, {0.15, "allreduce", "bf16", 1, 1},
        {0.7, "allreduce", "int8", 1, 1},  {2, "allreduce", "int4", 1, 1},
        {16, "stream", "int4", 3, 4},      {128, "stream", "int4", 20, 32},
    };
    for (size_t i = 0; i < RUMOR_COUNT(rows); i++) {
        rumor_setting setting = choose(network(4, rows[i].steps));
        assert_string_equal(setting.traits->name, rows[i].algorithm);
        assert_string_equal(setting.wire->name, rows[i].wire);
        assert_in_range(setting.every, rows[i].shortest, rows[i].longest);
    }
}

static void a_program_that_hides_nothing_gets_a_narrower_wire(void **state)
{
    (void)state;
    rumor_conditions conditions = network(4, 0.7);
    conditions.hides_nothing = true;
    assert_string_equal(choose(conditions).wire->name, "int4");
}

static void a_straggler_ends_lock_step_unless_the_job_needs_it(void **state)
{
    (void)state;
    rumor_conditions conditions = network(4, 0.01);
    conditions.slowest_step_seconds = 4 * STEP;
    conditions.mean_step_seconds = 4 / 3.25 * STEP;
    rumor_setting setting = choose(conditions);
    assert_true(setting.traits->overlaps && setting.staleness > 1 && setting.every == 1);
    assert_string_equal(setting.traits->name, "stream");
    conditions.needs_lock_step = "it must";
    assert_true(choose(conditions).traits->lock_step);
    conditions = network(4, 0.01);
    conditions.slowest_step_seconds = 1.15 * STEP;
    assert_true(choose(conditions).traits->lock_step);
}

static void many_nodes_favour_gossip(void **state)
{
    (void)state;
    rumor_conditions conditions = network(128, 512);
    assert_true(choose(conditions).traits->uses_graph);
    conditions.island_size = 8;
    assert_string_equal(choose(conditions).traits->name, "stream");
    assert_int_equal(choose(conditions).group_size, 8);
}

static void only_nccl_sends_one_sum_from_each_machine(void **state)
{
    (void)state;
    rumor_conditions conditions = network(16, 2);
    conditions.island_size = 8;
    double on_cpus = rumor_forecast_exact_seconds(&conditions);
    conditions.on_gpu = true;
    assert_true(rumor_forecast_exact_seconds(&conditions) < on_cpus / 4);
    conditions.has_tls_routes = true;
    assert_true(rumor_forecast_exact_seconds(&conditions) == on_cpus);
}

static void far_hosts_stream_in_rounds_of_several_round_trips(void **state)
{
    (void)state;
    rumor_conditions conditions = network(16, 2);
    conditions.round_trip_seconds = STEP * 0.9;
    rumor_setting setting = choose(conditions);
    assert_string_equal(setting.traits->name, "stream");
    assert_in_range(setting.every, 3, 4);
    setting = rumor_choice_first();
    assert_int_equal(rumor_wire_find("int4", &setting.wire, NULL), RUMOR_OK);
    double steps = rumor_forecast_of(&conditions, &setting).step_seconds / STEP;
    assert_true(steps > 2.5 && steps < 3.3);
}

static void noise_around_any_rate_changes_nothing_twice(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (int level = 0; level < 60; level++) {
        double steps = 0.02 * pow(1.2, level);
        rumor_setting current = choose(network(8, steps));
        uint32_t changes = 0;
        for (int i = 0; i < 40; i++) {
            rumor_conditions noisy =
                network(8, steps * (0.95 + rumor_random_below(&seed, 100) / 1000.0));
            rumor_setting next = rumor_choice_make(&noisy, &current);
            changes += !rumor_setting_is_same(&next, &current);
            current = next;
            assert_true(cost_of(&noisy, current) <= 1.1 * cost_of(&noisy, choose(noisy)));
        }
        assert_in_range(changes, 0, 1);
    }
}

static void a_change_must_pay_before_the_job_ends(void **state)
{
    (void)state;
    rumor_setting current = choose(network(4, 128));
    rumor_conditions conditions = network(4, 2);
    conditions.steps_left = 1000;
    assert_true(rumor_choice_make(&conditions, &current).traits->lock_step);
    conditions.steps_left = 3;
    assert_false(rumor_choice_make(&conditions, &current).traits->lock_step);
}

/* The words of an event, pasted into a job. */
static void every_choice_can_be_pinned(void **state)
{
    (void)state;
    uint64_t seed = 2;
    for (int i = 0; i < 300; i++) {
        uint32_t island = 1U << rumor_random_below(&seed, 3);
        rumor_conditions conditions = network(island * (2 + rumor_random_below(&seed, 90)),
                                              0.01 * pow(2, rumor_random_below(&seed, 24)));
        conditions.island_size = island;
        conditions.round_trip_seconds = 1e-5 * pow(2, rumor_random_below(&seed, 20));
        rumor_setting setting = choose(conditions);
        assert_true(rumor_choice_is_possible(&conditions, &setting));
        rumor_arena arena = {0};
        const Rumor__V1__SyncSpec *sync = rumor_choice_spell_out(&arena, &conditions, &setting);
        char words[RUMOR_CHOICE_TEXT_BYTES];
        rumor_sync_in_words(sync, words);
        const char *text = rumor_arena_printf(&arena, "name: a\nworkers: %u\nsync: %s",
                                              conditions.replicas, words);
        Rumor__V1__JobSpec *job = NULL;
        assert_int_equal(rumor_job_text_parse(&arena, text, strlen(text), &job, NULL), RUMOR_OK);
        assert_int_equal(rumor_spec_normalize(&arena, job, NULL), RUMOR_OK);
        assert_true(rumor_sync_is_same(job->sync, sync));
        rumor_arena_free(&arena);
    }
}

static void slow_links_own_less(void **state)
{
    (void)state;
    double shares[4];
    assert_false(rumor_choice_share_out((double[]){10, 11, 12, 9}, 4, shares));
    assert_false(rumor_choice_share_out((double[]){1, 100}, 2, shares));
    assert_true(rumor_choice_share_out((double[]){100, 1, 900, 50}, 4, shares));
    assert_true(shares[1] == 0 && fabs(shares[0] - 1 / 3.0) + fabs(shares[2] - 1 / 3.0) < 1e-9);
    const double rates[] = {2, 3, 3, 3};
    assert_true(rumor_choice_share_out(rates, 4, shares));
    assert_float_equal(shares[0] + 3 * shares[1], 1, 1e-6);
    assert_float_equal((1 + 2 * shares[0]) / rates[0], (1 + 2 * shares[1]) / rates[1], 1e-6);
}

static void amounts_are_read_as_people_type_them(void **state)
{
    (void)state;
    static const struct {
        rumor_status (*read)(const char *, const char *, double *, rumor_error *);
        const char *text;
        double amount; /* 0: refused */
    } rows[] = {
        {rumor_read_rate, "1Gbit", 125e6},    {rumor_read_rate, "1 gbit/s", 125e6},
        {rumor_read_rate, "100Mbps", 12.5e6}, {rumor_read_rate, "100mb/s", 12.5e6},
        {rumor_read_rate, "10G", 1.25e9},     {rumor_read_rate, "10GbE", 1.25e9},
        {rumor_read_rate, "12MB/s", 12e6},    {rumor_read_rate, "12MBps", 12e6},
        {rumor_read_rate, "1KiB", 1024},      {rumor_read_rate, "2 Mbyte/s", 2e6},
        {rumor_read_rate, "1000", 0},         {rumor_read_rate, "-1G", 0},
        {rumor_read_rate, "1Gbot", 0},        {rumor_read_rate, "infG", 0},
        {rumor_read_seconds, "0.5", 0.5},     {rumor_read_seconds, "500 ms", 0.5},
        {rumor_read_seconds, "2min", 120},    {rumor_read_seconds, "0,5", 0},
        {rumor_read_seconds, "", 0},          {rumor_read_seconds, "nan", 0},
        {rumor_read_count, "124M", 124e6},    {rumor_read_count, "7b", 7e9},
        {rumor_read_count, "1.5e9", 1.5e9},   {rumor_read_count, "124MB", 0},
    };
    for (size_t i = 0; i < RUMOR_COUNT(rows); i++) {
        double amount = 0;
        amount = rows[i].read("--flag", rows[i].text, &amount, NULL) == RUMOR_OK ? amount : 0;
        if (amount != rows[i].amount) {
            fail_msg("'%s' gave %g", rows[i].text, amount);
        }
    }
}

static void a_delay_may_be_zero_but_not_missing(void **state)
{
    (void)state;
    double seconds = 1;
    assert_int_equal(rumor_read_delay("--flag", "0ms", &seconds, NULL), RUMOR_OK);
    assert_true(seconds == 0);
    assert_int_equal(rumor_read_delay("--flag", "2", &seconds, NULL), RUMOR_OK);
    assert_true(seconds == 2);
    static const char *const wrong[] = {"", "ms", "0,5", "-1"};
    for (size_t i = 0; i < RUMOR_COUNT(wrong); i++) {
        assert_int_equal(rumor_read_delay("--flag", wrong[i], &seconds, NULL), RUMOR_INVALID);
    }
}

static void the_link_of_a_lone_host_does_not_matter(void **state)
{
    (void)state;
    rumor_conditions conditions = network(8, 128);
    conditions.island_size = 8;
    rumor_setting exact = rumor_choice_first();
    rumor_setting chosen = choose(conditions);
    assert_true(rumor_setting_is_same(&chosen, &exact));
    assert_true(rumor_forecast_of(&conditions, &chosen).step_seconds == STEP);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(slower_links_narrow_the_wire_and_then_lengthen_the_interval),
        cmocka_unit_test(a_program_that_hides_nothing_gets_a_narrower_wire),
        cmocka_unit_test(a_straggler_ends_lock_step_unless_the_job_needs_it),
        cmocka_unit_test(many_nodes_favour_gossip),
        cmocka_unit_test(only_nccl_sends_one_sum_from_each_machine),
        cmocka_unit_test(far_hosts_stream_in_rounds_of_several_round_trips),
        cmocka_unit_test(noise_around_any_rate_changes_nothing_twice),
        cmocka_unit_test(a_change_must_pay_before_the_job_ends),
        cmocka_unit_test(every_choice_can_be_pinned),
        cmocka_unit_test(slow_links_own_less),
        cmocka_unit_test(amounts_are_read_as_people_type_them),
        cmocka_unit_test(a_delay_may_be_zero_but_not_missing),
        cmocka_unit_test(the_link_of_a_lone_host_does_not_matter),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
