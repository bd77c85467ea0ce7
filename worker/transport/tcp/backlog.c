/* The bound on the step's backlog; see backlog.h. */
#include "worker/transport/tcp/backlog.h"

#include <math.h>

enum { LEAST_BYTES = 8 << 10 };
/* The share is a tenth of a lease. A shorter queue would give way to more of others' traffic. */
static const double LEAST_QUEUE_SECONDS = 0.2, TIMEOUT_SHARE = 1.0 / 15;

uint64_t rumor_backlog_room(rumor_route_speed speed, int64_t timeout_ms, uint64_t unacknowledged)
{
    if (speed.bytes_per_second == 0) {
        return UINT64_MAX;
    }
    double queue_seconds = fmax((double)timeout_ms / 1000 * TIMEOUT_SHARE, LEAST_QUEUE_SECONDS);
    double bytes = speed.bytes_per_second * (2 * speed.round_trip_seconds + queue_seconds);
    uint64_t most = (uint64_t)fmax(bytes, LEAST_BYTES);
    /* Small writes would make small packets. */
    return unacknowledged <= most - most / 4 ? most - unacknowledged : 0;
}
