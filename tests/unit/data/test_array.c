/* IDX and .npy files, as they are saved and as they go wrong. */
#include <unistd.h>
#include <zlib.h>

#include "common/dtype.h"
#include "common/files.h"
#include "common/formats/array.h"
#include "common/macros.h"
#include "tests/unit/check.h"
#include "tests/unit/data/scratch.h"

static void expect_array(const char *name, uint64_t samples, uint32_t features, const double *want)
{
    rumor_array array;
    ASSERT_OK(rumor_array_read("a", &array, &err));
    assert_int_equal(array.samples, samples);
    assert_int_equal(array.features, features);
    for (size_t i = 0; i < samples * features; i++) {
        double got;
        rumor_dtype_convert(&got, RUMOR_FP64,
                            (char *)array.data + i * rumor_dtype_size(array.dtype), array.dtype, 1);
        if (got != want[i]) {
            FAIL("%s: value %zu is %g, not %g", name, i, got, want[i]);
        }
    }
    rumor_array_free(&array);
}

static void expect_refusal(rumor_status status, const char *words)
{
    rumor_array array;
    ASSERT_FAILS(rumor_array_read("a", &array, &err), status, words);
    ASSERT_FAILS(rumor_array_read("a", &array, &err), status, "a: ");
    assert_null(array.data);
}

static void every_npy_type_and_byte_order_is_read(void **state)
{
    (void)state;
    static const struct {
        const char *descr;
        const char *bytes;
        size_t size;
        double want;
    } cases[] = {
        {"|b1", BYTES("\1"), 1},
        {"|u1", BYTES("\xFE"), 254},
        {"|i1", BYTES("\xFE"), -2},
        {"<i2", BYTES("\xFE\xFF"), -2},
        {">i2", BYTES("\1\2"), 258},
        {"<u2", BYTES("\xFE\xFF"), 65534},
        {">u2", BYTES("\xFF\xFE"), 65534},
        {"<i4", BYTES("\xFE\xFF\xFF\xFF"), -2},
        {">u4", BYTES("\xFF\xFF\xFF\xFE"), 4294967294.0},
        {"<i8", BYTES("\xFE\xFF\xFF\xFF\xFF\xFF\xFF\xFF"), -2},
        {"<u8", BYTES("\0\0\0\0\0\0\0\x80"), 0x1p63},
        {"<f2", BYTES("\0\xBE"), -1.5},
        {"<f4", BYTES("\0\0\xC0\x3F"), 1.5},
        {">f4", BYTES("\x3F\xC0\0\0"), 1.5},
        {">f8", BYTES("\x3F\xF8\0\0\0\0\0\0"), 1.5},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        write_npy("a", cases[i].descr, "(1,)", cases[i].bytes, cases[i].size);
        expect_array(cases[i].descr, 1, 1, &cases[i].want);
    }
}

static void npy_headers_of_other_writers_are_read(void **state)
{
    (void)state;
    static const double want[] = {1, 2};
    write_npy_dict("a", "{\"shape\":(1L,2L),\"fortran_order\":False,\"descr\":\"u1\"}", "\1\2", 2);
    expect_array("reordered", 1, 2, want);
    write_bytes("a", BYTES("\x93NUMPY\2\0\x32\0\0\0"
                           "{'descr':'|u1','fortran_order':False,'shape':(2,)}\1\2"));
    expect_array("version 2", 2, 1, want);
    write_npy("a", "<u2", "(0, 3)", "", 0);
    expect_array("no samples", 0, 3, want);
}

static void fortran_order_becomes_rows(void **state)
{
    (void)state;
    enum {
        SAMPLES = 70,
        HEIGHT = 2,
        WIDTH = 3,
        DEPTH = 4,
        COUNT = SAMPLES * HEIGHT * WIDTH * DEPTH
    };
    uint16_t stored[DEPTH][WIDTH][HEIGHT][SAMPLES];
    double want[COUNT];
    for (int i = 0; i < COUNT; i++) {
        stored[i % DEPTH][i / DEPTH % WIDTH][i / DEPTH / WIDTH % HEIGHT][i / (COUNT / SAMPLES)] = i;
        want[i] = i;
    }
    write_npy_dict("a", "{'descr': '<u2', 'fortran_order': True, 'shape': (70, 2, 3, 4), }", stored,
                   sizeof stored);
    expect_array("Fortran order", SAMPLES, COUNT / SAMPLES, want);
}

static const char IDX_SHORTS[] = "\0\0\x0B\3\0\0\0\2\0\0\0\1\0\0\0\2\0\1\1\0\xFF\xFF\0\0";

static void write_gzipped(const void *bytes, size_t size)
{
    gzFile file = gzopen("a", "wb1");
    assert_int_equal(gzfwrite(bytes, 1, size, file), size);
    assert_int_equal(gzclose(file), Z_OK);
}

static void idx_is_read_plain_or_gzipped(void **state)
{
    (void)state;
    static const double want[] = {1, 256, -1, 0};
    write_bytes("a", BYTES(IDX_SHORTS));
    expect_array("plain", 2, 2, want);
    write_gzipped(BYTES(IDX_SHORTS));
    expect_array("gzipped", 2, 2, want);
}

