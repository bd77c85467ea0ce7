#include "common/placement.h"

#include <string.h>

struct axis_span {
    uint32_t size;
    uint32_t stride;
};

static struct axis_span find_axis(const Rumor__V1__GridSpec *grid, const char *name)
{
    uint32_t stride = 1;
    for (size_t i = grid->n_axes; i-- > 0;) {
        if (strcmp(grid->axes[i], name) == 0) {
            return (struct axis_span){grid->dims[i], stride};
        }
        stride *= grid->dims[i];
    }
    return (struct axis_span){1, stride};
}

uint32_t rumor_axis_size(const Rumor__V1__GridSpec *grid, const char *axis)
{
    return find_axis(grid, axis).size;
}

uint32_t rumor_axis_index(const Rumor__V1__GridSpec *grid, const char *axis, uint32_t rank)
{
    struct axis_span found = find_axis(grid, axis);
    return rank / found.stride % found.size;
}

uint32_t rumor_axis_move(const Rumor__V1__GridSpec *grid, const char *axis, uint32_t rank,
                         uint32_t index)
{
    return rank + (index - rumor_axis_index(grid, axis, rank)) * find_axis(grid, axis).stride;
}

uint32_t rumor_shard_count(const Rumor__V1__GridSpec *grid)
{
    uint32_t ranks = 1;
    for (size_t i = 0; i < grid->n_dims; i++) {
        ranks *= grid->dims[i];
    }
    return ranks / rumor_axis_size(grid, "data");
}

uint32_t rumor_shard_of(const Rumor__V1__GridSpec *grid, uint32_t rank)
{
    struct axis_span data = find_axis(grid, "data");
    return rank / data.stride / data.size * data.stride + rank % data.stride;
}

uint32_t rumor_rank_at(const Rumor__V1__GridSpec *grid, uint32_t replica, uint32_t shard)
{
    struct axis_span data = find_axis(grid, "data");
    return (shard / data.stride * data.size + replica) * data.stride + shard % data.stride;
}

uint32_t rumor_group_of(const Rumor__V1__GroupSpec *spec, uint32_t replica)
{
    return replica % spec->stride + spec->stride * (replica / spec->stride / spec->size);
}

uint32_t rumor_group_place(const Rumor__V1__GroupSpec *spec, uint32_t replica)
{
    return replica / spec->stride % spec->size;
}

uint32_t rumor_group_replica(const Rumor__V1__GroupSpec *spec, uint32_t group, uint32_t place)
{
    return (group / spec->stride * spec->size + place) * spec->stride + group % spec->stride;
}

bool rumor_sync_shares_anchor(const Rumor__V1__SyncSpec *sync)
{
    return sync->outer && strcmp(sync->outer->kind, "local") != 0;
}

bool rumor_sync_keeps_outer_state(const Rumor__V1__SyncSpec *from, const Rumor__V1__SyncSpec *to)
{
    if (!from->outer || !to->outer) {
        return !from->outer && !to->outer;
    }
    return strcmp(from->algorithm, to->algorithm) == 0 &&
           strcmp(from->outer->kind, to->outer->kind) == 0;
}

bool rumor_sync_is_same(const Rumor__V1__SyncSpec *first, const Rumor__V1__SyncSpec *second)
{
    const Rumor__V1__OuterSpec *mine = first->outer;
    const Rumor__V1__OuterSpec *theirs = second->outer;
    return strcmp(first->algorithm, second->algorithm) == 0 &&
           strcmp(first->wire, second->wire) == 0 && first->every == second->every &&
           first->staleness == second->staleness && first->fragments == second->fragments &&
           first->group->size == second->group->size &&
           first->group->stride == second->group->stride &&
           rumor_sync_keeps_outer_state(first, second) &&
           (!mine || (mine->every == theirs->every && mine->momentum == theirs->momentum &&
                      mine->lr == theirs->lr));
}
