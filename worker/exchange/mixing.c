/* The exchange's part of the writing pass: snapshots, and the rule by which they are mixed. */
#include "common/macros.h"
#include "worker/exchange/fragments.h"

static rumor_mix *pass_of(const rumor_exchange *self, model_fragment *fragment)
{
    void *outbox = self->racks[fragment->rack].boxes[0].data;
    if (!fragment->pass.range) {
        fragment->pass = rumor_codec_begin(self->kit->sync->wire, &fragment->range, outbox);
    }
    assert(fragment->pass.outbox == outbox);
    return &fragment->pass;
}

void rumor_fragment_add_snapshot(rumor_exchange *exchange, uint32_t fragment, uint32_t round)
{
    static const Rumor__V1__OwnRound none = RUMOR__V1__OWN_ROUND__INIT;
    const Rumor__V1__Assignment *assignment = assignment_of(exchange);
    model_fragment *own = &exchange->fragments[fragment];
    rumor_fragment_make_due(exchange, fragment);
    own->round = round;
    own->load = (rumor_load){
        .range = &own->range,
        .edges = assignment->n_rounds ? assignment->rounds[round % assignment->n_rounds] : &none,
        .buffers = fragment == 0 ? exchange->buffers : NULL};
    own->rack = exchange->rack_count == exchange->count ? fragment : exchange->next_rack;
    exchange->next_rack = (exchange->next_rack + 1) % exchange->rack_count;
    if (has_any(own->load.edges)) {
        /* Nodes whose weights are equal then have equal snapshots. */
        const uint64_t dither[] = {round, fragment};
        rumor_mix *pass = pass_of(exchange, own);
        pass->rounding = rumor_codec_random(dither, RUMOR_COUNT(dither));
        rumor_codec_encode(pass);
    }
}

static void end_round(rumor_exchange *self, const model_fragment *last)
{
    const rumor_rack *rack = &self->racks[last->rack];
    uint32_t fewest = rack->sent->idle_rounds;
    for (size_t i = 0; i < last->load.edges->n_receives; i++) {
        fewest = RUMOR_MIN(fewest, rack->received[i].idle_rounds);
    }
    self->idle_rounds = fewest + 1;
    if (has_any(last->load.edges)) {
        rumor_guard_settle(self->kit->guard, rack->sent->magnitude.now, NULL);
    }
    /* Whoever listens still has nobody to listen to. */
    if (self->listened_rounds++ == rounds_to_reach_all(self)) {
        rumor_exchange_stop_listening(self);
    }
}

/* What the in-edges bring of w, from senders that are trusted at least so far. */
static double weight_received(const rumor_exchange *self, const model_fragment *fragment,
                              double standing)
{
    const Rumor__V1__OwnRound *edges = fragment->load.edges;
    double weight = 0;
    for (size_t i = 0; i < edges->n_receives; i++) {
        if (self->arrivals[fragment->rack].standings[i] <= standing) {
            weight += edges->receives[i]->weight * self->racks[fragment->rack].received[i].weight;
        }
    }
    return weight;
}

/* A snapshot that is left out counts as this worker's own. */
static rumor_status add_inboxes(rumor_exchange *self, model_fragment *fragment, double standing,
                                double total_weight, void *stream, rumor_error *err)
{
    rumor_rack *rack = &self->racks[fragment->rack];
    const Rumor__V1__OwnRound *edges = fragment->load.edges;
    for (size_t i = 0; i < edges->n_receives; i++) {
        if (self->arrivals[fragment->rack].standings[i] <= standing) {
            double weight = edges->receives[i]->weight * rack->received[i].weight;
            rumor_codec_decode(&fragment->pass, &rack->decoding, rack->boxes[1 + i].data,
                               (float)(weight / total_weight));
            RUMOR_TRY(
                rumor_buffers_adopt(fragment->load.buffers, i, fragment->is_replaced, stream, err));
        }
    }
    return RUMOR_OK;
}

