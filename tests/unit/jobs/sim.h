/* A simulated job: workers that follow the protocol, with numbers in place of tensors. Equal
 * numbers stand for equal bits. The invariants are checked as it runs. */
#ifndef RUMOR_TESTS_JOBS_SIM_H
#define RUMOR_TESTS_JOBS_SIM_H

#include <string.h>

#include "common/macros.h"
#include "common/placement.h"
#include "common/random.h"
#include "tests/unit/jobs/desk.h"

enum { SIM_TICK_MS = 25, SIM_RANKS = 24, SIM_PROCESSES = 96, SIM_EPOCHS = 1024, SIM_ECHOES = 16 };

#define PIPELINES "'workers': 4, 'grid': {'axes': ['data', 'pipe'], 'dims': [2, 2]}"
#define SIM_ACTIVITY(name) RUMOR__V1__ACTIVITY__ACTIVITY_##name
#define SIM_PURPOSE(name) RUMOR__V1__PURPOSE__PURPOSE_##name

typedef struct {
    uint64_t common;
    uint64_t own;
    uint64_t anchor;
    uint64_t replicated;
    uint32_t history; /* the epoch that started it afresh or from a checkpoint */
    uint32_t restore_step;
} sim_model;

typedef enum { SIM_JOINING, SIM_DECLARING, SIM_MEMBER, SIM_EXITED } sim_stage;

typedef struct {
    sim_stage stage;
    char ending[16]; /* why it exited: a job's state, "removed", "refused", "left" or "killed" */
    uint32_t pid;
    uint32_t rank;
    char id[24];
    char previous_id[24];
    /* Faults, which last until these times. */
    int64_t frozen_ms;
    int64_t cut_off_ms;
    int64_t loading_ms;
    int64_t away_ms;
    int64_t warming_ms;
    int64_t stuck_ms;
    int64_t aborting_ms;
    bool stopping;
    uint64_t first_asked_ms;

    Rumor__V1__Standing standing;
    Rumor__V1__Progress progress;
    Rumor__V1__Result result;
    Rumor__V1__LinkFailure failure;
    bool has_news;
    bool polling;
    bool entering; /* that poll is an EnterEpoch */
    int64_t polled_ms;
    Rumor__V1__Directive directive; /* without its texts */
    /* What the coordinator has been told. */
    bool told_holding;
    uint32_t told_step;
    uint32_t told_mixed_epoch;

    uint32_t epoch;
    const Rumor__V1__Assignment *assignment;
    bool link_broken;
    bool restored;
    size_t copies_done;
    int64_t copying_ms;

    sim_model model;
    bool has_held;
    uint32_t mean_epoch;
    uint32_t final_mean;
} sim_process;

typedef struct {
    const Rumor__V1__Assignment *assignments[SIM_RANKS];
    sim_process *members[SIM_RANKS];
    /* 1 once a rank has done its copies, and one more for each round that it has posted. */
    uint32_t posted[SIM_RANKS];
    sim_model models[SIM_RANKS];
    Rumor__V1__Progress progress[SIM_RANKS];
    bool agreed;
    uint32_t step;
    uint32_t round;
} sim_epoch;

typedef struct {
    desk desk;
    uint64_t seed;
    uint64_t random;
    /* Settings, which a test may change at any time. */
    uint32_t total_steps;
    uint32_t checkpoint_every; /* 0: no output folder */
    uint32_t own_group_size;   /* 0: no such tensors */
    int64_t copy_ms;
    double trouble; /* the chance that a message is lost or repeated, or a worker is slow */
    bool silent_transport;
    uint32_t blocked[2];  /* ranks that cannot talk; equal for none */
    uint32_t unreachable; /* a rank that nobody can talk to, or SIM_RANKS */
    int64_t coordinator_down_ms;

    sim_process processes[SIM_PROCESSES];
    uint32_t process_count;
    sim_epoch *epochs[SIM_EPOCHS];
    uint32_t last_mixed_epoch;
    const ProtobufCMessage *echoes[SIM_ECHOES];
    /* The output folder. */
    uint32_t checkpoint_step;
    uint32_t parting_steps[SIM_RANKS];
} sim;

/* sim.c */

/* A job with a lease of 3 s, no workers yet, and no end. */
sim *sim_create(const char *fields, uint64_t seed);
/* As sim_create, and run until all of its workers have trained for a while. */
sim *sim_start(const char *fields);
void sim_destroy(sim *self);
sim_process *sim_spawn(sim *self, uint32_t rank);
/* The newest process of that rank that has not exited, or NULL. */
sim_process *sim_at(sim *self, uint32_t rank);
void sim_exit(sim_process *process, const char *ending);
void sim_kill(sim *self, uint32_t rank);
void sim_poison(sim *self, sim_process *process);
void sim_run(sim *self, int64_t span_ms);
/* Until exactly `ranks` have mixed in a new epoch. Returns how long that took. */
int64_t sim_run_until_mixing(sim *self, uint32_t ranks);
/* Until the job has ended and its workers have exited. */
void sim_run_to_end(sim *self);
bool sim_chance(sim *self, double chance);
_Noreturn void sim_fail(sim *self, const char *what, int line);
#define sim_require(self, condition) ((condition) ? (void)0 : sim_fail(self, #condition, __LINE__))

/* sim_control.c */

void sim_control_tick(sim *self, sim_process *process);
void sim_control_echo(sim *self);

/* sim_training.c */

void sim_training_tick(sim *self, sim_process *process);
void sim_training_offer_checkpoint(const sim *self, sim_process *process);
void sim_training_save(sim *self, sim_process *process, uint32_t step);

/* sim_checks.c */

void sim_check_rank(sim *self, const sim_process *process);
/* Returns the copy of it that lasts. */
const Rumor__V1__Assignment *sim_check_assignment(sim *self, const sim_process *process,
                                                  const Rumor__V1__Assignment *assignment);
/* Once all mixing ranks have done their copies. */
void sim_check_models(sim *self, const sim_epoch *epoch, const Rumor__V1__Assignment *assignment);
/* Whether the coordinator has been told of a holder for each shard. */
bool sim_state_is_known(sim *self);

#endif
