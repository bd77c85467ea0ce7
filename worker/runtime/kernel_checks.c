#include "worker/runtime/kernel_checks.h"

#include <math.h>

#include "common/arena.h"
#include "common/dtype.h"
#include "common/macros.h"
#include "common/random.h"
#include "worker/backend/model_kernels.h"
#include "worker/codec/codec.h"

enum { MOST_TENSORS = 64, STEPS = 3 };
/* No size is a multiple of a vector or a warp, so that the tails run too. */
enum { ROWS = 67, IN = 131, OUT = 45, PARTS = 3 };
static const uint64_t part_sizes[PARTS] = {3 * RUMOR_CHUNK + 5, 1, 301};

/* With 16-bit types, a value near the middle of two may round either way. */
static const double FP32_TOLERANCE = 1e-4;
static const double HALF_TOLERANCE = 1e-2;

typedef struct {
    const char *name;
    void *data; /* on the device */
    size_t count;
    rumor_dtype dtype;
} tensor;

/* One problem on one device. After a failure, which stays in `err`, every step does nothing. */
typedef struct {
    rumor_device device;
    rumor_arena arena;
    uint64_t seed;
    tensor tensors[MOST_TENSORS];
    size_t tensor_count;
    rumor_error err;
} trial;

#define ATTEMPT(t, call) ((t)->err.code = (t)->err.code == RUMOR_OK ? (call) : (t)->err.code)

typedef void problem_function(trial *t, const void *settings);

static void *host_memory(trial *t, size_t count)
{
    float *memory = RUMOR_NEW(&t->arena, float, count);
    ATTEMPT(t, memory ? RUMOR_OK : rumor_fail_memory(&t->err, "a tensor"));
    return memory;
}

/* Whole numbers below `classes`, or with 0 of them, any from -1 to 1. */
static void *add_tensor(trial *t, const char *name, size_t count, rumor_dtype dtype,
                        uint32_t classes)
{
    float *values = host_memory(t, count);
    void *converted = host_memory(t, count);
    ATTEMPT(t, t->tensor_count < MOST_TENSORS ? RUMOR_OK : rumor_fail_memory(&t->err, name));
    if (t->err.code != RUMOR_OK) {
        return NULL;
    }
    for (size_t i = 0; i < count; i++) {
        values[i] = classes ? (float)rumor_random_below(&t->seed, classes)
                            : (float)(2 * rumor_random_unit(&t->seed) - 1);
    }
    rumor_dtype_convert(converted, dtype, values, RUMOR_FP32, count);
    tensor *added = &t->tensors[t->tensor_count++];
    *added = (tensor){.name = name, .count = count, .dtype = dtype};
    size_t bytes = count * rumor_dtype_size(dtype);
    ATTEMPT(t, t->device.ops->allocate(&t->device, bytes, &added->data, &t->err));
    ATTEMPT(t, rumor_device_copy_now(&t->device, added->data, converted, bytes, NULL, &t->err));
    return added->data;
}

static float *floats(trial *t, const char *name, size_t count)
{
    return add_tensor(t, name, count, RUMOR_FP32, 0);
}

static rumor_gradient_out gradient(trial *t, const char *name, size_t count, bool accumulate)
{
    return (rumor_gradient_out){floats(t, name, count), accumulate};
}

static const float *download(trial *t, const tensor *from)
{
    void *raw = host_memory(t, from->count);
    float *values = host_memory(t, from->count);
    size_t bytes = from->count * rumor_dtype_size(from->dtype);
    ATTEMPT(t, rumor_device_copy_now(&t->device, raw, from->data, bytes, NULL, &t->err));
    if (t->err.code == RUMOR_OK) {
        rumor_dtype_convert(values, RUMOR_FP32, raw, from->dtype, from->count);
    }
    return values;
}

