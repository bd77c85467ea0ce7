/* Seeded schedules of faults, over every algorithm and shape of job. The simulation checks the
 * invariants as it goes. RUMOR_TEST_SEEDS=FIRST,COUNT runs others. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/unit/jobs/sim.h"

enum { SEEDS = 2000, FAULTS = 8 };

/* Schedules beyond those that once broke an invariant. */
static const uint64_t rare_seeds[] = {4303, 13514, 28221};

static const struct shape {
    const char *fields;
    uint32_t resize_step; /* 0: it cannot be resized */
    uint32_t own_group_size;
} shapes[] = {
    {"'workers': 1", 1, 0},
    {"'workers': 4", 1, 0},
    {"'workers': 5, 'minWorkers': 3, 'topology': {'graph': 'exact', 'peers': 2}", 1, 0},
    {"'workers': 4, 'topology': {'graph': 'bipartite-exponential'}", 1, 0},
    {"'workers': 4, 'sync': {'algorithm': 'allreduce'}", 1, 0},
    {"'workers': 4, 'sync': {'algorithm': 'allreduce'}", 2, 2},
    {"'workers': 4, 'sync': {'algorithm': 'allreduce', 'group': {'size': 2}}", 2, 1},
    {"'workers': 3, 'sync': {'algorithm': 'average', 'outer': {'kind': 'nesterov'}}", 1, 0},
    {"'workers': 6, 'sync': {'group': {'size': 2}, 'outer': {'kind': 'slowmo'}}", 2, 0},
    {"'workers': 4, 'sync': {'group': {'size': 2, 'stride': 2}}", 4, 0},
    {"'workers': 2, 'grid': {'axes': ['pipe'], 'dims': [2]}", 0, 0},
    {"'workers': 4, 'grid': {'axes': ['data', 'model'], 'dims': [2, 2]}", 2, 0},
    {"'workers': 6, 'grid': {'axes': ['pipe', 'data'], 'dims': [2, 3]}, "
     "'sync': {'outer': {'kind': 'slowmo'}}",
     0, 0},
    {"'workers': 8, 'grid': {'axes': ['data', 'pipe', 'model'], 'dims': [2, 2, 2]}, "
     "'sync': {'algorithm': 'allreduce'}",
     4, 0},
    {"'workers': 8, 'grid': {'axes': ['model', 'data'], 'dims': [2, 4]}, "
     "'sync': {'group': {'size': 2}}",
     0, 0},
};

static uint32_t below(sim *job, uint32_t limit)
{
    return rumor_random_below(&job->random, limit);
}

static void spawn(sim *job, uint32_t rank)
{
    sim_process *process = sim_spawn(job, rank);
    process->loading_ms = sim_chance(job, 0.2) ? job->desk.now_ms + below(job, 1000) : 0;
    process->warming_ms = sim_chance(job, 0.3) ? job->desk.now_ms + below(job, 1500) : 0;
}

static void fill_ranks(sim *job, double chance)
{
    for (uint32_t rank = 0; rank < job->desk.spec->workers; rank++) {
        if (!sim_at(job, rank) && job->process_count < SIM_PROCESSES && sim_chance(job, chance)) {
            spawn(job, rank);
        }
    }
}

static void harm_worker(sim *job, sim_process *victim, uint32_t kind)
{
    int64_t until_ms = job->desk.now_ms + below(job, 5000);
    switch (kind) {
    case 0:
        sim_exit(victim, "killed");
        break;
    case 1:
        victim->stopping = true;
        break;
    case 2:
        victim->frozen_ms = until_ms;
        break;
    case 3:
        victim->cut_off_ms = until_ms;
        break;
    case 4:
        victim->away_ms = victim->has_held ? job->desk.now_ms + below(job, 1000) : 0;
        break;
    case 5:
        victim->aborting_ms = job->desk.now_ms + below(job, 1000);
        break;
    default:
        /* Only a step does this, and the first comes after the worker has healed. */
        if (victim->standing.done_epoch > 0 &&
            (victim->told_holding || victim->standing.done_epoch == victim->epoch)) {
            sim_poison(job, victim);
        }
    }
}

