#include "worker/state/pieces.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "common/dtype.h"
#include "common/macros.h"

/* The pieces are cut twice: to count them, and then into lists of that length. */
typedef struct {
    const rumor_state *state;
    rumor_cutting cutting;
    rumor_pieces *pieces;
    size_t region_count;
    rumor_piece open;
    size_t open_cost;
    /* A tensor's entries, as lists that end in SIZE_MAX. */
    size_t *first_entry;
    size_t *next_entry;
} cutter;

size_t rumor_state_bytes(const rumor_optimizer *optimizer, bool only_model)
{
    size_t bytes = 0;
    for (size_t i = 0; i < rumor_engine_state_count(optimizer); i++) {
        rumor_state_entry entry = rumor_engine_state(optimizer, i);
        bool counts = !only_model || entry.kind == RUMOR_STATE_TENSOR;
        bytes += counts ? entry.count * rumor_dtype_size(entry.dtype) : 0;
    }
    return bytes;
}

/* RUMOR_LAYERS for one that is out of scope. */
static rumor_layer layer_of(const cutter *self, const rumor_state_entry *entry)
{
    if (!rumor_scope_has(self->cutting.scope, self->state, entry)) {
        return RUMOR_LAYERS;
    }
    switch (entry->kind) {
    case RUMOR_STATE_SCALAR:
        return RUMOR_LAYER_SCALARS;
    case RUMOR_STATE_MOMENT:
        return self->cutting.joins_moments ? RUMOR_LAYER_WEIGHTS : RUMOR_LAYER_MOMENTS;
    case RUMOR_STATE_OUTER:
        return RUMOR_LAYER_OUTER;
    default:
        break;
    }
    uint32_t role = rumor_entry_tensor(self->state, entry)->role;
    if (role == RUMOR_TRAINABLE) {
        return RUMOR_LAYER_WEIGHTS;
    }
    return role == RUMOR_FROZEN ? RUMOR_LAYER_FROZEN : RUMOR_LAYER_BUFFERS;
}

static void close_piece(cutter *self)
{
    rumor_pieces *pieces = self->pieces;
    if (self->open.bytes > 0 && pieces->list) {
        pieces->list[pieces->count] = self->open;
    }
    pieces->count += self->open.bytes > 0;
    self->open = (rumor_piece){.layer = self->open.layer, .first_region = self->region_count};
    self->open_cost = 0;
}

static void add_region(cutter *self, rumor_region region)
{
    if (self->pieces->regions) {
        self->pieces->regions[self->region_count] = region;
    }
    self->region_count++;
    self->open.region_count++;
    self->open.bytes += region.bytes;
}

static void cut_by_bytes(cutter *self)
{
    rumor_optimizer *optimizer = self->state->optimizer;
    for (size_t i = 0; i < rumor_engine_state_count(optimizer); i++) {
        rumor_state_entry entry = rumor_engine_state(optimizer, i);
        bool belongs = layer_of(self, &entry) == self->open.layer;
        size_t bytes = belongs ? entry.count * rumor_dtype_size(entry.dtype) : 0;
        for (size_t done = 0; done < bytes;) {
            size_t some = RUMOR_MIN(bytes - done, self->cutting.piece_bytes - self->open.bytes);
            add_region(self, (rumor_region){i, done, some});
            done += some;
            if (self->open.bytes == self->cutting.piece_bytes) {
                close_piece(self);
            }
        }
    }
}

/* Returns the bytes of the chunk in the open piece's layer. */
static size_t visit_chunk(cutter *self, rumor_chunk chunk, bool adds)
{
    size_t bytes = 0;
    for (size_t i = self->first_entry[chunk.tensor]; i != SIZE_MAX; i = self->next_entry[i]) {
        rumor_state_entry entry = rumor_engine_state(self->state->optimizer, i);
        if (layer_of(self, &entry) != self->open.layer) {
            continue;
        }
        size_t size = rumor_dtype_size(entry.dtype);
        bytes += chunk.count * size;
        if (adds) {
            add_region(self, (rumor_region){i, chunk.first * size, chunk.count * size});
        }
    }
    return bytes;
}

