#include "worker/exchange/gradients.h"

#include <string.h>

#include "common/macros.h"

/* A tally counts each tensor's gradients, and then the replicas that train. */
struct rumor_gradients {
    const rumor_kit *kit;
    rumor_buffers *buffers;
    bool are_shared;
    double *present; /* for each tensor */
    double *own_tally;
    double *team_tally;
    double *replicas; /* for each section */
    uint32_t aligned_epoch;
    uint32_t aligned_step;
};

static bool has_replicators(const rumor_kit *kit)
{
    bool replicates = false;
    for (size_t i = 0; i < kit->layout->section_count; i++) {
        replicates |= kit->layout->sections[i].replicated;
    }
    return replicates && kit->sync->model_axis >= 0;
}

bool rumor_gradients_are_shared(const rumor_kit *kit)
{
    return kit->sync->shares_gradients || has_replicators(kit);
}

const Rumor__V1__Team *rumor_gradients_replicators(const rumor_kit *kit)
{
    return has_replicators(kit)
               ? rumor_channel_assignment(kit->channel)->axes[kit->sync->model_axis]
               : NULL;
}

rumor_gradients *rumor_gradients_create(rumor_arena *arena, const rumor_kit *kit,
                                        rumor_buffers *buffers)
{
    rumor_gradients *self = RUMOR_NEW(arena, rumor_gradients, 1);
    if (!self) {
        return NULL;
    }
    size_t length = kit->layout->tensor_count + 1;
    *self = (rumor_gradients){.kit = kit,
                              .buffers = buffers,
                              .are_shared = rumor_gradients_are_shared(kit),
                              .present = RUMOR_NEW(arena, double, length),
                              .own_tally = RUMOR_NEW(arena, double, length),
                              .team_tally = RUMOR_NEW(arena, double, length),
                              .replicas = RUMOR_NEW(arena, double, kit->layout->section_count)};
    return self->present && self->own_tally && self->team_tally && self->replicas ? self : NULL;
}

static const Rumor__V1__Team *sharers_of(const rumor_kit *kit)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(kit->channel);
    return kit->sync->traits->lock_step ? assignment->replicas : assignment->group;
}

static rumor_status average_external(const rumor_kit *kit, const rumor_range *range, void *stream,
                                     rumor_error *err)
{
    const Rumor__V1__Team *sharers = sharers_of(kit);
    RUMOR_TRY(rumor_guard_measure(kit->guard, stream, err));
    RUMOR_TRY(rumor_engine_export(kit->optimizer, range, kit->flat, 1, stream, err));
    rumor_magnitude magnitude = rumor_guard_magnitude(kit->guard);
    rumor_guard_bid bid;
    rumor_reduce_part parts[] = {rumor_guard_place_bid(magnitude, &bid),
                                 rumor_kit_flat_part(kit, range)};
    RUMOR_TRY(rumor_channel_reduce(kit->channel, sharers, parts, RUMOR_COUNT(parts), stream, err));
    RUMOR_TRY(rumor_guard_judge(kit->guard, magnitude, &bid, err));
    return rumor_engine_average(kit->optimizer, range, kit->flat, sharers->size, stream, err);
}

/* It needs no commit: whoever misses it does it again with the others in the next epoch. */
rumor_status rumor_gradients_align(rumor_gradients *gradients, void *stream, rumor_error *err)
{
    const rumor_kit *kit = gradients->kit;
    uint32_t epoch = rumor_channel_epoch(kit->channel);
    uint32_t step = rumor_channel_progress(kit->channel).step;
    bool is_done = gradients->aligned_epoch == epoch && gradients->aligned_step == step;
    if (!kit->sync->shares_gradients || is_done || sharers_of(kit)->size < 2) {
        return RUMOR_OK;
    }
    for (size_t i = 0; i < kit->layout->section_count; i++) {
        if (kit->layout->sections[i].external) {
            RUMOR_TRY(average_external(kit, &kit->layout->sections[i].range, stream, err));
        }
    }
    RUMOR_TRY(rumor_buffers_agree(gradients->buffers, sharers_of(kit), step, stream, err));
    gradients->aligned_epoch = epoch;
    gradients->aligned_step = step;
    return RUMOR_OK;
}

/* A new rate reaches each rank at a moment of its own, but they must all take it in one step. */
static rumor_reduce_part rate_part(rumor_update *update)
{
    return (rumor_reduce_part){RUMOR_MAX_HOST_DOUBLES, &update->lr_scale, 1};
}

