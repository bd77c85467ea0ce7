/* What the control thread and the training thread share. */
#ifndef RUMOR_WORKER_CONTROL_INTERNAL_H
#define RUMOR_WORKER_CONTROL_INTERNAL_H

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>

#include "common/notes.h"
#include "proto/client.h"
#include "worker/control/control.h"
#include "worker/control/meter.h"
#include "worker/control/settings.h"

enum { RUMOR_ID_BYTES = 33, RUMOR_JOB_ID_BYTES = 128, RUMOR_NEED_BYTES = 160 };

typedef struct {
    uint32_t term;            /* the newest that this worker was given */
    uint32_t first_free_step; /* turns that are due before it are another's */
    uint32_t steps;           /* one more than the caller's step; 0 between two steps */
    int64_t ended_ms;         /* its last step */
    rumor_notes taken;        /* by anyone */
    rumor_notes done;         /* the same, as of the last step in which it took one */
    bool has_taken;           /* in this step */
    bool has_news;            /* which must not delay an epoch */
} rumor_turns;

struct rumor_control {
    /* Fixed once the thread runs. */
    const rumor_worker_options *options;
    rumor_settings settings;
    rumor_arena arena;
    rumor_seat seat;
    char job_id[RUMOR_JOB_ID_BYTES];
    const char *advertise;
    const char *host; /* as in rumor_contact */
    ProtobufCBinaryData link_secret;
    rumor_client *client; /* the control thread's */
    rumor_meter *meter;
    pthread_t thread;
    bool has_thread;

    atomic_bool stop_requested;
    atomic_bool joined_late;
    _Atomic uint32_t host_workers;
    _Atomic uint32_t host_index;
    _Atomic int64_t outside_since_ms; /* 0 while the training thread is in the library */

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t changed;
    uint32_t changes;
    char worker_id[RUMOR_ID_BYTES];
    rumor_arena layout_arena;
    Rumor__V1__Layout *layout; /* set once */

    Rumor__V1__Standing standing; /* its scalars; rumor_standing_build adds the rest */
    rumor_progress progress;
    Rumor__V1__Result result;
    Rumor__V1__Figures figures;
    char needs_lock_step[RUMOR_NEED_BYTES];
    char model_path[PATH_MAX];
    uint32_t failure_epoch;
    int32_t failure_peer;
    rumor_unreached unreached;
    rumor_error failure;
    rumor_error warning;

    bool has_news;      /* the coordinator should hear the standing now */
    bool flushes_meter; /* and the metrics with it */
    bool in_long_poll;
    bool leaving;
    bool has_left;
    bool was_removed; /* by a shrink */
    bool closing;

    uint32_t version;
    uint32_t epoch;
    bool epoch_is_broken;
    uint32_t mean_epoch;
    bool paused;
    bool leads;
    bool is_first;
    bool wants_save;
    uint32_t save_step;
    uint32_t rest;
    bool awaits_choice;
    bool sync_is_automatic;
    uint32_t traffic_pulse;
    double lr_scale;
    rumor_error verdict;
    bool is_refused; /* since the last answer */
    uint32_t refusals;
    int64_t answered_ms;
    rumor_error silence; /* the last call that got no answer */

    rumor_turns turns;
    rumor_notes notes;
    bool stop_is_stored;

    uint32_t assigned_epoch;
    rumor_arena assignment_arena;
    Rumor__V1__Assignment *assignment; /* until the training thread takes it */
};

/* With the mutex held. */

/* Wake whoever waits for a change. */
void rumor_control_announce(rumor_control *control);
/* The same, and cut the control thread's long poll short. */
void rumor_control_wake(rumor_control *control);
void rumor_control_note_failure(rumor_control *control, int32_t peer, const char *message);
/* Copies in `arena`, or NULL when memory runs out. */
Rumor__V1__Identity *rumor_identity_build(rumor_control *control, rumor_arena *arena);
Rumor__V1__Standing *rumor_standing_build(rumor_control *control, rumor_arena *arena);
/* The standing then points into the table. False when memory runs out. */
bool rumor_noting_list_own(const rumor_control *control, rumor_arena *arena,
                           Rumor__V1__Standing *standing);
void rumor_noting_obey(rumor_control *control, const Rumor__V1__Directive *directive);
void rumor_turns_obey(rumor_control *control, const Rumor__V1__Directive *directive);
/* One that no longer trains gives up its term, but not the turns of the step that it is in. */
void rumor_turns_follow_activity(rumor_control *control);
/* For a worker that was dropped, and keeps none. */
void rumor_turns_forfeit(rumor_control *control);

/* Without it. */

/* Leave the current epoch and abort its transfers. */
void rumor_control_drop_epoch(rumor_control *control);
double rumor_control_stalled_seconds(rumor_control *control);
int64_t rumor_control_call_timeout_ms(const rumor_control *control);
bool rumor_is_unanswered(rumor_status status);
/* Whether this is a refusal that a worker with state trains on through, as through silence: a
 * certificate may be renewed, and a database restored. If so it is counted. */
bool rumor_control_outlasts(rumor_control *control, rumor_status status);
/* Sleep before the next attempt, longer each time. False when the worker should stop trying. */
bool rumor_control_back_off(rumor_control *control, uint32_t *attempt);
/* The verdict for a job in this state: RUMOR_OK while it goes on. */
rumor_status rumor_job_verdict(const rumor_control *control, const char *state, const char *reason,
                               rumor_error *err);

/* Join under a new id; after the first time, for the same rank and declaring the same layout. */
rumor_status rumor_control_join(rumor_control *control, rumor_arena *arena,
                                Rumor__V1__JoinResponse **out, rumor_error *err);
void *rumor_control_run(void *argument);

#endif