static void cut_by_chunks(cutter *self)
{
    rumor_optimizer *optimizer = self->state->optimizer;
    for (uint32_t i = 0; i < rumor_engine_chunk_count(optimizer);) {
        rumor_chunk run = rumor_engine_chunk(optimizer, i);
        size_t bytes = visit_chunk(self, run, false);
        size_t cost = RUMOR_MAX(bytes, rumor_engine_chunks(optimizer, i, 1).count * sizeof(float)) +
                      sizeof(rumor_factors);
        if (bytes == 0) {
            i++;
            continue;
        }
        if (self->open_cost + cost > self->cutting.piece_bytes) {
            close_piece(self);
        }
        /* Whole chunks of one tensor lie together, and are one region. */
        size_t left = (self->state->layout->tensors[run.tensor].count - run.first) / RUMOR_CHUNK;
        size_t room = (self->cutting.piece_bytes - self->open_cost) / cost;
        uint32_t count = (uint32_t)RUMOR_MAX(RUMOR_MIN(left, room), 1);
        uint32_t first = self->open.bytes > 0 ? self->open.range.first_chunk : i;
        run.count *= count;
        visit_chunk(self, run, true);
        i += count;
        self->open.range = rumor_engine_chunks(optimizer, first, i - first);
        self->open_cost += count * cost;
        self->pieces->most_bytes = RUMOR_MAX(self->pieces->most_bytes, self->open_cost);
    }
}

static void cut(cutter *self)
{
    self->pieces->count = self->region_count = 0;
    for (rumor_layer layer = 0; layer < RUMOR_LAYERS; layer++) {
        self->open = (rumor_piece){.layer = layer, .first_region = self->region_count};
        (layer < RUMOR_LAYER_MOMENTS ? cut_by_bytes : cut_by_chunks)(self);
        close_piece(self);
    }
}

static void add_to_form(cutter *self, const rumor_state_entry *entry)
{
    uint64_t *form = &self->pieces->form;
    const rumor_engine_tensor *tensors = self->state->layout->tensors;
    const char *owner = entry->tensor == RUMOR_NO_TENSOR ? "" : tensors[entry->tensor].tensor.name;
    const uint64_t numbers[] = {entry->dtype, entry->count, layer_of(self, entry)};
    *form = XXH3_64bits_withSeed(owner, strlen(owner), *form);
    *form = XXH3_64bits_withSeed(entry->slot, strlen(entry->slot), *form);
    *form = XXH3_64bits_withSeed(numbers, sizeof numbers, *form);
}

static void index_entries(cutter *self)
{
    memset(self->first_entry, 0xFF, self->state->layout->tensor_count * sizeof(size_t));
    for (size_t i = rumor_engine_state_count(self->state->optimizer); i-- > 0;) {
        rumor_state_entry entry = rumor_engine_state(self->state->optimizer, i);
        if (layer_of(self, &entry) == RUMOR_LAYERS) {
            continue;
        }
        add_to_form(self, &entry);
        if (entry.tensor != RUMOR_NO_TENSOR) {
            self->next_entry[i] = self->first_entry[entry.tensor];
            self->first_entry[entry.tensor] = i;
        }
    }
}

rumor_status rumor_pieces_list(const rumor_state *state, rumor_cutting cutting, rumor_pieces *out,
                               rumor_error *err)
{
    *out = (rumor_pieces){
        .optimizer = state->optimizer, .device = state->device, .most_bytes = cutting.piece_bytes};
    size_t tensors = state->layout->tensor_count;
    size_t *index = calloc(tensors + rumor_engine_state_count(state->optimizer), sizeof *index);
    if (!index) {
        return rumor_fail_memory(err, "a list of the state");
    }
    cutter self = {state, cutting, out, .first_entry = index, .next_entry = index + tensors};
    index_entries(&self);
    cut(&self);
    out->list = calloc(out->count + 1, sizeof *out->list);
    out->regions = calloc(self.region_count + 1, sizeof *out->regions);
    if (out->list && out->regions) {
        cut(&self);
    }
    free(index);
    return out->list && out->regions ? RUMOR_OK : rumor_fail_memory(err, "a list of the state");
}

void rumor_pieces_free(rumor_pieces *pieces)
{
    free(pieces->list);
    free(pieces->regions);
    *pieces = (rumor_pieces){0};
}

/* One of `to` and `from` is NULL, and stands for the piece. */
static rumor_status copy(const rumor_pieces *pieces, size_t piece, char *to, const char *from,
                         void *stream, rumor_error *err)
{
    const rumor_region *region = &pieces->regions[pieces->list[piece].first_region];
    for (size_t done = 0; done < pieces->list[piece].bytes; done += region++->bytes) {
        char *data = (char *)rumor_engine_state(pieces->optimizer, region->entry).data;
        data += region->offset;
        RUMOR_TRY(pieces->device->ops->copy(pieces->device, to ? to + done : data,
                                            from ? from + done : data, region->bytes, stream, err));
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

rumor_piece_hash rumor_piece_digest(const rumor_pieces *pieces, size_t piece, const void *bytes)
{
    XXH128_hash_t hash = XXH3_128bits(bytes, pieces->list[piece].bytes);
    return (rumor_piece_hash){hash.low64, hash.high64};
}
