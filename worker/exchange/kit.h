/* What every part of a worker that has joined works with. It is borrowed, and never changes. */
#ifndef RUMOR_WORKER_EXCHANGE_KIT_H
#define RUMOR_WORKER_EXCHANGE_KIT_H

#include "common/methods.h"
#include "common/wires.h"
#include "worker/channel/channel.h"
#include "worker/exchange/guard.h"
#include "worker/optim/engine.h"

/* The job's `sync`, as it applies to one rank. */
typedef struct {
    const rumor_traits *traits;
    const rumor_wire *wire;
    uint32_t every;
    uint32_t fragments; /* of a round of gossip */
    uint32_t staleness;
    uint32_t outer_every; /* 0: no outer steps */
    rumor_outer outer;
    bool shares_anchor;     /* all nodes hold the same outer state */
    bool shares_gradients;  /* with other replicas, at every step */
    bool is_sharded;        /* a replica has several ranks */
    bool needs_peers;       /* for either reason, no step can be taken alone */
    int model_axis;         /* its place in the grid, or -1 unless it has several ranks */
    bool counts_replicated; /* this rank counts its stage's replicated tensors in norms */
} rumor_sync;

/* `job` is normalised. */
rumor_status rumor_sync_read(const Rumor__V1__JobSpec *job, uint32_t rank, rumor_sync *out,
                             rumor_error *err);

typedef struct {
    const rumor_sync *sync;
    const rumor_hooks *hooks;
    rumor_channel *channel;
    rumor_optimizer *optimizer;
    const rumor_engine_layout *layout;
    rumor_device *device;
    rumor_guard *guard;
    struct rumor_donor *donor; /* see worker/feed/donor.h; may be NULL below the session */
    /* Room for gradients or a mean, whichever is being reduced. Where only the final mean is, the
     * exchange keeps its first boxes here until then. */
    float *flat;
} rumor_kit;

static inline rumor_reduce_part rumor_kit_flat_part(const rumor_kit *kit, const rumor_range *range)
{
    return (rumor_reduce_part){RUMOR_SUM_FLOATS, kit->flat + range->begin, range->count};
}

#endif
