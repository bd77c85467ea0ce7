/* What one worker does for a whole simulated job: stop it, take its turns, and keep notes. */
#include "tests/unit/sim/sim.h"

enum { SEEDS = 12, TURN_STEPS = 20, WINDOWS = 20, USES = 2 };

static const struct shape {
    const char *fields;
    uint32_t together; /* so many neighbouring ranks need each other in every step */
} shapes[] = {
    {"'workers': 3, 'sync': {'algorithm': 'allreduce'}", 3},
    {"'workers': 4, 'grid': {'axes': ['data', 'model'], 'dims': [2, 2]}, "
     "'sync': {'algorithm': 'allreduce'}",
     4},
    {"'workers': 4, 'grid': {'axes': ['data', 'model'], 'dims': [2, 2]}", 2},
    {"'workers': 4, 'sync': {'group': {'size': 2}}", 2},
    {"'workers': 3, 'sync': {'staleness': 3}", 1},
    {"'workers': 3, 'sync': {'algorithm': 'stream', 'every': 2}", 1},
    {"'workers': 3, 'sync': {'algorithm': 'average', 'every': 4}", 1},
};

static sim *job;
/* By process. */
static struct {
    bool stops;
    bool keeps;
    uint32_t note_step; /* one more than that at which it first had agreed on a note */
} scripts[SIM_PROCESSES];
static uint32_t turns[USES][WINDOWS];
static int64_t evaluation_ms;
static uint32_t fatal_window;

static void start(const struct shape *shape, uint64_t seed, sim_deed *deed)
{
    memset(scripts, 0, sizeof scripts);
    job = sim_create(shape->fields, seed);
    job->in_step = deed;
    sim_set_trouble(job, 0.1 * (double)(seed % 2));
    sim_spawn_all(job);
    sim_run_until_mixing(job, job->desk.spec->workers);
}

static rumor_status follow_script(sim_process *process, uint32_t step, rumor_error *err)
{
    size_t index = (size_t)(process - job->processes);
    if (scripts[index].note_step == 0 && sim_info(process).agreed_revision > 0) {
        scripts[index].note_step = step + 1;
    }
    if (scripts[index].keeps) {
        scripts[index].keeps = false;
        RUMOR_TRY(rumor_worker_keep(process->worker, "rate", 7, "low", 4, err));
        RUMOR_TRY(rumor_worker_keep(process->worker, "rate", 6, "high", 5, err));
    }
    if (scripts[index].stops) {
        RUMOR_TRY(process->away_ms ? rumor_worker_away(process->worker, err) : RUMOR_OK);
        RUMOR_TRY(rumor_worker_stop_training(process->worker, err));
        scripts[index].stops = false;
    }
    return RUMOR_OK;
}

static bool has_stopped(void *context)
{
    return !scripts[(sim_process *)context - job->processes].stops;
}

static void a_stop_ends_the_job_whatever_becomes_of_its_caller(void **state)
{
    (void)state;
    enum { NOTHING, AWAY, DEATH, RESTART, OUTAGE, NEWCOMER, FATES };
    for (uint64_t seed = 0; seed < RUMOR_COUNT(shapes) * SEEDS; seed++) {
        const struct shape *shape = &shapes[seed / SEEDS];
        uint64_t fate = seed / 2 % FATES;
        start(shape, seed, follow_script);
        sim_run(job, fake_below(300));
        sim_process *caller = sim_at(job, 1);
        if (fate == NEWCOMER) {
            sim_kill(sim_at(job, 2));
            sim_spawn(job, 2)->warming_ms = sim_after(fake_below(300));
            sim_run(job, fake_below(300));
        }
        job->coordinator_down_ms = fate == OUTAGE ? sim_after(4000) : 0;
        caller->away_ms = fate == AWAY && !strstr(shape->fields, "grid");
        scripts[1].stops = true;
        sim_run_until(job, has_stopped, caller);
        uint32_t step = sim_info(caller).step;
        if (fate == DEATH) {
            sim_kill(caller);
        } else if (fate == RESTART) {
            job->coordinator_down_ms = sim_after(100);
        }
        sim_run_to_end(job);

        Rumor__V1__Job view = desk_job(&job->desk);
        assert_string_equal(view.state, "succeeded");
        assert_int_equal(desk_count(&job->desk, "stop", "stops the training"), 1);
        if (seed % 2 == 0 && fate == NOTHING) {
            assert_in_range(view.result->steps, step, step + 4);
        }
        for (uint32_t rank = 0; fate != DEATH && fate != NEWCOMER && rank < 3; rank++) {
            const sim_process *first = &job->processes[rank - rank % shape->together];
            assert_int_equal(job->processes[rank].last_step, first->last_step);
            assert_string_equal(job->processes[rank].ending, "succeeded");
        }
    }
}

