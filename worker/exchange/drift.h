/* Noticing that replicas which share gradients no longer have the same weights.
 *
 * No gradient undoes what a program does to its weights by itself: an edit in place, or another
 * optimizer's step. So the replicas compare fingerprints now and then, and at every step while
 * those differ. The comparison travels with the step's sums. */
#ifndef RUMOR_WORKER_EXCHANGE_DRIFT_H
#define RUMOR_WORKER_EXCHANGE_DRIFT_H

#include "worker/exchange/kit.h"

typedef struct rumor_drift rumor_drift;

/* What a team finds the highest of. One that has not measured bids the lowest. */
typedef struct {
    double hash;
    double negated;
} rumor_drift_bid;

/* It watches the tensors of `range`. Destroy *out after a failure too. */
rumor_status rumor_drift_create(const rumor_kit *kit, const rumor_range *range, rumor_drift **out,
                                rumor_error *err);
/* Accepts NULL. */
void rumor_drift_destroy(rumor_drift *drift);

/* Once before each step. It waits for the stream if this step compares. */
rumor_status rumor_drift_measure(rumor_drift *drift, void *stream, rumor_error *err);
rumor_drift_bid rumor_drift_place_bid(const rumor_drift *drift);
void rumor_drift_judge(rumor_drift *drift, const rumor_drift_bid *highest);
/* Whether the weights differed before this epoch's last step. It is the same for all members. */
bool rumor_drift_was_found(const rumor_drift *drift);

#endif
