/* Applying the means that have arrived, in order, and at the same step on ranks that must stay
 * identical. */
#include <math.h>
#include <string.h>

#include "common/macros.h"
#include "worker/exchange/gradients.h"
#include "worker/feed/donor.h"
#include "worker/method/stream/internal.h"

void rumor_flight_bits_add(rumor_flight_bits *bits, uint32_t index, const rumor_flight *flight)
{
    bits->own += ldexp(rumor_flight_counts(&flight->header), (int)index);
    bits->leap += ldexp(flight->outcome.has_leap, (int)index);
}

rumor_flight_marks rumor_flight_bits_read(const rumor_flight_bits *bits, uint32_t index)
{
    return (rumor_flight_marks){(uint32_t)bits->own >> index & 1U,
                                (uint32_t)bits->leap >> index & 1U};
}

/* The one place where a mean reaches the state. The boxes are on the device; `own` may be NULL. */
static rumor_status apply(rumor_turn *turn, uint32_t number, const char *mean, const char *own,
                          bool has_leap, rumor_error *err)
{
    static const rumor_outer plain = {.nesterov = true, .lr = 1};
    const rumor_kit *kit = turn->kit;
    const rumor_cut *cut = &((const rumor_stream *)turn->state)->cut;
    const rumor_range *ranges = rumor_cut_ranges(cut, number);
    size_t offset = 0;
    for (size_t i = 0; i < cut->sections; i++) {
        rumor_mean_change change = {.wire = cut->wire,
                                    .mean = mean + offset,
                                    .own = own ? own + offset : NULL,
                                    .outer = has_leap ? plain : kit->sync->outer};
        if (ranges[i].count > 0) {
            RUMOR_TRY(
                rumor_engine_apply_change(kit->optimizer, &ranges[i], &change, turn->stream, err));
        }
        rumor_change fed = {RUMOR_CHANGE_FRAGMENT, ranges[i], cut->wire, change.mean,
                            .outer = change.outer};
        RUMOR_TRY(rumor_donor_forward(kit->donor, &fed, i + 1 == cut->sections, turn->stream, err));
        offset += rumor_cut_bytes(cut, ranges[i].count);
    }
    return RUMOR_OK;
}

/* What was equal in both snapshots keeps its changes since, as a counter must. */
static rumor_status adopt_buffers(rumor_turn *turn, const rumor_flight *flight,
                                  const rumor_offer *offer, rumor_error *err)
{
    const rumor_kit *kit = turn->kit;
    const rumor_cut *cut = &((const rumor_stream *)turn->state)->cut;
    const rumor_window *window = rumor_cut_window(cut, flight->number);
    const char *theirs = flight->mean + cut->most_bytes;
    const char *own = offer->box + cut->most_bytes;
    for (size_t i = 0; window && i < window->count; i++) {
        const rumor_pane *pane = &window->panes[i];
        if (memcmp(own + pane->place, theirs + pane->place, pane->bytes) != 0 &&
            rumor_pane_count_spoiled(pane, theirs) <= rumor_pane_count_spoiled(pane, own)) {
            RUMOR_TRY(rumor_device_copy_now(kit->device, rumor_pane_address(pane),
                                            theirs + pane->place, pane->bytes, turn->stream, err));
        }
    }
    return RUMOR_OK;
}

/* Put the speaker's boxes on the device of every rank in its group. */
static rumor_status hand_round(rumor_turn *turn, const char *mean, const char *own, size_t bytes,
                               size_t total_bytes, rumor_error *err)
{
    const rumor_kit *kit = turn->kit;
    rumor_device *device = kit->device;
    char *boxes = ((const rumor_stream *)turn->state)->boxes;
    if (own) {
        RUMOR_TRY(device->ops->copy(device, boxes + bytes, own, bytes, turn->stream, err));
    }
    if (mean) {
        RUMOR_TRY(rumor_device_copy_now(device, boxes, mean, bytes, turn->stream, err));
    }
    if (rumor_channel_assignment(kit->channel)->group->size < 2 || bytes == 0) {
        return RUMOR_OK;
    }
    /* Of a single element, the first member has all. */
    rumor_ticket ticket = 0;
    RUMOR_TRY(
        rumor_channel_gather(kit->channel, boxes, 1, total_bytes, turn->stream, &ticket, err));
    return rumor_channel_wait(kit->channel, ticket, err);
}

rumor_status rumor_stream_land(rumor_turn *turn, uint32_t number, const rumor_flight *flight,
                               rumor_flight_marks marks, bool takes, rumor_error *err)
{
    bool has_own = marks.has_own;
    rumor_stream *self = turn->state;
    rumor_channel *channel = turn->kit->channel;
    const char *mean = flight ? flight->mean : NULL;
    const rumor_offer *offer = flight && has_own ? self->offers[number % RUMOR_FLIGHT_SLOTS] : NULL;
    const char *own = offer ? offer->box : NULL;
    if (self->boxes) {
        size_t bytes = rumor_cut_box_bytes(&self->cut, number);
        RUMOR_TRY(hand_round(turn, mean, own, bytes, has_own ? 2 * bytes : bytes, err));
        mean = self->boxes;
        own = has_own ? self->boxes + bytes : NULL;
    }
    rumor_progress progress = rumor_channel_progress(channel);
    if (!takes || progress.outer_steps != number) {
        return RUMOR_OK;
    }
    progress.outer_steps++;
    progress.round += progress.outer_steps % self->cut.fragments == 0;
    RUMOR_TRY(rumor_channel_commit(channel, progress, err));
    if (offer) {
        self->histories[number % self->cut.fragments] = offer->history;
    }
    return apply(turn, number, mean, own, marks.has_leap, err);
}

