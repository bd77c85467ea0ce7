/* Keeping weights that have gone bad out of other workers' models: those that are not finite, and
 * those that have run away.
 *
 * A worker has run away if its weights are a hundred times as large as they were a moment ago, and
 * as a peer's. Either alone is common: a model that starts at zero jumps, and one that has not
 * trained stays small. So the smallest model is never given up.
 *
 * A call that finds this worker's weights bad notes the fault and returns RUMOR_INTERRUPTED. */
#ifndef RUMOR_WORKER_EXCHANGE_GUARD_H
#define RUMOR_WORKER_EXCHANGE_GUARD_H

#include "worker/channel/channel.h"
#include "worker/optim/engine.h"

typedef struct rumor_guard rumor_guard;

typedef struct {
    float now;         /* see rumor_engine_read_magnitude */
    float usual;       /* follows it, as fast as peers vouch for it; 0 before the first epoch */
    uint32_t abstains; /* see rumor_guard_abstain */
} rumor_magnitude;

bool rumor_magnitude_has_run_away(rumor_magnitude own, rumor_magnitude peers);

/* What a team finds the highest of. */
typedef struct {
    double suspect; /* the magnitude of weights that have jumped, else 0 */
    double negated; /* magnitude */
} rumor_guard_bid;

/* NULL when memory runs out. */
rumor_guard *rumor_guard_create(rumor_arena *arena, rumor_channel *channel,
                                rumor_optimizer *optimizer);

/* What is wrong, in words that follow "the weights"; NULL if nothing is. */
const char *rumor_guard_fault(const rumor_guard *guard);
/* Once the bad weights have been given up. */
void rumor_guard_forget_fault(rumor_guard *guard);

/* Wait for the stream, and measure the weights. */
rumor_status rumor_guard_measure(rumor_guard *guard, void *stream, rumor_error *err);
/* Without waiting, so a GPU's bad weights may be noticed a few steps late. */
rumor_status rumor_guard_glance(rumor_guard *guard, void *stream, rumor_engine_stats *stats,
                                rumor_error *err);
/* As last measured or settled. */
rumor_magnitude rumor_guard_magnitude(const rumor_guard *guard);
/* Whether the weights had just jumped then. */
bool rumor_guard_is_suspect(const rumor_guard *guard);
/* Before the first exchange: what its peers say is usual. */
void rumor_guard_begin(rumor_guard *guard, float usual);
/* These weights will never be trained, so they say nothing about how large a peer's may be. */
void rumor_guard_abstain(rumor_guard *guard);
/* As an epoch begins. A node that has lost its last peer is judged by its own past alone. */
rumor_status rumor_guard_note_company(rumor_guard *guard, bool has_peers, void *stream,
                                      rumor_error *err);
/* The weights have been replaced, so that past is not theirs. */
void rumor_guard_forget_company(rumor_guard *guard);
/* After an exchange of weights of this magnitude. What is usual at most doubles, unless `of_all`
 * is the highest bid of every node. */
void rumor_guard_settle(rumor_guard *guard, float magnitude, const rumor_guard_bid *of_all);

/* With the magnitude of a snapshot that a peer has sent. */
rumor_status rumor_guard_compare(rumor_guard *guard, rumor_magnitude own, rumor_magnitude peers,
                                 rumor_error *err);

/* A part for the collective that shares weights of this magnitude, or what came of them. */
rumor_reduce_part rumor_guard_place_bid(rumor_magnitude own, rumor_guard_bid *bid);
/* After it and before its result is used. RUMOR_INTERRUPTED if any member has run away. */
rumor_status rumor_guard_judge(rumor_guard *guard, rumor_magnitude own,
                               const rumor_guard_bid *highest, rumor_error *err);

#endif
