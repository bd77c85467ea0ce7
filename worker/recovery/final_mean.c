/* The job's last mean. It is taken in `flat`, and adopted once the coordinator has committed it, so
 * until then the weights are as they were, and a loss costs only another try. */
#include <math.h>

#include "common/macros.h"
#include "common/split.h"
#include "worker/recovery/internal.h"
#include "worker/recovery/own_groups.h"
#include "worker/recovery/shadows.h"
#include "worker/recovery/weights.h"

/* The link needs room for half of what it sums at once, so the model goes in slices. */
enum { SLICES = 16, LEAST_SLICE = 1 << 20 };

/* Only the models of the best standing that any worker has go into the mean. */
typedef enum {
    HAS_TRAINED,
    HAS_FOLLOWED, /* others' steps, and perhaps not at their rate */
    LISTENS,      /* it has healed, and its weights are still old */
    STANDINGS,
} standing;

struct rumor_final_mean {
    /* Push-sum's w as the caller finished, which the next epoch forgets. 0 until then. */
    double weight;
    uint32_t generation; /* of the state that had it */
    bool has_followed;
    void *reserve; /* given up for the link's sake when the mean is taken */
    rumor_weights weights;
    bool is_in_flat;      /* else the weights are the mean already */
    uint32_t taken_epoch; /* whose mean is not yet adopted */
    uint32_t adopted_epoch;
};

/* What the replicas have found out about each other. */
typedef struct {
    double own_weight; /* 0 if this model does not count */
    double total_weight;
    bool replicas_differ;
    bool groups_differ; /* some group's members do */
} census;

static size_t slice_count(const rumor_recovery *self)
{
    size_t count = self->kit->layout->flat_count;
    return RUMOR_MIN(RUMOR_MAX(count / SLICES, LEAST_SLICE), count);
}

static rumor_status reserve(rumor_recovery *self, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    struct rumor_final_mean *finish = self->final_mean =
        RUMOR_NEW(&self->arena, struct rumor_final_mean, 1);
    if (!finish) {
        return rumor_fail_memory(err, "room on the host");
    }
    rumor_device *device = kit->device;
    RUMOR_TRY(
        device->ops->allocate(device, slice_count(self) * sizeof(float), &finish->reserve, err));
    /* Host memory is not had until it is touched, and rounds may use only a part of `flat`. */
    if (device->is_host && self->origin->replicas > 1) {
        RUMOR_TRY(device->ops->zero(device, kit->flat, kit->layout->flat_count * sizeof(float),
                                    NULL, err));
    }
    return rumor_weights_open(&finish->weights, kit, &self->arena, err);
}

rumor_status rumor_final_mean_reserve(rumor_recovery *self, rumor_error *err)
{
    rumor_status status = reserve(self, err);
    return status == RUMOR_OK ? RUMOR_OK
                              : rumor_fail_within(err, status, "no room for the final mean");
}

void rumor_final_mean_release(rumor_recovery *self)
{
    rumor_own_groups_release(self);
    rumor_device *device = self->kit->device;
    if (self->final_mean) {
        device->ops->release(device, self->final_mean->reserve);
    }
}

void rumor_recovery_note_following(rumor_recovery *recovery)
{
    recovery->final_mean->has_followed = true;
}

rumor_status rumor_recovery_keep_model(rumor_recovery *recovery, void *stream, rumor_error *err)
{
    struct rumor_final_mean *finish = recovery->final_mean;
    RUMOR_TRY(rumor_guard_measure(recovery->kit->guard, stream, err));
    finish->weight = rumor_exchange_get_state(recovery->exchange).weight;
    finish->generation = rumor_holding_generation(recovery);
    return RUMOR_OK;
}

