/* The control thread, as the training thread sees it.
 *
 * It keeps the lease, answers roll calls and moves the link from epoch to epoch. The training
 * thread tells it what this worker has done, and looks at what the coordinator wants. */
#ifndef RUMOR_WORKER_CONTROL_CONTROL_H
#define RUMOR_WORKER_CONTROL_CONTROL_H

#include <rumor.h>
#include <rumor/v1/worker.pb-c.h>

#include "common/arena.h"
#include "worker/link/link.h"

typedef struct rumor_control rumor_control;

/* What the first join settled. It never changes. */
typedef struct {
    uint32_t rank;
    const Rumor__V1__JobSpec *spec;
    rumor_device device;
    rumor_link *link;
} rumor_seat;

typedef struct {
    uint32_t outer_steps;
    uint32_t step;
    uint32_t round;
    uint32_t blurred_epoch; /* see Progress */
    uint32_t substeps;
} rumor_progress;

/* Get a rank, create the link and start the thread. `options` must outlive it. */
rumor_status rumor_control_open(const rumor_worker_options *options, rumor_control **out,
                                rumor_error *err);
/* Accepts NULL. */
void rumor_control_close(rumor_control *control);
const rumor_seat *rumor_control_seat(const rumor_control *control);

/* contact.c: for a part of the worker that has connections of its own. */

typedef struct {
    const char *coordinator;
    const char *token; /* may be NULL */
    const char *advertise;
    const char *host; /* the first of those, for what can offer only one */
    uint64_t machine;
    bool forces_tls, is_private; /* as in Assignment */
    ProtobufCBinaryData secret;
    uint32_t workers;
    int64_t lease_ms;
    double join_seconds;
} rumor_contact;

rumor_status rumor_control_copy_contact(const rumor_control *control, rumor_arena *arena,
                                        rumor_contact *contact, rumor_error *err);
/* It changes when the worker joins again. NULL when memory runs out. */
Rumor__V1__Identity *rumor_control_identity(rumor_control *control, rumor_arena *arena);

/* Differs between any two jobs, whatever their names. */
const char *rumor_control_job_id(const rumor_control *control);
/* Whether the job was under way when this worker last joined. */
bool rumor_control_joined_late(rumor_control *control);

/* The job's workers on this machine: all of them, once an epoch has been entered. */
uint32_t rumor_control_host_workers(rumor_control *control);
uint32_t rumor_control_host_index(rumor_control *control);

/* From any thread or a signal handler. */
void rumor_control_request_stop(rumor_control *control);
/* Whether that was called, or the caller's `should_stop` has ever said so. Asks it again. */
bool rumor_control_should_stop(rumor_control *control);

