#include "worker/feed/change.h"

#include <string.h>

#include "common/macros.h"
#include "worker/codec/codec.h"
#include "worker/feed/sizes.h"

enum { MODEL_PIECES = 128, HEADER_ROOM = 256 };

/* The box follows it, and after that the factors of a step. */
typedef struct {
    uint32_t kind;
    uint32_t wire;
    uint32_t first_chunk;
    uint32_t chunk_count;
    double factor;
    rumor_outer outer;
} change_header;

rumor_layer rumor_change_layer(const rumor_kit *kit)
{
    if (kit->sync->traits->lock_step) {
        return strcmp(kit->layout->kind, "none") != 0 ? RUMOR_LAYER_WEIGHTS : RUMOR_LAYERS;
    }
    return kit->sync->shares_anchor ? RUMOR_LAYER_OUTER : RUMOR_LAYERS;
}

uint32_t rumor_change_stamp(const rumor_kit *kit)
{
    rumor_progress progress = rumor_channel_progress(kit->channel);
    return kit->sync->traits->lock_step ? progress.step : progress.outer_steps;
}

rumor_status rumor_feed_list_pieces(const rumor_kit *kit, const rumor_state *state,
                                    rumor_pieces *out, rumor_error *err)
{
    /* An epoch's end wastes the frame that each donor has half sent, so those are a small part. */
    size_t most_bytes = rumor_feed_get_sizes()->piece_bytes;
    size_t bytes = rumor_state_bytes(kit->optimizer, true) / MODEL_PIECES;
    rumor_cutting cutting = {.scope.kind = RUMOR_SCOPE_ALL,
                             .piece_bytes = RUMOR_MIN(RUMOR_MAX(bytes, most_bytes / 8), most_bytes),
                             .joins_moments = rumor_change_layer(kit) == RUMOR_LAYER_WEIGHTS};
    return rumor_pieces_list(state, cutting, out, err);
}

size_t rumor_feed_frame_bytes(const rumor_pieces *pieces)
{
    return rumor_record_padded(pieces->most_bytes) + HEADER_ROOM;
}

rumor_change rumor_change_within(const rumor_kit *kit, const rumor_change *change,
                                 const rumor_range *range)
{
    const rumor_range *whole = &change->range;
    uint32_t first = RUMOR_MAX(whole->first_chunk, range->first_chunk);
    uint32_t end =
        RUMOR_MIN(whole->first_chunk + whole->chunk_count, range->first_chunk + range->chunk_count);
    if (end <= first) {
        return (rumor_change){0};
    }
    rumor_change part = *change;
    part.range = rumor_engine_chunks(kit->optimizer, first, end - first);
    rumor_range before = {.begin = whole->begin, .count = part.range.begin - whole->begin};
    part.box = (const char *)change->box + rumor_codec_bytes(change->wire, &before);
    if (change->factors) {
        size_t bytes = 0;
        const char *own_first = rumor_engine_factors(kit->optimizer, whole, &bytes);
        const char *own = rumor_engine_factors(kit->optimizer, &part.range, &bytes);
        part.factors = (const char *)change->factors + (own - own_first);
    }
    return part;
}

/* Where the parts of a change lie in its record. */
typedef struct {
    size_t box, box_bytes;
    size_t factors, factor_bytes;
    void *own_factors;
} change_places;

static change_places place(const rumor_kit *kit, const rumor_change *change)
{
    change_places places = {.box = rumor_record_padded(sizeof(change_header)),
                            .box_bytes = rumor_codec_bytes(change->wire, &change->range)};
    places.factors = places.box + rumor_record_padded(places.box_bytes);
    if (change->kind == RUMOR_CHANGE_STEP) {
        places.own_factors =
            rumor_engine_factors(kit->optimizer, &change->range, &places.factor_bytes);
    }
    return places;
}

size_t rumor_change_bytes(const rumor_kit *kit, const rumor_change *change)
{
    change_places places = place(kit, change);
    return places.factors + places.factor_bytes;
}

rumor_status rumor_change_copy(const rumor_kit *kit, const rumor_change *change, char *to,
                               rumor_change *copy, void *stream, rumor_error *err)
{
    change_places places = place(kit, change);
    char *factors = to + places.factors - places.box;
    const void *from = change->factors ? change->factors : places.own_factors;
    *copy = *change;
    copy->box = to;
    copy->factors = from ? factors : NULL;
    rumor_device *device = kit->device;
    RUMOR_TRY(device->ops->copy(device, to, change->box, places.box_bytes, stream, err));
    return from ? device->ops->copy(device, factors, from, places.factor_bytes, stream, err)
                : RUMOR_OK;
}

