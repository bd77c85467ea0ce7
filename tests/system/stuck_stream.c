/* On the stand-in: an own loop that all-reduces in one step. Given any argument, it does so behind
 * work on its stream that never ends. It trains until it fails or is stopped. */
#include <rumor.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/standin/control.h"
#include "worker/backend/device.h"

enum { REDUCING_STEP = 3, STEP_MICROSECONDS = 10000 };

static rumor_status reduce(rumor_worker *worker, rumor_device *device, float *value, bool is_stuck,
                           rumor_error *err)
{
    rumor_standin_control *standin = (rumor_standin_control *)rumor_cuda_table("rumor_standin");
    void *stream = NULL;
    RUMOR_TRY(device->ops->create_stream(device, &stream, err));
    standin->held_stream = is_stuck ? stream : NULL;
    RUMOR_TRY(device->ops->zero(device, value, sizeof *value, stream, err));
    rumor_status status = rumor_worker_allreduce(worker, "data", value, 1, stream, NULL, err);
    standin->held_stream = NULL;
    return status == RUMOR_INTERRUPTED ? RUMOR_OK : status;
}

static rumor_status train(rumor_worker *worker, rumor_optimizer **optimizer, bool is_stuck,
                          rumor_error *err)
{
    rumor_device device;
    void *weight = NULL;
    void *gradient = NULL;
    RUMOR_TRY(rumor_device_open("cuda:0", &device, err));
    RUMOR_TRY(device.ops->allocate(&device, sizeof(float), &weight, err));
    RUMOR_TRY(device.ops->allocate(&device, sizeof(float), &gradient, err));
    const uint64_t shape[] = {1};
    rumor_tensor tensor = {
        .size = sizeof tensor, .name = "weight", .data = weight, .shape = shape, .dims = 1};
    rumor_optimizer_options options = {.size = sizeof options,
                                       .device = device.name,
                                       .tensors = &tensor,
                                       .tensor_count = 1,
                                       .description = "{\"kind\": \"sgd\", \"lr\": 0.1}"};
    RUMOR_TRY(rumor_optimizer_create(&options, optimizer, err));
    RUMOR_TRY(rumor_optimizer_bind(*optimizer, NULL, &gradient, err));
    RUMOR_TRY(rumor_worker_join(worker, *optimizer, NULL, NULL, err));
    for (;;) {
        uint32_t step = 0;
        RUMOR_TRY(rumor_worker_next(worker, NULL, &step, err));
        if (step == REDUCING_STEP) {
            RUMOR_TRY(reduce(worker, &device, gradient, is_stuck, err));
        }
        usleep(STEP_MICROSECONDS);
        RUMOR_TRY(rumor_worker_step(worker, NULL, err));
    }
}

int main(int argc, char **argv)
{
    (void)argv;
    rumor_worker_options options;
    rumor_worker_options_init(&options);
    rumor_worker *worker = NULL;
    rumor_optimizer *optimizer = NULL;
    rumor_error err;
    if (rumor_worker_open(&options, &worker, &err) == RUMOR_OK) {
        train(worker, &optimizer, argc > 1, &err);
    }
    fprintf(stderr, "stuck_stream: %s\n", err.message);
    rumor_worker_close(worker);
    rumor_optimizer_destroy(optimizer);
    return 1;
}
