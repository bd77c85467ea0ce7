/* Copying state between peers at the start of an epoch, and giving up state that has gone bad. */
#include <stdlib.h>

#include "common/macros.h"
#include "common/placement.h"
#include "worker/sync/worker.h"

/* A worker whose state goes bad this often, within this many steps each time, stops. */
enum { MOST_LOSSES = 8, HEALTHY_STEPS = 100 };
/* Host memory travels through the GPU's, which has no room for a second copy of the state. */
enum { GPU_PIECE_BYTES = 16 << 20 };

static rumor_status move_bytes(rumor_worker *worker, uint32_t peer, bool is_send, void *data,
                               size_t bytes, rumor_error *err)
{
    size_t most = worker->device.is_host ? bytes : GPU_PIECE_BYTES;
    for (size_t done = 0; done < bytes; done += most) {
        rumor_transfer transfer = {.peer = peer,
                                   .is_send = is_send,
                                   .on_host = true,
                                   .data = (char *)data + done,
                                   .bytes = RUMOR_MIN(bytes - done, most)};
        rumor_ticket ticket = 0;
        RUMOR_TRY(rumor_sync_post(worker, &transfer, 1, NULL, &ticket, err));
        RUMOR_TRY(rumor_sync_wait(worker, ticket, err));
    }
    return RUMOR_OK;
}

rumor_status rumor_image_send(rumor_worker *worker, uint32_t peer, const rumor_safetensors *image,
                              rumor_error *err)
{
    uint64_t size = image->size;
    RUMOR_TRY(move_bytes(worker, peer, true, &size, sizeof size, err));
    return move_bytes(worker, peer, true, image->bytes, image->size, err);
}

rumor_status rumor_image_receive(rumor_worker *worker, uint32_t peer, rumor_safetensors *image,
                                 rumor_error *err)
{
    *image = (rumor_safetensors){0};
    uint64_t size = 0;
    RUMOR_TRY(move_bytes(worker, peer, false, &size, sizeof size, err));
    void *bytes = size > 0 ? malloc(size) : NULL;
    if (!bytes) {
        return rumor_fail(err, RUMOR_NO_MEMORY, "cannot allocate %llu bytes for rank %u's state",
                          (unsigned long long)size, peer);
    }
    rumor_status status = move_bytes(worker, peer, false, bytes, size, err);
    if (status != RUMOR_OK) {
        free(bytes);
        return status;
    }
    return rumor_safetensors_adopt(bytes, size, image, err);
}

/* Peers that wait for this worker's part in opening an epoch must not wait for ever. */
static rumor_status withdraw(rumor_worker *worker, rumor_error *err)
{
    if (!worker->epoch.is_ready) {
        rumor_control_break_epoch(worker->control, worker->epoch.number, RUMOR_NO_RANK,
                                  "its weights have gone bad");
    }
    return rumor_sync_interrupt(worker, err);
}

rumor_status rumor_heal_discard(rumor_worker *worker, const char *fault, rumor_error *err)
{
    if (!worker->has_held) {
        rumor_error_set(err, RUMOR_INVALID, "the model's starting weights %s", fault);
        rumor_control_fail_job(worker->control, err->message);
        return RUMOR_INVALID;
    }
    if (worker->holding) {
        uint32_t step = worker->state.progress.step;
        bool is_soon = step < (uint64_t)worker->last_lost_step + HEALTHY_STEPS;
        worker->losses_in_a_row = is_soon ? worker->losses_in_a_row + 1 : 1;
        worker->last_lost_step = step;
        worker->holding = false;
        if (worker->losses_in_a_row >= MOST_LOSSES) {
            return rumor_fail(err, RUMOR_ABORTED,
                              "the weights went bad %d times in a row, and at step %u they %s; "
                              "check the data and lower the learning rate",
                              MOST_LOSSES, step, fault);
        }
        rumor_control_say(worker->control, "at step %u the weights %s", step, fault);
        RUMOR_TRY(rumor_saving_offer(worker, err));
        rumor_control_lose_state(worker->control);
    }
    return withdraw(worker, err);
}

rumor_status rumor_heal_commit_state(rumor_worker *worker, rumor_progress progress,
                                     rumor_error *err)
{
    if (!rumor_control_commit_state(worker->control, worker->epoch.number, progress)) {
        return rumor_sync_interrupt(worker, err);
    }
    worker->state.progress = progress;
    worker->holding = worker->has_held = true;
    worker->finish.weight = 0;
    return RUMOR_OK;
}

static rumor_scope scope_of(const rumor_worker *worker, const Rumor__V1__Copy *copy)
{
    const Rumor__V1__GridSpec *grid = worker->epoch.assignment->grid;
    switch (copy->scope) {
    case RUMOR__V1__SCOPE__SCOPE_COMMON:
        return (rumor_scope){.kind = RUMOR_SCOPE_COMMON};
    case RUMOR__V1__SCOPE__SCOPE_OWN_GROUP:
        return (rumor_scope){.kind = RUMOR_SCOPE_OWN_GROUP, .own_group = (int32_t)copy->own_group};
    case RUMOR__V1__SCOPE__SCOPE_OUTER:
        return (rumor_scope){.kind = RUMOR_SCOPE_OUTER};
    case RUMOR__V1__SCOPE__SCOPE_REPLICATED: {
        uint32_t place = rumor_axis_index(grid, "model", copy->target);
        bool is_one_stage = rumor_axis_move(grid, "model", copy->source, place) == copy->target;
        return (rumor_scope){.kind =
                                 is_one_stage ? RUMOR_SCOPE_REPLICATED : RUMOR_SCOPE_LOSS_SCALE};
    }
    default:
        return (rumor_scope){.kind = RUMOR_SCOPE_ALL};
    }
}

