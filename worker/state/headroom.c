#include "worker/state/headroom.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "common/files.h"
#include "common/macros.h"

enum { MOST_FILE_BYTES = 1 << 16, KIB = 1024 };

typedef struct {
    const char *line; /* what comes before its path in /proc/self/cgroup */
    const char *mount;
    const char *limits[2];
    const char *usage;
    const char *reclaimable; /* in memory.stat */
} group_version;

static const group_version GROUP_VERSIONS[] = {
    {"0::", "/sys/fs/cgroup", {"memory.max", "memory.high"}, "memory.current", "\ninactive_file "},
    {":memory:",
     "/sys/fs/cgroup/memory",
     {"memory.limit_in_bytes"},
     "memory.usage_in_bytes",
     "\ntotal_inactive_file "},
};

/* NULL if it cannot be read. The caller frees it. */
static char *read_text(const char *folder, const char *name)
{
    char path[PATH_MAX];
    char *text = NULL;
    size_t size = 0;
    if (name && rumor_path_print(path, NULL, "%s/%s", folder, name) == RUMOR_OK) {
        (void)rumor_file_read(path, MOST_FILE_BYTES, &text, &size, NULL);
    }
    return text;
}

/* The number that follows `key` in a file. */
static uint64_t read_number(const char *folder, const char *name, const char *key,
                            uint64_t otherwise)
{
    char *text = read_text(folder, name);
    const char *found = text ? strstr(text, key) : NULL;
    char *end = NULL;
    uint64_t number = found ? strtoull(found + strlen(key), &end, 10) : 0;
    bool is_there = found && end != found + strlen(key);
    free(text);
    return is_there ? number : otherwise;
}

static uint64_t left_of(uint64_t limit, uint64_t used)
{
    return limit - RUMOR_MIN(used, limit);
}

static uint64_t left_in_group(const char *folder, const group_version *version)
{
    uint64_t limit = UINT64_MAX;
    for (size_t i = 0; i < RUMOR_COUNT(version->limits); i++) {
        uint64_t stated = read_number(folder, version->limits[i], "", UINT64_MAX);
        limit = RUMOR_MIN(limit, stated);
    }
    return left_of(limit, left_of(read_number(folder, version->usage, "", 0),
                                  read_number(folder, "memory.stat", version->reclaimable, 0)));
}

/* Any group above its own may have the limit, and a container sees only the last of them. */
static uint64_t left_in_groups(const char *root, const char *groups, const group_version *version)
{
    const char *own = strstr(groups, version->line);
    own = own ? own + strlen(version->line) : NULL;
    char folder[PATH_MAX];
    if (!own || rumor_path_print(folder, NULL, "%s%s%.*s", root, version->mount,
                                 (int)strcspn(own, "\n"), own) != RUMOR_OK) {
        return UINT64_MAX;
    }
    const char *below_mount = folder + strlen(root) + strlen(version->mount);
    uint64_t least = left_in_group(folder, version);
    for (char *slash; (slash = strrchr(below_mount, '/'));) {
        *slash = '\0';
        uint64_t left = left_in_group(folder, version);
        least = RUMOR_MIN(least, left);
    }
    return least;
}

static uint64_t left_under_limit(const char *root, int resource, const char *key)
{
    struct rlimit limit = {.rlim_cur = RLIM_INFINITY};
    (void)getrlimit(resource, &limit);
    return left_of(limit.rlim_cur, read_number(root, "proc/self/status", key, 0) * KIB);
}

uint64_t rumor_headroom_bytes(const char *root, uint32_t host_workers)
{
    uint64_t shared = read_number(root, "proc/meminfo", "MemAvailable:", UINT64_MAX / KIB) * KIB;
    char *groups = read_text(root, "proc/self/cgroup");
    for (size_t i = 0; groups && i < RUMOR_COUNT(GROUP_VERSIONS); i++) {
        uint64_t left = left_in_groups(root, groups, &GROUP_VERSIONS[i]);
        shared = RUMOR_MIN(shared, left);
    }
    free(groups);
    uint64_t addresses = left_under_limit(root, RLIMIT_AS, "VmSize:");
    uint64_t data = left_under_limit(root, RLIMIT_DATA, "VmData:");
    return RUMOR_MIN(shared / RUMOR_MAX(host_workers, 1), RUMOR_MIN(addresses, data));
}
