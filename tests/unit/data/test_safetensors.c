/* Writing safetensors images, and reading sound and unsound ones. */
#include <endian.h>
#include <sys/stat.h>

#include "common/dtype.h"
#include "common/formats/safetensors.h"
#include "common/macros.h"
#include "tests/unit/check.h"
#include "tests/unit/data/scratch.h"

static rumor_status adopt(const char *header, size_t data_size, rumor_safetensors *out,
                          rumor_error *err)
{
    size_t length = strlen(header);
    uint64_t stored = htole64(length);
    char *image = calloc(1, sizeof stored + length + data_size + 1);
    memcpy(image, &stored, sizeof stored);
    memcpy(image + sizeof stored, header, length + 1);
    return rumor_safetensors_adopt(image, sizeof stored + length + data_size, out, err);
}

static void tensors_keep_their_order_and_are_aligned(void **state)
{
    (void)state;
    static const uint64_t odd[] = {3, 1};
    static const uint64_t empty[] = {0};
    static const rumor_stored_tensor tensors[] = {
        {.name = "z", .dtype = RUMOR_UINT8, .dims = 2, .shape = odd},
        {.name = "say \"h\xC3\xA9\"", .dtype = RUMOR_BF16, .dims = 1, .shape = odd},
        {.name = "empty", .dtype = RUMOR_FP32, .dims = 1, .shape = empty},
        {.name = "scalar", .dtype = RUMOR_INT64},
    };
    static const size_t sizes[] = {3, 6, 0, 8};
    rumor_safetensors made;
    ASSERT_OK(rumor_safetensors_create(tensors, 4, &(rumor_metadata){"step", "7"}, 1, &made, &err));
    for (size_t i = 0; i < 4; i++) {
        assert_string_equal(made.tensors[i].name, tensors[i].name);
        assert_int_equal((uintptr_t)made.tensors[i].data % rumor_dtype_size(tensors[i].dtype), 0);
        memset(made.tensors[i].data, (int)i + 1, sizes[i]);
    }
    write_bytes("model", made.bytes, made.size);
    rumor_safetensors read;
    ASSERT_OK(rumor_safetensors_open("model", &read, &err));
    assert_int_equal(read.count, 4);
    for (size_t i = 0; i < 4; i++) {
        const rumor_stored_tensor *found = rumor_safetensors_find(&read, tensors[i].name);
        assert_int_equal(found->dtype, tensors[i].dtype);
        assert_int_equal(found->dims, tensors[i].dims);
        assert_int_equal(found->size, sizes[i]);
        assert_true(sizes[i] == 0 || ((uint8_t *)found->data)[sizes[i] - 1] == i + 1);
    }
    assert_memory_equal(rumor_safetensors_find(&read, "z")->shape, odd, sizeof odd);
    assert_null(rumor_safetensors_find(&read, "__metadata__"));
    assert_string_equal(rumor_safetensors_metadata(&read, "step"), "7");
    assert_null(rumor_safetensors_metadata(&read, "epoch"));
    rumor_safetensors_free(&read);
    rumor_safetensors_free(&made);
}

static void the_layout_is_that_of_the_format(void **state)
{
    (void)state;
    static const char want[] = "\x38\0\0\0\0\0\0\0{\"w\":{\"dtype\":\"F32\",\"shape\":[1],"
                               "\"data_offsets\":[0,4]}}  \0\0\0\0";
    rumor_stored_tensor tensor = {.name = "w", .dims = 1, .shape = &(uint64_t){1}};
    rumor_safetensors made;
    ASSERT_OK(rumor_safetensors_create(&tensor, 1, NULL, 0, &made, &err));
    assert_int_equal(made.size, sizeof want - 1);
    assert_memory_equal(made.bytes, want, made.size);
    rumor_safetensors_free(&made);
    ASSERT_OK(rumor_safetensors_create(NULL, 0, NULL, 0, &made, &err));
    assert_int_equal(made.count, 0);
    rumor_safetensors_free(&made);
}

