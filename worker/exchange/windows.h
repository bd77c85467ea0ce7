/* A model's buffers, cut into panes and packed into windows of bounded size. */
#ifndef RUMOR_WORKER_EXCHANGE_WINDOWS_H
#define RUMOR_WORKER_EXCHANGE_WINDOWS_H

#include "common/arena.h"
#include "worker/optim/engine.h"

enum { RUMOR_PANE_ALIGNMENT = 8 };

typedef struct {
    const rumor_engine_tensor *buffer;
    size_t offset; /* in the buffer */
    size_t place;  /* in the window */
    size_t bytes;
} rumor_pane;

typedef struct {
    rumor_pane *panes;
    size_t count;
    size_t bytes;
} rumor_window;

typedef struct {
    rumor_window *list;
    size_t count;
    size_t most_panes;
    size_t most_bytes;
} rumor_windows;

static inline size_t rumor_pane_span(const rumor_pane *pane)
{
    return (pane->bytes + RUMOR_PANE_ALIGNMENT - 1) / RUMOR_PANE_ALIGNMENT * RUMOR_PANE_ALIGNMENT;
}

/* Where it is on the device now. */
static inline void *rumor_pane_address(const rumor_pane *pane)
{
    return (char *)pane->buffer->tensor.data + pane->offset;
}

/* `capacity` is a multiple of the alignment. False when memory runs out. */
bool rumor_windows_plan(const rumor_engine_layout *layout, size_t capacity, rumor_arena *arena,
                        rumor_windows *out);

/* How many of a pane's values, in a window on the host, are NaN or +inf. Masks hold -inf. */
size_t rumor_pane_count_spoiled(const rumor_pane *pane, const char *window);

#endif
