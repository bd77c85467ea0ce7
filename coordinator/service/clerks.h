/* Threads that do slow work beside the coordinator's loop, and hand the results back to it. */
#ifndef RUMOR_COORDINATOR_SERVICE_CLERKS_H
#define RUMOR_COORDINATOR_SERVICE_CLERKS_H

#include <stddef.h>
#include <sys/queue.h>

#include "common/error.h"

/* Each clerk is one thread that takes its tasks in order, so that one kind of slow work never
 * delays another. */
typedef enum {
    RUMOR_CLERK_STORE,  /* every use of the database */
    RUMOR_CLERK_PLAN,   /* checking and planning new jobs */
    RUMOR_CLERK_REPLAN, /* planning jobs that exist */
    RUMOR_CLERK_GRAPH,  /* describing schedules */
    RUMOR_CLERK_BODIES, /* large request and response bodies */
    RUMOR_CLERK_LAUNCH, /* requests to Kubernetes */
    RUMOR_CLERK_COUNT,
} rumor_clerk;

typedef struct rumor_task {
    void (*work)(void *context); /* on the clerk's thread */
    void (*done)(void *context); /* then on the loop; it may free or submit the task */
    void *context;
    STAILQ_ENTRY(rumor_task) link;
} rumor_task;

typedef struct rumor_clerks rumor_clerks;

rumor_status rumor_clerks_create(rumor_clerks **out, rumor_error *err);
/* No task may be pending. Accepts NULL. */
void rumor_clerks_destroy(rumor_clerks *clerks);

/* Readable when rumor_clerks_collect has something to do, or after rumor_clerks_wake. */
int rumor_clerks_fd(const rumor_clerks *clerks);
/* The only call that is not the loop's: any thread may make it. */
void rumor_clerks_wake(rumor_clerks *clerks);

void rumor_clerks_submit(rumor_clerks *clerks, rumor_clerk clerk, rumor_task *task);
/* Run `done` of the tasks that have finished. */
void rumor_clerks_collect(rumor_clerks *clerks);
/* Tasks submitted and not yet collected. */
size_t rumor_clerks_pending(const rumor_clerks *clerks);

#endif
