/* Files of a destination, read on its thread, so that no call waits for ever on a dead disk. */
#ifndef RUMOR_WORKER_STATE_READING_H
#define RUMOR_WORKER_STATE_READING_H

#include "common/files.h"
#include "worker/state/destination.h"

/* As rumor_folder_list. The pattern is a literal. */
rumor_status rumor_reading_list(rumor_destination *destination, const char *folder,
                                const char *pattern, rumor_arena *arena, rumor_listing *out,
                                rumor_error *err);

/* One open file. Zero is none. */
typedef struct {
    rumor_destination *destination;
    const char *path;
    int file;
} rumor_reading;

/* It borrows `path`. */
rumor_status rumor_reading_open(rumor_destination *destination, const char *path,
                                rumor_reading *reading, rumor_error *err);
void rumor_reading_close(rumor_reading *reading);

/* Up to RUMOR_CHUNK_BYTES, which last until the destination is used again. */
rumor_status rumor_reading_fetch(const rumor_reading *reading, size_t offset, size_t size,
                                 const void **bytes, rumor_error *err);
/* Whether the file starts with these bytes. */
rumor_status rumor_reading_compare(const rumor_reading *reading, const void *bytes, size_t size,
                                   bool *is_equal, rumor_error *err);

/* Bytes of any size, which take memory only as they are read. Zero is none. */
typedef struct {
    const void *bytes;
    /* Private. */
    void *start;
    size_t length;
} rumor_mapping;

rumor_status rumor_reading_map(const rumor_reading *reading, size_t offset, size_t size,
                               rumor_mapping *mapping, rumor_error *err);
void rumor_mapping_close(rumor_mapping *mapping);

#endif