/* Infinite where a value is not finite. */
static double largest_difference(const float *found, const float *expected, size_t count)
{
    double difference = 0;
    double largest = 0;
    for (size_t i = 0; i < count; i++) {
        double gap = fabs((double)found[i] - expected[i]);
        difference = isfinite(gap) ? fmax(difference, gap) : INFINITY;
        largest = isfinite(gap) ? fmax(largest, fabsf(expected[i])) : largest;
    }
    return difference > 0 ? difference / largest : 0;
}

static rumor_status compare(trial *own, trial *cpu, double tolerance, double *difference,
                            rumor_error *err)
{
    for (size_t i = 0; !own->err.code && !cpu->err.code && i < own->tensor_count; i++) {
        const float *found = download(own, &own->tensors[i]);
        const float *expected = download(cpu, &cpu->tensors[i]);
        if (own->err.code || cpu->err.code) {
            break;
        }
        double gap = largest_difference(found, expected, own->tensors[i].count);
        *difference = fmax(*difference, gap);
        if (gap > tolerance) {
            return rumor_fail(err, RUMOR_DEVICE,
                              "the kernels and the CPU's differ in %s by %.2g of the largest "
                              "value, and rounding explains %.0g",
                              own->tensors[i].name, gap, tolerance);
        }
    }
    const rumor_error *failure = own->err.code ? &own->err : &cpu->err;
    return failure->code ? rumor_fail(err, failure->code, "%s", failure->message) : RUMOR_OK;
}

static void end_trial(trial *t)
{
    for (size_t i = 0; i < t->tensor_count; i++) {
        t->device.ops->release(&t->device, t->tensors[i].data);
    }
    rumor_arena_free(&t->arena);
}

static rumor_status check(const rumor_device *device, problem_function *solve, const void *settings,
                          double tolerance, double *difference, rumor_error *err)
{
    trial own = {.device = *device};
    trial cpu = {0};
    RUMOR_TRY(rumor_device_open("cpu", &cpu.device, err));
    solve(&own, settings);
    solve(&cpu, settings);
    rumor_status status = compare(&own, &cpu, tolerance, difference, err);
    end_trial(&own);
    end_trial(&cpu);
    return status;
}

typedef struct {
    const char *description;
    rumor_dtype dtype; /* of the weights and the wire */
} optimizer_settings;

static void step_and_mix(trial *t, rumor_optimizer *optimizer, rumor_dtype wire)
{
    size_t flat_count = rumor_engine_describe(optimizer)->flat_count;
    const void *inbox = add_tensor(t, "the inbox", flat_count, wire, 0);
    rumor_mix mix = {.wire = wire,
                     .outbox = add_tensor(t, "the snapshot", flat_count, wire, 0),
                     .snapshots = true,
                     .keep = 1,
                     .inbox_count = 1,
                     .inboxes = &inbox,
                     .shares = (const float[]){0.25F}};
    for (uint32_t step = 0; step < STEPS; step++) {
        rumor_update update = {.step = step, .lr_scale = 1, .delta_scale = 1};
        mix.mixes = step > 0;
        ATTEMPT(t, rumor_engine_measure(optimizer, &update, NULL, &t->err));
        ATTEMPT(t, rumor_engine_apply(optimizer, &update, &mix, 1, NULL, &t->err));
    }
    ATTEMPT(t, t->device.ops->synchronize(&t->device, NULL, &t->err));
}

static void optimize(trial *t, const void *context)
{
    static const char *const names[PARTS] = {"a", "b", "c"};
    const optimizer_settings *settings = context;
    rumor_tensor parts[PARTS];
    void *gradients[PARTS];
    for (size_t i = 0; i < PARTS; i++) {
        parts[i] = (rumor_tensor){
            .size = sizeof *parts,
            .dtype = settings->dtype,
            .name = names[i],
            .data = add_tensor(t, "the weights", part_sizes[i], settings->dtype, 0),
            .shape = &part_sizes[i],
            .dims = 1,
        };
        gradients[i] = add_tensor(t, "the gradients", part_sizes[i], settings->dtype, 0);
    }
    rumor_optimizer_options options = {.size = sizeof options,
                                       .tensor_count = PARTS,
                                       .tensors = parts,
                                       .description = settings->description,
                                       .device = t->device.name,
                                       .threads = 1};
    rumor_optimizer *optimizer = NULL;
    ATTEMPT(t, rumor_optimizer_create(&options, &optimizer, &t->err));
    ATTEMPT(t, rumor_optimizer_bind(optimizer, NULL, gradients, &t->err));
    if (t->err.code == RUMOR_OK) {
        step_and_mix(t, optimizer, settings->dtype);
    }
    rumor_optimizer_destroy(optimizer);
}

