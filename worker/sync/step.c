/* One training step: share gradients, update and mix in one pass, and start the next round. */
#include "common/macros.h"
#include "worker/sync/worker.h"

static rumor_status agree_over_replica(void *context, float *values, size_t count, void *stream,
                                       rumor_error *err)
{
    rumor_worker *worker = context;
    rumor_reduce_part part = {.reduction = RUMOR_SUM_FLOATS, .count = count};
    part.data = values;
    return rumor_sync_reduce(worker, worker->epoch.assignment->replica, &part, 1, stream, err);
}

static rumor_update describe_update(rumor_worker *worker)
{
    return (rumor_update){
        .step = worker->state.progress.step,
        .lr_scale = worker->lr_scale,
        .delta_scale = 1 / RUMOR_MAX(worker->state.weight, 0.5),
        .agree = worker->method.is_sharded ? agree_over_replica : NULL,
        .context = worker,
        .counts_replicated = worker->method.counts_replicated,
    };
}

/* A worker that can step alone takes no notice of an epoch's end. */
static rumor_status unless_alone(const rumor_worker *worker, rumor_status status)
{
    bool steps_alone = worker->holding && !worker->method.needs_peers;
    return status == RUMOR_INTERRUPTED && steps_alone ? RUMOR_OK : status;
}

static rumor_status collect_round(rumor_worker *worker, bool *has_arrived, void *stream,
                                  rumor_error *err)
{
    const rumor_gossip *gossip = &worker->gossip;
    *has_arrived = false;
    if (!worker->epoch.is_ready || !gossip->in_flight) {
        return RUMOR_OK;
    }
    bool may_run_ahead = gossip->steps_in_flight + 1 < worker->method.staleness;
    if (may_run_ahead &&
        rumor_link_wait(worker->seat->link, gossip->ticket, 0, NULL) == RUMOR_TIMEOUT) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_link_mark_stream(worker->seat->link, stream, err));
    rumor_status status = rumor_gossip_collect(worker, err);
    *has_arrived = status == RUMOR_OK;
    return unless_alone(worker, status);
}

/* Clears *mixes if the step has to be taken alone. */
static rumor_status commit_step(rumor_worker *worker, bool *mixes, rumor_error *err)
{
    rumor_state *state = &worker->state;
    if (worker->epoch.is_ready) {
        rumor_progress progress = state->progress;
        progress.step++;
        if (*mixes && worker->method.staleness > 1) {
            progress.step = RUMOR_MAX(progress.step, rumor_gossip_heard_step(worker));
        }
        progress.round += *mixes || worker->method.algorithm == RUMOR_ALLREDUCE;
        rumor_status status = rumor_sync_commit(worker, progress, err);
        if (status == RUMOR_OK || worker->method.needs_peers) {
            return status;
        }
    }
    *mixes = false;
    worker->solo_steps_left -= worker->solo_steps_left > 0;
    rumor_control_commit_step(worker->control, ++state->progress.step);
    return RUMOR_OK;
}

/* With the snapshot in the outbox, unless the round is a mean. */
static rumor_status run_round(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_epoch_plan_round(worker);
    worker->state.round_pending = true;
    if (rumor_mean_is_next(worker)) {
        return rumor_mean_round(worker, stream, err);
    }
    RUMOR_TRY(rumor_gossip_post(worker, stream, err));
    return worker->method.staleness == 0 ? rumor_gossip_complete(worker, true, stream, err)
                                         : RUMOR_OK;
}

rumor_status rumor_step_start_round(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_mix pass = rumor_gossip_pass(worker);
    if (!rumor_mean_is_next(worker)) {
        rumor_gossip_add_snapshot(worker, &pass);
    }
    if (pass.snapshots) {
        RUMOR_TRY(rumor_engine_apply(worker->state.optimizer, NULL, &pass, stream, err));
    }
    return run_round(worker, stream, err);
}

