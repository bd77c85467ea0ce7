#include "worker/exchange/exchange.h"

#include <assert.h>
#include <stdlib.h>

#include "common/macros.h"
#include "worker/exchange/gradients.h"
#include "worker/exchange/rack.h"

/* How far a snapshot is trusted. The higher, the less. */
enum { SPEAKS, LISTENS, HAS_RUN_AWAY };

/* What a node's ranks agree on when a fragment has arrived. */
typedef struct {
    double listens;
    double heard_step;
    double standings[RUMOR_MAX_INBOXES];
} arrival;

typedef struct {
    rumor_range range;
    rumor_fragment_state state;
    double weight;
    bool listens;
    bool is_replaced; /* by its peers' weights, in the coming pass */
    rumor_mix pass;   /* its part of the coming one */
    /* Of its last snapshot. */
    uint32_t round;
    uint32_t age;
    uint32_t rack;
    bool was_idle;
    rumor_load load;
} model_fragment;

struct rumor_exchange {
    const rumor_kit *kit;
    rumor_buffers *buffers; /* they go with the first fragment */
    rumor_arena arena;
    uint32_t idle_rounds;
    bool has_heard_training; /* while idle */
    uint32_t listened_rounds;
    uint32_t count;
    model_fragment *fragments;
    rumor_mix *passes;
    uint32_t depth;
    uint32_t rack_count;
    uint32_t next_rack;
    rumor_rack *racks;
    arrival *arrivals; /* for each rack */
};

static const Rumor__V1__Assignment *assignment_of(const rumor_exchange *self)
{
    return rumor_channel_assignment(self->kit->channel);
}

static bool has_any(const Rumor__V1__OwnRound *edges)
{
    return edges->n_sends + edges->n_receives > 0;
}

static void move(model_fragment *fragment, rumor_fragment_state from, rumor_fragment_state to)
{
    assert(fragment->state == from);
    (void)from;
    fragment->state = to;
}

/* About half of the fragments that start within the staleness. With more, a fast node would post
 * each one on time and then wait for it, and a slow node would never hear that it is behind. */
static uint32_t depth_for(const rumor_sync *sync, uint32_t fragments)
{
    uint64_t steps = 2 * (uint64_t)sync->every;
    uint64_t depth = ((sync->staleness + UINT64_C(1)) * fragments + steps - 1) / steps;
    return (uint32_t)RUMOR_MIN(depth, fragments);
}

static rumor_status build(rumor_exchange *self, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    self->depth = depth_for(kit->sync, self->count);
    /* One pass may mix as many as it takes snapshots of. */
    self->rack_count = RUMOR_MIN(2 * self->depth, self->count);
    self->fragments = RUMOR_NEW(&self->arena, model_fragment, self->count);
    self->passes = RUMOR_NEW(&self->arena, rumor_mix, self->rack_count);
    self->arrivals = RUMOR_NEW(&self->arena, arrival, self->rack_count);
    self->racks = RUMOR_NEW(&self->arena, rumor_rack, self->rack_count);
    if (!self->fragments || !self->passes || !self->arrivals || !self->racks) {
        return rumor_fail_memory(err, "the model's fragments");
    }
    size_t box_bytes = 0;
    for (uint32_t i = 0; i < self->count; i++) {
        model_fragment *fragment = &self->fragments[i];
        fragment->range = rumor_engine_cut(kit->optimizer, i, self->count);
        fragment->weight = 1;
        box_bytes = RUMOR_MAX(box_bytes, rumor_codec_bytes(kit->sync->wire, &fragment->range));
    }
    for (uint32_t i = 0; i < self->rack_count; i++) {
        RUMOR_TRY(rumor_rack_open(&self->racks[i], kit, i, self->rack_count, box_bytes, err));
    }
    return RUMOR_OK;
}

rumor_status rumor_exchange_create(const rumor_kit *kit, rumor_buffers *buffers, uint32_t fragments,
                                   rumor_exchange **out, rumor_error *err)
{
    *out = NULL;
    rumor_exchange *self = malloc(sizeof *self);
    if (!self) {
        return rumor_fail_memory(err, "the model's fragments");
    }
    *self = (rumor_exchange){.kit = kit, .buffers = buffers, .count = fragments};
    rumor_status status = build(self, err);
    if (status != RUMOR_OK) {
        rumor_exchange_destroy(self);
        return status;
    }
    *out = self;
    return RUMOR_OK;
}

