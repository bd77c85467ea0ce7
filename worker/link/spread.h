/* The bitwise OR of a few bytes over the group, by a transport's signals. */
#ifndef RUMOR_WORKER_LINK_SPREAD_H
#define RUMOR_WORKER_LINK_SPREAD_H

#include "worker/link/roster.h"

typedef struct {
    const rumor_roster *roster;
    rumor_start *signal;
    void *transport_state;
    size_t bytes;
    uint8_t value[RUMOR_BOOTSTRAP_BYTES]; /* this member's, and in the end the group's */

    /* Zero at first. */
    size_t rounds; /* begun */
    uint8_t heard[RUMOR_BOOTSTRAP_BYTES];
    rumor_operation receive, send;
    bool done;
} rumor_spread;

/* Begin the first round, or the next if the last one has ended. Sets `moved` if so. */
rumor_status rumor_spread_advance(rumor_spread *spread, bool *moved, rumor_error *err);

#endif
