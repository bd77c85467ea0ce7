/* How much memory is left, from made-up copies of /proc and /sys. */
#include "tests/unit/check.h"
#include "tests/unit/state/ranks.h"
#include "worker/state/headroom.h"

static void put(const char *root, const char *name, const char *text)
{
    char path[PATH_MAX];
    ASSERT_OK(rumor_path_print(path, &err, "%s/%s", root, name));
    ASSERT_OK(rumor_file_replace(path, text, strlen(text), &err));
}

static void the_workers_of_a_machine_share_what_it_has(void **output)
{
    put(*output, "proc/meminfo", "MemFree: 1 kB\nMemAvailable:      12 kB\n");
    assert_int_equal(rumor_headroom_bytes(*output, 0), 12 * 1024);
    assert_int_equal(rumor_headroom_bytes(*output, 4), 3 * 1024);
}

static void a_group_above_its_own_may_have_the_limit(void **output)
{
    put(*output, "proc/meminfo", "MemAvailable: 100 kB\n");
    put(*output, "proc/self/cgroup", "0::/job/task\n");
    put(*output, "sys/fs/cgroup/job/task/memory.max", "max\n");
    put(*output, "sys/fs/cgroup/job/memory.max", "5000\n");
    put(*output, "sys/fs/cgroup/job/memory.current", "4000\n");
    put(*output, "sys/fs/cgroup/job/memory.stat", "anon 3000\ninactive_file 500\n");
    assert_int_equal(rumor_headroom_bytes(*output, 1), 1500);
    put(*output, "sys/fs/cgroup/job/memory.high", "3000\n");
    assert_int_equal(rumor_headroom_bytes(*output, 1), 0);
}

static void a_container_sees_its_group_of_version_1_at_the_top(void **output)
{
    put(*output, "proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/abc\n0::/\n");
    put(*output, "sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
    put(*output, "sys/fs/cgroup/memory/memory.usage_in_bytes", "4000\n");
    put(*output, "sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 200\n");
    assert_int_equal(rumor_headroom_bytes(*output, 2), 600);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_A_FOLDER(the_workers_of_a_machine_share_what_it_has),
        IN_A_FOLDER(a_group_above_its_own_may_have_the_limit),
        IN_A_FOLDER(a_container_sees_its_group_of_version_1_at_the_top),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
