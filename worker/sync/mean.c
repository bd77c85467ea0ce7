/* Rounds that take the exact mean: local SGD and outer steps. */
#include "common/macros.h"
#include "common/split.h"
#include "worker/sync/worker.h"

static bool outer_is_next(const rumor_worker *worker)
{
    uint32_t every = worker->method.outer_every;
    return every > 0 && (worker->state.progress.round + 1) % every == 0;
}

bool rumor_mean_is_next(const rumor_worker *worker)
{
    return worker->method.algorithm == RUMOR_AVERAGE || outer_is_next(worker);
}

typedef struct {
    double weight;
    double training; /* nodes */
} node_sums;

/* Leaves the sum of w * z in `flat`. Each member of a group reduces one slice between the nodes. */
static rumor_status sum_models(rumor_worker *worker, node_sums *sums, double *inner_lr,
                               void *stream, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = worker->epoch.assignment;
    const Rumor__V1__Team *group = assignment->group;
    size_t count = worker->state.layout->flat_count;
    RUMOR_TRY(
        rumor_engine_export(worker->state.optimizer, worker->flat, sums->weight, stream, err));
    rumor_guard_bid bid;
    const rumor_reduce_part parts[] = {
        {RUMOR_SUM_FLOATS, worker->flat + rumor_split_begin(count, group->size, group->index),
         rumor_split_count(count, group->size, group->index)},
        {RUMOR_SUM_HOST_DOUBLES, sums, sizeof *sums / sizeof(double)},
        {RUMOR_MAX_HOST_DOUBLES, inner_lr, 1},
        rumor_guard_place_bid(worker->magnitude, &bid),
    };
    RUMOR_TRY(rumor_sync_reduce(worker, assignment->nodes, parts, RUMOR_COUNT(parts), stream, err));
    RUMOR_TRY(rumor_guard_judge(worker, worker->magnitude, &bid, err));
    rumor_magnitude_settle(&worker->magnitude);
    if (group->size < 2) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_sync_reduce(worker, group, &parts[2], 1, stream, err));
    rumor_ticket ticket = 0;
    RUMOR_TRY(rumor_sync_gather(worker, worker->flat, sizeof(float), stream, &ticket, err));
    return rumor_sync_wait(worker, ticket, err);
}

rumor_status rumor_mean_round(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_state *state = &worker->state;
    RUMOR_TRY(rumor_guard_measure(worker, stream, err));
    node_sums sums = {state->weight, !worker->epoch.node_is_idle};
    rumor_outer outer = worker->method.outer;
    if (!worker->finish.has_finished && state->progress.step > 0) {
        outer.inner_lr =
            rumor_engine_rate(state->optimizer, state->progress.step - 1, worker->lr_scale);
    }
    RUMOR_TRY(sum_models(worker, &sums, &outer.inner_lr, stream, err));
    if (sums.training == 0) {
        /* The outer momentum would carry a finished model away. */
        worker->epoch.job_is_idle = true;
        state->round_pending = false;
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_buffers_agree(worker, worker->epoch.assignment->nodes, state->progress.round,
                                  stream, err));
    bool is_outer = outer_is_next(worker);
    rumor_progress progress = state->progress;
    progress.round++;
    progress.outer_steps += is_outer;
    RUMOR_TRY(rumor_sync_commit(worker, progress, err));
    state->weight = 1;
    state->round_pending = false;
    double scale = 1 / sums.weight;
    return is_outer ? rumor_engine_outer(state->optimizer, &outer, worker->flat, scale, stream, err)
                    : rumor_engine_import(state->optimizer, worker->flat, scale, stream, err);
}
