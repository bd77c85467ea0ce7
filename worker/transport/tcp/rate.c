/* Acknowledged bytes over the time in which the network held them up; see rate.h. */
#include "worker/transport/tcp/rate.h"

/* Less than this mostly measures the round trip, or the ticks of the kernel's clock. */
enum { LEAST_BYTES = 128 << 10, LEAST_SEGMENT_BYTES = 512 };
static const double LEAST_SECONDS = 0.02, KEPT_SHARE = 0.6;

bool rumor_rate_update(rumor_rate *rate, const rumor_socket_totals *totals)
{
    uint64_t bytes = totals->acknowledged_bytes - rate->since.acknowledged_bytes;
    uint64_t segments = (uint32_t)(totals->segments - rate->since.segments);
    double seconds = totals->sending_seconds - rate->since.sending_seconds;
    bool is_bulk = bytes > 0 && bytes >= segments * LEAST_SEGMENT_BYTES;
    if (is_bulk && (bytes < LEAST_BYTES || seconds < LEAST_SECONDS)) {
        return false;
    }
    rate->since = *totals;
    if (is_bulk) {
        rate->bytes = rate->bytes * KEPT_SHARE + (double)bytes;
        rate->seconds = rate->seconds * KEPT_SHARE + seconds;
        rate->bytes_per_second = rate->bytes / rate->seconds;
    }
    return is_bulk;
}
