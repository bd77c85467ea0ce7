/* model.safetensors: whole tensors under their own names. */
#include <string.h>

#include "common/files.h"
#include "common/macros.h"
#include "worker/state/state.h"

static bool is_first_with(const rumor_safetensors *images, size_t index, const char *name)
{
    for (size_t earlier = 0; earlier < index; earlier++) {
        if (rumor_safetensors_find(&images[earlier], name)) {
            return false;
        }
    }
    return true;
}

static rumor_status widen(const rumor_safetensors *image, const rumor_stored_tensor *piece,
                          rumor_arena *arena, rumor_stored_tensor *whole, rumor_error *err)
{
    rumor_rows rows;
    RUMOR_TRY(rumor_image_rows(image, piece, &rows, err));
    uint64_t *shape = RUMOR_NEW(arena, uint64_t, piece->dims + 2);
    if (!shape) {
        return rumor_fail_memory(err, "the model's outline");
    }
    for (uint32_t dim = 0; dim < piece->dims; dim++) {
        shape[dim] = piece->shape[dim];
    }
    shape[rows.groups > 0] = rows.total;
    *whole = *piece;
    whole->shape = shape;
    return RUMOR_OK;
}

static rumor_status place(const rumor_safetensors *image, const rumor_stored_tensor *piece,
                          const rumor_stored_tensor *whole, rumor_error *err)
{
    rumor_rows rows;
    RUMOR_TRY(rumor_image_rows(image, piece, &rows, err));
    if (piece->size == 0) {
        return RUMOR_OK;
    }
    size_t groups = RUMOR_MAX(rows.groups, 1);
    size_t row_bytes = piece->size / groups / rows.count;
    if (piece->dtype != whole->dtype || groups * rows.total * row_bytes != whole->size) {
        return rumor_fail(err, RUMOR_INVALID, "the ranks of a replica disagree on the form of '%s'",
                          piece->name);
    }
    for (size_t group = 0; group < groups; group++) {
        memcpy((char *)whole->data + (group * rows.total + rows.first) * row_bytes,
               (char *)piece->data + group * rows.count * row_bytes, rows.count * row_bytes);
    }
    return RUMOR_OK;
}

static rumor_status assemble(const rumor_safetensors *images, size_t count, rumor_arena *arena,
                             rumor_safetensors *model, rumor_error *err)
{
    size_t most = 0;
    for (size_t i = 0; i < count; i++) {
        most += images[i].count;
    }
    rumor_stored_tensor *wholes = RUMOR_NEW(arena, rumor_stored_tensor, most);
    if (!wholes) {
        return rumor_fail_memory(err, "the model's outline");
    }
    size_t whole_count = 0;
    for (size_t i = 0; i < count; i++) {
        for (size_t t = 0; t < images[i].count; t++) {
            const rumor_stored_tensor *piece = &images[i].tensors[t];
            if (is_first_with(images, i, piece->name)) {
                RUMOR_TRY(widen(&images[i], piece, arena, &wholes[whole_count++], err));
            }
        }
    }
    const rumor_metadata for_pytorch = {"format", "pt"};
    RUMOR_TRY(rumor_safetensors_create(wholes, whole_count, &for_pytorch, 1, model, err));
    /* Backwards, so that the first rank's copy of a replicated tensor is the one that stays. */
    for (size_t i = count; i-- > 0;) {
        for (size_t t = 0; t < images[i].count; t++) {
            const rumor_stored_tensor *piece = &images[i].tensors[t];
            RUMOR_TRY(place(&images[i], piece, rumor_safetensors_find(model, piece->name), err));
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_model_file_write(const char *path, const rumor_safetensors *images, size_t count,
                                    rumor_error *err)
{
    rumor_arena arena = {0};
    rumor_safetensors model = {0};
    rumor_status status = assemble(images, count, &arena, &model, err);
    if (status == RUMOR_OK) {
        status = rumor_file_replace(path, model.bytes, model.size, err);
    }
    rumor_safetensors_free(&model);
    rumor_arena_free(&arena);
    return status;
}
