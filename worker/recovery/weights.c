#include "worker/recovery/weights.h"

#include <xxhash.h>

#include "common/dtype.h"
#include "common/macros.h"

enum { CHUNK = 1 << 16, BITS_PAST_A_DOUBLE = 11 };

static bool holds_weights(const rumor_kit *kit, const rumor_state_entry *entry)
{
    return (entry->kind == RUMOR_STATE_TENSOR || entry->kind == RUMOR_STATE_MASTER) &&
           kit->layout->tensors[entry->tensor].tensor.role == RUMOR_TRAINABLE;
}

rumor_status rumor_weights_open(rumor_weights *weights, const rumor_kit *kit, rumor_arena *arena,
                                rumor_error *err)
{
    size_t count = RUMOR_MIN(kit->layout->flat_count, CHUNK);
    *weights = (rumor_weights){.kit = kit,
                               .chunk_count = count,
                               .raw = RUMOR_NEW(arena, double, count),
                               .own = RUMOR_NEW(arena, float, count),
                               .mean = RUMOR_NEW(arena, float, count),
                               .entries = RUMOR_NEW(arena, size_t, kit->layout->tensor_count)};
    return weights->raw && weights->own && weights->mean && weights->entries
               ? RUMOR_OK
               : rumor_fail_memory(err, "room on the host");
}

/* Leaves *values on the host. */
static rumor_status fetch(rumor_weights *weights, const rumor_state_entry *entry, size_t first,
                          size_t count, const void **values, void *stream, rumor_error *err)
{
    rumor_device *device = weights->kit->device;
    size_t width = rumor_dtype_size(entry->dtype);
    const char *from = (const char *)entry->data + first * width;
    *values = device->is_host ? from : (const void *)weights->raw;
    return device->is_host
               ? RUMOR_OK
               : rumor_device_copy_now(device, weights->raw, from, count * width, stream, err);
}

