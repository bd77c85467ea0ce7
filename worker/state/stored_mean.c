#include "worker/state/stored_mean.h"

#include <string.h>

#include "common/dtype.h"
#include "common/macros.h"

enum { BLOCK = 1 << 17 };

struct rumor_stored_mean {
    rumor_destination *output;
    double stored[BLOCK]; /* of any type */
    float masters[BLOCK];
    uint16_t rounded[BLOCK];
    double values[BLOCK];
    double first[BLOCK];
    double offsets[BLOCK]; /* from the first, so that the mean of equal values is those */
};

rumor_stored_mean *rumor_stored_mean_create(rumor_arena *arena, rumor_destination *output)
{
    rumor_stored_mean *mean = RUMOR_NEW(arena, rumor_stored_mean, 1);
    if (mean) {
        mean->output = output;
    }
    return mean;
}

const rumor_stored_tensor *rumor_stored_find(const rumor_checkpoint_file *file, const char *name)
{
    const rumor_frozen_reference *frozen = rumor_frozen_list_find(&file->frozen, name);
    return frozen ? &frozen->stored : rumor_safetensors_find(&file->header, name);
}

static rumor_status read_bytes(rumor_stored_mean *self, const rumor_checkpoint_file *file,
                               const rumor_stored_tensor *like, size_t offset, size_t bytes,
                               void *to, rumor_error *err)
{
    const rumor_stored_tensor *stored = rumor_stored_find(file, like->name);
    if (!stored || stored->dtype != like->dtype || stored->size != like->size) {
        return rumor_fail(err, RUMOR_IO, "%s has another '%s' than the other replicas' files",
                          file->path, like->name);
    }
    const rumor_frozen_reference *frozen = rumor_frozen_list_find(&file->frozen, like->name);
    if (!frozen) {
        return rumor_file_read_part(file->path, stored->offset + offset, bytes, to, err);
    }
    rumor_frozen_file found;
    RUMOR_TRY(rumor_frozen_find(self->output, &frozen->hash, &found, err));
    return found.size < stored->size
               ? rumor_fail(err, RUMOR_IO, "%s holds another tensor", found.path)
               : rumor_file_read_part(found.path, found.size - stored->size + offset, bytes, to,
                                      err);
}

/* A master counts only where it rounds to its weight, which a program may have edited. */
static rumor_status read_values(rumor_stored_mean *self, const rumor_checkpoint_file *file,
                                const rumor_stored_tensor *like, size_t first, size_t count,
                                rumor_error *err)
{
    size_t width = rumor_dtype_size(like->dtype);
    RUMOR_TRY(read_bytes(self, file, like, first * width, count * width, self->stored, err));
    rumor_dtype_convert(self->values, RUMOR_FP64, self->stored, like->dtype, count);
    char name[PATH_MAX];
    RUMOR_TRY(rumor_path_print(name, err, "state/master/%s", like->name));
    const rumor_stored_tensor *master = rumor_safetensors_find(&file->header, name);
    if (!master || width != sizeof *self->rounded || master->dtype != RUMOR_FP32 ||
        master->size != like->size / width * sizeof(float)) {
        return RUMOR_OK;
    }
    RUMOR_TRY(read_bytes(self, file, master, first * sizeof(float), count * sizeof(float),
                         self->masters, err));
    rumor_dtype_convert(self->rounded, like->dtype, self->masters, RUMOR_FP32, count);
    for (size_t i = 0; i < count; i++) {
        if (memcmp(&self->rounded[i], (const char *)self->stored + i * width, width) == 0) {
            self->values[i] = self->masters[i];
        }
    }
    return RUMOR_OK;
}

/* Leaves the mean in `first`. */
static rumor_status average_block(rumor_stored_mean *self, const rumor_stored_terms *terms,
                                  size_t first, size_t count, bool *differ, rumor_error *err)
{
    const rumor_stored_tensor *like = rumor_stored_find(terms->files[0], terms->name);
    double total = 0;
    memset(self->offsets, 0, count * sizeof *self->offsets);
    for (size_t f = 0; f < terms->file_count; f++) {
        double weight = rumor_checkpoint_file_weight(terms->files[f]);
        RUMOR_TRY(read_values(self, terms->files[f], like, first, count, err));
        if (f == 0) {
            memcpy(self->first, self->values, count * sizeof *self->first);
        }
        for (size_t i = 0; f > 0 && i < count; i++) {
            bool is_other = self->values[i] != self->first[i];
            self->offsets[i] += is_other ? weight * (self->values[i] - self->first[i]) : 0;
            *differ |= is_other;
        }
        total += weight;
    }
    for (size_t i = 0; i < count; i++) {
        if (self->offsets[i] != 0) {
            self->first[i] += self->offsets[i] / total;
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_stored_mean_read(rumor_stored_mean *mean, const rumor_stored_terms *terms,
                                    size_t offset, size_t bytes, void *to, bool *differ,
                                    rumor_error *err)
{
    const rumor_stored_tensor *like = rumor_stored_find(terms->files[0], terms->name);
    if (terms->file_count == 1) {
        return read_bytes(mean, terms->files[0], like, offset, bytes, to, err);
    }
    size_t width = rumor_dtype_size(like->dtype);
    for (size_t done = 0; done < bytes / width; done += BLOCK) {
        size_t count = RUMOR_MIN(bytes / width - done, (size_t)BLOCK);
        RUMOR_TRY(average_block(mean, terms, offset / width + done, count, differ, err));
        rumor_dtype_convert((char *)to + done * width, like->dtype, mean->first, RUMOR_FP64, count);
    }
    return RUMOR_OK;
}