rumor_status rumor_change_write(const rumor_kit *kit, const rumor_change *change, void *to,
                                void *stream, rumor_error *err)
{
    *(change_header *)to = (change_header){change->kind,
                                           (uint32_t)(change->wire - rumor_wires),
                                           change->range.first_chunk,
                                           change->range.chunk_count,
                                           change->factor,
                                           change->outer};
    rumor_change copy;
    return rumor_change_copy(kit, change, (char *)to + place(kit, change).box, &copy, stream, err);
}

static bool fits_sync(const rumor_kit *kit, const change_header *header)
{
    bool is_step = header->kind == RUMOR_CHANGE_STEP;
    return rumor_change_layer(kit) == (is_step ? RUMOR_LAYER_WEIGHTS : RUMOR_LAYER_OUTER) &&
           (header->kind != RUMOR_CHANGE_OUTER_STEP || header->wire == 0);
}

static bool read_header(const rumor_kit *kit, const rumor_range *piece, const void *from,
                        size_t bytes, rumor_change *change)
{
    const change_header *header = from;
    if (bytes < sizeof *header || header->kind > RUMOR_CHANGE_FRAGMENT ||
        header->wire >= rumor_wire_count || header->first_chunk < piece->first_chunk ||
        header->chunk_count == 0 || !fits_sync(kit, header) ||
        (uint64_t)header->first_chunk + header->chunk_count >
            piece->first_chunk + piece->chunk_count) {
        return false;
    }
    *change = (rumor_change){
        .kind = header->kind,
        .range = rumor_engine_chunks(kit->optimizer, header->first_chunk, header->chunk_count),
        .wire = &rumor_wires[header->wire],
        .factor = header->factor,
        .outer = header->outer};
    return bytes == rumor_change_bytes(kit, change);
}

static rumor_status repeat_step(const rumor_kit *kit, const rumor_change *change, float *gradients,
                                void *stream, rumor_error *err)
{
    rumor_coding coding = {
        .wire = change->wire, .begin = change->range.begin, .count = change->range.count};
    float factor = (float)change->factor;
    rumor_terms terms = {.count = 1, .boxes = &change->box, .weights = &factor};
    bool is_plain = change->wire == rumor_wires && factor == 1;
    if (!is_plain) {
        RUMOR_TRY(rumor_codec_unpack_sum(kit->device, &coding, &terms, gradients, stream, err));
    }
    return rumor_engine_replay(kit->optimizer, &change->range, is_plain ? change->box : gradients,
                               stream, err);
}

rumor_status rumor_change_repeat(const rumor_kit *kit, const rumor_pieces *pieces,
                                 const rumor_record *record, void *scratch, void *stream,
                                 rumor_error *err)
{
    const void *from = record + 1;
    rumor_change change;
    if (!read_header(kit, &pieces->list[record->piece].range, from, record->bytes, &change)) {
        return rumor_fail(err, RUMOR_INVALID, "a change does not fit its piece");
    }
    change_places places = place(kit, &change);
    rumor_device *device = kit->device;
    RUMOR_TRY(device->ops->copy(device, scratch, (const char *)from + places.box, places.box_bytes,
                                stream, err));
    change.box = scratch;
    if (change.kind == RUMOR_CHANGE_STEP) {
        RUMOR_TRY(device->ops->copy(device, places.own_factors, (const char *)from + places.factors,
                                    places.factor_bytes, stream, err));
        void *gradients = (char *)scratch + rumor_feed_frame_bytes(pieces);
        return repeat_step(kit, &change, gradients, stream, err);
    }
    if (change.kind == RUMOR_CHANGE_OUTER_STEP) {
        return rumor_engine_outer_range(kit->optimizer, &change.range, &change.outer, change.box,
                                        change.factor, true, stream, err);
    }
    rumor_mean_change mean = {
        .wire = change.wire, .mean = change.box, .outer = change.outer, .leaves_weights = true};
    return rumor_engine_apply_change(kit->optimizer, &change.range, &mean, stream, err);
}
