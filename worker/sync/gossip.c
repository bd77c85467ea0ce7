/* Gossip rounds: snapshots out, snapshots in, and the push-sum weights that go with them. */
#include "common/dtype.h"
#include "common/macros.h"
#include "common/split.h"
#include "worker/sync/worker.h"

/* The header, the snapshot and the buffers. */
enum { TRANSFERS_PER_EDGE = 3 };

static const Rumor__V1__OwnRound *round_at(const rumor_worker *worker, uint32_t round)
{
    static const Rumor__V1__OwnRound empty = RUMOR__V1__OWN_ROUND__INIT;
    const Rumor__V1__Assignment *assignment = worker->epoch.assignment;
    return assignment->n_rounds ? assignment->rounds[round % assignment->n_rounds] : &empty;
}

static bool has_edges(const Rumor__V1__OwnRound *round)
{
    return round->n_sends + round->n_receives > 0;
}

static size_t box_bytes(const rumor_worker *worker)
{
    return worker->state.layout->flat_count * rumor_dtype_size(worker->method.wire);
}

/* Box 0 is the outbox. NULL for one that needs memory of its own. */
static void *place_in_flat(const rumor_worker *worker, size_t box)
{
    bool flat_is_idle = !worker->tallies.present && worker->method.outer_every == 0;
    return flat_is_idle && (box + 1) * rumor_dtype_size(worker->method.wire) <= sizeof(float)
               ? (char *)worker->flat + box * box_bytes(worker)
               : NULL;
}

static rumor_status fit_box(rumor_worker *worker, size_t index, bool is_needed, rumor_error *err)
{
    rumor_device *device = &worker->device;
    void **box = index == 0 ? &worker->gossip.outbox : &worker->gossip.inboxes[index - 1];
    if (place_in_flat(worker, index)) {
        *box = place_in_flat(worker, index);
    } else if (!is_needed) {
        device->ops->release(device, *box);
        *box = NULL;
    }
    return is_needed && !*box ? device->ops->allocate(device, box_bytes(worker), box, err)
                              : RUMOR_OK;
}

rumor_status rumor_gossip_begin_epoch(rumor_worker *worker, rumor_error *err)
{
    rumor_gossip *gossip = &worker->gossip;
    gossip->in_flight = false;
    gossip->idle_rounds = 0;
    const Rumor__V1__Assignment *assignment = worker->epoch.assignment;
    size_t most_receives = 0;
    size_t most_edges = 0;
    for (size_t i = 0; i < assignment->n_rounds; i++) {
        const Rumor__V1__OwnRound *round = assignment->rounds[i];
        most_receives = RUMOR_MAX(most_receives, round->n_receives);
        most_edges = RUMOR_MAX(most_edges, round->n_sends + round->n_receives);
    }
    if (most_receives > RUMOR_MAX_INBOXES) {
        return rumor_fail(err, RUMOR_EXHAUSTED, "a round has %zu in-edges, and the limit is %d",
                          most_receives, RUMOR_MAX_INBOXES);
    }
    gossip->transfers =
        RUMOR_NEW(&worker->epoch.arena, rumor_transfer, TRANSFERS_PER_EDGE * most_edges);
    if (!gossip->transfers) {
        return rumor_fail_memory(err, "a round's transfers");
    }
    for (size_t i = 0; i < RUMOR_MAX_INBOXES; i++) {
        RUMOR_TRY(fit_box(worker, 1 + i, i < most_receives, err));
    }
    rumor_device *device = &worker->device;
    if (!gossip->sent) {
        RUMOR_TRY(device->ops->allocate_pinned(device, sizeof *gossip->sent, (void **)&gossip->sent,
                                               err));
    }
    if (most_edges > 0) {
        RUMOR_TRY(rumor_buffers_begin_epoch(worker, most_receives, err));
    }
    return fit_box(worker, 0, most_edges > 0, err);
}

void rumor_gossip_free(rumor_worker *worker)
{
    for (size_t box = 0; worker->flat && box <= RUMOR_MAX_INBOXES; box++) {
        (void)fit_box(worker, box, false, NULL);
    }
    worker->device.ops->release_pinned(&worker->device, worker->gossip.sent);
}

