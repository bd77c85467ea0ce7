/* What the parts of `stream` on the training thread share.
 *
 * Of a group's ranks only the first, its *speaker*, has a courier. It hands the others each mean,
 * so that the group as one decides what has arrived. */
#ifndef RUMOR_WORKER_METHOD_STREAM_INTERNAL_H
#define RUMOR_WORKER_METHOD_STREAM_INTERNAL_H

#include "worker/method/method.h"
#include "worker/method/stream/courier.h"

/* Enough to keep the links busy between two steps. More would only queue, and land later. */
enum { RUMOR_MOST_IN_FLIGHT = 3 };

typedef struct {
    rumor_arena arena;
    rumor_cut cut;
    /* A mean and this node's change, side by side on the device. NULL where passes can use the
     * host's boxes. */
    char *boxes;

    /* The epoch whose flights this rank may still apply, or 0. */
    uint32_t epoch;
    rumor_courier *courier;
    uint32_t arrived; /* the first flight whose mean is not known to be whole */
    /* By flight, until it has landed. */
    rumor_offer *offers[RUMOR_FLIGHT_SLOTS];
    uint32_t offer_count;
    rumor_offer *spare_offers;
    rumor_change_history *histories; /* for each fragment */
    rumor_spread spread;

    /* Each pair is of the last two steps. */
    uint32_t steps_taken;
    uint32_t advances[2]; /* of the job's step */
    double work_seconds[2];
    double mean_advance;
    double left_seconds; /* when the caller's own work began */
} rumor_stream;

static inline bool rumor_stream_speaks(const rumor_turn *turn)
{
    return rumor_channel_assignment(turn->kit->channel)->group->index == 0;
}

static inline uint32_t rumor_stream_landed(const rumor_turn *turn)
{
    return rumor_channel_progress(turn->kit->channel).outer_steps;
}

/* offers.c */

/* Offer this node's change in up to `count` fragments, once the weights have been probed. */
rumor_status rumor_stream_offer(rumor_turn *turn, uint32_t count, bool is_patient,
                                rumor_error *err);
/* The flight's offer, if it has one, is no longer needed. */
void rumor_stream_take_back(rumor_stream *self, uint32_t number);
/* Take all back, and free them. */
void rumor_stream_free_offers(rumor_turn *turn);

/* landing.c */

/* What a speaker tells its group of some flights in a row: numbers with one bit for each. */
typedef struct {
    double own; /* it has this node's change */
    double leap;
} rumor_flight_bits;

void rumor_flight_bits_add(rumor_flight_bits *bits, uint32_t index, const rumor_flight *flight);

typedef struct {
    bool has_own;
    bool has_leap;
} rumor_flight_marks;

rumor_flight_marks rumor_flight_bits_read(const rumor_flight_bits *bits, uint32_t index);

/* Commit a flight and apply it, if it is this rank's next and `takes`. All of a group call it
 * together, and `flight` is NULL but on its speaker. */
rumor_status rumor_stream_land(rumor_turn *turn, uint32_t number, const rumor_flight *flight,
                               rumor_flight_marks marks, bool takes, rumor_error *err);
/* Land what has arrived, having waited for the flights before `due`, which only a speaker need
 * know. `heard_step` gets the highest step that other nodes have told of. */
rumor_status rumor_stream_land_arrivals(rumor_turn *turn, uint32_t due, uint32_t *heard_step,
                                        rumor_error *err);

/* catching_up.c */

/* On entering an epoch: land the last one's flights that any node has landed. */
rumor_status rumor_stream_catch_up(rumor_turn *turn, rumor_error *err);

#endif
