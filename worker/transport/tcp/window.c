/* Sizing the window by delay; see window.h. */
#include "worker/transport/tcp/window.h"

#include <math.h>
#include <stdbool.h>

#include "common/macros.h"

enum { SMALLEST_BYTES = 32 << 10, LARGEST_BYTES = 256 << 20 };
/* The part that grows with the round trip lets a window on a long route grow fast. */
static const double QUEUE_SECONDS = 0.01, QUEUE_ROUND_TRIPS = 0.5;

static uint64_t size_of(const rumor_window *window)
{
    return SMALLEST_BYTES + window->growth;
}

void rumor_window_restart(rumor_window *window)
{
    window->granted = 0;
    window->timed.bytes = 0;
}

uint64_t rumor_window_room(const rumor_window *window, uint64_t posted, uint64_t arrived,
                           uint64_t earned)
{
    uint64_t size = size_of(window);
    uint64_t end = RUMOR_MIN(posted, RUMOR_MAX(arrived + size, earned));
    bool is_worth_it = end == posted || end >= window->granted + size / 4;
    return is_worth_it && end > window->granted ? end - window->granted : 0;
}

uint64_t rumor_window_granted(const rumor_window *window)
{
    return window->granted;
}

void rumor_window_grant(rumor_window *window, uint64_t more, uint64_t arrived, double now_seconds)
{
    window->granted += more;
    if (window->timed.bytes == 0 && window->granted >= arrived + size_of(window) / 2) {
        window->timed.end = window->granted;
        window->timed.bytes = window->granted - arrived;
        window->timed.since_seconds = now_seconds;
    }
}

void rumor_window_note_arrival(rumor_window *window, uint64_t arrived, double now_seconds)
{
    if (window->timed.bytes == 0 || arrived < window->timed.end) {
        return;
    }
    double seconds = fmax(now_seconds - window->timed.since_seconds, 1e-6);
    if (window->least_seconds == 0 || seconds < window->least_seconds) {
        window->least_seconds = seconds;
    }
    double aim_seconds = window->least_seconds * (1 + QUEUE_ROUND_TRIPS) + QUEUE_SECONDS;
    double size = (double)size_of(window);
    /* A sender that was late or gave way once must not undo it all. */
    size = fmin(fmax((double)window->timed.bytes * aim_seconds / seconds, size / 2), size * 2);
    window->growth = (uint64_t)fmin(fmax(size, SMALLEST_BYTES), LARGEST_BYTES) - SMALLEST_BYTES;
    window->timed.bytes = 0;
}
