#include "worker/exchange/exchange.h"

#include <assert.h>
#include <stdlib.h>

#include "common/macros.h"
#include "worker/codec/codec.h"
#include "worker/exchange/gradients.h"

/* The header, the snapshot and the buffers. */
enum { TRANSFERS_PER_EDGE = 3 };

/* Goes with every snapshot. */
typedef struct {
    double weight;
    uint32_t step;
    uint32_t idle_rounds; /* since anything from a training node reached the sender */
    rumor_magnitude magnitude;
} snapshot_header;

typedef struct {
    rumor_range range;
    rumor_fragment_state state;
    const Rumor__V1__OwnRound *edges; /* of the round that it was last posted in */
    rumor_ticket ticket;
    void *boxes[1 + RUMOR_MAX_INBOXES]; /* the outbox first */
    snapshot_header *sent;              /* pinned, since the device fills in the magnitude */
    snapshot_header received[RUMOR_MAX_INBOXES];
    double left_out[RUMOR_MAX_INBOXES]; /* 1 or 0 for each of those */
    rumor_decoding decoding;
} model_fragment;

struct rumor_exchange {
    const rumor_kit *kit;
    rumor_buffers *buffers; /* they go with the first fragment */
    bool may_use_flat;
    double weight;
    uint32_t mixed_fragments; /* of this round */
    uint32_t idle_rounds;
    rumor_transfer *transfers;
    uint32_t count;
    model_fragment fragments[];
};

static const Rumor__V1__Assignment *assignment_of(const rumor_exchange *self)
{
    return rumor_channel_assignment(self->kit->channel);
}