static void impossible_tensors_are_not_written(void **state)
{
    (void)state;
    static const uint64_t huge[] = {1ULL << 40, 1ULL << 40};
    static const struct {
        rumor_stored_tensor second;
        const char *words;
    } cases[] = {
        {{.name = "a"}, "'a' is taken"},
        {{.name = "__metadata__"}, "is taken"},
        {{.name = "\xFF"}, "UTF-8"},
        {{.name = "b", .dtype = 99}, "known type"},
        {{.name = "b", .dims = 2, .shape = huge}, "'b' is too large"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        rumor_stored_tensor tensors[] = {{.name = "a"}, cases[i].second};
        rumor_safetensors made;
        ASSERT_FAILS(rumor_safetensors_create(tensors, 2, NULL, 0, &made, &err), RUMOR_INVALID,
                     cases[i].words);
    }
}

#define ENTRY(name, type, shape, span)                                                             \
    "\"" name "\":{\"dtype\":\"" type "\",\"shape\":" shape ",\"data_offsets\":" span "}"

static void unsound_headers_are_refused(void **state)
{
    (void)state;
    static const struct {
        const char *header;
        size_t data_size;
        const char *words;
    } cases[] = {
        {"[]", 0, "not a safetensors file"},
        {"{\"a\":", 0, "not valid JSON"},
        {"{\"a\":1}", 0, "tensor 'a': it needs a dtype"},
        {"{\"__metadata__\":{\"a\":1}}", 0, "only text"},
        {"{" ENTRY("a", "C64", "[1]", "[0,8]") "}", 8, "type C64"},
        {"{" ENTRY("a", "U8", "[-1]", "[0,1]") "}", 1, "its shape"},
        {"{" ENTRY("a", "U8", "[4294967296,4294967296]", "[0,0]") "}", 0, "its shape"},
        {"{" ENTRY("a", "F32", "[2]", "[0,4]") "}", 8, "do not span its 8 bytes"},
        {"{" ENTRY("a", "U8", "[2]", "[-1,1]") "}", 2, "do not span"},
        {"{" ENTRY("a", "U8", "[2]", "[0,2]") "}", 1, "cut short"},
        {"{" ENTRY("a", "U8", "[2]", "[0,2]") "}", 5, "3 bytes follow"},
        {"{" ENTRY("a", "U8", "[2]", "[1,3]") "}", 3, "gap"},
        {"{" ENTRY("a", "U8", "[2]", "[0,2]") "," ENTRY("b", "U8", "[2]", "[1,3]") "}", 3, "'b'"},
        {"{" ENTRY("a", "U8", "[1]", "[0,1]") "," ENTRY("a", "U8", "[1]", "[1,2]") "}", 2, "JSON"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        rumor_safetensors file;
        ASSERT_FAILS(adopt(cases[i].header, cases[i].data_size, &file, &err), RUMOR_INVALID,
                     cases[i].words);
        assert_null(file.bytes);
    }
}

static void other_files_are_refused_by_path(void **state)
{
    (void)state;
    static const struct {
        const char *bytes;
        size_t size;
        const char *words;
    } cases[] = {
        {BYTES(""), "model is empty"},
        {BYTES("PK\3\4......"), "model: this is a zip archive"},
        {BYTES("\3\0\0\0\0\0\0\0{}"), "model: the file is cut short"},
        {BYTES("\0\0\0\0\0\0\0\x80{}"), "model: the header is larger than the limit"},
    };
    rumor_safetensors file;
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        write_bytes("model", cases[i].bytes, cases[i].size);
        ASSERT_FAILS(rumor_safetensors_open("model", &file, &err), RUMOR_INVALID, cases[i].words);
    }
    ASSERT_FAILS(rumor_safetensors_open("absent", &file, &err), RUMOR_NOT_FOUND, "absent");
    assert_int_equal(mkfifo("pipe", 0600), 0);
    ASSERT_FAILS(rumor_safetensors_open("pipe", &file, &err), RUMOR_INVALID, "not a regular file");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tensors_keep_their_order_and_are_aligned),
        cmocka_unit_test(the_layout_is_that_of_the_format),
        cmocka_unit_test(impossible_tensors_are_not_written),
        cmocka_unit_test(unsound_headers_are_refused),
        cmocka_unit_test(other_files_are_refused_by_path),
    };
    return cmocka_run_group_tests(tests, scratch_enter, scratch_leave);
}
