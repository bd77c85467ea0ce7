/* The job's last mean. It is taken out of place, and adopted once the coordinator has committed it.
 */
#include <math.h>

#include "common/macros.h"
#include "worker/sync/worker.h"

/* The link needs room for half of what it sums at once, so the model goes in slices. */
enum { CHUNK = 1 << 16, SLICES = 16, LEAST_SLICE = 1 << 20 };

typedef struct {
    double distance; /* squared, from this replica to the mean */
    double mean;     /* squared */
} square_norms;

static size_t slice_count(const rumor_worker *worker)
{
    size_t count = worker->state.layout->flat_count;
    return RUMOR_MIN(RUMOR_MAX(count / SLICES, LEAST_SLICE), count);
}

static size_t chunk_count(const rumor_worker *worker)
{
    return RUMOR_MIN(worker->state.layout->flat_count, CHUNK);
}

static rumor_status reserve(rumor_worker *worker, rumor_error *err)
{
    rumor_finish *finish = &worker->finish;
    rumor_device *device = &worker->device;
    size_t bytes = worker->state.layout->flat_count * sizeof(float);
    RUMOR_TRY(device->ops->allocate(device, bytes, (void **)&worker->flat, err));
    RUMOR_TRY(device->ops->allocate(device, bytes, (void **)&finish->model, err));
    RUMOR_TRY(
        device->ops->allocate(device, slice_count(worker) * sizeof(float), &finish->reserve, err));
    finish->host = RUMOR_NEW(&worker->arena, float, 2 * chunk_count(worker));
    return finish->host ? RUMOR_OK : rumor_fail_memory(err, "room on the host");
}

rumor_status rumor_final_mean_reserve(rumor_worker *worker, rumor_error *err)
{
    rumor_status status = reserve(worker, err);
    return status == RUMOR_OK
               ? RUMOR_OK
               : rumor_fail_within(err, status,
                                   "averaging needs two fp32 copies of the trainable weights");
}

static rumor_status sum_in_slices(rumor_worker *worker, const rumor_flat_range *range, void *stream,
                                  rumor_error *err)
{
    for (size_t done = 0; done < range->count; done += slice_count(worker)) {
        rumor_reduce_part part = {RUMOR_SUM_FLOATS, worker->flat + range->begin + done,
                                  RUMOR_MIN(range->count - done, slice_count(worker))};
        RUMOR_TRY(
            rumor_sync_reduce(worker, worker->epoch.assignment->replicas, &part, 1, stream, err));
    }
    return RUMOR_OK;
}

/* Turn a range of `flat` from a sum into a mean. */
static rumor_status divide(rumor_worker *worker, const rumor_flat_range *range, double total_weight,
                           square_norms *norms, void *stream, rumor_error *err)
{
    const rumor_finish *finish = &worker->finish;
    rumor_device *device = &worker->device;
    float *host = finish->host;
    float *own = host + chunk_count(worker);
    square_norms found = {0};
    for (size_t done = 0; done < range->count; done += CHUNK) {
        size_t begin = range->begin + done;
        size_t count = RUMOR_MIN(range->count - done, CHUNK);
        size_t bytes = count * sizeof(float);
        RUMOR_TRY(rumor_device_copy_now(device, host, worker->flat + begin, bytes, stream, err));
        RUMOR_TRY(rumor_device_copy_now(device, own, finish->model + begin, bytes, stream, err));
        for (size_t i = 0; i < count; i++) {
            host[i] = (float)(host[i] / total_weight);
            double difference = own[i] / finish->weight - host[i];
            found.distance += difference * difference;
            found.mean += (double)host[i] * host[i];
        }
        RUMOR_TRY(rumor_device_copy_now(device, worker->flat + begin, host, bytes, stream, err));
    }
    if (!range->replicated || worker->method.counts_replicated) {
        norms->distance += found.distance;
        norms->mean += found.mean;
    }
    return RUMOR_OK;
}

static rumor_status average_weights(rumor_worker *worker, square_norms *norms, void *stream,
                                    rumor_error *err)
{
    const rumor_finish *finish = &worker->finish;
    const rumor_engine_layout *layout = worker->state.layout;
    const Rumor__V1__Team *replicas = worker->epoch.assignment->replicas;
    rumor_device *device = &worker->device;
    /* Those that only followed others' steps count if nobody else is left. */
    double weights[] = {finish->has_idled ? 0 : finish->weight, finish->weight};
    rumor_guard_bid bid;
    rumor_reduce_part parts[] = {{RUMOR_SUM_HOST_DOUBLES, weights, RUMOR_COUNT(weights)},
                                 rumor_guard_place_bid(finish->magnitude, &bid)};
    RUMOR_TRY(rumor_sync_reduce(worker, replicas, parts, RUMOR_COUNT(parts), stream, err));
    RUMOR_TRY(rumor_guard_judge(worker, finish->magnitude, &bid, err));
    bool counts = !finish->has_idled || weights[0] == 0;

    for (size_t i = 0; i < layout->range_count; i++) {
        const rumor_flat_range *range = &layout->ranges[i];
        /* A replica group of its own exists only under `allreduce`, and is identical already. */
        bool is_shared = range->own_group == RUMOR_COMMON_GROUP;
        float *sum = worker->flat + range->begin;
        size_t bytes = range->count * sizeof(float);
        RUMOR_TRY(
            counts || !is_shared
                ? device->ops->copy(device, sum, finish->model + range->begin, bytes, stream, err)
                : device->ops->zero(device, sum, bytes, stream, err));
        double total_weight = finish->weight;
        if (is_shared) {
            RUMOR_TRY(sum_in_slices(worker, range, stream, err));
            total_weight = weights[weights[0] == 0];
        }
        RUMOR_TRY(divide(worker, range, total_weight, norms, stream, err));
    }
    return RUMOR_OK;
}

rumor_status rumor_final_mean_take(rumor_worker *worker, void *stream, Rumor__V1__Result *result,
                                   rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = worker->epoch.assignment;
    if (!assignment->finishing_models || worker->finish.weight == 0) {
        RUMOR_TRY(rumor_finish_keep_model(worker, stream, err));
    }
    worker->device.ops->release(&worker->device, worker->finish.reserve);
    worker->finish.reserve = NULL;
    square_norms norms = {0};
    RUMOR_TRY(average_weights(worker, &norms, stream, err));
    RUMOR_TRY(rumor_buffers_agree_on_all(worker, assignment->replicas, stream, err));
    RUMOR_TRY(rumor_own_groups_gather(worker, stream, err));
    rumor_reduce_part part = {RUMOR_SUM_HOST_DOUBLES, &norms, sizeof norms / sizeof(double)};
    RUMOR_TRY(rumor_sync_reduce(worker, assignment->replica, &part, 1, stream, err));
    result->disagreement = norms.mean > 0 ? sqrt(norms.distance / norms.mean) : 0;
    worker->finish.mean_epoch = worker->epoch.number;
    return RUMOR_OK;
}

rumor_status rumor_final_mean_adopt(rumor_worker *worker, void *stream, rumor_error *err)
{
    worker->finish.adopted_epoch = worker->finish.mean_epoch;
    worker->finish.mean_epoch = 0;
    worker->finish.weight = 0;
    return rumor_engine_import(worker->state.optimizer, worker->flat, 1, stream, err);
}
