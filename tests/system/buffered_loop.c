/* An own loop with buffers and with a tensor that another optimizer updates.
 *
 *     buffered_loop STEPS [SPOILED_STEP]
 *
 * At SPOILED_STEP its statistic turns NaN. Standard output gets a line of JSON before each step and
 * at the end. */
#include <math.h>
#include <rumor.h>
#include <stdio.h>
#include <stdlib.h>
#include <zlib.h>

#include "common/macros.h"
#include "worker/backend/device.h"

/* More than two windows of a gossip round. */
enum { TABLE_BYTES = 150001 };

typedef struct {
    float weight;
    float external;
    float resting; /* external too, and never updated */
    float statistic;
    float mask[2];
    int64_t counter;
    int64_t owner; /* beyond what a double holds */
    uint8_t table[TABLE_BYTES];
} model;

typedef struct {
    rumor_worker *worker;
    rumor_optimizer *optimizer;
    rumor_device device;
    model *on_device;
    float *gradient;
    model host;
} program;

static rumor_worker_info info_of(const program *self)
{
    rumor_worker_info info = {.size = sizeof info};
    rumor_worker_get_info(self->worker, &info);
    return info;
}

static rumor_status copy(program *self, void *to, const void *from, size_t bytes, rumor_error *err)
{
    return rumor_device_copy_now(&self->device, to, from, bytes, NULL, err);
}

static rumor_status report(program *self, rumor_error *err)
{
    model *host = &self->host;
    RUMOR_TRY(copy(self, host, self->on_device, sizeof *host, err));
    printf("{\"step\": %u, \"external\": %.9g, \"resting\": %.9g, \"statistic\": \"%.9g\", "
           "\"mask\": \"%g %g\", \"counter\": %lld, \"owner\": %lld, \"table\": %lu}\n",
           info_of(self).step, host->external, host->resting, fabsf(host->statistic), host->mask[0],
           host->mask[1], (long long)host->counter, (long long)host->owner,
           crc32_z(0, host->table, TABLE_BYTES));
    return RUMOR_OK;
}

static rumor_status take_step(program *self, uint32_t step, bool spoils, rumor_error *err)
{
    RUMOR_TRY(report(self, err));
    model *host = &self->host;
    uint32_t rank = info_of(self).rank;
    host->external += (float)rank;
    host->statistic = spoils ? NAN : (host->statistic + (float)rank + 1) / 2;
    host->counter++;
    if (step == 2) {
        host->owner = (1LL << 60) + 1 + rank;
        host->table[0] = host->table[TABLE_BYTES / 2] = host->table[TABLE_BYTES - 1] =
            (uint8_t)rank;
    }
    RUMOR_TRY(copy(self, self->on_device, host, sizeof *host, err));
    return rumor_worker_step(self->worker, NULL, err);
}

static rumor_status build(program *self, rumor_error *err)
{
    rumor_device *device = &self->device;
    RUMOR_TRY(rumor_device_open(rumor_worker_device(self->worker), device, err));
    RUMOR_TRY(device->ops->allocate(device, sizeof(model), (void **)&self->on_device, err));
    RUMOR_TRY(device->ops->allocate(device, sizeof(float), (void **)&self->gradient, err));
    self->host.resting = 1.9999999F;
    self->host.mask[1] = -INFINITY;
    RUMOR_TRY(copy(self, self->on_device, &self->host, sizeof(model), err));

    static const uint64_t pair = 2;
    static const uint64_t table_bytes = TABLE_BYTES;
    model *at = self->on_device;
    rumor_tensor tensors[] = {
        {.name = "weight", .data = &at->weight},
        {.name = "external", .data = &at->external, .flags = RUMOR_TENSOR_EXTERNAL},
        {.name = "resting", .data = &at->resting, .flags = RUMOR_TENSOR_EXTERNAL},
        {.name = "statistic", .data = &at->statistic, .role = RUMOR_BUFFER},
        {.name = "mask", .data = at->mask, .role = RUMOR_BUFFER, .shape = &pair, .dims = 1},
        {.name = "counter", .data = &at->counter, .role = RUMOR_BUFFER, .dtype = RUMOR_INT64},
        {.name = "owner", .data = &at->owner, .role = RUMOR_BUFFER, .dtype = RUMOR_INT64},
        {.name = "table",
         .data = at->table,
         .role = RUMOR_BUFFER,
         .dtype = RUMOR_UINT8,
         .shape = &table_bytes,
         .dims = 1},
    };
    void *gradients[RUMOR_COUNT(tensors)] = {self->gradient};
    for (size_t i = 0; i < RUMOR_COUNT(tensors); i++) {
        tensors[i].size = sizeof tensors[i];
    }
    rumor_optimizer_options options = {.size = sizeof options,
                                       .tensors = tensors,
                                       .tensor_count = RUMOR_COUNT(tensors),
                                       .device = device->name,
                                       .threads = 1,
                                       .description = "{\"kind\": \"sgd\"}"};
    RUMOR_TRY(rumor_optimizer_create(&options, &self->optimizer, err));
    return rumor_optimizer_bind(self->optimizer, NULL, gradients, err);
}

static rumor_status train(program *self, long steps, long spoiled_step, rumor_error *err)
{
    RUMOR_TRY(rumor_worker_open(NULL, &self->worker, err));
    RUMOR_TRY(build(self, err));
    RUMOR_TRY(rumor_worker_join(self->worker, self->optimizer, NULL, NULL, err));
    for (uint32_t step = 0; step < steps;) {
        RUMOR_TRY(rumor_worker_next(self->worker, NULL, &step, err));
        RUMOR_TRY(step < steps ? take_step(self, step, step == spoiled_step, err) : RUMOR_OK);
    }
    RUMOR_TRY(rumor_worker_finish(self->worker, NULL, err));
    return report(self, err);
}

int main(int argc, char **argv)
{
    static program self;
    rumor_error err;
    rumor_status status = train(&self, argc > 1 ? strtol(argv[1], NULL, 10) : 0,
                                argc > 2 ? strtol(argv[2], NULL, 10) : -1, &err);
    if (status != RUMOR_OK) {
        fprintf(stderr, "%s\n", err.message);
    }
    rumor_worker_close(self.worker);
    rumor_optimizer_destroy(self.optimizer);
    if (self.device.ops) {
        self.device.ops->release(&self.device, self.on_device);
        self.device.ops->release(&self.device, self.gradient);
    }
    return status != RUMOR_OK;
}
