/* Saves that a worker makes and then goes on, in case it gets no chance later. */
#include "worker/recovery/internal.h"

struct rumor_precautions {
    uint32_t heeded_refusals;
    uint32_t unsaved_step; /* a save at it failed, and is not tried again */
    /* See rumor_worker_pool_alarms. */
    enum { ON_ITS_OWN, POOL_IS_CALM, POOL_IS_ALARMED } alarm;
};

rumor_status rumor_precautions_begin(rumor_recovery *self, rumor_error *err)
{
    self->precautions = RUMOR_NEW(&self->arena, struct rumor_precautions, 1);
    return self->precautions ? RUMOR_OK : rumor_fail_memory(err, "a worker");
}

void rumor_precautions_save(rumor_recovery *self, uint32_t step, void *stream)
{
    const char *whereabouts = NULL;
    rumor_error problem = {0};
    if (self->precautions->unsaved_step != step && rumor_recovery_look(self).holds &&
        (rumor_holding_mend(self, stream, &problem) != RUMOR_OK ||
         rumor_recovery_save_last(self, step, stream, &whereabouts, &problem) != RUMOR_OK)) {
        self->precautions->unsaved_step = step;
        rumor_error_prefix(&problem, "step %u was not saved", step);
        rumor_control_warn(self->control, problem.message);
    }
}

static void save_now(rumor_recovery *self, uint32_t refusals, void *stream)
{
    self->precautions->heeded_refusals = refusals;
    rumor_precautions_save(self, rumor_channel_progress(self->channel).step, stream);
}

void rumor_precautions_heed_refusal(rumor_recovery *self, void *stream)
{
    struct rumor_precautions *own = self->precautions;
    uint32_t refusals = rumor_control_look(self->control).refusals;
    if (self->kit->sync->is_sharded && !self->spec->model) {
        /* A program's shards pool their alarms in every step. */
        if (rumor_channel_take_alarm(self->channel)) {
            save_now(self, refusals, stream);
        }
    } else if (own->alarm == POOL_IS_ALARMED) {
        own->alarm = POOL_IS_CALM;
        save_now(self, refusals, stream);
    } else if (own->alarm == ON_ITS_OWN && refusals != own->heeded_refusals) {
        save_now(self, refusals, stream);
    }
}

rumor_status rumor_recovery_pool_alarms(rumor_recovery *recovery, void *stream, rumor_error *err)
{
    struct rumor_precautions *own = recovery->precautions;
    double alarm = rumor_control_look(recovery->control).refusals != own->heeded_refusals;
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, &alarm, 1};
    const Rumor__V1__Team *replica = rumor_channel_assignment(recovery->channel)->replica;
    RUMOR_TRY(rumor_channel_reduce(recovery->channel, replica, &part, 1, stream, err));
    own->alarm = alarm > 0 ? POOL_IS_ALARMED : POOL_IS_CALM;
    return RUMOR_OK;
}

void rumor_recovery_bide(rumor_recovery *recovery, const rumor_view *view, void *stream)
{
    /* With nothing else to do, it costs nothing to be ready for the worst. */
    if ((double)view->silent_ms > recovery->spec->timeouts->lease_seconds * 1000 ||
        view->refusals != recovery->precautions->heeded_refusals) {
        save_now(recovery, view->refusals, stream);
    }
    /* The job may have lost a shard, and others may have completed a checkpoint since it last
     * looked. */
    if (view->paused) {
        rumor_saving_offer_again(recovery);
    }
}
