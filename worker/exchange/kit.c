#include "worker/exchange/kit.h"

#include <string.h>

#include "common/macros.h"
#include "common/placement.h"

static int find_model_axis(const Rumor__V1__GridSpec *grid)
{
    for (size_t axis = 0; axis < grid->n_axes; axis++) {
        if (grid->dims[axis] > 1 && strcmp(grid->axes[axis], "model") == 0) {
            return (int)axis;
        }
    }
    return -1;
}

rumor_status rumor_sync_read(const Rumor__V1__JobSpec *job, uint32_t rank, rumor_sync *out,
                             rumor_error *err)
{
    const Rumor__V1__SyncSpec *spec = job->sync;
    *out = (rumor_sync){
        .every = spec->every,
        .fragments = RUMOR_MAX(spec->fragments, 1),
        .staleness = spec->staleness,
        .is_sharded = rumor_shard_count(job->grid) > 1,
        .model_axis = find_model_axis(job->grid),
        .counts_replicated = rumor_axis_index(job->grid, "model", rank) == 0,
    };
    RUMOR_TRY(rumor_traits_find(spec->algorithm, &out->traits, err));
    out->shares_gradients = out->traits->lock_step || spec->group->size > 1;
    out->needs_peers = out->shares_gradients || out->is_sharded;
    if (spec->outer) {
        out->outer_every = spec->outer->every;
        out->shares_anchor = strcmp(spec->outer->kind, "local") != 0;
        out->outer = (rumor_outer){.nesterov = strcmp(spec->outer->kind, "slowmo") != 0,
                                   .momentum = spec->outer->momentum,
                                   .lr = spec->outer->lr};
    }
    return rumor_wire_find(spec->wire, &out->wire, err);
}
