/* The training program of every simulated process. It knows only rumor.h. */
#include <math.h>
#include <stdio.h>

#include "tests/unit/sim/sim.h"

static int should_stop(void *context)
{
    const sim_process *self = context;
    return self->is_stopping;
}

static void trace(void *context, const char *message)
{
    sim_trace(context, "%s", message);
}

static size_t extra_size(const sim_process *self)
{
    return sizeof self->lineage + (sim_current()->has_substeps ? sizeof self->momenta : 0);
}

static rumor_status save(void *context, const void **bytes, size_t *size, rumor_error *err)
{
    (void)err;
    sim_process *self = context;
    *bytes = (char *)self + offsetof(sim_process, lineage);
    *size = extra_size(self);
    return RUMOR_OK;
}

static rumor_status restore(void *context, const void *bytes, size_t size, rumor_error *err)
{
    (void)err;
    sim_process *self = context;
    fake_require(size == extra_size(self));
    memcpy((char *)self + offsetof(sim_process, lineage), bytes, size);
    rumor_worker_info info = sim_info(self);
    const sim_epoch *epoch = sim_current()->epochs[info.epoch];
    const Rumor__V1__Assignment *assignment = epoch->assignments[self->rank];
    if (info.resumes != self->resumes && assignment->has_restore_case) {
        self->lineage = (sim_lineage){info.epoch, assignment->restore_step};
    }
    self->resumes = info.resumes;
    return RUMOR_OK;
}

static rumor_status update(void *context, rumor_error *err)
{
    (void)err;
    sim_process *self = context;
    uint32_t substep = sim_info(self).substep;
    for (size_t i = 0; substep > 0 && i < SIM_WIDTH; i++) {
        float *momentum = &self->momenta[substep - 1][i];
        *momentum = 0.5F * *momentum + self->gradients[substep - 1][i];
        self->weights[substep - 1][i] -= 0.05F * *momentum;
    }
    return RUMOR_OK;
}

static rumor_status evaluate(void *context, rumor_evaluation *out, rumor_error *err)
{
    (void)err;
    sim_process *self = context;
    self->scored = sim_model_of(self);
    self->scored_mean = self->directive.mean_epoch;
    fake_sleep(SIM_STEP_MS);
    *out = (rumor_evaluation){.loss = 1, .accuracy = 0.75};
    return RUMOR_OK;
}

static float random_weight(void)
{
    return (float)fake_below(1 << 20) / (1 << 20);
}

static rumor_status build(sim_process *self, rumor_error *err)
{
    const sim *job = sim_current();
    const Rumor__V1__GridSpec *grid = job->desk.spec->grid;
    /* The job may have shrunk since it joined. */
    uint32_t rank = self->rank % job->desk.spec->workers;
    uint32_t shard = rumor_shard_of(grid, rank);
    uint32_t stage = rumor_shard_of(grid, rumor_axis_move(grid, "model", rank, 0));
    char names[SIM_TENSORS][32];
    snprintf(names[SIM_COMMON], sizeof *names, "common.%u", shard);
    snprintf(names[SIM_OWN], sizeof *names, "own.%u", shard);
    snprintf(names[SIM_REPLICATED], sizeof *names, "replicated.%u", stage);

    static const uint64_t width = SIM_WIDTH;
    rumor_tensor tensors[SIM_TENSORS];
    void *gradients[SIM_TENSORS];
    for (size_t t = 0; t < SIM_TENSORS; t++) {
        tensors[t] = (rumor_tensor){
            .size = sizeof *tensors,
            .dtype = RUMOR_FP32,
            .flags = t == SIM_REPLICATED && !job->has_substeps ? RUMOR_TENSOR_REPLICATED : 0,
            .name = names[t],
            .data = self->weights[t],
            .shape = &width,
            .dims = 1};
        gradients[t] = self->gradients[t];
        for (size_t i = 0; i < SIM_WIDTH; i++) {
            self->weights[t][i] = random_weight();
        }
    }
    char own_group[64] = "";
    if (job->own_group_size > 0) {
        snprintf(own_group, sizeof own_group, "{\"match\": \"own.*\", \"group\": {\"size\": %u}}",
                 job->own_group_size);
    }
    char description[192];
    snprintf(description, sizeof description,
             "{\"kind\": \"sgd\", \"lr\": 0.05, \"momentum\": 0.5, \"overrides\": [%s]}",
             own_group);
    rumor_optimizer_options options = {.size = sizeof options,
                                       .tensor_count = SIM_TENSORS,
                                       .tensors = tensors,
                                       .description =
                                           job->has_substeps ? "{\"kind\": \"none\"}" : description,
                                       .threads = 1};
    RUMOR_TRY(rumor_optimizer_create(&options, &self->optimizer, err));
    return rumor_optimizer_bind(self->optimizer, NULL, gradients, err);
}

