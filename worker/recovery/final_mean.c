/* The job's last mean. It is taken out of place, and adopted once the coordinator has committed it.
 */
#include <math.h>

#include "common/macros.h"
#include "worker/recovery/internal.h"

/* The link needs room for half of what it sums at once, so the model goes in slices. */
enum { CHUNK = 1 << 16, SLICES = 16, LEAST_SLICE = 1 << 20 };

struct rumor_final_mean {
    float *model;              /* weight * the finishing model */
    double weight;             /* 0 without one */
    uint32_t generation;       /* of the state that it was taken from */
    rumor_magnitude magnitude; /* of that model */
    bool has_followed;         /* others' steps, and perhaps not at their rate */
    void *reserve;             /* given up for the link's sake when the mean is taken */
    float *host;               /* room for two chunks */
    uint32_t taken_epoch;      /* whose mean is in `flat`, and not yet adopted */
    uint32_t adopted_epoch;
};

typedef struct {
    double distance; /* squared, from this replica to the mean */
    double mean;     /* squared */
} square_norms;

static size_t slice_count(const rumor_recovery *self)
{
    size_t count = self->kit->layout->flat_count;
    return RUMOR_MIN(RUMOR_MAX(count / SLICES, LEAST_SLICE), count);
}

static size_t chunk_count(const rumor_recovery *self)
{
    return RUMOR_MIN(self->kit->layout->flat_count, CHUNK);
}

static rumor_status reserve(rumor_recovery *self, rumor_error *err)
{
    struct rumor_final_mean *finish = self->final_mean =
        RUMOR_NEW(&self->arena, struct rumor_final_mean, 1);
    if (!finish) {
        return rumor_fail_memory(err, "room on the host");
    }
    rumor_device *device = self->kit->device;
    size_t bytes = self->kit->layout->flat_count * sizeof(float);
    RUMOR_TRY(device->ops->allocate(device, bytes, (void **)&finish->model, err));
    RUMOR_TRY(
        device->ops->allocate(device, slice_count(self) * sizeof(float), &finish->reserve, err));
    finish->host = RUMOR_NEW(&self->arena, float, 2 * chunk_count(self));
    return finish->host ? RUMOR_OK : rumor_fail_memory(err, "room on the host");
}

rumor_status rumor_final_mean_reserve(rumor_recovery *self, rumor_error *err)
{
    rumor_status status = reserve(self, err);
    return status == RUMOR_OK
               ? RUMOR_OK
               : rumor_fail_within(
                     err, status,
                     "the final mean needs a second fp32 copy of the trainable weights");
}

void rumor_final_mean_release(rumor_recovery *self)
{
    rumor_device *device = self->kit->device;
    if (self->final_mean) {
        device->ops->release(device, self->final_mean->model);
        device->ops->release(device, self->final_mean->reserve);
    }
}

void rumor_recovery_note_following(rumor_recovery *recovery)
{
    recovery->final_mean->has_followed = true;
}

rumor_status rumor_recovery_keep_model(rumor_recovery *recovery, void *stream, rumor_error *err)
{
    const rumor_kit *kit = recovery->kit;
    struct rumor_final_mean *finish = recovery->final_mean;
    RUMOR_TRY(rumor_guard_measure(kit->guard, stream, err));
    finish->magnitude = rumor_guard_magnitude(kit->guard);
    finish->weight = rumor_exchange_get_state(recovery->exchange).weight;
    finish->generation = rumor_holding_generation(recovery);
    return rumor_engine_export(kit->optimizer, NULL, finish->model, finish->weight, stream, err);
}

static rumor_status sum_in_slices(rumor_recovery *self, const rumor_range *range, void *stream,
                                  rumor_error *err)
{
    for (size_t done = 0; done < range->count; done += slice_count(self)) {
        rumor_reduce_part part = {RUMOR_SUM_FLOATS, self->kit->flat + range->begin + done,
                                  RUMOR_MIN(range->count - done, slice_count(self))};
        RUMOR_TRY(rumor_channel_reduce(self->channel,
                                       rumor_channel_assignment(self->channel)->replicas, &part, 1,
                                       stream, err));
    }
    return RUMOR_OK;
}

