/* A simulated job: real workers and the coordinator's real state machine, on the fibres and the
 * in-memory link of tests/unit/fakes/. The invariants are checked as it runs. One at a time. */
#ifndef RUMOR_TESTS_SIM_SIM_H
#define RUMOR_TESTS_SIM_SIM_H

#include <limits.h>
#include <rumor.h>

#include "common/macros.h"
#include "common/placement.h"
#include "tests/unit/fakes/network.h"
#include "tests/unit/jobs/desk.h"

enum { SIM_STEP_MS = 25, SIM_RANKS = 24, SIM_PROCESSES = 96, SIM_EPOCHS = 1024, SIM_WIDTH = 5 };

#define PIPELINES "'workers': 4, 'grid': {'axes': ['data', 'pipe'], 'dims': [2, 2]}"
/* A job that has a `checkpoint` gets an output folder. */
#define SAVES ", 'checkpoint': {'every': 0}"
#define SIM_PURPOSE(name) RUMOR__V1__PURPOSE__PURPOSE_##name
#define SIM_NO_WAY_BACK "finished workers cannot go back"
#define SIM_RUNAWAY 1e6F

typedef enum { SIM_COMMON, SIM_OWN, SIM_REPLICATED, SIM_TENSORS } sim_tensor;

/* Where a state comes from. It travels with the tensors, as the program's extra state. */
typedef struct {
    uint32_t history; /* the epoch that started it afresh or from a checkpoint */
    uint32_t restore_step;
} sim_lineage;

/* A worker's state at one moment. */
typedef struct {
    bool is_taken;
    bool is_sound;
    uint32_t step;
    uint32_t round;
    float weights[SIM_TENSORS][SIM_WIDTH];
    float momenta[SIM_TENSORS][SIM_WIDTH];
    uint64_t anchor_hash;
    sim_lineage lineage;
} sim_model;

typedef struct {
    fake_process *os;
    uint32_t pid;
    uint32_t rank;
    /* "alive", or a job's state, "removed", "refused", "left", "timed out" or "killed". */
    const char *ending;
    rumor_error last_error;

    /* Faults, which last until these times. A frozen process is one of the fibres' own. */
    int64_t cut_off_ms;
    int64_t loading_ms;
    int64_t away_ms;
    int64_t averaged_ms; /* from its next step on, it holds the mean model */
    int64_t warming_ms;
    int64_t stuck_ms;
    int64_t aborting_ms;
    uint32_t closing_step; /* at which its program closes the worker, unfinished */
    float poison;          /* written into its weights in the next step, unless 0 */
    bool is_stopping;
    bool has_room_only_for_lock_step;
    int64_t slower_ms; /* at every step */

    /* Its program. */
    rumor_worker *worker;
    rumor_optimizer *optimizer;
    float weights[SIM_TENSORS][SIM_WIDTH];
    float gradients[SIM_TENSORS][SIM_WIDTH];
    sim_lineage lineage;
    float momenta[SIM_TENSORS][SIM_WIDTH]; /* with substeps; they follow the lineage */
    uint32_t resumes;
    uint32_t lowest_step; /* that it has begun, or UINT32_MAX */
    uint32_t last_step;   /* that it has begun */
    uint32_t repeated_steps;
    float mean[SIM_TENSORS][SIM_WIDTH]; /* that it last held */
    uint32_t means;
    uint32_t pieces; /* that feeds have brought */

    uint64_t copied_at_once; /* bytes, for which its donors waited */
    bool is_spoiled;         /* by its own poison, and not sound since */
    rumor_worker_info last_info;
    uint32_t scored_mean; /* the mean epoch of `scored` */
    sim_model scored;
    uint32_t final_mean; /* the mean epoch of `final`; 0 unless it finished */
    sim_model final;

    /* What it last said and heard. Texts and nested messages are left out. */
    char id[40];
    Rumor__V1__Standing standing;
    Rumor__V1__Directive directive;
    const Rumor__V1__Assignment *assignment; /* NULL once that epoch is over for it */
    rumor_status refusal;                    /* the last one */
    uint32_t failed_epoch;                   /* in which its link last failed */
    double disagreement;                     /* from the final mean */
    bool has_held;
    bool was_removed;
    /* What the coordinator has been told. */
    uint32_t told_sequence;
    bool told_holding;
    Rumor__V1__Progress told_progress;
    uint32_t told_mixed_epoch;
} sim_process;

typedef struct {
    const Rumor__V1__Assignment *assignments[SIM_RANKS];
    sim_process *members[SIM_RANKS];
    sim_model healed[SIM_RANKS]; /* after its copies */
    sim_model latest[SIM_RANKS]; /* at the start of its last step */
} sim_epoch;

typedef rumor_status sim_deed(sim_process *process, uint32_t step, rumor_error *err);

