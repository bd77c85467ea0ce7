/* The worker of the benchmarks of heals: AdamW on a model of any size, whose gradients are noise
 * and whose forward and backward pass is padded by sleeping. It appends its marks to a timeline,
 * which faults/timeline.py reads. */
#include <fcntl.h>
#include <rumor.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/error.h"
#include "common/macros.h"

enum { TENSOR_VALUES = 500000, MOST_TENSORS = 1000, NAME_BYTES = 16, BATCH = 32 };

typedef struct {
    uint32_t tensor_count;
    uint32_t steps;
    double step_seconds;
    unsigned seed;
    int timeline;
    float *weights;
    float *gradients;
    /* Each tensor's values are a window of it. */
    float noise[2 * TENSOR_VALUES];
} padded_loop;

static void fill(const padded_loop *loop, float *values, unsigned seed)
{
    for (size_t i = 0; i < loop->tensor_count; i++) {
        const float *window = loop->noise + rand_r(&seed) % TENSOR_VALUES;
        memcpy(values + i * TENSOR_VALUES, window, TENSOR_VALUES * sizeof *values);
    }
}

static rumor_status create_model(padded_loop *loop, rumor_optimizer **out, rumor_error *err)
{
    static const uint64_t shape[] = {TENSOR_VALUES};
    static char names[MOST_TENSORS][NAME_BYTES];
    static rumor_tensor tensors[MOST_TENSORS];
    static void *gradients[MOST_TENSORS];
    loop->weights = calloc(loop->tensor_count, TENSOR_VALUES * sizeof(float));
    loop->gradients = calloc(loop->tensor_count, TENSOR_VALUES * sizeof(float));
    if (!loop->weights || !loop->gradients) {
        return rumor_fail(err, RUMOR_NO_MEMORY, "cannot allocate the model");
    }
    unsigned noise_seed = 1;
    for (size_t i = 0; i < RUMOR_COUNT(loop->noise); i++) {
        loop->noise[i] = (float)rand_r(&noise_seed) / (float)RAND_MAX - 0.5F;
    }
    fill(loop, loop->weights, loop->seed);
    for (size_t i = 0; i < loop->tensor_count; i++) {
        snprintf(names[i], NAME_BYTES, "layer%u", (unsigned)i);
        tensors[i] = (rumor_tensor){.size = sizeof *tensors,
                                    .name = names[i],
                                    .data = loop->weights + i * TENSOR_VALUES,
                                    .shape = shape,
                                    .dims = 1};
        gradients[i] = loop->gradients + i * TENSOR_VALUES;
    }
    const rumor_optimizer_options options = {.size = sizeof options,
                                             .tensor_count = loop->tensor_count,
                                             .tensors = tensors,
                                             .description = "{\"kind\": \"adamw\"}",
                                             .threads = 1};
    RUMOR_TRY(rumor_optimizer_create(&options, out, err));
    return rumor_optimizer_bind(*out, NULL, gradients, err);
}

/* The most resident memory since the last call, or 0 where the kernel does not tell. */
static unsigned long take_peak_bytes(void)
{
    unsigned long kibibytes = 0;
    FILE *status = fopen("/proc/self/status", "r");
    for (char line[256]; status && !kibibytes && fgets(line, sizeof line, status);) {
        kibibytes = strncmp(line, "VmHWM:", 6) == 0 ? strtoul(line + 6, NULL, 10) : 0;
    }
    FILE *reset = fopen("/proc/self/clear_refs", "w");
    if (reset) {
        fputs("5", reset);
        fclose(reset);
    }
    if (status) {
        fclose(status);
    }
    return 1024 * kibibytes;
}

static rumor_worker_info info_of(const rumor_worker *worker)
{
    rumor_worker_info info = {.size = sizeof info};
    rumor_worker_get_info(worker, &info);
    return info;
}

static void mark(const padded_loop *loop, const rumor_worker *worker, const char *kind,
                 uint32_t step)
{
    dprintf(loop->timeline, "%s %u %d %u %.6f %lu\n", kind, info_of(worker).rank, getpid(), step,
            rumor_now_seconds(), take_peak_bytes());
}

static void compute(const padded_loop *loop, unsigned seed)
{
    const double end = rumor_now_seconds() + loop->step_seconds;
    fill(loop, loop->gradients, seed);
    usleep((useconds_t)(1e6 * RUMOR_MAX(end - rumor_now_seconds(), 0)));
}

static rumor_status train(const padded_loop *loop, rumor_worker *worker, rumor_optimizer *optimizer,
                          rumor_error *err)
{
    rumor_worker_expect(worker, loop->steps, BATCH);
    RUMOR_TRY(rumor_worker_join(worker, optimizer, NULL, NULL, err));
    mark(loop, worker, "joined", info_of(worker).step);
    for (;;) {
        uint32_t step = 0;
        RUMOR_TRY(rumor_worker_next(worker, NULL, &step, err));
        if (step >= loop->steps) {
            break;
        }
        compute(loop, step << 8 | info_of(worker).rank);
        RUMOR_TRY(rumor_worker_step(worker, NULL, err));
        if (info_of(worker).step != step) {
            mark(loop, worker, "step", step);
        }
    }
    RUMOR_TRY(rumor_worker_finish(worker, NULL, err));
    mark(loop, worker, "finished", loop->steps);
    return RUMOR_OK;
}

static void log_message(void *context, const char *message)
{
    (void)context;
    fprintf(stderr, "%.3f %s\n", rumor_now_seconds(), message);
}

int main(int argc, char **argv)
{
    static padded_loop loop;
    if (argc == 6) {
        loop.timeline = open(argv[1], O_WRONLY | O_APPEND);
        loop.tensor_count = (uint32_t)(strtoul(argv[2], NULL, 10) / TENSOR_VALUES);
        loop.steps = (uint32_t)strtoul(argv[3], NULL, 10);
        loop.step_seconds = strtod(argv[4], NULL);
        loop.seed = (unsigned)strtoul(argv[5], NULL, 10);
    }
    if (loop.timeline < 0 || loop.tensor_count == 0 || loop.tensor_count > MOST_TENSORS) {
        fprintf(stderr, "usage: %s TIMELINE PARAMETERS STEPS STEP_SECONDS SEED\n", argv[0]);
        return 2;
    }
    rumor_worker_options options;
    rumor_worker_options_init(&options);
    options.device = "cpu";
    options.log = log_message;
    rumor_worker *worker = NULL;
    rumor_optimizer *optimizer = NULL;
    rumor_error err;
    rumor_status status = create_model(&loop, &optimizer, &err);
    status = status == RUMOR_OK ? rumor_worker_open(&options, &worker, &err) : status;
    status = status == RUMOR_OK ? train(&loop, worker, optimizer, &err) : status;
    if (status != RUMOR_OK) {
        log_message(NULL, err.message);
    }
    rumor_worker_close(worker);
    rumor_optimizer_destroy(optimizer);
    free(loop.weights);
    free(loop.gradients);
    return status != RUMOR_OK;
}
