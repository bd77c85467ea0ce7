/* `gossip`: each node mixes with the peers of the round. The update, the mix and the next snapshot
 * are one pass, and the round runs while the caller computes. */
#include "common/macros.h"
#include "worker/method/mean_round.h"

enum { WHOLE_MODEL };

typedef struct {
    uint32_t next_round_step;
    uint32_t steps_in_flight; /* since the snapshot */
} gossip;

static bool model_is(const rumor_turn *turn, rumor_fragment_state state)
{
    return rumor_fragment_get_state(turn->exchange, WHOLE_MODEL) == state;
}

static void plan_round(rumor_turn *turn)
{
    gossip *self = turn->state;
    self->next_round_step = rumor_round_next_step(turn);
}

static rumor_status add_mix(rumor_turn *turn, rumor_mix *pass, rumor_error *err)
{
    RUMOR_TRY(rumor_fragment_add_mix(turn->exchange, WHOLE_MODEL, pass, turn->stream, err));
    /* An outer step needs everyone, and finds out for itself. */
    turn->job_is_idle =
        turn->kit->sync->outer_every == 0 && rumor_exchange_all_are_idle(turn->exchange);
    return RUMOR_OK;
}

/* Wait for the round in flight, and mix it in a pass of its own. */
static rumor_status complete_round(rumor_turn *turn, bool snapshot_is_current, rumor_error *err)
{
    const rumor_kit *kit = turn->kit;
    RUMOR_TRY(rumor_fragment_collect(turn->exchange, WHOLE_MODEL, err));
    rumor_progress progress = rumor_channel_progress(kit->channel);
    progress.round++;
    RUMOR_TRY(rumor_channel_commit(kit->channel, progress, err));
    rumor_mix pass = rumor_fragment_begin_pass(turn->exchange, WHOLE_MODEL);
    RUMOR_TRY(add_mix(turn, &pass, err));
    pass.snapshot_is_current = snapshot_is_current;
    return rumor_engine_apply(kit->optimizer, NULL, &pass, 1, turn->stream, err);
}

/* Run a pass, which takes the snapshot of the round that is due, and then that round. */
static rumor_status apply_and_post(rumor_turn *turn, const rumor_update *update, rumor_mix *pass,
                                   rumor_error *err)
{
    gossip *self = turn->state;
    bool is_outer = rumor_round_is_outer(turn);
    if (!is_outer) {
        rumor_fragment_add_snapshot(turn->exchange, pass);
    }
    RUMOR_TRY(rumor_engine_apply(turn->kit->optimizer, update, pass, 1, turn->stream, err));
    plan_round(turn);
    if (is_outer) {
        return rumor_round_take_mean(turn, err);
    }
    RUMOR_TRY(
        rumor_fragment_post(turn->exchange, WHOLE_MODEL, turn->node_is_idle, turn->stream, err));
    self->steps_in_flight = 0;
    return turn->kit->sync->staleness == 0 ? complete_round(turn, true, err) : RUMOR_OK;
}

static rumor_status before_step(rumor_turn *turn, rumor_progress *next, rumor_error *err)
{
    const gossip *self = turn->state;
    uint32_t staleness = turn->kit->sync->staleness;
    bool may_run_ahead = self->steps_in_flight + 1 < staleness;
    if (!model_is(turn, RUMOR_FRAGMENT_IN_FLIGHT) ||
        (may_run_ahead && rumor_fragment_is_pending(turn->exchange, WHOLE_MODEL))) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_channel_mark_stream(turn->kit->channel, turn->stream, err));
    RUMOR_TRY(rumor_fragment_collect(turn->exchange, WHOLE_MODEL, err));
    next->round++;
    if (staleness > 1) {
        next->step = RUMOR_MAX(next->step, rumor_fragment_heard_step(turn->exchange, WHOLE_MODEL));
    }
    return RUMOR_OK;
}

static rumor_status step(rumor_turn *turn, const rumor_update *update, rumor_error *err)
{
    gossip *self = turn->state;
    const rumor_kit *kit = turn->kit;
    bool is_open = rumor_channel_is_open(kit->channel);
    rumor_mix pass = rumor_fragment_begin_pass(turn->exchange, WHOLE_MODEL);
    if (is_open && model_is(turn, RUMOR_FRAGMENT_ARRIVED)) {
        RUMOR_TRY(add_mix(turn, &pass, err));
        pass.snapshot_is_current =
            kit->layout->weights_untouched && !kit->hooks->update && self->steps_in_flight == 0;
    }
    self->steps_in_flight++;
    if (rumor_channel_progress(kit->channel).step >= self->next_round_step) {
        rumor_fragment_make_due(turn->exchange, WHOLE_MODEL);
    }
    return is_open && model_is(turn, RUMOR_FRAGMENT_DUE)
               ? apply_and_post(turn, update, &pass, err)
               : rumor_engine_apply(kit->optimizer, update, &pass, 1, turn->stream, err);
}

static rumor_status start_round(rumor_turn *turn, rumor_error *err)
{
    rumor_fragment_make_due(turn->exchange, WHOLE_MODEL);
    rumor_mix pass = rumor_fragment_begin_pass(turn->exchange, WHOLE_MODEL);
    return apply_and_post(turn, NULL, &pass, err);
}

static rumor_status drain(rumor_turn *turn, rumor_error *err)
{
    return model_is(turn, RUMOR_FRAGMENT_IN_FLIGHT) ? complete_round(turn, false, err) : RUMOR_OK;
}

static rumor_status begin_epoch(rumor_turn *turn, rumor_error *err)
{
    (void)err;
    plan_round(turn);
    return RUMOR_OK;
}

const rumor_method rumor_method_gossip = {
    .state_bytes = sizeof(gossip),
    .begin_epoch = begin_epoch,
    .before_step = before_step,
    .step = step,
    .start_round = start_round,
    .drain = drain,
};
