/* Loading a model's samples, and the order in which replicas read them. */
#include <math.h>
#include <rumor.h>

#include "common/macros.h"
#include "tests/unit/check.h"
#include "tests/unit/data/scratch.h"
#include "worker/runtime/data.h"

static rumor_dataset_options three_samples(void)
{
    static const int64_t labels[] = {2, 0, 1};
    write_npy("x.npy", "|u1", "(3, 2)", BYTES("\1\2\3\4\5\xFE"));
    write_npy("y.npy", "<i8", "(3,)", labels, sizeof labels);
    return (rumor_dataset_options){"x.npy", "y.npy", .scale = 0.5, .features = 2, .classes = 3};
}

static void expect_refusal(rumor_dataset_options options, const char *words)
{
    rumor_dataset data;
    ASSERT_FAILS(rumor_dataset_load(&options, &data, &err), RUMOR_INVALID, words);
    assert_true(!data.x.data && !data.y.data);
}

static void batches_scale_x_and_not_y(void **state)
{
    (void)state;
    static const uint64_t indices[] = {2, 0, 2};
    static const float want_x[] = {2.5F, 127, 0.5F, 1, 2.5F, 127};
    static const float want_y[] = {1, 2, 1};
    static const double wide[] = {1, 2, 3, 4, 5, 254};
    rumor_dataset_options options = three_samples();
    for (int pass = 0; pass < 2; pass++) {
        rumor_dataset data;
        ASSERT_OK(rumor_dataset_load(&options, &data, &err));
        assert_int_equal(data.x.dtype, pass == 0 ? RUMOR_UINT8 : RUMOR_FP64);
        float rows[6];
        rumor_dataset_gather_x(&data, indices, 3, rows);
        assert_memory_equal(rows, want_x, sizeof want_x);
        rumor_dataset_gather_y(&data, indices, 3, rows);
        assert_memory_equal(rows, want_y, sizeof want_y);
        rumor_dataset_free(&data);
        write_npy("x.npy", "<f8", "(3, 1, 2)", wide, sizeof wide);
    }
}

static void y_is_optional(void **state)
{
    (void)state;
    rumor_dataset_options options = three_samples();
    options.y_path = "";
    rumor_dataset data;
    ASSERT_OK(rumor_dataset_load(&options, &data, &err));
    assert_null(data.y.data);
    rumor_dataset_free(&data);
}

static void files_that_do_not_fit_the_model_are_named(void **state)
{
    (void)state;
    rumor_dataset_options options = three_samples();
    options.features = 3;
    expect_refusal(options, "x.npy has 2 values a sample, but the model takes 3");
    options = three_samples();
    options.classes = 0;
    options.y_features = 4;
    expect_refusal(options, "y.npy has 1 values a sample, but the model takes 4");
    options = three_samples();
    write_npy("y.npy", "|u1", "(3, 2)", BYTES("\0\1\1\0\0\1"));
    expect_refusal(options, "one-hot");
    write_npy("y.npy", "|u1", "(2,)", BYTES("\0\1"));
    expect_refusal(options, "x.npy has 3 samples, but y.npy has 2");
    write_npy("x.npy", "|u1", "(0, 2)", "", 0);
    expect_refusal(options, "x.npy holds no samples");
}

static void labels_must_be_classes(void **state)
{
    (void)state;
    static const float wrong[] = {3, -1, 0.5F, NAN};
    rumor_dataset_options options = three_samples();
    for (size_t i = 0; i < RUMOR_COUNT(wrong); i++) {
        float labels[] = {2, wrong[i], 0};
        write_npy("y.npy", "<f4", "(3,)", labels, sizeof labels);
        expect_refusal(options, "y.npy: sample 1 has the label");
    }
}

