#include "worker/runtime/trainer.h"

#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "worker/runtime/executor.h"
#include "worker/runtime/identity.h"
#include "worker/session/declared.h"

/* Reading the loss waits for the device and for other ranks, so a long job reads it less often. */
enum { LOSSES_PER_JOB = 200, MOST_STEPS_BETWEEN_LOSSES = 16 };

/* Where the order of samples stood when the batch took its size, which a resume may change. It is
 * the worker's extra state. */
typedef struct {
    uint64_t batch;
    uint64_t batches;
    uint64_t samples;
} batch_origin;

struct rumor_trainer {
    rumor_worker *worker;
    const Rumor__V1__JobSpec *spec;
    rumor_arena arena;
    Rumor__V1__RankPlan *plan;
    /* Empty on a rank that loads neither x nor y. `test` is also empty when the job has none. */
    rumor_dataset train;
    rumor_dataset test;
    uint64_t evaluated_samples;
    uint64_t *samples; /* of a step */
    batch_origin origin;
    rumor_device device;
    void *stream;
    rumor_weights weights;
    rumor_executor *executor;
};

static bool loads_data(const rumor_trainer *self)
{
    return self->plan->data->x || self->plan->data->y;
}

/* For a fault of the job, which a replacement would meet too. */
static rumor_status blame_job(const rumor_trainer *self, const char *field, rumor_status status,
                              rumor_error *err)
{
    if (status != RUMOR_OK && status != RUMOR_NO_MEMORY) {
        rumor_error_prefix(err, "%s", field);
        rumor_worker_fail(self->worker, err->message);
    }
    return status;
}

static rumor_status fetch_plan(rumor_trainer *self, rumor_error *err)
{
    const Rumor__V1__DataSpec *data = self->spec->data;
    rumor_array x = {.features = data->features};
    if (x.features == 0) {
        RUMOR_TRY(blame_job(self, "data.train", rumor_array_peek(data->train->x, &x, err), err));
    }
    rumor_status status =
        rumor_worker_fetch_plan(self->worker, x.features, &self->arena, &self->plan, err);
    return status == RUMOR_INVALID ? blame_job(self, data->train->x, status, err) : status;
}

static rumor_status load_files(const rumor_trainer *self, const Rumor__V1__DataFiles *files,
                               rumor_dataset *out, rumor_error *err)
{
    const Rumor__V1__RankData *needs = self->plan->data;
    rumor_dataset_options options = {
        .x_path = files->x,
        .y_path = needs->y ? files->y : NULL,
        .scale = self->spec->data->scale,
        .features = needs->x_features,
        .classes = needs->classes,
        .y_features = needs->y_features,
    };
    return rumor_dataset_load(&options, out, err);
}

static rumor_status load_data(rumor_trainer *self, rumor_error *err)
{
    const Rumor__V1__DataSpec *data = self->spec->data;
    if (loads_data(self)) {
        RUMOR_TRY(
            blame_job(self, "data.train", load_files(self, data->train, &self->train, err), err));
    }
    if (loads_data(self) && data->test) {
        RUMOR_TRY(
            blame_job(self, "data.test", load_files(self, data->test, &self->test, err), err));
    }
    rumor_array evaluated = data->test ? self->test.x : self->train.x;
    if (!loads_data(self)) {
        const char *path = (data->test ? data->test : data->train)->x;
        RUMOR_TRY(blame_job(self, "data", rumor_array_peek(path, &evaluated, err), err));
    }
    self->evaluated_samples = evaluated.samples;
    self->samples = RUMOR_NEW(&self->arena, uint64_t, self->spec->train->batch);
    return self->samples ? RUMOR_OK : rumor_fail_memory(err, "a batch");
}

static uint32_t thread_share(const rumor_trainer *self)
{
    rumor_worker_info info = {.size = sizeof info};
    rumor_worker_get_info(self->worker, &info);
    return rumor_thread_share(info.host_workers);
}

static rumor_status prepare(rumor_trainer *self, rumor_error *err)
{
    if (!self->spec->model) {
        return rumor_fail(err, RUMOR_INVALID,
                          "the job '%s' declares no model; run your own loop in it instead",
                          self->spec->name);
    }
    RUMOR_TRY(fetch_plan(self, err));
    RUMOR_TRY(load_data(self, err));
    RUMOR_TRY(rumor_identity_declare(self->worker, self->spec, &self->train, err));
    RUMOR_TRY(rumor_device_open(rumor_worker_device(self->worker), &self->device, err));
    RUMOR_TRY(self->device.ops->create_stream(&self->device, &self->stream, err));

    uint32_t threads = thread_share(self);
    RUMOR_TRY(rumor_weights_create(&self->arena, &self->device, self->spec, self->plan, threads,
                                   &self->weights, err));
    rumor_executor_options options = {self->worker, self->plan, &self->weights, self->stream,
                                      threads};
    return rumor_executor_create(&options, &self->executor, err);
}

