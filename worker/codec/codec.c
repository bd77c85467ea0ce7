#include "worker/codec/codec.h"

#include <assert.h>

#include "common/split.h"

size_t rumor_codec_blocks(const rumor_wire *wire, const rumor_range *range)
{
    /* The flat space is padded so that this holds for blocks of up to RUMOR_FLAT_ALIGNMENT. */
    assert(range->begin % wire->block_values == 0 && range->count % wire->block_values == 0);
    return range->count / wire->block_values;
}

size_t rumor_codec_bytes(const rumor_wire *wire, const rumor_range *range)
{
    return rumor_codec_blocks(wire, range) * wire->block_bytes;
}

rumor_slice rumor_codec_slice(const rumor_wire *wire, const rumor_range *range, uint32_t parts,
                              uint32_t index)
{
    size_t blocks = rumor_codec_blocks(wire, range);
    return (rumor_slice){rumor_split_begin(blocks, parts, index) * wire->block_bytes,
                         rumor_split_count(blocks, parts, index) * wire->block_bytes};
}

rumor_mix rumor_codec_begin(const rumor_wire *wire, const rumor_range *range, void *outbox)
{
    return (rumor_mix){.range = range,
                       .wire = wire->dtype,
                       .code_bits = wire->code_bits,
                       .outbox = outbox,
                       .keep = 1};
}

void rumor_codec_encode(rumor_mix *pass)
{
    pass->snapshots = true;
}

void rumor_codec_decode(rumor_mix *pass, rumor_decoding *room, const void *inbox, float share)
{
    assert(pass->inbox_count < RUMOR_MAX_INBOXES);
    room->boxes[pass->inbox_count] = inbox;
    room->shares[pass->inbox_count++] = share;
    pass->inboxes = room->boxes;
    pass->shares = room->shares;
    pass->mixes = true;
}
