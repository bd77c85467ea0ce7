/* `average`: local steps, and then the exact mean of all nodes. */
#include "worker/method/mean_round.h"

enum { WHOLE_MODEL };

typedef struct {
    uint32_t next_round_step;
} average;

static void plan_round(rumor_turn *turn)
{
    average *self = turn->state;
    self->next_round_step = rumor_round_next_step(turn);
}

static rumor_status start_round(rumor_turn *turn, rumor_error *err)
{
    plan_round(turn);
    rumor_fragment_make_due(turn->exchange, WHOLE_MODEL);
    return rumor_round_take_mean(turn, err);
}

static rumor_status step(rumor_turn *turn, const rumor_update *update, rumor_error *err)
{
    const average *self = turn->state;
    const rumor_kit *kit = turn->kit;
    RUMOR_TRY(rumor_engine_apply(kit->optimizer, update, NULL, 0, turn->stream, err));
    if (rumor_channel_progress(kit->channel).step < self->next_round_step) {
        return RUMOR_OK;
    }
    rumor_fragment_make_due(turn->exchange, WHOLE_MODEL);
    return rumor_channel_is_open(kit->channel) ? start_round(turn, err) : RUMOR_OK;
}

static rumor_status begin_epoch(rumor_turn *turn, rumor_error *err)
{
    (void)err;
    plan_round(turn);
    return RUMOR_OK;
}

const rumor_method rumor_method_average = {
    .state_bytes = sizeof(average),
    .begin_epoch = begin_epoch,
    .step = step,
    .start_round = start_round,
};
