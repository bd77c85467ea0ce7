/* Heals in the background: what this worker needs of its feeds, and when it feeds others. */
#include <math.h>

#include "common/clock.h"
#include "common/macros.h"
#include "worker/feed/sizes.h"
#include "worker/recovery/internal.h"
#include "worker/state/headroom.h"

#define FEED(name) RUMOR__V1__FEED__FEED_##name
#define LAYER(name) (1U << RUMOR_LAYER_##name)

enum {
    MODEL_WINDOWS = 5,
    MOST_WINDOW_BYTES = 256 << 20,
    /* It sleeps on one donor at a time, and returns to the session this often. */
    NAP_MS = 2,
    SLICE_MS = 100,
    SPELL_SECONDS = 2,
    STEPS_AFTER_VAIN_STAY = 8,
};

static const double USUAL_SHARE = 1.0 / 8; /* of the link; see rumor_link_post_background */

static const double STAY_SHARE = 0.08; /* of a step; see stay_and_feed */

struct rumor_feeding {
    uint32_t taken_epoch; /* in which it is fed and has more to do */
    /* Within that epoch. A first step comes between a whole state and a current one. */
    enum { FETCHES, TAKES_LEAVE, IS_BUSY, IS_CURRENT } stage;
    bool brought_large_extras;
    bool donates;
    double step_began_seconds;
    uint32_t steps_until_stay;
    double since_seconds; /* when this heal began, or 0 */
    uint64_t frames;
    double frame_seconds; /* when that count last rose */
    /* A spell of taking feeds, the part of it in which frames were awaited, and the last verdict.
     */
    double spell_seconds, link_seconds;
    bool link_is_idle;
};

rumor_status rumor_feeding_begin(rumor_recovery *self, rumor_error *err)
{
    self->feeding = RUMOR_NEW(&self->arena, struct rumor_feeding, 1);
    self->recipient = rumor_recipient_create(self->kit);
    if (!self->feeding || !self->recipient) {
        return rumor_fail_memory(err, "a worker");
    }
    size_t bytes = rumor_state_bytes(self->kit->optimizer, false);
    rumor_control_set_large_state(self->control, bytes > rumor_feed_get_sizes()->small_state_bytes);
    return RUMOR_OK;
}

/* The first of the assignment's feeds to this worker, or NULL. */
static const Rumor__V1__Copy *own_feed(const rumor_recovery *self)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->channel);
    for (size_t i = 0; i < assignment->n_copies; i++) {
        const Rumor__V1__Copy *copy = assignment->copies[i];
        if (copy->target == self->origin->rank && copy->feed != FEED(NONE)) {
            return copy;
        }
    }
    return NULL;
}

bool rumor_feeding_is_all(const rumor_recovery *self)
{
    return own_feed(self) && own_feed(self)->feed != FEED(REMAINDER);
}

bool rumor_feeding_brought_large_extras(const rumor_recovery *self)
{
    return self->feeding->brought_large_extras;
}

static rumor_needs needs_of(const rumor_recovery *self, const Rumor__V1__Copy *feed)
{
    const rumor_sync *sync = self->kit->sync;
    /* The coordinator may have planned before this worker's state went bad. */
    Rumor__V1__Scope scope =
        rumor_recovery_look(self).holds ? feed->scope : RUMOR__V1__SCOPE__SCOPE_ALL;
    rumor_layer shared = rumor_change_layer(self->kit);
    bool is_fed = scope != RUMOR__V1__SCOPE__SCOPE_ALL &&
                  rumor_channel_progress(self->channel).blurred_epoch != 0;
    unsigned layers = (1U << RUMOR_LAYERS) - 1;
    if (is_fed || scope == RUMOR__V1__SCOPE__SCOPE_OUTER) {
        layers = shared == RUMOR_LAYERS ? 0 : 1U << shared;
    }
    layers &= scope == RUMOR__V1__SCOPE__SCOPE_ALL ? ~0U : ~LAYER(FROZEN);
    layers &= rumor_anchor_is_model(sync) ? ~LAYER(WEIGHTS) : ~0U;
    return (rumor_needs){self->origin->rank, layers, !is_fed};
}

static rumor_status open_feeds(rumor_recovery *self, rumor_needs needs, rumor_error *err)
{
    struct rumor_feeding *feeding = self->feeding;
    feeding->frame_seconds = rumor_now_seconds();
    if (feeding->since_seconds == 0) {
        feeding->since_seconds = feeding->frame_seconds;
        feeding->link_is_idle = true;
    }
    return rumor_recipient_open(self->recipient, rumor_holding_state(self), needs, err);
}

