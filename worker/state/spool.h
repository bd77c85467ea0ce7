/* Bytes that are kept for the length of a copy. Many go to a temporary file, since a wrapped
 * optimizer's state is as large as two models. */
#ifndef RUMOR_WORKER_STATE_SPOOL_H
#define RUMOR_WORKER_STATE_SPOOL_H

#include <stdbool.h>
#include <stdio.h>

#include "common/error.h"

/* Zero is a closed one. Only spool.c looks inside, but for the two counts. */
typedef struct {
    size_t size;
    size_t filled;
    FILE *file;
    char *memory; /* with a file, its mapping */
} rumor_spool;

/* For exactly `size` bytes. Close it even after a failure. */
rumor_status rumor_spool_open(rumor_spool *spool, size_t size, rumor_error *err);
void rumor_spool_close(rumor_spool *spool);

rumor_status rumor_spool_append(rumor_spool *spool, const void *bytes, size_t count,
                                rumor_error *err);
/* Once it is full. */
rumor_status rumor_spool_read(const rumor_spool *spool, size_t offset, void *to, size_t count,
                              rumor_error *err);
/* All of it, until it is closed. */
rumor_status rumor_spool_view(rumor_spool *spool, const char **bytes, rumor_error *err);

#endif
