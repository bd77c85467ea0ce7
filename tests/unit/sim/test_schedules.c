/* Seeded schedules of faults, over every algorithm and shape of job. The simulation checks the
 * invariants as it goes. RUMOR_TEST_SEEDS=FIRST,COUNT runs others, and RUMOR_TEST_TRACE=1 tells
 * what happens. */
#include <math.h>
#include <stdio.h>

#include "common/files.h"
#include "tests/unit/folders.h"
#include "tests/unit/sim/sim.h"

/* A sanitizer makes a schedule take at least six times as long. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
enum { SEEDS = 270 };
#else
enum { SEEDS = 2000 };
#endif
enum { FAULTS = 8 };
/* A model counts as a copy of another within eight rounds, and one more is in flight. */
enum { MOST_STEPS_APART = 9 };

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
    {"'workers': 3, 'sync': {'algorithm': 'average', 'outer': {'kind': 'nesterov', 'every': 3}}", 1,
     0},
    {"'workers': 6, 'sync': {'group': {'size': 2}, 'outer': {'kind': 'slowmo', 'every': 3}}", 2, 0},
    {"'workers': 4, 'sync': {'group': {'size': 2, 'stride': 2}}", 4, 0},
    {"'workers': 2, 'grid': {'axes': ['pipe'], 'dims': [2]}", 0, 0},
    {"'workers': 4, 'grid': {'axes': ['data', 'model'], 'dims': [2, 2]}", 2, 0},
    {"'workers': 6, 'grid': {'axes': ['pipe', 'data'], 'dims': [2, 3]}, "
     "'sync': {'outer': {'kind': 'slowmo', 'every': 3}}",
     0, 0},
    {"'workers': 8, 'grid': {'axes': ['data', 'pipe', 'model'], 'dims': [2, 2, 2]}, "
     "'sync': {'algorithm': 'allreduce'}",
     4, 0},
    {"'workers': 8, 'grid': {'axes': ['model', 'data'], 'dims': [2, 4]}, "
     "'sync': {'group': {'size': 2}}",
     0, 0},
    {"'workers': 4, 'grid': {'axes': ['data', 'model'], 'dims': [2, 2]}, "
     "'sync': {'outer': {'kind': 'slowmo', 'every': 3}}",
     2, 0},
    {"'workers': 3, 'sync': {'staleness': 0, 'wire': 'bf16'}", 1, 0},
    {"'workers': 4, 'sync': {'staleness': 3}", 1, 0},
    {"'workers': 4, 'sync': {'algorithm': 'stream', 'every': 2, 'staleness': 4}", 1, 0},
    {"'workers': 6, 'sync': {'algorithm': 'stream', 'every': 3, 'staleness': 3, 'wire': 'int8', "
     "'group': {'size': 2}}",
     2, 0},
    {"'workers': 4, 'grid': {'axes': ['data', 'model'], 'dims': [2, 2]}, "
     "'sync': {'algorithm': 'stream', 'every': 3}",
     2, 0},
    {"'workers': 6, 'grid': {'axes': ['pipe', 'data'], 'dims': [2, 3]}, "
     "'sync': {'algorithm': 'stream', 'staleness': 1, 'wire': 'fp32'}",
     0, 0},
    {"'workers': 4, 'sync': {'every': 2, 'fragments': 2, 'wire': 'int8'}", 1, 0},
    {"'workers': 3, 'sync': {'every': 2, 'fragments': 2, 'outer': {'kind': 'slowmo', 'every': 3}}",
     1, 0},
    {"'workers': 4, 'sync': {'every': 2, 'fragments': 2, 'staleness': 4}", 1, 0},
    {"'workers': 4, 'sync': {'group': {'size': 2}, 'outer': {'kind': 'local'}}", 2, 0},
    {"'workers': 6, 'sync': {'group': {'size': 2}, 'staleness': 3}", 2, 0},
    {"'workers': 6, 'grid': {'axes': ['data', 'model'], 'dims': [3, 2]}, 'sync': {'staleness': 3}",
     2, 0},
};

typedef enum {
    KILL,
    STOP,
    FREEZE,
    CUT_OFF,
    GO_AWAY,
    HOLD_MEAN,
    SLOW_ABORT,
    NON_FINITE,
    RUN_AWAY,
    CLOSE_EARLY,
    HARMS, /* those above strike a worker */
    RIVAL = HARMS,
    RESTART,
    REFUSE,
    BLOCK,
    KINDS, /* any higher number changes the job */
} fault;

/* Every fourth round of the shapes also changes its sync, between any two faults. */
static bool changes_sync;

static void spawn(sim *job, uint32_t rank)
{
    sim_process *process = sim_spawn(job, rank);
    process->loading_ms = fake_chance(0.2) ? sim_after(fake_below(1000)) : 0;
    process->warming_ms = fake_chance(0.3) ? sim_after(fake_below(1500)) : 0;
}