rumor_status rumor_feeding_take_up(rumor_recovery *self, void *stream, rumor_error *err)
{
    rumor_needs needs = needs_of(self, own_feed(self));
    bool holds = rumor_recovery_look(self).holds;
    if (!holds || needs.layers & (LAYER(WEIGHTS) | LAYER(OUTER))) {
        /* Its own first model is needed if the donors go before the job has trained. */
        RUMOR_TRY(rumor_holding_tear(self, holds || !rumor_holding_has_held(self), stream, err));
    }
    RUMOR_TRY(rumor_donor_settle(self->kit->donor, self->origin->rank, stream, err));
    RUMOR_TRY(open_feeds(self, needs, err));
    self->feeding->taken_epoch = rumor_channel_epoch(self->channel);
    self->feeding->stage = FETCHES;
    return RUMOR_OK;
}

bool rumor_recovery_is_fed(const rumor_recovery *recovery, const rumor_view *view)
{
    const struct rumor_feeding *feeding = recovery->feeding;
    return view->up_epoch != 0 && view->up_epoch == feeding->taken_epoch &&
           !(feeding->stage == IS_BUSY && view->is_visitor);
}

/* A donor's own waits are bounded, and the coordinator drops one that is stuck. This is for one
 * that trains on and yet sends nothing. */
static rumor_status check_progress(rumor_recovery *self, const rumor_delivery *delivery,
                                   rumor_error *err)
{
    struct rumor_feeding *feeding = self->feeding;
    double now_seconds = rumor_now_seconds();
    if (delivery->frames != feeding->frames || delivery->awaited == RUMOR_NO_RANK) {
        feeding->frames = delivery->frames;
        feeding->frame_seconds = now_seconds;
    }
    const Rumor__V1__Timeouts *timeouts = self->spec->timeouts;
    double silent_seconds = now_seconds - feeding->frame_seconds;
    if (silent_seconds > timeouts->join_seconds + timeouts->stall_seconds) {
        return rumor_fail(err, RUMOR_TIMEOUT, "waited %.0f s for the state from rank %d",
                          silent_seconds, delivery->awaited);
    }
    return RUMOR_OK;
}

/* Only a link that holds the heal up shows its rate by it. */
static void note_slice(struct rumor_feeding *feeding, double seconds, double link_seconds)
{
    feeding->spell_seconds += seconds;
    feeding->link_seconds += link_seconds;
    if (feeding->spell_seconds >= SPELL_SECONDS) {
        feeding->link_is_idle = 2 * feeding->link_seconds < feeding->spell_seconds;
        feeding->spell_seconds = feeding->link_seconds = 0;
    }
}

/* Until all has come, or for a slice of time. */
static rumor_status take_slice(rumor_recovery *self, bool ends_when_whole, rumor_delivery *delivery,
                               void *stream, rumor_error *err)
{
    int64_t end_ms = rumor_now_ms() + SLICE_MS;
    double since_seconds = rumor_now_seconds();
    double link_seconds = 0;
    do {
        rumor_ticket awaited = 0;
        RUMOR_TRY(rumor_recipient_advance(self->recipient, &awaited, stream, err));
        *delivery = rumor_recipient_look(self->recipient);
        if (ends_when_whole && delivery->is_whole) {
            break;
        }
        double nap_seconds = rumor_now_seconds();
        (void)rumor_link_wait(rumor_channel_link(self->channel), awaited, NAP_MS, NULL);
        link_seconds += delivery->has_frames_on_way ? rumor_now_seconds() - nap_seconds : 0;
    } while (rumor_now_ms() < end_ms);
    note_slice(self->feeding, rumor_now_seconds() - since_seconds, link_seconds);
    return check_progress(self, delivery, err);
}

static rumor_status load(rumor_recovery *self, rumor_state *state, const rumor_delivery *delivery,
                         void *stream, rumor_error *err)
{
    RUMOR_TRY(rumor_engine_restored(state->optimizer, false, stream, err));
    if (rumor_anchor_is_model(self->kit->sync)) {
        RUMOR_TRY(rumor_holding_take_anchor(self, stream, err));
    }
    return rumor_offer_accept(state, delivery->offer, delivery->extras, err);
}

