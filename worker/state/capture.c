/* Copying the state's values out, row-major, with no more than a chunk of memory in between. */
#include <stdlib.h>
#include <string.h>

#include "common/dtype.h"
#include "common/macros.h"
#include "worker/state/outline.h"
#include "worker/state/pages.h"

typedef struct {
    rumor_outline *outline;
    const rumor_stored_tensor *stored;
    const rumor_source *source;
    void *stream;
    /* The block being copied: its length in each dimension, and row-major strides. */
    uint64_t lengths[RUMOR_MOST_DIMS + 1];
    uint64_t to_strides[RUMOR_MOST_DIMS + 1];
} gathering;

static void gather_block(const gathering *gather, uint32_t dim, char *to, const char *from)
{
    rumor_dtype to_type = gather->stored->dtype;
    rumor_dtype from_type = gather->source->dtype;
    size_t width = rumor_dtype_size(to_type);
    size_t to_step = gather->to_strides[dim] * width;
    size_t from_step = gather->source->strides[dim] * rumor_dtype_size(from_type);
    for (uint64_t i = 0; i < gather->lengths[dim]; i++, to += to_step, from += from_step) {
        if (dim + 1 < gather->stored->dims) {
            gather_block(gather, dim + 1, to, from);
        } else if (to_type == from_type) {
            memcpy(to, from, width);
        } else {
            rumor_dtype_convert(to, to_type, from, from_type, 1);
        }
    }
}

/* A GPU's memory comes through a staging chunk, so a block is halved until it fits. */
static rumor_status fetch_block(gathering *gather, char *to, const char *from, rumor_error *err)
{
    rumor_outline *outline = gather->outline;
    if (outline->device->is_host) {
        gather_block(gather, 0, to, from);
        return RUMOR_OK;
    }
    const uint64_t *strides = gather->source->strides;
    uint64_t *lengths = gather->lengths;
    size_t width = rumor_dtype_size(gather->source->dtype);
    size_t span_bytes = width;
    uint32_t widest = 0;
    for (uint32_t dim = 0; dim < gather->stored->dims; dim++) {
        uint64_t reach = (lengths[dim] - 1) * strides[dim];
        widest = reach > (lengths[widest] - 1) * strides[widest] ? dim : widest;
        span_bytes += reach * width;
    }
    if (span_bytes <= RUMOR_CHUNK_BYTES) {
        if (!outline->staging && !(outline->staging = malloc(RUMOR_CHUNK_BYTES))) {
            return rumor_fail_memory(err, "room to reorder a tensor");
        }
        RUMOR_TRY(rumor_device_copy_now(outline->device, outline->staging, from, span_bytes,
                                        gather->stream, err));
        gather_block(gather, 0, to, outline->staging);
        return RUMOR_OK;
    }
    uint64_t length = lengths[widest];
    uint64_t half = length / 2;
    lengths[widest] = half;
    RUMOR_TRY(fetch_block(gather, to, from, err));
    lengths[widest] = length - half;
    to += half * gather->to_strides[widest] * rumor_dtype_size(gather->stored->dtype);
    RUMOR_TRY(fetch_block(gather, to, from + half * strides[widest] * width, err));
    lengths[widest] = length;
    return RUMOR_OK;
}

/* Cut a run of row-major elements into as few blocks as it takes. */
static rumor_status read_strided(gathering *gather, size_t first, size_t count, char *to,
                                 rumor_error *err)
{
    const rumor_stored_tensor *stored = gather->stored;
    for (uint64_t dim = stored->dims, stride = 1; dim-- > 0; stride *= stored->shape[dim]) {
        gather->to_strides[dim] = stride;
    }
    while (count > 0) {
        size_t from_offset = 0;
        size_t taken = 0;
        for (uint32_t dim = 0; dim < stored->dims; dim++) {
            uint64_t stride = gather->to_strides[dim];
            uint64_t index = first / stride % stored->shape[dim];
            from_offset += index * gather->source->strides[dim];
            gather->lengths[dim] = taken > 0 ? stored->shape[dim] : 1;
            if (taken == 0 && first % stride == 0 && count >= stride) {
                gather->lengths[dim] = RUMOR_MIN(count / stride, stored->shape[dim] - index);
                taken = gather->lengths[dim] * stride;
            }
        }
        const char *from = gather->source->data;
        RUMOR_TRY(fetch_block(gather, to,
                              from + from_offset * rumor_dtype_size(gather->source->dtype), err));
        to += taken * rumor_dtype_size(stored->dtype);
        first += taken;
        count -= taken;
    }
    return RUMOR_OK;
}

/* The values are there once the stream has been waited for. */
static rumor_status queue_read(rumor_outline *outline, size_t tensor, size_t offset, size_t bytes,
                               void *to, void *stream, rumor_error *err)
{
    const rumor_stored_tensor *stored = &outline->tensors[tensor];
    const rumor_source *source = &outline->sources[tensor];
    size_t width = rumor_dtype_size(stored->dtype);
    if (bytes == 0) {
        return RUMOR_OK;
    }
    if (source->strides && stored->dims > 0) {
        gathering gather = {
            .outline = outline, .stored = stored, .source = source, .stream = stream};
        return read_strided(&gather, offset / width, bytes / width, to, err);
    }
    const char *from =
        (const char *)source->data + offset / width * rumor_dtype_size(source->dtype);
    /* Only the values of replica groups have another type, and they are on the host. */
    if (source->dtype != stored->dtype) {
        rumor_dtype_convert(to, stored->dtype, from, source->dtype, bytes / width);
        return RUMOR_OK;
    }
    return outline->device->ops->copy(outline->device, to, from, bytes, stream, err);
}

rumor_status rumor_outline_read(rumor_outline *outline, size_t tensor, size_t offset, size_t bytes,
                                void *to, void *stream, rumor_error *err)
{
    RUMOR_TRY(queue_read(outline, tensor, offset, bytes, to, stream, err));
    RUMOR_TRY(outline->device->ops->synchronize(outline->device, stream, err));
    const rumor_source *source = &outline->sources[tensor];
    if (source->mapped_bytes > 0) {
        rumor_pages_let_go(source->data, source->mapped_bytes);
    }
    return RUMOR_OK;
}

static rumor_status queue_whole(rumor_outline *outline, size_t tensor, char *to, size_t size,
                                void *stream, rumor_error *err)
{
    if (outline->sources[tensor].mapped_bytes == 0) {
        return queue_read(outline, tensor, 0, size, to, stream, err);
    }
    for (size_t done = 0; done < size; done += RUMOR_CHUNK_BYTES) {
        RUMOR_TRY(rumor_outline_read(outline, tensor, done,
                                     RUMOR_MIN(size - done, RUMOR_CHUNK_BYTES), to + done, stream,
                                     err));
    }
    return RUMOR_OK;
}

rumor_status rumor_outline_copy(rumor_outline *outline, void *stream, rumor_safetensors *image,
                                rumor_error *err)
{
    RUMOR_TRY(rumor_safetensors_create(outline->tensors, outline->count, outline->metadata,
                                       outline->metadata_count, image, err));
    rumor_status status = RUMOR_OK;
    for (size_t i = 0; status == RUMOR_OK && i < image->count; i++) {
        const rumor_stored_tensor *stored = &image->tensors[i];
        status = queue_whole(outline, i, stored->data, stored->size, stream, err);
    }
    rumor_status waited =
        outline->device->ops->synchronize(outline->device, stream, status == RUMOR_OK ? err : NULL);
    status = status == RUMOR_OK ? waited : status;
    if (status != RUMOR_OK) {
        rumor_safetensors_free(image);
    }
    return status;
}
