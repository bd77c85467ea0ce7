/* Whether this worker holds the job's state, and every way in which that state comes and goes:
 * heals, checkpoints, the final mean and the model file. */
#ifndef RUMOR_WORKER_RECOVERY_RECOVERY_H
#define RUMOR_WORKER_RECOVERY_RECOVERY_H

#include "worker/exchange/exchange.h"
#include "worker/state/checkpoint.h"

typedef struct rumor_recovery rumor_recovery;

/* All borrowed. */
typedef struct {
    const rumor_kit *kit;
    rumor_control *control;
    rumor_exchange *exchange;
    rumor_buffers *buffers;
    const rumor_origin *origin;
    const rumor_fact *facts;
    size_t fact_count;
} rumor_recovery_options;

/* Before the worker enters the job: try the output, and reserve what the end needs. A fault that
 * every worker would meet fails the job. */
rumor_status rumor_recovery_create(const rumor_recovery_options *options, rumor_recovery **out,
                                   rumor_error *err);
/* A change of sync has replaced these. */
void rumor_recovery_refit(rumor_recovery *recovery, rumor_exchange *exchange,
                          rumor_buffers *buffers);
/* Before the control thread is closed: finish with the files. Both accept NULL. */
void rumor_recovery_close_files(rumor_recovery *recovery);
/* After it. */
void rumor_recovery_destroy(rumor_recovery *recovery);

typedef struct {
    bool holds; /* the job's state */
    uint32_t heals;
    uint32_t resumes;
    uint64_t batches; /* that the replicas have drawn before this step */
} rumor_holding_view;

rumor_holding_view rumor_recovery_look(const rumor_recovery *recovery);

/* Once the channel has a new epoch, and before anything else uses the state. */
rumor_status rumor_recovery_approach(rumor_recovery *recovery, void *stream, rumor_error *err);
/* The work of entering the channel's epoch, which it then opens: the restore and the copies, the
 * agreement on where to go on, and the final mean or the model file. */
rumor_status rumor_recovery_enter(rumor_recovery *recovery, void *stream, rumor_error *err);
/* Whether this worker is being fed, and has nothing else to do. Then call the second, which returns
 * after a moment. */
bool rumor_recovery_is_fed(const rumor_recovery *recovery, const rumor_view *view);
rumor_status rumor_recovery_take_feeds(rumor_recovery *recovery, void *stream, rumor_error *err);
/* Between steps: send the pieces that others have ordered. */
rumor_status rumor_recovery_feed_others(rumor_recovery *recovery, void *stream, rumor_error *err);
/* Give up weights that the guard has found bad, if any, so that they are healed. An error once
 * that is hopeless. */
rumor_status rumor_recovery_heed_guard(rumor_recovery *recovery, rumor_error *err);

/* As a step begins: the checkpoints that are due. */
rumor_status rumor_recovery_before_step(rumor_recovery *recovery, void *stream, rumor_error *err);
/* With each new view: adopt a final mean that is committed, and save if asked to. */
rumor_status rumor_recovery_follow(rumor_recovery *recovery, const rumor_view *view, void *stream,
                                   rumor_error *err);
/* While the worker has nothing to do but wait. */
void rumor_recovery_bide(rumor_recovery *recovery, const rumor_view *view, void *stream);
/* See rumor_worker_pool_alarms. */
rumor_status rumor_recovery_pool_alarms(rumor_recovery *recovery, void *stream, rumor_error *err);

typedef enum {
    RUMOR_WORTHLESS, /* none, untrained or bad */
    RUMOR_SUSPECT,   /* half stepped, or the weights have just jumped and no peer has seen them */
    RUMOR_SOUND,
} rumor_worth;

/* An update has failed, perhaps with some tensors changed and others not. */
void rumor_recovery_note_half_step(rumor_recovery *recovery);
/* Measure the state, for a worker that is about to leave. Accepts NULL. */
rumor_worth rumor_recovery_appraise(rumor_recovery *recovery, void *stream);
/* Save it under `step`, in the output or else in a rescue folder. `whereabouts` gets a sentence
 * that says where it is and how to resume. */
rumor_status rumor_recovery_save_last(rumor_recovery *recovery, uint32_t step, void *stream,
                                      const char **whereabouts, rumor_error *err);

/* The caller has finished: wait for a checkpoint in progress. */
void rumor_recovery_finish(rumor_recovery *recovery);
/* It has followed a step of others since, and perhaps not at their rate. */
void rumor_recovery_note_following(rumor_recovery *recovery);
/* Keep the model as it is now for the final mean, although rounds go on. */
rumor_status rumor_recovery_keep_model(rumor_recovery *recovery, void *stream, rumor_error *err);
/* Whether the tensors hold the mean that the job has ended with. */
bool rumor_recovery_holds_final(const rumor_recovery *recovery);

#endif
