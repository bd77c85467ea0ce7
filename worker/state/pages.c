#include "worker/state/pages.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

bool rumor_pages_come_back(const void *bytes, size_t size)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    char *line = NULL;
    size_t room = 0;
    bool comes_back = false;
    while (maps && !comes_back && getline(&line, &room, maps) > 0) {
        /* BEGIN-END MODE OFFSET DEVICE INODE PATH */
        char *rest = NULL;
        uintptr_t begin = strtoull(line, &rest, 16);
        uintptr_t end = strtoull(rest + 1, &rest, 16);
        comes_back = begin <= (uintptr_t)bytes && (uintptr_t)bytes + size <= end &&
                     (strncmp(rest, " rw-s", 5) == 0 || strncmp(rest, " r--", 4) == 0) &&
                     strchr(rest, '/') && !strstr(rest, " /dev/");
    }
    free(line);
    if (maps) {
        (void)fclose(maps);
    }
    return comes_back;
}

void rumor_pages_let_go(const void *bytes, size_t size)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t before = (uintptr_t)bytes % page;
    (void)madvise((char *)bytes - before, (before + size) / page * page, MADV_DONTNEED);
}
