/* The JSON mapper and the check of binary messages. */
#include <rumor/v1/coordinator.pb-c.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "proto/json.h"
#include "tests/unit/check.h"

/* A message with the types that the real ones may lack. */
typedef struct {
    ProtobufCMessage base;
    int32_t small;
    int64_t wide;
    uint64_t huge;
    float single;
    ProtobufCBinaryData blob;
} scalars;

#define FIELD(member, number, kind)                                                                \
    {                                                                                              \
        .name = #member, .id = (number), .label = PROTOBUF_C_LABEL_NONE,                           \
        .type = PROTOBUF_C_TYPE_##kind, .offset = offsetof(scalars, member)                        \
    }

static void init_scalars(ProtobufCMessage *message);

static const ProtobufCFieldDescriptor scalar_fields[] = {
    FIELD(small, 1, INT32),  FIELD(wide, 2, INT64), FIELD(huge, 3, UINT64),
    FIELD(single, 4, FLOAT), FIELD(blob, 5, BYTES),
};
static const ProtobufCMessageDescriptor scalars_type = {
    .name = "Scalars",
    .sizeof_message = sizeof(scalars),
    .n_fields = RUMOR_COUNT(scalar_fields),
    .fields = scalar_fields,
    .message_init = init_scalars,
};

static void init_scalars(ProtobufCMessage *message)
{
    message->descriptor = &scalars_type;
}

#define JOB (&rumor__v1__job_spec__descriptor)

typedef struct {
    const ProtobufCMessageDescriptor *type;
    const char *text;
    const char *want;
} row;

static void values_come_back_in_their_canonical_form(void **state)
{
    (void)state;
    static const row rows[] = {
        {&rumor__v1__grid_spec__descriptor, "{}", "{\"axes\":[],\"dims\":[]}"},
        {&rumor__v1__outer_spec__descriptor, "{}", "{\"kind\":\"\"}"},
        {&rumor__v1__outer_spec__descriptor, "{\"momentum\":0,\"lr\":null}",
         "{\"kind\":\"\",\"momentum\":0.0}"},
        {JOB, "{\"min_workers\":2}", "\"minWorkers\":2"},
        {JOB, "{\"minWorkers\":\"2\"}", "\"minWorkers\":2"},
        {JOB, "\xEF\xBB\xBF{\"workers\":1e3}", "\"workers\":1000,"},
        {JOB, "{\"workers\":4294967295}", "\"workers\":4294967295,"},
        {JOB, "{\"lrScale\":0.004}", "\"lrScale\":0.004}"},
        {JOB, "{\"lrScale\":0.30000000000000004}", "\"lrScale\":0.30000000000000004}"},
        {JOB, "{\"lrScale\":\"-Infinity\"}", "\"lrScale\":\"-Infinity\"}"},
        {JOB, "{\"lrScale\":\"NaN\"}", "\"lrScale\":\"NaN\"}"},
        {JOB, "{\"name\":\"\\u00e9\\\"\\n\"}", "\"name\":\"\xC3\xA9\\\"\\n\""},
        {JOB, "{\"launch\":{\"kubernetes\":{\"env\":{\"b_c\":\"1\",\"A\":\"\"}}}}",
         "\"env\":{\"b_c\":\"1\",\"A\":\"\"}"},
        {&rumor__v1__standing__descriptor, "{\"activity\":2}", "\"activity\":\"ACTIVITY_AWAY\""},
        {&rumor__v1__standing__descriptor, "{\"activity\":\"ACTIVITY_AWAY\"}", "ACTIVITY_AWAY"},
        {&rumor__v1__standing__descriptor, "{\"activity\":-7}", "\"activity\":-7"},
        {&scalars_type, "{\"small\":-2147483648}", "\"small\":-2147483648"},
        {&scalars_type, "{\"wide\":-9223372036854775808}", "\"-9223372036854775808\""},
        {&scalars_type, "{\"huge\":\"18446744073709551615\"}", "\"18446744073709551615\""},
        {&scalars_type, "{\"single\":0.5}", "\"single\":0.5"},
        {&scalars_type, "{\"blob\":\"Zm9vYg==\"}", "\"Zm9vYg==\""},
        {&scalars_type, "{\"blob\":\"-_8\"}", "\"+/8=\""},
    };
    for (size_t i = 0; i < RUMOR_COUNT(rows); i++) {
        rumor_arena arena = {0};
        rumor_error err;
        void *message = NULL;
        if (rumor_json_parse(&arena, rows[i].type, rows[i].text, strlen(rows[i].text),
                             (void *)&message, &err) != RUMOR_OK) {
            FAIL("%s: %s", rows[i].text, err.message);
        }
        char *text = rumor_json_print(message, false);
        if (!strstr(text, rows[i].want)) {
            FAIL("%s became %s", rows[i].text, text);
        }
        free(text);
        rumor_arena_free(&arena);
    }
}

