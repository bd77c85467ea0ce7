/* One worker of bench_scale.py: a loop on rumor.h whose forward and backward pass is a sleep.
 * Arguments: the job's steps, and the microseconds that each takes here. It prints how many steps
 * it computed itself, and in how many seconds. */
#include <rumor.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/error.h"

enum { PARAMETERS = 1 << 16 };

static float weights[PARAMETERS];
static float gradients[PARAMETERS];

static rumor_status create_optimizer(rumor_optimizer **out, rumor_error *err)
{
    const rumor_tensor tensor = {
        .size = sizeof tensor,
        .name = "weights",
        .data = weights,
        .shape = (const uint64_t[]){PARAMETERS},
        .dims = 1,
    };
    const rumor_optimizer_options options = {
        .size = sizeof options,
        .tensor_count = 1,
        .tensors = &tensor,
        .description = "{\"kind\": \"adamw\"}",
        .threads = 1,
    };
    for (size_t i = 0; i < PARAMETERS; i++) {
        gradients[i] = 1;
    }
    RUMOR_TRY(rumor_optimizer_create(&options, out, err));
    return rumor_optimizer_bind(*out, NULL, (void *const[]){gradients}, err);
}

static rumor_status train(rumor_worker *worker, rumor_optimizer *optimizer, uint32_t steps,
                          useconds_t step_us, rumor_error *err)
{
    RUMOR_TRY(rumor_worker_join(worker, optimizer, NULL, NULL, err));
    const double start = rumor_now_seconds();
    uint32_t computed = 0;
    for (uint32_t step = 0;; computed++) {
        RUMOR_TRY(rumor_worker_next(worker, NULL, &step, err));
        if (step >= steps) {
            break;
        }
        usleep(step_us);
        RUMOR_TRY(rumor_worker_step(worker, NULL, err));
    }
    printf("%u %.6f\n", computed, rumor_now_seconds() - start);
    return rumor_worker_finish(worker, NULL, err);
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s STEPS MICROSECONDS\n", argv[0]);
        return 2;
    }
    rumor_worker_options options;
    rumor_worker_options_init(&options);
    /* Looking for a GPU would load CUDA's libraries, whose memory would hide the worker's. */
    options.device = "cpu";
    rumor_worker *worker = NULL;
    rumor_optimizer *optimizer = NULL;
    rumor_error err;
    rumor_status status = create_optimizer(&optimizer, &err);
    if (status == RUMOR_OK) {
        status = rumor_worker_open(&options, &worker, &err);
    }
    if (status == RUMOR_OK) {
        status = train(worker, optimizer, (uint32_t)strtoul(argv[1], NULL, 10),
                       (useconds_t)strtoul(argv[2], NULL, 10), &err);
    }
    if (status != RUMOR_OK) {
        fprintf(stderr, "%s\n", err.message);
    }
    rumor_worker_close(worker);
    rumor_optimizer_destroy(optimizer);
    return status != RUMOR_OK;
}