void rumor_exchange_destroy(rumor_exchange *exchange)
{
    if (!exchange) {
        return;
    }
    for (uint32_t i = 0; exchange->racks && i < exchange->rack_count; i++) {
        rumor_rack_close(&exchange->racks[i]);
    }
    rumor_arena_free(&exchange->arena);
    free(exchange);
}

uint32_t rumor_exchange_depth(const rumor_exchange *exchange)
{
    return exchange->depth;
}

rumor_exchange_state rumor_exchange_get_state(const rumor_exchange *exchange)
{
    /* Each fragment has the same weight after the same round. */
    rumor_exchange_state state = {.weight = exchange->fragments[exchange->count - 1].weight};
    for (uint32_t i = 0; i < exchange->count; i++) {
        state.round_pending |= exchange->fragments[i].state != RUMOR_FRAGMENT_IDLE;
        state.listens |= exchange->fragments[i].listens;
    }
    return state;
}

static void tell_buffers(const rumor_exchange *self)
{
    rumor_buffers_set_listening(self->buffers, rumor_exchange_get_state(self).listens);
}

void rumor_exchange_set_state(rumor_exchange *exchange, rumor_exchange_state state)
{
    for (uint32_t i = 0; i < exchange->count; i++) {
        model_fragment *fragment = &exchange->fragments[i];
        fragment->weight = state.weight;
        fragment->state = state.round_pending ? RUMOR_FRAGMENT_DUE : RUMOR_FRAGMENT_IDLE;
        fragment->listens |= state.listens;
        fragment->pass = (rumor_mix){0};
    }
    exchange->listened_rounds = 0;
    tell_buffers(exchange);
}

void rumor_exchange_stop_listening(rumor_exchange *exchange)
{
    for (uint32_t i = 0; i < exchange->count; i++) {
        exchange->fragments[i].listens = false;
    }
    tell_buffers(exchange);
}

rumor_status rumor_exchange_begin_epoch(rumor_exchange *exchange, rumor_error *err)
{
    bool round_pending = rumor_exchange_get_state(exchange).round_pending;
    rumor_exchange_set_state(exchange,
                             (rumor_exchange_state){.weight = 1, .round_pending = round_pending});
    exchange->idle_rounds = 0;
    exchange->has_heard_training = false;
    const Rumor__V1__Assignment *assignment = assignment_of(exchange);
    size_t most_receives = 0;
    size_t most_edges = 0;
    for (size_t i = 0; i < assignment->n_rounds; i++) {
        const Rumor__V1__OwnRound *edges = assignment->rounds[i];
        most_receives = RUMOR_MAX(most_receives, edges->n_receives);
        most_edges = RUMOR_MAX(most_edges, edges->n_sends + edges->n_receives);
    }
    if (most_receives > RUMOR_MAX_INBOXES) {
        return rumor_fail(err, RUMOR_EXHAUSTED, "a round has %zu in-edges, and the limit is %d",
                          most_receives, RUMOR_MAX_INBOXES);
    }
    for (uint32_t i = 0; i < exchange->rack_count; i++) {
        RUMOR_TRY(rumor_rack_fit(&exchange->racks[i], most_edges, most_receives, err));
    }
    return most_edges > 0 ? rumor_buffers_begin_epoch(exchange->buffers, most_receives, err)
                          : RUMOR_OK;
}

rumor_fragment_state rumor_fragment_get_state(const rumor_exchange *exchange, uint32_t fragment)
{
    return exchange->fragments[fragment].state;
}

void rumor_fragment_make_due(rumor_exchange *exchange, uint32_t fragment)
{
    if (exchange->fragments[fragment].state == RUMOR_FRAGMENT_IDLE) {
        exchange->fragments[fragment].state = RUMOR_FRAGMENT_DUE;
    }
}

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

