/* One node's part in the transfers of a flight, and the sum of the slice that it owns. It works on
 * host memory and never waits.
 *
 * Each node sends each other, in this order: a header, its change in the other's slice, the first
 * node its window of buffers, and the mean of its own slice. A node without a change sends zeros,
 * so every size is known beforehand, and no byte has to wait for its receive to be posted. */
#ifndef RUMOR_WORKER_METHOD_STREAM_OWNER_H
#define RUMOR_WORKER_METHOD_STREAM_OWNER_H

#include "worker/method/stream/cut.h"

typedef struct {
    uint32_t has_change;
    uint32_t has_leap;
    uint32_t is_idle;
    uint32_t step;      /* at which the change was taken */
    uint32_t landed;    /* the flights that the sender has applied */
    float weight;       /* the share of the job's steps that it takes */
    float step_seconds; /* of its own work */
    rumor_magnitude magnitude;
} rumor_flight_header;

/* What a flight's headers add up to. It is the same on every node. */
typedef struct {
    bool is_last;    /* every node is idle, and there is nothing to apply */
    bool is_spoiled; /* a node's weights have run away, so nothing may be applied */
    bool has_window;
    bool has_leap;
    uint32_t highest_step;
    uint32_t least_landed;
    rumor_guard_bid bid;
} rumor_flight_outcome;

typedef struct {
    uint32_t number;
    rumor_flight_header header; /* this node's */
    rumor_flight_outcome outcome;
    char *mean; /* a box, and the first node's window */
    /* When these are done, the mean is whole and the link needs none of the flight's memory. */
    rumor_ticket tickets[2 + RUMOR_MOST_STRIPS];
    uint32_t ticket_count;
} rumor_flight;

/* Whether the mean has the change that came with this header. */
bool rumor_flight_counts(const rumor_flight_header *header);

typedef struct rumor_owner rumor_owner;

/* For the channel's epoch. NULL when memory runs out. */
rumor_owner *rumor_owner_create(const rumor_cut *cut, const rumor_channel *channel);
/* Accepts NULL. The link must have let go of its memory. */
void rumor_owner_destroy(rumor_owner *owner);

/* The stages of a flight, in order. The next may be expected once every strip has been summed. */

rumor_status rumor_owner_expect(rumor_owner *owner, rumor_flight *flight, rumor_error *err);
/* The shortest step among the nodes whose changes have been announced so far, or infinity. */
double rumor_owner_listen(const rumor_owner *owner);
/* `change` is a box with its window, or NULL. */
rumor_status rumor_owner_send(rumor_owner *owner, rumor_flight *flight, char *change,
                              rumor_error *err);
/* Once every node's is done, the flight can be judged. */
rumor_ticket rumor_owner_header_ticket(const rumor_owner *owner, uint32_t node);
void rumor_owner_judge(rumor_owner *owner, rumor_flight *flight);
/* Once one's ticket is done, it can be summed and sent to all. */
uint32_t rumor_owner_count_strips(const rumor_owner *owner);
rumor_ticket rumor_owner_strip_ticket(const rumor_owner *owner, uint32_t strip);
rumor_status rumor_owner_sum(rumor_owner *owner, rumor_flight *flight, uint32_t strip,
                             rumor_error *err);

#endif
