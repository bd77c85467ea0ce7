/* A range of the flat space as bytes of a wire, in a *box*.
 *
 * Gossip's encoding and decoding are added to the optimizer's writing pass, so that they cost no
 * pass of their own. The engine also encodes gradients and changes as it reads them. */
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

/* Random rounding whose key comes from these numbers, such as a seed, a step and a rank. */
rumor_rounding rumor_codec_random(const uint64_t *numbers, size_t count);

/* A run of values outside any optimizer's pass. Every pointer is to the run's first value, and is
 * aligned like a box. With a coded wire or random rounding, `begin` and `count` are multiples of
 * RUMOR_FLAT_ALIGNMENT. */
typedef struct {
    const rumor_wire *wire;
    size_t begin; /* in the flat space */
    size_t count;
    rumor_rounding rounding;
    /* Or NULL. It is added before rounding, and then holds what rounding left out. */
    float *residual;
} rumor_coding;

/* start + sum_i weights[i] * boxes[i], added up in that order in fp32. A box whose weight is 0 is
 * not read. The two arrays are host memory, and may change as soon as a call returns. */
typedef struct {
    const float *start; /* or NULL */
    uint32_t count;     /* at most RUMOR_MAX_INBOXES; sum more in turns, through `start` */
    const void *const *boxes;
    const float *weights;
} rumor_terms;

/* These queue their work on a device's stream. With a NULL device they work on host memory and are
 * done on return. Any thread may call them, and all backends give the same bits, but for those of a
 * NaN. The output may be one of the inputs, if it has the same type.
 *
 * Zeros stay zeros, and finite values finite: those beyond the wire's range saturate. Others stay
 * non-finite, and on a coded wire the finite values of their block then become zeros. */
rumor_status rumor_codec_pack(rumor_device *device, const rumor_coding *coding, const float *from,
                              void *box, void *stream, rumor_error *err);
rumor_status rumor_codec_unpack(rumor_device *device, const rumor_coding *coding, const void *box,
                                float *to, void *stream, rumor_error *err);
/* The sum, rounded once into a box, or left as floats. */
rumor_status rumor_codec_pack_sum(rumor_device *device, const rumor_coding *coding,
                                  const rumor_terms *terms, void *box, void *stream,
                                  rumor_error *err);
rumor_status rumor_codec_unpack_sum(rumor_device *device, const rumor_coding *coding,
                                    const rumor_terms *terms, float *to, void *stream,
                                    rumor_error *err);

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
