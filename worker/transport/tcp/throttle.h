/* How many background bytes a receiver lets be on their way: enough to fill the route, and so few
 * that the step's bytes find no long queue at its narrowest point. No I/O and no clock.
 *
 * It times how long the granted bytes take to come, and aims for a little above the least such
 * time. Nothing is granted that no posted receive has room for, so the connection can always be
 * read to its end, and a notice on it is never stuck. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_THROTTLE_H
#define RUMOR_WORKER_TRANSPORT_TCP_THROTTLE_H

#include <stdbool.h>
#include <stdint.h>

/* Zero is a new connection's. Only throttle.c looks inside. */
typedef struct {
    uint64_t granted;
    uint64_t growth; /* above the least that may be on its way */
    double least_seconds;
    struct {
        double bytes; /* in which the older count less */
        uint64_t arrived;
        double at_seconds;
    } recent;
    struct {
        uint64_t end, bytes; /* `bytes` is 0 while none is timed */
        double since_seconds;
    } timed;
} rumor_throttle;

/* The counts below begin at 0 again. What it has learnt stays. */
void rumor_throttle_restart(rumor_throttle *throttle);

/* How much more is worth granting now, of `posted` bytes of which `arrived` have come. Up to
 * `earned` it does so despite a delay, which is then the step's own doing, but only what would
 * take a moment at the pace at which bytes have been coming. */
uint64_t rumor_throttle_room(const rumor_throttle *throttle, uint64_t posted, uint64_t arrived,
                             uint64_t earned);
uint64_t rumor_throttle_granted(const rumor_throttle *throttle);
void rumor_throttle_grant(rumor_throttle *throttle, uint64_t more, uint64_t arrived,
                          double now_seconds);
/* The kernel's, or 0. Its own first times may include the queues of other connections, and it would
 * then take more than its share for good. */
void rumor_throttle_note_round_trip(rumor_throttle *throttle, double seconds);
void rumor_throttle_note_arrival(rumor_throttle *throttle, uint64_t arrived, bool is_two_way,
                                 double now_seconds);

#endif