static void recode(trial *t, const void *wire)
{
    rumor_coding coding = {.wire = wire,
                           .count = RUMOR_CHUNK + 5 * RUMOR_BLOCK,
                           .rounding = rumor_codec_random(NULL, 0)};
    float *values = floats(t, "the decoded values", coding.count);
    void *box = add_tensor(t, "the box", coding.count, RUMOR_INT32, 1);
    rumor_terms terms = {values, 1, (const void *[]){box}, (const float[]){0.3F}};
    ATTEMPT(t, rumor_codec_pack(&t->device, &coding, values, box, NULL, &t->err));
    coding.rounding.random = false;
    ATTEMPT(t, rumor_codec_pack_sum(&t->device, &coding, &terms, box, NULL, &t->err));
    ATTEMPT(t, rumor_codec_unpack(&t->device, &coding, box, values, NULL, &t->err));
}

/* Replicas on different devices decode each other's boxes, so no difference is allowed. */
static rumor_status check_codecs(const rumor_device *device, double *difference, rumor_error *err)
{
    for (size_t i = 0; i < rumor_wire_count; i++) {
        rumor_status status = check(device, recode, &rumor_wires[i], 0, difference, err);
        if (status != RUMOR_OK) {
            return rumor_fail_within(err, status, "the wire %s", rumor_wires[i].name);
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_check_optimizer_kernels(const rumor_device *device, double *difference,
                                           rumor_error *err)
{
    static const optimizer_settings cases[] = {
        {"{\"kind\": \"adamw\", \"lr\": 0.1}", RUMOR_FP32},
        {"{\"kind\": \"sgd\", \"lr\": 5, \"momentum\": 0.9, \"clipNorm\": 1}", RUMOR_FP32},
        {"{\"kind\": \"lamb\", \"lr\": 0.1}", RUMOR_FP32},
        {"{\"kind\": \"adamw\", \"lr\": 0.1}", RUMOR_BF16},
        {"{\"kind\": \"adamw\", \"lr\": 0.1}", RUMOR_FP16},
    };
    *difference = 0;
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        double tolerance = cases[i].dtype == RUMOR_FP32 ? FP32_TOLERANCE : HALF_TOLERANCE;
        rumor_status status = check(device, optimize, &cases[i], tolerance, difference, err);
        if (status != RUMOR_OK) {
            return rumor_fail_within(err, status, "%s in %s", cases[i].description,
                                     rumor_dtype_name(cases[i].dtype));
        }
    }
    return check_codecs(device, difference, err);
}

static void run_linear(trial *t, rumor_model_kernels *kernels)
{
    rumor_linear op = {.rows = ROWS, .in = IN, .out = OUT};
    op.x = floats(t, "linear's x", op.rows * op.in);
    op.weight = floats(t, "linear's weight", op.out * op.in);
    op.bias = floats(t, "linear's bias", op.out);
    float *y = floats(t, "linear's y", op.rows * op.out);
    rumor_gradient_out dx = gradient(t, "linear's dx", op.rows * op.in, false);
    rumor_gradient_out dweight = gradient(t, "linear's dweight", op.out * op.in, true);
    rumor_gradient_out dbias = gradient(t, "linear's dbias", op.out, false);
    ATTEMPT(t, kernels->ops->linear_forward(kernels, &op, y, &t->err));
    ATTEMPT(t, kernels->ops->linear_backward(kernels, &op, y, dx, dweight, dbias, &t->err));
}

static void run_layernorm(trial *t, rumor_model_kernels *kernels)
{
    rumor_layernorm op = {.rows = ROWS, .features = IN};
    size_t count = op.rows * op.features;
    op.x = floats(t, "layernorm's x", count);
    op.weight = floats(t, "layernorm's weight", op.features);
    op.bias = floats(t, "layernorm's bias", op.features);
    op.moments = floats(t, "layernorm's moments", 2 * op.rows);
    float *y = floats(t, "layernorm's y", count);
    rumor_gradient_out dx = gradient(t, "layernorm's dx", count, true);
    rumor_gradient_out dweight = gradient(t, "layernorm's dweight", op.features, false);
    rumor_gradient_out dbias = gradient(t, "layernorm's dbias", op.features, false);
    ATTEMPT(t, kernels->ops->layernorm_forward(kernels, &op, y, &t->err));
    ATTEMPT(t, kernels->ops->layernorm_backward(kernels, &op, y, dx, dweight, dbias, &t->err));
}

static void run_element_wise(trial *t, rumor_model_kernels *kernels)
{
    size_t count = (size_t)ROWS * IN;
    const float *x = floats(t, "an activation's x", count);
    const float *dy = floats(t, "an activation's dy", count);
    for (rumor_activation kind = RUMOR_RELU; kind <= RUMOR_GELU; kind++) {
        float *y = floats(t, "an activation's y", count);
        rumor_gradient_out dx = gradient(t, "an activation's dx", count, false);
        ATTEMPT(t, kernels->ops->activation_forward(kernels, kind, count, x, y, &t->err));
        ATTEMPT(t, kernels->ops->activation_backward(kernels, kind, count, x, dy, dx, &t->err));
    }
    float *sum = floats(t, "add's sum", count);
    ATTEMPT(t, kernels->ops->add(kernels, count, x, dy, sum, &t->err));
    rumor_block_move block = {.rows = ROWS, .columns = OUT, .from = x, .from_stride = IN};
    block.to = floats(t, "a moved block", block.rows * block.columns);
    block.to_stride = block.columns;
    ATTEMPT(t, kernels->ops->move(kernels, &block, true, &t->err));
}

static void run_loss(trial *t, rumor_model_kernels *kernels, rumor_loss_kind kind)
{
    rumor_loss op = {.kind = kind, .rows = ROWS, .features = OUT};
    size_t count = op.rows * op.features;
    op.x = floats(t, "a loss's x", count);
    op.target = kind == RUMOR_MSE ? floats(t, "a loss's target", count)
                                  : add_tensor(t, "a loss's classes", op.rows, RUMOR_FP32, OUT);
    rumor_loss_sums *sums = add_tensor(t, "a loss's sums", 2, RUMOR_FP32, 0);
    rumor_gradient_out dx = gradient(t, "a loss's dx", count, false);
    ATTEMPT(t, kernels->ops->loss_forward(kernels, &op, sums, &t->err));
    ATTEMPT(t, kernels->ops->loss_backward(kernels, &op, 0.5F, NULL, dx, &t->err));
}

static void run_model(trial *t, const void *unused)
{
    (void)unused;
    rumor_model_kernels *kernels = NULL;
    ATTEMPT(t, rumor_model_kernels_open(&t->device, 1, NULL, &kernels, &t->err));
    if (kernels) {
        run_linear(t, kernels);
        run_layernorm(t, kernels);
        run_element_wise(t, kernels);
        run_loss(t, kernels, RUMOR_CROSS_ENTROPY);
        run_loss(t, kernels, RUMOR_MSE);
        ATTEMPT(t, t->device.ops->synchronize(&t->device, NULL, &t->err));
    }
    rumor_model_kernels_close(kernels);
}

rumor_status rumor_check_model_kernels(const rumor_device *device, double *difference,
                                       rumor_error *err)
{
    *difference = 0;
    return check(device, run_model, NULL, FP32_TOLERANCE, difference, err);
}