static void change_job(sim *job, const struct shape *shape)
{
    char fields[64];
    if (shape->resize_step && sim_chance(job, 0.7)) {
        snprintf(fields, sizeof fields, "'workers': %u",
                 shape->resize_step * (1 + below(job, 8 / shape->resize_step)));
    } else {
        snprintf(fields, sizeof fields, "'lrScale': 0.%u, 'topology': {'graph': 'ring'}",
                 1 + below(job, 9));
    }
    bool was_known = sim_state_is_known(job);
    if (desk_update(&job->desk, fields) == RUMOR_OK) {
        sim_require(job, !was_known || sim_state_is_known(job));
    }
}

static void inject_fault(sim *job, const struct shape *shape)
{
    uint32_t workers = job->desk.spec->workers;
    uint32_t kind = below(job, 12);
    uint32_t rank = below(job, workers);
    if (kind < 7) {
        bool strikes_all = sim_chance(job, 0.1);
        for (uint32_t i = 0; i < workers; i++) {
            if (sim_at(job, i) && (strikes_all || i == rank)) {
                harm_worker(job, sim_at(job, i), kind);
            }
        }
    } else if (kind == 7) {
        spawn(job, rank);
    } else if (kind == 8) {
        job->coordinator_down_ms = job->desk.now_ms + 1 + below(job, 500);
    } else if (kind == 9) {
        job->blocked[0] = rank;
        job->blocked[1] = below(job, workers);
    } else if (!job->coordinator_down_ms) {
        change_job(job, shape);
    }
}

static void check_ending(sim *job)
{
    Rumor__V1__Job view = desk_job(&job->desk);
    if (strcmp(view.state, "succeeded") != 0) {
        sim_require(job, strstr(view.reason, "no worker holds"));
        return;
    }
    uint32_t leaders = 0;
    for (const sim_process *process = job->processes; process->pid; process++) {
        leaders += process->directive.leader && process->final_mean > 0;
    }
    sim_require(job, leaders <= 1 && view.result->steps >= job->total_steps);
    sim_require(job, view.result->accuracy == 0.75);
}

static bool run_schedule(uint64_t seed)
{
    const struct shape *shape = &shapes[seed % RUMOR_COUNT(shapes)];
    sim *job = sim_create(shape->fields, seed);
    job->own_group_size = shape->own_group_size;
    job->total_steps = 10 + below(job, 80);
    job->checkpoint_every = sim_chance(job, 0.6) ? 10 : 0;
    job->copy_ms = below(job, 100);
    job->trouble = 0.1 * below(job, 3);
    job->silent_transport = sim_chance(job, 0.2);
    fill_ranks(job, 1);
    for (int i = 0; i < FAULTS && !rumor_cluster_has_ended(job->desk.cluster); i++) {
        sim_run(job, below(job, sim_chance(job, 0.5) ? 300 : 1500));
        inject_fault(job, shape);
        fill_ranks(job, 0.5);
    }

    /* With enough healthy workers, it makes progress. */
    job->blocked[0] = job->blocked[1] = 0;
    for (int i = 0; !rumor_cluster_has_ended(job->desk.cluster); i++) {
        sim_require(job, i < 200);
        fill_ranks(job, 1);
        sim_run(job, 500);
    }
    sim_run_to_end(job);
    check_ending(job);
    bool succeeded = strcmp(desk_job(&job->desk).state, "succeeded") == 0;
    sim_destroy(job);
    return succeeded;
}

static void invariants_hold_through_random_faults(void **state)
{
    (void)state;
    uint64_t first = 0;
    uint64_t count = SEEDS;
    char *range = getenv("RUMOR_TEST_SEEDS");
    if (range) {
        first = strtoull(range, &range, 10);
        count = *range ? strtoull(range + 1, NULL, 10) : 1;
    }
    uint64_t succeeded = 0;
    for (uint64_t seed = first; seed < first + count; seed++) {
        succeeded += run_schedule(seed);
    }
    for (size_t i = 0; !range && i < RUMOR_COUNT(rare_seeds); i++) {
        run_schedule(rare_seeds[i]);
    }
    /* The others had every holder of some shard killed, with no checkpoint. */
    assert_in_range(succeeded, count * 3 / 4, count);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(invariants_hold_through_random_faults)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
