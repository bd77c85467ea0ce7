/* Bytes that are kept for the length of a copy. Many go to a temporary file, since a wrapped
 * optimizer's state is as large as two models. */
#ifndef RUMOR_WORKER_STATE_SPOOL_H
#define RUMOR_WORKER_STATE_SPOOL_H

#include <stdbool.h>
#include <stddef.h>

#include "common/error.h"

/* Zero is a closed one. Only spool.c looks inside, but for the two counts. */
typedef struct {
    size_t size;
    size_t filled;
    char *bytes;
    bool is_on_disk;
} rumor_spool;

/* For exactly `size` bytes. Close it even after a failure. */
rumor_status rumor_spool_open(rumor_spool *spool, size_t size, rumor_error *err);
void rumor_spool_close(rumor_spool *spool);

rumor_status rumor_spool_append(rumor_spool *spool, const void *bytes, size_t count,
                                rumor_error *err);
/* Once it is full. */
void rumor_spool_read(const rumor_spool *spool, size_t offset, void *to, size_t count);
/* All of it, until it is closed. Nothing more may be appended. */
const char *rumor_spool_view(rumor_spool *spool);

#endif
