/* `gossip`: each node mixes with the peers of the round. The update, the mixes and the next
 * snapshots are one pass, and they travel while the caller computes.
 *
 * All nodes post and mix the same fragments in the same order. A fragment's *number* in that order
 * is its round times the fragments in a round, plus its index. One more falls due at each *beat*,
 * of which `every` steps have as many as there are fragments. */
#include "common/macros.h"
#include "worker/method/mean_round.h"

typedef struct {
    /* Numbers. Those from `oldest` up to `next` are under way. */
    uint64_t oldest;
    uint64_t next;
    uint64_t beat;   /* the last that was counted */
    uint32_t owed;   /* beats for which nothing has been posted yet */
    uint32_t waited; /* beats of a round that is an exact mean, which comes at its last */
} gossip;

static uint32_t count_fragments(const rumor_sync *sync)
{
    return sync->fragments;
}

static uint32_t index_of(const rumor_turn *turn, uint64_t number)
{
    return (uint32_t)(number % turn->kit->sync->fragments);
}

static uint32_t round_of(const rumor_turn *turn, uint64_t number)
{
    return (uint32_t)(number / turn->kit->sync->fragments);
}

static bool ends_round(const rumor_turn *turn, uint64_t number)
{
    return index_of(turn, number + 1) == 0;
}

static bool is_exact(const rumor_turn *turn, uint64_t number)
{
    return rumor_round_is_exact_outer(turn->kit->sync, round_of(turn, number));
}

static uint64_t beats_so_far(const rumor_turn *turn)
{
    const rumor_sync *sync = turn->kit->sync;
    return (uint64_t)rumor_channel_progress(turn->kit->channel).step * sync->fragments /
           sync->every;
}

static void go_on_from(rumor_turn *turn, uint32_t index)
{
    gossip *self = turn->state;
    uint64_t round = rumor_channel_progress(turn->kit->channel).round;
    self->oldest = self->next = round * turn->kit->sync->fragments + index;
    self->waited = 0;
}

/* The step says which fragment is next, since all members have agreed on it. Starting the round
 * over would starve its last fragments where epochs are short. */
static rumor_status begin_epoch(rumor_turn *turn, rumor_error *err)
{
    (void)err;
    gossip *self = turn->state;
    rumor_exchange_state state = rumor_exchange_get_state(turn->exchange);
    self->beat = beats_so_far(turn);
    self->owed = 0;
    go_on_from(turn, index_of(turn, self->beat + turn->kit->sync->fragments - state.round_pending));
    rumor_exchange_set_state(turn->exchange, (rumor_exchange_state){.weight = state.weight});
    if (state.round_pending) {
        rumor_fragment_make_due(turn->exchange, index_of(turn, self->next));
    }
    return RUMOR_OK;
}

/* Add what has arrived to the coming pass. */
static rumor_status add_mixes(rumor_turn *turn, bool is_untouched, rumor_error *err)
{
    gossip *self = turn->state;
    for (; self->oldest < self->next; self->oldest++) {
        uint32_t index = index_of(turn, self->oldest);
        if (rumor_fragment_get_state(turn->exchange, index) != RUMOR_FRAGMENT_ARRIVED) {
            break;
        }
        RUMOR_TRY(rumor_fragment_add_mix(turn->exchange, index, is_untouched, turn->stream, err));
        /* An exact outer step needs everyone, and finds out for itself. */
        turn->job_is_idle =
            !turn->kit->sync->shares_anchor && rumor_exchange_all_are_idle(turn->exchange);
    }
    return RUMOR_OK;
}

/* Wait for each fragment in flight, and mix it in a pass of its own. */
static rumor_status complete(rumor_turn *turn, bool is_untouched, rumor_error *err)
{
    const gossip *self = turn->state;
    rumor_channel *channel = turn->kit->channel;
    for (uint64_t number = self->oldest; number < self->next; number++) {
        RUMOR_TRY(
            rumor_fragment_collect(turn->exchange, index_of(turn, number), turn->stream, err));
        rumor_progress progress = rumor_channel_progress(channel);
        progress.round += ends_round(turn, number);
        RUMOR_TRY(rumor_channel_commit(channel, progress, err));
        RUMOR_TRY(add_mixes(turn, is_untouched, err));
        RUMOR_TRY(rumor_exchange_apply(turn->exchange, NULL, turn->stream, err));
    }
    return RUMOR_OK;
}

static rumor_status approach_exact_mean(rumor_turn *turn, rumor_error *err)
{
    gossip *self = turn->state;
    for (; self->owed > 0 && !ends_round(turn, self->next + self->waited); self->owed--) {
        self->waited++;
    }
    if (self->owed == 0 || self->oldest < self->next) {
        return RUMOR_OK;
    }
    self->owed--;
    RUMOR_TRY(rumor_round_take_mean(turn, err));
    go_on_from(turn, 0);
    return RUMOR_OK;
}

