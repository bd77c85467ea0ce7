#include "worker/exchange/exchange.h"

#include <stdlib.h>

#include "common/macros.h"
#include "worker/exchange/fragments.h"
#include "worker/exchange/gradients.h"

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