/* The test may move that time meanwhile. */
static void sleep_until(const int64_t *until_ms)
{
    while (fake_now_ms() < *until_ms) {
        fake_sleep(RUMOR_MIN(*until_ms - fake_now_ms(), SIM_STEP_MS));
    }
}

/* The ranks of a replica need each other in every step, as the stages of a pipeline do. */
static rumor_status pass_activations(sim_process *self, rumor_error *err)
{
    const Rumor__V1__GridSpec *grid = sim_current()->desk.spec->grid;
    static const char *const axes[] = {"pipe", "model", "data"};
    for (size_t i = 0; i < RUMOR_COUNT(axes) - !sim_current()->reduces_over_data; i++) {
        float activation = 1;
        if (rumor_axis_size(grid, axes[i]) > 1) {
            RUMOR_TRY(
                rumor_worker_allreduce(self->worker, axes[i], &activation, 1, NULL, NULL, err));
        }
    }
    return RUMOR_OK;
}

static rumor_status hold_mean(sim_process *self, rumor_error *err)
{
    float own[SIM_TENSORS][SIM_WIDTH];
    memcpy(own, self->weights, sizeof own);
    RUMOR_TRY(rumor_worker_begin_averaged(self->worker, NULL, err));
    memcpy(self->mean, self->weights, sizeof self->mean);
    self->means++;
    self->weights[SIM_COMMON][0] = NAN;
    sleep_until(&self->averaged_ms);
    self->averaged_ms = 0;
    RUMOR_TRY(rumor_worker_end_averaged(self->worker, NULL, err));
    fake_require(memcmp((const void *)own, (const void *)self->weights, sizeof own) == 0);
    return RUMOR_OK;
}

/* The first averages two tensors' gradients, so the second has nothing to send. */
static rumor_status take_substeps(sim_process *self, rumor_error *err)
{
    void *bound[SIM_TENSORS + 1][SIM_TENSORS] = {
        {self->gradients[0], self->gradients[1]},
        {NULL, self->gradients[1]},
        {NULL, NULL, self->gradients[2]},
    };
    for (uint32_t i = 0; i < SIM_TENSORS; i++) {
        RUMOR_TRY(rumor_optimizer_bind(self->optimizer, NULL, bound[i], err));
        RUMOR_TRY(rumor_worker_substep(self->worker, i + 1, i == 1, NULL, err));
    }
    return rumor_optimizer_bind(self->optimizer, NULL, bound[SIM_TENSORS], err);
}

static rumor_status take_step(sim_process *self, rumor_error *err)
{
    sim *job = sim_current();
    sleep_until(&self->warming_ms);
    fake_sleep(SIM_STEP_MS + (fake_chance(job->trouble) ? fake_below(2 * SIM_STEP_MS) : 0));
    if (self->slower_ms > 0) {
        fake_sleep(self->slower_ms);
    }
    sleep_until(&self->stuck_ms);
    if (self->poison != 0) {
        sim_trace(self, "gets a weight of %g", self->poison);
        self->weights[SIM_COMMON][1] = self->poison;
        job->has_run_away |= self->poison == SIM_RUNAWAY;
        self->is_spoiled = true;
        self->poison = 0;
    }
    for (size_t t = 0; t < SIM_TENSORS; t++) {
        for (size_t i = 0; i < SIM_WIDTH; i++) {
            self->gradients[t][i] = self->weights[t][i] - random_weight();
        }
    }
    rumor_status status = pass_activations(self, err);
    if (status != RUMOR_OK) {
        return status == RUMOR_INTERRUPTED ? RUMOR_OK : status;
    }
    RUMOR_TRY(job->has_substeps ? take_substeps(self, err) : RUMOR_OK);
    return rumor_worker_step(self->worker, NULL, err);
}