rumor_status rumor_trainer_create(rumor_worker *worker, rumor_trainer **out, rumor_error *err)
{
    *out = NULL;
    rumor_trainer *self = calloc(1, sizeof *self);
    if (!self) {
        return rumor_fail_memory(err, "a trainer");
    }
    self->worker = worker;
    self->spec = rumor_worker_spec(worker);
    rumor_status status = prepare(self, err);
    if (status != RUMOR_OK) {
        rumor_trainer_destroy(self);
        return status;
    }
    *out = self;
    return RUMOR_OK;
}

void rumor_trainer_destroy(rumor_trainer *trainer)
{
    if (!trainer) {
        return;
    }
    rumor_executor_destroy(trainer->executor);
    rumor_weights_free(&trainer->weights);
    if (trainer->stream) {
        trainer->device.ops->destroy_stream(&trainer->device, trainer->stream);
    }
    rumor_dataset_free(&trainer->train);
    rumor_dataset_free(&trainer->test);
    rumor_arena_free(&trainer->arena);
    free(trainer);
}

static rumor_status evaluate(void *context, rumor_evaluation *out, rumor_error *err)
{
    rumor_trainer *self = context;
    const rumor_dataset *data = self->spec->data->test ? &self->test : &self->train;
    return rumor_executor_evaluate(self->executor, data, self->evaluated_samples, out, err);
}

static rumor_status save_origin(void *context, const void **bytes, size_t *size, rumor_error *err)
{
    (void)err;
    const rumor_trainer *self = context;
    *bytes = &self->origin;
    *size = sizeof self->origin;
    return RUMOR_OK;
}

static rumor_status restore_origin(void *context, const void *bytes, size_t size, rumor_error *err)
{
    rumor_trainer *self = context;
    if (size != sizeof self->origin) {
        return rumor_fail(err, RUMOR_INVALID, "it was saved by a script, not by a declared model");
    }
    memcpy(&self->origin, bytes, size);
    return RUMOR_OK;
}

static void draw_samples(rumor_trainer *self)
{
    rumor_worker_info info = {.size = sizeof info};
    rumor_worker_get_info(self->worker, &info);
    batch_origin *origin = &self->origin;
    uint32_t batch = self->spec->train->batch;
    uint64_t first = origin->samples + (info.batches - origin->batches) * origin->batch;
    if (origin->batch != batch) {
        *origin = (batch_origin){batch, info.batches, first};
    }
    rumor_sampling sampling = {
        .samples = self->train.x.samples,
        .seed = self->spec->train->seed,
        .batch = batch,
        .shuffle = (uint32_t)self->spec->data->shuffle,
    };
    if (loads_data(self)) {
        rumor_sample_indices_from(&sampling, first + (uint64_t)info.replica * batch, self->samples);
    }
}

static rumor_status take_step(rumor_trainer *self, uint32_t step, rumor_error *err)
{
    uint32_t steps = self->spec->train->steps;
    uint32_t interval = RUMOR_MIN(steps / LOSSES_PER_JOB + 1, MOST_STEPS_BETWEEN_LOSSES);
    bool reads_loss = step % interval == 0 || step + 1 == steps;
    draw_samples(self);
    double loss = 0;
    RUMOR_TRY(rumor_executor_train(self->executor, &self->train, self->samples,
                                   reads_loss ? &loss : NULL, err));
    if (reads_loss && self->plan->shard == 0) {
        RUMOR_TRY(rumor_worker_log(self->worker, "loss", loss, err));
    }
    if (reads_loss) {
        RUMOR_TRY(rumor_worker_pool_alarms(self->worker, self->stream, err));
    }
    return rumor_worker_step(self->worker, self->stream, err);
}

rumor_status rumor_trainer_run(rumor_trainer *trainer, rumor_error *err)
{
    rumor_worker *worker = trainer->worker;
    const Rumor__V1__TrainSpec *train = trainer->spec->train;
    /* A replica's samples count once. */
    rumor_worker_expect(worker, train->steps, trainer->plan->shard == 0 ? train->batch : 0);
    const rumor_hooks hooks = {.size = sizeof hooks,
                               .context = trainer,
                               .save = save_origin,
                               .restore = restore_origin,
                               .evaluate = evaluate};
    trainer->origin.batch = train->batch;
    RUMOR_TRY(rumor_worker_join(worker, trainer->weights.optimizer, &hooks, trainer->stream, err));
    /* Only now are all of the machine's workers known, and the count decides a product's rounding.
     */
    RUMOR_TRY(rumor_executor_set_threads(trainer->executor, thread_share(trainer), err));
    for (;;) {
        uint32_t step;
        RUMOR_TRY(rumor_worker_next(worker, trainer->stream, &step, err));
        if (step >= train->steps) {
            return rumor_worker_finish(worker, trainer->stream, err);
        }
        rumor_status status = take_step(trainer, step, err);
        if (status != RUMOR_OK && status != RUMOR_INTERRUPTED) {
            return status;
        }
    }
}
