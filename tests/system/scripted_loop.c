/* An own loop that a test can stop at exact points. It pulls one tensor towards a noisy target.
 *
 *     scripted_loop [steps=N] [size=N] [pace=MS] [optimizer=JSON] [seed=TEXT] [POINT=STEP]...
 *                   [nan=STEP] [spoil=STEP] [value=NUMBER] [quit=STEP] [frozen=N] [base=NUMBER]
 *                   [averaged=STEP]
 *
 * `nan` spoils a gradient, `spoil` sets a weight to `value` before that step, and `quit` closes the
 * worker without finishing. `frozen` adds a frozen tensor, whose values count up from `base`.
 * `averaged` also reports its weights before and while it holds the mean model, once.
 *
 * A POINT is load, step, save, restore, quitting, finish or evaluate. The first time that the
 * program passes it at STEP or later, it says "held at POINT=STEP" and waits for SIGUSR1. SIGUSR2
 * makes it finish early, and SIGTERM leave. Standard output gets a line of JSON before each step
 * and at the end. */
#include <math.h>
#include <rumor.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include "common/macros.h"
#include "common/random.h"
#include "worker/backend/device.h"

enum { NOISE_LEVELS = 1024 };

typedef struct {
    char **words; /* the arguments; a hold is emptied once it has been passed */
    rumor_worker *worker;
    rumor_optimizer *optimizer;
    rumor_device device;
    uint64_t size;
    void *weights;
    void *gradients;
    float *host;
    uint64_t frozen_size;
    void *frozen;
    uint32_t seen_steps; /* the extra state */
    bool has_spoiled;
    bool has_averaged;
} script;

static atomic_bool finishes;
static atomic_bool stops;

static void note_signal(int number)
{
    atomic_store(number == SIGTERM ? &stops : &finishes, true);
}

static int should_stop(void *context)
{
    (void)context;
    return atomic_load(&stops);
}

static void say(void *context, const char *message)
{
    (void)context;
    fprintf(stderr, "%s\n", message);
}

static const char *value_of(const char *word, const char *key)
{
    size_t length = strlen(key);
    return strncmp(word, key, length) == 0 && word[length] == '=' ? word + length + 1 : NULL;
}

static const char *text(const script *loop, const char *key, const char *otherwise)
{
    for (char **word = loop->words; *word; word++) {
        otherwise = value_of(*word, key) ? value_of(*word, key) : otherwise;
    }
    return otherwise;
}

static uint32_t number(const script *loop, const char *key, const char *otherwise)
{
    return (uint32_t)strtoul(text(loop, key, otherwise), NULL, 10);
}

static rumor_worker_info info_of(const script *loop)
{
    rumor_worker_info info = {.size = sizeof info};
    rumor_worker_get_info(loop->worker, &info);
    return info;
}

static sigset_t release_signal(void)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    return signals;
}

static void pass_point(script *loop, const char *point)
{
    for (char **word = loop->words; *word; word++) {
        const char *step = value_of(*word, point);
        if (step && strtoul(step, NULL, 10) <= info_of(loop).step) {
            fprintf(stderr, "held at %s\n", *word);
            **word = '\0';
            sigset_t release = release_signal();
            int received = 0;
            sigwait(&release, &received);
        }
    }
}

static rumor_status save(void *context, const void **bytes, size_t *size, rumor_error *err)
{
    (void)err;
    script *loop = context;
    pass_point(loop, "save");
    *bytes = &loop->seen_steps;
    *size = sizeof loop->seen_steps;
    return RUMOR_OK;
}

static rumor_status restore(void *context, const void *bytes, size_t size, rumor_error *err)
{
    script *loop = context;
    if (size != sizeof loop->seen_steps) {
        return rumor_fail(err, RUMOR_INVALID, "%zu bytes of extra state", size);
    }
    pass_point(loop, "restore");
    memcpy(&loop->seen_steps, bytes, size);
    return RUMOR_OK;
}

static rumor_status evaluate(void *context, rumor_evaluation *out, rumor_error *err)
{
    (void)out;
    (void)err;
    pass_point(context, "evaluate");
    return RUMOR_OK;
}

