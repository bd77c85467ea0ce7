/* Holding the mean model in the tensors for a while, with the worker's own weights aside. */
#include "worker/session/internal.h"

static bool is_alone(const rumor_worker *worker)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(worker->channel);
    return assignment->mixes && assignment->nodes->size == 1;
}

/* One that is alone in its epoch borrows too, since its peers may be doing so just now. */
static bool must_borrow(const rumor_worker *worker)
{
    const rumor_traits *traits = worker->sync.traits;
    if (traits->lock_step || worker->origin.replicas == worker->sync_spec->group->size) {
        return false;
    }
    return traits->uses_graph || (!traits->overlaps && !worker->averaging.ended_round);
}

static bool anchor_is_mean(const rumor_worker *worker)
{
    const rumor_traits *traits = worker->sync.traits;
    return traits->overlaps && !traits->uses_graph && !is_alone(worker);
}

static rumor_status hold_known_mean(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_averaging *self = &worker->averaging;
    rumor_kit *kit = &worker->kit;
    if (self->has_sent_early) {
        RUMOR_TRY(kit->device->ops->allocate(kit->device, kit->layout->flat_count * sizeof(float),
                                             (void **)&self->room, err));
    }
    RUMOR_TRY(
        rumor_session_set_weights_aside(worker, self->room ? self->room : kit->flat, stream, err));
    if (anchor_is_mean(worker)) {
        RUMOR_TRY(rumor_engine_import(kit->optimizer, NULL, rumor_engine_anchor(kit->optimizer), 1,
                                      stream, err));
    }
    if (worker->phase != RUMOR_AWAY) {
        rumor_control_linger(worker->control);
    }
    return RUMOR_OK;
}

static rumor_status begin(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_averaging *self = &worker->averaging;
    rumor_pace_forget(&worker->pace);
    rumor_session_tell_world(worker, RUMOR_WORLD_GOES_AWAY);
    self->is_on = true;
    return must_borrow(worker) ? rumor_session_borrow(worker, stream, err)
                               : hold_known_mean(worker, stream, err);
}

static rumor_status end(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_averaging *self = &worker->averaging;
    self->is_on = false;
    RUMOR_TRY(rumor_session_put_weights_back(worker, stream, err));
    worker->device.ops->release(&worker->device, self->room);
    self->room = NULL;
    if (worker->phase == RUMOR_AWAY) {
        return RUMOR_OK;
    }
    if (rumor_channel_check(worker->channel, NULL) != RUMOR_OK) {
        /* Steps from the model that it left with would be thrown away. */
        rumor_stepper_stop_stepping_alone(worker->stepper, false);
        rumor_session_move(worker, RUMOR_AWAY);
        self->has_lost_seat = true;
        return RUMOR_OK;
    }
    rumor_control_set_activity(worker->control, rumor_phase_activity(worker->phase));
    rumor_session_tell_world(worker, RUMOR_WORLD_IS_READY);
    return RUMOR_OK;
}

/* A hook sees the final model, or one that is being saved. */
static bool is_in_hook(const rumor_worker *worker)
{
    return worker->call_depth > 1;
}

rumor_status rumor_worker_begin_averaged(rumor_worker *worker, void *stream, rumor_error *err)
{
    if (worker->averaging.is_on) {
        return rumor_fail(err, RUMOR_PRECONDITION, "the tensors hold the mean model already");
    }
    RUMOR_TRY(rumor_call_begin_on(worker, RUMOR_ONCE_JOINED, stream, err));
    rumor_error problem = {0};
    rumor_status status = is_in_hook(worker) ? RUMOR_OK : begin(worker, stream, &problem);
    return rumor_call_end(worker, status, &problem, err);
}

rumor_status rumor_worker_end_averaged(rumor_worker *worker, void *stream, rumor_error *err)
{
    if (!worker->averaging.is_on) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_call_begin_on(worker, RUMOR_ONCE_JOINED, stream, err));
    rumor_error problem = {0};
    return rumor_call_end(worker, end(worker, stream, &problem), &problem, err);
}