static rumor_status accept(rumor_recovery *self, const rumor_delivery *delivery, void *stream,
                           rumor_error *err)
{
    rumor_progress progress = delivery->offer->progress;
    RUMOR_TRY(rumor_holding_commit(self, progress, err));
    rumor_saving_skip_before(self, progress.step);
    rumor_state *state = rumor_holding_begin_load(self, false);
    RUMOR_TRY(rumor_holding_end_load(self, load(self, state, delivery, stream, err)));
    rumor_holding_set_listening(self, true);
    self->feeding->brought_large_extras =
        delivery->extras->size > rumor_feed_get_sizes()->small_state_bytes;
    rumor_recipient_drop_extras(self->recipient);
    rumor_control_say(self->control, "has the state of step %u, after %.1f s", progress.step,
                      rumor_now_seconds() - self->feeding->since_seconds);
    return RUMOR_OK;
}

static rumor_status complete(rumor_recovery *self, const rumor_delivery *delivery, void *stream,
                             rumor_error *err)
{
    struct rumor_feeding *feeding = self->feeding;
    RUMOR_TRY(delivery->offer ? accept(self, delivery, stream, err) : RUMOR_OK);
    rumor_holding_note_whole(self);
    Rumor__V1__Result nothing = RUMOR__V1__RESULT__INIT;
    RUMOR_TRY(rumor_channel_open(self->channel, &nothing, err));
    feeding->since_seconds = 0;
    if (own_feed(self)->feed == FEED(PIECES)) {
        feeding->taken_epoch = 0;
        rumor_control_set_copying(self->control, (rumor_copying){0});
    } else if (rumor_control_look(self->control).is_visitor) {
        feeding->stage = TAKES_LEAVE;
        rumor_recipient_set_busy(self->recipient, true);
    } else {
        feeding->stage = IS_CURRENT;
        rumor_control_set_current(self->control, feeding->taken_epoch);
    }
    return RUMOR_OK;
}

static rumor_status take_feeds(rumor_recovery *self, void *stream, rumor_error *err)
{
    struct rumor_feeding *feeding = self->feeding;
    if (feeding->stage == IS_BUSY) {
        feeding->stage = FETCHES;
        feeding->since_seconds = feeding->frame_seconds = rumor_now_seconds();
        rumor_recipient_set_busy(self->recipient, false);
    }
    rumor_delivery delivery;
    RUMOR_TRY(take_slice(self, feeding->stage != IS_CURRENT, &delivery, stream, err));
    if (feeding->stage == TAKES_LEAVE && delivery.is_whole) {
        feeding->stage = IS_BUSY;
    }
    if (feeding->stage != FETCHES) {
        return RUMOR_OK;
    }
    rumor_copying copying = {.bytes = delivery.bytes,
                             .received_bytes = delivery.come_bytes,
                             .seconds = rumor_now_seconds() - feeding->since_seconds,
                             .link_is_idle = feeding->link_is_idle};
    rumor_control_set_copying(self->control, copying);
    return delivery.is_whole ? complete(self, &delivery, stream, err) : RUMOR_OK;
}

rumor_status rumor_recovery_take_feeds(rumor_recovery *recovery, void *stream, rumor_error *err)
{
    rumor_status status = take_feeds(recovery, stream, err);
    if (status != RUMOR_OK) {
        recovery->feeding->taken_epoch = 0;
    }
    return status;
}