/* Tell the caller's log. */
void rumor_control_say(rumor_control *control, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* The same, and it becomes an event of the job. From any thread. */
void rumor_control_warn(rumor_control *control, const char *message);

/* These call the coordinator from the training thread, and retry while it is away. */

rumor_status rumor_control_declare(rumor_control *control, const Rumor__V1__Layout *layout,
                                   bool warming_up, rumor_error *err);
rumor_status rumor_control_fetch_plan(rumor_control *control, uint32_t features, rumor_arena *arena,
                                      Rumor__V1__GetTasksResponse **tasks, rumor_error *err);
/* Options that name this worker's job and rank. Their texts last as long as the control. */
rumor_worker_options rumor_control_locate(const rumor_control *control);
void rumor_control_fail_job(rumor_control *control, const char *reason);
/* Enter no more epochs. True means: save a checkpoint named *save_step, then leave again without
 * `can_save`. */
bool rumor_control_leave(rumor_control *control, const char *reason, bool can_save,
                         uint32_t *save_step);

/* The rest returns at once, except rumor_control_await. */

typedef struct {
    uint32_t changes;
    rumor_status verdict; /* RUMOR_OK until this worker's part is over */
    uint32_t up_epoch;    /* the epoch whose transport works now, or 0 */
    uint32_t mean_epoch;
    bool paused;
    bool was_removed;
    bool leads;
    bool is_first;
    bool is_visitor; /* its first step only warms it up, since it has not mixed yet */
    bool stop_requested;
    bool stops_training;
    uint32_t notes_revision;
    bool wants_save;
    uint32_t save_step;
    double lr_scale;
    uint32_t refusals;      /* how often the coordinator has begun to refuse this worker */
    uint32_t traffic_pulse; /* see Directive */
    uint32_t rest;          /* a Directive.rest that this worker has not yet stopped for, or 0 */
    int64_t silent_ms;      /* since the coordinator last answered */
} rumor_view;

rumor_view rumor_control_look(rumor_control *control);
/* Sleep until the view is newer than `view`, for at most `timeout_ms`. */
void rumor_control_await(rumor_control *control, const rumor_view *view, int64_t timeout_ms);
/* The verdict with its reason, or else why the coordinator does not answer. */
rumor_status rumor_control_explain(rumor_control *control, rumor_error *err);

/* Replace *arena by one that holds the assignment of `epoch`. NULL when that epoch is over. */
Rumor__V1__Assignment *rumor_control_take_assignment(rumor_control *control, uint32_t epoch,
                                                     rumor_arena *arena);

/* Make progress that depends on an epoch's transfers official, before applying it. False once the
 * roll call of a later epoch has been answered: the coordinator plans with what it was told then.
 */
bool rumor_control_commit(rumor_control *control, uint32_t epoch, rumor_progress progress);
/* The same for a whole new state, which this worker then holds. */
bool rumor_control_commit_state(rumor_control *control, uint32_t epoch, rumor_progress progress);
/* A step that involved nobody else. */
void rumor_control_commit_step(rumor_control *control, uint32_t step);
/* The epoch's work is done. */
bool rumor_control_commit_done(rumor_control *control, uint32_t epoch, bool mixes,
                               const Rumor__V1__Result *result);

/* A copy of state that this worker is receiving. Zero is none. */
typedef struct {
    uint32_t donor;
    uint64_t bytes;
    uint64_t received_bytes;
    double seconds;    /* so far */
    bool link_is_idle; /* see Standing */
} rumor_copying;

/* These go with the next heartbeat. */
void rumor_control_set_copying(rumor_control *control, rumor_copying copying);
void rumor_control_note_traffic(rumor_control *control);

void rumor_control_set_activity(rumor_control *control, Rumor__V1__Activity activity);
/* Be away, in the two ways that Standing has. Setting an activity ends either. The second returns
 * the number that this borrowing goes by. */
void rumor_control_linger(rumor_control *control);
uint32_t rumor_control_begin_borrowing(rumor_control *control);
void rumor_control_end_borrowing(rumor_control *control, uint32_t epoch);
void rumor_control_set_large_state(rumor_control *control, bool is_large);
void rumor_control_set_current(rumor_control *control, uint32_t epoch);
/* Stop between two steps until the epoch ends, or for a moment if it does not. */
void rumor_control_rest(rumor_control *control);
void rumor_control_set_warm(rumor_control *control);
void rumor_control_set_checkpoint(rumor_control *control, uint32_t step, uint32_t round);
void rumor_control_set_hashes(rumor_control *control, uint64_t batches, uint64_t gradients);
void rumor_control_lose_state(rumor_control *control);
/* The stall clock runs while the caller's own code does. */
void rumor_control_set_in_library(rumor_control *control, bool inside);

/* notes.c. See the public calls in rumor.h: the second waits, and so may the first. */

void rumor_control_stop_training(rumor_control *control, bool waits);
rumor_status rumor_control_keep(rumor_control *control, const Rumor__V1__Note *note,
                                rumor_error *err);
/* False when memory runs out. */
bool rumor_control_copy_notes(rumor_control *control, rumor_arena *arena, Rumor__V1__Note ***notes,
                              size_t *count);

/* turns.c. Turns are taken between the first two, and are done at the second. */

void rumor_control_begin_turns(rumor_control *control, uint32_t step);
void rumor_control_end_turns(rumor_control *control);
rumor_status rumor_control_take_turn(rumor_control *control, const char *name, uint32_t due_step,
                                     bool *is_taken, rumor_error *err);

/* figures.c: what the coordinator chooses the sync by. */

typedef struct {
    uint32_t epoch;
    double near_bytes_per_second;
    double far_bytes_per_second;
    double round_trip_seconds;
} rumor_probe_result;

void rumor_control_set_parameters(rumor_control *control, size_t parameters);
void rumor_control_set_pace(rumor_control *control, double step_seconds, bool is_steady,
                            bool hides_nothing);
/* It waits until the coordinator has acted on the epoch's probes, or for a moment if it does not.
 */
void rumor_control_report_probe(rumor_control *control, const rumor_probe_result *result);
/* For good. The first reason stays. */
void rumor_control_need_lock_step(rumor_control *control, const char *reason);

/* Give up on an epoch's transfers and report why. `peer` may be RUMOR_NO_RANK. */
void rumor_control_break_epoch(rumor_control *control, uint32_t epoch, int32_t peer,
                               const char *message);

/* Owned by `control`. */
struct rumor_meter *rumor_control_meter(rumor_control *control);

#endif
