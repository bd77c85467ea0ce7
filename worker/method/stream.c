/* `stream`: each step offers the node's change in one fragment, and the nodes' mean change later
 * moves an anchor that all share. The means are taken on a thread of their own; see stream/.
 *
 * The weights minus the anchor are what a node has yet to share. So its state is whole at any
 * moment, and a checkpoint or a copy needs nothing of the fragments in flight. */
#include <math.h>

#include "common/clock.h"
#include "common/macros.h"
#include "common/team.h"
#include "worker/exchange/gradients.h"
#include "worker/feed/donor.h"
#include "worker/method/stream/internal.h"

enum {
    /* The means that are kept for a slow node take at most this many bytes a weight. */
    MOST_LAG_BYTES = 8,
    LEAST_LAG = 2,
};
/* An outer momentum b lengthens every update by 1 / (1 - b). Local updates are shortened by as
 * much, down to this, so that nodes drift apart less and a rate that suits all-reduce still suits.
 */
static const double LEAST_LOCAL_SCALE = 0.5;
/* By how much a step's advance moves the mean from which the node's weight comes. */
static const double ADVANCE_GAIN = 0.25;

/* Ranks of one replica must skip the same steps and offer the same flights, so they skip none. */
static bool is_patient(const rumor_kit *kit)
{
    return kit->sync->staleness <= 1 || kit->sync->is_sharded;
}

/* Those that are patient offer at every step, or the stages of two pipelines could wait for each
 * other. So they wait until there is room for that. */
static uint32_t staleness_of(const rumor_kit *kit)
{
    uint32_t room = RUMOR_MIN(kit->sync->every, RUMOR_MOST_IN_FLIGHT);
    return is_patient(kit) ? RUMOR_MIN(kit->sync->staleness, room) : kit->sync->staleness;
}

static rumor_status create(rumor_turn *turn, rumor_error *err)
{
    rumor_stream *self = turn->state;
    const rumor_kit *kit = turn->kit;
    self->histories = RUMOR_NEW(&self->arena, rumor_change_history, kit->sync->every);
    if (!self->histories || !rumor_cut_plan(kit, &self->arena, &self->cut)) {
        return rumor_fail_memory(err, "the model's fragments");
    }
    self->advances[0] = self->advances[1] = 1;
    self->mean_advance = 1;
    bool needs_boxes = !kit->device->is_host || kit->sync->shares_gradients;
    return needs_boxes ? kit->device->ops->allocate(kit->device, 2 * self->cut.most_bytes,
                                                    (void **)&self->boxes, err)
                       : RUMOR_OK;
}

static void stop(rumor_turn *turn)
{
    rumor_courier_stop(((rumor_stream *)turn->state)->courier);
}

static void drop_flights(rumor_turn *turn)
{
    rumor_stream *self = turn->state;
    rumor_courier_destroy(self->courier);
    self->courier = NULL;
    self->epoch = 0;
    for (uint32_t i = 0; i < RUMOR_FLIGHT_SLOTS; i++) {
        rumor_stream_take_back(self, i);
    }
}

static void destroy(rumor_turn *turn)
{
    rumor_stream *self = turn->state;
    drop_flights(turn);
    rumor_stream_free_offers(turn);
    turn->kit->device->ops->release(turn->kit->device, self->boxes);
    rumor_arena_free(&self->arena);
}

static rumor_status enter_epoch(rumor_turn *turn, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(turn->kit->channel);
    stop(turn);
    if (assignment->mixes && assignment->purpose == RUMOR__V1__PURPOSE__PURPOSE_TRAIN) {
        if (assignment->nodes->n_members != assignment->nodes->size) {
            return rumor_fail(err, RUMOR_INVALID,
                              "'stream' averages at most %d nodes, not %u; set sync.group, or use "
                              "'gossip'",
                              RUMOR_MOST_MESHED, assignment->nodes->size);
        }
        RUMOR_TRY(rumor_stream_catch_up(turn, err));
    }
    drop_flights(turn);
    return RUMOR_OK;
}

/* Each shard is mended by itself after a fault, so those that hold the same tensors may have come
 * out of it with other weights, or at another fragment. */