static void refusals_start_with_the_path(void **state)
{
    (void)state;
    static const row rows[] = {
        {JOB, "{\"wrokers\":4}", "wrokers: unknown field 'wrokers'; did you mean 'workers'?"},
        {JOB, "{\"optimizer\":{\"weight-decay\":null}}",
         "optimizer.weight-decay: unknown field 'weight-decay'; did you mean 'weightDecay'?"},
        {JOB, "{\"sync\":{\"group\":{\"qqq\":1}}}",
         "sync.group.qqq: unknown field 'qqq'; choose from size, stride"},
        {JOB, "{\"model\":{\"ops\":[{},{\"inputs\":[\"x\",7]}]}}",
         "model.ops[1].inputs[1]: expected text, not 7"},
        {JOB, "{\"model\":{\"ops\":[null]}}", "model.ops[0]: expected an object"},
        {JOB, "{\"launch\":{\"kubernetes\":{\"env\":{\"A\":1}}}}",
         "launch.kubernetes.env.A: expected text"},
        {JOB, "{\"grid\":{\"dims\":4}}", "grid.dims: expected a list, not 4"},
        {JOB, "{\"data\":{\"shuffle\":\"no\"}}", "data.shuffle: expected true or false"},
        {JOB, "{\"workers\":-1}", "workers: expected a whole number from 0 to 4294967295, not -1"},
        {JOB, "{\"workers\":4294967296}", "workers: expected a whole number"},
        {JOB, "{\"workers\":1.5}", "workers: expected a whole number"},
        {JOB, "{\"workers\":true}", "workers: expected a whole number"},
        {JOB, "{\"workers\":\"NaN\"}", "workers: expected a whole number"},
        {JOB, "{\"lrScale\":\"0,5\"}", "lrScale: expected a number, not \"0,5\""},
        {JOB, "{\"minWorkers\":1,\"min_workers\":1}", "minWorkers: given twice"},
        {JOB, "{\"name\":\"a\",\n\"name\":\"b\"}", "invalid JSON at line 2"},
        {JOB, "{\"name\":\"a\\u0000b\"}", "invalid JSON"},
        {JOB, "{\"name\":\"\xFF\"}", "invalid JSON"},
        {JOB, "{} {}", "invalid JSON"},
        {JOB, "", "invalid JSON"},
        {JOB, "[]", "expected an object"},
        {&rumor__v1__standing__descriptor, "{\"activity\":\"activity_away\"}",
         "activity: unknown value 'activity_away'; did you mean 'ACTIVITY_AWAY'?"},
        {&scalars_type, "{\"small\":2147483648}", "small: expected a whole number"},
        {&scalars_type, "{\"huge\":\"18446744073709551616\"}", "huge: expected a whole number"},
        {&scalars_type, "{\"single\":1e39}", "single: expected a number that fits"},
        {&scalars_type, "{\"blob\":\"Zm9v!\"}", "blob: expected base64"},
        {&scalars_type, "{\"blob\":\"Zm9vY\"}", "blob: expected base64"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(rows); i++) {
        rumor_arena arena = {0};
        rumor_error err = {0};
        void *message = NULL;
        rumor_status status = rumor_json_parse(&arena, rows[i].type, rows[i].text,
                                               strlen(rows[i].text), (void *)&message, &err);
        if (status != RUMOR_INVALID ||
            strncmp(err.message, rows[i].want, strlen(rows[i].want)) != 0) {
            FAIL("%s gave %d: %s", rows[i].text, status, err.message);
        }
        rumor_arena_free(&arena);
    }
}

static void indented_output_has_a_line_for_each_value(void **state)
{
    (void)state;
    Rumor__V1__GridSpec grid = RUMOR__V1__GRID_SPEC__INIT;
    grid.axes = (char *[]){"data", "not UTF-8: \xFF"};
    grid.n_axes = 2;
    char *text = rumor_json_print(&grid, true);
    assert_string_equal(
        text, "{\n  \"axes\": [\n    \"data\",\n    \"not UTF-8: ?\"\n  ],\n  \"dims\": []\n}");
    free(text);
}

static void binary_messages_are_checked(void **state)
{
    (void)state;
#define BYTES(literal) literal, sizeof(literal) - 1
    static const struct {
        const char *bytes;
        size_t size;
        const char *want; /* NULL: it is accepted */
    } rows[] = {
        {BYTES(""), NULL},
        {BYTES("\x0A\x02\xC3\xA9\x10\x04"), NULL},
        {BYTES("\xF8\x07\x01"), NULL}, /* a field of a later version */
        {BYTES("\x0A\x03x\0y"), "name: the text holds a NUL character"},
        {BYTES("\x3A\x03\x0A\x01\xFF"), "sync.algorithm: the text is not UTF-8"},
        {BYTES("\x3A\x00\x3A\x00"), "sync: given twice"},
        {BYTES("\x0A\x05xy"), "not a protobuf rumor.v1.JobSpec"},
        {BYTES("\x08\x01"), "not a protobuf rumor.v1.JobSpec"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(rows); i++) {
        rumor_arena arena = {0};
        rumor_error err = {0};
        void *message = NULL;
        rumor_status status =
            rumor_proto_parse(&arena, JOB, rows[i].bytes, rows[i].size, (void *)&message, &err);
        assert_string_equal(err.message, rows[i].want ? rows[i].want : "");
        assert_int_equal(status, rows[i].want ? RUMOR_INVALID : RUMOR_OK);
        rumor_arena_free(&arena);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_come_back_in_their_canonical_form),
        cmocka_unit_test(refusals_start_with_the_path),
        cmocka_unit_test(indented_output_has_a_line_for_each_value),
        cmocka_unit_test(binary_messages_are_checked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
