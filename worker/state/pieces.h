/* The state as one run of bytes, cut into pieces that peers compare and copy one by one.
 *
 * Ranks that copy from each other lay their tensors out alike, so the bytes go as they lie in
 * memory. What is likely to be equal lies together: frozen tensors, and moments that are still 0.
 */
#ifndef RUMOR_WORKER_STATE_PIECES_H
#define RUMOR_WORKER_STATE_PIECES_H

#include "worker/state/state.h"

enum { RUMOR_PIECE_BYTES = 256 << 10 };

typedef struct {
    char *data;   /* on the device or the host */
    size_t begin; /* in the run */
    size_t bytes;
} rumor_region;

typedef struct {
    rumor_device *device;
    rumor_region *regions; /* none is empty */
    size_t region_count;
    size_t bytes;
    uint64_t form; /* a hash of the regions' names, types and sizes */
} rumor_pieces;

/* They are valid until a hook is called. */
rumor_status rumor_pieces_list(const rumor_state *state, rumor_scope scope, rumor_arena *arena,
                               rumor_pieces *out, rumor_error *err);
/* Add memory at the end. `regions` must have room. */
void rumor_pieces_append(rumor_pieces *pieces, void *data, size_t bytes);

size_t rumor_pieces_count(const rumor_pieces *pieces);
size_t rumor_piece_bytes(const rumor_pieces *pieces, size_t piece);

/* Queue a piece's copy to or from the host. */
rumor_status rumor_piece_read(const rumor_pieces *pieces, size_t piece, void *to, void *stream,
                              rumor_error *err);
rumor_status rumor_piece_write(const rumor_pieces *pieces, size_t piece, const void *from,
                               void *stream, rumor_error *err);

#endif
