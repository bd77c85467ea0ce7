/* The thread that takes one epoch's flights through their stages, one after another, so that a
 * node owns its slices whatever its training thread is doing.
 *
 * The training thread *offers* it changes. When others have begun a flight and no offer comes
 * within one of their steps, it goes without. It keeps each mean until all nodes have applied it.
 *
 * These calls are for the training thread. */
#ifndef RUMOR_WORKER_METHOD_STREAM_COURIER_H
#define RUMOR_WORKER_METHOD_STREAM_COURIER_H

#include "worker/method/stream/owner.h"
#include "worker/method/stream/samples.h"

enum {
    /* How many flights a node may have yet to apply, before the others wait for it. */
    RUMOR_MOST_LAG = 24,
    /* Room for those that are kept, and as many that are offered ahead. */
    RUMOR_FLIGHT_SLOTS = 64,
};

/* A change on its way into a flight. It is pinned, since the device fills it in. */
typedef struct rumor_offer {
    struct rumor_offer *next_spare;
    rumor_ticket ticket; /* done when the device has */
    rumor_magnitude magnitude;
    uint32_t step;
    uint32_t steps_taken; /* by this worker */
    rumor_anchor_samples anchor;
    /* The fragment's, to which the courier adds this change. It counts once that has landed. */
    rumor_change_history history;
    _Alignas(16) char box[];
} rumor_offer;

/* How the node's training goes. */
typedef struct {
    bool is_idle;
    double weight;
    double step_seconds;
    rumor_magnitude magnitude;
} rumor_pace;

typedef struct {
    const rumor_cut *cut;
    rumor_channel *channel;
    uint32_t first_flight;
    uint32_t most_lag;
    bool is_patient; /* it never goes without an offer, unless the node is idle */
    rumor_pace pace;
    bool finds_leaps;
} rumor_courier_options;

typedef struct rumor_courier rumor_courier;

rumor_status rumor_courier_start(const rumor_courier_options *options, rumor_courier **out,
                                 rumor_error *err);
/* Both accept NULL. The flights outlast the thread, and the link must have let go of them before
 * they are destroyed. */
void rumor_courier_stop(rumor_courier *courier);
void rumor_courier_destroy(rumor_courier *courier);

/* At the end of each step, or of an idle node's round. */
void rumor_courier_tell(rumor_courier *courier, rumor_pace pace);

/* The first flight that has neither gone nor been promised an offer. False if `most_waiting` offers
 * have not gone yet, or if `is_free` refuses it. Otherwise an offer for it must follow. */
bool rumor_courier_promise(rumor_courier *courier, uint32_t most_waiting,
                           bool (*is_free)(const void *context, uint32_t number),
                           const void *context, uint32_t *number);
/* It is borrowed until that flight has arrived. */
void rumor_courier_offer(rumor_courier *courier, uint32_t number, rumor_offer *offer);

/* *out is the flight if it has arrived, and else NULL, unless it `waits`. One that is the last or
 * is spoiled arrives with its outcome alone, and none follows it. */
rumor_status rumor_courier_collect(rumor_courier *courier, uint32_t number, bool waits,
                                   const rumor_flight **out, rumor_error *err);
/* The flights before this one have been applied. */
void rumor_courier_note_landed(rumor_courier *courier, uint32_t landed);
/* The highest step of any change that has been announced. */
uint32_t rumor_courier_heard_step(rumor_courier *courier);

/* Once it has stopped: a flight in which this node took part and which is still kept, or NULL. */
rumor_flight *rumor_courier_find(rumor_courier *courier, uint32_t number);

#endif
