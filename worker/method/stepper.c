#include "worker/method/stepper.h"

#include <math.h>
#include <stdlib.h>

#include "common/macros.h"
#include "worker/method/method.h"

/* Enough to cover a change of epoch, and too few for the replicas to drift apart. */
enum { STEPS_ALONE = 16 };

static const rumor_method *const methods[] = {
#define METHOD(word, ...) &rumor_method_##word,
#include "common/methods.def"
#undef METHOD
};

struct rumor_stepper {
    const rumor_kit *kit;
    const rumor_method *method;
    rumor_arena arena;
    rumor_turn turn;
    bool never_steps_alone;
    uint32_t steps_alone_left;
    rumor_pending_update pending;
};

static rumor_status build(rumor_stepper *self, void *stream, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    RUMOR_TRY(rumor_gradients_create(kit, self->turn.buffers, &self->turn.gradients, err));
    self->turn.state = rumor_arena_alloc(&self->arena, 1, self->method->state_bytes);
    if (!self->turn.state) {
        return rumor_fail_memory(err, "what a step needs");
    }
    if (kit->sync->outer_every > 0 && !rumor_engine_anchor(kit->optimizer)) {
        RUMOR_TRY(rumor_engine_add_outer(kit->optimizer, err));
        RUMOR_TRY(rumor_engine_export(kit->optimizer, NULL, rumor_engine_anchor(kit->optimizer), 1,
                                      stream, err));
    }
    const rumor_method *method = self->method;
    uint32_t fragments = method->count_fragments ? method->count_fragments(kit->sync) : 1;
    RUMOR_TRY(rumor_exchange_create(kit, self->turn.buffers, fragments, &self->turn.exchange, err));
    self->turn.stream = stream;
    return method->create ? method->create(&self->turn, err) : RUMOR_OK;
}

rumor_status rumor_stepper_create(const rumor_kit *kit, rumor_buffers *buffers, void *stream,
                                  rumor_stepper **out, rumor_error *err)
{
    *out = NULL;
    rumor_stepper *self = malloc(sizeof *self);
    if (!self) {
        return rumor_fail_memory(err, "what a step needs");
    }
    *self = (rumor_stepper){.kit = kit,
                            .method = methods[kit->sync->traits - rumor_methods],
                            .turn = {.kit = kit, .buffers = buffers, .lr_scale = 1}};
    rumor_status status = build(self, stream, err);
    if (status != RUMOR_OK) {
        rumor_stepper_destroy(self);
        return status;
    }
    *out = self;
    return RUMOR_OK;
}

void rumor_stepper_stop(rumor_stepper *stepper)
{
    if (stepper && stepper->turn.state && stepper->method->stop) {
        stepper->method->stop(&stepper->turn);
    }
}

void rumor_stepper_destroy(rumor_stepper *stepper)
{
    rumor_stepper_stop(stepper);
    if (stepper) {
        if (stepper->turn.state && stepper->method->destroy) {
            stepper->method->destroy(&stepper->turn);
        }
        rumor_exchange_destroy(stepper->turn.exchange);
        rumor_gradients_destroy(stepper->turn.gradients);
        rumor_arena_free(&stepper->arena);
        free(stepper);
    }
}

rumor_exchange *rumor_stepper_exchange(const rumor_stepper *stepper)
{
    return stepper->turn.exchange;
}

rumor_gradients *rumor_stepper_gradients(const rumor_stepper *stepper)
{
    return stepper->turn.gradients;
}

rumor_stepper_legacy rumor_stepper_bequeath(const rumor_stepper *stepper)
{
    return (rumor_stepper_legacy){stepper->turn.lr_scale, stepper->turn.has_finished,
                                  stepper->never_steps_alone,
                                  rumor_exchange_get_state(stepper->turn.exchange).listens};
}

void rumor_stepper_inherit(rumor_stepper *stepper, const rumor_stepper_legacy *legacy)
{
    stepper->turn.lr_scale = legacy->lr_scale;
    stepper->never_steps_alone = legacy->never_steps_alone;
    rumor_exchange_set_state(stepper->turn.exchange,
                             (rumor_exchange_state){.weight = 1, .listens = legacy->listens});
    if (legacy->has_finished) {
        rumor_stepper_finish(stepper);
    }
}

void rumor_stepper_scale_rate(rumor_stepper *stepper, double lr_scale)
{
    stepper->turn.lr_scale = lr_scale;
}

/* A node's update counts in the mean by its weight. */
static double delta_scale(const rumor_stepper *self)
{
    return 1 / RUMOR_MAX(rumor_exchange_get_state(self->turn.exchange).weight, 0.5);
}

double rumor_stepper_rate_scale(const rumor_stepper *stepper)
{
    const rumor_method *method = stepper->method;
    return stepper->turn.lr_scale * delta_scale(stepper) *
           (method->update_scale ? method->update_scale(stepper->kit->sync) : 1);
}