/* Turn a section of `flat` from a sum into a mean. */
static rumor_status divide(rumor_recovery *self, const rumor_section *section, double total_weight,
                           square_norms *norms, void *stream, rumor_error *err)
{
    const struct rumor_final_mean *finish = self->final_mean;
    rumor_device *device = self->kit->device;
    const rumor_range *range = &section->range;
    float *host = finish->host;
    float *own = host + chunk_count(self);
    square_norms found = {0};
    for (size_t done = 0; done < range->count; done += CHUNK) {
        size_t begin = range->begin + done;
        size_t count = RUMOR_MIN(range->count - done, CHUNK);
        size_t bytes = count * sizeof(float);
        RUMOR_TRY(rumor_device_copy_now(device, host, self->kit->flat + begin, bytes, stream, err));
        RUMOR_TRY(rumor_device_copy_now(device, own, finish->model + begin, bytes, stream, err));
        for (size_t i = 0; i < count; i++) {
            host[i] = (float)(host[i] / total_weight);
            double difference = own[i] / finish->weight - host[i];
            found.distance += difference * difference;
            found.mean += (double)host[i] * host[i];
        }
        RUMOR_TRY(rumor_device_copy_now(device, self->kit->flat + begin, host, bytes, stream, err));
    }
    if (!section->replicated || self->kit->sync->counts_replicated) {
        norms->distance += found.distance;
        norms->mean += found.mean;
    }
    return RUMOR_OK;
}

static rumor_status average_weights(rumor_recovery *self, square_norms *norms, void *stream,
                                    rumor_error *err)
{
    const struct rumor_final_mean *finish = self->final_mean;
    const rumor_engine_layout *layout = self->kit->layout;
    const Rumor__V1__Team *replicas = rumor_channel_assignment(self->channel)->replicas;
    rumor_device *device = self->kit->device;
    /* Those that only followed others' steps count if nobody else is left. */
    double weights[] = {finish->has_followed ? 0 : finish->weight, finish->weight};
    rumor_guard_bid bid;
    rumor_reduce_part parts[] = {{RUMOR_SUM_HOST_DOUBLES, weights, RUMOR_COUNT(weights)},
                                 rumor_guard_place_bid(finish->magnitude, &bid)};
    RUMOR_TRY(
        rumor_channel_reduce(self->channel, replicas, parts, RUMOR_COUNT(parts), stream, err));
    RUMOR_TRY(rumor_guard_judge(self->kit->guard, finish->magnitude, &bid, err));
    bool counts = !finish->has_followed || weights[0] == 0;

    for (size_t i = 0; i < layout->section_count; i++) {
        const rumor_section *section = &layout->sections[i];
        const rumor_range *range = &section->range;
        /* A replica group of its own exists only in lock step, and is identical already. */
        bool is_shared = section->own_group == RUMOR_COMMON_GROUP;
        float *sum = self->kit->flat + range->begin;
        size_t bytes = range->count * sizeof(float);
        RUMOR_TRY(
            counts || !is_shared
                ? device->ops->copy(device, sum, finish->model + range->begin, bytes, stream, err)
                : device->ops->zero(device, sum, bytes, stream, err));
        double total_weight = finish->weight;
        if (is_shared) {
            RUMOR_TRY(sum_in_slices(self, range, stream, err));
            total_weight = weights[weights[0] == 0];
        }
        RUMOR_TRY(divide(self, section, total_weight, norms, stream, err));
    }
    return RUMOR_OK;
}

rumor_status rumor_final_mean_take(rumor_recovery *self, void *stream, Rumor__V1__Result *result,
                                   rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->channel);
    bool has_model = self->final_mean->weight > 0 &&
                     self->final_mean->generation == rumor_holding_generation(self);
    if (!assignment->finishing_models || !has_model) {
        RUMOR_TRY(rumor_recovery_keep_model(self, stream, err));
    }
    self->kit->device->ops->release(self->kit->device, self->final_mean->reserve);
    self->final_mean->reserve = NULL;
    square_norms norms = {0};
    RUMOR_TRY(average_weights(self, &norms, stream, err));
    RUMOR_TRY(rumor_buffers_agree_on_all(self->buffers, assignment->replicas, stream, err));
    RUMOR_TRY(rumor_own_groups_gather(self, stream, err));
    rumor_reduce_part part = {RUMOR_SUM_HOST_DOUBLES, &norms, sizeof norms / sizeof(double)};
    RUMOR_TRY(rumor_channel_reduce(self->channel, assignment->replica, &part, 1, stream, err));
    result->disagreement = norms.mean > 0 ? sqrt(norms.distance / norms.mean) : 0;
    self->final_mean->taken_epoch = rumor_channel_epoch(self->channel);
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
    return rumor_engine_import(self->kit->optimizer, NULL, self->kit->flat, 1, stream, err);
}

bool rumor_recovery_holds_final(const rumor_recovery *recovery)
{
    uint32_t epoch = rumor_control_look(recovery->control).mean_epoch;
    return epoch != 0 && epoch == recovery->final_mean->adopted_epoch;
}
