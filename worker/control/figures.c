/* What the worker tells the coordinator so that it can choose the sync. */
#include <stdio.h>
#include <string.h>

#include "common/clock.h"
#include "common/utf8.h"
#include "worker/control/internal.h"

/* Training must go on while the coordinator is away. */
enum { LONGEST_CHOICE_MS = 2000 };

static void tell_now(rumor_control *control)
{
    control->has_news = true;
    rumor_control_wake(control);
}

void rumor_control_set_parameters(rumor_control *control, size_t parameters)
{
    pthread_mutex_lock(&control->mutex);
    control->figures.parameters = (double)parameters;
    pthread_mutex_unlock(&control->mutex);
}

void rumor_control_set_pace(rumor_control *control, double step_seconds, bool is_steady,
                            bool hides_nothing)
{
    pthread_mutex_lock(&control->mutex);
    Rumor__V1__Figures *figures = &control->figures;
    bool is_awaited = control->sync_is_automatic &&
                      (figures->step_seconds == 0 || is_steady != (bool)figures->step_is_steady);
    figures->step_seconds = step_seconds;
    figures->step_is_steady = is_steady;
    figures->hides_nothing = hides_nothing;
    if (is_awaited) {
        tell_now(control);
    }
    pthread_mutex_unlock(&control->mutex);
}

void rumor_control_report_probe(rumor_control *control, const rumor_probe_result *result)
{
    int64_t deadline_ms = rumor_now_ms() + LONGEST_CHOICE_MS;
    pthread_mutex_lock(&control->mutex);
    control->figures.probed_epoch = result->epoch;
    control->figures.near_bytes_per_second = result->near_bytes_per_second;
    control->figures.far_bytes_per_second = result->far_bytes_per_second;
    control->figures.round_trip_seconds = result->round_trip_seconds;
    tell_now(control);
    while (control->awaits_choice && control->epoch == result->epoch &&
           rumor_cond_wait_until(&control->changed, &control->mutex, deadline_ms)) {
    }
    pthread_mutex_unlock(&control->mutex);
}

void rumor_control_need_lock_step(rumor_control *control, const char *reason)
{
    /* The coordinator would refuse every heartbeat that carried other text. */
    size_t length = strlen(reason);
    bool can_quote = length > 0 && length < sizeof control->needs_lock_step &&
                     rumor_utf8_is_valid(reason, length);
    reason = can_quote ? reason : "the program needs shared gradients";
    pthread_mutex_lock(&control->mutex);
    if (!control->needs_lock_step[0]) {
        (void)snprintf(control->needs_lock_step, sizeof control->needs_lock_step, "%s", reason);
        tell_now(control);
    }
    pthread_mutex_unlock(&control->mutex);
}
