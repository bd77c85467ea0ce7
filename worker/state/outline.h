/* What an image or a file of the state will hold, and where each value is now. */
#ifndef RUMOR_WORKER_STATE_OUTLINE_H
#define RUMOR_WORKER_STATE_OUTLINE_H

#include "worker/state/spool.h"
#include "worker/state/state.h"

/* The most of the state that a save or a load holds at a time. */
enum { RUMOR_CHUNK_BYTES = 4 << 20, RUMOR_MOST_DIMS = 64 };

typedef struct {
    const void *data; /* in host or device memory */
    rumor_dtype dtype;
    const uint64_t *strides; /* for the stored shape; NULL is row-major */
    size_t mapped_bytes; /* all of it, if its pages are to be let go once they are read; else 0 */
} rumor_source;

typedef struct {
    rumor_stored_tensor *tensors; /* without their data */
    rumor_source *sources;
    size_t count;
    rumor_metadata *metadata;
    size_t metadata_count;
    /* Private. */
    rumor_device *device;
    rumor_arena arena;
    rumor_spool own_state;
    char *staging;
    bool out_of_memory;
} rumor_outline;

/* It calls the hooks, and is valid until one is called again. Free it even after a failure. */
rumor_status rumor_outline_draw(const rumor_state *state, const rumor_capture *capture,
                                rumor_outline *outline, rumor_error *err);
void rumor_outline_free(rumor_outline *outline);

rumor_status rumor_outline_header(const rumor_outline *outline, rumor_safetensors *header,
                                  rumor_error *err);
/* Bytes of a tensor as it is stored, in whole elements. They are there on return. */
rumor_status rumor_outline_read(rumor_outline *outline, size_t tensor, size_t offset, size_t bytes,
                                void *to, void *stream, rumor_error *err);
/* All of it, as an image. */
rumor_status rumor_outline_copy(rumor_outline *outline, void *stream, rumor_safetensors *image,
                                rumor_error *err);

#endif
