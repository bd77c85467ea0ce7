/* Acknowledged bytes over the time in which the network held them up; see rate.h. */
#include "worker/transport/tcp/rate.h"

#include <math.h>

/* Less than this mostly measures the round trip, or the ticks of the kernel's clock. */
enum { LEAST_BYTES = 128 << 10, LEAST_SEGMENT_BYTES = 512 };
static const double LEAST_SECONDS = 0.02, KEPT_SHARE = 0.7;

static void add(struct rumor_rate_sum *sum, const rumor_socket_totals *from,
                const rumor_socket_totals *to)
{
    sum->bytes += (double)(to->acknowledged_bytes - from->acknowledged_bytes);
    sum->seconds += to->sending_seconds - from->sending_seconds;
}

static bool is_enough(struct rumor_rate_sum sum)
{
    return sum.bytes >= LEAST_BYTES && sum.seconds >= LEAST_SECONDS;
}

static double use(struct rumor_rate_sum *sum)
{
    double bytes_per_second = is_enough(*sum) ? sum->bytes / sum->seconds : 0;
    *sum = (struct rumor_rate_sum){sum->bytes * KEPT_SHARE, sum->seconds * KEPT_SHARE};
    return bytes_per_second;
}

bool rumor_rate_update(rumor_rate *rate, const rumor_socket_facts *facts)
{
    const rumor_socket_totals *totals = &facts->totals;
    rate->awaits_tail = !facts->has_backlog;
    rate->idle = *totals;

    struct rumor_rate_sum fresh = {0};
    add(&fresh, &rate->counted, totals);
    uint32_t segments = totals->segments - rate->counted.segments;
    bool is_bulk = fresh.bytes > 0 && fresh.bytes >= (double)segments * LEAST_SEGMENT_BYTES;
    if (is_bulk && !is_enough(fresh)) {
        return false;
    }
    if (is_bulk) {
        add(&rate->whole, &rate->counted, totals);
        rate->bytes_per_second = fmax(use(&rate->whole), use(&rate->without_tails));
    }
    rate->counted = *totals;
    return is_bulk;
}

void rumor_rate_glance(rumor_rate *rate, const rumor_socket_facts *facts)
{
    if (!rate->awaits_tail || facts->has_backlog) {
        return;
    }
    rate->awaits_tail = false;
    /* A shaper lets a small transfer by at once. */
    if (facts->totals.acknowledged_bytes >= rate->idle.acknowledged_bytes + LEAST_BYTES) {
        add(&rate->without_tails, &rate->idle, &facts->totals);
    }
}
