/* Arrays of samples in IDX or .npy files, plain or gzipped. The content tells which, not the name.
 */
#ifndef RUMOR_COMMON_FORMATS_ARRAY_H
#define RUMOR_COMMON_FORMATS_ARRAY_H

#include <rumor/dtype.h>
#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

enum { RUMOR_ARRAY_MAX_DIMS = 32, RUMOR_ARRAY_MAX_FEATURES = INT32_MAX };

/* Zero is an empty one. It may be moved by assignment. */
typedef struct {
    uint64_t samples;  /* the first dimension */
    uint32_t features; /* the product of the others: at least 1 */
    rumor_dtype dtype; /* as stored, but unsigned types above 8 bits become wider ones */
    void *data;        /* [samples, features], row-major, in this machine's byte order */
} rumor_array;

/* Errors name the path. A failure leaves *out empty. */
rumor_status rumor_array_read(const char *path, rumor_array *out, rumor_error *err);
/* Read the header alone. `data` stays NULL, and there is nothing to free. */
rumor_status rumor_array_peek(const char *path, rumor_array *out, rumor_error *err);
void rumor_array_free(rumor_array *array);

#endif
