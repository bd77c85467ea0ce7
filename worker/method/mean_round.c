#include "worker/method/mean_round.h"

#include "common/macros.h"
#include "common/split.h"
#include "worker/feed/donor.h"

uint32_t rumor_round_next_step(const rumor_turn *turn)
{
    uint32_t every = turn->kit->sync->every;
    return (rumor_channel_progress(turn->kit->channel).step / every + 1) * every;
}

bool rumor_round_is_exact_outer(const rumor_sync *sync, uint32_t round)
{
    return sync->shares_anchor && (round + 1) % sync->outer_every == 0;
}

typedef struct {
    double weight;
    double training; /* nodes */
} node_sums;

/* Leaves the sum of w * z in `flat`. Each member of a group reduces one slice between the nodes. */
static rumor_status sum_models(const rumor_kit *kit, node_sums *sums, double *inner_lr,
                               void *stream, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(kit->channel);
    const Rumor__V1__Team *group = assignment->group;
    size_t count = kit->layout->flat_count;
    RUMOR_TRY(rumor_engine_export(kit->optimizer, NULL, kit->flat, sums->weight, stream, err));
    rumor_magnitude magnitude = rumor_guard_magnitude(kit->guard);
    rumor_guard_bid bid;
    const rumor_reduce_part parts[] = {
        {RUMOR_SUM_FLOATS, kit->flat + rumor_split_begin(count, group->size, group->index),
         rumor_split_count(count, group->size, group->index)},
        {RUMOR_SUM_HOST_DOUBLES, sums, sizeof *sums / sizeof(double)},
        {RUMOR_MAX_HOST_DOUBLES, inner_lr, 1},
        rumor_guard_place_bid(magnitude, &bid),
    };
    RUMOR_TRY(rumor_channel_reduce(kit->channel, assignment->nodes, parts, RUMOR_COUNT(parts),
                                   stream, err));
    RUMOR_TRY(rumor_guard_judge(kit->guard, magnitude, &bid, err));
    rumor_guard_settle(kit->guard, magnitude.now, &bid);
    if (group->size < 2) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_channel_reduce(kit->channel, group, &parts[2], 1, stream, err));
    rumor_ticket ticket = 0;
    RUMOR_TRY(
        rumor_channel_gather(kit->channel, kit->flat, count, sizeof(float), stream, &ticket, err));
    return rumor_channel_wait(kit->channel, ticket, err);
}

rumor_status rumor_round_take_mean(rumor_turn *turn, rumor_error *err)
{
    const rumor_kit *kit = turn->kit;
    void *stream = turn->stream;
    RUMOR_TRY(rumor_guard_measure(kit->guard, stream, err));
    rumor_progress progress = rumor_channel_progress(kit->channel);
    rumor_exchange_state state = rumor_exchange_get_state(turn->exchange);
    double listens = state.listens;
    RUMOR_TRY(rumor_exchange_agree(turn->exchange, &listens, 1, err));
    node_sums sums = {listens != 0 ? 0 : state.weight, !turn->node_is_idle};
    rumor_outer outer = kit->sync->outer;
    if (!turn->has_finished && progress.step > 0) {
        outer.inner_lr = rumor_engine_rate(kit->optimizer, progress.step - 1, turn->lr_scale);
    }
    RUMOR_TRY(sum_models(kit, &sums, &outer.inner_lr, stream, err));
    if (sums.weight == 0) {
        /* All listen, so nobody does. */
        sums = (node_sums){state.weight, !turn->node_is_idle};
        RUMOR_TRY(sum_models(kit, &sums, &outer.inner_lr, stream, err));
    }
    if (sums.training == 0) {
        /* The outer momentum would carry a finished model away. */
        turn->job_is_idle = true;
        rumor_exchange_set_state(turn->exchange, (rumor_exchange_state){.weight = state.weight});
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_buffers_agree(turn->buffers, rumor_channel_assignment(kit->channel)->nodes,
                                  progress.round, stream, err));
    bool is_outer = rumor_round_is_exact_outer(kit->sync, progress.round);
    progress.round++;
    progress.outer_steps += is_outer;
    RUMOR_TRY(rumor_channel_commit(kit->channel, progress, err));
    rumor_exchange_set_state(turn->exchange, (rumor_exchange_state){.weight = 1});
    rumor_exchange_stop_listening(turn->exchange);
    double scale = 1 / sums.weight;
    if (!is_outer) {
        return rumor_engine_import(kit->optimizer, NULL, kit->flat, scale, stream, err);
    }
    RUMOR_TRY(rumor_engine_outer(kit->optimizer, NULL, &outer, kit->flat, scale, stream, err));
    rumor_change change = {RUMOR_CHANGE_OUTER_STEP,
                           rumor_engine_cut(kit->optimizer, 0, 1),
                           rumor_wires,
                           kit->flat,
                           scale,
                           .outer = outer};
    return rumor_donor_forward(kit->donor, &change, true, stream, err);
}