static rumor_status donate(rumor_worker *worker, const Rumor__V1__Copy *copy, void *stream,
                           rumor_error *err)
{
    RUMOR_TRY(rumor_guard_measure(worker, stream, err));
    rumor_capture capture = {.scope = scope_of(worker, copy)};
    rumor_safetensors image;
    RUMOR_TRY(rumor_state_capture(&worker->state, &capture, stream, &image, err));
    rumor_status status = rumor_image_send(worker, copy->target, &image, err);
    rumor_safetensors_free(&image);
    return status;
}

static rumor_status take_whole(rumor_worker *worker, rumor_scope scope,
                               const rumor_safetensors *image, rumor_progress progress,
                               rumor_error *err)
{
    rumor_state *state = &worker->state;
    RUMOR_TRY(rumor_image_number(image, "weight", UINT32_MAX, &state->weight, err));
    if (scope.kind == RUMOR_SCOPE_ALL) {
        RUMOR_TRY(rumor_heal_commit_state(worker, progress, err));
    } else {
        /* A newcomer still lacks the tensors of its own replica groups. */
        RUMOR_TRY(rumor_sync_commit(worker, progress, err));
    }
    rumor_saving_skip_before(worker, progress.step);
    return RUMOR_OK;
}

static rumor_status adopt(rumor_worker *worker, rumor_scope scope, const rumor_safetensors *image,
                          void *stream, rumor_error *err)
{
    rumor_state *state = &worker->state;
    rumor_progress theirs;
    RUMOR_TRY(rumor_image_progress(image, &theirs, err));
    bool missed_outer_step =
        scope.kind == RUMOR_SCOPE_OUTER && theirs.outer_steps > state->progress.outer_steps;
    if (rumor_scope_is_whole(scope)) {
        RUMOR_TRY(take_whole(worker, scope, image, theirs, err));
    } else {
        /* Loading would hide that the rest of the state has gone bad. */
        RUMOR_TRY(worker->holding ? rumor_guard_measure(worker, stream, err) : RUMOR_OK);
        rumor_progress progress = state->progress;
        progress.outer_steps = missed_outer_step ? theirs.outer_steps : progress.outer_steps;
        RUMOR_TRY(rumor_sync_commit(worker, progress, err));
    }
    worker->heals++;
    RUMOR_TRY(rumor_state_load(state, scope, &image, 1, stream, err));
    return missed_outer_step
               ? rumor_engine_import(state->optimizer, rumor_engine_anchor(state->optimizer), 1,
                                     stream, err)
               : RUMOR_OK;
}

static rumor_status receive(rumor_worker *worker, const Rumor__V1__Copy *copy, void *stream,
                            rumor_error *err)
{
    rumor_scope scope = scope_of(worker, copy);
    rumor_safetensors image;
    RUMOR_TRY(rumor_image_receive(worker, copy->source, &image, err));
    rumor_status status = adopt(worker, scope, &image, stream, err);
    rumor_safetensors_free(&image);
    uint32_t step = worker->state.progress.step;
    if (status == RUMOR_OK && rumor_scope_is_whole(scope) && step > 0) {
        rumor_control_say(worker->control, "took rank %u's state at step %u", copy->source, step);
    }
    return status;
}

static bool gets_state(const rumor_worker *worker)
{
    const Rumor__V1__Assignment *assignment = worker->epoch.assignment;
    bool gets = assignment->has_restore_case != RUMOR__V1__ASSIGNMENT__HAS_RESTORE__NOT_SET;
    for (size_t i = 0; i < assignment->n_copies; i++) {
        const Rumor__V1__Copy *copy = assignment->copies[i];
        gets |= copy->target == worker->seat->rank && rumor_scope_is_whole(scope_of(worker, copy));
    }
    return gets;
}

rumor_status rumor_heal(rumor_worker *worker, void *stream, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = worker->epoch.assignment;
    if (!worker->holding && worker->has_held && !gets_state(worker)) {
        /* The epoch was planned before this worker's state went bad. */
        return withdraw(worker, err);
    }
    if (assignment->has_restore_case != RUMOR__V1__ASSIGNMENT__HAS_RESTORE__NOT_SET) {
        worker->resumes++;
        RUMOR_TRY(rumor_saving_restore(worker, assignment->restore_step, stream, err));
    }
    for (size_t i = 0; i < assignment->n_copies; i++) {
        const Rumor__V1__Copy *copy = assignment->copies[i];
        RUMOR_TRY(copy->source == worker->seat->rank ? donate(worker, copy, stream, err)
                                                     : receive(worker, copy, stream, err));
    }
    return RUMOR_OK;
}