static void fill_ranks(sim *job, double chance)
{
    /* A new process would only be turned away, again and again. */
    chance = fake_now_ms() < job->refusing_ms ? chance / 10 : chance;
    for (uint32_t rank = 0; rank < job->desk.spec->workers; rank++) {
        if (!sim_at(job, rank) && job->process_count + 1 < SIM_PROCESSES && fake_chance(chance)) {
            spawn(job, rank);
        }
    }
}

static void harm_worker(sim_process *victim, fault kind)
{
    sim_trace(victim, "suffers fault %d", kind);
    switch (kind) {
    case KILL:
        sim_kill(victim);
        break;
    case STOP:
        sim_stop(victim);
        break;
    case FREEZE:
        victim->os->frozen_ms = sim_after(fake_below(5000));
        break;
    case CUT_OFF:
        victim->cut_off_ms = sim_after(fake_below(5000));
        break;
    case GO_AWAY:
        victim->away_ms = sim_after(fake_below(1000));
        break;
    case HOLD_MEAN:
        victim->averaged_ms = sim_after(1 + fake_below(fake_chance(0.5) ? 200 : 3000));
        break;
    case SLOW_ABORT:
        victim->aborting_ms = sim_after(fake_below(1000));
        break;
    case CLOSE_EARLY:
        victim->closing_step = 0;
        break;
    default:
        victim->poison = kind == RUN_AWAY ? SIM_RUNAWAY : NAN;
    }
}

static void change_job(sim *job, const struct shape *shape)
{
    char fields[192];
    if (changes_sync && fake_chance(0.8)) {
        snprintf(fields, sizeof fields, "'sync': {%s}", sim_syncs[fake_below(sim_sync_count)]);
    } else if (shape->resize_step && fake_chance(0.7)) {
        snprintf(fields, sizeof fields, "'workers': %u",
                 shape->resize_step * (1 + fake_below(8 / shape->resize_step)));
    } else {
        snprintf(fields, sizeof fields, "'lrScale': 0.%u, 'topology': {'graph': 'ring'}",
                 1 + fake_below(9));
    }
    bool was_known = sim_state_is_known(job);
    if (desk_update(&job->desk, fields) == RUMOR_OK) {
        sim_trace(NULL, "the job gets %s", fields);
        fake_require(!was_known || sim_state_is_known(job));
    }
}

static void inject_fault(sim *job, const struct shape *shape)
{
    uint32_t workers = job->desk.spec->workers;
    fault kind = fake_below(KINDS + 2);
    uint32_t rank = fake_below(workers);
    if (kind < HARMS) {
        bool strikes_all = fake_chance(kind == HOLD_MEAN ? 0.4 : 0.1);
        for (uint32_t i = 0; i < workers; i++) {
            if (sim_at(job, i) && (strikes_all || i == rank)) {
                harm_worker(sim_at(job, i), kind);
            }
        }
        return;
    }
    sim_trace(NULL, "fault %d at rank %u", kind, rank);
    if (kind == RIVAL) {
        spawn(job, rank);
    } else if (kind == RESTART) {
        job->coordinator_down_ms = sim_after(1 + fake_below(500));
    } else if (kind == REFUSE) {
        job->refusing_ms = sim_after(fake_below(4000));
    } else if (kind == BLOCK) {
        job->blocked[0] = rank;
        job->blocked[1] = fake_below(workers);
    } else if (!job->coordinator_down_ms) {
        change_job(job, shape);
    }
}

/* The step at which live workers of the last epoch hold every shard; 0 if any may be spoiled. */
static uint32_t held_step(const sim *job)
{
    const Rumor__V1__GridSpec *grid = job->desk.spec->grid;
    uint32_t steps[SIM_RANKS] = {0};
    for (const sim_process *process = job->processes; process->pid; process++) {
        uint32_t *step = &steps[rumor_shard_of(grid, process->rank)];
        if (process->worker && (process->poison != 0 || process->is_spoiled)) {
            return 0;
        }
        if (process->worker && process->standing.holding &&
            process->standing.mixed_epoch == job->last_mixed_epoch) {
            *step = RUMOR_MAX(*step, sim_info(process).step);
        }
    }
    for (uint32_t shard = 0; shard < rumor_shard_count(grid); shard++) {
        steps[0] = RUMOR_MIN(steps[0], steps[shard]);
    }
    return steps[0];
}

