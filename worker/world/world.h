/* A world as the session sees it. Every worker has one, which follows where its program is, and
 * talks to nobody until the program opens it. */
#ifndef RUMOR_WORKER_WORLD_WORLD_H
#define RUMOR_WORKER_WORLD_WORLD_H

#include "worker/control/control.h"

/* Called again and again while a meeting waits for a worker that is waiting for this one. */
typedef rumor_status rumor_world_serve(rumor_worker *worker, rumor_error *err);

/* NULL when memory runs out. */
rumor_world *rumor_world_create(rumor_control *control, const rumor_worker_options *options,
                                rumor_world_serve *serve, rumor_worker *worker);
rumor_status rumor_world_start(rumor_world *world, rumor_error *err);
/* Before the control thread is closed. It lives on if it is open. Accepts NULL. */
void rumor_world_detach(rumor_world *world);

typedef enum {
    RUMOR_WORLD_ASKS_FOR_STEP,
    RUMOR_WORLD_CATCHES_UP,
    RUMOR_WORLD_IS_READY,
    RUMOR_WORLD_BEGINS_STEP,
    RUMOR_WORLD_WARMS_UP,
    RUMOR_WORLD_UPDATES,
    RUMOR_WORLD_GOES_AWAY,
    RUMOR_WORLD_FINISHES,
    RUMOR_WORLD_HAS_FINISHED,
    RUMOR_WORLD_HAS_LEFT,
} rumor_world_event;

typedef struct {
    uint32_t number;
    uint32_t epoch;
    bool in_lock_step;
    bool needs_peers;
} rumor_world_step;

void rumor_world_follow(rumor_world *world, rumor_world_event event, rumor_world_step step);

#endif