static rumor_status take_turns(sim_process *process, uint32_t step, rumor_error *err)
{
    static const char *const names[USES] = {"evaluate", "save"};
    uint32_t window = step / TURN_STEPS;
    for (size_t use = 0; use < USES; use++) {
        uint32_t is_taken = 0;
        RUMOR_TRY(rumor_worker_take_turn(process->worker, names[use], window * TURN_STEPS,
                                         &is_taken, err));
        if (is_taken && window == fatal_window) {
            fatal_window = WINDOWS;
            return rumor_fail(err, process->refusal = RUMOR_IO, "its evaluation has failed");
        }
        if (is_taken && use == 0 && evaluation_ms > 0 && window % 3 == 0) {
            RUMOR_TRY(rumor_worker_away(process->worker, err));
            fake_sleep(evaluation_ms);
        }
        turns[use][window] += is_taken;
    }
    return RUMOR_OK;
}

static void each_turn_is_taken_once_while_workers_come_and_go(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < RUMOR_COUNT(shapes) * SEEDS; seed++) {
        const struct shape *shape = &shapes[seed / SEEDS];
        memset(turns, 0, sizeof turns);
        /* A rank of a larger replica cannot step out by itself. */
        bool is_sharded = strstr(shape->fields, "grid") != NULL;
        evaluation_ms = is_sharded ? 0 : (int64_t)(seed % 3 * TURN_STEPS * SIM_STEP_MS);
        fatal_window = 4;
        start(shape, 2 * seed, take_turns);
        job->total_steps = WINDOWS * TURN_STEPS;
        while (desk_job(&job->desk).progress->step + 3 * TURN_STEPS < job->total_steps) {
            uint32_t rank = fake_below(job->desk.spec->workers);
            sim_process *victim = sim_at(job, rank);
            if (!victim) {
                sim_spawn(job, rank);
            } else if (fake_chance(0.2)) {
                job->coordinator_down_ms = sim_after(1);
            } else if (fake_chance(0.5) && !is_sharded) {
                victim->averaged_ms = sim_after(1 + fake_below(200));
            } else {
                victim->away_ms = sim_after(fake_below(300));
            }
            sim_run(job, 300 + fake_below(500));
        }
        sim_run_to_end(job);
        for (size_t i = 0; i < (size_t)USES * WINDOWS; i++) {
            if (turns[i / WINDOWS][i % WINDOWS] != 1) {
                fail_msg("seed %d: use %zu had %u turns in window %zu", (int)seed, i / WINDOWS,
                         turns[i / WINDOWS][i % WINDOWS], i % WINDOWS);
            }
        }
    }
}

static void the_taker_needs_no_coordinator(void **state)
{
    (void)state;
    memset(turns, 0, sizeof turns);
    evaluation_ms = 0;
    fatal_window = WINDOWS;
    start(&shapes[0], 0, take_turns);
    job->total_steps = WINDOWS * TURN_STEPS;
    job->coordinator_down_ms = sim_after((int64_t)job->total_steps * SIM_STEP_MS + 2000);
    sim_run_to_end(job);
    for (size_t window = 0; window < WINDOWS; window++) {
        assert_int_equal(turns[0][window], 1);
    }
}

static rumor_status check_note(sim_process *process, uint32_t step, rumor_error *err)
{
    const rumor_note *notes = NULL;
    uint32_t count = 0;
    RUMOR_TRY(rumor_worker_read_notes(process->worker, &notes, &count, err));
    fake_require(count == 1 && notes->number == 7 && strcmp(notes->bytes, "low") == 0);
    static const char large[(64 << 10) + 1];
    fake_require(rumor_worker_keep(process->worker, "large", step, large, sizeof large, NULL) ==
                 RUMOR_INVALID);
    fake_require(rumor_worker_keep(process->worker, "", step, NULL, 0, NULL) == RUMOR_INVALID);
    return RUMOR_OK;
}

static void a_note_is_agreed_in_one_step_and_outlives_everyone(void **state)
{
    (void)state;
    for (size_t i = 0; i < RUMOR_COUNT(shapes); i++) {
        start(&shapes[i], 0, follow_script);
        sim_at(job, 0)->cut_off_ms = sim_after(400);
        scripts[1].keeps = true;
        sim_run(job, 2000);
        for (uint32_t rank = 0; rank < job->desk.spec->workers; rank++) {
            assert_int_not_equal(scripts[rank].note_step, 0);
            assert_int_equal(scripts[rank].note_step,
                             scripts[rank - rank % shapes[i].together].note_step);
        }
        job->in_step = check_note;
        sim_kill(sim_at(job, 1));
        job->coordinator_down_ms = sim_after(100);
        sim_process *newcomer = sim_spawn(job, 1);
        sim_run(job, 8000);
        assert_int_not_equal(newcomer->lowest_step, UINT32_MAX);
    }
}

int main(void)
{
#define TEST(name) cmocka_unit_test_teardown(name, sim_destroy)
    const struct CMUnitTest tests[] = {
        TEST(a_stop_ends_the_job_whatever_becomes_of_its_caller),
        TEST(each_turn_is_taken_once_while_workers_come_and_go),
        TEST(the_taker_needs_no_coordinator),
        TEST(a_note_is_agreed_in_one_step_and_outlives_everyone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
