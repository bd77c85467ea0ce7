/* The sync in force, and the parts of a worker that are made anew when it changes. */
#include "common/placement.h"
#include "worker/session/internal.h"

rumor_status rumor_session_read_sync(rumor_worker *worker, const Rumor__V1__SyncSpec *sync,
                                     rumor_error *err)
{
    rumor_arena arena = {0};
    Rumor__V1__JobSpec job = *worker->seat->spec;
    job.sync = rumor_message_copy(&arena, sync);
    rumor_status status = job.sync ? rumor_sync_read(&job, worker->seat->rank, &worker->sync, err)
                                   : rumor_fail_memory(err, "the job's sync");
    if (status != RUMOR_OK) {
        rumor_arena_free(&arena);
        return status;
    }
    rumor_arena_free(&worker->sync_arena);
    worker->sync_arena = arena;
    worker->sync_spec = job.sync;
    return RUMOR_OK;
}

rumor_status rumor_session_make_stepper(rumor_worker *worker, void *stream, rumor_error *err)
{
    RUMOR_TRY(rumor_buffers_create(&worker->kit, &worker->buffers, err));
    return rumor_stepper_create(&worker->kit, worker->buffers, stream, &worker->stepper, err);
}

void rumor_session_free_stepper(rumor_worker *worker)
{
    rumor_stepper_destroy(worker->stepper);
    rumor_buffers_destroy(worker->buffers);
    worker->stepper = NULL;
    worker->buffers = NULL;
}

static rumor_status rebuild(rumor_worker *worker, const Rumor__V1__SyncSpec *sync,
                            const rumor_stepper_legacy *legacy, void *stream, rumor_error *err)
{
    rumor_session_free_stepper(worker);
    if (!rumor_sync_keeps_outer_state(worker->sync_spec, sync)) {
        rumor_engine_remove_outer(worker->kit.optimizer);
    }
    RUMOR_TRY(rumor_session_read_sync(worker, sync, err));
    RUMOR_TRY(rumor_session_make_stepper(worker, stream, err));
    rumor_stepper_inherit(worker->stepper, legacy);
    rumor_recovery_refit(worker->recovery, rumor_stepper_exchange(worker->stepper),
                         worker->buffers);
    return RUMOR_OK;
}

/* It goes back to the sync that it had room for, so that its state can still be saved. */
static rumor_status retreat(rumor_worker *worker, const Rumor__V1__SyncSpec *old,
                            const rumor_stepper_legacy *legacy, void *stream, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(worker->channel);
    rumor_error_prefix(err, "changing to sync.algorithm %s", assignment->sync->algorithm);
    if (rebuild(worker, old, legacy, stream, NULL) != RUMOR_OK) {
        return err->code = RUMOR_DEVICE;
    }
    if (err->code != RUMOR_NO_MEMORY || !assignment->sync_is_automatic ||
        rumor_traits_of(assignment->sync->algorithm)->lock_step) {
        return err->code;
    }
    rumor_control_say(worker->control, "%s", err->message);
    rumor_worker_keep_lock_step(worker, "there is no memory for another method");
    return rumor_channel_withdraw(worker->channel, "it has no memory for the new sync", err);
}

static rumor_status adopt(rumor_worker *worker, const Rumor__V1__SyncSpec *sync, void *stream,
                          rumor_error *err)
{
    if (rumor_sync_is_same(sync, worker->sync_spec)) {
        return RUMOR_OK;
    }
    RUMOR_TRY(worker->device.ops->synchronize(&worker->device, stream, err));
    rumor_stepper_legacy legacy = rumor_stepper_bequeath(worker->stepper);
    rumor_arena arena = {0};
    const Rumor__V1__SyncSpec *old = rumor_message_copy(&arena, worker->sync_spec);
    rumor_status status = old ? rebuild(worker, sync, &legacy, stream, err)
                              : rumor_fail_memory(err, "the job's sync");
    if (old && status != RUMOR_OK) {
        status = retreat(worker, old, &legacy, stream, err);
    }
    rumor_arena_free(&arena);
    return status;
}

rumor_status rumor_session_adopt_sync(rumor_worker *worker, void *stream, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(worker->channel);
    if (assignment->sync_before) {
        RUMOR_TRY(adopt(worker, assignment->sync_before, stream, err));
        RUMOR_TRY(rumor_stepper_enter(worker->stepper, stream, err));
    }
    return adopt(worker, assignment->sync, stream, err);
}

void rumor_worker_keep_lock_step(rumor_worker *worker, const char *reason)
{
    rumor_control_need_lock_step(worker->control, reason ? reason : "");
}
