/* Measuring the links before an epoch's first step. All replicas send at once, as they will in
 * training, and in passes that grow only until the slowest of them takes a noticeable time. */
#include <math.h>

#include "common/clock.h"
#include "common/macros.h"
#include "worker/session/internal.h"

static const double LONG_ENOUGH_SECONDS = 0.1, LONG_ENOUGH_TRIPS = 4;
/* A shorter pass may mostly show a hiccup, and a longer round trip needs room to gather speed. */
static const double NOISY_SECONDS = 0.005;
enum {
    /* A shaper lets about this much by at once, so passes only double until they are well above. */
    FIRST_BYTES = 16 << 10,
    SHAPED_BYTES = 64 << 10,
    /* The largest pass is this part of the model, within bounds. */
    MODEL_PARTS = 64,
    LEAST_BYTES = 256 << 10,
    LEAST_BYTES_AFAR = 2 << 20,
    MOST_BYTES = 128 << 20,
    TRIPS = 3,
};

typedef struct {
    rumor_channel *channel;
    const Rumor__V1__Team *team;
    void *stream;
    char *room; /* on the device: what is sent, and behind it what is received */
    size_t most_bytes;
    size_t most_bytes_nearby;
    size_t bytes;
    double round_trip_seconds;
    double longest_trip_seconds; /* in the team */
} probe;

static rumor_status pass(const probe *self, uint32_t to, uint32_t from, size_t bytes,
                         rumor_error *err)
{
    const rumor_transfer transfers[] = {
        {.peer = to, .is_send = true, .data = self->room, .bytes = bytes},
        {.peer = from, .data = self->room + self->most_bytes, .bytes = bytes}};
    rumor_ticket ticket = 0;
    RUMOR_TRY(rumor_channel_post_unconfirmed(self->channel, transfers, RUMOR_COUNT(transfers),
                                             self->stream, &ticket, err));
    return rumor_channel_wait(self->channel, ticket, err);
}

/* This also makes the route, if its transport does that on first use. */
static rumor_status time_trips(probe *self, size_t skip, int trips, rumor_error *err)
{
    uint32_t ahead = self->team->ahead[skip];
    uint32_t behind = self->team->behind[skip];
    for (int i = 0; i < trips; i++) {
        double began_seconds = rumor_now_seconds();
        RUMOR_TRY(pass(self, ahead, behind, sizeof(float), err));
        RUMOR_TRY(pass(self, behind, ahead, sizeof(float), err));
        if (skip == 0) {
            self->round_trip_seconds =
                fmin(self->round_trip_seconds, rumor_now_seconds() - began_seconds);
        }
    }
    return RUMOR_OK;
}

/* The team's highest. All leave this together. */
static rumor_status compare(const probe *self, double *figure, rumor_error *err)
{
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, figure, 1};
    return rumor_channel_reduce(self->channel, self->team, &part, 1, self->stream, err);
}

static size_t next_size(const probe *self, double share)
{
    double growth = fmin(1.2 / share, self->bytes < SHAPED_BYTES ? 2 : 4);
    double bytes = fmin(fmax((double)self->bytes * growth, FIRST_BYTES), (double)self->most_bytes);
    return (size_t)bytes / sizeof(float) * sizeof(float);
}

static rumor_status time_rate(probe *self, size_t skip, double *bytes_per_second, rumor_error *err)
{
    double enough = fmax(LONG_ENOUGH_SECONDS, LONG_ENOUGH_TRIPS * self->longest_trip_seconds);
    double share = 0;
    RUMOR_TRY(compare(self, &share, err));
    for (int largest_passes = 0;
         share < 0.7 && largest_passes < 1 + (share * enough < NOISY_SECONDS);) {
        double began_seconds = rumor_now_seconds();
        RUMOR_TRY(pass(self, self->team->ahead[skip], self->team->behind[skip], self->bytes, err));
        double seconds = rumor_now_seconds() - began_seconds;
        double sending = fmax(fmax(seconds - self->round_trip_seconds / 2, seconds / 4), 1e-6);
        *bytes_per_second =
            fmax((double)self->bytes / sending, largest_passes > 0 ? *bytes_per_second : 0);
        largest_passes += self->bytes == self->most_bytes;
        share = seconds / enough;
        RUMOR_TRY(compare(self, &share, err));
        self->bytes = next_size(self, share);
    }
    return RUMOR_OK;
}

static rumor_status measure(probe *self, rumor_probe_result *result, rumor_error *err)
{
    size_t nearest = self->team->n_ahead - 1;
    RUMOR_TRY(time_trips(self, 0, TRIPS, err));
    self->longest_trip_seconds = self->round_trip_seconds;
    RUMOR_TRY(compare(self, &self->longest_trip_seconds, err));
    if (self->longest_trip_seconds < 4 * NOISY_SECONDS) {
        self->most_bytes = self->most_bytes_nearby;
    }
    RUMOR_TRY(time_rate(self, 0, &result->far_bytes_per_second, err));
    result->round_trip_seconds = self->round_trip_seconds;
    RUMOR_TRY(time_trips(self, nearest, 1, err));
    return time_rate(self, nearest, &result->near_bytes_per_second, err);
}

rumor_status rumor_session_probe(rumor_worker *worker, void *stream, rumor_error *err)
{
    const rumor_kit *kit = &worker->kit;
    rumor_device *device = kit->device;
    size_t part = RUMOR_MIN(kit->layout->flat_count / MODEL_PARTS * sizeof(float), MOST_BYTES);
    probe self = {.channel = worker->channel,
                  .team = rumor_channel_assignment(worker->channel)->replicas,
                  .stream = stream,
                  .room = (char *)kit->flat,
                  .most_bytes = RUMOR_MAX(part, LEAST_BYTES_AFAR),
                  .most_bytes_nearby = RUMOR_MAX(part, LEAST_BYTES),
                  .bytes = FIRST_BYTES,
                  .round_trip_seconds = INFINITY};
    void *own_room = NULL;
    if (kit->layout->flat_count * sizeof(float) < 2 * self.most_bytes) {
        RUMOR_TRY(device->ops->allocate(device, 2 * self.most_bytes, &own_room, err));
        self.room = own_room;
    }
    rumor_probe_result result = {.epoch = rumor_channel_epoch(worker->channel)};
    rumor_status status = measure(&self, &result, err);
    device->ops->release(device, own_room);
    if (status == RUMOR_OK) {
        rumor_control_report_probe(worker->control, &result);
    }
    return status;
}
