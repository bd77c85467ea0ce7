/* When buffers hold a route back; see width.h. */
#include "worker/transport/tcp/width.h"

#include "common/macros.h"

static const double LEAST_ROUND_TRIP_SECONDS = 0.001;
/* A writer is woken only when a third of its buffer is free, and the kernel's own data takes some.
 */
static const double FULL_SHARE = 0.5;
/* The peer's buffer is not known. A reader that is merely slow or late leaves less on the way. */
static const double FULL_WINDOW_BYTES = 1 << 20;

bool rumor_width_may_grow(double round_trip_seconds)
{
    return round_trip_seconds >= LEAST_ROUND_TRIP_SECONDS;
}

size_t rumor_width_needed(size_t count, uint64_t buffer_bytes, rumor_socket_totals *judged,
                          const rumor_socket_facts *now)
{
    const rumor_socket_totals before = *judged;
    double busy_seconds = now->totals.busy_seconds - before.busy_seconds;
    /* The other end measures its own round trip, and must find that it may grow. */
    if (!rumor_width_may_grow(now->round_trip_seconds / 2) ||
        busy_seconds < 2 * now->round_trip_seconds) {
        return count;
    }
    *judged = now->totals;
    double bytes = (double)(now->totals.acknowledged_bytes - before.acknowledged_bytes);
    double on_the_way = bytes / busy_seconds * now->round_trip_seconds / (double)count;
    bool awaits_window = now->totals.sending_seconds - before.sending_seconds < busy_seconds / 2;
    bool is_full = on_the_way > (double)buffer_bytes * FULL_SHARE ||
                   (awaits_window && on_the_way > FULL_WINDOW_BYTES);
    /* Each step takes ten round trips and more, so the first is a large one. */
    return is_full ? RUMOR_MIN(RUMOR_MAX(2 * count, 4), RUMOR_MOST_STRIPES) : count;
}
