#include "worker/method/stream/courier.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/macros.h"
#include "common/thread.h"

/* The link and the training thread cannot be waited for at once, so headers are polled, some times
 * in the shortest step that is known. */
enum { SLICE_MS = 50, LEAST_POLL_MS = 2, POLLS_A_STEP = 8 };
/* Less than this is the scheduler's doing. */
static const double LEAST_GRACE_SECONDS = 0.01;
/* A step that is expected later than this many times the grace is not waited for at all. */
static const double HOPELESS_GRACES = 1.5;

struct rumor_courier {
    rumor_courier_options options;
    rumor_link *link;
    uint32_t node_count;
    pthread_t thread;
    bool is_running;

    /* The thread's own. A flight is the training thread's too once it is summed. */
    rumor_owner *owner;
    rumor_flight flights[RUMOR_FLIGHT_SLOTS];
    uint32_t kept; /* the oldest flight that has its mean */
    char *spares[RUMOR_FLIGHT_SLOTS];
    size_t spare_count;
    double others_step_seconds;

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool is_stopping;
    rumor_pace pace;
    double expected_seconds; /* when the next step should end; infinite once it has been missed */
    rumor_offer *offers[RUMOR_FLIGHT_SLOTS];
    /* Each is the first flight that is not. */
    uint32_t promised, gone, summed, landed;
    uint32_t heard_step;
    rumor_ticket awaited; /* by the thread */
    rumor_error failure;
};

static rumor_flight *flight_at(rumor_courier *self, uint32_t number)
{
    return &self->flights[number % RUMOR_FLIGHT_SLOTS];
}

static void unlock_with_news(rumor_courier *self)
{
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->mutex);
}

static rumor_status unless_stopping(bool is_stopping, rumor_error *err)
{
    return is_stopping ? rumor_fail(err, RUMOR_INTERRUPTED, "the epoch is over") : RUMOR_OK;
}

/* It has no time limit of its own: whoever needs the flight waits for the same ticket. */
static rumor_status await(rumor_courier *self, rumor_ticket ticket, rumor_error *err)
{
    rumor_status status = rumor_link_wait(self->link, ticket, 0, NULL);
    while (status == RUMOR_TIMEOUT) {
        pthread_mutex_lock(&self->mutex);
        self->awaited = ticket;
        bool is_stopping = self->is_stopping;
        unlock_with_news(self);
        RUMOR_TRY(unless_stopping(is_stopping, err));
        status = rumor_link_wait(self->link, ticket, SLICE_MS, NULL);
    }
    return unless_stopping(status != RUMOR_OK, err);
}

/* With the mutex held. */
static void wait_for_offer(rumor_courier *self, uint32_t number)
{
    double deadline_seconds = INFINITY;
    while (!self->is_stopping && !self->offers[number % RUMOR_FLIGHT_SLOTS]) {
        bool is_free = self->promised <= number;
        if (is_free && self->pace.is_idle) {
            return;
        }
        if (!is_free || self->options.is_patient) {
            pthread_cond_wait(&self->changed, &self->mutex);
            continue;
        }
        double now_seconds = rumor_now_seconds();
        double grace_seconds = fmax(rumor_owner_listen(self->owner), LEAST_GRACE_SECONDS);
        if (isfinite(grace_seconds)) {
            self->others_step_seconds = grace_seconds;
            deadline_seconds = fmin(deadline_seconds, now_seconds + grace_seconds);
            if (now_seconds >= deadline_seconds) {
                self->expected_seconds = INFINITY;
            }
            if (self->expected_seconds > now_seconds + HOPELESS_GRACES * grace_seconds) {
                return;
            }
        }
        double poll_ms =
            fmin(self->others_step_seconds, self->pace.step_seconds) * 1000 / POLLS_A_STEP;
        poll_ms = fmin(fmax(poll_ms, LEAST_POLL_MS), SLICE_MS);
        rumor_cond_wait_until(&self->changed, &self->mutex, rumor_now_ms() + (int64_t)poll_ms);
    }
}