static rumor_status align_replicators(rumor_turn *turn, const Rumor__V1__Team *team,
                                      rumor_error *err)
{
    const rumor_kit *kit = turn->kit;
    for (size_t i = 0; i < kit->layout->section_count; i++) {
        const rumor_range *range = &kit->layout->sections[i].range;
        if (!kit->layout->sections[i].replicated) {
            continue;
        }
        rumor_reduce_part part = rumor_kit_flat_part(kit, range);
        RUMOR_TRY(kit->device->ops->zero(kit->device, part.data, part.count * sizeof(float),
                                         turn->stream, err));
        RUMOR_TRY(team->index == 0
                      ? rumor_engine_export(kit->optimizer, range, kit->flat, 1, turn->stream, err)
                      : RUMOR_OK);
        RUMOR_TRY(rumor_channel_reduce(kit->channel, team, &part, 1, turn->stream, err));
        RUMOR_TRY(rumor_engine_import(kit->optimizer, range, kit->flat, 1, turn->stream, err));
    }
    rumor_progress progress = rumor_channel_progress(kit->channel);
    double landed = progress.outer_steps;
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, &landed, 1};
    RUMOR_TRY(rumor_channel_reduce(kit->channel, team, &part, 1, turn->stream, err));
    if (kit->donor && landed != progress.outer_steps) {
        rumor_donor_note_gap(kit->donor);
    }
    progress.outer_steps = (uint32_t)landed;
    return rumor_channel_commit(kit->channel, progress, err);
}

static rumor_pace pace_of(const rumor_turn *turn)
{
    const rumor_stream *self = turn->state;
    return (rumor_pace){.is_idle = turn->node_is_idle,
                        .weight = 1 / self->mean_advance,
                        .step_seconds = fmin(self->work_seconds[0], self->work_seconds[1]),
                        .magnitude = rumor_guard_magnitude(turn->kit->guard)};
}

static uint32_t most_lag(const rumor_turn *turn)
{
    const rumor_stream *self = turn->state;
    size_t fit = MOST_LAG_BYTES * turn->kit->layout->flat_count / (self->cut.most_bytes + 1) + 1;
    size_t lag = RUMOR_MIN(fit, 2 * (size_t)turn->kit->sync->staleness);
    return (uint32_t)RUMOR_MIN(RUMOR_MAX(lag, LEAST_LAG), RUMOR_MOST_LAG);
}

static rumor_status begin_epoch(rumor_turn *turn, rumor_error *err)
{
    rumor_stream *self = turn->state;
    const rumor_kit *kit = turn->kit;
    /* Another method's checkpoint may have a round pending. */
    rumor_exchange_set_state(turn->exchange, (rumor_exchange_state){.weight = 1});
    /* A healed node starts at the anchor, so it has no old weights to keep from the others. */
    rumor_exchange_stop_listening(turn->exchange);
    const Rumor__V1__Team *replicators = rumor_gradients_replicators(kit);
    RUMOR_TRY(replicators ? align_replicators(turn, replicators, err) : RUMOR_OK);
    self->epoch = rumor_channel_epoch(kit->channel);
    self->arrived = rumor_stream_landed(turn);
    self->left_seconds = rumor_now_seconds();
    rumor_courier_options options = {.cut = &self->cut,
                                     .channel = kit->channel,
                                     .first_flight = self->arrived,
                                     .most_lag = most_lag(turn),
                                     .is_patient = is_patient(kit),
                                     .pace = pace_of(turn)};
    /* Shards that hold the same tensors must apply the same outer step, and each flies alone. */
    options.finds_leaps = !replicators;
    return rumor_stream_speaks(turn) ? rumor_courier_start(&options, &self->courier, err)
                                     : RUMOR_OK;
}

/* The flight after the last one that this node offered at least so many steps ago. */
static uint32_t due_after(const rumor_turn *turn, uint32_t steps)
{
    const rumor_stream *self = turn->state;
    uint32_t landed = rumor_stream_landed(turn);
    uint32_t due = landed;
    for (uint32_t number = landed; number < landed + RUMOR_FLIGHT_SLOTS; number++) {
        const rumor_offer *offer = self->offers[number % RUMOR_FLIGHT_SLOTS];
        due = offer && self->steps_taken - offer->steps_taken >= steps ? number + 1 : due;
    }
    return due;
}

