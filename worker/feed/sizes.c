#include "worker/feed/sizes.h"

const rumor_feed_sizes *rumor_feed_get_sizes(void)
{
    /* A small state takes a tenth of a second at 20 Mbit/s. */
    static const rumor_feed_sizes sizes = {.small_state_bytes = 256 << 10,
                                           .piece_bytes = 256 << 10,
                                           .first_quota_bytes = 512 << 10,
                                           .least_window_bytes = 16 << 20};
    return &sizes;
}