static rumor_status weigh(rumor_recovery *self, census *found, void *stream, rumor_error *err)
{
    const struct rumor_final_mean *finish = self->final_mean;
    standing own = finish->has_followed ? HAS_FOLLOWED : HAS_TRAINED;
    own = rumor_exchange_get_state(self->exchange).listens ? LISTENS : own;
    double weights[STANDINGS] = {0};
    weights[own] = finish->weight;
    rumor_magnitude magnitude = rumor_guard_magnitude(self->kit->guard);
    rumor_guard_bid bid;
    rumor_reduce_part parts[] = {{RUMOR_SUM_HOST_DOUBLES, weights, STANDINGS},
                                 rumor_guard_place_bid(magnitude, &bid)};
    RUMOR_TRY(rumor_channel_reduce(self->channel, rumor_channel_assignment(self->channel)->replicas,
                                   parts, RUMOR_COUNT(parts), stream, err));
    standing best = HAS_TRAINED;
    while (best < own && weights[best] == 0) {
        best++;
    }
    found->own_weight = best == own ? finish->weight : 0;
    found->total_weight = weights[best];
    return rumor_guard_judge(self->kit->guard, magnitude, &bid, err);
}

/* Equal numbers have a highest that is also their lowest. */
static rumor_status compare_over(rumor_recovery *self, const Rumor__V1__Team *team,
                                 const rumor_weights_hash *hash, double *differ, void *stream,
                                 rumor_error *err)
{
    double highest[] = {hash->low, -hash->low, hash->high, -hash->high};
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, highest, RUMOR_COUNT(highest)};
    RUMOR_TRY(rumor_channel_reduce(self->channel, team, &part, 1, stream, err));
    *differ = highest[0] != -highest[1] || highest[2] != -highest[3];
    return RUMOR_OK;
}

/* Even in lock step a script may have changed its weights, so only their hashes are proof. */
static rumor_status compare(rumor_recovery *self, census *found, void *stream, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->channel);
    if (assignment->replicas->size < 2) {
        return RUMOR_OK;
    }
    rumor_weights_hash hash;
    double differ[2];
    RUMOR_TRY(rumor_weights_hash_shared(&self->final_mean->weights, &hash, stream, err));
    RUMOR_TRY(compare_over(self, assignment->replicas, &hash, &differ[0], stream, err));
    RUMOR_TRY(compare_over(self, assignment->group, &hash, &differ[1], stream, err));
    /* All shards go the same way, so that they round the tensors that they share alike. */
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, differ, RUMOR_COUNT(differ)};
    RUMOR_TRY(rumor_channel_reduce(self->channel, assignment->replicas, &part, 1, stream, err));
    RUMOR_TRY(rumor_channel_reduce(self->channel, assignment->replica, &part, 1, stream, err));
    found->replicas_differ = differ[0] != 0;
    found->groups_differ = differ[1] != 0;
    return RUMOR_OK;
}

/* With `by_node`, each member of a group sums its own part between the nodes. */
static rumor_status sum_slice(rumor_recovery *self, bool by_node, float *values, size_t count,
                              void *stream, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->channel);
    const Rumor__V1__Team *group = assignment->group;
    rumor_reduce_part part = {RUMOR_SUM_FLOATS, values, count};
    if (!by_node) {
        return rumor_channel_reduce(self->channel, assignment->replicas, &part, 1, stream, err);
    }
    part.data = values + rumor_split_begin(count, group->size, group->index);
    part.count = rumor_split_count(count, group->size, group->index);
    RUMOR_TRY(rumor_channel_reduce(self->channel, assignment->nodes, &part, 1, stream, err));
    rumor_ticket ticket = 0;
    RUMOR_TRY(
        rumor_channel_gather(self->channel, values, count, sizeof(float), stream, &ticket, err));
    return rumor_channel_wait(self->channel, ticket, err);
}

