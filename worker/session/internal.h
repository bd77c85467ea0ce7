/* A worker as its training thread sees it. Each part of it is written by the file named there, and
 * a file calls only those above it here. */
#ifndef RUMOR_WORKER_SESSION_INTERNAL_H
#define RUMOR_WORKER_SESSION_INTERNAL_H

#include <sys/types.h>

#include "worker/control/meter.h"
#include "worker/feed/borrower.h"
#include "worker/feed/lender.h"
#include "worker/method/stepper.h"
#include "worker/recovery/recovery.h"
#include "worker/session/pace.h"
#include "worker/session/phase.h"
#include "worker/world/world.h"

typedef struct {
    bool is_on;         /* between rumor_worker_begin_averaged and its end */
    float *aside;       /* the worker's own weights, while the tensors do not hold them */
    float *room;        /* for those, where the kit's `flat` is taken */
    bool has_lost_seat; /* it is away only for that, which to its step is the end of an epoch */
    /* Written by those who take the steps. */
    bool has_sent_early; /* some of this step's gradients, through `flat` */
    bool ended_round;    /* the last step did, and no epoch has begun since */
} rumor_averaging;

struct rumor_worker {
    /* lifecycle.c, when it opens */
    rumor_worker_options options;
    pid_t pid;
    rumor_arena arena;
    rumor_control *control;
    const rumor_seat *seat;
    rumor_device device;
    rumor_channel *channel;
    rumor_world *world;
    char *job_json;

    /* calls.c */
    rumor_phase phase;
    uint32_t call_depth;
    void *stream;      /* the caller's, as of its last call */
    rumor_error end;   /* once set, every call returns it */
    rumor_error crash; /* what its program has reported */

    /* facts.c */
    rumor_fact *facts;
    size_t fact_count;

    /* syncing.c */
    rumor_sync sync;
    const Rumor__V1__SyncSpec *sync_spec;
    rumor_arena sync_arena;
    rumor_buffers *buffers;
    rumor_stepper *stepper;

    /* averaging.c */
    rumor_averaging averaging;

    /* loans.c */
    rumor_lender lender;
    rumor_borrower borrower;

    /* following.c */
    rumor_origin origin;
    struct rumor_grid_version *grids;

    /* joining.c */
    rumor_hooks hooks;
    rumor_kit kit;
    rumor_recovery *recovery;

    /* training.c */
    rumor_pace pace;
    uint32_t steps_that_could_overlap;
    bool has_stopped; /* as of the last step that it began */

    /* agreeing.c */
    rumor_arena notes_arena;

    /* announcing.c */
    bool has_announced;
};

/* calls.c: what every public call that trains begins and ends with. */

typedef enum {
    RUMOR_BEFORE_JOINING,
    RUMOR_ONCE_JOINED,
    RUMOR_OUTSIDE_HOOKS, /* once joined, not from a hook, and with its own weights */
} rumor_moment;

/* It stops the stall clock. */
rumor_status rumor_call_begin(rumor_worker *worker, rumor_moment when, rumor_error *err);
/* The same for a call whose stream a last save may use. */
rumor_status rumor_call_begin_on(rumor_worker *worker, rumor_moment when, void *stream,
                                 rumor_error *err);
/* Any failure but RUMOR_INTERRUPTED ends the worker. */
rumor_status rumor_call_end(rumor_worker *worker, rumor_status status, const rumor_error *problem,
                            rumor_error *err);
/* The transition must be one that rumor_phase_may_follow allows. */
void rumor_session_move(rumor_worker *worker, rumor_phase phase);
/* Tell the world where the program is. Each move does that by itself. */
void rumor_session_tell_world(rumor_worker *worker, rumor_world_event event);
/* The one way out, for a worker that has ended or is closed: leave the job, after saving the state
 * if this may be its last copy. The end's message then says where it is. */
void rumor_session_depart(rumor_worker *worker);

/* aside.c: the worker's own weights, while the tensors hold a mean. */

/* `room` is a flat buffer. */
rumor_status rumor_session_set_weights_aside(rumor_worker *worker, float *room, void *stream,
                                             rumor_error *err);
/* If they are aside. */
rumor_status rumor_session_put_weights_back(rumor_worker *worker, void *stream, rumor_error *err);

/* loans.c */

/* Take up what it has to lend in the channel's epoch. */
rumor_status rumor_session_open_loans(rumor_worker *worker, rumor_error *err);
/* Between steps. It never waits for a peer. */
rumor_status rumor_session_lend(rumor_worker *worker, void *stream, rumor_error *err);
/* The same for a worker that takes no step until the borrower has the mean. */
rumor_status rumor_session_lend_now(rumor_worker *worker, void *stream, rumor_error *err);
/* Step out, set the weights aside, and put the mean of its own and the lenders' in the tensors. */
rumor_status rumor_session_borrow(rumor_worker *worker, void *stream, rumor_error *err);

/* facts.c */

rumor_status rumor_facts_add(rumor_worker *worker, rumor_fact fact, rumor_error *err);
/* What the ranks of a shard must agree on. NULL when memory runs out. */
Rumor__V1__Layout *rumor_facts_describe(const rumor_worker *worker, rumor_arena *arena);

/* syncing.c */

rumor_status rumor_session_read_sync(rumor_worker *worker, const Rumor__V1__SyncSpec *sync,
                                     rumor_error *err);
/* With the buffers, for the sync that was read last. */
rumor_status rumor_session_make_stepper(rumor_worker *worker, void *stream, rumor_error *err);
void rumor_session_free_stepper(rumor_worker *worker);
/* First thing in an epoch: change to its sync, if that is another. */
rumor_status rumor_session_adopt_sync(rumor_worker *worker, void *stream, rumor_error *err);

/* probe.c */

/* With all replicas that mix. It may overwrite the kit's `flat`. */
rumor_status rumor_session_probe(rumor_worker *worker, void *stream, rumor_error *err);

/* following.c */

/* Its place in the job as first given. */
rumor_status rumor_session_take_place(rumor_worker *worker, rumor_error *err);
void rumor_session_free_grids(rumor_worker *worker);
/* Follow the coordinator until this worker has a step to take or, once finished, peers to serve. */
rumor_status rumor_session_follow(rumor_worker *worker, void *stream, rumor_error *err);
/* A rumor_world_serve, which enters a new epoch and lends the weights. */
rumor_status rumor_session_serve_in_meeting(rumor_worker *worker, rumor_error *err);

/* joining.c */

/* Close the control thread, and release what joining has made. */
void rumor_session_dismantle(rumor_worker *worker);

#endif
