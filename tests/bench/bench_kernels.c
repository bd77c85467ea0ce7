/* Prints, for each operator, the seconds that its forward and backward kernels take together.
 *     bench_kernels DEVICE ROWS FEATURES CALLS */
#include <stdio.h>
#include <stdlib.h>

#include "common/clock.h"
#include "common/macros.h"
#include "common/random.h"
#include "worker/backend/model_kernels.h"

struct bench {
    rumor_device device;
    rumor_model_kernels *kernels;
    size_t rows, features;
    /* Each is large enough for any of an operator's tensors. */
    float *x, *dy, *weight, *y, *dx, *dweight, *small, *labels;
};

static rumor_status run_linear(const struct bench *b, int kind, rumor_error *err)
{
    (void)kind;
    rumor_linear op = {b->rows, b->features, b->features, b->x, b->weight, b->weight};
    RUMOR_TRY(b->kernels->ops->linear_forward(b->kernels, &op, b->y, err));
    return b->kernels->ops->linear_backward(
        b->kernels, &op, b->dy, (rumor_gradient_out){b->dx, false},
        (rumor_gradient_out){b->dweight, false}, (rumor_gradient_out){b->small, false}, err);
}

static rumor_status run_activation(const struct bench *b, int kind, rumor_error *err)
{
    size_t count = b->rows * b->features;
    RUMOR_TRY(b->kernels->ops->activation_forward(b->kernels, kind, count, b->x, b->y, err));
    return b->kernels->ops->activation_backward(b->kernels, kind, count, b->x, b->dy,
                                                (rumor_gradient_out){b->dx, false}, err);
}

static rumor_status run_layernorm(const struct bench *b, int kind, rumor_error *err)
{
    (void)kind;
    rumor_layernorm op = {b->rows, b->features, b->x, b->weight, b->weight, b->small};
    RUMOR_TRY(b->kernels->ops->layernorm_forward(b->kernels, &op, b->y, err));
    return b->kernels->ops->layernorm_backward(
        b->kernels, &op, b->dy, (rumor_gradient_out){b->dx, false},
        (rumor_gradient_out){b->dweight, false},
        (rumor_gradient_out){b->dweight + b->features, false}, err);
}

static rumor_status run_loss(const struct bench *b, int kind, rumor_error *err)
{
    rumor_loss op = {kind, b->rows, b->features, b->x, kind == RUMOR_MSE ? b->dy : b->labels};
    RUMOR_TRY(b->kernels->ops->loss_forward(b->kernels, &op, (rumor_loss_sums *)b->small, err));
    return b->kernels->ops->loss_backward(b->kernels, &op, 1, NULL,
                                          (rumor_gradient_out){b->dx, false}, err);
}

static rumor_status time_operators(struct bench *b, size_t calls, rumor_error *err)
{
    static const struct {
        const char *name;
        rumor_status (*run)(const struct bench *b, int kind, rumor_error *err);
        int kind;
    } operators[] = {
        {"linear", run_linear, 0},
        {"relu", run_activation, RUMOR_RELU},
        {"tanh", run_activation, RUMOR_TANH},
        {"gelu", run_activation, RUMOR_GELU},
        {"layernorm", run_layernorm, 0},
        {"cross-entropy", run_loss, RUMOR_CROSS_ENTROPY},
        {"mse", run_loss, RUMOR_MSE},
    };
    for (size_t i = 0; i < RUMOR_COUNT(operators); i++) {
        RUMOR_TRY(operators[i].run(b, operators[i].kind, err));
        RUMOR_TRY(b->device.ops->synchronize(&b->device, NULL, err));
        double start = rumor_now_seconds();
        for (size_t call = 0; call < calls; call++) {
            RUMOR_TRY(operators[i].run(b, operators[i].kind, err));
        }
        RUMOR_TRY(b->device.ops->synchronize(&b->device, NULL, err));
        printf("%s %g\n", operators[i].name, (rumor_now_seconds() - start) / (double)calls);
    }
    return RUMOR_OK;
}

/* The tensors last as long as the process. */
static rumor_status make_tensors(struct bench *b, const float *values, size_t bytes,
                                 rumor_error *err)
{
    float **tensors[] = {&b->x,  &b->dy,      &b->weight, &b->y,
                         &b->dx, &b->dweight, &b->small,  &b->labels};
    for (size_t i = 0; i < RUMOR_COUNT(tensors); i++) {
        void *memory;
        RUMOR_TRY(b->device.ops->allocate(&b->device, bytes, &memory, err));
        *tensors[i] = memory;
        if (tensors[i] != &b->labels) {
            RUMOR_TRY(b->device.ops->copy(&b->device, memory, values, bytes, NULL, err));
        }
    }
    return b->device.ops->synchronize(&b->device, NULL, err);
}

static rumor_status run(char **arguments, rumor_error *err)
{
    struct bench b = {.rows = strtoul(arguments[1], NULL, 10),
                      .features = strtoul(arguments[2], NULL, 10)};
    RUMOR_TRY(rumor_device_open(arguments[0], &b.device, err));
    RUMOR_TRY(rumor_model_kernels_open(&b.device, 1, NULL, &b.kernels, err));
    size_t count = (RUMOR_MAX(b.rows, b.features) + 2) * (b.features + 2);
    float *values = calloc(count, sizeof *values);
    if (!values) {
        return rumor_fail_memory(err, "the inputs");
    }
    uint64_t seed = 0;
    for (size_t i = 0; i < count; i++) {
        values[i] = (float)(4 * rumor_random_unit(&seed) - 2);
    }
    rumor_status status = make_tensors(&b, values, count * sizeof *values, err);
    free(values);
    return status == RUMOR_OK ? time_operators(&b, strtoul(arguments[3], NULL, 10), err) : status;
}

int main(int argc, char **argv)
{
    rumor_error err = {.message = "usage: bench_kernels DEVICE ROWS FEATURES CALLS"};
    if (argc != 5 || run(argv + 1, &err) != RUMOR_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    return 0;
}
