/* The step's head start over its receiver; see head_start.h. */
#include "worker/transport/tcp/head_start.h"

#include <math.h>

/* The least head start covers all that a receiver may have posted without telling. */
enum { UNTOLD_BYTES = 6 << 10, LEAST_WRITE_BYTES = 2 << 10 };
static const double SLACK_SECONDS = 0.008;

bool rumor_head_start_must_tell(uint64_t posted, uint64_t told)
{
    return posted > told + UNTOLD_BYTES;
}

uint64_t rumor_head_start_room(rumor_route_speed speed, uint64_t told, uint64_t sent)
{
    if (speed.bytes_per_second == 0) {
        return UINT64_MAX;
    }
    double bytes = speed.bytes_per_second * (speed.round_trip_seconds + SLACK_SECONDS);
    uint64_t end = told + (uint64_t)fmax(bytes, UNTOLD_BYTES + LEAST_WRITE_BYTES);
    return end >= sent + LEAST_WRITE_BYTES ? end - sent : 0;
}
