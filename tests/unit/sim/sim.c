/* The simulated job and its processes. */
#include "tests/unit/sim/sim.h"

#include <inttypes.h>
#include <stdio.h>

enum { PATIENCE_MS = 400000 };

static sim *current;

sim *sim_current(void)
{
    return current;
}

void sim_trace(const sim_process *process, const char *format, ...)
{
    if (!current->is_traced) {
        return;
    }
    printf("%7" PRId64 " ", fake_now_ms());
    if (process) {
        printf("pid %u, rank %u: ", process->pid, process->rank);
    }
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
}

static void report_failure(void)
{
    desk_print_events(&current->desk);
    for (const sim_process *process = current->processes; process->pid; process++) {
        const Rumor__V1__Standing *standing = &process->standing;
        print_message("pid %u, rank %u: %s, activity %d, holding %d, epoch %u, done %u, mixed %u, "
                      "step %u\n",
                      process->pid, process->rank, process->ending, standing->activity,
                      standing->holding, process->directive.epoch, standing->done_epoch,
                      standing->mixed_epoch, sim_info(process).step);
    }
}

static bool is_blocked(uint32_t rank, uint32_t other)
{
    const uint32_t *pair = current->blocked;
    return rank == current->unreachable || other == current->unreachable ||
           (rank == pair[0] && other == pair[1]) || (rank == pair[1] && other == pair[0]);
}

static bool is_cut(uint32_t rank, uint32_t other)
{
    if (!current->cuts) {
        return false;
    }
    char one = current->machines[rank];
    char two = current->machines[other];
    return strstr(current->cuts, (char[]){one, two, 0}) ||
           strstr(current->cuts, (char[]){two, one, 0});
}

static int64_t aborting_ms(void)
{
    const sim_process *process = fake_self()->context;
    return process->aborting_ms;
}

static void submit(sim *self)
{
    desk_open(&self->desk, self->fields);
    self->desk.now_ms = fake_now_ms();
    desk_restart(&self->desk);
    self->submissions++;
}

sim *sim_create(const char *fields, uint64_t seed)
{
    sim_destroy(NULL);
    fake_world_open(seed);
    fake_world_on_failure(report_failure);
    fake_network = (fake_network_settings){
        .is_blocked = is_blocked, .is_cut = is_cut, .aborting_ms = aborting_ms};
    sim *self = current = calloc(1, sizeof *self);
    self->total_steps = UINT32_MAX;
    self->unreachable = SIM_RANKS;
    self->is_traced = getenv("RUMOR_TEST_TRACE") != NULL;
    sim_disk_open(self);
    snprintf(self->fields, sizeof self->fields,
             "%s, 'output': '%s', "
             "'timeouts': {'leaseSeconds': 3, 'joinSeconds': 100, 'stallSeconds': 20}",
             fields, strstr(fields, "'checkpoint'") ? self->folder : "");
    submit(self);
    fake_start(sim_coordinator_run, self);
    return self;
}

static sim *train_a_while(sim *self)
{
    sim_spawn_all(self);
    sim_run_until_mixing(self, self->desk.spec->workers);
    sim_run(self, 1000);
    return self;
}

sim *sim_start(const char *fields)
{
    return train_a_while(sim_create(fields, 1));
}

sim *sim_resume(const char *fields, uint32_t step)
{
    sim *self = sim_create(fields, 1);
    for (uint32_t rank = 0; rank < self->desk.spec->workers; rank++) {
        sim_spawn(self, rank)->closing_step = step;
    }
    sim_run_until_deserted(self);
    sim_cancel(self);
    sim_resubmit(self);
    fake_require(sim_checkpoint_step(self) == step);
    return train_a_while(self);
}

void sim_cancel(sim *self)
{
    ASSERT_OK(rumor_cluster_cancel(self->desk.cluster, &err));
    desk_commit(&self->desk);
}

void sim_resubmit(sim *self)
{
    sim_run_to_end(self);
    sim_coordinator_forget_calls(self);
    desk_close(&self->desk);
    memset(self->processes, 0, sizeof self->processes);
    memset((void *)self->epochs, 0, sizeof self->epochs);
    self->process_count = self->last_mixed_epoch = 0;
    submit(self);
}