static rumor_status sum_replicated(const rumor_kit *kit, rumor_update *update, void *stream,
                                   rumor_error *err)
{
    const Rumor__V1__Team *team = rumor_gradients_replicators(kit);
    for (size_t i = 0; team && i < kit->layout->section_count; i++) {
        if (kit->layout->sections[i].replicated) {
            rumor_reduce_part parts[] = {rumor_kit_flat_part(kit, &kit->layout->sections[i].range),
                                         rate_part(update)};
            RUMOR_TRY(
                rumor_channel_reduce(kit->channel, team, parts, RUMOR_COUNT(parts), stream, err));
        }
    }
    return RUMOR_OK;
}

/* The tally, the guard's bid and the rate travel with the team's first section. The tally is left
 * in `team_tally`. */
static rumor_status sum_over_team(rumor_gradients *self, const Rumor__V1__Team *team,
                                  int32_t own_group, rumor_update *update, void *stream,
                                  rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    const rumor_engine_layout *layout = kit->layout;
    size_t length = layout->tensor_count + 1;
    memcpy(self->team_tally, self->own_tally, length * sizeof(double));
    rumor_magnitude magnitude = rumor_guard_magnitude(kit->guard);
    rumor_guard_bid bid;
    rumor_reduce_part parts[4] = {{RUMOR_SUM_HOST_DOUBLES, self->team_tally, length},
                                  rumor_guard_place_bid(magnitude, &bid),
                                  rate_part(update)};
    size_t count = 3;
    for (size_t i = 0; i < layout->section_count; i++) {
        if (layout->sections[i].own_group == own_group && !layout->sections[i].external) {
            parts[count++] = rumor_kit_flat_part(kit, &layout->sections[i].range);
            RUMOR_TRY(rumor_channel_reduce(kit->channel, team, parts, count, stream, err));
            self->replicas[i] = RUMOR_MAX(self->team_tally[layout->tensor_count], 1);
            count = 0;
        }
    }
    if (count > 0) {
        RUMOR_TRY(rumor_channel_reduce(kit->channel, team, parts, count, stream, err));
    }
    for (size_t i = 0; i < layout->tensor_count; i++) {
        if (layout->tensors[i].own_group == own_group) {
            self->present[i] = self->team_tally[i];
        }
    }
    return rumor_guard_judge(kit->guard, magnitude, &bid, err);
}

/* The caller's own optimizer needs somewhere to find a gradient that only its peers had. */
static rumor_status ask_for_gradients(const rumor_gradients *self, rumor_error *err)
{
    const rumor_hooks *hooks = self->kit->hooks;
    for (uint32_t i = 0; hooks->add_gradient && i < self->kit->layout->tensor_count; i++) {
        if (self->present[i] > 0 && self->own_tally[i] == 0) {
            RUMOR_TRY(hooks->add_gradient(hooks->context, i, err));
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_gradients_reduce(rumor_gradients *gradients, bool has_finished, void *stream,
                                    rumor_update *update, uint32_t *training, rumor_error *err)
{
    const rumor_kit *kit = gradients->kit;
    *training = !has_finished;
    if (!gradients->are_shared) {
        return RUMOR_OK;
    }
    /* Gradients of weights that have gone bad are bad too. */
    const Rumor__V1__Team *sharers = sharers_of(kit);
    if (sharers->size > 1) {
        RUMOR_TRY(rumor_guard_measure(kit->guard, stream, err));
    }
    size_t last = kit->layout->tensor_count;
    RUMOR_TRY(rumor_engine_gather(kit->optimizer, has_finished, kit->flat, gradients->own_tally,
                                  stream, err));
    gradients->own_tally[last] = *training;
    RUMOR_TRY(sum_replicated(kit, update, stream, err));
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(kit->channel);
    for (size_t i = 0; i < assignment->n_own_groups; i++) {
        RUMOR_TRY(
            sum_over_team(gradients, assignment->own_groups[i], (int32_t)i, update, stream, err));
    }
    RUMOR_TRY(sum_over_team(gradients, sharers, RUMOR_COMMON_GROUP, update, stream, err));
    *training = (uint32_t)gradients->team_tally[last];
    /* A node's members go bad together, so where there are other nodes those must judge. */
    if (sharers->size > 1 && sharers->size == assignment->replicas->size) {
        rumor_guard_settle(kit->guard, rumor_guard_magnitude(kit->guard).now, NULL);
    }

    update->reduced = kit->flat;
    update->replicas = gradients->replicas;
    update->present = gradients->present;
    /* One replica's NaN must not reach the others' models. */
    update->force_check = sharers->size > 1;
    return ask_for_gradients(gradients, err);
}
