/* Random models give the same gradients and scores on any grid as on one rank.
 *
 * Ranks are threads here. This file stands in for the library's side of worker/session/declared.h,
 * with the strictest transport: data moves only while both ends wait in the batch that holds it. */
#include <math.h>
#include <stdlib.h>

#include "common/clock.h"
#include "common/random.h"
#include "tests/unit/planner/jobs.h"
#include "worker/optim/engine.h"
#include "worker/runtime/executor.h"
#include "worker/session/declared.h"

enum { MOST = 4, SAMPLES = 31, MOST_TRANSFERS = 256, PATIENCE_MS = 60000 };

struct rumor_worker {
    struct replica *replica;
    uint32_t rank;
    rumor_arena arena;
    rumor_device device;
    rumor_weights weights;
    rumor_executor *executor;
    rumor_transfer batch[MOST_TRANSFERS]; /* those that are not done */
    size_t pending;
    float *gradients; /* on the host, laid out as the optimizer does */
    double loss;
    rumor_evaluation score;
    rumor_status status;
    rumor_error err;
};

struct replica {
    const Rumor__V1__JobSpec *spec;
    const Rumor__V1__Plan *plan;
    const rumor_dataset *data;
    pthread_mutex_t lock;
    pthread_cond_t moved;
    rumor_worker workers[MOST * MOST];
};

const Rumor__V1__JobSpec *rumor_worker_spec(const rumor_worker *worker)
{
    return worker->replica->spec;
}

void rumor_worker_get_info(const rumor_worker *worker, rumor_worker_info *info)
{
    info->rank = worker->rank;
    info->replica = 0;
}

rumor_status rumor_worker_announce(rumor_worker *worker, uint32_t tensor, void *gradient,
                                   void *stream, rumor_error *err)
{
    (void)worker, (void)tensor, (void)gradient, (void)stream, (void)err;
    return RUMOR_OK;
}

static rumor_status meet(rumor_worker *worker, const rumor_transfer *own, rumor_error *err)
{
    rumor_worker *peer = &worker->replica->workers[own->peer];
    for (size_t i = 0; i < peer->pending; i++) {
        rumor_transfer other = peer->batch[i];
        if (other.peer != worker->rank || other.is_send == own->is_send) {
            continue;
        }
        if (other.bytes != own->bytes || other.on_host != own->on_host) {
            return rumor_fail(err, RUMOR_INTERNAL, "a send and its receive differ");
        }
        memmove(&peer->batch[i], &peer->batch[i + 1], (--peer->pending - i) * sizeof other);
        rumor_device *device = &worker->device;
        RUMOR_TRY(device->ops->copy(device, own->is_send ? other.data : own->data,
                                    own->is_send ? own->data : other.data, own->bytes, NULL, err));
        return device->ops->synchronize(device, NULL, err);
    }
    if (worker->pending == MOST_TRANSFERS) {
        return rumor_fail(err, RUMOR_INTERNAL, "too many transfers");
    }
    worker->batch[worker->pending++] = *own;
    return RUMOR_OK;
}

rumor_status rumor_worker_post(rumor_worker *worker, const rumor_transfer *transfers, size_t count,
                               void *stream, rumor_ticket *ticket, rumor_error *err)
{
    *ticket = 1;
    rumor_status status = worker->device.ops->synchronize(&worker->device, stream, err);
    pthread_mutex_lock(&worker->replica->lock);
    for (size_t i = 0; status == RUMOR_OK && i < count; i++) {
        status = meet(worker, &transfers[i], err);
    }
    pthread_cond_broadcast(&worker->replica->moved);
    pthread_mutex_unlock(&worker->replica->lock);
    return status;
}

rumor_status rumor_worker_wait(rumor_worker *worker, rumor_ticket ticket, rumor_error *err)
{
    (void)ticket;
    struct replica *replica = worker->replica;
    int64_t deadline_ms = rumor_now_ms() + PATIENCE_MS;
    pthread_mutex_lock(&replica->lock);
    while (worker->pending > 0 &&
           rumor_cond_wait_until(&replica->moved, &replica->lock, deadline_ms)) {
    }
    bool is_done = worker->pending == 0;
    pthread_mutex_unlock(&replica->lock);
    return is_done ? RUMOR_OK : rumor_fail(err, RUMOR_TIMEOUT, "a batch never finished");
}