rumor_mix rumor_gossip_pass(rumor_worker *worker)
{
    rumor_gossip *gossip = &worker->gossip;
    return (rumor_mix){.wire = worker->method.wire,
                       .outbox = gossip->outbox,
                       .keep = 1,
                       .inboxes = gossip->sound,
                       .shares = gossip->shares};
}

void rumor_gossip_add_snapshot(const rumor_worker *worker, rumor_mix *pass)
{
    pass->snapshots = has_edges(round_at(worker, worker->state.progress.round));
}

static void count_idle_round(rumor_worker *worker, const Rumor__V1__OwnRound *round)
{
    rumor_gossip *gossip = &worker->gossip;
    uint32_t fewest = gossip->sent->idle_rounds;
    for (size_t i = 0; i < round->n_receives; i++) {
        fewest = RUMOR_MIN(fewest, gossip->received[i].idle_rounds);
    }
    gossip->idle_rounds = fewest + 1;
    /* News of a training node reaches at least one more node in each period. */
    const Rumor__V1__Assignment *assignment = worker->epoch.assignment;
    worker->epoch.job_is_idle = fewest > (uint64_t)assignment->nodes->size * assignment->n_rounds &&
                                worker->method.outer_every == 0;
}

/* Ranks that hold the same tensors must leave out the same snapshots, whatever each was told. */
static rumor_status choose_snapshots(rumor_worker *worker, rumor_error *err)
{
    rumor_gossip *gossip = &worker->gossip;
    size_t count = round_at(worker, worker->state.progress.round)->n_receives;
    for (size_t i = 0; i < count; i++) {
        gossip->left_out[i] = rumor_magnitude_has_run_away(gossip->received[i].magnitude,
                                                           gossip->sent->magnitude.now);
    }
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, gossip->left_out, count};
    const Rumor__V1__Team *teams[] = {worker->epoch.assignment->group,
                                      rumor_gradients_replicators(worker)};
    for (size_t i = 0; count > 0 && i < RUMOR_COUNT(teams); i++) {
        RUMOR_TRY(teams[i] ? rumor_sync_reduce(worker, teams[i], &part, 1, NULL, err) : RUMOR_OK);
    }
    return RUMOR_OK;
}

rumor_status rumor_gossip_collect(rumor_worker *worker, rumor_error *err)
{
    const rumor_gossip *gossip = &worker->gossip;
    RUMOR_TRY(rumor_sync_wait(worker, gossip->ticket, err));
    rumor_magnitude own = gossip->sent->magnitude;
    for (size_t i = 0; i < round_at(worker, worker->state.progress.round)->n_receives; i++) {
        float theirs = gossip->received[i].magnitude.now;
        if (rumor_magnitude_has_run_away(own, theirs)) {
            return rumor_guard_give_up(worker, own, theirs, err);
        }
    }
    return choose_snapshots(worker, err);
}

rumor_status rumor_gossip_add_mix(rumor_worker *worker, rumor_mix *pass, void *stream,
                                  rumor_error *err)
{
    rumor_gossip *gossip = &worker->gossip;
    const Rumor__V1__OwnRound *round = round_at(worker, worker->state.progress.round - 1);
    double weight = worker->state.weight;
    double mixed_weight = weight;
    for (size_t i = 0; i < round->n_sends; i++) {
        mixed_weight -= round->sends[i]->weight * weight;
    }
    for (size_t i = 0; i < round->n_receives; i++) {
        mixed_weight += round->receives[i]->weight * gossip->received[i].weight;
    }
    /* A snapshot that is left out counts as this worker's own. */
    for (size_t i = 0; i < round->n_receives; i++) {
        const rumor_round_header *header = &gossip->received[i];
        if (gossip->left_out[i] == 0) {
            gossip->sound[pass->inbox_count] = gossip->inboxes[i];
            gossip->shares[pass->inbox_count++] =
                (float)(round->receives[i]->weight * header->weight / mixed_weight);
            RUMOR_TRY(rumor_buffers_adopt(worker, i, stream, err));
        }
    }
    pass->mixes = has_edges(round);
    if (pass->mixes) {
        worker->magnitude.now = gossip->sent->magnitude.now;
        rumor_magnitude_settle(&worker->magnitude);
    }
    pass->keep = (float)(weight / mixed_weight);
    worker->state.weight = mixed_weight;
    worker->state.round_pending = false;
    gossip->in_flight = false;
    count_idle_round(worker, round);
    return RUMOR_OK;
}

