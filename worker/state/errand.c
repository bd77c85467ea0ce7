#include "worker/state/errand.h"

#include <math.h>
#include <time.h>

#include "common/clock.h"
#include "common/thread.h"

/* Slices are counted, so that the time for which this process was frozen is not. */
static const double SLICE_SECONDS = 0.1;

rumor_status rumor_errand_start(rumor_errand *errand, const char *name, void *(*work)(void *),
                                void *argument, rumor_error *err)
{
    errand->silent_seconds = 0;
    RUMOR_TRY(rumor_thread_start(&errand->thread, name, work, argument, err));
    errand->is_running = true;
    return RUMOR_OK;
}

static bool ends_within(const rumor_errand *errand, double seconds)
{
    double whole = 0;
    double fraction = modf(rumor_unix_seconds() + seconds, &whole);
    struct timespec deadline = {(time_t)whole, (long)(fraction * 1e9)};
    return pthread_timedjoin_np(errand->thread, NULL, &deadline) == 0;
}

bool rumor_errand_wait(rumor_errand *errand, double patience_seconds)
{
    while (errand->is_running) {
        unsigned pulse = atomic_load(&errand->pulse);
        errand->silent_seconds = pulse == errand->seen_pulse ? errand->silent_seconds : 0;
        errand->seen_pulse = pulse;
        bool is_last_look = errand->silent_seconds >= patience_seconds;
        errand->is_running = !ends_within(errand, is_last_look ? 0 : SLICE_SECONDS);
        if (is_last_look) {
            break;
        }
        errand->silent_seconds += SLICE_SECONDS;
    }
    return !errand->is_running;
}

void rumor_errand_abandon(rumor_errand *errand)
{
    if (errand->is_running) {
        pthread_detach(errand->thread);
    }
}