static rumor_status copy(script *loop, void *to, const void *from, rumor_error *err)
{
    return rumor_device_copy_now(&loop->device, to, from, loop->size * sizeof(float), NULL, err);
}

/* Leaves the weights in `host`. A loss of -1 stands for one that is not finite. */
static rumor_status report(script *loop, rumor_error *err)
{
    RUMOR_TRY(copy(loop, loop->host, loop->weights, err));
    double loss = 0;
    for (size_t i = 0; i < loop->size; i++) {
        loss += pow(loop->host[i] - 1, 2) / (double)loop->size;
    }
    rumor_worker_info info = info_of(loop);
    printf("{\"step\": %u, \"round\": %u, \"epoch\": %u, \"live\": %u, \"heals\": %u, "
           "\"extra\": %u, \"loss\": %g, \"bits\": %lu}\n",
           info.step, info.round, info.epoch, info.live, info.heals, loop->seen_steps,
           isfinite(loss) ? loss : -1, crc32_z(0, (void *)loop->host, loop->size * sizeof(float)));
    (void)fflush(stdout);
    return RUMOR_OK;
}

static rumor_status spoil_if_due(script *loop, uint32_t step, rumor_error *err)
{
    if (loop->has_spoiled || step < number(loop, "spoil", "-1")) {
        return RUMOR_OK;
    }
    loop->has_spoiled = true;
    RUMOR_TRY(copy(loop, loop->host, loop->weights, err));
    loop->host[loop->size / 3] = strtof(text(loop, "value", "1e30"), NULL);
    return copy(loop, loop->weights, loop->host, err);
}

static rumor_status average_if_due(script *loop, uint32_t step, rumor_error *err)
{
    if (loop->has_averaged || step < number(loop, "averaged", "-1")) {
        return RUMOR_OK;
    }
    loop->has_averaged = true;
    RUMOR_TRY(report(loop, err));
    RUMOR_TRY(rumor_worker_begin_averaged(loop->worker, NULL, err));
    RUMOR_TRY(report(loop, err));
    return rumor_worker_end_averaged(loop->worker, NULL, err);
}

static rumor_status take_step(script *loop, uint32_t step, rumor_error *err)
{
    RUMOR_TRY(report(loop, err));
    pass_point(loop, "step");
    uint64_t seed = (uint64_t)step << 32 | info_of(loop).replica;
    for (size_t i = 0; i < loop->size; i++) {
        float noise = (float)rumor_random_below(&seed, NOISE_LEVELS) / NOISE_LEVELS - 0.5F;
        loop->host[i] += noise / 16 - 1;
    }
    if (step == number(loop, "nan", "-1")) {
        loop->host[loop->size / 2] = NAN;
    }
    RUMOR_TRY(copy(loop, loop->gradients, loop->host, err));
    usleep(number(loop, "pace", "5") * 1000);
    loop->seen_steps++;
    return rumor_worker_step(loop->worker, NULL, err);
}

static rumor_status fill_frozen(script *loop, rumor_error *err)
{
    rumor_device *device = &loop->device;
    loop->frozen_size = number(loop, "frozen", "0");
    RUMOR_TRY(device->ops->allocate(device, loop->frozen_size * sizeof(float), &loop->frozen, err));
    float value = (float)number(loop, "base", "0");
    for (size_t done = 0; done < loop->frozen_size; done += loop->size) {
        size_t count = RUMOR_MIN(loop->frozen_size - done, loop->size);
        for (size_t i = 0; i < count; i++) {
            loop->host[i] = value++;
        }
        RUMOR_TRY(rumor_device_copy_now(device, (float *)loop->frozen + done, loop->host,
                                        count * sizeof(float), NULL, err));
    }
    return RUMOR_OK;
}