static double weight_after_mix(const rumor_exchange *self, const model_fragment *fragment)
{
    const Rumor__V1__OwnRound *edges = fragment->load.edges;
    double weight = fragment->weight;
    for (size_t i = 0; i < edges->n_sends; i++) {
        weight -= edges->sends[i]->weight * fragment->weight;
    }
    for (size_t i = 0; i < edges->n_receives; i++) {
        weight += edges->receives[i]->weight * self->racks[fragment->rack].received[i].weight;
    }
    return weight;
}

static bool has_own_anchor(const rumor_sync *sync)
{
    return sync->outer_every > 0 && !sync->shares_anchor;
}

static rumor_status add_mix(rumor_exchange *self, model_fragment *fragment, bool is_untouched,
                            void *stream, rumor_error *err)
{
    rumor_mix *pass = pass_of(self, fragment);
    pass->mixes = has_any(fragment->load.edges);
    pass->snapshot_is_current = is_untouched && fragment->age == 0;
    double weight = fragment->weight;
    fragment->weight = weight_after_mix(self, fragment);
    bool listens = self->arrivals[fragment->rack].listens != 0;
    double speakers_weight = weight_received(self, fragment, SPEAKS);
    fragment->is_replaced = listens && speakers_weight > 0;
    if (fragment->is_replaced) {
        fragment->listens = false;
        tell_buffers(self);
        return add_inboxes(self, fragment, SPEAKS, speakers_weight, stream, err);
    }
    /* The outer momentum would carry a finished model away. */
    const rumor_sync *sync = self->kit->sync;
    if (has_own_anchor(sync) && !fragment->was_idle &&
        (fragment->round + 1) % sync->outer_every == 0) {
        pass->outer = &sync->outer;
    }
    pass->keep = (float)(weight / fragment->weight);
    return add_inboxes(self, fragment, listens ? LISTENS : SPEAKS, fragment->weight, stream, err);
}

/* An idle node keeps the weights that it finished with, unless it learns that another trained for
 * longer. So the final mean does not depend on how many rounds were served before it. */
static bool rests(rumor_exchange *self, const model_fragment *fragment)
{
    const rumor_rack *rack = &self->racks[fragment->rack];
    for (size_t i = 0; i < fragment->load.edges->n_receives; i++) {
        self->has_heard_training |= rack->received[i].idle_rounds < rack->sent->idle_rounds;
    }
    bool listens = self->arrivals[fragment->rack].listens != 0;
    return fragment->was_idle && !self->has_heard_training && !listens;
}

rumor_status rumor_fragment_add_mix(rumor_exchange *exchange, uint32_t fragment, bool is_untouched,
                                    void *stream, rumor_error *err)
{
    model_fragment *own = &exchange->fragments[fragment];
    move(own, RUMOR_FRAGMENT_ARRIVED, RUMOR_FRAGMENT_IDLE);
    RUMOR_TRY(rests(exchange, own) ? RUMOR_OK : add_mix(exchange, own, is_untouched, stream, err));
    if (fragment + 1 == exchange->count) {
        end_round(exchange, own);
    }
    return RUMOR_OK;
}

rumor_status rumor_exchange_apply(rumor_exchange *exchange, const rumor_update *update,
                                  void *stream, rumor_error *err)
{
    size_t count = 0;
    for (uint32_t i = 0; i < exchange->count; i++) {
        model_fragment *fragment = &exchange->fragments[i];
        if (fragment->pass.range) {
            assert(count < exchange->rack_count);
            exchange->passes[count++] = fragment->pass;
            fragment->pass = (rumor_mix){0};
        }
        fragment->age += update != NULL;
    }
    rumor_optimizer *optimizer = exchange->kit->optimizer;
    RUMOR_TRY(rumor_engine_apply(optimizer, update, exchange->passes, count, stream, err));
    /* A listener's jump to its peers' weights is no progress for an outer step to build on. */
    for (uint32_t i = 0; i < exchange->count; i++) {
        model_fragment *fragment = &exchange->fragments[i];
        if (fragment->is_replaced && has_own_anchor(exchange->kit->sync)) {
            RUMOR_TRY(rumor_engine_export(optimizer, &fragment->range,
                                          rumor_engine_anchor(optimizer), 1, stream, err));
        }
        fragment->is_replaced = false;
    }
    return RUMOR_OK;
}