/* Decide what goes with the flight, and fill in its header. */
static rumor_status board(rumor_courier *self, rumor_flight *flight, rumor_offer **out,
                          rumor_error *err)
{
    uint32_t number = flight->number;
    pthread_mutex_lock(&self->mutex);
    while (!self->is_stopping && number >= self->landed + self->options.most_lag) {
        pthread_cond_wait(&self->changed, &self->mutex);
    }
    wait_for_offer(self, number);
    rumor_offer *offer = *out = self->offers[number % RUMOR_FLIGHT_SLOTS];
    self->offers[number % RUMOR_FLIGHT_SLOTS] = NULL;
    self->gone = number + 1;
    bool is_idle = self->pace.is_idle && !offer;
    flight->header = (rumor_flight_header){.is_idle = is_idle,
                                           .landed = self->landed,
                                           .weight = is_idle ? 0 : (float)self->pace.weight,
                                           .step_seconds = (float)self->pace.step_seconds,
                                           .magnitude = self->pace.magnitude};
    bool is_stopping = self->is_stopping;
    pthread_mutex_unlock(&self->mutex);
    RUMOR_TRY(unless_stopping(is_stopping, err));
    if (offer) {
        RUMOR_TRY(await(self, offer->ticket, err));
        flight->header.has_change = true;
        flight->header.step = offer->step;
        flight->header.magnitude = offer->magnitude;
        flight->header.has_leap = self->options.finds_leaps &&
                                  rumor_flight_counts(&flight->header) &&
                                  rumor_samples_find_leap(self->options.cut, number, offer->box,
                                                          &offer->anchor, &offer->history);
    }
    return RUMOR_OK;
}

static rumor_status expect(rumor_courier *self, uint32_t number, rumor_error *err)
{
    rumor_flight *flight = flight_at(self, number);
    *flight = (rumor_flight){.number = number};
    flight->mean = self->spare_count > 0 ? self->spares[--self->spare_count]
                                         : malloc(rumor_cut_room(self->options.cut) + 1);
    return flight->mean ? rumor_owner_expect(self->owner, flight, err)
                        : rumor_fail_memory(err, "the mean of a fragment");
}

static void forget_before(rumor_courier *self, uint32_t number)
{
    for (; self->kept < number; self->kept++) {
        rumor_flight *flight = flight_at(self, self->kept);
        self->spares[self->spare_count++] = flight->mean;
        flight->mean = NULL;
    }
}

static bool ends_the_flights(const rumor_flight *flight)
{
    return flight->outcome.is_last || flight->outcome.is_spoiled;
}

static rumor_status fly(rumor_courier *self, rumor_flight *flight, rumor_error *err)
{
    rumor_owner *owner = self->owner;
    rumor_offer *offer = NULL;
    RUMOR_TRY(board(self, flight, &offer, err));
    RUMOR_TRY(rumor_owner_send(owner, flight, offer ? offer->box : NULL, err));
    for (uint32_t node = 0; node < self->node_count; node++) {
        RUMOR_TRY(await(self, rumor_owner_header_ticket(owner, node), err));
    }
    rumor_owner_judge(owner, flight);
    forget_before(self, flight->outcome.least_landed);
    for (uint32_t i = 0; !ends_the_flights(flight) && i < rumor_owner_count_strips(owner); i++) {
        RUMOR_TRY(await(self, rumor_owner_strip_ticket(owner, i), err));
        RUMOR_TRY(rumor_owner_sum(owner, flight, i, err));
    }
    pthread_mutex_lock(&self->mutex);
    self->summed = flight->number + 1;
    self->heard_step = RUMOR_MAX(self->heard_step, flight->outcome.highest_step);
    unlock_with_news(self);
    return RUMOR_OK;
}

static rumor_status fly_all(rumor_courier *self, rumor_error *err)
{
    for (uint32_t number = self->options.first_flight;; number++) {
        RUMOR_TRY(expect(self, number, err));
        RUMOR_TRY(fly(self, flight_at(self, number), err));
        if (ends_the_flights(flight_at(self, number))) {
            return rumor_fail(err, RUMOR_INTERRUPTED, "no flight follows");
        }
    }
}

static void *run(void *argument)
{
    rumor_courier *self = argument;
    rumor_error failure = {0};
    failure.code = fly_all(self, &failure);
    pthread_mutex_lock(&self->mutex);
    self->failure = failure;
    unlock_with_news(self);
    return NULL;
}

rumor_status rumor_courier_start(const rumor_courier_options *options, rumor_courier **out,
                                 rumor_error *err)
{
    rumor_courier *self = *out = calloc(1, sizeof *self);
    if (!self) {
        return rumor_fail_memory(err, "the fragments in flight");
    }
    self->options = *options;
    self->link = rumor_channel_link(options->channel);
    self->node_count = rumor_channel_assignment(options->channel)->nodes->size;
    self->kept = self->promised = self->gone = self->summed = self->landed = options->first_flight;
    self->others_step_seconds = INFINITY;
    self->pace = options->pace;
    pthread_mutex_init(&self->mutex, NULL);
    rumor_cond_init(&self->changed);
    self->owner = rumor_owner_create(options->cut, options->channel);
    rumor_status status = self->owner
                              ? rumor_thread_start(&self->thread, "rumor-stream", run, self, err)
                              : rumor_fail_memory(err, "this node's slices of the model");
    self->is_running = status == RUMOR_OK;
    if (!self->is_running) {
        rumor_courier_destroy(self);
        *out = NULL;
    }
    return status;
}

