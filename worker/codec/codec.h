/* A range of the weights as bytes of a wire, in a *box*.
 *
 * Encoding and decoding are added to the optimizer's writing pass, so that they cost no pass of
 * their own. */
#ifndef RUMOR_WORKER_CODEC_CODEC_H
#define RUMOR_WORKER_CODEC_CODEC_H

#include "common/wires.h"
#include "worker/optim/engine.h"

size_t rumor_codec_blocks(const rumor_wire *wire, const rumor_range *range);
size_t rumor_codec_bytes(const rumor_wire *wire, const rumor_range *range);

/* Where a part of a box is. */
typedef struct {
    size_t offset;
    size_t bytes;
} rumor_slice;

/* One of `parts` slices of whole blocks, split as in common/split.h. */
rumor_slice rumor_codec_slice(const rumor_wire *wire, const rumor_range *range, uint32_t parts,
                              uint32_t index);

/* Room for what a pass decodes. It lives until the pass has been queued. */
typedef struct {
    const void *boxes[RUMOR_MAX_INBOXES];
    float shares[RUMOR_MAX_INBOXES];
} rumor_decoding;

/* A pass over the range that so far neither encodes nor decodes. `outbox` holds what was last
 * encoded. */
rumor_mix rumor_codec_begin(const rumor_wire *wire, const rumor_range *range, void *outbox);
/* Write the weights to the outbox, as the pass leaves them. */
void rumor_codec_encode(rumor_mix *pass);
/* Move the weights by `share` of the way from the outbox's values to the inbox's. */
void rumor_codec_decode(rumor_mix *pass, rumor_decoding *room, const void *inbox, float share);

#endif