uint32_t rumor_gossip_heard_step(const rumor_worker *worker)
{
    uint32_t step = 0;
    for (size_t i = 0; i < round_at(worker, worker->state.progress.round)->n_receives; i++) {
        step = RUMOR_MAX(step, worker->gossip.received[i].step);
    }
    return step;
}

/* Each member of a group moves its own slice, so that an edge carries one copy of the model. */
static rumor_transfer *add_edge(const rumor_worker *worker, rumor_transfer *next, uint32_t peer,
                                bool is_send, rumor_round_header *header, void *box)
{
    const Rumor__V1__Team *group = worker->epoch.assignment->group;
    size_t count = worker->state.layout->flat_count;
    size_t element_bytes = rumor_dtype_size(worker->method.wire);
    next[0] = (rumor_transfer){
        .peer = peer, .is_send = is_send, .on_host = true, .data = header, .bytes = sizeof *header};
    next[1] = (rumor_transfer){
        .peer = peer,
        .is_send = is_send,
        .data = (char *)box + rumor_split_begin(count, group->size, group->index) * element_bytes,
        .bytes = rumor_split_count(count, group->size, group->index) * element_bytes};
    return next + 2;
}

rumor_status rumor_gossip_post(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_gossip *gossip = &worker->gossip;
    const Rumor__V1__OwnRound *round = round_at(worker, worker->state.progress.round);
    *gossip->sent = (rumor_round_header){
        .weight = worker->state.weight,
        .step = worker->state.progress.step,
        .idle_rounds = worker->epoch.node_is_idle ? gossip->idle_rounds : 0,
        .magnitude.usual = worker->magnitude.usual,
    };
    if (has_edges(round)) {
        RUMOR_TRY(rumor_engine_read_magnitude(worker->state.optimizer, &gossip->sent->magnitude.now,
                                              stream, err));
        RUMOR_TRY(rumor_buffers_snapshot(worker, stream, err));
    }
    rumor_transfer *next = gossip->transfers;
    for (size_t i = 0; i < round->n_sends; i++) {
        next = add_edge(worker, next, round->sends[i]->peer, true, gossip->sent, gossip->outbox);
        next = rumor_buffers_add_transfer(worker, next, round->sends[i]->peer, true, 0);
    }
    for (size_t i = 0; i < round->n_receives; i++) {
        next = add_edge(worker, next, round->receives[i]->peer, false, &gossip->received[i],
                        gossip->inboxes[i]);
        next = rumor_buffers_add_transfer(worker, next, round->receives[i]->peer, false, i);
    }
    gossip->ticket = 0;
    if (has_edges(round)) {
        RUMOR_TRY(rumor_sync_post(worker, gossip->transfers, (size_t)(next - gossip->transfers),
                                  stream, &gossip->ticket, err));
    }
    const Rumor__V1__Team *group = worker->epoch.assignment->group;
    for (size_t i = 0; group->size > 1 && i < round->n_receives; i++) {
        RUMOR_TRY(rumor_sync_gather(worker, gossip->inboxes[i],
                                    rumor_dtype_size(worker->method.wire), stream, &gossip->ticket,
                                    err));
    }
    gossip->in_flight = true;
    gossip->steps_in_flight = 0;
    return RUMOR_OK;
}

rumor_status rumor_gossip_complete(rumor_worker *worker, bool snapshot_is_current, void *stream,
                                   rumor_error *err)
{
    RUMOR_TRY(rumor_gossip_collect(worker, err));
    rumor_progress progress = worker->state.progress;
    progress.round++;
    RUMOR_TRY(rumor_sync_commit(worker, progress, err));
    rumor_mix pass = rumor_gossip_pass(worker);
    RUMOR_TRY(rumor_gossip_add_mix(worker, &pass, stream, err));
    pass.snapshot_is_current = snapshot_is_current;
    return pass.mixes ? rumor_engine_apply(worker->state.optimizer, NULL, &pass, stream, err)
                      : RUMOR_OK;
}
