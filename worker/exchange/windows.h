/* A model's buffers, cut into pieces and packed into windows of bounded size. */
#ifndef RUMOR_WORKER_EXCHANGE_WINDOWS_H
#define RUMOR_WORKER_EXCHANGE_WINDOWS_H

#include "common/arena.h"
#include "worker/optim/engine.h"

enum { RUMOR_PIECE_ALIGNMENT = 8 };

typedef struct {
    const rumor_engine_tensor *buffer;
    size_t offset; /* in the buffer */
    size_t place;  /* in the window */
    size_t bytes;
} rumor_piece;

typedef struct {
    rumor_piece *pieces;
    size_t count;
    size_t bytes;
} rumor_window;

typedef struct {
    rumor_window *list;
    size_t count;
    size_t most_pieces;
    size_t most_bytes;
} rumor_windows;

static inline size_t rumor_piece_span(const rumor_piece *piece)
{
    return (piece->bytes + RUMOR_PIECE_ALIGNMENT - 1) / RUMOR_PIECE_ALIGNMENT *
           RUMOR_PIECE_ALIGNMENT;
}

/* Where it is on the device now. */
static inline void *rumor_piece_address(const rumor_piece *piece)
{
    return (char *)piece->buffer->tensor.data + piece->offset;
}

/* `capacity` is a multiple of the alignment. False when memory runs out. */
bool rumor_windows_plan(const rumor_engine_layout *layout, size_t capacity, rumor_arena *arena,
                        rumor_windows *out);

/* How many of a piece's values, in a window on the host, are NaN or +inf. Masks hold -inf. */
size_t rumor_piece_count_spoiled(const rumor_piece *piece, const char *window);

#endif
