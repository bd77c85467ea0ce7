/* An own loop whose steps sleep, so that it lasts several heartbeats on any machine. Given a
 * file's name, it lasts for minutes, and hurries to the end once that file exists. */
#include <rumor.h>
#include <stdio.h>
#include <unistd.h>

#include "common/error.h"

enum { STEPS = 200, STEP_MICROSECONDS = 10000 };
enum { GATED_STEPS = 3000, GATED_STEP_MICROSECONDS = 100000 };

static rumor_status train(rumor_worker *worker, rumor_optimizer **optimizer, const char *gate,
                          rumor_error *err)
{
    uint32_t steps = gate ? GATED_STEPS : STEPS;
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
    rumor_worker_expect(worker, steps, 1);
    RUMOR_TRY(rumor_worker_join(worker, *optimizer, NULL, NULL, err));
    for (;;) {
        uint32_t step = 0;
        RUMOR_TRY(rumor_worker_next(worker, NULL, &step, err));
        if (step >= steps) {
            return rumor_worker_finish(worker, NULL, err);
        }
        if (!gate || access(gate, F_OK) != 0) {
            usleep(gate ? GATED_STEP_MICROSECONDS : STEP_MICROSECONDS);
        }
        RUMOR_TRY(rumor_worker_step(worker, NULL, err));
    }
}

int main(int argc, char **argv)
{
    rumor_worker_options options;
    rumor_worker_options_init(&options);
    rumor_worker *worker = NULL;
    rumor_optimizer *optimizer = NULL;
    rumor_error err;
    rumor_status status = rumor_worker_open(&options, &worker, &err);
    status =
        status == RUMOR_OK ? train(worker, &optimizer, argc > 1 ? argv[1] : NULL, &err) : status;
    if (status != RUMOR_OK) {
        fprintf(stderr, "paced_loop: %s\n", err.message);
    }
    rumor_worker_close(worker);
    rumor_optimizer_destroy(optimizer);
    return status != RUMOR_OK && status != RUMOR_ENDED;
}
