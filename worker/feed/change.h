/* A change to state that is identical on all nodes, in a form that can be repeated on one piece. */
#ifndef RUMOR_WORKER_FEED_CHANGE_H
#define RUMOR_WORKER_FEED_CHANGE_H

#include "worker/exchange/kit.h"
#include "worker/feed/records.h"
#include "worker/state/pieces.h"

typedef enum {
    RUMOR_CHANGE_STEP,       /* the update just applied, from the gradients factor * box */
    RUMOR_CHANGE_OUTER_STEP, /* towards the mean factor * box, which is in fp32 */
    RUMOR_CHANGE_FRAGMENT,   /* an outer step towards the anchor + box */
} rumor_change_kind;

typedef struct {
    rumor_change_kind kind;
    rumor_range range;
    const rumor_wire *wire;
    const void *box; /* on the device; it starts with the range */
    double factor;
    rumor_outer outer;
    const void *factors; /* of a past step, for the tensors in the range; else NULL */
} rumor_change;

/* The layer whose pieces these changes keep current; RUMOR_LAYERS if there is none. A step of the
 * caller's own optimizer cannot be repeated. */
rumor_layer rumor_change_layer(const rumor_kit *kit);
/* Counts the changes. Pieces of that layer are equal if their stamps are. */
uint32_t rumor_change_stamp(const rumor_kit *kit);
/* The pieces that feeds move. */
rumor_status rumor_feed_list_pieces(const rumor_kit *kit, const rumor_state *state,
                                    rumor_pieces *out, rumor_error *err);

/* Room for the record of any of them, or of its change. */
size_t rumor_feed_frame_bytes(const rumor_pieces *pieces);

/* The part of a change that falls into `range`. Its count is 0 if there is none. */
rumor_change rumor_change_within(const rumor_kit *kit, const rumor_change *change,
                                 const rumor_range *range);
size_t rumor_change_bytes(const rumor_kit *kit, const rumor_change *change);
/* Queue its copy to so many bytes of pinned memory: as another change, or as a record's bytes. */
rumor_status rumor_change_copy(const rumor_kit *kit, const rumor_change *change, char *to,
                               rumor_change *copy, void *stream, rumor_error *err);
rumor_status rumor_change_write(const rumor_kit *kit, const rumor_change *change, void *to,
                                void *stream, rumor_error *err);
/* Queue the repetition of a record of one. `scratch` is device memory for two frames. */
rumor_status rumor_change_repeat(const rumor_kit *kit, const rumor_pieces *pieces,
                                 const rumor_record *record, void *scratch, void *stream,
                                 rumor_error *err);

#endif