int sim_destroy(void **unused)
{
    (void)unused;
    fake_world_close();
    if (current) {
        sim_coordinator_forget_calls(current);
        desk_close(&current->desk);
        sim_disk_close(current);
        free(current);
        current = NULL;
    }
    return 0;
}

void sim_set_trouble(sim *self, double chance)
{
    self->trouble = fake_network.trouble = chance;
    fake_world_set_preemption(chance / 10);
}

sim_process *sim_spawn(sim *self, uint32_t rank)
{
    fake_require(self->process_count + 1 < SIM_PROCESSES);
    sim_process *process = &self->processes[self->process_count++];
    process->os = fake_spawn(sim_program_run, process);
    process->pid = process->os->pid;
    process->rank = rank;
    process->ending = "alive";
    process->closing_step = process->lowest_step = UINT32_MAX;
    sim_trace(process, "starts");
    return process;
}

void sim_spawn_all(sim *self)
{
    for (uint32_t rank = 0; rank < self->desk.spec->workers; rank++) {
        sim_spawn(self, rank);
    }
}

sim_process *sim_at(sim *self, uint32_t rank)
{
    for (uint32_t i = self->process_count; i-- > 0;) {
        if (self->processes[i].rank == rank && !self->processes[i].os->has_ended) {
            return &self->processes[i];
        }
    }
    return NULL;
}

void sim_kill(sim_process *process)
{
    sim_trace(process, "is killed");
    process->last_info = sim_info(process);
    process->worker = NULL;
    process->assignment = NULL;
    process->ending = "killed";
    fake_kill(process->os);
}

void sim_stop(sim_process *process)
{
    sim_trace(process, "is asked to stop");
    process->is_stopping = true;
    if (process->worker) {
        rumor_worker_request_stop(process->worker);
    }
}

rumor_worker_info sim_info(const sim_process *process)
{
    rumor_worker_info info = process->last_info;
    if (process->worker) {
        info.size = sizeof info;
        rumor_worker_get_info(process->worker, &info);
    }
    return info;
}

int64_t sim_after(int64_t span_ms)
{
    return fake_now_ms() + span_ms;
}

/* The test may have changed the settings, or the job. */
static bool run(sim *self, bool (*is_reached)(void *context), void *context, int64_t span_ms)
{
    fake_wake(self);
    fake_network_notice();
    bool was_reached = fake_run_until(is_reached, context, span_ms);
    self->desk.now_ms = fake_now_ms();
    for (const sim_process *process = self->processes; process->pid; process++) {
        fake_require(process->os->leaks == 0);
    }
    return was_reached;
}

void sim_run(sim *self, int64_t span_ms)
{
    run(self, NULL, NULL, span_ms);
}

int64_t sim_run_until(sim *self, bool (*is_reached)(void *context), void *context)
{
    int64_t start_ms = fake_now_ms();
    fake_require(run(self, is_reached, context, PATIENCE_MS));
    return fake_now_ms() - start_ms;
}

typedef struct {
    uint32_t old_epoch;
    uint32_t ranks;
} mixing;

static bool are_mixing(void *context)
{
    const mixing *wanted = context;
    uint32_t epoch = current->last_mixed_epoch;
    uint32_t count = 0;
    for (const sim_process *process = current->processes; process->pid; process++) {
        const Rumor__V1__Assignment *assignment = process->assignment;
        count += assignment && assignment->epoch == epoch && assignment->live == wanted->ranks &&
                 process->standing.mixed_epoch == epoch;
    }
    return epoch > wanted->old_epoch && count == wanted->ranks;
}

int64_t sim_run_until_mixing(sim *self, uint32_t ranks)
{
    return sim_run_until(self, are_mixing, &(mixing){self->last_mixed_epoch, ranks});
}

static bool is_deserted(void *context)
{
    const sim *self = context;
    for (const sim_process *process = self->processes; process->pid; process++) {
        if (!process->os->has_ended) {
            return false;
        }
    }
    return true;
}

int64_t sim_run_until_deserted(sim *self)
{
    return sim_run_until(self, is_deserted, self);
}

static bool is_over(void *context)
{
    const sim *self = context;
    return rumor_cluster_has_ended(self->desk.cluster) && is_deserted(context);
}

int64_t sim_run_to_end(sim *self)
{
    int64_t span_ms = sim_run_until(self, is_over, self);
    sim_check_final_models(self);
    return span_ms;
}