static void values_must_be_finite_as_fp32(void **state)
{
    (void)state;
    static double values[1000][2];
    rumor_dataset_options options = three_samples();
    options.scale = 1e37;
    expect_refusal(options, "x.npy: value 1 of sample 2 is infinite");
    options.scale = 1;
    values[900][1] = 1e300;
    write_npy("x.npy", "<f8", "(1000, 2)", values, sizeof values);
    expect_refusal(options, "x.npy: value 1 of sample 900 is infinite");
    options = three_samples();
    options.classes = 0;
    values[1][0] = NAN;
    write_npy("y.npy", "<f8", "(3,)", values, 3 * sizeof(double));
    expect_refusal(options, "y.npy: value 0 of sample 2 is NaN");
}

static void unshuffled_samples_follow_on_and_wrap(void **state)
{
    (void)state;
    rumor_sampling sampling = {.samples = 10, .batch = 4, .replica = 1, .replicas = 3};
    uint64_t got[4];
    rumor_sample_indices(&sampling, 2, got);
    assert_memory_equal(got, ((uint64_t[]){8, 9, 0, 1}), sizeof got);
    /* The position is (2^64 - 2^33 + 2) * 4, which needs more than 64 bits. */
    sampling.replicas = UINT32_MAX;
    rumor_sample_indices(&sampling, UINT32_MAX, got);
    assert_memory_equal(got, ((uint64_t[]){4, 5, 6, 7}), sizeof got);
}

static void each_shuffled_pass_holds_every_sample_once(void **state)
{
    (void)state;
    enum { MOST = 1025, BATCH = 7, REPLICAS = 3 };
    static const uint64_t sizes[] = {1, 2, 5, 64, 65, 1024, MOST};
    for (size_t i = 0; i < RUMOR_COUNT(sizes); i++) {
        uint64_t samples = sizes[i];
        uint64_t stream[2 * MOST + BATCH];
        for (uint32_t turn = 0; turn * BATCH < 2 * samples; turn++) {
            rumor_sampling sampling = {samples, 9, BATCH, turn % REPLICAS, REPLICAS, 1};
            rumor_sample_indices(&sampling, turn / REPLICAS, stream + turn * BATCH);
        }
        size_t seen[MOST] = {0};
        for (size_t at = 0; at < 2 * samples; at++) {
            assert_in_range(stream[at], 0, samples - 1);
            assert_int_equal(seen[stream[at]]++, at / samples);
        }
        if (samples >= 64) {
            assert_memory_not_equal(stream, stream + samples, samples * sizeof *stream);
        }
    }
}

static void seeds_give_every_order_an_even_chance(void **state)
{
    (void)state;
    enum { SAMPLES = 10, PAIRS = SAMPLES * (SAMPLES - 1), EACH = 200 };
    int counts[SAMPLES][SAMPLES] = {0};
    for (uint64_t seed = 0; seed < (uint64_t)PAIRS * EACH; seed++) {
        uint64_t pair[2];
        rumor_sample_indices(&(rumor_sampling){SAMPLES, seed, 2, 0, 1, 1}, 0, pair);
        counts[pair[0]][pair[1]]++;
    }
    double chi_square = 0;
    for (int a = 0; a < SAMPLES; a++) {
        for (int b = 0; b < SAMPLES; b++) {
            chi_square += a == b ? 0 : pow(counts[a][b] - EACH, 2) / EACH;
        }
    }
    assert_true(chi_square < 136); /* the 99.9th percentile for 89 degrees of freedom */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(batches_scale_x_and_not_y),
        cmocka_unit_test(y_is_optional),
        cmocka_unit_test(files_that_do_not_fit_the_model_are_named),
        cmocka_unit_test(labels_must_be_classes),
        cmocka_unit_test(values_must_be_finite_as_fp32),
        cmocka_unit_test(unshuffled_samples_follow_on_and_wrap),
        cmocka_unit_test(each_shuffled_pass_holds_every_sample_once),
        cmocka_unit_test(seeds_give_every_order_an_even_chance),
    };
    return cmocka_run_group_tests(tests, scratch_enter, scratch_leave);
}