/* Run a pass, which takes the snapshots that are owed and have room, and then post those. */
static rumor_status apply_and_post(rumor_turn *turn, const rumor_update *update, rumor_error *err)
{
    gossip *self = turn->state;
    rumor_exchange *exchange = turn->exchange;
    uint64_t end = self->next;
    for (; self->owed > 0 && end - self->oldest < rumor_exchange_depth(exchange) &&
           !is_exact(turn, end);
         end++, self->owed--) {
        rumor_fragment_add_snapshot(exchange, index_of(turn, end), round_of(turn, end));
    }
    RUMOR_TRY(rumor_exchange_apply(exchange, update, turn->stream, err));
    for (; self->next < end; self->next++) {
        RUMOR_TRY(rumor_fragment_post(exchange, index_of(turn, self->next), turn->node_is_idle,
                                      turn->stream, err));
    }
    if (turn->kit->sync->staleness == 0) {
        RUMOR_TRY(complete(turn, true, err));
    }
    return is_exact(turn, self->next) ? approach_exact_mean(turn, err) : RUMOR_OK;
}

/* How many of the fragments in flight this step mixes: those that it may not run ahead of, and
 * those that have reached every rank of the node. */
static rumor_status count_ready(rumor_turn *turn, uint64_t *count, rumor_error *err)
{
    const gossip *self = turn->state;
    uint64_t end = self->oldest;
    while (end < self->next && rumor_fragment_age(turn->exchange, index_of(turn, end)) + 1 >=
                                   turn->kit->sync->staleness) {
        end++;
    }
    bool has_choice = end < self->next;
    while (end < self->next && !rumor_fragment_is_pending(turn->exchange, index_of(turn, end))) {
        end++;
    }
    double pending = (double)(self->next - end);
    RUMOR_TRY(has_choice ? rumor_exchange_agree(turn->exchange, &pending, 1, err) : RUMOR_OK);
    *count = self->next - self->oldest - (uint64_t)pending;
    return RUMOR_OK;
}

static rumor_status before_step(rumor_turn *turn, rumor_progress *next, rumor_error *err)
{
    const gossip *self = turn->state;
    uint64_t count = 0;
    RUMOR_TRY(count_ready(turn, &count, err));
    if (count > 0) {
        RUMOR_TRY(rumor_channel_mark_stream(turn->kit->channel, turn->stream, err));
    }
    for (uint64_t number = self->oldest; number < self->oldest + count; number++) {
        uint32_t index = index_of(turn, number);
        RUMOR_TRY(rumor_fragment_collect(turn->exchange, index, turn->stream, err));
        next->round += ends_round(turn, number);
        if (turn->kit->sync->staleness > 1) {
            uint32_t heard_step = rumor_fragment_heard_step(turn->exchange, index);
            next->step =
                RUMOR_MAX(next->step, rumor_channel_jump_target(turn->kit->channel, heard_step));
        }
    }
    return RUMOR_OK;
}

static void owe(rumor_turn *turn, uint64_t beats)
{
    gossip *self = turn->state;
    self->owed = (uint32_t)RUMOR_MIN(self->owed + beats, rumor_exchange_depth(turn->exchange));
    if (self->owed > 0) {
        rumor_fragment_make_due(turn->exchange, index_of(turn, self->next));
    }
}

static rumor_status step(rumor_turn *turn, const rumor_update *update, rumor_error *err)
{
    gossip *self = turn->state;
    const rumor_kit *kit = turn->kit;
    bool is_open = rumor_channel_is_open(kit->channel);
    bool is_untouched = kit->layout->weights_untouched && !kit->hooks->update;
    RUMOR_TRY(is_open ? add_mixes(turn, is_untouched, err) : RUMOR_OK);
    uint64_t beat = beats_so_far(turn);
    owe(turn, beat > self->beat ? beat - self->beat : 0);
    self->beat = beat;
    return is_open ? apply_and_post(turn, update, err)
                   : rumor_exchange_apply(turn->exchange, update, turn->stream, err);
}

static rumor_status start_round(rumor_turn *turn, rumor_error *err)
{
    const gossip *self = turn->state;
    owe(turn, self->owed == 0);
    return apply_and_post(turn, NULL, err);
}

static rumor_status drain(rumor_turn *turn, rumor_error *err)
{
    return complete(turn, false, err);
}

const rumor_method rumor_method_gossip = {
    .state_bytes = sizeof(gossip),
    .count_fragments = count_fragments,
    .begin_epoch = begin_epoch,
    .before_step = before_step,
    .step = step,
    .start_round = start_round,
    .drain = drain,
};