/* The committed step's one pass, and the round that it makes due. */
static rumor_status apply_step(rumor_worker *worker, const rumor_update *update, bool mixes,
                               void *stream, rumor_error *err)
{
    rumor_state *state = &worker->state;
    rumor_gossip *gossip = &worker->gossip;
    if (state->hooks.update) {
        RUMOR_TRY(state->hooks.update(state->hooks.context, err));
    }
    rumor_mix pass = rumor_gossip_pass(worker);
    if (mixes) {
        RUMOR_TRY(rumor_gossip_add_mix(worker, &pass, stream, err));
        pass.snapshot_is_current = state->layout->weights_untouched && !state->hooks.update &&
                                   gossip->steps_in_flight == 0;
    }
    gossip->steps_in_flight++;
    bool is_due = worker->method.algorithm != RUMOR_ALLREDUCE &&
                  state->progress.step >= worker->epoch.next_round_step;
    bool starts_round = is_due && worker->epoch.is_ready && !gossip->in_flight;
    state->round_pending |= is_due;
    if (starts_round && !rumor_mean_is_next(worker)) {
        rumor_gossip_add_snapshot(worker, &pass);
    }
    bool has_pass = pass.mixes || pass.snapshots;
    RUMOR_TRY(rumor_engine_apply(state->optimizer, update, has_pass ? &pass : NULL, stream, err));
    return starts_round ? run_round(worker, stream, err) : RUMOR_OK;
}

rumor_status rumor_step_try(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_view view = rumor_control_look(worker->control);
    if (view.up_epoch != worker->epoch.number || !worker->epoch.is_ready) {
        RUMOR_TRY(unless_alone(worker, rumor_sync_interrupt(worker, err)));
    }
    RUMOR_TRY(rumor_gradients_align(worker, stream, err));
    rumor_update update = describe_update(worker);
    uint32_t training = 0;
    RUMOR_TRY(rumor_gradients_reduce(worker, stream, &update, &training, err));
    if (training == 0) {
        worker->epoch.node_is_idle = true;
        return RUMOR_OK;
    }
    bool mixes = false;
    RUMOR_TRY(collect_round(worker, &mixes, stream, err));
    RUMOR_TRY(rumor_engine_measure(worker->state.optimizer, &update, stream, err));
    RUMOR_TRY(commit_step(worker, &mixes, err));

    /* From here on the step has been taken, whatever becomes of the epoch. */
    rumor_engine_stats stats = {0};
    rumor_status status = apply_step(worker, &update, mixes, stream, err);
    if (status == RUMOR_OK) {
        /* Not waited for, so a GPU's bad weights may be noticed a few steps late. */
        status = rumor_engine_read_stats(worker->state.optimizer, false, stream, &stats, err);
    }
    if (status == RUMOR_OK && stats.non_finite) {
        status = rumor_heal_discard(worker, "are not finite", err);
    }
    if (!worker->finish.has_finished) {
        double rate = rumor_engine_rate(worker->state.optimizer, update.step, update.lr_scale);
        rumor_meter_add_step(worker->meter, rate, stats.disagreement);
    }
    return status == RUMOR_INTERRUPTED ? RUMOR_OK : status;
}

static rumor_status get_ready(rumor_worker *worker, void *stream, rumor_error *err)
{
    RUMOR_TRY(rumor_gradients_align(worker, stream, err));
    rumor_leaving_heed_refusal(worker, stream);
    if (!worker->holding) {
        return rumor_sync_interrupt(worker, err);
    }
    return rumor_saving_periodic(worker, stream, err);
}

rumor_status rumor_step_begin(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_status status = RUMOR_INTERRUPTED;
    while (status == RUMOR_INTERRUPTED) {
        RUMOR_TRY(rumor_epoch_await(worker, stream, err));
        status = get_ready(worker, stream, err);
    }
    return status;
}

void rumor_step_end_warm_up(rumor_worker *worker)
{
    if (worker->warming_up) {
        worker->warming_up = false;
        rumor_control_set_warm(worker->control);
    }
}

rumor_status rumor_step_take(rumor_worker *worker, void *stream, rumor_error *err)
{
    uint32_t heals = worker->heals;
    if (!worker->in_step) {
        RUMOR_TRY(rumor_step_begin(worker, stream, err));
    }
    worker->in_step = false;
    /* A heal outdates the gradients. A step that is not taken is simply started again. */
    rumor_status status = worker->heals == heals && !rumor_epoch_is_visiting(worker)
                              ? rumor_step_try(worker, stream, err)
                              : RUMOR_OK;
    rumor_engine_discard(worker->state.optimizer);
    rumor_step_end_warm_up(worker);
    return status == RUMOR_INTERRUPTED ? RUMOR_OK : status;
}