/* These transfers cannot be aborted, so there is nothing to confirm. */
rumor_status rumor_worker_confirm(rumor_worker *worker, void *stream, rumor_error *err)
{
    (void)worker;
    (void)stream;
    (void)err;
    return RUMOR_OK;
}

static rumor_status read_gradients(rumor_worker *worker, rumor_error *err)
{
    rumor_device *device = &worker->device;
    const rumor_engine_layout *layout = rumor_engine_describe(worker->weights.optimizer);
    size_t bytes = layout->flat_count * sizeof(float);
    worker->gradients = RUMOR_NEW(&worker->arena, float, layout->flat_count);
    double *present = RUMOR_NEW(&worker->arena, double, layout->tensor_count);
    void *flat;
    RUMOR_TRY(device->ops->allocate(device, bytes, &flat, err));
    RUMOR_TRY(rumor_engine_gather(worker->weights.optimizer, false, flat, present, NULL, err));
    RUMOR_TRY(device->ops->copy(device, worker->gradients, flat, bytes, NULL, err));
    RUMOR_TRY(device->ops->synchronize(device, NULL, err));
    device->ops->release(device, flat);
    return RUMOR_OK;
}

/* The step that counts comes last, so it finds every buffer full of other samples' values. */
static rumor_status work(rumor_worker *worker, rumor_error *err)
{
    const rumor_dataset *data = worker->replica->data;
    uint64_t samples[SAMPLES];
    for (size_t i = 0; i < SAMPLES; i++) {
        samples[i] = 7 * i % SAMPLES;
    }
    RUMOR_TRY(rumor_executor_train(worker->executor, data, samples + 3, NULL, err));
    RUMOR_TRY(rumor_executor_evaluate(worker->executor, data, SAMPLES, &worker->score, err));
    RUMOR_TRY(rumor_executor_train(worker->executor, data, samples, &worker->loss, err));
    return read_gradients(worker, err);
}

static void *run_worker(void *context)
{
    rumor_worker *worker = context;
    worker->status = work(worker, &worker->err);
    return NULL;
}

static void prepare_worker(struct replica *replica, uint32_t rank)
{
    const char *device = getenv("RUMOR_TEST_DEVICE");
    rumor_worker *worker = &replica->workers[rank];
    worker->replica = replica;
    worker->rank = rank;
    rumor_executor_options options = {worker, replica->plan->ranks[rank], &worker->weights, NULL,
                                      1};
    ASSERT_OK(rumor_device_open(device ? device : "cpu", &worker->device, &err));
    ASSERT_OK(rumor_weights_create(&worker->arena, &worker->device, replica->spec, options.plan, 1,
                                   &worker->weights, &err));
    ASSERT_OK(rumor_executor_create(&options, &worker->executor, &err));
}

static struct replica *run_replica(rumor_arena *arena, const Rumor__V1__JobSpec *spec,
                                   const rumor_dataset *data)
{
    struct replica *replica = RUMOR_NEW(arena, struct replica, 1);
    replica->spec = spec;
    replica->plan = test_plan_spec(arena, spec);
    replica->data = data;
    pthread_mutex_init(&replica->lock, NULL);
    rumor_cond_init(&replica->moved);
    pthread_t threads[MOST * MOST];
    for (uint32_t rank = 0; rank < spec->workers; rank++) {
        prepare_worker(replica, rank);
    }
    for (uint32_t rank = 0; rank < spec->workers; rank++) {
        assert_int_equal(pthread_create(&threads[rank], NULL, run_worker, &replica->workers[rank]),
                         0);
    }
    for (uint32_t rank = 0; rank < spec->workers; rank++) {
        pthread_join(threads[rank], NULL);
    }
    for (uint32_t rank = 0; rank < spec->workers; rank++) {
        if (replica->workers[rank].status != RUMOR_OK) {
            fail_msg("rank %u: %s", rank, replica->workers[rank].err.message);
        }
    }
    return replica;
}

