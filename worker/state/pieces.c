#include "worker/state/pieces.h"

#include <string.h>
#include <xxhash.h>

#include "common/dtype.h"
#include "common/macros.h"

/* Frozen tensors come first, and then the kinds of entries in their order. */
enum { PLACES = RUMOR_STATE_SCALAR + 2 };

static int place_of(const rumor_state *state, const rumor_state_entry *entry)
{
    bool is_frozen =
        entry->kind == RUMOR_STATE_TENSOR && rumor_entry_tensor(state, entry)->role == RUMOR_FROZEN;
    return is_frozen ? 0 : 1 + (int)entry->kind;
}

static void add_to_form(rumor_pieces *pieces, const rumor_state *state,
                        const rumor_state_entry *entry)
{
    const char *owner =
        entry->tensor == RUMOR_NO_TENSOR ? "" : state->layout->tensors[entry->tensor].tensor.name;
    const uint64_t numbers[] = {entry->dtype, entry->count};
    pieces->form = XXH3_64bits_withSeed(owner, strlen(owner), pieces->form);
    pieces->form = XXH3_64bits_withSeed(entry->slot, strlen(entry->slot), pieces->form);
    pieces->form = XXH3_64bits_withSeed(numbers, sizeof numbers, pieces->form);
}

rumor_status rumor_pieces_list(const rumor_state *state, rumor_scope scope, rumor_arena *arena,
                               rumor_pieces *out, rumor_error *err)
{
    size_t count = rumor_engine_state_count(state->optimizer);
    *out =
        (rumor_pieces){.device = state->device, .regions = RUMOR_NEW(arena, rumor_region, count)};
    if (!out->regions) {
        return rumor_fail_memory(err, "a list of the state");
    }
    for (int place = 0; place < PLACES; place++) {
        for (size_t i = 0; i < count; i++) {
            rumor_state_entry entry = rumor_engine_state(state->optimizer, i);
            if (place_of(state, &entry) == place && rumor_scope_has(scope, state, &entry)) {
                add_to_form(out, state, &entry);
                rumor_pieces_append(out, entry.data, entry.count * rumor_dtype_size(entry.dtype));
            }
        }
    }
    return RUMOR_OK;
}

void rumor_pieces_append(rumor_pieces *pieces, void *data, size_t bytes)
{
    if (bytes > 0) {
        pieces->regions[pieces->region_count++] = (rumor_region){data, pieces->bytes, bytes};
        pieces->bytes += bytes;
    }
}

size_t rumor_pieces_count(const rumor_pieces *pieces)
{
    return (pieces->bytes + RUMOR_PIECE_BYTES - 1) / RUMOR_PIECE_BYTES;
}

size_t rumor_piece_bytes(const rumor_pieces *pieces, size_t piece)
{
    return RUMOR_MIN(pieces->bytes - piece * RUMOR_PIECE_BYTES, (size_t)RUMOR_PIECE_BYTES);
}

static const rumor_region *region_at(const rumor_pieces *pieces, size_t position)
{
    size_t low = 0;
    for (size_t high = pieces->region_count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        *(pieces->regions[middle].begin <= position ? &low : &high) = middle;
    }
    return &pieces->regions[low];
}

/* One of `to` and `from` is NULL, and stands for the piece. */
static rumor_status copy(const rumor_pieces *pieces, size_t piece, char *to, const char *from,
                         void *stream, rumor_error *err)
{
    size_t begin = piece * RUMOR_PIECE_BYTES;
    size_t bytes = rumor_piece_bytes(pieces, piece);
    const rumor_region *region = region_at(pieces, begin);
    for (size_t done = 0; done < bytes; region++) {
        size_t offset = begin + done - region->begin;
        size_t some = RUMOR_MIN(bytes - done, region->bytes - offset);
        RUMOR_TRY(pieces->device->ops->copy(pieces->device, to ? to + done : region->data + offset,
                                            from ? from + done : region->data + offset, some,
                                            stream, err));
        done += some;
    }
    return RUMOR_OK;
}

rumor_status rumor_piece_read(const rumor_pieces *pieces, size_t piece, void *to, void *stream,
                              rumor_error *err)
{
    return copy(pieces, piece, to, NULL, stream, err);
}

rumor_status rumor_piece_write(const rumor_pieces *pieces, size_t piece, const void *from,
                               void *stream, rumor_error *err)
{
    return copy(pieces, piece, NULL, from, stream, err);
}
