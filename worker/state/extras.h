/* The state that the caller's hooks give and take as bytes. */
#ifndef RUMOR_WORKER_STATE_EXTRAS_H
#define RUMOR_WORKER_STATE_EXTRAS_H

#include "worker/state/spool.h"
#include "worker/state/state.h"

/* One without a name is absent. */
typedef struct {
    rumor_blob own;
    rumor_blob extra;
} rumor_extras;

/* They are valid until a hook is called again, or `own_copy` is closed, which it must be after a
 * failure too. A hook may bind tensors anew. */
rumor_status rumor_extras_fetch(const rumor_state *state, rumor_spool *own_copy, rumor_extras *out,
                                rumor_error *err);
/* Give the hooks what another worker had at `step`, once its tensors are in place. */
rumor_status rumor_extras_give(const rumor_state *state, const rumor_extras *extras, uint32_t step,
                               rumor_error *err);

/* What a copy says of a state besides its pieces. The extras' bytes follow it, `own` first. */
typedef struct {
    uint64_t own_size;
    uint64_t extra_size;
    uint32_t has_own;
    uint32_t has_extra;
    uint32_t listens;
    rumor_progress progress;
    double weight;
    rumor_stretch stretch;
} rumor_offer;

rumor_offer rumor_offer_make(const rumor_state *state, const rumor_extras *extras);
/* Open a spool for the bytes that follow it. */
rumor_status rumor_offer_make_room(const rumor_offer *offer, rumor_spool *spool, rumor_error *err);
/* Take up another worker's state, once its tensors are in place. */
rumor_status rumor_offer_accept(rumor_state *state, const rumor_offer *offer, rumor_spool *spool,
                                rumor_error *err);

#endif