static void end_replica(struct replica *replica)
{
    for (uint32_t rank = 0; rank < replica->spec->workers; rank++) {
        rumor_executor_destroy(replica->workers[rank].executor);
        rumor_weights_free(&replica->workers[rank].weights);
        rumor_arena_free(&replica->workers[rank].arena);
    }
    pthread_cond_destroy(&replica->moved);
    pthread_mutex_destroy(&replica->lock);
}

/* Add the parts that a replica's ranks hold of a tensor's gradient, as a mean over micro-batches.
 */
static void assemble(const struct replica *replica, const char *name, double *whole)
{
    for (uint32_t rank = 0; rank < replica->spec->workers; rank++) {
        const rumor_worker *worker = &replica->workers[rank];
        const rumor_engine_layout *layout = rumor_engine_describe(worker->weights.optimizer);
        for (size_t i = 0; i < layout->tensor_count; i++) {
            const rumor_engine_tensor *part = &layout->tensors[i];
            size_t row = part->tensor.dims > 1 ? part->tensor.shape[1] : 1;
            for (size_t j = 0; strcmp(part->tensor.name, name) == 0 && j < part->count; j++) {
                whole[part->tensor.first_row * row + j] +=
                    (double)worker->gradients[part->flat_begin + j] /
                    replica->spec->train->micro_batches;
            }
        }
    }
}

static void assert_near(double got, double wanted, const char *what, const test_job *job)
{
    if (!(fabs(got - wanted) <= 1e-4 * (1 + fabs(wanted)))) {
        fail_msg("%s is %g, not %g, on %u x %u ranks with %u samples in %u parts: %s", what, got,
                 wanted, job->stages, job->width, job->batch, job->micro_batches, job->ops);
    }
}

static void compare(rumor_arena *arena, const test_job *job, const rumor_dataset *data)
{
    Rumor__V1__JobSpec *alone = test_spec(arena, &(test_job){job->ops, .batch = job->batch});
    for (size_t i = 0; i < alone->model->n_ops; i++) {
        alone->model->ops[i]->stage = 0;
        alone->model->ops[i]->parallel = "data";
    }
    Rumor__V1__JobSpec *spec = test_spec(arena, job);
    spec->model->order = job->batch % 2 ? "depth-first" : "topological";
    struct replica *one = run_replica(arena, alone, data);
    struct replica *many = run_replica(arena, spec, data);
    assert_true(one->workers->loss > 0);
    assert_near(many->workers->loss, one->workers->loss, "the loss", job);
    assert_near(many->workers->score.loss, one->workers->score.loss, "the score", job);
    assert_near(many->workers->score.accuracy, one->workers->score.accuracy, "the accuracy", job);
    const rumor_engine_layout *layout = rumor_engine_describe(one->workers->weights.optimizer);
    for (size_t i = 0; i < layout->tensor_count; i++) {
        const rumor_engine_tensor *tensor = &layout->tensors[i];
        double *whole = RUMOR_NEW(arena, double, tensor->count);
        assemble(many, tensor->tensor.name, whole);
        for (size_t j = 0; j < tensor->count; j++) {
            assert_near(whole[j], one->workers->gradients[tensor->flat_begin + j],
                        tensor->tensor.name, job);
        }
    }
    end_replica(one);
    end_replica(many);
}

static void any_grid_matches_one_rank(void **state)
{
    float x[SAMPLES * X_FEATURES];
    float y[SAMPLES];
    uint64_t random = 1;
    for (size_t i = 0; i < RUMOR_COUNT(x); i++) {
        x[i] = (float)(4 * rumor_random_unit(&random) - 2);
        y[i / X_FEATURES] = (float)rumor_random_below(&random, CLASSES);
    }
    const rumor_dataset data = {
        {SAMPLES, X_FEATURES, RUMOR_FP32, x}, {SAMPLES, 1, RUMOR_FP32, y}, .scale = 1};
    for (uint64_t seed = 0; seed < 100; seed++) {
        test_job job = test_random_job(*state, seed, MOST);
        compare(*state, &job, &data);
        rumor_arena_free(*state);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {ARENA_TEST(any_grid_matches_one_rank)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
