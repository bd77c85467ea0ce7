/* Granting by delay; see throttle.h. */
#include "worker/transport/tcp/throttle.h"

#include <math.h>

#include "common/macros.h"

enum { SMALLEST_BYTES = 32 << 10, LARGEST_BYTES = 256 << 20 };
/* The part that grows with the round trip lets a long route fill up fast. */
static const double QUEUE_SECONDS = 0.01, QUEUE_ROUND_TRIPS = 0.5;
/* Where as much goes the other way, grants wait behind it, and a long route stays full only with
 * long queues. The background then carries the rounds, and the step has little to send. */
static const double TWO_WAY_QUEUE_ROUND_TRIPS = 9;
/* The longest queue that earned bytes may make, however many senders there are. Heartbeats wait in
 * it too. */
static const double RECENT_SECONDS = 0.2;

static uint64_t size_of(const rumor_throttle *throttle)
{
    return SMALLEST_BYTES + throttle->growth;
}

void rumor_throttle_restart(rumor_throttle *throttle)
{
    throttle->granted = 0;
    throttle->recent.arrived = 0;
    throttle->timed.bytes = 0;
}

uint64_t rumor_throttle_room(const rumor_throttle *throttle, uint64_t posted, uint64_t arrived,
                             uint64_t earned)
{
    uint64_t size = size_of(throttle);
    earned = RUMOR_MIN(earned, arrived + (uint64_t)throttle->recent.bytes);
    uint64_t end = RUMOR_MIN(posted, RUMOR_MAX(arrived + size, earned));
    bool is_worth_it = end == posted || end >= throttle->granted + size / 4;
    return is_worth_it && end > throttle->granted ? end - throttle->granted : 0;
}

uint64_t rumor_throttle_granted(const rumor_throttle *throttle)
{
    return throttle->granted;
}

void rumor_throttle_grant(rumor_throttle *throttle, uint64_t more, uint64_t arrived,
                          double now_seconds)
{
    throttle->granted += more;
    if (throttle->timed.bytes == 0 && throttle->granted >= arrived + size_of(throttle) / 2) {
        throttle->timed.end = throttle->granted;
        throttle->timed.bytes = throttle->granted - arrived;
        throttle->timed.since_seconds = now_seconds;
    }
}

void rumor_throttle_note_round_trip(rumor_throttle *throttle, double seconds)
{
    if (seconds > 0 && (throttle->least_seconds == 0 || seconds < throttle->least_seconds)) {
        throttle->least_seconds = seconds;
    }
}

void rumor_throttle_note_arrival(rumor_throttle *throttle, uint64_t arrived, bool is_two_way,
                                 double now_seconds)
{
    throttle->recent.bytes *= exp((throttle->recent.at_seconds - now_seconds) / RECENT_SECONDS);
    throttle->recent.bytes += fmax((double)arrived - (double)throttle->recent.arrived, 0);
    throttle->recent.arrived = arrived;
    throttle->recent.at_seconds = now_seconds;
    if (throttle->timed.bytes == 0 || arrived < throttle->timed.end) {
        return;
    }
    double seconds = fmax(now_seconds - throttle->timed.since_seconds, 1e-6);
    rumor_throttle_note_round_trip(throttle, seconds);
    double round_trips = is_two_way ? TWO_WAY_QUEUE_ROUND_TRIPS : QUEUE_ROUND_TRIPS;
    double aim_seconds = throttle->least_seconds * (1 + round_trips) + QUEUE_SECONDS;
    double size = (double)size_of(throttle);
    /* A sender that was late or gave way once must not undo it all. */
    size = fmin(fmax((double)throttle->timed.bytes * aim_seconds / seconds, size / 2), size * 2);
    throttle->growth = (uint64_t)fmin(fmax(size, SMALLEST_BYTES), LARGEST_BYTES) - SMALLEST_BYTES;
    throttle->timed.bytes = 0;
}