rumor_pending_update rumor_stepper_pending(const rumor_stepper *stepper)
{
    return stepper->pending;
}

static rumor_turn *turn_on(rumor_stepper *self, void *stream)
{
    self->turn.stream = stream;
    return &self->turn;
}

/* Those who share gradients learn only from a step that all of them have finished. */
static void assume_node_is_idle(rumor_stepper *self)
{
    self->turn.node_is_idle = self->turn.has_finished && !self->kit->sync->shares_gradients;
}

rumor_status rumor_stepper_enter(rumor_stepper *stepper, void *stream, rumor_error *err)
{
    assume_node_is_idle(stepper);
    stepper->turn.job_is_idle = false;
    stepper->steps_alone_left = 0;
    RUMOR_TRY(rumor_exchange_begin_epoch(stepper->turn.exchange, err));
    return stepper->method->enter_epoch
               ? stepper->method->enter_epoch(turn_on(stepper, stream), err)
               : RUMOR_OK;
}

rumor_status rumor_stepper_begin(rumor_stepper *stepper, void *stream, rumor_error *err)
{
    stepper->steps_alone_left =
        stepper->never_steps_alone || stepper->kit->sync->needs_peers ? 0 : STEPS_ALONE;
    if (stepper->method->begin_epoch) {
        RUMOR_TRY(stepper->method->begin_epoch(turn_on(stepper, stream), err));
    }
    return rumor_exchange_get_state(stepper->turn.exchange).round_pending
               ? rumor_stepper_start_round(stepper, stream, err)
               : RUMOR_OK;
}

bool rumor_stepper_may_step_alone(const rumor_stepper *stepper)
{
    return stepper->steps_alone_left > 0;
}

void rumor_stepper_stop_stepping_alone(rumor_stepper *stepper, bool for_good)
{
    stepper->steps_alone_left = 0;
    stepper->never_steps_alone |= for_good;
}

rumor_status rumor_stepper_align(rumor_stepper *stepper, void *stream, rumor_error *err)
{
    return rumor_gradients_align(stepper->turn.gradients, stream, err);
}

static rumor_status agree_over_replica(void *context, float *values, size_t count, void *stream,
                                       rumor_error *err)
{
    rumor_channel *channel = context;
    rumor_reduce_part part = {.reduction = RUMOR_SUM_FLOATS, .count = count};
    part.data = values;
    return rumor_channel_reduce(channel, rumor_channel_assignment(channel)->replica, &part, 1,
                                stream, err);
}

static rumor_update describe_update(const rumor_stepper *self)
{
    const rumor_kit *kit = self->kit;
    return (rumor_update){
        .step = rumor_channel_progress(kit->channel).step,
        .lr_scale = self->turn.lr_scale,
        .delta_scale = delta_scale(self),
        .agree = kit->sync->is_sharded ? agree_over_replica : NULL,
        .context = kit->channel,
        .counts_replicated = kit->sync->counts_replicated,
    };
}

/* A worker that can step alone takes no notice of an epoch's end. */
static rumor_status unless_alone(const rumor_kit *kit, rumor_status status)
{
    bool steps_alone = !kit->sync->needs_peers && !rumor_guard_fault(kit->guard);
    return status == RUMOR_INTERRUPTED && steps_alone ? RUMOR_OK : status;
}

static rumor_status commit(rumor_stepper *self, rumor_progress next, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    if (rumor_channel_is_open(kit->channel)) {
        RUMOR_TRY(unless_alone(kit, rumor_channel_commit(kit->channel, next, err)));
    }
    if (!rumor_channel_is_open(kit->channel)) {
        self->steps_alone_left -= self->steps_alone_left > 0;
        rumor_channel_commit_alone(kit->channel);
    }
    return RUMOR_OK;
}

static rumor_status apply(rumor_stepper *self, const rumor_update *update,
                          rumor_engine_stats *stats, rumor_error *err)
{
    const rumor_hooks *hooks = self->kit->hooks;
    if (hooks->update) {
        RUMOR_TRY(hooks->update(hooks->context, err));
    }
    RUMOR_TRY(self->method->step(&self->turn, update, err));
    return rumor_guard_glance(self->kit->guard, self->turn.stream, stats, err);
}

static rumor_status measure(rumor_stepper *self, const rumor_update *update, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    RUMOR_TRY(rumor_engine_measure(kit->optimizer, update, self->turn.stream, err));
    if (!kit->hooks->measure) {
        return RUMOR_OK;
    }
    double squares = 0;
    RUMOR_TRY(kit->hooks->measure(kit->hooks->context, &squares, err));
    if (kit->sync->is_sharded) {
        rumor_reduce_part part = {RUMOR_SUM_HOST_DOUBLES, &squares, 1};
        const Rumor__V1__Team *replica = rumor_channel_assignment(kit->channel)->replica;
        RUMOR_TRY(rumor_channel_reduce(kit->channel, replica, &part, 1, self->turn.stream, err));
    }
    self->pending.gradient_norm = sqrt(squares);
    return RUMOR_OK;
}

