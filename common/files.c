#include "common/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/draft.h"
#include "common/macros.h"

enum { FIRST_READ_BYTES = 1 << 16, BLOCK_BYTES = 1 << 20 };

rumor_status rumor_file_fail(const char *verb, const char *path, rumor_error *err)
{
    rumor_status code = errno == ENOENT ? RUMOR_NOT_FOUND : RUMOR_IO;
    return rumor_fail(err, code, "cannot %s %s: %m", verb, path);
}

rumor_status rumor_path_print(char path[PATH_MAX], rumor_error *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path, PATH_MAX, format, arguments);
    va_end(arguments);
    return length < PATH_MAX ? RUMOR_OK : rumor_fail(err, RUMOR_IO, "a path is too long: %s", path);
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

static rumor_status read_exactly(int file, const char *path, size_t offset, size_t size, char *to,
                                 rumor_error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(file, to + done, size - done, (off_t)(offset + done));
        if (got == 0) {
            return rumor_fail(err, RUMOR_INVALID, "%s is cut short", path);
        }
        if (got < 0 && errno != EINTR) {
            return rumor_file_fail("read", path, err);
        }
        done += got > 0 ? (size_t)got : 0;
    }
    return RUMOR_OK;
}

rumor_status rumor_file_scan(const char *path, size_t offset, size_t size, rumor_block_taker take,
                             void *context, rumor_error *err)
{
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not block */
    if (file < 0) {
        return rumor_file_fail("open", path, err);
    }
    char *block = malloc(RUMOR_MIN(size + 1, BLOCK_BYTES));
    rumor_status status = block ? RUMOR_OK : rumor_fail_memory(err, "room to read a file");
    for (size_t done = 0; status == RUMOR_OK && done < size; done += BLOCK_BYTES) {
        size_t some = RUMOR_MIN(size - done, BLOCK_BYTES);
        status = read_exactly(file, path, offset + done, some, block, err);
        status = status == RUMOR_OK ? take(context, block, some, err) : status;
    }
    free(block);
    close(file);
    return status;
}

static rumor_status append_block(void *end, const void *bytes, size_t size, rumor_error *err)
{
    (void)err;
    *(void **)end = mempcpy(*(void **)end, bytes, size);
    return RUMOR_OK;
}

rumor_status rumor_file_read_part(const char *path, size_t offset, size_t size, void *to,
                                  rumor_error *err)
{
    return rumor_file_scan(path, offset, size, append_block, (void *)&to, err);
}

rumor_status rumor_file_replace(const char *path, const void *bytes, size_t size, rumor_error *err)
{
    rumor_draft draft = {0};
    RUMOR_TRY(rumor_draft_open(&draft, path, size, err));
    RUMOR_TRY(rumor_draft_write(&draft, bytes, size, err));
    return rumor_draft_commit(&draft, err);
}

static int by_falling_number(const struct dirent **left, const struct dirent **right)
{
    return versionsort(right, left);
}

rumor_status rumor_folder_list(const char *folder, const char *pattern, rumor_arena *arena,
                               rumor_listing *out, rumor_error *err)
{
    *out = (rumor_listing){0};
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, NULL, by_falling_number);
    if (count < 0) {
        return errno == ENOENT || errno == ENOTDIR ? RUMOR_OK
                                                   : rumor_file_fail("list", folder, err);
    }
    out->paths = RUMOR_NEW(arena, const char *, (size_t)count);
    bool allocated = out->paths != NULL;
    for (int i = 0; i < count; i++) {
        if (allocated && fnmatch(pattern, entries[i]->d_name, FNM_EXTMATCH) == 0) {
            out->paths[out->count] = rumor_arena_printf(arena, "%s/%s", folder, entries[i]->d_name);
            allocated = out->paths[out->count++] != NULL;
        }
        free(entries[i]);
    }
    free(entries);
    out->count = allocated ? out->count : 0;
    return allocated ? RUMOR_OK : rumor_fail_memory(err, "a list of files");
}

void rumor_files_remove(const char *folder, const char *pattern)
{
    rumor_arena arena = {0};
    rumor_listing files;
    (void)rumor_folder_list(folder, pattern, &arena, &files, NULL);
    for (size_t i = 0; i < files.count; i++) {
        unlink(files.paths[i]);
    }
    rumor_arena_free(&arena);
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
    RUMOR_TRY(rumor_path_print(prefix, err, "%s", path));
    bool made = true;
    for (char *slash = prefix; made && *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        made = make_one_folder(prefix);
        *slash = '/';
    }
    return made && make_one_folder(path) ? RUMOR_OK : rumor_file_fail("make the folder", path, err);
}
