/* The files of this folder. Each keeps its own state private, and calls only those above it here.
 */
#ifndef RUMOR_WORKER_RECOVERY_INTERNAL_H
#define RUMOR_WORKER_RECOVERY_INTERNAL_H

#include "worker/feed/donor.h"
#include "worker/feed/recipient.h"
#include "worker/recovery/recovery.h"
#include "worker/state/output.h"
#include "worker/state/rescue.h"

struct rumor_recovery {
    const rumor_kit *kit;
    rumor_channel *channel;
    rumor_control *control;
    const Rumor__V1__JobSpec *spec;
    rumor_exchange *exchange;
    rumor_buffers *buffers;
    const rumor_origin *origin;
    rumor_arena arena;

    rumor_recipient *recipient;
    struct rumor_holding *holding;
    struct rumor_feeding *feeding;
    struct rumor_saving *saving;
    struct rumor_precautions *precautions;
    struct rumor_own_groups *own_groups;
    struct rumor_final_mean *final_mean;
    struct rumor_publishing *publishing;
};

/* holding.c: the state, and whether it is the job's. */

rumor_status rumor_holding_begin(rumor_recovery *self, const rumor_fact *facts, size_t fact_count,
                                 rumor_error *err);
/* As it is now. */
const rumor_state *rumor_holding_state(const rumor_recovery *self);
/* Whether it is worth saving. */
bool rumor_holding_has_state(const rumor_recovery *self);
bool rumor_holding_has_held(const rumor_recovery *self);
/* How often it has been given a whole state. */
uint32_t rumor_holding_generation(const rumor_recovery *self);
/* The coordinator has been told that it holds the state. */
void rumor_holding_gain(rumor_recovery *self);
/* An error if it has lost it too often. `fault` follows "the weights". */
rumor_status rumor_holding_lose(rumor_recovery *self, const char *fault, rumor_error *err);
/* Before loading a whole state. */
rumor_status rumor_holding_commit(rumor_recovery *self, rumor_progress progress, rumor_error *err);
/* Before the tensors are overwritten piece by piece. With `keeps_weights` those are kept in `flat`,
 * so that the state can be mended should the pieces stop coming. */
rumor_status rumor_holding_tear(rumor_recovery *self, bool keeps_weights, void *stream,
                                rumor_error *err);
/* The last piece has come. A load says so too. */
void rumor_holding_note_whole(rumor_recovery *self);
/* Put the kept weights back, if there are any. The moments stay partly the donor's. */
rumor_status rumor_holding_mend(rumor_recovery *self, void *stream, rumor_error *err);
bool rumor_holding_is_torn(const rumor_recovery *self);
/* The state may be written between these two. The second returns `status`. */
rumor_state *rumor_holding_begin_load(rumor_recovery *self, bool is_resume);
rumor_status rumor_holding_end_load(rumor_recovery *self, rumor_status status);
rumor_status rumor_holding_take_anchor(rumor_recovery *self, void *stream, rumor_error *err);
/* See rumor_exchange_state. */
void rumor_holding_set_listening(rumor_recovery *self, bool listens);
/* From its first step on, no heal replaces what the `save_own` hook gives. */
void rumor_holding_begin_step(rumor_recovery *self);
void rumor_holding_set_stretch(rumor_recovery *self, rumor_stretch stretch);

/* saving.c: when checkpoints are saved, and where. */

enum { RUMOR_HOST_BYTES = 256 };

rumor_status rumor_saving_begin(rumor_recovery *self, rumor_error *err);
/* Once the job has succeeded, it also removes its rescue files, unless `keeps_rescue`. */
void rumor_saving_close(rumor_recovery *self, bool keeps_rescue, bool wrote_model);
/* NULL if the job has none. */
rumor_output *rumor_saving_output(const rumor_recovery *self);
/* Tell the coordinator which checkpoint this worker could resume from. */
void rumor_saving_offer(rumor_recovery *self);
/* The same in the background, at most once a second. */
void rumor_saving_offer_again(rumor_recovery *self);
/* After a heal: the checkpoints that fell due before this step are not this worker's to save. */
void rumor_saving_skip_before(rumor_recovery *self, uint32_t step);
void rumor_saving_note_restored(rumor_recovery *self);
rumor_status rumor_saving_periodic(rumor_recovery *self, void *stream, rumor_error *err);
/* After this, nothing is pruned. */
void rumor_saving_fail_job(rumor_recovery *self, const char *reason);
/* A caller that has finished would not take the steps after `step` again, so that fails the job.
 * The coordinator may have planned before it heard of the finish. */
