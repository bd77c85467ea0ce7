/* The state cut into pieces that peers compare and copy one by one.
 *
 * Ranks that copy from each other lay their tensors out alike, so the bytes go as they lie in
 * memory. A piece is of one *layer*, so that what is likely to be equal lies together. */
#ifndef RUMOR_WORKER_STATE_PIECES_H
#define RUMOR_WORKER_STATE_PIECES_H

#include "worker/state/state.h"

/* In the order of the pieces: what ages fastest comes last. */
typedef enum {
    RUMOR_LAYER_FROZEN,
    RUMOR_LAYER_BUFFERS,
    /* Before the moments, since a step count that is ahead of them would enlarge the updates. */
    RUMOR_LAYER_SCALARS,
    /* A piece of these is a range of the flat space. */
    RUMOR_LAYER_MOMENTS,
    RUMOR_LAYER_OUTER,
    RUMOR_LAYER_WEIGHTS, /* with their masters */
    RUMOR_LAYERS,
} rumor_layer;

/* Bytes of one of the optimizer's entries. */
typedef struct {
    size_t entry;
    size_t offset;
    size_t bytes;
} rumor_region;

typedef struct {
    rumor_layer layer;
    size_t bytes;
    size_t first_region;
    size_t region_count;
    rumor_range range;
} rumor_piece;

typedef struct {
    rumor_optimizer *optimizer;
    rumor_device *device;
    rumor_piece *list;
    size_t count;
    rumor_region *regions;
    size_t most_bytes; /* of any piece, counted as rumor_cutting.piece_bytes is */
    uint64_t form;     /* a hash of the entries' names, types and sizes, and of how they are cut */
} rumor_pieces;

/* Of all entries, or of the caller's tensors alone. */
size_t rumor_state_bytes(const rumor_optimizer *optimizer, bool only_model);

typedef struct {
    rumor_scope scope;
    /* No piece is larger, nor is its range as fp32 with its tensors' factors, unless it is one
     * chunk. */
    size_t piece_bytes;
    bool joins_moments; /* to the weights' layer, so that a step can be replayed on one piece */
} rumor_cutting;

/* They stay valid when tensors are bound anew. Free them even after a failure. */
rumor_status rumor_pieces_list(const rumor_state *state, rumor_cutting cutting, rumor_pieces *out,
                               rumor_error *err);
void rumor_pieces_free(rumor_pieces *pieces);

/* Queue a piece's copy to or from the host. */
rumor_status rumor_piece_read(const rumor_pieces *pieces, size_t piece, void *to, void *stream,
                              rumor_error *err);
rumor_status rumor_piece_write(const rumor_pieces *pieces, size_t piece, const void *from,
                               void *stream, rumor_error *err);

typedef struct {
    uint64_t low, high;
} rumor_piece_hash;

/* Of a piece that has been read to `bytes`. */
rumor_piece_hash rumor_piece_digest(const rumor_pieces *pieces, size_t piece, const void *bytes);

#endif
