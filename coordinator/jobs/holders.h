/* Whose state is the job's: comparing what workers hold. */
#ifndef RUMOR_COORDINATOR_JOBS_HOLDERS_H
#define RUMOR_COORDINATOR_JOBS_HOLDERS_H

#include "coordinator/jobs/state.h"

struct holding {
    bool exists;
    /* The newest epoch that vouched for it. Active members have the highest. */
    uint32_t epoch;
    /* It mixed in that epoch, so it was then made equal to whatever it must equal, and no later
     * transport came up that could have brought it part of another's state. */
    bool mixed;
    bool is_blurred; /* see Progress */
    uint32_t healed_epoch;
    uint32_t outer_steps;
    uint32_t step;
    uint32_t round;
    uint32_t substeps;
};

/* `member` may be NULL or gone. */
struct holding rumor_holding_of(const struct member *member);
/* Strictly: by epoch, then by not being blurred, and then by progress. */
bool rumor_holding_is_ahead(struct holding first, struct holding second);
/* Of ranks in lock step: provably the same bits. */
bool rumor_holding_is_same(const rumor_cluster *cluster, struct holding first,
                           struct holding second);
/* Close enough to its shard's best to be mixed as it is. */
bool rumor_holding_is_fit(const rumor_cluster *cluster, struct holding holding,
                          struct holding best);

/* Whether it descends from the job's latest fresh start or restore. */
bool rumor_holding_is_current_history(const rumor_cluster *cluster, struct holding holding);
/* It has been given a blurred state of this history, and needs no other to mix. */
bool rumor_holding_is_fed(const rumor_cluster *cluster, struct holding holding);

/* The shard's most advanced holder, the lowest rank among equals, or NULL. */
struct member *rumor_holders_best(const rumor_cluster *cluster, uint32_t shard);
/* The same among those that were heard from after that time. */
struct member *rumor_holders_best_heard(const rumor_cluster *cluster, uint32_t shard,
                                        int64_t heard_after_ms);
/* A shard that no worker holds in the same history as the others, or NO_RANK. */
uint32_t rumor_holders_missing_shard(const rumor_cluster *cluster);
/* The state must come from the newest checkpoint. */
bool rumor_holders_need_checkpoint(const rumor_cluster *cluster);
/* A worker that has finished is out of its loop, and would not take the lost steps again. */
bool rumor_holders_can_rewind(const rumor_cluster *cluster);

#endif
