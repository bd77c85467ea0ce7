/* Whole files and folders. Errors name the path. */
#ifndef RUMOR_COMMON_FILES_H
#define RUMOR_COMMON_FILES_H

#include <stddef.h>

#include "common/error.h"

/* Fail with "cannot VERB PATH: " and what errno says, under the status that matches it. */
rumor_status rumor_file_fail(const char *verb, const char *path, rumor_error *err);

/* The caller frees *bytes, which has a NUL after its end. Pipes work too. More than `limit` bytes
 * is RUMOR_EXHAUSTED. */
rumor_status rumor_file_read(const char *path, size_t limit, char **bytes, size_t *size,
                             rumor_error *err);

/* Write beside `path`, sync and rename, making its folders first. A failure leaves the old file. */
rumor_status rumor_file_replace(const char *path, const void *bytes, size_t size, rumor_error *err);

/* A folder and its parents. */
rumor_status rumor_folder_make(const char *path, rumor_error *err);
/* A folder and what it holds, following no links. One that is not there is no error. */
rumor_status rumor_folder_remove(const char *path, rumor_error *err);

#endif