static rumor_status train(sim_process *self, rumor_error *err)
{
    sim *job = sim_current();
    for (;;) {
        if (fake_now_ms() < self->away_ms) {
            RUMOR_TRY(rumor_worker_away(self->worker, err));
            sleep_until(&self->away_ms);
        }
        uint32_t step = 0;
        RUMOR_TRY(rumor_worker_next(self->worker, NULL, &step, err));
        bool has_stopped = step == RUMOR_NO_MORE_STEPS;
        step = has_stopped ? sim_info(self).step : step;
        sim_check_step(job, self);
        self->repeated_steps += step == self->last_step;
        self->last_step = step;
        self->lowest_step = RUMOR_MIN(self->lowest_step, step);
        if (step >= self->closing_step) {
            return RUMOR_OK;
        }
        if (step >= job->total_steps || has_stopped) {
            RUMOR_TRY(rumor_worker_finish(self->worker, NULL, err));
            self->final = sim_model_of(self);
            self->final_mean = self->directive.mean_epoch;
            return RUMOR_OK;
        }
        RUMOR_TRY(job->in_step ? job->in_step(self, step, err) : RUMOR_OK);
        /* Within a step, or after it. */
        RUMOR_TRY(self->averaged_ms && step % 2 == 1 ? hold_mean(self, err) : RUMOR_OK);
        RUMOR_TRY(take_step(self, err));
        RUMOR_TRY(self->averaged_ms && step % 2 == 0 ? hold_mean(self, err) : RUMOR_OK);
    }
}

static rumor_status work(sim_process *self, rumor_error *err)
{
    rumor_worker_options options;
    rumor_worker_options_init(&options);
    options.rank = (int32_t)self->rank;
    options.coordinator = "the desk";
    options.job = "job";
    options.device = "cpu";
    options.should_stop = should_stop;
    options.log = trace;
    options.context = self;
    options.connect_seconds = 100;
    RUMOR_TRY(rumor_worker_open(&options, &self->worker, err));
    sleep_until(&self->loading_ms);
    RUMOR_TRY(build(self, err));
    rumor_hooks hooks = {.size = sizeof hooks,
                         .slow_first_step = self->warming_ms != 0,
                         .context = self,
                         .save = save,
                         .restore = restore,
                         .update = update,
                         .evaluate = evaluate};
    RUMOR_TRY(rumor_worker_join(self->worker, self->optimizer, &hooks, NULL, err));
    return train(self, err);
}

static const char *ending_of(const sim_process *self, rumor_status status)
{
    const char *state = rumor_cluster_state(sim_current()->desk.cluster);
    switch (status) {
    case RUMOR_OK:
        return self->final.is_taken ? "succeeded" : "left";
    case RUMOR_ENDED:
        fake_require(self->was_removed || strcmp(state, "succeeded") == 0);
        return self->was_removed ? "removed" : "succeeded";
    case RUMOR_CANCELLED:
        fake_require(self->is_stopping || strcmp(state, "cancelled") == 0);
        return self->is_stopping ? "left" : "cancelled";
    case RUMOR_ABORTED:
        /* The message with which it fails the job may be lost. */
        fake_require(strcmp(state, "failed") == 0 ||
                     strstr(self->last_error.message, SIM_NO_WAY_BACK));
        return "failed";
    case RUMOR_TIMEOUT:
        return "timed out";
    default:
        if (status != self->refusal) {
            fake_fail("pid %u ended with %s", self->pid, self->last_error.message);
        }
        return "refused";
    }
}

void sim_program_run(void *process)
{
    sim_process *self = process;
    rumor_status status = work(self, &self->last_error);
    sim_trace(self, "ends: %s", status == RUMOR_OK ? "by itself" : self->last_error.message);
    const char *ending = ending_of(self, status);
    self->last_info = sim_info(self);
    rumor_worker *worker = self->worker;
    self->worker = NULL;
    rumor_worker_close(worker);
    rumor_optimizer_destroy(self->optimizer);
    self->assignment = NULL;
    self->ending = ending;
}
