/* The order in which the files of this folder do their parts. */
#include <stdlib.h>

#include "worker/recovery/internal.h"

static const char BAD_WEIGHTS[] = "its weights have gone bad";

static rumor_status begin(rumor_recovery *self, const rumor_recovery_options *options,
                          rumor_error *err)
{
    RUMOR_TRY(rumor_holding_begin(self, options->facts, options->fact_count, err));
    RUMOR_TRY(rumor_feeding_begin(self, err));
    RUMOR_TRY(rumor_saving_begin(self, err));
    RUMOR_TRY(rumor_precautions_begin(self, err));
    RUMOR_TRY(rumor_own_groups_reserve(self, err));
    RUMOR_TRY(rumor_final_mean_reserve(self, err));
    return rumor_publish_begin(self, err);
}

rumor_status rumor_recovery_create(const rumor_recovery_options *options, rumor_recovery **out,
                                   rumor_error *err)
{
    *out = NULL;
    rumor_recovery *self = malloc(sizeof *self);
    if (!self) {
        return rumor_fail_memory(err, "a worker");
    }
    *self = (rumor_recovery){.kit = options->kit,
                             .channel = options->kit->channel,
                             .control = options->control,
                             .spec = rumor_control_seat(options->control)->spec,
                             .exchange = options->exchange,
                             .buffers = options->buffers,
                             .origin = options->origin};
    rumor_status status = begin(self, options, err);
    if (status != RUMOR_OK) {
        rumor_recovery_close_files(self);
        rumor_recovery_destroy(self);
        return status;
    }
    *out = self;
    return RUMOR_OK;
}

void rumor_recovery_refit(rumor_recovery *recovery, rumor_exchange *exchange,
                          rumor_buffers *buffers)
{
    recovery->exchange = exchange;
    recovery->buffers = buffers;
}

void rumor_recovery_close_files(rumor_recovery *recovery)
{
    if (recovery) {
        rumor_saving_close(recovery, rumor_publish_went_astray(recovery),
                           rumor_publish_is_in_output(recovery));
    }
}

void rumor_recovery_destroy(rumor_recovery *recovery)
{
    if (recovery) {
        rumor_final_mean_release(recovery);
        rumor_recipient_destroy(recovery->recipient);
        rumor_arena_free(&recovery->arena);
        free(recovery);
    }
}

static rumor_status do_work(rumor_recovery *self, void *stream, Rumor__V1__Result *result,
                            rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->channel);
    if (!rumor_recovery_look(self).holds && rumor_holding_has_held(self) &&
        !rumor_heal_is_planned(self)) {
        /* The epoch was planned before this worker's state went bad. */
        return rumor_channel_withdraw(self->channel, BAD_WEIGHTS, err);
    }
    if (rumor_holding_is_torn(self) && !rumor_heal_is_planned(self)) {
        return rumor_fail(err, RUMOR_ABORTED,
                          "its copy of the state was cut short, and nobody is left to complete it");
    }
    RUMOR_TRY(rumor_feeding_settle(self, stream, err));
    bool fell_back = false;
    if (assignment->has_restore_case != RUMOR__V1__ASSIGNMENT__HAS_RESTORE__NOT_SET) {
        RUMOR_TRY(rumor_saving_check_rewind(self, assignment->restore_step, err));
        RUMOR_TRY(rumor_restore(self, assignment->restore_step, stream, &fell_back, err));
    }
    RUMOR_TRY(rumor_heal(self, stream, err));
    if (!assignment->mixes) {
        return RUMOR_OK;
    }
    if (assignment->purpose != RUMOR__V1__PURPOSE__PURPOSE_PUBLISH) {
        RUMOR_TRY(
            rumor_guard_note_company(self->kit->guard, assignment->nodes->size > 1, stream, err));
    }
    RUMOR_TRY(rumor_feeding_offer(self, stream, err));
    RUMOR_TRY(rumor_starting_point_agree(self, fell_back, stream, err));
    if (assignment->converts) {
        rumor_status status = rumor_convert(self, stream, err);
        rumor_donor_note_gap(self->kit->donor);
        RUMOR_TRY(status);
    }
    result->steps = rumor_channel_progress(self->channel).step;
    switch (assignment->purpose) {
    case RUMOR__V1__PURPOSE__PURPOSE_MEAN:
        return rumor_final_mean_take(self, stream, result, err);
    case RUMOR__V1__PURPOSE__PURPOSE_PUBLISH:
        return rumor_publish(self, stream, result, err);
    default:
        return RUMOR_OK;
    }
}

rumor_status rumor_recovery_approach(rumor_recovery *recovery, void *stream, rumor_error *err)
{
    return rumor_feeding_is_all(recovery) ? RUMOR_OK : rumor_holding_mend(recovery, stream, err);
}

rumor_status rumor_recovery_enter(rumor_recovery *recovery, void *stream, rumor_error *err)
{
    rumor_final_mean_drop(recovery);
    if (rumor_feeding_is_all(recovery)) {
        return rumor_feeding_take_up(recovery, stream, err);
    }
    Rumor__V1__Result result = RUMOR__V1__RESULT__INIT;
    RUMOR_TRY(do_work(recovery, stream, &result, err));
    RUMOR_TRY(rumor_channel_open(recovery->channel, &result, err));
    rumor_holding_gain(recovery);
    return RUMOR_OK;
}

rumor_status rumor_recovery_heed_guard(rumor_recovery *recovery, rumor_error *err)
{
    const char *fault = rumor_guard_fault(recovery->kit->guard);
    if (!fault) {
        return RUMOR_OK;
    }
    if (!rumor_holding_has_held(recovery)) {
        rumor_error_set(err, RUMOR_INVALID, "the model's starting weights %s", fault);
        rumor_saving_fail_job(recovery, err->message);
        return RUMOR_INVALID;
    }
    RUMOR_TRY(rumor_holding_lose(recovery, fault, err));
    rumor_guard_forget_fault(recovery->kit->guard);
    rumor_saving_offer(recovery);
    rumor_control_lose_state(recovery->control);
    (void)rumor_channel_withdraw(recovery->channel, BAD_WEIGHTS, NULL);
    return RUMOR_OK;
}

rumor_status rumor_recovery_before_step(rumor_recovery *recovery, void *stream, rumor_error *err)
{
    rumor_holding_begin_step(recovery);
    rumor_precautions_heed_refusal(recovery, stream);
    return rumor_recovery_look(recovery).holds ? rumor_saving_periodic(recovery, stream, err)
                                               : rumor_channel_interrupt(recovery->channel, err);
}

rumor_status rumor_recovery_follow(rumor_recovery *recovery, const rumor_view *view, void *stream,
                                   rumor_error *err)
{
    RUMOR_TRY(rumor_final_mean_adopt(recovery, view->mean_epoch, stream, err));
    if (view->wants_save && view->verdict == RUMOR_OK && !rumor_recovery_is_fed(recovery, view)) {
        rumor_precautions_save(recovery, view->save_step, stream);
    }
    return RUMOR_OK;
}
