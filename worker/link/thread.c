/* The transport thread's loop, which takes the link from phase to phase. */
#include "worker/link/internal.h"

#include <sys/prctl.h>

#include "common/clock.h"
#include "common/macros.h"

enum { LONGEST_SLEEP_US = 60 * 1000 * 1000, TIMER_SLACK_NS = 5000 };

/* What the link was asked to do when a turn of the loop began. */
typedef struct {
    uint64_t resets;
    rumor_link_phase phase;
    uint32_t epoch;
    bool makes_bootstrap;
    int64_t open_deadline_ms; /* 0 until the transport has been opened */
} orders;

static bool read_orders(rumor_link *link, orders *current)
{
    pthread_mutex_lock(&link->mutex);
    current->resets = link->resets;
    current->phase = link->state.phase;
    current->epoch = link->state.epoch;
    current->makes_bootstrap = link->makes_bootstrap;
    bool stopping = link->stopping;
    pthread_mutex_unlock(&link->mutex);
    return !stopping;
}

static void publish(rumor_link *link, const orders *current, const rumor_link_state *state)
{
    pthread_mutex_lock(&link->mutex);
    bool counts = link->resets == current->resets;
    if (counts) {
        link->state = *state;
    }
    pthread_mutex_unlock(&link->mutex);
    if (counts && link->options.changed) {
        link->options.changed(link->options.context);
    }
}

static void reset(rumor_link *link, orders *current)
{
    link->transport->close(link->transport_state);
    rumor_flow_interrupt(link);
    current->open_deadline_ms = 0;
    rumor_link_state state = {.epoch = current->epoch, .failed_peer = RUMOR_NO_RANK};
    rumor_status status = link->transport->prepare(link->transport_state, current->makes_bootstrap,
                                                   &state, &state.failure);
    state.phase = status == RUMOR_OK ? RUMOR_LINK_READY : RUMOR_LINK_FAILED;
    publish(link, current, &state);
}

/* The failure is told first, since halting can take seconds. */
static void fail(rumor_link *link, const orders *current, const rumor_transport_report *report,
                 const rumor_error *failure)
{
    rumor_link_state state;
    rumor_link_get_state(link, &state);
    state.phase = RUMOR_LINK_FAILED;
    state.failed_peer = report->peer;
    state.is_hopeless = report->is_hopeless;
    state.failure = *failure;
    publish(link, current, &state);
    link->transport->halt(link->transport_state);
    rumor_flow_interrupt(link);
}

static rumor_status fail_open(const rumor_link *link, int32_t peer, rumor_error *err)
{
    double seconds = (double)link->options.timeout_ms / 1e3;
    size_t slot = 0;
    RUMOR_TRY(rumor_roster_find(&link->roster, (uint32_t)peer, &slot, err));
    return rumor_fail(err, RUMOR_TIMEOUT, "no connection with rank %d at %s after %g s", peer,
                      link->roster.assignment->peers[slot]->address, seconds);
}

static rumor_status keep_opening(rumor_link *link, orders *current, rumor_transport_report *report,
                                 int64_t *limit_us, rumor_error *err)
{
    if (current->open_deadline_ms == 0) {
        current->open_deadline_ms = rumor_now_ms() + link->options.timeout_ms;
        RUMOR_TRY(link->transport->open(link->transport_state, &link->roster, err));
    }
    RUMOR_TRY(link->transport->progress(link->transport_state, report, err));
    if (report->up) {
        rumor_link_state state;
        rumor_link_get_state(link, &state);
        state.phase = RUMOR_LINK_UP;
        publish(link, current, &state);
        *limit_us = 0;
        return RUMOR_OK;
    }
    if (report->is_starting) {
        return RUMOR_OK;
    }
    int64_t left_ms = current->open_deadline_ms - rumor_now_ms();
    if (left_ms <= 0) {
        return fail_open(link, report->peer, err);
    }
    *limit_us = RUMOR_MIN(*limit_us, left_ms * 1000);
    return RUMOR_OK;
}

static rumor_status move_data(rumor_link *link, rumor_transport_report *report, int64_t *limit_us,
                              rumor_error *err)
{
    RUMOR_TRY(rumor_flow_start(link, limit_us, err));
    rumor_status status = link->transport->progress(link->transport_state, report, err);
    /* Also after a failure: what a peer delivered before it left has arrived. */
    bool moved = false;
    rumor_status collected = rumor_flow_collect(link, &moved, status == RUMOR_OK ? err : NULL);
    if (moved) {
        *limit_us = 0;
    }
    return status == RUMOR_OK ? collected : status;
}

static void take_turn(rumor_link *link, orders *current)
{
    int64_t limit_us = LONGEST_SLEEP_US;
    rumor_transport_report report = {.peer = RUMOR_NO_RANK};
    rumor_error failure;
    rumor_status status = RUMOR_OK;
    if (current->phase == RUMOR_LINK_RESETTING) {
        reset(link, current);
    } else if (current->phase == RUMOR_LINK_OPENING) {
        status = keep_opening(link, current, &report, &limit_us, &failure);
    } else if (current->phase == RUMOR_LINK_UP) {
        status = move_data(link, &report, &limit_us, &failure);
    }
    if (status != RUMOR_OK) {
        fail(link, current, &report, &failure);
    } else if (limit_us > 0) {
        link->transport->sleep(link->transport_state, limit_us);
    }
}

void *rumor_link_thread(void *argument)
{
    rumor_link *link = argument;
    /* The default of 50 microseconds would be added to every look at a GPU. */
    prctl(PR_SET_TIMERSLACK, (unsigned long)TIMER_SLACK_NS);
    orders current = {0};
    while (read_orders(link, &current)) {
        take_turn(link, &current);
    }
    link->transport->close(link->transport_state);
    rumor_flow_interrupt(link);
    return NULL;
}
