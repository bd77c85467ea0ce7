/* The sync in force, which is `cluster->spec->sync`, and what it is chosen from. */
#ifndef RUMOR_COORDINATOR_JOBS_SYNCING_H
#define RUMOR_COORDINATOR_JOBS_SYNCING_H

#include "coordinator/jobs/state.h"

/* links.c, traffic.c and link_list.c: what each rank's link can do. */

/* Make room for this many ranks. */
bool rumor_links_reserve(rumor_cluster *cluster, uint32_t ranks);
/* Take in the members' probes, and the addresses with which they have entered the epoch. */
void rumor_links_refresh(rumor_cluster *cluster);
/* Whether there has been a probe. Ranks that it missed are taken to be like the rest, until their
 * traffic shows otherwise. */
bool rumor_links_are_known(const rumor_cluster *cluster);
/* Whether a rank of the replica is being fed over a link that is far slower than the others'. */
bool rumor_links_heals_slowly(const rumor_cluster *cluster, uint32_t replica);
/* With a heartbeat: the rates that its ordinary traffic has shown. */
void rumor_links_watch(rumor_cluster *cluster, uint32_t rank,
                       const Rumor__V1__WorkerMetrics *metrics);
/* The nearest to that rate of the slowest link which ordinary traffic allows. */
double rumor_links_slowest_seen(const rumor_cluster *cluster, double probed_bytes_per_second);
/* How many neighbouring replicas have fast links among themselves and slower ones to the rest. */
uint32_t rumor_links_island_size(const rumor_cluster *cluster);
/* Of the slowest of a replica's ranks; 0 while that is unknown. */
double rumor_links_rate(const rumor_cluster *cluster, uint32_t replica, bool has_islands);
/* A rank's host, with its address if the name is not enough. */
void rumor_links_name(const rumor_cluster *cluster, uint32_t rank, char text[REASON_BYTES]);
rumor_status rumor_links_describe(const rumor_cluster *cluster, rumor_arena *arena,
                                  Rumor__V1__SyncStatus *status, rumor_error *err);

/* conditions.c */

typedef struct {
    rumor_conditions conditions; /* it points into the rest */
    enum knowledge knowledge;
    char needs_lock_step[REASON_BYTES];
    char slow_host[REASON_BYTES];
} rumor_survey;

void rumor_conditions_survey(rumor_cluster *cluster, rumor_survey *out);
/* A worker that mixed has gone. */
void rumor_conditions_note_loss(rumor_cluster *cluster);
/* Why the replicas must share their gradients; false if they need not. */
bool rumor_conditions_need_lock_step(const rumor_cluster *cluster, char text[REASON_BYTES]);

/* syncing.c */

/* Make the sync in force that of a spec that has just been adopted, and keep the job's own. */
bool rumor_syncing_adopt(rumor_cluster *cluster);
/* RUMOR_PRECONDITION if the workers could not train that way. */
rumor_status rumor_syncing_check(const rumor_cluster *cluster, const Rumor__V1__SyncSpec *asked,
                                 rumor_error *err);
/* Put another sync in force, and end the epoch. `reason` is NULL unless `auto` chose it. */
void rumor_syncing_change(rumor_cluster *cluster, const Rumor__V1__SyncSpec *sync,
                          const char *reason);
/* For a TRAIN epoch that all have entered: whether the replicas' states are yet to be brought under
 * the rules of its sync. */
bool rumor_syncing_must_convert(const rumor_cluster *cluster);
bool rumor_syncing_streams(const Rumor__V1__SyncSpec *sync);
rumor_status rumor_syncing_describe(const rumor_cluster *cluster, rumor_arena *arena,
                                    Rumor__V1__Job *job, rumor_error *err);

/* steering.c: when to probe, and when to change. */

/* As a review begins. False if a change waits for the members to end their steps. */
bool rumor_steering_review(rumor_cluster *cluster);
/* For a TRAIN epoch that all have entered: whether it probes, and who owns how much. */
void rumor_steering_plan(rumor_cluster *cluster);
/* With a member's new standing, and with a heartbeat. */
void rumor_steering_absorb(rumor_cluster *cluster, struct member *member,
                           const Rumor__V1__Figures *before);
void rumor_steering_tick(rumor_cluster *cluster);

#endif
