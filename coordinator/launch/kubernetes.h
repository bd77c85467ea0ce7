/* Makes a namespace match the coordinator's jobs, one pass at a time.
 *
 * A pass starts from a list of what is there, and objects' names follow from their jobs' ids, so a
 * pass may be cut off anywhere or repeated. What it remembers only spares requests and events. */
#ifndef RUMOR_COORDINATOR_LAUNCH_KUBERNETES_H
#define RUMOR_COORDINATOR_LAUNCH_KUBERNETES_H

#include <stdbool.h>

#include "common/arena.h"
#include "coordinator/launch/kubernetes_api.h"
#include "coordinator/launch/kubernetes_manifest.h"

enum { RUMOR_MOST_LAUNCH_NOTES = 16 };

typedef enum {
    RUMOR_LAUNCH_LEAVE,  /* its state is not on disk yet */
    RUMOR_LAUNCH_RUN,    /* it has not ended */
    RUMOR_LAUNCH_FINISH, /* let its programs end, and then remove it */
    RUMOR_LAUNCH_HALT,   /* the same, but keep the pods for their logs */
    RUMOR_LAUNCH_REMOVE,
} rumor_launch_goal;

typedef struct {
    const char *kind;
    const char *message;
} rumor_launch_note;

typedef struct {
    rumor_manifest manifest;
    rumor_launch_goal goal;
    /* Workers. Unless it is 0, the Job must get down to this before it may grow again. */
    uint32_t shrunk_to;

    /* What the pass found. */
    rumor_launch_note *notes; /* events that the job has not had */
    size_t note_count;
    const char *failure; /* why no pod will ever run again, or NULL */
    const char *holdup;  /* why some pod does not run for now, or NULL */
    bool has_shrunk;
} rumor_launch;

typedef struct {
    rumor_arena arena; /* gets the notes */
    const char *coordinator_id;
    /* Every job with a `launch`. Any other Job with this coordinator's label is removed. */
    rumor_launch *launches;
    size_t count;
    bool is_busy; /* the next pass should come soon */
} rumor_launch_pass;

/* Zero but for `api` and `grants` at first. The owner closes `api`, and drops the reference to
 * `memory`. */
typedef struct {
    rumor_kube *api;
    const char *grants; /* as in kubernetes_grants.h */
    json_t *memory;     /* by object name */
    bool is_failing;
} rumor_launcher;

/* Blocks. One pass at a time, on any thread. */
void rumor_launcher_reconcile(rumor_launcher *launcher, rumor_launch_pass *pass);

#endif
