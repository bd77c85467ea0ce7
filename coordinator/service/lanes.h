/* Threads that do slow work beside the coordinator's loop, and hand the results back to it. */
#ifndef RUMOR_COORDINATOR_SERVICE_LANES_H
#define RUMOR_COORDINATOR_SERVICE_LANES_H

#include <stddef.h>
#include <sys/queue.h>

#include "common/error.h"

/* Each lane is one thread that takes its tasks in order, so that one kind of slow work never
 * delays another. */
typedef enum {
    RUMOR_LANE_STORE,  /* every use of the database */
    RUMOR_LANE_PLAN,   /* checking and planning new jobs */
    RUMOR_LANE_REPLAN, /* planning jobs that exist */
    RUMOR_LANE_GRAPH,  /* describing schedules */
    RUMOR_LANE_CODEC,  /* large request and response bodies */
    RUMOR_LANE_LAUNCH, /* requests to Kubernetes */
    RUMOR_LANE_COUNT,
} rumor_lane;

typedef struct rumor_task {
    void (*work)(void *context); /* on the lane */
    void (*done)(void *context); /* then on the loop; it may free or submit the task */
    void *context;
    STAILQ_ENTRY(rumor_task) link;
} rumor_task;

typedef struct rumor_lanes rumor_lanes;

rumor_status rumor_lanes_create(rumor_lanes **out, rumor_error *err);
/* No task may be pending. Accepts NULL. */
void rumor_lanes_destroy(rumor_lanes *lanes);

/* Readable when rumor_lanes_collect has something to do, or after rumor_lanes_wake. */
int rumor_lanes_fd(const rumor_lanes *lanes);
/* The only call that is not the loop's: any thread may make it. */
void rumor_lanes_wake(rumor_lanes *lanes);

void rumor_lanes_submit(rumor_lanes *lanes, rumor_lane lane, rumor_task *task);
/* Run `done` of the tasks that have finished. */
void rumor_lanes_collect(rumor_lanes *lanes);
/* Tasks submitted and not yet collected. */
size_t rumor_lanes_pending(const rumor_lanes *lanes);

#endif
