/* The safetensors format, in memory and in files. */
#ifndef RUMOR_COMMON_FORMATS_SAFETENSORS_H
#define RUMOR_COMMON_FORMATS_SAFETENSORS_H

#include <rumor/dtype.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/arena.h"
#include "common/error.h"

typedef struct {
    const char *name;
    rumor_dtype dtype;
    uint32_t dims;
    const uint64_t *shape;
    void *data; /* inside `bytes`; row-major; in a foreign file, maybe not aligned */
    size_t size;
    size_t offset; /* from the start of the image */
} rumor_stored_tensor;

typedef struct {
    const char *key;
    const char *value;
} rumor_metadata;

/* An image, or a header alone, whose tensors have no `data`. Zero is an empty one. It may be moved
 * by assignment. */
typedef struct {
    void *bytes;
    size_t size; /* of the whole image */
    size_t header_size;
    rumor_stored_tensor *tensors;
    const rumor_stored_tensor **by_offset;
    size_t count;
    /* Private. */
    rumor_arena arena;
    struct json_t *metadata;
    struct json_t *index;
    bool mapped;
} rumor_safetensors;

/* An image with its header written and room for each tensor, in the order given, for the caller to
 * fill through out->tensors[i].data, which is aligned for its type. `data` and `size` of the
 * arguments are ignored. */
rumor_status rumor_safetensors_create(const rumor_stored_tensor *tensors, size_t count,
                                      const rumor_metadata *metadata, size_t metadata_count,
                                      rumor_safetensors *out, rumor_error *err);

/* The header of that image alone. */
rumor_status rumor_safetensors_create_header(const rumor_stored_tensor *tensors, size_t count,
                                             const rumor_metadata *metadata, size_t metadata_count,
                                             rumor_safetensors *out, rumor_error *err);

/* Check and index an image from malloc, which it owns from now on, even on failure. */
rumor_status rumor_safetensors_adopt(void *bytes, size_t size, rumor_safetensors *out,
                                     rumor_error *err);
/* The same for a file, which is mapped read-only. Errors name the path. */
rumor_status rumor_safetensors_open(const char *path, rumor_safetensors *out, rumor_error *err);
/* Likewise for the header of an image of `size` bytes. */
rumor_status rumor_safetensors_adopt_header(void *bytes, size_t header_size, size_t size,
                                            rumor_safetensors *out, rumor_error *err);
rumor_status rumor_safetensors_open_header(const char *path, rumor_safetensors *out,
                                           rumor_error *err);
void rumor_safetensors_free(rumor_safetensors *file);

/* NULL when there is none. Constant time. */
const rumor_stored_tensor *rumor_safetensors_find(const rumor_safetensors *file, const char *name);
const char *rumor_safetensors_metadata(const rumor_safetensors *file, const char *key);

#endif
