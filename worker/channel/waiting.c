#include "worker/channel/waiting.h"

#include "common/clock.h"
#include "worker/control/meter.h"

enum { SLICE_MS = 100 };

typedef struct {
    rumor_control *control;
    const rumor_seat *seat;
    uint32_t epoch;
    uint32_t steps_a_round;
} waiter;

/* The caller may have queued a whole round's steps. */
static double stream_patience_seconds(const waiter *self)
{
    return self->seat->spec->timeouts->stall_seconds * self->steps_a_round;
}

/* A peer that is stuck or gone is dropped before this runs out, even with a whole round to go. */
static double patience_seconds(const waiter *self)
{
    return stream_patience_seconds(self) + 2 * self->seat->spec->timeouts->lease_seconds;
}

static bool must_stop(const waiter *self, double waited_seconds)
{
    return rumor_control_should_stop(self->control) && waited_seconds > RUMOR_STOP_GRACE_SECONDS;
}

static void give_up(const waiter *self, int32_t peer, double waited_seconds, bool is_stopping)
{
    rumor_error why;
    if (is_stopping) {
        rumor_error_set(&why, RUMOR_CANCELLED, "rank %u was asked to stop", self->seat->rank);
    } else if (peer == RUMOR_NO_RANK) {
        rumor_error_set(&why, RUMOR_TIMEOUT, "waited %.0f s for its peers", waited_seconds);
    } else {
        rumor_error_set(&why, RUMOR_TIMEOUT, "waited %.0f s for rank %d", waited_seconds, peer);
    }
    rumor_control_break_epoch(self->control, self->epoch, is_stopping ? RUMOR_NO_RANK : peer,
                              why.message);
}

/* While the worker's own GPU is busy, no peer is late. If this fails, the epoch is broken. */
static rumor_status await_stream(const waiter *self, rumor_ticket ticket, rumor_error *err)
{
    double since_seconds = rumor_now_seconds();
    while (!rumor_link_await_stream(self->seat->link, ticket, SLICE_MS)) {
        double waited_seconds = rumor_now_seconds() - since_seconds;
        if (must_stop(self, waited_seconds)) {
            give_up(self, RUMOR_NO_RANK, waited_seconds, true);
            break;
        }
        if (waited_seconds > stream_patience_seconds(self)) {
            rumor_error why;
            rumor_error_set(&why, RUMOR_DEVICE,
                            "waited %.0f s for the work on its own stream of %s; look for a kernel "
                            "that hangs, or raise timeouts.stallSeconds",
                            waited_seconds, self->seat->device.name);
            rumor_control_break_epoch(self->control, self->epoch, RUMOR_NO_RANK, why.message);
            return rumor_fail(err, why.code, "%s", why.message);
        }
    }
    return RUMOR_OK;
}

static rumor_status await_peers(const waiter *self, rumor_ticket ticket)
{
    rumor_link *link = self->seat->link;
    int32_t pending = RUMOR_NO_RANK;
    rumor_status status = rumor_link_wait(link, ticket, 0, &pending);
    double waited_seconds = 0;
    double silent_seconds = 0;
    uint64_t moved_bytes = 0;
    uint64_t pulse = 0;
    bool has_given_up = false;
    /* After giving up it waits on, since only the link can say that it has let go of the buffers.
     */
    while (status == RUMOR_TIMEOUT) {
        int32_t awaited = pending;
        double since_seconds = rumor_now_seconds();
        status = rumor_link_wait(link, ticket, SLICE_MS, &pending);
        double slice_seconds = rumor_now_seconds() - since_seconds;
        rumor_meter_add_wait(rumor_control_meter(self->control), awaited, slice_seconds);
        waited_seconds += slice_seconds;
        if (status != RUMOR_TIMEOUT || has_given_up) {
            continue;
        }
        uint64_t last_moved_bytes = moved_bytes;
        moved_bytes = rumor_link_moved_bytes(link, ticket);
        if (moved_bytes != last_moved_bytes) {
            rumor_control_note_traffic(self->control);
        }
        /* A peer may be in a long transfer with another, or be waiting for one who is. */
        uint64_t last_pulse = pulse;
        pulse = moved_bytes + rumor_control_look(self->control).traffic_pulse;
        silent_seconds = pulse != last_pulse ? 0 : silent_seconds + slice_seconds;
        bool is_stopping = must_stop(self, waited_seconds);
        has_given_up = is_stopping || silent_seconds > patience_seconds(self);
        if (has_given_up) {
            give_up(self, pending, silent_seconds, is_stopping);
        }
    }
    return status;
}

rumor_status rumor_await_posting(rumor_control *control, uint32_t epoch, uint32_t steps_a_round,
                                 rumor_ticket ticket, rumor_error *err)
{
    const waiter self = {control, rumor_control_seat(control), epoch, steps_a_round};
    rumor_status own = await_stream(&self, ticket, err);
    rumor_status status = await_peers(&self, ticket);
    return own == RUMOR_OK ? status : own;
}
