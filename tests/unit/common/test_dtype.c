/* Conversions between element types. */
#include <math.h>

#include "common/dtype.h"
#include "common/macros.h"
#include "tests/unit/check.h"

struct format {
    rumor_dtype dtype;
    int fraction_bits;
    int bias;
    uint16_t infinity;
};

static const struct format FORMATS[] = {{RUMOR_FP16, 10, 15, 0x7C00}, {RUMOR_BF16, 7, 127, 0x7F80}};

/* By the definition, with infinity standing for the next power of two. */
static double value_of(struct format format, uint16_t bits)
{
    int exponent = bits >> format.fraction_bits;
    int fraction = bits & ((1 << format.fraction_bits) - 1);
    return ldexp(fraction + (exponent ? 1 << format.fraction_bits : 0),
                 RUMOR_MAX(exponent, 1) - format.bias - format.fraction_bits);
}

static uint16_t narrow(struct format format, double value)
{
    uint16_t bits;
    rumor_dtype_convert(&bits, format.dtype, &value, RUMOR_FP64, 1);
    return bits;
}

static double widen(struct format format, uint16_t bits)
{
    double value;
    rumor_dtype_convert(&value, RUMOR_FP64, &bits, format.dtype, 1);
    return value;
}

static void every_16_bit_value_rounds_to_nearest_even(void **state)
{
    (void)state;
    for (size_t i = 0; i < RUMOR_COUNT(FORMATS); i++) {
        struct format format = FORMATS[i];
        for (uint16_t bits = 0; bits < format.infinity; bits++) {
            double value = value_of(format, bits);
            double tie = (value + value_of(format, bits + 1)) / 2;
            assert_true(widen(format, bits) == value && widen(format, bits | 0x8000) == -value);
            assert_int_equal(narrow(format, value), bits);
            assert_int_equal(narrow(format, -value), bits | 0x8000);
            assert_int_equal(narrow(format, nextafter(tie, 0)), bits);
            assert_int_equal(narrow(format, tie), bits + bits % 2);
            assert_int_equal(narrow(format, nextafter(tie, INFINITY)), bits + 1);
        }
        assert_int_equal(narrow(format, 1e300), format.infinity);
        assert_int_equal(narrow(format, INFINITY), format.infinity);
        assert_true(widen(format, format.infinity) == INFINITY);
        assert_true(isnan(widen(format, narrow(format, NAN))));
    }
}

static void integers_round_and_saturate(void **state)
{
    (void)state;
    static const double values[] = {-1e30, -1.5, 0.5, 2.6, 1e30, NAN};
    int8_t small[6];
    int64_t wide[6];
    uint8_t flags[6];
    rumor_dtype_convert(small, RUMOR_INT8, values, RUMOR_FP64, 6);
    assert_memory_equal(small, ((int8_t[]){-128, -2, 0, 3, 127, 0}), sizeof small);
    rumor_dtype_convert(wide, RUMOR_INT64, values, RUMOR_FP64, 6);
    assert_memory_equal(wide, ((int64_t[]){INT64_MIN, -2, 0, 3, INT64_MAX, 0}), sizeof wide);
    rumor_dtype_convert(flags, RUMOR_BOOL, small, RUMOR_INT8, 6);
    assert_memory_equal(flags, "\1\1\0\1\1\0", sizeof flags);
}

static void every_pair_of_types_converts_unaligned(void **state)
{
    (void)state;
    enum { COUNT = 600 };
    uint8_t start[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        start[i] = i % 101;
    }
    for (rumor_dtype from = RUMOR_FP32; from < RUMOR_BOOL; from++) {
        for (rumor_dtype to = RUMOR_FP32; to < RUMOR_BOOL; to++) {
            char first[8 * COUNT + 1];
            char second[8 * COUNT + 1];
            uint8_t end[COUNT];
            rumor_dtype_convert(first + 1, from, start, RUMOR_UINT8, COUNT);
            rumor_dtype_convert(second + 1, to, first + 1, from, COUNT);
            rumor_dtype_convert(end, RUMOR_UINT8, second + 1, to, COUNT);
            assert_memory_equal(end, start, COUNT);
        }
    }
}

static void only_trainable_types_are_parsed(void **state)
{
    (void)state;
    rumor_dtype dtype;
    ASSERT_OK(rumor_dtype_parse("sync.wire", "fp16", &dtype, &err));
    assert_string_equal(rumor_dtype_name(dtype), "fp16");
    ASSERT_FAILS(rumor_dtype_parse("sync.wire", "fp64", &dtype, &err), RUMOR_INVALID,
                 "sync.wire: ");
    assert_int_equal(rumor_dtype_size(RUMOR_COMPLEX64 + 1), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_16_bit_value_rounds_to_nearest_even),
        cmocka_unit_test(integers_round_and_saturate),
        cmocka_unit_test(every_pair_of_types_converts_unaligned),
        cmocka_unit_test(only_trainable_types_are_parsed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