rumor_status rumor_saving_check_rewind(rumor_recovery *self, uint32_t step, rumor_error *err);
/* Memory that is given back for a save that must not fail. */
void rumor_saving_hold_spare(rumor_recovery *self, bool holds);
rumor_status rumor_saving_to_rescue(rumor_recovery *self, rumor_cargo cargo,
                                    double patience_seconds, rumor_destination **where,
                                    rumor_error *err);
/* The name of the machine that has the rescue folder. */
void rumor_saving_host(char host[RUMOR_HOST_BYTES]);

/* precautions.c: saves in case the worst happens. */

rumor_status rumor_precautions_begin(rumor_recovery *self, rumor_error *err);
/* Save and go on. A failure is only a warning, since ending would lose the state for certain. */
void rumor_precautions_save(rumor_recovery *self, uint32_t step, void *stream);
/* Once after each refusal by the coordinator, which may never take this worker back. */
void rumor_precautions_heed_refusal(rumor_recovery *self, void *stream);

/* merging.c */

/* After a load in lock step: make the weights the mean of the checkpoint's replicas, if those
 * differed. It overwrites the kit's `flat`. */
rumor_status rumor_merge_replicas(rumor_recovery *self, rumor_state *state, rumor_checkpoint *found,
                                  const rumor_origin *reader, void *stream, rumor_error *err);

/* restoring.c */

/* `fell_back` is set if that checkpoint was damaged, and an older one was loaded. */
rumor_status rumor_restore(rumor_recovery *self, uint32_t step, void *stream, bool *fell_back,
                           rumor_error *err);

/* feeding.c: heals in the background, at either end. */

rumor_status rumor_feeding_begin(rumor_recovery *self, rumor_error *err);
/* Whether the channel's assignment only has this worker fed. */
bool rumor_feeding_is_all(const rumor_recovery *self);
/* In such an epoch. */
rumor_status rumor_feeding_take_up(rumor_recovery *self, void *stream, rumor_error *err);
/* In any other: the first before its copies, and the second after them. */
rumor_status rumor_feeding_settle(rumor_recovery *self, void *stream, rumor_error *err);
rumor_status rumor_feeding_offer(rumor_recovery *self, void *stream, rumor_error *err);
bool rumor_feeding_brought_large_extras(const rumor_recovery *self);

/* heal.c */

/* The copies of the channel's assignment. */
rumor_status rumor_heal(rumor_recovery *self, void *stream, rumor_error *err);
/* Whether that assignment gives this worker a whole state. */
bool rumor_heal_is_planned(const rumor_recovery *self);

/* starting_point.c */

rumor_status rumor_starting_point_agree(rumor_recovery *self, bool fell_back, void *stream,
                                        rumor_error *err);

/* converting.c */

/* See Assignment.converts. It overwrites the kit's `flat`. */
rumor_status rumor_convert(rumor_recovery *self, void *stream, rumor_error *err);

/* own_groups.c */

rumor_status rumor_own_groups_reserve(rumor_recovery *self, rumor_error *err);
/* From every replica's `flat`. */
rumor_status rumor_own_groups_gather(rumor_recovery *self, void *stream, rumor_error *err);
/* For each tensor, what was gathered; NULL if none has a replica group of its own. */
const rumor_group_values *rumor_own_groups_values(const rumor_recovery *self);

/* final_mean.c */

/* Set its memory aside, so that a job that lacks it fails at its start and not at its end. */
rumor_status rumor_final_mean_reserve(rumor_recovery *self, rumor_error *err);
void rumor_final_mean_release(rumor_recovery *self);
rumor_status rumor_final_mean_take(rumor_recovery *self, void *stream, Rumor__V1__Result *result,
                                   rumor_error *err);
/* Forget a mean that was not adopted. */
void rumor_final_mean_drop(rumor_recovery *self);
/* Make the mean of that epoch the model, if it is the one at hand. */
rumor_status rumor_final_mean_adopt(rumor_recovery *self, uint32_t epoch, void *stream,
                                    rumor_error *err);

/* publish.c */

rumor_status rumor_publish_begin(rumor_recovery *self, rumor_error *err);
rumor_status rumor_publish(rumor_recovery *self, void *stream, Rumor__V1__Result *result,
                           rumor_error *err);
/* Whether the final model did not get to where it belongs. */
bool rumor_publish_went_astray(const rumor_recovery *self);
/* Whether this worker put it in the output. */
bool rumor_publish_is_in_output(const rumor_recovery *self);

/* Without a graph, all nodes go on from the anchor, so a newcomer needs no other weights. */
static inline bool rumor_anchor_is_model(const rumor_sync *sync)
{
    return sync->shares_anchor && !sync->traits->uses_graph;
}

/* A script without an output saves its model itself. */
static inline bool rumor_job_keeps_model(const Rumor__V1__JobSpec *spec)
{
    return *spec->output || spec->model;
}

#endif
