/* An own loop whose steps sleep, so that it lasts several heartbeats on any machine. */
#include <rumor.h>
#include <stdio.h>
#include <unistd.h>

#include "common/error.h"

enum { STEPS = 200, STEP_MICROSECONDS = 10000 };

static rumor_status train(rumor_worker *worker, rumor_optimizer **optimizer, rumor_error *err)
{
    static float weight;
    static float gradient = 1;
    const uint64_t shape[] = {1};
    rumor_tensor tensor = {
        .size = sizeof tensor, .name = "weight", .data = &weight, .shape = shape, .dims = 1};
    rumor_optimizer_options options = {.size = sizeof options,
                                       .tensors = &tensor,
                                       .tensor_count = 1,
                                       .description = "{\"kind\": \"sgd\", \"lr\": 0.1}"};
    RUMOR_TRY(rumor_optimizer_create(&options, optimizer, err));
    RUMOR_TRY(rumor_optimizer_bind(*optimizer, NULL, (void *[]){&gradient}, err));
    rumor_worker_expect(worker, STEPS, 1);
    RUMOR_TRY(rumor_worker_join(worker, *optimizer, NULL, NULL, err));
    for (;;) {
        uint32_t step = 0;
        RUMOR_TRY(rumor_worker_next(worker, NULL, &step, err));
        if (step >= STEPS) {
            return rumor_worker_finish(worker, NULL, err);
        }
        usleep(STEP_MICROSECONDS);
        RUMOR_TRY(rumor_worker_step(worker, NULL, err));
    }
}

int main(void)
{
    rumor_worker_options options;
    rumor_worker_options_init(&options);
    rumor_worker *worker = NULL;
    rumor_optimizer *optimizer = NULL;
    rumor_error err;
    rumor_status status = rumor_worker_open(&options, &worker, &err);
    status = status == RUMOR_OK ? train(worker, &optimizer, &err) : status;
    if (status != RUMOR_OK) {
        fprintf(stderr, "paced_loop: %s\n", err.message);
    }
    rumor_worker_close(worker);
    rumor_optimizer_destroy(optimizer);
    return status != RUMOR_OK && status != RUMOR_ENDED;
}