/* It is counted, so that after a fault those who have missed it copy from one who has not. */
static rumor_status take_substep(rumor_stepper *self, const rumor_update *update,
                                 rumor_step_report *report, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    RUMOR_TRY(measure(self, update, err));
    rumor_progress next = rumor_channel_progress(kit->channel);
    next.substeps++;
    RUMOR_TRY(kit->sync->needs_peers ? rumor_channel_commit(kit->channel, next, err) : RUMOR_OK);
    rumor_status status = kit->hooks->update(kit->hooks->context, err);
    report->is_half_applied = status != RUMOR_OK;
    return status;
}

/* Those who share gradients may be at a substep where this worker would end the step. */
static rumor_status take_next_update(rumor_stepper *stepper, rumor_substep substep, void *stream,
                                     rumor_step_report *report, rumor_error *err)
{
    const rumor_kit *kit = stepper->kit;
    rumor_turn *turn = turn_on(stepper, stream);
    *report = (rumor_step_report){0};
    RUMOR_TRY(unless_alone(kit, rumor_channel_check(kit->channel, err)));
    RUMOR_TRY(rumor_gradients_align(stepper->turn.gradients, stream, err));
    rumor_update update = describe_update(stepper);
    update.substep = substep;
    uint32_t training = 0;
    rumor_accord accord = rumor_channel_heard(kit->channel);
    RUMOR_TRY(rumor_gradients_reduce(stepper->turn.gradients, turn->has_finished, stream, &update,
                                     &training, &accord, err));
    turn->lr_scale = update.lr_scale;
    stepper->pending.substep = update.substep.number;
    if (update.substep.number > 0) {
        return take_substep(stepper, &update, report, err);
    }
    if (training == 0) {
        turn->node_is_idle = true;
        return RUMOR_OK;
    }
    rumor_progress next = rumor_channel_progress(kit->channel);
    next.step++;
    if (stepper->method->before_step && rumor_channel_is_open(kit->channel)) {
        RUMOR_TRY(unless_alone(kit, stepper->method->before_step(turn, &next, err)));
    }
    next.substeps = 0;
    RUMOR_TRY(measure(stepper, &update, err));
    if (kit->sync->is_sharded) {
        RUMOR_TRY(rumor_channel_widen_accord(kit->channel, &accord, stream, err));
    }
    RUMOR_TRY(commit(stepper, next, err));
    rumor_channel_agree(kit->channel, accord);

    /* From here on the step has been taken, whatever becomes of the epoch. */
    rumor_engine_stats stats = {0};
    rumor_status status = apply(stepper, &update, &stats, err);
    status = status == RUMOR_INTERRUPTED ? RUMOR_OK : status;
    *report = (rumor_step_report){true, status != RUMOR_OK,
                                  rumor_engine_rate(kit->optimizer, update.step, update.lr_scale),
                                  turn->disagreement > 0 ? turn->disagreement : stats.disagreement};
    return status;
}

rumor_status rumor_stepper_step(rumor_stepper *stepper, void *stream, rumor_step_report *report,
                                rumor_error *err)
{
    do {
        RUMOR_TRY(take_next_update(stepper, (rumor_substep){0}, stream, report, err));
    } while (stepper->pending.substep > 0);
    return RUMOR_OK;
}

rumor_status rumor_stepper_substep(rumor_stepper *stepper, rumor_substep substep, void *stream,
                                   rumor_step_report *report, rumor_error *err)
{
    return take_next_update(stepper, substep, stream, report, err);
}

void rumor_stepper_finish(rumor_stepper *stepper)
{
    stepper->turn.has_finished = true;
    assume_node_is_idle(stepper);
    rumor_stepper_stop_stepping_alone(stepper, true);
    rumor_buffers_finish(stepper->turn.buffers);
    const rumor_kit *kit = stepper->kit;
    if (rumor_channel_progress(kit->channel).step == 0 && !kit->sync->traits->lock_step) {
        rumor_guard_abstain(kit->guard);
    }
}

rumor_duty rumor_stepper_duty(const rumor_stepper *stepper)
{
    if (!stepper->turn.node_is_idle) {
        return RUMOR_DUTY_FOLLOW;
    }
    return stepper->turn.job_is_idle ? RUMOR_DUTY_NONE : RUMOR_DUTY_MIX;
}

rumor_status rumor_stepper_drain(rumor_stepper *stepper, void *stream, rumor_error *err)
{
    return stepper->method->drain ? stepper->method->drain(turn_on(stepper, stream), err)
                                  : RUMOR_OK;
}

rumor_status rumor_stepper_start_round(rumor_stepper *stepper, void *stream, rumor_error *err)
{
    return stepper->method->start_round(turn_on(stepper, stream), err);
}
