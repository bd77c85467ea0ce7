/* The headers of IDX and .npy files, for array.c. */
#ifndef RUMOR_COMMON_FORMATS_ARRAY_HEADER_H
#define RUMOR_COMMON_FORMATS_ARRAY_HEADER_H

#include <stdbool.h>
#include <zlib.h>

#include "common/formats/array.h"

typedef struct {
    rumor_dtype dtype;   /* what the elements become */
    size_t element_size; /* in the file */
    bool widen_unsigned; /* the file holds unsigned integers that no rumor_dtype matches */
    bool big_endian;
    bool column_major;
    uint32_t dims;
    uint64_t shape[RUMOR_ARRAY_MAX_DIMS];
} rumor_array_header;

/* Leaves `file` at the first element. */
rumor_status rumor_array_header_read(gzFile file, rumor_array_header *out, rumor_error *err);

/* Exactly `size` bytes; if there are fewer, an error that names `part`. */
rumor_status rumor_array_bytes_read(gzFile file, void *bytes, size_t size, const char *part,
                                    rumor_error *err);

#endif
