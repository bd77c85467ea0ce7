/* `allreduce`: all replicas share their gradients, so every step is a round and no model moves. */
#include "worker/feed/donor.h"
#include "worker/method/method.h"

static rumor_status before_step(rumor_turn *turn, rumor_progress *next, rumor_error *err)
{
    (void)turn, (void)err;
    next->round++;
    return RUMOR_OK;
}

/* Workers that heal repeat the step on the pieces that they have. */
static rumor_status forward_step(const rumor_turn *turn, rumor_error *err)
{
    const rumor_kit *kit = turn->kit;
    for (size_t i = 0; rumor_donor_is_followed(kit->donor) && i < kit->layout->section_count; i++) {
        const rumor_range *range = &kit->layout->sections[i].range;
        rumor_reduced sums = rumor_gradients_reduced(turn->gradients, range);
        rumor_change change = {RUMOR_CHANGE_STEP, *range, sums.wire, sums.box,
                               .factor = sums.weight};
        bool is_last = i + 1 == kit->layout->section_count;
        RUMOR_TRY(rumor_donor_forward(kit->donor, &change, is_last, turn->stream, err));
    }
    return RUMOR_OK;
}

static rumor_status step(rumor_turn *turn, const rumor_update *update, rumor_error *err)
{
    RUMOR_TRY(rumor_engine_apply(turn->kit->optimizer, update, NULL, 0, turn->stream, err));
    return forward_step(turn, err);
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
