#include "common/files.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/macros.h"

enum { FIRST_READ_BYTES = 1 << 16, OPEN_FOLDERS = 16 };

rumor_status rumor_file_fail(const char *verb, const char *path, rumor_error *err)
{
    rumor_status code = errno == ENOENT ? RUMOR_NOT_FOUND : RUMOR_IO;
    return rumor_fail(err, code, "cannot %s %s: %m", verb, path);
}

/* Read until the end or one byte past the limit. *bytes is the caller's to free in any case. */
static rumor_status read_stream(FILE *file, const char *path, size_t limit, char **bytes,
                                size_t *size, rumor_error *err)
{
    limit = RUMOR_MIN(limit, SIZE_MAX / 4);
    for (size_t room = FIRST_READ_BYTES;; room *= 2) {
        room = RUMOR_MIN(room, limit + 1);
        char *grown = realloc(*bytes, room);
        if (!grown) {
            return rumor_fail(err, RUMOR_NO_MEMORY, "cannot allocate memory for %s", path);
        }
        *bytes = grown;
        *size += fread(grown + *size, 1, room - *size, file);
        if (ferror(file)) {
            return rumor_file_fail("read", path, err);
        }
        if (*size > limit) {
            return rumor_fail(err, RUMOR_EXHAUSTED, "%s is larger than the limit of %zu bytes",
                              path, limit);
        }
        if (*size < room) {
            grown[*size] = '\0';
            return RUMOR_OK;
        }
    }
}

/* Opening standard input anew is refused for a socket, and for another user's pipe. */
static FILE *open_to_read(const char *path)
{
    if (strcmp(path, "/dev/stdin") != 0) {
        return fopen(path, "rbe");
    }
    int copy = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0);
    FILE *file = copy >= 0 ? fdopen(copy, "rb") : NULL;
    if (copy >= 0 && !file) {
        close(copy);
    }
    return file;
}

rumor_status rumor_file_read(const char *path, size_t limit, char **bytes, size_t *size,
                             rumor_error *err)
{
    *bytes = NULL;
    *size = 0;
    FILE *file = open_to_read(path);
    if (!file) {
        return rumor_file_fail("open", path, err);
    }
    rumor_status status = read_stream(file, path, limit, bytes, size, err);
    fclose(file);
    if (status != RUMOR_OK) {
        free(*bytes);
        *bytes = NULL;
        *size = 0;
    }
    return status;
}

static bool copy_path(char copy[PATH_MAX], const char *path)
{
    if (snprintf(copy, PATH_MAX, "%s", path) >= PATH_MAX) {
        errno = ENAMETOOLONG;
        return false;
    }
    return true;
}

static bool write_synced(int file, const char *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t written = write(file, bytes + done, size - done);
        if (written < 0 && errno != EINTR) {
            return false;
        }
        done += written > 0 ? (size_t)written : 0;
    }
    return fsync(file) == 0;
}

static rumor_status replace_in(int folder, const char *path, const void *bytes, size_t size,
                               rumor_error *err)
{
    /* Random, since workers on several machines may write to one shared folder. */
    uint64_t tag;
    if (getrandom(&tag, sizeof tag, 0) != sizeof tag) {
        return rumor_file_fail("name a file beside", path, err);
    }
    char partial[32];
    snprintf(partial, sizeof partial, ".partial-%016" PRIx64, tag);
    int file = openat(folder, partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file < 0) {
        return rumor_file_fail("write", path, err);
    }
    rumor_status status = RUMOR_OK;
    if (!write_synced(file, bytes, size) || renameat(folder, partial, AT_FDCWD, path) != 0) {
        status = rumor_file_fail("write", path, err);
        unlinkat(folder, partial, 0);
    } else if (fsync(folder) != 0 && errno != EINVAL) { /* some file systems sync no folders */
        status = rumor_file_fail("sync the folder of", path, err);
    }
    close(file);
    return status;
}

rumor_status rumor_file_replace(const char *path, const void *bytes, size_t size, rumor_error *err)
{
    char copy[PATH_MAX];
    if (!copy_path(copy, path)) {
        return rumor_file_fail("write", path, err);
    }
    const char *parent = dirname(copy);
    RUMOR_TRY(rumor_folder_make(parent, err));
    int folder = open(parent, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) {
        return rumor_file_fail("open the folder", parent, err);
    }
    rumor_status status = replace_in(folder, path, bytes, size, err);
    close(folder);
    return status;
}

static bool make_one_folder(const char *path)
{
    if (mkdir(path, 0777) == 0) {
        return true;
    }
    int cause = errno;
    struct stat found;
    if (stat(path, &found) == 0 && S_ISDIR(found.st_mode)) {
        return true;
    }
    errno = cause == EEXIST ? ENOTDIR : cause;
    return false;
}

rumor_status rumor_folder_make(const char *path, rumor_error *err)
{
    char prefix[PATH_MAX];
    bool made = copy_path(prefix, path);
    for (char *slash = prefix; made && *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        made = make_one_folder(prefix);
        *slash = '/';
    }
    return made && make_one_folder(path) ? RUMOR_OK : rumor_file_fail("make the folder", path, err);
}

/* Another process may be removing the same folder. */
static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *walk)
{
    (void)about;
    (void)kind;
    (void)walk;
    return remove(path) == 0 || errno == ENOENT ? 0 : -1;
}

rumor_status rumor_folder_remove(const char *path, rumor_error *err)
{
    if (nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS) != 0 && errno != ENOENT) {
        return rumor_file_fail("remove", path, err);
    }
    return RUMOR_OK;
}
