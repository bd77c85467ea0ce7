/* Where a rank stands in a job: its replica, shard and node. All take a normalised grid. */
#ifndef RUMOR_COMMON_PLACEMENT_H
#define RUMOR_COMMON_PLACEMENT_H

#include <rumor/v1/job.pb-c.h>
#include <stdbool.h>

/* An axis that the grid lacks has size 1 and index 0 here. */
uint32_t rumor_axis_size(const Rumor__V1__GridSpec *grid, const char *axis);
uint32_t rumor_axis_index(const Rumor__V1__GridSpec *grid, const char *axis, uint32_t rank);
/* The rank that differs from `rank` only in having `index` on `axis`. */
uint32_t rumor_axis_move(const Rumor__V1__GridSpec *grid, const char *axis, uint32_t rank,
                         uint32_t index);

/* A shard is a rank's row-major position over every axis but `data`. */
uint32_t rumor_shard_count(const Rumor__V1__GridSpec *grid);
uint32_t rumor_shard_of(const Rumor__V1__GridSpec *grid, uint32_t rank);
uint32_t rumor_rank_at(const Rumor__V1__GridSpec *grid, uint32_t replica, uint32_t shard);

/* A replica's group, its place within it, and the way back. */
uint32_t rumor_group_of(const Rumor__V1__GroupSpec *spec, uint32_t replica);
uint32_t rumor_group_place(const Rumor__V1__GroupSpec *spec, uint32_t replica);
uint32_t rumor_group_replica(const Rumor__V1__GroupSpec *spec, uint32_t group, uint32_t place);

/* Whether a normalised `sync` has an outer anchor that is identical on all nodes. */
bool rumor_sync_shares_anchor(const Rumor__V1__SyncSpec *sync);
/* Of two normalised ones. */
bool rumor_sync_is_same(const Rumor__V1__SyncSpec *first, const Rumor__V1__SyncSpec *second);
/* Whether the outer state of one serves the other as it is, or neither has any. */
bool rumor_sync_keeps_outer_state(const Rumor__V1__SyncSpec *from, const Rumor__V1__SyncSpec *to);

#endif