/* What a speaker tells its group, as the highest of each. */
typedef struct {
    double count; /* of flights to land */
    rumor_flight_bits bits;
    double is_short; /* of those that are due */
    double heard_step;
    /* Of the last of them; with none, of the next, if that ends the flights. */
    double is_last;
    double is_spoiled;
    double has_offered;
    double magnitude; /* of the weights that this node offered */
    rumor_guard_bid bid;
} group_news;

static rumor_status count_arrivals(rumor_turn *turn, bool waits, uint32_t *count,
                                   const rumor_flight **flights, rumor_error *err)
{
    rumor_stream *self = turn->state;
    uint32_t landed = rumor_stream_landed(turn);
    for (*count = 0; *count < RUMOR_MOST_LAG; ++*count) {
        const rumor_flight **flight = &flights[*count];
        RUMOR_TRY(rumor_courier_collect(self->courier, landed + *count, waits && *count == 0,
                                        flight, err));
        if (!*flight || (*flight)->outcome.is_last || (*flight)->outcome.is_spoiled) {
            break;
        }
    }
    self->arrived = RUMOR_MAX(self->arrived, landed + *count);
    const Rumor__V1__Team *replicators = rumor_gradients_replicators(turn->kit);
    double negated = -(double)*count;
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, &negated, 1};
    RUMOR_TRY(replicators ? rumor_channel_reduce(turn->kit->channel, replicators, &part, 1,
                                                 turn->stream, err)
                          : RUMOR_OK);
    *count = (uint32_t)-negated;
    return RUMOR_OK;
}

static rumor_status make_news(rumor_turn *turn, uint32_t due, const rumor_flight **flights,
                              group_news *news, rumor_error *err)
{
    const rumor_stream *self = turn->state;
    uint32_t landed = rumor_stream_landed(turn);
    uint32_t count = 0;
    RUMOR_TRY(count_arrivals(turn, landed < due, &count, flights, err));
    news->count = count;
    news->is_short = landed + count < due;
    news->heard_step = rumor_courier_heard_step(self->courier);
    for (uint32_t i = 0; i < count; i++) {
        rumor_flight_bits_add(&news->bits, i, flights[i]);
    }
    const rumor_flight *last = flights[count > 0 ? count - 1 : 0];
    if (last) {
        news->is_last = last->outcome.is_last;
        news->is_spoiled = last->outcome.is_spoiled;
        news->has_offered = last->header.has_change;
        news->magnitude = last->header.magnitude.now;
        news->bid = last->outcome.bid;
    }
    return RUMOR_OK;
}

/* Whoever has run away gives up its weights, and that ends the epoch for the others. */
static rumor_status heed_spoiling(rumor_turn *turn, const group_news *news, rumor_error *err)
{
    rumor_guard *guard = turn->kit->guard;
    RUMOR_TRY(rumor_guard_measure(guard, turn->stream, err));
    rumor_magnitude own = rumor_guard_magnitude(guard);
    own.now = news->has_offered != 0 ? (float)news->magnitude : 0;
    RUMOR_TRY(rumor_guard_judge(guard, own, &news->bid, err));
    return rumor_channel_interrupt(turn->kit->channel, err);
}

static rumor_status land_told(rumor_turn *turn, const group_news *news,
                              const rumor_flight *const *flights, rumor_error *err)
{
    rumor_stream *self = turn->state;
    bool follows_buffers = rumor_channel_assignment(turn->kit->channel)->nodes->index != 0;
    for (uint32_t i = 0; i < (uint32_t)news->count; i++) {
        const rumor_flight *flight = flights[i];
        uint32_t number = rumor_stream_landed(turn);
        rumor_flight_marks marks = rumor_flight_bits_read(&news->bits, i);
        RUMOR_TRY(rumor_stream_land(turn, number, flight, marks, true, err));
        if (!flight) {
            continue;
        }
        const rumor_offer *offer = self->offers[number % RUMOR_FLIGHT_SLOTS];
        if (marks.has_own) {
            rumor_spread_add(&self->spread, &self->cut, number, offer->box, flight->mean,
                             &offer->anchor);
        }
        if (marks.has_own && follows_buffers && flight->outcome.has_window) {
            RUMOR_TRY(adopt_buffers(turn, flight, offer, err));
        }
        rumor_stream_take_back(self, number);
        rumor_courier_note_landed(self->courier, number + 1);
    }
    if (news->count > 0 && isfinite(news->magnitude)) {
        rumor_guard_settle(turn->kit->guard, (float)news->magnitude, &news->bid);
    }
    return RUMOR_OK;
}

rumor_status rumor_stream_land_arrivals(rumor_turn *turn, uint32_t due, uint32_t *heard_step,
                                        rumor_error *err)
{
    rumor_channel *channel = turn->kit->channel;
    group_news news;
    do {
        const rumor_flight *flights[RUMOR_MOST_LAG] = {0};
        news = (group_news){.bid.negated = -INFINITY};
        RUMOR_TRY(rumor_stream_speaks(turn) ? make_news(turn, due, flights, &news, err) : RUMOR_OK);
        rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, &news, sizeof news / sizeof(double)};
        RUMOR_TRY(rumor_channel_reduce(channel, rumor_channel_assignment(channel)->group, &part, 1,
                                       turn->stream, err));
        if (news.is_spoiled != 0) {
            return heed_spoiling(turn, &news, err);
        }
        RUMOR_TRY(land_told(turn, &news, flights, err));
    } while (news.is_short != 0 && news.is_last == 0);
    turn->job_is_idle = news.is_last != 0;
    *heard_step = (uint32_t)news.heard_step;
    return RUMOR_OK;
}