static void a_file_of_several_megabytes_arrives_whole(void **state)
{
    (void)state;
    enum { HEADER = 8, COUNT = 0x300001 };
    static uint8_t image[HEADER + COUNT] = {0, 0, 8, 1, 0, 0x30, 0, 1};
    for (size_t i = HEADER; i < sizeof image; i++) {
        image[i] = i % 251;
    }
    write_gzipped(image, sizeof image);
    rumor_array array;
    ASSERT_OK(rumor_array_read("a", &array, &err));
    assert_int_equal(array.samples, COUNT);
    assert_int_equal(memcmp(array.data, image + HEADER, COUNT), 0);
    rumor_array_free(&array);
}

static void every_truncation_and_a_bad_checksum_are_refused(void **state)
{
    (void)state;
    for (size_t size = 0; size < sizeof IDX_SHORTS - 1; size++) {
        write_bytes("a", IDX_SHORTS, size);
        expect_refusal(RUMOR_INVALID, "cut short");
    }
    write_gzipped(BYTES(IDX_SHORTS));
    char *bytes;
    size_t whole;
    ASSERT_OK(rumor_file_read("a", 1000, &bytes, &whole, &err));
    for (size_t size = 0; size < whole; size++) {
        write_bytes("a", bytes, size);
        expect_refusal(RUMOR_INVALID, "");
    }
    bytes[whole - 8] ^= 1;
    write_bytes("a", bytes, whole);
    expect_refusal(RUMOR_INVALID, "gzip data is damaged");
    free(bytes);
}

static void other_files_are_refused_by_cause(void **state)
{
    (void)state;
    static const struct {
        const char *bytes;
        size_t size;
        const char *words;
    } cases[] = {
        {BYTES("label,pixel1\n"), "not an IDX or .npy file"},
        {BYTES("PK\3\4...."), ".npz"},
        {BYTES("\0\0\x0A\1"), "0x0a is no IDX type"},
        {BYTES("\0\0\x08\x21"), "more dimensions than the limit of 32"},
        {BYTES("\0\0\x08\0\7"), "a single number"},
        {BYTES("\0\0\x08\1\0\0\0\1\7\7"), "more data than its header says"},
        {BYTES("\x93NUMPY\4\0"), "version 1, 2 or 3"},
        {BYTES("\x93NUMPY\2\0\x11\x27\0\0"), "limit of 10000 bytes"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        write_bytes("a", cases[i].bytes, cases[i].size);
        expect_refusal(RUMOR_INVALID, cases[i].words);
    }
    write_npy_dict("a", "{'descr': [('x', '<f4')], 'fortran_order': False, 'shape': (1,)}", "", 0);
    expect_refusal(RUMOR_INVALID, "records");
    write_npy_dict("a", "{'descr': '<f4', 'shape': (1,)}", "", 0);
    expect_refusal(RUMOR_INVALID, "'fortran_order'");
    assert_int_equal(unlink("a"), 0);
    expect_refusal(RUMOR_NOT_FOUND, "No such file");
    rumor_array array;
    ASSERT_FAILS(rumor_array_read(".", &array, &err), RUMOR_IO, "Is a directory");
}

static void impossible_npy_types_and_shapes_are_refused(void **state)
{
    (void)state;
    static const struct {
        const char *descr;
        const char *shape;
        rumor_status status;
        const char *words;
    } cases[] = {
        {"|O", "(1,)", RUMOR_INVALID, "type '|O'"},
        {"<c8", "(1,)", RUMOR_INVALID, "type '<c8'"},
        {"<f16", "(1,)", RUMOR_INVALID, "type '<f16'"},
        {"<f4", "()", RUMOR_INVALID, "a single number"},
        {"<f4", "(-1,)", RUMOR_INVALID, "'shape'"},
        {"<f4", "(5, 0)", RUMOR_INVALID, "samples are empty"},
        {"<f4", "(1, 2147483648)", RUMOR_INVALID, "limit of 2147483647"},
        {"<f4", "(1, 2, 9223372036854775808)", RUMOR_INVALID, "limit of 2147483647"},
        {"<f4", "(4611686018427387904, 4)", RUMOR_EXHAUSTED, "do not fit"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        write_npy("a", cases[i].descr, cases[i].shape, "", 0);
        expect_refusal(cases[i].status, cases[i].words);
    }
}

static void peeking_needs_only_the_header(void **state)
{
    (void)state;
    write_npy("a", "<f4", "(1000000000000, 28, 28)", "", 0);
    rumor_array array;
    ASSERT_OK(rumor_array_peek("a", &array, &err));
    assert_int_equal(array.samples, 1000000000000);
    assert_int_equal(array.features, 784);
    assert_null(array.data);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_npy_type_and_byte_order_is_read),
        cmocka_unit_test(npy_headers_of_other_writers_are_read),
        cmocka_unit_test(fortran_order_becomes_rows),
        cmocka_unit_test(idx_is_read_plain_or_gzipped),
        cmocka_unit_test(a_file_of_several_megabytes_arrives_whole),
        cmocka_unit_test(every_truncation_and_a_bad_checksum_are_refused),
        cmocka_unit_test(other_files_are_refused_by_cause),
        cmocka_unit_test(impossible_npy_types_and_shapes_are_refused),
        cmocka_unit_test(peeking_needs_only_the_header),
    };
    return cmocka_run_group_tests(tests, scratch_enter, scratch_leave);
}
