/* From a process's bytes to the text that is stored. */
#include <stdio.h>

#include "common/macros.h"
#include "coordinator/service/transcript.h"
#include "proto/tail.h"
#include "tests/unit/check.h"

#define BYTES(literal) literal, sizeof(literal) - 1

static void only_text_is_kept_however_it_was_split(void **state)
{
    (void)state;
    static const struct {
        const char *bytes;
        size_t size;
        const char *want;
    } cases[] = {
        {BYTES("a\tb <i>é€😀\r\nc\r\r\n"), "a\tb <i>é€😀\nc\n"},
        {BYTES("start\n\r 10%\r 90%\r"), "start\n 90%"},
        {BYTES("train\n\r eval 1\033[A\n\r eval 2\033[A\rdone\n"), "done\n"},
        {BYTES("\033[1;31mred\033[0m \033]0;title\a\033]8;;x\033\\link\033(B"), "red link"},
        {BYTES("\033[\n\033]open\nnext\033"), "\n\nnext"},
        {BYTES("a\0b\xFF\xC2\x9B\xED\xA0\x80\x7F\xE2\x82"), "a?b?????????"},
        {BYTES("1é\b\b\b2\n\b3"), "2\n3"},
    };
    static rumor_tail tail;
    rumor_arena arena = {0};
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        for (size_t split = 0; split <= cases[i].size; split++) {
            memset(&tail, 0, sizeof tail);
            rumor_tail_add(&tail, cases[i].bytes, split);
            rumor_tail_add(&tail, cases[i].bytes + split, cases[i].size - split);
            assert_string_equal(rumor_transcript_clean(&arena, tail.bytes, tail.size),
                                cases[i].want);
        }
    }
    rumor_arena_free(&arena);
}

static void a_tail_keeps_its_last_whole_lines_and_a_bar_pushes_none_out(void **state)
{
    (void)state;
    static rumor_tail tail;
    char line[32];
    for (int i = 0; i < 20000; i++) {
        const char *end = i < 10000 ? "\n" : "\r";
        rumor_tail_add(&tail, line, (size_t)snprintf(line, sizeof line, "line %05d%s", i, end));
    }
    assert_int_equal(tail.newlines, 10000);
    assert_in_range(tail.size, RUMOR_TAIL_BYTES * 3 / 4, RUMOR_TAIL_BYTES);
    assert_memory_equal(tail.bytes, "line 0", 6);
    assert_memory_equal(tail.bytes + tail.size - 21, "line 09999\nline 19999", 21);
}

static void a_secret_is_hidden_whole_or_in_pieces(void **state)
{
    (void)state;
    char text[] = "89abcdef, 0123456789abcdef and 01234567\n89abcdef, but not 0123456";
    rumor_transcript_hide(text, "0123456789abcdef");
    assert_string_equal(text, "********, **************** and ********\n********, but not 0123456");
}

static void an_exception_is_found_only_near_the_end(void **state)
{
    (void)state;
#define FRAMES "Traceback (most recent call last):\n  File \"a.py\", line 1\n    x\n    ^\n"
#define FIVE "1\n2\n3\n4\n5\n"
    static const char *const cases[][2] = {
        {FRAMES "KeyError: 1\n\nDuring handling\n\n" FRAMES "OSError: two\nlines\n",
         "OSError: two"},
        {"  File \"a.py\", line 1\n    (\nSyntaxError: '('", "SyntaxError: '('"},
        {"[rank12]:   File \"a.py\"\n[rank12]:     x\n[rank12]: KeyError: 1\n", "KeyError: 1"},
        {FRAMES "KeyError: 1\n" FIVE FIVE FIVE FIVE FIVE, ""},
        {"no such file\n", ""},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        rumor_excerpt found = rumor_transcript_exception(cases[i][0]);
        assert_int_equal(found.length, strlen(cases[i][1]));
        assert_true(strncmp(found.start, cases[i][1], (size_t)found.length) == 0);
    }
}

static void an_end_starts_with_a_line_or_at_least_a_character(void **state)
{
    (void)state;
    assert_string_equal(rumor_transcript_end("one\ntwo\n", 8), "one\ntwo\n");
    assert_string_equal(rumor_transcript_end("one\ntwo\n", 7), "two\n");
    assert_string_equal(rumor_transcript_end("one\ntwo\n", 4), "two\n");
    assert_string_equal(rumor_transcript_end("ééé\n", 4), "é\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_text_is_kept_however_it_was_split),
        cmocka_unit_test(a_tail_keeps_its_last_whole_lines_and_a_bar_pushes_none_out),
        cmocka_unit_test(a_secret_is_hidden_whole_or_in_pieces),
        cmocka_unit_test(an_exception_is_found_only_near_the_end),
        cmocka_unit_test(an_end_starts_with_a_line_or_at_least_a_character),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
