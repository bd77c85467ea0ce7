#include "worker/state/pages.h"

#include <fcntl.h>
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
                     rest[strlen(" rw-")] == 's' && strchr(rest, '/') && !strstr(rest, " /dev/");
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

void *rumor_pages_on_disk(size_t size)
{
    const char *folder = getenv("TMPDIR");
    int file = open(folder && *folder ? folder : "/var/tmp", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    if (file < 0) {
        return NULL;
    }
    /* A page that the disk has no room for would end the process. */
    void *bytes = fallocate(file, 0, 0, (off_t)size) == 0
                      ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                      : MAP_FAILED;
    close(file);
    return bytes == MAP_FAILED ? NULL : bytes;
}
