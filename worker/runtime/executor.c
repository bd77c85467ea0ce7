#include "worker/runtime/executor.h"

#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "common/placement.h"
#include "common/split.h"
#include "worker/optim/engine.h"
#include "worker/runtime/instructions.h"
#include "worker/session/declared.h"

/* Sums on the device are fp32, so an evaluation moves them to the host after this many samples. */
enum { SAMPLES_PER_COLLECTION = 4096 };

struct task {
    const Rumor__V1__Task *planned;
    rumor_action *actions;
    bool backward;
};

struct totals {
    double loss;
    double correct;
};

struct rumor_executor {
    rumor_arena arena;
    rumor_machine machine;
    rumor_worker *worker;
    const Rumor__V1__JobSpec *spec;
    uint32_t replica;
    struct task *tasks; /* those with instructions or transfers */
    size_t task_count;
    rumor_transfer *batch;
    size_t batch_count;
    uint64_t *samples; /* of a micro-batch */
    struct totals *heard;
    void *memory;
    rumor_uploads uploads;
};

static rumor_status prepare_tasks(rumor_executor *self, rumor_error *err)
{
    const Rumor__V1__RankPlan *plan = self->machine.plan;
    self->tasks = RUMOR_NEW(&self->arena, struct task, plan->n_tasks);
    if (!self->tasks) {
        return rumor_fail_memory(err, "the tasks");
    }
    for (size_t i = 0; i < plan->n_tasks; i++) {
        const Rumor__V1__Task *planned = plan->tasks[i];
        if (planned->n_instructions + planned->n_transfers == 0) {
            continue;
        }
        rumor_action *actions = RUMOR_NEW(&self->arena, rumor_action, planned->n_instructions);
        if (!actions) {
            return rumor_fail_memory(err, "the tasks");
        }
        for (size_t j = 0; j < planned->n_instructions; j++) {
            RUMOR_TRY(rumor_action_prepare(planned->instructions[j], &actions[j], err));
        }
        self->tasks[self->task_count++] =
            (struct task){planned, actions, strcmp(planned->pass, "backward") == 0};
    }
    return RUMOR_OK;
}

static size_t largest_batch(const Rumor__V1__RankPlan *plan)
{
    size_t handed_over = 0;
    for (size_t i = 0; i < plan->n_routes; i++) {
        handed_over += plan->routes[i]->n_transfers;
    }
    size_t largest = RUMOR_MAX(handed_over, plan->n_record);
    for (size_t i = 0; i < plan->n_tasks; i++) {
        largest = RUMOR_MAX(largest, plan->tasks[i]->n_transfers);
    }
    return largest;
}

static rumor_status allocate(rumor_executor *self, rumor_error *err)
{
    rumor_machine *machine = &self->machine;
    const Rumor__V1__RankPlan *plan = machine->plan;
    self->batch = RUMOR_NEW(&self->arena, rumor_transfer, largest_batch(plan));
    self->samples = RUMOR_NEW(&self->arena, uint64_t, plan->micro_batch_rows);
    self->heard = RUMOR_NEW(&self->arena, struct totals, plan->n_record);
    machine->samples = self->samples;
    if (!self->batch || !self->samples || !self->heard) {
        return rumor_fail_memory(err, "a micro-batch");
    }
    if (!machine->device->is_host) {
        size_t widest = RUMOR_MAX(plan->data->x_features, plan->data->y_features);
        machine->uploads = &self->uploads;
        RUMOR_TRY(rumor_uploads_init(machine->uploads, machine->device,
                                     widest * plan->micro_batch_rows * sizeof(float), err));
    }
    size_t slot_bytes = plan->slots * plan->slot_bytes;
    size_t bytes = slot_bytes + plan->scratch_bytes + RUMOR_LOSS_SUMS * sizeof *machine->sums;
    rumor_status status =
        machine->device->ops->allocate(machine->device, bytes, &self->memory, err);
    if (status != RUMOR_OK) {
        return rumor_fail_within(err, status, "the activations");
    }
    machine->slots = self->memory;
    machine->scratch = machine->slots + slot_bytes;
    machine->sums = (rumor_loss_sums *)(machine->scratch + plan->scratch_bytes);
    return RUMOR_OK;
}

rumor_status rumor_executor_create(const rumor_executor_options *options, rumor_executor **out,
                                   rumor_error *err)
{
    *out = NULL;
    rumor_executor *self = calloc(1, sizeof *self);
    if (!self) {
        return rumor_fail_memory(err, "an executor");
    }
    rumor_worker_info info = {.size = sizeof info};
    rumor_worker_get_info(options->worker, &info);
    self->worker = options->worker;
    self->spec = rumor_worker_spec(options->worker);
    self->replica = info.replica;
    const Rumor__V1__TrainSpec *train = self->spec->train;
    self->machine = (rumor_machine){
        .plan = options->plan,
        .device = options->weights->device,
        .stream = options->stream,
        .weights = options->weights,
        /* The optimizer takes the mean over micro-batches, which may differ in size. */
        .gradient_scale = (float)train->micro_batches / (float)train->batch,
    };
    rumor_status status = prepare_tasks(self, err);
    if (status == RUMOR_OK) {
        status = allocate(self, err);
    }
    if (status == RUMOR_OK) {
        status = rumor_model_kernels_open(self->machine.device, options->threads, options->stream,
                                          &self->machine.kernels, err);
    }
    if (status != RUMOR_OK) {
        rumor_executor_destroy(self);
        return status;
    }
    *out = self;
    return RUMOR_OK;
}

