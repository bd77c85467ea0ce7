/* A worker's state, and whether it is the job's. */
#include "worker/recovery/internal.h"

/* A worker whose state goes bad this often, within this many steps each time, stops. */
enum { MOST_LOSSES = 8, HEALTHY_STEPS = 100 };

struct rumor_holding {
    rumor_state state;
    enum { NEVER_HELD, HOLDS, HAS_LOST } tenure;
    bool is_torn;  /* a copy or a load has not come to its end */
    bool can_mend; /* the weights from before it are in `flat` */
    uint32_t generation;
    uint32_t heals;
    uint32_t resumes;
    uint32_t last_lost_step;
    uint32_t losses_in_a_row;
};

rumor_status rumor_holding_begin(rumor_recovery *self, const rumor_fact *facts, size_t fact_count,
                                 rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    self->holding = RUMOR_NEW(&self->arena, struct rumor_holding, 1);
    if (!self->holding) {
        return rumor_fail_memory(err, "a worker's state");
    }
    self->holding->state = (rumor_state){.optimizer = kit->optimizer,
                                         .layout = kit->layout,
                                         .device = kit->device,
                                         .hooks = *kit->hooks,
                                         .replica = self->origin->replica,
                                         .facts = facts,
                                         .fact_count = fact_count,
                                         .stretch.replicas = self->origin->replicas};
    return RUMOR_OK;
}

/* The channel owns the progress, and the exchange the round. */
const rumor_state *rumor_holding_state(const rumor_recovery *self)
{
    rumor_state *state = &self->holding->state;
    rumor_exchange_state round = rumor_exchange_get_state(self->exchange);
    state->progress = rumor_channel_progress(self->channel);
    state->weight = round.weight;
    state->round_pending = round.round_pending;
    return state;
}

rumor_holding_view rumor_recovery_look(const rumor_recovery *recovery)
{
    const struct rumor_holding *holding = recovery->holding;
    uint32_t step = rumor_channel_progress(recovery->channel).step;
    return (rumor_holding_view){.holds = holding->tenure == HOLDS &&
                                         !rumor_guard_fault(recovery->kit->guard),
                                .heals = holding->heals,
                                .resumes = holding->resumes,
                                .batches = rumor_stretch_batches(&holding->state.stretch, step)};
}

bool rumor_holding_has_state(const rumor_recovery *self)
{
    return rumor_recovery_look(self).holds && !self->holding->is_torn &&
           rumor_channel_progress(self->channel).step > 0;
}

bool rumor_holding_has_held(const rumor_recovery *self)
{
    return self->holding->tenure != NEVER_HELD;
}

uint32_t rumor_holding_generation(const rumor_recovery *self)
{
    return self->holding->generation;
}

void rumor_holding_gain(rumor_recovery *self)
{
    self->holding->tenure = HOLDS;
}

rumor_status rumor_holding_lose(rumor_recovery *self, const char *fault, rumor_error *err)
{
    struct rumor_holding *holding = self->holding;
    if (holding->tenure != HOLDS) {
        return RUMOR_OK;
    }
    uint32_t step = rumor_channel_progress(self->channel).step;
    bool is_soon = step < (uint64_t)holding->last_lost_step + HEALTHY_STEPS;
    holding->losses_in_a_row = is_soon ? holding->losses_in_a_row + 1 : 1;
    holding->last_lost_step = step;
    holding->tenure = HAS_LOST;
    holding->can_mend = false;
    rumor_recipient_forget(self->recipient);
    rumor_donor_note_gap(self->kit->donor);
    if (holding->losses_in_a_row >= MOST_LOSSES) {
        return rumor_fail(err, RUMOR_ABORTED,
                          "the weights went bad %d times in a row, and at step %u they %s; "
                          "check the data and lower the learning rate",
                          MOST_LOSSES, step, fault);
    }
    rumor_control_say(self->control, "at step %u the weights %s", step, fault);
    return RUMOR_OK;
}

rumor_status rumor_holding_commit(rumor_recovery *self, rumor_progress progress, rumor_error *err)
{
    RUMOR_TRY(rumor_channel_commit_state(self->channel, progress, err));
    self->holding->generation++;
    rumor_guard_forget_company(self->kit->guard);
    rumor_holding_gain(self);
    return RUMOR_OK;
}

rumor_status rumor_holding_tear(rumor_recovery *self, bool keeps_weights, void *stream,
                                rumor_error *err)
{
    struct rumor_holding *holding = self->holding;
    if (holding->is_torn) {
        return RUMOR_OK;
    }
    if (keeps_weights) {
        RUMOR_TRY(rumor_engine_export(self->kit->optimizer, NULL, self->kit->flat, 1, stream, err));
        holding->generation++;
    }
    holding->is_torn = true;
    holding->can_mend = keeps_weights;
    return RUMOR_OK;
}

void rumor_holding_note_whole(rumor_recovery *self)
{
    self->holding->is_torn = self->holding->can_mend = false;
}

rumor_status rumor_holding_mend(rumor_recovery *self, void *stream, rumor_error *err)
{
    if (!self->holding->can_mend) {
        return RUMOR_OK;
    }
    rumor_optimizer *optimizer = self->kit->optimizer;
    RUMOR_TRY(rumor_engine_import(optimizer, NULL, self->kit->flat, 1, stream, err));
    /* An outer step from a part of a newer anchor would take the way back for a gradient. */
    if (self->kit->sync->shares_anchor) {
        RUMOR_TRY(
            rumor_engine_export(optimizer, NULL, rumor_engine_anchor(optimizer), 1, stream, err));
    }
    rumor_holding_note_whole(self);
    rumor_recipient_forget(self->recipient);
    return RUMOR_OK;
}

rumor_status rumor_holding_take_anchor(rumor_recovery *self, void *stream, rumor_error *err)
{
    rumor_optimizer *optimizer = self->kit->optimizer;
    return rumor_engine_import(optimizer, NULL, rumor_engine_anchor(optimizer), 1, stream, err);
}

void rumor_holding_set_listening(rumor_recovery *self, bool listens)
{
    rumor_exchange_stop_listening(self->exchange);
    rumor_exchange_state state = rumor_exchange_get_state(self->exchange);
    state.listens = listens && !self->kit->sync->traits->lock_step;
    rumor_exchange_set_state(self->exchange, state);
}

bool rumor_holding_is_torn(const rumor_recovery *self)
{
    return self->holding->is_torn;
}

rumor_state *rumor_holding_begin_load(rumor_recovery *self, bool is_resume)
{
    struct rumor_holding *holding = self->holding;
    holding->heals++;
    holding->can_mend = false;
    rumor_donor_note_gap(self->kit->donor);
    if (is_resume) {
        rumor_holding_set_listening(self, false);
    }
    holding->resumes += is_resume;
    /* A checkpoint's comes last, and from another file than the rest. */
    holding->state.has_own_state |= is_resume;
    (void)rumor_holding_state(self);
    return &holding->state;
}

rumor_status rumor_holding_end_load(rumor_recovery *self, rumor_status status)
{
    rumor_state *state = &self->holding->state;
    self->holding->is_torn = status != RUMOR_OK;
    state->has_own_state |= state->progress.step > 0;
    rumor_exchange_set_state(
        self->exchange,
        (rumor_exchange_state){.weight = state->weight, .round_pending = state->round_pending});
    return status;
}

void rumor_holding_begin_step(rumor_recovery *self)
{
    self->holding->state.has_own_state = true;
}

void rumor_holding_set_stretch(rumor_recovery *self, rumor_stretch stretch)
{
    self->holding->state.stretch = stretch;
}