static rumor_status build(script *loop, uint32_t steps, rumor_error *err)
{
    rumor_device *device = &loop->device;
    RUMOR_TRY(rumor_device_open(rumor_worker_device(loop->worker), device, err));
    loop->size = number(loop, "size", "1000");
    RUMOR_TRY(device->ops->allocate(device, loop->size * sizeof(float), &loop->weights, err));
    RUMOR_TRY(device->ops->allocate(device, loop->size * sizeof(float), &loop->gradients, err));
    loop->host = calloc(loop->size, sizeof(float));
    if (!loop->host) {
        return rumor_fail_memory(err, "the weights");
    }
    RUMOR_TRY(fill_frozen(loop, err));
    rumor_tensor tensors[] = {{.size = sizeof *tensors,
                               .name = "weight",
                               .data = loop->weights,
                               .shape = &loop->size,
                               .dims = 1},
                              {.size = sizeof *tensors,
                               .role = RUMOR_FROZEN,
                               .name = "base",
                               .data = loop->frozen,
                               .shape = &loop->frozen_size,
                               .dims = 1}};
    rumor_optimizer_options options = {
        .size = sizeof options,
        .tensors = tensors,
        .tensor_count = loop->frozen_size > 0 ? 2 : 1,
        .device = device->name,
        .total_steps = steps,
        .threads = 1,
        .description =
            text(loop, "optimizer", "{\"kind\": \"sgd\", \"lr\": 0.05, \"momentum\": 0.5}")};
    RUMOR_TRY(rumor_optimizer_create(&options, &loop->optimizer, err));
    return rumor_optimizer_bind(loop->optimizer, NULL, (void *[]){loop->gradients, NULL}, err);
}

static rumor_status train(script *loop, rumor_error *err)
{
    uint32_t steps = number(loop, "steps", "1000000");
    RUMOR_TRY(build(loop, steps, err));
    rumor_worker_expect(loop->worker, steps, 1);
    RUMOR_TRY(rumor_worker_declare(loop->worker, "the seed", text(loop, "seed", "0"), err));
    pass_point(loop, "load");
    rumor_hooks hooks = {.size = sizeof hooks,
                         .context = loop,
                         .save = save,
                         .restore = restore,
                         .evaluate = evaluate};
    RUMOR_TRY(rumor_worker_join(loop->worker, loop->optimizer, &hooks, NULL, err));
    for (uint32_t step = 0; info_of(loop).step < steps && !atomic_load(&finishes);) {
        RUMOR_TRY(rumor_worker_next(loop->worker, NULL, &step, err));
        if (step >= number(loop, "quit", "-1")) {
            pass_point(loop, "quitting");
            return rumor_fail(err, RUMOR_ABORTED, "quitting at step %u", step);
        }
        RUMOR_TRY(spoil_if_due(loop, step, err));
        RUMOR_TRY(average_if_due(loop, step, err));
        RUMOR_TRY(step < steps ? take_step(loop, step, err) : RUMOR_OK);
        if (should_stop(NULL)) {
            rumor_worker_request_stop(loop->worker);
        }
    }
    RUMOR_TRY(spoil_if_due(loop, info_of(loop).step, err));
    pass_point(loop, "finish");
    RUMOR_TRY(rumor_worker_finish(loop->worker, NULL, err));
    return report(loop, err);
}

int main(int argc, char **argv)
{
    (void)argc;
    sigset_t release = release_signal();
    sigprocmask(SIG_BLOCK, &release, NULL);
    (void)signal(SIGUSR2, note_signal);
    (void)signal(SIGTERM, note_signal);

    script loop = {.words = argv + 1};
    rumor_worker_options options;
    rumor_worker_options_init(&options);
    options.log = say;
    options.should_stop = should_stop;
    rumor_error err;
    rumor_status status = rumor_worker_open(&options, &loop.worker, &err);
    status = status == RUMOR_OK ? train(&loop, &err) : status;
    if (status != RUMOR_OK) {
        say(NULL, err.message);
    }
    rumor_worker_close(loop.worker);
    rumor_optimizer_destroy(loop.optimizer);
    if (loop.device.ops) {
        loop.device.ops->release(&loop.device, loop.weights);
        loop.device.ops->release(&loop.device, loop.gradients);
        loop.device.ops->release(&loop.device, loop.frozen);
    }
    free(loop.host);
    return status != RUMOR_OK;
}
