/* Gradients that several ranks share: in lock step, in a group, and for replicated tensors. */
#ifndef RUMOR_WORKER_EXCHANGE_GRADIENTS_H
#define RUMOR_WORKER_EXCHANGE_GRADIENTS_H

#include "worker/exchange/buffers.h"

typedef struct rumor_gradients rumor_gradients;

/* Whether this rank shares any, and so needs `flat` in every step. */
bool rumor_gradients_are_shared(const rumor_kit *kit);

/* The ranks that hold the same replicated tensors as this one; NULL if it has none. */
const Rumor__V1__Team *rumor_gradients_replicators(const rumor_kit *kit);

/* Destroy *out after a failure too. */
rumor_status rumor_gradients_create(const rumor_kit *kit, rumor_buffers *buffers,
                                    rumor_gradients **out, rumor_error *err);
/* Accepts NULL. The link must have let go of its memory. */
void rumor_gradients_destroy(rumor_gradients *gradients);

/* Before a step: make equal, among those who share gradients, what no gradient does, and weights
 * that have drifted. It does nothing when repeated. */
rumor_status rumor_gradients_align(rumor_gradients *gradients, void *stream, rumor_error *err);

/* Whether announcements let any travel before the step. */
bool rumor_gradients_overlap(const rumor_gradients *gradients);
/* See rumor_worker_announce. If it returns true, call the second, which never waits. */
bool rumor_gradients_announce(rumor_gradients *gradients, uint32_t tensor, void *gradient);
rumor_status rumor_gradients_advance(rumor_gradients *gradients, void *stream, rumor_error *err);
/* Before a collective of the caller's own within a step, on every replica. */
rumor_status rumor_gradients_make_way(rumor_gradients *gradients, void *stream, rumor_error *err);

/* Sum the gradients over whoever shares them, and point `update` at the result, their rate and
 * their substep. A caller that has finished adds none. `training` gets how many of those replicas
 * have not, and `accord` becomes theirs. */
rumor_status rumor_gradients_reduce(rumor_gradients *gradients, bool has_finished, void *stream,
                                    rumor_update *update, uint32_t *training, rumor_accord *accord,
                                    rumor_error *err);

/* Sums as they arrived. Those in `flat` are rumor_codec_unpack_sum of the box with this weight. */
typedef struct {
    const rumor_wire *wire;
    const void *box; /* on the device, and starting with the range */
    float weight;    /* 1 on the first wire, whose box is a part of `flat` */
} rumor_reduced;

/* The smallest exact form of the last sums, for a range within one section. It holds until the
 * next announcement, collective of the caller's, step or epoch. */
rumor_reduced rumor_gradients_reduced(const rumor_gradients *gradients, const rumor_range *range);

#endif
