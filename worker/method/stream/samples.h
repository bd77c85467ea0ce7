/* What a few values of a change tell about all of it. It works on host memory.
 *
 * A *leap* is a change that no optimizer made, as when a script loads other weights. The outer
 * momentum would carry the model as far again, so a flight with a leap lands without it. */
#ifndef RUMOR_WORKER_METHOD_STREAM_SAMPLES_H
#define RUMOR_WORKER_METHOD_STREAM_SAMPLES_H

#include "worker/method/stream/cut.h"

enum { RUMOR_SAMPLE_VALUES = RUMOR_FLAT_ALIGNMENT, RUMOR_ANCHOR_SAMPLES = 16 };

typedef struct {
    float of[RUMOR_ANCHOR_SAMPLES][RUMOR_SAMPLE_VALUES];
} rumor_anchor_samples;

/* Queue their copies from the device, for a flight's offer. */
rumor_status rumor_samples_take(const rumor_kit *kit, const rumor_cut *cut, uint32_t flight,
                                rumor_anchor_samples *out, void *stream, rumor_error *err);

/* Of a node's changes in one fragment. Zeroed at first. Sizes are root mean squares. */
typedef struct {
    bool is_known;
    bool was_leap;
    double last_size;
    double peak_size;
} rumor_change_history;

/* Add the change in `box` to its fragment's history, and say whether it has a leap. */
bool rumor_samples_find_leap(const rumor_cut *cut, uint32_t flight, const char *box,
                             const rumor_anchor_samples *anchor, rumor_change_history *history);

/* Fading sums of squares. Zeroed at first. */
typedef struct {
    double gaps; /* between a node's changes and the means */
    double anchors;
} rumor_spread;

void rumor_spread_add(rumor_spread *spread, const rumor_cut *cut, uint32_t flight, const char *own,
                      const char *mean, const rumor_anchor_samples *anchor);
/* The distance to a typical peer, relative to the weights. */
double rumor_spread_disagreement(const rumor_spread *spread, uint32_t nodes);

#endif
