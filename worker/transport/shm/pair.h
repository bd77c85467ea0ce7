/* Shared memory with one peer, for one epoch. Memory is never used again in a later one, so a peer
 * that wakes from a freeze cannot take new bytes for old. */
#ifndef RUMOR_WORKER_TRANSPORT_SHM_PAIR_H
#define RUMOR_WORKER_TRANSPORT_SHM_PAIR_H

#include "worker/transport/transport.h"

typedef struct rumor_pair rumor_pair;

typedef enum {
    RUMOR_PAIR_AGREEING,
    /* Both ends come to the same one of these. */
    RUMOR_PAIR_SHARING,
    RUMOR_PAIR_REFUSED,
} rumor_pair_phase;

/* Begins to agree, by signals. `peers` is how many pairs this worker has. NULL without memory. */
rumor_pair *rumor_pair_create(rumor_poller *poller, const rumor_transport_epoch *epoch, size_t slot,
                              size_t peers);
/* The base must have forgotten its signals. Accepts NULL. */
void rumor_pair_destroy(rumor_pair *pair);

rumor_pair_phase rumor_pair_get_phase(const rumor_pair *pair);
/* Go on agreeing, or do as rumor_duct_pump. */
rumor_status rumor_pair_advance(rumor_pair *pair, rumor_error *err);
/* As rumor_duct_may_sleep. */
bool rumor_pair_may_sleep(rumor_pair *pair);

/* These two are for one that is sharing. */
void rumor_pair_start(rumor_pair *pair, rumor_operation *operation);
double rumor_pair_bytes_per_second(const rumor_pair *pair);

#endif