static rumor_status take_remainder(rumor_recovery *self, void *stream, rumor_error *err)
{
    RUMOR_TRY(open_feeds(self, (rumor_needs){.rank = self->origin->rank}, err));
    rumor_delivery delivery = {0};
    while (!delivery.is_whole) {
        RUMOR_TRY(take_slice(self, true, &delivery, stream, err));
        if (!delivery.is_whole && rumor_control_should_stop(self->control)) {
            return rumor_channel_withdraw(self->channel, "it was asked to stop", err);
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_feeding_settle(rumor_recovery *self, void *stream, rumor_error *err)
{
    RUMOR_TRY(own_feed(self) ? take_remainder(self, stream, err) : RUMOR_OK);
    rumor_recipient_close(self->recipient);
    self->feeding->since_seconds = 0;
    rumor_control_set_copying(self->control, (rumor_copying){0});
    return rumor_donor_settle(self->kit->donor, self->origin->rank, stream, err);
}

/* What the background may send for each byte of a step that fills the link; 0 for the usual. */
static double share_of_link(const rumor_recovery *self, const Rumor__V1__Copy *feed)
{
    /* An all-reduce sends 2(n-1)/n of the gradients, and each donor passes on up to 1/n. */
    double replicas = rumor_channel_assignment(self->channel)->replicas->size;
    bool sends_steps = feed->feed == FEED(CHANGES) && self->kit->sync->traits->lock_step;
    double share = feed->urgency + (sends_steps ? 0.6 / fmax(replicas - 1, 1) : 0);
    return share > USUAL_SHARE ? share : 0;
}

static size_t window_bytes(const rumor_recovery *self)
{
    size_t bytes = rumor_state_bytes(self->kit->optimizer, true) / MODEL_WINDOWS +
                   rumor_feed_get_sizes()->least_window_bytes;
    uint64_t headroom = rumor_headroom_bytes("", rumor_control_host_workers(self->control));
    return RUMOR_MIN(RUMOR_MIN(bytes, (size_t)MOST_WINDOW_BYTES), headroom / 2);
}

/* On a fast link a window drains in a moment, and one a step would make a heal take dozens of
 * steps. So the donor stays a little and refills it, but seldom if that has just been in vain. */
static rumor_status stay_and_feed(rumor_recovery *self, void *stream, rumor_error *err)
{
    struct rumor_feeding *feeding = self->feeding;
    rumor_donor *donor = self->kit->donor;
    double now_seconds = rumor_now_seconds();
    double end_seconds = now_seconds + STAY_SHARE * (now_seconds - feeding->step_began_seconds);
    bool was_vain = true;
    while (rumor_now_seconds() < end_seconds && rumor_donor_await_order(donor)) {
        bool has_work = false;
        RUMOR_TRY(rumor_donor_listen(donor, &has_work, err));
        if (has_work) {
            was_vain = false;
            RUMOR_TRY(rumor_donor_feed(donor, rumor_holding_state(self), stream, err));
        }
    }
    feeding->steps_until_stay = was_vain ? STEPS_AFTER_VAIN_STAY : 0;
    return RUMOR_OK;
}

static rumor_status answer_orders(rumor_recovery *self, void *stream, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    bool has_work = false;
    RUMOR_TRY(rumor_donor_listen(kit->donor, &has_work, err));
    RUMOR_TRY(has_work ? rumor_guard_measure(kit->guard, stream, err) : RUMOR_OK);
    /* Weights that have just jumped wait for a peer's verdict, if there is a peer. */
    bool is_in_doubt = rumor_channel_assignment(self->channel)->replicas->size > 1 &&
                       rumor_guard_is_suspect(kit->guard);
    if (!has_work || is_in_doubt) {
        return RUMOR_OK;
    }
    struct rumor_feeding *feeding = self->feeding;
    bool stays = feeding->steps_until_stay == 0 && rumor_donor_is_outrun(kit->donor);
    feeding->steps_until_stay -= feeding->steps_until_stay > 0;
    RUMOR_TRY(rumor_donor_feed(kit->donor, rumor_holding_state(self), stream, err));
    return stays ? stay_and_feed(self, stream, err) : RUMOR_OK;
}

rumor_status rumor_feeding_offer(rumor_recovery *self, void *stream, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->channel);
    double share = 0;
    bool donates = false;
    for (size_t i = 0; i < assignment->n_copies; i++) {
        const Rumor__V1__Copy *copy = assignment->copies[i];
        if (copy->source == self->origin->rank &&
            (copy->feed == FEED(PIECES) || copy->feed == FEED(CHANGES))) {
            share = fmax(share, share_of_link(self, copy));
            donates = true;
        }
    }
    if (donates || self->feeding->donates) {
        rumor_link_set_background_share(rumor_channel_link(self->channel), share);
        /* Some frames fit into it, so that a donor with no memory to spare survives. */
        rumor_saving_hold_spare(self, !donates);
    }
    self->feeding->donates = donates;
    self->feeding->step_began_seconds = rumor_now_seconds();
    if (!donates) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_donor_open(self->kit->donor, rumor_holding_state(self), self->origin->rank,
                               window_bytes(self), stream, err));
    /* The link need not idle while the members agree on their start. */
    return assignment->converts ? RUMOR_OK : answer_orders(self, stream, err);
}

rumor_status rumor_recovery_feed_others(rumor_recovery *recovery, void *stream, rumor_error *err)
{
    struct rumor_feeding *feeding = recovery->feeding;
    if (!feeding->donates || !rumor_channel_is_open(recovery->channel)) {
        return RUMOR_OK;
    }
    rumor_status status = answer_orders(recovery, stream, err);
    feeding->step_began_seconds = rumor_now_seconds();
    return status;
}
