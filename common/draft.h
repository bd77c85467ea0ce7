/* A file that is written in one pass, and takes its place when it is whole.
 *
 * It needs nothing of a mount but to create, write and delete: object stores have no more. */
#ifndef RUMOR_COMMON_DRAFT_H
#define RUMOR_COMMON_DRAFT_H

#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "common/error.h"

/* What a process that died while writing leaves behind. */
#define RUMOR_DRAFT_FILES ".partial-*"

/* Set the first two fields and zero the rest. It can be used for one file after another. */
typedef struct {
    atomic_uint *pulse; /* rises whenever the disk has done something; may be NULL */
    /* Learnt from the first file. New files are then written under their own name at once. */
    bool cannot_rename;
    /* Private. */
    bool is_open;
    int file;
    size_t written;
    size_t flushed;
    char path[PATH_MAX];
    char partial[PATH_MAX];
} rumor_draft;

/* Make the folders of `path`, and reserve `size` bytes where the file system can. A failure of
 * these three discards the draft and leaves the old file. */
rumor_status rumor_draft_open(rumor_draft *draft, const char *path, size_t size, rumor_error *err);
rumor_status rumor_draft_write(rumor_draft *draft, const void *bytes, size_t size,
                               rumor_error *err);
rumor_status rumor_draft_commit(rumor_draft *draft, rumor_error *err);
/* Does nothing unless one is open. */
void rumor_draft_discard(rumor_draft *draft);

/* Give a file a second name that is not taken, or else copy it. */
rumor_status rumor_draft_copy(rumor_draft *draft, const char *from, const char *to,
                              rumor_error *err);
/* Rename a file over another, or else delete that one and copy. A failure leaves `from`. */
rumor_status rumor_draft_move(rumor_draft *draft, const char *from, const char *to,
                              rumor_error *err);

#endif
