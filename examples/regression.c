/* Your own loop in C: linear regression on several workers.
 *
 *     rumor run -n 4 -- build/examples/regression [STEPS]
 */
#include <math.h>
#include <rumor.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum { FEATURES = 64, SAMPLES = 4096, BATCH = 32, DEFAULT_STEPS = 2000 };

static float inputs[SAMPLES][FEATURES];
static float targets[SAMPLES];
static float weights[FEATURES];
static float gradient[FEATURES];
static rumor_worker *worker;

static void make_data(void)
{
    uint32_t noise = 1;
    for (size_t sample = 0; sample < SAMPLES; sample++) {
        for (size_t i = 0; i < FEATURES; i++) {
            noise = noise * 1664525 + 1013904223;
            inputs[sample][i] = (float)noise * 0x1p-31F - 1;
            targets[sample] += inputs[sample][i] * sinf((float)i);
        }
    }
}

static float error_on(size_t sample)
{
    float prediction = 0;
    for (size_t i = 0; i < FEATURES; i++) {
        prediction += weights[i] * inputs[sample][i];
    }
    return prediction - targets[sample];
}

static float compute_gradient(const uint64_t *batch)
{
    float loss = 0;
    for (size_t i = 0; i < FEATURES; i++) {
        gradient[i] = 0;
    }
    for (size_t b = 0; b < BATCH; b++) {
        float error = error_on(batch[b]);
        loss += error * error / BATCH;
        for (size_t i = 0; i < FEATURES; i++) {
            gradient[i] += 2 * error * inputs[batch[b]][i] / BATCH;
        }
    }
    return loss;
}

static rumor_status evaluate(void *context, rumor_evaluation *out, rumor_error *err)
{
    (void)context;
    (void)err;
    for (size_t sample = 0; sample < SAMPLES; sample++) {
        out->loss += pow(error_on(sample), 2) / SAMPLES;
    }
    return RUMOR_OK;
}

static rumor_status create_optimizer(uint32_t steps, rumor_optimizer **optimizer, rumor_error *err)
{
    const uint64_t shape[] = {FEATURES};
    rumor_tensor tensor = {
        .size = sizeof tensor, .name = "weight", .data = weights, .shape = shape, .dims = 1};
    rumor_optimizer_options options = {
        .size = sizeof options,
        .tensors = &tensor,
        .tensor_count = 1,
        .description = "{\"kind\": \"adam\", \"lr\": 0.02, \"schedule\": {\"kind\": \"cosine\"}}",
        .total_steps = steps,
    };
    rumor_status status = rumor_optimizer_create(&options, optimizer, err);
    void *const gradients[] = {gradient};
    return status == RUMOR_OK ? rumor_optimizer_bind(*optimizer, NULL, gradients, err) : status;
}

static rumor_status train(rumor_optimizer *optimizer, uint32_t steps, rumor_error *err)
{
    rumor_hooks hooks = {.size = sizeof hooks, .evaluate = evaluate};
    rumor_worker_expect(worker, steps, BATCH);
    rumor_status status = rumor_worker_join(worker, optimizer, &hooks, NULL, err);
    uint32_t step = 0;
    while (status == RUMOR_OK &&
           (status = rumor_worker_next(worker, NULL, &step, err)) == RUMOR_OK && step < steps) {
        rumor_worker_info info = {.size = sizeof info};
        rumor_worker_get_info(worker, &info);
        rumor_sampling sampling = {.samples = SAMPLES,
                                   .batch = BATCH,
                                   .replica = info.replica,
                                   .replicas = info.replicas,
                                   .shuffle = 1};
        uint64_t batch[BATCH];
        rumor_sample_indices(&sampling, step, batch);
        rumor_worker_log(worker, "loss", compute_gradient(batch), NULL);
        status = rumor_worker_step(worker, NULL, err);
    }
    return status == RUMOR_OK ? rumor_worker_finish(worker, NULL, err) : status;
}

static void stop(int signal_number)
{
    (void)signal_number;
    rumor_worker_request_stop(worker); // NOLINT(bugprone-signal-handler): it only sets a flag
}

int main(int argc, char **argv)
{
    uint32_t steps = argc > 1 ? (uint32_t)strtoul(argv[1], NULL, 10) : DEFAULT_STEPS;
    rumor_worker_options options;
    rumor_worker_options_init(&options);
    options.device = "cpu";
    rumor_optimizer *optimizer = NULL;
    rumor_error err;

    rumor_status status = rumor_worker_open(&options, &worker, &err);
    if (status == RUMOR_OK) {
        (void)signal(SIGTERM, stop);
        make_data();
        status = create_optimizer(steps, &optimizer, &err);
    }
    if (status == RUMOR_OK) {
        status = train(optimizer, steps, &err);
    }
    if (status != RUMOR_OK) {
        (void)fprintf(stderr, "regression: %s\n", err.message);
    }
    (void)signal(SIGTERM, SIG_DFL);
    rumor_worker_close(worker);
    rumor_optimizer_destroy(optimizer);
    return status == RUMOR_OK || status == RUMOR_ENDED ? EXIT_SUCCESS : EXIT_FAILURE;
}
