#include "worker/runtime/weights.h"

#include <stdlib.h>

#include "common/macros.h"
#include "common/random.h"
#include "proto/json.h"

enum { ALIGNED_ELEMENTS = 64, UPLOAD_ELEMENTS = 1 << 16 };

static size_t row_elements(const Rumor__V1__Weight *weight)
{
    return weight->n_shape > 1 ? weight->shape[1] : 1;
}

static size_t padded_elements(const Rumor__V1__Weight *weight)
{
    size_t count = weight->shape[0] * row_elements(weight);
    return (count + ALIGNED_ELEMENTS - 1) / ALIGNED_ELEMENTS * ALIGNED_ELEMENTS;
}

static rumor_status allocate(rumor_arena *arena, const Rumor__V1__RankPlan *plan,
                             rumor_weights *weights, rumor_error *err)
{
    weights->values = RUMOR_NEW(arena, void *, plan->n_weights);
    weights->gradients = RUMOR_NEW(arena, void *, plan->n_weights);
    if (!weights->values || !weights->gradients || plan->memory->weights > 0x1p60) {
        return rumor_fail_memory(err, "the weights");
    }
    size_t total = 0;
    for (size_t i = 0; i < plan->n_weights; i++) {
        total += padded_elements(plan->weights[i]);
    }
    rumor_device *device = weights->device;
    rumor_status status =
        device->ops->allocate(device, 2 * total * sizeof(float), &weights->memory, err);
    if (status != RUMOR_OK) {
        return rumor_fail_within(err, status, "the weights and their gradients");
    }
    float *next = weights->memory;
    for (size_t i = 0; i < plan->n_weights; i++) {
        weights->values[i] = next;
        weights->gradients[i] = next + total;
        next += padded_elements(plan->weights[i]);
    }
    return RUMOR_OK;
}

static uint64_t tensor_key(uint32_t seed, const char *name)
{
    uint64_t key = seed;
    for (; *name; name++) {
        key = rumor_random_next(&key) ^ (unsigned char)*name;
    }
    return rumor_random_next(&key);
}

static rumor_status initialise(rumor_device *device, const Rumor__V1__Weight *weight, uint32_t seed,
                               float *values, float *staging, rumor_error *err)
{
    uint64_t key = tensor_key(seed, weight->name);
    uint64_t first = weight->first_row * row_elements(weight);
    size_t count = weight->shape[0] * row_elements(weight);
    for (size_t done = 0; done < count; done += UPLOAD_ELEMENTS) {
        size_t part = RUMOR_MIN(count - done, (size_t)UPLOAD_ELEMENTS);
        for (size_t i = 0; i < part; i++) {
            uint64_t state = key + first + done + i;
            staging[i] =
                (float)(weight->center + weight->spread * (2 * rumor_random_unit(&state) - 1));
        }
        RUMOR_TRY(
            rumor_device_copy_now(device, values + done, staging, part * sizeof(float), NULL, err));
    }
    return RUMOR_OK;
}

static rumor_tensor *describe_tensors(rumor_arena *arena, const Rumor__V1__RankPlan *plan,
                                      const rumor_weights *weights)
{
    rumor_tensor *tensors = RUMOR_NEW(arena, rumor_tensor, plan->n_weights);
    uint64_t *shapes = RUMOR_NEW(arena, uint64_t, 2 * plan->n_weights);
    if (!tensors || !shapes) {
        return NULL;
    }
    for (size_t i = 0; i < plan->n_weights; i++) {
        const Rumor__V1__Weight *weight = plan->weights[i];
        shapes[2 * i] = weight->shape[0];
        shapes[2 * i + 1] = row_elements(weight);
        tensors[i] = (rumor_tensor){
            .size = sizeof(rumor_tensor),
            .flags = weight->replicated ? RUMOR_TENSOR_REPLICATED : 0,
            .name = weight->name,
            .data = weights->values[i],
            .shape = &shapes[2 * i],
            .dims = (uint32_t)weight->n_shape,
            .split_id = weight->split_id,
            .first_row = weight->first_row,
            .total_rows = weight->split_id ? weight->total_rows : 0,
        };
    }
    return tensors;
}

static rumor_status create_optimizer(rumor_arena *arena, const Rumor__V1__JobSpec *spec,
                                     const Rumor__V1__RankPlan *plan, uint32_t threads,
                                     rumor_weights *weights, rumor_error *err)
{
    char *description = rumor_json_print(spec->optimizer, false);
    rumor_optimizer_options options = {
        .size = sizeof options,
        .tensor_count = (uint32_t)plan->n_weights,
        .tensors = describe_tensors(arena, plan, weights),
        .description = description,
        .device = weights->device->name,
        .total_steps = spec->train->steps,
        .micro_batches = spec->train->micro_batches,
        .threads = threads,
        .split_tensors = plan->split_tensors,
        .weights_untouched = 1,
    };
    rumor_status status = description && options.tensors
                              ? rumor_optimizer_create(&options, &weights->optimizer, err)
                              : rumor_fail_memory(err, "the optimizer's description");
    free(description);
    RUMOR_TRY(status);
    return rumor_optimizer_bind(weights->optimizer, NULL, weights->gradients, err);
}

rumor_status rumor_weights_create(rumor_arena *arena, rumor_device *device,
                                  const Rumor__V1__JobSpec *spec, const Rumor__V1__RankPlan *plan,
                                  uint32_t threads, rumor_weights *out, rumor_error *err)
{
    *out = (rumor_weights){.device = device};
    RUMOR_TRY(allocate(arena, plan, out, err));
    float *staging = RUMOR_NEW(arena, float, UPLOAD_ELEMENTS);
    if (!staging) {
        return rumor_fail_memory(err, "the initial weights");
    }
    for (size_t i = 0; i < plan->n_weights; i++) {
        RUMOR_TRY(
            initialise(device, plan->weights[i], spec->train->seed, out->values[i], staging, err));
    }
    return create_optimizer(arena, spec, plan, threads, out, err);
}

void rumor_weights_free(rumor_weights *weights)
{
    rumor_optimizer_destroy(weights->optimizer);
    if (weights->memory) {
        weights->device->ops->release(weights->device, weights->memory);
    }
    *weights = (rumor_weights){0};
}