/* News reaches at least one more node in each period. */
static uint64_t rounds_to_reach_all(const rumor_exchange *self)
{
    const Rumor__V1__Assignment *assignment = assignment_of(self);
    return (uint64_t)assignment->nodes->size * assignment->n_rounds + 1;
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
    return fragment->was_idle && !self->has_heard_training && !fragment->listens;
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

rumor_status rumor_fragment_post(rumor_exchange *exchange, uint32_t fragment, bool node_is_idle,
                                 void *stream, rumor_error *err)
{
    const rumor_kit *kit = exchange->kit;
    model_fragment *own = &exchange->fragments[fragment];
    rumor_rack *rack = &exchange->racks[own->rack];
    own->age = 0;
    own->was_idle = node_is_idle;
    *rack->sent = (rumor_snapshot_header){
        .weight = own->weight,
        .step = rumor_channel_progress(kit->channel).step,
        .idle_rounds = node_is_idle ? exchange->idle_rounds : 0,
        .magnitude = rumor_guard_magnitude(kit->guard),
        .listens = own->listens,
    };
    if (has_any(own->load.edges)) {
        RUMOR_TRY(
            rumor_engine_read_magnitude(kit->optimizer, &rack->sent->magnitude.now, stream, err));
        RUMOR_TRY(rumor_buffers_snapshot(own->load.buffers, own->round, node_is_idle, stream, err));
    }
    RUMOR_TRY(rumor_rack_post(rack, &own->load, stream, err));
    move(own, RUMOR_FRAGMENT_DUE, RUMOR_FRAGMENT_IN_FLIGHT);
    return RUMOR_OK;
}

uint32_t rumor_fragment_age(const rumor_exchange *exchange, uint32_t fragment)
{
    return exchange->fragments[fragment].age;
}

bool rumor_fragment_is_pending(const rumor_exchange *exchange, uint32_t fragment)
{
    return rumor_rack_is_pending(&exchange->racks[exchange->fragments[fragment].rack]);
}

rumor_status rumor_exchange_agree(const rumor_exchange *exchange, double *values, size_t count,
                                  rumor_error *err)
{
    const rumor_kit *kit = exchange->kit;
    const Rumor__V1__Assignment *assignment = assignment_of(exchange);
    const Rumor__V1__Team *teams[] = {assignment->group, kit->sync->staleness > 1
                                                             ? assignment->replica
                                                             : rumor_gradients_replicators(kit)};
    rumor_reduce_part part = {.reduction = RUMOR_MAX_HOST_DOUBLES, .count = count};
    part.data = values;
    for (size_t i = 0; i < RUMOR_COUNT(teams); i++) {
        RUMOR_TRY(teams[i] ? rumor_channel_reduce(kit->channel, teams[i], &part, 1, NULL, err)
                           : RUMOR_OK);
    }
    return RUMOR_OK;
}

/* A node's ranks must leave out the same snapshots, whatever each was told. */
static rumor_status judge_arrival(rumor_exchange *self, const model_fragment *fragment,
                                  rumor_error *err)
{
    const rumor_rack *rack = &self->racks[fragment->rack];
    arrival *found = &self->arrivals[fragment->rack];
    size_t count = fragment->load.edges->n_receives;
    found->listens = fragment->listens;
    found->heard_step = 0;
    for (size_t i = 0; i < count; i++) {
        const rumor_snapshot_header *header = &rack->received[i];
        RUMOR_TRY(
            rumor_guard_compare(self->kit->guard, rack->sent->magnitude, header->magnitude, err));
        found->heard_step = RUMOR_MAX(found->heard_step, header->step);
        found->standings[i] = header->listens ? LISTENS : SPEAKS;
        if (rumor_magnitude_has_run_away(header->magnitude, rack->sent->magnitude)) {
            found->standings[i] = HAS_RUN_AWAY;
        }
    }
    size_t values = offsetof(arrival, standings) / sizeof(double) + count;
    return count > 0 ? rumor_exchange_agree(self, (double *)found, values, err) : RUMOR_OK;
}

rumor_status rumor_fragment_collect(rumor_exchange *exchange, uint32_t fragment, void *stream,
                                    rumor_error *err)
{
    model_fragment *own = &exchange->fragments[fragment];
    RUMOR_TRY(rumor_rack_collect(&exchange->racks[own->rack], &own->load, stream, err));
    RUMOR_TRY(judge_arrival(exchange, own, err));
    move(own, RUMOR_FRAGMENT_IN_FLIGHT, RUMOR_FRAGMENT_ARRIVED);
    return RUMOR_OK;
}

uint32_t rumor_fragment_heard_step(const rumor_exchange *exchange, uint32_t fragment)
{
    return (uint32_t)exchange->arrivals[exchange->fragments[fragment].rack].heard_step;
}

bool rumor_exchange_all_are_idle(const rumor_exchange *exchange)
{
    return exchange->idle_rounds > rounds_to_reach_all(exchange);
}