static rumor_status hash_entries(rumor_weights *weights, XXH3_state_t *hash, void *stream,
                                 rumor_error *err)
{
    const rumor_kit *kit = weights->kit;
    for (size_t i = 0; i < rumor_engine_state_count(kit->optimizer); i++) {
        rumor_state_entry entry = rumor_engine_state(kit->optimizer, i);
        if (!holds_weights(kit, &entry) ||
            kit->layout->tensors[entry.tensor].own_group != RUMOR_COMMON_GROUP) {
            continue;
        }
        for (size_t done = 0; done < entry.count; done += weights->chunk_count) {
            size_t count = RUMOR_MIN(entry.count - done, weights->chunk_count);
            const void *values = NULL;
            RUMOR_TRY(fetch(weights, &entry, done, count, &values, stream, err));
            XXH3_128bits_update(hash, values, count * rumor_dtype_size(entry.dtype));
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_weights_hash_shared(rumor_weights *weights, rumor_weights_hash *hash,
                                       void *stream, rumor_error *err)
{
    XXH3_state_t *state = XXH3_createState();
    if (!state) {
        return rumor_fail_memory(err, "a checksum");
    }
    XXH3_128bits_reset(state);
    rumor_status status = hash_entries(weights, state, stream, err);
    XXH128_hash_t found = XXH3_128bits_digest(state);
    XXH3_freeState(state);
    *hash = (rumor_weights_hash){(double)(found.low64 >> BITS_PAST_A_DOUBLE),
                                 (double)(found.high64 >> BITS_PAST_A_DOUBLE)};
    return status;
}

static rumor_status fetch_own_and_mean(rumor_weights *weights, const rumor_state_entry *entry,
                                       const float *mean, size_t first, size_t count, void *stream,
                                       rumor_error *err)
{
    const void *values = NULL;
    RUMOR_TRY(fetch(weights, entry, first, count, &values, stream, err));
    rumor_dtype_convert(weights->own, RUMOR_FP32, values, entry->dtype, count);
    return rumor_device_copy_now(weights->kit->device, weights->mean, mean + first,
                                 count * sizeof(float), stream, err);
}

static rumor_status divide(rumor_weights *weights, const rumor_state_entry *entry, float *sum,
                           double total_weight, rumor_square_norms *norms, void *stream,
                           rumor_error *err)
{
    rumor_device *device = weights->kit->device;
    float *mean = weights->mean;
    for (size_t done = 0; done < entry->count; done += weights->chunk_count) {
        size_t count = RUMOR_MIN(entry->count - done, weights->chunk_count);
        size_t bytes = count * sizeof(float);
        RUMOR_TRY(fetch_own_and_mean(weights, entry, sum, done, count, stream, err));
        for (size_t i = 0; i < count; i++) {
            mean[i] = (float)(mean[i] / total_weight);
            double difference = (double)weights->own[i] - mean[i];
            norms->distance += difference * difference;
            norms->mean += (double)mean[i] * mean[i];
        }
        RUMOR_TRY(rumor_device_copy_now(device, sum + done, mean, bytes, stream, err));
    }
    return RUMOR_OK;
}

static void find_entries(rumor_weights *weights)
{
    const rumor_kit *kit = weights->kit;
    static const rumor_state_kind kinds[] = {RUMOR_STATE_TENSOR, RUMOR_STATE_MASTER};
    for (size_t k = 0; k < RUMOR_COUNT(kinds); k++) {
        for (size_t i = 0; i < rumor_engine_state_count(kit->optimizer); i++) {
            rumor_state_entry entry = rumor_engine_state(kit->optimizer, i);
            if (entry.kind == kinds[k]) {
                weights->entries[entry.tensor] = i;
            }
        }
    }
}

static rumor_status blend(rumor_weights *weights, const rumor_state_entry *entry, float *flat,
                          double fraction, void *stream, rumor_error *err)
{
    rumor_device *device = weights->kit->device;
    float *mean = weights->mean;
    for (size_t done = 0; done < entry->count; done += weights->chunk_count) {
        size_t count = RUMOR_MIN(entry->count - done, weights->chunk_count);
        size_t bytes = count * sizeof(float);
        RUMOR_TRY(fetch_own_and_mean(weights, entry, flat, done, count, stream, err));
        for (size_t i = 0; i < count; i++) {
            double gap = (double)weights->own[i] - mean[i];
            mean[i] = gap == 0 ? mean[i] : (float)(mean[i] + fraction * gap);
        }
        RUMOR_TRY(rumor_device_copy_now(device, flat + done, mean, bytes, stream, err));
    }
    return RUMOR_OK;
}

rumor_status rumor_weights_blend(rumor_weights *weights, double fraction, void *stream,
                                 rumor_error *err)
{
    const rumor_kit *kit = weights->kit;
    find_entries(weights);
    for (size_t t = 0; t < kit->layout->tensor_count; t++) {
        const rumor_engine_tensor *owner = &kit->layout->tensors[t];
        if (owner->tensor.role == RUMOR_TRAINABLE) {
            rumor_state_entry entry = rumor_engine_state(kit->optimizer, weights->entries[t]);
            RUMOR_TRY(blend(weights, &entry, kit->flat + owner->flat_begin, fraction, stream, err));
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_weights_divide_sum(rumor_weights *weights, double total_weight,
                                      rumor_square_norms *norms, void *stream, rumor_error *err)
{
    const rumor_kit *kit = weights->kit;
    find_entries(weights);
    for (size_t t = 0; t < kit->layout->tensor_count; t++) {
        const rumor_engine_tensor *owner = &kit->layout->tensors[t];
        if (owner->tensor.role != RUMOR_TRAINABLE) {
            continue;
        }
        rumor_state_entry entry = rumor_engine_state(kit->optimizer, weights->entries[t]);
        rumor_square_norms found = {0};
        RUMOR_TRY(divide(weights, &entry, kit->flat + owner->flat_begin,
                         owner->own_group == RUMOR_COMMON_GROUP ? total_weight : 1, &found, stream,
                         err));
        if (!(owner->tensor.flags & RUMOR_TENSOR_REPLICATED) || kit->sync->counts_replicated) {
            norms->distance += found.distance;
            norms->mean += found.mean;
        }
    }
    return RUMOR_OK;
}