/* Leaves the weighted sum of the shared sections in `flat`. */
static rumor_status sum_models(rumor_recovery *self, const census *found, void *stream,
                               rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    const Rumor__V1__Team *group = rumor_channel_assignment(self->channel)->group;
    bool by_node = group->size > 1 && !found->groups_differ;
    double weight = found->own_weight;
    if (by_node) {
        rumor_reduce_part part = {RUMOR_SUM_HOST_DOUBLES, &weight, 1};
        RUMOR_TRY(rumor_channel_reduce(self->channel, group, &part, 1, stream, err));
    }
    for (size_t i = 0; i < kit->layout->section_count; i++) {
        const rumor_range *range = &kit->layout->sections[i].range;
        if (kit->layout->sections[i].own_group != RUMOR_COMMON_GROUP) {
            continue;
        }
        RUMOR_TRY(rumor_engine_export(kit->optimizer, range, kit->flat, weight, stream, err));
        for (size_t done = 0; done < range->count; done += slice_count(self)) {
            RUMOR_TRY(sum_slice(self, by_node, kit->flat + range->begin + done,
                                RUMOR_MIN(range->count - done, slice_count(self)), stream, err));
        }
    }
    return RUMOR_OK;
}

/* A replica group of its own exists only in lock step, and is identical already. */
static rumor_status export_own_groups(const rumor_kit *kit, void *stream, rumor_error *err)
{
    for (size_t i = 0; i < kit->layout->section_count; i++) {
        const rumor_section *section = &kit->layout->sections[i];
        if (section->own_group != RUMOR_COMMON_GROUP) {
            RUMOR_TRY(
                rumor_engine_export(kit->optimizer, &section->range, kit->flat, 1, stream, err));
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_final_mean_take(rumor_recovery *self, void *stream, Rumor__V1__Result *result,
                                   rumor_error *err)
{
    struct rumor_final_mean *finish = self->final_mean;
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->channel);
    bool has_weight = finish->weight > 0 && finish->generation == rumor_holding_generation(self);
    RUMOR_TRY(assignment->finishing_models && has_weight
                  ? rumor_guard_measure(self->kit->guard, stream, err)
                  : rumor_recovery_keep_model(self, stream, err));
    self->kit->device->ops->release(self->kit->device, finish->reserve);
    finish->reserve = NULL;
    census found = {0};
    rumor_square_norms norms = {0};
    RUMOR_TRY(weigh(self, &found, stream, err));
    RUMOR_TRY(compare(self, &found, stream, err));
    RUMOR_TRY(rumor_shadows_level(self->kit, found.own_weight / found.total_weight, stream, err));
    RUMOR_TRY(export_own_groups(self->kit, stream, err));
    if (found.replicas_differ) {
        RUMOR_TRY(sum_models(self, &found, stream, err));
        RUMOR_TRY(
            rumor_weights_divide_sum(&finish->weights, found.total_weight, &norms, stream, err));
    }
    RUMOR_TRY(rumor_buffers_agree_on_all(self->buffers, assignment->replicas, stream, err));
    RUMOR_TRY(rumor_own_groups_gather(self, stream, err));
    rumor_reduce_part part = {RUMOR_SUM_HOST_DOUBLES, &norms, sizeof norms / sizeof(double)};
    RUMOR_TRY(rumor_channel_reduce(self->channel, assignment->replica, &part, 1, stream, err));
    result->disagreement = norms.mean > 0 ? sqrt(norms.distance / norms.mean) : 0;
    finish->is_in_flat = found.replicas_differ;
    finish->taken_epoch = rumor_channel_epoch(self->channel);
    return RUMOR_OK;
}

void rumor_final_mean_drop(rumor_recovery *self)
{
    self->final_mean->taken_epoch = 0;
}

rumor_status rumor_final_mean_adopt(rumor_recovery *self, uint32_t epoch, void *stream,
                                    rumor_error *err)
{
    struct rumor_final_mean *finish = self->final_mean;
    if (epoch == 0 || epoch != finish->taken_epoch) {
        return RUMOR_OK;
    }
    finish->adopted_epoch = epoch;
    finish->taken_epoch = 0;
    finish->weight = 0;
    return finish->is_in_flat
               ? rumor_engine_import(self->kit->optimizer, NULL, self->kit->flat, 1, stream, err)
               : RUMOR_OK;
}

bool rumor_recovery_holds_final(const rumor_recovery *recovery)
{
    uint32_t epoch = rumor_control_look(recovery->control).mean_epoch;
    return epoch != 0 && epoch == recovery->final_mean->adopted_epoch;
}
