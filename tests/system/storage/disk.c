/* Linked in place of the C library's calls. A folder has a fault while the file FOLDER.FAULT
 * exists:
 *
 *     full       no byte can be written
 *     small      it says that one block is free
 *     read-only  nothing can be created
 *     stuck      a write waits until the fault is gone
 *     silent     no file can be opened for reading until the fault is gone
 *     objects    as an object store: no rename, link, overwrite, fallocate or syncing of folders
 *
 * No folder can be made outside the working folder, which keeps rescues in the test's own. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define WRAP(type, name, ...)                                                                      \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)

static bool has(const char *path, const char *fault)
{
    for (int length = (int)strlen(path); length > 0; length--) {
        char marker[PATH_MAX + NAME_MAX];
        (void)snprintf(marker, sizeof marker, "%.*s.%s", length, path, fault);
        if ((path[length] == '/' || path[length] == '\0') && access(marker, F_OK) == 0) {
            return true;
        }
    }
    return false;
}

static bool file_has(int file, const char *fault)
{
    char name[32];
    char path[PATH_MAX] = "";
    (void)snprintf(name, sizeof name, "/proc/self/fd/%d", file);
    return readlink(name, path, sizeof path - 1) > 0 && path[0] == '/' && has(path, fault);
}

static int refuse(int cause)
{
    errno = cause;
    return -1;
}

WRAP(int, open, const char *path, int flags, ...)
{
    if (!(flags & O_CREAT) && (flags & O_TMPFILE) != O_TMPFILE) {
        while (has(path, "silent")) {
            usleep(10000);
        }
        return __real_open(path, flags);
    }
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = va_arg(arguments, mode_t);
    va_end(arguments);
    if (has(path, "objects") && access(path, F_OK) == 0) {
        return refuse(EPERM);
    }
    return has(path, "read-only") ? refuse(EROFS) : __real_open(path, flags, mode);
}

WRAP(ssize_t, write, int file, const void *bytes, size_t size)
{
    while (file_has(file, "stuck")) {
        usleep(10000);
    }
    return file_has(file, "full") ? refuse(ENOSPC) : __real_write(file, bytes, size);
}

WRAP(int, fallocate, int file, int mode, off_t offset, off_t size)
{
    return file_has(file, "objects") ? refuse(EOPNOTSUPP)
                                     : __real_fallocate(file, mode, offset, size);
}

WRAP(int, fsync, int file)
{
    struct stat about;
    bool is_folder = fstat(file, &about) == 0 && S_ISDIR(about.st_mode);
    return is_folder && file_has(file, "objects") ? refuse(ENOSYS) : __real_fsync(file);
}

WRAP(int, rename, const char *from, const char *to)
{
    if (has(to, "read-only")) {
        return refuse(EROFS);
    }
    return has(to, "objects") ? refuse(ENOSYS) : __real_rename(from, to);
}

WRAP(int, link, const char *from, const char *to)
{
    return has(to, "objects") || has(to, "read-only") ? refuse(EPERM) : __real_link(from, to);
}

WRAP(int, mkdir, const char *path, mode_t mode)
{
    char working[PATH_MAX];
    bool is_outside = path[0] == '/' && getcwd(working, sizeof working) &&
                      strncmp(path, working, strlen(working)) != 0;
    return is_outside || has(path, "read-only") ? refuse(EROFS) : __real_mkdir(path, mode);
}

WRAP(int, statvfs, const char *path, struct statvfs *disk)
{
    int status = __real_statvfs(path, disk);
    if (has(path, "small")) {
        disk->f_bfree = disk->f_bavail = 1;
    }
    return status;
}
