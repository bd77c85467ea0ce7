/* A communicator's phases, and the abort; see communicator.h. */
#include "worker/transport/nccl/communicator.h"

#include "common/clock.h"

void rumor_communicator_free(rumor_communicator *self)
{
    rumor_attendant_stop(&self->attendant);
    rumor_nccl_calls_free(&self->calls);
}

static void ask(rumor_communicator *self, rumor_attendant_call *call)
{
    self->phase = RUMOR_COMMUNICATOR_CALLING;
    self->called_at = rumor_now_seconds();
    rumor_attendant_ask(&self->attendant, call, &self->calls);
}

rumor_status rumor_communicator_join(rumor_communicator *self,
                                     const rumor_transport_options *options,
                                     const rumor_nccl_seat *seat, rumor_error *err)
{
    if (!self->attendant.has_thread) {
        rumor_communicator_free(self); /* what an earlier attempt has left */
        RUMOR_TRY(rumor_nccl_calls_init(&self->calls, &options->device, err));
        RUMOR_TRY(rumor_attendant_start(&self->attendant, options, err));
    }
    self->calls.seat = *seat;
    self->calls.work = (rumor_nccl_work){0};
    ask(self, rumor_nccl_join);
    return RUMOR_OK;
}

void rumor_communicator_launch(rumor_communicator *self, const rumor_nccl_work *work)
{
    self->calls.work = *work;
    ask(self, rumor_nccl_launch);
}

bool rumor_communicator_is_launching(const rumor_communicator *self)
{
    return self->phase == RUMOR_COMMUNICATOR_CALLING || self->phase == RUMOR_COMMUNICATOR_STARTING;
}

rumor_status rumor_communicator_poll(rumor_communicator *self, rumor_error *err)
{
    bool answered = false;
    if (self->attendant.call) {
        RUMOR_TRY(rumor_attendant_poll(&self->attendant, &answered, err));
    }
    if (self->phase == RUMOR_COMMUNICATOR_CALLING && answered) {
        self->phase = RUMOR_COMMUNICATOR_STARTING;
    }
    if (self->phase == RUMOR_COMMUNICATOR_CALLING || !self->calls.comm) {
        return RUMOR_OK;
    }
    /* Asked after the attendant, since an error can be what ended the kernel. */
    const rumor_nccl_work *work = &self->calls.work;
    ncclResult_t state = ncclSuccess;
    ncclResult_t asked = ncclCommGetAsyncError(self->calls.comm, &state);
    RUMOR_TRY(rumor_nccl_check(asked, "report its state", err));
    bool has_work = work->collective || work->operations;
    RUMOR_TRY(rumor_nccl_check(state, has_work ? "reach a peer" : "join the epoch", err));
    if (self->phase == RUMOR_COMMUNICATOR_STARTING && state == ncclSuccess) {
        self->phase = has_work ? RUMOR_COMMUNICATOR_RUNNING : RUMOR_COMMUNICATOR_IDLE;
        if (has_work) {
            rumor_attendant_ask(&self->attendant, rumor_nccl_finish, &self->calls);
        }
    } else if (self->phase == RUMOR_COMMUNICATOR_RUNNING && answered) {
        self->phase = RUMOR_COMMUNICATOR_IDLE;
        for (size_t i = 0; i < work->count; i++) {
            work->operations[i].done = true;
        }
    }
    return RUMOR_OK;
}

static void abort_one(rumor_communicator *self)
{
    if (self->phase == RUMOR_COMMUNICATOR_CALLING) {
        rumor_attendant_settle(&self->attendant);
    }
    if (self->calls.comm) {
        ncclCommAbort(self->calls.comm);
        self->calls.comm = NULL;
    }
}

/* Within a group, an abort stops its kernel at once and leaves the freeing, which waits for every
 * kernel, to the group's end. But it does wait for a launch, which another's kernel can hold up. */
void rumor_communicators_abort(rumor_communicator *all, size_t count)
{
    bool has_any = false;
    for (size_t i = 0; i < count; i++) {
        has_any = has_any || all[i].phase != RUMOR_COMMUNICATOR_IDLE || all[i].calls.comm;
    }
    if (!has_any) {
        return;
    }
    ncclGroupStart();
    for (size_t i = 0; i < count; i++) {
        if (!rumor_communicator_is_launching(&all[i])) {
            abort_one(&all[i]);
        }
    }
    for (size_t i = 0; i < count; i++) {
        abort_one(&all[i]);
    }
    ncclGroupEnd();
    for (size_t i = 0; i < count; i++) {
        rumor_nccl_calls *calls = &all[i].calls;
        rumor_attendant_settle(&all[i].attendant);
        if (all[i].phase != RUMOR_COMMUNICATOR_IDLE) {
            calls->device.ops->synchronize(&calls->device, calls->stream, NULL);
        }
        all[i].phase = RUMOR_COMMUNICATOR_IDLE;
    }
}