/* A caller that ran ahead of its GPU would settle what lands many steps before it is needed. */
static rumor_status await_device(rumor_turn *turn, rumor_error *err)
{
    rumor_channel *channel = turn->kit->channel;
    rumor_ticket ticket = 0;
    if (turn->kit->device->is_host || turn->kit->sync->staleness <= 1) {
        return rumor_channel_mark_stream(channel, turn->stream, err);
    }
    RUMOR_TRY(rumor_channel_post_unconfirmed(channel, NULL, 0, turn->stream, &ticket, err));
    return rumor_channel_wait(channel, ticket, err);
}

static rumor_status before_step(rumor_turn *turn, rumor_progress *next, rumor_error *err)
{
    rumor_stream *self = turn->state;
    const rumor_kit *kit = turn->kit;
    RUMOR_TRY(await_device(turn, err));
    uint32_t slot = self->steps_taken++ % 2;
    self->work_seconds[slot] = rumor_now_seconds() - self->left_seconds;
    if (self->steps_taken == 1) {
        self->work_seconds[1] = self->work_seconds[0];
    }
    uint32_t heard_step = 0;
    RUMOR_TRY(
        rumor_stream_land_arrivals(turn, due_after(turn, staleness_of(kit)), &heard_step, err));
    *next = rumor_channel_progress(kit->channel);
    heard_step = rumor_channel_jump_target(kit->channel, heard_step);
    bool jumps = !is_patient(kit) && heard_step > next->step;
    self->advances[slot] = jumps ? heard_step - next->step : 1;
    self->mean_advance += ADVANCE_GAIN * (self->advances[slot] - self->mean_advance);
    next->step += self->advances[slot];
    return RUMOR_OK;
}

/* A node that is lastingly slow offers ahead for the steps that it will skip. Otherwise it might
 * always meet the same fragments, and never share the rest. */
static rumor_status offer(rumor_turn *turn, rumor_error *err)
{
    const rumor_stream *self = turn->state;
    uint32_t count = RUMOR_MIN(self->advances[0], self->advances[1]);
    rumor_courier_tell(self->courier, pace_of(turn));
    return rumor_stream_offer(turn, RUMOR_MIN(count, most_lag(turn)), is_patient(turn->kit), err);
}

static rumor_status land_own(rumor_turn *turn, rumor_error *err)
{
    uint32_t heard_step = 0;
    return rumor_stream_land_arrivals(turn, due_after(turn, 0), &heard_step, err);
}

static double update_scale(const rumor_sync *sync)
{
    return fmax(1 - sync->outer.momentum, LEAST_LOCAL_SCALE);
}

static rumor_status step(rumor_turn *turn, const rumor_update *update, rumor_error *err)
{
    rumor_stream *self = turn->state;
    const rumor_kit *kit = turn->kit;
    rumor_update local = *update;
    local.probes = true;
    local.delta_scale *= update_scale(kit->sync);
    RUMOR_TRY(rumor_engine_apply(kit->optimizer, &local, NULL, 0, turn->stream, err));
    if (!rumor_channel_is_open(kit->channel)) {
        return RUMOR_OK;
    }
    RUMOR_TRY(self->courier ? offer(turn, err) : RUMOR_OK);
    RUMOR_TRY(kit->sync->staleness == 0 ? land_own(turn, err) : RUMOR_OK);
    turn->disagreement = rumor_spread_disagreement(
        &self->spread, rumor_channel_assignment(kit->channel)->nodes->size);
    self->left_seconds = rumor_now_seconds();
    return RUMOR_OK;
}

static rumor_status drain(rumor_turn *turn, rumor_error *err)
{
    const rumor_stream *self = turn->state;
    if (self->courier) {
        rumor_courier_tell(self->courier, pace_of(turn));
    }
    return land_own(turn, err);
}

/* The courier serves the others by itself, so this only follows the anchor. */
static rumor_status start_round(rumor_turn *turn, rumor_error *err)
{
    uint32_t heard_step = 0;
    RUMOR_TRY(rumor_stream_land_arrivals(turn, rumor_stream_landed(turn) + 1, &heard_step, err));
    return rumor_guard_measure(turn->kit->guard, turn->stream, err);
}

const rumor_method rumor_method_stream = {
    .state_bytes = sizeof(rumor_stream),
    .update_scale = update_scale,
    .create = create,
    .destroy = destroy,
    .stop = stop,
    .enter_epoch = enter_epoch,
    .begin_epoch = begin_epoch,
    .before_step = before_step,
    .step = step,
    .start_round = start_round,
    .drain = drain,
};
