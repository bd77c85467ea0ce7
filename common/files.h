/* Whole files and folders. Errors name the path. */
#ifndef RUMOR_COMMON_FILES_H
#define RUMOR_COMMON_FILES_H

#include <limits.h>
#include <stddef.h>

#include "common/arena.h"
#include "common/error.h"

/* Fail with "cannot VERB PATH: " and what errno says, under the status that matches it. */
rumor_status rumor_file_fail(const char *verb, const char *path, rumor_error *err);

/* A path that is too long is an error. */
rumor_status rumor_path_print(char path[PATH_MAX], rumor_error *err, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* The caller frees *bytes, which has a NUL after its end. Pipes work too. More than `limit` bytes
 * is RUMOR_EXHAUSTED. */
rumor_status rumor_file_read(const char *path, size_t limit, char **bytes, size_t *size,
                             rumor_error *err);

/* Exactly these bytes of a file. */
rumor_status rumor_file_read_part(const char *path, size_t offset, size_t size, void *to,
                                  rumor_error *err);
/* The same, handed over in blocks, of which all but the last are a multiple of 8 bytes. */
typedef rumor_status (*rumor_block_taker)(void *context, const void *bytes, size_t size,
                                          rumor_error *err);
rumor_status rumor_file_scan(const char *path, size_t offset, size_t size, rumor_block_taker take,
                             void *context, rumor_error *err);

/* Write beside `path`, sync and rename, making its folders first. A failure leaves the old file. */
rumor_status rumor_file_replace(const char *path, const void *bytes, size_t size, rumor_error *err);

typedef struct {
    const char **paths; /* in falling order, with numbers compared as such */
    size_t count;
} rumor_listing;

/* What matches an extended shell pattern. A folder that is not there holds nothing. */
rumor_status rumor_folder_list(const char *folder, const char *pattern, rumor_arena *arena,
                               rumor_listing *out, rumor_error *err);

/* Remove those files, as far as that can be done. */
void rumor_files_remove(const char *folder, const char *pattern);

/* A folder and its parents. */
rumor_status rumor_folder_make(const char *path, rumor_error *err);

#endif