typedef struct {
    desk desk;
    /* Settings, which a test may change between runs, as it may those of `fake_network`. */
    uint32_t total_steps;
    sim_deed *in_step;       /* what each program does as a step begins, or NULL */
    bool has_substeps;       /* one for each tensor; read as a process starts */
    bool reduces_over_data;  /* at every step */
    uint32_t own_group_size; /* 0: no such tensors; read as a process starts */
    uint32_t window_frames;  /* of a donor; 0: the state is small, and nobody is fed */
    double trouble;          /* the chance that a message is lost or repeated, or a step is slow */
    int64_t disk_ms;         /* for each sync */
    uint32_t blocked[2];     /* ranks that cannot talk; equal for none */
    uint32_t unreachable;    /* a rank that nobody can talk to, or SIM_RANKS */
    const char *machines;    /* a letter for each rank; NULL if all share one */
    const char *cuts;        /* machines that cannot connect, such as "ab ac"; may be NULL */
    int64_t coordinator_down_ms;
    int64_t refusing_ms; /* until then it knows no worker's token */

    char fields[PATH_MAX + 512];
    char folder[PATH_MAX]; /* the output, if it has one; rescues go under it */
    uint32_t submissions;
    sim_process processes[SIM_PROCESSES];
    uint32_t process_count;
    sim_epoch *epochs[SIM_EPOCHS];
    uint32_t last_mixed_epoch;
    bool has_run_away; /* some weights have */
    struct sim_call *calls;
    bool is_traced;
} sim;

/* sim.c */

/* A job with a lease of 3 s, no workers yet, and no end. */
sim *sim_create(const char *fields, uint64_t seed);
/* As sim_create, and run until all of its workers have trained for a while. */
sim *sim_start(const char *fields);
/* The same for a job that began from the checkpoint which an earlier one saved at `step`. */
sim *sim_resume(const char *fields, uint32_t step);
void sim_cancel(sim *self);
/* Once it has ended: a new job of the first description, with the same output. */
void sim_resubmit(sim *self);
/* Also a cmocka teardown. It destroys the current job, if there is one. */
int sim_destroy(void **unused);
sim *sim_current(void);
void sim_set_trouble(sim *self, double chance);

sim_process *sim_spawn(sim *self, uint32_t rank);
void sim_spawn_all(sim *self);
/* The newest process of that rank that has not exited, or NULL. */
sim_process *sim_at(sim *self, uint32_t rank);
void sim_kill(sim_process *process);
/* As SIGTERM does. */
void sim_stop(sim_process *process);
/* As it is now, or was when the process exited. */
rumor_worker_info sim_info(const sim_process *process);

int64_t sim_after(int64_t span_ms);
void sim_run(sim *self, int64_t span_ms);
/* These return how long it took. The first looks whenever any thread has run. */
int64_t sim_run_until(sim *self, bool (*is_reached)(void *context), void *context);
/* Until exactly `ranks` have mixed in a new epoch. */
int64_t sim_run_until_mixing(sim *self, uint32_t ranks);
/* Until every process has exited. */
int64_t sim_run_until_deserted(sim *self);
/* Until the job has ended and its workers have exited. */
int64_t sim_run_to_end(sim *self);

/* With RUMOR_TEST_TRACE set. `process` may be NULL. */
void sim_trace(const sim_process *process, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* syncs.c: the insides of a `sync` for each set of rules on what must be identical. */

extern const char *const sim_syncs[];
extern const uint32_t sim_sync_count;

/* program.c */

void sim_program_run(void *process);

/* coordinator.c */

/* A request on its way, or its answer. */
typedef struct sim_call {
    struct sim_call *next;
    enum { SIM_SENT, SIM_FED, SIM_PARKED, SIM_ANSWERED } stage;
    int64_t due_ms; /* when it arrives, when its poll runs out, or when its answer is back */
    sim_process *process;
    const void *waiter; /* to wake; NULL once nobody waits */
    rumor_arena arena;
    const void *request;
    uint32_t rank;
    void *response;
    rumor_error err;
} sim_call;

/* A message within another; NULL if that has no such field. */
const void *sim_field(const void *message, const char *name);
void *sim_coordinator_run(void *job);
/* The call is the coordinator's, which frees it once `waiter` is NULL. */
sim_call *sim_coordinator_send(sim *self, sim_process *process, const void *request,
                               const void *waiter);
void sim_coordinator_forget_calls(sim *self);

/* disk.c */

void sim_disk_open(sim *self);
void sim_disk_close(sim *self);
/* The newest checkpoint with a file for every shard, or 0. */
uint32_t sim_checkpoint_step(const sim *self);

/* check_epochs.c */

void sim_check_rank(sim *self, const sim_process *process);
void sim_check_assignment(sim *self, const sim_process *process,
                          const Rumor__V1__Assignment *assignment);
/* Whether the coordinator has been told of a holder for each shard. */
bool sim_state_is_known(sim *self);

/* check_models.c */

sim_model sim_model_of(sim_process *process);
void sim_check_step(sim *self, sim_process *process);
void sim_check_final_models(const sim *self);

#endif
