/* A donor's last few changes, whole. With them it can take over the pieces of a donor that has
 * died, whose own last changes were still on their way. */
#ifndef RUMOR_WORKER_FEED_HISTORY_H
#define RUMOR_WORKER_FEED_HISTORY_H

#include "worker/feed/change.h"

typedef struct rumor_past_change {
    struct rumor_past_change *newer;
    uint32_t stamp;
    rumor_change change; /* its box and factors are in the history */
} rumor_past_change;

/* Set `kit` and zero the rest. Only history.c writes it. */
typedef struct {
    const rumor_kit *kit;
    rumor_past_change *oldest, *newest;
    uint32_t since; /* it has every change after this stamp */
    char *ring;     /* pinned */
    size_t ring_bytes, next_offset;
} rumor_history;

/* Forget all, and from now on keep up to so many bytes. With 0 it holds no memory. */
void rumor_history_restart(rumor_history *history, size_t bytes);
/* Queue the copy of a change that has just been committed. One that does not fit only ends the
 * history so far. */
rumor_status rumor_history_add(rumor_history *history, const rumor_change *change, void *stream,
                               rumor_error *err);

#endif
