/* Steps and mixes more than 2^31 elements on $RUMOR_TEST_DEVICE. It needs 13 GiB there, so only
 * `make test-large` runs it. */
#include <stdio.h>
#include <stdlib.h>

#include "common/half.h"
#include "common/macros.h"
#include "worker/optim/engine.h"

static const uint64_t sizes[] = {(1ULL << 31) + 5000, 77};

/* The only elements that are not 0: on both sides of where 32 bits run out, and at each end. */
static const struct mark {
    size_t tensor;
    size_t index;
    float value;
} marks[] = {
    {0, 0, 2},          {0, (1ULL << 30) + 1, 4},     {0, (1ULL << 31) - 1, 6},
    {0, 1ULL << 31, 8}, {0, (1ULL << 31) + 4999, 10}, {1, 76, 6},
};
static const float NORM = 16;

typedef struct {
    rumor_device device;
    void *weights[2];
    void *outbox;
    rumor_optimizer *optimizer;
} model;

static rumor_status copy(model *m, void *to, const void *from, size_t bytes, rumor_error *err)
{
    RUMOR_TRY(m->device.ops->copy(&m->device, to, from, bytes, NULL, err));
    return m->device.ops->synchronize(&m->device, NULL, err);
}

static rumor_status build(model *m, rumor_error *err)
{
    const char *device = getenv("RUMOR_TEST_DEVICE");
    RUMOR_TRY(rumor_device_open(device ? device : "cpu", &m->device, err));
    rumor_tensor tensors[2];
    for (size_t i = 0; i < 2; i++) {
        RUMOR_TRY(
            m->device.ops->allocate(&m->device, sizes[i] * sizeof(float), &m->weights[i], err));
        tensors[i] = (rumor_tensor){.size = sizeof *tensors,
                                    .name = i ? "small" : "large",
                                    .data = m->weights[i],
                                    .shape = &sizes[i],
                                    .dims = 1};
    }
    for (const struct mark *mark = marks; mark < marks + RUMOR_COUNT(marks); mark++) {
        RUMOR_TRY(copy(m, (float *)m->weights[mark->tensor] + mark->index, &mark->value,
                       sizeof(float), err));
    }
    rumor_optimizer_options options = {.size = sizeof options,
                                       .tensor_count = 2,
                                       .tensors = tensors,
                                       .device = m->device.name,
                                       .description =
                                           "{\"kind\": \"sgd\", \"lr\": 1, \"clipNorm\": 4}"};
    RUMOR_TRY(rumor_optimizer_create(&options, &m->optimizer, err));
    size_t count = rumor_engine_describe(m->optimizer)->flat_count;
    RUMOR_TRY(m->device.ops->allocate(&m->device, count * sizeof(uint16_t), &m->outbox, err));
    /* Each weight is its own gradient, which saves 8 GiB. */
    return rumor_optimizer_bind(m->optimizer, NULL, m->weights, err);
}

/* The clipped step takes a quarter off. Then half of what differs from the empty outbox is kept. */
static rumor_status step_and_check(model *m, rumor_error *err)
{
    rumor_update update = {.lr_scale = 1, .delta_scale = 1};
    rumor_mix mix = {
        .wire = RUMOR_BF16, .outbox = m->outbox, .mixes = true, .snapshots = true, .keep = 0.5F};
    RUMOR_TRY(rumor_engine_measure(m->optimizer, &update, NULL, err));
    RUMOR_TRY(rumor_engine_apply(m->optimizer, &update, &mix, 1, NULL, err));
    float norm = 0;
    RUMOR_TRY(copy(m, &norm, rumor_optimizer_gradient_norm(m->optimizer), sizeof norm, err));
    if (norm != NORM) {
        return rumor_fail(err, RUMOR_INTERNAL, "the norm is %g, not %g", norm, NORM);
    }
    for (const struct mark *mark = marks; mark < marks + RUMOR_COUNT(marks); mark++) {
        size_t flat =
            rumor_engine_describe(m->optimizer)->tensors[mark->tensor].flat_begin + mark->index;
        float weight = 0;
        uint16_t sent = 0;
        RUMOR_TRY(
            copy(m, &weight, (float *)m->weights[mark->tensor] + mark->index, sizeof weight, err));
        RUMOR_TRY(copy(m, &sent, (uint16_t *)m->outbox + flat, sizeof sent, err));
        float want = mark->value * 0.375F;
        if (weight != want || rumor_bf16_to_float(sent) != want) {
            return rumor_fail(err, RUMOR_INTERNAL, "element %zu is %g and was sent as %g, not %g",
                              flat, weight, rumor_bf16_to_float(sent), want);
        }
    }
    return RUMOR_OK;
}

int main(void)
{
    static model m;
    rumor_error err;
    if (build(&m, &err) != RUMOR_OK || step_and_check(&m, &err) != RUMOR_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    printf("%zu elements stepped and mixed correctly on %s\n",
           rumor_engine_describe(m.optimizer)->flat_count, m.device.name);
    return 0;
}
