/* The job's last mean. It is taken out of place, and adopted once the coordinator has committed it.
 */
#include <math.h>
#include <stdlib.h>

#include "common/dtype.h"
#include "common/macros.h"
#include "worker/sync/worker.h"

enum { CHUNK = 1 << 16 };

typedef struct {
    double distance; /* squared, from this replica to the mean */
    double mean;     /* squared */
} square_norms;

/* Turn a range of `flat` from a sum into a mean. `host` has room for two chunks. */
static rumor_status divide(rumor_worker *worker, const rumor_flat_range *range, double total_weight,
                           float *host, square_norms *norms, void *stream, rumor_error *err)
{
    const rumor_finish *finish = &worker->finish;
    rumor_device *device = &worker->device;
    float *own = host + CHUNK;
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

static rumor_status average_weights(rumor_worker *worker, float *host, square_norms *norms,
                                    void *stream, rumor_error *err)
{
    const rumor_finish *finish = &worker->finish;
    const rumor_engine_layout *layout = worker->state.layout;
    const Rumor__V1__Team *replicas = worker->epoch.assignment->replicas;
    rumor_device *device = &worker->device;
    /* Those that only followed others' steps count if nobody else is left. */
    double weights[] = {finish->has_idled ? 0 : finish->weight, finish->weight};
    rumor_reduce_part part = {RUMOR_SUM_HOST_DOUBLES, weights, RUMOR_COUNT(weights)};
    RUMOR_TRY(rumor_sync_reduce(worker, replicas, &part, 1, stream, err));
    bool counts = !finish->has_idled || weights[0] == 0;

    for (size_t i = 0; i < layout->range_count; i++) {
        const rumor_flat_range *range = &layout->ranges[i];
        /* A replica group of its own exists only under `allreduce`, and is identical already. */
        bool is_shared = range->own_group == RUMOR_COMMON_GROUP;
        part = (rumor_reduce_part){RUMOR_SUM_FLOATS, worker->flat + range->begin, range->count};
        size_t bytes = range->count * sizeof(float);
        RUMOR_TRY(counts || !is_shared
                      ? device->ops->copy(device, part.data, finish->model + range->begin, bytes,
                                          stream, err)
                      : device->ops->zero(device, part.data, bytes, stream, err));
        double total_weight = finish->weight;
        if (is_shared) {
            RUMOR_TRY(rumor_sync_reduce(worker, replicas, &part, 1, stream, err));
            total_weight = weights[weights[0] == 0];
        }
        RUMOR_TRY(divide(worker, range, total_weight, host, norms, stream, err));
    }
    return RUMOR_OK;
}

static bool is_averaged_buffer(const rumor_engine_tensor *entry)
{
    return entry->tensor.role == RUMOR_BUFFER && rumor_dtype_is_float(entry->tensor.dtype);
}

/* Between the tensors and `finish.buffers`, through `host`, which has room for a chunk of doubles.
 */
static rumor_status move_buffers(rumor_worker *worker, bool to_tensors, void *host, void *stream,
                                 rumor_error *err)
{
    const rumor_engine_layout *layout = worker->state.layout;
    rumor_device *device = &worker->device;
    double *values = worker->finish.buffers;
    for (size_t t = 0; t < layout->tensor_count; t++) {
        const rumor_engine_tensor *entry = &layout->tensors[t];
        rumor_dtype dtype = entry->tensor.dtype;
        for (size_t done = 0; is_averaged_buffer(entry) && done < entry->count; done += CHUNK) {
            size_t count = RUMOR_MIN(entry->count - done, CHUNK);
            size_t bytes = count * rumor_dtype_size(dtype);
            char *data = (char *)entry->tensor.data + done * rumor_dtype_size(dtype);
            if (to_tensors) {
                rumor_dtype_convert(host, dtype, values, RUMOR_FP64, count);
                RUMOR_TRY(rumor_device_copy_now(device, data, host, bytes, stream, err));
            } else {
                RUMOR_TRY(rumor_device_copy_now(device, host, data, bytes, stream, err));
                rumor_dtype_convert(values, RUMOR_FP64, host, dtype, count);
            }
            values += count;
        }
    }
    return RUMOR_OK;
}

/* In double precision, so that a constant buffer stays what it was. */
static rumor_status average_buffers(rumor_worker *worker, void *host, void *stream,
                                    rumor_error *err)
{
    const rumor_engine_layout *layout = worker->state.layout;
    rumor_finish *finish = &worker->finish;
    size_t count = 0;
    for (size_t t = 0; t < layout->tensor_count; t++) {
        count += is_averaged_buffer(&layout->tensors[t]) ? layout->tensors[t].count : 0;
    }
    if (!finish->buffers && !(finish->buffers = RUMOR_NEW(&worker->arena, double, count))) {
        return rumor_fail_memory(err, "the mean of the buffers");
    }
    RUMOR_TRY(move_buffers(worker, false, host, stream, err));
    const Rumor__V1__Team *replicas = worker->epoch.assignment->replicas;
    for (size_t done = 0; done < count; done += CHUNK) {
        rumor_reduce_part part = {RUMOR_SUM_HOST_DOUBLES, finish->buffers + done,
                                  RUMOR_MIN(count - done, CHUNK)};
        RUMOR_TRY(rumor_sync_reduce(worker, replicas, &part, 1, stream, err));
    }
    for (size_t i = 0; i < count; i++) {
        finish->buffers[i] /= replicas->size;
    }
    return RUMOR_OK;
}

static rumor_status average(rumor_worker *worker, void *host, double *disagreement, void *stream,
                            rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = worker->epoch.assignment;
    if (!assignment->finishing_models || worker->finish.weight == 0) {
        RUMOR_TRY(rumor_finish_keep_model(worker, stream, err));
    }
    RUMOR_TRY(rumor_sync_need_flat(worker, &worker->flat, err));
    square_norms norms = {0};
    RUMOR_TRY(average_weights(worker, host, &norms, stream, err));
    RUMOR_TRY(average_buffers(worker, host, stream, err));
    RUMOR_TRY(rumor_own_groups_gather(worker, stream, err));
    rumor_reduce_part part = {RUMOR_SUM_HOST_DOUBLES, &norms, sizeof norms / sizeof(double)};
    RUMOR_TRY(rumor_sync_reduce(worker, assignment->replica, &part, 1, stream, err));
    *disagreement = norms.mean > 0 ? sqrt(norms.distance / norms.mean) : 0;
    worker->finish.mean_epoch = worker->epoch.number;
    return RUMOR_OK;
}

rumor_status rumor_final_mean_take(rumor_worker *worker, void *stream, Rumor__V1__Result *result,
                                   rumor_error *err)
{
    void *host = malloc(CHUNK * sizeof(double));
    rumor_status status = host ? average(worker, host, &result->disagreement, stream, err)
                               : rumor_fail_memory(err, "room for the final mean");
    free(host);
    return status;
}

rumor_status rumor_final_mean_adopt(rumor_worker *worker, void *stream, rumor_error *err)
{
    worker->finish.adopted_epoch = worker->finish.mean_epoch;
    worker->finish.mean_epoch = 0;
    worker->finish.weight = 0;
    RUMOR_TRY(rumor_engine_import(worker->state.optimizer, worker->flat, 1, stream, err));
    void *host = malloc(CHUNK * sizeof(double));
    rumor_status status = host ? move_buffers(worker, true, host, stream, err)
                               : rumor_fail_memory(err, "room for the final mean");
    free(host);
    return status;
}