static const Rumor__V1__OwnRound *coming_edges(const rumor_exchange *self)
{
    static const Rumor__V1__OwnRound none = RUMOR__V1__OWN_ROUND__INIT;
    const Rumor__V1__Assignment *assignment = assignment_of(self);
    uint32_t round = rumor_channel_progress(self->kit->channel).round;
    return assignment->n_rounds ? assignment->rounds[round % assignment->n_rounds] : &none;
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

/* NULL for a box that needs memory of its own. */
static void *place_in_flat(const rumor_exchange *self, const model_fragment *fragment, size_t box)
{
    size_t bytes = rumor_codec_bytes(self->kit->sync->wire, &fragment->range);
    bool fits = bytes % 16 == 0 && (box + 1) * bytes <= fragment->range.count * sizeof(float);
    return self->may_use_flat && fits
               ? (char *)(self->kit->flat + fragment->range.begin) + box * bytes
               : NULL;
}

static rumor_status fit_boxes(rumor_exchange *self, model_fragment *fragment, size_t needed,
                              rumor_error *err)
{
    rumor_device *device = self->kit->device;
    size_t bytes = rumor_codec_bytes(self->kit->sync->wire, &fragment->range);
    for (size_t i = 0; i < RUMOR_COUNT(fragment->boxes); i++) {
        void **box = &fragment->boxes[i];
        void *place = place_in_flat(self, fragment, i);
        if (place) {
            *box = place;
        } else if (i >= needed && *box) {
            device->ops->release(device, *box);
            *box = NULL;
        } else if (i < needed && !*box) {
            RUMOR_TRY(device->ops->allocate(device, bytes, box, err));
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_exchange_create(const rumor_kit *kit, rumor_buffers *buffers, uint32_t fragments,
                                   rumor_exchange **out, rumor_error *err)
{
    *out = NULL;
    rumor_exchange *self = calloc(1, sizeof *self + fragments * sizeof(model_fragment));
    if (!self) {
        return rumor_fail_memory(err, "the model's fragments");
    }
    self->kit = kit;
    self->buffers = buffers;
    self->may_use_flat = !rumor_gradients_are_shared(kit) && kit->sync->outer_every == 0;
    self->weight = 1;
    self->count = fragments;
    rumor_status status = RUMOR_OK;
    for (uint32_t i = 0; status == RUMOR_OK && i < fragments; i++) {
        model_fragment *fragment = &self->fragments[i];
        fragment->range = rumor_engine_cut(kit->optimizer, i, fragments);
        status = kit->device->ops->allocate_pinned(kit->device, sizeof *fragment->sent,
                                                   (void **)&fragment->sent, err);
    }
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
    rumor_device *device = exchange->kit->device;
    for (uint32_t i = 0; i < exchange->count; i++) {
        (void)fit_boxes(exchange, &exchange->fragments[i], 0, NULL);
        device->ops->release_pinned(device, exchange->fragments[i].sent);
    }
    free(exchange->transfers);
    free(exchange);
}

rumor_exchange_state rumor_exchange_get_state(const rumor_exchange *exchange)
{
    bool round_pending = exchange->mixed_fragments > 0;
    for (uint32_t i = 0; i < exchange->count; i++) {
        round_pending |= exchange->fragments[i].state != RUMOR_FRAGMENT_IDLE;
    }
    return (rumor_exchange_state){exchange->weight, round_pending};
}

void rumor_exchange_set_state(rumor_exchange *exchange, rumor_exchange_state state)
{
    exchange->weight = state.weight;
    exchange->mixed_fragments = 0;
    for (uint32_t i = 0; i < exchange->count; i++) {
        exchange->fragments[i].state =
            state.round_pending ? RUMOR_FRAGMENT_DUE : RUMOR_FRAGMENT_IDLE;
    }
}

rumor_status rumor_exchange_begin_epoch(rumor_exchange *exchange, rumor_error *err)
{
    rumor_exchange_set_state(
        exchange, (rumor_exchange_state){1, rumor_exchange_get_state(exchange).round_pending});
    exchange->idle_rounds = 0;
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
    free(exchange->transfers);
    exchange->transfers = calloc(TRANSFERS_PER_EDGE * most_edges + 1, sizeof(rumor_transfer));
    if (!exchange->transfers) {
        return rumor_fail_memory(err, "a round's transfers");
    }
    for (uint32_t i = 0; i < exchange->count; i++) {
        RUMOR_TRY(fit_boxes(exchange, &exchange->fragments[i],
                            most_edges > 0 ? 1 + most_receives : 0, err));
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

rumor_mix rumor_fragment_begin_pass(rumor_exchange *exchange, uint32_t fragment)
{
    model_fragment *own = &exchange->fragments[fragment];
    return rumor_codec_begin(exchange->kit->sync->wire, &own->range, own->boxes[0]);
}

void rumor_fragment_add_snapshot(const rumor_exchange *exchange, rumor_mix *pass)
{
    if (has_any(coming_edges(exchange))) {
        rumor_codec_encode(pass);
    }
}

static rumor_buffers *buffers_of(const rumor_exchange *self, const model_fragment *fragment)
{
    return fragment == self->fragments ? self->buffers : NULL;
}

static void end_round(rumor_exchange *self, const model_fragment *last, double weight)
{
    uint32_t fewest = last->sent->idle_rounds;
    for (size_t i = 0; i < last->edges->n_receives; i++) {
        fewest = RUMOR_MIN(fewest, last->received[i].idle_rounds);
    }
    self->idle_rounds = fewest + 1;
    self->weight = weight;
    self->mixed_fragments = 0;
    if (has_any(last->edges)) {
        rumor_guard_settle(self->kit->guard, last->sent->magnitude.now, NULL);
    }
}

rumor_status rumor_fragment_add_mix(rumor_exchange *exchange, uint32_t fragment, rumor_mix *pass,
                                    void *stream, rumor_error *err)
{
    model_fragment *own = &exchange->fragments[fragment];
    const Rumor__V1__OwnRound *edges = own->edges;
    move(own, RUMOR_FRAGMENT_ARRIVED, RUMOR_FRAGMENT_IDLE);
    double weight = exchange->weight;
    double mixed_weight = weight;
    for (size_t i = 0; i < edges->n_sends; i++) {
        mixed_weight -= edges->sends[i]->weight * weight;
    }
    for (size_t i = 0; i < edges->n_receives; i++) {
        mixed_weight += edges->receives[i]->weight * own->received[i].weight;
    }
    /* A snapshot that is left out counts as this worker's own. */
    for (size_t i = 0; i < edges->n_receives; i++) {
        const snapshot_header *header = &own->received[i];
        if (own->left_out[i] == 0) {
            rumor_codec_decode(pass, &own->decoding, own->boxes[1 + i],
                               (float)(edges->receives[i]->weight * header->weight / mixed_weight));
            RUMOR_TRY(rumor_buffers_adopt(buffers_of(exchange, own), i, stream, err));
        }
    }
    pass->mixes = has_any(edges);
    pass->keep = (float)(weight / mixed_weight);
    if (++exchange->mixed_fragments == exchange->count) {
        end_round(exchange, own, mixed_weight);
    }
    return RUMOR_OK;
}

/* Each member of a group moves its own slice, so that an edge carries one copy of the model. */
static rumor_transfer *add_edge(const rumor_exchange *self, model_fragment *fragment,
                                rumor_transfer *next, uint32_t peer, bool is_send, size_t inbox)
{
    const Rumor__V1__Team *group = assignment_of(self)->group;
    rumor_slice slice =
        rumor_codec_slice(self->kit->sync->wire, &fragment->range, group->size, group->index);
    next[0] = (rumor_transfer){.peer = peer,
                               .is_send = is_send,
                               .on_host = true,
                               .data = is_send ? fragment->sent : &fragment->received[inbox],
                               .bytes = sizeof(snapshot_header)};
    next[1] =
        (rumor_transfer){.peer = peer,
                         .is_send = is_send,
                         .data = (char *)fragment->boxes[is_send ? 0 : 1 + inbox] + slice.offset,
                         .bytes = slice.bytes};
    return rumor_buffers_add_transfer(buffers_of(self, fragment), next + 2, peer, is_send, inbox);
}

static rumor_status send_along_edges(rumor_exchange *self, model_fragment *fragment,
                                     bool node_is_idle, void *stream, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    const Rumor__V1__OwnRound *edges = fragment->edges;
    RUMOR_TRY(
        rumor_engine_read_magnitude(kit->optimizer, &fragment->sent->magnitude.now, stream, err));
    RUMOR_TRY(rumor_buffers_snapshot(buffers_of(self, fragment), node_is_idle, stream, err));
    rumor_transfer *next = self->transfers;
    for (size_t i = 0; i < edges->n_sends; i++) {
        next = add_edge(self, fragment, next, edges->sends[i]->peer, true, 0);
    }
    for (size_t i = 0; i < edges->n_receives; i++) {
        next = add_edge(self, fragment, next, edges->receives[i]->peer, false, i);
    }
    RUMOR_TRY(rumor_channel_post(kit->channel, self->transfers, (size_t)(next - self->transfers),
                                 stream, &fragment->ticket, err));
    const rumor_wire *wire = kit->sync->wire;
    for (size_t i = 0; assignment_of(self)->group->size > 1 && i < edges->n_receives; i++) {
        RUMOR_TRY(rumor_channel_gather(kit->channel, fragment->boxes[1 + i],
                                       rumor_codec_blocks(wire, &fragment->range),
                                       wire->block_bytes, stream, &fragment->ticket, err));
    }
    return RUMOR_OK;
}

rumor_status rumor_fragment_post(rumor_exchange *exchange, uint32_t fragment, bool node_is_idle,
                                 void *stream, rumor_error *err)
{
    const rumor_kit *kit = exchange->kit;
    model_fragment *own = &exchange->fragments[fragment];
    own->edges = coming_edges(exchange);
    own->ticket = 0;
    *own->sent = (snapshot_header){
        .weight = exchange->weight,
        .step = rumor_channel_progress(kit->channel).step,
        .idle_rounds = node_is_idle ? exchange->idle_rounds : 0,
        .magnitude = rumor_guard_magnitude(kit->guard),
    };
    if (has_any(own->edges)) {
        RUMOR_TRY(send_along_edges(exchange, own, node_is_idle, stream, err));
    }
    move(own, RUMOR_FRAGMENT_DUE, RUMOR_FRAGMENT_IN_FLIGHT);
    return RUMOR_OK;
}

bool rumor_fragment_is_pending(const rumor_exchange *exchange, uint32_t fragment)
{
    return rumor_channel_is_pending(exchange->kit->channel, exchange->fragments[fragment].ticket);
}

/* Ranks that hold the same tensors must leave out the same snapshots, whatever each was told. */
static rumor_status choose_snapshots(const rumor_exchange *self, model_fragment *fragment,
                                     rumor_error *err)
{
    size_t count = fragment->edges->n_receives;
    for (size_t i = 0; i < count; i++) {
        fragment->left_out[i] = rumor_magnitude_has_run_away(fragment->received[i].magnitude,
                                                             fragment->sent->magnitude);
    }
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, fragment->left_out, count};
    const Rumor__V1__Team *teams[] = {assignment_of(self)->group,
                                      rumor_gradients_replicators(self->kit)};
    for (size_t i = 0; count > 0 && i < RUMOR_COUNT(teams); i++) {
        RUMOR_TRY(teams[i] ? rumor_channel_reduce(self->kit->channel, teams[i], &part, 1, NULL, err)
                           : RUMOR_OK);
    }
    return RUMOR_OK;
}

rumor_status rumor_fragment_collect(rumor_exchange *exchange, uint32_t fragment, rumor_error *err)
{
    const rumor_kit *kit = exchange->kit;
    model_fragment *own = &exchange->fragments[fragment];
    RUMOR_TRY(rumor_channel_wait(kit->channel, own->ticket, err));
    for (size_t i = 0; i < own->edges->n_receives; i++) {
        RUMOR_TRY(
            rumor_guard_compare(kit->guard, own->sent->magnitude, own->received[i].magnitude, err));
    }
    RUMOR_TRY(choose_snapshots(exchange, own, err));
    move(own, RUMOR_FRAGMENT_IN_FLIGHT, RUMOR_FRAGMENT_ARRIVED);
    return RUMOR_OK;
}

uint32_t rumor_fragment_heard_step(const rumor_exchange *exchange, uint32_t fragment)
{
    const model_fragment *own = &exchange->fragments[fragment];
    uint32_t step = 0;
    for (size_t i = 0; i < own->edges->n_receives; i++) {
        step = RUMOR_MAX(step, own->received[i].step);
    }
    return step;
}

bool rumor_exchange_all_are_idle(const rumor_exchange *exchange)
{
    /* News of a training node reaches at least one more node in each period. */
    const Rumor__V1__Assignment *assignment = assignment_of(exchange);
    return exchange->idle_rounds > (uint64_t)assignment->nodes->size * assignment->n_rounds + 1;
}
