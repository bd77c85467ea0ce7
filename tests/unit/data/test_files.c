/* Whole files and folders. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/draft.h"
#include "common/files.h"
#include "tests/unit/check.h"
#include "tests/unit/data/scratch.h"

static void expect_text(const char *path, const char *want)
{
    char *text;
    size_t size;
    ASSERT_OK(rumor_file_read(path, SIZE_MAX, &text, &size, &err));
    assert_int_equal(size, strlen(want));
    assert_string_equal(text, want);
    free(text);
}

static void reading_stops_at_the_limit(void **state)
{
    (void)state;
    static const char zeros[1 << 17];
    char *bytes;
    size_t size;
    write_bytes("big", zeros, sizeof zeros);
    ASSERT_OK(rumor_file_read("big", sizeof zeros, &bytes, &size, &err));
    assert_int_equal(size, sizeof zeros);
    assert_int_equal(bytes[size], '\0');
    free(bytes);
    ASSERT_FAILS(rumor_file_read("big", sizeof zeros - 1, &bytes, &size, &err), RUMOR_EXHAUSTED,
                 "big is larger than the limit of 131071 bytes");
    assert_null(bytes);
    ASSERT_FAILS(rumor_file_read("/dev/zero", 10, &bytes, &size, &err), RUMOR_EXHAUSTED, "limit");
    ASSERT_FAILS(rumor_file_read("absent", 10, &bytes, &size, &err), RUMOR_NOT_FOUND, "absent");
    ASSERT_FAILS(rumor_file_read(".", 10, &bytes, &size, &err), RUMOR_IO, "Is a directory");
}

static void a_pipe_can_be_read(void **state)
{
    (void)state;
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    assert_int_equal(write(ends[1], "piped", 5), 5);
    close(ends[1]);
    char path[32];
    snprintf(path, sizeof path, "/dev/fd/%d", ends[0]);
    expect_text(path, "piped");
    close(ends[0]);
}

static void standard_input_may_be_a_socket(void **state)
{
    (void)state;
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    assert_int_equal(write(ends[1], "sent", 4), 4);
    close(ends[1]);
    assert_int_equal(dup2(ends[0], STDIN_FILENO), STDIN_FILENO);
    expect_text("/dev/stdin", "sent");
    close(ends[0]);
}

static void replacing_makes_the_folders(void **state)
{
    (void)state;
    ASSERT_OK(rumor_file_replace("a//b/file", BYTES("first"), &err));
    ASSERT_OK(rumor_file_replace("a/b/file", BYTES("2nd"), &err));
    expect_text("a/b/file", "2nd");
    ASSERT_OK(rumor_file_replace("bare", NULL, 0, &err));
    expect_text("bare", "");
    ASSERT_FAILS(rumor_file_replace("bare/file", BYTES("x"), &err), RUMOR_IO, "Not a directory");
    ASSERT_FAILS(rumor_file_replace("a/b", BYTES("x"), &err), RUMOR_IO, "cannot write a/b");
}

static void a_failed_write_leaves_the_old_file_and_nothing_else(void **state)
{
    (void)state;
    ASSERT_OK(rumor_file_replace("full/file", BYTES("old"), &err));
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){4, usual.rlim_max});
    rumor_status status = rumor_file_replace("full/file", BYTES("too long"), NULL);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_int_equal(status, RUMOR_IO);
    expect_text("full/file", "old");
    assert_int_equal(unlink("full/file"), 0);
    assert_int_equal(rmdir("full"), 0);
}

static void a_draft_has_its_room_before_it_is_written(void **state)
{
    (void)state;
    enum { SIZE = 1 << 20, BLOCK_BYTES = 512 };
    rumor_draft draft = {.cannot_rename = true};
    ASSERT_OK(rumor_draft_open(&draft, "roomy", SIZE, &err));
    struct stat about;
    assert_int_equal(stat("roomy", &about), 0);
    bool can_reserve = fallocate(draft.file, FALLOC_FL_KEEP_SIZE, 0, 1) == 0;
    rumor_draft_discard(&draft);
    assert_int_equal(access("roomy", F_OK), -1);
    if (!can_reserve) {
        skip();
    }
    assert_int_equal(about.st_size, 0);
    assert_true(about.st_blocks * BLOCK_BYTES >= SIZE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reading_stops_at_the_limit),
        cmocka_unit_test(a_pipe_can_be_read),
        cmocka_unit_test(standard_input_may_be_a_socket),
        cmocka_unit_test(replacing_makes_the_folders),
        cmocka_unit_test(a_failed_write_leaves_the_old_file_and_nothing_else),
        cmocka_unit_test(a_draft_has_its_room_before_it_is_written),
    };
    return cmocka_run_group_tests(tests, scratch_enter, scratch_leave);
}