void rumor_courier_stop(rumor_courier *courier)
{
    if (courier && courier->is_running) {
        pthread_mutex_lock(&courier->mutex);
        courier->is_stopping = true;
        unlock_with_news(courier);
        pthread_join(courier->thread, NULL);
        courier->is_running = false;
    }
}

void rumor_courier_destroy(rumor_courier *courier)
{
    if (!courier) {
        return;
    }
    rumor_courier_stop(courier);
    for (size_t i = 0; i < RUMOR_FLIGHT_SLOTS; i++) {
        free(courier->flights[i].mean);
        free(i < courier->spare_count ? courier->spares[i] : NULL);
    }
    rumor_owner_destroy(courier->owner);
    pthread_cond_destroy(&courier->changed);
    pthread_mutex_destroy(&courier->mutex);
    free(courier);
}

void rumor_courier_tell(rumor_courier *courier, rumor_pace pace)
{
    pthread_mutex_lock(&courier->mutex);
    courier->pace = pace;
    courier->expected_seconds = rumor_now_seconds() + pace.step_seconds;
    unlock_with_news(courier);
}

bool rumor_courier_promise(rumor_courier *courier, uint32_t most_waiting,
                           bool (*is_free)(const void *context, uint32_t number),
                           const void *context, uint32_t *number)
{
    pthread_mutex_lock(&courier->mutex);
    *number = RUMOR_MAX(courier->promised, courier->gone);
    bool may = *number - courier->gone < most_waiting && is_free(context, *number);
    courier->promised = may ? *number + 1 : courier->promised;
    pthread_mutex_unlock(&courier->mutex);
    return may;
}

void rumor_courier_offer(rumor_courier *courier, uint32_t number, rumor_offer *offer)
{
    pthread_mutex_lock(&courier->mutex);
    courier->offers[number % RUMOR_FLIGHT_SLOTS] = offer;
    unlock_with_news(courier);
}

/* Waiting for the thread's own ticket puts the job's time limits on it, and names the peer. */
static rumor_status await_sum(rumor_courier *self, uint32_t number, bool waits, bool *is_summed,
                              rumor_error *err)
{
    rumor_channel *channel = self->options.channel;
    for (rumor_ticket waited = 0;;) {
        pthread_mutex_lock(&self->mutex);
        while (waits && self->summed <= number && self->failure.code == RUMOR_OK &&
               self->awaited == waited) {
            pthread_cond_wait(&self->changed, &self->mutex);
        }
        *is_summed = self->summed > number;
        rumor_status status = self->failure.code;
        waited = self->awaited;
        pthread_mutex_unlock(&self->mutex);
        if (*is_summed || (status == RUMOR_OK && !waits)) {
            return RUMOR_OK;
        }
        if (status != RUMOR_OK) {
            return status == RUMOR_INTERRUPTED
                       ? rumor_channel_interrupt(channel, err)
                       : rumor_fail(err, status, "%s", self->failure.message);
        }
        RUMOR_TRY(rumor_channel_wait(channel, waited, err));
    }
}

rumor_status rumor_courier_collect(rumor_courier *courier, uint32_t number, bool waits,
                                   const rumor_flight **out, rumor_error *err)
{
    *out = NULL;
    rumor_channel *channel = courier->options.channel;
    bool is_summed = false;
    RUMOR_TRY(await_sum(courier, number, waits, &is_summed, err));
    if (!is_summed) {
        return RUMOR_OK;
    }
    const rumor_flight *flight = flight_at(courier, number);
    for (uint32_t i = 0; !ends_the_flights(flight) && i < flight->ticket_count; i++) {
        if (!waits && rumor_channel_is_pending(channel, flight->tickets[i])) {
            return RUMOR_OK;
        }
        RUMOR_TRY(rumor_channel_wait(channel, flight->tickets[i], err));
    }
    *out = flight;
    return RUMOR_OK;
}

void rumor_courier_note_landed(rumor_courier *courier, uint32_t landed)
{
    pthread_mutex_lock(&courier->mutex);
    courier->landed = landed;
    unlock_with_news(courier);
}

uint32_t rumor_courier_heard_step(rumor_courier *courier)
{
    pthread_mutex_lock(&courier->mutex);
    uint32_t step = courier->heard_step;
    pthread_mutex_unlock(&courier->mutex);
    return step;
}

rumor_flight *rumor_courier_find(rumor_courier *courier, uint32_t number)
{
    return number >= courier->kept && number < courier->gone ? flight_at(courier, number) : NULL;
}