/* Everyone goes, amid whatever faults still last. Returns a step that must have been saved. */
static uint32_t take_a_way_out(sim *job)
{
    enum { CANCEL, ALL_STOP, ALL_CLOSE, REFUSE_AND_STOP, WAYS } way = fake_below(WAYS);
    way = way == CANCEL && job->coordinator_down_ms ? ALL_STOP : way;
    uint32_t step = held_step(job);
    sim_trace(NULL, "way out %d, at step %u", way, step);
    job->refusing_ms = way == REFUSE_AND_STOP ? FAKE_NEVER : job->refusing_ms;
    job->blocked[0] = job->blocked[1] = 0;
    if (way == CANCEL) {
        sim_cancel(job);
    }
    for (sim_process *process = job->processes; way != CANCEL && process->pid; process++) {
        harm_worker(process, way == ALL_CLOSE ? CLOSE_EARLY : STOP);
    }
    /* A program that waits for an epoch does not get to its end. */
    if (way == ALL_CLOSE) {
        sim_run(job, 1000);
        for (sim_process *process = job->processes; process->pid; process++) {
            sim_stop(process);
        }
    }
    sim_run_until_deserted(job);
    job->refusing_ms = 0;
    if (strcmp(desk_job(&job->desk).state, "succeeded") == 0) {
        return 0;
    }
    if (rumor_cluster_has_ended(job->desk.cluster)) {
        /* A new job refuses the files of only some shards. */
        if (step == 0 && sim_checkpoint_step(job) == 0) {
            (void)remove_tree(job->folder);
        }
        sim_resubmit(job);
    }
    return step - RUMOR_MIN(step, (uint32_t)MOST_STEPS_APART);
}

/* With enough healthy workers, it makes progress. */
static void run_to_end(sim *job)
{
    job->blocked[0] = job->blocked[1] = 0;
    for (int i = 0; !rumor_cluster_has_ended(job->desk.cluster); i++) {
        fake_require(i < 200);
        fill_ranks(job, 1);
        sim_run(job, 500);
    }
    sim_run_to_end(job);
}

static bool has_succeeded(sim *job)
{
    Rumor__V1__Job view = desk_job(&job->desk);
    uint32_t leaders = 0;
    for (const sim_process *process = job->processes; process->pid; process++) {
        fake_require(strcmp(process->ending, "timed out") != 0);
        leaders += sim_info(process).is_leader && process->final_mean > 0;
    }
    if (strcmp(view.state, "succeeded") != 0) {
        fake_require(strstr(view.reason, "no worker holds") ||
                     strstr(view.reason, SIM_NO_WAY_BACK));
        return false;
    }
    fake_require(leaders <= 1 && view.result->steps >= job->total_steps);
    fake_require(view.result->accuracy == 0.75);
    return true;
}

static bool run_schedule(uint64_t seed)
{
    const struct shape *shape = &shapes[seed % RUMOR_COUNT(shapes)];
    changes_sync = seed / RUMOR_COUNT(shapes) % 4 == 3 && shape->own_group_size == 0;
    /* Three in five have an output. */
    uint32_t every = (uint32_t)(seed / RUMOR_COUNT(shapes) % 5 + 1) * 10;
    bool saves = every <= 30;
    char fields[256];
    int length = snprintf(fields, sizeof fields, "%s", shape->fields);
    if (saves) {
        snprintf(fields + length, sizeof fields - length, ", 'checkpoint': {'every': %u}", every);
    }
    sim *job = sim_create(fields, seed);
    sim_trace(NULL, "%s", fields);
    if (seed % 7 == 6) {
        job->machines = "aObcabcOabcOabcOabcOabcO";
        job->cuts = "ab ac bc";
    }
    job->own_group_size = shape->own_group_size;
    job->window_frames = fake_chance(0.6) ? 1U << fake_below(6) : 0;
    job->total_steps = 10 + fake_below(80);
    job->disk_ms = fake_below(40);
    sim_set_trouble(job, 0.1 * fake_below(3));
    fake_network.copy_ms = fake_below(job->window_frames ? 30 : 100);
    fake_network.is_silent = fake_chance(0.2);
    fill_ranks(job, 1);
    for (int i = 0; i < FAULTS && !rumor_cluster_has_ended(job->desk.cluster); i++) {
        sim_run(job, fake_below(fake_chance(0.5) ? 300 : 1500));
        if (changes_sync && !job->coordinator_down_ms && fake_chance(0.6)) {
            change_job(job, shape);
            sim_run(job, fake_below(300));
        }
        inject_fault(job, shape);
        fill_ranks(job, 0.5);
    }
    uint32_t saved_step = 0;
    if (saves && fake_chance(0.4) && !rumor_cluster_has_ended(job->desk.cluster)) {
        saved_step = take_a_way_out(job);
    }
    uint32_t newcomers = job->process_count;
    run_to_end(job);
    /* The last copy was saved, and the job has gone on from it. */
    bool succeeded = has_succeeded(job);
    fake_require(succeeded || saved_step == 0);
    for (const sim_process *process = job->processes + newcomers; process->pid; process++) {
        fake_require(process->lowest_step >= saved_step);
    }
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
    /* The others had every holder of some shard killed, with no checkpoint. */
    assert_in_range(succeeded, count * 3 / 4, count);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(invariants_hold_through_random_faults, sim_destroy)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
