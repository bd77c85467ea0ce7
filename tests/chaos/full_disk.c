/* Preloaded where no tmpfs may be mounted. The folder $CHAOS_DISK is full while it holds a file
 * named "full". */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool is_on_full_disk(int file)
{
    const char *disk = getenv("CHAOS_DISK");
    char path[PATH_MAX];
    if (!disk || snprintf(path, sizeof path, "%s/full", disk) < 0 || access(path, F_OK) != 0) {
        return false;
    }
    char link[32];
    (void)snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    size_t length = strlen(disk);
    return readlink(link, path, sizeof path) > (ssize_t)length && memcmp(path, disk, length) == 0;
}

static int refuse(void)
{
    errno = ENOSPC;
    return -1;
}

__attribute__((visibility("default"))) ssize_t write(int fd, const void *buf, size_t n)
{
    __typeof__(write) *next = NULL;
    *(void **)&next = dlsym(RTLD_NEXT, "write");
    return is_on_full_disk(fd) ? refuse() : next(fd, buf, n);
}

__attribute__((visibility("default"))) int fallocate(int fd, int mode, off_t offset, off_t len)
{
    __typeof__(fallocate) *next = NULL;
    *(void **)&next = dlsym(RTLD_NEXT, "fallocate");
    return is_on_full_disk(fd) ? refuse() : next(fd, mode, offset, len);
}
