/* `allreduce`: all replicas share their gradients, so every step is a round and no model moves. */
#include "worker/method/method.h"

static rumor_status before_step(rumor_turn *turn, rumor_progress *next, rumor_error *err)
{
    (void)turn, (void)err;
    next->round++;
    return RUMOR_OK;
}

static rumor_status step(rumor_turn *turn, const rumor_update *update, rumor_error *err)
{
    return rumor_engine_apply(turn->kit->optimizer, update, NULL, 0, turn->stream, err);
}

/* All replicas are one node. */
static rumor_status start_round(rumor_turn *turn, rumor_error *err)
{
    (void)err;
    turn->job_is_idle = turn->node_is_idle;
    return RUMOR_OK;
}

const rumor_method rumor_method_allreduce = {
    .before_step = before_step,
    .step = step,
    .start_round = start_round,
};