rumor_status rumor_executor_set_threads(rumor_executor *executor, uint32_t threads,
                                        rumor_error *err)
{
    rumor_machine *machine = &executor->machine;
    if (!machine->device->is_host) {
        return RUMOR_OK;
    }
    rumor_model_kernels_close(machine->kernels);
    return rumor_model_kernels_open(machine->device, threads, machine->stream, &machine->kernels,
                                    err);
}

void rumor_executor_destroy(rumor_executor *executor)
{
    if (!executor) {
        return;
    }
    rumor_model_kernels_close(executor->machine.kernels);
    executor->machine.device->ops->release(executor->machine.device, executor->memory);
    rumor_uploads_free(&executor->uploads);
    rumor_arena_free(&executor->arena);
    free(executor);
}

static rumor_transfer *add_to_batch(rumor_executor *self, const Rumor__V1__Transfer *planned)
{
    rumor_transfer *transfer = &self->batch[self->batch_count++];
    *transfer = (rumor_transfer){
        .peer = rumor_rank_at(self->spec->grid, self->replica, planned->shard),
        .is_send = planned->send,
    };
    return transfer;
}

static void add_buffers_to_batch(rumor_executor *self, Rumor__V1__Transfer *const *planned,
                                 size_t count, uint32_t micro_batch)
{
    for (size_t i = 0; i < count; i++) {
        size_t columns = self->machine.plan->buffers[planned[i]->buffer]->columns;
        rumor_transfer *transfer = add_to_batch(self, planned[i]);
        transfer->data = rumor_machine_buffer(&self->machine, planned[i]->buffer, micro_batch) +
                         planned[i]->first_row * columns;
        transfer->bytes = planned[i]->rows * columns * sizeof(float);
    }
}

static rumor_status exchange_batch(rumor_executor *self, rumor_error *err)
{
    size_t count = self->batch_count;
    if (count == 0) {
        return RUMOR_OK;
    }
    self->batch_count = 0;
    rumor_ticket ticket;
    RUMOR_TRY(
        rumor_worker_post(self->worker, self->batch, count, self->machine.stream, &ticket, err));
    return rumor_worker_wait(self->worker, ticket, err);
}

static rumor_status hand_over(rumor_executor *self, const Rumor__V1__Turn *turn, rumor_error *err)
{
    for (size_t i = 0; i < turn->n_handovers; i++) {
        const Rumor__V1__Route *route = self->machine.plan->routes[turn->handovers[i]->route];
        add_buffers_to_batch(self, route->transfers, route->n_transfers,
                             turn->handovers[i]->micro_batch);
    }
    return exchange_batch(self, err);
}

/* Each operator has weights of its own, so its backward instruction completes their gradients. */
static rumor_status announce(rumor_executor *self, const rumor_action *action, rumor_error *err)
{
    const rumor_machine *machine = &self->machine;
    uint32_t first = action->instruction->weight;
    for (uint32_t i = first; i < first + action->gradient_count; i++) {
        RUMOR_TRY(rumor_worker_announce(self->worker, i, machine->weights->gradients[i],
                                        machine->stream, err));
    }
    return RUMOR_OK;
}

static rumor_status run_pass(rumor_executor *self, bool backward, bool trains, rumor_error *err)
{
    for (size_t i = 0; i < self->task_count; i++) {
        const struct task *task = &self->tasks[i];
        if (task->backward != backward) {
            continue;
        }
        for (size_t j = 0; j < task->planned->n_instructions; j++) {
            const rumor_action *action = &task->actions[j];
            if (trains || !action->instruction->backward) {
                RUMOR_TRY(action->run(&self->machine, action, err));
                RUMOR_TRY(announce(self, action, err));
            }
        }
        add_buffers_to_batch(self, task->planned->transfers, task->planned->n_transfers,
                             self->machine.micro_batch);
        RUMOR_TRY(exchange_batch(self, err));
    }
    return RUMOR_OK;
}

/* `count` entries of `samples` from `first`, or without a list those very samples. */
static void choose_samples(rumor_executor *self, const uint64_t *samples, uint64_t first,
                           uint32_t count)
{
    self->machine.sample_count = count;
    for (uint32_t row = 0; row < self->machine.plan->micro_batch_rows; row++) {
        uint64_t place = first + (row < count ? row : 0);
        self->samples[row] = samples ? samples[place] : place;
    }
}

static rumor_status clear_sums(const rumor_machine *machine, rumor_error *err)
{
    return machine->device->ops->zero(machine->device, machine->sums,
                                      RUMOR_LOSS_SUMS * sizeof *machine->sums, machine->stream,
                                      err);
}

