/* Job files as people write and save them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "coordinator/cli/job_file.h"
#include "tests/unit/check.h"
#include "tests/unit/spec/expect.h"

static rumor_status parse(rumor_arena *arena, const char *text, Rumor__V1__JobSpec **out,
                          rumor_error *err)
{
    return rumor_job_text_parse(arena, text, strlen(text), out, err);
}

static void the_field_decides_what_a_scalar_is(void **state)
{
    (void)state;
    static const job_row rows[] = {
        {"name: 123", "'name':'123'"},
        {"name: 1e3", "'name':'1e3'"},
        {"name: no", "'name':'no'"},
        {"name: 'null'", "'name':'null'"},
        {"lrScale: 2e-3", "'lrScale':0.002"},
        {"lrScale: .5", "'lrScale':0.5"},
        {"lrScale: +1.", "'lrScale':1.0"},
        {"workers: '4'", "'workers':4,"},
        {"workers: 04", "'workers':4,"},
        {"workers: 10_000", "'workers':10000,"},
        {"workers: 1e4", "'workers':10000,"},
        {"data: {shuffle: No}", "'shuffle':false"},
        {"data: {shuffle: TRUE}", "'shuffle':true"},
        {"name: a\nsync:\ncheckpoint: ~\noutput: null", "'output':''}"},
        {"model: {ops: [{inputs: [x, y, 1]}]}", "'inputs':['x','y','1']"},
        {"launch: {kubernetes: {env: {A: 010, B: true}}}", "'env':{'A':'010','B':'true'}"},
    };
    expect_jobs(parse, rows, RUMOR_COUNT(rows));
}

static void the_way_it_was_saved_makes_no_difference(void **state)
{
    (void)state;
    static const char want[] = "'name':'a','workers':2,";
    static const job_row rows[] = {
        {"\xEF\xBB\xBFname: a\r\nworkers: 2\r\n", want},
        {"\xEF\xBB\xBF\r\n{\r\n\t\"name\": \"a\",\r\n\t\"workers\": 2\r\n}", want},
        {"name: a\rworkers: 2", want},
        {"{name: a, workers: 2}", want},
        {"%YAML 1.2\n---\n# a job\nname: a  # its name\nworkers: 2\n...\n", want},
        {"---\n---\nname: a\nworkers: 2\n---\n", want},
    };
    expect_jobs(parse, rows, RUMOR_COUNT(rows));
}

static void utf16_is_read_in_either_byte_order(void **state)
{
    (void)state;
    static const char *const texts[] = {"workers: 2\r\n", "{\"workers\": 2}"};
    for (size_t i = 0; i < 2 * RUMOR_COUNT(texts); i++) {
        const char *text = texts[i / 2];
        size_t low = i % 2;
        char wide[64] = {0};
        wide[low] = '\xFF';
        wide[1 - low] = '\xFE';
        for (size_t j = 0; text[j]; j++) {
            wide[2 + 2 * j + low] = text[j];
        }
        rumor_arena arena = {0};
        Rumor__V1__JobSpec *spec = NULL;
        size_t size = 2 + 2 * strlen(text);
        assert_int_equal(rumor_job_text_parse(&arena, wide, size, &spec, NULL), RUMOR_OK);
        assert_int_equal(spec->workers, 2);
        assert_int_equal(rumor_job_text_parse(&arena, wide, size - 1, &spec, NULL), RUMOR_INVALID);
        rumor_arena_free(&arena);
    }
}

static void anchors_and_merges_are_followed(void **state)
{
    (void)state;
    static const job_row rows[] = {
        {"workers: &n 3\ngrid: {dims: [*n]}", "'dims':[3]"},
        {"data: {train: &d {x: a, y: b}, test: *d}", "'test':{'x':'a','y':'b'}"},
        {"data: {train: &d {x: a, y: b}, test: {x: c, <<: *d}}", "'test':{'x':'c','y':'b'}"},
        {"data: {test: {<<: [{x: a}, {x: b, y: c}]}}", "'test':{'x':'a','y':'c'}"},
    };
    expect_jobs(parse, rows, RUMOR_COUNT(rows));
}

static void mistakes_name_their_cause(void **state)
{
    (void)state;
    static const job_row rows[] = {
        {"", "the file is empty"},
        {"# nothing\n", "the file is empty"},
        {"name: a\nworkers: 1\nname: b", "line 3: 'name' is given twice"},
        {"name: a\n---\nname: b", "line 3: a second document"},
        {"sync:\n\tevery: 2", "indent with spaces"},
        {"name: a\n# caf\xE9\n", "line 2: incomplete UTF-8"},
        {"name: [a", "invalid YAML at line 2"},
        {"{\"name\": \"a\",}", "JSON has no comments or trailing commas"},
        {"name: a\nworkers:\xC2\xA0 2\ndevice: cpu", "(line 2 has a non-breaking space)"},
        {"```yaml\nname: a\n```", "(line 1 has a Markdown fence)"},
        {"- name: a", "expected an object with named fields, not a list"},
        {"name: {a: b}", "name: expected text, not an object"},
        {"sync: gossip", "sync: expected an object with named fields, not \"gossip\""},
        {"sync: {stalenes: [1]}", "sync.stalenes: unknown field 'stalenes'; did you mean"},
        {"train: {steps: 0100}", "0100 could be octal or decimal"},
        {"train:\n  steps: 1,500", "train.steps: expected a whole number"},
        {"lrScale: .inf", "lrScale: expected a number"},
        {"data: {shuffle: maybe}", "data.shuffle: expected true or false, not \"maybe\""},
        {"name: \"a\\0b\"", "name: the text holds a NUL"},
        {"\"name\\0\": a", "a key must be plain text"},
        {"[a]: b", "a key must be plain text"},
        {"sync: {<<: 1}", "`<<` takes mappings"},
        {"sync: &s {<<: *s}", "aliases nest more than 32 deep"},
    };
    expect_refusals(parse, rows, RUMOR_COUNT(rows));
}

static char *repeat(rumor_arena *arena, const char *piece, size_t count)
{
    char *text = rumor_arena_alloc(arena, count + 1, strlen(piece));
    for (char *end = text; count > 0; count--) {
        end = stpcpy(end, piece);
    }
    return text;
}

static void input_past_the_limits_is_refused(void **state)
{
    (void)state;
    rumor_arena arena = {0};
    const job_row rows[] = {
        {repeat(&arena, "[", 100000), "nested more than 32 deep"},
        {repeat(&arena, "- &a 1\n", 1001), "more than 1000 anchors"},
        {rumor_arena_printf(&arena, "name: &a %s\ngrid: {axes: [%s]}", repeat(&arena, "a", 1 << 16),
                            repeat(&arena, "*a,", 1000)),
         "aliases expand to more than"},
    };
    expect_refusals(parse, rows, RUMOR_COUNT(rows));
    rumor_arena_free(&arena);
}

static void paths_are_made_absolute(void **state)
{
    (void)state;
    static const job_row rows[] = {
        {"x.npy", "/jobs/x.npy"}, {"./runs//a/", "/jobs/runs/a"},
        {"../x", "/jobs/../x"},   {".", "/jobs"},
        {"/data/.x", "/data/.x"}, {"/", "/"},
        {"~/x", "/home/me/x"},    {"~x", "/jobs/~x"},
    };
    setenv("HOME", "/home/me", 1);
    rumor_arena arena = {0};
    char *path = NULL;
    for (size_t i = 0; i < RUMOR_COUNT(rows); i++) {
        assert_int_equal(rumor_path_resolve(&arena, "/jobs", rows[i].text, &path, NULL), RUMOR_OK);
        assert_string_equal(path, rows[i].want);
    }
    assert_int_equal(rumor_path_resolve(&arena, "/caf\xE9", "x", &path, NULL), RUMOR_INVALID);
    rumor_arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_field_decides_what_a_scalar_is),
        cmocka_unit_test(the_way_it_was_saved_makes_no_difference),
        cmocka_unit_test(utf16_is_read_in_either_byte_order),
        cmocka_unit_test(anchors_and_merges_are_followed),
        cmocka_unit_test(mistakes_name_their_cause),
        cmocka_unit_test(input_past_the_limits_is_refused),
        cmocka_unit_test(paths_are_made_absolute),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
