/* How heals cut and queue their bytes. The simulated cluster replaces these by tiny ones. */
#ifndef RUMOR_WORKER_FEED_SIZES_H
#define RUMOR_WORKER_FEED_SIZES_H

#include <stddef.h>

typedef struct {
    size_t small_state_bytes; /* others may wait for a copy of so many */
    size_t piece_bytes;
    size_t first_quota_bytes;  /* that a recipient first orders from each donor */
    size_t least_window_bytes; /* of a donor's frames; it grows with the model */
} rumor_feed_sizes;

const rumor_feed_sizes *rumor_feed_get_sizes(void);

#endif