static rumor_status collect_sums(const rumor_machine *machine, struct totals *totals,
                                 rumor_error *err)
{
    rumor_device *device = machine->device;
    rumor_loss_sums sums[RUMOR_LOSS_SUMS];
    RUMOR_TRY(
        rumor_device_copy_now(device, sums, machine->sums, sizeof sums, machine->stream, err));
    totals->loss += (double)sums[0].loss + sums[1].loss;
    totals->correct += sums[1].correct;
    return RUMOR_OK;
}

/* Add up the replica's totals on shard 0. */
static rumor_status record(rumor_executor *self, struct totals *totals, rumor_error *err)
{
    const Rumor__V1__RankPlan *plan = self->machine.plan;
    for (size_t i = 0; i < plan->n_record; i++) {
        rumor_transfer *transfer = add_to_batch(self, plan->record[i]);
        self->heard[i] = *totals;
        transfer->on_host = true;
        transfer->data = &self->heard[i];
        transfer->bytes = sizeof self->heard[i];
    }
    RUMOR_TRY(exchange_batch(self, err));
    for (size_t i = 0; plan->shard == 0 && i < plan->n_record; i++) {
        totals->loss += self->heard[i].loss;
        totals->correct += self->heard[i].correct;
    }
    return RUMOR_OK;
}

static rumor_status take_training_turn(rumor_executor *self, const Rumor__V1__Turn *turn,
                                       const uint64_t *samples, rumor_error *err)
{
    const Rumor__V1__TrainSpec *train = self->spec->train;
    if (turn->n_handovers > 0) {
        return hand_over(self, turn, err);
    }
    self->machine.micro_batch = turn->micro_batch;
    if (strcmp(turn->pass, "forward") == 0) {
        choose_samples(self, samples,
                       rumor_split_begin(train->batch, train->micro_batches, turn->micro_batch),
                       rumor_split_count(train->batch, train->micro_batches, turn->micro_batch));
        return run_pass(self, false, true, err);
    }
    RUMOR_TRY(run_pass(self, true, true, err));
    if (train->micro_batches == 1) {
        return RUMOR_OK;
    }
    return rumor_optimizer_accumulate(self->machine.weights->optimizer, self->machine.stream, err);
}

rumor_status rumor_executor_train(rumor_executor *executor, const rumor_dataset *data,
                                  const uint64_t *samples, double *loss, rumor_error *err)
{
    rumor_machine *machine = &executor->machine;
    machine->data = data;
    machine->sums_losses = loss != NULL;
    /* An interrupted step may have left some micro-batches behind. */
    rumor_engine_discard(machine->weights->optimizer);
    RUMOR_TRY(loss ? clear_sums(machine, err) : RUMOR_OK);
    for (size_t i = 0; i < machine->plan->n_schedule; i++) {
        RUMOR_TRY(take_training_turn(executor, machine->plan->schedule[i], samples, err));
    }
    if (loss) {
        struct totals totals = {0};
        RUMOR_TRY(collect_sums(machine, &totals, err));
        RUMOR_TRY(record(executor, &totals, err));
        *loss = totals.loss / executor->spec->train->batch;
    }
    return rumor_worker_confirm(executor->worker, machine->stream, err);
}

static rumor_status evaluate_range(rumor_executor *self, uint64_t begin, uint64_t end,
                                   struct totals *totals, rumor_error *err)
{
    const Rumor__V1__RankPlan *plan = self->machine.plan;
    RUMOR_TRY(clear_sums(&self->machine, err));
    for (uint64_t first = begin; first < end; first += plan->micro_batch_rows) {
        choose_samples(self, NULL, first, (uint32_t)RUMOR_MIN(end - first, plan->micro_batch_rows));
        for (size_t i = 0; i < plan->n_evaluation; i++) {
            const Rumor__V1__Turn *turn = plan->evaluation[i];
            RUMOR_TRY(turn->n_handovers > 0 ? hand_over(self, turn, err)
                                            : run_pass(self, false, false, err));
        }
    }
    return collect_sums(&self->machine, totals, err);
}

rumor_status rumor_executor_evaluate(rumor_executor *executor, const rumor_dataset *data,
                                     uint64_t count, rumor_evaluation *out, rumor_error *err)
{
    rumor_machine *machine = &executor->machine;
    machine->data = data;
    machine->sums_losses = true;
    machine->micro_batch = 0;
    uint64_t rows = machine->plan->micro_batch_rows;
    uint64_t stride = (SAMPLES_PER_COLLECTION + rows - 1) / rows * rows;
    struct totals totals = {0};
    for (uint64_t begin = 0; begin < count; begin += stride) {
        RUMOR_TRY(evaluate_range(executor, begin, RUMOR_MIN(begin + stride, count), &totals, err));
    }
    RUMOR_TRY(record(executor, &totals, err));
    *out = (rumor_evaluation){totals.loss / (double)count, totals.correct / (double)count};
    return rumor_worker_confirm(executor->worker, machine->stream, err);
}
