/* The trainable weights as the final mean reads them: where they lie, a chunk at a time. */
#ifndef RUMOR_WORKER_RECOVERY_WEIGHTS_H
#define RUMOR_WORKER_RECOVERY_WEIGHTS_H

#include "worker/exchange/kit.h"

/* Private. */
typedef struct {
    const rumor_kit *kit;
    size_t chunk_count;
    double *raw; /* a chunk of any type */
    float *own;
    float *mean;
    size_t *entries; /* for each tensor, the state's entry with its most exact values */
} rumor_weights;

rumor_status rumor_weights_open(rumor_weights *weights, const rumor_kit *kit, rumor_arena *arena,
                                rumor_error *err);

/* In whole numbers that a reduction of doubles keeps. */
typedef struct {
    double low, high;
} rumor_weights_hash;

/* Of those that all replicas share. */
rumor_status rumor_weights_hash_shared(rumor_weights *weights, rumor_weights_hash *hash,
                                       void *stream, rumor_error *err);

/* Move `flat` that fraction of the way to them. Where they are equal it keeps its bits. */
rumor_status rumor_weights_blend(rumor_weights *weights, double fraction, void *stream,
                                 rumor_error *err);

typedef struct {
    double distance; /* from the weights to the mean */
    double mean;
} rumor_square_norms;

/* Turn the sums of those in `flat` into means, and add up this rank's share of the norms. */
rumor_status rumor_weights_divide_sum(rumor_weights *weights, double total_weight,
                                      rumor_square_norms *norms, void *stream, rumor_error *err);

#endif
