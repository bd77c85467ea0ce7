/* The simulated job's clock and processes. */
#include "tests/unit/jobs/sim.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { PATIENCE_MS = 400000 };

sim *sim_create(const char *fields, uint64_t seed)
{
    sim *self = calloc(1, sizeof *self);
    char job[512];
    snprintf(job, sizeof job,
             "%s, 'timeouts': {'leaseSeconds': 3, 'joinSeconds': 100, 'stallSeconds': 20}", fields);
    desk_open(&self->desk, job);
    self->seed = self->random = seed;
    self->total_steps = UINT32_MAX;
    self->unreachable = SIM_RANKS;
    return self;
}

sim *sim_start(const char *fields)
{
    sim *self = sim_create(fields, 1);
    for (uint32_t rank = 0; rank < self->desk.spec->workers; rank++) {
        sim_spawn(self, rank);
    }
    sim_run_until_mixing(self, self->desk.spec->workers);
    sim_run(self, 1000);
    return self;
}

void sim_destroy(sim *self)
{
    desk_close(&self->desk);
    free(self);
}

_Noreturn void sim_fail(sim *self, const char *what, int line)
{
    desk_print_events(&self->desk);
    for (uint32_t i = 0; i < self->process_count; i++) {
        const sim_process *process = &self->processes[i];
        if (process->stage != SIM_EXITED) {
            print_message("pid %u, rank %u: stage %d, activity %d, holding %d, epoch %u, done %u, "
                          "mixed %u, step %u\n",
                          process->pid, process->rank, process->stage, process->standing.activity,
                          process->standing.holding, process->epoch, process->standing.done_epoch,
                          process->standing.mixed_epoch, process->progress.step);
        }
    }
    FAIL("seed %" PRIu64 ", line %d: %s", self->seed, line, what);
}

bool sim_chance(sim *self, double chance)
{
    return rumor_random_unit(&self->random) < chance;
}

sim_process *sim_spawn(sim *self, uint32_t rank)
{
    sim_require(self, self->process_count < SIM_PROCESSES);
    sim_process *process = &self->processes[self->process_count++];
    process->pid = self->process_count;
    process->rank = rank;
    snprintf(process->id, sizeof process->id, "%" PRIx64, rumor_random_next(&self->random));
    rumor__v1__standing__init(&process->standing);
    rumor__v1__progress__init(&process->progress);
    rumor__v1__result__init(&process->result);
    rumor__v1__link_failure__init(&process->failure);
    process->standing.progress = &process->progress;
    process->standing.result = &process->result;
    process->model.common = process->model.own = process->model.anchor = process->model.replicated =
        rumor_random_next(&self->random);
    sim_training_offer_checkpoint(self, process);
    return process;
}

sim_process *sim_at(sim *self, uint32_t rank)
{
    for (uint32_t i = self->process_count; i-- > 0;) {
        if (self->processes[i].rank == rank && self->processes[i].stage != SIM_EXITED) {
            return &self->processes[i];
        }
    }
    return NULL;
}

void sim_exit(sim_process *process, const char *ending)
{
    process->stage = SIM_EXITED;
    process->epoch = 0;
    snprintf(process->ending, sizeof process->ending, "%s", ending);
}

void sim_kill(sim *self, uint32_t rank)
{
    sim_exit(sim_at(self, rank), "killed");
}

void sim_poison(sim *self, sim_process *process)
{
    process->standing.holding = false;
    process->has_news = true;
    sim_training_offer_checkpoint(self, process);
}

static void advance_coordinator(sim *self)
{
    desk *coordinator = &self->desk;
    if (!self->coordinator_down_ms) {
        desk_wait(coordinator, SIM_TICK_MS);
        sim_control_echo(self);
        return;
    }
    coordinator->now_ms += SIM_TICK_MS;
    if (coordinator->now_ms >= self->coordinator_down_ms) {
        self->coordinator_down_ms = 0;
        desk_restart(coordinator);
        memset(self->echoes, 0, sizeof self->echoes);
        for (uint32_t i = 0; i < self->process_count; i++) {
            self->processes[i].polling = false;
            self->processes[i].told_step = 0;
        }
    }
}

static void tick(sim *self)
{
    advance_coordinator(self);
    for (uint32_t i = 0; i < self->process_count; i++) {
        sim_process *process = &self->processes[i];
        if (process->stage != SIM_EXITED && self->desk.now_ms >= process->frozen_ms) {
            sim_control_tick(self, process);
        }
        if (process->stage != SIM_EXITED && self->desk.now_ms >= process->frozen_ms &&
            !sim_chance(self, self->trouble)) {
            sim_training_tick(self, process);
        }
    }
}

void sim_run(sim *self, int64_t span_ms)
{
    for (int64_t end_ms = self->desk.now_ms + span_ms; self->desk.now_ms < end_ms;) {
        tick(self);
    }
}

int64_t sim_run_until_mixing(sim *self, uint32_t ranks)
{
    int64_t start_ms = self->desk.now_ms;
    uint32_t before = self->last_mixed_epoch;
    for (uint32_t mixing = 0; mixing != ranks;) {
        sim_require(self, self->desk.now_ms < start_ms + PATIENCE_MS);
        tick(self);
        mixing = 0;
        for (uint32_t i = 0; self->last_mixed_epoch > before && i < self->process_count; i++) {
            const sim_process *process = &self->processes[i];
            mixing += process->epoch == self->last_mixed_epoch &&
                      process->standing.mixed_epoch == process->epoch &&
                      process->assignment->live == ranks;
        }
    }
    return self->desk.now_ms - start_ms;
}

void sim_run_to_end(sim *self)
{
    int64_t start_ms = self->desk.now_ms;
    for (bool running = true; running;) {
        sim_require(self, self->desk.now_ms < start_ms + PATIENCE_MS);
        tick(self);
        running = !rumor_cluster_has_ended(self->desk.cluster);
        for (uint32_t i = 0; i < self->process_count; i++) {
            running |= self->processes[i].stage != SIM_EXITED;
        }
    }
}
