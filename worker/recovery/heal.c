/* Copying state between peers at the start of an epoch. */
#include <stdlib.h>

#include "common/placement.h"
#include "worker/recovery/internal.h"

static rumor_status send_image(rumor_channel *channel, uint32_t peer,
                               const rumor_safetensors *image, rumor_error *err)
{
    uint64_t size = image->size;
    RUMOR_TRY(rumor_channel_move(channel, peer, true, &size, sizeof size, err));
    return rumor_channel_move(channel, peer, true, image->bytes, image->size, err);
}

/* It is staged whole, so that a donor's death leaves the old state as it was. */
static rumor_status receive_image(rumor_channel *channel, uint32_t peer, rumor_safetensors *image,
                                  rumor_error *err)
{
    *image = (rumor_safetensors){0};
    uint64_t size = 0;
    RUMOR_TRY(rumor_channel_move(channel, peer, false, &size, sizeof size, err));
    void *bytes = size > 0 ? malloc(size) : NULL;
    if (!bytes) {
        return rumor_fail(err, RUMOR_NO_MEMORY, "cannot allocate %llu bytes for rank %u's state",
                          (unsigned long long)size, peer);
    }
    rumor_status status = rumor_channel_move(channel, peer, false, bytes, size, err);
    if (status != RUMOR_OK) {
        free(bytes);
        return status;
    }
    return rumor_safetensors_adopt(bytes, size, image, err);
}

static rumor_scope scope_of(const rumor_recovery *self, const Rumor__V1__Copy *copy)
{
    const Rumor__V1__GridSpec *grid = rumor_channel_assignment(self->channel)->grid;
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

static rumor_status donate(rumor_recovery *self, const Rumor__V1__Copy *copy, void *stream,
                           rumor_error *err)
{
    RUMOR_TRY(rumor_guard_measure(self->kit->guard, stream, err));
    rumor_capture capture = {.scope = scope_of(self, copy)};
    rumor_safetensors image;
    RUMOR_TRY(rumor_state_capture(rumor_holding_state(self), &capture, stream, &image, err));
    rumor_status status = send_image(self->channel, copy->target, &image, err);
    rumor_safetensors_free(&image);
    return status;
}

static rumor_status commit_copy(rumor_recovery *self, rumor_scope scope, rumor_progress theirs,
                                bool missed_outer_step, void *stream, rumor_error *err)
{
    if (rumor_scope_is_whole(scope)) {
        /* Otherwise a newcomer still lacks the tensors of its own replica groups. */
        RUMOR_TRY(scope.kind == RUMOR_SCOPE_ALL ? rumor_holding_commit(self, theirs, err)
                                                : rumor_channel_commit(self->channel, theirs, err));
        rumor_saving_skip_before(self, theirs.step);
        return RUMOR_OK;
    }
    /* Loading would hide that the rest of the state has gone bad. */
    if (rumor_recovery_look(self).holds) {
        RUMOR_TRY(rumor_guard_measure(self->kit->guard, stream, err));
    }
    rumor_progress progress = rumor_channel_progress(self->channel);
    progress.outer_steps = missed_outer_step ? theirs.outer_steps : progress.outer_steps;
    return rumor_channel_commit(self->channel, progress, err);
}

static rumor_status adopt(rumor_recovery *self, rumor_scope scope, const rumor_safetensors *image,
                          void *stream, rumor_error *err)
{
    rumor_optimizer *optimizer = self->kit->optimizer;
    rumor_progress theirs;
    double weight = 0;
    RUMOR_TRY(rumor_image_progress(image, &theirs, err));
    RUMOR_TRY(rumor_image_number(image, "weight", UINT32_MAX, &weight, err));
    bool missed_outer_step = scope.kind == RUMOR_SCOPE_OUTER &&
                             theirs.outer_steps > rumor_channel_progress(self->channel).outer_steps;
    RUMOR_TRY(commit_copy(self, scope, theirs, missed_outer_step, stream, err));
    rumor_state *state = rumor_holding_begin_load(self, false);
    state->weight = rumor_scope_is_whole(scope) ? weight : state->weight;
    RUMOR_TRY(rumor_holding_end_load(self, rumor_state_load(state, scope, &image, 1, stream, err)));
    return missed_outer_step ? rumor_engine_import(optimizer, NULL, rumor_engine_anchor(optimizer),
                                                   1, stream, err)
                             : RUMOR_OK;
}

static rumor_status receive(rumor_recovery *self, const Rumor__V1__Copy *copy, void *stream,
                            rumor_error *err)
{
    rumor_scope scope = scope_of(self, copy);
    rumor_safetensors image;
    RUMOR_TRY(receive_image(self->channel, copy->source, &image, err));
    rumor_status status = adopt(self, scope, &image, stream, err);
    rumor_safetensors_free(&image);
    uint32_t step = rumor_channel_progress(self->channel).step;
    if (status == RUMOR_OK && rumor_scope_is_whole(scope) && step > 0) {
        rumor_control_say(self->control, "took rank %u's state at step %u", copy->source, step);
    }
    return status;
}

bool rumor_heal_is_planned(const rumor_recovery *self)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->channel);
    bool gets = assignment->has_restore_case != RUMOR__V1__ASSIGNMENT__HAS_RESTORE__NOT_SET;
    for (size_t i = 0; i < assignment->n_copies; i++) {
        const Rumor__V1__Copy *copy = assignment->copies[i];
        gets |= copy->target == self->origin->rank && rumor_scope_is_whole(scope_of(self, copy));
    }
    return gets;
}

rumor_status rumor_heal(rumor_recovery *self, void *stream, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->channel);
    for (size_t i = 0; i < assignment->n_copies; i++) {
        const Rumor__V1__Copy *copy = assignment->copies[i];
        RUMOR_TRY(copy->source == self->origin->rank ? donate(self, copy, stream, err)
                                                     : receive(self, copy, stream, err));
    }
    return RUMOR_OK;
}
